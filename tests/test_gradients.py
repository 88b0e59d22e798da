"""`jax.grad` through a fit, against central differences."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlik as jl
from jaxlik.tracing.isolation import add_nan_dependence, make_zeros_with_tangents, stop_gradient_if
from tests.common import START, curve, decay, fit, line

(X, Y), (_, STRAIGHT) = curve(df=3), line(df=3)
LINE, PUSH = jl.Polynomial(1), np.random.default_rng(1).normal(size=(3, 60))
POINTS = np.column_stack([X, PUSH[2], STRAIGHT])


def figures(result):
    return sum(jnp.sum(jnp.sin(value)) for value in result.params.values()) + result.loglik


def with_errors(result):
    return figures(result) + 100 * result.stderr["a"] + result.confidence_band(1.0)[1]


def bounded(t):
    options = {"start": START | {"c": 1.2}, "bounds": {"c": (1.1 + t, None)}, "sigma": 0.1 + t}
    return figures(fit(decay, X, Y, **options))


def lasso(t):
    prior = {"w": jl.prior.laplace(0, 0.01 + t)}
    result = fit(jl.Linear(), POINTS[:, :2], STRAIGHT + t * PUSH[0], prior=prior, sigma=0.2)
    return figures(result)


CASES = {
    "gaussian": lambda t: with_errors(fit(decay, X + t * PUSH[1], Y + t * PUSH[0], start=START)),
    "student_t": lambda t: figures(fit(LINE, X, STRAIGHT + t * PUSH[0], noise=jl.noise.student_t)),
    "laplace": lambda t: figures(
        fit(decay, X, Y + t * PUSH[0], noise=jl.noise.laplace, start=START)
    ),
    "bounded": bounded,
    "plane": lambda t: figures(fit(jl.Plane(), POINTS + t * PUSH.T)),
    "lasso": lasso,
}


@pytest.mark.parametrize("name", CASES)
def test_matches_differences(name):
    function, step = CASES[name], 1e-6
    expected = (function(step) - function(-step)) / (2 * step)
    np.testing.assert_allclose(jax.grad(function)(0.0), expected, 1e-4)


def test_an_exact_fit_has_a_gradient_and_a_failed_member_has_nan():
    def slopes(y):
        return jl.fit_batch(LINE, X, y).w[:, 1].sum()

    found = jax.jit(jax.grad(slopes))(np.stack([STRAIGHT, 1 + 2 * X, np.nan * X]))
    np.testing.assert_allclose(found[:2], 2 * [np.linalg.pinv(np.vander(X, 2))[0]])
    assert np.isnan(found[2]).all()


def test_gradient_in_x_through_a_linear_batch():
    """In a new process, since importing optimistix registers the transpose rule that it needs."""
    program = """
import jax, numpy as np, jaxlik as jl
x = np.linspace(1, 10, 40)
y = 2 + 0.5 * x + np.random.default_rng(0).normal(0, 0.05, 40)
gradient = jax.grad(lambda s: jl.fit_batch(jl.Linear(), x * s, np.stack([y, 2 * y])).w[0, 1])(1.0)
np.testing.assert_allclose(gradient, -np.polyfit(x, y, 1)[0])
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_masked_failure_leaves_a_shared_gradient_finite():
    y = np.stack([STRAIGHT, 2 * STRAIGHT, STRAIGHT * np.nan])

    def fit_slopes(offset):
        fits = jl.fit_batch(lambda x, a=1.0, b=0.0: a * x + b, X, y, fixed={"b": offset})
        return fits.params["a"], fits.loglik, fits.predict(np.ones(1))[:, 0]

    _, pull_back_all = jax.vjp(fit_slopes, 1.0)

    def pull_back(cotangents):
        return pull_back_all((*cotangents, np.zeros(3)))

    is_ok, zeros = np.array([1.0, 1.0, 0.0]), np.zeros(3)  # the cotangents that `jnp.where` gives
    np.testing.assert_allclose(pull_back((is_ok, zeros)), -2 * X.sum() / (X @ X))
    residuals = (y[:2] - 1) - np.outer((y[:2] - 1) @ X / (X @ X), X)
    expected = np.sum(len(X) * residuals.sum(axis=1) / np.sum(residuals**2, axis=1))
    np.testing.assert_allclose(pull_back((zeros, is_ok)), expected)
    np.testing.assert_allclose(pull_back_all((zeros, zeros, is_ok)), 2 - 2 * X.sum() / (X @ X))
    assert np.isnan(pull_back_all((zeros, zeros, np.ones(3))))
    assert np.isnan(pull_back((np.ones(3), zeros)))
    assert np.isnan(pull_back((np.ones(3), -np.ones(3))))


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_nan_dependence_is_zero_only_where_masked(differentiate):
    values, is_failed = np.array([2.0, np.nan]), np.array([False, True])

    def compute_element(shared, value, is_failed):
        product = stop_gradient_if(is_failed, shared) * value
        return add_nan_dependence(product, make_zeros_with_tangents(shared), is_failed)

    def compute_loss(shared, is_used):
        outputs = jax.vmap(compute_element, (None, 0, 0))(shared, values, is_failed)
        return jnp.where(is_used, outputs, 0).sum()

    gradient = jax.jit(differentiate(compute_loss))
    assert gradient(1.0, ~is_failed) == 2
    assert np.isnan(gradient(1.0, is_failed))
