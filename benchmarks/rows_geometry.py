"""A plane in clutter, and a curve with errors on both axes.

`python -m benchmarks.rows_geometry` compares the planes' angle errors.
"""

import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxlik as jl
from benchmarks import ours, workloads
from benchmarks.rows import Peer, Row
from benchmarks.workloads import Data, Params

NORMAL, THICKNESS, CLUTTER = np.array([2, -3, 6]) / 7, 0.02, 0.3
X_SIGMA, Y_SIGMA = 0.05, 3.0
PEAK = workloads.peak(np)


def cluttered(rng, points: int) -> Data:
    """A tilted square of side 10 away from the origin, in a cube of scattered points."""
    x = rng.uniform(-5, 5, (points, 3))
    x[:, 0] = np.where(rng.random(points) < CLUTTER, x[:, 0], rng.normal(0, THICKNESS, points))
    return Data(x @ np.linalg.svd(NORMAL[None, :]).Vh + [40, -20, 10])


def mixture_loglik(data: Data, params: Params) -> float:
    """With the scale and the share profiled out by EM, since RANSAC reports neither."""
    distance = data.x @ params["normal"] + params["offset"]
    flat, scale, share = 1 / np.linalg.norm(np.ptp(data.x, axis=0)), THICKNESS, CLUTTER
    for _ in range(8):
        inlier = (1 - share) * stats.norm.pdf(distance, scale=scale)
        density = inlier + share * flat
        weight = inlier / density
        scale, share = np.sqrt(weight @ distance**2 / weight.sum()), 1 - weight.mean()
    return np.log(density).sum()


def segment_plane(data: Data):
    """Given the right threshold, three times the noise."""
    import open3d

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(data.x))
    plane, _ = cloud.segment_plane(3 * THICKNESS, ransac_n=3, num_iterations=1000)
    return {"normal": plane[:3], "offset": plane[3]}, None


def blurred_peak(rng, points: int) -> Data:
    x, y, start = workloads.one_peak(rng, points)
    return Data(x + rng.normal(0, X_SIGMA, points), y, start)


def orthogonal_loglik(data: Data, params: Params) -> float:
    """Each foot point by Gauss-Newton, with the slope from a complex step."""
    values, foot = {name: params[name] for name in data.start}, data.x
    for _ in range(30):
        curve = PEAK(foot + 1e-20j, **values)
        slope = curve.imag * 1e20
        gap = data.y - curve.real + slope * (foot - data.x)
        foot = data.x + gap * slope / (slope**2 + (Y_SIGMA / X_SIGMA) ** 2)
    squares = ((data.y - PEAK(foot, **values)) / Y_SIGMA) ** 2 + ((data.x - foot) / X_SIGMA) ** 2
    return -squares.sum() / 2


def odr_fit(data: Data):
    import odrpack

    found = odrpack.odr_fit(
        lambda x, beta: PEAK(x, *beta),
        data.x,
        data.y,
        np.array(list(data.start.values())),
        weight_x=X_SIGMA**-2,
        weight_y=Y_SIGMA**-2,
    )
    return tuple(dict(zip(data.start, v, strict=True)) for v in (found.beta, found.sd_beta))


ROWS = (
    Row(
        "plane-clutter",
        "{} points, 30% clutter",
        1_000_000,
        cluttered,
        mixture_loglik,
        ours.single(jl.Plane(), noise=jl.noise.with_outliers(jl.noise.gaussian)),
        (Peer("Open3D segment_plane*", segment_plane, 2, needs="open3d"),),
        passes=2,
    ),
    Row(
        "orthogonal",
        "peak with errors in x, {} points",
        100_000,
        blurred_peak,
        orthogonal_loglik,
        ours.single(jl.Orthogonal(workloads.peak(jnp), x_sigma=X_SIGMA), sigma=Y_SIGMA),
        (Peer("odrpack", odr_fit, 5, needs="odrpack"),),
        passes=3,
    ),
)

if __name__ == "__main__":
    row = ROWS[0]
    clouds = [row.draw(seed=seed) for seed in range(10)]
    for name, fit in (("jaxlik", row.ours), ("Open3D", segment_plane)):
        sines = [np.linalg.norm(np.cross(fit(data)[0]["normal"], NORMAL)) for data in clouds]
        print(f"{name}: {np.degrees(np.sqrt(np.mean(np.square(sines)))):.2e}° root mean square")
