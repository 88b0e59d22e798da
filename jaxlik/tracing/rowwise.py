"""Proving that a function works row by row, so that its rows may be padded, split or sampled.

It must trace at a symbolic length, without using the length as a number; at a
length that marks the row axis, only operations that keep rows apart may touch that axis; and
the traces at that length, at the real one and at one row must do the same things.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxlik.tracing.jaxprs import ELEMENTWISE, JAXPRS, bodies, equations
from jaxlik.tracing.keys import CUSTOM, Describer, contents
from jaxlik.tracing.settings import get_trace_context
from jaxlik.tracing.traced import CACHE_SIZE, Program, Traced, package, same_consts, stage

MARK = 100_003  # a prime, so no reshaping of other axes makes it

_LAYOUT = {"broadcast_in_dim", "reshape", "squeeze"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "remat2", "checkpoint", "cond", "while", "scan"}
# These cannot mix rows without losing the row axis, changing its length or making a second one.
_SAFE = ELEMENTWISE | set(
    """
    argmax argmin bitcast_convert_type device_put reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum broadcast_in_dim dot_general dynamic_slice slice split squeeze stack
    tile transpose unstack
    """.split()  # noqa: SIM905
)
# These work along the axes that one option names.
_ALONG = {
    **dict.fromkeys(["cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"], "axis"),
    **dict.fromkeys(["concatenate", "iota", "sort"], "dimension"),
    "rev": "dimensions",
}


def trace_rows(function: Callable[..., Any], x: Any, params: Any) -> tuple[Traced, Traced | None]:
    """Trace `function(x, params)`; if it provably works row by row, also for any length.

    The second takes `x` of any length n and returns shape (n,).
    """
    jaxpr, tree = stage(function, x, params)
    whole = package(jaxpr, tree)
    lengths = {tuple(leaf.shape[:1]) for leaf in jax.tree.leaves(x)}
    if lengths != {whole.shape[:1]} or not whole.shape or whole.shape[1:] not in ((), (1,)):
        return whole, None
    # x / 10 and x / len(x) can be one program, so a verdict is also for this code and these floats.
    floats = tuple(vector.tobytes() for vector in whole.consts[1])
    verdict = _verdict(whole.program.key, _authors(jaxpr), floats, get_trace_context())
    if not verdict or not (verdict[0] is None or verdict[0].is_current()):
        try:
            verdict[:] = [_row_program(function, x, params, jaxpr, whole)]
        except Exception:  # it does not work at every length
            verdict[:] = [None]
    return whole, None if verdict[0] is None else Traced(verdict[0], whole.consts)


@functools.lru_cache(CACHE_SIZE)
def _verdict(*key: Hashable) -> list[Program | None]:
    return []


@functools.cache
def _any_length() -> Any:
    return jax.export.symbolic_shape("rows")[0]


def _authors(jaxpr: ClosedJaxpr) -> Hashable:
    """The code that was running, below `stage`, when the equations were made."""
    found: dict[int, CodeType] = {}
    for eqn in equations(jaxpr):
        traceback: Any = eqn.source_info.traceback
        for code in traceback.raw_frames()[0] if traceback else ():
            if code.co_filename == stage.__code__.co_filename:
                break
            found[id(code)] = code
    return tuple(found.values())


def _row_program(
    function: Callable[..., Any], x: Any, params: Any, jaxpr: ClosedJaxpr, whole: Traced
) -> Program | None:
    def at(length: Any) -> tuple[ClosedJaxpr, Any]:
        rows = jax.tree.map(lambda a: jax.ShapeDtypeStruct((length, *a.shape[1:]), a.dtype), x)
        return stage(function, rows, params)

    if any(eqn.primitive.name == "dim_as_value" for eqn in equations(at(_any_length())[0])):
        return None
    marked, tree = at(MARK)
    probe = package(marked, tree)
    if probe.shape != (MARK, *whole.shape[1:]) or marked.effects:
        return None
    if not all(map(_keeps_rows_apart, equations(marked))):
        return None
    single, _ = at(1)
    one = package(single, tree)
    agree = (
        math.prod(one.shape) == 1
        and _skeleton(marked, 1) == _skeleton(single, 1)
        and _skeleton(marked, whole.shape[0]) == _skeleton(jaxpr, whole.shape[0])
        and same_consts(whole.consts, probe.consts)
        and same_consts(whole.consts, one.consts)
    )
    return dataclasses.replace(one.program, by_row=True) if agree else None


def _keeps_rows_apart(eqn: JaxprEqn) -> bool:
    name, options = _operation(eqn)
    ins, outs = _shapes(eqn.invars), _shapes(eqn.outvars)
    if not any(MARK in shape for shape in ins + outs):
        return True
    if name in _CALLS:  # their bodies are judged like any other equations
        return options.get("length") != MARK
    if any(shape.count(MARK) != 1 for shape in outs):
        return False
    axis = outs[0].index(MARK)
    if name in _ALONG:
        return axis not in jax.tree.leaves(options[_ALONG[name]])
    if name == "SearchSorted":
        return MARK not in ins[0]
    if name == "pad":
        return not any(options["padding_config"][axis])
    if name == "reshape":
        before = math.prod(ins[0][: ins[0].index(MARK)])
        return options["dimensions"] is None and before == math.prod(outs[0][:axis])
    if name == "gather":
        table, indices = ins
        if MARK not in table:
            return MARK in indices[:-1]
        own = table.index(MARK)
        paired = own in options["dimension_numbers"].operand_batching_dims
        return paired or options["slice_sizes"][own] == MARK
    return name in _SAFE and (name == "broadcast_in_dim" or any(MARK in shape for shape in ins))


def _operation(eqn: JaxprEqn) -> tuple[str, dict[str, Any]]:
    """A name and options. Newer JAX has one primitive that carries several operations."""
    if eqn.primitive.name == "call_hi_primitive":
        operation, *_ = eqn.params.values()
        return type(operation).__name__, operation.params
    return eqn.primitive.name, eqn.params


def _shapes(atoms: Any) -> list[tuple[int, ...]]:
    return [atom.aval.shape for atom in atoms]


def _skeleton(jaxpr: ClosedJaxpr, length: int) -> list[Any]:
    """What a jaxpr does if the mark is `length`, less the layout steps that JAX skips at 1."""
    inner = jaxpr.jaxpr
    names: dict[Any, Any] = {var: i for i, var in enumerate([*inner.constvars, *inner.invars])}
    steps: list[Any] = []

    def read(atom: Any) -> Any:
        return contents(atom.val) if isinstance(atom, Literal) else names[atom]

    def resize(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [resize(item) for item in value]
        if isinstance(value, JAXPRS):
            return None
        return length if isinstance(value, int) and value == MARK else Describer().value(value)

    for eqn in inner.eqns:
        (name, given), inputs = _operation(eqn), [read(atom) for atom in eqn.invars]
        shapes = resize(_shapes([*eqn.invars, *eqn.outvars]))
        if name in _LAYOUT:
            names[eqn.outvars[0]] = inputs[0]
            continue
        names.update({var: (len(steps), i) for i, var in enumerate(eqn.outvars)})
        # The length may appear in a shape, but not as an exponent or as a loop's trip count.
        values = () if name in CUSTOM else given.values()
        options = [value if isinstance(value, int) else resize(value) for value in values]
        nested = [(_skeleton(b, length), [*map(contents, b.consts)]) for b in bodies(eqn)]
        steps.append((name, inputs, options, nested, [math.prod(s) > 1 and s for s in shapes]))
    return [*steps, [read(atom) for atom in inner.outvars]]
