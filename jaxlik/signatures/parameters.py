"""The parameters of a user's function, read from its signature."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from jaxlik.compat import get_signature
from jaxlik.signatures.annotations import read_constraint
from jaxlik.signatures.constraints import Constraint
from jaxlik.signatures.scopes import Scope
from jaxlik.status import InputError


@dataclass(frozen=True, eq=False)
class Parameter:
    name: str
    constraint: Constraint = Constraint.REAL
    default: Any = None


@dataclass(frozen=True, eq=False)
class Signature:
    """A function's parameters, and how to pass them."""

    parameters: tuple[Parameter, ...]
    positional: int  # this many go by position, since wrappers such as vmap treat keywords apart

    def call(self, function: Callable[..., Any], leading: tuple, values: Mapping[str, Any]) -> Any:
        names = [parameter.name for parameter in self.parameters]
        keywords = {name: values[name] for name in names[self.positional :]}
        return function(*leading, *(values[name] for name in names[: self.positional]), **keywords)


def read_signature(function: Callable[..., Any], role: str, leading: tuple[str, ...]) -> Signature:
    """The arguments after the `leading` ones, less those bound by `partial` or set to an option."""
    form = f"f({', '.join(leading)}, a, b, ...)"
    try:
        arguments = list(get_signature(function).parameters.values())
    except (TypeError, ValueError):
        raise InputError(f"{role} must be a function {form}; got {function!r}.") from None
    for argument in arguments:
        if argument.kind is argument.VAR_POSITIONAL:
            raise InputError(
                f"{role} takes *{argument.name}, so its parameters have no names. Write it as "
                f"{form}; one parameter may be an array."
            )
    if sum(argument.kind < argument.KEYWORD_ONLY for argument in arguments) < len(leading):
        raise InputError(f"{role} must be a function {form}; it takes too few arguments.")

    bound, scope = _unwrap(function)
    parameters, positional = [], 0
    for position, argument in enumerate(arguments[len(leading) :]):
        default = None if argument.default is argument.empty else argument.default
        is_option = argument.default is not argument.empty and not _is_numeric(default)
        if is_option or argument.name in bound or argument.kind is argument.VAR_KEYWORD:
            continue
        constraint = Constraint.REAL
        if argument.annotation is not argument.empty:
            constraint = read_constraint(argument.annotation, scope, f"{argument.name!r} in {role}")
        parameters.append(Parameter(argument.name, constraint, default))
        positional += position == positional and argument.kind < argument.KEYWORD_ONLY
    return Signature(tuple(parameters), positional)


def _unwrap(function: Any) -> tuple[set[str], Scope]:
    """The names bound by `partial`, and the scope of the function or the method inside."""
    bound: set[str] = set()
    while isinstance(function := inspect.unwrap(function), partial):
        bound |= function.keywords.keys()
        function = function.func
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    return bound, Scope(getattr(function, "__globals__", {}), getattr(function, "__code__", None))


def _is_numeric(value: Any) -> bool:
    leaves = jax.tree.leaves(value)
    return bool(leaves) and all(
        (isinstance(leaf, numbers.Real) and not isinstance(leaf, bool))
        or hasattr(leaf, "__array__")
        for leaf in leaves
    )
