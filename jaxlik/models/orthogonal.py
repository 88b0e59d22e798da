"""Errors in x too: the noise acts on each row's distance from the curve, in units of its errors."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxlik.control import record
from jaxlik.inputs import Reader, Relative, elementwise, is_frame, listing, namespace, squeezed
from jaxlik.inputs.containers import format_column_label, get_table_columns, is_annotated
from jaxlik.models import as_model
from jaxlik.models.base import Binding, Model, Predictor
from jaxlik.models.foot import Row, distances
from jaxlik.models.function import Function, FunctionBinding
from jaxlik.models.weights import LinearPredictor, OfColumns
from jaxlik.status import InputError


class Measured(NamedTuple):
    """Rows for the inner model, with what places each near the curve. New rows have `x` alone."""

    x: Any
    y: Any = None
    sigma: Any = None
    x_sigma: Any = None  # (n, scalars in a row of x)


@record
class OrthogonalPredictor(Predictor):
    """It predicts y less the signed distance, with x stretched to have the same error as y."""

    curve: Predictor
    chart: Any = None

    @property
    def inner(self) -> Predictor:
        return self.curve if self.chart is None else replace(self.curve, chart=self.chart)  # type: ignore[type-var]

    @property
    def primitives(self) -> frozenset[str]:
        return self.curve.primitives | {"search"}

    def __call__(self, values: list[Any], x: Measured) -> Array:
        if x.y is None:
            return self.inner(values, x.x)
        is_flat = type(self.curve) is LinearPredictor and (self.curve.degree or 1) == 1
        return x.y - distances(Row(self.inner, values, x.x, x.y, x.x_sigma / x.sigma), is_flat)

    def as_new(self, x: Measured) -> Measured:
        return Measured(x.x)

    def estimate(self, given: list[Any], x: Any, y: Array, weight: Array) -> tuple[Self, list[Any]]:
        inner, values = self.curve.estimate(given, x.x, y, weight)
        return replace(self, chart=inner.chart), values

    def report(self, values: list[Any]) -> list[Any]:
        return self.inner.report(values)

    def shifted(self, x: Measured, dtype: Any) -> Measured:
        return Measured(self.curve.shifted(x.x, dtype))

    def minimal_rows(self, x: Measured) -> int | None:
        return self.curve.minimal_rows(x.x)


class OrthogonalBinding(Binding):
    def __init__(self, inner: Binding, x_sigma: Any) -> None:
        self.inner, self.parameters, self.identity = inner, inner.parameters, inner.identity
        self.name, self.errors = f"Orthogonal({inner.name})", {"x_sigma": x_sigma}

    def suited(self, noise: Any, sigma: Any) -> Any:
        if not noise.support.is_real_line or self.inner.link != "identity":
            raise InputError(
                "Orthogonal takes no link, and its noise acts on a signed distance. Use a noise on "
                "the real line, such as gaussian or laplace."
            )
        if sigma is None:
            raise InputError(
                "Orthogonal weighs the errors of x against those of y, so it needs sigma=. If only "
                "their ratio is known, pass sigma=jl.relative(...)."
            )
        self.errors["sigma"] = sigma.sigma if isinstance(sigma, Relative) else sigma
        return noise

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> tuple[Predictor, Any, tuple[int, ...]]:
        errors, self.errors = self.errors, {}  # they may be traced
        curve, x, shape = self.inner.predictor(x, values, pinned, reader, y)
        if not curve.is_rowwise or not hasattr(y, "dtype") or "sigma" not in errors:
            raise InputError(
                "Orthogonal needs a y that is not censored, and a model that gives one value for "
                "each row of x from that row alone, with the rows on axis 0."
            )
        if squeezed(y.shape) != squeezed(shape):
            return curve, x, shape  # to be refused, as for any model
        rows, size = shape[0], sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x))
        if (y_unit := reader.units.get("y")) is not None:
            reader.units.by_label["sigma"] = y_unit.to_difference()
        sigma = _per_row("sigma", reader.array("sigma", errors["sigma"]), rows, 1)
        x_sigma = _read_x_sigma(errors["x_sigma"], self._get_column_labels(x), reader)
        x_sigma = _per_row("x_sigma", x_sigma, rows, size)
        if isinstance(x_sigma, np.ndarray) and (wrong := (x_sigma < 0).any(axis=1)).any():
            raise InputError(f"x_sigma must be 0 or more; it is not at {listing(wrong)}.")

        def cleaned(array: Any, low: float, instead: float) -> Any:
            def clean(a: Any) -> Any:
                return namespace(a).where((a >= low) & (a < np.inf), a, instead).astype(dtype)

            return elementwise(clean, array)

        # A bad y or sigma is reported under its own name, so these copies hold none.
        dtype, limits = reader.dtype, np.finfo(reader.dtype)
        y, sigma = cleaned(y, limits.min, 0), cleaned(sigma, limits.tiny, 1)
        measured = Measured(x, y.reshape((rows,)), sigma, cleaned(x_sigma, 0, np.nan))
        return OrthogonalPredictor(curve), measured, shape

    def _get_column_labels(self, x: Any) -> list[str]:
        """The reader's labels of the columns or the leaves of x, in the order of `x_sigma`."""
        is_function = isinstance(self.inner, FunctionBinding)
        inner: Any = self.inner
        if names := inner.columns if is_function else inner.features.names:
            return [format_column_label(name) for name in names]
        paths = [path for path, _ in jax.tree.leaves_with_path(x)] if is_function else [()]
        return ["x" + jax.tree_util.keystr(path) for path in paths]

    def at(self, x: Any, fitted: Predictor) -> tuple[Predictor, Any, tuple[int, ...]]:
        assert isinstance(fitted, OrthogonalPredictor)
        curve, x, shape = self.inner.at(x, fitted.curve)
        return replace(fitted, curve=curve), Measured(x), shape


def _read_x_sigma(given: Any, column_labels: list[str], reader: Reader) -> Any:
    """The errors of x, each in the unit of its column."""
    units = [reader.units.get(label) for label in column_labels]
    columns = _split_columns(given, column_labels)
    if columns is None:
        if units[0] is not None and len(set(units)) == 1:
            reader.units.by_label["x_sigma"] = units[0].to_difference()
        return reader.array("x_sigma", given)
    arrays = []
    for column_label, unit, column in zip(column_labels, units, columns, strict=True):
        label = "x_sigma" + column_label.removeprefix("x")
        if unit is not None:
            reader.units.by_label[label] = unit.to_difference()
        arrays.append(reader.array(label, column))
    xp = namespace(*arrays)
    return xp.stack(xp.broadcast_arrays(*arrays), axis=-1)


def _split_columns(given: Any, column_labels: list[str]) -> list[Any] | None:
    """The columns of a frame, by name if it has those of x; or a quantity for each column."""
    if is_frame(given):
        table = get_table_columns(given) or {name: given[name] for name in given.columns}
        by_label = {format_column_label(name): column for name, column in table.items()}
        if by_label.keys() >= set(column_labels):
            return [by_label[label] for label in column_labels]
        columns = list(by_label.values())
    elif isinstance(given, list | tuple) and is_annotated(given):
        columns = list(given)
    else:
        return None
    return columns if len(columns) == len(column_labels) else None


def _per_row(label: str, errors: Any, rows: int, size: int) -> Any:
    """(rows, size), from one value, one per column, one per row, or all of them."""
    shapes = {(): (1, 1), (rows,): (rows, 1), (size,): (1, size), (rows, size): (rows, size)}
    shape = shapes.get(squeezed(errors.shape))
    if shape is None:
        raise InputError(
            f"{label} has shape {errors.shape}, but there are {rows} rows of {size}. Give one "
            "value, one per row or one per column, or one for each."
        )
    return elementwise(
        lambda a: namespace(a).broadcast_to(a, (*a.shape[:-2], rows, size)), errors.reshape(shape)
    )


@dataclass(frozen=True, eq=False)
class Orthogonal(Model):
    """A curve through points with errors in `x` as well as in `y`. The fit needs `sigma`.

    With Gaussian noise it minimises Σ (δy² / sigma² + δx² / x_sigma²).

    Args:
        model: A function, `Linear`, `Polynomial`, `RadialBasis` or `BSpline`.
        x_sigma: One value, one per row or per column of `x`, or one for each; 0 where `x` is
            exact. Under `sigma=relative(...)`, the estimated factor scales it too.
    """

    model: Any
    x_sigma: Any

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        model = as_model(self.model)
        if not isinstance(model, Function | OfColumns):
            raise InputError(
                f"Orthogonal needs the slope in x, which {type(model).__name__} does not have. "
                "Write the curve as a function f(x, a, b, ...) with jax.numpy."
            )
        inner, x, y = model.bind(x, y, link, reader)
        return OrthogonalBinding(inner, self.x_sigma), x, y
