"""From a container of plain values to a NumPy or JAX array."""

import mmap
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxlik.inputs.arguments import Each, listing, unwrapped
from jaxlik.inputs.containers import get_class, is_null
from jaxlik.status import InputError


def convert_to_array(label: str, value: Any) -> np.ndarray | jax.Array:
    """The values in their own dtype. Nulls among objects become NaN."""
    if isinstance(value, jax.Array):
        return np.asarray(value) if _is_in_host_memory(value) else _partitionable(value)
    if isinstance(value, list | tuple) and any(isinstance(v, jax.core.Tracer) for v in value):
        return jnp.asarray(value)
    if isinstance(value, get_class("pyarrow", "ChunkedArray")):
        value = value.combine_chunks()  # a chunked dictionary converts its nulls to a level
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            f"{label} has rows of different lengths. Pad them with NaN, and pass missing='drop'."
        ) from None
    if array.dtype.kind == "O" and hasattr(value, "isna"):
        return np.where(np.asarray(value.isna()), np.nan, array)
    return array


def is_memory_mapped(array: np.ndarray) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, mmap.mmap)


def is_byte_swapped(leaf: Any) -> bool:
    """Whether the leaf has non-native byte order, which JAX does not accept."""
    array = unwrapped(leaf)
    return isinstance(array, np.ndarray) and not array.dtype.isnative


def convert_byte_order[T](tree: T) -> T:
    """The pytree with a copy in native byte order of each leaf that needs one."""

    def convert_leaf(leaf: np.ndarray | Each) -> np.ndarray | Each:
        return leaf.astype(leaf.dtype.newbyteorder("=")) if is_byte_swapped(leaf) else leaf

    return jax.tree.map(convert_leaf, tree)


def _is_in_host_memory(array: jax.Array) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    return [device.platform for device in array.sharding.device_set] == ["cpu"]  # type: ignore[attr-defined]


def _partitionable(array: jax.Array) -> jax.Array:
    """The same shards, on a mesh that leaves it to XLA how the work is divided."""
    sharding = None if isinstance(array, jax.core.Tracer) else array.sharding
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return array
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)  # type: ignore[arg-type]
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(
        array.shape, NamedSharding(mesh, sharding.spec), shards
    )


def convert_objects(label: str, array: np.ndarray) -> np.ndarray:
    items = [None if is_null(item) else item for item in array.ravel().tolist()]
    wrong = [not (item is None or _is_real(item)) for item in items]
    if any(wrong):
        # One odd entry makes a whole column text: that entry is the one to show.
        odd = [flag and not _is_numeral(item) for flag, item in zip(wrong, items, strict=True)]
        wrong = odd if any(odd) else wrong
        example = items[wrong.index(True)]
        remedy = (
            "(t - t.min()) / np.timedelta64(1, 's')"
            if hasattr(example, "isoformat")
            else "pd.to_numeric(); for categories, use a formula"
        )
        raise InputError(
            f"{label} must hold numbers; found {example!r} at "
            f"{listing(np.reshape(wrong, array.shape))}. Convert it first, as with {remedy}."
        )
    return np.array(items, float).reshape(array.shape)  # None becomes NaN


def _is_real(item: Any) -> bool:
    return isinstance(item, numbers.Number | np.bool_) and not isinstance(item, complex)


def _is_numeral(item: Any) -> bool:
    return isinstance(item, str) and item.lstrip("-").replace(".", "", 1).isdigit()
