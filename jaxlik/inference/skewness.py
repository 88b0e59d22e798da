"""How far each scalar's profile likelihood is from a parabola, from differences of the objective.

The third derivative of a profile at its maximum is that of the objective along a straight line, on
which the other parameters follow their regression on the scalar. So no refit is needed.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.factor import Kink
from jaxlik.inference import errors
from jaxlik.inference.fitted import prepared
from jaxlik.inference.record import ProfileShape
from jaxlik.inference.scalars import move_linearly
from jaxlik.kinks import local_unit
from jaxlik.linalg import epsilon, matmul
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution

STENCIL = np.array([-2, -1, 0, 1, 2])
MAX_STEP = 0.25  # standard errors
MAX_RELATIVE_STEP = 0.1  # of the distance to a limit
ROUNDOFF_MARGIN = 30  # by which a third difference of order 1 must exceed the objective's roundoff
# For counts the long side of an interval takes this much of the skew. That gives the exact limit,
# where the likelihood's own covers as little as 92% between whole numbers.
LONG_SKEW_FACTOR = 1.5
MAX_PROBE_COUNT = 8  # directions in which the information of the model's parameters is sampled


def measure_profiles(problem: Problem, solution: Solution, *, chosen: tuple[int, ...]) -> Array:
    """The fields of `ProfileShape`, stacked; NaN for a scalar that was not chosen or resolved."""
    problem, layout, theta = prepared(problem, solution), problem.layout, solution.theta
    smooth_priors = {name: prior for name, prior in problem.priors.items() if prior.kink is None}
    problem = replace(problem, priors=smooth_priors).tiled()
    changes = errors.reported_root(problem, solution)
    of_noise = layout.as_reported(slot.of_noise for slot in layout.slots)
    shapes = jnp.full((len(ProfileShape._fields), len(changes)), np.nan, theta.dtype)

    for is_noise in (False, True):
        indices = np.array([index for index in chosen if of_noise[index] == is_noise], int)
        if len(indices) == 0:
            continue
        is_smoothed = problem.has_rough_noise and not is_noise
        objective = _make_smooth_objective(problem, theta) if is_smoothed else problem.value
        directions = matmul(changes[indices], solution.root.T)
        directions /= jnp.linalg.norm(changes[indices], axis=1, keepdims=True)
        if is_noise and problem.has_rough_noise:  # the objective has breakpoints in the rest
            directions = jnp.where(layout.of_noise[None, :], directions, 0)
        probes = _choose_probes(problem, solution.root) if is_noise else directions[:0]
        measured = _measure_along(problem, objective, theta, directions, indices, probes)
        shapes = shapes.at[:, indices].set(jnp.stack(measured, dtype=theta.dtype))
    return shapes


def _measure_along(
    problem: Problem,
    objective: Callable[[Array], Array],
    theta: Array,
    directions: Array,
    indices: np.ndarray,
    probes: Array,
) -> ProfileShape:
    """Each direction is a move of one standard error of the scalar with that index."""
    layout, stencil = problem.layout, STENCIL.astype(theta.dtype)
    relative = jnp.max(jnp.abs(directions), 1, where=layout.logarithmic[None, :], initial=0)
    steps = jax.lax.stop_gradient(jnp.minimum(MAX_STEP, MAX_RELATIVE_STEP / relative))

    def make_points(step: Array) -> Array:
        line = jax.vmap(lambda multiple: move_linearly(layout, theta, multiple * step))(stencil)
        offsets = jnp.concatenate([probes, -probes])
        return jnp.concatenate([line, line[:1] + offsets, line[-1:] + offsets])

    points = jax.vmap(make_points)(steps[:, None] * directions)
    values = jax.lax.map(objective, points.reshape(-1, layout.size)).reshape(points.shape[:2])
    far_low, low, middle, high, far_high = values[:, : len(stencil)].T
    second = far_high - 2 * middle + far_low
    third = far_high - 2 * high + 2 * low - far_low
    scalars = jax.vmap(jax.vmap(problem.reported))(points[:, : len(stencil) : 2])
    first_scalar, scalar, last_scalar = scalars[np.arange(len(indices)), :, indices].T
    unit = (last_scalar - first_scalar) / 4  # the scalar's change in one step
    own_bend = (last_scalar - 2 * scalar + first_scalar) / (4 * unit)
    skew = (2 * third / (3 * second) - own_bend) / unit
    row_count = sum(factor.rows.counted() for factor in problem.factors)
    roundoff = epsilon(theta) * (jnp.abs(middle) + row_count)
    is_resolved = (second > 0) & (second * steps > ROUNDOFF_MARGIN * roundoff)

    slope = jnp.zeros_like(skew)
    if len(probes):
        before, after = jnp.split(values[:, len(stencil) :], 2, axis=1)
        slope = jnp.log((after.mean(1) - far_high) / (before.mean(1) - far_low)) / (8 * unit)
    is_discrete = any(
        factor.form.support.integer or getattr(factor.predictors[0], "once", None) is not None
        for factor in problem.factors
    )
    # A scale's profile bends further out, as the shape of the noise starts to follow it.
    is_coupled = (problem.scales != 0) & (layout.of_noise.sum() > np.count_nonzero(problem.scales))
    is_longer = is_discrete | is_coupled[layout.coordinate_indices[indices]]
    long_skew = skew * np.where(is_longer, LONG_SKEW_FACTOR, 1).astype(theta.dtype)
    shape = ProfileShape(skew, long_skew, slope, 2 * jnp.abs(unit) / jnp.sqrt(second))
    return jax.tree.map(lambda field: jnp.where(is_resolved, field, np.nan), shape)


def _choose_probes(problem: Problem, root: Array) -> Array:
    """Small moves of the model's parameters, of which each direction has an equal share."""
    of_model = ~problem.layout.of_noise
    size = int(of_model.sum())
    mixing = np.eye(size)
    if size > MAX_PROBE_COUNT:
        mixing = np.random.default_rng(0).choice([-1, 1], (MAX_PROBE_COUNT, size)) / size**0.5
    probes = matmul(mixing.astype(root.dtype), errors.block_root(root, of_model)[:, of_model].T)
    relative = jnp.max(jnp.abs(probes), 1, where=problem.layout.logarithmic[None, :], initial=0)
    steps = jax.lax.stop_gradient(jnp.minimum(2 * MAX_STEP, MAX_RELATIVE_STEP / relative))
    return probes * steps[:, None]


def _make_smooth_objective(problem: Problem, best: Array) -> Callable[[Array], Array]:
    """The objective, with a sum of squares about the fit in place of each nonsmooth density."""
    layout = problem.layout
    smooth = tuple(factor for factor in problem.factors if factor.form.kink is Kink.NOWHERE)
    references = []
    for factor in (factor for factor in problem.factors if factor.form.kink is not Kink.NOWHERE):
        channels = factor.channels(layout, best, factor.rows)
        arguments = [*channels, *layout.part(factor.form.noise_names, best)]
        weights = factor.rows.weigh(local_unit(factor, layout, arguments, factor.rows) ** -2)
        references.append((factor, channels[0], jnp.nan_to_num(weights) / 8))

    def compute_objective(theta: Array) -> Array:
        squares = sum(
            jnp.sum(weights * (factor.channels(layout, theta, factor.rows)[0] - fitted) ** 2)
            for factor, fitted, weights in references
        )
        return squares + replace(problem, factors=smooth, priors={}).value(theta)

    return compute_objective
