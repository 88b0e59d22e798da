"""Reading `x` as a matrix, for the linear models and the shapes."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.inputs import Reader, by_name, elementwise, is_frame, namespace
from jaxlik.rows import spread
from jaxlik.status import InputError

TYPICAL_ROWS = 4096


@dataclass(frozen=True)
class ByColumn:
    """Reads `x` as a matrix with no offset. A frame's columns are matched to the fit's by name."""

    names: tuple[Any, ...] | None

    def __call__(self, x: Any, reader: Reader) -> tuple[Any, None]:
        array = reader.array("x", by_name(x, self.names), lazily=True)
        if array.ndim > 2:
            raise InputError(
                f"x must be N or N × D, with rows on axis 0; its shape is {array.shape}."
            )
        return array if array.ndim == 2 else array.reshape((*(array.shape or (1,)), 1)), None


def by_column(x: Any) -> ByColumn:
    return ByColumn(tuple(x.columns) if is_frame(x) else None)


def typical_row(array: Any, axis: int, dtype: Any) -> Any:
    """The median of a few thousand rows along an axis, rounded so that `dtype` holds it exactly."""
    xp, length = namespace(array), array.shape[axis]
    array = array.take(spread(length, TYPICAL_ROWS), axis) if length > TYPICAL_ROWS else array
    if xp is np:
        middle = np.ma.median(np.ma.masked_invalid(array), axis=axis)
        return np.ma.filled(middle, 0).astype(dtype)
    return jax.lax.stop_gradient(jnp.nan_to_num(jnp.nanmedian(array, axis=axis)).astype(dtype))


def less_origin(matrix: Any, dtype: Any) -> tuple[Any, Any]:
    """The rows less a typical one, so that float32 keeps their digits; and that row."""
    origin = elementwise(lambda a: typical_row(a, -2, dtype), matrix)
    return elementwise(lambda a, o: a - o[..., None, :], matrix, origin), origin
