"""Learn the posterior of an arm's joint angles, given the position of its tip, from simulations."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments

import scorejax as sj

args = parse_arguments(__doc__)
key = jax.random.key(0)
rng = np.random.default_rng(0)


def compute_joints(angles: np.ndarray) -> np.ndarray:
    """Return the positions of the shoulder, the two elbows and the tip, as complex numbers."""
    return np.pad(np.exp(1j * angles.cumsum(1)).cumsum(1), ((0, 0), (1, 0)))


def simulate(count: int) -> tuple[np.ndarray, np.ndarray]:
    angles = rng.uniform(-1.5, 1.5, (count, 3))
    tips = compute_joints(angles)[:, -1]
    return angles, rng.normal(np.c_[tips.real, tips.imag], 0.05)


angles, tips = simulate(10_000)
family, history = sj.fit(key, angles, given=tips, num_steps=200 if args.quick else None)
draws = np.asarray(jax.vmap(family.given([2.4, 0.4]).sample)(jax.random.split(key, 3000)))
calibration = sj.check_calibration(key, family, *simulate(500))
print(history, calibration, sep="\n")

figure, panels = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
joints = compute_joints(draws[:60])
panels[0].plot(joints.real.T, joints.imag.T, ".-", color="C0", alpha=0.25)
panels[0].plot(2.4, 0.4, "*", color="red", ms=12)
panels[0].set(title="Arms that reach the star", aspect="equal")
panels[1].scatter(*draws[:, 1:].T, s=3, lw=0)
panels[1].set(title="Their posterior", xlabel="First elbow", ylabel="Second elbow")
for name, ranks in calibration.ranks.items():
    panels[2].ecdf(ranks, label=name)
panels[2].set(title="Ranks of 500 true values", xlabel="Rank", ylabel="Cumulative fraction")
panels[2].legend()
figure.savefig(args.output, dpi=100)
