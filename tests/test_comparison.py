"""Information criteria and likelihood-ratio tests."""

import numpy as np
import pytest
from scipy import stats

import jaxlik as jl
from tests.common import START, curve, decay, fit, line

LINE, (X, Y) = jl.Polynomial(1), line()


def test_nested_polynomials():
    small, large = fit(LINE, X, Y), fit(jl.Polynomial(3), X, Y)
    rss = [np.polyfit(X, Y, degree, full=True)[1][0] for degree in (1, 3)]
    statistic = 60 * np.log(rss[0] / rss[1])
    expected = (statistic, 2, stats.f.sf((rss[0] / rss[1] - 1) * 56 / 2, 2, 56))
    assert tuple(jl.likelihood_ratio_test(small, large)) == pytest.approx(expected)
    table = jl.compare({"cubic": large, "line": small})
    assert table.best == "line"
    assert table.aic["cubic"] - table.aic["line"] == pytest.approx(4 - statistic)
    with pytest.raises(jl.InputError, match="more free parameters"):
        jl.likelihood_ratio_test(large, small)
    with pytest.raises(jl.InputError, match="different rows"):
        jl.compare({"line": small, "other": fit(LINE, X, Y[::-1])})
    with pytest.raises(jl.InputError, match="different rows"):
        jl.likelihood_ratio_test(fit(LINE, X[1:], Y[1:]), large)


def test_likelihood_ratio_test_is_exact_for_gaussian_linear_models():
    group, y = np.arange(30) % 10, np.random.default_rng(0).normal(size=30)
    design = np.eye(10)[group][:, 1:]
    small, large = (fit(model, design, y) for model in (jl.Constant(), jl.Linear()))
    expected = stats.f_oneway(*(y[group == k] for k in range(10))).pvalue
    assert jl.likelihood_ratio_test(small, large).pvalue == pytest.approx(expected, rel=1e-6)


def test_shared_priors_are_constraint_terms():
    def model(x, slope=1.0, level=1.0):
        return level + slope * x

    options = {"prior": {"level": jl.prior.normal(1.05, 0.02)}, "sigma": 0.1}
    large = fit(model, X, Y, **options)
    design, response = np.r_[np.c_[X, X**0] / 0.1, [[0, 50]]], np.r_[Y / 0.1, 1.05 * 50]
    best, covariance = np.linalg.lstsq(design, response)[0], np.linalg.inv(design.T @ design)
    for index, (name, null) in enumerate({"slope": 2.0, "level": 1.0}.items()):
        test = jl.likelihood_ratio_test(fit(model, X, Y, fixed={name: null}, **options), large)
        expected = (best[index] - null) ** 2 / covariance[index, index]
        assert tuple(test) == pytest.approx((expected, 1, stats.chi2.sf(expected, 1)))
    for prior in (None, {"level": jl.prior.normal(1.05, 0.03)}):
        small = fit(model, X, Y, fixed={"slope": 2.0}, prior=prior, sigma=0.1)
        with pytest.raises(jl.InputError, match="not the same in both"):
            jl.likelihood_ratio_test(small, large)


def test_a_null_on_a_bound_halves_the_pvalue():
    x, y = curve()
    options = {"start": START | {"c": 1.2}, "sigma": 0.1}
    small = fit(decay, x, y, fixed={"c": 0.95}, **options)
    for least, share in ((0.95, 0.5), (0.0, 1)):
        test = jl.likelihood_ratio_test(
            small, fit(decay, x, y, bounds={"c": (least, None)}, **options)
        )
        assert test.pvalue == pytest.approx(share * stats.chi2.sf(test.statistic, 1))


def test_a_limit_of_the_noise_is_a_bound():
    x, y = line(df=3)
    test = jl.likelihood_ratio_test(fit(LINE, x, y), fit(LINE, x, y, noise=jl.noise.student_t))
    assert test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2)


def test_parameters_that_vanish_under_the_null_are_refused():
    x, y = curve()
    small = fit(lambda x, c=0.0: c + 0 * x, x, y)
    with pytest.raises(jl.InputError, match="no effect"):
        jl.likelihood_ratio_test(small, fit(decay, x, y, start=START))


def test_laplace_noise_keeps_its_level_on_gaussian_data():
    x, y = np.linspace(0, 1, 200), np.random.default_rng(0).normal(size=(1000, 200))
    fits = [jl.fit_batch(jl.Polynomial(k), x, y, noise=jl.noise.laplace) for k in (0, 1)]
    assert 0.025 < np.mean(jl.likelihood_ratio_test(*fits).pvalue < 0.05) < 0.075
