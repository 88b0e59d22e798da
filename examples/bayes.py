"""A degree-9 polynomial through ten points: by maximum likelihood, by MAP and by Bayes."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

SIGMA = 0.3
x, grid = np.linspace(0, 1, 10), np.linspace(-0.05, 1.05, 300)
y = np.sin(2 * np.pi * x) + SIGMA * np.random.default_rng(2).normal(size=10)

model, prior = jl.Polynomial(9), {"w": jl.prior.normal(0, 14.0)}
likeliest = jl.maximize_likelihood(model, x, y, sigma=SIGMA)
mode = jl.maximize_likelihood(model, x, y, sigma=SIGMA, prior=prior)
posterior = mode.posterior()
print(f"log-evidence: {posterior.log_evidence:.2f}")

panels = {
    "Maximum likelihood": likeliest.predictive(grid),
    "MAP": mode.predictive(grid),
    "Bayes": posterior.predictive(grid),
}
figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), sharey=True, layout="constrained")
for ax, (title, new) in zip(axes, panels.items(), strict=True):
    ax.plot(grid, np.sin(2 * np.pi * grid), "--", color="gray", label="truth")
    ax.plot(grid, new.mean, label="mean")
    ax.fill_between(grid, *new.quantile([[0.025], [0.975]]), alpha=0.2, label="95% of new points")
    ax.plot(x, y, "ko", label="data")
    ax.set(title=title, xlabel="x", ylim=(-2.5, 2.5))
axes[0].set_ylabel("y")
axes[-1].legend()

path = Path("build/examples/bayes.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=120)
print(f"Saved {path}")
