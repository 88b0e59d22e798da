import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose

from jaxlik.tracing import strong_zeros, trace, trace_rows

jax.config.update("jax_enable_x64", True)

X = np.linspace(0.5, 2.0, 7)
W = np.array([0.7, 1.3, 2.1])
TABLE = np.array([3.0, 1.0, 4.0])


@jax.jit
def value_and_slope(traced, x):
    return jax.value_and_grad(lambda x: traced(x).sum())(x)


def with_jvp(value, slope):
    f = jax.custom_jvp(lambda x: x * value)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * slope))
    return f


def with_vjp(value, slope):
    f = jax.custom_vjp(lambda x: x * value)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (g * slope,))
    return f


CLOSURES = {
    "float": lambda c: lambda x: c * x,
    "exponent": lambda c: lambda x: x**c,
    "integer": lambda c: lambda x: x ** int(c),
    "array": lambda c: lambda x: x * np.full(7, c),
    "default": lambda c: lambda x, c=c: jnp.where(x > 1, x, c),
    "constant": lambda c: lambda x: c,
    "jit": lambda c: jax.jit(lambda x: c * x),
    "jit array": lambda c: jax.jit(lambda x: x * np.full(7, c)),
    "scan": lambda c: lambda x: lax.scan(lambda s, v: (s * c + v, s), c, x)[1],
    "jit in scan": lambda c: lambda x: lax.map(jax.jit(lambda v: v * np.full(2, c)), x),
    "while": lambda c: lambda x: x * lax.while_loop(lambda s: s < 9, lambda s: s * c, 1.0),
    "cond": lambda c: lambda x: lax.cond(x[0] > 0, lambda: c * x, lambda: x),
    "relu": lambda c: lambda x: jax.nn.relu(x - c / 2) + jax.nn.softplus(c * x),
    "jvp value": lambda c: with_jvp(c, 1.0),
    "jvp rule": lambda c: with_jvp(1.0, c),
    "vjp value": lambda c: with_vjp(c, 1.0),
    "vjp rule": lambda c: with_vjp(1.0, c),
}


@pytest.mark.parametrize("name", CLOSURES)
def test_equal_functions_share_a_program_and_changed_ones_are_not_stale(name):
    make = CLOSURES[name]
    first, again, changed = (trace(make(c), X) for c in (2.0, 2.0, 3.0))
    assert first.same_as(again)
    assert hash(first.program) == hash(again.program)
    assert not first.same_as(changed)
    for traced, c in [(first, 2.0), (changed, 3.0)]:
        expected = jax.jit(jax.value_and_grad(lambda x, c=c: jnp.sum(make(c)(x))))(X)
        for got, wanted in zip(value_and_slope(traced, X), expected, strict=True):
            assert_allclose(got, wanted)


@pytest.mark.parametrize("name", ["float", "array", "default", "jit array", "relu"])
def test_changed_constants_keep_the_program(name):
    assert trace(CLOSURES[name](2.0), X).program == trace(CLOSURES[name](3.0), X).program


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_arrays_are_copied(wrap):
    weights = np.ones(7)
    traced = trace(wrap(lambda x: x * weights), X)
    weights[:] = 5
    assert_allclose(traced(X), X)


@pytest.mark.parametrize("link", [jnp.exp, jax.nn.relu])
def test_programs_keep_no_arrays_alive(link):
    def run():
        big = jnp.arange(7.0)
        trace_rows(lambda x, w: link(x) * big.sum(), X, W)
        return weakref.ref(big)

    reference = run()
    gc.collect()
    assert reference() is None


def test_closed_over_tracers_are_leaves():
    def total(c):
        _, rows = trace_rows(lambda x, w: c * x * w[0], X, W)
        return jax.jit(lambda rows: rows(X[:3], W).sum())(rows)

    with jax.checking_leaks():
        slopes = jax.jit(jax.vmap(jax.grad(total)))(W)
    assert_allclose(slopes, X[:3].sum() * W[0])


def test_description_and_errors():
    traced = trace(lambda x: jax.jit(jnp.sin)(x)[:2] * np.nan, jax.ShapeDtypeStruct((7,), float))
    assert (traced.shape, traced.dtype) == ((2,), np.float64)
    assert {"sin", "mul"} <= traced.primitives
    assert traced.same_as(jax.tree.map(np.copy, traced))
    with pytest.raises(TypeError, match="traced for"):
        traced(X[:3])
    with pytest.raises(ZeroDivisionError):
        trace(lambda x: 1 / 0, X)


def vector(n):
    return np.linspace(0.5, 2.0, n)


def matrix(n):
    return np.linspace(0.5, 2.0, 3 * n).reshape(n, 3)


ROW_WISE = {
    "peak": (vector, lambda x, w: w[0] * jnp.exp(-0.5 * ((x - w[1]) / w[2]) ** 2)),
    "columns": (matrix, lambda x, w: x[:, 0] * w[0] + x[:, 1] + x.T[2]),
    "chosen columns": (matrix, lambda x, w: x[:, np.array([2, 0])] @ w[:2]),
    "product": (matrix, lambda x, w: x @ w),
    "column out": (matrix, lambda x, w: x @ w[:, None]),
    "dict": (lambda n: {"a": vector(n), "b": matrix(n)}, lambda x, w: x["a"] * (x["b"] @ w)),
    "network": (matrix, lambda x, w: jax.nn.relu(x @ jnp.outer(w, w) - w[None]) @ w),
    "branches": (vector, lambda x, w: jnp.where(x > 1, jnp.maximum(x, w[1]), jnp.clip(x, 0, 0.7))),
    "special": (vector, lambda x, w: jax.nn.sigmoid(x) + special.erf(x) + special.gammaln(x)),
    "probit": (vector, lambda x, w: special.ndtr(x - w[0])),
    "polyval": (vector, lambda x, w: jnp.polyval(w, x)),
    "components": (vector, lambda x, w: (w[None] * jnp.exp(-x[:, None] / w[None])).sum(1)),
    "constant": (vector, lambda x, w: jnp.ones_like(x) * w[0]),
    "stack": (vector, lambda x, w: jnp.column_stack([jnp.ones_like(x), x, x**2]) @ w),
    "reshape": (vector, lambda x, w: (x.reshape(-1, 1) * w[0]).ravel()),
    "lookup": (vector, lambda x, w: w[x.astype(int)] + jnp.asarray(TABLE)[x.astype(int)]),
    "interp": (vector, lambda x, w: jnp.interp(x, w, TABLE)),
    "custom": (vector, lambda x, w: with_jvp(2.0, 2.0)(x * w[0])),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_functions_take_any_length(name):
    data, function = ROW_WISE[name]
    versions = [trace_rows(function, data(n), W)[1] for n in (7, 3, 1)]
    assert None not in versions
    assert all(versions[0].same_as(other) for other in versions)
    got, expected = jax.jit(lambda f, x, w: (f(x, w), function(x, w)))(versions[0], data(5), W)
    assert got.shape == (5,)
    assert_allclose(got, expected.ravel())


NOT_ROW_WISE = {
    "cumsum": lambda x, w: jnp.cumsum(x),
    "convolve": lambda x, w: jnp.convolve(x, w, "same"),
    "normalise": lambda x, w: x / x.sum(),
    "first": lambda x, w: x - x[0],
    "centre": lambda x, w: x - x.mean(),
    "reverse": lambda x, w: x[::-1],
    "roll": lambda x, w: jnp.roll(x, 1),
    "sort": lambda x, w: jnp.sort(x),
    "position": lambda x, w: x + jnp.arange(x.shape[0]),
    "len": lambda x, w: x / len(x),
    "size": lambda x, w: x / x.size,
    "nested size": jax.jit(lambda x, w: x / x.size),
    "count": lambda x, w: x * jnp.ones(2 * x.size).sum(),
    "closed over": lambda x, w: x * X,
    "scan": lambda x, w: lax.scan(lambda s, v: (s + v, s), 0.0, x)[1],
    "branch": lambda x, w: x if 100 < len(x) < 200 else x / 7,
    "this length": lambda x, w: x * w[0] if x.shape == (7,) else x * w[1],
    "one row": lambda x, w: x * w[0] if x.shape == (1,) else x * w[1],
    "pairs": lambda x, w: (x[:, None] - x[None]).max(1),
    "permute": lambda x, w: x[x.astype(int)],
    "interleave": lambda x, w: jnp.stack([x, -x]).reshape(-1, 2)[:, 0],
    "scalar": lambda x, w: w[0],
    "two columns": lambda x, w: jnp.stack([x, x], 1),
}


@pytest.mark.parametrize("name", NOT_ROW_WISE)
def test_other_functions_run_whole(name):
    for look_alike in (lambda x, w: x / 7, jax.jit(lambda x, w: x / 7)):  # cached first
        assert trace_rows(look_alike, X, W)[1] is not None
    assert trace_rows(NOT_ROW_WISE[name], X, W)[1] is None


def test_a_warm_call_traces_once():
    calls = []

    def function(x, w):
        calls.append(x.shape)
        return jnp.where(x > 1, jnp.exp(x * w[0]), 2.0)

    trace_rows(function, vector(11), W)
    calls.clear()
    assert trace_rows(function, vector(11), W)[1] is not None
    assert calls == [(11,)]


def power(x, w):
    return w[1] * (x / w[2]) ** w[0]


# Each is flat in w at the first x, and ordinary at the second.
SINGULAR = {
    "power": (power, [0.0, 1.5]),
    "root": (lambda x, w: jnp.sqrt(w[0] * x), [0.0, 1.5]),
    "overflow": (lambda x, w: 1 / (1 + jnp.exp(-w[0] * (x - w[1]))), [-5000.0, 1.5]),
    "masked": (lambda x, w: jnp.where(x > 0, w[0] * jnp.log(x * w[1]), 0), [0.0, 1.5]),
    "masked NaN": (lambda x, w: jnp.where(x > 0, w[0] * jnp.log(x * w[1]), 0), [-1.0, 1.5]),
    "dot": (lambda x, w: jnp.sqrt(jnp.outer(x, TABLE) @ w), [0.0, 1.5]),
    "jit": (jax.jit(power), [0.0, 1.5]),
    "checkpoint": (jax.checkpoint(power), [0.0, 1.5]),
    "scan": (lambda x, w: lax.map(lambda v: power(v, w), x), [0.0, 1.5]),
    "cond": (lambda x, w: lax.cond(w[0] > 0, power, lambda x, w: x, x, w), [0.0, 1.5]),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_strong_zeros_give_the_limits(name):
    function, x = SINGULAR[name]

    def derivatives(x, w):
        def total(w):
            return function(x, w).sum()

        return {mode.__name__: mode(total)(w) for mode in (jax.jacfwd, jax.grad, jax.hessian)}

    got = jax.jit(strong_zeros(derivatives))(np.array(x), W)
    for mode, expected in jax.jit(derivatives)(np.array(x[1:]), W).items():
        assert_allclose(got[mode], expected, atol=1e-14, equal_nan=False)


def test_strong_zeros_change_nothing_else():
    product = strong_zeros(lambda a, b: a * b)
    got = product(jnp.array([0, 0, 2, 2]), jnp.array([np.inf, np.nan, np.nan, np.inf]))
    assert_allclose(got, [0, 0, np.nan, np.inf])
    assert jax.grad(product)(0.0, 3.0) == 3
