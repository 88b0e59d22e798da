"""Bernoulli, binomial and beta noise, whose `mu` lies between 0 and 1."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlik.noise.definition import Part, Support
from jaxlik.noise.family import family
from jaxlik.noise.incomplete import beta_tails
from jaxlik.noise.special import deviance, log, log_sigmoid, normal_tails, reciprocal, saturated
from jaxlik.signatures import Positive


def _bernoulli(y: Any, mu: Any) -> Any:
    return log(jnp.where(y == 1, mu, 1 - mu))


bernoulli = family(
    "bernoulli",
    _bernoulli,
    on_link={
        "logit": lambda y, eta: log_sigmoid((2 * y - 1) * eta),
        "probit": lambda y, eta: normal_tails((2 * y - 1) * eta)[0],
    },
    support=Support(
        0.0,
        1.0,
        integer=True,
        description="0 or 1",
        remedy="Code the two classes as 0 and 1, or use binomial for counts of successes.",
    ),
    link="logit",
    log_tails=lambda y, mu: (log(1 - mu), log(mu)),
    quantile=lambda q, mu: jnp.where(q > 1 - mu, 1, jnp.zeros_like(mu)),
    mean=lambda mu: mu,
    mu_is_mean=True,
    std=lambda mu: jnp.sqrt(mu * (1 - mu)),
)


def _binomial(y: Any, mu: Any, trials: Any) -> Any:
    # y log mu + (n − y) log(1 − mu), less its maximum over mu
    return -deviance(y, trials * mu) - deviance(trials - y, trials * (1 - mu))


def _binomial_maximum(successes: Any, failures: Any) -> Any:
    return saturated(successes) + saturated(failures) - saturated(successes + failures)


def _binomial_on(log_chances: Part) -> Part:
    def form(y: Any, eta: Any, trials: Any) -> Any:
        return -sum(
            deviance(count, trials * jnp.exp(log_chance), log(trials) + log_chance)
            for count, log_chance in zip((y, trials - y), log_chances(eta), strict=True)
        )

    return form


def _incomplete_beta(p: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return beta_tails(jnp.where(p == 1, jnp.inf, b * p * reciprocal(1 - p)), a, reciprocal(b))


binomial = family(
    "binomial",
    _binomial,
    constant=lambda y, trials: _binomial_maximum(y, trials - y),
    on_link={
        "logit": _binomial_on(lambda eta: (log_sigmoid(eta), log_sigmoid(-eta))),
        "probit": _binomial_on(normal_tails),
    },
    given=("trials",),
    support=Support(
        low=0.0,
        integer=True,
        at_most="trials",
        description="a whole number from 0 to trials",
        remedy="Pass the number of successes, not their share of the trials.",
    ),
    link="logit",
    log_tails=lambda y, mu, trials: _incomplete_beta(mu, y + 1, trials - y)[::-1],
    mean=lambda mu, trials: trials * mu,
    mu_is_mean=True,
    stein_kernel=lambda t, mu, trials: mu * (1 - t / trials),
    std=lambda mu, trials: jnp.sqrt(trials * mu * (1 - mu)),
    sample=lambda key, mu, trials: jax.random.binomial(key, trials, mu, mu.shape, mu.dtype),
)


def _beta(y: Any, a: Any, b: Any) -> Any:
    # yᵃ⁻¹ (1 − y)ᵇ⁻¹ / B(a, b), as a binomial of a and b, which does not cancel when they are large
    n = a + b
    binomial = _binomial_maximum(a, b) - deviance(a, n * y) - deviance(b, n * (1 - y))
    return binomial + log(a * b / n) - log(y * (1 - y))


def _beta_proportion(y: Any, mu: Any, precision: Positive) -> Any:
    return _beta(y, precision * mu, precision * (1 - mu))


def _beta_on_logit(y: Any, eta: Any, precision: Any) -> Any:
    return _beta(y, precision * jax.nn.sigmoid(eta), precision * jax.nn.sigmoid(-eta))


def _sample_beta(key: Any, mu: Any, precision: Any) -> Any:
    y = jax.random.beta(key, precision * mu, precision * (1 - mu), mu.shape, mu.dtype)
    return jnp.clip(y, jnp.finfo(y.dtype).tiny, 1 - jnp.finfo(y.dtype).epsneg)  # can be refitted


beta_proportion = family(
    "beta_proportion",
    _beta_proportion,
    on_link={"logit": _beta_on_logit},
    support=Support(
        0.0,
        1.0,
        open=True,
        description="strictly between 0 and 1",
        remedy="Use zero_inflated(beta_proportion) for exact zeros, or binomial for counts.",
    ),
    link="logit",
    log_tails=lambda y, mu, precision: _incomplete_beta(y, precision * mu, precision * (1 - mu)),
    mean=lambda mu, precision: mu,
    mu_is_mean=True,
    stein_kernel=lambda t, mu, precision: t * (1 - t) / precision,
    std=lambda mu, precision: jnp.sqrt(mu * (1 - mu) / (1 + precision)),
    sample=_sample_beta,
)
