"""The arguments that are dicts by parameter name: `start`, `fixed`, `bounds` and `prior`."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.inputs import Each, Reader, elementwise, namespace, squeezed
from jaxlik.inputs.alignment import Alignment
from jaxlik.models.base import Free
from jaxlik.parameters import Layout, Slot
from jaxlik.problem import Prior
from jaxlik.signatures import Constraint, Parameter
from jaxlik.status import InputError
from jaxlik.tracing import Traced, trace
from jaxlik.user_code import explained


class Entry(NamedTuple):
    """A parameter of one term."""

    name: str  # in the fit
    bare: str  # without the term's prefix
    parameter: Parameter
    of_noise: bool
    needs_start: bool


@dataclass(frozen=True)
class Options:
    start: Any = None
    fixed: Any = None
    bounds: Any = None
    prior: Any = None
    missing: str = "raise"
    dtype: Any = jnp.float64
    shared: Sequence[str] = ()
    is_batch: bool = False

    def by_start(self) -> list["Options"]:
        """One set of options for each start of a multi-start."""
        if not isinstance(self.start, list | tuple):
            return [self]
        if not self.start:
            raise InputError("start is an empty list. Give a dict by name, or a list of them.")
        return [replace(self, start=start) for start in self.start]

    def get(self, kind: str, entry: Entry) -> Any:
        given = getattr(self, kind) or {}
        return given.get(entry.name, given.get(entry.bare))

    def check_names(self, entries: list[Entry]) -> None:
        known = list(dict.fromkeys(entry.name for entry in entries))
        allowed = {*known, *(entry.bare for entry in entries)}
        for kind in ("start", "fixed", "bounds", "prior"):
            given = getattr(self, kind)
            if given is not None and not isinstance(given, Mapping):
                raise InputError(f"{kind} must be a dict by parameter name. The names are {known}.")
            for name in given or ():
                if name not in allowed:
                    close = difflib.get_close_matches(str(name), [*allowed], 1)
                    close = [f"noise.{name}"] if f"noise.{name}" in allowed else close
                    hint = f" Did you mean {close[0]!r}?" if close else ""
                    raise InputError(
                        f"{kind} has the unknown name {name!r}. The parameters are {known}.{hint}"
                    )


def read_value(label: str, value: Any, dtype: Any, alignment: Alignment) -> Any:
    """A parameter's value. It has no known unit, and its labels must match those of the data."""
    if type(value) is float:
        return np.array(value, dtype)
    reader = Reader(dtype, alignment=alignment, reads_parameters=True)
    return jax.tree.map(lambda leaf: leaf.astype(dtype), reader.tree(label, value))


def check_value(label: str, value: Any, constraint: Constraint) -> None:
    low, high = constraint.limits
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, np.ndarray):
            inside = (leaf >= low) & (leaf <= high) if high == 1 else (leaf > low) & (leaf < high)
            if not inside.all():
                raise InputError(f"{label} must be {constraint}; got {leaf[~inside].ravel()[0]:g}.")


class LayoutBuilder:
    """Reads each parameter's settings once, and collects them."""

    def __init__(self, options: Options, dtype: Any) -> None:
        self.options, self.dtype = options, dtype
        self.slots: dict[str, Slot] = {}
        self.fixed: dict[str, Any] = {}
        self.start: dict[str, Any] = {}
        self.bounds: dict[str, Any] = {}
        self.priors: dict[str, Prior] = {}
        self.examples: dict[str, Any] = {}  # a value of each parameter's shape

    def layout(self) -> Layout:
        slots = sorted(self.slots.values(), key=lambda slot: slot.of_noise)
        return Layout(tuple(slots), self.dtype, self.fixed, self.start, self.bounds)

    def is_pinned(self, entry: Entry) -> bool:
        return (
            entry.name in self.fixed
            or entry.name in self.bounds
            or entry.bare in self.options.shared
        )

    def add(self, entry: Entry, alignment: Alignment, fixed: Any = None) -> Any:
        """Returns a value of the parameter's shape. `fixed` is a value that was read already."""
        name, parameter = entry.name, entry.parameter
        if name in self.examples:
            return self._again(entry)
        if fixed is None and (fixed := self.options.get("fixed", entry)) is not None:
            fixed = read_value(f"fixed[{name!r}]", fixed, self.dtype, alignment)
        if fixed is not None:
            # A null model may put a parameter on its limit, such as an amplitude at 0.
            is_allowed = (
                parameter.name != "beta" if entry.of_noise else not isinstance(parameter, Free)
            )
            if not (
                is_allowed and _is_at_limit(fixed, parameter) and (entry.of_noise or fixed == 0)
            ):
                check_value(f"fixed[{name!r}]", fixed, parameter.constraint)
            self.fixed[name] = self.examples[name] = self._shaped("fixed", entry, fixed)
            return self.fixed[name]

        start = self.options.get("start", entry)
        if start is not None:
            start = read_value(f"start[{name!r}]", start, self.dtype, alignment)
        if entry.of_noise and _is_at_limit(start, parameter):
            start = None  # from a fit that ended there: a search cannot begin at a limit
        is_default = start is None and parameter.default is not None
        if is_default:
            start = read_value(f"start[{name!r}]", parameter.default, self.dtype, alignment)
        if start is None and entry.needs_start:
            raise InputError(
                f"{name!r} has no start. Pass start={{{name!r}: value}}, or give the argument a "
                "default."
            )
        if start is not None:
            check_value(f"start[{name!r}]", start, parameter.constraint)
            self.start[name] = start = self._shaped("start", entry, start)
        example = np.zeros(getattr(parameter, "shape", ()), self.dtype) if start is None else start
        leaves, tree = jax.tree.flatten(example)
        shapes = tuple(leaf.shape for leaf in leaves)
        size = sum(map(math.prod, shapes)) - getattr(parameter, "has_spare", False)
        flags = entry.of_noise, getattr(parameter, "is_unit_vector", False)
        self.slots[name] = Slot(name, parameter.constraint, tree, shapes, size, *flags)
        self.examples[name] = example
        if (bounds := self.options.get("bounds", entry)) is not None:
            self._add_bounds(entry, bounds, is_default, alignment)
        if (prior := self.options.get("prior", entry)) is not None:
            self._add_prior(entry, prior)
        return example

    def _again(self, entry: Entry) -> Any:
        example, slot = self.examples[entry.name], self.slots.get(entry.name)
        parameter, shape = entry.parameter, getattr(example, "shape", None)
        is_other_shape = isinstance(parameter, Free) and parameter.shape != shape
        if is_other_shape or (slot and slot.constraint is not parameter.constraint):
            raise InputError(
                f"{entry.name!r} is shared, but its shape or its annotation differs between terms."
            )
        if slot and slot.size != slot.reported_size:
            raise InputError(f"{entry.name!r} is a direction or a line's point, so not shareable.")
        return example

    def _shaped(self, kind: str, entry: Entry, value: Any) -> Any:
        parameter = entry.parameter
        if not isinstance(parameter, Free):
            return value
        if not hasattr(value, "shape") or squeezed(value.shape) != squeezed(parameter.shape):
            found = getattr(value, "shape", type(value).__name__)
            raise InputError(
                f"{kind}[{entry.name!r}] must have shape {parameter.shape}; got {found}."
            )
        if parameter.is_unit_vector and isinstance(value, np.ndarray) and not value.any():
            raise InputError(f"{kind}[{entry.name!r}] is a direction, so it cannot be zero.")
        return value.reshape(parameter.shape)

    def _add_bounds(
        self, entry: Entry, bounds: Any, is_default: bool, alignment: Alignment
    ) -> None:
        name, slot = entry.name, self.slots[entry.name]
        label = f"bounds[{name!r}]"
        if isinstance(bounds, Each):
            pair = bounds.values
            pair = pair if isinstance(pair, tuple) else np.moveaxis(pair, 1, 0)
            bounds = [end if end is None else Each(end) for end in pair]
        if not hasattr(bounds, "__len__") or len(bounds) != 2:
            raise InputError(f"{label} must be (low, high), with None for an open end.")
        if slot.size != slot.reported_size:
            raise InputError(
                f"{name!r} is a direction or a line's point, and takes no bounds. Fix it, or give "
                "it a prior."
            )
        low, high = (
            read_value(label, open_end if end is None else end, self.dtype, alignment)
            for end, open_end in zip(bounds, (-math.inf, math.inf), strict=True)
        )
        for end in (low, high):
            if getattr(end, "shape", None) not in ((), *slot.shapes[:1]) or (
                end.shape and len(slot.shapes) > 1
            ):
                raise InputError(
                    f"Each end of {label} must be one number, or have the parameter's shape."
                )
        ends = isinstance(low, np.ndarray) and isinstance(high, np.ndarray)
        least, most = slot.constraint.limits
        if ends and not np.all((low <= high) & (high > least) & (low < most)):
            raise InputError(
                f"{label} leaves no room: it must have low ≤ high, and be {slot.constraint}."
            )
        self.bounds[name] = low, high
        start = self.start.get(name)
        if is_default:
            self.start[name] = jax.tree.map(
                lambda v: elementwise(namespace(low, high).clip, v, low, high), start
            )
        elif ends and any(
            isinstance(v, np.ndarray) and np.any((v < low) | (v > high))
            for v in jax.tree.leaves(start)
        ):
            raise InputError(f"start[{name!r}] = {start} is outside {label} = ({low}, {high}).")

    def _add_prior(self, entry: Entry, prior: Any) -> None:
        label = f"prior[{entry.name!r}]"
        if not callable(prior):
            raise InputError(f"{label} must be a log-density, such as jl.prior.normal(0, 1).")
        with explained(label):
            density = traced_prior(prior, self.examples[entry.name])
        kink = None if entry.of_noise else getattr(prior, "kink", None)
        self.priors[entry.name] = Prior(density, kink)


def traced_prior(prior: Any, example: Any) -> Traced:
    return trace(lambda value: sum(map(jnp.sum, jax.tree.leaves(prior(value)))), example)


def _is_at_limit(value: Any, parameter: Parameter) -> bool:
    is_scalar = isinstance(value, np.ndarray) and value.ndim == 0
    constraint = parameter.constraint
    return is_scalar and constraint is not Constraint.REAL and value in constraint.limits
