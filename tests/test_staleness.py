"""A fit never mixes old and new inputs, globals or JAX settings."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from jaxlik.rows import on_all_cores
from jaxlik.snapshot import Snapshot, compute_fingerprint
from jaxlik.tracing import trace, unless_unchanged
from tests.common import START, assert_same, curve, decay, fit

ROOT = Path(__file__).parents[1]
X = np.linspace(1, 10, 40)[:, None] * [1, 10]
Y = 2 + 0.5 * X[:, 0] + np.random.default_rng(0).normal(0, 0.05, 40)
ORIGINAL = {
    "column_index": 0,
    "power": 2,
    "helper": jnp.abs,
    "rounding": "floor",
    "width": 2,
    "gain": 1.0,
    "offsets": np.zeros(3),
    "noise_power": 2,
    "prior_power": 2,
    "total_power": 2,
}
STATE = SimpleNamespace(**ORIGINAL)


def read_state(x, a=1.0):
    column = STATE.helper(x[:, STATE.column_index]) ** STATE.power
    steps = getattr(jnp, STATE.rounding)(x[:, 0]) + jnp.ones(STATE.width).sum()
    return a * STATE.gain * column + steps + jnp.sum(STATE.offsets)


def compute_log_density(y, mu, beta):
    return (jnp.log(beta) - beta * (y - mu) ** STATE.noise_power) / 2


def compute_log_prior(a):
    return -(a**STATE.prior_power)


def compute_log_likelihood(x, a=1.0):
    return -((x - a) ** 2)


def compute_total(a):
    return -(a**STATE.total_power)


def make_design(x):
    return x[:, [STATE.column_index]]


@cache
def get_fit(kind):
    if kind == "total":
        return fit(jl.Likelihood(compute_log_likelihood, compute_total), Y)
    return fit(read_state, X, Y, noise=compute_log_density, prior={"a": compute_log_prior})


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


STRUCTURAL = {"column_index": 1, "power": 3, "helper": jnp.sqrt, "rounding": "ceil", "width": 3}
NUMERIC = {"gain": 2.0, "offsets": np.ones(3)}


@pytest.mark.parametrize(
    ("name", "value"),
    (STRUCTURAL | NUMERIC).items(),
    ids=lambda value: getattr(value, "__name__", None),
)
def test_copy_does_not_follow_a_changed_global(name, value, monkeypatch):
    result = get_fit("model")
    expected, earlier_pickle = result.predict(X), pickle.dumps(result)
    monkeypatch.setattr(STATE, name, value)
    for duplicate in (copy.copy, copy.deepcopy):
        assert_allclose(duplicate(result).predict(X), expected)
    for pickled in (earlier_pickle, pickle.dumps(result)):
        if name in NUMERIC:
            assert_allclose(pickle.loads(pickled).predict(X), expected)
        else:
            with pytest.raises(jl.InputError, match="has changed since"):
                pickle.loads(pickled)


@pytest.mark.parametrize("part", ["noise", "prior", "total"])
def test_pickle_notices_a_change_in_any_function(part, monkeypatch):
    result = get_fit("total" if part == "total" else "model")
    assert copy_by_pickle(result).loglik == result.loglik
    monkeypatch.setattr(STATE, f"{part}_power", 4)
    with pytest.raises(jl.InputError, match="has changed since"):
        copy_by_pickle(result)


def test_copy_of_a_basis_notices_a_changed_global(monkeypatch):
    result = fit(jl.Basis(make_design), X, Y)
    monkeypatch.setattr(STATE, "column_index", 1)
    for duplicate in (copy.copy, copy.deepcopy, copy_by_pickle):
        with pytest.raises(jl.InputError, match="phi has changed"):
            duplicate(result).predict(X)


def test_pickle_is_checked_in_another_process():
    script = """
import pickle, sys, pytest, jaxlik as jl
from tests.test_staleness import STATE
pickled = sys.stdin.buffer.read()
pickle.loads(pickled)
STATE.column_index = 1
with pytest.raises(jl.InputError, match="has changed since"):
    pickle.loads(pickled)
"""
    pickled = pickle.dumps(get_fit("model"))
    subprocess.run([sys.executable, "-c", script], input=pickled, check=True, cwd=ROOT)


def swap_rows(x):
    x[[10, 11]] = x[[11, 10]]


def swap_columns(x):
    x[:, 1:] = x[:, :0:-1].copy()


def move_mass(x):
    x[7, 1] += 1
    x[8, 1] -= 1


def change_last_bit(x):
    x[-1, -1] = np.nextafter(x[-1, -1], 99, dtype=x.dtype) if x.dtype.kind == "f" else 99


def negate_two_values(x):
    x[20:22, 2] *= -1


def negate_all(x):
    x *= -1


LAYOUTS = {
    "C": np.array,
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=0)[::2],
    "float32": lambda x: x.astype(np.float32),
    "int64": lambda x: x.astype(np.int64),
    "NaN": lambda x: np.where(np.arange(len(x))[:, None] % 5 == 4, [np.nan, 0, 0], 0) + x,
    "on all cores": lambda x: np.tile(x, (5, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_change_of_a_large_array_is_noticed(layout):
    values = np.random.default_rng(0).integers(1, 10, (40_001, 3)) + np.array([1.7e18, 0, 0])
    for change in (
        swap_rows,
        swap_columns,
        move_mass,
        change_last_bit,
        negate_two_values,
        negate_all,
    ):
        x = LAYOUTS[layout](values)
        before = compute_fingerprint(x)
        assert before == compute_fingerprint(x)
        assert before.is_finite == (layout != "NaN")
        change(x)
        assert before != compute_fingerprint(x), change.__name__


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy_by_pickle])
def test_copied_snapshot_remembers_whether_the_data_had_changed(duplicate):
    x, snapshot = np.arange(160_000.0).reshape(4, -1).T[:, ::2], Snapshot()
    snapshot.keep(x)
    earlier = duplicate(snapshot)
    swap_rows(x)
    earlier.check()
    with pytest.raises(jl.InputError, match="data have changed"):
        duplicate(snapshot).check()


def test_permuted_large_input_is_noticed():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 10, (40_000, 2)).astype(float)
    result = fit(jl.Linear(), x, x @ [1, 5] + rng.normal(size=40_000))
    earlier = copy.deepcopy(result)
    x[:] = x[:, ::-1].copy()
    assert earlier.r_squared > 0.99
    for stale in (result, copy.copy(result), copy_by_pickle(result)):
        with pytest.raises(jl.InputError, match="data have changed"):
            _ = stale.r_squared


def test_worker_threads_inherit_the_settings():
    names = ["enable_x64", "default_device", "default_matmul_precision", "debug_nans"]
    names += ["numpy_rank_promotion", "numpy_dtype_promotion", "disable_jit"]

    def get_settings(_):
        return [getattr(jax.config, f"jax_{name}") for name in names], jax.sharding.get_mesh()

    defaults, device = get_settings(None), jax.devices()[0]
    with (
        jax.enable_x64(False),
        jax.default_device(device),
        jax.default_matmul_precision("highest"),
        jax.debug_nans(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.disable_jit(),
        jax.set_mesh(jax.sharding.Mesh([device], "rows")),
    ):
        assert list(on_all_cores(get_settings, range(8))) == [get_settings(None)] * 8
    assert list(on_all_cores(get_settings, range(8))) == [defaults] * 8


def test_worker_threads_inherit_the_64_bit_context():
    script = """
import jax, jaxlik as jl, numpy as np
rng = np.random.default_rng(0)
x = 1e6 + rng.normal(size=100_000)
with jax.enable_x64(True):
    fit = jl.maximize_likelihood(jl.Linear(), x, 2 * x + 1e-3 * rng.normal(size=len(x)))
    np.testing.assert_allclose(fit.beta, 1e6, rtol=0.02)
"""
    environment = os.environ | {"JAX_ENABLE_X64": "0"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT, env=environment)


def test_trace_is_not_reused_under_other_settings():
    def add_rows(x):
        return x + x[0]

    def trace_cached():
        return unless_unchanged(add_rows, (), lambda: trace(add_rows, X))

    assert trace_cached() is trace_cached()
    with jax.enable_x64(False):
        assert trace_cached().dtype == np.float32
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        trace_cached()


def accumulate_rows(x, a=1.0):
    return a * jnp.cumsum(x @ np.ones(2))


def test_other_settings_are_not_taken_for_a_changed_model():
    result = fit(accumulate_rows, X, Y)
    with jax.default_matmul_precision("highest"):
        predicted = copy_by_pickle(result).predict(X)
    assert_allclose(predicted, result.params["a"] * np.cumsum(X.sum(axis=1)))


def test_predictive_refuses_to_compute_without_64_bit_mode():
    predictive = get_fit("model").predictive(X)
    with jax.enable_x64(False), pytest.raises(jl.InputError, match="64-bit mode is off"):
        predictive.log_prob(Y)


def test_fits_run_concurrently():
    def fit_curve(seed):
        return fit(decay, *curve(seed=seed), start=START)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fit_curve, range(16)))
    for seed, result in enumerate(results):
        assert_same(result, fit_curve(seed))


def test_float64_fit_refuses_to_compute_without_64_bit_mode():
    result = get_fit("model")
    with jax.enable_x64(False):
        assert copy_by_pickle(result).params == result.params
        for ask in (lambda: result.predict(X), result.covariance, result.posterior):
            with pytest.raises(jl.InputError, match="64-bit mode is off"):
                ask()


def scale_by_callback(x, a=1.0):
    return a * jax.pure_callback(lambda x: STATE.gain * x[:, 0], x[:, 0], x)


def test_fit_refuses_to_run_a_callback_that_has_changed(monkeypatch):
    result = fit(scale_by_callback, X, Y)
    assert_allclose(result.residuals, Y - result.params["a"] * X[:, 0], atol=1e-12)
    monkeypatch.setattr(STATE, "gain", 2.0)
    for ask in (lambda: result.residuals, lambda: result.confint(method="profile")):
        with pytest.raises(jl.InputError, match="changed since the fit"):
            ask()
