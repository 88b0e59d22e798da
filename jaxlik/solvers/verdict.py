"""Whether the point where a search settled is a maximum, and the covariance there."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.bandwidth import bandwidths
from jaxlik.control import Value, once, select
from jaxlik.kernels import Mode
from jaxlik.linalg import diagonal, epsilon, inflation, matmul, solve, solving_root, times
from jaxlik.problem import Local, Problem
from jaxlik.solvers.collinearity import is_collinear_to_rounding
from jaxlik.solvers.kinked import add_active_prior_curvature
from jaxlik.solvers.region import Region, Step
from jaxlik.solvers.search import LIMIT_GAIN, OUT_OF_STEPS, SETTLED, tolerance
from jaxlik.status import Cause, Status

LIMIT_PUSH = 20.0  # in log units: far enough that the limit's likelihood is met to rounding
# Across the last step to a maximum the curvature does not change. Where the likelihood rises for
# ever, each step leaves about 1/e of it.
LEAST_CURVATURE_KEPT = 0.6


class Loose(NamedTuple):
    directions: Value  # columns: those that the data do not determine
    blur: Value  # how far rounding may have moved each entry


class RankDeficiency(NamedTuple):
    """In place of a basis of the null space, from a solver that returns w = Φ†y itself."""

    null_dimension: Value
    is_undetermined: Value  # for each reported scalar


class Verdict(NamedTuple):
    theta: Value
    value: Value
    root: Value  # of the covariance of θ, with no allowance for degrees of freedom
    count: Value  # type: ignore[assignment]
    status: Value
    cause: Value
    held: Value  # the coordinates on a bound, or at a limit
    limit: Value  # ±1 for those at a limit of their range
    is_exact: Value
    loose: Loose | None = None
    deficiency: RankDeficiency | None = None

    @classmethod
    def failed(cls, theta: Array) -> "Verdict":
        local = Local.nowhere(theta)
        codes = np.int32(Status.NOT_CONVERGED), np.int32(Cause.STALLED)
        zeros, none = local.curvature, local.gradient
        loose = Loose(zeros, zeros)
        return cls(
            theta, local.value, zeros, local.count, *codes, none != 0, none, np.False_, loose
        )


class Stop(NamedTuple):
    """Where a search ended, and the step that it would take next."""

    local: Local
    step: Step
    outcome: Array
    limit: Array
    is_on_kink: Any = np.False_  # and shown to be a maximum without the gradient's vanishing
    lengths: Any = None  # of the Jacobian's columns, if `local` is in a frame
    slack: Any = 0.0  # the gain that may be left after the step, if not the tolerance

    @property
    def own_curvature(self) -> Array:
        """Of each coordinate of θ alone."""
        return jnp.abs(diagonal(self.local.curvature)) if self.lengths is None else self.lengths**2

    @classmethod
    def at(cls, theta: Array, outcome: Value) -> "Stop":
        """With no step left to take."""
        local = Local.nowhere(theta)._replace(value=np.zeros((), theta.dtype))
        return cls(local, Step(local.gradient, local.rounding, np.True_), outcome, local.gradient)


def first_of(*cases: tuple[Any, int], otherwise: int) -> Array:
    found = jnp.asarray(int(otherwise), jnp.int32)
    for applies, code in reversed(cases):
        found = jnp.where(applies, np.int32(code), found)
    return once(found)


def is_well_conditioned(matrix: Array, root: Array, signs: Array) -> Array:
    """Whether solving kept at least half the digits."""
    return jnp.all(signs != 0) & (inflation(matrix, root) < epsilon(matrix) ** -0.5)


def verify(problem: Problem, region: Region, stop: Stop, repair: bool = False) -> Verdict:
    """Take the last step, and look at the whole Hessian there."""
    theta, probe = _last_step(problem, region.plain(), stop)
    frame = region.frame
    if frame is not None and not problem.is_linear:
        frame = select(stop.local.is_exact, np.eye(len(frame), dtype=frame.dtype), frame)
    if problem.has_rough_noise:
        mode = Mode(scores=True, repair=repair, frame=frame, bandwidth=bandwidths(problem, theta))
    else:
        mode = Mode(bend=not problem.is_linear, repair=repair, frame=frame)
    after = problem.evaluate(probe, mode)
    after = add_active_prior_curvature(problem, after) if frame is None else after
    return assess(problem, region.plain(), stop, theta, after)


@jax.jit
def _last_step(problem: Problem, region: Region, stop: Stop) -> tuple[Array, Array]:
    """Where the search lands, and where to look at the Hessian."""
    change = region.unframed(stop.step.move)
    if any(region.capped):
        is_stable = all(factor.form.is_stable for factor in problem.factors)
        pushed = (is_stable | ~problem.layout.of_noise) & (problem.scales == 0)
        change += LIMIT_PUSH * stop.limit * pushed
    local = stop.local
    theta = jnp.where(stop.outcome == SETTLED, region.moved(local.theta, change), local.theta)
    if problem.is_linear:
        return theta, theta
    # In an exact fit, a parameter may act only through another that is zero to rounding. Then
    # a shift of some roundings changes its curvature beyond recognition.
    own = stop.own_curvature
    shift = jnp.where(problem.layout.of_noise | (own == 0), 0, jnp.sqrt(local.rounding / own))
    shift = epsilon(theta) ** -0.25 * shift - (20 * problem.scales).astype(own.dtype)
    return theta, jnp.where(local.is_exact, region.moved(theta, shift), theta)


@jax.jit
def assess(problem: Problem, region: Region, stop: Stop, landed: Array, after: Local) -> Verdict:
    layout, before = problem.layout, stop.local
    is_steady: Value = True
    if not problem.is_linear:
        now = after.scores if problem.has_rough_noise else after.curvature
        then = stop.own_curvature
        change, counts = jnp.abs(diagonal(now) / then), ~layout.of_noise & (then != 0)
        most, least = (
            end(change, where=counts, initial=at) for end, at in ((jnp.max, 0), (jnp.min, np.inf))
        )
        is_steady = ~before.is_exact | (most < 20 * least)
        bend = None if after.bend is None else 0 * before.curvature
        exact = before._replace(theta=landed, bend=bend, scores=after.scores)
        after = select(before.is_exact, exact, after)
    is_exact, at_limit = after.is_exact, stop.limit != 0
    if after.is_near_exact is not None:  # the last step's own rounding may cross the tight bound
        is_exact |= before.is_exact & after.is_near_exact
    is_smooth = ~stop.is_on_kink & problem.is_smooth
    on_bound = region.pressed(after.theta, jnp.where(is_smooth, after.gradient, 0))
    on_bound &= diagonal(after.curvature) != 0  # one that has no effect is not held, but lost
    held = at_limit | (on_bound & (True if region.frame is None else ~region.is_whitened))
    held |= is_exact & layout.of_noise
    free = ~held if region.free is None else region.free & ~held

    root, signs = solving_root(after.hessian, free)
    is_determined = is_steady & is_well_conditioned(after.hessian, root, signs)
    if region.frame is None:  # whitening has removed such columns already
        is_determined &= ~is_collinear_to_rounding(problem, after.hessian, root)
    is_convex = jnp.all(signs > 0) | is_exact | problem.has_rough_noise | stop.is_on_kink
    move = jnp.where(is_smooth & ~before.is_exact, -solve(root, after.gradient), 0)
    gain = -jnp.sum(move * after.gradient) / 2
    if problem.has_rough_noise:
        root = sandwich(root, after.scores)
    elif problem.has_classic_errors and (after.bend is not None or not problem.is_least_squares):
        classic = jnp.where(
            np.not_equal.outer(layout.of_noise, layout.of_noise), 0, after.curvature
        )
        root, signs = solving_root(classic, free)
        is_determined &= is_well_conditioned(classic, root, signs)

    last = jnp.where(at_limit, 0, stop.step.move)
    kept = [jnp.sum(last * times(at.curvature, last)) for at in (after, before)]
    is_fading = (
        is_smooth
        & (kept[0] < LEAST_CURVATURE_KEPT * kept[1])
        & (stop.step.gain > 100 * before.rounding)
    )
    slack = 10 * jnp.where(jnp.any(at_limit), tolerance(after, LIMIT_GAIN), tolerance(after))
    slack += stop.slack
    is_level = jnp.abs(after.value - before.value) <= 4 * stop.step.gain + slack + before.blur
    is_settled = (stop.outcome == SETTLED) & (gain <= slack) & (is_level | ~jnp.any(at_limit))
    is_finite = jnp.isfinite(after.value + jnp.sum(after.hessian) + jnp.sum(after.gradient))

    is_collapse = jnp.any(stop.limit * problem.scales > 0)
    is_unbounded = jnp.any((stop.limit > 0) & layout.is_positive & ~layout.of_noise)
    runs_away = (is_convex & (is_fading | is_unbounded)) | is_collapse
    runs_away &= (stop.outcome == SETTLED) & ~is_exact
    if problem.has_model_priors and problem.scales.any():
        # On the spike through every row no prior counts. A search stalls on the way up it.
        rounding = jnp.fmax(before.rounding, after.rounding)
        is_tiny = rounding > epsilon(landed) ** 1.25 * after.count
        is_spike = is_exact | (is_tiny & ~(is_settled & is_convex & is_determined))
        runs_away, is_collapse = runs_away | is_spike, is_collapse | is_spike
    status = first_of(
        (runs_away, Status.NO_MAXIMUM),
        (~is_finite | (is_determined & ~is_convex), Status.NOT_CONVERGED),
        (~is_determined & (is_settled | is_exact), Status.NOT_IDENTIFIABLE),
        (is_exact, Status.EXACT_FIT),
        (~is_settled, Status.NOT_CONVERGED),
        (jnp.any(held), Status.AT_BOUND),
        otherwise=Status.CONVERGED,
    )
    cause = first_of(
        (runs_away & is_collapse, Cause.COLLAPSE),
        (status != Status.NOT_CONVERGED.value, Cause.NONE),
        (stop.outcome == OUT_OF_STEPS, Cause.OUT_OF_STEPS),
        ((stop.outcome == SETTLED) & is_finite & ~is_convex, Cause.SADDLE),
        otherwise=Cause.STALLED,
    )
    is_sound = status <= Status.EXACT_FIT.value
    theta = jnp.where(is_sound, region.moved(after.theta, region.unframed(move)), after.theta)
    theta = jnp.where(is_finite, theta, before.theta)
    value = jnp.where(is_finite, after.value - jnp.where(is_sound, gain, 0), before.value)
    root = root if region.frame is None else matmul(region.frame, root)
    return Verdict(theta, value, root, after.count, status, cause, held, stop.limit, is_exact)


def sandwich(root: Array, scores: Array) -> Array:
    """A root of H⁻¹ S H⁻¹, from a root of H⁻¹ and the scores' outer products S."""
    middle = matmul(matmul(root.T, scores), root)
    return matmul(root, matmul(middle, solving_root(middle)[0]))
