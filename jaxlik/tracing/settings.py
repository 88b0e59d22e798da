"""The JAX settings that change what a function traces to."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxlik.status import InputError

type TraceSettings = tuple[Hashable, ...]  # the values of `_SETTINGS`, which can be pickled

_SETTINGS: tuple[Any, ...] = (  # JAX does not export their class
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.numpy_rank_promotion,
    jax.numpy_dtype_promotion,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.softmax_custom_jvp,
)


def get_trace_settings() -> TraceSettings:
    return tuple([setting.value for setting in _SETTINGS])


def get_trace_context() -> Hashable:
    """The part of a cache's key that keeps a trace from being reused under other settings."""
    is_jit_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
    return get_trace_settings(), is_jit_disabled, jax.sharding.get_abstract_mesh()


@contextmanager
def use_trace_settings(values: TraceSettings) -> Iterator[None]:
    """Trace as under earlier settings, so that only a changed function gives another program."""
    with ExitStack() as stack:
        for setting, value in zip(_SETTINGS, values, strict=True):
            if setting.value != value:
                stack.enter_context(setting(value))
        yield


def check_precision(dtype: DTypeLike) -> None:
    """Refuse to compute with a fit's `dtype` where JAX would silently narrow it."""
    if np.dtype(dtype) != jax.dtypes.canonicalize_dtype(dtype):
        raise InputError(
            "This fit is float64, but JAX's 64-bit mode is off here, so the result would lose "
            "digits. Make this call inside `with jax.enable_x64(True):`, or unset JAX_ENABLE_X64."
        )
