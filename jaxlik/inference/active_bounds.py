"""The uncertainty of parameters that rest on a bound, which the standard errors leave out.

Each such parameter is moved inwards, with the free ones following their regression on it, until the
likelihood has fallen to the end of a 95% interval. That move, over the normal quantile, stands for
one standard error. It is the usual error where the bound is barely active, and tends to 0 where the
data press hard against the bound.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.bandwidth import NORMAL_QUANTILE
from jaxlik.inference import errors
from jaxlik.inference.fitted import prepared
from jaxlik.inference.scalars import move_linearly
from jaxlik.linalg import diagonal, matmul, solve, solving_root
from jaxlik.parameters import Layout
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution
from jaxlik.status import Status

# The fall of the log-likelihood at an interval's end. Where it falls linearly, as it does for the
# mean of a count of 0, the likelihood is itself the probability of the data's tail.
QUADRATIC_FALL, LINEAR_FALL = NORMAL_QUANTILE**2 / 2, -math.log(0.025)
FALL_TOLERANCE = 1e-3
MAX_LOG_STEP, MAX_STEP_COUNT = 8.0, 60


class LineSearchState(NamedTuple):
    """Distances are logs, since their units are unknown."""

    trial: Array
    inside: Array
    outside: Array
    is_done: Array
    step_count: Array


def get_boundable_mask(problem: Problem) -> np.ndarray:
    """The coordinates that have a bound, or a limit that a maximum may lie on."""
    layout = problem.layout
    return (layout.logarithmic & (problem.scales == 0)) | layout.mask(layout.bounds)


def release_bounds(problem: Problem, solution: Solution) -> tuple[Array, Array]:
    """A change of θ for each boundable coordinate, zero unless it is on its bound; and for each
    scalar on a bound its error, which for an infinite estimate is that of the reciprocal."""
    released = _release_bounds(*jax.lax.stop_gradient((problem, solution)))
    return _without_gradient(released, solution.theta, solution.status == Status.AT_BOUND.value)


@jax.custom_jvp
def _without_gradient(
    values: tuple[Array, Array], theta: Array, is_active: Array
) -> tuple[Array, Array]:
    """The values, whose derivative is NaN on a bound: a zero would look like an answer."""
    return values


@_without_gradient.defjvp
def _without_gradient_jvp(primals: Any, tangents: Any) -> Any:
    (values, theta, is_active), change = primals, jnp.sum(tangents[1])
    change *= jnp.where(is_active, np.nan, 0).astype(theta.dtype)
    return values, jax.tree.map(lambda value: jnp.broadcast_to(change, value.shape), values)


def _release_bounds(problem: Problem, solution: Solution) -> tuple[Array, Array]:
    problem, layout, theta = prepared(problem, solution).tiled(), problem.layout, solution.theta
    boundable = get_boundable_mask(problem)
    is_active = jnp.all(solution.root == 0, axis=1) & (solution.status == Status.AT_BOUND.value)
    is_free = jnp.any(solution.root != 0, axis=0)
    frame = solution.root + jnp.diag(is_active.astype(theta.dtype))
    local = errors.information(problem, theta, frame)
    hessian = local.curvature if problem.has_classic_errors else local.hessian
    if problem.has_classic_errors:
        hessian = jnp.where(np.equal.outer(layout.of_noise, layout.of_noise), hessian, 0)
    free_factor, _ = solving_root(hessian, is_free)
    # The errors may be wider than the likelihood implies, as t errors and sandwiches are.
    is_model = is_free & ~layout.of_noise
    variance_ratio = jnp.nan_to_num(jnp.mean(diagonal(hessian), where=is_model), nan=1)
    inward, is_reciprocal = _find_inward_signs(layout, solution)
    minimum, farthest = problem.value(theta), _find_max_moves(layout, theta, inward, is_reciprocal)

    def release(index: Array) -> Array:
        basis_vector = (jnp.arange(layout.size) == index).astype(theta.dtype)
        move = inward[index] * (basis_vector - solve(free_factor, hessian[:, index]))
        slope, direction = jnp.fmax(jnp.sum(local.gradient * move), 0), matmul(frame, move)

        def compute_fall(distance: Array) -> Array:
            """As a share of that at the interval's end."""
            moved = move_linearly(layout, theta, distance * direction, is_reciprocal)
            fall = jnp.maximum(problem.value(layout.clip(moved)) - minimum, 0)
            linear = jnp.minimum(slope * distance, fall)
            return (linear / LINEAR_FALL + (fall - linear) / QUADRATIC_FALL) / variance_ratio

        first = jnp.where(slope > 0, LINEAR_FALL / slope, 1)
        distance = _solve_for_unit_fall(compute_fall, first, farthest[index], is_active[index])
        return (
            jnp.where(is_active[index], jnp.nan_to_num(direction * distance), 0) / NORMAL_QUANTILE
        )

    columns = jax.lax.map(release, np.flatnonzero(boundable)).T.astype(theta.dtype)
    indices = layout.coordinate_indices
    own_moves = jnp.zeros_like(theta).at[boundable].set(diagonal(columns[boundable]))
    values, changes = jax.jvp(problem.reported, (theta,), (own_moves,))
    own_errors = jnp.where(is_reciprocal[indices], changes / values / values, changes)
    return columns, jnp.where(is_active[indices], jnp.abs(own_errors), np.nan)


def _find_inward_signs(layout: Layout, solution: Solution) -> tuple[Array, Array]:
    """The sign of a move off each coordinate's bound, and whether its value is infinite."""
    theta, box = solution.theta, layout.box()
    is_infinite = jnp.zeros(layout.size, bool)
    is_infinite = is_infinite.at[layout.coordinate_indices].set(jnp.isinf(solution.estimates))
    is_at_top = is_infinite | (layout.logarithmic & ~layout.is_positive & (theta > 0))
    if box is not None:
        is_at_top = (is_at_top | (theta >= box[1])) & (theta > box[0])
    return jnp.where(is_at_top, -1, 1).astype(theta.dtype), is_infinite


def _find_max_moves(layout: Layout, theta: Array, inward: Array, is_reciprocal: Array) -> Array:
    """The distances at which `move_linearly` reaches the other end of each coordinate's range."""
    low, high = layout.box() or (-np.inf, np.inf)
    other = jnp.where(inward > 0, high, low)
    sign = jnp.where(is_reciprocal, -1, 1).astype(theta.dtype)
    of_positive = jnp.expm1(sign * (other - theta))
    value, complement = jax.nn.sigmoid(theta), jax.nn.sigmoid(-theta)
    of_unit = (jax.nn.sigmoid(other) - value) / (value * complement)
    of_ranged = jnp.where(layout.is_positive, of_positive, of_unit)
    return jnp.abs(jnp.where(layout.logarithmic, of_ranged, other - theta))


def _solve_for_unit_fall(
    compute_fall: Callable[[Array], Array], first: Array, farthest: Array, is_needed: Array
) -> Array:
    """The distance at which the fall is 1. It grows as a power of the distance, from 1 to 2."""
    log_farthest = jnp.log(farthest)

    def advance(state: LineSearchState) -> LineSearchState:
        excess = jnp.nan_to_num(jnp.log(compute_fall(jnp.exp(state.trial))), nan=np.inf)
        inside = jnp.where(excess < 0, state.trial, state.inside)
        outside = jnp.where(excess < 0, state.outside, state.trial)
        trial = state.trial - (excess / 1.75).clip(-MAX_LOG_STEP, MAX_LOG_STEP)
        trial = jnp.where((trial > inside) & (trial < outside), trial, (inside + outside) / 2)
        is_done = (jnp.abs(excess) < FALL_TOLERANCE) | (outside - inside < FALL_TOLERANCE)
        is_done |= inside >= log_farthest
        trial = jnp.where(is_done, state.trial, jnp.minimum(trial, log_farthest))
        return LineSearchState(trial, inside, outside, is_done, state.step_count + 1)

    start, infinity = jnp.minimum(jnp.log(first), log_farthest), jnp.full_like(first, np.inf)
    state = LineSearchState(start, -infinity, infinity, ~is_needed, jnp.zeros((), int))
    state = jax.lax.while_loop(
        lambda s: ~s.is_done & (s.step_count < MAX_STEP_COUNT), advance, state
    )
    return jnp.exp(state.trial)
