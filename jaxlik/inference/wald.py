"""The default intervals and p-values: Wald's, on the scale where the likelihood is most symmetric.

A scalar with no measured skew has the estimate ± a multiple of its error. Otherwise that interval
is taken on the Box-Cox scale on which the third derivative of the profile likelihood vanishes.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy

from jaxlik.control import Value, is_traced
from jaxlik.inference import errors
from jaxlik.inference.interval_terms import get_added_errors, get_profile_shape
from jaxlik.inference.record import Record
from jaxlik.inference.scalars import get_natural_limits, limits
from jaxlik.inputs import namespace
from jaxlik.noise import gamma, student_t
from jaxlik.noise.derived import log_tails_of, quantile_of
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution

CUBE_ROOT = 1 / 3  # the power on which a Poisson mean's likelihood is symmetric, wherever its zero
SMALLEST_POWER = 1e-6  # stands for the logarithm
# A scale fitted with no model is biased as if by this many parameters, since its law is skewed.
OWN_BIAS_PARAMETERS = 2 / 3


class PowerScale(NamedTuple):
    """A normal u moves a scalar by ((1 + power · rate · u) ** (1 / power) − 1) / rate errors."""

    power: Value
    lower_rate: Value
    upper_rate: Value


def compute_wald_intervals(fit: Record, level: Value) -> tuple[Value, Value]:
    """The low and the high ends of all scalars."""
    figures, layout = fit._figures, fit._problem.layout
    errors.check_level(level)
    estimates, error = figures.estimates, compute_interval_errors(fit)
    xp = namespace(estimates, error, level)
    width = errors.compute_t_quantile(errors.get_scalar_degrees(fit), (1 + level) / 2)
    with np.errstate(all="ignore"):
        scale, (center, stretch) = _choose_scale(fit, error), _compute_bias(fit, error)
        ends = [
            estimates + error * _transform(scale.power, rate, center + side * stretch * width)
            for side, rate in ((-1, scale.lower_rate), (1, scale.upper_rate))
        ]
        ends[0] = xp.where(estimates == np.inf, 1 / (width * error), ends[0])
        ends[1] = xp.where((estimates == np.inf) & (error > 0), np.inf, ends[1])
        if errors.uses_t(fit):
            is_exact = layout.as_reported(slot.of_noise for slot in layout.slots) & (
                figures.stderr > 0
            )
            exact = _compute_precision_interval(fit, level)
            ends = [xp.where(is_exact, *pair) for pair in zip(exact, ends, strict=True)]
    has_own_limits = layout.bounds or any(slot.is_unit_vector for slot in layout.slots)
    low, high = fit._ask(_get_limits) if has_own_limits else get_natural_limits(fit._problem)
    ends = [xp.where(error == 0, estimates, xp.clip(end, low, high)) for end in ends]
    return ends[0].astype(estimates.dtype), ends[1].astype(estimates.dtype)


def compute_pvalues(fit: Record) -> Value:
    """Two-sided, for each scalar being 0: the level at which its interval reaches 0."""
    figures, error = fit._figures, compute_interval_errors(fit)
    xp, is_unlimited = (
        namespace(figures.estimates, error),
        np.isinf(get_natural_limits(fit._problem)[0]),
    )
    with np.errstate(all="ignore"):
        scale, distance = _choose_scale(fit, error), -figures.estimates / error
        rate = xp.where(distance < 0, scale.lower_rate, scale.upper_rate) * is_unlimited
        skewed = (xp.cbrt(1 + rate * distance) - 1) / (CUBE_ROOT * rate)
        center, stretch = _compute_bias(fit, error)
        t = -abs((xp.where(rate == 0, distance, skewed) - center * is_unlimited) / stretch)
    t, degrees = xp.where(xp.isnan(figures.stderr), np.nan, t), errors.get_scalar_degrees(fit)
    if is_traced((t, degrees)):
        return 2 * jnp.exp(log_tails_of(student_t)(t, 0.0, beta=1.0, df=degrees)[0])
    return 2 * scipy.special.stdtr(degrees, t)


def compute_interval_errors(fit: Record) -> Value:
    """Each scalar's error, with the allowances for active bounds and for few rows."""
    stderr, (columns, bound_errors) = fit._figures.stderr, get_added_errors(fit)
    layout, xp = fit._problem.layout, namespace(stderr, columns)
    of_model = layout.as_reported(not slot.of_noise for slot in layout.slots)
    error = stderr * xp.where(of_model, errors.compute_scale_allowance(fit)[..., None], 1)
    if columns.shape[-1]:
        added = fit._with_root(columns)._ask(errors.reported_root)
        unit = xp.where(error > 0, error, 1)  # a square may be out of range in float32
        error = unit * xp.sqrt(
            (error / unit) ** 2 + xp.sum((added / unit[..., None]) ** 2, axis=-1)
        )
    if fit._errors is None and fit._problem.has_sandwich_errors:
        # A sandwich from few rows understates the error of the scale.
        error = xp.where(
            of_model | xp.isnan(error), error, xp.fmax(error, get_profile_shape(fit).error)
        )
    return xp.where(xp.isnan(bound_errors), error, bound_errors)


def _get_limits(problem: Problem, solution: Solution) -> tuple[Value, Value]:
    (low, high), natural = limits(problem.layout), get_natural_limits(problem)
    return jnp.maximum(low, natural[0]), jnp.minimum(high, natural[1])


def _scale_by_error(rate: Value, error: Value) -> Value:
    """A rate per unit of the scalar as one per error; 0 where either is unknown."""
    xp = namespace(rate, error)
    is_known = xp.isfinite(rate) & xp.isfinite(error)
    return xp.where(is_known, rate, 0) * xp.where(is_known, error, 0)


def _choose_scale(fit: Record, error: Value) -> PowerScale:
    estimates, (low, high) = fit._figures.estimates, get_natural_limits(fit._problem)
    xp = namespace(estimates, error)
    skew = _scale_by_error(get_profile_shape(fit).skew, error)
    # Signed, so that the power acts on the distance to the nearer limit.
    distance = xp.where(estimates - low <= high - estimates, estimates - low, estimates - high)
    has_power = xp.isfinite(distance) & (skew != 0)
    ratio = xp.where(has_power, distance, 0) / xp.where(has_power, error, 1)
    power = xp.where(has_power, 1 + skew * ratio, CUBE_ROOT)
    power = xp.where(power > 1, power, xp.minimum(power, CUBE_ROOT))
    power = xp.where(abs(power) < SMALLEST_POWER, SMALLEST_POWER, power)
    rate = skew / (power - 1)
    long_rate = _scale_by_error(get_profile_shape(fit).long_skew, error) / (power - 1)
    return PowerScale(
        power, xp.where(skew > 0, long_rate, rate), xp.where(skew < 0, long_rate, rate)
    )


def _transform(power: Value, rate: Value, deviate: Value) -> Value:
    """The move, in errors. Where the power has no value, a ranged scalar runs to its limit."""
    xp = namespace(power, rate, deviate)
    safe_rate = xp.where(rate == 0, 1, rate)  # so that a gradient is finite
    base = power * safe_rate * deviate
    moved = xp.expm1(xp.log1p(xp.where(base > -1, base, 0)) / power) / safe_rate
    beyond = xp.where(
        power == CUBE_ROOT, ((1 + base) ** 3 - 1) / safe_rate, xp.sign(deviate) * np.inf
    )
    return xp.where(rate == 0, deviate, xp.where(base > -1, moved, beyond))


def _compute_bias(fit: Record, error: Value) -> tuple[Value, Value]:
    """The center and the stretch of a noise parameter's deviate, for the fitting of the model.

    This is Cox and Reid's adjustment, extended to many parameters by the form that gives Wilson and
    Hilferty's approximation to the exact interval of a Gaussian variance.
    """
    figures, layout = fit._figures, fit._problem.layout
    xp, size = namespace(error, figures.n_obs), int((~layout.of_noise).sum())
    slope = _scale_by_error(get_profile_shape(fit).information_slope, error)
    # The slope was measured with any active bound held, and the bias is that of such a fit.
    slope *= xp.nan_to_num(xp.minimum(figures.stderr / error, 1)) ** 2
    share = (xp.maximum(figures.dof, 1) / xp.maximum(figures.dof + size, 1))[..., None]
    share = xp.where((slope == 0) | fit._problem.has_model_priors, 1, share)
    if fit._problem.has_m_estimator:  # whose scale allows for the model already
        return -OWN_BIAS_PARAMETERS * slope, share**-0.5
    return -(size + OWN_BIAS_PARAMETERS) * slope / xp.cbrt(share), share ** (-1 / 6)


def _compute_precision_interval(fit: Record, level: Value) -> list[Value]:
    """Of a Gaussian noise's β, since β · RSS is χ²."""
    figures = fit._figures
    xp = namespace(figures.dof, level)
    half = xp.where(figures.dof > 0, figures.dof / 2, np.nan)[..., None]
    count = fit._problem.scalars_in(figures.n_obs)[..., None]
    ends = []
    for q in ((1 - level) / 2, (1 + level) / 2):
        if is_traced((half, q)):
            quantile = quantile_of(gamma)(q, half, shape=half)
        else:
            quantile = scipy.special.gammaincinv(half, float(q))
        ends.append(figures.estimates * 2 * quantile / count)
    return ends
