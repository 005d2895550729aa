"""The simulators on which `fit(key, theta, given=x)` was tuned. Each returns `(theta, x)`."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

type Simulations = tuple[np.ndarray, np.ndarray]


def simulate_robot_arm(rng: Generator, num_rows: int) -> Simulations:
    """Return the three joint angles of an arm, and the noisy position of its tip."""
    theta = rng.uniform(-1.5, 1.5, (num_rows, 3))
    angles = theta.cumsum(1)
    position = np.c_[np.cos(angles).sum(1), np.sin(angles).sum(1)]
    return theta, position + rng.normal(0, 0.05, (num_rows, 2))


def simulate_quadratic_map(rng: Generator, num_rows: int) -> Simulations:
    """Return a quadratic map with skewed noise, whose posterior has two narrow modes."""
    theta = rng.uniform(-1, 1, (num_rows, 2))
    a, b = theta.T
    noise = rng.gamma(2, 0.02, num_rows)
    return theta, np.c_[a**2 + noise, a * b + b + rng.normal(0, 0.01, num_rows) + 10 * noise**2]


def simulate_sonar(rng: Generator, num_rows: int) -> Simulations:
    """Return a source's position, and its echo from a wall at a precisely known distance."""
    theta = rng.uniform(-4, 4, (num_rows, 2))
    angle = rng.triangular(0, 3, 4, num_rows)
    echo = rng.normal(0.8, 0.04, (num_rows, 1)) * np.c_[np.cos(angle), np.sin(angle)]
    return theta, np.c_[theta[:, 0], np.sin(theta[:, 1] / 2) * 3 + theta[:, 0] / 2] + echo


def simulate_heavy_tailed_noise(rng: Generator, num_rows: int) -> Simulations:
    """Return a location, and its sum with heavy-tailed noise far narrower than the prior."""
    theta = rng.uniform(0, 30, (num_rows, 2))
    noise = 0.2 * rng.normal(size=(num_rows, 2)) / rng.gamma(1.5, 1 / 1.5, (num_rows, 1))
    return theta, theta + noise


def simulate_moving_average(rng: Generator, num_rows: int) -> Simulations:
    """Return the mean, the two coefficients and the scale of an MA(2) process, and 10 values."""
    theta = np.c_[rng.uniform(-2, 2, (num_rows, 3)), rng.lognormal(0, 0.8, num_rows)]
    noise = theta[:, 3:] * rng.normal(size=(num_rows, 12))
    series = noise[:, 2:] + theta[:, 1:2] * noise[:, 1:-1] + theta[:, 2:3] * noise[:, :-2]
    return theta, theta[:, :1] + series


def simulate_poisson_regression(rng: Generator, num_rows: int) -> Simulations:
    """Return the correlated coefficients of a Poisson regression, and its sufficient statistics."""
    design = np.c_[np.ones(40), np.random.default_rng(0).normal(size=(40, 7))]
    theta = 0.25 * rng.normal(size=(num_rows, 8)).cumsum(1) / np.sqrt(np.arange(1, 9))
    return theta, rng.poisson(np.exp(theta @ design.T)) @ design


def simulate_epidemic(rng: Generator, num_rows: int) -> Simulations:
    """Return an SIR model's infection, recovery and reporting rates, and its weekly case counts."""
    theta = np.c_[rng.lognormal([-1, -2], [0.4, 0.3], (num_rows, 2)), rng.beta(4, 4, num_rows)]
    infection_rate, recovery_rate, reported_fraction = theta.T
    susceptible = np.full(num_rows, 4990)
    infected = np.full(num_rows, 10)
    daily_cases = []
    for _ in range(84):
        infections = rng.binomial(susceptible, -np.expm1(-infection_rate * infected / 5000))
        recoveries = rng.binomial(infected, -np.expm1(-recovery_rate))
        susceptible -= infections
        infected += infections - recoveries
        daily_cases.append(rng.binomial(infections, reported_fraction))
    return theta, np.reshape(daily_cases, (12, 7, num_rows)).sum(1).T.astype(float)


SIMULATORS: tuple[Callable[[Generator, int], Simulations], ...] = (
    simulate_robot_arm,
    simulate_quadratic_map,
    simulate_sonar,
    simulate_heavy_tailed_noise,
    simulate_moving_average,
    simulate_poisson_regression,
    simulate_epidemic,
)
