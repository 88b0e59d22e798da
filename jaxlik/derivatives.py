"""Derivatives of a function that returns one value per row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.factor import Factor
from jaxlik.linalg import FEW_COLUMNS, epsilon, matmul, sums
from jaxlik.parameters import Layout
from jaxlik.rows import SMALL_ROWS, Block
from jaxlik.tracing import strong_zeros

NORM_PROBE_COUNT = 3
HESSIAN_COLUMNS = 32  # taken at once over few rows; over many, one at a time stays in cache
# A "search" is a loop over all rows at once, which derivatives do not pass through.
LOOPS = frozenset({"scan", "while", "search"})

PerRow = Callable[[list[Array]], Array]


def losses_of(factor: Factor, layout: Layout, block: Block, arguments: list[Array]) -> Array:
    """Each row's loss, from its channels and then the noise's coordinates."""
    count = len(factor.predictors)
    return factor.losses(layout, arguments[:count], arguments[count:], block)


def along(function: PerRow, index: int) -> PerRow:
    """The derivative in one argument, which is a scalar or has one value per row.

    Forward, and one argument at a time: what does not depend on it costs nothing, and the
    branch that a `where` leaves out cannot spoil the one it takes.
    """

    def derivative(arguments: list[Array]) -> Array:
        def of_one(value: Array) -> Array:
            return function([*arguments[:index], value, *arguments[index + 1 :]])

        return jax.jvp(of_one, (arguments[index],), (jnp.ones_like(arguments[index]),))[1]

    return derivative


def first_order(function: PerRow, arguments: list[Array]) -> list[Array]:
    return [along(function, j)(arguments) for j in range(len(arguments))]


def second_order(function: PerRow, arguments: list[Array]) -> list[list[Array]]:
    size = len(arguments)
    lower = [[along(along(function, j), k)(arguments) for k in range(j + 1)] for j in range(size)]
    return [[lower[max(j, k)][min(j, k)] for k in range(size)] for j in range(size)]


def repaired(function: Callable[..., Any], repair: bool) -> Callable[..., Any]:
    """With `repair`, 0·∞ is 0: a finite value then has a finite derivative.

    That takes several times as long to compile, and only a user's own code needs it.
    """
    return strong_zeros(function) if repair else function


def jacobian(
    factor: Factor, index: int, layout: Layout, theta: Array, block: Block, repair: bool
) -> tuple[Array, Array]:
    """A channel, and its (p, n) derivatives in the predictor's free coordinates."""
    predictor, names = factor.predictors[index], factor.form.names[index]
    own = layout.part(names, theta)

    def channel(coordinates: Any, rows: Block = block) -> Array:
        return factor.channel(index, layout, coordinates, rows)

    def by_row(own: Array) -> Array:
        def of_row(coordinates: Array, x: Any) -> Array:
            return channel(coordinates, Block(jax.tree.map(lambda a: a[None], x), None))[0]

        return jax.vmap(jax.grad(of_row), (None, 0), 1)(own, block.x)

    def columns(own: Array) -> Array:
        if "custom_vjp_call" in predictor.primitives:  # such as an ODE solver: no forward mode
            return by_row(own) if factor.is_rowwise else jax.jacrev(channel)(own).T
        if _is_sparse(factor, index, own):
            return jnp.stack(first_order(channel, list(own)))
        if factor.is_rowwise and "while" not in predictor.primitives:
            return by_row(own)
        return jax.jacfwd(channel)(own).T

    if len(own) == 0:
        return channel(own), jnp.zeros((0, len(block)), layout.dtype)
    if factor.is_linear(index):
        design = predictor.design(block.x[index])
        free = [j for j, name in enumerate(names) if name not in layout.fixed]
        return channel(own), design if len(free) == len(names) else design[jnp.array(free)]
    if "search" in predictor.primitives:  # XLA does not always see that two are the same
        both = jax.jacfwd(lambda own: (channel(own),) * 2, has_aux=True)
        found, value = repaired(both, repair)(own)
        return value, found.T
    found = repaired(columns, repair and bool(predictor.primitives))(own)
    return channel(list(own) if _is_sparse(factor, index, own) else own), found


def bend(
    factor: Factor,
    index: int,
    layout: Layout,
    theta: Array,
    block: Block,
    slope: Array,
    repair: bool,
) -> Array:
    """Σ slope · ∇²channel: the part of the Hessian that Jᵀ diag(h) J leaves out."""
    own = layout.part(factor.form.names[index], theta)
    primitives = factor.predictors[index].primitives

    def channel(coordinates: Any) -> Array:
        return factor.channel(index, layout, coordinates, block)

    def weighted(coordinates: Array) -> Array:
        return matmul(slope, channel(coordinates))

    def hessian(own: Array) -> Array:
        identity = jnp.eye(len(own), dtype=own.dtype)
        if "custom_vjp_call" in primitives:
            return _by_differences(jax.grad(weighted), own, _estimate_units(channel, own))
        if _is_sparse(factor, index, own) and not repair:  # the careful route favours short code
            second = second_order(channel, list(own))
            pairs = [(j, k) for j in range(len(own)) for k in range(j + 1)]
            found = sums([slope * second[j][k] for j, k in pairs])
            place = [
                [pairs.index((max(j, k), min(j, k))) for k in range(len(own))]
                for j in range(len(own))
            ]
            return found[jnp.array(place)]
        gradient = jax.jacfwd(weighted) if "while" in primitives else jax.grad(weighted)
        columns = HESSIAN_COLUMNS if len(block) <= SMALL_ROWS else None
        return jax.lax.map(jax.linearize(gradient, own)[1], identity, batch_size=columns)

    if len(own) == 0:
        return jnp.zeros((0, 0), layout.dtype)
    return repaired(hessian, repair and bool(primitives))(own)


def _is_sparse(factor: Factor, index: int, own: Array) -> bool:
    """Whether to take one derivative per scalar, which would repeat a loop as often."""
    return len(own) <= FEW_COLUMNS and not factor.predictors[index].primitives & LOOPS


def _estimate_units(channel: Callable[[Array], Array], at: Array) -> Array:
    """The change of each coordinate that would move the channel by its own spread.

    It depends on no origin. Random projections give the Jacobian's column norms in reverse mode.
    """
    values, pull_back = jax.vjp(channel, at)
    probes = np.random.default_rng(0).normal(size=(NORM_PROBE_COUNT, len(values))).astype(at.dtype)
    norms = jnp.sqrt(jnp.mean(jax.lax.map(pull_back, probes)[0] ** 2, axis=0))
    units = jnp.linalg.norm(values - values.mean()) / norms
    largest = jnp.maximum(jnp.abs(at), 1)  # for a coordinate that has next to no effect
    return jnp.where(units > 0, jnp.fmin(units, largest), largest)


def _by_differences(gradient: Callable[[Array], Array], at: Array, units: Array) -> Array:
    step = (at + jnp.maximum(epsilon(at) ** 0.25 * units, 4 * epsilon(at) * jnp.abs(at))) - at
    points = at[None, :] + jnp.concatenate([jnp.diag(step), -jnp.diag(step)])
    ahead, behind = jnp.split(jax.lax.map(gradient, points), 2)
    hessian = (ahead - behind) / (2 * step[:, None])
    return (hessian + hessian.T) / 2
