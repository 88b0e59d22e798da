"""What each plot draws."""

import io
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxlik as jl
from jaxlik.plot.sampling import SEED_COUNT, sample_curves, select_extremes

rng = np.random.default_rng(0)
X = np.linspace(0, 4, 30)
Y = 1 + 2 * X + 0.3 * rng.normal(size=30)
FRAME = pd.DataFrame({"time": X, "signal": Y, "other": X**2})


def line(x, a=0.0, b=1.0):
    return a + b * jnp.asarray(x["time"])


def subplot(**options):
    return Figure().add_subplot(**options)


def drawn(ax):
    """The artists by label, once they have been rendered."""
    ax.figure.draw_without_rendering()
    handles, labels = ax.get_legend_handles_labels()
    return dict(zip(labels, handles, strict=True))


@pytest.fixture(scope="module")
def fit():
    return jl.maximize_likelihood(jl.Linear(), FRAME.time, FRAME.signal)


@pytest.mark.parametrize(
    "call",
    [
        (jl.Linear(), FRAME.time, FRAME.signal),
        ("signal ~ center(time)", FRAME),
        (jl.Basis(lambda x: np.column_stack([x**0, x])), FRAME.time, FRAME.signal),
        (line, FRAME, FRAME.signal),
    ],
    ids=["linear", "formula", "basis", "function"],
)
def test_a_curve_has_its_data_bands_and_titles(call):
    ax = subplot()
    assert jl.plot.fit(jl.maximize_likelihood(*call), ax=ax) is ax
    found = drawn(ax)
    assert set(found) == {"data", "fit", "95% confidence band", "95% prediction interval"}
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("time", "signal")
    np.testing.assert_allclose(found["data"][0].get_xydata(), np.column_stack([X, Y]))
    x, y = found["fit"].get_data()
    np.testing.assert_allclose(y, np.polyval(np.polyfit(X, Y, 1), x))


def test_sigma_gives_error_bars_and_scales_residuals():
    sigma, y = 0.1 + X / 10, np.where(X == 0, np.nan, Y)
    fit = jl.maximize_likelihood(jl.Linear(), X, y, sigma=sigma, missing="drop")
    bars = drawn(jl.plot.fit(fit, subplot()))["data"][2][0].get_segments()
    np.testing.assert_allclose(np.diff(bars, axis=1)[:, 0, 1], 2 * sigma[1:])
    points = drawn(jl.plot.residuals(fit, subplot()))["data"][0]
    np.testing.assert_allclose(points.get_ydata(), (fit.residuals / sigma)[1:])


def test_errors_in_x_count_in_the_residuals():
    fit = jl.maximize_likelihood(jl.Orthogonal(jl.Linear(), x_sigma=0.2), X, Y, sigma=0.1)
    points = drawn(jl.plot.residuals(fit, subplot()))["data"][0]
    np.testing.assert_allclose(points.get_ydata(), fit.residuals / np.hypot(0.1, 0.2 * fit.w[1]))


def test_many_points_become_a_density_and_many_columns_observed_against_fitted():
    x = rng.normal(size=(6000, 2))
    fit = jl.maximize_likelihood(jl.Linear(), x, x.sum(axis=1) + rng.normal(size=6000))
    found = drawn(jl.plot.fit(fit, subplot()))
    assert set(found) == {"6,000 points, as a density", "observed = fitted"}


def test_a_distribution_is_drawn_over_its_histogram():
    x, y = drawn(jl.plot.fit(jl.maximize_likelihood(jl.Constant(), y=Y), subplot()))[
        "fit"
    ].get_data()
    np.testing.assert_allclose(y, stats.norm.pdf(x, Y.mean(), Y.std()))


def test_a_shape_is_drawn_among_its_points():
    fit = jl.maximize_likelihood(jl.Plane(), FRAME[["time", "signal"]])
    ax = jl.plot.fit(fit, subplot())
    assert ax.get_ylabel() == "signal"
    np.testing.assert_allclose(fit.predict(drawn(ax)["fit"].get_xydata()), 0, atol=1e-12)
    fit = jl.maximize_likelihood(jl.Plane(), FRAME)
    assert set(drawn(jl.plot.fit(fit, subplot(projection="3d")))) == {"data", "fit"}
    with pytest.raises(jl.InputError, match="projection='3d'"):
        jl.plot.fit(fit, subplot())


def test_a_linear_profile_is_students(fit):
    ax = jl.plot.profile(fit, "w[1]", ax=subplot())
    w, deviance = drawn(ax)["profile"].get_data()
    t = (w - fit.w[1]) / fit.stderr["w"][1]
    np.testing.assert_allclose(deviance, 30 * np.log1p(t**2 / 28), atol=0.01)
    assert ax.get_xlabel() == "w[1]"


def test_a_linear_contour_is_the_f_ellipse(fit):
    ax = jl.plot.contour(fit, ax=subplot(), levels=[0.9])
    moves = ax.collections[-1].get_paths()[0].vertices - fit.w
    squares = np.sum(moves * np.linalg.solve(fit.covariance()[:2, :2], moves.T).T, axis=1)
    np.testing.assert_allclose(squares / 2, stats.f.ppf(0.9, 2, 28), rtol=0.01)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("w[0]", "w[1]")


def test_a_contour_has_the_shape_of_sandwich_errors():
    y = 1 + 2 * X + X**2 * (-1) ** np.arange(30) / 9
    fit = jl.maximize_likelihood(jl.Linear(), X, y, sigma=0.3).with_errors("sandwich")
    ax = jl.plot.contour(fit, ax=subplot(), levels=[0.9])
    moves = ax.collections[-1].get_paths()[0].vertices - fit.w
    squares = np.sum(moves * np.linalg.solve(fit.covariance(), moves.T).T, axis=1)
    np.testing.assert_allclose(np.sqrt(squares), stats.chi.ppf(0.9, 2), rtol=0.03)


def test_an_unknown_name_lists_the_known_ones(fit):
    with pytest.raises(jl.InputError, match=r"'w\[0\]', 'w\[1\]'.*got 'w'"):
        jl.plot.profile(fit, "w")


def assert_curve_is_drawn(ax, fit, x, transform=np.asarray):
    """The curve and its band, as straight segments on an x axis with this transform."""
    artists = drawn(ax)
    grid, curve = artists["fit"].get_data()
    vertices = artists["95% confidence band"].get_paths()[0].vertices
    band = vertices[1 : len(grid) + 1, 1], vertices[-2 : -len(grid) - 2 : -1, 1]
    with np.errstate(divide="ignore"):
        positions = transform(grid)
    actual = [np.interp(transform(x), positions, values) for values in (curve, *band)]
    expected = [fit.predict(x), *fit.confidence_band(x)]
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.ptp(expected))


def test_plot_resolves_a_narrow_line():
    def line(x, height=900.0, center=3010.0, width: jl.Positive = 2.0):
        return height * jnp.exp(-0.5 * ((x - center) / width) ** 2)

    x = np.arange(4096.0)
    y = np.asarray(line(x, 1000, 3011, 1.5)) + np.random.default_rng(0).normal(0, 5, 4096)
    fit = jl.maximize_likelihood(line, x, y)
    ax = jl.plot.fit(fit, subplot())
    np.testing.assert_allclose(max(drawn(ax)["fit"].get_ydata()), 1000, rtol=0.02)
    assert_curve_is_drawn(ax, fit, np.linspace(3000, 3020, 512))

    copied = pickle.loads(pickle.dumps(ax))  # although the model cannot be pickled
    np.testing.assert_array_equal(*(drawn(a)["fit"].get_xydata() for a in (ax, copied)))
    ax.set_xlim(3010.99, 3011.01)
    assert_curve_is_drawn(ax, fit, np.linspace(3010.99, 3011.01, 512))


def test_a_dose_response_curve_is_right_on_a_log_axis_that_is_set_later():
    def make_design(dose):
        return np.c_[dose**0, dose / (dose + 1e-7)]

    dose = np.append(0, np.geomspace(1e-9, 1e-1, 29))
    fit = jl.maximize_likelihood(jl.Basis(make_design), dose, make_design(dose) @ [1, 30] + Y / 9)
    ax = jl.plot.fit(fit, subplot())
    ax.set_xscale("log")
    assert_curve_is_drawn(ax, fit, np.geomspace(1e-10, 1e-1, 512), np.log)
    assert 1e-10 < ax.get_xlim()[0] < 1e-9


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sin(2 * np.pi * 399 * x),
        lambda x: 1.0 * (x > 0.3337),
        lambda x: np.exp(-(((x - 0.7) / 2e-6) ** 2)) + x,
    ],
    ids=["period of the grid", "step", "line one row wide"],
)
def test_samples_follow_a_curve(function):
    rows = np.linspace(0, 1, 200_001)
    seeds = rows[select_extremes(function(rows), SEED_COUNT)]
    x, (y,) = sample_curves(lambda x: function(x)[None], seeds)
    probes = np.append(rng.random(10_000), 0.7 + np.linspace(-1e-5, 1e-5, 99))
    np.testing.assert_allclose(np.interp(probes, x, y), function(probes), atol=5e-3)


def test_samples_follow_a_curve_on_a_log_y_axis():
    x, (y,) = sample_curves(lambda x: 1e-6 + np.exp(-300 * x)[None], np.array([0.0, 9.0]))
    probes = np.linspace(0, 0.1, 999)
    expected = np.log(1e-6 + np.exp(-300 * probes))
    np.testing.assert_allclose(np.interp(probes, x, np.log(y)), expected, atol=2e-3)


def test_a_narrow_density_keeps_its_height_beside_a_far_value():
    y = np.append(Y[1:], 1e6)
    fit = jl.maximize_likelihood(jl.Constant(), y=y, noise=jl.noise.laplace, sigma=1.0)
    assert max(drawn(jl.plot.fit(fit, subplot()))["fit"].get_ydata()) == pytest.approx(0.5, 1e-3)


def test_censored_rows_are_not_counted_at_their_limit():
    y = jl.Censored(np.minimum(Y, 6), np.where(Y < 6, Y, np.inf))
    heights, edges, _ = drawn(jl.plot.fit(jl.maximize_likelihood(jl.Constant(), y=y), subplot()))[
        "data"
    ].get_data()
    assert heights @ np.diff(edges) == pytest.approx(np.mean(Y < 6))


@pytest.mark.parametrize("plot", [jl.plot.fit, jl.plot.residuals])
def test_column_name_is_not_read_as_mathtext(plot):
    fit = jl.maximize_likelihood(jl.Linear(), pd.DataFrame({"US$_per_kg_in_$": X}), Y)
    ax = plot(fit, subplot())
    ax.figure.savefig(io.BytesIO())
    assert ax.get_xlabel() == "US$_per_kg_in_$"
