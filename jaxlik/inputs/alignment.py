"""Pairing the rows of arguments by their labels: pandas indexes and xarray dimension names."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxlik.inputs.containers import is_frame
from jaxlik.inputs.units import get_argument_name
from jaxlik.status import InputError

Dims = tuple[Hashable, ...]
THE_FIT = "the fit"  # in a message, the source of labels that new rows must match


@dataclass
class Alignment:
    """The labels that the arguments of one call have shown so far, which the others must match."""

    # For each dimension, the first argument that had it and its size. The order is that of axes.
    sizes: dict[Hashable, tuple[str, int]] = field(default_factory=dict)
    # The same for its coordinates, and for pandas indexes by their role and length.
    coordinates: dict[Hashable, tuple[str, Any]] = field(default_factory=dict)
    indexes: dict[Hashable, tuple[str, Any]] = field(default_factory=dict)
    batch_dim: Hashable | None = None
    row_dims: Dims = ()  # those along which observations lie
    are_row_dims_complete: bool = False  # y has no other axis
    x_dims: Dims = ()  # the row dimensions that x has; its other ones are features
    x_labels: frozenset[str] = frozenset()  # of the leaves of x that had dimension names
    fitted_order: Dims = ()  # for new rows, the order of the fit's row dimensions

    def copy(self) -> "Alignment":
        tables: dict[str, Any] = {
            "sizes": self.sizes,
            "coordinates": self.coordinates,
            "indexes": self.indexes,
        }
        return replace(self, **{name: table.copy() for name, table in tables.items()})

    def to_json(self) -> dict[str, Any]:
        """What `for_new_rows` needs. Dimension names and coordinates become text."""
        return {
            "sizes": [[str(dim), size] for dim, (_, size) in self.sizes.items()],
            "coordinates": [
                [str(dim), _format_coordinates(index)]
                for dim, (_, index) in self.coordinates.items()
                if dim in self._get_kept_dims()
            ],
            "batch_dim": None if self.batch_dim is None else str(self.batch_dim),
            "row_dims": list(map(str, self.row_dims)),
            "are_row_dims_complete": self.are_row_dims_complete,
            "x_dims": list(map(str, self.x_dims)),
            "x_labels": sorted(self.x_labels),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Alignment":
        return cls(
            sizes={dim: (THE_FIT, size) for dim, size in saved["sizes"]},
            coordinates={dim: (THE_FIT, list(texts)) for dim, texts in saved["coordinates"]},
            batch_dim=saved["batch_dim"],
            row_dims=tuple(saved["row_dims"]),
            are_row_dims_complete=saved["are_row_dims_complete"],
            x_dims=tuple(saved["x_dims"]),
            x_labels=frozenset(saved["x_labels"]),
        )

    def check_index(self, label: str, value: Any, is_batched: bool = False) -> None:
        """Refuse a pandas object whose rows would be paired by position against their labels."""
        index: Any = getattr(value, "index", None)
        if not hasattr(index, "equals"):
            return
        key: Hashable = "members" if is_batched else "rows", len(index)
        _check_labels(self.indexes, key, label, index, "indexes")
        if index.name is not None:  # as from DataArray.to_series()
            self._check_coordinates(label, index.name, index)
        if is_frame(value) and get_argument_name(label) not in ("x", "x_sigma"):
            key = "columns", frozenset(value.columns)
            _check_labels(self.indexes, key, label, value.columns, "column orders")

    def _check_coordinates(self, label: str, dim: Hashable, index: Any) -> None:
        _check_labels(self.coordinates, dim, label, index, f"coordinates (indexes) along {dim!r}")

    def _register(self, label: str, array: Any) -> None:
        """Check the sizes and the coordinates of a `DataArray` against the earlier arguments."""
        for dim, size in array.sizes.items():
            first, expected = self.sizes.setdefault(dim, (label, size))
            if size != expected:
                raise InputError(
                    f"The dimension {dim!r} has size {expected} in {first}, but {size} in {label}. "
                    "Align them with xr.align()."
                )
            if dim in array.indexes:
                self._check_coordinates(label, dim, array.indexes[dim])

    def plan_x(self, leaves: Mapping[str, Any], y_ndim: int | None) -> None:
        """Decide which dimensions of these `DataArray`s are rows. y, if any, has been read."""
        all_dims = [tuple(d for d in leaf.dims if d != self.batch_dim) for leaf in leaves.values()]
        counts = Counter(dim for dims in sorted(all_dims, key=len, reverse=True) for dim in dims)
        if not self.row_dims:
            shared_dims = tuple(dim for dim in counts if counts[dim] > 1)
            leading_dims = max(all_dims, key=len)[: y_ndim or 1]
            self.row_dims = leading_dims if y_ndim or not shared_dims else shared_dims
        self.x_dims = tuple(dim for dim in self.row_dims if dim in counts)
        self.x_labels = frozenset(leaves)
        for label, leaf in sorted(leaves.items(), key=lambda item: -item[1].ndim):
            self._register(label, leaf)
        if counts and not self.x_dims:
            raise InputError(
                f"x has the dimensions {list(counts)}, but the rows have {list(self.row_dims)}. "
                "Rename them to match, or pair them by position with .values."
            )
        if len(leaves) > 1 and not self.are_row_dims_complete:
            self._refuse_equal_sizes(
                counts,
                "Give y as a DataArray, or broadcast the arrays of x with xr.broadcast()",
            )

    def for_new_rows(self, leaves: Mapping[str, Any]) -> "Alignment":
        """The alignment of a call that has these `DataArray`s in its new x."""
        kept = self._get_kept_dims()
        features = [dim for dim in kept if dim not in self.row_dims]
        new = Alignment(
            sizes={dim: (THE_FIT, self.sizes[dim][1]) for dim in kept},
            coordinates={
                dim: (THE_FIT, index) for dim, (_, index) in self.coordinates.items() if dim in kept
            },
            batch_dim=self.batch_dim,
            fitted_order=self.row_dims,
        )
        if leaves and self.x_dims:
            dims = dict.fromkeys(dim for leaf in leaves.values() for dim in leaf.dims)
            new.x_dims = _sort_known(
                [d for d in dims if d not in (*features, self.batch_dim)], self.row_dims
            )
            other_dims = [dim for dim in self.row_dims if dim in kept and dim not in dims]
            new.row_dims = _sort_known([*new.x_dims, *other_dims], self.row_dims)
            new.are_row_dims_complete = self.are_row_dims_complete
            for label, leaf in leaves.items():
                new._register(label, leaf)
        elif leaves:
            new.plan_x(leaves, None)
        return new

    def _get_kept_dims(self) -> list[Hashable]:
        """The dimensions that are the same at new rows: features of x, and outputs of the model."""
        return [d for d in self.sizes if self.x_dims and d not in (*self.x_dims, self.batch_dim)]

    def get_shape(self, dims: Iterable[Hashable]) -> tuple[int, ...]:
        return tuple(self.sizes[dim][1] for dim in dims)

    def extend_x_dims(self, output_shape: tuple[int, ...]) -> bool:
        """Give x all dimensions of y, if a model's output has only those of x. Returns whether."""
        is_partial = self.are_row_dims_complete and 0 < len(self.x_dims) < len(self.row_dims)
        if is_partial and output_shape == self.get_shape(self.x_dims):
            self.x_dims = self.row_dims
            return True
        return False

    def check_output_order(self) -> None:
        """Refuse a y whose axes a model that does not name them could pair either way."""
        if self.x_dims and self.row_dims[: len(self.x_dims)] != self.x_dims:
            self._refuse_equal_sizes(
                self.row_dims, f"Transpose y so that its dimensions begin with {list(self.x_dims)}"
            )

    def _refuse_equal_sizes(self, dims: Iterable[Hashable], remedy: str) -> None:
        """Pairing one of `dims` with another of x gives no shape error if their sizes agree."""
        for other in (dim for dim in dims if dim not in self.x_dims):
            _, size = self.sizes[other]
            if equal := [dim for dim in self.x_dims if self.sizes[dim][1] == size > 1]:
                raise InputError(
                    f"The dimensions {equal[0]!r} and {other!r} both have size {size}, so it is "
                    f"unclear which axes the model pairs. {remedy}; or pass .values."
                )

    def choose_dims(self, label: str, array: Any, is_batched: bool, is_model_input: bool) -> Dims:
        """The dimensions that a `DataArray` is to be transposed and broadcast to."""
        self._register(label, array)
        if is_batched and self.batch_dim is None:
            self.batch_dim = next((dim for dim in array.dims if dim not in self.row_dims), None)
        has_batch_dim = self.batch_dim in array.dims
        if is_batched and not has_batch_dim:
            raise InputError(
                f"{label} has one value per member, but its dimensions {list(array.dims)} lack "
                f"that of the batch, {self.batch_dim!r}."
            )
        if has_batch_dim and is_model_input and not is_batched:
            raise InputError(
                f"{label} has the batch's dimension {self.batch_dim!r}, which is axis 0 of y. Wrap "
                f"{label} in jl.each(), or transpose y so that its members are on axis 0."
            )
        own_dims = [dim for dim in array.dims if dim != self.batch_dim]
        if is_model_input:
            dims = self._choose_input_dims(label, own_dims)
        else:
            dims = self._choose_row_dims(label, own_dims) if own_dims or not is_batched else ()
        return (self.batch_dim, *dims) if has_batch_dim else dims

    def _choose_input_dims(self, label: str, own_dims: list[Hashable]) -> Dims:
        is_data = get_argument_name(label) not in ("start", "bounds")
        if not (is_data and any(dim in self.x_dims for dim in own_dims)):
            return _sort_known(own_dims, self.sizes)
        features = [dim for dim in own_dims if dim not in self.x_dims]
        return *self.x_dims, *_sort_known(features, self.sizes)

    def _choose_row_dims(self, label: str, own_dims: list[Hashable]) -> Dims:
        if not self.row_dims:
            self.row_dims = _sort_known(own_dims, self.fitted_order)
            self.are_row_dims_complete = label == "y" and bool(own_dims)
        other_dims = [dim for dim in own_dims if dim not in self.row_dims]
        if self.are_row_dims_complete and any(size > 1 for size in self.get_shape(other_dims)):
            raise InputError(
                f"{label} has the dimensions {own_dims}, but the rows have {list(self.row_dims)}. "
                "Rename them to match, or pair them by position with .values."
            )
        return *self.row_dims, *_sort_known(other_dims, self.sizes)

    def broadcast(self, values: Any, source_dims: Dims, target_dims: Dims) -> Any:
        """A view of an array with the axes `source_dims` that has the axes `target_dims`."""
        if source_dims == target_dims:
            return values
        values = values.transpose([source_dims.index(d) for d in target_dims if d in source_dims])
        values = values[tuple(slice(None) if d in source_dims else None for d in target_dims)]
        return np.broadcast_to(values, self.get_shape(target_dims))


def _check_labels(
    known: dict[Hashable, tuple[str, Any]], key: Hashable, label: str, index: Any, noun: str
) -> None:
    """Compare a pandas index with the first under `key`, which a loaded fit holds as text."""
    first, expected = known.setdefault(key, (label, index))
    is_text = isinstance(expected, list)
    is_equal = _format_coordinates(index) == expected if is_text else index.equals(expected)
    if len(index) == len(expected) and not is_equal:
        raise InputError(
            f"{first} and {label} have different {noun}, so it is unclear which values belong "
            "together. Align them with .reindex(), or pair them by position with .to_numpy()."
        )


def _format_coordinates(index: Iterable[Any]) -> list[str]:
    return list(map(str, index))


def _sort_known(dims: Iterable[Hashable], order: Collection[Hashable]) -> Dims:
    """`dims`, with those that are in `order` permuted into that order and the others unmoved."""
    dims = list(dims)
    known = iter([dim for dim in order if dim in dims])
    return tuple(next(known) if dim in order else dim for dim in dims)
