"""A function as a static program and the constants that it read when it was traced."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxlik.control import is_traced, record, static
from jaxlik.status import InputError
from jaxlik.tracing.jaxprs import bind, equations, evaluate
from jaxlik.tracing.keys import Dependency, Describer, Key, is_hoisted, to_numpy
from jaxlik.tracing.objects import Identity
from jaxlik.tracing.settings import TraceSettings, get_trace_settings, use_trace_settings

CACHE_SIZE = 512  # an evicted program still equals its successor; it only compares more slowly


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr whose inputs are the arrays, the hoisted floats and the arguments, in that order."""

    key: Key = dataclasses.field(repr=False)
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    tree: Any = dataclasses.field(compare=False)
    # Where each hoisted float is: which of the packed vectors, and where in it.
    places: tuple[tuple[int, int], ...] = dataclasses.field(compare=False, repr=False)
    dependencies: tuple[Dependency, ...] = dataclasses.field(compare=False, repr=False)
    settings: TraceSettings = dataclasses.field(compare=False, repr=False)
    by_row: bool = False  # the jaxpr takes one row of the first argument

    @property
    def digest(self) -> tuple[str, bool]:
        """Equal for programs that compute the same, in any process."""
        return self.key.digest, self.by_row

    def is_current(self) -> bool:
        """Whether the Python code that it calls still reads what it read when it was traced."""
        if not self.dependencies:
            return True
        with use_trace_settings(self.settings):
            return all(dependency.is_unchanged() for dependency in self.dependencies)

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        return frozenset(eqn.primitive.name for eqn in equations(self.jaxpr))

    def run(self, consts: Any, *args: Any) -> jax.Array:
        arrays, packed = consts
        leaves = self.tree.flatten_up_to(args)
        expected = self.jaxpr.invars[len(arrays) + len(self.places) :]
        leaves = [_conform(leaf, var.aval) for leaf, var in zip(leaves, expected, strict=True)]
        floats = [packed[vector][i] for vector, i in self.places]
        return jnp.asarray(jax.core.eval_jaxpr(self.jaxpr, (), *arrays, *floats, *leaves)[0])


@record
class Traced:
    """A function of pytrees of arrays that returns one array."""

    program: Program = static()
    consts: Any

    def __call__(self, *args: Any) -> jax.Array:
        if not self.program.by_row:
            return self.program.run(self.consts, *args)
        x, *rest = args

        def one(row: Any) -> jax.Array:
            row = jax.tree.map(lambda leaf: leaf[None], row)
            return self.program.run(self.consts, row, *rest).reshape(())

        return jax.vmap(one)(x)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._output.shape

    @property
    def dtype(self) -> np.dtype:
        return self._output.dtype

    @property
    def _output(self) -> Any:
        return self.program.jaxpr.outvars[0].aval

    @property
    def primitives(self) -> frozenset[str]:
        """The names of all primitives, nested ones included."""
        return self.program.primitives

    def same_as(self, other: "Traced") -> bool:
        """Whether the programs and the concrete constants are equal."""
        is_equal = self.program == other.program or self.program.digest == other.program.digest
        return is_equal and same_consts(self.consts, other.consts)


def is_current(tree: Any) -> bool:
    """`Program.is_current`, for every traced function in a pytree."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return all(leaf.program.is_current() for leaf in leaves if isinstance(leaf, Traced))


def check_current(tree: Any) -> None:
    if not is_current(tree):
        raise InputError(
            "A callback or a custom derivative has changed since the fit: it reads a variable that "
            "now has another value. Fit again, or restore the variable."
        )


def same_consts(one: Any, other: Any) -> bool:
    """NaN equals NaN, and a tracer equals anything."""
    left, right = jax.tree.leaves(one), jax.tree.leaves(other)
    return len(left) == len(right) and all(
        a is b or is_traced((a, b)) or np.array_equal(to_numpy(a), to_numpy(b), equal_nan=True)
        for a, b in zip(left, right, strict=True)
    )


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """Trace `function` as it is now, on pytrees of anything with a shape and a dtype."""
    return package(*stage(function, *args))


def stage(function: Callable[..., Any], *args: Any) -> tuple[ClosedJaxpr, Any]:
    """The jaxpr of a function, and the structure of its arguments."""
    leaves, tree = jax.tree.flatten(args)

    def staged(*flat: Any) -> list[jax.Array]:  # fresh, since JAX caches traces by function
        out = function(*jax.tree.unflatten(tree, flat))
        return [out if isinstance(out, jax.core.Tracer) else jnp.asarray(out)]

    usable = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    shapes = [_placeholder(tuple(leaf.shape), usable(leaf.dtype)) for leaf in leaves]
    return jax.make_jaxpr(staged)(*shapes), tree


def package(jaxpr: ClosedJaxpr, tree: Any) -> Traced:
    """Split a jaxpr into a shared program and its constants."""
    if any(map(_hides_arrays, jaxpr.eqns)):
        inputs: list[Any] = jaxpr.in_avals
        shapes = [_placeholder(aval.shape, aval.dtype) for aval in inputs]
        jaxpr = jax.make_jaxpr(functools.partial(evaluate, jaxpr, _inline))(*shapes)
    describer = Describer()
    key, known = _entry(Key(tree, describer.jaxpr(jaxpr, hoist=True)))
    packed, places = _pack(describer.literals)
    program = known[0] if known else None
    if program is None or not program.is_current():
        # Compiled code calls the callbacks of its own program, so no other may be equal to that.
        key = Key(key, Identity(object())) if describer.has_mutable_objects else key
        dependencies, settings = tuple(describer.dependencies), get_trace_settings()
        program = Program(key, _open(jaxpr.jaxpr), tree, places, dependencies, settings)
        if describer.has_mutable_objects or not describer.borrowed:
            known[:] = [program]
    constvars: list[Any] = jaxpr.jaxpr.constvars
    arrays = tuple(
        value if isinstance(value, jax.Array) else np.array(value, var.aval.dtype)
        for value, var in zip(jaxpr.consts, constvars, strict=True)
    )
    return Traced(program, (arrays, packed))


@functools.lru_cache(CACHE_SIZE)
def _entry(key: Key) -> tuple[Key, list[Program]]:
    """The first key equal to this one, which compares by identity, and room for its program."""
    return key, []


@functools.lru_cache(CACHE_SIZE)
def _placeholder(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _hides_arrays(eqn: JaxprEqn) -> bool:
    """Whether this is a jitted call that keeps arrays in its jaxpr, where they are no leaves."""
    if eqn.primitive.name != "jit":
        return False
    body = eqn.params["jaxpr"]
    return bool(body.consts) or any(map(_hides_arrays, body.eqns))


def _inline(eqn: JaxprEqn, *args: Any) -> list[Any]:
    return evaluate(eqn.params["jaxpr"], _inline, *args) if _hides_arrays(eqn) else bind(eqn, *args)


def _pack(literals: Sequence[Any]) -> tuple[tuple[np.ndarray, ...], tuple[tuple[int, int], ...]]:
    """One vector for each dtype, since dispatch costs by the leaf, and each literal's place."""
    groups: dict[np.dtype, list[Any]] = {}
    places = []
    for literal in literals:
        group = groups.setdefault(literal.aval.dtype, [])
        places.append((list(groups).index(literal.aval.dtype), len(group)))
        group.append(np.asarray(literal.val))
    return tuple(np.array(group, dtype) for dtype, group in groups.items()), tuple(places)


def _open(jaxpr: Jaxpr) -> Jaxpr:
    """Turn the constants and the hoisted literals into leading inputs."""
    floats, eqns = [], []
    for eqn in jaxpr.eqns:
        inputs = list(eqn.invars)
        for position, atom in enumerate(eqn.invars):
            if is_hoisted(eqn, position):
                inputs[position] = Var(atom.aval)
                floats.append(inputs[position])
        eqns.append(eqn.replace(invars=inputs))
    invars = [*jaxpr.constvars, *floats, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=invars, eqns=eqns)


def _conform(leaf: Any, aval: Any) -> jax.Array:
    """A jaxpr run on other shapes may not fail, only be wrong."""
    leaf = jnp.asarray(leaf)
    if leaf.shape != aval.shape or not (
        leaf.dtype == aval.dtype or np.can_cast(leaf.dtype, aval.dtype, "same_kind")
    ):
        raise TypeError(
            f"The function was traced for {aval.dtype}{list(aval.shape)}, "
            f"but was given {leaf.dtype}{list(leaf.shape)}."
        )
    return leaf if leaf.dtype == aval.dtype else leaf.astype(aval.dtype)
