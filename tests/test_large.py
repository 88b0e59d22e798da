"""Data that is read in blocks gives what the same rows give when held whole."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxlik as jl
from tests.common import START, assert_same, cauchy, curve, decay, fit, flat

COPIES = 661  # of 61 rows: more than are held whole, and not a round number


@pytest.mark.parametrize(
    ("model", "noise"),
    [
        (jl.Polynomial(3), jl.noise.gaussian),
        (jl.Polynomial(1), jl.noise.laplace),
        (jl.Polynomial(1), cauchy),
        (decay, jl.noise.gaussian),
        (decay, jl.noise.laplace),
    ],
)
def test_repeated_rows_equal_frequencies(model, noise):
    x, y = curve(61, df=3)
    options = {"noise": noise, "start": START if model is decay else None}
    long_x, long_y = x.repeat(COPIES), y.repeat(COPIES)
    long_x[: 3 * COPIES] = np.nan  # whole tiles count nowhere
    large = fit(model, long_x, long_y, missing="drop", **options)
    small = fit(model, x[3:], y[3:], frequency=COPIES, **options)
    assert_allclose(flat(large.params), flat(small.params), 1e-7)
    assert_allclose([large.loglik, large.n_obs], [small.loglik, small.n_obs], 1e-10)
    if noise is not jl.noise.laplace:  # whose bandwidth is taken from a sample
        assert_same(large, small)


def test_a_rare_column_and_an_ill_conditioned_one():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(50_000), 1.7e9 + rng.uniform(0, 1000, 50_000), np.arange(50_000) == 777]
    y = 0.01 * (x[:, 1] - 1.7e9) + 5 * x[:, 2] + rng.normal(size=50_000)
    exact = np.linalg.lstsq(x - [0, 1.7e9, 0], y)[0]
    assert_allclose(fit(jl.Linear(intercept=False), x, y).w[1:], exact[1:], 1e-7)


def test_a_peak_too_narrow_for_a_sample():
    def peak(x, height, centre, width, level, xp=jnp):
        return height * xp.exp(-(((x - centre) / width) ** 2)) + level

    x = np.arange(200_000.0)
    y = peak(x, 9, 70_001, 6, 1, np) + np.random.default_rng(0).normal(size=len(x))
    start = {"height": 7, "centre": 70_004, "width": 8, "level": 0}
    exact, _ = optimize.curve_fit(lambda x, *p: peak(x, *p, np), x, y, list(start.values()))
    assert_allclose(flat(fit(peak, x, y, start=start).params)[:4], exact, 1e-3)


def test_large_data_that_changed_is_noticed():
    x, y = curve(40_000)
    result = fit(jl.Polynomial(3), x, y)
    assert_allclose(result.residuals, y - result.predict(x), atol=1e-12)
    y[123] += 1e-3
    with pytest.raises(jl.InputError, match="data have changed"):
        _ = result.residuals
    y[5] = np.inf
    with pytest.raises(jl.InputError, match="y is infinite at row 5"):
        fit(jl.Polynomial(3), x, y)


def test_fewer_rows_are_read_in_blocks_if_they_are_wide():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16_411, 65)) + 3
    y = x @ rng.normal(size=65) + rng.normal(size=len(x))
    found = jl.maximize_likelihood(jl.Linear(intercept=False), x, y)
    w, (squares,), *_ = np.linalg.lstsq(x, y)
    variances = np.diag(np.linalg.inv(x.T @ x)) * squares / (len(x) - 65)
    np.testing.assert_allclose([found.w, found.stderr["w"]], [w, variances**0.5], 1e-9)
