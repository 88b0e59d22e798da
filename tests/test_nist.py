"""NIST's certified regressions, with default options."""

import jax.numpy as jnp
import pytest

import jaxlik as jl
from benchmarks import nist

pytestmark = pytest.mark.optimized

if not nist.DATA.exists():
    pytest.skip("NIST's data are not beside the checkout", allow_module_level=True)


@pytest.mark.parametrize("problem", nist.load("linear"), ids=lambda p: p.name)
def test_linear_problems_reach_seven_digits(problem):
    is_polynomial = problem.intercept and problem.x.ndim == 1
    model = jl.Polynomial(problem.degree) if is_polynomial else jl.Linear(problem.intercept)
    fit = jl.maximize_likelihood(model, problem.x, problem.y)
    assert nist.digits(fit.w, problem.params) >= 7
    assert nist.digits(fit.stderr["w"], problem.stderr) >= 7


@pytest.mark.parametrize("name", ["Filip", "Wampler5"])
def test_raw_powers_in_a_design_matrix_reach_seven_digits(name):
    (problem,) = (p for p in nist.load("linear") if p.name == name)
    fit = jl.maximize_likelihood(jl.Linear(), problem.design()[:, 1:], problem.y)
    assert nist.digits(fit.w, problem.params) >= 7


@pytest.mark.parametrize("problem", nist.load("nonlinear"), ids=lambda p: p.name)
def test_nonlinear_problems_reach_six_digits_from_both_starts(problem):
    for start in problem.starts:
        fit = jl.maximize_likelihood(problem.function(jnp), problem.x, problem.y, start=start)
        assert nist.digits([fit.params[name] for name in problem.names], problem.params) >= 6
        if problem.name != "Lanczos1":  # its residuals are the rounding of its data
            assert nist.digits([fit.stderr[name] for name in problem.names], problem.stderr) >= 4
