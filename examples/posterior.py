"""Fit a prior to samples, then solve linear inverse problems with it.

The true prior is a Gaussian mixture, so SNORE's MAP estimate and the Langevin moments can be
compared with a closed form. Its components overlap, as a chain does not cross separated modes.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.infer import MCMC
from options import parse_arguments

import scorejax as sj

args = parse_arguments(__doc__)
num_rows, num_problems, num_samples = (300, 4, 100) if args.quick else (8000, 500, 1000)
num_steps = 3 * num_samples // 10  # Both SNORE and the warm-up take this many steps.
data_key, fit_key, x_key, noise_key, solve_key = jax.random.split(jax.random.key(0), 5)

weights = np.array([0.3, 0.3, 0.4])
means = np.array([[-1.0, 0.0, 0.5], [0.2, 1.0, -0.3], [0.8, -0.4, 0.0]])
factors = 0.55 * np.eye(3) + 0.1 * np.random.default_rng(0).normal(size=(3, 3, 3))
covariances = factors @ factors.mT
truth = sj.GaussianMixture(weights, means, covariances)
data = jax.vmap(truth.sample)(jax.random.split(data_key, num_rows))
prior, _ = sj.fit(fit_key, data, sigma=(0.01, 2.0), num_steps=20 if args.quick else None)

# Two noisy measurements of each three-dimensional point.
a = np.array([[1.0, 0.5, 0.0], [0.0, 1.0, -1.0]])
noise_std = 0.3
xs = jax.vmap(truth.sample)(jax.random.split(x_key, num_problems))
ys = xs @ a.T + noise_std * jax.random.normal(noise_key, (num_problems, 2))


def compute_exact_posterior(y: Array) -> sj.GaussianMixture:
    y_covariances = a @ covariances @ a.T + noise_std**2 * np.eye(2)
    gains = covariances @ a.T @ np.linalg.inv(y_covariances)
    evidence = dist.MultivariateNormal(means @ a.T, y_covariances).log_prob(y)
    centers = means + jnp.einsum("kij,kj->ki", gains, y - means @ a.T)
    responsibilities = jax.nn.softmax(evidence + np.log(weights))
    return sj.GaussianMixture(responsibilities, centers, covariances - gains @ a @ covariances)


def model(y: Array) -> None:
    x = numpyro.sample("x", sj.ScorePrior(prior))
    numpyro.sample("y", dist.Normal(a @ x, noise_std).to_event(1), obs=y)


@jax.jit
@jax.vmap
def solve(key: Array, y: Array) -> tuple[Array, Array]:
    """Return the MAP estimate by annealed SNORE, and posterior samples by `BAOAB`."""
    snore_key, langevin_key = jax.random.split(key)
    sigmas = np.geomspace(1.0, 0.01, num_steps)
    schedule = sj.Schedule(sigmas, alpha=1.0, step_size=0.03)
    likelihood = sj.GaussianLikelihood(y, sj.Matrix(a), noise_std)
    mode = sj.snore(snore_key, prior, likelihood, prior.mean, schedule, form="u").x
    mcmc = MCMC(sj.BAOAB(model), num_warmup=num_steps, num_samples=num_samples, progress_bar=False)
    mcmc.run(langevin_key, y)
    return mode, mcmc.get_samples()["x"]


@jax.jit
@jax.vmap
def compute_exact_statistics(y: Array) -> tuple[Array, Array, Array]:
    """Return the mode, the mean and the standard deviation of the exact posterior."""
    posterior = compute_exact_posterior(y)
    local_modes = jax.lax.fori_loop(
        0, 2000, lambda _, x: x + 0.01 * jax.vmap(posterior.score)(x), posterior.means
    )
    mode = local_modes[jax.vmap(posterior.log_density)(local_modes).argmax()]
    return mode, posterior.mean, jnp.sqrt(jnp.diag(posterior.covariance))


modes, samples = map(np.asarray, solve(jax.random.split(solve_key, num_problems), ys))
mode, mean, std = map(np.asarray, compute_exact_statistics(ys))
for name, estimate, exact in [
    ("MAP", modes, mode),
    ("mean", samples.mean(1), mean),
    ("standard deviation", samples.std(1), std),
]:
    median, upper = np.quantile(np.abs(estimate - exact) / std, [0.5, 0.95])
    print(f"Error of the {name}, in posterior stds: median {median:.3f}, 95% {upper:.3f}")
low, high = np.quantile(samples, [0.05, 0.95], axis=1)
covered = (low <= xs) & (xs <= high)
print(f"90% intervals cover {covered.mean():.1%}; by coordinate {np.round(covered.mean(0), 3)}")

figure, (one, by_mean, by_std) = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
index = std.sum(1).argmax()
one.plot(*data[:2000, :2].T, ".", color="0.8", markersize=2, label="Training data")
one.plot(*samples[index, ::2, :2].T, ".", markersize=2, label="Langevin")
one.plot(*modes[index, :2], "r*", markersize=12, label="MAP by SNORE")
one.plot(*xs[index, :2], "kx", label="Truth")
one.set(title="The most uncertain problem", xlabel="$x_1$", ylabel="$x_2$")
one.legend(fontsize="small")
for ax, title, estimate, exact in [
    (by_mean, "Posterior mean", samples.mean(1), mean),
    (by_std, "Posterior standard deviation", samples.std(1), std),
]:
    ax.plot(exact.ravel(), estimate.ravel(), ".", markersize=2)
    ax.axline((exact.mean(),) * 2, slope=1, color="k", linewidth=0.5)
    ax.set(title=title, xlabel="Closed form", ylabel="Langevin, fitted prior")
figure.savefig(args.output)
