"""`sigma=`, read as values of the parameter that sets the noise's scale."""

import math
from typing import Any

import numpy as np

from jaxlik.factor import RELATIVE, Scale
from jaxlik.inputs import Reader, Relative, elementwise, namespace
from jaxlik.status import InputError


def read_sigma(given: Any, scale: Scale | None, noise_name: str, reader: Reader) -> tuple[str, Any]:
    """The scale's parameter and its values; or `RELATIVE`, and what each row multiplies it by."""
    if scale is None or not scale.is_declared:
        raise InputError(
            f"sigma is the noise's scale, and {noise_name} declares none. Leave sigma out, or "
            "declare one with jl.noise.define(log_density, scale=...)."
        )
    key, unit = (RELATIVE, 1) if isinstance(given, Relative) else (scale.name, scale.unit)
    sigma = reader.array("sigma", given.sigma if isinstance(given, Relative) else given)
    if isinstance(sigma, np.ndarray) and sigma.size == 1 and not 0 < sigma.item() < math.inf:
        raise InputError(f"sigma must be positive and finite; got {sigma.item():g}.")

    def converted(sigma: Any) -> Any:
        # A bad value stays as it is, to be refused if its row counts.
        xp, is_allowed = namespace(sigma), (sigma > 0) & (sigma < math.inf)
        return xp.where(is_allowed, unit * xp.where(is_allowed, sigma, 1) ** scale.power, sigma)

    return key, elementwise(converted, sigma)
