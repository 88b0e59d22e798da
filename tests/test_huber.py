"""Huber's M-estimator, against statsmodels and against its estimating equations."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats

import jaxlik as jl
from tests.common import START, curve, decay, fit, line, np_decay

HUBER, K = jl.noise.huber(), 1.345
NORMAL_MOMENT = stats.norm.expect(lambda z: np.minimum(z**2, K**2), lb=-9, ub=9, points=[-K, K])
X = np.linspace(1, 10, 40)
Y = 2 + 0.5 * X + np.random.default_rng(0).normal(0, 0.05, 40)


def replace_row(value):
    return np.where(np.arange(40) == 33, value, Y)


def test_huber_resists_one_gross_outlier():
    result = fit(jl.Linear(), X, replace_row(9999), noise=HUBER)
    expected = sm.RLM(replace_row(9999), sm.add_constant(X)).fit()
    assert_allclose(result.w, expected.params, rtol=0.01)
    assert_allclose(result.stderr["w"], expected.bse, rtol=0.5)


@pytest.mark.parametrize("outlier", [8.0, 9999, -1e12, 9.97e36])
def test_estimates_scale_and_errors_are_those_of_proposal_2(outlier):
    result = fit(jl.Linear(), X, replace_row(outlier), noise=HUBER)
    scale = sm.robust.scale.HuberScale(d=K, tol=1e-13, maxiter=1000)
    model = sm.RLM(replace_row(np.clip(outlier, -10, 10)), sm.add_constant(X))
    expected = model.fit(scale_est=scale, conv="coefs", tol=1e-13, maxiter=1000)
    assert_allclose([*result.w, result.scale], [*expected.params, expected.scale], rtol=1e-6)
    assert_allclose(result.stderr["w"], expected.bse, rtol=1e-5)
    loglik = HUBER(replace_row(outlier), result.predict(X), result.beta).sum()
    assert_allclose(result.loglik, loglik, rtol=1e-9)


def test_a_curve_with_relative_sigma_solves_the_estimating_equations():
    x, y = curve(df=1.5)
    result = fit(decay, x, y, noise=HUBER, start=START, sigma=jl.relative(1 + x))
    a, tau, c = (result.params[name] for name in ("a", "tau", "c"))
    psi = np.clip((y - np_decay(x, a, tau, c)) / (result.scale * (1 + x)), -K, K)
    jacobian = np.stack([np.exp(-x / tau), x * np.exp(-x / tau), np.ones_like(x)])
    assert_allclose(jacobian @ (psi / (1 + x)), 0, atol=1e-7)
    assert_allclose(psi @ psi, (len(x) - 3) * NORMAL_MOMENT, rtol=1e-7)


def test_an_exact_line_with_an_outlier_is_an_exact_fit():
    result = fit(jl.Linear(), X, np.where(np.arange(40) == 33, 50, 2 + 0.5 * X), noise=HUBER)
    assert result.ok
    assert_allclose(result.confint()["w"], [[2, 0.5]] * 2)
    assert_allclose([*result.w, result.scale], [2, 0.5, 0], atol=1e-10)


def test_a_group_of_two_outliers_lies_between_them():
    group = 1.0 * (np.arange(40) < 2)
    result = fit(jl.Linear(), group, Y - 0.5 * X + np.r_[3, 5, np.zeros(38)], noise=HUBER)
    assert 3 < result.w[1] < 5


def test_many_rows_give_the_fit_of_their_frequencies():
    x, y = line(df=1.5)
    small = fit(jl.Linear(), x, y, noise=HUBER, frequency=600)
    large = fit(jl.Linear(), x.repeat(600), y.repeat(600), noise=HUBER)
    for name in ("w", "scale", "loglik"):
        assert_allclose(getattr(large, name), getattr(small, name), rtol=1e-6)
    assert_allclose(large.stderr["w"], small.stderr["w"], rtol=1e-5)


def test_gradient_matches_differences():
    def compute_loss(shift):
        result = fit(jl.Linear(), X, replace_row(20) + shift * np.sin(X), noise=HUBER)
        return result.w[1] + result.scale + result.stderr["w"][0] + 1e-3 * result.loglik

    expected = (compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6
    assert_allclose(jax.grad(compute_loss)(0.0), expected, rtol=1e-5)


def test_a_tight_prior_sets_the_errors():
    prior = {"w": jl.prior.normal(np.array([2, 0.5]), 1e-5)}
    assert_allclose(fit(jl.Linear(), X, Y, noise=HUBER, prior=prior).stderr["w"], 1e-5, rtol=0.01)
