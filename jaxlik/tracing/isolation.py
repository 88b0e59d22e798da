"""Derivatives of a failed fit: NaN where its outputs are used, and zero where they are masked.

In reverse mode `jnp.where(fits.ok, ...)` sends a zero cotangent to a failed batch element. The
chain rule multiplies that by the element's NaN values, and adds the product to the gradient of
every shared input. So the element's own derivatives are discarded, and a separate path that maps
zero to zero and anything else to NaN connects its inputs to its outputs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _define_elementwise(name: str, function: Callable[[Array], Array]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda aval: aval)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive


# Multiplication by NaN in which 0 · NaN = 0. It is linear, and its own transpose.
_nonzero_to_nan = _define_elementwise("nonzero_to_nan", lambda a: jnp.where(a == 0, a, np.nan))
ad.deflinear2(_nonzero_to_nan, lambda cotangent, _: [_nonzero_to_nan.bind(cotangent)])

# The value is zero even for an operand that is NaN, and the derivative is the identity.
_zero_with_tangent = _define_elementwise("zero_with_tangent", jnp.zeros_like)
ad.defjvp(_zero_with_tangent, lambda tangent, _: tangent)


def add_nan_dependence[T](outputs: T, inputs: Any, is_failed: Any) -> T:
    """`outputs`; if `is_failed`, plus NaN times each nonzero element of `inputs`."""
    total = sum(jnp.sum(_nonzero_to_nan.bind(leaf)) for leaf in jax.tree.leaves(inputs))

    def add(output: Array) -> Array:
        if not _is_differentiable(output):
            return output
        dependence = jnp.broadcast_to(jnp.where(is_failed, total, 0), output.shape)
        return output + _nonzero_to_nan.bind(dependence.astype(output.dtype))

    return jax.tree.map(add, outputs)


def mask_tangents[T](tangents: T, is_failed: Array) -> T:
    """Zeros if `is_failed`. The transpose discards that batch element's cotangents, even NaN."""
    return jax.tree.map(lambda tangent: jnp.where(is_failed, 0, tangent), tangents)


def stop_gradient_if(is_failed: Array, value: Any) -> Any:
    """`value`, with no derivative if `is_failed`. `vmap` broadcasts it over the batch."""
    if not _is_differentiable(value):
        return value
    return jnp.where(is_failed, jax.lax.stop_gradient(value), value)


def make_zeros_with_tangents(values: Any) -> list[Array]:
    """Zeros with the derivatives of the floating-point leaves of `values`."""
    return [_zero_with_tangent.bind(a) for a in jax.tree.leaves(values) if _is_differentiable(a)]


def _is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
