"""The covariance of the estimates, its other kinds, and what follows from it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxlik.bandwidth import bandwidths
from jaxlik.control import Value, is_traced
from jaxlik.inference.record import Record
from jaxlik.inputs import namespace
from jaxlik.kernels import Mode
from jaxlik.linalg import matmul, solving_root
from jaxlik.members import on_host
from jaxlik.noise import student_t
from jaxlik.noise.derived import quantile_of
from jaxlik.problem import Local, Problem
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError
from jaxlik.tracing import strong_zeros
from jaxlik.user_code import explained


def uses_t(fit: Record) -> bool:
    return fit._problem.has_t_errors and fit._errors is None


def has_estimated_noise(fit: Record) -> bool:
    """Whether the default errors of a smooth fit rest on estimates of the noise's parameters."""
    problem = fit._problem
    if fit._saved_terms is not None and not fit._saved_terms.allows_for_few_rows:
        return False
    is_plain = problem.has_noise and not (problem.has_rough_noise or problem.has_model_priors)
    return (
        fit._errors is None
        and is_plain
        and (problem.has_m_estimator or bool(problem.layout.of_noise.any()))
    )


def compute_scale_allowance(fit: Record) -> Value:
    """√(N / (N − p)), by which a fitted scale is too small, unless the errors have it."""
    figures = fit._figures
    if uses_t(fit) or fit._problem.has_m_estimator or not has_estimated_noise(fit):
        return np.ones(fit._shape, figures.stderr.dtype)
    xp, size = namespace(figures.dof), int((~fit._problem.layout.of_noise).sum())
    return xp.sqrt(1 + size / xp.maximum(figures.dof, 1)).astype(figures.stderr.dtype)


def get_model_degrees(fit: Record) -> Value:
    """The degrees of freedom of the model's errors, for each member; infinite for normal ones."""
    dof = fit._figures.dof
    if uses_t(fit) or has_estimated_noise(fit):
        return namespace(dof).where(dof > 0, dof, np.nan)
    return np.full(dof.shape, np.inf)


def get_scalar_degrees(fit: Record) -> Value:
    if fit._errors is not None and fit._errors.degrees is not None:
        return fit._errors.degrees.of_scalars
    of_noise = fit._problem.layout.as_reported(slot.of_noise for slot in fit._problem.layout.slots)
    degrees = get_model_degrees(fit)[..., None]
    return namespace(degrees).where(of_noise & (not uses_t(fit)), np.inf, degrees)


def check_level(level: Any) -> None:
    if np.ndim(level) or not (is_traced(level) or 0 < level < 1):
        raise InputError(f"level must be one number between 0 and 1, as 0.95 is; got {level}.")


def compute_t_quantile(degrees: Value, q: Value) -> Value:
    if is_traced((degrees, q)):
        return quantile_of(student_t)(q, 0.0, beta=1.0, df=degrees)
    return np.asarray(scipy.special.stdtrit(degrees, float(q)))


def critical_value(fit: Record, level: Any) -> Value:
    """The errors that a two-sided interval for the model reaches, for each member."""
    check_level(level)
    return compute_t_quantile(get_model_degrees(fit), (1 + level) / 2)


def changes(function: Callable[[Array], Any], problem: Problem, solution: Solution) -> Any:
    """`function(θ)`, and on a last axis its changes by independent standard errors."""
    primitives = {name for f in problem.factors for p in f.predictors for name in p.primitives}
    jacobian = jax.jacrev if "custom_vjp_call" in primitives else jax.jacfwd

    def moved(z: Array) -> Any:
        return function(solution.theta + matmul(solution.root, z))

    return function(solution.theta), strong_zeros(jacobian(moved))(jnp.zeros_like(solution.root[0]))


def reported_root(problem: Problem, solution: Solution) -> Array:
    return changes(problem.charted(solution.charts).reported, problem, solution)[1]


def covariance(problem: Problem, solution: Solution, *, scaled: bool) -> Array:
    stderr = solution.stderr[:, None]
    root = jnp.where(jnp.isfinite(stderr), reported_root(problem, solution), np.nan)
    root = root / stderr if scaled else root
    own = stderr / stderr if scaled else stderr**2
    return jnp.where(np.eye(len(root), dtype=bool), own, matmul(root, root.T))


def derived(fit: Record, f: Callable[[dict[str, Any]], Any]) -> tuple[Any, Any]:
    # One more direction shows what depends on a scalar that has no error; no two shares cancel.
    stderr = fit._figures.stderr
    unknown = jnp.where(jnp.isfinite(stderr), 0, jnp.exp(jnp.sin(jnp.indices(stderr.shape)[-1])))
    columns = jnp.concatenate(
        [unknown[..., None].astype(stderr.dtype), fit._ask(reported_root)], -1
    )
    params = jax.tree.map(jnp.asarray, fit._params)

    def of_all(params: Any) -> Any:
        return jax.tree.map(lambda value: jnp.asarray(value) * 1.0, f(params))

    for _ in fit._shape:
        of_all = jax.vmap(of_all)

    def change(column: Array) -> Any:
        return jax.jvp(of_all, (params,), (fit._by_name(column, jnp.zeros_like),))

    def error(moves: Array) -> Array:
        return jnp.where(moves[0] == 0, jnp.sqrt(jnp.sum(moves[1:] ** 2, axis=0)), np.nan)

    with explained("f"):
        value, moves = jax.vmap(strong_zeros(change), -1, (None, 0))(columns)
    return on_host((value, jax.tree.map(error, moves)))


def information(problem: Problem, theta: Array, frame: Array, scores: bool = False) -> Local:
    """The observed information in a frame; at a kink, its average over a bandwidth."""
    is_rough = problem.has_rough_noise
    mode = Mode(
        bend=not (problem.is_linear or is_rough),
        scores=scores,
        repair=True,
        joint=True,
        frame=frame,
        bandwidth=bandwidths(problem, theta) if is_rough else None,
    )
    return problem.evaluate(theta, mode)


def root_of_inverse(matrix: Array) -> Array:
    root, signs = solving_root(matrix)
    return jnp.where(jnp.any(signs < 0), np.nan, root)


def block_root(root: Array, block: np.ndarray) -> Array:
    """A square root of the covariance of these coordinates, among zeros for the others."""
    if not block.any():
        return jnp.zeros_like(root)
    triangle = jnp.linalg.qr(root[block].T, mode="r").T
    return jnp.zeros_like(root).at[np.ix_(block, block)].set(triangle)
