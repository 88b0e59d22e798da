"""Derivatives in which zero times anything is zero.

The chain rule multiplies a tangent that is exactly zero by a slope that is infinite or undefined,
as for `sqrt(a * x)` at x = 0. The value does not move, so the derivative is zero, not NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxlik.tracing.jaxprs import JAXPRS, bind, closed, equations, evaluate, placeholders

_PRODUCTS = ("mul", "div", "dot_general")


def strong_zeros(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, evaluated with 0 * anything = 0 and 0 / anything = 0, even inf or NaN."""

    def repaired(*args: Any, **keywords: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(lambda: function(*args, **keywords), return_shape=True)()
        outs = [jnp.asarray(out) for out in evaluate(jaxpr, _bind_strongly)]
        return jax.tree.unflatten(jax.tree.structure(shapes), outs)

    return repaired


def _bind_strongly(eqn: JaxprEqn, *args: Any) -> list[Any]:
    name = eqn.primitive.name
    if name not in _PRODUCTS:
        options = {key: _rewrite(value) for key, value in eqn.params.items()}
        return bind(eqn.replace(params=options), *args)
    (out,), (a, b) = bind(eqn, *args), args
    if not jnp.issubdtype(out.dtype, jnp.inexact) or any(map(_is_ordinary, eqn.invars)):
        return [out]
    if name == "dot_general":
        repair = functools.partial(_strong_dot, eqn, a, b)
        return [jax.lax.cond(jnp.isnan(out).any(), repair, lambda same: same, out)]
    # Only a NaN is replaced, so that the result can be differentiated at a zero too.
    zero = (a == 0) if name == "div" else (a == 0) | (b == 0)
    return [jax.lax.select(jnp.isnan(out) & zero, jax.lax.full_like(out, 0), out)]


def _is_ordinary(atom: Any) -> bool:
    if not isinstance(atom, Literal):
        return False
    value = np.asarray(atom.val)
    return bool(np.all(np.isfinite(value) & (value != 0)))


def _strong_dot(eqn: JaxprEqn, a: Any, b: Any, out: jax.Array) -> jax.Array:
    """Leave the terms that are not finite out of the sums in which they all meet zeros."""

    def dot(left: jax.Array, right: jax.Array) -> jax.Array:
        return bind(eqn, left.astype(a.dtype), right.astype(b.dtype))[0]

    good_a, good_b = jnp.isfinite(a), jnp.isfinite(b)
    spoiled = dot(~good_a, jnp.not_equal(b, 0)) + dot(jnp.not_equal(a, 0), ~good_b)
    return jnp.where(spoiled == 0, dot(jnp.where(good_a, a, 0), jnp.where(good_b, b, 0)), out)


def _rewrite(option: Any) -> Any:
    """An equation's option, with strong zeros in any jaxpr that it holds."""
    if type(option) is tuple:
        return tuple(map(_rewrite, option))
    if not isinstance(option, JAXPRS):
        return option
    body = closed(option)
    if not any(eqn.primitive.name in _PRODUCTS for eqn in equations(body)):
        return option
    run = functools.partial(evaluate, body, _bind_strongly)
    new = jax.make_jaxpr(run)(*placeholders(body.jaxpr.invars))
    return new if isinstance(option, ClosedJaxpr) else new.jaxpr
