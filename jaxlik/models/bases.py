"""Flexible curves that are linear in `w`. The fit places the basis, and predictions reuse it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import record, static
from jaxlik.inputs import Reader, elementwise, namespace
from jaxlik.models.base import Bound, Free
from jaxlik.models.columns import ByColumn
from jaxlik.models.limits import MAX_SPLINE_DEGREE, check_column_count, check_degree
from jaxlik.models.weights import LinearBinding, LinearPredictor, OfColumns, check_count
from jaxlik.status import InputError


def _gaussians(x: Array, centers: Array, width: Array) -> Array:
    """A row of ones, and then a bump for each centre."""
    offsets = (x[None, :, :] - centers[:, None, :]) / width[None, None, :]
    return jnp.pad(jnp.exp(-jnp.sum(offsets**2, axis=2) / 2), ((1, 0), (0, 0)), constant_values=1)


@dataclass(frozen=True)
class _Splines:
    degree: int

    def __call__(self, x: Array, knots: Array) -> Array:
        """Cox and de Boor's recursion, with the end knots repeated."""
        passed = jnp.pad(knots[1:-1] <= x.T, ((1, 1), (0, 0)), constant_values=((1, 0), (0, 0)))
        basis = (passed[:-1] & ~passed[1:]).astype(x.dtype)
        for order in range(1, self.degree + 1):
            ends = jnp.pad(knots, ((order - 1, order - 1), (0, 0)), "edge")
            rising = basis * (x.T - ends[:-order]) / (ends[order:] - ends[:-order])
            basis = jnp.pad(rising, ((1, 0), (0, 0))) + jnp.pad(basis - rising, ((0, 1), (0, 0)))
        return basis


@record
class BasisPredictor(LinearPredictor):
    functions: Any = static(default=None)  # (x, *placing) -> (p, n)
    placing: Any = None

    def design(self, x: Any) -> Array:
        return self.functions(x[0], *self.placing)


class PlacedBinding(LinearBinding):
    """A basis of `size` `functions`: a function, or a frozen dataclass, whose fields are saved.

    `place(x)` gives what they need beside `x`. It may be traced, so it is not kept.
    """

    def __init__(
        self,
        name: str,
        read: ByColumn,
        columns: int,
        link: str,
        size: int,
        functions: Callable[..., Array],
        place: Any = lambda x: (),
    ) -> None:
        super().__init__(name, read, columns, link, False)
        self.parameters = [Free("w", shape=(size,))]
        self.functions, self.place = functions, place

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> Bound:
        _, x, shape = super().predictor(x, values, pinned, reader, y)
        placing, self.place = self.place(x[0]), None
        placing = tuple(part.astype(reader.dtype) for part in placing)
        found = BasisPredictor(
            False, None, False, (values[0].shape,), functions=self.functions, placing=placing
        )
        return found, x, shape


def _across(x: Any, shares: np.ndarray) -> Any:
    """Points at these shares of the range of each column's finite values."""

    def points(x: Any) -> Any:
        xp = namespace(x)
        known = {"axis": -2, "keepdims": True, "where": xp.isfinite(x)}
        low, high = xp.min(x, initial=np.inf, **known), xp.max(x, initial=-np.inf, **known)
        low = xp.where(high >= low, low, 0)
        own = shares.reshape((1,) * (x.ndim - 2) + shares.shape)
        return low + own * xp.where(high > low, high - low, 1)

    return elementwise(points, x)


def _is_count(label: str, value: Any) -> bool:
    """Whether it says how many points to spread, and not where they are."""
    if is_number := isinstance(value, Number):
        check_count(label, value, 2)
    return is_number


@dataclass(frozen=True, eq=False)
class RadialBasis(OfColumns):
    """`w[0] + Σ w[j] exp(−|x − center_j|² / (2 width²))`.

    Args:
        centers: How many to spread evenly along each column of `x`; or the points themselves.
        width: One value, or one per column. By default, the distance between neighbours.
    """

    centers: Any = 10
    width: Any = None
    link: str | None = None
    placed_by = ("centers", "width")

    @classmethod
    def like(cls, saved: dict[str, Any]) -> Self:
        return cls(np.zeros(saved["centers"].shape[-2:]), 1.0)

    def binding(self, read: ByColumn, columns: int, link: str, reader: Reader) -> LinearBinding:
        if is_grid := _is_count("centers", self.centers):
            check_column_count(
                f"centers={self.centers} along each of {columns} columns",
                int(self.centers) ** columns + 1,
                "Give fewer, or the points themselves, such as some rows of x.",
            )
            centers = np.indices((self.centers,) * columns).reshape(columns, -1).T
            centers = centers / (self.centers - 1)
        else:
            centers = np.array(Reader(units=reader.units).array("centers", self.centers))
            centers = centers.reshape(-1, 1) if centers.ndim == 1 else centers
            if centers.shape[1:] != (columns,) or not np.isfinite(centers).all():
                raise InputError(f"centers must be a count, or finite points of {columns} columns.")
            check_column_count("centers", len(centers) + 1, "Give fewer points.")
        width = self.width
        if width is None and not is_grid:
            apart = np.linalg.norm(centers[:, None] - centers[None, :], axis=2)
            width = np.min(apart, axis=1, where=apart > 0, initial=np.inf).mean()
        if width is not None:
            width = Reader(units=reader.units).array("width", width)
            is_wrong = isinstance(width, np.ndarray) and not np.all((width > 0) & (width < np.inf))
            if is_wrong or width.shape not in ((), (columns,)):
                raise InputError("width must be given, and be positive: one, or one per column.")

        def place(x: Any) -> tuple[Any, Any]:
            points = _across(x, centers) if is_grid else centers
            if width is not None:
                return points, width.reshape((int(np.prod(width.shape)),))
            steps = self.centers - 1
            return points, elementwise(lambda c: (c[..., -1, :] - c[..., 0, :]) / steps, points)

        size = len(centers) + 1
        return PlacedBinding("RadialBasis", read, columns, link, size, _gaussians, place)


@dataclass(frozen=True, eq=False)
class BSpline(OfColumns):
    """A piecewise polynomial in one column, with `knots + degree − 1` weights.

    Args:
        knots: How many to spread evenly over `x`, both ends included; or the rising knots.
        degree: Of the pieces. Beyond the ends, the first and the last go on.
    """

    knots: Any = 8
    degree: int = 3
    link: str | None = None
    takes_one_column = True
    placed_by = ("knots",)

    @classmethod
    def like(cls, saved: dict[str, Any]) -> Self:
        return cls(np.arange(saved["knots"].shape[-2]), saved["degree"])

    def binding(self, read: ByColumn, columns: int, link: str, reader: Reader) -> LinearBinding:
        check_count("degree", self.degree, 0)
        check_degree("BSpline", self.degree, MAX_SPLINE_DEGREE)
        is_even = _is_count("knots", self.knots)
        size = (self.knots if is_even else np.size(self.knots)) + self.degree - 1
        check_column_count("knots", size, "Give fewer knots.")
        knots = (
            np.linspace(0, 1, self.knots)
            if is_even
            else np.array(Reader(units=reader.units).array("knots", self.knots))
        )
        is_rising = knots.ndim == 1 and len(knots) > 1 and np.all(np.diff(knots) > 0)
        if not is_rising or not np.isfinite(knots).all():
            raise InputError("knots must be a count, or at least two finite values that rise.")

        def place(x: Any) -> tuple[Any]:
            return (_across(x, knots[:, None]) if is_even else knots[:, None],)

        return PlacedBinding("BSpline", read, 1, link, size, _Splines(self.degree), place)
