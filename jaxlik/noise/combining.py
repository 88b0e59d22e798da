"""What the combinators share: the parts of an inner noise that carry over to an outer one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxlik.links import LINKS
from jaxlik.noise.definition import Noise, Part
from jaxlik.noise.derived import completed, tamed
from jaxlik.status import InputError

_INHERITED_FIELDS = (
    "scale",
    "scale_link",
    "support",
    "link",
    "smooth",
    "constant",
    "given",
    "varied",
    "pure",
    "signature",
)


def wrap(inner: Noise, name: str, change: Callable[[Part, Part], Part], **fields: Any) -> Noise:
    """A noise with `change(density, to_mu)` applied to each form of the inner density."""
    forms = {k: change(tamed(inner, form), LINKS[k].mean) for k, form in inner.on_link.items()}
    fields = {key: getattr(inner, key) for key in _INHERITED_FIELDS} | {"on_link": forms} | fields
    noise = Noise(name, change(tamed(inner, inner.log_density), lambda mu: mu), **fields)
    if noise.outlier_probability:
        noise = replace(
            noise,
            log_density=_default_span(noise.log_density),
            outlier_probability=_default_span(noise.outlier_probability),
        )
    return completed(noise)


def _default_span(part: Part) -> Part:
    def call(y: Any, mu: Any, span: Any = None, **values: Any) -> Any:
        y = jnp.asarray(y)
        if span is None and y.size < 2:
            raise InputError("A single y has no range for the outliers; pass span=(low, high).")
        return part(y, mu, span=(jnp.nanmin(y), jnp.nanmax(y)) if span is None else span, **values)

    return call
