"""Cauchy, logistic and Huber noise: smooth, with tails heavier than the Gaussian's."""

import math
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import erf, logit, ndtr, ndtri

from jaxlik.control import is_traced
from jaxlik.noise.definition import Noise
from jaxlik.noise.family import family, location_scale
from jaxlik.noise.recipes import number, remember
from jaxlik.noise.special import both_tails, log, log_sigmoid, normal_tails
from jaxlik.status import InputError

_ROOT_2PI = math.sqrt(2 * math.pi)


def _cauchy(y: Any, mu: Any, beta: Any) -> Any:
    return log(beta / math.pi) - log(1 + jnp.square(beta * (y - mu)))


def _cauchy_tails(z: Any) -> tuple[Any, Any]:
    return both_tails(z < 0, log(jnp.arctan2(1, jnp.where(z < 0, -z, z)) / math.pi))


cauchy = family(
    "cauchy",
    _cauchy,
    **location_scale(
        lambda beta: 1 / beta,
        _cauchy_tails,
        lambda q: jnp.sin(math.pi * (q - 0.5)) / jnp.sin(math.pi * jnp.minimum(q, 1 - q)),
        mean=lambda: math.nan,
        std=lambda: math.inf,
    ),
)


def _logistic(y: Any, mu: Any, beta: Any) -> Any:
    z = beta * (y - mu)
    return log(beta) + 2 * log_sigmoid(z) - z


logistic = family(
    "logistic",
    _logistic,
    **location_scale(
        lambda beta: 1 / beta,
        lambda z: (log_sigmoid(z), log_sigmoid(-z)),
        logit,
        mean=lambda: 0,
        std=lambda: math.pi / math.sqrt(3),
    ),
)


def huber(k: float = 1.345) -> Noise:
    """Gaussian within k scales of `mu`, and Laplace beyond; `beta` = 1 / scale².

    The default keeps 95% of the efficiency of least squares on Gaussian data. A fit estimates the
    scale by Huber's Proposal 2, which resists outliers, and reports the M-estimator's errors.
    """
    k = number(k, "k")
    if not is_traced(k) and not 0 < k < math.inf:
        raise InputError(f"k must be positive and finite; got {k:g}.")
    return remember("huber", _huber, k)


def _huber(k: Any) -> Noise:
    known = not is_traced(k)
    # The areas of exp(−loss): within k, beyond it on one side, and in all.
    core = _ROOT_2PI * (math.erf if known else erf)(k / math.sqrt(2))
    wing = math.e ** (-(k**2) / 2) / k
    total = core + 2 * wing

    def log_density(y: Any, mu: Any, beta: Any) -> Any:
        z = (y - mu) * jnp.sqrt(beta)
        loss = jnp.where(jnp.abs(z) <= k, z**2 / 2, k * jnp.abs(z) - k**2 / 2)
        return log(beta / total**2) / 2 - loss

    def offset(like: Any) -> Any:  # the wing's excess over the Gaussian tail that it replaces
        return wing - _ROOT_2PI * ndtr(jnp.asarray(-k, like.dtype))

    def log_tails(z: Any) -> tuple[Any, Any]:
        t = jnp.where(z < 0, -z, z)
        inner = log(offset(z) + _ROOT_2PI * jnp.exp(normal_tails(t)[1]))
        tail = jnp.where(t <= k, inner, k**2 / 2 - k * t - jnp.log(k))
        return both_tails(z < 0, tail - jnp.log(total))

    def quantile(q: Any) -> Any:
        area = total * jnp.minimum(q, 1 - q)
        inner = -ndtri((jnp.maximum(area, wing) - offset(q)) / _ROOT_2PI)
        return jnp.where(q < 0.5, -1, 1) * jnp.where(area < wing, k / 2 - log(k * area) / k, inner)

    return family(
        f"huber({k if known else 'k'})",
        log_density,
        pure=known,
        is_m_estimator=True,
        mu_is_mean=True,
        **location_scale(
            lambda beta: beta**-0.5,
            log_tails,
            quantile,
            mean=lambda: 0,
            std=lambda: ((core + 4 * wing * (1 + k**-2)) / total) ** 0.5,
        ),
    )
