"""Gaussian noise, with precision `beta` = 1 / variance."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import ndtri

from jaxlik.noise.family import family, location_scale
from jaxlik.noise.special import LOG_2PI, log, normal_tails


def _gaussian(y: Any, mu: Any, beta: Any, *, dimensions: int) -> Any:
    return dimensions / 2 * (log(beta) - LOG_2PI) - beta / 2 * jnp.square(y - mu)


gaussian = family(
    "gaussian",
    partial(_gaussian, dimensions=1),
    radial=lambda k: partial(_gaussian, dimensions=k),
    is_gaussian=True,
    mu_is_mean=True,
    stein_kernel=lambda t, mu, beta: 1 / beta,
    **location_scale(lambda beta: beta**-0.5, normal_tails, ndtri, mean=lambda: 0, std=lambda: 1),
)
