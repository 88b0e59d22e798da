"""The exact minimum of a sum of kinks and a convex quadratic, within bounds.

Bounds become rows, `edges.py` walks to the minimum, and its end is cleaned of rounding and checked.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxlik.control import when
from jaxlik.linalg import (
    FEW_COLUMNS,
    epsilon,
    matmul,
    times,
)
from jaxlik.solvers.edges import DRIFT, FREE, ROUNDING, SOUND, Kinks, Walk, combine, descend
from jaxlik.solvers.interior import near_minimum

LONG_WALK = 5e5  # rows × parameters², from which a start by an interior point pays


class Optimum(NamedTuple):
    step: Array  # (p,)
    gain: Array  # the objective at 0 less that at `step`
    converged: Array  # optimality was verified
    unique: Array  # meaningful without curvature only
    steps: Array


def minimize(
    kinks: Kinks,
    gradient: Array | None = None,
    curvature: Array | None = None,
    low: Array | None = None,
    high: Array | None = None,
) -> Optimum:
    """Minimise Σ cost(residual − d·design) + gradient·d + d·curvature·d / 2 over low ≤ d ≤ high.

    `curvature` is positive semidefinite, and low ≤ 0 ≤ high.
    """
    return solve(kinks, gradient, curvature, low, high)[0]


def solve(
    kinks: Kinks,
    gradient: Array | None,
    curvature: Array | None,
    low: Array | None,
    high: Array | None,
    start: Array | None = None,
    nudge: Array | None = None,
) -> tuple[Optimum, Array]:
    """`minimize` from a feasible `start`, with ties broken by a `nudge` of the residuals.

    The second result minimises the nudged problem; the first holds the same rows, unnudged.
    """
    kinks = Kinks(*map(jnp.asarray, kinks))
    size, dtype = len(kinks.design), kinks.residual.dtype
    gradient = jnp.zeros(size, dtype) if gradient is None else gradient
    rows = _with_walls(kinks, low, high)
    residual = rows.residual
    if nudge is not None:
        residual += jnp.pad(nudge, (0, len(residual) - len(nudge)))
    if start is None:
        start = jnp.zeros(size, dtype)
    else:
        residual -= combine(start, rows.design)
    is_long = len(residual) >= size > FEW_COLUMNS and len(residual) * size**2 >= LONG_WALK
    is_near = is_long and curvature is None and rows is kinks
    if is_near:
        nearer = near_minimum(rows.design, residual, rows.above, rows.below, gradient)
        start, residual = start + nearer, residual - combine(nearer, rows.design)
    end = descend(kinks, rows, start, residual, gradient, curvature, is_near)

    held, edges = end.held != FREE, end.edges[:, :size]
    normals = jnp.where(held[:, None], rows.design.T[end.held], 0)
    targets = jnp.where(held, rows.residual[end.held], 0)
    step = end.step + times(edges.T, targets - times(normals, end.step))
    if curvature is not None or rows is not kinks:
        step = _pinned(step, normals, targets)
    step = _snapped(step, _rounding(end.step, normals, edges), low, high)

    gain = jnp.sum(_saving(kinks, combine(step, kinks.design))) - jnp.sum(gradient * step)
    if curvature is not None:
        gain -= jnp.sum(step * times(curvature, step)) / 2
    # The slopes are the held rows' multipliers only if the edges still invert those rows.
    multipliers = jnp.where(held, end.slope, 0)
    drift = times(edges, times(normals.T, multipliers)) - multipliers
    sound = jnp.abs(drift) <= end.noise * epsilon(step) ** (SOUND - ROUNDING)
    converged = jnp.all(sound & (end.excess <= end.noise)) & ~end.failed & jnp.isfinite(gain)
    unique = converged if curvature is not None else _is_unique(rows, end, step)
    return Optimum(step, gain, converged, unique, end.steps), end.step


def _saving(kinks: Kinks, shift: Array) -> Array:
    """How much less each row costs once its residual has fallen by `shift`.

    A row that keeps its side saves in proportion to `shift`, however large its residual.
    """
    _, residual, above, below = kinks
    side = jnp.where(residual > 0, 1, -1).astype(shift.dtype)
    overshoot = jnp.maximum(side * (shift - residual), 0)
    return jnp.where(residual > 0, above, -below) * shift - (above + below) * overshoot


def _joined(first: Kinks, second: Kinks) -> Kinks:
    pairs = zip(first, second, strict=True)
    return Kinks(*(jnp.concatenate(pair, -1, first.residual.dtype) for pair in pairs))


def _with_walls(kinks: Kinks, low: Array | None, high: Array | None) -> Kinks:
    """A bound is one more row, whose positive residuals cost infinitely much."""
    size, dtype = len(kinks.design), kinks.residual.dtype
    for sign, bound in (1, low), (-1, high):
        if bound is not None:
            closed = jnp.isfinite(bound)
            wall = Kinks(
                sign * jnp.eye(size, dtype=dtype),
                jnp.where(closed, sign * bound, -1),
                jnp.where(closed, jnp.inf, 0),
                jnp.zeros(size),
            )
            kinks = _joined(kinks, wall)
    return kinks


def _pinned(step: Array, normals: Array, targets: Array) -> Array:
    """A held row that sees one parameter (a bound, a lasso's kink) fixes it exactly."""
    pins = (normals != 0) & (jnp.sum(normals != 0, axis=1, keepdims=True) == 1)
    values = jnp.sum(jnp.where(pins, targets[:, None] / normals, 0), axis=0)
    return jnp.where(jnp.any(pins, axis=0), values, step)


def _rounding(step: Array, normals: Array, edges: Array) -> Array:
    """By how much each component is uncertain, and can change with no held row noticing."""
    errors = epsilon(step) ** ROUNDING * times(jnp.abs(normals), jnp.abs(step))
    unnoticed = jnp.where(normals != 0, errors[:, None] / jnp.abs(normals), jnp.inf).min(axis=0)
    return jnp.minimum(unnoticed, times(jnp.abs(edges.T), errors))


def _snapped(step: Array, rounding: Array, low: Array | None, high: Array | None) -> Array:
    step = jnp.where(jnp.abs(step) <= rounding, 0, step)
    step = step if low is None else jnp.where(step <= low + rounding, low, step)
    return step if high is None else jnp.where(step >= high - rounding, high, step)


def _is_unique(rows: Kinks, end: Walk, step: Array) -> Array:
    """Whether every flat edge is barred at once by a row that ties with the held ones."""
    flat = end.excess >= -end.noise

    def all_barred(_: Array) -> Array:
        tolerance = epsilon(step) ** DRIFT
        edges = end.edges[:, : len(step)] * jnp.where(end.slope > 0, -1, 1)[:, None]
        rates = matmul(edges, rows.design) * jnp.sign(end.residual)[None, :]
        blur = tolerance * combine(jnp.abs(step), jnp.abs(rows.design))
        tied = jnp.abs(rows.residual - combine(step, rows.design)) <= blur
        tied &= rows.above + rows.below > 0
        bars = rates > tolerance * matmul(jnp.abs(edges), jnp.abs(rows.design))
        return jnp.all(~flat | (end.held != FREE) & jnp.any(bars & tied[None, :], axis=1))

    return when(jnp.any(flat), all_barred, jnp.array(True))
