"""The loop that drives a user's own optax optimiser."""

from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlik.control import Value, loop, when
from jaxlik.kernels import Mode
from jaxlik.linalg import diagonal, solving_root, times
from jaxlik.problem import Problem
from jaxlik.solvers.size_limits import is_beyond_dense_limit
from jaxlik.tracing import strong_zeros

PATIENCE = 500  # steps in which the best value must improve by LEAST_PROGRESS per row
LEAST_PROGRESS = 1e-9
FLAT = 1e-8  # a gradient, per row and in whitened units, at which nothing is left to do


class Optimizer:
    """A user's optax transformation. Two made alike are equal, and share a compilation."""

    def __init__(self, transformation: Any) -> None:
        self.transformation = transformation
        self._key = _made_of(transformation, 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Optimizer) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _made_of(value: Any, depth: int) -> Any:
    """optax's own closures by their code and contents; anything else by value, or by identity."""
    if isinstance(value, tuple | list):
        return type(value), tuple(_made_of(item, depth) for item in value)
    if isinstance(value, FunctionType) and value.__module__.startswith("optax") and depth < 20:
        contents = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, _made_of((contents, value.__defaults__), depth + 1)
    if isinstance(value, partial):
        return _made_of((value.func, value.args, sorted(value.keywords.items())), depth + 1)
    return (type(value), value) if getattr(value, "__hash__", None) else id(value)


class Walk(NamedTuple):
    z: Value
    state: Any
    best: Value
    lowest: Value
    first: Value
    steps: Value
    idle: Value


def _frame(problem: Problem, theta: Array, count: Array) -> Array:
    """Units in which one learning rate suits every coordinate: a matrix, or its diagonal."""
    layout = problem.layout
    has_arrays = any(slot.size > 1 for slot in layout.slots)
    if has_arrays and not all(
        p.is_linear or p.is_shape for f in problem.factors for p in f.predictors
    ):
        return jnp.ones_like(theta)  # such as a network's weights, for which optimisers are tuned
    if is_beyond_dense_limit(problem):
        return jnp.ones_like(theta)
    local = problem.evaluate(theta, Mode(joint=True, scores=True, repair=True))
    information = jnp.where(
        np.logical_or.outer(layout.of_noise, layout.of_noise), 0, local.scores / count
    )
    if problem.is_linear and not layout.bounds:
        return solving_root(information + np.diag(layout.of_noise).astype(theta.dtype))[0]
    lengths = jnp.fmin(diagonal(information) ** -0.5, jnp.where(theta == 0, np.inf, jnp.abs(theta)))
    lengths = jnp.where(layout.logarithmic, jnp.fmin(diagonal(information) ** -0.5, 1), lengths)
    return jnp.where(jnp.isfinite(lengths), lengths, 1)


def follow(
    problem: Problem, optimizer: Any, theta: Array, most_steps: Any
) -> tuple[Array, Array, Array]:
    """The best θ that the optimiser visits, its steps, and its gain per row."""
    optimizer, layout = optax.with_extra_args_support(optimizer.transformation), problem.layout
    count = jnp.asarray(sum(factor.rows.counted() for factor in problem.factors), theta.dtype)
    frame = _frame(problem, theta, count)
    box = layout.box()
    low, high = (-np.inf, np.inf) if box is None else ((end - theta) / frame for end in box)

    def at(z: Array) -> Array:
        z = jnp.where(z < low, low, jnp.where(z > high, high, z))
        return theta + (frame * z if frame.ndim == 1 else times(frame, z))

    def objective(z: Array) -> Array:
        value = problem.value(at(z)) / count
        return jnp.where(jnp.isnan(value), np.inf, value)

    def advance(walk: Walk) -> Walk:
        value, gradient = jax.value_and_grad(objective)(walk.z)
        gradient = when(
            ~jnp.isfinite(gradient).all(),
            lambda _: strong_zeros(jax.grad(objective))(walk.z),
            gradient,
        )
        gradient = jnp.where(
            (walk.z <= low) & (gradient > 0) | (walk.z >= high) & (gradient < 0), 0, gradient
        )
        updates, state = optimizer.update(
            gradient, walk.state, walk.z, value=value, grad=gradient, value_fn=objective
        )
        idle = jnp.where(value < walk.lowest - LEAST_PROGRESS, 0, walk.idle + 1)
        is_over = ~jnp.isfinite(value) | (jnp.max(jnp.abs(gradient)) < FLAT)
        return Walk(
            jnp.clip(optax.apply_updates(walk.z, updates), low, high),
            state,
            jnp.where(value < walk.lowest, walk.z, walk.best),
            jnp.minimum(value, walk.lowest),
            jnp.where(walk.steps < 0, value, walk.first),
            walk.steps + 1,
            jnp.where(is_over, PATIENCE, idle),
        )

    zeros, unknown = jnp.zeros_like(theta), jnp.full((), np.inf, theta.dtype)
    start = Walk(zeros, optimizer.init(zeros), zeros, unknown, unknown, np.int32(-1), np.int32(0))
    end = loop(lambda walk: (walk.steps < most_steps) & (walk.idle < PATIENCE), advance, start)
    return layout.clip(at(end.best)), end.steps, end.first - end.lowest
