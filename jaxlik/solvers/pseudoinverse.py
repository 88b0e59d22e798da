"""Linear least squares of any rank, by the singular value decomposition of the design matrix.

For n rows and p columns it costs O(n·p·min(n, p)), where the normal equations cost O(p³). The
method is the truncated SVD of Golub and Van Loan, Matrix Computations, section 5.5.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik import kernels
from jaxlik.kernels import Sums
from jaxlik.linalg import LOST, epsilon, matmul, one_at_a_time
from jaxlik.problem import Problem
from jaxlik.rows import Block
from jaxlik.solvers.closed_form import build_least_squares_verdict
from jaxlik.solvers.collinearity import compute_column_rounding
from jaxlik.solvers.verdict import RankDeficiency, Verdict

# From this many parameters one SVD is faster than the general fallback's repeated factorisations.
MIN_FALLBACK_SIZE = 64
# Random null vectors. A parameter that takes part in the null space is almost surely in each.
PROBE_COUNT = 4
# A null vector's entry is significant if it exceeds its rounding error by this factor.
SIGNIFICANCE = 4


class TruncatedSvd(NamedTuple):
    """design / scale = left · diag(values) · rightᵀ, for k = min(n, p)."""

    scale: Array  # (p,): the rounding error of each column, so that a value below 1 is noise
    left: Array  # (n, k)
    values: Array  # (k,), descending
    right: Array  # (p, k)

    @property
    def is_kept(self) -> Array:
        return self.values > 1

    @property
    def covariance_factor(self) -> Array:
        """(p, k): F such that F·Fᵀ is a generalised inverse of designᵀ·design."""
        inverse_values = jnp.where(self.is_kept, 1 / self.values, 0)
        return self.right * inverse_values[None, :] / self.scale[:, None]

    def solve(self, residual: Array) -> Array:
        return matmul(self.covariance_factor, matmul(residual, self.left))


def is_underdetermined(problem: Problem) -> bool:
    """Whether it is ordinary least squares with more columns than rows, padding included."""
    column_count = int((~problem.layout.of_noise).sum())
    return problem.is_ordinary and column_count > len(problem.factors[0].rows)


def prefers_svd_fallback(problem: Problem) -> bool:
    """Whether the SVD should take over if the normal equations are ill-conditioned."""
    is_in_memory = isinstance(problem.factors[0].rows, Block)
    return problem.is_ordinary and is_in_memory and problem.layout.size >= MIN_FALLBACK_SIZE


def solve_by_svd(problem: Problem) -> Verdict:
    """w = Φ†y. The verdict's covariance factor has min(n, p) columns for the model."""
    factor, layout = problem.factors[0], problem.layout
    block, theta = factor.rows, jnp.zeros(layout.size, layout.dtype)
    mu, columns = kernels.jacobian(factor, 0, layout, theta, block, repair=False)
    row_scale = jnp.sqrt(factor.row_weights)
    design, target = columns.T * row_scale[:, None], (block.y - mu) * row_scale
    noise_count = layout.size - len(columns)

    lengths = jnp.linalg.norm(design, axis=0)
    rounding = compute_column_rounding(problem, jnp.pad(lengths, (0, noise_count)))[: len(columns)]
    scale = jnp.where(rounding > 0, rounding, 1)
    decompose = one_at_a_time(partial(jnp.linalg.svd, full_matrices=False))
    left, values, right = decompose(design / scale[None, :])
    svd = TruncatedSvd(scale, left, values, right.T)
    null_dimension = len(columns) - svd.is_kept.sum()

    weights = svd.solve(target)
    weights = jnp.where(null_dimension > 0, _minimize_norm(problem, svd, weights, lengths), weights)
    weights += svd.solve(target - matmul(design, weights))  # one step of iterative refinement
    squares = jnp.sum((target - matmul(design, weights)) ** 2)
    size = jnp.sum((block.y * row_scale) ** 2) + jnp.sum((lengths * weights) ** 2)
    count = jnp.asarray(block.counted(), layout.dtype)
    verdict = build_least_squares_verdict(
        problem,
        jnp.pad(weights, (0, noise_count)),
        Sums(None, None, None, None, None, count, squares, size, size),
        jnp.pad(svd.covariance_factor, (0, noise_count)),
        null_dimension == 0,
    )
    is_undetermined = _find_undetermined(problem, svd, design, lengths) & (null_dimension > 0)
    return verdict._replace(deficiency=RankDeficiency(null_dimension, is_undetermined))


def _minimize_norm(problem: Problem, svd: TruncatedSvd, weights: Array, lengths: Array) -> Array:
    """The coordinates with the same fitted values whose reported weights have the least norm."""
    predictor = problem.factors[0].predictors[0]
    origin, pull_back = jax.vjp(predictor.to_coordinates, jnp.zeros_like(weights))  # type: ignore[attr-defined]
    constraints = svd.right * svd.scale[:, None]  # (p, k): the fitted values depend on these alone
    (reported_constraints,) = jax.vmap(pull_back, 1, 1)(constraints)
    # The kept columns come first, so the others do not affect their part of the QR factorisation.
    basis, triangle = one_at_a_time(jnp.linalg.qr)(reported_constraints)
    substitute = one_at_a_time(partial(jax.scipy.linalg.solve_triangular, trans="T"))
    coefficients = substitute(triangle, matmul(weights - origin, constraints))
    reported = matmul(basis, jnp.where(svd.is_kept, coefficients, 0))
    shortest = predictor.to_coordinates(reported)  # type: ignore[attr-defined]
    # High powers of x can make the terms of the prediction cancel. Its accuracy has priority.
    growth = jnp.linalg.norm(lengths * shortest) / jnp.linalg.norm(lengths * weights)
    return jnp.where(growth < epsilon(weights) ** -0.5, shortest, weights)


def _find_undetermined(problem: Problem, svd: TruncatedSvd, design: Array, lengths: Array) -> Array:
    """For each reported scalar, whether it changes along the null space."""
    layout, column_count = problem.layout, len(svd.scale)
    shape = column_count, PROBE_COUNT
    probes = jnp.asarray(np.random.default_rng(0).normal(size=shape), layout.dtype)
    row_space = jnp.where(svd.is_kept[None, :], svd.right, 0)
    for _ in range(2):  # the second projection removes the rounding error of the first
        probes -= matmul(row_space, matmul(row_space.T, probes))
    probes /= svd.scale[:, None]

    def report(directions: Array) -> Array:
        _, push_forward = jax.linearize(problem.reported, jnp.zeros(layout.size, layout.dtype))
        padded = jnp.pad(directions, ((0, layout.size - column_count), (0, 0)))
        return jax.vmap(push_forward, 1, 1)(padded)

    # A probe changes the fitted values by this much, and so a determined parameter by at most
    # this many of its standard errors.
    leakage = jnp.linalg.norm(matmul(design, probes), axis=0)
    leakage += LOST * epsilon(design) * jnp.linalg.norm(lengths[:, None] * probes, axis=0)
    errors = jnp.linalg.norm(report(svd.covariance_factor), axis=1)
    threshold = SIGNIFICANCE * errors[:, None] * leakage[None, :]
    return jnp.any(jnp.abs(report(probes)) > threshold, axis=1)
