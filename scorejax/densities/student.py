"""Mixtures of multivariate Student's t distributions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import cast_floats, einsum, matmul
from scorejax._types import Shape
from scorejax.priors.base import AbstractDensity
from scorejax.serialization.registry import serializable, serialized_field


@serializable(
    "student_mixture", weights="K", means="KD", axes="KDD", spreads="KD", log_peaks="K", degrees=""
)
class StudentMixture(AbstractDensity):
    """A mixture of multivariate Student's t distributions with shared `degrees` of freedom.

    Attributes:
        axes: `axes[k, :, j]` is principal axis `j` of component `k`.
        scales: The scale of each component along each of its axes.
        log_peaks: The log density of each weighted component at its mean. It is stored because
            float32 cannot compute it accurately.
    """

    weights: Float[Array, " components"]
    means: Float[Array, "components dim"]
    axes: Float[Array, "components dim dim"]
    scales: Float[Array, "components dim"] = serialized_field("spreads")
    log_peaks: Float[Array, " components"]
    degrees: Float[Array, ""]

    @property
    def shape(self) -> Shape:
        return self.means.shape[-1:]

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        model = cast_floats(self, x.dtype)
        whitened = einsum("ki,kij->kj", x - model.means, model.axes) / model.scales
        exponent = -(model.degrees + x.size) / 2
        log_kernels = exponent * jnp.log1p(jnp.sum(whitened**2, 1) / model.degrees)
        return jax.nn.logsumexp(model.log_peaks + log_kernels)

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        model = cast_floats(self, sigma.dtype)
        component_key, precision_key, noise_key = jax.random.split(key, 3)
        index = jax.random.categorical(component_key, jnp.log(model.weights))
        chi_squared = jax.random.chisquare(precision_key, model.degrees, dtype=sigma.dtype)
        noise = jax.random.normal(noise_key, self.shape, sigma.dtype)
        whitened = noise * jax.lax.rsqrt(chi_squared / model.degrees)
        return model.means[index] + matmul(model.axes[index], model.scales[index] * whitened)
