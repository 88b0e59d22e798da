"""Recognising other libraries' containers, without importing those libraries."""

import copy
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

# Containers whose unit, mask or dimension names `np.asarray` would discard.
ANNOTATED_CLASSES = (
    ("numpy.ma", "MaskedArray"),
    ("astropy.units", "Quantity"),
    ("astropy.utils.masked", "Masked"),
    ("astropy.table", "Column"),
    ("astropy.nddata", "NDData"),
    ("pint", "Quantity"),
    ("xarray", "DataArray"),
)


def get_class(module: str, name: str) -> Any:
    """A class for `isinstance`. If its module is not imported, no value can be an instance."""
    return getattr(sys.modules.get(module), name, ())


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def is_data_array(value: Any) -> bool:
    return isinstance(value, get_class("xarray", "DataArray"))


def is_null(item: Any) -> bool:
    """Whether the item is None or `pd.NA`."""
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None)


def is_annotated(value: Any) -> bool:
    """Whether the value, or an item of a nested list, has a unit, a mask or dimension names."""
    classes = tuple(get_class(module, name) for module, name in ANNOTATED_CLASSES)

    def has_instance(items: Iterable[Any]) -> bool:
        types = set(map(type, items))
        if any(issubclass(item_type, classes) for item_type in types):
            return True
        is_nested = any(issubclass(item_type, list | tuple) for item_type in types)
        return is_nested and any(has_instance(i) for i in items if isinstance(i, list | tuple))

    return has_instance([value])


def unwrap_series(value: Any) -> Any:
    """The quantities in a pandas Series or in an array of objects; any other value unchanged."""
    is_series = isinstance(value, get_class("pandas", "Series"))
    stored = value.values if is_series and isinstance(value.dtype, np.dtype) else value
    if type(stored) is np.ndarray:
        stored = stored.tolist() if stored.dtype == object else value
    return stored if stored is not value and is_annotated(stored) else value


def split_mask(value: Any) -> tuple[Any, np.ndarray | None]:
    """The data of a masked container and its mask; any other value and None."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getdata(value), np.ma.getmaskarray(value)
    if isinstance(value, get_class("astropy.utils.masked", "Masked")):
        return value.unmasked, np.asarray(value.mask)
    if isinstance(value, get_class("astropy.nddata", "NDData")):
        mask = None if value.mask is None else np.broadcast_to(value.mask != 0, value.data.shape)
        return value.data, mask
    return value, None


def is_one_array(value: Any) -> bool:
    """Whether a list or a tuple is an array of scalars, and not a pytree of arrays."""
    if not isinstance(value, list | tuple):
        return False
    if all(isinstance(item, numbers.Number | np.generic) or is_null(item) for item in value):
        return True
    if all(map(_is_scalar, value)):
        return True
    return isinstance(value, list) and all(map(is_one_array, value))


def _is_scalar(item: Any) -> bool:
    if isinstance(item, get_class("pint", "Quantity")):
        item = item.magnitude
    return isinstance(item, numbers.Number) or is_null(item) or getattr(item, "shape", None) == ()


def map_leaves(function: Callable[[str, Any], Any], label: str, tree: Any) -> Any:
    """`function(leaf's label, leaf)` for each array of a pytree, labelled as in `x['a']`."""
    return jax.tree_util.tree_map_with_path(
        lambda path, leaf: function(label + jax.tree_util.keystr(path), leaf),
        dict(tree) if isinstance(tree, Mapping) else tree,
        is_leaf=is_one_array,
    )


def format_column_label(name: Any, label: str = "x") -> str:
    return f"{label}[{name!r}]"


def get_table_columns(value: Any) -> dict[str, Any] | None:
    """The columns of an astropy or Arrow table, or of a structured array; None for other values."""
    if isinstance(value, np.ndarray):
        names = value.dtype.names
    elif isinstance(
        value, (get_class("astropy.table", "Table"), get_class("astropy.table", "Row"))
    ):
        names = value.colnames
    elif isinstance(value, (get_class("pyarrow", "Table"), get_class("pyarrow", "RecordBatch"))):
        names = value.column_names
    else:
        names = None
    return None if names is None else {name: value[name] for name in names}


class Table:
    """A frame whose columns pass through `read_column(label, column)` when they are first used.

    So the unit and the mask of a column that the model does not use have no effect.
    """

    def __init__(
        self, columns: Mapping[Any, Any], read_column: Callable[[str, Any], Any] | None = None
    ) -> None:
        self.columns = list(columns)
        self._values, self._read_column = dict(columns), read_column
        self._used: set[Any] = set()

    def __getitem__(self, name: Any) -> Any:
        if name not in self._used and self._read_column is not None:
            self._values[name] = self._read_column(format_column_label(name), self._values[name])
        self._used.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns)

    def __len__(self) -> int:
        """The row count. A scalar column applies to every row."""
        return next(iter(self.get_lengths()), 1)

    def __copy__(self) -> "Table":
        """An independent copy of the columns that have been used."""
        return Table({name: copy.deepcopy(self[name]) for name in self if name in self._used})

    def get_lengths(self) -> list[int]:
        """The lengths of the columns that are not scalars."""
        columns = self._values.values()
        return [len(c) for c in columns if isinstance(c, list | tuple) or _has_axis(c)]


def _has_axis(column: Any) -> bool:
    # An Arrow array has no `ndim`, and converting it would copy it.
    is_sized = hasattr(column, "__len__") and not isinstance(column, str | bytes)
    return is_sized and getattr(column, "ndim", 1) > 0
