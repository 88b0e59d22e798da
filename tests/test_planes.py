import itertools
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxlik as jl
from jaxlik import maximize_likelihood as fit
from tests.geometry import FRAME, MAP, NORMAL, axes, degrees, gain_nearby, shared, sheet

PLANE = jl.Plane()


def cauchy(y, mu, beta):
    return jnp.log(beta / jnp.pi) - jnp.log1p((beta * (y - mu)) ** 2)


# Each noise, and its log-density of the distances at the fit's own values.
NOISES = {
    "gaussian": (jl.noise.gaussian, lambda d, f: stats.norm.logpdf(d, scale=f.scale)),
    "laplace": (jl.noise.laplace, lambda d, f: stats.laplace.logpdf(d, scale=f.scale)),
    "quantile": (
        jl.noise.quantile(0.2),
        lambda d, f: np.log(0.16 * f.beta) - f.beta * d * (0.2 - (d < 0)),
    ),
    "student_t": (
        jl.noise.student_t,
        lambda d, f: stats.t.logpdf(d, f.params["noise.df"], scale=f.scale),
    ),
    "hand-written": (cauchy, lambda d, f: stats.cauchy.logpdf(d, scale=1 / f.beta)),
}


def hard_case(name):
    cases = json.loads((Path(__file__).parent / "data" / "hard-inputs.json").read_text())
    case = next(case for case in cases if case["id"] == name)
    return np.column_stack([case["data"][axis] for axis in "xyz"]), case["expect"]


def test_nist_planes():
    for case in json.loads(shared("nist_planes.json").read_text()):
        found = fit(PLANE, case["points"])
        normal = found.params["normal"]
        assert_allclose(
            normal * np.sign(normal @ case["normal"]), case["normal"], rtol=0, atol=1e-9
        )
        assert_allclose(found.point, case["point"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["plane-vertical", "plane-normal-sign"])
def test_hard_planes_in_any_order_and_place(name):
    points, expect = hard_case(name)
    found, wanted = fit(PLANE, points), expect["params"]
    assert_allclose(
        [-found.params["offset"], found.scale, found.loglik, *found.point],
        [wanted["offset"], wanted["scale"], expect["loglik"], *wanted["centroid"]],
        rtol=expect["rtol"],
    )
    for moved in [points[::-1], points - [0, 0, 10], *(np.roll(points, k, 0) for k in range(15))]:
        assert_allclose(fit(PLANE, moved).params["normal"], wanted["normal"], rtol=0, atol=1e-8)


def test_collinear_points_determine_no_plane():
    with pytest.raises(jl.FitError, match="NOT_IDENTIFIABLE"):
        fit(PLANE, hard_case("plane-collinear")[0])


@pytest.mark.parametrize("name", NOISES)
def test_every_noise_reaches_its_maximum_whatever_the_place_and_shape(name):
    noise, density = NOISES[name]
    points = sheet(df=3)
    near = fit(PLANE, points, noise=noise)

    def loglik(v):
        return density((points @ v[:3] + v[3]) / np.linalg.norm(v[:3]), near).sum()

    best = np.append(near.params["normal"], near.params["offset"])
    assert_allclose(near.loglik, loglik(best), rtol=1e-9)
    assert gain_nearby(loglik, best, 1e-3) < 1e-6

    patch = fit(PLANE, points / 10 + MAP, noise=noise)
    assert degrees(patch.params["normal"], near.params["normal"]) < 1e-6
    assert_allclose(patch.loglik, near.loglik + 100 * np.log(10), atol=1e-4)
    assert_allclose(patch.stderr["normal"], near.stderr["normal"], rtol=0.1)

    # Stretching a sheet along itself all but leaves its distances alone.
    strip = fit(PLANE, points @ FRAME.T * [3e6, 1, 1e-3] @ FRAME, noise=noise)
    flat = fit(PLANE, points @ FRAME.T * [1, 1, 1e-3] @ FRAME, noise=noise)
    assert_allclose(strip.loglik, flat.loglik, atol=0.01)
    assert_allclose(*(f.params["normal"] @ FRAME[1] for f in (strip, flat)), atol=1e-8)


def test_float32_keeps_its_digits_at_map_coordinates():
    points = sheet()
    found = fit(PLANE, points + MAP, dtype=jnp.float32)
    assert degrees(found.params["normal"].astype(float), axes(points)[2]) < 1e-4
    assert_allclose(found.scale, np.std(points @ axes(points)[2]), rtol=1e-4)


@pytest.mark.parametrize("spread", [(1.5, 1, 0.5), (1, 1, 1)])
def test_a_laplace_plane_is_the_best_through_any_three_points(spread):
    triples = np.array(list(itertools.combinations(range(20), 3))).T
    for seed in range(40):
        rng = np.random.default_rng(seed)
        points = rng.standard_t(3, (20, 3)) * spread if spread[2] < 1 else rng.normal(size=(20, 3))
        a, b, c = points[triples]
        normals = np.cross(b - a, c - a)
        sums = np.abs(points @ normals.T - np.sum(normals * a, axis=1)).sum(axis=0)
        best = np.min(sums / np.linalg.norm(normals, axis=1))
        assert_allclose(20 * fit(PLANE, points, noise=jl.noise.laplace).scale, best, rtol=1e-10)


@pytest.mark.parametrize("dimension", [2, 6])
def test_any_dimension(dimension):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(50, dimension)) @ rng.normal(size=(dimension, dimension))
    assert_allclose(fit(PLANE, points).params["normal"], axes(points)[-1], atol=1e-10)


def test_toward_and_sigma_per_point():
    points, sigma = sheet() + np.arange(1, 4), np.random.default_rng(1).uniform(0.02, 0.2, 100)
    normal, centroid = axes(points, sigma**-2)[2], np.average(points, 0, sigma**-2)
    for sign in (1, -1):
        eye = centroid + sign * NORMAL
        found = fit(jl.Plane(toward=eye), points, sigma=sigma)
        assert_allclose(found.params["normal"], sign * normal, atol=1e-10)
        assert found.predict(eye) > 0
    assert_allclose(found.point, centroid, rtol=1e-10)
    assert_allclose(found.loglik, stats.norm.logpdf((points - centroid) @ normal, 0, sigma).sum())


def test_a_fixed_normal():
    points = sheet() + np.arange(1, 4)
    found = fit(PLANE, points, fixed={"normal": -NORMAL})
    heights = points @ NORMAL
    assert_allclose(found.params["offset"], heights.mean())
    assert_allclose(found.stderr["offset"], stats.sem(heights), rtol=1e-6)


def test_a_fixed_offset_and_a_bounded_one():
    points = sheet() + np.arange(1, 4)
    held = fit(PLANE, points, fixed={"offset": -1.8})
    best = optimize.least_squares(
        lambda n: points @ n / np.linalg.norm(n) - 1.8, NORMAL, xtol=1e-15, ftol=1e-15, gtol=1e-15
    ).x
    assert_allclose(held.params["normal"], best / np.linalg.norm(best), atol=1e-7)
    bounded = fit(PLANE, points, bounds={"offset": (-1.8, 0.0)})
    assert bounded.status == jl.Status.AT_BOUND
    assert_allclose(bounded.params["normal"], held.params["normal"], atol=1e-7)
    loose = fit(PLANE, points, bounds={"offset": (-5.0, 0.0)})
    assert_allclose(loose.params["normal"], axes(points)[2], atol=1e-7)


def test_a_ragged_batch_and_the_errors_of_its_normals():
    clouds = np.stack([sheet(30, seed=seed) for seed in range(2000)])
    clouds[0, 20:] = np.nan
    fits = jl.fit_batch(PLANE, clouds, missing="drop")
    assert_allclose(fits.params["normal"][0], axes(clouds[0, :20])[2], atol=1e-10)
    covered = (
        np.abs(fits.params["normal"] - NORMAL) < stats.t.ppf(0.975, 27) * fits.stderr["normal"]
    )
    assert_allclose(covered.mean(axis=0), 0.95, atol=0.015)


def test_many_rows():
    points = sheet(40_001) + MAP
    found, normal = fit(PLANE, points), axes(points - MAP)[2]
    assert_allclose(found.params["normal"], normal, atol=1e-11)
    assert_allclose(found.scale, np.std((points - MAP) @ normal), rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (PLANE, {"noise": jl.noise.poisson}, "real line"),
        (PLANE, {"bounds": {"normal": (0, 1)}}, "no bounds"),
        (PLANE, {"fixed": {"normal": [0, 0, 0]}}, "cannot be zero"),
        (jl.Plane(toward=[0, 1]), {}, "3 coordinates"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(jl.InputError, match=message):
        fit(model, sheet(), **options)


@pytest.mark.parametrize(("rows", "thickness"), [(500, 0.05), (40_000, 0.05), (40_000, 1e-8)])
def test_a_plane_in_many_dimensions_matches_the_svd(rows, thickness):
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(12, 12)))[0]
    points = rng.normal(size=(rows, 12)) * np.r_[thickness, rng.uniform(3, 9, 11)] @ turn + 40
    _, spreads, ways = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    found = jl.maximize_likelihood(jl.Plane(), points)
    normal = found.params["normal"]
    np.testing.assert_allclose(normal * np.sign(normal @ ways[-1]), ways[-1], atol=1e-10)
    np.testing.assert_allclose(found.scale, spreads[-1] / rows**0.5, 1e-6)
