"""Many rows on the host: a Python loop over compiled passes, begun from a fit to a sample."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import fetched, is_transformed
from jaxlik.derivatives import jacobian
from jaxlik.linalg import gram, matmul, solving_root
from jaxlik.problem import Problem
from jaxlik.rows import STREAMED_ROWS, Block, Stream
from jaxlik.screening import spanned
from jaxlik.solvers.choice import (
    Settings,
    build_solution,
    carefully,
    directly,
    method_of,
    needs_care,
    quick,
)
from jaxlik.solvers.solution import Solution
from jaxlik.status import Cause, Status

PILOT_ROWS = 4096


def is_streamable(problem: Problem) -> bool:
    """Whether the rows are many, independent, and on the host."""
    factor = problem.factors[0]
    has_kinked_prior = any(prior.kink is not None for prior in problem.priors.values())
    return (
        len(problem.factors) == 1
        and factor.is_rowwise
        and factor.form.is_screened
        and not has_kinked_prior
        and all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(factor.rows))
        and factor.rows.is_long
        and not is_transformed()
    )


def streamed(problem: Problem) -> Problem:
    factor = spanned(problem.factors[0], np)
    return replace(problem, factors=(factor,)).with_rows(
        [Stream(factor.rows, problem.layout.size, problem.layout.dtype)]
    )


def in_passes(problem: Problem, settings: Settings) -> Solution:
    problem = streamed(problem)
    factor = problem.factors[0]
    # An exact method needs little from its start.
    fewest = PILOT_ROWS if method_of(problem) == "newton" else PILOT_ROWS // 4
    sample = factor.rows.sample(max(fewest, min(STREAMED_ROWS, 16 * problem.layout.size)))
    pilot, start = fetched(quick(problem.with_rows([sample]), settings))
    if pilot.status == Status.INVALID_INPUT and pilot.cause != Cause.BAD_START:
        return pilot
    problem = problem.charted(pilot.charts)
    theta = pilot.theta if _is_telling(problem, sample, pilot) else start
    budget = min(settings.quick_steps, settings.max_steps)
    problem, verdict, steps = directly(problem, theta, budget)
    solution = fetched(build_solution(problem, verdict, steps, True))
    if needs_care(solution, settings):
        solution = carefully(problem, solution, start, settings)
    return solution


def _is_telling(problem: Problem, sample: Block, pilot: Solution) -> bool:
    """Whether a sample's fit is a safe start. It may have missed a narrow feature of a curve."""
    if method_of(problem) != "newton":
        return bool(np.isfinite(np.asarray(pilot.theta)).all())
    if pilot.status != Status.CONVERGED:
        return False
    return problem.is_linear or bool(_largest_leverage(problem.with_rows([sample]), pilot) < 0.1)


@jax.jit
def _largest_leverage(problem: Problem, solution: Solution) -> Array:
    factor = problem.factors[0]
    _, columns = jacobian(factor, 0, problem.layout, solution.theta, factor.rows, repair=False)
    return jnp.max(jnp.sum(matmul(solving_root(gram(columns))[0].T, columns) ** 2, axis=0))
