"""The check that fits were made to the same observations."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import is_traced
from jaxlik.inference.fitted import prepared
from jaxlik.problem import Problem
from jaxlik.result import Fit
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError


def _responses(problem: Problem, solution: Solution) -> list[Array]:
    """For each term, a row of values per observation, with its count first."""
    found = []
    for factor in prepared(problem, solution).factors:
        block, model = factor.rows, factor.predictors[0]
        values = [block.y + model.level]
        if model.is_shape or not factor.form.has_noise:
            own = [a for a in jax.tree.leaves(block.x[0]) if a.shape[:1] == (len(block),)]
            own = jax.tree.leaves(block.x[0]) if model.is_summed else own
            values = [a.reshape(len(block), -1).sum(axis=1) for a in own] or [0 * block.y]
        found.append(jnp.stack([block.weigh(jnp.ones_like(block.y)), sum(values)], axis=-1))
    return found


def check_same_rows(fits: list[Fit]) -> None:
    terms = [fit._checked()._ask(_responses) for fit in fits]
    if is_traced(terms):
        return
    rows = [np.concatenate(own, axis=-2) for own in terms]
    first, *others = (own[own[..., 0] > 0] for own in rows)
    for other in others:
        slack = 8 * max(np.finfo(own.dtype).eps for own in (first, other))
        if first.shape != other.shape or not np.allclose(first, other, slack, 0, equal_nan=True):
            raise InputError(
                "The fits were made on different rows, so their likelihoods cannot be compared. "
                "Fit the same y, in the same units and order, with the same rows left out."
            )
