"""A noise of one's own, and a thousand fits under `jax.vmap`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl


def cauchy(y, mu, beta):
    return jnp.log(beta / jnp.pi) - jnp.log1p((beta * (y - mu)) ** 2)


print(jl.check_noise(cauchy))
x = np.linspace(-1, 1, 50)
ys = 1 + 2 * x + 0.2 * np.random.default_rng(0).standard_cauchy((1000, 50))

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
left.plot(x, ys[0], ".", color="0.4")
for name, noise in {"Gaussian": jl.noise.gaussian, "our Cauchy": cauchy}.items():

    def fit_one(y, noise=noise):
        return jl.maximize_likelihood(jl.Linear(), x, y, noise=noise)

    fits = jax.vmap(fit_one)(ys)
    slopes = fits.w[:, 1]
    error = np.nanmedian(np.abs(slopes - 2))
    print(f"{name}: {fits.ok.sum()} fits are ok; the slope's median error is {error:.3f}")
    left.plot(x, fits[0].predict(x), label=name)
    right.hist(slopes, np.linspace(0, 4, 81), alpha=0.7, label=name)
left.set(xlabel="x", ylabel="y", title="The first data set")
right.set(xlabel="slope (truly 2)", ylabel="fits", title="All 1,000")
right.legend()

path = Path("build/examples/own_noise.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=120)
print(f"Saved {path}")
