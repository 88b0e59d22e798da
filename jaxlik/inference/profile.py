"""Profile-likelihood intervals, with both ends of every scalar sought at once.

A refit under a spring that pulls one scalar towards a target ends exactly on that scalar's
profile, wherever it ends, and the spring's force is the profile's slope there. Newton's method
on the signed root of the deviance then moves the target, within a bracket.
"""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxlik.control import is_traced, select
from jaxlik.inference import errors
from jaxlik.inference.fitted import prepared
from jaxlik.inference.record import Own, Record
from jaxlik.inference.sandwich import compute_other_errors
from jaxlik.inference.scalars import aligned, constrained, limits, unconstrained
from jaxlik.inputs import namespace
from jaxlik.kernels import Mode
from jaxlik.linalg import epsilon, matmul
from jaxlik.problem import Local, Problem
from jaxlik.solvers.kinked import region_of
from jaxlik.solvers.running import ACCELERATOR_VALUES
from jaxlik.solvers.search import SETTLED, Plan, descend
from jaxlik.solvers.solution import Solution, is_usable
from jaxlik.status import FitWarning, Status

STIFFNESS = 1e3  # times the profile's own: the refit lands near its target, and keeps its digits
GROWTH = 3.0  # of the distance in one round, so that each refit starts near its answer
LONGEST_LOG_MOVE = 4.0
NEAR_LIMIT = 4.0  # on the log or logit scale
FARTHEST = 1e8  # standard errors
LEVEL_RISE = 1e-2  # of the way left to the cut: a profile that rises less in a long move is level
MOST_ROUNDS, MOST_STEPS = 60, 200
# Rows × parameters × ends. Sought together, all ends take as many steps as the slowest.
VALUES_AT_ONCE = 1 << 17


class Point(NamedTuple):
    distance: Array  # of the scalar from its estimate, outwards
    drop: Array  # of the log-likelihood
    theta: Array


class Walk(NamedTuple):
    inside: Point  # the farthest point known to lie in the interval
    outside: Array  # the nearest distance known to lie beyond it
    last: Point
    heading: Array  # the change of θ with distance
    slope: Array  # expected at the target
    target: Array  # at the end, the answer
    is_done: Array
    rounds: Any


def deviances(fit: Record, level: Any) -> Any:
    """For each scalar, twice the drop in log-likelihood at the ends of its interval."""
    errors.check_level(level)
    figures, degrees = fit._figures, errors.get_scalar_degrees(fit)
    if fit._errors is None and not errors.uses_t(fit):
        degrees = np.full(figures.estimates.shape, np.inf)
    squared = errors.compute_t_quantile(degrees, (1 + level) / 2) ** 2
    xp = namespace(squared, figures.estimates)
    if errors.uses_t(fit):
        count = fit._problem.scalars_in(figures.n_obs)
        layout, dof = fit._problem.layout, xp.maximum(figures.dof, 1)[..., None]
        normal = (scipy.special.ndtri if xp is np else jax.scipy.special.ndtri)(
            (1 + level) / 2
        ) ** 2
        of_model = count[..., None] * xp.log1p(squared / dof)
        squared = xp.where(layout.as_reported(s.of_noise for s in layout.slots), normal, of_model)
    elif fit._errors.kind == "sandwich" if fit._errors else fit._problem.has_sandwich_errors:
        # Where the density is not trusted, the deviance is χ² times this ratio of variances.
        observed = fit._default._ask(compute_other_errors, kind="observed")[1]
        with np.errstate(all="ignore"):
            squared = squared * xp.nan_to_num(figures.stderr / observed, nan=1) ** 2
    return squared


def profile(fit: Record, level: Any, chosen: tuple[int, ...]) -> Any:
    """The low and the high ends of all scalars; NaN for those not chosen."""
    cuts = Own(deviances(fit, level) / 2)
    low, high, is_lost = fit._default._ask(ends_at, cuts, chosen=chosen)
    if not is_traced(is_lost) and is_lost.any():
        lost = [name for i, name in enumerate(fit._labels) if is_lost[..., i].any()]
        warnings.warn(
            f"{is_lost.sum()} of {is_lost[..., chosen].size} profile ends are NaN, for "
            f"{', '.join(lost)}: the refits failed, or found a higher maximum than the fit's. "
            "Try other starts, or method='bootstrap'.",
            FitWarning,
            stacklevel=4,
        )
    return low, high


def ends_at(problem: Problem, solution: Solution, cut: Array, *, chosen: tuple[int, ...]) -> Any:
    problem, layout = prepared(problem, solution), problem.layout
    estimates, stderr, indices = solution.estimates, solution.stderr, np.array(chosen)
    is_exact = solution.status == Status.EXACT_FIT.value
    is_sought = is_usable(solution) & ~is_exact & ~jnp.isinf(stderr)
    seek = _seeker(problem, solution)

    def one(end: Any) -> Array:
        index, side = end
        return seek(index, side, cut[index].astype(layout.dtype), is_sought[index])

    sides = np.array([-1, 1], layout.dtype)
    pairs = np.tile(indices, 2), np.repeat(sides, len(chosen))
    values = sum(len(factor.rows) for factor in problem.factors) * layout.size * 2 * len(chosen)
    is_together = values <= VALUES_AT_ONCE and not problem.has_kinks
    if jax.default_backend() != "cpu":
        is_together = values <= ACCELERATOR_VALUES
    found = jax.vmap(one)(pairs) if is_together else jax.lax.map(one, pairs)
    found = jnp.zeros((2, len(estimates)), layout.dtype).at[:, indices].set(found.reshape(2, -1))
    ends = [constrained(layout, end).clip(*limits(layout)) for end in found]
    low, high = (
        jnp.where(is_sought, end, estimates + side * stderr)
        for end, side in zip(ends, sides, strict=True)
    )
    return low, high, jnp.isnan(found) & is_sought[None, :]


def refit_setting(problem: Problem, solution: Solution) -> tuple[Any, Mode]:
    """Whitened, except where a bound or a longest step needs a coordinate kept apart."""
    layout = problem.layout
    is_plain = ~(layout.logarithmic | layout.of_noise | layout.mask(layout.bounds))
    frame = errors.block_root(solution.root, is_plain) + np.diag(~is_plain).astype(layout.dtype)
    capped = tuple(layout.logarithmic.tolist())
    region = replace(region_of(problem), frame=frame, capped=capped, is_profiled=False)
    return region, Mode(joint=True, repair=True, frame=frame)


def under_spring(problem: Problem, region: Any, mode: Mode, spring: Any, start: Array) -> Any:
    """The search for the least objective plus `spring(θ)`."""

    def evaluate(theta: Array) -> Local:
        def in_frame(z: Array) -> Array:
            return spring(theta + matmul(region.frame, z))

        local = problem.evaluate(theta, mode)
        return local._replace(
            value=local.value + spring(theta),
            gradient=local.gradient + jax.grad(in_frame)(0 * theta),
            curvature=local.curvature + jax.hessian(in_frame)(0 * theta),
        )

    return descend(evaluate, region, start, Plan(MOST_STEPS))


def _seeker(problem: Problem, solution: Solution) -> Any:
    layout, best, eps = problem.layout, solution.theta, epsilon(solution.theta)
    region, mode = refit_setting(problem, solution)

    def scalars(theta: Array) -> Array:
        return unconstrained(layout, aligned(problem, problem.reported(theta), reference))

    reference, floor = problem.reported(best), problem.value(best)
    centre, jacobian = scalars(best), jax.jacfwd(scalars)(best)
    is_log = layout.as_reported(slot.constraint.limits[0] == 0 for slot in layout.slots)
    edges = jnp.stack([unconstrained(layout, limit) for limit in limits(layout)])
    is_held = jnp.isnan(solution.stderr)
    # A model's parameter at its limit is reported just inside it.
    is_active = jnp.all(solution.root == 0, axis=1)[layout.coordinate_indices] & is_held & is_log
    is_active &= jnp.all(jnp.abs(edges - centre[None, :]) > eps**0.5, axis=0)
    is_unit = layout.as_reported(slot.constraint.limits[1] == 1 for slot in layout.slots)
    position = unconstrained(layout, solution.estimates)
    limit = jnp.where(is_unit & (centre > 0), np.inf, -np.inf)
    position = jnp.where(is_active & jnp.isfinite(position), limit, position)
    is_at_limit = jnp.isinf(position)
    changes = matmul(jacobian, solution.root)
    units = jnp.linalg.norm(changes, axis=1)
    headings = jnp.where(is_held[:, None], jacobian, matmul(changes, solution.root.T))
    headings /= jnp.sum(headings * jacobian, axis=1, keepdims=True)
    if layout.bounds:  # on one, a scalar has no standard error to measure its first move by
        here = problem.evaluate(best, mode)
        reach = 1 / (jnp.abs(here.gradient) + jnp.sqrt(jnp.abs(jnp.diag(here.curvature))))
        units = jnp.where(is_held, matmul(jnp.abs(jacobian), reach), units)
    units = jnp.where(is_log & ~(~is_at_limit & (units < 1)), 1, units)
    precision = max(1e-5 if problem.has_kinks else 1e-3, eps**0.4)

    def seek(index: Array, side: Array, cut: Array, is_sought: Array) -> Array:
        unit, wanted = units[index], jnp.sqrt(2 * cut)
        edge = jnp.max(side * (edges[:, index] - centre[index]))
        longest = jnp.where(jnp.asarray(is_log)[index], LONGEST_LOG_MOVE, np.inf)

        # A search cannot leave a limit such as df = ∞, where the likelihood is level.
        places = np.arange(len(centre))[-layout.size :]
        is_released = layout.of_noise & is_at_limit[places] & (places != index)

        def distance(theta: Array) -> Array:
            return side * (scalars(theta)[index] - centre[index])

        def refit(walk: Walk) -> tuple[Point, Array, Array]:
            stiffness = STIFFNESS / jnp.minimum(walk.target, longest) ** 2
            anchor = walk.target + walk.slope / stiffness

            def spring(theta: Array) -> Array:
                return stiffness / 2 * (distance(theta) - anchor) ** 2

            start = walk.last.theta + (walk.target - walk.last.distance) * walk.heading
            start = jnp.where(is_released, walk.last.theta.clip(-NEAR_LIMIT, NEAR_LIMIT), start)
            search = under_spring(problem, region, mode, spring, layout.clip(start))
            theta, gain = search.best.theta, search.newton.step.gain
            point = Point(distance(theta), search.best.value - spring(theta) - floor, theta)
            is_sure = (search.outcome == SETTLED) | ((gain < 1e-6) & jnp.isfinite(point.drop))
            return point, stiffness * (anchor - distance(search.trial)), is_sure

        def advance(walk: Walk) -> Walk:
            point, slope, is_sure = refit(walk)
            # A point below the cut lies inside, even if its refit could have gone lower.
            is_inside = point.drop < cut
            inside = select(is_inside, point, walk.inside)
            outside = jnp.where(is_sure & ~is_inside, point.distance, walk.outside)
            root = jnp.sqrt(2 * jnp.maximum(point.drop, 0))
            newton = point.distance + (wanted - root) * root / slope
            most = jnp.minimum(GROWTH * inside.distance + 2 * unit, inside.distance + longest)
            is_sound = (
                is_sure & (slope * root > 0) & (newton > inside.distance) & (newton < outside)
            )
            beyond = jnp.where(is_sure | is_inside, outside, walk.target)
            target = jnp.where(is_sound, newton, (inside.distance + beyond) / 2)
            target = jnp.minimum(
                jnp.minimum(target, jnp.where(jnp.isinf(outside), most, np.inf)), edge
            )

            is_found = is_sure & (jnp.abs(root - wanted) < precision)
            is_closed = outside - inside.distance < precision**2 * inside.distance
            has_levelled = jnp.abs(point.drop - walk.inside.drop) < LEVEL_RISE * (cut - point.drop)
            has_levelled &= (point.distance > 8 * unit) & ~is_at_limit[index]
            is_open = (has_levelled | (point.distance > FARTHEST * unit)) & jnp.isinf(outside)
            is_open = is_inside & (is_open | (walk.target >= edge) & ~(newton < edge))
            is_higher = point.drop < -1e-3 - 1e3 * eps * jnp.abs(floor)
            # A jump over the cut comes from refits that lost their way, not from the profile.
            is_lost = is_higher | (is_closed & ~is_found & (inside.drop < 0.98 * cut))
            target = jnp.where(is_found & ~is_sound, point.distance, target)
            target = jnp.where(is_lost, np.nan, jnp.where(is_open, np.inf, target))

            last = select(is_sure, point, inside)
            since = select(is_inside, walk.inside, inside)
            heading = (last.theta - since.theta) / (last.distance - since.distance)
            heading = jnp.where(jnp.isfinite(heading).all(), heading, walk.heading / 2)
            expected = jnp.where(is_sound & (target == newton), slope, 0)
            is_done = is_found | is_closed | is_open | is_higher
            return Walk(inside, outside, last, heading, expected, target, is_done, walk.rounds + 1)

        zero = jnp.zeros_like(unit)
        is_there = (edge <= 0) | (side * position[index] == np.inf)
        first = jnp.where(is_there, np.inf, jnp.minimum(wanted * unit, edge))
        origin, heading = Point(zero, zero, best), side * headings[index]
        slope = jnp.where(first < edge, wanted / unit, 0)
        walk = Walk(origin, zero + np.inf, origin, heading, slope, first, is_there | ~is_sought, 0)
        walk = jax.lax.while_loop(lambda w: ~w.is_done & (w.rounds < MOST_ROUNDS), advance, walk)
        return jnp.where(walk.is_done, centre[index] + side * walk.target, np.nan)

    return seek
