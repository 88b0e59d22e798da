"""Gradients through a fit, by the implicit function theorem.

At the maximum the objective is stationary along every direction that keeps the coordinates on
their bounds and the rows on their kinks. Differentiating those conditions gives the change of θ.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core.primitives import stop_gradient_p
from jax.interpreters import ad

from jaxlik.control import is_traced
from jaxlik.factor import Kink
from jaxlik.kernels import Mode
from jaxlik.linalg import diagonal, epsilon, matmul, one_at_a_time, solving_root
from jaxlik.parameters import flatten
from jaxlik.problem import Problem
from jaxlik.screening import screened
from jaxlik.solvers.choice import Settings
from jaxlik.solvers.closed_form import with_centroids
from jaxlik.solvers.concomitant import compute_m_estimator_root, with_scale_references
from jaxlik.solvers.running import run
from jaxlik.solvers.solution import Solution, standard_errors
from jaxlik.status import Status, is_ok
from jaxlik.tracing import strong_zeros
from jaxlik.tracing.isolation import (
    add_nan_dependence,
    make_zeros_with_tangents,
    mask_tangents,
    stop_gradient_if,
)

FORWARD_SIZE = 32  # up to here, gradients are taken forwards, which also suits any loop

# `vmap` wraps the operands of `lax.cond` in `stop_gradient`, and in a custom JVP rule some of those
# are tangents. JAX defines no transpose for it; its value is the identity, and so is the transpose.
ad.primitive_transposes.setdefault(stop_gradient_p, lambda cotangent, _: [cotangent])


class Figures(NamedTuple):
    """The fields of a `Solution` that have derivatives."""

    theta: Array
    estimates: Array
    loglik: Array
    root: Array
    stderr: Array


def solve(problem: Problem, settings: Settings) -> Solution:
    if not is_traced(problem):
        return run(problem, settings)
    plain = jax.tree.map(lambda a: jax.lax.stop_gradient(a) if is_traced(a) else a, problem)
    solution = run(plain, settings)
    return solution._replace(**_figures(problem, solution)._asdict())


@dataclass(frozen=True)
class IsolatedQuery:
    """A function of `(problem, solution, *args)` whose failed batch elements can be masked."""

    function: Callable[..., Any]
    is_variable: tuple[bool, ...]  # for each leaf of the arguments: the caller may differentiate it

    def __call__(self, problem: Problem, solution: Solution, *args: Any, **settings: Any) -> Any:
        # A finite last iterate, as under `strict=False`, still has derivatives in new rows.
        is_failed = jnp.isnan(solution.theta).any()
        is_failed |= solution.status == Status.INVALID_INPUT.value
        leaves, structure = jax.tree.flatten((problem, solution, *args))
        leaves = [
            stop_gradient_if(is_failed, leaf) if is_variable else leaf
            for leaf, is_variable in zip(leaves, self.is_variable, strict=True)
        ]
        outputs = self.function(*jax.tree.unflatten(structure, leaves), **settings)
        # The other figures are left out, so that their derivatives are computed only if needed.
        inputs = make_zeros_with_tangents((problem, solution.theta, args))
        return add_nan_dependence(outputs, inputs, is_failed)


@jax.custom_jvp
def _figures(problem: Problem, solution: Solution) -> Figures:
    return Figures(*(jnp.asarray(getattr(solution, name)) for name in Figures._fields))


def _figures_jvp(primals: Any, tangents: Any) -> tuple[Figures, Figures]:
    figures = _figures(*primals)
    changes = enumerate(jax.tree.leaves(tangents[0]))
    moved = {i: change for i, change in changes if not isinstance(change, SymbolicZero)}
    return figures, _changes(primals[0], primals[1], figures, moved)


_figures.defjvp(_figures_jvp, symbolic_zeros=True)


@jax.jit
def _changes(given: Problem, solution: Solution, now: Figures, moved: dict[int, Array]) -> Figures:
    """The figures' changes, from those of some of the problem's leaves, by position."""
    is_failed = ~is_ok(solution.status)
    is_failed |= any(factor.form.kink is Kink.ELSEWHERE for factor in given.factors)
    changes, is_maximum = _solve_tangents(given, solution, now, mask_tangents(moved, is_failed))
    return add_nan_dependence(changes, moved, is_failed | ~is_maximum)


def _solve_tangents(
    given: Problem, solution: Solution, now: Figures, moved: dict[int, Array]
) -> tuple[Figures, Array]:
    """The figures' tangents, and whether the reduced Hessian is positive definite."""
    leaves, tree = jax.tree.flatten(given)
    inputs, zero = {i: leaves[i] for i in moved}, jnp.zeros_like(now.theta)
    frame = _frame(given, solution)
    is_held, is_free = (jnp.all(frame == 0, axis=1), jnp.any(frame != 0, axis=0))
    base = zero
    forward, backward = _differentiators(given)

    def at(z: Array, inputs: dict[int, Array]) -> tuple[Problem, Array]:
        """A coordinate on a bound moves with it."""
        problem = jax.tree.unflatten(tree, [inputs.get(i, leaf) for i, leaf in enumerate(leaves)])
        problem, theta = with_centroids(screened(problem)[0].charted(solution.charts)), now.theta
        for end in problem.layout.box() or ():
            theta = jnp.where(is_held & (theta == end), end, theta)
        return problem, theta + matmul(frame, z)

    def by_inputs(function: Callable[..., Any]) -> Any:
        return jax.jvp(lambda inputs: function(base, inputs), (inputs,), (moved,))

    def objective(z: Array, inputs: Any) -> Array:
        return Problem.value(*at(z, inputs))

    def gaps(z: Array, inputs: Any) -> Array:
        return _gaps(*at(z, inputs))[0]

    along, move, lagrangian = jnp.diag(is_free.astype(zero.dtype)), zero, objective
    if given.has_kinks:
        (gap, rounding), normals = _gaps(*at(zero, inputs)), forward(gaps)(zero, inputs)
        errors = jnp.linalg.norm(normals, axis=1)
        is_on = jnp.abs(gap) <= epsilon(zero) ** 0.4 * errors + rounding
        normals = jnp.where(is_on[:, None], normals, 0)
        inverse = one_at_a_time(partial(jnp.linalg.pinv, rtol=epsilon(zero) ** 0.5))(normals)
        # Just beside the kinks, so that rounding cannot put a row on one side here and the other
        # side there.
        base = matmul(inverse, jnp.where(is_on, epsilon(zero) ** 0.5 * errors + 4 * rounding, 0))
        forces = -matmul(backward(objective)(base, inputs), inverse)
        along -= matmul(inverse, normals)
        move = -matmul(inverse, jnp.where(is_on, by_inputs(gaps)[1], 0))

        def lagrangian(z: Array, inputs: Any) -> Array:
            return objective(z, inputs) + jnp.sum(jnp.where(is_on, forces * gaps(z, inputs), 0))

    hessian = forward(backward(lagrangian))(base, inputs)
    reduced = matmul(matmul(along, hessian), along) + jnp.diag(is_free.astype(zero.dtype)) - along
    root, signs = solving_root(reduced, is_free)
    pull = by_inputs(backward(lagrangian))[1] + matmul(hessian, move)
    move -= matmul(matmul(matmul(along, root), matmul(root.T, along)), pull)

    def loglik(z: Array, inputs: Any) -> Array:
        problem, theta = at(z, inputs)
        constant = 0 if problem.is_least_squares else problem.constant()
        value = problem.as_likelihood().value(theta)
        return (constant - value - problem.log_prior(theta)).astype(zero.dtype)

    def compute_estimates(z: Array, inputs: Any) -> tuple[Array, Array]:
        problem, theta = at(z, inputs)
        return theta, problem.reported(theta)

    def compute_errors(z: Array, inputs: Any) -> tuple[Array, Array]:
        problem, theta = at(z, inputs)
        root = _root(problem, theta, now.root)
        return root, standard_errors(problem, theta, root, jnp.zeros(len(theta), bool))

    theta, estimates = jax.jvp(compute_estimates, (zero, inputs), (move, moved))[1]
    # An exact fit's errors are 0 and its log-likelihood is infinite: neither has a derivative.
    is_exact = solution.status == Status.EXACT_FIT.value
    move, moved_inputs = mask_tangents((move, moved), is_exact)
    rise = jax.jvp(partial(loglik, base), (inputs,), (moved_inputs,))[1]
    rise += jnp.sum(backward(loglik)(base, inputs) * move)
    errors = jnp.zeros_like(now.root), jnp.zeros_like(now.stderr)
    if given.is_smooth:  # otherwise they depend on a bandwidth, which is discontinuous
        errors = jax.jvp(compute_errors, (zero, inputs), (move, moved_inputs))[1]
    rise = add_nan_dependence(rise, moved, is_exact)
    errors = add_nan_dependence(errors, moved, is_exact | (not given.is_smooth))
    return Figures(theta, estimates, rise, *errors), jnp.all(signs > 0)


def _frame(problem: Problem, solution: Solution) -> Array:
    """Directions of about one standard error, with none for a coordinate that is held."""
    is_inside = ~problem.layout.of_noise
    for end in problem.layout.box() or ():
        is_inside &= solution.theta != end
    is_exact = solution.status == Status.EXACT_FIT.value
    return jnp.where(is_exact, jnp.diag(is_inside).astype(solution.root.dtype), solution.root)


def _differentiators(problem: Problem) -> tuple[Any, Any]:
    """For a Jacobian and for a gradient, each in a mode that the models allow."""
    primitives = {name for f in problem.factors for p in f.predictors for name in p.primitives}
    is_reverse_only = "custom_vjp_call" in primitives
    is_large = problem.layout.size > FORWARD_SIZE and "while" not in primitives
    jacobian = jax.jacrev if is_reverse_only else jax.jacfwd
    gradient = jax.grad if is_reverse_only or is_large else jax.jacfwd
    return lambda f: strong_zeros(jacobian(f)), lambda f: strong_zeros(gradient(f))


def _gaps(problem: Problem, theta: Array) -> tuple[Array, Array]:
    """The distance from each kink, and its rounding; negative for a row that does not count."""
    gaps, sizes = [], []
    for factor in (f for f in problem.factors if f.form.kink is Kink.AT_MU):
        block = factor.rows
        gaps.append(block.y - factor.channels(problem.layout, theta, block)[0])
        sizes.append(jnp.where(block.weigh(1) > 0, jnp.abs(block.y), -np.inf))
    for name, prior in problem.priors.items():
        if prior.kink is not None:
            values = jax.tree.leaves(problem.named(theta)[name])
            gaps.append(flatten([value - prior.kink[0] for value in values]).astype(theta.dtype))
            sizes.append(jnp.abs(flatten(values)))
    return jnp.concatenate(gaps), 64 * epsilon(theta) * jnp.concatenate(sizes)


def _root(problem: Problem, theta: Array, root: Array) -> Array:
    """The root of the covariance, to first order in the change of the information."""
    if problem.has_m_estimator:
        inner, _ = compute_m_estimator_root(with_scale_references(problem, theta), theta, root)
        covariance = matmul(inner, inner.T)
        return root + matmul(root, covariance - jax.lax.stop_gradient(covariance)) / 2
    has_bend = not (problem.is_linear or problem.has_classic_errors)
    matrix = problem.evaluate(theta, Mode(has_bend, repair=True, joint=True, frame=root)).hessian
    if problem.has_classic_errors:
        of_noise = problem.layout.of_noise
        matrix = jnp.where(np.equal.outer(of_noise, of_noise), matrix, 0)
    before = jax.lax.stop_gradient(matrix)
    own = diagonal(before)[:, None]
    return root - matmul(root, (matrix - before) / jnp.where(own > 0, 2 * own, 1))
