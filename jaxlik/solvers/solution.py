"""What a solver hands back: the figures of a fit, as flat arrays."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.inputs import namespace
from jaxlik.linalg import matmul, one_at_a_time
from jaxlik.problem import Problem
from jaxlik.solvers.verdict import Verdict
from jaxlik.status import Cause, Status, is_ok

NEGLIGIBLE_SHRINKAGE = 1e-5  # standard errors, by a prior so wide that it leaves a value free


class Solution(NamedTuple):
    estimates: Array  # the free parameters' scalars, as reported
    stderr: Array  # NaN on a bound; infinite for those to blame for a failure
    loglik: Array
    value: Array  # what was minimised
    n_obs: Array
    dof: Array
    status: Array
    cause: Array
    steps: Array
    theta: Array
    root: Array  # of the covariance of θ, with a row of zeros for each coordinate that is held
    charts: Any


def standard_errors(problem: Problem, theta: Array, root: Array, held: Array) -> Array:
    """By the delta method."""

    def change(direction: Array) -> Array:
        return jax.jvp(problem.reported, (theta,), (direction,))[1]

    changes = jax.vmap(change, 1)(root)
    if theta.dtype == np.float32:  # whose range is too small for the square of an error
        largest = jax.lax.stop_gradient(jnp.abs(changes).max(axis=0))
        largest = jnp.where(largest > 0, largest, 1)
        stderr = largest * jnp.sqrt(jnp.sum((changes / largest[None, :]) ** 2, axis=0))
    else:
        stderr = jnp.sqrt(jnp.sum(changes**2, axis=0))
    indices = problem.layout.coordinate_indices  # a unit vector is never on a bound
    return jnp.where(held if len(indices) == len(held) else held[indices], np.nan, stderr)


@jax.jit
def conclude(
    problem: Problem, verdict: Verdict, steps: Array, constant: Any, is_valid: Any
) -> Solution:
    layout, (theta, value, root, count, status, cause, *_) = problem.layout, verdict
    scalars = problem.scalars_in(count)
    dof = scalars - int((~layout.of_noise).sum())
    is_pseudo: Any = False
    if verdict.loose is not None:
        (null, blur), jacobian = verdict.loose, jax.jacfwd(problem.reported)(theta)
        moved = matmul(jacobian, null)
        moved = jnp.where(jnp.abs(moved) > matmul(jnp.abs(jacobian), blur), moved, 0)
        if problem.is_ordinary:
            is_pseudo = status == Status.NOT_IDENTIFIABLE.value
            cause = jnp.where(is_pseudo, np.int32(Cause.PSEUDOINVERSE), cause)
            dof += is_pseudo * jnp.any(null != 0, axis=0).sum()
            theta = jnp.where(is_pseudo, _shortest(problem, theta, null, moved), theta)
    if verdict.deficiency is not None:
        is_pseudo = status == Status.NOT_IDENTIFIABLE.value
        cause = jnp.where(is_pseudo, np.int32(Cause.PSEUDOINVERSE), cause)
        dof += verdict.deficiency.null_dimension
    if problem.has_t_errors:
        inflated = jnp.where(dof > 0, jnp.sqrt(scalars / dof) * ~verdict.is_exact, np.nan)
        root *= jnp.where(layout.of_noise, 1, inflated)[:, None]
    else:
        root = jnp.where(verdict.is_exact, jnp.where(dof > 0, 0, np.nan).astype(root.dtype), root)

    stderr = standard_errors(problem, theta, root, verdict.held)
    stderr = jnp.where(
        (is_ok(status) | is_pseudo) & ~_is_penalized(problem, stderr), stderr, np.nan
    )
    if verdict.loose is not None:
        stderr = jnp.where(jnp.any(moved != 0, axis=1) & ~is_ok(status), np.inf, stderr)
    if verdict.deficiency is not None:
        stderr = jnp.where(verdict.deficiency.is_undetermined, np.inf, stderr)
        root = jnp.pad(root, ((0, 0), (len(root) - root.shape[1], 0)))

    for factor in (f for f in problem.factors if f.predictors[0].is_shape):
        names = factor.form.names[0]
        is_degenerate = factor.predictors[0].is_degenerate(layout.values(names, theta))
        is_degenerate |= verdict.cause == Cause.DEGENERATE.value
        status = jnp.where(is_degenerate, np.int32(Status.NOT_IDENTIFIABLE), status)
        cause = jnp.where(is_degenerate, np.int32(Cause.DEGENERATE), cause)
        blame = np.where(layout.as_reported(s.name in names for s in layout.slots), np.inf, np.nan)
        stderr = jnp.where(is_degenerate, blame.astype(stderr.dtype), stderr)

    limit = jnp.where(
        verdict.is_exact, problem.scales, verdict.limit * layout.of_noise * is_ok(status)
    )
    estimates = problem.reported(jnp.where(limit != 0, limit * np.inf, theta).astype(theta.dtype))
    loglik = jnp.where(verdict.is_exact, np.inf, constant - value - problem.log_prior(theta))
    is_bad_start = ~jnp.isfinite(value) & (steps == 0)
    cause = jnp.where(
        is_valid, jnp.where(is_bad_start, np.int32(Cause.BAD_START), cause), np.int32(Cause.NONE)
    )
    status = jnp.where(is_valid & ~is_bad_start, status, np.int32(Status.INVALID_INPUT))
    estimates, stderr, loglik = (
        jnp.where(is_valid, a, np.nan).astype(theta.dtype) for a in (estimates, stderr, loglik)
    )
    n_obs, dof = (jnp.nan_to_num(n, posinf=0).round().astype(int) for n in (count, dof))
    steps = jnp.asarray(steps, jnp.int32)
    return Solution(
        estimates,
        stderr,
        loglik,
        value,
        n_obs,
        dof,
        status,
        cause,
        steps,
        theta,
        root,
        problem.charts,
    )


def _is_penalized(problem: Problem, stderr: Array) -> Any:
    """The scalars under a Laplace prior, whose law has a mass at its breakpoint."""
    slopes = [
        jnp.broadcast_to(jnp.ravel(prior.kink[1]), (slot.reported_size,))
        if (prior := problem.priors.get(slot.name)) and prior.kink
        else np.zeros(slot.reported_size, stderr.dtype)
        for slot in problem.layout.slots
    ]
    if all(prior.kink is None for prior in problem.priors.values()):
        return np.False_
    return jnp.concatenate(slopes) * stderr > NEGLIGIBLE_SHRINKAGE


def _shortest(problem: Problem, theta: Array, null: Array, directions: Array) -> Array:
    """The θ with the same fitted values whose reported weights are shortest: w = Φ†y.

    `directions` are the `null` ones as reported.
    """
    of_model = ~problem.layout.of_noise
    lengths = jnp.linalg.norm(directions, axis=0)
    lengths = jnp.where(lengths > 0, lengths, 1)[None, :]
    shares = one_at_a_time(jnp.linalg.lstsq)(
        directions / lengths, jnp.where(of_model, problem.reported(theta), 0)
    )[0]
    return theta - matmul(null / lengths, shares)


def is_usable(solution: Solution) -> Any:
    return is_ok(solution.status) | (solution.cause == Cause.PSEUDOINVERSE.value)


def without_failures(solution: Solution) -> Solution:
    """NaN in place of the figures of a fit that failed, where nothing can be raised."""
    # Added, since `where` would give a gradient of zero, and a product NaN even when masked.
    is_sound = is_usable(solution)
    if isinstance(is_sound, np.ndarray) and is_sound.all():
        return solution
    poison = namespace(is_sound).where(is_sound, -0.0, np.nan).astype(solution.theta.dtype)
    hidden = {name: getattr(solution, name) for name in ("estimates", "loglik", "theta", "root")}
    return solution._replace(
        **{
            name: value + poison.reshape(poison.shape + (1,) * (value.ndim - poison.ndim))
            for name, value in hidden.items()
        }
    )
