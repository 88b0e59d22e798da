"""Predictions, their distribution, and intervals that include the estimates' uncertainty."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import Value
from jaxlik.inference import errors, fitted
from jaxlik.inference.band_errors import (
    Multiplier,
    compute_half_width,
    prepare_band,
    widen_covariance,
)
from jaxlik.inference.fitted import Rows
from jaxlik.inference.predictive import Predictive
from jaxlik.inference.query import Query, read_query
from jaxlik.inference.record import Own, Record
from jaxlik.inference.response import ResponseValues, TracedResponse
from jaxlik.inputs import namespace
from jaxlik.links import LINKS
from jaxlik.noise.definition import Noise
from jaxlik.noise.derived import quantile_of
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError, Status

type Fixed = Mapping[str, Any] | None


def predict(fit: Record, x: Any, kind: str, sigma: Any, fixed: Fixed) -> Value:
    query, response = _read_curve_query(fit, "predict", x, kind, sigma, fixed)
    return query.reshape(query.evaluate(fitted.predict, response))


def predictive(fit: Record, x: Any, sigma: Any, fixed: Fixed) -> Predictive:
    query, with_span = _read_noise_query(fit, x, sigma, fixed)
    return _predictive(query, x, query.evaluate(fitted.noise_at, with_span=with_span))


def uncertain(fit: Record, x: Any, sigma: Any, fixed: Fixed) -> Predictive:
    """The predictive distribution, averaged over the uncertainty of mu."""
    query, with_span = _read_noise_query(fit, x, sigma, fixed)
    found, (change, _) = query.evaluate(_noise_with_changes, with_span=with_span)
    stderr = query.reshape(namespace(change).linalg.norm(change, axis=-1))
    plain, link = _predictive(query, x, found), fit._factor("predictive").form.link
    return plain._averaged(link if link != "identity" else fit._noise().link, stderr)


def confidence_band(
    fit: Record, x: Any, level: Any, kind: str, sigma: Any, fixed: Fixed
) -> tuple[Value, Value]:
    fit, multiplier = prepare_band(fit, level)
    query, response = _read_curve_query(fit, "confidence_band", x, kind, sigma, fixed)
    low, high = query.evaluate(_band, Own(multiplier), response)
    return query.reshape(low), query.reshape(high)


def _band(
    problem: Problem,
    solution: Solution,
    multiplier: Multiplier,
    response: TracedResponse | None,
    rows: Rows,
    *,
    term: int,
) -> tuple[Array, Array]:
    """The delta method, on a scale that keeps the band within range: for mu, the link's."""
    factor, layout = problem.charted(solution.charts).factors[term], problem.layout

    def evaluate_curve(theta: Array) -> Array:
        if response is None:
            return fitted.predictor_at(factor, 0, layout, theta, rows)
        return fitted.evaluate_response(factor, layout, theta, response, rows).mean

    curve, change = errors.changes(evaluate_curve, problem, solution)
    half_width = compute_half_width(multiplier, change)
    if response is not None:
        values = fitted.evaluate_response(factor, layout, solution.theta, response, rows)
        return _widen_within_range(values, half_width)
    one, other = (fitted.as_predicted(factor, curve + side * half_width) for side in (-1, 1))
    low, high = jnp.minimum(one, other), jnp.maximum(one, other)
    support = factor.form.support
    if factor.form.link == "identity" and (support.integer or support.open):
        # The model gives the mean of a count or of a positive value, with no link to bound it.
        is_proportion = support.at_most or (support.high == 1 and support.within is None)
        return jnp.maximum(low, 0), jnp.minimum(high, 1 if is_proportion else np.inf)
    return low, high


def _widen_within_range(values: ResponseValues, half_width: Array) -> tuple[Array, Array]:
    """mean ± half_width to first order, but symmetric in log((mean − low) / (high − mean)).

    An infinite end drops out of that ratio, which leaves a log scale; two leave a linear one.
    """
    mean, low, high = values
    low_rate, high_rate = 1 / (mean - low), 1 / (high - mean)
    step = half_width * (low_rate + high_rate)
    is_linear = (step == 0) | ~jnp.isfinite(step)  # the latter for a mean that rounds to an end
    below, above = (
        jnp.where(is_linear, half_width, -jnp.expm1(-step) / (toward + away * jnp.exp(-step)))
        for toward, away in ((low_rate, high_rate), (high_rate, low_rate))
    )
    return jnp.maximum(mean - below, low), jnp.minimum(mean + above, high)


def prediction_interval(
    fit: Record, x: Any, level: Any, sigma: Any, fixed: Fixed
) -> tuple[Value, Value]:
    noise, width = fit._noise("prediction_interval"), errors.critical_value(fit, level)
    quantile_of(noise, "prediction_interval")  # which raises if the noise has no cdf
    if noise.support.integer or noise.support.zero:  # such quantiles have no derivatives
        average = uncertain(fit, x, sigma, fixed)
        return average.quantile((1 - level) / 2), average.quantile((1 + level) / 2)
    fit._check_noise()
    query, with_span = _read_noise_query(widen_covariance(fit), x, sigma, fixed)
    found, changes = query.evaluate(_noise_with_changes, with_span=with_span)
    if noise.is_gaussian and fit._problem.has_classic_errors:
        ends = _gaussian_interval(fit, found[0], found[1]["beta"], changes[0], width)
    else:
        widened = _widened_compiled if noise.pure else _widened
        ends = widened(noise, found, changes, level, width[..., None])
    is_exact = (fit._figures.status == Status.EXACT_FIT.value)[..., None]
    ends = [namespace(end).where(is_exact, found[0] + 0 * changes[0][..., 0], end) for end in ends]
    return query.reshape(ends[0]), query.reshape(ends[1])


def _gaussian_interval(fit: Record, mu: Any, beta: Any, change: Any, width: Any) -> Any:
    """Exact for a linear model."""
    figures, xp = fit._figures, namespace(mu, width)
    allowance = figures.n_obs / xp.maximum(figures.dof, 1) if errors.uses_t(fit) else 1 + 0 * width
    half = width[..., None] * xp.sqrt(allowance[..., None] / beta + xp.sum(change**2, axis=-1))
    return mu - half, mu + half


def _widened(noise: Noise, found: Any, changes: Any, level: Any, width: Any) -> Any:
    """Each quantile's distance from the median, and its own error, added in quadrature.

    That is exact for a normal law, and right for any other where either part dominates.
    """
    link = LINKS["identity" if noise.support.is_real_line else noise.link]

    def quantiles(mu: Array, values: dict[str, Any]) -> Array:
        q = jnp.stack([(1 - level) / 2, 0.5, (1 + level) / 2]).astype(mu.dtype)
        return link.predictor(jax.vmap(lambda q: quantile_of(noise)(q + 0 * mu, mu, **values))(q))

    (low, median, high), slope = jax.linearize(quantiles, *found)
    below, _, above = width[None] * jnp.linalg.norm(jax.vmap(slope, -1, -1)(*changes), axis=-1)
    ends = median - jnp.hypot(median - low, below), median + jnp.hypot(high - median, above)
    return [jnp.clip(link.mean(end), noise.support.low, noise.support.high) for end in ends]


_widened_compiled = partial(jax.jit, static_argnums=0)(_widened)


def _noise_with_changes(
    problem: Problem, solution: Solution, *args: Any, **settings: Any
) -> tuple[Any, Any]:
    def at(theta: Array) -> Any:
        mu, values = fitted.noise_at(problem, solution._replace(theta=theta), *args, **settings)
        return mu, jax.tree.map(lambda v: jnp.broadcast_to(v, mu.shape).astype(mu.dtype), values)

    return errors.changes(at, problem, solution)


def _read_curve_query(
    fit: Record, purpose: str, x: Any, kind: str, sigma: Any, fixed: Fixed
) -> tuple[Query, TracedResponse | None]:
    """The rows of `predict` or its band, and the response if that is not mu."""
    if kind not in ("response", "mu"):
        raise InputError(f"kind must be 'response' or 'mu'; got {kind!r}.")
    response = fit._trace_response(purpose) if kind == "response" else None
    noise_parameters = response.parameter_names if response else ()
    return read_query(fit, purpose, x, sigma, fixed, noise_parameters), response


def _read_noise_query(fit: Record, x: Any, sigma: Any, fixed: Fixed) -> tuple[Query, bool]:
    """The rows of a predictive distribution, and whether it has a background with a span."""
    noise = fit._noise("predictive")
    with_span = noise.outlier_probability is not None
    if with_span and fit._factor().span is None:  # the span is then read from the fitted rows
        fit._checked()
    return read_query(fit, "predictive", x, sigma, fixed, noise.names), with_span


def _predictive(query: Query, x: Any, found: Any) -> Predictive:
    fit = query.fit

    def per_row(value: Any) -> Any:
        is_own = np.ndim(value) > len(fit._shape)
        return query.reshape(value) if is_own else fit._reshaped(value, (1,) * len(query.shape))

    mu, values = jax.tree.map(per_row, found)
    is_exact = per_row(fit._figures.status == Status.EXACT_FIT.value)
    make_reader = partial(fit._source().metadata.make_reader, x)
    return Predictive(fit._noise(), mu, values, is_exact, fit._check_noise, make_reader)
