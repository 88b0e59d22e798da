"""One table of noises, crossed with the properties that every noise must have."""

import json
import pickle
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxlik as jl
from jaxlik import noise as jn
from jaxlik.links import LINKS
from jaxlik.noise.recipes import from_recipe

jax.config.update("jax_enable_x64", True)

LEVELS = np.array([1e-9, 0.02, 0.3, 0.55, 0.97, 1 - 1e-9])
SPAN = (-4.0, 6.0)


class Case(NamedTuple):
    noise: jn.Noise
    mu: float
    values: dict[str, Any]
    reference: Any  # from scipy.stats
    y: list[float]  # far tails included


class Huber(stats.rv_continuous):
    def _pdf(self, z):
        return np.exp(self._logpdf(z))

    def _logpdf(self, z):
        return -special.huber(1.345, z) - np.log(huber_area(-np.inf, np.inf))

    def _cdf(self, z):
        return np.vectorize(huber_area)(-np.inf, z) / huber_area(-np.inf, np.inf)

    def _sf(self, z):
        return self._cdf(-z)

    def _stats(self):
        return 0, 2 * integrate.quad(lambda z: z**2 * self._pdf(z), 0, 60, points=[1.345])[0], 0, 0


@cache
def huber_area(low, high):
    edges = np.clip([-np.inf, -1.345, 1.345, np.inf], low, high)
    return sum(
        integrate.quad(lambda z: np.exp(-special.huber(1.345, z)), a, b, epsabs=0, epsrel=1e-12)[0]
        for a, b in pairwise(edges)
        if a < b
    )


class Mixture:
    def __init__(self, share, other, inner):
        self.parts = [(share, other), (1 - share, inner)]

    def __getattr__(self, name):
        if name.startswith("log"):
            return lambda y: np.logaddexp(*(np.log(w) + getattr(d, name)(y) for w, d in self.parts))
        return lambda *y: sum(w * getattr(d, name)(*y) for w, d in self.parts)

    def std(self):
        return np.sqrt(sum(w * d.moment(2) for w, d in self.parts) - self.mean() ** 2)


class Positive:
    """The Poisson distribution without its zeros."""

    def __init__(self, mu):
        self.mu, self.whole, self.mass = mu, stats.poisson(mu), -np.expm1(-mu)

    def logpmf(self, y):
        return self.whole.logpmf(y) - np.log(self.mass)

    def logsf(self, y):
        return self.whole.logsf(y) - np.log(self.mass)

    def logcdf(self, y):
        return np.log1p(-np.exp(self.logsf(y)))

    def mean(self):
        return self.mu / self.mass

    def std(self):
        return np.sqrt(self.mean() * (1 + self.mu - self.mean()))


WIDE = [-150, -3, 0.9, 1.0, 1.0001, 2.5, 120]
CASES = [
    Case(jn.gaussian, 1.0, {"beta": 4.0}, stats.norm(1, 0.5), [*WIDE, 6.9, 7.1]),
    Case(jn.student_t, 1.0, {"beta": 4.0, "df": 3.5}, stats.t(3.5, 1, 0.5), [*WIDE, 1e9]),
    Case(jn.laplace, 1.0, {"beta": 2.0}, stats.laplace(1, 0.5), WIDE),
    Case(jn.quantile(0.8), 1.0, {"beta": 5.0}, stats.laplace_asymmetric(2, 1, 0.5), WIDE),
    # Student's t of one degree, since older SciPy's Cauchy loses digits in the tails.
    Case(jn.cauchy, 1.0, {"beta": 2.0}, stats.t(1, 1, 0.5), [*WIDE, -1e12]),
    Case(jn.logistic, 1.0, {"beta": 2.0}, stats.logistic(1, 0.5), WIDE),
    Case(jn.huber(), 1.0, {"beta": 4.0}, Huber()(1, 0.5), WIDE),
    Case(jn.bernoulli, 0.3, {}, stats.bernoulli(0.3), [0, 1]),
    Case(jn.binomial, 0.3, {"trials": 90}, stats.binom(90, 0.3), [0, 1, 27, 40, 89, 90]),
    Case(jn.poisson, 40.0, {}, stats.poisson(40), [0, 1, 7, 39, 40, 44, 300]),
    Case(jn.negative_binomial, 6.0, {"alpha": 0.5}, stats.nbinom(2, 0.25), [0, 1, 6, 30, 900]),
    Case(jn.gamma, 3.0, {"shape": 1.5}, stats.gamma(1.5, scale=2), [1e-12, 0.5, 3, 9, 900]),
    Case(jn.weibull, 3.0, {"shape": 1.5}, stats.weibull_min(1.5, scale=3), [1e-12, 0.5, 3, 900]),
    Case(jn.lognormal, 3.0, {"beta": 4.0}, stats.lognorm(0.5, scale=3), [1e-12, 0.5, 3, 1e9]),
    Case(jn.beta_proportion, 0.3, {"precision": 9.0}, stats.beta(2.7, 6.3), [1e-9, 0.3, 0.999]),
    Case(
        jn.with_outliers(jn.gaussian),
        1.0,
        {"beta": 4.0, "outlier_fraction": 0.2, "span": SPAN},
        Mixture(0.2, stats.uniform(-4, 10), stats.norm(1, 0.5)),
        [-3.9, 0.9, 1.0, 6.0],
    ),
    Case(
        jn.zero_inflated(jn.bernoulli),
        0.6,
        {"zero_fraction": 0.25},
        Mixture(0.25, stats.bernoulli(0), stats.bernoulli(0.6)),
        [0, 1],
    ),
    Case(jn.truncated(jn.poisson, 1), 2.0, {}, Positive(2.0), [1, 2, 5, 80]),
    Case(
        jn.truncated(jn.gaussian, 9, 11),
        1.0,
        {"beta": 4.0},
        stats.truncnorm(16, 20, 1, 0.5),
        [9.01, 10.5],
    ),
]
each_case = pytest.mark.parametrize("index", range(len(CASES)), ids=[c.noise.name for c in CASES])
# The others wrap a noise, and one sample need not determine them.
FAMILIES = {
    case.noise.name: index
    for index, case in enumerate(CASES)
    if not any(isinstance(argument, jn.Noise) for argument in case.noise.origin.arguments or ())
}


def quickly(function):
    """jit, with little optimisation: these arrays are tiny."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@cache
def evaluate(index):
    noise, mu, values, _, y = CASES[index]

    @quickly
    def parts(y, mu):
        with jax.numpy_rank_promotion("raise"):
            constant = (
                noise.constant(y, **{k: values[k] for k in noise.given}) if noise.constant else 0
            )
            return {
                "density": noise(y, mu, **values),
                "tails": noise.log_tails(y, mu, **values),
                "forms": {
                    link: form(y, LINKS[link].predictor(mu), **values) + constant
                    for link, form in noise.on_link.items()
                },
                "quantile": noise.quantile(LEVELS, mu, **values),
                "moments": (noise.mean(mu, **values), noise.std(mu, **values)),
            }

    return jax.device_get(parts(np.array(y, float), mu))


@each_case
def test_density_matches_scipy_on_every_link(index):
    noise, _, _, reference, y = CASES[index]
    expected = (reference.logpmf if noise.support.integer else reference.logpdf)(y)
    for found in (evaluate(index)["density"], *evaluate(index)["forms"].values()):
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-13)


@each_case
def test_tails_match_scipy(index):
    *_, reference, y = CASES[index]
    with np.errstate(divide="ignore"):
        expected = reference.logcdf(y), reference.logsf(y)
    np.testing.assert_allclose(evaluate(index)["tails"], expected, rtol=1e-11, atol=1e-13)


@each_case
def test_quantile_inverts_the_cdf(index):
    noise, _, _, reference, _ = CASES[index]
    y = evaluate(index)["quantile"]
    with np.errstate(divide="ignore", invalid="ignore"):
        if noise.support.integer:
            assert np.all(np.exp(reference.logcdf(y)) >= LEVELS - 1e-14)
            assert not np.any(np.exp(reference.logcdf(y - 1)) >= LEVELS)
        else:
            np.testing.assert_allclose(np.exp(reference.logcdf(y)), LEVELS, rtol=1e-4)
            np.testing.assert_allclose(np.exp(reference.logsf(y)), 1 - LEVELS, rtol=1e-4)
            np.testing.assert_allclose(np.exp(reference.logcdf(y)), LEVELS, atol=1e-11, rtol=0)


@each_case
def test_moments_match_scipy(index):
    noise, _, _, reference, _ = CASES[index]
    expected = (np.nan, np.inf) if noise is jn.cauchy else (reference.mean(), reference.std())
    np.testing.assert_allclose(evaluate(index)["moments"], expected, rtol=1e-7)


@each_case
def test_float32_stays_float32(index):
    noise, mu, values, _, y = CASES[index]
    y, mu, values = jax.tree.map(np.float32, (np.array(y), mu, values))

    def parts(y, mu, values):
        return (
            [part(y, mu, **values) for part in (noise, noise.cdf, *noise.on_link.values())],
            [part(mu, **values) for part in (noise.mean, noise.std)],
            noise.sample(jax.random.key(0), mu, **values),
        )

    assert {a.dtype for a in jax.tree.leaves(jax.eval_shape(parts, y, mu, values))} == {y.dtype}


@each_case
def test_pickles_and_recipes_give_the_same_object(index):
    noise = CASES[index].noise
    assert noise.pure
    assert pickle.loads(pickle.dumps(noise)) is noise
    assert from_recipe(json.loads(json.dumps(noise.recipe, allow_nan=False))) is noise


@cache
def drawn(index):
    noise, mu, values, *_ = CASES[index]
    sample = quickly(lambda key: noise.sample(key, jnp.full(10_000, mu), **values))
    return np.asarray(sample(jax.random.key(1)))


@each_case
def test_samples_follow_the_cdf(index):
    y = evaluate(index)["quantile"][1:-1]
    shares = np.mean(drawn(index)[:, None] <= y, axis=0)
    np.testing.assert_allclose(shares, np.exp(CASES[index].reference.logcdf(y)), atol=0.02)


@pytest.mark.parametrize("index", FAMILIES.values(), ids=FAMILIES)
def test_a_fit_to_its_samples_finds_the_truth_and_is_saved(index, tmp_path):
    noise, mu, values, *_ = CASES[index]
    fixed = {f"noise.{key}": values[key] for key in noise.given}
    fit = jl.maximize_likelihood(jl.Constant(), y=drawn(index)[:500], noise=noise, fixed=fixed)
    for name, truth in ({"w": mu} | {f"noise.{k}": v for k, v in values.items()}).items():
        assert abs(fit.params[name] - truth) <= 4 * fit.stderr[name], name
    jl.save(fit, tmp_path / "fit")
    assert jl.load(tmp_path / "fit")._noise() is noise


def test_the_table_has_every_noise():
    listed = {case.noise.origin.name for case in CASES}
    assert listed == set(jn.__all__) - {"Noise", "define", "vary"}
