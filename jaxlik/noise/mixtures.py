"""Mixtures of a noise with a flat background, or with a mass at zero."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlik.noise import derived
from jaxlik.noise.combining import wrap
from jaxlik.noise.definition import Noise, Part, Support, as_noise
from jaxlik.noise.family import with_radial
from jaxlik.noise.recipes import remember
from jaxlik.noise.special import log, log_add
from jaxlik.signatures import Constraint, Parameter
from jaxlik.status import InputError


class _Flat(NamedTuple):
    """The uniform distribution on (low, high]."""

    low: Any
    high: Any
    integer: bool

    def tails(self, y: Any) -> tuple[Any, Any]:
        y = jnp.clip(jnp.floor(y) if self.integer else y, self.low, self.high)
        return (y - self.low) / (self.high - self.low), (self.high - y) / (self.high - self.low)

    def quantile(self, q: Any) -> Any:
        y = self.low + q * (self.high - self.low)
        return jnp.floor(y) + 1 if self.integer else y

    def moments(self) -> tuple[Any, Any]:
        middle, width = (self.low + self.high) / 2, self.high - self.low
        return middle + self.integer / 2, (width**2 - self.integer) / 12


class _Zero:
    def tails(self, y: Any) -> tuple[Any, Any]:
        return y >= 0, y < 0

    def quantile(self, q: Any) -> Any:
        return 0.0

    def moments(self) -> tuple[Any, Any]:
        return 0.0, 0.0


class _Split(NamedTuple):
    fraction: Any
    other: _Flat | _Zero
    values: dict[str, Any]  # the inner noise's


def with_outliers(noise: Noise | Part) -> Noise:
    """A share `outlier_fraction` of the rows comes from a flat background, as wide as the data."""
    return remember("with_outliers", _with_outliers, as_noise(noise))


def _with_outliers(inner: Noise, dimensions: int = 1) -> Noise:
    def split(outlier_fraction: Any, span: Any = None, **values: Any) -> _Split:
        if span is None:
            raise InputError("with_outliers needs span=(low, high), the ends of the background.")
        return _Split(outlier_fraction, _Flat(span[0], span[1], inner.support.integer), values)

    def shares(density: Part, y: Any, mu: Any, values: dict[str, Any]) -> tuple[Any, Any]:
        fraction, _, own = split(**values)
        log_width = jnp.log(1.0 * (values["span"][1] - values["span"][0]))
        return log(fraction) - dimensions * log_width, log(1 - fraction) + density(y, mu, **own)

    def mix(density: Part, _: Part) -> Part:
        return lambda y, mu, **values: log_add(*shares(density, y, mu, values))

    def probability(y: Any, mu: Any, **values: Any) -> Any:
        outlier, inlier = shares(inner.log_density, y, mu, values)
        return jax.nn.sigmoid(outlier - inlier)

    noise = wrap(
        _without_constant(inner),
        f"with_outliers({inner.name})",
        mix,
        outlier_probability=probability,
        **_mixed_parts(inner, Parameter("outlier_fraction", Constraint.UNIT, 0.1), split),
    )
    radial = inner.radial
    return with_radial(noise, lambda k: _with_outliers(radial(k), k)) if radial else noise


def zero_inflated(noise: Noise | Part) -> Noise:
    """A share `zero_fraction` of the rows is 0, whatever `mu` is; the rest follow `noise`."""
    return remember("zero_inflated", _zero_inflated, as_noise(noise))


def _zero_inflated(inner: Noise) -> Noise:
    own, constant, outlier = inner.support, inner.constant, inner.outlier_probability

    def split(zero_fraction: Any, **values: Any) -> _Split:
        return _Split(zero_fraction, _Zero(), values)

    def mix(density: Part, _: Part) -> Part:
        def mixed(y: Any, mu: Any, zero_fraction: Any, **values: Any) -> Any:
            zero = jnp.asarray(y) == 0
            if own.integer:
                rest = density(y, mu, **values)
            else:  # a density adds nothing to a mass, but an impossible mu must stay NaN
                rest = density(jnp.where(zero, own.inside, y), mu, **values)
                rest = jnp.where(zero & ~jnp.isnan(rest), -jnp.inf, rest)
            mass = jnp.where(zero, log(zero_fraction), -jnp.inf)
            return log_add(mass, log(1 - zero_fraction) + rest)

        return mixed

    def probability(y: Any, mu: Any, zero_fraction: Any, **values: Any) -> Any:
        assert outlier
        rest = inner.log_density(y, mu, **values) + log(1 - zero_fraction)
        share = jax.nn.sigmoid(rest - log(zero_fraction)) if own.integer else 0
        return jnp.where(y == 0, share, 1) * outlier(y, mu, **values)

    allows_zero = own.low <= 0 <= own.high and not own.open
    support = Support(
        min(own.low, 0.0),
        max(own.high, 0.0),
        integer=own.integer,
        at_most=own.at_most,
        description=own.description if allows_zero else f"0, or {own.description}",
        remedy=own.remedy if allows_zero else "",
        within=own,
        zero=True,
    )
    return wrap(
        inner,
        f"zero_inflated({inner.name})",
        mix,
        support=support,
        # The constant of a count is 0 at y = 0, so it stays outside the mixture.
        constant=constant and (lambda y, **given: jnp.where(y == 0, 0, constant(y, **given))),
        outlier_probability=outlier and probability,
        **_mixed_parts(inner, Parameter("zero_fraction", Constraint.UNIT, 0.2), split),
    )


def _without_constant(noise: Noise) -> Noise:
    """The same noise, with its constant put back into each form."""
    constant = noise.constant
    if constant is None:
        return noise

    def whole(form: Part) -> Part:
        return lambda y, eta, **v: form(y, eta, **v) + constant(y, **{k: v[k] for k in noise.given})

    forms = {link: whole(form) for link, form in noise.on_link.items() if link != "identity"}
    return replace(noise, on_link=forms, constant=None)


def _mixed_parts(inner: Noise, share: Parameter, split: Callable[..., _Split]) -> dict[str, Any]:
    """Every part of a mixture but its density, as far as the inner noise allows."""
    if share.name in inner.names:
        raise InputError(f"{inner.name} already has a parameter named {share.name}.")

    def scale(**values: Any) -> Any:
        assert inner.scale
        return inner.scale(**{k: values[k] for k in inner.names})

    def log_tails(y: Any, mu: Any, **values: Any) -> tuple[Any, Any]:
        fraction, other, own = split(**values)
        lower, upper = derived.log_tails_of(inner)(y, mu, **own)
        cdf, sf = (jnp.asarray(tail, lower.dtype) for tail in other.tails(jnp.asarray(y)))
        return (
            log_add(log(fraction * cdf), log(1 - fraction) + lower),
            log_add(log(fraction * sf), log(1 - fraction) + upper),
        )

    def sample(key: Any, mu: Any, **values: Any) -> Any:
        fraction, other, own = split(**values)
        mu = jnp.broadcast_to(mu, derived.full_shape(mu, values))
        first, second = jax.random.split(key)
        choice, q = jax.random.uniform(first, (2, *mu.shape), derived.float_type(mu, values))
        draw = derived.sample_of(inner)(second, mu, **own)
        return jnp.where(choice < fraction, other.quantile(q), draw)

    def mean(mu: Any, **values: Any) -> Any:
        fraction, other, own = split(**values)
        return fraction * other.moments()[0] + (1 - fraction) * derived.mean_of(inner)(mu, **own)

    def std(mu: Any, **values: Any) -> Any:
        fraction, other, own = split(**values)
        middle, variance = other.moments()
        gap, spread = derived.mean_of(inner)(mu, **own) - middle, derived.std_of(inner)(mu, **own)
        total = fraction * variance + (1 - fraction) * (spread**2 + fraction * gap**2)
        return jnp.where(spread == jnp.inf, jnp.inf, jnp.sqrt(total))

    known = derived.has_cdf(inner) or inner.quantile
    return (derived.tail_parts(log_tails) if derived.has_cdf(inner) else {}) | {
        "signature": replace(inner.signature, parameters=(*inner.parameters, share)),
        "scale": inner.scale and scale,
        "sample": sample if known or inner.sample else None,
        "mean": mean if known or inner.mean else None,
        "std": std if known or (inner.mean and inner.std) else None,
    }
