"""Noise whose parameters have models of their own."""

from dataclasses import replace
from typing import Any

from jaxlik.noise.definition import Noise, Part, as_noise
from jaxlik.noise.family import with_radial
from jaxlik.noise.recipes import Origin, stamp
from jaxlik.status import InputError


def vary(noise: Noise | Part, /, **models: Any) -> Noise:
    """Give parameters of a noise a model on `x`: `vary(gaussian, beta=jl.Polynomial(1))`.

    The model predicts the log of a positive parameter, and the logit of a fraction.
    """
    inner = as_noise(noise)
    free = [name for name in inner.names if name not in (*inner.given, *inner.varied)]
    unknown = [name for name in models if name not in free]
    if unknown or not models:
        raise InputError(
            f"vary needs a model for a parameter of {inner.name} that can vary "
            f"({', '.join(free) or 'it has none'}); got {', '.join(unknown) or 'none'}."
        )
    outer = replace(
        inner,
        name=f"vary({inner.name}, {', '.join(models)})",
        varied={**inner.varied, **models},
        is_gaussian=False,
        costs=None,
        is_m_estimator=False,
        pure=False,  # a model may read anything
    )
    if radial := inner.radial:
        outer = with_radial(outer, lambda k: vary(radial(k), **models))
    return stamp(outer, Origin("vary", (inner,), models))
