"""The one reader of per-row arguments, which honours labels, units, masks and byte order."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxlik.inputs.alignment import Alignment
from jaxlik.inputs.arguments import Each, each, namespace, unwrapped
from jaxlik.inputs.arrays import convert_objects, convert_to_array, is_memory_mapped
from jaxlik.inputs.containers import (
    Table,
    format_column_label,
    get_table_columns,
    is_annotated,
    is_data_array,
    is_frame,
    is_null,
    map_leaves,
    split_mask,
    unwrap_series,
)
from jaxlik.inputs.units import UnitTable, get_argument_name, get_magnitude, get_unit
from jaxlik.status import InputError

PROMOTED_BYTES = 1 << 24


@dataclass
class Axes:
    """What a plot needs beyond the fitted rows."""

    titles: dict[str, str] = field(default_factory=dict)  # by label: "x", "x['a']" and "y"
    x: Any = None  # the one column that a design matrix was made from


@dataclass(frozen=True)
class _Unpacked:
    """An argument's magnitudes, in its unit and with its axes in order."""

    values: Any
    mask: np.ndarray | None = None
    has_unit: bool = False


class Reader:
    """Converts the arguments of one call, and remembers what must agree among them."""

    def __init__(
        self,
        dtype: Any = np.float64,
        drops_nan: bool = False,
        units: UnitTable | None = None,
        alignment: Alignment | None = None,
        reads_parameters: bool = False,
    ) -> None:
        """With no `units`, a quantity is refused. `reads_parameters` is for a model's values."""
        self.dtype, self.drops_nan = np.dtype(dtype), drops_nan
        self.units, self.alignment = units or UnitTable(), alignment or Alignment()
        self.reads_parameters = reads_parameters
        # With their labels: masked entries are NaN in the array, and are told from NaN by this.
        self.masks: list[tuple[str, Any]] = []
        self.axes = Axes()
        self.keeps_byte_order = False  # an array that it returned is not in native byte order

    def array(self, label: str, value: Any, lazily: bool = False) -> Any:
        """A float64 array; or, if float32 is asked for, one that `narrow` has yet to cast.

        Read `lazily`, a large array keeps its type, and is promoted block by block when it is used.
        """
        if type(value) is np.ndarray and value.dtype.kind != "O":
            return self._convert_dtype(label, value, lazily)
        is_batched = isinstance(value, Each)
        unpacked = self._unpack(label, unwrapped(value), is_batched)
        values, mask = unpacked.values, unpacked.mask
        if is_batched and values.ndim == 0:
            raise InputError(f"{label} is in jl.each(), so it needs one value per member.")
        if mask is not None:
            self.masks.append((label, Each(mask) if is_batched else mask))
            values = np.where(mask, None, values) if values.dtype == object else values
            values = np.where(mask, np.nan, self._convert_dtype(label, values, False))
        values = self._convert_dtype(label, values, lazily)
        return Each(values) if is_batched else values

    def tree(self, label: str, value: Any) -> Any:
        """A pytree of arrays. A list or tuple of numbers is one array."""
        if isinstance(value, Each):
            members = value.values
            if isinstance(members, Mapping):
                members = dict(members)
            elif isinstance(members, list) or jax.tree_util.all_leaves([members]):
                return self.array(label, value)
            return self.tree(label, jax.tree.map(each, members))
        if isinstance(value, np.ndarray | jax.Array | numbers.Number):
            return self.array(label, value)
        return map_leaves(self.array, label, value)

    def read_labels(self, label: str, value: Any) -> tuple[Any, np.ndarray | None]:
        """An array of any dtype whose values are only compared with each other, and its mask."""
        if is_frame(value) and len(value.columns) == 1:
            value = value[next(iter(value.columns))]
        unpacked = self._unpack(label, value)
        return unpacked.values, unpacked.mask

    def strip(self, label: str, value: Any) -> Any:
        """An annotated value as a plain or masked array of its own dtype; any other unchanged."""
        if not is_annotated(unwrap_series(unwrapped(value))):
            return value
        if isinstance(value, Each):
            return self.array(label, value)
        unpacked = self._unpack(label, value)
        values, mask = unpacked.values, unpacked.mask
        if mask is None:
            return values
        self.masks.append((label, mask))
        if values.dtype.kind == "f":  # many of NumPy's functions ignore a mask
            values = np.where(mask, np.nan, values)
        return np.ma.array(values, mask=mask)

    def wrap_table(self, x: Any) -> Any:
        """An astropy or Arrow table, or a structured array, as a frame; any other x unchanged."""
        columns = get_table_columns(x)
        return x if columns is None else Table(columns, self.strip)

    def narrow(self, label: str, value: Any) -> Any:
        """The array in the fit's precision, unless that would blur its values together."""
        if self.dtype in (value.dtype, np.float64):
            return value
        wide = unwrapped(value)
        if isinstance(wide, np.ndarray) and wide.size > 1 and np.isfinite(wide).any():
            finite = wide[np.isfinite(wide)]
            size, spread = np.abs(finite).max(), np.ptp(finite)
            limits = np.finfo(self.dtype)
            if 0 < spread < 1e3 * limits.eps * size or size > limits.max:
                raise InputError(
                    f"{label} reaches {size:.3g} but spans only {spread:.3g}, which float32 cannot "
                    "resolve. Subtract an origin from it, or use dtype=jnp.float64."
                )
        return value.astype(self.dtype)

    def add_units_to_titles(self) -> None:
        """Complete the axes' titles, as in "flux [Jy]", once every argument has been read."""
        for label, unit in self.units.by_label.items():
            if get_argument_name(label) in ("x", "y") and unit.symbol:
                column_name = label.removeprefix("x['").removesuffix("']")
                title = self.axes.titles.get(label, column_name)
                self.axes.titles[label] = f"{title} [{unit.symbol}]"
                self.axes.titles.setdefault(get_argument_name(label), self.axes.titles[label])

    def same_index(self, label: str, value: Any) -> None:
        """Refuse pandas objects whose rows would be paired by position against their labels."""
        self.alignment.check_index(label, value)

    def _convert_dtype(self, label: str, value: Any, lazily: bool) -> Any:
        if value.dtype == np.float64 or value.dtype == self.dtype:
            return value
        is_large = isinstance(value, np.ndarray) and value.nbytes >= PROMOTED_BYTES
        is_deferred = lazily and is_large and value.dtype.kind in "iuf" and self.dtype == np.float64
        # JAX accepts no other byte order, so only a file, which may exceed the memory, keeps one.
        if is_deferred and (value.dtype.isnative or is_memory_mapped(value)):
            self.keeps_byte_order |= not value.dtype.isnative
            return value
        if value.dtype.kind == "c":
            raise InputError(
                f"{label} is complex. Stack its real and imaginary parts, as in "
                "np.stack([z.real, z.imag], axis=-1), and have the model return the same."
            )
        if value.dtype.kind in "mM":
            raise InputError(
                f"{label} holds dates or durations, which have no natural unit. Convert them to "
                "numbers, as in (t - t.min()) / np.timedelta64(1, 's')."
            )
        if value.dtype.kind in "OSUT":
            return convert_objects(label, value)
        is_jax = isinstance(value, jax.Array)
        return value.astype(jax.dtypes.canonicalize_dtype(np.float64) if is_jax else np.float64)

    def _unpack(self, label: str, value: Any, is_batched: bool = False) -> _Unpacked:
        if isinstance(value, jax.Array | float | int):
            return _Unpacked(convert_to_array(label, value))
        if value is None:
            raise InputError(f"{label} is missing.")
        self.alignment.check_index(label, value, is_batched)
        if isinstance(name := getattr(value, "name", None), str) and name:
            self.axes.titles[label] = name
        if is_data_array(value):
            return self._unpack_data_array(label, value, is_batched)
        if (columns := get_table_columns(value)) is not None:
            return self._unpack_items(label, list(columns.values()), axis=-1)
        if is_frame(value):
            return _Unpacked(self._read_matrix(label, value, is_batched))
        if isinstance(value, Mapping):
            raise InputError(
                f"{label} must be an array or a data frame; got {type(value).__name__} with the "
                f"keys {list(value)}."
            )
        value = unwrap_series(value)
        if not is_annotated(value):
            return _Unpacked(convert_to_array(label, value))
        if isinstance(value, list | tuple):
            return self._unpack_items(label, value, axis=0)
        data, mask = split_mask(get_magnitude(value))
        values, unit = convert_to_array(label, data), get_unit(value) or get_unit(data)
        if unit is not None:
            values = self.units.convert(label, values, unit)
        has_mask = mask is not None and mask.any()
        return _Unpacked(values, mask if has_mask else None, unit is not None)

    def _unpack_data_array(self, label: str, array: Any, is_batched: bool) -> _Unpacked:
        is_model_input = self.reads_parameters or get_argument_name(label) in ("x", "x_sigma")
        dims = self.alignment.choose_dims(label, array, is_batched, is_model_input)
        unpacked = self._unpack(label, array.data)
        values, mask = (
            None if part is None else self.alignment.broadcast(part, array.dims, dims)
            for part in (unpacked.values, unpacked.mask)
        )
        return _Unpacked(values, mask, unpacked.has_unit)

    def _unpack_items(self, label: str, items: Sequence[Any], axis: int) -> _Unpacked:
        """Items that each have a unit, a mask or dimension names, stacked along a new axis."""
        parts = []
        for index, item in enumerate(items):
            # A tuple of scalars is one row of a fit whose x was a tuple of arrays.
            own_label = f"{label}[{index}]" if f"{label}[{index}]" in self.units.by_label else label
            parts.append(self._unpack(own_label, np.nan if is_null(item) else item))
        has_unit = any(part.has_unit for part in parts)
        for index, part in enumerate(parts if has_unit else ()):
            if not part.has_unit and part.mask is None and np.isfinite(part.values).any():
                raise InputError(
                    f"{label} holds quantities, but its item {index} has no unit. Give it one."
                )
        if len({part.values.shape for part in parts}) > 1:
            raise InputError(
                f"{label} has items of different shapes. Pad them with NaN, and pass "
                "missing='drop'."
            )
        arrays = [part.values for part in parts]
        values = namespace(*arrays).stack(arrays, axis)
        if all(part.mask is None for part in parts):
            return _Unpacked(values, None, has_unit)
        masks = [np.zeros(p.values.shape, bool) if p.mask is None else p.mask for p in parts]
        return _Unpacked(values, np.stack(masks, axis), has_unit)

    def _read_matrix(self, label: str, frame: Any, is_batched: bool) -> np.ndarray:
        kinds = {str(dtype).lower() for dtype in getattr(frame, "dtypes", [object])}
        is_plain = kinds <= {"float64", "float32", "int64"}
        if is_plain and (whole := np.asarray(frame)).dtype != object:
            return whole
        # Column by column, since a frame's own conversion turns dates into numbers.
        if len(set(frame.columns)) < len(frame.columns):
            raise InputError(f"{label} has columns of the same name: {list(frame.columns)}.")
        columns = []
        for name in frame.columns:
            column_label = format_column_label(name, label)
            column = self.array(column_label, Each(frame[name]) if is_batched else frame[name])
            columns.append(np.atleast_1d(unwrapped(column)))
            if columns[-1].ndim > 1:
                raise InputError(
                    f"{column_label} has shape {columns[-1].shape}, but a matrix needs one number "
                    "per row in each column. Split it into several columns."
                )
        return np.stack(columns).T


def named_columns(x: Any, names: Sequence[Any], reader: Reader) -> list[Any]:
    """These columns of a frame or a dict, as arrays."""
    known = list(getattr(x, "columns", x))
    if absent := [name for name in names if name not in known]:
        raise InputError(f"x lacks the column {absent[0]!r}, which the fit had; it has {known}.")
    return [reader.array(format_column_label(name), x[name]) for name in names]


def by_name(x: Any, names: Sequence[Any] | None) -> Any:
    """A frame or a dict as a matrix of these columns, in this order; anything else as it is."""
    if names is None or not (is_frame(x) or isinstance(x, Mapping)):
        return x
    if is_frame(x) and list(x.columns) == list(names):
        return x
    columns = named_columns(x, names, Reader())
    xp = namespace(*columns)
    return xp.column_stack(xp.broadcast_arrays(*columns))
