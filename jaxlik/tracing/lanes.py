"""`vmap` with the members of the batch on the last axis of every array.

JAX puts them first, so the innermost loops run over a few parameters or rows, and a CPU's vector
registers stay empty. Here the batched program is evaluated on transposed arrays. An operation
with no rule below gets its arguments in the usual order, so a missing rule costs only time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxlik.control import once
from jaxlik.tracing.jaxprs import ELEMENTWISE, bind, bodies, evaluate

SHORT = 8  # a sum of so few terms is spelt out
FOLD = 4  # parts of a longer one that are added in one kernel
SMALL = 64  # values per member, up to which a joined array is made in a kernel of its own
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vmap_call")
REDUCTIONS: dict[str, Any] = {
    "reduce_sum": (jnp.sum, jnp.add),
    "reduce_max": (jnp.max, jnp.maximum),
    "reduce_min": (jnp.min, jnp.minimum),
    "reduce_or": (jnp.any, jnp.logical_or),
    "reduce_and": (jnp.all, jnp.logical_and),
}


def in_lanes(function: Callable[[Any], Any], batch: Any, may_invert: bool = False) -> Any:
    """`jax.vmap(function)(batch)`.

    If it `may_invert`, many values are divided by one as a product, which rounds twice.
    """
    jaxpr, shapes = jax.make_jaxpr(lambda: jax.vmap(function)(batch), return_shape=True)()
    lanes = _Lanes(len(jax.tree.leaves(batch)[0]), may_invert)
    outs = zip(lanes.call(jaxpr), jaxpr.out_avals, strict=True)
    restored = [jnp.asarray(lanes.turned(out, aval.shape)) for out, aval in outs]
    return jax.tree.unflatten(jax.tree.structure(shapes), restored)


class _Lanes:
    """An array is stored with its first axis of the batch's length last."""

    def __init__(self, members: int, may_invert: bool) -> None:
        self.members, self.may_invert = members, may_invert

    def order(self, shape: Sequence[int]) -> list[int]:
        lane = shape.index(self.members) if self.members in shape else None
        return sorted(range(len(shape)), key=lambda axis: axis == lane)

    def stored(self, value: Any) -> Any:
        return _transposed(value, self.order(np.shape(value)))

    def turned(self, value: Any, shape: Sequence[int], to: Sequence[int] | None = None) -> Any:
        """A stored array with its axes in this order, or else in the usual one."""
        now = self.order(shape)
        return _transposed(value, [now.index(axis) for axis in to or range(len(shape))])

    def call(self, jaxpr: ClosedJaxpr, *args: Any) -> list[Any]:
        return evaluate(jaxpr, self.bind, *args, consts=[self.stored(c) for c in jaxpr.consts])

    def bind(self, eqn: JaxprEqn, *args: Any) -> list[Any]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.call(next(bodies(eqn)), *args)
        if name == "optimization_barrier":
            return bind(eqn, *args)
        shapes = [_shape(atom) for atom in eqn.invars]
        rule = self.loop if name in ("while", "scan") else self.summed
        found = rule(eqn, args, shapes) or self.reordered(eqn, args, shapes)
        return found or list(map(self.stored, bind(eqn, *map(self.turned, args, shapes))))

    def loop(self, eqn: JaxprEqn, args: Any, shapes: Any) -> list[Any] | None:
        options, split = eqn.params, len(args) - len(eqn.outvars)
        if eqn.primitive.name == "scan":
            body = options["jaxpr"]
            pairs = zip([*eqn.invars, *eqn.outvars], [*body.in_avals, *body.out_avals], strict=True)
            if any(_shape(outer) != inner.shape for outer, inner in pairs):  # it is no plain loop
                return None
            step = partial(self.call, body, *args[:split])
            return lax.fori_loop(0, options["length"], lambda _, now: step(*now), [*args[split:]])

        first = options["cond_nconsts"]
        going = partial(self.call, options["cond_jaxpr"], *args[:first])

        def advance(carry: Any) -> Any:
            goes, old = carry
            new = self.call(options["body_jaxpr"], *args[first:split], *old)
            if goes.ndim:  # each member stops for itself
                new = [
                    lax.select(jnp.broadcast_to(goes, a.shape), jnp.asarray(b, a.dtype), a)
                    for a, b in zip(old, new, strict=True)
                ]
            return jnp.asarray(going(*new)[0]), new

        if options["cond_jaxpr"].out_avals[0].shape not in ((), (self.members,)):
            return None
        start = jnp.asarray(going(*args[split:])[0]), [*args[split:]]
        return lax.while_loop(lambda carry: carry[0].any(), advance, start)[1]

    def summed(self, eqn: JaxprEqn, args: Any, shapes: Any) -> list[Any] | None:
        name, options = eqn.primitive.name, eqn.params
        if name in REDUCTIONS:
            return [self.reduced(name, args[0], shapes[0], options["axes"])]
        if name == "reduce" and _adds(eqn):
            axes, terms = options["dimensions"], args[: len(eqn.outvars)]
            return [self.reduced("reduce_sum", term, shapes[0], axes) for term in terms]
        if name != "dot_general" or not _has_one_type(eqn):
            return None
        summed, shared = options["dimension_numbers"]
        own = [
            [axis for axis in range(len(shape)) if axis not in (*summed[i], *shared[i])]
            for i, shape in enumerate(shapes)
        ]
        shape = (*_shape(eqn.outvars[0]), *(shapes[0][axis] for axis in summed[0]))
        # A product with a large matrix, or one that the members share, is left to the library.
        if math.prod(shape) > SHORT * max(map(math.prod, shapes)) or self.members not in shape:
            return None
        ends = np.cumsum([len(shared[0]), len(own[0]), len(own[1]), len(summed[0])]).tolist()
        factors = []
        for i in (0, 1):
            places = [*range(ends[0]), *range(*ends[i : i + 2]), *range(*ends[2:])]
            axes = dict(zip([*shared[i], *own[i], *summed[i]], places, strict=True))
            factors.append(self.spread(args[i], shapes[i], shape, [axes[k] for k in sorted(axes)]))
        return [self.reduced("reduce_sum", lax.mul(*factors), shape, range(*ends[2:]), True)]

    def reduced(
        self, name: str, value: Any, shape: Any, axes: Any, is_product: bool = False
    ) -> Any:
        order, (whole, pair) = self.order(shape), REDUCTIONS[name]
        value, places = jnp.asarray(value), [order.index(axis) for axis in axes]
        if len(axes) == 1 and places[0] < value.ndim - 1 and shape[axes[0]]:
            # XLA's library is quick at a sum of products, but slow at any longer formula.
            while value.shape[places[0]] > SHORT and not is_product:
                value = _folded(pair, value, places[0])
            if value.shape[places[0]] <= SHORT:
                value = once(reduce(pair, jnp.split(value, value.shape[places[0]], places[0])))
        found = whole(value, axis=places).astype(value.dtype)
        now = [axis for axis in order if axis not in axes]
        kept = sorted(now)
        wanted = self.order([shape[axis] for axis in kept])
        return _transposed(found, [now.index(kept[k]) for k in wanted])

    def spread(self, value: Any, shape: Any, to: Any, axes: Sequence[int]) -> Any:
        """`broadcast_in_dim`."""
        order = self.order(to)
        places = [order.index(axis) for axis in axes]
        value = self.turned(value, shape, np.argsort(places).tolist())
        return lax.broadcast_in_dim(value, [to[axis] for axis in order], sorted(places))

    def reordered(self, eqn: JaxprEqn, args: Any, shapes: Any) -> list[Any] | None:
        """The operations that only pick, join or repeat values, or treat each alone."""
        name, options = eqn.primitive.name, eqn.params
        shape = _shape(eqn.outvars[0]) if eqn.outvars else ()
        order, axis = self.order(shape), options.get("axis", 0)

        def by_axis(values: Any) -> Any:
            return values and tuple(values[axis] for axis in order)

        def operands(to: Sequence[int] = order) -> list[Any]:
            return [self.turned(a, s, to) if s else a for a, s in zip(args, shapes, strict=True)]

        def joined(value: Any) -> list[Any]:
            return [once(value) if value.size <= SMALL * self.members else value]

        if name == "div" and self.may_invert and _is_shared_divisor(eqn):
            top, bottom = operands()
            return [lax.mul(top, once(1 / bottom))]
        if name in ELEMENTWISE:
            return bind(eqn, *operands())
        match name:
            case "broadcast_in_dim":
                return [self.spread(args[0], shapes[0], shape, options["broadcast_dimensions"])]
            case "transpose":
                return operands(by_axis(options["permutation"]))
            case "slice":
                limits = [
                    by_axis(options[k]) for k in ("start_indices", "limit_indices", "strides")
                ]
                return [lax.slice(operands()[0], *limits)]
            case "dynamic_slice":
                return [lax.dynamic_slice(operands()[0], by_axis(args[1:]), by_axis(shape))]
            case "pad":
                return joined(lax.pad(operands()[0], args[1], by_axis(options["padding_config"])))
            case "concatenate":
                return joined(lax.concatenate(operands(), order.index(options["dimension"])))
            case "stack":
                inner = [k - (k > axis) for k in order if k != axis]
                return joined(jnp.stack(operands(inner), order.index(axis)))
            case "unstack":
                return list(jnp.unstack(operands([axis, *(k + (k >= axis) for k in order)])[0]))
            case "reshape" | "squeeze" if name == "squeeze" or options["dimensions"] is None:
                before = {self.before_lane(shape), self.before_lane(shapes[0])}
                return [jnp.reshape(args[0], by_axis(shape))] if len(before) == 1 else None
            case "gather" if self.members in shapes[0]:
                return self.gathered(eqn, args, shapes, order)
        return None

    def before_lane(self, shape: Any) -> int | None:
        return math.prod(shape[: shape.index(self.members)]) if self.members in shape else None

    def gathered(self, eqn: JaxprEqn, args: Any, shapes: Any, order: Any) -> list[Any] | None:
        """If every member takes the same elements."""
        numbers, own = eqn.params["dimension_numbers"], self.order(shapes[0])
        kept = [axis for axis in range(len(own)) if axis not in numbers.collapsed_slice_dims]
        if numbers.operand_batching_dims or own[-1] not in kept:
            return None
        if numbers.offset_dims[kept.index(own[-1])] != order[-1] or self.members in shapes[1]:
            return None
        moved = numbers._replace(
            offset_dims=tuple(sorted(map(order.index, numbers.offset_dims))),
            collapsed_slice_dims=tuple(map(own.index, numbers.collapsed_slice_dims)),
            start_index_map=tuple(map(own.index, numbers.start_index_map)),
        )
        sizes = tuple(eqn.params["slice_sizes"][axis] for axis in own)
        options = eqn.params | {"dimension_numbers": moved, "slice_sizes": sizes}
        return bind(eqn.replace(params=options), *args)


def _folded(pair: Any, value: Any, axis: int) -> Any:
    """The axis cut into equal parts, which are combined; what is left over follows them."""
    size = value.shape[axis] // FOLD
    *parts, rest = jnp.split(value, size * np.arange(1, FOLD + 1), axis)
    return once(jnp.concatenate([reduce(pair, parts), rest], axis))


def _adds(eqn: JaxprEqn) -> bool:
    """Whether a `reduce` is several plain sums."""
    body, count = next(bodies(eqn)).jaxpr, len(eqn.outvars)
    expected = [("add", [body.invars[i], body.invars[count + i]]) for i in range(count)]
    return (
        [(e.primitive.name, list(e.invars)) for e in body.eqns] == expected
        and [e.outvars[0] for e in body.eqns] == list(body.outvars)
        and all(getattr(start, "val", 1) == 0 for start in eqn.invars[count:])
    )


def _is_shared_divisor(eqn: JaxprEqn) -> bool:
    divisor: Any = eqn.invars[1].aval
    result: Any = eqn.outvars[0].aval
    is_float = jnp.issubdtype(result.dtype, jnp.floating)
    return is_float and divisor.ndim > 0 and SHORT * divisor.size <= result.size


def _has_one_type(eqn: JaxprEqn) -> bool:
    atoms: list[Any] = [*eqn.invars, *eqn.outvars]
    return len({atom.aval.dtype for atom in atoms}) == 1


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _transposed(value: Any, order: list[int]) -> Any:
    return value if order == sorted(order) else lax.transpose(value, order)
