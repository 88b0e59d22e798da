"""A line in any dimension, with the noise on the length of each point's offset from it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxlik.control import record, static
from jaxlik.inputs import Reader
from jaxlik.linalg import epsilon, times
from jaxlik.models.base import Binding, Free, Predictor
from jaxlik.models.cloud import Cloud
from jaxlik.models.columns import ByColumn
from jaxlik.models.shape import (
    CloudPredictor,
    Shape,
    ShapeBinding,
    frame_around,
    largest_positive,
    length,
    unit,
)
from jaxlik.status import InputError

# Of the coordinates' rounding: the floor on a distance, small enough not to inflate float32 noise.
MIN_LENGTH_SHARE = 0.125


@record
class LinePredictor(CloudPredictor):
    """The coordinates are a shift from the chart's centre and a tilt from its last axis.

    A fixed point or direction comes as it is, with one scalar more.
    """

    dimensions: int = static()
    is_solved: bool = static()
    has_centroid = True

    def __call__(self, values: list[Any], x: Any) -> Array:
        point, direction = self._placed(values)
        offsets = [column - at for column, at in zip(self.from_centre(x), point, strict=True)]
        if self.dimensions == 1:  # unlike abs, this keeps its slope at 0
            side = offsets[0] * direction[1] - offsets[1] * direction[0]
            return jnp.where(side > 0, -side, side)
        along = sum(map(jnp.multiply, offsets, direction))
        across = [offset - along * step for offset, step in zip(offsets, direction, strict=True)]
        return -length(across, MIN_LENGTH_SHARE * self.chart.spread[-1])

    def _placed(self, values: list[Any]) -> tuple[Array, Array]:
        """A point of the line, from the chart's centre, and the unit direction."""
        (point, direction), axes = values, self.chart.axes
        if len(direction) < len(axes):
            direction = axes[-1] + times(axes[:-1].T, direction)
        if len(point) < len(axes):
            return times(axes[:-1].T, point), unit(direction)
        return point - self.origin - self.chart.centre, unit(direction)

    def report(self, values: list[Any]) -> list[Any]:
        point, direction = self._placed(values)
        nearest = point + jnp.sum((self.chart.centroid - point) * direction) * direction
        return [nearest + self.chart.centre + self.origin, largest_positive(direction) * direction]

    def estimate(self, given: list[Any], x: Any, y: Array, weight: Array) -> tuple[Self, list[Any]]:
        point, direction = given
        if point is None:
            cloud = Cloud.of(x, weight)
        else:  # with their mirror images, the points have their centroid at this one
            mirrored = jnp.concatenate([x, 2 * (point - self.origin)[None, :] - x])
            cloud = Cloud.of(mirrored, jnp.tile(weight, 2))
        if direction is not None:
            cloud = cloud._replace(axes=frame_around(unit(direction))[::-1])
        zeros = jnp.zeros(self.dimensions, x.dtype)
        return replace(self, chart=cloud._replace(centroid=0 * cloud.centre)), [zeros, zeros]

    def is_degenerate(self, values: list[Any]) -> Any:
        second, longest = self.chart.spread[-2:]
        is_tied = longest - second <= epsilon(longest) ** 0.75 * longest
        return (len(values[1]) == self.dimensions) & (is_tied | self.chart.is_flat_along(-1))

    def minimal_rows(self, x: Any) -> int | None:
        return 2


class LineBinding(ShapeBinding):
    name = "Line"

    def __init__(self, read: ByColumn, dimension: int) -> None:
        super().__init__(read, dimension)
        self.parameters = [
            Free("point", shape=(dimension,), has_spare=True),
            Free("direction", shape=(dimension,), has_spare=True, is_unit_vector=True),
        ]

    def suited(self, noise: Any, sigma: Any) -> Any:
        if noise.radial is None:
            raise InputError(
                f"A point's distance from a Line has no sign, and {noise.name} has no form for "
                "that. Use gaussian, laplace or student_t, or with_outliers of one. In two "
                "dimensions jl.Plane() is a line too, and takes any noise."
            )
        self.is_gaussian = noise.is_gaussian
        return noise.radial(self.dimension - 1)

    def shape(self, pinned: Collection[str], reader: Reader) -> Predictor:
        return LinePredictor(self.dimension - 1, self.is_gaussian)


@dataclass(frozen=True)
class Line(Shape):
    """`point + t · direction`, through N × D points given as `x`.

    The direction has unit length, and its largest component positive. The point is the one
    nearest the weighted centroid.
    """

    def binding(self, read: ByColumn, dimension: int, reader: Reader) -> Binding:
        return LineBinding(read, dimension)
