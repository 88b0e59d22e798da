"""The fitted model at the rows of the fit, and at new ones."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.factor import Factor
from jaxlik.inference.response import ResponseValues, TracedResponse
from jaxlik.linalg import times
from jaxlik.links import LINKS
from jaxlik.parameters import Layout
from jaxlik.problem import Problem
from jaxlik.rows import Block
from jaxlik.screening import counted, screened
from jaxlik.solvers.solution import Solution


class Rows(NamedTuple):
    """The rows of a prediction."""

    xs: list[Any] | None  # as each predictor takes them; None for the fitted rows, with padding
    extra: dict[str, Any]  # the noise's arguments that the user set, as scalars or per row


def prepared(problem: Problem, solution: Solution) -> Problem:
    """The problem as the solver saw it."""
    return screened(problem)[0].charted(solution.charts)


def predictor_at(factor: Factor, index: int, layout: Layout, theta: Array, rows: Rows) -> Array:
    """A predictor's output at `rows`, on its link's scale."""
    predictor = factor.predictors[index]
    values = layout.values(factor.form.names[index], theta)
    if rows.xs is None:
        return predictor(values, predictor.as_new(factor.rows.promoted(layout.dtype).x[index]))
    return predictor(values, predictor.shifted(rows.xs[index], layout.dtype))


def as_predicted(factor: Factor, output: Array) -> Array:
    """mu from the model's output; or, for a shape, the distance."""
    model = factor.predictors[0]
    return -output if model.is_shape else LINKS[factor.form.link].mean(output) + model.level


def _evaluate_noise_arguments(
    factor: Factor, layout: Layout, theta: Array, rows: Rows
) -> tuple[Array, dict[str, Any], dict[str, Any]]:
    """mu at `rows`, the noise's arguments that they share, and those with one value per row."""
    output, *varied = (
        predictor_at(factor, index, layout, theta, rows) for index in range(len(factor.predictors))
    )
    extra = rows.extra
    if rows.xs is None:
        fitted_extra = factor.rows.promoted(layout.dtype).extra
        extra = {key: fitted_extra[key] for key, _ in factor.form.per_row} | {
            key: jnp.pad(value, (0, len(output) - len(value)), "edge") if value.ndim else value
            for key, value in extra.items()
        }
    coordinates = layout.part(factor.form.noise_names, theta)
    return as_predicted(factor, output), *factor.keywords(layout, coordinates, varied, extra)


def evaluate_response(
    factor: Factor, layout: Layout, theta: Array, response: TracedResponse, rows: Rows
) -> ResponseValues:
    return response(*_evaluate_noise_arguments(factor, layout, theta, rows))


def predict(
    problem: Problem, solution: Solution, response: TracedResponse | None, rows: Rows, *, term: int
) -> Array:
    """The mean that `response` gives; without one, mu."""
    factor, layout = problem.charted(solution.charts).factors[term], problem.layout
    if response is None:
        return as_predicted(factor, predictor_at(factor, 0, layout, solution.theta, rows))
    return evaluate_response(factor, layout, solution.theta, response, rows).mean


def noise_at(
    problem: Problem, solution: Solution, rows: Rows, *, term: int, with_span: bool
) -> tuple[Array, dict[str, Any]]:
    """mu and each of the noise's arguments, at `rows`."""
    factor = problem.charted(solution.charts).factors[term]
    if with_span:
        factor = replace(factor, span=prepared(problem, solution).factors[term].span)
    mu, shared, own = _evaluate_noise_arguments(factor, problem.layout, solution.theta, rows)
    if factor.predictors[0].is_shape:  # a distance is centred on 0, but is as unsure as the shape
        mu -= jax.lax.stop_gradient(mu)
    if "span" in shared:
        shared["span"] = tuple(end + factor.predictors[0].level for end in shared["span"])
    return mu, shared | own


def evaluate_fitted_rows(
    problem: Problem, solution: Solution, term: int
) -> tuple[Factor, Block, list[Array], Any]:
    """The factor, its filled rows, its channels, and which rows count."""
    count = counted(problem.factors[term]).rows.count
    factor = prepared(problem, solution).factors[term]
    channels = factor.channels(problem.layout, solution.theta, factor.rows)
    return factor, factor.rows, channels, True if count is None else count > 0


def outlier_probability(problem: Problem, solution: Solution, *, term: int, part: Any) -> Array:
    factor, block, channels, kept = evaluate_fitted_rows(problem, solution, term)
    coordinates = problem.layout.part(factor.form.noise_names, solution.theta)
    shared, own = factor.keywords(problem.layout, coordinates, channels[1:], block.extra)
    return jnp.where(kept, part(block.y, factor.mean(channels[0]), **shared | own), np.nan)


def nearest_point(problem: Problem, solution: Solution, *, term: int, part: Any) -> Array:
    """The point of a plane that is nearest the weighted centroid of the rows that belong to it."""
    factor, block, channels, _ = evaluate_fitted_rows(problem, solution, term)
    plane, weights = factor.predictors[0], factor.row_weights
    if part is not None:
        weights *= 1 - jnp.nan_to_num(outlier_probability(problem, solution, term=term, part=part))
    weights /= jnp.sum(weights)
    centre = plane.chart.centre
    centroid = centre + times((block.x[0] - centre[None, :]).T, weights)
    normal, _ = plane.report(problem.layout.values(factor.form.names[0], solution.theta))
    return centroid + jnp.sum(weights * channels[0]) * normal + plane.origin  # type: ignore[attr-defined]


def not_finite(problem: Problem, solution: Solution, *, term: int) -> Array:
    factor, block, _, kept = evaluate_fitted_rows(problem, solution, term)
    return kept & ~jnp.isfinite(factor.losses_at(problem.layout, solution.theta, block))


def with_predictors(problem: Problem, term: int, predictors: Any) -> Problem:
    factors = list(problem.factors)
    factors[term] = replace(factors[term], predictors=tuple(predictors))
    return replace(problem, factors=tuple(factors))
