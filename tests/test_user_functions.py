"""Models that call solvers, callbacks or custom derivatives, and advice on faulty ones."""

import math
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import jaxlik as jl
from jaxlik.tracing import trace, trace_rows
from tests.common import fit

T = np.linspace(0, 4, 24)
Y = np.exp(-0.7 * T) + np.random.default_rng(0).normal(0, 0.02, 24)
NEW_T = np.arange(3.0)
TIME_UNIT = 1.0


# Each of these is exp(-rate * TIME_UNIT * t), and makes new Python objects on every call.
def decay_by_odeint(t, rate=0.5):
    return odeint(lambda y, t: -rate * TIME_UNIT * y, 1.0, t)


def decay_by_root(t, rate=0.5):
    def solve(f, y):
        return lax.fori_loop(0, 30, lambda _, y: y - f(y) / jax.grad(f)(y), y)

    def find_root(t):
        def compute_residual(y):
            return y * jnp.exp(rate * TIME_UNIT * t) - 1

        return lax.custom_root(compute_residual, 0.5, solve, lambda g, y: y / g(1.0))

    return jax.vmap(find_root)(t)


def decay_by_linear_solve(t, rate=0.5):
    diagonal = jnp.exp(rate * TIME_UNIT * t)
    return lax.custom_linear_solve(
        lambda v: diagonal * v, jnp.ones_like(t), lambda _, b: b / diagonal, symmetric=True
    )


def decay_by_vjp(t, rate=0.5):
    decay = jax.custom_vjp(lambda z: jnp.exp(-TIME_UNIT * z))
    decay.defvjp(lambda z: (decay(z),) * 2, lambda value, g: (-TIME_UNIT * value * g,))
    return decay(rate * t)


def decay_by_callback(t, rate=0.5):
    @jax.custom_jvp
    def decay(z):
        return jax.pure_callback(lambda z: np.exp(-TIME_UNIT * z), z, z, vmap_method="expand_dims")

    decay.defjvps(lambda tangent, value, z: -TIME_UNIT * value * tangent)
    return decay(rate * t)


DECAYS = [decay_by_odeint, decay_by_root, decay_by_linear_solve, decay_by_vjp, decay_by_callback]


@pytest.mark.parametrize("model", DECAYS)
def test_program_is_shared_until_a_global_changes(model, monkeypatch):
    first, second = (trace(model, T, np.ones(())) for _ in range(2))
    assert first.program == second.program
    monkeypatch.setitem(globals(), "TIME_UNIT", 2.0)
    changed = trace(model, T, np.ones(()))
    assert not changed.same_as(first)
    calls_python = model in (decay_by_vjp, decay_by_callback)
    assert first.program.is_current() is not calls_python


@pytest.mark.parametrize("model", [decay_by_odeint, decay_by_root])
def test_model_predicts_and_compiles_once(model, compilations, tmp_path):
    result = fit(model, T, Y)
    rate = result.params["rate"]
    slope, residuals = T * np.exp(-rate * T), Y - np.exp(-rate * T)
    assert abs(slope @ residuals) < 1e-5  # the normal equation
    assert_allclose(result.predict(NEW_T), np.exp(-rate * NEW_T), rtol=1e-5)
    with compilations() as made:
        fit(model, 1.1 * T, Y).predict(NEW_T)
        assert_allclose(pickle.loads(pickle.dumps(result)).predict(NEW_T), result.predict(NEW_T))
    assert not made
    if model is decay_by_root:
        jl.save(result, tmp_path / "fit")
        low, high = jl.load(tmp_path / "fit", model=model).confidence_band(NEW_T)
        rate_low, rate_high = result.confint()["rate"]
        assert_allclose(high - low, (rate_high - rate_low) * NEW_T * np.exp(-rate * NEW_T), 1e-5)


def test_optimistix_root_finder_has_one_program():
    """In a process of its own, since importing optimistix changes JAX's global rules."""
    script = """
import jax, jax.numpy as jnp, numpy as np, optimistix as optx, jaxlik
from jaxlik.tracing import trace

def make_model(power):
    def find_root(t):
        solver = optx.Newton(1e-12, 1e-12)
        return optx.root_find(lambda y, _: y + y**power - t, solver, jnp.array(0.5)).value
    return jax.vmap(find_root)

t = np.linspace(0.5, 2, 5)
first = trace(make_model(3), t)
second = trace(make_model(3), t)  # from another line, which equinox records for its errors
assert first.program == second.program and first.program.is_current()
assert not first.same_as(trace(make_model(5), t))
root = second(t)
np.testing.assert_allclose(root + root**3, t)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])


class Simulator:
    def __init__(self, gain):
        self.gain, self.table, self.call_count, self.log = gain, np.ones(1), 0, []

    def compute_output(self, x):
        self.call_count += 1
        self.log.append(x)
        return self.gain * self.table * x

    def __call__(self, x):
        return jax.pure_callback(self.compute_output, x, x)


@pytest.mark.parametrize(
    ("gain", "change"), [(2.0, lambda s: setattr(s, "gain", 3.0)), (5.0, lambda s: s.table.fill(3))]
)
def test_callback_depends_on_what_it_reads_and_not_on_what_it_records(gain, change):
    run, simulator = jax.jit(lambda traced: traced(T)), Simulator(gain)
    traced = trace(simulator, T)
    assert_allclose(run(traced), gain * T)
    simulator.unrelated = 1
    assert traced.program.is_current()
    change(simulator)
    assert not traced.program.is_current()
    # The compiled code holds the changed simulator, so an equal of the old one must not reuse it.
    assert_allclose(run(trace(Simulator(gain), T)), gain * T)


READ_ROW_COUNT = {
    "power": lambda x, w: x ** x.shape[0],
    "integer_pow": lambda x, w: lax.integer_pow(x, x.size),
    "jitted power": jax.jit(lambda x, w: x ** x.shape[0]),
    "len": lambda x, w: x ** len(x),
    "quotient": lambda x, w: x + x.shape[0] // 1000,
    "parity": lambda x, w: x * (-1) ** (x.shape[0] % 2),
    "trip count": lambda x, w: x * lax.scan(lambda s, _: (s * w, None), w, length=x.shape[0])[0],
    "loop": lambda x, w: x * lax.fori_loop(0, x.shape[0], lambda _, s: s * w, w),
    "last index": lambda x, w: x * jnp.arange(x.shape[0])[-1],
    "power of w": lambda x, w: x * w ** x.shape[0],
}


@pytest.mark.parametrize("name", READ_ROW_COUNT)
def test_function_of_the_row_count_is_not_row_wise(name):
    assert trace_rows(READ_ROW_COUNT[name], T[:7], np.ones(()))[1] is None


def test_model_that_reads_its_row_count():
    x = np.linspace(0.5, 1.1, 10)
    y = 3 * x**10 + np.random.default_rng(0).normal(0, 0.01, 10)
    result = fit(lambda x, a=1.0: a * x ** x.shape[0], x, y)
    assert_allclose(result.params["a"], x**10 @ y / np.sum(x**20))


COLUMNS = {"group": np.arange(24) % 4, "t": T}
LEVELS = np.zeros(4)
INDEXING = {
    "index": lambda x, level=LEVELS: level[x["group"]] * x["t"],
    "take": lambda x, level=LEVELS: jnp.take(level, x["group"]),
    "segments": lambda x, a=1.0: jax.ops.segment_sum(a * x["t"], x["group"], 24),
    "mask": lambda x, a=1.0: jnp.where(~x["group"], a, x["t"]),
}


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
@pytest.mark.parametrize("name", INDEXING)
def test_integer_column_used_as_an_index(name, container):
    with pytest.raises(jl.InputError, match=r"astype\(int\)"):
        fit(INDEXING[name], container(COLUMNS), Y)


def test_column_converted_as_advised_gives_the_group_means():
    result = fit(lambda x, level=LEVELS: level[x["group"].astype(int)], COLUMNS, Y)
    assert_allclose(result.params["level"], Y.reshape(6, 4).mean(axis=0))


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (lambda x, a=1.0: a * np.log(x), T, "NumPy or SciPy to x alone"),
        (lambda x, a=1.0: a * np.log(x.t) + x.group, pd.DataFrame(COLUMNS), "to x alone"),
        (lambda x, a=1.0: a * LEVELS[x["group"]], COLUMNS, r"jnp.asarray\(table\)"),
        (lambda x, a=1.0: a * x / math.exp(x[1]), T, "value of x in Python"),
        (lambda x, a=1.0: np.exp(a * x), T, "cannot differentiate"),
        (lambda x, a=1.0: x if a > 0 else -x, T, "value of an argument in Python"),
    ],
)
def test_advice_tells_x_from_the_parameters(model, x, message):
    with pytest.raises(jl.InputError, match=message):
        fit(model, x, Y)


def test_advice_on_x_in_a_batch():
    with pytest.raises(jl.InputError, match="to x alone"):
        jl.fit_batch(lambda x, a=1.0: a * np.log(x), jl.each([T, T]), np.stack([Y, Y]))


def test_unrelated_error_is_left_as_it_is():
    with pytest.raises((TypeError, ValueError), match="broadcast") as raised:
        fit(lambda x, a=1.0: a * x + jnp.ones(5), T, Y)
    assert not isinstance(raised.value, jl.InputError)


def test_reverse_mode_hessian_does_not_depend_on_a_parameters_origin():
    @jax.custom_vjp
    def compute_bump(z):
        return jnp.exp(-(z**2))

    compute_bump.defvjp(
        lambda z: (compute_bump(z), z), lambda z, g: (-2 * z * jnp.exp(-(z**2)) * g,)
    )

    def make_peak(bump):
        return lambda x, height=3.0, center=1e6: height * bump(x - center)

    x = 1e6 + np.linspace(-3, 3, 40)
    y = 3 * np.exp(-((x - 1e6) ** 2)) + np.random.default_rng(0).normal(0, 0.5, 40)
    actual, expected = (
        jl.maximize_likelihood(make_peak(bump), x, y).with_errors("observed").stderr["center"]
        for bump in (compute_bump, lambda z: jnp.exp(-(z**2)))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
