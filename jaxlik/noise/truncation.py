"""Noise of which only the values within limits are ever recorded."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlik.control import Value, is_traced
from jaxlik.inputs import namespace
from jaxlik.noise.censoring import log_between
from jaxlik.noise.combining import wrap
from jaxlik.noise.definition import Noise, Part, Support, as_noise, describe_range
from jaxlik.noise.derived import float_type, log_tails_of, tail_parts, tamed
from jaxlik.noise.recipes import number, remember
from jaxlik.noise.special import log1mexp
from jaxlik.status import InputError


class Limits(NamedTuple):
    """low ≤ y ≤ high, where None is an open end. An end may be traced."""

    low: Value = None
    high: Value = None

    @property
    def is_unbounded(self) -> bool:
        return self.low is None and self.high is None

    def contains(self, y: float) -> ArrayLike:
        return (self.low is None or self.low <= y) & (self.high is None or y <= self.high)

    def intersect(self, other: "Limits") -> "Limits":
        def choose(tighter: Callable[..., Value], one: Value, two: Value) -> Value:
            return two if one is None else one if two is None else tighter(one, two)

        xp = namespace(*self, *other)
        low, high = choose(xp.fmax, self.low, other.low), choose(xp.fmin, self.high, other.high)
        return Limits(_end(low, "low", -1), _end(high, "high", 1))


def truncated(noise: Noise | Part, low: float | None = None, high: float | None = None) -> Noise:
    """`noise`, given that low ≤ y ≤ high. None or an infinite value leaves that end open."""
    return remember(
        "truncated", _truncated, as_noise(noise), _end(low, "low", -1), _end(high, "high", 1)
    )


def _end(value: Any, name: str, side: int) -> Any:
    value = None if value is None else number(value, name)
    return None if isinstance(value, float) and value == side * math.inf else value


def _compute_end_tails(
    noise: Noise, limits: Limits, mu: Array, values: dict[str, Any]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The log tails just below the lower limit, and at the upper one."""
    log_tails, dtype = log_tails_of(noise), float_type(mu, values)
    none, everything = jnp.full((), -jnp.inf, dtype), jnp.zeros((), dtype)
    at_high = (everything, none) if limits.high is None else log_tails(limits.high, mu, **values)
    if limits.low is None:
        return (none, everything), at_high
    below = jnp.ceil(limits.low) - 1 if noise.support.integer else limits.low
    if noise.support.zero:  # a limit of 0 keeps the mass there
        below = jnp.where(below == 0, -jnp.finfo(dtype).tiny, below)
    return log_tails(below, mu, **values), at_high


def compute_log_mass(noise: Noise, limits: Limits, mu: Array, values: dict[str, Any]) -> Array:
    """log P(low ≤ Y ≤ high)."""
    support, (low, high) = noise.support, limits
    is_lower_only = isinstance(low, float) and high is None and "span" not in values
    if support.integer and is_lower_only and math.ceil(low) == support.low + 1:
        # Only the first count is lost, which needs no tail.
        return log1mexp(tamed(noise, noise.log_density)(support.low, mu, **values))
    return log_between(*_compute_end_tails(noise, limits, mu, values))


def _truncated(inner: Noise, low: Any, high: Any) -> Noise:
    limits, inner_tails = Limits(low, high), log_tails_of(inner, "truncated")
    labels = ["..." if is_traced(end) else str(end).removesuffix(".0") for end in limits]
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    support = _narrowed(inner.support, low, high)
    known = not is_traced(limits)

    def renormalised(density: Part, to_mu: Part) -> Part:
        def form(y: Any, mu: Any, **values: Any) -> Any:
            y = jnp.asarray(y)
            whole = density(y, mu, **values)
            mass = compute_log_mass(inner, limits, to_mu(mu), values)
            # A mass that underflows must not make the likelihood infinite.
            mass = jnp.where(mass == -jnp.inf, jnp.nan, mass)
            return jnp.where((y < low) | (y > high), -jnp.inf, whole) - mass

        return form

    def log_tails(y: Any, mu: Any, **values: Any) -> tuple[Any, Any]:
        at_low, at_high = _compute_end_tails(inner, limits, mu, values)
        at_y, mass = inner_tails(y, mu, **values), log_between(at_low, at_high)
        before, after = y < low, y >= high
        lower = jnp.where(after, mass, jnp.where(before, -jnp.inf, log_between(at_low, at_y)))
        upper = jnp.where(before, mass, jnp.where(after, -jnp.inf, log_between(at_y, at_high)))
        return lower - mass, upper - mass

    return wrap(
        inner,
        f"truncated({inner.name}, {labels[0]}, {labels[1]})",
        renormalised,
        support=support,
        outlier_probability=inner.outlier_probability,
        pure=inner.pure and known,
        **tail_parts(log_tails),
    )


def _narrowed(own: Support, low: Any, high: Any) -> Support:
    first, last = -math.inf if is_traced(low) else low, math.inf if is_traced(high) else high
    low, high = max(first, own.low), min(last, own.high)
    if own.integer:
        low, high = float(np.ceil(low)), float(np.floor(high))
    if not (first < last and low < high):
        raise InputError(
            f"truncated needs low < high, with more than one possible y between them; got "
            f"{first:g} and {last:g}"
            + ("." if own.is_real_line else f", and y is {own.description}.")
        )
    limits = describe_range(first, last)
    return Support(
        low,
        high,
        integer=own.integer,
        at_most=own.at_most,
        description=limits if own.is_real_line else f"{own.description}, and {limits}",
        remedy="Widen the limits of truncated(...), or leave those rows out.",
        within=own,
        zero=own.zero and low <= 0 <= high,
    )
