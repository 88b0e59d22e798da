"""Residuals at the fitted rows, on the scale of `predict`, and the statistics that sum them."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.factor import HIGH, LOW, RELATIVE, Factor
from jaxlik.inference.fitted import evaluate_fitted_rows
from jaxlik.inference.response import TracedResponse
from jaxlik.links import LINKS
from jaxlik.parameters import Layout
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution


def _compare_with_prediction(
    factor: Factor, layout: Layout, theta: Array, response: TracedResponse | None
) -> tuple[Array, Array]:
    """y on the scale of `predict`, and y less `predict()`."""
    block = factor.rows
    as_new = replace(block, x=(factor.predictors[0].as_new(block.x[0]), *block.x[1:]))
    channel, *varied = factor.channels(layout, theta, as_new)
    coordinates = layout.part(factor.form.noise_names, theta)
    shared, per_row = factor.keywords(layout, coordinates, varied, block.extra)
    trials = factor.form.support.at_most
    y, mu = block.y / (shared | per_row)[trials] if trials else block.y, factor.mean(channel)
    return y, y - (mu if response is None else response(mu, shared, per_row).mean)


def compute_residuals(
    problem: Problem, solution: Solution, response: TracedResponse | None, *, term: int
) -> Array:
    factor, _, _, kept = evaluate_fitted_rows(problem, solution, term)
    _, residuals = _compare_with_prediction(factor, problem.layout, solution.theta, response)
    return jnp.where(kept, residuals, np.nan)


def compute_r_squared(
    problem: Problem, solution: Solution, response: TracedResponse | None, *, term: int
) -> Array:
    factor, *_ = evaluate_fitted_rows(problem, solution, term)
    y, residuals = _compare_with_prediction(factor, problem.layout, solution.theta, response)
    weights = factor.row_weights
    if factor.form.support.at_most:  # a row of 0 trials has no proportion
        weights, y, residuals = (jnp.where(jnp.isnan(y), 0, a) for a in (weights, y, residuals))
    deviations = y - jnp.average(y, weights=weights)
    return 1 - jnp.sum(weights * residuals**2) / jnp.sum(weights * deviations**2)


def compute_noise_residuals(
    problem: Problem, solution: Solution, response: TracedResponse | None, *, term: int, link: str
) -> Array:
    """The residuals of which `sigma` is the scale, on the scale of `link`.

    With errors in x they are distances from the curve, in the units of y.
    """
    factor, block, channels, _ = evaluate_fitted_rows(problem, solution, term)
    if response is not None:
        return _compare_with_prediction(factor, problem.layout, solution.theta, response)[1]
    transform = LINKS[link].predictor
    return transform(block.y) - transform(factor.mean(channels[0]))


def compute_chi2(
    problem: Problem, solution: Solution, response: TracedResponse | None, *, term: int, link: str
) -> Array:
    factor, block, channels, _ = evaluate_fitted_rows(problem, solution, term)
    scale, precision = factor.form.scale, factor.precision(block)
    assert scale is not None
    if RELATIVE not in block.extra:
        known = (
            problem.layout.fixed[factor.form.scale_name or ""] if precision is None else precision
        )
        precision = known / scale.unit
    sigma = precision ** (1 / scale.power)  # type: ignore[operator]
    residuals = compute_noise_residuals(problem, solution, response, term=term, link=link)
    squares = (residuals / sigma) ** 2
    if link == "log":  # the zeros of `zero_inflated` have no logarithm, and no sigma
        squares = jnp.where(block.y == 0, 0, squares)
    if LOW in block.extra:
        deviances = _compute_censored_deviances(factor, problem.layout, solution.theta, channels)
        squares = jnp.where(block.extra[LOW] == block.extra[HIGH], squares, deviances)
    return jnp.sum(block.weigh(squares))


def _compute_censored_deviances(
    factor: Factor, layout: Layout, theta: Array, channels: list[Array]
) -> Array:
    """−2 log of each interval's probability, relative to that with `mu` at its midpoint.

    An interval with an open end has no midpoint, and is relative to 1.
    """
    block, form = factor.rows, factor.form
    coordinates = layout.part(form.noise_names, theta)
    midpoint = LINKS[form.link].predictor(block.y) if form.link_in_density else block.y
    fitted, saturated = (
        factor.losses(layout, [channel, *channels[1:]], coordinates, block)
        for channel in (channels[0], midpoint)
    )
    is_open = jnp.isinf(block.extra[LOW]) | jnp.isinf(block.extra[HIGH])
    return 2 * jnp.maximum(fitted - jnp.where(is_open, 0, saturated), 0)
