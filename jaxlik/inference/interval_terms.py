"""What the default intervals need beyond the standard errors, so that they keep their level.

Each term takes a pass over the data, so it is computed on first use, and only if it can matter.
"""

import numpy as np

from jaxlik.control import Value, is_traced
from jaxlik.inference import errors
from jaxlik.inference.active_bounds import get_boundable_mask, release_bounds
from jaxlik.inference.chance_inliers import compute_chance_columns, may_have_chance_inliers
from jaxlik.inference.leverage import compute_leverage_columns, has_random_curvature
from jaxlik.inference.record import AddedErrors, IntervalTerms, ProfileShape, Record
from jaxlik.inference.scalars import get_natural_limits
from jaxlik.inference.skewness import measure_profiles
from jaxlik.inputs import namespace
from jaxlik.problem import Problem
from jaxlik.status import Status

# Of the distance to a limit. With a smaller error, no choice of scale moves the coverage by 0.5%.
NEGLIGIBLE_RELATIVE_ERROR = 0.05


def get_added_errors(fit: Record) -> AddedErrors:
    return fit._get_interval_term("added_errors", _compute_added_errors)


def get_profile_shape(fit: Record) -> ProfileShape:
    return fit._get_interval_term("profile_shape", _compute_profile_shape)


def get_interval_terms(fit: Record) -> IntervalTerms:
    return fit._saved_terms or IntervalTerms(get_added_errors(fit), get_profile_shape(fit))


def make_empty_terms(estimates: Value, size: int) -> IntervalTerms:
    """Terms that change nothing, for a fit with these estimates and `size` coordinates."""
    unknown = np.full(estimates.shape, np.nan, estimates.dtype)
    columns = np.zeros((*estimates.shape[:-1], size, 0), estimates.dtype)
    return IntervalTerms(
        AddedErrors(columns, unknown), ProfileShape(*[unknown] * len(ProfileShape._fields))
    )


def _compute_added_errors(fit: Record) -> AddedErrors:
    problem, status = fit._problem, fit._figures.status
    columns, bound_errors = make_empty_terms(
        fit._figures.estimates, problem.layout.size
    ).added_errors
    parts = [columns]
    if get_boundable_mask(problem).any() and (
        is_traced(status) or np.any(status == Status.AT_BOUND)
    ):
        released, bound_errors = fit._checked()._default._ask(release_bounds)
        parts.append(released)
    if (
        fit._errors is None
        and not problem.priors
        and any(map(has_random_curvature, problem.factors))
    ):
        parts.append(fit._checked()._ask(compute_leverage_columns))
    if fit._errors is None and any(map(may_have_chance_inliers, problem.factors)):
        parts.append(fit._checked()._ask(compute_chance_columns))
    return AddedErrors(namespace(*parts).concatenate(parts, axis=-1), bound_errors)


def _compute_profile_shape(fit: Record) -> ProfileShape:
    problem, figures = fit._problem, fit._figures
    names = {f.form.scale_name for f in problem.factors if f.has_concomitant_scale(problem.layout)}
    is_concomitant = problem.layout.as_reported(slot.name in names for slot in problem.layout.slots)
    measured = _measure_profile_shape(fit, is_concomitant)
    if not names:
        return measured
    # Huber's β is no maximum of a likelihood. Its law is like that of a Gaussian precision.
    xp = namespace(figures.estimates, measured.skew)
    beta = xp.where(is_concomitant, figures.estimates, 1)
    error = beta * xp.sqrt(2 / xp.maximum(figures.dof, 1))[..., None].astype(beta.dtype)
    gaussian = ProfileShape(-2 / (3 * beta), -2 / (3 * beta), 1 / (2 * beta), error)
    return ProfileShape(
        *(xp.where(is_concomitant, *pair) for pair in zip(gaussian, measured, strict=True))
    )


def _measure_profile_shape(fit: Record, is_excluded: np.ndarray) -> ProfileShape:
    problem, figures = fit._problem, fit._figures
    xp, (low, high) = namespace(figures.estimates), get_natural_limits(problem)
    of_noise = problem.layout.as_reported(slot.of_noise for slot in problem.layout.slots)
    is_eligible = np.isfinite(low) | _find_skewed_reals(problem) | of_noise
    has_exact_interval = of_noise & errors.uses_t(fit)
    is_eligible &= ~is_excluded & ~has_exact_interval
    # Each parameter of the model biases those of the noise by about half their relative error.
    bias = np.where(of_noise, max(1, (~of_noise).sum() / 2), 1)
    with np.errstate(all="ignore"):
        relative = figures.stderr / xp.minimum(figures.estimates - low, high - figures.estimates)
    is_needed = xp.where(np.isfinite(low), bias * relative, xp.where(figures.stderr > 0, np.inf, 0))
    is_needed = is_eligible & (is_needed > NEGLIGIBLE_RELATIVE_ERROR)
    if not (is_eligible.any() if is_traced(is_needed) else is_needed.any()):
        return make_empty_terms(figures.estimates, problem.layout.size).profile_shape
    chosen = tuple(np.flatnonzero(is_eligible).tolist())
    stacked = fit._checked()._default._ask(measure_profiles, chosen=chosen)
    xp = namespace(stacked)
    return ProfileShape(
        *(xp.where(is_needed, field, np.nan) for field in xp.moveaxis(stacked, -2, 0))
    )


def _find_skewed_reals(problem: Problem) -> np.ndarray:
    """The scalars of a model that gives the mean of a count or a positive value with no link."""
    names: set[str] = set()
    for form in (factor.form for factor in problem.factors):
        if form.link == "identity" and (form.support.integer or form.support.open):
            names.update(form.names[0])
    return problem.layout.as_reported(slot.name in names for slot in problem.layout.slots)
