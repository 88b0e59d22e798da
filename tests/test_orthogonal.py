import json

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import spatial, stats

import jaxlik as jl
from jaxlik import maximize_likelihood as fit
from tests.geometry import shared

# Each curve for NumPy or JAX, its true values, and the shape of a row of x.
CURVES = {
    "decay": (lambda xp, x, a, b, c: a * xp.exp(-x / b) + c, (5.0, 1.5, 1.0), ()),
    "peak": (lambda xp, x, a, b, c: a * xp.exp(-(((x - b) / c) ** 2)), (4.0, 2.5, 0.8), ()),
    "surface": (lambda xp, x, a, b, c: a * x[:, 0] ** b + c * x[:, 1] ** 2, (2.0, 1.5, 0.3), (2,)),
}


def test_pearson_and_york():
    x, y, wx, wy = np.loadtxt(shared("pearson_york.csv"), delimiter=",", skiprows=1).T
    wanted = json.loads(shared("pearson_york.json").read_text())["york"]["recomputed"]
    found = fit(jl.Orthogonal(jl.Polynomial(1), x_sigma=wx**-0.5), x, y, sigma=wy**-0.5)
    assert_allclose(found.w, [wanted["intercept"], wanted["slope"]], rtol=1e-9)
    assert_allclose(found.stderr["w"], [wanted["se_intercept"], wanted["se_slope"]], rtol=1e-6)
    assert_allclose(found.chi2, wanted["chi2"])
    assert_allclose(found.loglik, (np.log(wy / (2 * np.pi)).sum() - wanted["chi2"]) / 2)
    observed = [wanted[f"se_{name}_observed_information"] for name in ("intercept", "slope")]
    assert_allclose(found.with_errors("observed").stderr["w"], observed, rtol=1e-6)
    assert_allclose(found.predict([0, 1]), np.cumsum(found.w))
    assert_allclose(found.residuals, y - found.w[0] - found.w[1] * x)


def test_an_exact_x_gives_weighted_least_squares():
    x, y, sigma = np.random.default_rng(0).uniform(1, 2, (3, 20))
    found = fit(jl.Orthogonal(jl.Polynomial(1), x_sigma=0), x, y, sigma=sigma)
    assert_allclose(found.w, np.polyfit(x, y, 1, w=1 / sigma)[::-1])


@pytest.mark.parametrize("name", CURVES)
def test_curves_match_odrpack(name):
    odrpack = pytest.importorskip("odrpack")
    (curve, true, row), rng = CURVES[name], np.random.default_rng(0)
    x, x_sigma = rng.uniform(0.5, 5, (80, *row)), rng.uniform(0.03, 0.1, (80, *row))
    sigma = rng.uniform(0.05, 0.15, 80)
    y, x, start = (
        rng.normal(curve(np, x, *true), sigma),
        rng.normal(x, x_sigma),
        np.array(true) * 1.1,
    )
    peer = odrpack.odr_fit(
        lambda x, beta: curve(np, x.T, *beta),
        np.ascontiguousarray(x.T),
        y,
        start,
        weight_x=np.ascontiguousarray(x_sigma.T**-2),
        weight_y=sigma**-2,
        diff_scheme="central",
        sstol=1e-15,
        partol=1e-15,
        maxit=500,
    )
    model = jl.Orthogonal(lambda x, a, b, c: curve(jnp, x, a, b, c), x_sigma=x_sigma)
    found = fit(model, x, y, sigma=jl.relative(sigma), start=dict(zip("abc", start, strict=True)))
    assert_allclose([found.params[key] for key in "abc"], peer.beta, rtol=1e-7)
    assert_allclose([found.stderr[key] for key in "abc"], peer.sd_beta, rtol=1e-5)
    assert_allclose(found.scale**2 * 80, peer.sum_square, rtol=1e-9)


def test_a_laplace_line_is_the_best_through_any_two_points():
    rng = np.random.default_rng(0)
    true = rng.uniform(0, 10, 25)
    x, y = true + rng.laplace(0, 0.2, 25), 1 + 2 * true + rng.laplace(0, 0.1, 25)
    model = jl.Orthogonal(jl.Polynomial(1), x_sigma=0.2)
    found = fit(model, x, y, sigma=0.1, noise=jl.noise.laplace)
    i, j = np.triu_indices(25, 1)
    slope = ((y[j] - y[i]) / (x[j] - x[i]))[:, None]
    distance = (y - y[i, None] - slope * (x - x[i, None])) / np.hypot(1, 2 * slope)
    assert_allclose(found.loglik, stats.laplace.logpdf(distance, scale=0.1).sum(axis=1).max())


@pytest.mark.parametrize(
    ("model", "x_sigma", "options", "message"),
    [
        (jl.Linear(), 0.1, {"sigma": None}, "needs sigma"),
        (jl.Linear(), 0.1, {"sigma": [1, 1, 0, 1]}, "sigma must be positive.*row 2"),
        (jl.Linear(), 0.1, {"y": [1, np.nan, 2, 3]}, "y is NaN at row 1"),
        (jl.Linear(), 0.1, {"noise": jl.noise.poisson}, "real line"),
        (jl.Linear(), [1, -1, 1, 1], {}, "x_sigma.*row 1"),
        (jl.Linear(), [1, np.nan, 1, 1], {}, "x_sigma.*row 1"),
        (jl.Linear(), [1, 1], {}, "x_sigma has shape"),
        (jl.Basis(np.vander), 0.1, {}, "slope in x"),
        (lambda x, a=1.0: a * jnp.cumsum(x), 0.1, {}, "that row alone"),
    ],
)
def test_bad_input(model, x_sigma, options, message):
    options = {"y": [1, 2, 2, 3], "sigma": 0.1} | options
    with pytest.raises(jl.InputError, match=message):
        fit(jl.Orthogonal(model, x_sigma=x_sigma), [0, 1, 2, 3], **options)


def test_each_foot_is_the_nearest_on_a_sharp_peak():
    def peak(x, a, at, width, xp=jnp):
        return a * xp.exp(-0.5 * ((x - at) / width) ** 2)

    def brute_force(values):
        grid = np.linspace(-2, 2, 150_001)
        curve = spatial.KDTree(np.c_[grid / 0.2, peak(grid, *values, np) / 0.1])
        return np.sum(curve.query(np.c_[x / 0.2, y / 0.1])[0] ** 2)

    rng, true = np.random.default_rng(0), np.linspace(-1, 1, 100)
    x, y = rng.normal(true, 0.2), rng.normal(peak(true, 10, 0, 0.15, np), 0.1)
    model = jl.Orthogonal(lambda x, a=9.0, at=0.1, width=0.2: peak(x, a, at, width), x_sigma=0.2)
    found = fit(model, x, y, sigma=0.1)
    values = np.array([found.params[name] for name in found.names])
    assert_allclose(found.chi2, brute_force(values), rtol=1e-4)
    for move in np.linalg.cholesky(found.covariance()).T / 3:
        assert min(brute_force(values + move), brute_force(values - move)) > found.chi2
