"""A decay at every pixel of a 512 × 512 stack, with maps of the lifetime and of its error."""

from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

SIDE = 512


def decay(t, a, tau: jl.Positive):
    return a * jnp.exp(-t / tau)


# Two patches of another lifetime, under light that fades towards the corners.
u, v = np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2)
true = 2.0 + (np.hypot(u + 0.35, v + 0.25) < 0.4) - 0.8 * (np.hypot(u - 0.45, v - 0.4) < 0.3)
light = 400 * np.exp(-(u**2 + v**2))
t = np.linspace(0, 8, 32)
stack = np.random.default_rng(0).poisson(light[..., None] * np.exp(-t / true[..., None]))

pixels = stack.reshape(-1, len(t))
start = {"a": jl.each(pixels[:, 0] + 1), "tau": 2.0}
fits = jl.fit_batch(decay, t, pixels, noise=jl.noise.poisson, start=start)
tau, error = (figures["tau"].reshape(SIDE, SIDE) for figures in (fits.params, fits.stderr))
print(fits)
print(f"{np.mean(np.abs(tau - true) < error):.1%} of the lifetimes are within one error")

figure, axes = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
for ax, image, title in zip(axes, (tau, error), ("Lifetime", "Its standard error"), strict=True):
    figure.colorbar(ax.imshow(image), label="ns")
    ax.set(title=title, xlabel="column", ylabel="row")

path = Path("build/examples/lifetimes.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=100)
print(f"Saved {path}")
