import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxlik as jl
from jaxlik import maximize_likelihood as fit
from tests.geometry import FRAME, MAP, axes, degrees, gain_nearby

LINE, SPHERE = jl.Line(), jl.Sphere()
LBFGS = optax.lbfgs()


def rod(rows=100, seed=0):
    rng = np.random.default_rng(seed)
    return np.column_stack([rng.uniform(-5, 5, rows), rng.normal(0, 0.05, (rows, 2))]) @ FRAME


def arc(angle, radius=10.0, noise=0.01, rows=60, seed=0):
    rng = np.random.default_rng(seed)
    turn = 1 + rng.uniform(0, angle, rows)
    return np.column_stack([np.cos(turn), np.sin(turn)]) * rng.normal(radius, noise, (rows, 1))


def from_line(points, point, direction):
    return np.linalg.norm(np.cross(points - point, direction), axis=1) / np.linalg.norm(direction)


def test_gaussian_lines_in_a_batch_and_their_errors():
    clouds = np.stack([rod(seed=seed) for seed in range(500)]) + MAP
    clouds[-1] = MAP
    fits = jl.fit_batch(LINE, clouds)
    assert fits.status[-1] == jl.Status.NOT_IDENTIFIABLE
    first, points = fits[0], clouds[0] - MAP
    assert_allclose(first.params["direction"], axes(points)[0], atol=1e-9)
    assert_allclose(first.point - MAP, points.mean(axis=0), atol=1e-8)
    distance = from_line(points, points.mean(axis=0), axes(points)[0])
    assert_allclose(first.predict(clouds[0]), distance, atol=1e-8)
    assert_allclose(first.scale, np.sqrt(np.mean(distance**2) / 2))
    density = stats.multivariate_normal([0, 0], first.scale**2)
    assert_allclose(first.loglik, density.logpdf(np.outer(distance, [1, 0])).sum())
    z = (fits.params["direction"] - FRAME[0]) / fits.stderr["direction"]
    assert 0.92 < np.mean(np.abs(z[:-1]) < 1.96) < 0.97


@pytest.mark.parametrize(("rows", "sigma"), [(100, np.array), (40_000, jl.relative)])
def test_the_closed_form_of_a_line_is_where_a_search_ends(rows, sigma):
    points = rod(rows) * [1, 1, 20] + MAP
    options = {"sigma": sigma(np.linspace(0.5, 2, rows)), "frequency": np.arange(rows) % 3}
    closed, searched = fit(LINE, points, **options), fit(LINE, points, optimizer=LBFGS, **options)
    assert closed.steps == 0
    assert_allclose(closed.loglik, searched.loglik, 1e-11)
    for name in ("point", "direction"):
        assert_allclose(closed.params[name], searched.params[name], 0, 1e-7)
        assert_allclose(closed.stderr[name], searched.stderr[name], 1e-6)


def test_a_line_through_few_points_has_the_intervals_of_a_pooled_regression():
    points = rod(5) @ FRAME.T * [1, 1e-3, 1e-3]
    slopes, squares, *_ = np.polyfit(points[:, 0], points[:, 1:], 1, full=True)
    half = stats.t.ppf(0.975, 6) * np.sqrt(squares.sum() / 6 / (5 * points[:, 0].var()))
    found = fit(LINE, points)
    low, high = found.confint()["direction"]
    assert (found.n_obs, found.dof) == (5, 6)
    assert_allclose([low[1:], high[1:]], [slopes[0] - half, slopes[0] + half], rtol=1e-6)


def test_a_line_with_the_right_sigma_has_a_chi2_of_one_per_degree():
    found = fit(LINE, rod(), sigma=0.05)
    assert found.chi2 / found.dof == pytest.approx(1, abs=2 * np.sqrt(2 / 196))
    assert "196 degrees of freedom" in (text := str(found.summary()))
    assert f"{found.chi2 / 196:.3g} per degree" in text


def test_the_intervals_of_a_line_s_point_lie_around_it():
    found = fit(LINE, rod() + MAP)
    for options in ({}, {"method": "bootstrap", "key": jax.random.key(0), "replicates": 400}):
        reach = (np.array(found.confint(**options)["point"]) - found.point) / found.stderr["point"]
        assert_allclose(reach, np.outer([-1.97, 1.97], np.ones(3)), rtol=0.25 if options else 0.01)


def test_the_bootstrap_of_a_point_does_not_wander_along_a_fixed_direction():
    found = fit(LINE, rod(), fixed={"direction": 2 * FRAME[0]})
    low, high = found.confint(method="bootstrap", key=jax.random.key(0), replicates=400)["point"]
    assert_allclose(high - low, 2 * 1.97 * found.stderr["point"], rtol=0.25)


def test_a_laplace_line_reaches_its_maximum_even_through_a_point():
    touches = 0
    for seed in range(20):
        points = rod(9, seed)
        found = fit(LINE, points, noise=jl.noise.laplace)

        def loglik(v, points=points, beta=found.beta):
            return np.sum(np.log(beta**2 / (2 * np.pi)) - beta * from_line(points, v[:3], v[3:]))

        best = np.append(found.point, found.params["direction"])
        assert_allclose(found.loglik, loglik(best))
        assert gain_nearby(loglik, best, 1e-3) < 1e-5
        assert np.all(found.stderr["point"] > 1e-3)
        touches += found.residuals.min() < 1e-6
    assert touches > 0


def test_a_line_in_clutter():
    points = np.vstack([rod(40), np.random.default_rng(1).uniform(-5, 5, (80, 3))])
    found = fit(LINE, points, noise=jl.noise.with_outliers(jl.noise.gaussian))
    assert degrees(found.params["direction"], axes(points[:40])[0]) < 0.1
    assert np.sum((found.outlier_probability < 0.5) != (np.arange(120) < 40)) <= 1


def test_a_line_in_two_dimensions():
    points = rod()[:, :2]
    found = fit(LINE, points)
    assert_allclose(found.params["direction"], axes(points)[0], atol=1e-12)
    assert_allclose(found.residuals, np.abs((points - points.mean(axis=0)) @ axes(points)[1]))
    assert fit(LINE, [[0, 0], [1, 0], [2, 0]]).status == jl.Status.EXACT_FIT


@pytest.mark.parametrize(("angle", "noise"), [(2 * np.pi, 0.3), (1, 0.01), (0.01, 1e-6)])
def test_a_circle_matches_scipy_also_at_map_coordinates(angle, noise):
    points = arc(angle, noise=noise) + MAP[:2]
    local = points - MAP[:2]

    def jacobian(v):
        offsets = local - v[:2]
        return -np.column_stack([offsets / np.hypot(*offsets.T)[:, None], np.ones(60)])

    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "method": "lm"}
    best = optimize.least_squares(
        lambda v: np.hypot(*(local - v[:2]).T) - v[2], [0, 0, 10], jacobian, **tight
    )
    errors = np.linalg.norm(np.linalg.pinv(best.jac), axis=1) * np.sqrt(2 * best.cost / 57)
    found = fit(SPHERE, points)
    values = np.append(found.params["center"] - MAP[:2], found.params["radius"])
    assert np.all(np.abs(values - best.x) < 1e-4 * errors)
    assert_allclose(np.append(found.stderr["center"], found.stderr["radius"]), errors, rtol=1e-4)
    assert_allclose(found.predict(points), best.fun, atol=1e-4 * noise)


def test_exact_and_degenerate_circles():
    exact = fit(SPHERE, [[1, 0], [0, 1], [-1, 0]])
    assert exact.status == jl.Status.EXACT_FIT
    assert_allclose([*exact.params["center"], exact.params["radius"]], [0, 0, 1], atol=1e-14)
    for points in (np.outer(np.arange(9), [0.1, 0.3]) + 7, np.ones((5, 2))):
        assert fit(SPHERE, points, strict=False).status == jl.Status.NOT_IDENTIFIABLE


def test_a_ball_of_known_radius_in_clutter():
    rng = np.random.default_rng(0)
    cap = rng.normal([0, 0, 1.5], 1, (50, 3))
    cap *= rng.normal(2, 0.01, (50, 1)) / np.linalg.norm(cap, axis=1, keepdims=True)
    points, noise = np.vstack([cap, rng.uniform(-5, 5, (70, 3))]), jl.noise.gaussian
    found = fit(SPHERE, points, noise=jl.noise.with_outliers(noise), fixed={"radius": 2.0})
    best = optimize.least_squares(lambda c: np.linalg.norm(cap - c, axis=1) - 2, np.zeros(3))
    assert np.all(np.abs(found.params["center"] - best.x) < 0.5 * found.stderr["center"])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LINE, {"noise": jl.noise.quantile(0.3)}, "no sign"),
        (LINE, {"bounds": {"point": (0, 1)}}, "no bounds"),
        (SPHERE, {"fixed": {"radius": -1.0}}, "positive"),
        (SPHERE, {"y": np.ones(100)}, "no y"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(jl.InputError, match=message):
        fit(model, rod(), **options)
