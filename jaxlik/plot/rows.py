"""The fitted rows, as plots need them."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.inputs import Axes, squeezed
from jaxlik.inputs.containers import format_column_label
from jaxlik.models.columns import ByColumn
from jaxlik.models.formula import Coded
from jaxlik.models.function import FunctionBinding
from jaxlik.models.orthogonal import Measured
from jaxlik.result import Fit


class Abscissa(NamedTuple):
    values: np.ndarray
    title: str
    as_x: Callable[[np.ndarray], Any]  # from values to what `predict` takes


def remove_padding(fit: Fit, values: Any) -> np.ndarray:
    return np.asarray(values, float)[: math.prod(fit._source().shape)]


def read_y(fit: Fit) -> np.ndarray:
    factor = fit._factor()
    return remove_padding(fit, factor.rows.y) + factor.predictors[0].level


def read_counts(fit: Fit) -> np.ndarray:
    """How often each row counts."""
    rows = fit._factor().rows
    return remove_padding(fit, np.ones(len(rows)) if rows.count is None else rows.count)


def _get_title(axes: Axes, column_names: Sequence[Any] | None) -> str:
    """The title of x, or of its one named column, with its unit."""
    if not column_names:
        return axes.titles.get("x", "x")
    return axes.titles.get(format_column_label(column_names[0]), str(column_names[0]))


def find_abscissa(fit: Fit) -> Abscissa | None:
    """x, if it is one number for each observation."""
    factor, source = fit._factor(), fit._source()
    rows, predictor = factor.rows.x[0], factor.predictors[0]
    title = source.axes.titles.get("x", "x")
    binding: Any = source.bindings[0]
    if isinstance(rows, Measured):
        rows, predictor, binding = rows.x, predictor.curve, binding.inner  # type: ignore[attr-defined]
    if isinstance(binding, FunctionBinding):
        leaves = jax.tree.leaves(rows)
        if [np.size(leaf) for leaf in leaves] != [len(factor.rows)] or squeezed(source.shape)[1:]:
            return None
        title, row = _get_title(source.axes, binding.columns), np.shape(leaves[0])[1:]
        values = remove_padding(fit, np.ravel(leaves[0]))
        return Abscissa(values, title, lambda x: jax.tree.map(lambda _: x.reshape(-1, *row), rows))
    if isinstance(binding.features, ByColumn) and binding.columns == 1:
        values = remove_padding(fit, rows[0])[:, 0] + np.ravel(predictor.origin)  # type: ignore[attr-defined]
        return Abscissa(values, _get_title(source.axes, binding.features.names), lambda x: x)
    if (x := source.axes.x) is None:
        return None
    if isinstance(binding.features, Coded):
        is_own = list(json.loads(binding.features.codings)["columns"]) == [title]  # and not vary's
        return (
            Abscissa(x, _get_title(source.axes, [title]), lambda grid: {title: grid})
            if is_own
            else None
        )
    return Abscissa(x.ravel(), title, lambda grid: grid.reshape(-1, *x.shape[1:]))
