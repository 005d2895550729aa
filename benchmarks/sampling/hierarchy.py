"""A fitted hierarchical posterior as a prior: `python -m benchmarks.sampling.hierarchy`.

Thirty groups are measured twice. `fit` learns the first posterior from exact samples, and NUTS then
conditions on the second measurement. The result is compared with the closed form.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import scorejax as sj

NUM_GROUPS = 30
NUM_DATA_SETS = 20


def sample_exact_posterior(
    rng: np.random.Generator, y: np.ndarray, noise_std: float, num_samples: int
) -> np.ndarray:
    """Draw rows `(mu, log tau, theta)`, with `tau` on a fine grid and the rest in closed form.

    The model is `y ~ N(theta, noise_std)`, `theta ~ N(mu, tau)`, `mu ~ N(0, 10)` and
    `tau ~ HalfCauchy(2)`.
    """
    taus = np.linspace(1e-3, 8, 8000)
    variances = taus**2 + noise_std**2
    mu_precisions = len(y) / variances + 0.01
    mu_means = y.sum() / variances / mu_precisions
    deviances = y @ y / variances - mu_means**2 * mu_precisions + len(y) * np.log(variances)
    log_probs = -np.log1p(taus**2 / 4) - (deviances + np.log(mu_precisions)) / 2
    probs = np.exp(log_probs - log_probs.max())
    indices = rng.choice(len(taus), (num_samples, 1), p=probs / probs.sum())
    tau = taus[indices]
    mu = rng.normal(mu_means[indices], mu_precisions[indices] ** -0.5)
    theta_variance = 1 / (1 / noise_std**2 + 1 / tau**2)
    theta = rng.normal(theta_variance * (y / noise_std**2 + mu / tau**2), theta_variance**0.5)
    return np.c_[mu, np.log(tau), theta]


def model(prior: sj.AbstractPrior, y: np.ndarray) -> None:
    theta = numpyro.sample("x", sj.ScorePrior(prior))[2:]
    numpyro.sample("y", dist.Normal(theta, 0.5), obs=y)


def main(seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    errors = []
    for _ in range(NUM_DATA_SETS):
        theta = 0.5 * rng.normal(size=NUM_GROUPS)
        first_y = rng.normal(theta, 1.0)
        second_y = rng.normal(theta, 0.5)
        prior, history = sj.fit(jax.random.key(0), sample_exact_posterior(rng, first_y, 1.0, 4000))
        mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=2000, progress_bar=False)
        mcmc.run(jax.random.key(1), prior, second_y)
        actual = np.exp(mcmc.get_samples()["x"][:, 1])
        pooled_y = (first_y + 4 * second_y) / 5
        expected = np.exp(sample_exact_posterior(rng, pooled_y, 5**-0.5, 20_000)[:, 1])
        errors.append(abs(np.median(actual) - np.median(expected)) / expected.std())
        print(
            f"median tau {np.median(actual):.2f}, expected {np.median(expected):.2f}: "
            f"error of {errors[-1]:.2f} standard deviations, with {history.chosen}",
            flush=True,
        )
        jax.clear_caches()
    print(f"{np.sum(np.less(errors, 0.3))} of {len(errors)} within 0.3; maximum {max(errors):.2f}")


if __name__ == "__main__":
    main()
