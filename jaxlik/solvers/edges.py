"""The walk to the minimum of a sum of kinks and a convex quadratic.

A descent along edges, as in Barrodale and Roberts (1973). Each of p slots is free or holds one
row at a residual of zero, and has an edge: the direction that moves its own row by one and no
other held row. A step lets one row go, passes kinks for as long as the objective falls, and holds
the row at which it stops. With curvature it may stop between kinks; the free edges are then kept
conjugate, so that one step reaches the minimum over all of them.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import select
from jaxlik.linalg import (
    FEW_COLUMNS,
    diagonal,
    epsilon,
    gram,
    inverse_root,
    matmul,
    one_at_a_time,
    sums,
    times,
)
from jaxlik.solvers.crossing import crossing

# Powers of the machine's epsilon, each relative to the terms of the sum that it judges.
ROUNDING = 0.87  # a long sum is wrong by this much: 100 epsilons, or 8 in float32
DRIFT = 0.65  # and an edge, after many updates
SOUND = 0.35  # multipliers wrong by more than this prove nothing
RIDGE = 0.8  # makes a semidefinite curvature definite; it steers the steps, not the result

NEGLIGIBLE = 0.6  # power of the smallest float: nothing beside data, yet far from underflow
STEPS_PER_PARAMETER = 200  # ten times what hard problems take
FREE = -1


class Kinks(NamedTuple):
    """Rows that each cost `above` per unit of positive residual and `below` per negative."""

    design: Array  # (p, n)
    residual: Array  # (n,)
    above: Array  # (n,) >= 0
    below: Array  # (n,) >= 0; a row with both zero counts nowhere


class Walk(NamedTuple):
    step: Array  # (p,)
    residual: Array  # (n,) exactly zero in the held rows, and in no others
    held: Array  # (p,) each slot's row, or FREE
    edges: Array  # (p, 2p) each slot's edge, then the metric times that edge
    slope: Array  # (p,) along each edge, of all but the held rows
    excess: Array  # (p,) how steeply the objective falls along each edge, the better way
    noise: Array  # (p,) the rounding error of both
    steps: Array
    failed: Array


def combine(amounts: Array, design: Array) -> Array:
    """`amounts @ design`. Written out for few parameters, it fuses with what makes the design."""
    if len(design) > FEW_COLUMNS:
        return matmul(amounts, design)
    return reduce(jnp.add, map(jnp.multiply, amounts, design))


def row_sums(design: Array, weight: Array) -> Array:
    """`design @ weight`, likewise."""
    if len(design) > FEW_COLUMNS:
        return jnp.sum(design * weight[None, :], axis=1)  # faster than XLA's product
    return sums([row * weight for row in design])


def scatter(position: Array, dtype: np.dtype) -> Array:
    """A number in (−1, 1) for each integer, never zero and with no pattern."""
    bits = position.astype(np.uint32) + 1
    for _ in range(2):
        bits *= np.uint32(2654435761)  # 2³² over the golden ratio
        bits ^= bits >> 15
    return (bits | 1).astype(np.int32).astype(dtype) / 2.0**31


def descend(
    kinks: Kinks,
    rows: Kinks,
    start: Array,
    residual: Array,
    gradient: Array,
    curvature: Array | None,
    is_near: bool,
) -> Walk:
    """Walk to the minimum. `rows` are `kinks` and the walls."""
    design, _, above, below = rows
    (size, length), dtype, eps = design.shape, residual.dtype, epsilon(residual)
    slots, positions = np.arange(size), jnp.arange(length)
    jitter = scatter(positions, dtype)
    sizes = jnp.abs(design)
    mass = row_sums(jnp.abs(kinks.design), kinks.above + kinks.below)

    def untied(residual: Array) -> Array:
        """Not zero, which marks a held row, and on the right side of a wall."""
        residual = jnp.where(residual == 0, np.finfo(dtype).tiny ** NEGLIGIBLE * jitter, residual)
        return residual if rows is kinks else jnp.where(above == jnp.inf, -abs(residual), residual)

    def smooth_terms(step: Array) -> Array:
        return abs(gradient) + (0 if curvature is None else times(abs(curvature), abs(step)))

    def priced(walk: Walk) -> Walk:
        pull = jnp.where(walk.residual > 0, above, jnp.where(walk.residual < 0, -below, 0))
        total = gradient - row_sums(design, pull)
        if curvature is not None:
            total += times(curvature, walk.step)
        edges = walk.edges[:, :size]
        slope = times(edges, total)
        toll = jnp.where(slope > 0, above[walk.held], below[walk.held])
        excess = jnp.abs(slope) - jnp.where(walk.held == FREE, 0, toll)
        terms = row_sums(sizes, jnp.abs(pull)) + smooth_terms(walk.step)
        noise = eps**ROUNDING * times(jnp.abs(edges), terms)
        return walk._replace(slope=slope, excess=excess, noise=noise)

    def unfinished(walk: Walk) -> Array:
        # Without curvature every slot takes a row, even on the flat, so as to end on a vertex.
        falling = jnp.any(walk.excess > walk.noise) | (curvature is None) & (walk.steps < size)
        return falling & ~walk.failed & (walk.steps < STEPS_PER_PARAMETER * (size + 4))

    def met(walk: Walk, direction: Array, rate: Array) -> tuple[Array, Array]:
        """How far ahead each kink lies, and its weight. One met by rounding alone is not met."""
        weight = (above + below) * jnp.abs(rate)
        ahead = (walk.residual != 0) & ((rate > 0) == (walk.residual > 0))
        ahead &= weight > eps**ROUNDING * jnp.sum(jnp.abs(direction) * mass) / length
        if walls := length - len(kinks.residual):
            real = _is_real(direction, mass + smooth_terms(walk.step), curvature)
            ahead &= jnp.pad(jnp.tile(real, walls // size), (length - walls, 0), constant_values=1)
        return jnp.where(ahead, walk.residual / rate, jnp.inf), jnp.where(ahead, weight, 0)

    def advance(walk: Walk) -> Walk:
        edges, falling, free = walk.edges, walk.excess > walk.noise, walk.held == FREE
        chosen = slots == jnp.argmax(jnp.where(falling, walk.excess / _norms(edges), -1))
        if curvature is None:
            moving = chosen = jnp.where(walk.steps < size, slots == walk.steps, chosen)
            amounts = jnp.where(chosen, jnp.where(walk.slope > 0, -1, 1), 0).astype(dtype)
        else:
            chosen &= ~jnp.any(falling & free)
            moving = free | chosen
            amounts = jnp.where(moving & falling, -walk.slope, 0)  # Newton's step
            amounts /= jnp.max(jnp.abs(amounts))
            edges = _conjugate(edges, free, chosen)
        direction = times(edges[:, :size].T, amounts)
        descent = jnp.sum(jnp.where(moving, jnp.abs(amounts) * walk.excess, 0))
        noise = jnp.sum(jnp.abs(amounts) * walk.noise)
        bend = 0.0 if curvature is None else abs(jnp.sum(direction * times(curvature, direction)))

        # The search stops short by the noise: a slope that ends at zero then ends on a row.
        need = jnp.maximum(descent - noise / 2, noise / 2) + np.finfo(dtype).tiny
        rate = combine(direction, design)
        distance, weight = met(walk, direction, rate)
        found = crossing(distance, jnp.minimum(weight, 2 * need), bend, need)
        hit = found.passed + bend * found.near < need
        stride = found.near
        if curvature is not None:
            stride = jnp.minimum(stride, (descent - found.passed) / bend)
        endless = ~(stride < jnp.inf)
        stride = jnp.where(endless, 0, stride)
        row = jnp.argmin(jnp.abs(distance - found.near)).astype(np.int32)

        # An error of rounding's size, but without pattern, breaks the ties that could cycle.
        shift = stride * rate
        moved = untied(walk.residual - shift + eps * jitter * shift)
        released = jnp.max(jnp.where(chosen, walk.held, FREE))
        stays = (walk.residual == 0) & (positions != released) | hit & (positions == row)
        if curvature is not None:
            edges /= jnp.where(chosen, _norms(edges), 1)[:, None]
        pivoted, slot = _pivot(edges, design[:, row], moving, curvature is not None)
        walk = walk._replace(
            step=walk.step + stride * direction,
            residual=jnp.where(stays, 0, moved),
            held=jnp.where(hit & slot, row, jnp.where(chosen, FREE, walk.held)),
            edges=select(hit, pivoted, edges),
            steps=walk.steps + 1,
            failed=endless & ~(descent <= noise),
        )
        return priced(walk)

    zeros = jnp.zeros(size, dtype)
    edges = _first_edges(kinks, mass, curvature)
    held = jnp.full(size, FREE, np.int32)
    walk = Walk(
        start, untied(residual), held, edges, zeros, zeros, zeros, jnp.int32(0), jnp.array(False)
    )
    if is_near:
        walk = _on_nearest_vertex(walk, kinks, untied)
    return jax.lax.while_loop(unfinished, advance, priced(walk))


def _on_nearest_vertex(walk: Walk, kinks: Kinks, untied: Callable[[Array], Array]) -> Walk:
    """Hold the nearest rows all at once, unless they are all but dependent."""
    size, weight = len(walk.step), kinks.above + kinks.below
    distance = jnp.where(weight > 0, jnp.abs(walk.residual), jnp.inf)
    scale = jnp.max(distance, where=weight > 0, initial=np.finfo(weight.dtype).tiny)
    held = jax.lax.top_k(-(distance / scale).astype(np.float32), size)[1]  # fast in float32 alone
    normals = kinks.design[:, held]
    edges = one_at_a_time(jnp.linalg.inv)(normals)
    move = times(edges.T, walk.residual[held])
    vertex = walk._replace(
        step=walk.step + move,
        residual=untied(walk.residual - combine(move, kinks.design)).at[held].set(0),
        held=held,
        edges=jnp.concatenate([edges, matmul(edges, walk.edges[:, size:])], axis=1),
        steps=jnp.int32(size),
    )
    loss = jnp.max(times(jnp.abs(edges), jnp.abs(normals).sum(axis=1)))
    return select((loss < epsilon(loss) ** -SOUND * size) & jnp.all(weight[held] > 0), vertex, walk)


def _first_edges(kinks: Kinks, mass: Array, curvature: Array | None) -> Array:
    """All slots free. The metric says which edge is steepest, and which are conjugate."""
    identity = jnp.eye(len(mass), dtype=mass.dtype)
    if curvature is None:
        return jnp.concatenate([identity, gram(kinks.design, kinks.above + kinks.below)], axis=1)
    # A parameter without curvature borrows, for its mass, the least of the others' and the kinks'.
    own = diagonal(curvature)
    least = jnp.min(jnp.where((own > 0) & (mass > 0), own / mass / mass, jnp.inf))
    least = jnp.minimum(least, 1 / jnp.sum((kinks.above + kinks.below) * jnp.abs(kinks.residual)))
    lent = jnp.where(least < jnp.inf, least, 1) * mass * mass
    ridge = epsilon(mass) ** RIDGE * jnp.where(own > 0, own, jnp.where(lent > 0, lent, 1))
    metric = curvature + identity * ridge[None, :]
    edges = inverse_root(metric)[0].T
    return jnp.concatenate([edges, matmul(edges, metric)], axis=1)


def _conjugate(edges: Array, free: Array, chosen: Array) -> Array:
    """Make the chosen edge orthogonal to the free ones, which are orthonormal."""
    size = len(edges)
    edge = times(edges.T, chosen.astype(edges.dtype))
    edge -= times(edges.T, jnp.where(free, times(edges[:, size:], edge[:size]), 0))
    return jnp.where(chosen[:, None], edge[None, :], edges)


def _norms(edges: Array) -> Array:
    return jnp.sqrt(jnp.abs(jnp.sum(edges[:, : len(edges)] * edges[:, len(edges) :], axis=1)))


def _pivot(edges: Array, normal: Array, moving: Array, several: bool) -> tuple[Array, Array]:
    """Give a row to one of the moving slots, and make the other edges leave that row alone."""
    size, slot = len(edges), moving
    if several:  # a reflection keeps them orthonormal, and leaves only one that moves the row
        rates = jnp.where(moving, times(edges[:, :size], normal), 0)
        rates /= jnp.max(jnp.abs(rates))
        slot = np.arange(size) == jnp.argmax(jnp.abs(rates))
        mirror = rates + jnp.where(slot, rates * jnp.sqrt(jnp.sum(rates**2)), 0)
        edges -= mirror[:, None] * times(edges.T, 2 * mirror / jnp.sum(mirror**2))[None, :]
    rates = times(edges[:, :size], normal)
    edge = times(edges.T, jnp.where(slot, 1 / rates, 0))[None, :]
    return jnp.where(slot[:, None], edge, edges - rates[:, None] * edge), slot


def _is_real(direction: Array, terms: Array, curvature: Array | None) -> Array:
    """Which components are more than rounding: the others must not be stopped by a wall."""
    scales = [terms] if curvature is None else [terms, jnp.sqrt(diagonal(curvature))]
    parts = jnp.abs(direction)[None, :] * jnp.stack(scales)
    return jnp.any(parts >= epsilon(parts) ** DRIFT * parts.sum(1, keepdims=True), axis=0)
