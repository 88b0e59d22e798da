import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlik as jl
from jaxlik.control import once
from jaxlik.tracing import in_lanes

SHARED = np.random.default_rng(0).normal(size=(4, 12))


def halved(a):
    return lax.while_loop(lambda c: c[0].max() > 0.3, lambda c: (c[0] / 2, c[1] + 1), (abs(a), 0))


def largest_and_sum(a):
    return lax.reduce((a, a), (0.0, 0.0), lambda p, q: (lax.max(p[0], q[0]), p[1] + q[1]), (1,))


def two_sums(a, start):
    return lax.reduce((a, a**2), (start, start), lambda p, q: (p[0] + q[0], p[1] + q[1]), (1,))


PROGRAMS = {
    "elementwise": lambda a: jnp.where(a > 0, jnp.exp(a), a[:1] * SHARED),
    "divided": lambda a: (a / a[0, 0], a / a[:, :1], (99 * a).astype(int) // (2 + (a[0, 0] > 0))),
    "reshaped": lambda a: (a.reshape(6, 8), a.T.ravel(), a[None, :, None].squeeze()),
    "sliced": lambda a: (a[1:3, ::5], a[::-1], list(a), lax.dynamic_slice(a, (1, 2), (2, 3))),
    "joined": lambda a: (jnp.stack([a, SHARED], 1), jnp.concatenate([a, a]), jnp.pad(a, 1)),
    "gathered": lambda a: (a[np.array([[2, 0], [1, 1]])], a[:, [3, 1]], a[jnp.argmax(a[:, 0])]),
    "reduced": lambda a: (a.sum(0), a.max(1), a.min(), (a > 0).any(0), (a > 0).sum(0) + 2**40),
    "reduced together": lambda a: (largest_and_sum(a), two_sums(a, 0.0)),
    "products": lambda a: (
        a @ a.T,
        a[0] @ a[1],
        a @ SHARED[0],
        SHARED.T @ a,
        (a.T * a.T) @ a[:, 0],
    ),
    "loops": lambda a: (halved(a), lax.fori_loop(0, 3, lambda i, c: c + a[i], a[3])),
    "scans": lambda a: lax.scan(lambda c, row: (c * row, c), a[0], a),
    "no rule": lambda a: (jnp.sort(a, 1), jnp.cumsum(a, 0), a.at[1].add(a[2])),
    "nested": lambda a: jax.vmap(halved, 1)(a),
    "once": lambda a: once((a / 0, a * np.nan, a > 0, (1e9 * a).astype(np.int32))),
}


# A batch as long as another axis must not be mistaken for it.
@pytest.mark.parametrize("members", [1, 4, 12, 33])
def test_lanes_give_what_vmap_gives(members):
    batch = np.random.default_rng(members).normal(size=(members, 4, 12))

    def every(a):
        return {name: program(a) for name, program in PROGRAMS.items()}

    found = jax.jit(lambda b: in_lanes(every, b, may_invert=True))(batch)
    expected = jax.jit(jax.vmap(every))(batch)
    for (path, one), other in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(one, other, 1e-13, 1e-13, err_msg=str(path), strict=True)


def test_once_changes_no_value():
    values = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e308, -3]), np.int32([2**31 - 1, -7])
    for found, given in zip(jax.jit(once)(values), values, strict=True):
        np.testing.assert_array_equal(found, given, strict=True)


def test_a_staircase_keeps_its_steps_in_a_batch():
    def stairs(x, rise, tread):
        return rise * jnp.floor(x / tread)

    x = 49.0 * np.arange(1, 21)  # 49 times its reciprocal is just under 1
    treads = np.full(80, 49.0)
    y = 2 * np.asarray(jax.vmap(lambda tread: stairs(x, 1.0, tread))(treads))
    fits = jl.fit_batch(
        stairs, x, y, start={"rise": 1.0}, fixed={"tread": jl.each(treads)}, sigma=1
    )
    np.testing.assert_allclose(fits.params["rise"], 2, rtol=1e-12)
