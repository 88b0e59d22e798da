"""An allowance for the randomness of the observed information, under heavy-tailed noise.

Each row's curvature then depends on its residual. A parameter that rests on few rows has an error
estimated from those few curvatures, and needs a wider interval, as one with few degrees of freedom
does. So each row's share of the covariance grows by its leverage, times the squared coefficient of
variation of the curvatures.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.derivatives import along, jacobian, losses_of
from jaxlik.factor import Factor, Kink
from jaxlik.inference import errors
from jaxlik.inference.fitted import prepared
from jaxlik.linalg import gram, matmul, one_at_a_time
from jaxlik.parameters import part
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution

# This was chosen by simulation; benchmarks/calibration.py checks it.
SCALE_ALLOWANCE_ROWS = 4.5  # over N, it is added to each leverage: heavy tails blur the scale too
RIDGE = 1e-4  # against an information of about 1, for the coordinates that no such row affects
MAX_CURVATURE_VARIATION = 2.5  # that of Cauchy noise


def has_random_curvature(factor: Factor) -> bool:
    """Whether the noise is a smooth location family other than the Gaussian."""
    form = factor.form
    is_location = form.has_noise and form.scale is not None and form.support.is_real_line
    is_scalar = factor.predictors[0].dimensions == 1
    has_own_errors = form.is_gaussian or form.kink is not Kink.NOWHERE
    return is_location and is_scalar and not has_own_errors


def compute_leverage_columns(problem: Problem, solution: Solution) -> Array:
    """Columns whose outer products are added to the covariance of θ."""
    problem, layout, theta = prepared(problem, solution), problem.layout, solution.theta
    frame = errors.block_root(solution.root, ~layout.of_noise)
    terms = [
        _linearize(f, problem, theta, frame) for f in problem.factors if has_random_curvature(f)
    ]
    identity = np.eye(layout.size, dtype=theta.dtype)
    expected = sum(gram(columns, count) for columns, count, _ in terms) + RIDGE * identity
    inverse = one_at_a_time(jnp.linalg.inv)(expected)
    excess = RIDGE**2 * identity
    for columns, count, variation in terms:
        influence = matmul(inverse, columns)
        excess += variation * gram(
            influence,
            count * (jnp.sum(influence * columns, axis=0) + SCALE_ALLOWANCE_ROWS / count.sum()),
        )
    factor = one_at_a_time(jnp.linalg.cholesky)(excess)
    return jnp.nan_to_num(matmul(frame, factor))


def _linearize(
    factor: Factor, problem: Problem, theta: Array, frame: Array
) -> tuple[Array, Array, Array]:
    """The rows' derivatives in the frame, weighted by their expected curvature; their counts; and
    the squared coefficient of variation of their standardised curvatures."""
    block, layout = factor.rows, problem.layout
    channels, noise = (
        factor.channels(layout, theta, block),
        layout.part(factor.form.noise_names, theta),
    )
    _, columns = jacobian(factor, 0, layout, theta, block, repair=True)
    columns = matmul(part(frame, layout.positions(factor.form.names[0])).T, columns)
    precision = factor.compute_row_precision(layout, [*channels, *noise], block)
    slope = along(lambda arguments: losses_of(factor, layout, block, arguments), 0)
    curvature = along(slope, 0)([*channels, *noise]) / precision
    count = block.weigh(jnp.ones_like(block.y))
    mean = jnp.average(curvature, weights=count)
    variation = jnp.average((curvature / mean - 1) ** 2, weights=count)
    weight = jnp.sqrt(jnp.abs(mean) * precision)
    return columns * weight[None, :], count, jnp.minimum(variation, MAX_CURVATURE_VARIATION)
