"""The likelihood-ratio test."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxlik.comparison.nesting import SAME_HEIGHT, count_nulls_on_bounds
from jaxlik.comparison.same_rows import check_same_rows
from jaxlik.control import Value, is_traced
from jaxlik.inference import errors
from jaxlik.inference.fitted import prepared
from jaxlik.inference.leverage import has_random_curvature
from jaxlik.inference.record import Own
from jaxlik.inputs import namespace
from jaxlik.members import on_host
from jaxlik.options import traced_prior
from jaxlik.problem import Problem
from jaxlik.result import Fit
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError

# Heavy tails raise the statistic by this times p / N. benchmarks/calibration.py checks it.
HEAVY_TAIL_BARTLETT_FACTOR = 0.8


class RatioTest(NamedTuple):
    statistic: Any
    df: Any
    pvalue: Any


def likelihood_ratio_test(small: Fit, large: Fit) -> RatioTest:
    """Test the small model against a large one that contains it, or batches of them in pairs.

    The statistic is twice the gain in log-likelihood. Priors that both fits have count as terms of
    the likelihood. Where both fits estimate the same parameters of the noise, the p-value comes
    from an F distribution, which is exact for a linear model with Gaussian noise; otherwise from
    χ². With one null value on a bound, it is an even mixture of those with `df` and `df − 1`
    degrees of freedom. Under a nonsmooth or a Huber noise, the statistic is rescaled as the errors
    are.

    Raises:
        InputError: Where the test would not keep its level.
    """
    if not (isinstance(small, Fit) and isinstance(large, Fit)) or small._shape != large._shape:
        raise InputError("likelihood_ratio_test takes two fits, or two batches of one size.")
    df = large._problem.layout.size - small._problem.layout.size
    if df < 1:
        raise InputError("The second fit must have more free parameters than the first.")
    if any(fit._errors and fit._errors.kind == "sandwich" for fit in (small, large)):
        raise InputError("The test trusts the noise, which sandwich errors do not. Use pvalues.")
    check_same_rows([small, large])
    small, large = small._default, large._default
    gain = _compute_gain(small, large)
    xp = namespace(gain)
    is_sound = small.ok & large.ok & (gain > -SAME_HEIGHT) & xp.isfinite(gain)
    if not (is_traced(is_sound) or large._shape or is_sound):
        raise InputError(
            f"The fits are {small.status} and {large.status}, and the second gains {gain:.3g} in "
            "log-likelihood. It must contain the small one, and both must be at their maxima."
        )
    is_on_bound = count_nulls_on_bounds(small, large, df, is_sound)
    statistic = xp.where(is_sound, 2 * xp.maximum(gain, 0), np.nan)
    if large._problem.has_sandwich_errors:
        statistic = statistic / large._ask(_compute_variance_ratio)
    pvalue = _compute_pvalue(small, large, statistic, df)
    if is_on_bound:
        fewer = _compute_pvalue(small, large, statistic, df, 1) if df > 1 else gain < SAME_HEIGHT
        pvalue = (pvalue + fewer) / 2
    statistic, pvalue = on_host((statistic, pvalue))
    return RatioTest(statistic, df, pvalue)


def _compute_gain(small: Fit, large: Fit) -> Value:
    """Of the large fit over the small one, in log-likelihood and shared priors."""
    small_loglik = small.loglik
    if any(f.has_concomitant_scale(large._problem.layout) for f in large._problem.factors):
        if _get_noise_names(small) != _get_noise_names(large):
            raise InputError(
                "Huber's scale is no maximum of the likelihood, so it cannot be tested. Fit both "
                "models with the same noise and options, or use confint()."
            )
        small_loglik = small._ask(_compute_loglik_with_noise, Own(large._figures.theta))
    with np.errstate(invalid="ignore"):
        return large.loglik - small_loglik + _compute_prior_gain(small, large)


def _get_noise_names(fit: Fit) -> list[str]:
    return [slot.name for slot in fit._problem.layout.slots if slot.of_noise]


def _compute_loglik_with_noise(problem: Problem, solution: Solution, other: Array) -> Array:
    """At the fit's own model, and the noise's parameters of another θ."""
    problem, size = prepared(problem, solution).as_likelihood(), int(problem.layout.of_noise.sum())
    theta = jnp.concatenate([solution.theta[:-size], other[-size:]])
    return problem.constant() - problem.value(theta) - problem.log_prior(theta)


def _compute_prior_gain(small: Fit, large: Fit) -> Value:
    """A prior on a parameter that the small fit fixes counts at the fixed value."""
    small_priors, large_priors = small._problem.priors, large._problem.priors
    if not (small_priors or large_priors):
        return 0.0
    given = {name: prior for source in small._sources for name, prior in source.priors.items()}
    densities = {name: prior.log_density for name, prior in small_priors.items()}
    for name in small._problem.layout.fixed:
        if name in large_priors and given.get(name) is not None:
            slot, _ = large._problem.layout.places[name]
            example = slot.unflatten(np.zeros(slot.reported_size, large._problem.layout.dtype))
            densities[name] = traced_prior(given[name], example)
    for name in (*densities, *large_priors):
        is_in_both = name in densities and name in large_priors
        if not (is_in_both and densities[name].same_as(large_priors[name].log_density)):
            raise InputError(
                f"The prior on {name!r} is not the same in both fits, so it is no constraint that "
                "they share. Give both the same priors, or compare posterior().log_evidence."
            )
    return large._ask(_sum_priors, densities) - small._ask(_sum_priors, densities)


def _sum_priors(problem: Problem, solution: Solution, densities: dict[str, Any]) -> Array:
    named = problem.charted(solution.charts).named(solution.theta)
    return jnp.asarray(sum(density(named[name]) for name, density in densities.items()))


def _compute_pvalue(
    small: Fit, large: Fit, statistic: Value, df: int, bound_count: int = 0
) -> Value:
    """With `bound_count` of the `df` added parameters taken to be on their bounds."""
    problem, figures = large._problem, large._figures
    special = jax.scipy.special if is_traced((statistic, figures)) else scipy.special
    xp, half_df = namespace(statistic, figures.dof), (df - bound_count) / 2
    size = int((~problem.layout.of_noise).sum())
    parameter_share = size / xp.maximum(figures.dof + size, 1)
    has_same_noise = _get_noise_names(small) == _get_noise_names(large)
    if problem.has_rough_noise:  # the errors' allowance for few rows is more than the test needs
        statistic = statistic * (1 + parameter_share)
    elif (
        has_same_noise
        and any(map(has_random_curvature, problem.factors))
        and not problem.has_m_estimator
    ):
        statistic = statistic / (1 + HEAVY_TAIL_BARTLETT_FACTOR * parameter_share)
    if not (has_same_noise and (errors.uses_t(large) or errors.has_estimated_noise(large))):
        return special.gammaincc(half_df, statistic / 2)
    dof = xp.where(figures.dof > 0, figures.dof + bound_count, np.nan)
    if problem.has_m_estimator:  # whose statistic is df · F already
        unexplained = dof / (dof + statistic)
    else:
        unexplained = xp.exp(-statistic / problem.scalars_in(figures.n_obs))  # a ratio of RSS
    return special.betainc(dof / 2, half_df, unexplained)


def _compute_variance_ratio(problem: Problem, solution: Solution) -> Array:
    """Of the sandwich to the inverse curvature, averaged over the model's directions."""
    frame = errors.block_root(solution.root, ~problem.layout.of_noise)
    curvature = errors.information(prepared(problem, solution), solution.theta, frame).curvature
    free = jnp.any(frame != 0, axis=1).sum()
    return jnp.where(free > 0, jnp.trace(curvature) / free, 1)
