"""The bijectors from which `fit` builds densities. Each maps the data towards a base density."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from scorejax._arrays import matmul, soft_clip, to_device
from scorejax.networks.layers import apply_layer, exact_gelu
from scorejax.serialization.registry import serializable, serialized_field

# The order of the Gauss-Legendre rule in `SplineBijector`. Its `values` must use the same rule.
NUM_QUADRATURE_NODES = 6
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(NUM_QUADRATURE_NODES)
# The distance past `AutoregressiveBijector.limits`, in standardized units, over which it saturates.
_SATURATION_MARGIN = 3.0


class AbstractBijector(eqx.Module):
    """A smooth bijection of the real vectors of one dimension."""

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " dim"]) -> tuple[Float[Array, " dim"], Float[Array, ""]]:
        """Return the image `z` of `x`, and the log determinant of the Jacobian at `x`."""

    @abc.abstractmethod
    def invert(self, z: Float[Array, " dim"]) -> Float[Array, " dim"]:
        """Return the point whose image is `z`."""


@serializable("linear_map", origin="D", matrix="DD", inverse="DD", log_determinant="")
class AffineBijector(AbstractBijector):
    """The bijector `z = matrix (x - origin)`."""

    origin: Float[Array, " dim"]
    matrix: Float[Array, "dim dim"]
    inverse: Float[Array, "dim dim"]
    log_determinant: Float[Array, ""]

    @classmethod
    def from_matrix(cls, origin: np.ndarray, matrix: np.ndarray) -> Self:
        """Create the bijector, and invert `matrix` in float64 on the host."""
        arrays = origin, matrix, np.linalg.inv(matrix), np.linalg.slogdet(matrix).logabsdet
        return cls(*map(to_device, arrays))

    def __call__(self, x: Array) -> tuple[Array, Array]:
        return matmul(self.matrix, x - self.origin), self.log_determinant

    def invert(self, z: Array) -> Array:
        return self.origin + matmul(self.inverse, z)


@serializable("link_map", lower="D", upper="D", softness="D", unit="D", centre="D", scale="D")
class LinkBijector(AbstractBijector):
    """The elementwise link `asinh((x - lower) / w) + asinh((x - upper) / w)`, standardized.

    For a small `w`, this is the logit between two bounds, or the logarithm beyond one bound, for
    which `lower = upper`. Unlike those it is defined past a bound, so every point has a finite
    density and a score that points back to the support. A moderate `w` compresses heavy tails, and
    a large one makes the link linear.

    Attributes:
        smoothing_width: The width `w`.
        length_scale: The scale of each column, which keeps derivatives within float32's range.
        center: Subtracted from the link, which is then divided by `scale`.
    """

    lower: Float[Array, " dim"]
    upper: Float[Array, " dim"]
    smoothing_width: Float[Array, " dim"] = serialized_field("softness")
    length_scale: Float[Array, " dim"] = serialized_field("unit")
    center: Float[Array, " dim"] = serialized_field("centre")
    scale: Float[Array, " dim"]

    def __call__(self, x: Array) -> tuple[Array, Array]:
        offsets = jnp.stack([x - self.lower, x - self.upper]) / self.length_scale
        width = self.smoothing_width / self.length_scale
        derivatives = jax.lax.rsqrt(offsets**2 + width**2).sum(0) / (self.length_scale * self.scale)
        link = _arcsinh_of_ratio(offsets, width).sum(0)
        return (link - self.center) / self.scale, jnp.log(derivatives).sum()

    def invert(self, z: Array) -> Array:
        half_link = (self.center + self.scale * z) / 2
        width = self.smoothing_width
        shift = jnp.arcsinh((self.upper - self.lower) / (2 * width * jnp.cosh(half_link)))
        # An offset from the nearer bound avoids cancellation.
        bound = jnp.where(half_link < 0, self.lower, self.upper)
        return bound + width * jnp.sinh(half_link + jnp.where(half_link < 0, shift, -shift))


@jax.custom_jvp
def _arcsinh_of_ratio(offset: Array, width: Array) -> Array:
    return jnp.arcsinh(offset / width)


@_arcsinh_of_ratio.defjvp
def _differentiate_arcsinh(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Avoid the powers of `offset / width`, which overflow in the default derivative."""
    offset, width = primals
    tangent = tangents[0] - offset * (tangents[1] / width)
    return _arcsinh_of_ratio(offset, width), tangent * jax.lax.rsqrt(offset**2 + width**2)


@serializable("spline_map", knots="DK", values="DK", cubics="DKC")
class SplineBijector(AbstractBijector):
    """An elementwise increasing function, whose log derivative is a cubic spline.

    Attributes:
        knots: Increasing inputs. Beyond them the derivative is constant.
        values: The output at each knot.
        cubics: The log derivative after each knot, as the coefficients of a polynomial in the
            distance from the knot, highest power first.
    """

    knots: Float[Array, "dim knots"]
    values: Float[Array, "dim knots"]
    cubics: Float[Array, "dim knots 4"]

    def __call__(self, x: Array) -> tuple[Array, Array]:
        knot, value, cubic = self._find_segment(self.knots, x)
        offset = x - knot
        return value + _integrate_exp_cubic(cubic, offset), _evaluate_cubic(cubic, offset).sum()

    def invert(self, z: Array) -> Array:
        return _invert_spline(self, z)

    def _find_segment(self, breakpoints: Array, query: Array) -> tuple[Array, Array, Array]:
        """Return the knot, value and cubic of the interval of `breakpoints` that has `query`."""
        num_below = jnp.sum(breakpoints <= query[:, None], 1)
        index = np.arange(len(query)), jnp.maximum(num_below - 1, 0)
        # Before the first knot, only the constant coefficient applies.
        is_used = (num_below > 0)[:, None] | (np.arange(4) == 3)
        return self.knots[index], self.values[index], jnp.where(is_used, self.cubics[index], 0)


@jax.custom_jvp
def _invert_spline(spline: SplineBijector, z: Array) -> Array:
    """Solve `spline(x) = z` by bisection, with one step for each bit of the mantissa."""
    knot, value, cubic = spline._find_segment(spline.values, z)
    next_knot = jnp.where(spline.knots > knot[:, None], spline.knots, spline.knots[:, -1:]).min(1)

    def bisect(_: Array, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        start, half_width = interval
        is_below = value + _integrate_exp_cubic(cubic, start + half_width) < z
        return jnp.where(is_below, start + half_width, start), half_width / 2

    interval = jnp.zeros_like(z), (next_knot - knot) / 2
    offset, _ = jax.lax.fori_loop(0, jnp.finfo(z.dtype).nmant, bisect, interval)
    is_outside = (z < spline.values[:, 0]) | (z >= spline.values[:, -1])
    return knot + jnp.where(is_outside, (z - value) * jnp.exp(-cubic[:, -1]), offset)


@_invert_spline.defjvp
def _differentiate_inverse(
    primals: tuple[SplineBijector, Array], tangents: tuple[SplineBijector, Array]
) -> tuple[Array, Array]:
    """Apply the implicit function theorem, since the derivative of a bisection is zero."""
    spline, z = primals
    x = _invert_spline(spline, z)
    _, z_shift = jax.jvp(lambda spline: spline(x)[0], (spline,), tangents[:1])
    knot, _, cubic = spline._find_segment(spline.knots, x)
    return x, (tangents[1] - z_shift) * jnp.exp(-_evaluate_cubic(cubic, x - knot))


def _evaluate_cubic(cubic: Array, offset: Array) -> Array:
    a, b, c, d = (cubic[..., index] for index in range(4))
    return ((a * offset + b) * offset + c) * offset + d


def _apply_quadrature(cubic: Array, offset: Array) -> Array:
    """Return the integral of `exp(cubic)` from 0 to `offset`, by Gauss-Legendre quadrature."""
    nodes = jnp.asarray((_NODES + 1) / 2, offset.dtype)
    weights = jnp.asarray(_NODE_WEIGHTS / 2, offset.dtype)
    log_integrand = _evaluate_cubic(cubic[..., None, :], offset[..., None] * nodes)
    return offset * jnp.sum(weights * jnp.exp(log_integrand), -1)


# The derivative in `offset` is the exact integrand, so that it matches the log determinant.
_integrate_exp_cubic = jax.custom_jvp(_apply_quadrature)
_integrate_exp_cubic.defjvps(
    lambda tangent, _, cubic, offset: jax.jvp(
        lambda cubic: _apply_quadrature(cubic, offset), (cubic,), (tangent,)
    )[1],
    lambda tangent, _, cubic, offset: tangent * jnp.exp(_evaluate_cubic(cubic, offset)),
)


@serializable("regression", first="WC", biases="W", last="W", squares="C", slopes="P", intercept="")
class RegressionNetwork(eqx.Module):
    """An affine function of all inputs, plus squares and a GELU layer of the leading inputs."""

    hidden_weights: Float[Array, "width leading"] = serialized_field("first")
    hidden_biases: Float[Array, " width"] = serialized_field("biases")
    output_weights: Float[Array, " width"] = serialized_field("last")
    quadratic_weights: Float[Array, " leading"] = serialized_field("squares")
    linear_weights: Float[Array, " inputs"] = serialized_field("slopes")
    intercept: Float[Array, ""]

    def __call__(self, x: Float[Array, " inputs"]) -> Float[Array, ""]:
        leading = x[: len(self.quadratic_weights)]
        hidden = exact_gelu(apply_layer((self.hidden_weights, self.hidden_biases), leading))
        quadratic = matmul(self.quadratic_weights, leading**2)
        polynomial = quadratic + matmul(self.linear_weights, x) + self.intercept
        return matmul(self.output_weights, hidden) + polynomial


@serializable("conditional_map", "networks", "parents", "order", origin="D", unit="D", limits="ED")
class AutoregressiveBijector(AbstractBijector):
    """The bijector `z = (u - location) exp(-log_scale)`, where `u = (x - origin) / scale`.

    The location and the log scale of each column are functions of its parents in a directed graph.

    Attributes:
        networks: The networks for the location and the log scale, stacked to shape `(dim, 2)`.
        parents: The columns that are the inputs of each network. The index `dim` is padding.
        order: The columns in topological order.
        limits: The minimum and the maximum of `u` in the data. Beyond them the inputs of the log
            scales saturate, since nested exponentials would overflow in a sample.
    """

    networks: RegressionNetwork
    parents: Int[Array, "dim 2 inputs"]
    order: Int[Array, " dim"]
    origin: Float[Array, " dim"]
    scale: Float[Array, " dim"] = serialized_field("unit")
    limits: Float[Array, "2 dim"]

    def __call__(self, x: Array) -> tuple[Array, Array]:
        u = (x - self.origin) / self.scale
        location, log_scale = jax.vmap(self._predict, (None, 0, 0))(u, self.networks, self.parents)
        return (u - location) * jnp.exp(-log_scale), -jnp.sum(log_scale + jnp.log(self.scale))

    def invert(self, z: Array) -> Array:
        def invert_column(u: Array, column: Array) -> tuple[Array, None]:
            networks = jax.tree.map(lambda stack: stack[column], self.networks)
            location, log_scale = self._predict(u, networks, self.parents[column])
            return u.at[column].set(location + jnp.exp(log_scale) * z[column]), None

        u, _ = jax.lax.scan(invert_column, z, self.order)
        return self.origin + self.scale * u

    def _predict(
        self, u: Array, networks: RegressionNetwork, parents: Array
    ) -> tuple[Array, Array]:
        """Return the location and the log scale of one column, from its two `networks`."""
        inputs = jnp.stack([u, soft_clip(u, self.limits, _SATURATION_MARGIN)])
        padded = jnp.pad(inputs, ((0, 0), (0, 1)))
        outputs = jax.vmap(lambda network, u, index: network(u[index]))(networks, padded, parents)
        return outputs[0], outputs[1]
