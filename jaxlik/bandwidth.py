"""The curvature of a nonsmooth density, estimated from the residuals within a window.

The estimate is Powell's kernel sandwich, shrunk row by row towards the density of the pooled
standardised residuals. A row of high leverage, such as one of a small group or of a narrow peak,
has too few neighbours for a kernel estimate, and so takes the pooled density. That density is a
secant of the residuals' quantile function over the range in which the row's fitted value is
uncertain. docs/calibration.md gives the reason for each constant.
"""

from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.derivatives import jacobian
from jaxlik.factor import Factor, Kink
from jaxlik.kinks import MAX_ROUNDOFF_SHARE, compute_secant_curvature, local_unit, slopes
from jaxlik.linalg import gram, matmul, products, solving_root, times
from jaxlik.parameters import Layout
from jaxlik.problem import Problem
from jaxlik.response_grid import compute_roundoff, find_grid_step, get_breakpoint_tolerance
from jaxlik.rows import Block, Stream, total

SAMPLE_ROWS = 16384
NORMAL_QUANTILE = NormalDist().inv_cdf(0.975)
# These were chosen together by simulation; benchmarks/calibration.py checks them.
NARROWING = 0.625  # of Hall and Sheather's width, which averages away a cusp such as Laplace's own
POOLING_ROWS = 16.0  # a kernel estimate from this many rows has the weight of the pooled one
ALLOWANCE_ROWS = 0.5  # a density counted from few rows is uncertain, which widens intervals
WIDE_LOGIT, WIDEST_LOGIT = 1.75, 2.5  # half-widths of windows, on the logit of the cdf
LOG_DISTANCE_RANGE, BISECTION_COUNT = (-24.0, 12.0), 12  # about the mean log distance
LOG_SCALE_RANGE = (-2.0, 3.0)  # how far a row's scale may be from the typical one
TREND_F_STATISTIC = 2.0  # from which the scale is taken to vary
REPRESENTED_LEVERAGE = 0.05  # above this, a sample may lack the rows that determine a parameter
# The share of the rows within half a grid step of the fit, from where the noise smooths the
# rounding to where it does not: for a fit that lies along one value, and one that crosses several.
TIED_CELL_SHARES, STAIRCASE_CELL_SHARES = (0.35, 0.7), (0.6, 0.85)


class Trend(NamedTuple):
    """A regression of the log of the rows' scale."""

    weights: Array  # a constant, and one for each derivative of mu
    shrinkage: Array  # from 0, if the scale surely varies, to 1


class Window(NamedTuple):
    """What the errors' pass needs of the pooled residuals. Distances are in local units."""

    distances: Array  # (2,): from the fitted value to the lower and the upper end
    inside_share: Array  # of the rows
    trend: Trend
    leverage_factor: Array  # F, such that a row's leverage is |Fᵀ derivatives / unit|²
    logit_unit: Array  # a window's logit half-width, over the square root of the row's leverage
    base_logit: Array
    density: Array  # at the base window; for a breakpoint away from mu, the mean curvature
    log_density_slope: Array  # in the logit half-width
    tolerance: Array  # within which a row lies on the breakpoint
    tied_weight: Array  # of a row on the breakpoint, where the fit puts one row per parameter
    step: Array  # to which y was rounded; 0 if it was not
    # Variances of a fitted value that come from the rounding, and that more rows do not reduce.
    tied_variance: Array
    staircase_variance: Array

    def get_scale(self, unit: Array, columns: Array) -> Array:
        """Each row's length, on the scale of y."""
        return unit * _compute_relative_scale(self.trend, columns)

    def compute_leverage(self, unit: Array, columns: Array) -> Array:
        return _compute_leverage(self.leverage_factor, unit, columns)

    def compute_kernel_weight(self, leverage: Array) -> Array:
        """The weight of a row's own kernel value, against the pooled estimate."""
        return self.inside_share / (self.inside_share + POOLING_ROWS * leverage)

    def estimate_density(
        self, residual: Array, scale: Array, is_on: Array, leverage: Array
    ) -> Array:
        """Of each row's residual at 0, on the scale of y."""
        logit = jnp.fmin(self.logit_unit * jnp.sqrt(leverage), WIDEST_LOGIT)
        pooled = self.density * jnp.exp(self.log_density_slope * (logit - self.base_logit).clip(0))
        standardized = _standardize(jnp.where(is_on, 0, residual), scale, self.step)
        lower, upper = self.distances
        inside = _compute_cdf(upper, *standardized) - _compute_cdf(-lower, *standardized)
        weight = self.compute_kernel_weight(leverage) * jnp.where(is_on, self.tied_weight, 1)
        return pooled / scale * (1 + weight * (inside / self.inside_share - 1))


def bandwidths(problem: Problem, theta: Array) -> list[Window | None]:
    """A window for each factor with a nonsmooth density."""
    return [
        None if factor.form.kink is Kink.NOWHERE else _make_window(factor, problem.layout, theta)
        for factor in problem.factors
    ]


def _make_window(factor: Factor, layout: Layout, theta: Array) -> Window:
    rows = sample = factor.rows
    if isinstance(factor.rows, Stream):
        rows, sample = factor.rows.rows, factor.rows.sample(SAMPLE_ROWS)
    elif rows.tile and rows.count is None:  # drawn by their counts, rows could repeat
        sample = rows.thinned(SAMPLE_ROWS)
    thinning = 1.0 if sample is rows else rows.counted() / sample.counted()
    window, is_represented = _estimate_window(sample, factor, layout, theta, thinning)
    if sample is rows or (isinstance(factor.rows, Stream) and is_represented):
        return window
    information = total(_sum_information, factor.rows, factor, layout, theta)
    return window._replace(leverage_factor=jax.jit(solving_root)(information)[0])


def _linearize(
    block: Block, factor: Factor, layout: Layout, theta: Array
) -> tuple[list[Array], Array, Array]:
    """The density's arguments, the (p, n) derivatives of mu, and each row's local unit."""
    channels = factor.channels(layout, theta, block)
    channels[0], columns = jacobian(factor, 0, layout, theta, block, repair=False)
    arguments = [*channels, *layout.part(factor.form.noise_names, theta)]
    return arguments, jnp.nan_to_num(columns), local_unit(factor, layout, arguments, block)


def _sum_information(block: Block, factor: Factor, layout: Layout, theta: Array) -> Array:
    block = factor.filled(block)
    _, columns, unit = _linearize(block, factor, layout, theta)
    return gram(columns, jnp.nan_to_num(block.weigh(unit**-2)))


def _compute_leverage(leverage_factor: Array, unit: Array, columns: Array) -> Array:
    return jnp.nan_to_num(jnp.sum(matmul(leverage_factor.T, columns) ** 2, axis=0) / unit**2)


def _compute_relative_scale(trend: Trend, columns: Array) -> Array:
    logs = jnp.nan_to_num(trend.weights[0] + times(columns.T, trend.weights[1:]))
    # Shrinking a large scale costs coverage, and shrinking a small one costs only width.
    logs *= 1 - jnp.where(logs > 0, trend.shrinkage**3, trend.shrinkage)
    return (1 + logs.clip(*LOG_SCALE_RANGE) / 32) ** 32  # a quick exp


def _standardize(residual: Array, scale: Array, step: Array) -> tuple[Array, Array]:
    """The residual and the reciprocal of the grid's step, in units of each row's scale."""
    return residual / scale, jnp.fmin(scale / step, np.finfo(scale.dtype).max / 4)


def _compute_cdf(at: Array, residual: Array, inverse_step: Array) -> Array:
    """The share of each residual below `at`. A rounded value stands for its whole step."""
    return ((at - residual) * inverse_step + 0.5).clip(0, 1)


@jax.jit
def _estimate_window(
    block: Block, factor: Factor, layout: Layout, theta: Array, thinning: float
) -> tuple[Window, Array]:
    """The window, and whether the block's rows determine every parameter with low leverage."""
    block = factor.filled(block)
    arguments, columns, unit = _linearize(block, factor, layout, theta)
    residual, size, is_at_mu = block.y - arguments[0], len(columns), factor.form.kink is Kink.AT_MU
    roundoff = compute_roundoff(block, factor, layout, theta, columns)
    count = block.weigh((unit > 0).astype(residual.dtype))  # a censored row has no breakpoint
    row_count = jnp.sum(count)
    leverage_factor, signs = solving_root(gram(columns, jnp.nan_to_num(count * unit**-2)))
    leverage = _compute_leverage(leverage_factor, unit, columns)
    is_represented = jnp.all(signs > 0) & (leverage.max() < REPRESENTED_LEVERAGE)

    distance = jnp.abs(residual) / unit
    mean_distance = jnp.sum(jnp.nan_to_num(count * distance)) / row_count
    roundoff = jnp.fmin(roundoff, MAX_ROUNDOFF_SHARE * mean_distance * unit)
    typical, trend, is_off = _fit_trend(distance, count * (jnp.abs(residual) > roundoff), columns)
    scale = jnp.nan_to_num(unit * _compute_relative_scale(trend, columns), nan=1)
    tau = _estimate_tau(factor, layout, arguments, block, count)
    logit_unit = NORMAL_QUANTILE / jnp.sqrt(tau * (1 - tau))
    base_logit = _choose_base_logit(tau, thinning * row_count, size)
    logits = jnp.stack([base_logit, jnp.maximum(WIDE_LOGIT, 1.5 * base_logit)])

    step = jnp.zeros_like(tau)
    if is_at_mu:
        rough_width = 5 * tau * (1 - tau) * base_logit * jnp.exp(typical) * scale
        is_shape = factor.predictors[0].is_shape
        values = arguments[0] if is_shape else block.y
        step = find_grid_step(
            block, values, is_shape, size, jnp.abs(residual), roundoff, rough_width
        )
    on_count = jnp.sum(jnp.where(is_off, 0, count))
    fitted_count = jnp.minimum(on_count, size / thinning)
    tied_weight = jnp.where(step > 0, 1 - fitted_count / jnp.maximum(on_count, 1), 0)
    weight = jnp.where(is_off, count, count * tied_weight)
    # For a breakpoint away from mu the window is symmetric, and a length has one sign.
    signed = jnp.where(is_off, residual if is_at_mu else jnp.abs(residual), 0)
    standardized = _standardize(signed, scale, step)
    distances, counts, densities = _compute_secants(
        standardized, weight, tau, logits, row_count - fitted_count, typical, is_at_mu
    )
    inside_count = jnp.sum(counts[0])
    density = densities[0]
    if not is_at_mu:
        distances = distances.max(axis=1, keepdims=True).repeat(2, axis=1)
        curvature = compute_secant_curvature(
            factor, layout, arguments, block, distances[0, 0] * scale
        )
        density = jnp.sum(jnp.nan_to_num(count * curvature * unit * scale)) / row_count
    slope = jnp.log(densities[1] / densities[0]) / (logits[1] - logits[0])
    cell_share = jnp.sum(jnp.where(jnp.abs(residual) < step / 2, count, 0)) / row_count
    # An outer quantile rests on the few rows beyond it, and its estimate is skewed.
    allowance = ALLOWANCE_ROWS * jnp.minimum((4 * tau * (1 - tau)) ** -2, 2.5)
    step_count = jnp.fmax(jnp.ptp(arguments[0]) / step, 1)  # that the fitted values span
    window = Window(
        distances=jnp.where(inside_count > 0, distances[0], np.nan),  # an exact fit has none
        inside_share=inside_count / jnp.sum(weight),
        trend=trend,
        leverage_factor=leverage_factor * thinning**-0.5,
        logit_unit=logit_unit,
        base_logit=base_logit,
        density=density / (1 + allowance / (thinning * inside_count)),
        log_density_slope=jnp.nan_to_num(slope, posinf=0, neginf=0),
        tolerance=get_breakpoint_tolerance(typical) * jnp.exp(typical),
        tied_weight=tied_weight,
        step=step,
        tied_variance=step**2 / 12 * tied_weight * _ramp(cell_share, *TIED_CELL_SHARES),
        staircase_variance=(step / step_count) ** 2
        / 12
        * _ramp(cell_share, *STAIRCASE_CELL_SHARES),
    )
    return jax.tree.map(lambda leaf: leaf.astype(residual.dtype), window), is_represented


def _ramp(value: Array, low: float, high: float) -> Array:
    return ((value - low) / (high - low)).clip(0, 1)


def _estimate_tau(
    factor: Factor, layout: Layout, arguments: list[Array], block: Block, count: Array
) -> Array:
    """The quantile of y that the fit estimates."""
    if factor.form.kink is not Kink.AT_MU:
        return jnp.asarray(0.5, count.dtype)
    above, below = factor.form.costs or slopes(factor, layout, arguments, block)[:2]
    return jnp.sum(jnp.nan_to_num(count * above / (above + below))) / jnp.sum(count)


def _choose_base_logit(tau: Array, row_count: Array, parameter_count: int) -> Array:
    """Hall and Sheather's half-width, or the uncertainty of a typical fitted value if larger."""
    variance, z = tau * (1 - tau), jax.scipy.special.ndtri(tau)
    shape = jnp.cbrt(1.5 * jnp.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1))
    narrowing = jnp.minimum(NARROWING / (2 * jnp.sqrt(variance)), 1)
    half_share = narrowing * NORMAL_QUANTILE ** (2 / 3) * shape / jnp.cbrt(row_count)
    uncertainty = NORMAL_QUANTILE * jnp.sqrt(parameter_count / (row_count * variance))
    return jnp.maximum(half_share / variance, uncertainty).clip(max=WIDEST_LOGIT)


def _compute_secants(
    standardized: tuple[Array, Array],
    weight: Array,
    tau: Array,
    logits: Array,
    free_count: Array,
    typical: Array,
    is_two_sided: bool,
) -> tuple[Array, Array, Array]:
    """For each logit half-width: the (below, above) distances and row counts, and the density."""
    sides = np.array([-1, 1], weight.dtype)
    origin = _compute_cdf(jnp.zeros_like(tau), *standardized)

    def count_within(distances: Array) -> Array:
        ends = (sides[None, :] * distances).reshape(-1, 1)
        below = _compute_cdf(ends, *(values[None, :] for values in standardized))
        return matmul(jnp.abs(below - origin[None, :]), weight).reshape(distances.shape)

    # Among n values, the k-th from a quantile is on average k / (n + 2) from it in probability.
    ends = jax.nn.sigmoid(jax.scipy.special.logit(tau) + logits[:, None] * sides[None, :])
    targets = (free_count + 2) * jnp.abs(ends - tau)
    if not is_two_sided:
        targets = targets.sum(axis=1, keepdims=True) * (sides > 0)[None, :]
    available = jnp.stack([jnp.sum(weight * origin), jnp.sum(weight * (1 - origin))])[None, :]
    # The farthest row of a side is left out, since it may be an outlier.
    counts = jnp.minimum(jnp.minimum(jnp.round(targets), available - 1).clip(1), available)
    lowest, highest = LOG_DISTANCE_RANGE

    def bisect(index: Array, high: Array) -> Array:
        middle = high * jnp.exp((lowest - highest) * 0.5 ** (index + 1)).astype(high.dtype)
        return jnp.where(count_within(middle) >= counts - 1e-3, middle, high)

    start = jnp.full_like(counts, jnp.exp(typical + highest))
    distances = jax.lax.fori_loop(0, BISECTION_COUNT, bisect, start)  # a sort would be slower
    margin = 0.5 / (free_count + 2)
    reached = (tau + sides[None, :] * counts / (free_count + 2)).clip(margin, 1 - margin)
    logit_range = jnp.diff(jax.scipy.special.logit(reached), axis=1)[:, 0]
    return distances, counts, tau * (1 - tau) * logit_range / distances.sum(axis=1)


def _fit_trend(distance: Array, weight: Array, columns: Array) -> tuple[Array, Trend, Array]:
    """The mean log distance; a regression about it, shrunk to nothing unless the scale does vary;
    and which rows are off the breakpoint."""
    logs = jnp.log(jnp.where(weight > 0, distance, 1))
    # A search leaves rows on the breakpoint less exactly than roundoff would.
    weight *= logs > jnp.average(logs, weights=weight) + np.log(get_breakpoint_tolerance(logs))
    typical = jnp.nan_to_num(jnp.average(logs, weights=weight))
    logs = jnp.clip(logs - typical, *LOG_SCALE_RANGE)
    logs -= jnp.average(logs, weights=weight)
    design = jnp.concatenate([jnp.ones_like(logs)[None, :], columns])
    normal, (right,), (whole, count) = products(
        design, weight, [weight * logs], [weight * logs**2, weight], fused=True
    )
    root, signs = solving_root(normal)
    parts, rank = times(root.T, right), jnp.sum(signs)
    explained = jnp.sum(parts**2)
    by_chance = TREND_F_STATISTIC * (whole - explained) * (rank - 1) / (count - rank)
    is_varying = (explained > by_chance) & (count > 2 * rank)
    trend = Trend(times(root, parts), jnp.where(is_varying, by_chance / explained, 1))
    return typical, trend, weight > 0
