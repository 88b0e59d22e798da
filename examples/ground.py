"""Ground and objects in a scan: the dominant plane, with no threshold and no start."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxlik as jl

rng = np.random.default_rng(0)
ground = np.column_stack([rng.uniform(0, 40, (4000, 2)), np.zeros(4000)])
roof = np.column_stack([rng.uniform([5, 22], [17, 34], (2000, 2)), np.full(2000, 6.0)])
wall = np.column_stack([rng.uniform(5, 17, 1000), np.full(1000, 22.0), rng.uniform(0, 6, 1000)])
trees = [rng.normal([x, y, 6], 1.5, (1000, 3)) for x, y in [(28, 8), (33, 28), (14, 8)]]
points = np.vstack([ground, roof, wall, *trees]) + rng.normal(0, 0.03, (10_000, 3))
points[:, 2] += 0.05 * points[:, 0]
origin = np.array([513_000, 5_403_000, 290])  # map coordinates cost no accuracy

noise = jl.noise.with_outliers(jl.noise.gaussian)
fit = jl.maximize_likelihood(jl.Plane(), points + origin, noise=noise)
print(fit.summary())
normal = fit.params["normal"]
print(f"\nslope {-normal[0] / normal[2]:.5f} (0.05), roughness {fit.scale:.4f} m (0.03)")

is_object = fit.outlier_probability > 0.5
figure, ax = plt.subplots(figsize=(7, 5), layout="constrained", subplot_kw={"projection": "3d"})
ax.plot(*points[~is_object].T, ".", markersize=1.5, color="tan", label="ground")
ax.plot(*points[is_object].T, ".", markersize=1.5, color="seagreen", label="objects")
ax.set(aspect="equal", xlabel="east (m)", ylabel="north (m)", zticks=[0, 5, 10])
ax.set_title(f"{is_object.mean():.0%} of the points are not ground")
ax.legend(markerscale=8)

Path("build/examples").mkdir(parents=True, exist_ok=True)
figure.savefig("build/examples/ground.png")
