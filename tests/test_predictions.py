"""Predictions, residuals, bands, R², plots and scikit-learn's score agree, under every noise."""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.metrics import r2_score

import jaxlik as jl
from jaxlik import maximize_likelihood, noise
from jaxlik.noise.response import find_response
from jaxlik.sklearn import LikelihoodRegressor
from tests import common

rng = np.random.default_rng(0)
X = np.linspace(0, 2, 100)
ERROR = rng.normal(size=100)
REAL, POSITIVE = 0.3 + X + 0.5 * ERROR, np.exp(0.5 * X + 0.3 * ERROR)
COUNTS = rng.negative_binomial(4, 4 / (4 + np.exp(1 + 0.5 * X)))
IS_KEPT, PROBABILITY = rng.random(100) > 0.3, special.expit(X - 1)
TRIALS, SIGMA = rng.integers(5, 30, 100), 0.4 + 0.1 * (np.arange(100) % 3)
SUCCESSES = rng.binomial(TRIALS, PROBABILITY)


def compute_truncated_normal_mean(mu, scale):
    return stats.truncnorm.mean(-mu / scale, np.inf, mu, scale)


def compute_hurdle_mean(mu, params):
    return (1 - params["noise.zero_fraction"]) * mu / -np.expm1(-mu)


def compute_varied_mean(mu, params):
    return mu * special.expit(-np.polyval(params["noise.zero_fraction.w"][::-1], X))


class Case(NamedTuple):
    noise: Any
    y: np.ndarray
    mean: Any = lambda mu, params: mu  # the expected response
    trials: Any = None
    sigma: Any = None


CASES = {
    "gaussian": Case(noise.gaussian, REAL, sigma=SIGMA),
    "student_t": Case(noise.student_t, REAL + 0.1 * ERROR**3),
    "huber": Case(noise.huber(), REAL),
    "laplace": Case(noise.laplace, REAL),
    "cauchy": Case(noise.cauchy, REAL),
    "logistic": Case(noise.logistic, REAL),
    "quantile": Case(noise.quantile(0.7), REAL),
    "poisson": Case(noise.poisson, COUNTS),
    "negative_binomial": Case(noise.negative_binomial, COUNTS),
    "bernoulli": Case(noise.bernoulli, rng.binomial(1, PROBABILITY)),
    "binomial": Case(noise.binomial, SUCCESSES, trials=TRIALS),
    "beta_proportion": Case(noise.beta_proportion, special.expit(REAL - 1)),
    "gamma": Case(noise.gamma, POSITIVE),
    "weibull": Case(noise.weibull, POSITIVE),
    "lognormal": Case(noise.lognormal, POSITIVE, sigma=0.3),
    "with_outliers": Case(noise.with_outliers(noise.gaussian), REAL + 20 * (ERROR > 1.5)),
    "truncated": Case(
        noise.truncated(noise.gaussian, 0),
        np.abs(REAL),
        lambda mu, params: compute_truncated_normal_mean(mu, SIGMA),
        sigma=SIGMA,
    ),
    "zero_inflated": Case(
        noise.zero_inflated(noise.truncated(noise.poisson, 1)),
        COUNTS * IS_KEPT,
        compute_hurdle_mean,
    ),
    "vary": Case(
        noise.vary(noise.zero_inflated(noise.poisson), zero_fraction=jl.Linear()),
        COUNTS * IS_KEPT,
        compute_varied_mean,
    ),
}


@cache
def fit_regressor(name):
    case = CASES[name]
    fixed = None if case.trials is None else {"noise.trials": case.trials}
    regressor = LikelihoodRegressor(noise=case.noise, fixed=fixed)
    return regressor.fit(X[:, None], case.y, sigma=case.sigma)


def test_the_table_has_every_noise_and_combinator():
    assert set(CASES) == set(noise.__all__) - {"Noise", "define"}


@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_each_other_and_with_the_scale_of_y(name):
    case, regressor = CASES[name], fit_regressor(name)
    fit, link = regressor.fit_, case.noise.link
    inverse_link = {"identity": np.asarray, "log": np.exp, "logit": special.expit}[link]
    expected = case.mean(inverse_link(fit.w[0] + fit.w[1] * X), fit.params)
    y = case.y if case.trials is None else case.y / case.trials
    weights = None if np.ndim(case.sigma) == 0 else case.sigma**-2

    assert_allclose(fit.predict(), expected, rtol=1e-9)
    assert_allclose(fit.residuals, y - expected, atol=1e-9)
    assert_allclose(fit.r_squared, r2_score(y, expected, sample_weight=weights), rtol=1e-9)
    assert_allclose(regressor.score(X[:, None], case.y, weights, sigma=case.sigma), fit.r_squared)
    low, high = fit.confidence_band()
    assert np.all((case.noise.support.low < low) & (low < expected) & (expected < high))

    ax = jl.plot.residuals(fit, Figure().add_subplot())
    standardized = ax.containers[0][0].get_ydata()
    if case.sigma is None:
        assert_allclose(standardized, y - expected, atol=1e-9)
    else:
        residuals = np.log(y / expected) if name == "lognormal" else y - expected
        assert_allclose(standardized, residuals / case.sigma, atol=1e-9)
        assert_allclose(fit.chi2, np.sum(standardized**2))


@pytest.mark.parametrize("name", ["binomial", "truncated"])
def test_the_plotted_curve_is_the_response(name):
    case, fit = CASES[name], fit_regressor(name).fit_
    ax = jl.plot.fit(fit, Figure().add_subplot())
    (curve,) = (line for line in ax.lines if line.get_label() == "fit")
    assert_allclose(np.interp(X, *curve.get_data()), fit.predict(), rtol=1e-3)
    y = case.y if case.trials is None else case.y / case.trials
    assert_allclose(ax.containers[0][0].get_ydata(), y)


def compute_conditional_mean(distribution, low, high):
    return distribution.expect(lambda y: y, lb=low, ub=high, conditional=True)


OWN_GAUSSIAN = noise.define(noise.gaussian, cdf=noise.gaussian.cdf, mean=lambda mu, beta: mu)
FRACTIONS = {"zero_fraction": 0.3, "outlier_fraction": 0.1}
POISSON = stats.poisson(0.4)
# The noise, its parameters, and the response at mu = 0.4.
RESPONSES = {
    "gaussian far in a tail": (
        noise.truncated(noise.gaussian, 8, 9),
        {"beta": 16.0},
        stats.truncnorm.mean(7.6 * 4, 8.6 * 4, 0.4, 0.25),
    ),
    "student_t": (
        noise.truncated(noise.student_t, 0),
        {"beta": 4.0, "df": 3.0},
        compute_conditional_mean(stats.t(3, 0.4, 0.5), 0, np.inf),
    ),
    "gamma": (
        noise.truncated(noise.gamma, 0, 0.5),
        {"shape": 0.7},
        compute_conditional_mean(stats.gamma(0.7, scale=0.4 / 0.7), 0, 0.5),
    ),
    "beta_proportion": (
        noise.truncated(noise.beta_proportion, 0.3),
        {"precision": 10.0},
        compute_conditional_mean(stats.beta(4, 6), 0.3, 1),
    ),
    "negative_binomial": (
        noise.truncated(noise.negative_binomial, 0.5, 4.5),
        {"alpha": 2.0},
        compute_conditional_mean(stats.nbinom(0.5, 0.5 / 0.9), 1, 4),
    ),
    "binomial": (
        noise.zero_inflated(noise.truncated(noise.binomial, 1)),
        {"trials": 5.0},
        0.7 * 0.4 / (1 - 0.6**5),
    ),
    "limits that keep the zeros": (
        noise.truncated(noise.zero_inflated(noise.poisson), None, 1),
        {},
        0.7 * POISSON.pmf(1) / (0.3 + 0.7 * POISSON.cdf(1)),
    ),
    "nested limits, without the outliers": (
        noise.truncated(noise.with_outliers(noise.truncated(noise.gaussian, 0, 3)), -1, 1),
        {"beta": 1.0},
        stats.truncnorm.mean(-0.4, 0.6, 0.4),
    ),
    "own noise": (
        noise.truncated(OWN_GAUSSIAN, 0),
        {"beta": 1.0},
        compute_truncated_normal_mean(0.4, 1.0),
    ),
    "own noise whose mean is not mu": (
        noise.zero_inflated(noise.define(noise.lognormal, mean=noise.lognormal.mean)),
        {"beta": 1.0},
        0.4,
    ),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_the_response_is_the_mean_of_y_as_observed(name):
    combined, values, expected = RESPONSES[name]
    mean, low, high = jax.jit(find_response(combined).__call__)(0.4, values | FRACTIONS)
    assert_allclose(mean, expected, rtol=1e-7)
    assert low < mean < high


@pytest.mark.parametrize("name", ["laplace", "quantile", "cauchy", "lognormal", "weibull"])
def test_a_median_quantile_or_scale_stays_the_response(name):
    assert find_response(noise.zero_inflated(noise.truncated(CASES[name].noise, 0.5))) is None


def test_the_band_includes_the_uncertainty_of_the_noise():
    fit = fit_regressor("zero_inflated").fit_.with_errors("observed")

    def compute_log_mean(params):
        mu = jnp.exp(params["w"][0] + params["w"][1] * X)
        return jnp.log((1 - params["noise.zero_fraction"]) * mu / -jnp.expm1(-mu))

    log_mean, stderr = fit.derived(compute_log_mean)
    low, high = np.log(fit.confidence_band())
    assert_allclose((low + high) / 2, log_mean)
    assert_allclose((high - low) / 2, stats.norm.ppf(0.975) * stderr)


def test_zero_inflated_prediction_is_the_mean_of_y():
    y = rng.poisson(6, 400) * (rng.random(400) > 0.3)
    inflated = noise.zero_inflated(noise.poisson)
    fit = maximize_likelihood(jl.Constant(), np.zeros(400), y, noise=inflated)
    assert_allclose(fit.predict(np.zeros(1)), y.mean(), rtol=1e-6)  # exact at the maximum
    assert_allclose(fit.predict(np.zeros(1), kind="mu"), fit.w)
    with pytest.raises(jl.InputError, match="kind must be 'response' or 'mu'"):
        fit.predict(kind="link")


def test_binomial_residuals_are_proportions():
    fit = fit_regressor("binomial").fit_
    assert_allclose(fit.residuals, SUCCESSES / TRIALS - fit.predict(X), atol=1e-12)


def test_new_rows_need_the_values_on_which_the_response_depends():
    with pytest.raises(jl.InputError, match="Pass sigma="):
        fit_regressor("truncated").predict(X[:, None])
    regressor, rows = fit_regressor("binomial"), slice(None, None, -1)
    with pytest.raises(jl.InputError, match=r"Pass fixed=\{'noise.trials'"):
        regressor.score(X[rows, None], SUCCESSES[rows])
    score = regressor.score(X[rows, None], SUCCESSES[rows], fixed={"noise.trials": TRIALS[rows]})
    assert_allclose(score, regressor.fit_.r_squared)


def test_a_censored_row_adds_its_deviance_to_chi2():
    low, high = REAL.copy(), REAL.copy()
    low[:2], high[:2] = [-9, REAL[1] - 0.5], [np.inf, REAL[1] + 0.5]
    fit = maximize_likelihood(jl.Linear(), X, jl.Censored(low, high), sigma=0.5)
    mu = np.polyval(fit.w[::-1], X)
    probability = stats.norm.cdf(high[:2], mu[:2], 0.5) - stats.norm.cdf(low[:2], mu[:2], 0.5)
    deviance = -2 * np.log(probability / [1, 2 * stats.norm.cdf(1) - 1]).sum()
    assert_allclose(fit.chi2, deviance + np.sum(((REAL - mu)[2:] / 0.5) ** 2))


# With no x


def test_predict_defaults_to_the_fitted_rows():
    x, y = common.curve()
    fit = maximize_likelihood(common.decay, x, y, start=common.START)
    assert_allclose(fit.predict(), fit.predict(x))
    assert_allclose(fit.confidence_band(), fit.confidence_band(x))
    assert_allclose(jax.jit(lambda fit: fit.predict())(fit), fit.predict(x))


def test_the_fitted_rows_have_their_own_sigma():
    fit = fit_regressor("gaussian").fit_
    half_width = np.diff(fit.confidence_band(), axis=0)[0] / 2
    stderr = half_width / stats.norm.ppf(0.975)
    expected = stats.norm(fit.predict(), np.hypot(SIGMA, stderr))
    assert_allclose(fit.prediction_interval(), expected.interval(0.95))
    assert_allclose(fit.posterior().predictive().std, expected.std())
    assert_allclose(fit.predictive().log_prob(REAL).sum(), fit.loglik)
    assert_allclose(fit.predictive(sigma=2 * SIGMA).std, 2 * SIGMA)


def test_dropped_rows_are_predicted_if_they_have_an_x():
    x, y = np.where(np.arange(100) == 3, np.nan, X), np.where(np.arange(100) == 5, np.nan, REAL)
    fit = maximize_likelihood(jl.Linear(), x, y[:, None], missing="drop")
    assert_allclose(fit.predict(), np.polyval(fit.w[::-1], x)[:, None])


def test_fitted_rows_of_a_formula_whose_term_reads_other_rows():
    fit = maximize_likelihood("y ~ I(x - x.mean())", pd.DataFrame({"x": X, "y": REAL}))
    assert_allclose(fit.predict(), np.polyval(np.polyfit(X, REAL, 1), X))


def test_fitted_rows_of_a_batch():
    fits = jl.fit_batch(jl.Linear(), X, np.stack([REAL, np.nan * REAL]))
    assert_allclose(fits.predict(), [np.polyval(np.polyfit(X, REAL, 1), X), np.nan * X])


def test_fitted_rows_of_joint_terms_shapes_and_orthogonal_fits():
    points = np.c_[X, REAL]
    plane = maximize_likelihood(jl.Plane(), points)
    assert_allclose(plane.predict(), points @ plane.params["normal"] + plane.params["offset"])
    terms = {
        "short": jl.Term(jl.Linear(), X[:7], REAL[:7]),
        "orthogonal": jl.Term(jl.Orthogonal(jl.Linear(), x_sigma=0.1), X, REAL, sigma=0.5),
    }
    joint = jl.fit_joint(terms)
    for name, term in terms.items():
        assert_allclose(joint[name].predict(), np.polyval(joint[name].w[::-1], term.x))


def test_constant_has_one_row_unless_the_rows_differ():
    fit = maximize_likelihood(jl.Constant(), y=REAL, sigma=SIGMA)
    assert fit.predict().shape == fit.predictive(sigma=0.5).std.shape == (1,)
    assert_allclose(fit.predictive().std, SIGMA)
