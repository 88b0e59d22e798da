"""Gamma, Weibull and lognormal noise, for positive responses.

Each is written as the density of log y, a function of log(y / mu); −log y is the constant.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import gammaln, ndtri

from jaxlik.noise.definition import Noise, Part, Support
from jaxlik.noise.family import family
from jaxlik.noise.incomplete import beta_tails, unit_gamma
from jaxlik.noise.special import LOG_2PI, deviance, log, log1mexp, normal_tails, saturated
from jaxlik.signatures import Positive

_POSITIVE = Support(
    low=0.0,
    open=True,
    description="positive",
    remedy="Use zero_inflated(...) for true zeros, or jl.Censored for values below a limit.",
)


def _positive(name: str, formula: Part, of_log_ratio: Part, **parts: Any) -> Noise:
    return family(
        name,
        formula,
        constant=lambda y: -log(y),
        on_link={"log": lambda y, eta, **values: of_log_ratio(log(y) - eta, **values)},
        support=_POSITIVE,
        link="log",
        **parts,
    )


def _gamma_of(log_ratio: Any, shape: Any) -> Any:
    # k log k − log Γ(k) + k (log r − r)
    peak = log(shape) + saturated(shape)
    return peak - shape * deviance(jnp.ones((), shape.dtype), jnp.exp(log_ratio), log_ratio)


def _gamma(y: Any, mu: Any, shape: Positive) -> Any:
    return _gamma_of(log(y / mu), shape)


gamma = _positive(
    "gamma",
    _gamma,
    _gamma_of,
    log_tails=lambda y, mu, shape: beta_tails(shape * y / mu, shape, jnp.zeros_like(shape)),
    mean=lambda mu, shape: mu,
    mu_is_mean=True,
    stein_kernel=lambda t, mu, shape: t * mu / shape,
    std=lambda mu, shape: mu * shape**-0.5,
    sample=lambda key, mu, shape: mu * unit_gamma(key, 1 / shape, mu),
)


def _hazard(z: Any) -> Any:
    """eᶻ, which becomes a constant ∞ before its derivatives can overflow."""
    huge = z > math.log(jnp.finfo(z.dtype).max) - 20
    return jnp.where(huge, jnp.inf, jnp.exp(jnp.where(huge, 0, z)))


def _weibull_of(log_ratio: Any, shape: Any) -> Any:
    return log(shape) + shape * log_ratio - _hazard(shape * log_ratio)


def _weibull(y: Any, mu: Any, shape: Positive) -> Any:
    return _weibull_of(log(y / mu), shape)


def _weibull_tails(y: Any, mu: Any, shape: Any) -> tuple[Any, Any]:
    z = shape * log(y / mu)
    tiny = z < math.log(jnp.finfo(z.dtype).eps)  # 1 − exp(−eᶻ) is eᶻ, which may underflow
    return jnp.where(tiny, z, log1mexp(-_hazard(z))), -_hazard(z)


def _weibull_std(mu: Any, shape: Any) -> Any:
    first, second = gammaln(1 + 1 / shape), gammaln(1 + 2 / shape)
    return mu * jnp.exp(first) * jnp.sqrt(jnp.expm1(second - 2 * first))


weibull = _positive(
    "weibull",
    _weibull,
    _weibull_of,
    log_tails=_weibull_tails,
    quantile=lambda q, mu, shape: mu * (-jnp.log1p(-q)) ** (1 / shape),
    mean=lambda mu, shape: mu * jnp.exp(gammaln(1 + 1 / shape)),
    std=_weibull_std,
)


def _lognormal_of(log_ratio: Any, beta: Any) -> Any:
    return (log(beta) - LOG_2PI) / 2 - beta / 2 * jnp.square(log_ratio)


def _lognormal(y: Any, mu: Any, beta: Any) -> Any:
    return _lognormal_of(log(y / mu), beta)


lognormal = _positive(
    "lognormal",
    _lognormal,
    _lognormal_of,
    scale=lambda beta: beta**-0.5,
    scale_link="log",
    log_tails=lambda y, mu, beta: normal_tails(log(y / mu) * jnp.sqrt(beta)),
    quantile=lambda q, mu, beta: mu * jnp.exp(ndtri(q) * beta**-0.5),
    mean=lambda mu, beta: mu * jnp.exp(0.5 / beta),
    std=lambda mu, beta: mu * jnp.exp(0.5 / beta) * jnp.sqrt(jnp.expm1(1 / beta)),
)
