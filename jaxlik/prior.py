"""Priors for `prior=`. Each is a normalised log-density of a parameter's value.

It applies to every element of an array or a pytree. Any function of the value is a prior too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy

from jaxlik.inputs import Reader
from jaxlik.status import InputError

__all__ = ["gamma", "laplace", "normal"]


@dataclass(frozen=True, eq=False, repr=False)
class _Prior:
    name: str
    formula: Callable[..., Any]
    settings: dict[str, Any]
    kink: Any = None  # (where, slope), if the density is all kink: it is then solved exactly

    def __call__(self, value: Any) -> Any:
        is_array = not isinstance(value, list) or not all(map(np.isscalar, value))
        return jax.tree.map(self._of_leaf, value if is_array else np.array(value))

    def _of_leaf(self, leaf: Any) -> Any:
        shape = jnp.shape(leaf)
        for label, setting in self.settings.items():
            if setting.shape not in ((), shape):
                raise InputError(
                    f"The {label} of {self.name} must be one number, or have the parameter's "
                    f"shape {shape}; got {setting.shape}."
                )
        return self.formula(leaf, *self.settings.values())

    def __reduce__(self) -> tuple:
        return globals()[self.name], tuple(self.settings.values())

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v}' for k, v in self.settings.items())})"


def _read(**settings: Any) -> dict[str, Any]:
    found = {}
    for label, value in settings.items():
        value = Reader().array(label, value)
        found[label] = value = np.array(value) if isinstance(value, np.ndarray) else value
        least, rule = (-math.inf, "finite") if label == "mean" else (0, "positive and finite")
        if not isinstance(value, jax.core.Tracer):
            host = np.asarray(value)
            if not np.all((host > least) & (host < math.inf)):
                raise InputError(f"A prior's {label} must be {rule}; got {value}.")
    return found


def normal(mean: Any = 0.0, scale: Any = 1.0) -> _Prior:
    """With this standard deviation. On a linear model's weights it gives ridge regression."""

    # `norm.logpdf` squares the scale, which overflows for one that is meant to leave a value free.
    def formula(value: Any, mean: Any, scale: Any) -> Any:
        return -jnp.square((value - mean) / scale) / 2 - jnp.log(scale * math.sqrt(2 * math.pi))

    return _Prior("normal", formula, _read(mean=mean, scale=scale))


def laplace(mean: Any = 0.0, scale: Any = 1.0) -> _Prior:
    """exp(−|value − mean| / scale) / (2 scale). On weights it gives the lasso."""

    def formula(value: Any, mean: Any, scale: Any) -> Any:
        return -jnp.abs(value - mean) / scale - jnp.log(2 * scale)

    settings = _read(mean=mean, scale=scale)
    return _Prior("laplace", formula, settings, (settings["mean"], 1 / settings["scale"]))


def gamma(shape: Any, rate: Any = 1.0) -> _Prior:
    """For a positive parameter, such as `noise.beta`. Its mean is shape / rate."""

    def formula(value: Any, shape: Any, rate: Any) -> Any:
        density = shape * jnp.log(rate) - gammaln(shape) + xlogy(shape - 1, value) - rate * value
        return jnp.where(value < 0, -jnp.inf, density)

    return _Prior("gamma", formula, _read(shape=shape, rate=rate))
