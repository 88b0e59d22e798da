"""A plane in any dimension, with the noise on the orthogonal distance."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import record, static
from jaxlik.inputs import Reader, is_concrete
from jaxlik.linalg import times
from jaxlik.models.base import Binding, Free, Predictor
from jaxlik.models.cloud import Cloud
from jaxlik.models.columns import ByColumn
from jaxlik.models.shape import (
    CloudPredictor,
    Shape,
    ShapeBinding,
    frame_around,
    largest_positive,
    unit,
)
from jaxlik.status import InputError


@record
class PlanePredictor(CloudPredictor):
    """The coordinates are a tilt from the chart's first axis and a shift from its centre."""

    toward: Any
    centred: bool = static()  # otherwise the offset is its own coordinate

    def __call__(self, values: list[Any], x: Any) -> Array:
        normal, shift = self.oriented(values)
        return -(sum(map(jnp.multiply, self.from_centre(x), normal)) + shift)

    def oriented(self, values: list[Any]) -> tuple[Array, Array]:
        """The unit normal, and the distance of the chart's centre from the plane."""
        tilt, shift = values
        axes = self.chart.axes
        is_fixed = len(tilt) == len(axes)
        normal = unit(tilt if is_fixed else axes[0] + times(axes[1:].T, tilt))
        centre = self.chart.centre + self.origin
        if is_fixed:
            sign: Any = 1
        elif self.toward is None:
            sign = largest_positive(normal)
        else:
            ahead = jnp.sum(normal * (self.toward - centre)) + shift * self.centred
            sign = jnp.where(ahead < 0, -1, 1).astype(normal.dtype)
        normal = sign * normal
        return normal, sign * shift if self.centred else shift + jnp.sum(normal * centre)

    def report(self, values: list[Any]) -> list[Any]:
        normal, shift = self.oriented(values)
        centre = self.chart.centre + self.origin
        return [normal, shift - jnp.sum(normal * centre) if self.centred else values[1]]

    def hidden_size(self, values: list[Any]) -> Any:
        reach = jnp.abs(self.chart.centre) + self.chart.spread[-1]
        return jnp.sum(jnp.abs(self.oriented(values)[0]) * reach)

    def estimate(self, given: list[Any], x: Any, y: Array, weight: Array) -> tuple[Self, list[Any]]:
        normal, offset = given
        cloud = Cloud.of(x, weight)
        if normal is not None:
            length = jnp.sqrt(jnp.sum(normal**2))
            cloud = cloud._replace(axes=frame_around(normal / length))
            offset = offset if offset is None or not self.centred else offset / length
        charted = replace(self, chart=cloud)
        tilt, shift = jnp.zeros(x.shape[1] - 1, x.dtype), jnp.zeros((), x.dtype)
        centre = cloud.centre + self.origin
        if self.centred and normal is not None and offset is not None:
            shift = offset + jnp.sum(cloud.axes[0] * centre)
        elif not self.centred:
            through_centre = -jnp.sum(charted.oriented([tilt, shift])[0] * centre)
            shift = through_centre if offset is None else offset
        return charted, [tilt, shift]

    def is_degenerate(self, values: list[Any]) -> Any:
        is_free = len(values[0]) < len(self.chart.axes)
        return is_free & self.chart.is_flat_along(1)

    def minimal_rows(self, x: Any) -> int | None:
        return x.shape[1]


class PlaneBinding(ShapeBinding):
    name = "Plane"

    def __init__(self, read: ByColumn, dimension: int, toward: Any) -> None:
        super().__init__(read, dimension)
        self.toward = toward
        normal = Free("normal", shape=(dimension,), has_spare=True, is_unit_vector=True)
        self.parameters = [normal, Free("offset")]

    def shape(self, pinned: Collection[str], reader: Reader) -> Predictor:
        toward, self.toward = self.toward, None  # it may be traced
        return PlanePredictor(toward, "offset" not in pinned)


@dataclass(frozen=True, eq=False)
class Plane(Shape):
    """`normal·r + offset = 0`, through N × D points given as `x`.

    The normal has unit length. It points at `toward`, or else has its largest component positive.
    """

    toward: Any = None

    def binding(self, read: ByColumn, dimension: int, reader: Reader) -> Binding:
        if self.toward is None:
            return PlaneBinding(read, dimension, None)
        toward = Reader(units=reader.units).array("toward", self.toward)
        if toward.shape != (dimension,) or (is_concrete(toward) and not np.isfinite(toward).all()):
            raise InputError(f"toward must be one finite point with {dimension} coordinates.")
        return PlaneBinding(read, dimension, reader.narrow("toward", toward))
