"""Laplace and quantile noise: exp(−β cost · |y − mu|), with one cost above mu and one below."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp

from jaxlik.control import is_traced
from jaxlik.noise.definition import Noise
from jaxlik.noise.family import family, location_scale
from jaxlik.noise.recipes import number, remember
from jaxlik.noise.special import both_tails, log
from jaxlik.status import InputError


def _laplace(y: Any, mu: Any, beta: Any, *, dimensions: int) -> Any:
    k = dimensions
    log_sphere = math.log(2) + k / 2 * math.log(math.pi) - math.lgamma(k / 2)
    return k * log(beta) - log_sphere - math.lgamma(k) - beta * jnp.abs(y - mu)


def _parts(above: Any, below: Any) -> dict[str, Any]:
    tau = above / (above + below)

    def log_tails(z: Any) -> tuple[Any, Any]:
        tail = jnp.where(z < 0, jnp.log(tau) + below * z, jnp.log1p(-tau) - above * z)
        return both_tails(z < 0, tail)

    return location_scale(
        lambda beta: 1 / beta,
        log_tails,
        lambda q: jnp.where(q < tau, log(q / tau) / below, -log((1 - q) / (1 - tau)) / above),
        mean=lambda: 1 / above - 1 / below,
        std=lambda: (above**-2 + below**-2) ** 0.5,
    )


laplace = family(
    "laplace",
    partial(_laplace, dimensions=1),
    radial=lambda k: partial(_laplace, dimensions=k),
    smooth=False,
    costs=(1.0, 1.0),
    **_parts(1.0, 1.0),
)


def quantile(tau: float) -> Noise:
    """Noise whose `mu` is the tau-quantile of y: τ (1 − τ) β exp(−β ρ_τ(y − mu))."""
    tau = number(tau, "tau")
    if not is_traced(tau) and not 0 < tau < 1:
        raise InputError(f"tau must lie strictly between 0 and 1, as 0.9 does; got {tau:g}.")
    return remember("quantile", _quantile, tau)


def _quantile(tau: Any) -> Noise:
    def log_density(y: Any, mu: Any, beta: Any) -> Any:
        return log(tau * (1 - tau) * beta) - beta * (y - mu) * jnp.where(y < mu, tau - 1, tau)

    known = not is_traced(tau)
    return family(
        f"quantile({tau if known else 'tau'})",
        log_density,
        smooth=False,
        costs=(tau, 1 - tau) if known else None,
        pure=known,
        **_parts(tau, 1 - tau),
    )
