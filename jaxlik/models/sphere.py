"""A sphere in any dimension, with the noise on the signed distance from its surface."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import record, static
from jaxlik.inputs import Reader
from jaxlik.linalg import times
from jaxlik.models.base import Binding, Bound, Free, Predictor
from jaxlik.models.cloud import Cloud
from jaxlik.models.columns import ByColumn
from jaxlik.models.shape import CloudPredictor, Shape, ShapeBinding, frame_around, length, unit
from jaxlik.status import InputError


@record
class SpherePredictor(CloudPredictor):
    """On a short arc the centre and the radius all but cancel, so they are not the coordinates.

    Those are a lift and a tilt of the surface at a point of it, the chart's centre, and the
    curvature, which may pass through 0. Only a `pinned` sphere keeps its own.
    """

    pinned: bool = static()
    has_center: bool = static(default=False)  # fixed, so that any points determine the radius

    def __call__(self, values: list[Any], x: Any) -> Array:
        if self.pinned:
            center, radius = values
            offsets = [c - at for c, at in zip(x.T, center - self.origin, strict=True)]
            return radius - length(offsets, self.chart.spread[-1])
        point, normal, curvature = self._surface(values)
        offsets = [column - at for column, at in zip(self.from_centre(x), point, strict=True)]
        pairs = list(zip(offsets, normal, strict=True))
        power = sum(q * (curvature * q + 2 * n) for q, n in pairs)
        distance = power / (1 + length([curvature * q + n for q, n in pairs], 1))
        return jnp.where(curvature < 0, distance, -distance)

    def _surface(self, values: list[Any]) -> tuple[Array, Array, Array]:
        """A point of the sphere, from the chart's centre, and the normal and curvature there."""
        (move, curvature), axes = values, self.chart.axes
        return move[0] * axes[0], unit(axes[0] + times(axes[1:].T, move[1:])), curvature

    def report(self, values: list[Any]) -> list[Any]:
        if self.pinned:
            return values
        point, normal, curvature = self._surface(values)
        return [point - normal / curvature + self.chart.centre + self.origin, 1 / abs(curvature)]

    def hidden_size(self, values: list[Any]) -> Any:
        reach = jnp.linalg.norm(self.chart.centre) + self.chart.spread[-1]
        return reach + (values[1] if self.pinned else 0)

    def estimate(self, given: list[Any], x: Any, y: Array, weight: Array) -> tuple[Self, list[Any]]:
        center, radius = given
        cloud, share = Cloud.of(x, weight), weight / jnp.sum(weight)
        offsets = x - cloud.centre[None, :]
        squares = jnp.sum(offsets**2, axis=1)
        candidates = jnp.where(share >= share.max() / 2, squares, np.inf)
        (nearest,) = offsets[jnp.argmin(candidates, keepdims=True)]  # as in `Cloud.of`
        if center is None:
            point, normal, curvature = _algebraic(offsets, share, nearest)
            if radius is not None:
                curvature = jnp.where(curvature < 0, -1, 1) / radius
        else:
            middle = center - self.origin - cloud.centre
            if radius is None:
                radius = jnp.sum(share * jnp.linalg.norm(offsets - middle[None, :], axis=1))
            normal = _direction(nearest - middle)
            point, curvature = middle + radius * normal, 1 / radius
        chart = cloud._replace(centre=cloud.centre + point, axes=frame_around(normal))
        charted = replace(self, chart=chart)
        if not self.pinned:
            return charted, [jnp.zeros_like(point), curvature]
        curvature = jnp.where(curvature == 0, 1, curvature)
        found = replace(charted, pinned=False).report([jnp.zeros_like(point), curvature])
        return charted, [own if v is None else v for v, own in zip(given, found, strict=True)]

    def is_degenerate(self, values: list[Any]) -> Any:
        return not self.has_center and self.chart.is_flat_along(0)

    def minimal_rows(self, x: Any) -> int | None:
        return x.shape[1] + 1


def _algebraic(offsets: Array, share: Array, near: Array) -> tuple[Array, Array, Array]:
    """Taubin's fit to centred points: its point nearest `near`, and its normal and curvature.

    A sphere is a plane through the points lifted by their squared lengths.
    """
    squares = jnp.sum(offsets**2, axis=1)
    size = jnp.sqrt(jnp.sum(share * squares))
    size = jnp.where(size > 0, size, 1)
    plane = Cloud.of(jnp.column_stack([squares / (2 * size), offsets]), share).axes[0]
    curvature, slope = plane[0] / size, plane[1:]
    power = curvature * (jnp.sum(near**2) - size**2) + 2 * jnp.sum(slope * near)
    gradient = curvature * near + slope
    normal = _direction(gradient)
    return near - power / (1 + jnp.linalg.norm(gradient)) * normal, normal, curvature


def _direction(vector: Array) -> Array:
    """From the very centre, any will do."""
    return unit(jnp.where(jnp.any(vector != 0), vector, 1))


class SphereBinding(ShapeBinding):
    name = "Sphere"

    def __init__(self, read: ByColumn, dimension: int) -> None:
        super().__init__(read, dimension)
        self.parameters = [Free("center", shape=(dimension,)), Free("radius")]

    def shape(self, pinned: Collection[str], reader: Reader) -> Predictor:
        return SpherePredictor(bool(pinned), "center" in pinned)

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> Bound:
        if isinstance(values[1], np.ndarray) and values[1] < 0:
            raise InputError(f"radius must be positive; got {values[1]:g}.")
        return super().predictor(x, values, pinned, reader, y)


@dataclass(frozen=True)
class Sphere(Shape):
    """`|r − center| = radius`, through N × D points given as `x`; with D = 2, a circle.

    A distance is positive outside.
    """

    def binding(self, read: ByColumn, dimension: int, reader: Reader) -> Binding:
        return SphereBinding(read, dimension)
