"""Batches of fits: a leaf with more axes than one fit gives it has one value per member."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxlik.control import compiled, record, static
from jaxlik.inputs import Each, unwrapped
from jaxlik.inputs.arrays import is_byte_swapped


def on_host(tree: Any) -> Any:
    """Concrete results as read-only NumPy values; traced ones as they are."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.generic) or (isinstance(leaf, jax.Array) and not is_at_hand(leaf)):
            return leaf
        array = np.asarray(leaf).view()
        array.flags.writeable = False
        return array[()] if array.ndim == 0 else array

    return jax.tree.map(convert, tree)


def is_at_hand(array: jax.Array) -> bool:
    """Whether this process has all of its values."""
    if isinstance(array, jax.core.Tracer):
        return False
    return array.is_fully_addressable or array.is_fully_replicated


def ranks_of(tree: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(tree))


@record
class _SwappedArray:
    """An array in non-native byte order, as bits that JAX accepts.

    Compiled code restores it, so a function that does not use the array does not copy it.
    """

    bits: Any
    dtype: np.dtype = static()

    @classmethod
    def from_array(cls, array: np.ndarray) -> "_SwappedArray":
        return cls(array.view(f"u{array.itemsize}"), array.dtype.newbyteorder("="))

    def restore_values(self) -> jax.Array:
        octets = jax.lax.bitcast_convert_type(self.bits, np.uint8)
        return jax.lax.bitcast_convert_type(octets[..., ::-1], self.dtype)


def for_each_member(
    function: Callable[..., Any], fit: Any, ranks: tuple[int, ...], args: Any, **settings: Any
) -> Any:
    """`function(*fit, *args, **settings)`, compiled and mapped over the fit's batch axes.

    An argument in `Each` has one value per member. The settings are static.
    """
    own, tree = jax.tree.flatten((fit, args))
    leaves = [unwrapped(leaf) for leaf in own]
    extra = [np.ndim(leaf) - rank for leaf, rank in zip(leaves, ranks, strict=False)]
    extra += [int(isinstance(leaf, Each)) for leaf in own[len(ranks) :]]
    leaves = [_SwappedArray.from_array(a) if is_byte_swapped(a) else a for a in leaves]
    return _mapped(function, tree, tuple(extra), tuple(settings.items()), leaves)


@partial(compiled, static_argnums=(0, 1, 2, 3))
def _mapped(
    function: Callable[..., Any],
    tree: Any,
    extra: tuple[int, ...],
    settings: Any,
    leaves: list[Any],
) -> Any:
    def one(*leaves: Any) -> Any:
        fit, args = tree.unflatten(leaves)
        return function(*fit, *args, **dict(settings))

    for level in reversed(range(max(extra, default=0))):
        one = jax.vmap(one, tuple(0 if more > level else None for more in extra))
    return one(*(a.restore_values() if isinstance(a, _SwappedArray) else a for a in leaves))
