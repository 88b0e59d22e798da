"""Poisson and negative binomial noise, for counts with mean `mu`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlik.noise.definition import Support
from jaxlik.noise.family import family
from jaxlik.noise.incomplete import beta_tails, unit_gamma
from jaxlik.noise.special import deviance, log, overdispersed, saturated
from jaxlik.signatures import Positive

_COUNT = Support(
    low=0.0,
    integer=True,
    description="a count (0, 1, 2, ...)",
    remedy="Fit the raw counts, and put any exposure or background in the model.",
)
_LARGE_MEAN = 1000  # from here JAX's float32 sampler errs more than a skewed normal does


def _poisson(y: Any, mu: Any) -> Any:
    # y log mu − mu − log y!, less the constant `saturated(y)`
    return -deviance(y, mu)


def _sample(key: Any, mu: Any) -> Any:
    small = jax.random.poisson(key, jnp.where(mu < _LARGE_MEAN, mu, 0), mu.shape)
    z = jax.random.normal(key, mu.shape, mu.dtype)
    large = jnp.round(mu + jnp.sqrt(mu) * z + (z**2 - 1) / 6)
    return jnp.where(mu < _LARGE_MEAN, small.astype(mu.dtype), large)


poisson = family(
    "poisson",
    _poisson,
    constant=saturated,
    on_link={"log": lambda y, eta: -deviance(y, jnp.exp(eta), eta)},
    support=_COUNT,
    link="log",
    log_tails=lambda y, mu: beta_tails(mu, y + 1, jnp.zeros_like(mu))[::-1],
    mean=lambda mu: mu,
    mu_is_mean=True,
    stein_kernel=lambda t, mu: mu,
    std=jnp.sqrt,
    sample=_sample,
)


def _negative_binomial(y: Any, mu: Any, alpha: Positive) -> Any:
    return overdispersed(y, mu, alpha, log(mu))


def _sample_mixed(key: Any, mu: Any, alpha: Any) -> Any:
    first, second = jax.random.split(key)
    return _sample(first, mu * unit_gamma(second, alpha, mu))


negative_binomial = family(
    "negative_binomial",
    _negative_binomial,
    constant=saturated,
    on_link={"log": lambda y, eta, alpha: overdispersed(y, jnp.exp(eta), alpha, eta)},
    support=_COUNT,
    link="log",
    log_tails=lambda y, mu, alpha: beta_tails(mu, y + 1, alpha)[::-1],
    mean=lambda mu, alpha: mu,
    mu_is_mean=True,
    stein_kernel=lambda t, mu, alpha: mu * (1 + alpha * t),
    std=lambda mu, alpha: jnp.sqrt(mu + alpha * mu**2),
    sample=_sample_mixed,
)
