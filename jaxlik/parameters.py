"""Named parameters, and the one flat vector θ that the solvers move."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import record, static
from jaxlik.signatures import Constraint

# A linear model with more named weights, such as a formula with a factor of many levels, gets them
# as one vector: a slice and a concatenation for each would dominate the compile time.
MAX_UNPACKED_SCALARS = 32


@dataclass(frozen=True)
class Slot:
    """A free parameter: a scalar, an array or a pytree."""

    name: str
    constraint: Constraint
    tree: Any
    shapes: tuple[tuple[int, ...], ...]  # of its leaves, as reported
    size: int  # its coordinates in θ: one fewer than reported for a unit vector, or a line's point
    of_noise: bool
    is_unit_vector: bool

    @cached_property
    def reported_size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unflatten(self, flat: Any) -> Any:
        """The value from its scalars, which lie on the last axis."""
        if flat.shape[-1] != self.reported_size:
            return flat
        leaves, start = [], 0
        for shape in self.shapes:
            end = start + math.prod(shape)
            leaves.append(flat[..., start:end].reshape(flat.shape[:-1] + shape))
            start = end
        return self.tree.unflatten(leaves)

    def labels(self) -> list[str]:
        """One per reported scalar."""
        paths = jax.tree_util.tree_leaves_with_path(self.tree.unflatten(range(len(self.shapes))))
        return [
            self.name + jax.tree_util.keystr(path) + (str(list(index)) if index else "")
            for (path, _), shape in zip(paths, self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]


@record
class PackedScalars(Sequence[Array]):
    """A list of scalars that is stored as one vector, which `flatten` returns unchanged."""

    vector: Array

    def __len__(self) -> int:
        return len(self.vector)

    def __getitem__(self, index: Any) -> Any:
        return self.vector[index]

    def __iter__(self) -> Iterator[Array]:
        return iter(jnp.unstack(self.vector))


def flatten(values: Any) -> Array:
    """All leaves as one vector. Adjacent NumPy leaves are joined before they are traced."""
    pieces: list[Any] = []
    for is_numpy, run in groupby(jax.tree.leaves(values), lambda a: isinstance(a, np.ndarray)):
        leaves = list(run)
        pieces += [np.concatenate(leaves, axis=None)] if is_numpy else map(jnp.ravel, leaves)
    return jnp.concatenate(pieces) if pieces else jnp.zeros(0)


@record
class Layout:
    """The free parameters in the order of θ, the model's first, and what the user set."""

    slots: tuple[Slot, ...] = static()
    dtype: Any = static()
    fixed: dict[str, Any]
    start: dict[str, Any]
    bounds: dict[str, tuple[Any, Any]]
    # The names of weights that are unpacked as `PackedScalars`. The free ones are adjacent in θ.
    packed: tuple[tuple[str, ...], ...] = static(default=())

    @cached_property
    def size(self) -> int:
        return sum(slot.size for slot in self.slots)

    @cached_property
    def places(self) -> dict[str, tuple[Slot, int]]:
        """Each free parameter's slot, and where it begins in θ."""
        offsets = np.cumsum([0] + [slot.size for slot in self.slots]).tolist()
        return {slot.name: (slot, at) for slot, at in zip(self.slots, offsets, strict=False)}

    def positions(self, names: Iterable[str]) -> np.ndarray:
        """Where the free ones of these parameters lie in θ."""
        found = [self.places[name] for name in names if name in self.places]
        return np.array([at + i for slot, at in found for i in range(slot.size)], int)

    @property
    def coordinate_indices(self) -> np.ndarray:
        """For each reported scalar, its index in θ. A unit vector's last two scalars share one."""
        return np.concatenate(
            [
                at + np.minimum(np.arange(s.reported_size), s.size - 1)
                for s, at in self.places.values()
            ]
        )

    def mask(self, names: Iterable[str]) -> np.ndarray:
        chosen = set(names)
        return np.repeat([s.name in chosen for s in self.slots], [s.size for s in self.slots])

    @property
    def of_noise(self) -> np.ndarray:
        return self.mask(slot.name for slot in self.slots if slot.of_noise)

    @property
    def logarithmic(self) -> np.ndarray:
        """The coordinates that are a log or a logit, and so have no units."""
        return self.mask(s.name for s in self.slots if s.constraint is not Constraint.REAL)

    @property
    def is_positive(self) -> np.ndarray:
        return self.mask(s.name for s in self.slots if s.constraint is Constraint.POSITIVE)

    def unpack(self, names: Sequence[str], coordinates: Array | Sequence[Array]) -> list[Any]:
        """The values of these parameters, from the coordinates of the free ones among them.

        Given a list of scalars, autodiff sees which parts of a formula each one leaves alone.
        """
        if names in self.packed:
            return cast(list[Any], self._unpack_as_vector(names, coordinates))
        values, at = [], 0
        for name in names:
            if name in self.fixed:
                values.append(self.fixed[name])
                continue
            slot, _ = self.places[name]
            if slot.shapes == ((),) and jax.tree_util.treedef_is_leaf(slot.tree):
                values.append(slot.constraint.apply(coordinates[at]))
            else:
                flat = jnp.asarray(coordinates[at : at + slot.size], self.dtype)
                values.append(slot.unflatten(slot.constraint.apply(flat)))
            at += slot.size
        return values

    def _unpack_as_vector(self, names: Sequence[str], coordinates: Any) -> PackedScalars:
        is_fixed = np.array([name in self.fixed for name in names])
        vector = jnp.asarray(coordinates, self.dtype)
        if is_fixed.any():
            fixed = flatten([self.fixed[name] for name in names if name in self.fixed])
            vector = spread_out(vector, np.flatnonzero(~is_fixed), len(names))
            vector += spread_out(fixed, np.flatnonzero(is_fixed), len(names))
        return PackedScalars(vector)

    def name_values(self, names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
        """The values by name, for `flatten` or `pack`.

        The free ones of packed weights are one vector, under the first of their names.
        """
        if names not in self.packed:
            return dict(zip(names, values, strict=True))
        free = np.flatnonzero([name in self.places for name in names])
        named: dict[str, Any] = {names[index]: None for index in free}
        return named | {names[free[0]]: part(flatten(values), free)}

    def part(self, names: Sequence[str], theta: Array) -> Array:
        return part(theta, self.positions(names))

    def values(self, names: Sequence[str], theta: Array) -> list[Any]:
        return self.unpack(names, self.part(names, theta))

    def pack(self, values: Mapping[str, Any]) -> Array:
        """θ from a value for every free parameter."""
        slots = [slot for slot in self.slots if values[slot.name] is not None]
        pieces = [slot.constraint.invert(flatten(values[slot.name])) for slot in slots]
        return flatten(pieces).astype(self.dtype)

    def box(self) -> tuple[Array, Array] | None:
        """The bounds on θ, if there are any."""
        if not self.bounds:
            return None

        def end(slot: Slot, side: int) -> Any:
            if slot.name not in self.bounds:
                return np.full(slot.size, (-np.inf, np.inf)[side], self.dtype)
            bound = jnp.clip(jnp.ravel(self.bounds[slot.name][side]), *slot.constraint.limits)
            return jnp.broadcast_to(slot.constraint.invert(bound), (slot.size,))

        low, high = (flatten([end(slot, side) for slot in self.slots]) for side in (0, 1))
        return low, high

    def clip(self, theta: Array) -> Array:
        box = self.box()
        return theta if box is None else jnp.clip(theta, *box)

    def by_name(self, reported: Any) -> dict[str, Any]:
        """A dict from reported scalars, which lie on the last axis."""
        named, at = {}, 0
        for slot in self.slots:
            named[slot.name] = slot.unflatten(reported[..., at : at + slot.reported_size])
            at += slot.reported_size
        return named

    def as_reported(self, per_slot: Iterable[Any]) -> np.ndarray:
        """One value per slot, repeated for each of its reported scalars."""
        return np.repeat(list(per_slot), [slot.reported_size for slot in self.slots])


def part(array: Array, positions: np.ndarray) -> Array:
    """`array[positions]`, as a slice where it is one: XLA is slow to gather."""
    if len(positions) == 0:
        return array[:0]
    is_run = np.array_equal(positions, np.arange(positions[0], positions[0] + len(positions)))
    return array[positions[0] : positions[-1] + 1] if is_run else array[positions]


def spread_out(values: Array, positions: np.ndarray, size: int) -> Array:
    """An array of this size with `values` at `positions` on axis 0, and zeros elsewhere."""
    if np.array_equal(positions, np.arange(len(positions))):
        return jnp.pad(values, [(0, size - len(positions))] + [(0, 0)] * (values.ndim - 1))
    return jnp.zeros((size, *values.shape[1:]), values.dtype).at[positions].add(values)
