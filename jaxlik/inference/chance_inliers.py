"""An allowance for inliers that may agree by chance, under a noise with a flat background.

Among a few dozen rows, some subset always lies close to some curve. Where the fit is no better than
such a subset would make it, the rows that it takes as outliers may be ordinary ones, and the errors
of its few inliers say little. The intervals then widen to those of a fit to all rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.derivatives import jacobian
from jaxlik.factor import Factor
from jaxlik.inference.fitted import prepared
from jaxlik.linalg import gram, one_at_a_time
from jaxlik.parameters import spread_out
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution

# These were chosen by simulation; benchmarks/calibration.py checks them.
CHANCE_GAIN = 9.0  # in log-likelihood, beyond what a row per parameter brings
MISS_FACTOR = 3.5  # errors of a fit to all rows, by which one with all rows as outliers misses
SCALE_MISS_FACTOR = 2.0  # for the log of the scale, since its interval takes a linear error
MAX_CHANCE_ROWS = 512  # among more, a subset that agrees by chance is never the maximum


def may_have_chance_inliers(factor: Factor) -> bool:
    form = factor.form
    is_location = form.scale is not None and form.scale.is_declared and form.support.is_real_line
    is_scalar = factor.predictors[0].dimensions == 1
    return (
        form.has_background
        and is_location
        and is_scalar
        and factor.rows.y.shape[-1] <= MAX_CHANCE_ROWS
    )


def compute_chance_columns(problem: Problem, solution: Solution) -> Array:
    """Columns whose outer products are added to the covariance of θ."""
    problem = prepared(problem, solution)
    factors = filter(may_have_chance_inliers, problem.factors)
    return jnp.concatenate([_compute_columns(f, problem, solution) for f in factors], axis=1)


def _compute_columns(factor: Factor, problem: Problem, solution: Solution) -> Array:
    block, form, layout, theta = factor.rows, factor.form, problem.layout, solution.theta
    assert form.scale is not None
    channels, noise = factor.channels(layout, theta, block), layout.part(form.noise_names, theta)
    shared, own = factor.keywords(layout, noise, channels[1:], block.extra)
    count, width = block.weigh(jnp.ones_like(block.y)), factor.span[1] - factor.span[0]
    outlier_share = jnp.average((shared | own)["outlier_fraction"] + 0 * count, weights=count)
    precision = factor.compute_row_precision(layout, [*channels, *noise], block)
    deviation = width / np.sqrt(12).item()  # of the background
    log_ratio = jnp.log(deviation) + jnp.average(jnp.log(precision), weights=count) / 2

    positions = layout.positions(form.names[0])
    gain = -jnp.sum(count * (factor.losses_at(layout, theta, block) - jnp.log(width)))
    chance = jax.nn.sigmoid((len(positions) + 1) * jnp.maximum(log_ratio, 0) + CHANCE_GAIN - gain)
    weight = MISS_FACTOR * outlier_share * chance
    _, columns = jacobian(factor, 0, layout, theta, block, repair=True)
    lower = one_at_a_time(jnp.linalg.cholesky)(gram(columns, count))
    of_model = spread_out(
        deviation * one_at_a_time(jnp.linalg.inv)(lower).T, positions, layout.size
    )
    of_scale = (
        layout.mask([form.scale_name or ""]) * log_ratio * abs(form.scale.power) * SCALE_MISS_FACTOR
    )
    return jnp.nan_to_num(weight * jnp.concatenate([of_model, of_scale[:, None]], axis=1))
