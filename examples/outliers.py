"""Engel's household budgets: one rich household tilts the Gaussian line, not the Laplace one."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import engel

import jaxlik as jl

budgets = engel.load_pandas().data
income, food = budgets["income"].to_numpy(), budgets["foodexp"].to_numpy()
is_richest = income == income.max()
grid = np.array([0.0, 5200.0])

figure, ax = plt.subplots(figsize=(7.5, 5), layout="constrained")
ax.plot(income, food, ".", color="0.55")
ax.plot(income[is_richest], food[is_richest], "ko", label="the richest household")
for noise, color in ((jl.noise.gaussian, "C0"), (jl.noise.laplace, "C1")):
    fit = jl.maximize_likelihood(jl.Linear(), income, food, noise=noise)
    rest = jl.maximize_likelihood(jl.Linear(), income[~is_richest], food[~is_richest], noise=noise)
    print(fit.summary(), end="\n\n")
    ax.plot(grid, fit.predict(grid), color=color, label=f"{noise}: slope {fit.w[1]:.3f}")
    ax.plot(grid, rest.predict(grid), "--", color=color, label=f"without it: {rest.w[1]:.3f}")
ax.set(xlabel="income", ylabel="spent on food", title="Engel's 235 households")
ax.legend()

path = Path("build/examples/outliers.png")
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=120)
print(f"Saved {path}")
