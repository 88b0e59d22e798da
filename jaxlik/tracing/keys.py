"""Hashable descriptions of jaxprs, equal only where values and derivatives are."""

import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxlik.tracing.jaxprs import JAXPRS, bind, closed, placeholders
from jaxlik.tracing.objects import VALUE_TYPES, Identity, ObjectDescriber

CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_JAX_CUSTOM = {
    name
    for module in (jax.nn, jax.scipy.special)
    for name, value in vars(module).items()
    if isinstance(value, jax.custom_jvp)
}


class Key:
    """A tuple that is hashed once."""

    def __init__(self, *parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Key) and self.parts == other.parts)

    @functools.cached_property
    def digest(self) -> str:
        """The same in every process. It leaves out the parts that are known by identity alone."""
        return hashlib.blake2b(_serialize(self.parts).encode()).hexdigest()


def _serialize(part: object) -> str:
    if isinstance(part, Key):
        return part.digest
    if isinstance(part, tuple):
        return f"({','.join(map(_serialize, part))})"
    if isinstance(part, frozenset):
        return f"{{{','.join(sorted(map(_serialize, part)))}}}"
    if isinstance(part, jax.tree_util.PyTreeDef):  # whose `repr` may hold addresses
        return _serialize(Describer().value(part))
    return part.__qualname__ if isinstance(part, type) else repr(part)


class Dependency(NamedTuple):
    """Python code in a jaxpr that runs after the trace, when it may read other values."""

    describe: Callable[["Describer"], Hashable]
    description: Hashable  # at the time of the trace

    def is_unchanged(self) -> bool:
        return Key(self.describe(Describer())).digest == Key(self.description).digest


# JAX reuses the jaxpr of a jitted function, so most nested calls are described once.
_described: weakref.WeakKeyDictionary[Any, Key] = weakref.WeakKeyDictionary()


def to_numpy(array: Any) -> np.ndarray:
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array)


def contents(array: Any) -> Hashable:
    if isinstance(array, jax.core.Tracer):
        return array.aval  # left in a closure-converted jaxpr, whose caller passes its value
    array = to_numpy(array)
    data = array.tobytes()
    return array.shape, array.dtype, hashlib.blake2b(data).digest() if array.ndim else data


def is_hoisted(eqn: JaxprEqn, position: int) -> bool:
    """Whether an input is a float to pass as an argument. XLA simplifies fixed powers."""
    atom = eqn.invars[position]
    return (
        isinstance(atom, Literal)
        and not atom.aval.shape  # type: ignore[attr-defined]
        and getattr(atom.aval.dtype, "kind", None) == "f"  # type: ignore[attr-defined]
        and (eqn.primitive.name, position) != ("pow", 1)
    )


class Describer:
    """One walk over a jaxpr."""

    def __init__(self) -> None:
        self.literals: list[Any] = []  # those left out of the key, in order
        self.borrowed = 0  # arrays and Python functions that the jaxpr keeps alive
        self.open_rules: set[Hashable] = set()
        self.dependencies: list[Dependency] = []
        self.has_mutable_objects = False  # such as callbacks, which compiled code goes on calling

    def jaxpr(self, jaxpr: ClosedJaxpr, hoist: bool = False) -> Key:
        """All but the values of the constants and, with `hoist`, of the float literals."""
        inner = jaxpr.jaxpr
        inputs: list[Any] = [*inner.constvars, *inner.invars]
        numbers = {var: i for i, var in enumerate(inputs)}
        parts: list[Hashable] = [len(inner.constvars)]
        parts += [(v.aval.shape, v.aval.dtype, v.aval.weak_type) for v in inputs]

        def read(atom: Any) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, contents(atom.val)
            return numbers[atom]

        for eqn in inner.eqns:
            parts.append(eqn.primitive)
            for position, atom in enumerate(eqn.invars):
                if hoist and is_hoisted(eqn, position):
                    self.literals.append(atom)
                    parts.append(atom.aval)
                else:
                    parts.append(read(atom))
            parts.append(self.options(eqn))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        return Key(*parts, tuple(map(read, inner.outvars)))

    def options(self, eqn: JaxprEqn) -> Hashable:
        if eqn.primitive.name in CUSTOM:
            return self.value(eqn.params["call_jaxpr"]), self.rule(eqn)
        return tuple([(name, self.value(value)) for name, value in eqn.params.items()])

    def value(self, value: Any) -> Hashable:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, tuple | list):
            return tuple([self.value(item) for item in value])
        if isinstance(value, JAXPRS):
            return _described.get(value) or self.body(value)
        if isinstance(value, float | np.generic | np.ndarray | jax.Array):
            return contents(value)
        if isinstance(value, VALUE_TYPES):
            return type(value).__name__, cast(Hashable, value)
        if type(value).__name__ == "UnspecifiedValue":  # in every jitted call, so it must be fast
            return "unspecified"
        return self.describe_object(value)

    def describe_object(self, value: object) -> Hashable:
        describer = ObjectDescriber(self.value)
        description = Key(describer.describe_root(value))
        if describer.is_mutable:
            self.borrowed += 1
            self.has_mutable_objects = True
            self.dependencies.append(
                Dependency(lambda new: new.describe_object(value), description)
            )
        return description

    def body(self, jaxpr: Any) -> Key:
        before, whole = self.borrowed, closed(jaxpr)
        self.borrowed += len(whole.consts)
        key = Key(self.jaxpr(whole), *map(contents, whole.consts))
        if self.borrowed == before:
            _described[jaxpr] = key
        return key

    def rule(self, eqn: JaxprEqn) -> Hashable:
        """A custom derivative is a Python function until it is traced, so trace it."""
        self.borrowed += 1
        primal = eqn.params["call_jaxpr"]
        source = primal.jaxpr.debug_info.func_src_info or ""
        name, _, path = source.partition(" at ")
        rewrapped = any(e.primitive.name in CUSTOM for e in primal.eqns)
        if name in _JAX_CUSTOM and path.startswith(_JAX_FOLDER) and not rewrapped:
            return name
        if source in self.open_rules:  # most rules call the function that they belong to
            return None
        self.open_rules.add(source)
        try:
            description: Hashable = self.body(_derivative(eqn))
        except Exception:  # it is raised again if a derivative is ever needed
            return Identity(object())
        finally:
            self.open_rules.remove(source)
        # JAX keeps the trace of every other rule, but calls a backward rule each time.
        is_backward = eqn.primitive.name == "custom_vjp_call"
        if is_backward and not self.open_rules and not path.startswith(_JAX_FOLDER):
            self.dependencies.append(Dependency(lambda new: new.rule(eqn), description))
        return description


def _derivative(eqn: JaxprEqn) -> ClosedJaxpr:
    """In all inputs but the leading ones that the rule closes over, in which it has none.

    An equation that was bound a second time no longer says how many those are.
    """
    for const_count in range(eqn.params["num_consts"], len(eqn.invars)):
        try:
            return _trace_derivative(eqn, const_count)
        except Exception as error:
            if type(error).__name__ != "CustomVJPException":  # which JAX does not export
                raise
    return _trace_derivative(eqn, len(eqn.invars))


def _trace_derivative(eqn: JaxprEqn, const_count: int) -> ClosedJaxpr:
    def is_float(array: Any) -> bool:
        return jnp.issubdtype(array.dtype, jnp.inexact)

    def differentiate(*inputs: Any) -> Any:
        consts, args = inputs[:const_count], inputs[const_count:]

        def call(*floats: Any) -> list[Any]:
            rest = iter(floats)
            outs = bind(eqn, *consts, *[next(rest) if is_float(a) else a for a in args])
            return list(filter(is_float, outs))

        floats = list(filter(is_float, args))
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(call, floats, [a.copy() for a in floats])
        outs, pull_back = jax.vjp(call, *floats)
        return outs, pull_back([out.copy() for out in outs])  # a copy is another variable

    return jax.make_jaxpr(differentiate)(*placeholders(eqn.invars))
