"""Searches, each ending in a verdict: by Newton's steps, or by a user's optimiser."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import when
from jaxlik.kernels import Mode
from jaxlik.problem import Problem
from jaxlik.rows import Block, Stream
from jaxlik.solvers.follow import follow
from jaxlik.solvers.kinked import region_of
from jaxlik.solvers.quasi_newton import onto_kink
from jaxlik.solvers.region import Region
from jaxlik.solvers.restarts import at_other_scales
from jaxlik.solvers.search import SETTLED, Plan, descend
from jaxlik.solvers.size_limits import is_beyond_dense_limit
from jaxlik.solvers.verdict import Stop, Verdict, verify
from jaxlik.status import Cause, is_ok

QUICK_STEPS, CONE_STEPS = 100, 20_000
TIP = 1e-4  # of the mean distance
HASTE = 2e-5  # the gain per row that one Newton step takes below the tolerance
VERIFIED_PARAMETERS = 2000  # beyond this, a user's optimiser is not checked against the Hessian


def steps_for(problem: Problem, usual: Any) -> Any:
    return CONE_STEPS if problem.has_cones else usual


def by_newton(problem: Problem, theta: Array, steps: Any, enough: float) -> tuple[Verdict, Any]:
    rows = problem.factors[0].rows
    if problem.is_smooth and isinstance(rows, Stream):
        # With this many rows convergence is all but quadratic, so the pass that verifies can be
        # the last step too.
        verdict, taken = _searched(problem, theta, steps, HASTE * rows.rows.counted())
        if is_ok(verdict.status):
            return verdict, taken
        theta = verdict.theta
    enough *= problem.is_smooth
    search = partial(_searched, problem, steps=steps, enough=enough, slack=enough / 10)
    return at_other_scales(problem, theta, search)


def _searched(
    problem: Problem, theta: Array, steps: Any, enough: Any = 0.0, slack: float = 0.0
) -> tuple[Verdict, Array]:
    region = region_of(problem)
    plan = Plan(steps, enough=enough, is_patient=problem.has_cones)
    search = descend(lambda theta: problem.evaluate(theta, Mode()), region, theta, plan)
    stop = Stop(search.best, search.newton.step, search.outcome, search.limit, slack=slack)
    verdict = verify(problem, region, stop)
    if problem.has_cones and isinstance(problem.factors[0].rows, Block):
        verdict = _off_the_tip(problem, region, verdict)
    return verdict, search.steps


def _off_the_tip(problem: Problem, region: Region, verdict: Verdict) -> Verdict:
    """Steps shrink to nothing near a cone's tip, even one that the maximum lies beyond."""
    factor = problem.factors[0]
    distance = jnp.abs(factor.channels(problem.layout, verdict.theta, factor.rows)[0])

    def again(verdict: Verdict) -> Verdict:
        theta, _ = onto_kink(problem, verdict.theta, verdict.root)
        return verify(problem, region, Stop.at(theta, SETTLED))

    return when(is_ok(verdict.status) & (distance.min() < TIP * distance.mean()), again, verdict)


def by_optimizer(
    problem: Problem, start: Array, optimizer: Any, max_steps: Any
) -> tuple[Verdict, Array]:
    """The optimiser's best point. If that is all but the maximum, Newton's steps finish it."""
    theta, steps, progress = follow(problem, optimizer, start, max_steps)
    count = jnp.asarray(sum(factor.rows.counted() for factor in problem.factors), theta.dtype)
    value = problem.value(theta) + (problem.constant() if problem.is_least_squares else 0)
    cause = jnp.where(steps >= max_steps, np.int32(Cause.OUT_OF_STEPS), np.int32(Cause.STALLED))
    unfinished = Verdict.failed(theta)._replace(value=value, count=count, cause=cause, loose=None)
    if is_beyond_dense_limit(problem):  # one column of zeros, which `run` broadcasts
        unfinished = unfinished._replace(root=unfinished.root[:, :1])
    if problem.layout.size > VERIFIED_PARAMETERS:
        return unfinished._replace(cause=np.int32(Cause.UNVERIFIED)), steps
    verdict, _ = _searched(problem, theta, QUICK_STEPS)
    # Half a unit is one standard error. Exact data have no such unit: the scale only shrinks.
    is_near = (value - verdict.value <= 0.5 + 1e-3 * count) | (verdict.is_exact & (progress > 5))
    cause = jnp.where(is_near, verdict.cause, np.int32(Cause.UNFINISHED))
    cause = jnp.where(~is_near & (steps >= max_steps), np.int32(Cause.OUT_OF_STEPS), cause)
    found = jax.tree.map(lambda a, b: jnp.where(is_near, a, b), verdict, unfinished)
    return found._replace(cause=cause), steps
