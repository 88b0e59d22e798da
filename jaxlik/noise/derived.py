"""Parts that follow from the cdf, for a noise that does not declare them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from jaxlik.noise.definition import Noise, Part, Support
from jaxlik.noise.special import log, log1mexp, with_value
from jaxlik.status import InputError

_COUNTS = 2048  # moments of counts are exact sums if this many values hold all the mass
_DIVERGES = 1e-3  # a moment with this share in its outermost node has not converged


def has_cdf(noise: Noise) -> bool:
    return any((noise.cdf, noise.log_cdf, noise.log_sf))


def float_type(*values: Any) -> Any:
    return jnp.result_type(float, *map(jnp.asarray, jax.tree.leaves(values)))


def full_shape(mu: Any, values: dict[str, Any]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves((mu, values))))


def tamed(noise: Noise, part: Part) -> Part:
    """`part` with zero derivatives where its value is not finite, so `where` can discard it."""
    if noise.pure:  # ours are written that way
        return part

    def tame(*arguments: Any, **values: Any) -> Any:
        plain = stop_gradient(part(*arguments, **values))
        finite = jnp.isfinite(plain)
        arguments, values = jax.tree.map(
            lambda a: jnp.where(finite, a, stop_gradient(a)), (arguments, values)
        )
        return jnp.where(finite, part(*arguments, **values), plain)

    return tame


def extended(support: Support, log_tails: Part) -> Part:
    """Extend tails that hold inside the support to every y, infinite ones too."""

    def everywhere(y: Any, mu: Any, **values: Any) -> tuple[Any, Any]:
        y = jnp.asarray(y, float_type(y, mu, values))
        y = jnp.floor(y) if support.integer else y
        below = y < support.low if support.integer else y <= support.low
        above = y >= _top(support, values)
        lower, upper = log_tails(jnp.where(below | above, support.inside, y), mu, **values)
        return (
            jnp.where(below, -jnp.inf, jnp.where(above, 0, lower)),
            jnp.where(above, -jnp.inf, jnp.where(below, 0, upper)),
        )

    return everywhere


def log_tails_of(noise: Noise, purpose: str = "A tail probability") -> Part:
    """`(y, mu, **parameters)` -> log P(Y ≤ y) and log P(Y > y)."""
    if noise.log_tails:
        return noise.log_tails
    if not has_cdf(noise):
        raise InputError(
            f"{purpose} needs the noise's cdf, which {noise.name} does not have. Add it with "
            "jl.noise.define(log_density, cdf=...)."
        )

    def tail(own: Part | None, other: Part | None, of_cdf: Callable[[Any], Any]) -> Part:
        if own is None and other is not None:
            return tamed(noise, lambda y, mu, **values: log1mexp(other(y, mu, **values)))
        cdf: Any = noise.cdf
        return tamed(noise, own or (lambda y, mu, **values: of_cdf(cdf(y, mu, **values))))

    lower = tail(noise.log_cdf, None if noise.cdf else noise.log_sf, log)
    upper = tail(noise.log_sf, noise.log_cdf, lambda p: jnp.log1p(-p))
    return extended(noise.support, lambda y, mu, **v: (lower(y, mu, **v), upper(y, mu, **v)))


def tail_parts(log_tails: Part) -> dict[str, Any]:
    """The four fields of a `Noise` that follow from its tails."""
    return {
        "log_tails": log_tails,
        "cdf": lambda y, mu, **values: jnp.exp(log_tails(y, mu, **values)[0]),
        "log_cdf": lambda y, mu, **values: log_tails(y, mu, **values)[0],
        "log_sf": lambda y, mu, **values: log_tails(y, mu, **values)[1],
    }


def quantile_of(noise: Noise, purpose: str = "A quantile") -> Part:
    """`(q, mu, **parameters)` -> the least y whose cdf reaches q."""
    if noise.quantile:
        return noise.quantile
    log_tails, support = log_tails_of(noise, purpose), noise.support

    def excess(y: Any, q: Any, mu: Any, values: dict[str, Any]) -> Any:
        lower, upper = log_tails(y, mu, **values)
        return jnp.where(q <= 0.5, lower - log(q), log(1 - q) - upper)

    def invert(q: Any, mu: Any, **values: Any) -> Any:
        dtype = float_type(q, mu, values)
        q = jnp.broadcast_to(jnp.asarray(q, dtype), full_shape((q, mu), values))
        held = stop_gradient((q, mu, values))
        slack = 64 * jnp.finfo(dtype).eps * support.integer  # so that quantile(cdf(k)) is k

        def reached(y: Any) -> Any:
            over = excess(y, *held)
            return jnp.where(jnp.isnan(over), y > mu, over >= -slack)  # NaN: a cdf overflowed

        y = stop_gradient(_least(reached, q, support.integer))
        over = excess(y, q, mu, values)
        if not support.integer:  # the implicit function theorem
            log_rate = noise.log_density(y, mu, **values) - log(jnp.minimum(q, 1 - q))
            run = stop_gradient(jnp.exp(-log_rate))
            run = jnp.where(jnp.isfinite(run) & ~(support.zero & (y == 0)), run, 0)
            y = with_value(-over * run, y)
        y = jnp.where(jnp.isnan(over), jnp.nan, y)
        return jnp.where(q == 0, support.low, jnp.where(q == 1, _top(support, values), y))

    return jax.jit(invert) if noise.pure else invert


def sample_of(noise: Noise) -> Part:
    """`(key, mu, **parameters)` -> one draw for each element of mu."""
    if noise.sample:
        return noise.sample
    quantile = quantile_of(noise, "Sampling")

    def sample(key: Any, mu: Any, **values: Any) -> Any:
        dtype = float_type(mu, values)
        q = jax.random.uniform(key, full_shape(mu, values), dtype)
        return quantile(jnp.maximum(q, jnp.finfo(dtype).eps / 2), mu, **values)

    return sample


def mean_of(noise: Noise) -> Part:
    """`(mu, **parameters)` -> the mean; NaN if the tails are too heavy to have one."""
    return noise.mean or _moment(noise, "The mean", 0)


def std_of(noise: Noise) -> Part:
    """`(mu, **parameters)` -> the standard deviation; infinite if the tails are too heavy."""
    return noise.std or _moment(noise, "The standard deviation", 1)


def completed(noise: Noise) -> Noise:
    """The noise with every part that follows from its cdf, if it has one."""
    if not has_cdf(noise):
        return noise
    noise = replace(noise, quantile=quantile_of(noise))
    return replace(noise, sample=sample_of(noise), mean=mean_of(noise), std=std_of(noise))


def _top(support: Support, values: dict[str, Any]) -> Any:
    return jnp.minimum(support.high, values[support.at_most]) if support.at_most else support.high


def _least(holds: Callable[[Any], Any], like: Any, is_integer: bool) -> Any:
    """The least float at which a monotone condition holds.

    If `is_integer`, the condition changes only at whole numbers, which takes fewer steps.
    Floats are ordered as their bits are, so bisecting those needs no bracket and has no units.
    """
    info = jnp.finfo(like.dtype)
    integer = np.dtype(f"int{info.bits}")
    # Skip the subnormals, which XLA flushes to 0, and floats whose squares overflow.
    skipped, last = np.array([info.tiny, math.sqrt(info.max)], like.dtype).view(integer)

    def as_float(rank: Any) -> Any:
        size = jax.lax.bitcast_convert_type(jnp.abs(rank) + skipped, like.dtype)
        return jnp.sign(rank).astype(like.dtype) * size

    def is_unfinished(ends: tuple[Any, Any]) -> Any:
        low, high = ends
        is_open = low + 1 < high
        if is_integer:
            is_open &= jnp.floor(as_float(high)) - jnp.floor(as_float(low)) > 1
        return jnp.any(is_open)

    def halve(ends: tuple[Any, Any]) -> tuple[Any, Any]:
        low, high = ends
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        found = holds(as_float(middle))
        return jnp.where(found, low, middle), jnp.where(found, middle, high)

    end = jnp.full_like(like, last - skipped, integer)
    least = as_float(jax.lax.while_loop(is_unfinished, halve, (-end, end))[1])
    return jnp.floor(least) if is_integer else least


def _moment(noise: Noise, purpose: str, which: int) -> Part:
    quantile = quantile_of(noise, purpose)

    def moment(mu: Any, **values: Any) -> Any:
        dtype = float_type(mu, values)
        edge = 4 * float(jnp.finfo(dtype).eps)

        def along(part: Part, nodes: Any) -> Any:  # nodes on the last axis
            return jax.vmap(lambda node: part(node, mu, **values), -1, -1)(nodes)

        if noise.support.integer:
            first, last = jnp.split(along(quantile, jnp.array([edge, 1 - edge], dtype)), 2, -1)
            rank = jnp.expand_dims(jnp.arange(_COUNTS, dtype=dtype), range(first.ndim - 1))
            spare = jnp.maximum(last - first - _COUNTS, 0)
            y = first + rank + jnp.round(spare * (rank / (_COUNTS - 1)) ** 3)  # gaps widen slowly
            weights = jnp.asarray(jnp.gradient(y, axis=-1)) * jnp.exp(along(noise.log_density, y))
        else:  # the tanh-sinh rule over q
            t = np.linspace(-1, 1, 129) * math.asinh(-math.log(edge) / math.pi)
            q = 1 / (1 + np.exp(-math.pi * np.sinh(t)))
            y = along(quantile, jnp.asarray(q, dtype))
            weights = jnp.broadcast_to(jnp.asarray(np.cosh(t) * q * (1 - q), dtype), y.shape)
        weights /= weights.sum(-1, keepdims=True)
        mean = jnp.sum(weights * y, -1)
        spread = weights * jnp.abs(y - mean[..., None]) ** (which + 1)
        ends = jnp.maximum(spread[..., 0], spread[..., -1]) * (not noise.support.integer)
        diverges = ends > _DIVERGES * spread.sum(-1)
        if which == 0:
            return jnp.where(diverges, jnp.nan, mean)
        return jnp.where(diverges, jnp.inf, jnp.sqrt(spread.sum(-1)))

    return moment
