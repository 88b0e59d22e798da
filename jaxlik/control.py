"""Control flow that runs in Python on concrete values and inside XLA on traced ones.

A solver written with these is one compiled program for data held on a device, and a Python
loop over compiled passes for data that is read in blocks.
"""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxlik.compat import ARE_XLA_OPTIONS_KNOWN

type Value = Any  # an array that is NumPy's outside compiled code, and JAX's inside


def static(**options: Any) -> Any:
    """A field of a `record` that is part of its structure, and so of a compilation's key."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def record[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a placeholder of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


_TOP_LEVEL = get_opaque_trace_state()
# Kernels that run in order reuse their buffers, and XLA does not pass them between threads.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# XLA's library shares each sum among threads, which costs more than a short sum takes.
_SHORT_SUMS = _IN_ORDER | {"xla_cpu_experimental_ynn_fusion_type": ""}
_OPTIONS: dict[str, dict[str, Any]] = {
    "usual": _IN_ORDER,
    "short sums": _SHORT_SUMS,
    # Optimising the machine code would take longer than thousands of calls could repay.
    "tiny": _SHORT_SUMS | {"xla_backend_optimization_level": 0},
}
if not ARE_XLA_OPTIONS_KNOWN:
    _OPTIONS = {kind: {} for kind in _OPTIONS}


def fetched[T](tree: T) -> T:
    """As NumPy arrays. On a CPU, `jax.device_get` takes ten times as long."""
    return jax.tree.map(np.asarray, tree)


def is_transformed() -> bool:
    """Whether this runs inside `jit`, `vmap` or `grad`, even on no traced value."""
    return get_opaque_trace_state() != _TOP_LEVEL


def compiled[T](
    function: Callable[..., T], static_argnums: Any = (), kind: str | Callable[..., str] = "usual"
) -> Callable[..., T]:
    """`jax.jit` with the compiler's options for a `kind` of work, or a function of the arguments.

    Only an outermost `jit` may have options.
    """
    jit = partial(jax.jit, function, static_argnums=static_argnums)
    inner, outer = jit(), {name: jit(compiler_options=own) for name, own in _OPTIONS.items()}

    @wraps(function)
    def call(*args: Any) -> T:
        if is_transformed():
            return inner(*args)
        return outer[kind if isinstance(kind, str) else kind(*args)](*args)

    return call


def loop[T](unfinished: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, or its meaning in Python."""
    while not is_traced((state, going := unfinished(state))):
        if not going:
            return state
        state = advance(state)
    return jax.lax.while_loop(unfinished, advance, state)


def when[T](needed: Any, change: Callable[[T], T], state: T) -> T:
    """`change(state)` if needed, else `state`.

    A loop of at most one trip: under `vmap`, `lax.cond` would run the branch for every batch.
    """
    if not is_traced(needed):
        return change(state) if needed else state
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda carry: (False, change(carry[1])), (needed, state)
    )[1]


def select[T](first: Any, one: T, other: T) -> T:
    """`one` if `first`, else `other`, for two pytrees of the same structure."""
    if not is_traced(first):
        return one if first else other
    return jax.tree.map(lambda a, b: jnp.where(first, a, b), one, other)


def once[T](tree: T) -> T:
    """The same values, each computed by one CPU kernel however many others read it.

    XLA would copy cheap arithmetic into every kernel that needs it, even hundreds of operations.
    """
    if jax.default_backend() != "cpu":
        return tree
    return jax.tree.map(lambda a: jax.lax.optimization_barrier(a) if is_traced(a) else a, tree)


# JAX's public settings, each of which is a context manager for one thread.
_THREAD_SETTINGS = [value for value in vars(jax).values() if type(value) is type(jax.enable_x64)]


def inherit_settings[A, T](function: Callable[[A], T]) -> Callable[[A], T]:
    """`function`, to be called on another thread under this thread's JAX settings."""
    values = [(setting, setting.value) for setting in _THREAD_SETTINGS]
    is_jit_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
    mesh = None if is_transformed() else jax.sharding.get_mesh()  # which is refused under `jit`

    def call(argument: A) -> T:
        with ExitStack() as stack:
            for setting, value in values:
                if setting.value != value:
                    stack.enter_context(setting(value))
            stack.enter_context(jax.disable_jit(is_jit_disabled))
            if mesh is not None and not mesh.empty:
                stack.enter_context(jax.set_mesh(mesh))
            return function(argument)

    return call
