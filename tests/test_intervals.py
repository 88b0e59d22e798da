"""Intervals for parameters, curves and new rows, against R and against refits."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxlik as jl
from tests.common import START, curve, decay, fit, line
from tests.test_r_cases import CASES, DATA, as_in_r

KEY, LINE = jax.random.key(0), jl.Polynomial(1)


def r_case(name):
    if not DATA.exists():
        pytest.skip("R's data are not in ../shared/data/r")
    answer = next(
        c for c in json.loads((DATA / "answers.json").read_text())["cases"] if c["id"] == name
    )
    return CASES[name].fit(pd.read_csv(DATA / answer["data"])), answer


def assert_ends(found, expected, rtol=1e-4):
    found = {as_in_r(name): ends for name, ends in found.items()}
    found["log_sigma"] = -np.log(found["noise.beta"][::-1]) / 2
    found["log_df"] = np.log(found.get("noise.df", 1))
    for name, ends in expected.items():
        assert_allclose(found[name], ends, rtol=rtol, err_msg=name)


@pytest.mark.parametrize("name", ["lm_cars", "wlm_trees", "nls_puromycin"])
def test_gaussian_fits_match_r(name):
    result, answer = r_case(name)
    stderr = {as_in_r(key): value for key, value in result.stderr.items()}
    for key, value in answer["se"]["dof_corrected"].items():
        assert stderr[key] == pytest.approx(value, rel=1e-4)
    profile = result.confint(method="profile")
    if "t_ci95" in answer:
        assert_ends(result.confint(), answer["t_ci95"])
        assert_ends(profile, answer["t_ci95"])
    else:
        assert_ends(profile, answer["profile_t_ci95"], 1e-3)
    assert_ends(result.with_errors("observed").confint(method="profile"), answer["profile_ci95"])

    new = answer["predictions"]
    x = new["at"]["conc"] if "conc" in new["at"] else pd.DataFrame(new["at"])
    sigma = np.power(new["weights"], -0.5) if new.get("weights") else None
    assert_allclose(np.transpose(result.confidence_band(x)), new["confidence95"], 1e-4)
    interval = result.prediction_interval(x, sigma=sigma)
    assert_allclose(np.transpose(interval), new["prediction95"], 1e-4)


def test_student_t_matches_r():
    result, answer = r_case("t_engel")
    assert_ends(result.confint(method="profile"), answer["profile_ci95"])
    for kind, errors in (("observed", result), ("hc0_observed", result.with_errors("sandwich"))):
        found = np.array([*errors.stderr.values()]) / [
            1,
            1,
            2 * result.beta,
            result.params["noise.df"],
        ]
        assert_allclose(found, [*answer["se"][kind].values()], 1e-4)


def test_a_band_is_made_on_the_scale_of_the_link():
    result, answer = r_case("logit_birthwt")
    new = answer["predictions"]
    band = result.confidence_band(pd.DataFrame(new["at"]))
    assert_allclose(np.transpose(band), new["confidence95"], 1e-4)


def test_a_profile_that_levels_off_is_open():
    x, y = line()
    result = fit(
        decay, x[:12], -y[:12] + 0.35 * x[:12] ** 2, start={"a": 5.0, "tau": 3.0, "c": -6.0}
    )
    ends = result.confint(method="profile")
    assert 0 < ends["tau"][0] < result.params["tau"]
    assert (ends["tau"][1], ends["a"][1], ends["c"][0]) == (np.inf, np.inf, -np.inf)


def test_a_profile_ends_on_a_bound_and_leaves_one():
    x, y = curve()
    options = {"start": START | {"c": 1.2}, "sigma": 0.1}
    for least in (0.98, 1.02):
        result = fit(decay, x, y, bounds={"c": (least, None)}, **options)
        low, high = result.confint(method="profile")["c"]
        there = fit(decay, x, y, bounds={"c": (float(high), None)}, **options)
        assert low == least
        assert 2 * (result.loglik - there.loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), 1e-4)


def test_a_profile_at_a_kink_is_rescaled_as_the_errors_are():
    x, y = line()
    result = fit(LINE, x, y, noise=jl.noise.laplace)
    observed = result.with_errors("observed")
    ratio = (result.stderr["w"][1] / observed.stderr["w"][1]) ** 2
    for one, scale in ((observed, 1), (result, ratio)):
        for end in one.confint(method="profile", names=["w"])["w"]:
            rest = y - end[1] * x
            drop = len(y) * np.log(np.mean(abs(rest - np.median(rest))) * result.beta)
            assert 2 * drop == pytest.approx(scale * stats.chi2.ppf(0.95, 1), 1e-4)


def test_a_profile_lets_df_come_back_from_infinity():
    y = stats.t.ppf((np.arange(40) + 0.5) / 40, 30)
    result = fit(jl.Constant(), y=y, noise=jl.noise.student_t)
    assert result.params["noise.df"] == np.inf
    high = result.confint(method="profile")["noise.beta"][1]
    best = optimize.minimize_scalar(
        lambda df: -stats.t.logpdf(y, df, 0, high**-0.5).sum(), bounds=(1, 1000)
    )
    assert best.x < 100
    assert 2 * (result.loglik + best.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), 1e-4)


def test_a_normal_that_could_flip_has_narrow_intervals():
    rng = np.random.default_rng(0)
    u, v = rng.uniform(-1, 1, (2, 100))
    result = fit(jl.Plane(), np.column_stack([u + 3, u, v]) + 0.02 * rng.normal(size=(100, 3)))
    wald = result.confint()
    for method, slack in (("profile", 0.05), ("bootstrap", 0.6)):
        ends = result.confint(method=method, key=KEY)
        for name in ("normal", "offset"):
            assert np.all(
                abs(np.subtract(ends[name], wald[name])) < slack * result.stderr[name][None]
            )


def test_the_bootstrap_counts_failures_and_resamples_clusters():
    x, y = line()
    lonely = np.arange(len(x)) == 0
    with pytest.warns(jl.FitWarning, match=r"3\d\d of 1000 bootstrap refits failed"):
        fit(LINE, 1.0 * lonely, y).confint(method="bootstrap", key=KEY)
    once, twice = fit(LINE, x, y), fit(LINE, np.repeat(x, 2), np.repeat(y, 2))
    paired = twice.with_errors("sandwich", np.arange(120) // 2)
    ends = [one.confint(method="bootstrap", key=KEY)["w"] for one in (once, paired)]
    assert_allclose(*ends)


def test_batches_and_jit_give_the_intervals_of_single_fits():
    x, y = line()

    def intervals(result):
        ends = [result.confint(method=method)["w"] for method in ("wald", "profile")]
        return *ends, result.confidence_band(x[:2]), result.prediction_interval(x[:2])

    alone = intervals(fit(LINE, x, y))
    assert_allclose(jax.jit(lambda y: intervals(fit(LINE, x, y)))(y), alone, 1e-6)
    batch = np.array(intervals(jl.fit_batch(LINE, x, np.stack([y, y * np.nan]))))
    assert_allclose(batch[:, :, 0], alone, 1e-6)
    assert np.isnan(batch[:, :, 1]).all()


def test_intervals_for_new_counts_include_the_error_of_the_rate():
    result = fit(jl.Constant(), y=[100, 104], noise=jl.noise.poisson)
    exact = stats.nbinom(204, 2 / 3).ppf([0.025, 0.975])  # averaged over a gamma posterior
    assert_allclose(np.ravel(result.prediction_interval()), exact, atol=1)


def test_bad_requests_name_the_remedy():
    result = fit(LINE, *line())
    for options, text in (
        ({"level": 95}, "between 0 and 1"),
        ({"method": "minos"}, "profile"),
        ({"names": ["b"]}, "unknown name"),
        ({"method": "bootstrap"}, "key="),
    ):
        with pytest.raises(jl.InputError, match=text):
            result.confint(**options)
