"""Files that release 0.1.0 wrote open whole, and give the results that it gave."""

import json
from functools import cache

import jax
import numpy as np
import pytest
from sklearn.metrics import r2_score

import jaxlik as jl
from tests import format_1_cases as cases
from tests.format_1_cases import CASES, DIRECTORY, X, convert_to_json, split_terms

# Statistics whose definition has changed since: those that a file converts, and the others.
MIGRATED = {
    "binomial-trials-per-row": ("residuals", "r_squared"),
    "binomial-frequency": ("residuals",),
    "constant-zero-inflated": ("residuals", "r_squared"),
}
OUTDATED = {
    "binomial-frequency": ("r_squared",),
    "zero-inflated": ("residuals", "r_squared"),
    "truncated": ("residuals", "r_squared", "chi2"),
    "lognormal-sigma": ("chi2",),
}


@cache
def load_case(name):
    fit = jl.load(DIRECTORY / f"{name}.jaxlik", **CASES[name].load_arguments or {})
    return fit, json.loads((DIRECTORY / f"{name}.json").read_text())


def assert_statistics_equal(fit, expected):
    for name, value in expected.items():
        actual = convert_to_json(getattr(fit, name))
        if name == "pvalues":  # computed again, from the saved estimates and errors
            np.testing.assert_allclose(*map(jax.tree.leaves, (actual, value)), rtol=1e-6)
        else:
            np.testing.assert_equal(actual, value, name)


@pytest.mark.parametrize("name", CASES)
def test_format_1_file_gives_the_released_results(name):
    (fit, expected), case = load_case(name), CASES[name]
    assert_statistics_equal(fit, expected["statistics"])
    np.testing.assert_array_equal(fit.covariance(), expected["covariance"])
    tolerance = {"rtol": 1e-4 if name == "float32" else 1e-8, "atol": 1e-8}
    for term_name, term in split_terms(fit, case).items():
        statistics = expected["terms"][term_name]["statistics"]
        redefined = MIGRATED.get(name, ()) + OUTDATED.get(name, ())
        assert_statistics_equal(term, {k: v for k, v in statistics.items() if k not in redefined})
        predictions = expected["terms"][term_name]["predictions"]
        band = term.confidence_band(case.new_x, kind="mu")
        np.testing.assert_allclose(band, predictions["band"], **tolerance)
        if "log_prob" in predictions:
            predictive = term.predictive(case.new_x, **case.row_arguments or {})
            log_prob = predictive.log_prob(predictions["y"])
            np.testing.assert_allclose(log_prob, predictions["log_prob"], **tolerance)


@pytest.mark.parametrize("name", MIGRATED)
def test_residuals_are_migrated_where_the_file_holds_enough(name):
    fit, _ = load_case(name)
    if name == "constant-zero-inflated":
        y, prediction = cases.INFLATED_COUNTS, np.full(40, cases.INFLATED_COUNTS.mean())
    else:
        is_per_row = name == "binomial-trials-per-row"
        y = cases.SUCCESSES / cases.TRIALS if is_per_row else cases.SUCCESSES_OF_12 / 12
        prediction = 1 / (1 + np.exp(-fit.w[0] - fit.w[1] * X))
    np.testing.assert_allclose(fit.residuals, y - prediction, atol=1e-8)
    if "r_squared" in MIGRATED[name]:
        np.testing.assert_allclose(fit.r_squared, r2_score(y, prediction), atol=1e-12)


@pytest.mark.parametrize("name", OUTDATED)
def test_outdated_statistics_warn_even_after_another_save(name, tmp_path):
    fit, expected = load_case(name)
    jl.save(fit, tmp_path / "fit")
    for loaded in (fit, jl.load(tmp_path / "fit")):
        for statistic in OUTDATED[name]:
            with pytest.warns(jl.FitWarning, match=f"{statistic} is returned as a format-1 file"):
                value = getattr(loaded, statistic)
            np.testing.assert_array_equal(value, expected["terms"][""]["statistics"][statistic])


def test_a_format_1_file_predicts_the_response():
    fit, expected = load_case("zero-inflated")
    mu = np.array(expected["terms"][""]["predictions"]["mu"])
    share = 1 - fit.params["noise.zero_fraction"]
    np.testing.assert_allclose(fit.predict(cases.NEW_X), share * mu)
