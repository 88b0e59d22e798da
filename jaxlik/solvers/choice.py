"""Which method solves a problem: the quick route, and the careful one if that fails."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import compiled, record, static
from jaxlik.models.plane import PlanePredictor
from jaxlik.problem import Problem
from jaxlik.screening import screened
from jaxlik.solvers import closed_form
from jaxlik.solvers.careful import recover
from jaxlik.solvers.concomitant import finish_m_estimators, search_in_rounds, with_scale_references
from jaxlik.solvers.iterative import QUICK_STEPS, by_newton, by_optimizer, steps_for
from jaxlik.solvers.pseudoinverse import is_underdetermined, prefers_svd_fallback, solve_by_svd
from jaxlik.solvers.size_limits import is_beyond_dense_limit
from jaxlik.solvers.solution import Solution, conclude
from jaxlik.solvers.starts import starting_point
from jaxlik.solvers.verdict import Verdict
from jaxlik.status import Cause, Status, is_ok

OPTIMIZER_STEPS = 20_000
ALL_STEPS = 100_000
CAREFUL_WORK = 2e7  # rows × parameters × steps, for each of the careful route's searches
TINY_VALUES = 1024  # rows × parameters


@record
class Settings:
    max_steps: Any
    quick_steps: Any = QUICK_STEPS
    enough: float = static(default=0.0)  # a gain that may be left, where digits are not needed
    optimizer: Any = static(default=None)
    is_unsharded: bool = static(default=False)  # the members of a batch are all on one device


def _kind(problem: Problem, *_: Any) -> str:
    values = sum(len(factor.rows) for factor in problem.factors) * problem.layout.size
    return "tiny" if values <= TINY_VALUES and jax.default_backend() == "cpu" else "usual"


def method_of(problem: Problem) -> str:
    layout, form, model = problem.layout, problem.factors[0].form, problem.factors[0].predictors[0]
    if problem.is_ordinary:
        return "least squares"
    is_flat = model.is_solved or (form.is_gaussian and isinstance(model, PlanePredictor))
    is_free = not (layout.bounds or problem.priors or set(form.names[0]) & set(layout.fixed))
    if is_flat and is_free and len(problem.factors) == 1 and not form.varied:
        return "principal axes"
    is_pinball = len(problem.factors) == 1 and form.costs and not problem.priors
    if is_pinball and problem.is_linear and not layout.of_noise.all():
        return "least deviations"
    return "newton"


def directly(
    problem: Problem, theta: Array, steps: Any, enough: float = 0.0
) -> tuple[Problem, Verdict, Any]:
    method = method_of(problem)
    if is_underdetermined(problem):
        return problem, solve_by_svd(problem), 0
    if method == "least squares":
        return problem, closed_form.least_squares(problem, theta), 0
    if method == "principal axes":
        return *closed_form.principal_axes(problem, theta), 0
    problem = closed_form.with_centroids(problem)
    if method == "least deviations":
        return problem, *closed_form.least_deviations(problem, theta)
    if any(factor.has_concomitant_scale(problem.layout) for factor in problem.factors):
        return search_in_rounds(problem, theta, partial(by_newton, steps=steps, enough=enough))
    return problem, *by_newton(problem, theta, steps, enough)


@partial(compiled, kind=_kind)
def quick(problem: Problem, settings: Settings) -> tuple[Solution, Array]:
    """The route that most fits end on, and the θ that it began at."""
    problem, is_valid = screened(problem)
    solves_itself = method_of(problem) in ("least squares", "principal axes")
    problem, start = starting_point(problem, solves_itself and settings.optimizer is None)
    problem = with_scale_references(problem, start)
    if settings.optimizer is None:
        problem = problem.tiled()
        budget = jnp.minimum(steps_for(problem, settings.quick_steps), settings.max_steps)
        problem, verdict, steps = directly(
            problem, start, jnp.where(is_valid, budget, 0), settings.enough
        )
    else:
        verdict, steps = by_optimizer(problem, start, settings.optimizer, settings.max_steps)
    return build_solution(problem, verdict, steps, is_valid), start


def build_solution(problem: Problem, verdict: Verdict, steps: Any, is_valid: Any) -> Solution:
    problem, verdict, constant = finish_m_estimators(problem, verdict)
    return conclude(problem, verdict, steps, constant, is_valid)


def needs_care(solution: Solution, settings: Settings) -> Any:
    has_steps = solution.steps < settings.max_steps
    is_invalid = (solution.status == Status.INVALID_INPUT.value) & (
        solution.cause != Cause.BAD_START.value
    )
    gave_up = (solution.cause == Cause.UNFINISHED.value) | (
        solution.cause == Cause.UNVERIFIED.value
    )
    gave_up |= solution.cause == Cause.DEGENERATE.value
    gave_up |= solution.cause == Cause.PSEUDOINVERSE.value
    return ~is_ok(solution.status) & ~is_invalid & ~gave_up & has_steps


def carefully(problem: Problem, solution: Solution, start: Array, settings: Settings) -> Solution:
    problem = problem.charted(solution.charts)
    if prefers_svd_fallback(problem):
        return conclude(problem, solve_by_svd(problem), solution.steps, problem.constant(), True)
    work = sum(len(factor.rows) for factor in problem.factors) * problem.layout.size
    per_round = int(np.clip(CAREFUL_WORK / work, 100, 10_000))
    theta = jnp.where(jnp.isfinite(solution.theta).all(), solution.theta, start)
    verdict, steps = recover(problem, start, theta, settings.max_steps - solution.steps, per_round)
    return build_solution(problem, verdict, solution.steps + steps, True)


@partial(compiled, kind=_kind)
def careful(problem: Problem, solution: Solution, start: Array, settings: Settings) -> Solution:
    is_solved = method_of(problem) == "principal axes" or is_underdetermined(problem)
    if (is_solved and settings.optimizer is None) or is_beyond_dense_limit(problem):
        return solution  # no search can do better, so none is compiled
    return carefully(screened(problem)[0], solution, start, settings)
