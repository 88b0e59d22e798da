"""The rows that a call would fit. Comparing them compiles nothing."""

import jax
from numpy.testing import assert_allclose

import jaxlik as jl
from jaxlik.assembly import assemble
from jaxlik.options import Options


def assemble_rows(model, x, y=None, **arguments):
    """The rows with the fixed parameters."""
    problem, _ = assemble({None: jl.Term(model, x, y, **arguments)}, Options())
    return problem.factors[0].rows, problem.layout.fixed


def assert_same_rows(actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12, strict=True), actual, expected)
