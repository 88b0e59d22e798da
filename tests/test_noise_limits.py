"""Values and derivatives at a family's limits, against 80-digit decimal arithmetic."""

import math
from decimal import Decimal, localcontext
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxlik import noise as jn
from jaxlik.noise.censoring import censored
from jaxlik.noise.special import log
from tests.test_noise import quickly

jax.config.update("jax_enable_x64", True)

PI = Decimal("3.141592653589793238462643383279502884197169399375105820974944592307816406286208998")
HALF = Decimal("0.5")


def lgamma(x):
    """Its error, 10⁻³³ at most, is too smooth to show in differences."""
    shift = math.prod(x + j for j in range(300)).ln()
    x += 300
    terms = zip((1, -1, 1, -1, 1, -691), (12, 360, 1260, 1680, 1188, 360360), strict=True)
    rest = sum(Decimal(a) / b / x ** (2 * k + 1) for k, (a, b) in enumerate(terms))
    return (x - HALF) * x.ln() - x + (2 * PI).ln() / 2 + rest - shift


def poisson(y, mu, _):
    return y * mu.ln() - mu - lgamma(y + 1)


def negative_binomial(y, mu, alpha):
    r = 1 / alpha
    choose = lgamma(y + r) - lgamma(r) - lgamma(y + 1)
    return choose + y * (mu / (mu + r)).ln() + r * (r / (mu + r)).ln()


def student_t(y, mu, df):
    peak = lgamma((df + 1) / 2) - lgamma(df / 2) - (df * PI).ln() / 2
    return peak - (df + 1) / 2 * (1 + (y - mu) ** 2 / df).ln()


def gamma(y, mu, shape):
    return shape * (shape * y / mu).ln() - shape * y / mu - lgamma(shape) - y.ln()


def beta(y, mu, precision):
    a, b = mu * precision, (1 - mu) * precision
    return (a - 1) * y.ln() + (b - 1) * (1 - y).ln() + lgamma(a + b) - lgamma(a) - lgamma(b)


def total(first, ratio):
    """The sum of a series, from the ratio of term n + 1 to term n."""
    result, term, n = 0, first, 0
    while abs(term) > abs(result) * Decimal("1e-70"):
        result, term, n = result + term, term * ratio(n), n + 1
    return result


def negative_binomial_sf(y, mu, alpha):
    def ratio(n):
        return (1 + alpha * (y + 1 + n)) / (y + 2 + n) * mu / (1 + alpha * mu)

    return negative_binomial(y + 1, mu, alpha) + total(Decimal(1), ratio).ln()


def gamma_cdf(y, mu, shape):
    x = shape * y / mu
    return poisson(shape, x, None) + total(Decimal(1), lambda n: x / (shape + 1 + n)).ln()


def student_t_cdf(y, mu, df):
    p = (y - mu) ** 2 / (df + (y - mu) ** 2)
    series = total(Decimal(1), lambda n: ((df + 1) / 2 + n) / (3 * HALF + n) * p)
    return (HALF + (y - mu) * student_t(y, mu, df).exp() * series).ln()


def on_log(noise, name=None):
    def function(y, mu, value):
        return noise.on_link["log"](y, log(mu), **{name: value} if name else {})

    return lambda y, mu, value: function(y, mu, value) + noise.constant(y)


# Our function of (y, mu, parameter), the exact one, and the points at which they are compared.
TABLE = {
    "poisson": (
        on_log(jn.poisson),
        poisson,
        [(435603994112, 435603500000.0, 1), (0, 1e-9, 1), (3, 1e-200, 1), (100, 112.0, 1)],
    ),
    "negative_binomial": (
        on_log(jn.negative_binomial, "alpha"),
        negative_binomial,
        [(7, 3.0, 1e-15), (0, 3.0, 1e-9), (7, 3.0, 0.124), (2, 1e20, 50.0), (4e11, 3e11, 0.1)],
    ),
    "student_t": (
        lambda y, mu, df: jn.student_t(y, mu, 1.0, df),
        student_t,
        [(3, 1.0, 1e15), (1, 1.0, 1e8), (3, 1.0, 500.0), (1e9, 1.0, 0.2), (1, 1.0, 16.0)],
    ),
    "gamma": (jn.gamma, gamma, [(3.0004, 3.0, 1e8), (3, 3.0, 1e8), (1e-30, 3.0, 0.01)]),
    "beta_proportion": (jn.beta_proportion, beta, [(0.30001, 0.3, 1e9), (1e-9, 0.3, 0.1)]),
    "negative_binomial sf": (
        lambda y, mu, alpha: jn.negative_binomial.log_sf(y, mu, alpha=alpha),
        negative_binomial_sf,
        [(7, 3.0, 1e-15), (1, 9.0, 1e-9), (0, 0.1, 20.0), (5000, 3.0, 0.5)],
    ),
    "gamma cdf": (
        lambda y, mu, shape: jn.gamma.log_cdf(y, mu, shape=shape),
        gamma_cdf,
        [(0.995, 1.0, 1e6), (1e-40, 1.0, 30.0), (2, 1.0, 0.02), (3, 1.0, 2.0)],
    ),
    "student_t cdf": (
        lambda y, mu, df: jn.student_t.log_cdf(y, mu, beta=1.0, df=df),
        student_t_cdf,
        [(-2, 1.0, 1e15), (1, 1.0, 4.0), (1.0002, 1.0, 4.0), (-5, 1.0, 0.5), (3, 1.0, 7.0)],
    ),
}


def exact_derivatives(function, y, mu, value):
    """The value, gradient and Hessian in (log mu, log value), by central differences."""
    with localcontext(prec=80):
        h = Decimal("1e-16")

        @cache
        def f(i, j):
            return function(Decimal(y), Decimal(mu) * (i * h).exp(), Decimal(value) * (j * h).exp())

        gradient = [(f(1, 0) - f(-1, 0)) / (2 * h), (f(0, 1) - f(0, -1)) / (2 * h)]
        first, second = (f(1, 0) + f(-1, 0) - 2 * f(0, 0)), (f(0, 1) + f(0, -1) - 2 * f(0, 0))
        mixed = (f(1, 1) + f(-1, -1) - 2 * f(0, 0) - first - second) / 2
        return [float(a) for a in (f(0, 0), *gradient, first / h**2, mixed / h**2, second / h**2)]


@pytest.mark.parametrize("name", TABLE)
def test_value_and_two_derivatives_keep_their_digits(name):
    function, exact, points = TABLE[name]

    def derivatives(y, mu, value):
        def with_gradient(step):
            def f(step):
                return (function(y, mu * jnp.exp(step[0]), value * jnp.exp(step[1])),) * 2

            gradient, result = jax.jacfwd(f, has_aux=True)(step)
            return gradient, (result, gradient)

        hessian, (result, gradient) = jax.jacfwd(with_gradient, has_aux=True)(jnp.zeros(2))
        return jnp.array([result, *gradient, hessian[0, 0], hessian[0, 1], hessian[1, 1]])

    found = quickly(jax.vmap(derivatives))(*np.array(points, float).T)
    expected = np.array([exact_derivatives(exact, *point) for point in points])
    np.testing.assert_allclose(found[:, 0], expected[:, 0], rtol=1e-10)
    # Those in the parameter must keep their digits however small they get; the others may round.
    np.testing.assert_allclose(found[:, [2, 5]], expected[:, [2, 5]], rtol=1e-7)
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-14)


def test_the_limits_themselves_are_the_simpler_families():
    @quickly
    def pairs(y, zero):
        return [
            (jn.student_t(y, 2.0, 3.0, 1 / zero), jn.gaussian(y, 2.0, 3.0)),
            (jn.negative_binomial(y, 2.0, zero), jn.poisson(y, 2.0)),
            (jn.zero_inflated(jn.poisson)(y, 900.0, zero), jn.poisson(y, 900.0)),
            (jn.with_outliers(jn.gaussian)(y, 2.0, 3.0, zero), jn.gaussian(y, 2.0, 3.0)),
        ]

    for found, expected in pairs(np.array([0.0, 2.0, 70.0]), 0.0):
        np.testing.assert_allclose(found, expected, rtol=1e-14)


def test_links_reach_where_mu_rounds_to_an_end():
    eta = np.array([-800.0, -40.0, 0.0, 30.0])
    for link, exact in (("logit", special.log_expit), ("probit", special.log_ndtr)):
        found = quickly(jn.bernoulli.on_link[link])(1.0, eta)
        np.testing.assert_allclose(found, exact(eta), rtol=1e-12)
        found = quickly(jn.binomial.on_link[link])(0.0, -eta, trials=5.0)
        np.testing.assert_allclose(found, 5 * exact(eta), rtol=1e-12)
    assert quickly(jax.hessian(jn.bernoulli.on_link["logit"], 1))(1.0, 0.0) == -0.25
    curvature = quickly(jax.hessian(jn.bernoulli.on_link["probit"], 1))(1.0, -1e6)
    assert curvature == pytest.approx(-1, rel=1e-9)


def spike(y, mu, beta):
    return jnp.log(beta) + jnp.log(jnp.maximum(1 - beta * jnp.abs(y - mu), 0))


SPAN = (0.0, 9.0)
EDGES = {
    "poisson at 0": lambda mu, p: jn.poisson(0, mu - 1),
    "binomial at 1": lambda mu, p: jn.binomial(4, mu, 4),
    "negative_binomial at 0": lambda mu, p: jn.negative_binomial(0, mu - 1, p - 1),
    "student_t at infinity": lambda mu, p: jn.student_t(1, mu, p, jnp.inf),
    "no zeros": lambda mu, p: jn.zero_inflated(jn.poisson)(0, mu, p - 1),
    "zero beside a density": lambda mu, p: jn.zero_inflated(jn.weibull)(0, mu, p, p / 2),
    "overflowing inlier": lambda mu, p: jn.with_outliers(jn.weibull)(9, mu, 1e3 * p, span=SPAN),
    "impossible inlier": lambda mu, p: jn.with_outliers(spike)(9, mu, p, span=SPAN),
    "censored at 0": lambda mu, p: censored(jn.weibull)(0, 2, mu, shape=p / 2),
    "censored everywhere": lambda mu, p: censored(jn.logistic)(-jnp.inf, jnp.inf, mu, beta=p),
    "exact among censored": lambda mu, p: censored(jn.gaussian)(1, 1, mu, beta=p),
}


@pytest.mark.parametrize("name", EDGES)
def test_a_finite_value_has_finite_derivatives(name):
    def derivatives(point):  # reverse mode is the stricter: it multiplies unused branches by 0
        return jax.jvp(jax.value_and_grad(lambda p: EDGES[name](*p)), (point,), (point,))

    assert all(np.isfinite(a).all() for a in jax.tree.leaves(quickly(derivatives)(np.ones(2))))


def test_an_impossible_mu_is_never_finite():
    @quickly
    def densities(below, above):
        return [
            jn.poisson(0, below),
            jn.poisson.on_link["identity"](0, below),
            jn.negative_binomial(0, below, 0.5),
            jn.bernoulli(1, above),
            jn.bernoulli(0, below),
            jn.binomial(3, above, 3),
            jn.weibull.log_sf(0, below, shape=2),
            jn.zero_inflated(jn.lognormal)(0, below, 1.0),
            jn.with_outliers(jn.bernoulli)(1, above, span=(0, 1)),
        ]

    assert np.isnan(densities(-0.1, 1.1)).all()
