"""Bad input is refused by name, and a hard problem is solved or fails openly."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.common import START, assert_same, cauchy, curve, decay, fit, flat, line

LINE = jl.Polynomial(1)
X, Y = curve()


def with_value(values, row, value):
    return np.where(np.arange(len(values)) == row, value, values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": with_value(Y, 3, np.nan)}, "y is NaN at row 3.*missing='drop'"),
        ({"x": with_value(X, 5, np.inf), "missing": "drop"}, "x is infinite at row 5"),
        ({"y": Y[:-1]}, "x has 60 rows, but y has 59"),
        ({"x": [], "y": []}, "no rows"),
        ({"y": Y * np.nan, "missing": "drop"}, "No rows are left"),
        ({"y": None}, "y is missing"),
        ({"y": np.c_[Y, Y]}, "nothing is broadcast"),
        ({"y": Y + 1j}, "complex.*real and imaginary"),
        ({"model": lambda x, a, tau: a * jnp.exp(1j * x / tau)}, "complex.*real and imaginary"),
        ({"x": np.arange(60).astype("datetime64[s]")}, r"np.timedelta64\(1, 's'\)"),
        ({"y": ["1.5"] * 60}, "must hold numbers"),
        ({"start": {"a": 1.0}}, "'tau' has no start"),
        (
            {"start": {"a": 1.0, "tua": 1.0}},
            r"unknown name 'tua'.*\['a', 'tau', 'c', 'noise.beta'\]",
        ),
        ({"start": [1.0, 2.0]}, "dict by parameter name"),
        ({"start": {"a": 1.0, "tau": -1.0}}, r"start\['tau'\] must be positive"),
        ({"start": {"a": np.nan, "tau": 1.0}}, r"start\['a'\] must be finite"),
        ({"fixed": {"beta": 1.0}}, "Did you mean 'noise.beta'"),
        ({"bounds": {"a": (3, 4)}}, "outside bounds"),
        ({"bounds": {"a": (4, 3)}}, "low ≤ high"),
        ({"model": lambda x, a, tau: a * np.exp(-x / tau)}, "jnp.exp for np.exp"),
        ({"model": lambda x, a, tau: a * x if a > 0 else x}, "jnp.where"),
        ({"model": lambda x, *p: p[0] * x}, "have no names"),
        ({"model": jl.Linear}, "Call it"),
        ({"noise": lambda y, mu, beta: -np.abs(y - mu)}, "noise calls NumPy"),
        ({"noise": lambda y, mu: -((y - mu) ** 2) / X}, "fixed="),
        ({"noise": cauchy, "sigma": 0.1}, "declares none"),
        ({"sigma": -1.0}, "sigma must be positive"),
        ({"sigma": X[:5]}, "one value per row"),
        ({"frequency": np.full(60, 0.5)}, "whole number.*sigma="),
        ({"missing": "omit"}, "'raise' or 'drop'"),
        ({"optimizer": "lbfgs"}, "optax transformation"),
        ({"start": {"a": jl.each([1.0, 2.0]), "tau": 1.0}}, "fit_batch"),
        ({"model": jl.Plane(), "start": None}, "no y"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    with pytest.raises(jl.InputError, match=message):
        fit(**{"model": decay, "x": X, "y": Y, "start": START} | changes)


@pytest.mark.parametrize("noise", [jl.noise.gaussian, jl.noise.laplace])
def test_data_as_users_hold_it(noise):
    x, y = 1_700_000_000_000 + 7 * np.arange(60), np.float32(line()[1])
    clean = fit(LINE, 7.0 * np.arange(60), np.float64(y), noise=noise)
    held = fit(LINE, x, y, noise=noise)
    assert_allclose(
        [held.w[1], held.stderr["w"][1], held.loglik],
        [clean.w[1], clean.stderr["w"][1], clean.loglik],
        1e-9,
    )
    for one, other in [
        (x.tolist(), y.tolist()),
        (x[:, None], y),
        (x, y[:, None]),
        (jnp.array(x), jnp.array(y)),
    ]:
        assert_same(fit(LINE, one, other, noise=noise), held)
    assert fit(LINE, x, y[:, None], noise=noise).residuals.shape == (60, 1)
    masked = np.ma.masked_equal(with_value(y, 4, -999), -999)
    assert_same(
        fit(LINE, x, masked, noise=noise), fit(LINE, np.delete(x, 4), np.delete(y, 4), noise=noise)
    )
    with pytest.raises(jl.InputError, match="x is NaN at row 9"):
        fit(LINE, with_value(x, 9, np.nan), masked, noise=noise)


@pytest.mark.parametrize("noise", [jl.noise.gaussian, jl.noise.laplace])
def test_timestamps_in_a_function_model(noise):
    x, y = 1_700_000_000_000 + 1e5 * np.arange(60), np.sort(line()[1])
    by_function = fit(lambda x, a=0.0, b=0.0: a + b * x, x, y, noise=noise)
    exact = fit(LINE, x, y, noise=noise)
    assert_allclose(flat(by_function.params), flat(exact.params), 1e-6)
    assert_allclose(flat(by_function.stderr), flat(exact.stderr), 1e-3)


def test_units_far_apart_and_an_estimate_of_zero():
    def model(x, a, k, c):
        return a * jnp.exp(-k * x) + c

    plain = fit(model, X, Y, start={"a": 2.0, "k": 1.0, "c": 0.0})
    scaled = fit(model, 1e6 * X, 1e12 * Y, start={"a": 0.0, "k": 1e-6, "c": 0.0})
    assert_allclose(flat(scaled.params), flat(plain.params) * [1e12, 1e-6, 1e12, 1e-24], 1e-7)
    level = fit(LINE, [-1, 0, 1], [1, 2, 1])
    assert_allclose([level.w[1], level.stderr["w"][1]], [0, 3**-0.5], atol=1e-15)


def test_a_steep_sigmoid_whose_exp_overflows():
    x = np.r_[-2000, np.linspace(-3, 3, 40), 2000]
    y = 0.5 + np.tanh(x) / 2 + 0.01 * np.cos(9 * x)
    naive = fit(lambda x, k=1.0, c=0.3: 1 / (1 + jnp.exp(-k * (x - c))), x, y)
    assert_same(naive, fit(lambda x, k=1.0, c=0.3: 0.5 + jnp.tanh(k * (x - c) / 2) / 2, x, y))


@pytest.mark.parametrize("outlier", [1e15, 1e18, 1e37])
def test_a_perfect_line_with_one_outlier(outlier):
    x = np.arange(11.0)
    result = fit(LINE, x, with_value(1 + 2 * x, 4, outlier), noise=jl.noise.laplace)
    assert result.status == jl.Status.CONVERGED
    assert_allclose(result.w, [1, 2], 1e-12)
    assert np.isfinite(result.stderr["w"]).all()


def test_an_exact_curve():
    result = fit(decay, X, np.asarray(decay(X, 3.0, 1.5, 1.0)), start=START)
    assert (result.status, result.scale) == (jl.Status.EXACT_FIT, 0)
    assert_allclose(flat(result.params)[:3], [3, 1.5, 1], 1e-12)


def test_a_product_of_parameters_is_not_identifiable():
    with pytest.raises(jl.FitError, match="do not determine a, b\\.") as caught:
        fit(lambda x, a=1.0, b=1.0, c=0.0: a * b * x + c, X, Y)
    assert caught.value.fit.status == jl.Status.NOT_IDENTIFIABLE
    assert_allclose(caught.value.fit.predict(X), fit(LINE, X, Y).predict(X), 1e-6)


def test_more_parameters_than_rows():
    with pytest.warns(jl.FitWarning):
        result = fit(jl.Polynomial(3), [1, 2], [3, 5])
    assert_allclose(result.w, np.linalg.pinv(np.vander([1, 2], 4, increasing=True)) @ [3, 5])
    assert (
        fit(decay, [1, 2], [3, 2], start=START, strict=False).status == jl.Status.NOT_IDENTIFIABLE
    )


def test_a_start_on_a_saddle_is_left():
    x = np.linspace(0, 2, 40)
    result = fit(
        lambda x, a=0.0, k=0.0: a * jnp.sin(k * x), x, 2 * np.sin(1.3 * x) + 0.01 * np.cos(20 * x)
    )
    assert_allclose(np.abs(flat(result.params)[:2]), [2, 1.3], 1e-2)


def test_a_start_where_the_model_is_nan():
    with pytest.raises(jl.InputError, match="not finite at the start, at rows 0, 1, 2"):
        fit(lambda x, shift=3.0: jnp.log(x - shift), X, Y)


def test_a_weak_peak_among_bounds():
    def peaks(x, a1=50.0, m1=652.0, s1=1.5, a2=20.0, m2=658.0, s2=1.5, b0=10.0, b1=0.0):
        first, second = (jnp.exp(-0.5 * ((x - m) / s) ** 2) for m, s in ((m1, s1), (m2, s2)))
        return a1 * first + a2 * second + b0 + b1 * (x - 655)

    x = np.linspace(640, 670, 200)
    sigma = np.sqrt(np.asarray(peaks(x, 60, 652.5, 1.2, 12, 657, 1.8, 12, 0.1)))
    noise = np.random.default_rng(2).normal(size=(1000, 200))[500:]
    y = np.asarray(peaks(x, 60, 652.5, 1.2, 1.5, 657, 1.8, 12, 0.1)) + sigma * noise
    bounds = {"a1": (0, None), "a2": (0, None), "m1": (648, 655), "m2": (655, 662)}
    bounds |= {"s1": (0.2, 5), "s2": (0.2, 5)}
    narrow, vanished = (
        fit(peaks, x, y[k], sigma=sigma, bounds=bounds, strict=False) for k in (134, 56)
    )
    assert narrow.status == jl.Status.AT_BOUND
    assert narrow.chi2 < 199.843  # where SciPy's bounded search ends
    # A peak of no height has no place and no width.
    assert vanished.params["a2"] > 0 or vanished.status == jl.Status.NOT_IDENTIFIABLE


def test_out_of_steps():
    with pytest.raises(jl.FitError, match="max_steps") as caught:
        fit(decay, X, Y, start=START, max_steps=1)
    assert (caught.value.fit.status, caught.value.fit.steps) == (jl.Status.NOT_CONVERGED, 1)
    last = fit(decay, X, Y, start=START, max_steps=1, strict=False)
    assert not last.ok
    assert np.isfinite(flat(last.params)).all()


def test_a_scale_that_collapses_has_no_maximum():
    result = fit(jl.Constant(), y=[1.0] * 9 + [2, 3, 0], noise=cauchy, strict=False)
    assert result.status == jl.Status.NO_MAXIMUM
    assert "sigma=" in result.message
