"""A start for the walk along edges, which from afar takes many steps for each parameter.

Mehrotra's predictor and corrector on the dual problem, as Portnoy and Koenker (1997) use them:
each row pulls with a force between its two slopes, and the forces balance the gradient.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlik.control import select
from jaxlik.linalg import epsilon, gram, matmul, solve, solving_root

MOST_STEPS = 40
GAP = 1e-2  # of a row's mean loss: the rows of the vertex then stand out from all others
SHORT_OF_EDGE = 0.999


class _Point(NamedTuple):
    """Axis 0 of the last two is the side: for a negative residual, and for a positive."""

    step: Array  # (p,)
    room: Array  # (2, n) of the force, from its least value and from its greatest
    part: Array  # (2, n) whose difference is the residual


def near_minimum(
    design: Array, residual: Array, above: Array, below: Array, gradient: Array
) -> Array:
    """Of Σ cost(residual − step·design) + gradient·step; no step at all if none is better."""
    counts = above + below > 0
    span = jnp.where(counts, above + below, 1)
    design, residual = jnp.where(counts[None, :], design, 0), jnp.where(counts, residual, 0)

    def loss(step: Array) -> Array:
        left = residual - matmul(step, design)
        return jnp.sum(jnp.where(left > 0, above, -below) * left)

    def gap(point: _Point) -> Array:
        return jnp.sum(jnp.where(counts[None, :], point.room * point.part, 0))

    def advance(state: tuple[_Point, Array]) -> tuple[_Point, Array]:
        point, steps = state
        _, room, part = point
        weight = 1 / (part[0] / room[0] + part[1] / room[1])
        root, _ = solving_root(gram(design, weight))

        def newton(target: Array) -> _Point:
            """The change that makes `room * part` equal the target."""
            aim = target / room
            pull = weight * (part[1] - part[0] + aim[0] - aim[1])
            step = solve(root, matmul(design, pull + room[0] - below) - gradient)
            force = pull - weight * matmul(step, design)
            change = jnp.stack([force, -force])
            return _Point(step, change, aim - part - part * change / room)

        def moved(change: _Point) -> _Point:
            dual, primal = (
                SHORT_OF_EDGE / jnp.max(-new / old, where=counts[None, :], initial=1)
                for new, old in ((change.room, room), (change.part, part))
            )
            return _Point(
                point.step + primal * change.step,
                jnp.where(counts[None, :], room + dual * change.room, room),
                jnp.where(counts[None, :], part + primal * change.part, part),
            )

        guess = newton(jnp.zeros_like(room))
        centre = (gap(moved(guess)) / gap(point)) ** 3 * gap(point) / (2 * rows)
        return moved(newton(centre - guess.room * guess.part)), steps + 1

    zeros, rows = jnp.zeros_like(gradient), jnp.sum(counts, dtype=span.dtype)
    mean = loss(zeros) / rows
    low = jnp.clip(below, 1e-3 * span, 0.999 * span)
    parts = jnp.maximum(jnp.stack([-residual, residual]), 0) + (mean / span)[None, :]
    start = _Point(zeros, jnp.stack([low, span - low]), parts)
    enough = mean * jnp.maximum(GAP, 100 * epsilon(mean) * rows)
    found, _ = jax.lax.while_loop(
        lambda state: (gap(state[0]) > enough) & (state[1] < MOST_STEPS),
        advance,
        (start, jnp.int32(0)),
    )
    is_better = loss(found.step) + jnp.sum(gradient * found.step) < mean * rows
    return select(is_better, found.step, zeros)
