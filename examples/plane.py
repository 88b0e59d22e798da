"""A plane through a cloud with outliers: Gaussian noise is dragged by them, and Laplace is not."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

rng = np.random.default_rng(0)
xy = rng.uniform(-5, 5, (300, 2))
z = 1 + 0.4 * xy[:, 0] + rng.normal(0, 0.1, 300)
z += np.where((xy[:, 0] > 2) & (rng.random(300) < 0.3), rng.uniform(2, 6, 300), 0)
points = np.column_stack([xy, z])
true = np.array([-0.4, 0, 1]) / np.hypot(0.4, 1)

figure, ax = plt.subplots(figsize=(7, 4.5), layout="constrained")
ax.plot(xy[:, 0], z, ".", color="0.55", markersize=4)
for noise in (jl.noise.gaussian, jl.noise.laplace):
    fit = jl.maximize_likelihood(jl.Plane(), points, noise=noise)
    print(fit.summary(), end="\n\n")
    normal, offset = fit.params["normal"], fit.params["offset"]
    error = np.degrees(np.arccos(normal @ true))
    x = np.array([-5, 5])
    ax.plot(x, -(offset + normal[0] * x) / normal[2], label=f"{noise}: {error:.2f}° off")
ax.set(xlabel="x", ylabel="z", title="The cloud from the side, and each plane at y = 0")
ax.legend()

Path("build/examples").mkdir(parents=True, exist_ok=True)
figure.savefig("build/examples/plane.png")
