"""The likelihood of a response that is only known to lie in an interval."""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlik.inputs import namespace, unwrapped
from jaxlik.noise.definition import Noise, Part
from jaxlik.noise.derived import log_tails_of, tamed
from jaxlik.noise.special import log1mexp

KINDS = frozenset({"exact", "left", "right", "interval"})


def kinds_among(low: Any, high: Any) -> frozenset[str]:
    """Those that these rows hold, or may hold if their values cannot be seen."""
    low, high = unwrapped(low), unwrapped(high)
    if namespace(low, high) is not np:
        return KINDS
    left, right = np.isinf(low), np.isinf(high)
    found = {"exact": low == high, "left": left, "right": right}
    found["interval"] = (low < high) & (left == right)
    return frozenset(kind for kind, rows in found.items() if rows.any()) or frozenset({"exact"})


def representative(low: Any, high: Any) -> Any:
    """A finite value in the interval, for starts and residuals."""
    xp = namespace(low, high)
    lower, upper = xp.where(xp.isinf(low), high, low), xp.where(xp.isinf(high), low, high)
    is_open = xp.isinf(lower)
    return (xp.where(is_open, 1, lower) + xp.where(is_open, 1, upper)) / 2


def log_between(at_low: tuple[Any, Any], at_high: tuple[Any, Any]) -> Any:
    """log P(low < Y ≤ high), from the log tails at both ends; it subtracts the smaller pair."""
    upper = at_low[1] < at_high[0]
    large, small = jnp.where(upper, at_low[1], at_high[0]), jnp.where(upper, at_high[1], at_low[0])
    gap = jnp.where(small == -jnp.inf, -jnp.inf, small - large)
    return large + log1mexp(jnp.where(gap > 0, 0, gap))


def censored(noise: Noise, kinds: Collection[str] = KINDS) -> Part:
    """`(low, high, mu, **parameters)` -> the log-likelihood of a censored response.

    It is the density where low == high, and otherwise P(low < Y ≤ high); an interval of counts
    includes both ends. `kinds` names the rows that occur: "exact", "left" (low = −∞), "right"
    (high = ∞) and "interval". The others cost nothing.
    """
    density = tamed(noise, noise.log_density)
    if set(kinds) == {"exact"}:
        return lambda low, high, mu, **values: density(low, mu, **values)
    log_tails = log_tails_of(noise, "A censored response")

    def log_likelihood(low: Any, high: Any, mu: Any, **values: Any) -> Any:
        below = jnp.ceil(low) - 1 if noise.support.integer else low
        if "interval" in kinds:
            result = log_between(log_tails(below, mu, **values), log_tails(high, mu, **values))
        elif "left" not in kinds:
            result = log_tails(below, mu, **values)[1]
        else:
            left = low == -jnp.inf
            result = jnp.where(left, *log_tails(jnp.where(left, high, below), mu, **values))
        if "exact" not in kinds:
            return result
        y = jnp.where(low == -jnp.inf, noise.support.inside, low)
        return jnp.where(low == high, density(y, mu, **values), result)

    return log_likelihood
