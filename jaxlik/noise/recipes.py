"""The public call behind a noise, by which it is cached, pickled and saved."""

import importlib
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from jaxlik.control import is_traced
from jaxlik.inputs.units import get_unit
from jaxlik.status import InputError

_HOLD_CODE = ("Noise", "define", "vary")
_made: WeakValueDictionary[tuple, Any] = WeakValueDictionary()


class Origin(NamedTuple):
    name: str  # in jaxlik.noise, or "radial"
    arguments: tuple | None = None  # None if the name is the noise itself
    keywords: dict[str, Any] | None = None

    def rebuild(self) -> Any:
        if self.name == "radial" and self.arguments:
            noise, dimensions = self.arguments
            return noise.radial(dimensions)
        found = getattr(importlib.import_module("jaxlik.noise"), self.name)
        return found if self.arguments is None else found(*self.arguments, **self.keywords or {})

    def recipe(self) -> dict[str, Any] | None:
        if self.name in _HOLD_CODE or is_traced(self.arguments):
            return None
        if self.arguments is None:
            return {"name": self.name}
        if any(getattr(argument, "recipe", {}) is None for argument in self.arguments):
            return None
        return {"name": self.name, "arguments": [getattr(a, "recipe", a) for a in self.arguments]}


def stamp[T](noise: T, origin: Origin) -> T:
    object.__setattr__(noise, "origin", origin)
    return noise


def remember[T](name: str, build: Callable[..., T], *arguments: Any) -> T:
    """`build(*arguments)`: one object for equal arguments, so that it is compiled only once."""
    if is_traced(arguments):
        return stamp(build(*arguments), Origin(name, arguments))
    noise = _made.get((name, arguments))
    if noise is None:
        noise = _made[name, arguments] = stamp(build(*arguments), Origin(name, arguments))
    return noise


def number(value: Any, name: str) -> Any:
    """A factory's argument as a Python float, which never widens float32, or as a tracer."""
    if (unit := get_unit(value)) is not None and not unit.is_plain_number:
        raise InputError(f"{name} is in {unit}, but a noise knows no unit. Pass a plain number.")
    array = value if is_traced(value) and hasattr(value, "dtype") else np.asarray(value, object)
    if array.ndim == 0 and is_traced(array):
        return array
    if array.ndim or not isinstance(array.item(), numbers.Real):
        raise InputError(f"{name} must be a single number; got {value!r}.")
    return float(array.item())


def from_recipe(recipe: Any) -> Any:
    """The noise whose `recipe` this is. It calls only our own factories, with numbers."""
    names = {*importlib.import_module("jaxlik.noise").__all__, "radial"}.difference(_HOLD_CODE)
    try:
        arguments = recipe.get("arguments")
        if arguments is not None:
            arguments = tuple(from_recipe(a) if isinstance(a, dict) else a for a in arguments)
        if recipe["name"] in names:
            noise = Origin(recipe["name"], arguments).rebuild()
            if noise.recipe == recipe:
                return noise
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        pass
    raise InputError("The saved noise is damaged, or comes from a newer version of jaxlik.")
