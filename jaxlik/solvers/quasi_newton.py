"""The last resort, for a maximum on a kink whose place is not known, such as a model's own.

Newton's steps stall there. BFGS with a weak Wolfe line search learns the kink as a very large
curvature, and converges onto it (Lewis and Overton 2013).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import Value, loop, select
from jaxlik.linalg import epsilon, matmul, times
from jaxlik.problem import Problem

DECREASE, FLATTENING = 1e-4, 0.5  # Wolfe's two conditions
MOST_HALVINGS = 50
EVALUATIONS_PER_PARAMETER = 500
# In standard errors: how far off the second run starts, and how near it must come back.
NUDGE, AGREEMENT = 0.05, 0.5


class Run(NamedTuple):
    z: Value
    value: Value
    gradient: Value
    inverse: Value
    length: Value  # of the step being tried
    bracket: Value
    tries: Value
    evaluations: Value


def onto_kink(problem: Problem, theta: Array, frame: Array) -> tuple[Array, Array]:
    """The point reached in a whitened frame, and whether a second run confirms it as a kink."""
    size, layout = len(theta), problem.layout
    zeros, none = np.zeros(size, theta.dtype), np.int32(0)
    pattern = np.random.default_rng(0).choice([-NUDGE, NUDGE], size).astype(theta.dtype)

    def evaluate(z: Array) -> tuple[Array, Array]:
        trial = theta + times(frame, z)
        return _in_frame(*problem.value_and_gradient(layout.clip(trial)), trial, layout, frame)

    def run(state: Any) -> Any:
        runs, _, last = state
        one = np.ones((), theta.dtype)
        start = Run(
            last.z + jnp.where(runs > 0, pattern, 0), one * np.inf, zeros, np.diag(zeros + 1), one,
            np.array([0, np.inf], theta.dtype), none, none,
        )  # fmt: skip
        end = loop(_unfinished, lambda now: _advance(now, *evaluate(_trial(now))), start)
        return runs + 1, last, end

    blank = Run(
        zeros, zeros.sum(), zeros, np.diag(zeros), zeros.sum(), np.zeros(2, theta.dtype), none, none
    )
    _, first, second = loop(lambda state: state[0] < 2, run, (none, blank, blank))
    best = select(first.value <= second.value, first, second)
    slack = epsilon(theta) ** 0.5 * (1 + jnp.abs(best.value))
    agree = (jnp.abs(first.value - second.value) <= slack) & (
        jnp.linalg.norm(first.z - second.z) < AGREEMENT
    )
    # On a plateau the runs agree too, but there the gradient is gone.
    is_kink = jnp.linalg.norm(best.gradient) > 1e-4
    has_ended = best.evaluations < EVALUATIONS_PER_PARAMETER * size
    return layout.clip(theta + times(frame, best.z)), agree & is_kink & has_ended


@jax.jit
def _in_frame(value: Array, gradient: Array, trial: Array, layout: Any, frame: Array) -> Any:
    """Beyond a bound the objective rises in a straight line: one more kink."""
    excess, unit = trial - layout.clip(trial), jnp.linalg.norm(frame, axis=1)
    slope = jnp.where(excess == 0, 0, jnp.sign(excess) / unit)
    return value + jnp.sum(slope * excess), matmul(jnp.where(excess == 0, gradient, slope), frame)


@jax.jit
def _trial(run: Run) -> Array:
    return run.z - run.length * times(run.inverse, run.gradient)


def _unfinished(run: Run) -> Any:
    return (run.tries < MOST_HALVINGS) & (run.evaluations < EVALUATIONS_PER_PARAMETER * len(run.z))


@jax.jit
def _advance(run: Run, value: Array, gradient: Array) -> Run:
    step, change = _trial(run) - run.z, gradient - run.gradient
    slope, bent = jnp.sum(step * run.gradient), jnp.sum(step * change)
    is_first = run.evaluations == 0
    is_long = ~((value < run.value + DECREASE * slope) & jnp.isfinite(gradient).all())
    is_short = ~is_long & ~is_first & (jnp.sum(step * gradient) < FLATTENING * slope)

    turn = jnp.eye(len(step), dtype=step.dtype) - jnp.outer(step, change) / bent
    inverse = matmul(matmul(turn, run.inverse), turn.T) + jnp.outer(step, step) / bent
    inverse = jnp.where(bent > 0, inverse, run.inverse)
    unbracketed = np.array([0, np.inf], step.dtype)
    taken = Run(
        run.z + step,
        value,
        gradient,
        inverse,
        jnp.ones_like(value),
        unbracketed,
        0 * run.tries,
        run.evaluations,
    )

    bracket = jnp.where(jnp.stack([is_short, is_long]), run.length, run.bracket)
    length = jnp.where(jnp.isfinite(bracket[1]), bracket.mean(), 2 * run.length)
    retried = run._replace(length=length, bracket=bracket, tries=run.tries + 1)
    return select(is_long | is_short, retried, taken)._replace(evaluations=run.evaluations + 1)
