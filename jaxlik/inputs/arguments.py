"""The wrappers of arguments (`each`, `relative`, `Censored`), and operations that accept them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ROWS_SHOWN = 5


class Each:
    """One value per member of a batch, on axis 0. It shows the shape of one member."""

    def __init__(self, values: Any) -> None:
        self.values = values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def reshape(self, shape: tuple[int, ...]) -> "Each":
        return Each(self.values.reshape((len(self.values), *shape)))

    def astype(self, dtype: Any) -> "Each":
        return Each(self.values.astype(dtype))


def each(values: Any) -> Any:
    """Mark an argument of `fit_batch` as having one value per member, on axis 0."""
    if isinstance(values, Relative):
        return Relative(each(values.sigma))
    return values if isinstance(values, Each) else Each(values)


@dataclass(frozen=True, eq=False)
class Relative:
    sigma: Any


def relative(sigma: Any) -> Relative:
    """Errors that are known only up to one factor, which the fit estimates."""
    return Relative(sigma)


@dataclass(frozen=True, eq=False)
class Censored:
    """Responses known only to lie between `low` and `high`.

    The two are equal for an exact value, and infinite for an open end.
    """

    low: Any
    high: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return max(np.shape(self.low), np.shape(self.high), key=math.prod)


def is_concrete(value: Any) -> bool:
    """Whether the values are on the host, and are the same for every member of a batch."""
    return not isinstance(value, Each | jax.Array)


def namespace(*values: Any) -> Any:
    """NumPy, unless a value is JAX's."""
    return jnp if any(isinstance(unwrapped(v), jax.Array) for v in values) else np


def unwrapped(value: Any) -> Any:
    return value.values if isinstance(value, Each) else value


def elementwise(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function that broadcasts over leading axes to values of which some are `Each`."""
    if not any(isinstance(value, Each) for value in values):
        return function(*values)
    return Each(function(*(v.values if isinstance(v, Each) else v[None] for v in values)))


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def listing(flags: Any, noun: str = "row") -> str:
    """ "rows 2, 5 and 7 more", from a mask."""
    found = np.argwhere(np.atleast_1d(flags))
    shown = ", ".join(str(i[0] if len(i) == 1 else tuple(i.tolist())) for i in found[:ROWS_SHOWN])
    more = f" and {len(found) - ROWS_SHOWN} more" if len(found) > ROWS_SHOWN else ""
    return f"{noun}{'s' * (len(found) > 1)} {shown}{more}"
