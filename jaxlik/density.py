"""From a noise to the traced density of one row, and what can be learnt of it by probing."""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxlik.control import is_traced
from jaxlik.factor import HIGH, LOW, MAY_KINK, Kink, Scale
from jaxlik.links import LINKS
from jaxlik.noise.censoring import censored
from jaxlik.noise.definition import Noise
from jaxlik.signatures import Constraint
from jaxlik.status import InputError
from jaxlik.tracing import (
    Traced,
    TraceSettings,
    check_precision,
    get_trace_context,
    get_trace_settings,
    trace,
    unless_unchanged,
    use_trace_settings,
)
from jaxlik.user_code import check_real, explained


class Keywords(NamedTuple):
    """The noise's arguments without their values, and the settings under which they are traced."""

    tree: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    settings: TraceSettings


class Recipe(NamedTuple):
    """All that decides a traced density, given the noise."""

    link: str
    censoring: frozenset[str]
    keywords: Keywords
    dtype: Any


def keywords_of(values: dict[str, Any]) -> Keywords:
    leaves, tree = jax.tree.flatten(values)
    return Keywords(tree, tuple(leaf.shape for leaf in leaves), get_trace_settings())


def traced_density(noise: Noise | None, recipe: Recipe) -> tuple[Traced, Traced | None]:
    """`(y, channel, keywords)` -> the log-density, and any constant that it leaves out."""
    check_precision(recipe.dtype)
    if noise is None or noise.pure:
        return _trace_pure(noise, recipe, get_trace_context())
    origin = noise.origin
    if origin is None or origin.name != "define" or not origin.arguments or recipe.censoring:
        return _trace(noise, recipe)
    return unless_unchanged(origin.arguments[0], recipe, lambda: _trace(noise, recipe))


def _trace(noise: Noise | None, recipe: Recipe) -> tuple[Traced, Traced | None]:
    with use_trace_settings(recipe.keywords.settings):
        return _trace_density(noise, recipe)


def _trace_density(noise: Noise | None, recipe: Recipe) -> tuple[Traced, Traced | None]:
    scalar = jax.ShapeDtypeStruct((), recipe.dtype)
    tree, shapes, _ = recipe.keywords
    keywords = tree.unflatten(jax.ShapeDtypeStruct(shape, recipe.dtype) for shape in shapes)
    if noise is None:
        return trace(lambda y, channel, _: channel, scalar, scalar, keywords), None
    mean, is_direct = LINKS[recipe.link].mean, recipe.link in noise.on_link and not recipe.censoring

    def density(y: Array, channel: Array, keywords: dict[str, Any]) -> Array:
        if is_direct:
            return noise.on_link[recipe.link](y, channel, **keywords)
        if not recipe.censoring:
            return noise.log_density(y, mean(channel), **keywords)
        rest = {key: value for key, value in keywords.items() if key not in (LOW, HIGH)}
        return censored(noise, recipe.censoring)(
            keywords[LOW], keywords[HIGH], mean(channel), **rest
        )

    with explained("noise"):
        traced = trace(density, scalar, scalar, keywords)
    check_real("noise", traced)
    if traced.shape != ():
        raise InputError(
            f"noise must give one number for one observation; it gave shape {traced.shape}. To "
            "give it an array with one value per row, make that an argument, and pass it as "
            "fixed={'noise.name': values}."
        )
    if not is_direct or (constant := noise.constant) is None:
        return traced, None
    given = dict.fromkeys(noise.given, scalar)
    return traced, trace(lambda y, given: constant(y, **given), scalar, given)


@lru_cache(256)
def _trace_pure(
    noise: Noise | None, recipe: Recipe, context: Hashable
) -> tuple[Traced, Traced | None]:
    return _trace(noise, recipe)


def get_plain_values(noise: Noise) -> dict[str, Any]:
    """Ordinary values of the noise's arguments, to probe it at."""
    values: dict[str, Any] = {}
    for p in noise.parameters:
        ordinary = 0.5 if p.constraint is Constraint.UNIT else 1.0
        values[p.name] = ordinary if p.default is None or p.name == "beta" else p.default
    return values | ({"span": (-10.0, 10.0)} if noise.outlier_probability else {})


def scale_of(noise: Noise) -> Scale | None:
    return (_remembered_scale if noise.pure else _scale_of)(noise)


def _scale_of(noise: Noise) -> Scale | None:
    if noise.scale is None:
        return Scale("beta", -1.0, 1.0, False) if "beta" in noise.names else None
    values, part = get_plain_values(noise), noise.scale
    found = []
    with jax.ensure_compile_time_eval():
        for name in (name for name in noise.names if np.ndim(values[name]) == 0):
            at = [math.log(float(part(**values | {name: value}))) for value in (1.0, 0.5, 0.25)]
            if at[0] != at[1]:
                power = round(math.log(0.5) / (at[1] - at[0]), 5)
                is_power = math.isclose(at[2] - at[1], at[1] - at[0], rel_tol=1e-5)
                found.append(
                    Scale(name, power, math.exp(-power * at[0]), True) if is_power else None
                )
    if len(found) != 1 or found[0] is None:
        raise InputError(
            f"The scale of {noise.name} must be a power of exactly one of its parameters, such as "
            "lambda beta, **others: beta**-0.5."
        )
    return found[0]


_remembered_scale = lru_cache(256)(_scale_of)


def kink_of(noise: Noise, on_mu: Callable[[], Traced], values: dict[str, Any]) -> Kink:
    """Where the density's slope jumps. `values` has the arguments that the user has set."""
    if noise.smooth or noise.costs:
        return Kink.AT_MU if noise.costs else Kink.NOWHERE
    density = on_mu()
    if noise.smooth is None and not density.primitives & MAY_KINK:
        return Kink.NOWHERE
    plain, scale = get_plain_values(noise), scale_of(noise)
    for key, value in values.items():
        if (
            isinstance(value, np.ndarray)
            and key != (scale and scale.name)
            and np.isfinite(value).all()
        ):
            plain[key] = value
    consts = jax.tree.map(lambda c: np.full(c.shape, 0.5, c.dtype) if is_traced(c) else c, density)
    y = 0.0 if noise.support.is_real_line else noise.support.inside
    with jax.ensure_compile_time_eval():
        dtype = density.dtype
        at_mu, elsewhere = map(
            bool, _probe(consts, *jax.tree.map(lambda v: np.asarray(v, dtype), (y, plain)))
        )
    if at_mu and not elsewhere:
        return Kink.AT_MU
    return Kink.ELSEWHERE if elsewhere or noise.smooth is False else Kink.NOWHERE


@jax.jit
def _probe(density: Traced, y: Array, values: dict[str, Any]) -> tuple[Array, Array]:
    def slope(residual: Any, y: Array) -> Array:
        return jax.jvp(lambda mu: density(y, mu, values), (y - residual,), (jnp.ones_like(y),))[1]

    near = float(np.finfo(y.dtype).eps) ** 0.6
    side = np.concatenate([[near, 300 * near], np.geomspace(1e-3, 1e3, 4000)])
    grid = np.stack([-side, side]).astype(y.dtype)
    slopes = jax.vmap(jax.vmap(slope, (0, None)), (0, None))(grid, y)
    jumps = jnp.abs(slopes[1, :2] - slopes[0, :2])
    at_mu = (jumps[0] > 0.8 * jumps[1]) & (jumps[0] > 1e-4 * jnp.nanmax(jnp.abs(slopes[:, :2002])))

    # A jump is a change of slope far larger than those on both sides of it.
    change = jnp.abs(jnp.diff(slopes[:, 2:], axis=1))
    around = change[:, :-2] + change[:, 2:] + 1e-4 * jnp.abs(slopes[:, 3:-2])
    has_jump = jnp.any(change[:, 1:-1] > 10 * around)
    # One that stays put when y and mu move together guards a range, and is no kink of the noise.
    moved = jax.vmap(slope, (0, None))(grid[1, 2::500], y + 0.25)
    return at_mu, has_jump & jnp.allclose(moved, slopes[1, 2::500], rtol=1e-2)
