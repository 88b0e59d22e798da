"""The reported scalars as one vector: their ranges, and the scale on which they have none."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.linalg import epsilon
from jaxlik.parameters import Layout, Slot
from jaxlik.problem import Problem
from jaxlik.signatures import Constraint


def _by_slot(layout: Layout, function: Any, values: Any) -> Array:
    pieces = jnp.split(values, np.cumsum([s.reported_size for s in layout.slots])[:-1], axis=-1)
    return jnp.concatenate(list(map(function, layout.slots, pieces)), axis=-1)


def unconstrained(layout: Layout, reported: Any) -> Array:
    return _by_slot(layout, lambda slot, own: slot.constraint.invert(own), reported)


def constrained(layout: Layout, values: Any) -> Array:
    return _by_slot(layout, lambda slot, own: slot.constraint.apply(own), values)


def limits(layout: Layout) -> list[Array]:
    """The least and the greatest value of each scalar."""

    def end(slot: Slot, side: int) -> Array:
        natural = (-1, 1) if slot.is_unit_vector else slot.constraint.limits
        bound = jnp.clip(
            jnp.ravel(jnp.asarray(layout.bounds.get(slot.name, natural)[side])), *natural
        )
        return jnp.broadcast_to(bound, (slot.reported_size,)).astype(layout.dtype)

    return [jnp.concatenate([end(slot, side) for slot in layout.slots]) for side in (0, 1)]


def get_natural_limits(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The ends of each scalar's range, from its constraint or its link, whatever its bounds."""
    layout = problem.layout
    constraints = {slot.name: slot.constraint for slot in layout.slots}
    for factor in problem.factors:
        link = getattr(factor.predictors[0], "reported_through", "identity")
        if link != "identity":
            constraint = Constraint.POSITIVE if link == "log" else Constraint.UNIT
            constraints[factor.form.names[0][0]] = constraint
    low, high = (
        layout.as_reported(constraints[slot.name].limits[side] for slot in layout.slots)
        for side in (0, 1)
    )
    return low.astype(layout.dtype), high.astype(layout.dtype)


def move_linearly(layout: Layout, theta: Array, change: Array, is_reciprocal: Any = False) -> Array:
    """θ + change to first order, along a line that is straight in the parameters' own values.

    A value that would cross a limit stops just short of it. Where `is_reciprocal`, the line is
    straight in 1 / value.
    """
    is_unit, floor = layout.logarithmic & ~layout.is_positive, epsilon(theta) ** 0.5 - 1
    sign = jnp.where(is_reciprocal, -1, 1).astype(theta.dtype)
    value, complement = (jnp.where(is_unit, jax.nn.sigmoid(side * theta), 0) for side in (1, -1))
    growth = jnp.log1p(jnp.maximum(sign * change * jnp.where(is_unit, complement, 1), floor))
    shrinkage = jnp.log1p(jnp.maximum(-change * value, floor))
    return theta + jnp.where(layout.logarithmic, sign * growth - shrinkage, change)


def aligned(problem: Problem, reported: Any, reference: Any, xp: Any = jnp) -> Any:
    """With each direction, and a plane's offset, turned to the side of the reference's.

    A line's point slides along the line, to where it is nearest the reference's.
    """
    layout, given = problem.layout, reported
    names = layout.as_reported(slot.name for slot in layout.slots)
    units = {slot.name for slot in layout.slots if slot.is_unit_vector}
    spare = {slot.name for slot in layout.slots if slot.size < slot.reported_size} - units

    def of(*chosen: str) -> np.ndarray:
        return np.isin(names, chosen).reshape((1,) * (given.ndim - 1) + (-1,))

    for first, second in (f.form.names[0] for f in problem.factors if f.predictors[0].is_shape):
        if turned := [first, second] if first in units else [second] * (second in units):
            agreement = xp.sum(xp.where(of(turned[0]), given * reference, 0), -1, keepdims=True)
            reported = xp.where(of(*turned) & (agreement < 0), -given, reported)
        if first in spare:
            move = (given - reference)[..., names == first]
            way = xp.broadcast_to(layout.fixed.get(second, given[..., names == second]), move.shape)
            slide = way * xp.sum(move * way, -1, keepdims=True) / xp.sum(way**2, -1, keepdims=True)
            spread = slide[..., ((names == first).cumsum() - 1).clip(0)]
            reported = xp.where(of(first), given - spread, reported)
    return reported
