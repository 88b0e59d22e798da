"""Ten noisy points on a sine, under polynomials of degree 3 and 9: a fit, and an overfit."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

np.random.seed(1111)
x = np.linspace(-1, 1, 10)
y = np.sin(np.pi * x) + np.random.normal(0, 0.3, 10)
x_test = np.linspace(-1.5, 1.5, 30)
y_test = np.sin(np.pi * x_test) + np.random.normal(0, 0.3, 30)

figure, axes = plt.subplots(2, 2, figsize=(10, 7), sharey=True, layout="constrained")
for row, degree in zip(axes, (3, 9), strict=True):
    fit = jl.maximize_likelihood(jl.Polynomial(degree), x, y)
    print(fit.summary())
    print(f"w = {fit.w.round(6)}, sigma = {fit.scale:.6f}\n")
    for ax, name, points in zip(row, ("train", "test"), [(x, y), (x_test, y_test)], strict=True):
        grid = np.linspace(points[0].min(), points[0].max(), 120)
        new = fit.predictive(grid)
        mean, std = new.mean, new.std
        ax.plot(grid, np.sin(np.pi * grid), "--", color="gray", label="truth")
        ax.plot(grid, mean, color="C0", label="fit")
        for k, alpha in ((1, 0.35), (3, 0.12)):
            low, high = mean - k * std, mean + k * std
            ax.fill_between(grid, low, high, color="C0", alpha=alpha, linewidth=0, label=f"±{k}σ")
        ax.plot(*points, "ko", markersize=4, label="data")
        ax.set(title=f"Degree {degree}, {name} (σ = {fit.scale:.3g})", xlabel="x", ylim=(-3, 3))
    row[0].set_ylabel("y")
axes[0, 0].legend(ncols=3, loc="upper left")

path = Path("build/examples/textbook.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=120)
print(f"Saved {path}")
