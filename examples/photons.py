"""Few photons: least squares with errors of √counts is biased, and the Poisson fit is not."""

from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

TAU = 2.0


def decay(t, a: jl.Positive = 20.0, tau: jl.Positive = 1.0):
    return a * jnp.exp(-t / tau)


t = np.linspace(0, 8, 40)
counts = np.random.default_rng(0).poisson(20 * np.exp(-t / TAU), (5000, len(t)))
errors = np.sqrt(np.maximum(counts, 1))  # a count that fell low gets more weight: hence the bias
methods = {
    "least squares, σ = √counts": jl.fit_batch(decay, t, counts, sigma=jl.each(errors)),
    "Poisson": jl.fit_batch(decay, t, counts, noise=jl.noise.poisson),
}

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
left.plot(t, counts[0], "o", color="0.4", markersize=4)
for name, fits in methods.items():
    tau = fits.params["tau"][fits.ok]
    print(f"{name}: the mean of {len(tau)} lifetimes is {tau.mean():.3f}; the truth is {TAU}")
    left.plot(t, fits[0].predict(t), label=name)
    right.hist(tau, np.linspace(1, 2.8, 73), alpha=0.7)
right.axvline(TAU, color="k", linestyle="--", label="truth")
left.set(xlabel="time", ylabel="photons", title="The first decay")
right.set(xlabel="fitted lifetime", ylabel="fits", title="All 5,000")
left.legend()
right.legend()

path = Path("build/examples/photons.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=120)
print(f"Saved {path}")
