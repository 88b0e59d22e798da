"""The default intervals near the end of a range and with few rows, against exact ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxlik as jl
from tests.common import fit

X = np.linspace(-5, 5, 101)
DESIGN = np.c_[np.exp(-X * X / 2), np.ones(101)]
ERRORS = np.sqrt(np.diag(np.linalg.inv(DESIGN.T @ DESIGN)))
NOISE = np.random.default_rng(0).normal(size=(2000, 101))
RESIDUALS = NOISE[0] - DESIGN @ np.linalg.lstsq(DESIGN, NOISE[0])[0]
Z = stats.norm.ppf(0.975)


def peak(x, area: jl.Positive = 1.0, baseline=0.0):
    return area * jnp.exp(-x * x / 2) + baseline


def fit_area(area, model=peak, **options):
    """Data whose unconstrained estimate is this many standard errors."""
    return fit(model, X, area * ERRORS[0] * DESIGN[:, 0] + RESIDUALS, sigma=1.0, **options)


def test_default_interval_of_a_weak_positive_amplitude():
    truth = ERRORS[0] / 2
    fits = jl.fit_batch(peak, X, truth * DESIGN[:, 0] + NOISE, sigma=1.0)
    low, high = fits.confint()["area"]
    assert np.mean((low <= truth) & (truth <= high)) > 0.93  # members on the bound included
    assert np.all(high < fits.params["area"] + 2.5 * ERRORS[0])


@pytest.mark.parametrize("area", [0.01, 0.3, 3, 100])
def test_an_amplitude_has_the_interval_of_least_squares(area):
    expected = ERRORS[0] * np.maximum([area - Z, area + Z], 0)
    assert_allclose(fit_area(area).confint()["area"], expected, rtol=1e-4)


def test_an_active_bound_is_released_for_every_interval():
    def free_peak(x, area=1.0, baseline=0.0):
        return peak(x, area, baseline)

    unconstrained = fit_area(0, free_peak)
    for result in (fit_area(-1e-3), fit_area(-1e-3, free_peak, bounds={"area": (0, None)})):
        assert result.status == jl.Status.AT_BOUND
        intervals = result.confint()
        assert_allclose(intervals["area"], [0, Z * ERRORS[0]], rtol=2e-3, atol=1e-9)
        assert_allclose(intervals["baseline"], [-Z * ERRORS[1], Z * ERRORS[1]], rtol=2e-3)
        assert_allclose(result.confidence_band(X), unconstrained.confidence_band(X), rtol=3e-3)
    assert 0 < fit_area(-30).confint()["area"][1] < 0.2 * ERRORS[0]


@pytest.mark.parametrize("power", [-1, 2])
def test_the_interval_follows_a_power_of_the_amplitude(power):
    def model(x, width: jl.Positive = 1.0, baseline=0.0):
        return peak(x, width**power, baseline)

    expected = np.sort((ERRORS[0] * np.array([5 - Z, 5 + Z])) ** (1 / power))
    assert_allclose(fit_area(5, model).confint()["width"], expected, rtol=0.01)


@pytest.mark.parametrize("count", [0, 1, 3, 10])
def test_a_rate_from_few_counts_reaches_the_exact_upper_limit(count):
    def rate(x, mean: jl.Positive = 1.0):
        return mean * x

    low, high = fit(rate, np.ones(1), [count], noise=jl.noise.poisson).confint()["mean"]
    assert_allclose(high, stats.gamma.ppf(0.975, count + 1), rtol=0.02)
    assert 0 <= low <= stats.gamma.ppf(0.06, max(count, 1))


def test_a_probability_stays_within_its_range():
    result = fit(jl.Constant(), y=np.arange(20) > 0, noise=jl.noise.bernoulli)
    expected = stats.binomtest(19, 20).proportion_ci()
    assert_allclose(result.confint()["w"], expected, atol=0.02)
    assert result.confint()["w"][1] <= 1


def test_few_rows_give_the_exact_intervals_of_a_lognormal_regression():
    x, log_y = X[:8], NOISE[1, :8]
    gaussian = fit(jl.Linear(), x, log_y)
    expected = stats.chi2.ppf([0.025, 0.975], 6) / np.sum(gaussian.residuals**2)
    assert_allclose(gaussian.confint()["noise.beta"], expected)
    result = fit(jl.Linear(), x, np.exp(log_y), noise=jl.noise.lognormal)
    assert_allclose(result.confint()["w"], gaussian.confint()["w"], rtol=1e-6)
    assert_allclose(result.pvalues["w"], gaussian.pvalues["w"], rtol=1e-6)
    assert_allclose(np.log(result.confidence_band(x)), gaussian.confidence_band(x), rtol=1e-6)
    assert_allclose(result.confint()["noise.beta"], expected, rtol=0.1)


def test_infinite_df_has_a_finite_lower_limit():
    result = fit(
        jl.Constant(), y=stats.t.ppf((np.arange(40) + 0.5) / 40, 30), noise=jl.noise.student_t
    )
    low, high = result.confint()["noise.df"]
    assert high == np.inf
    assert_allclose(low, result.confint(method="profile")["noise.df"][0], rtol=0.3)


def test_intervals_are_the_same_after_loading_and_under_jit(tmp_path):
    def compute_ends(result):
        return (
            result.confint(0.9)["area"],
            result.confint()["baseline"],
            result.confidence_band(0.0),
        )

    compute_traced = jax.jit(lambda area: compute_ends(fit_area(area)))
    for area in (-1.0, 1.0):
        expected = compute_ends(fit_area(area))
        jl.save(fit_area(area), tmp_path / "fit")
        assert_allclose(compute_ends(jl.load(tmp_path / "fit", model=peak)), expected, atol=1e-12)
        assert_allclose(compute_traced(area), expected, rtol=1e-3, atol=1e-9)


def test_an_interval_has_a_gradient():
    def compute_loss(area):
        intervals = fit_area(area).confint()
        return intervals["area"][1] + intervals["baseline"][0]

    assert_allclose(jax.grad(compute_loss)(4.0), ERRORS[0], rtol=1e-5)


def test_an_amplitude_at_zero_has_a_profile_interval_and_a_ratio_test():
    low, high = fit_area(-1.0).confint(method="profile")["area"]
    assert_allclose([low, high], [0, ERRORS[0] * (np.hypot(1, Z) - 1)], rtol=2e-3)
    test = jl.likelihood_ratio_test(fit_area(2.0, fixed={"area": 0}), fit_area(2.0))
    assert_allclose(test.pvalue, stats.norm.sf(2), rtol=1e-6)


def test_an_orthogonal_fit_on_a_bound_has_intervals():
    y = -ERRORS[0] * DESIGN[:, 0] + RESIDUALS
    result = fit(jl.Orthogonal(peak, x_sigma=0.01), X, y, sigma=1.0)
    assert_allclose(
        result.confint()["area"], fit_area(-1.0).confint()["area"], rtol=0.01, atol=1e-9
    )


def test_float32_intervals_on_a_bound_and_in_large_units():
    single = fit_area(-1.0, dtype=jnp.float32).confint()["area"][1]
    assert_allclose(single, fit_area(-1.0).confint()["area"][1], rtol=0.02)
    result = fit(jl.Linear(), X, 1e12 * RESIDUALS, dtype=jnp.float32)
    assert_allclose(result.stderr["noise.beta"] / result.beta, np.sqrt(2 / 101), rtol=1e-4)
