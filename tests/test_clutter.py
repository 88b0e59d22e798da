import json

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxlik as jl
from benchmarks import random_problems
from tests.geometry import FRAME, MAP, NORMAL, axes, degrees, gain_nearby, shared

MIXTURE = jl.noise.with_outliers(jl.noise.gaussian)


def fit(points):
    return jl.maximize_likelihood(jl.Plane(), points, noise=MIXTURE)


def scene(kind="scattered", share=0.3, rows=120, thickness=0.01, seed=0):
    """A floor, whose rows come first, among other points; and how many rows it has."""
    rng, floor = np.random.default_rng(seed), round(rows * (1 - share))
    points, second = rng.uniform(-5, 5, (rows, 3)), slice(floor, floor + int(0.4 * rows))
    noise = thickness * rng.standard_normal(rows)
    if kind == "above":
        points[:, 2] = rng.uniform(0, 5, rows)
    elif kind == "lump":
        points[floor:] = rng.normal(2, 0.7, (rows - floor, 3))
    elif kind == "wall":
        points[second, 0] = 5 + noise[second]
    elif kind == "step":
        points[second, 2] = 0.5 + noise[second]
    points[:floor, 2] = noise[:floor]
    return points, floor


@pytest.mark.parametrize(
    ("kind", "share"),
    [("scattered", 0.7), ("above", 0.7), ("lump", 0.7), ("wall", 0.5), ("step", 0.4)],
)
def test_as_accurate_as_a_fit_to_the_inliers(kind, share):
    errors = []
    for seed in range(15):
        points, floor = scene(kind, share, seed=seed)
        normals = fit(points @ FRAME).params["normal"], axes(points[:floor] @ FRAME)[2]
        errors.append([degrees(normal, NORMAL) for normal in normals])
    ours, ideal = np.linalg.norm(errors, axis=0)
    assert ours < 1.5 * ideal


def test_the_likelihood_and_each_row_s_probability():
    points, floor = scene()
    found, flat = fit(points), 1 / np.linalg.norm(np.ptp(points, axis=0))

    def shares(v):
        distance = (points @ v[:3] + v[3]) / np.linalg.norm(v[:3])
        return (1 - v[5]) * stats.norm.pdf(distance, scale=v[4]), v[5] * flat

    p = found.params
    best = np.array([*p["normal"], p["offset"], found.scale, p["noise.outlier_fraction"]])
    inlier, outlier = shares(best)
    assert_allclose(found.loglik, np.log(inlier + outlier).sum())
    assert gain_nearby(lambda v: np.log(sum(shares(v))).sum(), best, 1e-4) < 1e-6
    assert_allclose(found.outlier_probability, outlier / (inlier + outlier), rtol=1e-6)
    assert_allclose(found.point, points[:floor].mean(axis=0), atol=0.1)
    assert np.array_equal(fit(points).params["normal"], p["normal"])


def test_errors_of_the_normal_cover():
    fits = [fit(scene(share=0.5, seed=seed)[0] @ FRAME) for seed in range(200)]
    z = [(f.params["normal"] - NORMAL) / f.stderr["normal"] for f in fits]
    assert 0.9 < np.mean(np.abs(z) < 1.96) < 0.98


def test_no_clutter_gives_the_gaussian_plane():
    points, _ = scene(share=0)
    found = fit(points)
    assert (found.status, found.params["noise.outlier_fraction"]) == (jl.Status.AT_BOUND, 0)
    assert_allclose(found.params["normal"], axes(points)[2], atol=1e-9)


@pytest.mark.parametrize("rows", [4, 6, 8, 12])
def test_a_few_points_do_not_collapse(rows):
    for seed in range(10):
        points, _ = scene(share=0, rows=rows, thickness=0.1, seed=seed)
        assert fit(points).scale > 0.1 * np.std(points @ axes(points)[2])


@pytest.mark.parametrize("thickness", [0.006, 0.01, 0.03])
def test_rounded_heights_do_not_collapse_onto_one_layer(thickness):
    points, floor = scene(thickness=thickness)
    points = points.round(2)
    assert_allclose(fit(points).scale, points[:floor, 2].std(), rtol=0.1)


@pytest.mark.parametrize(("turn", "origin"), [(np.eye(3), 0), (FRAME, 0), (FRAME, MAP)])
def test_exactly_coplanar_inliers(turn, origin):
    points, floor = scene(thickness=0)
    found = fit(points @ turn + origin)
    assert (found.status, found.scale) == (jl.Status.EXACT_FIT, 0)
    assert_allclose(found.params["normal"], turn[2], atol=1e-9)
    assert np.array_equal(found.outlier_probability > 0.5, np.arange(120) >= floor)


def test_three_points_are_an_exact_fit():
    for seed in range(10):
        assert fit(scene(share=0, rows=3, seed=seed)[0]).status == jl.Status.EXACT_FIT


def test_one_absurd_point():
    points, floor = scene()
    points[-1] = 1e12
    assert degrees(fit(points).params["normal"], axes(points[:floor])[2]) < 0.02


@pytest.mark.parametrize(("name", "limit"), [("table_mug.xyz", 0.05), ("lidar_samp21.xyz", 0.1)])
def test_real_clouds(name, limit):
    """Both are read in blocks. Repeating the rows moves no maximum, and saves a compilation."""
    reference = json.loads(shared("clouds.json").read_text())[name]["normal"]
    points = np.loadtxt(shared(name), usecols=(0, 1, 2))
    found = fit(np.tile(points, (60_000 // len(points), 1)))
    assert degrees(found.params["normal"], np.array(reference)) < limit


def test_a_polynomial_resists_outliers_far_out_in_x():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 100)
    y = 1 + 2 * x - 0.3 * x**2 + rng.normal(0, 0.1, 100)
    for far in (30, 1e4):
        x[:25] = rng.uniform(far, 2 * far, 25)
        found = jl.maximize_likelihood(jl.Polynomial(2), x, y, noise=MIXTURE)
        clean = np.polynomial.polynomial.polyfit(x[25:], y[25:], 2)
        assert np.all(np.abs(found.w - clean) < 0.2 * found.stderr["w"])


def test_a_function_started_off_its_data_still_sees_the_outliers():
    def decay(x, a=3.0, tau=2.0):
        return a * jnp.exp(-x / tau)

    x = np.linspace(0, 5, 60)
    y = 5 * np.exp(-x) + np.random.default_rng(0).normal(0, 0.001, 60)
    y[::5] += np.resize([0.03, -0.02, 0.04], 12)
    found = jl.maximize_likelihood(decay, x, y, noise=MIXTURE)
    assert np.array_equal(found.outlier_probability > 0.5, np.arange(60) % 5 == 0)


@pytest.mark.parametrize(("kind", "seed"), [("decay", 39), ("Sphere", 5), ("Sphere", 21)])
def test_few_rows_among_outliers_reach_the_maximum_that_scipy_finds_from_the_truth(kind, seed):
    with np.errstate(all="ignore"):
        assert random_problems.judge(kind, "outliers", seed) == ("right", "")


def test_a_background_of_zero_width():
    found = jl.maximize_likelihood(jl.Polynomial(2), np.arange(9), np.full(9, 3), noise=MIXTURE)
    assert found.status == jl.Status.EXACT_FIT
    assert_allclose(found.w, [3, 0, 0], atol=1e-12)


def test_outliers_are_found_beside_a_long_thin_strip_alone_and_in_a_batch():
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    clouds = np.random.default_rng(2).normal(size=(16, 20, 3)) * [1e4, 1, 0.02]
    clouds[:, :3, 2] = [1, -0.8, 1.2]
    clouds[-1, :3, 2] = 0
    found = jl.fit_batch(jl.Plane(), clouds @ turn, noise=MIXTURE)
    assert found.ok.all()
    assert found.scale.max() < 0.04
    alone = jl.maximize_likelihood(jl.Plane(), clouds[0] @ turn, noise=MIXTURE)
    assert_allclose(alone.loglik, found.loglik[0], rtol=1e-6)
