"""Student-t noise, written in α = 2 / df so that df = ∞ is an ordinary point: the Gaussian."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxlik.noise.family import family, location_scale
from jaxlik.noise.incomplete import beta_tails, unit_gamma
from jaxlik.noise.special import LOG_2PI, both_tails, log, reciprocal, scaled_log1p, stirling_step
from jaxlik.signatures import Positive


def _student_t(y: Any, mu: Any, beta: Any, df: Positive = 5.0, *, dimensions: int) -> Any:
    alpha, half = _alpha(df), dimensions / 2
    # log Γ((df + k) / 2) − log Γ(df / 2) − k/2 log(df / 2)
    gammas = (1 + alpha * half) * scaled_log1p(half, alpha) - half + stirling_step(half, alpha)
    peak = half * (log(beta) - LOG_2PI) + gammas
    return peak - (1 + alpha * half) * scaled_log1p(beta / 2 * jnp.square(y - mu), alpha)


def _alpha(df: Any) -> Any:
    finite = 2 * reciprocal(jnp.where(df == jnp.inf, 0, df))
    return jnp.where(df > 0, finite, jnp.nan)


def _log_tails(z: Any, df: Any) -> tuple[Any, Any]:
    # The tail is a function of z², which has no slope to give at 0: use a series there.
    central = jnp.abs(z) < jnp.finfo(z.dtype).eps ** 0.25
    near, far = jnp.where(central, z, 0), jnp.where(central, 1, z)
    peak = jnp.exp(_student_t(0, 0, jnp.ones_like(df), df, dimensions=1))
    cdf = 0.5 + peak * near * (1 - (2 + _alpha(df)) / 12 * near**2)
    tail = beta_tails(far**2 / 2, jnp.full_like(df, 0.5), _alpha(df))[1] - jnp.log(2.0)
    return both_tails(central | (z < 0), jnp.where(central, log(cdf), tail))


def _sample(key: Any, mu: Any, beta: Any, df: Any) -> Any:
    first, second = jax.random.split(key)
    precision = beta * unit_gamma(first, _alpha(df), mu)
    return mu + jax.random.normal(second, mu.shape, mu.dtype) * precision**-0.5


def _compute_stein_kernel(t: Any, mu: Any, beta: Any, df: Any) -> Any:
    """(df / beta + (t − mu)²) / (df − 1); 0 where df ≤ 1, since `mu` is then no mean."""
    inverse_df = _alpha(df) / 2
    variance = 1 / beta + inverse_df * jnp.square(t - mu)
    return variance * reciprocal(jnp.where(df > 1, 1 - inverse_df, 0))


student_t = family(
    "student_t",
    partial(_student_t, dimensions=1),
    radial=lambda k: partial(_student_t, dimensions=k),
    sample=_sample,
    mu_is_mean=True,
    stein_kernel=_compute_stein_kernel,
    **location_scale(
        lambda beta: beta**-0.5,
        _log_tails,
        None,
        mean=lambda df: jnp.where(df > 1, 0, jnp.nan),
        std=lambda df: jnp.where(df > 2, (1 - 2 / df) ** -0.5, jnp.inf),
    ),
)
