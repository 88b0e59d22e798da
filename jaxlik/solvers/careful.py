"""What is tried when the quick route did not end on a verified maximum.

It is compiled only when needed. Derivatives are repaired, the search is finished in coordinates
that whiten the curvature, and a nonlinear model is started again more cautiously.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import Value, loop, select, when
from jaxlik.kernels import Mode
from jaxlik.linalg import LOST, diagonal, epsilon, inverse_root, matmul
from jaxlik.problem import Local, Problem
from jaxlik.solvers.collinearity import compute_column_rounding
from jaxlik.solvers.kinked import region_of
from jaxlik.solvers.quasi_newton import onto_kink
from jaxlik.solvers.region import Region, Step
from jaxlik.solvers.search import SETTLED, STALLED, Plan, descend, tolerance
from jaxlik.solvers.verdict import Loose, Stop, Verdict, verify
from jaxlik.status import Cause, Status, is_ok

WHITENING_PASSES = 3  # each resolves another factor of 10⁶ in the Jacobian's condition number
SIGNIFICANT = 1e-4  # a parameter's share in a direction, below which it takes no part
CANCELLED = 1e-7  # a sum this much smaller than its terms is zero

# The attempts: (damping, relative, nudge, goes on from the best point so far). The nudge takes a
# start off a saddle, or off a point where some derivatives vanish.
ATTEMPTS = np.array([[0, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 0], [100, 0, 0, 0], [0, 0, 0, 1]])


class Whitened(NamedTuple):
    frame: Value
    local: Local  # in that frame
    lengths: Value  # of the Jacobian's columns
    null: Any  # a `Loose`: the directions in which the objective has no curvature


class Round(NamedTuple):
    """An attempt has two: a search in θ, and one in the whitened frame where that ended."""

    index: Value  # type: ignore[assignment]
    steps: Value
    last: Verdict
    best: Verdict
    frame: Value
    lengths: Value
    is_done: Value


def whiten(
    problem: Problem, theta: Array, region: Region, limit: Array, is_on_kink: Any
) -> tuple[Whitened, Array]:
    """A frame in which the curvature is the identity, by repeated Cholesky-QR; and what is held."""
    size = len(theta)

    def again(state: Any) -> Any:
        passes, now, held, is_null = state
        at = jnp.asarray(theta)
        if problem.is_ordinary:  # the search may have fitted a dependent column's rounding
            is_undone = is_null & (passes == WHITENING_PASSES - 1)
            at -= matmul(now.frame, jnp.where(is_undone, theta / diagonal(now.frame), 0))
        local = problem.evaluate(at, Mode(repair=True, frame=now.frame))
        return passes + 1, *_whiter(
            problem,
            passes == 0,
            now,
            local,
            held,
            region.plain(),
            is_on_kink | (not region.is_smooth),
        )

    start = Whitened(
        jnp.eye(size, dtype=theta.dtype), Local.nowhere(theta), np.zeros(size, theta.dtype), None
    )
    state = 0, start, limit != 0, np.zeros(size, bool)
    _, found, held, is_null = loop(lambda state: state[0] < WHITENING_PASSES, again, state)
    return _without_null(found, is_null, held), held


@jax.jit
def _whiter(
    problem: Problem,
    is_first: Any,
    now: Whitened,
    local: Local,
    held: Array,
    region: Region,
    is_kinked: Any,
) -> Any:
    eps, own = epsilon(local.theta), jnp.abs(diagonal(local.curvature))
    lengths = jnp.where(is_first, jnp.sqrt(own), now.lengths)
    held |= (
        is_first & (own > 0) & region.pressed(local.theta, jnp.where(is_kinked, 0, local.gradient))
    )
    # A column is dependent if what is left of it is the rounding of those that were taken off.
    column_rounding = compute_column_rounding(problem, lengths)
    rounding = jnp.sum((column_rounding[:, None] * now.frame) ** 2, axis=0)
    floor = jnp.where(held, np.inf, jnp.maximum(1e3 * eps * own, rounding))
    root, pivots = inverse_root(local.curvature, floor)
    root = jnp.where(held[None, :], 0, root)
    local = local._replace(
        gradient=matmul(local.gradient, root),
        curvature=matmul(matmul(root.T, local.curvature), root),
    )
    whiter = Whitened(matmul(now.frame, root), local, lengths, now.null)
    return whiter, held, ~held & (jnp.abs(pivots) <= floor)


@jax.jit
def _without_null(found: Whitened, is_null: Array, held: Array) -> Whitened:
    kept = ~is_null & ~held
    local = found.local._replace(
        gradient=jnp.where(kept, found.local.gradient, 0),
        curvature=jnp.where(kept[:, None] & kept[None, :], found.local.curvature, 0),
    )
    frame, null = (jnp.where(columns[None, :], found.frame, 0) for columns in (kept, is_null))
    # What is left of a dependent column is rounding, of which as much was taken for the others.
    left = jnp.sqrt(jnp.abs(diagonal(found.local.curvature))) * is_null
    left += LOST * epsilon(left) * matmul(found.lengths, jnp.abs(null))
    blur = 4 * jnp.linalg.norm(frame, axis=1)[:, None] * left[None, :]
    return Whitened(frame, local, found.lengths, Loose(null, blur))


def recover(
    problem: Problem, start: Array, theta: Array, budget: Any, per_round: Any
) -> tuple[Verdict, Array]:
    """The best verdict of several attempts, the first from θ; and the steps that they took."""
    base = region_of(problem)
    attempts = 1 if problem.is_linear and base.box is None else len(ATTEMPTS)

    def one_round(state: Round) -> Round:
        begin, region, plan = _prepared(state, base.plain(), start, budget, per_round)
        region = replace(base, free=region.free, frame=region.frame, is_whitened=region.is_whitened)

        def evaluate(theta: Array) -> Local:
            local = problem.evaluate(theta, Mode(bend=has_bend, repair=True, frame=region.frame))
            if not has_bend:
                return local
            return local._replace(
                curvature=jnp.where(region.is_whitened, local.hessian, local.curvature), bend=None
            )

        search = descend(evaluate, region, begin, plan)
        limit = jnp.where(region.is_whitened, state.last.limit, search.limit)
        end = jnp.where(search.outcome == SETTLED, search.trial, search.best.theta)
        end = search.best.theta if is_smooth else end
        is_on_kink: Value = np.False_
        if problem.may_hide_kinks:
            end, is_on_kink = when(
                region.is_whitened & (search.outcome == STALLED) & jnp.isfinite(search.best.value),
                lambda found: onto_kink(problem, found[0], region.frame),
                (end, is_on_kink),
            )
        found, held = whiten(problem, end, base, limit, is_on_kink)
        region = replace(
            base, free=jnp.any(found.frame != 0, axis=0), frame=found.frame, is_whitened=np.True_
        )
        stop = _stop(region.plain(), found.local, search.outcome, limit, is_on_kink, is_smooth)
        stop = stop._replace(lengths=found.lengths)
        verdict = _diagnosed(
            verify(problem, region, stop, repair=True), found, stop, held, search.best.value
        )
        return _after(state, verdict, found, search.steps, attempts, budget)

    is_smooth = base.is_smooth and not problem.has_rough_noise
    has_bend = is_smooth and not problem.is_linear
    nothing, none = Verdict.failed(theta), np.int32(0)
    first = Round(none, none, nothing, nothing, nothing.root, nothing.limit, np.False_)
    end = loop(lambda state: ~state.is_done, one_round, first)
    return end.best, end.steps


@partial(jax.jit, static_argnums=5)
def _stop(
    region: Region, local: Local, outcome: Array, limit: Array, is_on_kink: Array, is_smooth: bool
) -> Stop:
    """Whitened, a step may show that a search which seemed to stall had in fact arrived."""
    step = Step(jnp.zeros_like(limit), jnp.zeros_like(local.value), jnp.asarray(True))
    is_near = is_on_kink
    if is_smooth:
        step = select(is_on_kink, step, region.step(local, local.curvature))
        is_near |= step.gain <= 10 * tolerance(local) + jnp.where(jnp.any(limit != 0), 1e-3, 0)
    return Stop(local, step, jnp.where(is_near, SETTLED, outcome), limit, is_on_kink)


@jax.jit
def _prepared(
    state: Round, region: Region, start: Array, budget: Any, per_round: Any
) -> tuple[Array, Region, Plan]:
    is_polish = state.index % 2 == 1
    damping, relative, nudge, goes_on = jnp.asarray(ATTEMPTS, start.dtype)[state.index // 2]
    # By one conditional standard error, but no more than a tenth of the value.
    size = jnp.fmin(1 / state.lengths, 0.1 * jnp.where(start == 0, 10, jnp.abs(start)))
    pattern = np.random.default_rng(0).uniform(0.5, 1, len(start)).astype(start.dtype)
    restart = region.moved(start, nudge * size * pattern)
    begin = jnp.where(is_polish, state.last.theta, jnp.where(goes_on, state.best.theta, restart))
    frame = jnp.where(is_polish, state.frame, jnp.eye(len(start), dtype=start.dtype))
    region = replace(region, free=jnp.any(frame != 0, axis=0), frame=frame, is_whitened=is_polish)
    steps = jnp.minimum(per_round, budget - state.steps)
    return begin, region, Plan(steps, jnp.where(is_polish, 0, damping), ~is_polish & (relative > 0))


@jax.jit
def _diagnosed(verdict: Verdict, found: Whitened, stop: Stop, held: Array, value: Array) -> Verdict:
    """The verdict with what the whitening held or left out, and the directions to blame."""
    has_null = jnp.any(found.null.directions != 0)
    is_runaway = verdict.status == Status.NO_MAXIMUM.value
    is_stuck = (verdict.status == Status.NOT_CONVERGED.value) & (
        verdict.cause != Cause.STALLED.value
    )
    status = jnp.where(
        jnp.any(held) & (verdict.status == Status.CONVERGED.value),
        np.int32(Status.AT_BOUND),
        verdict.status,
    )
    status = jnp.where(
        has_null & ~is_runaway & ~is_stuck, np.int32(Status.NOT_IDENTIFIABLE), status
    )
    running = jnp.where(jnp.any(stop.limit != 0), 0, matmul(found.frame, stop.step.move))
    weight = jnp.abs(running) * jnp.where(found.lengths > 0, found.lengths, np.inf)
    running = jnp.where(weight >= SIGNIFICANT * jnp.nanmax(weight), running, 0)
    # Where the whole Hessian is flat but the Jacobian is not, no one parameter can be blamed.
    is_unnamed = (status == Status.NOT_IDENTIFIABLE.value) & ~has_null
    others = jnp.where(
        is_runaway, running[:, None] + jnp.diag(stop.limit), np.eye(len(held), dtype=running.dtype)
    )
    loose = select(is_runaway | is_unnamed, Loose(others, CANCELLED * jnp.abs(others)), found.null)
    is_bad = ~jnp.isfinite(value)
    return verdict._replace(
        status=jnp.where(is_bad, np.int32(Status.NOT_CONVERGED), status),
        cause=jnp.where(status == verdict.status, verdict.cause, np.int32(Cause.NONE)),
        held=verdict.held | held,
        loose=loose,
        value=jnp.where(is_bad, np.inf, verdict.value),
    )


@jax.jit
def _after(
    state: Round, verdict: Verdict, found: Whitened, steps: Array, attempts: Any, budget: Any
) -> Round:
    def merit(one: Verdict) -> Array:
        """A verified maximum beats a failure that is only as high; a spike beats nothing."""
        value = jnp.where(one.cause == Cause.COLLAPSE.value, 1e30, one.value)
        return value - jnp.where(
            is_ok(one.status), 1e-3, jnp.where(one.status < Status.NOT_CONVERGED.value, 5e-4, 0)
        )

    is_better = (merit(verdict) < merit(state.best) - 1e-6) | (state.index == 0)
    best = select(is_better, verdict, state.best)
    is_diagnosed = verdict.status != Status.NOT_CONVERGED.value
    is_skipped = (state.index % 2 == 0) & (
        (is_diagnosed & (verdict.status != Status.NOT_IDENTIFIABLE.value))
        | ~jnp.isfinite(verdict.value)
    )
    index, steps = state.index + 1 + is_skipped, state.steps + steps
    # No other start can do better than an exact fit.
    is_done = is_ok(best.status) | best.is_exact | (index >= 2 * attempts) | (steps >= budget)
    return Round(index, steps, verdict, best, found.frame, found.lengths, is_done)
