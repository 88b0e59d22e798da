"""Builds a built-in noise from its formulas, which then need not mind types or limits."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxlik.noise import derived
from jaxlik.noise.definition import Noise, Part, Support, define
from jaxlik.noise.recipes import Origin, remember, stamp
from jaxlik.status import InputError


def family(
    name: str,
    formula: Part,
    *,
    log_tails: Part,
    mean: Part,
    std: Part,
    quantile: Part | None = None,
    sample: Part | None = None,
    scale: Part | None = None,
    constant: Part | None = None,
    on_link: Mapping[str, Part] | None = None,
    radial: Callable[[int], Part] | None = None,
    support: Support | None = None,
    link: str = "identity",
    smooth: bool = True,
    pure: bool = True,
    **fields: Any,
) -> Noise:
    """`formula` is the log-density less `constant`; `radial(k)` is the same in k dimensions.

    The formulas are called with arrays of one float type, and a `y` inside the support. Off the
    real line `mu` is taken to be positive, or a share if the link is the logit.
    """
    base = define(formula, name=name, scale=scale, support=support, link=link, smooth=smooth)
    support = base.support
    part = partial(_guarded, support, link)

    def log_density(y: Any, mu: Any, **values: Any) -> Any:
        if support.is_real_line:
            return formula(y, mu, **values)
        outside = support.excludes(y, values) | (y == jnp.inf)
        y = jnp.where(outside, support.inside, y)
        given = {key: values[key] for key in fields.get("given", ())}
        term = constant(y, **given) if constant else 0
        return jnp.where(outside, -jnp.inf, formula(y, mu, **values) + term)

    def draw(key: Any, mu: Any, **values: Any) -> Any:
        assert sample
        return _per_row(part(partial(sample, key)))(mu, **values)

    forms = {key: _in_floats(form) for key, form in (on_link or {}).items()}
    noise = replace(
        base,
        log_density=part(log_density),
        on_link=forms | ({"identity": part(formula)} if constant else {}),
        constant=constant and _in_floats(constant),
        quantile=quantile and part(quantile),
        mean=_per_row(part(mean)),
        std=_per_row(part(std)),
        sample=sample and draw,
        pure=pure,
        **derived.tail_parts(part(derived.extended(support, log_tails))) | fields,
    )
    noise = derived.completed(noise)
    if radial:
        bare = replace(base, pure=pure)
        noise = with_radial(noise, lambda k: replace(bare, log_density=_in_floats(radial(k))))
    return stamp(noise, Origin(name))


def location_scale(
    scale: Part, log_tails: Part, quantile: Part | None, mean: Part, std: Part
) -> dict[str, Any]:
    """The parts of y = mu + scale · z, from those of z. `scale` takes `beta`; they, the rest."""
    return {
        "scale": lambda beta, **shape: scale(beta),
        "log_tails": lambda y, mu, beta, **shape: log_tails((y - mu) / scale(beta), **shape),
        "quantile": quantile and (lambda q, mu, beta: mu + scale(beta) * quantile(q)),
        "mean": lambda mu, beta, **shape: mu + scale(beta) * mean(**shape),
        "std": lambda mu, beta, **shape: scale(beta) * std(**shape),
    }


def with_radial(noise: Noise, build: Callable[[int], Noise]) -> Noise:
    """Give a noise its `radial`, from a builder of those in two or more dimensions."""

    def named(_: Noise, k: int) -> Noise:
        return replace(build(k), name=f"{k}-dimensional {noise.name}")

    def radial(k: int) -> Noise:
        if k != int(k) or k < 1:
            raise InputError(f"A residual has 1, 2, 3, ... dimensions; got {k!r}.")
        return result if k == 1 else remember("radial", named, result, int(k))

    result = replace(noise, radial=radial)
    return result


def _in_floats(part: Part) -> Part:
    def call(*arguments: Any, **values: Any) -> Any:
        arguments = tuple(map(jnp.asarray, arguments))
        cast = partial(jnp.asarray, dtype=derived.float_type(arguments, values))
        return part(*map(cast, arguments), **{key: cast(v) for key, v in values.items()})

    return call


def _guarded(support: Support, link: str, part: Part) -> Part:
    """NaN for an impossible mu. Not −∞, which a mixture would turn into a finite value."""

    def call(*arguments: Any, **values: Any) -> Any:
        mu, top = arguments[-1], 1 if link == "logit" else jnp.inf
        possible = (mu >= 0) & (mu <= top) if support.integer else (mu > 0) & (mu < top)
        return jax.tree.map(lambda a: jnp.where(possible, a, jnp.nan), part(*arguments, **values))

    return _in_floats(part if support.is_real_line else call)


def _per_row(part: Part) -> Part:
    def call(mu: Any, **values: Any) -> Any:
        mu = jnp.asarray(mu)
        mu = jnp.broadcast_to(mu, derived.full_shape(mu, values))
        return jnp.broadcast_to(part(mu, **values), mu.shape)

    return call
