"""Covariances and what follows from them, against statsmodels."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.common import START, curve, decay, fit, line

LINE, (X, Y) = jl.Polynomial(1), line(df=4)
OLS, GROUPS = sm.OLS(Y - 1, sm.add_constant(X)), np.arange(60) % 7


def test_default_errors():
    result, expected = fit(LINE, X, Y - 1), OLS.fit()
    assert_allclose(result.covariance()[:2, :2], expected.cov_params())
    assert_allclose(result.pvalues["w"], expected.pvalues)
    assert_allclose(result.correlation()[0, 1], -X.mean() / np.sqrt(np.mean(X**2)))
    assert result.r_squared == pytest.approx(expected.rsquared)
    inside = jax.jit(lambda y: fit(LINE, X, y).pvalues["w"])(Y - 1)
    assert_allclose(inside, expected.pvalues, 1e-6)


def test_sandwiches():
    result = fit(LINE, X, Y - 1)
    plain = result.with_errors("sandwich", GROUPS > 3).with_errors("sandwich")
    assert_allclose(plain.pvalues["w"], OLS.fit(cov_type="HC0").pvalues)
    assert_allclose(np.transpose(plain.confint()["w"]), OLS.fit(cov_type="HC0").conf_int())
    with pytest.raises(jl.InputError, match="one label for each of the 60"):
        result.with_errors("sandwich", GROUPS[1:])
    with pytest.raises(jl.InputError, match=r"clusters=data\['firm'\]"):
        result.with_errors("sandwich", "firm")


def test_summed_likelihood_has_estimates_but_no_row_statistics(tmp_path):
    result = fit(jl.Likelihood(lambda x, m=0.0: norm.logpdf(x, m).sum()), Y)
    assert_allclose([result.params["m"], result.stderr["m"]], [Y.mean(), 60**-0.5])
    assert_allclose(result.with_errors("observed").stderr["m"], 60**-0.5)
    jl.save(result, tmp_path / "fit")
    for one in (result, jl.load(tmp_path / "fit")):
        assert np.isnan([one.n_obs, one.dof, one.bic]).all()
        assert "rows is unknown" in str(one.summary())
    with pytest.raises(jl.InputError, match="row"):
        result.with_errors("sandwich")
    with pytest.raises(jl.InputError, match="row"):
        result.confint(method="bootstrap", key=jax.random.key(0))
    with pytest.raises(jl.InputError, match="row"):
        jl.plot.fit(result)


def test_frequencies_and_dropped_rows_in_a_clustered_sandwich():
    counts = np.where(GROUPS == 0, 0, 1 + np.arange(60) % 2)
    counted = fit(LINE, X, np.where(counts, Y, np.nan), frequency=counts, missing="drop")
    x, y, groups = (np.repeat(a, counts) for a in (X, Y, GROUPS))
    assert_allclose(
        counted.with_errors("sandwich", GROUPS).covariance(),
        fit(LINE, x, y).with_errors("sandwich", groups).covariance(),
    )


def test_derived_follows_the_covariance_and_knows_what_has_no_error():
    result = fit(decay, *curve(), start=START)
    value, stderr = result.derived(lambda p: p["a"] * p["tau"])
    slope = np.array([result.params["tau"], result.params["a"], 0, 0])
    assert_allclose([value, stderr**2], [slope[0] * slope[1], slope @ result.covariance() @ slope])
    held = fit(decay, *curve(), start=START | {"c": 1.2}, bounds={"c": (1.1, None)}, sigma=0.1)
    _, errors = held.derived(lambda p: p)
    assert_allclose([errors["a"], errors["c"], errors["noise.beta"]], [held.stderr["a"], np.nan, 0])


@pytest.mark.parametrize(
    ("origin", "copy", "blamed"),
    [
        (0, lambda x, z: 1000 * x, "w[1], w[2]:"),
        (1.7e9, lambda x, z: x / 3600, "w[1], w[2]:"),
        (1.7e9, lambda x, z: x + 1, "w[0], w[1], w[2]:"),
        (0, lambda x, z: x + 1e-6 * z, "w[1], w[2], w[3]:"),
    ],
)
def test_a_copied_column_blames_only_the_weights_involved(origin, copy, blamed):
    for seed in range(8):
        t, z, y = np.random.default_rng(seed).uniform(0, 100, (3, 50))
        x = np.column_stack([origin + t, copy(origin + t, z), z])
        with pytest.warns(jl.FitWarning):
            result = fit(jl.Linear(), x, y)
        assert f"determine {blamed}" in result.message
        expected = sm.OLS(y, sm.add_constant(np.column_stack([t, z]))).fit()
        assert_allclose(result.predict(x), expected.fittedvalues, 1e-6)
        if "w[3]" not in blamed:
            assert_allclose(result.stderr["w"][3], expected.bse[2], 1e-6)
