"""Hashable descriptions of the Python objects in a jaxpr: callbacks, solvers and their closures.

Each trace makes such objects anew, so their identity says nothing. Two are described alike if they
have the same code and can read the same values.
"""

import dataclasses
import dis
import enum
import functools
import os
import sys
from collections.abc import Callable, Hashable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import cast

import jax
import numpy as np
from jax.extend.core import Primitive

from jaxlik.tracing.jaxprs import JAXPRS

# These compare by value, hold no code, and have the same `repr` in every process.
VALUE_TYPES = (
    bytes,
    complex,
    enum.Enum,
    np.dtype,
    Primitive,
    jax.core.AbstractValue,
    jax.Device,
    jax.sharding.AbstractMesh,
    jax.sharding.Mesh,
    jax.sharding.Sharding,
)
_CACHING_WRAPPERS = (type(jax.jit(abs)), type(functools.cache(abs)))
_PACKAGE_DIRECTORIES = frozenset({"site-packages", "dist-packages"})
_MUTATING_METHODS = frozenset({"add", "append", "extend", "setdefault", "update"})
_PICKLE_PROTOCOL = 4  # the last one that passes arrays as arrays


class Identity:
    """An object that is equal to itself alone, and means nothing in another process."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __repr__(self) -> str:
        return type(self.value).__qualname__


class ObjectDescriber:
    """One walk over an object. `describe_data` describes the arrays and jaxprs within it."""

    def __init__(self, describe_data: Callable[[object], Hashable]) -> None:
        self.describe_data = describe_data
        self.is_mutable = False  # it reaches a user's function, or a NumPy array
        # Of a user's module or instance, only the attributes that some user's code names count.
        self.attribute_names = {"__call__"}
        self.ancestors: list[int] = []

    def describe_root(self, value: object) -> Hashable:
        while True:
            name_count = len(self.attribute_names)
            description = self.describe(value)
            if len(self.attribute_names) == name_count:
                return description

    def describe(self, value: object) -> Hashable:
        if value is None or isinstance(value, (int, str, *VALUE_TYPES)):
            return type(value).__name__, cast(Hashable, value)
        if isinstance(value, jax.core.Tracer):  # a closure can use only its shape and its dtype
            return value.aval
        if isinstance(value, (float, np.generic, jax.Array, *JAXPRS)):
            return type(value) is float, self.describe_data(value)
        if isinstance(value, np.ndarray):
            self.is_mutable = True
            return (
                self.describe(value.tolist())
                if value.dtype.hasobject
                else self.describe_data(value)
            )
        if id(value) in self.ancestors:
            return "cycle", self.ancestors.index(id(value))
        self.ancestors.append(id(value))
        try:
            return self._describe_composite(value)
        finally:
            self.ancestors.pop()

    def _describe_composite(self, value: object) -> Hashable:
        match value:
            case tuple() | list():
                return type(value).__qualname__, *map(self.describe, value)
            case set() | frozenset():
                return frozenset(map(self.describe, value))
            case dict():
                return self.describe(list(value.items()))
            case jax.tree_util.PyTreeDef():
                return self.describe((value.node_data(), value.children()))
            case FunctionType():
                return self._describe_function(value)
            case MethodType():
                return self.describe((value.__func__, value.__self__))
            case property():
                return self.describe(value.fget)
            case staticmethod() | classmethod():
                return self.describe(value.__func__)
            case ModuleType() if _is_library(value.__name__):
                return value.__name__
            case ModuleType():
                return self._describe_attributes(vars(value))
            case type() if _is_library(value.__module__):
                return value
            case type():
                return (
                    value.__qualname__,
                    self._describe_attributes(vars(value)),
                    self.describe(value.__bases__),
                )
        if isinstance(value, _CACHING_WRAPPERS):
            return self.describe(value.__wrapped__)  # type: ignore[union-attr]
        is_plain = type(value).__base__ is object and not dataclasses.is_dataclass(value)
        if is_plain and hasattr(value, "__dict__") and not _is_library(type(value).__module__):
            return self.describe(type(value)), self._describe_attributes(vars(value))
        return self._describe_state(value)

    def _describe_attributes(self, attributes: Mapping[str, object]) -> Hashable:
        names = sorted(self.attribute_names & attributes.keys())
        return self.describe({name: attributes[name] for name in names})

    def _describe_state(self, value: object) -> Hashable:
        """By what `pickle` would store."""
        if type(value) is object:  # a sentinel
            return Identity(value)
        try:
            reduced = value.__reduce_ex__(_PICKLE_PROTOCOL)
        except Exception:  # each class refuses in its own way
            return getattr(value, "__name__", None), Identity(value)
        if isinstance(reduced, str):
            return reduced, Identity(value)
        constructor_and_state, item_iterators = reduced[:3], reduced[3:5]
        return self.describe(
            (constructor_and_state, [list(items or ()) for items in item_iterators])
        )

    def _describe_function(self, function: FunctionType) -> Hashable:
        code = function.__code__
        variables: dict[str, object] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                variables[name] = cell.cell_contents
            except ValueError:  # it is not assigned yet
                continue
        module_name = function.__globals__.get("__name__")
        if module_name == "equinox._errors":
            variables.pop("stack", None)  # for its error messages; it differs at each call site
        if not _is_library(module_name):
            self.is_mutable = True
            names, written = _find_names(code)
            self.attribute_names |= names - written
            known = function.__globals__
            variables = {name: known[name] for name in sorted(names) if name in known} | variables
            # A call counter, a log or a memo table changes on every call, and changes no result.
            for name in written & variables.keys():
                if not isinstance(variables[name], ModuleType | np.ndarray | float):  # as np.add
                    variables[name] = None
            variables |= {
                f".{k}": v for k, v in vars(function).items() if k in self.attribute_names
            }
        defaults = function.__defaults__, function.__kwdefaults__
        return _describe_code(code), self.describe((variables, defaults))


@functools.cache
def _is_library(module_name: str | None) -> bool:
    """Whether a module is installed, so that its globals are taken to be constant."""
    package = str(module_name).partition(".")[0]
    if package == "jaxlik" or package in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and not _PACKAGE_DIRECTORIES.isdisjoint(path.split(os.sep))


@functools.lru_cache(1024)
def _describe_code(code: CodeType) -> Hashable:
    """Without its file and its line numbers."""

    def describe_constant(constant: object) -> Hashable:
        if isinstance(constant, CodeType):
            return _describe_code(constant)
        return constant if isinstance(constant, frozenset) else repr(constant)

    return code.co_code, code.co_names, tuple(map(describe_constant, code.co_consts))


@functools.lru_cache(1024)
def _find_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and attributes that `code` names, and those that it assigns or mutates."""
    names, written = set(code.co_names), set()
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            written.add(instruction.argval)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            following = instructions[index + 1 : index + 3]
            if following[0].opname == "LOAD_ATTR":
                is_mutated = following[0].argval in _MUTATING_METHODS
            else:  # as in `table[key] = ...` or `table[key] += ...`
                is_mutated = following[-1].opname in ("STORE_SUBSCR", "COPY")
            if is_mutated:
                written.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_names, inner_written = _find_names(constant)
            names |= inner_names
            written |= inner_written
    return frozenset(names), frozenset(written - set(code.co_cellvars))
