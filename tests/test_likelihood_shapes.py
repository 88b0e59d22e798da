"""A `Likelihood` returns one value per row, or one value for all rows."""

import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxlik as jl
from jaxlik.assembly import assemble
from jaxlik.options import Options

COLUMN, GRID = np.linspace(1, 2, 6), np.ones((6, 4))

# x, the values that the function returns, and whether those are a sum.
ACCEPTED = {
    "vector": (COLUMN, lambda x: x, False),
    "column": (COLUMN[:, None], lambda x: x, False),
    "matrix": (GRID, lambda x: x.sum(axis=1), False),
    "raveled image": (GRID, lambda x: x.ravel(), False),
    "grid of arrays": ({"u": GRID, "counts": GRID}, lambda x: x["u"] * x["counts"], False),
    "grid of vectors": (np.ones((6, 4, 2)), lambda x: x.sum(axis=-1), False),
    "bins": ({"edges": COLUMN, "counts": COLUMN[1:]}, lambda x: x["counts"], False),
    "closure": (None, lambda x: COLUMN, False),
    "one row": (COLUMN[:1], lambda x: x, False),
    "sum": (COLUMN, lambda x: x.sum(), True),
    "sum with keepdims": (GRID, lambda x: x.sum(keepdims=True), True),
    "sum of a closure": (None, lambda x: COLUMN.sum(), True),
}
REFUSED = {
    "broadcast": ({"x": COLUMN[:, None], "y": COLUMN}, lambda x: x["y"] - x["x"]),
    "components": (COLUMN, lambda x: x[:, None] * np.ones((1, 2))),
    "coordinates": (GRID, lambda x: x),
    "column sums": (GRID, lambda x: x.sum(axis=0)),
    "differences": (COLUMN, lambda x: x[1:] - x[:-1]),
}


def make_likelihood(get_values):
    return jl.Likelihood(lambda x, mean=0.0: norm.logpdf(get_values(x), mean))


@pytest.mark.parametrize("name", ACCEPTED)
def test_rows_and_sums_are_distinguished(name):
    x, get_values, is_summed = ACCEPTED[name]
    problem, _ = assemble({None: jl.Term(make_likelihood(get_values), x)}, Options())
    assert problem.factors[0].predictors[0].is_summed is is_summed


@pytest.mark.parametrize("name", REFUSED)
def test_other_shapes_are_refused(name):
    x, get_values = REFUSED[name]
    with pytest.raises(jl.InputError, match=r"one value per row.*shape"):
        jl.maximize_likelihood(make_likelihood(get_values), x)


def test_the_rule_applies_to_each_batch_element():
    with pytest.raises(jl.InputError, match=r"shape \(5,\) for x of shape \(6,\)"):
        jl.fit_batch(make_likelihood(lambda x: x[1:]), GRID.T)
