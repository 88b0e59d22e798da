"""What planes, lines and spheres share: reading points, a chart on their axes, and directions."""

from collections.abc import Collection
from dataclasses import field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import record
from jaxlik.inputs import Reader
from jaxlik.models.base import Binding, Bound, Model, Predictor
from jaxlik.models.columns import ByColumn, by_column, less_origin
from jaxlik.status import InputError


@record
class CloudPredictor(Predictor):
    origin: Any = field(default=0.0, kw_only=True)
    chart: Any = field(default=None, kw_only=True)
    is_shape = True

    def from_centre(self, x: Array) -> list[Array]:
        """The coordinates from the chart's centre, which a map's large ones do not blur."""
        return [column - at for column, at in zip(x.T, self.chart.centre, strict=True)]

    def hidden_size(self, values: list[Any]) -> Any:
        return jnp.sum(jnp.abs(self.chart.centre)) + self.chart.spread[-1]

    def shifted(self, x: Any, dtype: Any) -> Any:
        return (x - jnp.reshape(self.origin, (1, -1))).astype(dtype)


class ShapeBinding(Binding):
    """Its `name` is that of the model's class, by which it is saved."""

    def __init__(self, read: ByColumn, dimension: int) -> None:
        self.read, self.dimension = read, dimension

    def suited(self, noise: Any, sigma: Any) -> Any:
        if not noise.support.is_real_line:
            raise InputError(
                f"The noise of a {self.name} acts on a signed distance, which {noise.name} cannot "
                "describe. Use a noise on the real line, such as gaussian or laplace."
            )
        return noise

    def shape(self, pinned: Collection[str], reader: Reader) -> Predictor:
        raise NotImplementedError

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> Bound:
        predictor: Any = self.shape(pinned, reader)
        if reader.dtype == np.float32:
            x, origin = less_origin(x, reader.dtype)
            predictor = replace(predictor, origin=origin)
        return predictor, reader.narrow("x", x), x.shape[:1]

    def at(self, x: Any, fitted: Predictor) -> Bound:
        points, _ = self.read(x, Reader())
        if points.shape == (self.dimension, 1):
            return fitted, points.reshape((1, self.dimension)), ()
        if points.shape[1] != self.dimension:
            raise InputError(f"x must be N × {self.dimension}; its shape is {points.shape}.")
        return fitted, points, points.shape[:1]


class Shape(Model):
    """A model of points alone: its residual is a point's distance from it."""

    takes_y = False

    def binding(self, read: ByColumn, dimension: int, reader: Reader) -> Binding:
        raise NotImplementedError

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        read = by_column(x)
        reader.units.has_one_x_unit = True  # a distance adds the squares of the coordinates
        points, _ = read(x, reader)
        if points.shape[1] < 2:
            raise InputError(
                f"x must be N × D points, one per row, with D at least 2; its shape is "
                f"{points.shape}. Join the coordinates with np.column_stack([x, y, z])."
            )
        return self.binding(read, points.shape[1], reader), points, y


def unit(vector: Array) -> Array:
    return vector / jnp.sqrt(jnp.sum(vector**2))


def length(components: list[Array], size: Any) -> Array:
    """Never below the rounding of `size`, so that it has derivatives at 0."""
    limits = np.finfo(components[0].dtype)
    least = (limits.eps * size) ** 2 + limits.tiny**0.6
    return jnp.sqrt(sum(component**2 for component in components) + least)


def frame_around(direction: Array) -> Array:
    """Orthonormal rows, of which the first is this unit vector: a Householder reflection."""
    identity = jnp.eye(len(direction), dtype=direction.dtype)
    sign = jnp.where(direction[0] < 0, -1, 1).astype(direction.dtype)
    mirror = direction + sign * identity[0]
    return sign * (mirror[:, None] * mirror[None, :] / (1 + jnp.abs(direction[0])) - identity)


def largest_positive(vector: Array) -> Array:
    """The sign that makes the largest component positive; among equals to rounding, the first."""
    favour = (1 - 1e-9 * np.arange(len(vector))).astype(vector.dtype)
    favoured = vector * favour
    return jnp.where(favoured.max() >= -favoured.min(), 1, -1).astype(vector.dtype)
