"""Inputs that break other fitters, against answers in exact or 50-digit arithmetic."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial import Delaunay

import jaxlik as jl
from tests.common import decay, fit

CASES = {
    c["id"]: c for c in json.loads((Path(__file__).parent / "data/hard-inputs.json").read_text())
}
LINE = jl.Polynomial(1)
pytestmark = pytest.mark.optimized


def load(name):
    return CASES[name]["data"], CASES[name]["expect"]


def check(result, expect, rtol=None):
    rtol = rtol or expect["rtol"]
    names = [name for name in expect["params"] if name != "scale"]

    def ours(values):
        return np.ravel(values["w"]) if "w" in values else [values[name] for name in names]

    assert_allclose(ours(result.params), [expect["params"][name] for name in names], rtol)
    assert_allclose(result.loglik, expect["loglik"], rtol, expect.get("loglik_atol", 0))
    if "scale" in expect["params"]:
        assert_allclose(result.scale, expect["params"]["scale"], rtol)
    if errors := expect.get("stderr_dof", expect.get("stderr")):
        assert_allclose(ours(result.stderr), [errors[name] for name in names], rtol)


def test_timestamps():
    data, expect = load("timestamp-quadratic")
    result = fit(jl.Polynomial(2), np.array(data["x"], np.int64), data["y"])
    check(result, expect)
    for at in expect["predict"]:
        assert_allclose(result.predict(at["x"]), at["mean"], 1e-10)


def test_integers_are_promoted_before_powers():
    data, expect = load("int32-cubic-overflow")
    x = np.array(data["x"], np.int32)
    check(fit(jl.Polynomial(3), x, data["y"]), expect)
    check(fit(jl.Basis(lambda x: np.stack([x**k for k in range(4)], 1)), x, data["y"]), expect)


def test_nan():
    data, expect = load("nan-in-x")
    with pytest.raises(jl.InputError, match="x is NaN at row 6"):
        fit(LINE, data["x"], data["y"])
    result = fit(LINE, data["x"], data["y"], missing="drop")
    check(result, expect["if_rows_dropped"])
    assert np.flatnonzero(np.isnan(result.residuals)).tolist() == [6]


def test_series_with_different_indexes():
    data, expect = load("index-misaligned")
    x, y = (pd.Series(data[name], data[f"{name}_index"]) for name in "xy")
    with pytest.raises(jl.InputError, match="different indexes"):
        fit(LINE, x, y)
    check(fit(LINE, x, y.reindex(x.index)), expect["if_aligned_by_label"])


@pytest.mark.parametrize("noise", [jl.noise.gaussian, jl.noise.laplace, jl.noise.student_t])
def test_perfect_fit(noise):
    data, _ = load("perfect-fit")
    result = fit(LINE, data["x"], data["y"], noise=noise)
    assert (result.status, result.scale, result.beta, result.loglik) == (
        jl.Status.EXACT_FIT,
        0,
        np.inf,
        np.inf,
    )
    assert_allclose(result.w, [1.5, 3], 1e-12)


def test_collinear_columns():
    data, expect = load("collinear-columns")
    x = np.column_stack([data["g1"], data["g2"], data["u"]])
    with pytest.warns(jl.FitWarning, match=r"w\[0\], w\[1\], w\[2\]:"):
        result = fit(jl.Linear(), x, data["y"])
    assert result.status == jl.Status.NOT_IDENTIFIABLE
    assert_allclose(result.w, np.linalg.pinv(np.c_[np.ones(len(x)), x]) @ data["y"], 1e-9)
    assert_allclose(
        result.stderr["w"], [np.inf] * 3 + [expect["estimable"]["stderr_dof"]["b3"]], 1e-9
    )
    assert_allclose(result.loglik, expect["estimable"]["loglik"], 1e-9)


def test_known_and_relative_sigma():
    data, expect = load("known-sigma-weights")
    known = fit(LINE, data["x"], data["y"], sigma=data["sigma"])
    check(known, expect)
    assert_allclose(known.chi2, expect["chi2"], 1e-9)
    assert_allclose(known.scale, data["sigma"])
    relative = expect | expect["if_sigma_is_relative"]
    relative["params"] = expect["params"] | {"scale": relative["scale"]}
    check(fit(LINE, data["x"], data["y"], sigma=jl.relative(data["sigma"])), relative)


def test_tied_medians():
    data, expect = load("median-ties")
    result = fit(LINE, data["x"], data["y"], noise=jl.noise.laplace)
    assert result.status == jl.Status.CONVERGED
    assert "not unique" in result.message
    assert_allclose([result.loglik, result.scale], [expect["loglik"], 1.5625], 1e-9)
    hull = Delaunay([list(vertex.values()) for vertex in expect["optimal_vertices"]])
    assert hull.find_simplex(result.w, tol=1e-9) >= 0
    assert np.all(result.stderr["w"] > 0.1)


def test_quantile_in_tiny_units():
    data, expect = load("quantile-tiny-units")
    check(fit(LINE, data["x"], data["y"], noise=jl.noise.quantile(0.9)), expect)


def test_separation_and_labels():
    data, expect = load("quasi-separation")
    with pytest.raises(jl.FitError, match=r"w\[1\]") as caught:
        fit(LINE, data["x"], data["y"], noise=jl.noise.bernoulli)
    assert caught.value.fit.status == jl.Status.NO_MAXIMUM
    assert_allclose(caught.value.fit.loglik, expect["loglik_supremum"], 1e-6)
    complete = fit(LINE, data["x"], np.array(data["x"]) > 5, noise=jl.noise.bernoulli, strict=False)
    assert complete.status == jl.Status.NO_MAXIMUM
    data, _ = load("labels-one-two")
    with pytest.raises(jl.InputError, match="y must be 0 or 1; found 2 at rows 2, 5"):
        fit(LINE, data["x"], data["y"], noise=jl.noise.bernoulli)


def test_huge_counts():
    data, expect = load("poisson-huge-counts")
    check(fit(LINE, data["x"], data["y"], noise=jl.noise.poisson), expect)


def test_light_tails_put_df_at_its_limit():
    data, expect = load("student-df-infinite")
    result = fit(jl.Constant(), y=data["y"], noise=jl.noise.student_t)
    check(result, expect)
    assert (result.status, result.params["noise.df"]) == (jl.Status.AT_BOUND, np.inf)
    assert np.isnan(result.stderr["noise.df"])
    check(fit(jl.Constant(), y=data["y"], noise=jl.noise.student_t, start=result.params), expect)


def test_float32_series():
    data, expect = load("float32-decay")
    x, y = (pd.Series(data[name], dtype="float32") for name in "xy")
    check(fit(decay, x, y, start=CASES["float32-decay"]["start"]), expect)


def test_parameter_near_1e_19():
    case = CASES["parameter-1e-19"]
    options = {"start": case["start"], "bounds": case["bounds"]}
    check(fit(lambda x, a, s: a * jnp.exp(-s * x), **case["data"], **options), case["expect"])


def test_power_at_zero():
    case = CASES["power-at-zero"]

    def hill(x, a, k, n):
        return a * (x / k) ** n / (1 + (x / k) ** n)

    check(fit(hill, **case["data"], start=case["start"]), case["expect"])


def test_zero_sigma():
    case = CASES["zero-sigma"]
    with pytest.raises(jl.InputError, match=r"sigma must be positive.* rows 6, 8, 9"):
        fit(lambda x, a, k: a * jnp.exp(-k * x), **case["data"], start=case["start"])


def test_one_bad_member_fails_alone():
    data, expect = load("batch-one-bad")
    x, y = (np.reshape(data[name], (4, -1)) for name in "xy")
    fits = jl.fit_batch(decay, x[0], y, start=CASES["batch-one-bad"]["start"])
    assert fits.ok.tolist() == [True, True, False, True]
    assert np.isnan(fits.params["a"][2])
    for member in (0, 1, 3):
        check(fits[member], expect["members"][member])


def test_a_column_that_copies_another_but_for_rounding_disturbs_no_third():
    rng = np.random.default_rng(14)
    seconds, other = 1.7e9 + np.sort(rng.uniform(0, 60, 50)), rng.normal(size=50)
    y, x = other + rng.normal(size=50), np.c_[seconds, seconds / 86400 + 2440587.5, other]
    with pytest.warns(jl.FitWarning):
        found = jl.maximize_likelihood(jl.Linear(), x, y)
    design = np.c_[np.ones(50), seconds - seconds[0], other]
    w, (rss,), *_ = np.linalg.lstsq(design, y)
    error = np.sqrt(rss / 47 * np.linalg.inv(design.T @ design)[2, 2])
    np.testing.assert_allclose([found.w[3], found.stderr["w"][3]], [w[2], error], rtol=1e-5)
    np.testing.assert_allclose(found.predict(x), design @ w, atol=1e-5)
