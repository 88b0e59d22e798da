"""pandas and polars objects go wherever arrays go."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxlik as jl

COLUMNS = {
    "a": [0.5, 1.5, None, 2.0, 4.0, 3.5, 6.0, 5.0],
    "n": [3, 1, 4, 1, None, 9, 2, 6],
    "flag": [True, False, True, None, False, True, False, False],
}
X = np.array(list(COLUMNS.values()), float).T
Y = [1.0, 2.5, 2.0, 3.0, 5.5, 3.0, 8.0, 7.0]
FRAMES = {
    "pandas": pd.DataFrame(COLUMNS),
    "nullable": pd.DataFrame(COLUMNS).convert_dtypes(),
    "categorical": pd.DataFrame(COLUMNS).astype({"n": "category", "flag": "category"}),
    "polars": pl.DataFrame(COLUMNS),
}


def by_name(x, p=1.0, q=1.0):
    return p * x["a"] + q * x.n


@pytest.fixture(params=FRAMES)
def frame(request):
    return FRAMES[request.param]


def test_a_frame_is_its_matrix_and_nulls_are_missing(frame):
    expected = jl.maximize_likelihood(jl.Linear(), X, Y, missing="drop")
    fit = jl.maximize_likelihood(jl.Linear(), frame, pl.Series(Y), missing="drop")
    np.testing.assert_allclose(fit.w, expected.w)
    with pytest.raises(jl.InputError, match="rows 2, 3, 4"):
        jl.maximize_likelihood(jl.Linear(), frame, Y)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_series_is_its_array(frame, name):
    fit = jl.maximize_likelihood(jl.Linear(), Y, frame[name], missing="drop")
    values = np.array(COLUMNS[name], float)
    kept = ~np.isnan(values)
    np.testing.assert_allclose(fit.w[::-1], np.polyfit(np.array(Y)[kept], values[kept], 1))


@pytest.mark.parametrize("model", [jl.Linear(), by_name])
def test_predict_matches_columns_by_name(frame, model):
    fit = jl.maximize_likelihood(model, frame, Y, missing="drop")
    expected = fit.predict(frame)
    shuffled = {"other": list("abcdefgh")} | dict(reversed(COLUMNS.items()))
    for new in (pd.DataFrame(shuffled), pl.DataFrame(shuffled), shuffled):
        np.testing.assert_allclose(fit.predict(new), expected)
    with pytest.raises(jl.InputError, match="lacks the column 'n'"):
        fit.predict(frame[["a", "flag"]])


def test_a_function_is_not_troubled_by_columns_that_it_does_not_read():
    frame = pd.DataFrame(COLUMNS | {"note": list("abcdefgh")})
    assert jl.maximize_likelihood(by_name, frame, Y, missing="drop").n_obs == 6


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "2.5", "n/a"], r"x\['b'\] must hold numbers; found 'n/a' at row 2"),
        ([datetime.date(2020, 1, day) for day in (1, 2, 3)], r"x\['b'\].*timedelta64"),
    ],
)
def test_text_and_dates_are_refused_by_name(kind, values, message):
    with pytest.raises(jl.InputError, match=message):
        jl.maximize_likelihood(jl.Linear(), kind({"a": [1.0, 2.0, 4.0], "b": values}), [1, 2, 3])


def test_rows_are_never_paired_against_their_index():
    x = pd.Series(Y)
    with pytest.raises(jl.InputError, match="different indexes"):
        jl.maximize_likelihood(jl.Linear(), x, x.sort_values())


def test_per_row_options_are_never_paired_against_their_index():
    y = pd.Series(Y)
    shuffled = y.sort_values()
    for options in (
        {"sigma": shuffled},
        {"fixed": {"noise.beta": shuffled}},
        {"fixed": {"q": shuffled}},
    ):
        with pytest.raises(jl.InputError, match="different indexes"):
            jl.maximize_likelihood(lambda x, p=1.0, q=0.0: p * x + q, y, y, **options)
    fit = jl.maximize_likelihood(jl.Linear(), y.to_frame("a"), y**2, sigma=y)
    for x in (y.to_frame("a"), {"a": y}):
        with pytest.raises(jl.InputError, match="and sigma have different indexes"):
            fit.predictive(x, sigma=shuffled)
    np.testing.assert_allclose(fit.predictive(shuffled.to_frame("a"), sigma=shuffled).std, shuffled)


def test_a_batch_is_never_paired_against_its_labels():
    y = pd.DataFrame([Y, Y[::-1]], index=["one", "two"]) + 1
    for options, message in [
        ({"sigma": jl.each(y[::-1])}, "different indexes"),
        ({"sigma": jl.each(y.iloc[:, ::-1])}, "different column orders"),
        ({"fixed": {"q": jl.each(y[0][::-1])}}, "different indexes"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            jl.fit_batch(lambda x, p=1.0, q=0.0: p * x + q, Y, y, **options)


@pytest.mark.parametrize("model", [jl.Linear(intercept=False), by_name])
def test_na_in_a_list_is_missing(model):
    x = pd.DataFrame(COLUMNS)[["a", "n"]]
    expected = jl.maximize_likelihood(model, x, [None, *Y[1:]], missing="drop")
    fit = jl.maximize_likelihood(model, x, [pd.NA, *Y[1:]], missing="drop")
    assert (fit.n_obs, fit.loglik) == (5, expected.loglik)
    assert np.isnan(fit.predict({"a": [1, pd.NA], "n": [2, 3]})).tolist() == [False, True]


def test_a_fitted_distribution_takes_values_with_any_index():
    y = pd.Series(Y)
    distribution = jl.maximize_likelihood(jl.Constant(), y=y).predictive()
    np.testing.assert_allclose(distribution.cdf(y[::-1]), distribution.cdf(Y[::-1]))
