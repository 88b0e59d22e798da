"""The normals of a real terrain model, as one batch: a plane through each 5 × 5 window."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cbook import get_sample_data
from numpy.lib.stride_tricks import sliding_window_view

import jaxlik as jl

with get_sample_data("jacksboro_fault_dem.npz") as model:
    height, latitude = model["elevation"], np.radians(model["ymin"])
    step = 111_200 * np.array([model["dx"] * np.cos(latitude), model["dy"]])  # metres
row, column = np.indices(height.shape)
grid = np.stack([column * step[0], -row * step[1], height], axis=-1)
windows = sliding_window_view(grid, (5, 5, 3))
shape = windows.shape[:2]

fits = jl.fit_batch(jl.Plane(), windows.reshape(-1, 25, 3))
print(fits)
normal = fits.params["normal"].reshape(*shape, 3)
normal = normal * np.sign(normal[..., 2:])  # upwards, however steep
error = np.degrees(np.linalg.norm(fits.stderr["normal"], axis=1)).reshape(shape)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
left.imshow(normal @ np.array([-1, 1, 1]) / np.sqrt(3), cmap="gray")
left.set(title=f"{len(fits):,} normals, lit from the north-west", xticks=[], yticks=[])
figure.colorbar(right.imshow(error), label="degrees")
right.set(title="Their standard errors", xticks=[], yticks=[])

Path("build/examples").mkdir(parents=True, exist_ok=True)
figure.savefig("build/examples/terrain.png")
