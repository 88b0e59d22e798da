"""The labels and units of a fit's inputs, which later inputs must agree with."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from jaxlik.inputs import Each, Reader, is_frame
from jaxlik.inputs.alignment import Alignment
from jaxlik.inputs.containers import Table, get_table_columns, is_data_array, map_leaves
from jaxlik.inputs.units import Unit, UnitTable


@dataclass(frozen=True, eq=False)
class Metadata:
    """What one term's inputs carried beside their numbers.

    Two are equal if they convert new rows alike, since `jit` reuses a program for equal ones.
    """

    units: Mapping[str, Unit] = field(default_factory=dict)
    alignment: Alignment = field(default_factory=Alignment)
    is_uniform: bool = False  # every row has one distribution, so new values belong to no row

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metadata) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def _get_key(self) -> Hashable:
        return frozenset(self.units.items()), self.alignment.row_dims, self.alignment.x_dims

    def convert_x(self, x: Any) -> Any:
        """New rows, in the units and the dimension order of the fitted ones.

        A quantity that had no unit in the fit is left as it is, to be refused if the model uses it.
        """
        if x is None or (type(x) is np.ndarray and x.dtype.kind == "f"):
            return x
        if get_table_columns(x) is not None:
            return self.make_reader(x).wrap_table(x)
        if is_frame(x):
            has_column_units = any(label.startswith("x[") for label in self.units)
            columns = {name: x[name] for name in x.columns} if has_column_units else None
            return x if columns is None else Table(columns, self.make_reader(x).strip)
        data_arrays = self._select_data_arrays(x)
        if not (self.units or data_arrays):
            return x
        reader = self.make_reader(x)

        def convert_leaf(label: str, leaf: Any) -> Any:
            is_first_item_known = f"{label}[0]" in self.units
            is_known = label in data_arrays or is_first_item_known or reader.units.get(label)
            return reader.strip(label, leaf) if is_known else leaf

        return map_leaves(convert_leaf, "x", x)

    def make_reader(self, x: Any = None) -> Reader:
        """A reader of per-row arguments that accompany the new rows `x`, or the fitted rows."""
        units = UnitTable(dict(self.units))
        if x is None:
            return Reader(units=units, alignment=None if self.is_uniform else self.alignment.copy())
        reader = Reader(
            units=units, alignment=self.alignment.for_new_rows(self._select_data_arrays(x))
        )
        if not isinstance(x, np.ndarray):
            map_leaves(reader.same_index, "x", x)
        return reader

    def read_labels(self, label: str, value: Any) -> tuple[Any, np.ndarray | None]:
        """A label for each fitted row, and the mask of the labels."""
        return Reader(alignment=self.alignment.copy()).read_labels(label, value)

    def _select_data_arrays(self, x: Any) -> dict[str, Any]:
        """A Dataset may have further variables, whose dimensions do not concern the model."""
        leaves = find_data_arrays(x)
        fitted = {label: leaves[label] for label in leaves if label in self.alignment.x_labels}
        return fitted or leaves

    def to_json(self) -> dict[str, Any]:
        """The part that a saved fit needs, as JSON data. It holds no label of a fitted row."""
        units = {label: asdict(replace(unit, native=None)) for label, unit in self.units.items()}
        return {
            "units": units,
            "dimensions": self.alignment.to_json(),
            "is_uniform": self.is_uniform,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        if not saved:  # format 1
            return cls()
        units = {label: Unit(**unit | {"native": None}) for label, unit in saved["units"].items()}
        return cls(units, Alignment.from_json(saved["dimensions"]), saved["is_uniform"])


def find_data_arrays(x: Any) -> dict[str, Any]:
    """The `DataArray`s among the leaves of x, by label."""
    leaves: dict[str, Any] = {}

    def collect_leaf(label: str, leaf: Any) -> None:
        if isinstance(leaf, Each):
            map_leaves(collect_leaf, label, leaf.values)
        elif is_data_array(leaf):
            leaves[label] = leaf

    if "xarray" in sys.modules and not isinstance(x, np.ndarray):
        map_leaves(collect_leaf, "x", x)
    return leaves
