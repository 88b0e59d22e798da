"""The rounding error of a design's columns, below which a combination of them counts as zero."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.linalg import diagonal, epsilon
from jaxlik.models.weights import LinearPredictor
from jaxlik.problem import Problem


def compute_column_rounding(problem: Problem, lengths: Array) -> Array:
    """The norm of each Jacobian column's rounding error, given the norms of the columns."""
    rounding = epsilon(lengths) ** 0.75 * lengths  # of the arithmetic that orthogonalises them
    for predictor, positions, is_free in _find_linear_predictors(problem):
        stored = predictor.compute_storage_rounding(lengths[positions], is_free)
        rounding = rounding.at[positions].set(jnp.hypot(rounding[positions], stored))
    return rounding


def is_collinear_to_rounding(problem: Problem, curvature: Array, root: Array) -> Array | np.bool_:
    """Whether columns stored with few digits are dependent to within their rounding.

    Each column of `root` is a combination of the Jacobian's columns that has unit norm. With
    float64 columns the condition number of `curvature` decides alone, and nothing is compiled.
    """
    if all(predictor.epsilons is None for predictor, *_ in _find_linear_predictors(problem)):
        return np.False_
    rounding = compute_column_rounding(problem, jnp.sqrt(jnp.abs(diagonal(curvature))))
    return jnp.any(jnp.sum((rounding[:, None] * root) ** 2, axis=0) >= 1)


def _find_linear_predictors(
    problem: Problem,
) -> Iterator[tuple[LinearPredictor, np.ndarray, np.ndarray]]:
    """Those whose design is the user's columns: their positions in θ, and their free columns."""
    layout = problem.layout
    for factor in problem.factors:
        for predictor, names in zip(factor.predictors, factor.form.names, strict=True):
            if isinstance(predictor, LinearPredictor) and predictor.degree is None:
                sizes = [np.prod(shape, dtype=int) for shape in predictor.shapes]
                is_free = np.repeat([name in layout.places for name in names], sizes)
                yield predictor, layout.positions(names), is_free
