"""Fits of an M-estimator: the search for its concomitant scale, its errors and its likelihood."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import Value, loop
from jaxlik.derivatives import along, losses_of
from jaxlik.factor import Factor
from jaxlik.kernels import Mode
from jaxlik.linalg import matmul, solving_root
from jaxlik.m_estimation import PooledMoments, ScaleReference
from jaxlik.parameters import Layout
from jaxlik.problem import Problem
from jaxlik.rows import Block, Stream, total
from jaxlik.solvers.verdict import Verdict, sandwich
from jaxlik.status import is_ok

Y_LIMIT_FACTOR = 100.0  # by which the model may grow in a round before a clipped y matters
MAX_ROUND_COUNT = 12  # each shrinks the scale by a factor of about 10⁶
# How far log β may end from its reference. That only scales the tolerance of a lone M-estimator,
# but sets its weight against a prior or another term.
LONE_LOG_TOLERANCE, WEIGHED_LOG_TOLERANCE = 2.0, 1e-6


def with_scale_references(problem: Problem, theta: Array) -> Problem:
    """The problem with the objective of each concomitant scale in the units of that at θ."""

    def update(factor: Factor) -> Factor:
        if not factor.has_concomitant_scale(problem.layout):
            return factor
        (beta,) = problem.layout.values(factor.form.noise_names, theta)
        count = _count_rows(factor)
        dof = jnp.maximum(count - len(problem.layout.positions(factor.form.names[0])), 1)
        limit = Y_LIMIT_FACTOR * total(_sum_magnitudes, factor.rows, factor, problem.layout, theta)
        reference = ScaleReference(beta, (dof / count).astype(beta.dtype), limit)
        return replace(factor, reference=reference)

    return replace(problem, factors=tuple(map(update, problem.factors)))


def search_in_rounds(
    problem: Problem, theta: Array, search: Callable[[Problem, Array], tuple[Verdict, Value]]
) -> tuple[Problem, Verdict, Value]:
    """Repeats the search until the scale ends near its reference."""
    is_lone = len(problem.factors) == 1 and not problem.priors
    tolerance = LONE_LOG_TOLERANCE if is_lone else WEIGHED_LOG_TOLERANCE

    def advance(state: Any) -> Any:
        round_index, _, verdict, steps = state
        new_verdict, round_steps = search(
            with_scale_references(problem, verdict.theta), verdict.theta
        )
        return round_index + 1, verdict.theta, new_verdict, steps + round_steps

    def is_unfinished(state: Any) -> Value:
        round_index, start, verdict, _ = state
        change = jnp.max(jnp.abs(verdict.theta - start), where=problem.scales != 0, initial=0)
        is_far = (change > tolerance) & ~verdict.is_exact & (round_index < MAX_ROUND_COUNT)
        return (round_index == 0) | is_far

    first = 0, theta, Verdict.failed(theta)._replace(loose=None), np.int32(0)
    _, start, verdict, steps = loop(is_unfinished, advance, first)
    return with_scale_references(problem, start), verdict, steps


def finish_m_estimators(problem: Problem, verdict: Verdict) -> tuple[Problem, Verdict, Value]:
    """The problem in its final units; the verdict with Huber's errors; and what the log-likelihood
    has beyond the verdict's value."""
    if not problem.has_m_estimator:
        return problem, verdict, problem.constant()
    theta = verdict.theta
    problem = with_scale_references(problem, theta)
    root, excess_losses = compute_m_estimator_root(problem, theta, verdict.root)
    # Fits from several starts are compared by their scales, which no outlier dominates.
    value = problem.as_likelihood().value(theta) - excess_losses
    is_regular = is_ok(verdict.status) & ~verdict.is_exact
    root = jnp.where(is_regular, matmul(verdict.root, root), verdict.root)
    return problem, verdict._replace(root=root, value=value), problem.constant() - excess_losses


def compute_m_estimator_root(problem: Problem, theta: Array, frame: Array) -> tuple[Array, Array]:
    """A root of the covariance in the frame; and Σ ρ over the rows with a concomitant scale."""
    layout, excess_losses = problem.layout, jnp.zeros((), theta.dtype)
    moments: list[PooledMoments | None] = []
    for factor in problem.as_likelihood().factors:
        if not factor.form.is_m_estimator:
            moments.append(None)
            continue
        sums = total(_sum_moments, factor.rows, factor, layout, theta)
        moments.append(_pool_moments(sums[1:], len(layout.positions(factor.form.names[0]))))
        excess_losses += sums[0] if factor.has_concomitant_scale(layout) else 0
    local = problem.evaluate(theta, Mode(scores=True, frame=frame, bandwidth=moments))
    return sandwich(solving_root(local.hessian)[0], local.scores), excess_losses


def _count_rows(factor: Factor) -> Value:
    return (factor.rows.rows if isinstance(factor.rows, Stream) else factor.rows).counted()


def _sum_magnitudes(block: Block, factor: Factor, layout: Layout, theta: Array) -> Array:
    """Σ |mu| + scale, which bounds every row's."""
    block = factor.filled(block)
    (channel,) = factor.channels(layout, theta, block)
    arguments = [channel, *layout.part(factor.form.noise_names, theta)]
    scale = factor.compute_row_precision(layout, arguments, block) ** -0.5
    return jnp.sum(jnp.where(block.weigh(1) > 0, jnp.abs(factor.mean(channel)) + scale, 0))


def _sum_moments(block: Block, factor: Factor, layout: Layout, theta: Array) -> Array:
    """The sums of ρ, 1, ψ′ and ψ²."""
    block = factor.filled(block)
    (mu,), noise = (
        factor.channels(layout, theta, block),
        layout.part(factor.form.noise_names, theta),
    )
    precision = factor.compute_row_precision(layout, [mu, *noise], block)

    def compute_losses(arguments: list[Array]) -> Array:
        return losses_of(factor, layout, block, arguments)

    slope = along(compute_losses, 0)
    rho = compute_losses([mu, *noise]) - compute_losses([block.y, *noise])
    psi_slope, psi_squared = along(slope, 0)([mu, *noise]), slope([mu, *noise]) ** 2
    terms = jnp.stack([rho, jnp.ones_like(mu), psi_slope / precision, psi_squared / precision])
    return jnp.sum(jnp.where(block.weigh(1) > 0, jax.vmap(block.weigh)(terms), 0), axis=1)


def _pool_moments(sums: Array, parameter_count: int) -> PooledMoments:
    """Huber's estimate (Robust Statistics, 1981, section 7.6), as in R's `rlm` and statsmodels."""
    count, inside_count, squares = sums
    curvature = jnp.maximum(inside_count, 1) / count
    correction = 1 + parameter_count / count * (1 - curvature) / curvature
    variance = correction**2 * squares / jnp.maximum(count - parameter_count, 1)
    return PooledMoments(curvature, variance)
