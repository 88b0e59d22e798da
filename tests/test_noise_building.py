"""Users' noises, combinators, censoring and `check_noise`."""

import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, ndtr
from scipy import stats

from jaxlik import noise as jn
from jaxlik.noise import derived
from jaxlik.noise.censoring import censored
from jaxlik.noise.check import check_noise
from jaxlik.noise.definition import as_noise
from jaxlik.noise.recipes import from_recipe
from jaxlik.signatures import Constraint
from jaxlik.status import InputError
from tests.test_noise import quickly

jax.config.update("jax_enable_x64", True)

INF = np.inf


def normal(y, mu, beta=1.0):
    return jnp.log(beta / (2 * jnp.pi)) / 2 - beta * (y - mu) ** 2 / 2


def normal_cdf(y, mu, beta):
    return ndtr((y - mu) * jnp.sqrt(beta))


OWN = jn.define(normal, cdf=normal_cdf)


def test_missing_parts_follow_from_the_cdf_in_any_units():
    mu, scale = np.array([0.0, 1e9, -3e-20]), np.array([1.0, 1.0, 1e-21])

    @quickly
    def parts(mu, beta):
        quantile = partial(derived.quantile_of(OWN), 0.9, beta=beta)
        return (
            *jax.jvp(quantile, (mu,), (jnp.ones(3),)),
            derived.mean_of(OWN)(mu, beta=beta),
            derived.std_of(OWN)(mu, beta=beta),
        )

    quantile, slope, mean, std = parts(mu, scale**-2)
    np.testing.assert_allclose((quantile - mu) / scale, stats.norm.ppf(0.9), rtol=1e-6)
    np.testing.assert_allclose(slope, 1, rtol=1e-6)
    np.testing.assert_allclose((mean - mu) / scale, 0, atol=1e-6)
    np.testing.assert_allclose(std / scale, 1, rtol=1e-6)


def test_heavy_tails_have_no_moments():
    own = jn.define(jn.cauchy, quantile=jn.cauchy.quantile)
    assert np.isnan(quickly(derived.mean_of(own))(0.0, beta=1.0))
    assert np.isinf(quickly(derived.std_of(own))(0.0, beta=1.0))


@pytest.mark.parametrize("name", ["log_tails", "quantile", "sample", "mean", "std"])
def test_without_a_cdf_the_error_asks_for_one(name):
    with pytest.raises(InputError, match=r"define\(log_density, cdf="):
        getattr(derived, f"{name}_of")(as_noise(normal))


@pytest.mark.parametrize("kinds", ["exact left right interval", "exact right", "left right"])
def test_censoring_is_exact_deep_in_both_tails(kinds):
    rows = {
        "exact": [(2, 2, stats.norm.logpdf(2))],
        "left": [(-INF, -90, stats.norm.logcdf(-90)), (-INF, 9, stats.norm.logcdf(9))],
        "right": [(90, INF, stats.norm.logsf(90)), (-INF, INF, 0)],
        "interval": [
            (-1, 2, np.log(ndtr(2.0) - ndtr(-1.0))),
            (90, 91, stats.norm.logsf(90)),
            (-30.01, -30, np.log(stats.norm.sf(30) - stats.norm.sf(30.01))),
        ],
    }
    low, high, expected = np.array([row for kind in kinds.split() for row in rows[kind]]).T
    found = quickly(censored(jn.gaussian, kinds=kinds.split()))(low, high, 0.0, beta=1.0)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_an_interval_of_counts_includes_both_ends():
    found = quickly(censored(jn.poisson))(np.array([2, 3, 0, 3]), np.array([4, INF, 1, 3]), 2.5)
    mass = stats.poisson(2.5).pmf(np.arange(60))
    np.testing.assert_allclose(
        np.exp(found), [sum(mass[2:5]), sum(mass[3:]), sum(mass[:2]), mass[3]]
    )


def test_combinators_nest_and_pass_the_span_on():
    noise = jn.zero_inflated(jn.truncated(jn.with_outliers(OWN), 0.5, 4))
    assert noise.names == ("beta", "outlier_fraction", "zero_fraction")
    assert not noise.pure
    y, values = np.array([0.0, 1.0, 3.0, 5.0]), {"beta": 1.0, "outlier_fraction": 0.1}
    mixed = 0.9 * stats.norm.pdf(y, 1) + 0.1 / 5
    mass = 0.9 * (stats.norm.cdf(3) - stats.norm.cdf(-0.5)) + 0.1 * 3.5 / 5
    found = quickly(noise)(y, 1.0, **values, zero_fraction=0.3)
    np.testing.assert_allclose(np.exp(found), [0.3, *(0.7 * mixed[1:3] / mass), 0])
    found = quickly(noise.outlier_probability)(y[:3], 1.0, **values, zero_fraction=0.3, span=(0, 5))
    np.testing.assert_allclose(found, [0, *(0.02 / mixed[1:3])])
    assert noise.support.excludes(np.array([0, 0.2, 0.5, 4, 5]), {}).tolist() == [0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("noise", "values", "expected"),
    [
        (jn.gaussian, {}, stats.multivariate_normal(np.zeros(3), 0.25).logpdf([1, 2, 2])),
        (jn.student_t, {}, stats.multivariate_t(np.zeros(3), 0.25, 5).logpdf([1, 2, 2])),
        (jn.laplace, {}, np.log(4**3 / (8 * np.pi)) - 4 * 3),
        (jn.with_outliers(jn.laplace), {"span": (0, 5)}, np.log(7.2 / np.pi / np.e**12 + 8e-4)),
    ],
)
def test_radial_is_the_density_of_the_vector(noise, values, expected):
    radial = noise.radial(3)
    assert quickly(radial)(3.0, 0.0, 4.0, **values) == pytest.approx(expected, rel=1e-12)
    assert noise.radial(1) is noise
    assert from_recipe(radial.recipe) is pickle.loads(pickle.dumps(radial)) is noise.radial(3)
    assert radial.scale
    assert (radial.is_gaussian, radial.costs) == (False, None)


def test_vary_records_models_and_drops_the_shortcuts():
    noise = jn.vary(jn.gaussian, beta="~ x")
    assert not noise.is_gaussian
    assert noise.recipe is None
    outer = pickle.loads(pickle.dumps(jn.vary(jn.with_outliers(noise), outlier_fraction="~ z")))
    assert outer.varied == outer.radial(2).varied == {"beta": "~ x", "outlier_fraction": "~ z"}


def test_factories_are_cached_and_take_tracers():
    assert jn.truncated(jn.gaussian, 0, INF) is jn.truncated(jn.gaussian, np.float32(0))
    assert jn.quantile(0.25).costs == (0.25, 0.75)

    def density(tau):
        noise = jn.truncated(jn.quantile(tau), tau)
        assert (noise.pure, noise.smooth, noise.recipe) == (False, False, None)
        return noise(1.0, 0.0, 1.0)  # log τ − τ (1 − τ)

    assert quickly(jax.grad(density))(0.25) == pytest.approx(3.5)


def test_partial_binds_a_parameter_and_own_functions_pickle():
    (beta,) = as_noise(partial(jn.student_t, df=4)).parameters
    assert (beta.name, beta.constraint) == ("beta", Constraint.POSITIVE)
    assert pickle.loads(pickle.dumps(OWN)).cdf is normal_cdf
    assert jn.with_outliers(normal).recipe is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.quantile(90), "between 0 and 1"),
        (lambda: jn.quantile([0.1, 0.9]), "single number"),
        (lambda: jn.huber("1"), "single number"),
        (lambda: jn.huber(np.nan), "positive"),
        (lambda: jn.truncated(jn.gaussian, 2, 1), "low < high"),
        (lambda: jn.truncated(jn.poisson, -3, 0.5), "y is a count"),
        (lambda: jn.truncated(normal, 0), "cdf="),
        (lambda: jn.with_outliers(jn.huber), "call it"),
        (lambda: jn.with_outliers(jn.with_outliers(normal)), "already has"),
        (lambda: jn.with_outliers(jn.gaussian)(1.0, 0.0, 1.0), "span"),
        (lambda: jn.vary(jn.student_t, sigma="~ x"), r"\(beta, df\); got sigma"),
        (lambda: jn.define(normal, support=(1, 0)), "support must be"),
        (lambda: jn.define(normal, scale=2.0), "scale must be a function"),
        (lambda: check_noise(normal, sigma=1), "no parameter sigma"),
        (lambda: from_recipe({"name": "define", "arguments": [{"name": "gaussian"}]}), "damaged"),
        (lambda: from_recipe({"name": "huber"}), "damaged"),
        (lambda: from_recipe(None), "damaged"),
    ],
)
def test_bad_arguments_are_input_errors(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("noise", "values", "problems"),
    [
        (jn.laplace, {"mu": 3e-9, "beta": 1e9}, []),
        (jn.zero_inflated(jn.with_outliers(jn.weibull)), {}, []),
        (lambda y, mu: y * jnp.log(mu) - mu - gammaln(y + 1), {}, []),
        (lambda y, mu: jnp.where(abs(y - mu) < 0.7, -jnp.log(1.4), -INF), {}, []),
        (lambda y, mu, beta=1.0: normal(y, mu, beta) + jnp.log(beta), {}, ["not normalised"]),
        (
            jn.define(normal, cdf=lambda y, mu, beta: ndtr(y - mu), scale=lambda beta: 1 / beta),
            {},
            ["cdf", "scale"],
        ),
    ],
    ids=["tiny units", "nested", "plain counts", "jumps", "unnormalised", "wrong parts"],
)
def test_check_noise(noise, values, problems):
    report = check_noise(noise, **values)
    assert bool(report) == report.ok == (not problems), report
    assert all(word in text for word, text in zip(problems, report.problems, strict=True))


def test_importing_computes_nothing():
    code = "import sys, jax, jaxlik.noise; assert not jax.live_arrays()"
    code += "; assert 'scipy.stats' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
