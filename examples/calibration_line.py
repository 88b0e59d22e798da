"""A calibration line with errors on both axes. Ignoring those in x flattens the slope."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

rng = np.random.default_rng(0)
true = rng.uniform(0, 10, 60)
x_sigma, y_sigma = rng.uniform(0.3, 1.5, 60), rng.uniform(0.3, 0.8, 60)
x, y = rng.normal(true, x_sigma), rng.normal(1 + 2 * true, y_sigma)

line = jl.Polynomial(1)
fits = {
    "errors in both": jl.maximize_likelihood(jl.Orthogonal(line, x_sigma), x, y, sigma=y_sigma),
    "errors in y alone": jl.maximize_likelihood(line, x, y, sigma=y_sigma),
}
print(fits["errors in both"].summary())

figure, ax = plt.subplots(figsize=(7, 4.5), layout="constrained")
ax.errorbar(x, y, y_sigma, x_sigma, ".", color="0.55", elinewidth=0.6)
grid = np.linspace(-2, 12, 100)
for label, fit in fits.items():
    slope = f"{fit.w[1]:.2f} ± {fit.stderr['w'][1]:.2f}"
    ax.plot(grid, fit.predict(grid), label=f"{label}: slope {slope}")
    ax.fill_between(grid, *fit.confidence_band(grid), alpha=0.25)
ax.plot(grid, 1 + 2 * grid, "k--", linewidth=0.8, label="truth: slope 2")
ax.set(xlabel="reference", ylabel="reading")
ax.legend()

Path("build/examples").mkdir(parents=True, exist_ok=True)
figure.savefig("build/examples/calibration_line.png")
