"""Exact answers: least squares and least absolute deviations on a linear model; principal axes."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik import kernels
from jaxlik.control import loop
from jaxlik.factor import Factor
from jaxlik.kernels import Mode, Sums
from jaxlik.linalg import (
    FEW_COLUMNS,
    diagonal,
    epsilon,
    gram,
    inflation,
    solve,
    solving_root,
    times,
)
from jaxlik.models.cloud import Cloud
from jaxlik.parameters import Layout, spread_out
from jaxlik.problem import Problem
from jaxlik.rows import Block, Stream, total
from jaxlik.solvers.collinearity import is_collinear_to_rounding
from jaxlik.solvers.kinked import exact_step
from jaxlik.solvers.region import Region
from jaxlik.solvers.search import SETTLED, STALLED
from jaxlik.solvers.verdict import Stop, Verdict, first_of, is_well_conditioned, verify
from jaxlik.status import Cause, Status

MOST_PASSES = 4
LONG_STEP = 1e3  # times the size of its end, which then has lost three digits


def least_squares(problem: Problem, theta: Array) -> Verdict:
    """w = Φ†y, by the normal equations from the residuals at θ, refined while digits are lost."""
    factor, layout = problem.factors[0], problem.layout
    # Large residuals cost the square of the condition number, which a polynomial's basis spares.
    is_delicate = factor.form.is_small and getattr(factor.predictors[0], "degree", 0) is None
    mode = Mode(compensate=is_delicate, has_gram=True)
    # A stream is read once for both. Otherwise the Gram matrix is made on its own, so that a batch
    # makes and factors that of a shared design once.
    first = None
    if isinstance(factor.rows, Stream):
        first = total(kernels.squares, factor.rows, factor, layout, theta, Mode())
    normal = total(_gram, factor.rows, factor, layout, theta) if first is None else first.curvature
    root, is_determined, loss = _factored(problem, normal)

    def refine(state: Any) -> Any:
        sums = total(kernels.squares, factor.rows, factor, layout, state[0], mode)
        size = sums.size + (diagonal(normal) * state[0] ** 2).sum()  # which the Gram matrix holds
        return *_solved(sums._replace(size=size), state[0], root, loss), state[3] + 1

    zero = np.zeros((), theta.dtype)
    state: Any = theta, Sums(None, None, None, None, None, zero, zero, zero, zero), np.False_
    state = state if first is None else _solved(first, theta, root, loss)
    fewest = 2 * mode.compensate
    state = loop(lambda s: (~s[2] | (s[3] < fewest)) & (s[3] < MOST_PASSES), refine, (*state, 0))
    theta, sums, *_ = state
    return build_least_squares_verdict(problem, theta, sums, root, is_determined)


def _gram(block: Block, factor: Factor, layout: Layout, theta: Array) -> Array:
    _, design = kernels.jacobian(factor, 0, layout, theta, block, repair=False)
    missing = layout.size - len(design)
    return jnp.pad(gram(design, factor.weights(block)), (0, missing))


@jax.jit
def _factored(problem: Problem, normal: Array) -> tuple[Array, Array, Array]:
    root, signs = solving_root(normal, ~problem.layout.of_noise)
    is_determined = is_well_conditioned(normal, root, signs)
    is_determined &= ~is_collinear_to_rounding(problem, normal, root)
    return root, is_determined, inflation(normal, root)


@jax.jit
def _solved(sums: Sums, theta: Array, root: Array, loss: Array) -> tuple[Array, Sums, Array]:
    move = -solve(root, sums.gradient)
    explained = -jnp.sum(move * sums.gradient)
    left = jnp.maximum(sums.squares - explained, 0)
    eps = epsilon(theta)
    is_rounding = sums.squares <= eps**2 * sums.size
    is_precise = (eps * loss * explained <= eps**0.75 * left) | is_rounding
    size = jnp.maximum(sums.size, explained)
    return (
        theta + move,
        Sums(None, None, None, None, None, sums.count, left, size, size),
        is_precise,
    )


@jax.jit
def build_least_squares_verdict(
    problem: Problem, theta: Array, sums: Sums, root: Array, is_determined: Array
) -> Verdict:
    """The verdict at the least-squares point, where `root` is that of (JᵀJ)⁻¹.

    If β is free, it is the last row of `root`, and takes the last column.
    """
    layout, name = problem.layout, problem.factors[0].form.scale_name
    zeros = jnp.zeros((layout.size, layout.size), root.dtype)
    local = problem.local([sums._replace(gradient=zeros[0], curvature=zeros)], theta, Mode())
    beta = 1 if name is None else layout.values([name], local.theta)[0]
    held = local.is_exact & layout.of_noise
    of_beta = layout.of_noise * jnp.where(local.is_exact, 0, jnp.sqrt(2 / local.count))
    of_beta = jnp.pad(of_beta[:, None], ((0, 0), (root.shape[1] - 1, 0)))
    status = first_of(
        (~jnp.isfinite(local.value), Status.NOT_CONVERGED),
        (~is_determined, Status.NOT_IDENTIFIABLE),
        (local.is_exact, Status.EXACT_FIT),
        otherwise=Status.CONVERGED,
    )
    root = (root / jnp.sqrt(beta) + of_beta).astype(theta.dtype)
    return Verdict(
        local.theta,
        local.value,
        root,
        local.count,
        status,
        0 * status,
        held,
        zeros[0],
        local.is_exact,
    )


def principal_axes(problem: Problem, theta: Array) -> tuple[Problem, Verdict]:
    """A plane lies across the scatter's smallest eigenvector, and a line along its largest."""
    factor = problem.factors[0]
    cloud = factor.predictors[0].chart
    if isinstance(factor.rows, Stream):  # whose chart is a sample's
        if len(cloud.axes) > FEW_COLUMNS:  # turning each point would cost as much as the sums
            cloud = cloud._replace(axes=np.eye(len(cloud.axes), dtype=cloud.axes.dtype))
        whole = cloud.refined(lambda axes: total(_moments, factor.rows, factor, axes))
        problem = problem.charted([[whole._replace(centroid=cloud.centroid), None]])
    block = factor.rows.rows if isinstance(factor.rows, Stream) else factor.rows
    weights = factor.weights(block)
    count = block.counted()
    # A line's noise is Gaussian in each of several dimensions.
    factor = replace(problem.factors[0], form=replace(factor.form, is_gaussian=True))
    squared = replace(problem, factors=(factor,))
    constant = 0 if problem.is_least_squares else squared.constant()
    weight = count if weights is None else weights.sum()
    return problem, _principal_verdict(squared, theta, count, weight, constant)


def with_centroids(problem: Problem) -> Problem:
    """Gives the charts that ask for it the centroid of all rows. Among outliers, the start's."""
    charts = problem.charts
    for factor, own in zip(problem.factors, charts, strict=True):
        if factor.predictors[0].has_centroid and not factor.form.has_background:
            sums = total(_moments, factor.rows, factor, own[0])
            own[0] = own[0]._replace(centroid=times(own[0].axes.T, sums[0, 1:] / sums[0, 0]))
    return problem.charted(charts)


def _moments(block: Block, factor: Factor, cloud: Cloud) -> Array:
    block = factor.filled(block)
    found = cloud.moments(block.x[0], factor.weights(block))
    return jnp.where(found[0, 0] > 0, found, 0)


@jax.jit
def _principal_verdict(
    problem: Problem, theta: Array, count: Any, weight: Any, constant: Any
) -> Verdict:
    shape, layout = problem.factors[0].predictors[0], problem.layout
    theta, spread, thin = jnp.zeros_like(theta), shape.chart.spread, shape.dimensions
    values = layout.values(problem.factors[0].form.names[0], theta)
    squares, size = weight * jnp.sum(spread[:thin] ** 2), weight * shape.hidden_size(values) ** 2
    count = jnp.asarray(count, theta.dtype)
    sums = Sums(None, None, None, None, None, count * thin, squares, size, size)
    # How far a unit of each coordinate moves the rows. For a line, less what they move back.
    levers = jnp.append(spread[1:], 1)
    if shape.is_solved:
        levers = jnp.append(
            jnp.ones(thin, theta.dtype), (spread[-1] ** 2 - spread[:-1] ** 2) ** 0.5
        )
    inverse = 1 / (levers * jnp.sqrt(weight))
    root = jnp.diag(spread_out(inverse, np.arange(len(inverse)), layout.size))
    is_tied = spread[thin] - spread[thin - 1] <= epsilon(theta) ** 0.75 * spread[thin]
    verdict = build_least_squares_verdict(problem, theta, sums, root, ~is_tied)
    cause = jnp.where(is_tied, np.int32(Cause.DEGENERATE), verdict.cause)
    return verdict._replace(count=count, value=verdict.value - thin * constant, cause=cause)


def least_deviations(problem: Problem, theta: Array) -> tuple[Verdict, Array]:
    """The linear program's optimum, and then 1/β = the mean loss. Also the steps taken."""
    factor, region = problem.factors[0], Region.of(problem)

    def descend(state: Any) -> Any:
        theta, _, _, steps, _, passes = state
        room = None if region.box is None else (region.box[0] - theta, region.box[1] - theta)
        optimum = exact_step(problem, theta, None, room)
        theta, is_blurred = _moved(region, theta, optimum.step)
        steps += optimum.steps
        return theta, optimum.converged, optimum.unique, steps, is_blurred, passes + 1

    state: Any = theta, np.False_, np.False_, np.int32(0), np.True_, 0
    theta, converged, unique, steps, *_ = loop(
        lambda s: s[4] & (s[5] < MOST_PASSES), descend, state
    )
    theta = _with_mean_loss(
        problem, theta, total(_deviations, factor.rows, factor, problem.layout, theta)
    )
    outcome = jnp.where(converged, SETTLED, STALLED)
    verdict = verify(problem, region, Stop.at(theta, outcome))
    is_tied = (verdict.status <= Status.AT_BOUND.value) & ~unique
    return verdict._replace(cause=jnp.where(is_tied, np.int32(Cause.TIED), verdict.cause)), steps


@jax.jit
def _moved(region: Region, theta: Array, step: Array) -> tuple[Array, Array]:
    """And whether the step's rounding swamps θ, as after a start that a wild row dragged away."""
    theta = region.moved(theta, jnp.pad(step, (0, len(theta) - len(step))))
    return theta, jnp.abs(step).max() > LONG_STEP * jnp.abs(theta[: len(step)]).max()


def _deviations(block: Block, factor: Factor, layout: Layout, theta: Array) -> Array:
    block = factor.filled(block)
    assert factor.form.costs is not None
    (above, below), precision = factor.form.costs, factor.precision(block)
    residual = block.y - factor.channels(layout, theta, block)[0]
    loss = jnp.where(residual > 0, above * residual, -below * residual)
    loss = block.weigh(loss if precision is None else loss * precision)
    return jnp.stack([jnp.sum(jnp.where(block.weigh(1) > 0, loss, 0)), block.counted()])


@jax.jit
def _with_mean_loss(problem: Problem, theta: Array, sums: Array) -> Array:
    loss, count = sums
    best = jnp.where(loss > 0, jnp.log(count / loss), theta)
    return problem.layout.clip(jnp.where(problem.layout.of_noise, best, theta))
