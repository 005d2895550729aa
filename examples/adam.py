"""Compare three Optax optimizers on SNORE's stochastic gradient, at several learning rates."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from options import parse_arguments
from skimage import data

import scorejax as sj

args = parse_arguments(__doc__)
size, num_steps = (16, 3) if args.quick else (64, 100)
photo = data.astronaut()[80 : 80 + size, 195 : 195 + size] / 255
noise_std = 10 / 255
blur = sj.Blur(sj.motion_kernel(9, angle=30), boundary="circular")
y = blur(photo) + noise_std * np.random.default_rng(0).normal(size=photo.shape)
likelihood = sj.GaussianLikelihood(y, blur, noise_std)
prior = sj.image_prior()
sigmas = np.geomspace(3, 0.7, num_steps) * noise_std
keys = jax.random.split(jax.random.key(0), num_steps)

optimizers = {
    "SGD": (optax.sgd, noise_std**2 * np.array([1.0, 1.5, 2.0])),
    "Momentum": (lambda rate: optax.sgd(rate, 0.8), noise_std**2 * np.array([0.3, 0.9, 2.7])),
    "Adam": (optax.adam, [0.01, 0.03, 0.09]),
}
figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
for name, (create_optimizer, rates) in optimizers.items():
    curves = {}
    for rate in rates:
        optimizer = create_optimizer(optax.cosine_decay_schedule(rate, num_steps))
        x = y
        state = optimizer.init(x)
        curves[rate] = []
        for sigma, key in zip(sigmas, keys, strict=True):
            gradient = likelihood.gradient(x) + 0.6 * sj.snore_gradient(prior, x, sigma, key)
            updates, state = optimizer.update(gradient, state)
            x = optax.apply_updates(x, updates)
            curves[rate].append(sj.psnr(x, photo))
        print(f"{name}, rate {rate:.2g}: {curves[rate][-1]:.2f} dB")
    rate, curve = max(curves.items(), key=lambda item: item[1][-1])
    axes.plot(curve, label=f"{name}, rate {rate:.2g}")
axes.set(xlabel="Step", ylabel="PSNR, dB")
axes.legend()
figure.savefig(args.output)
