"""Advice on a user's function that JAX cannot trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.inputs import Each
from jaxlik.status import InputError
from jaxlik.tracing import Traced

_NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@contextmanager
def explained(role: str) -> Iterator[None]:
    """Turn JAX's complaints about a user's function into advice."""
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise InputError(
            f"{role} calls NumPy or SciPy, which JAX cannot differentiate. Write it with "
            "jax.numpy (jnp.exp for np.exp) and jax.scipy."
        ) from error
    except _NEEDS_VALUE as error:
        raise InputError(
            f"{role} needs the value of an argument in Python, which JAX cannot trace. Use "
            "jnp.where for `if` and for masks, jnp.exp for math.exp, and functools.partial for "
            "a whole number that sets a size."
        ) from error
    except (TypeError, ValueError) as error:
        error.add_note(
            f"This came from {role}, called with the shapes of x and of the starts. In fit_batch, "
            "a start or an x that has one value per member goes in jl.each()."
        )
        raise


def check_use_of_x(
    function: Callable[[Any, Any], Any], x: Any, values: Any, error: Exception
) -> None:
    """Given the `error` from tracing `function(x, values)`, raise if `x` alone is its cause."""
    cause = error.__cause__ if isinstance(error, InputError) else error
    x = jax.tree.map(lambda leaf: leaf.values[0] if isinstance(leaf, Each) else leaf, x)

    def is_avoided_by(other_x: Any) -> bool:
        try:
            with np.errstate(all="ignore"):
                jax.eval_shape(lambda values: function(other_x, values), values)
        except Exception as other_error:
            return type(other_error) is not type(cause)
        return True

    if isinstance(cause, jax.errors.TracerArrayConversionError):
        if is_avoided_by(x):
            raise InputError(
                "model applies NumPy or SciPy to x alone, but JAX traces x as it does the "
                "parameters. Write it with jax.numpy (jnp.log(x) for np.log(x), and "
                "jnp.asarray(table)[x.astype(int)] for table[x]), or compute those values before "
                "the fit and pass them in x."
            ) from cause
    elif isinstance(cause, _NEEDS_VALUE):
        if is_avoided_by(x):
            raise InputError(
                "model needs the value of x in Python, but JAX traces x as it does the parameters. "
                "Use jnp.where for `if` and for masks, and jnp.log for math.log, or compute those "
                "values before the fit and pass them in x."
            ) from cause
    elif cause is not None:
        # As JAX arrays, so that the dtype is all that differs.
        integer_x = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, int), x)
        if _is_about_dtype(cause) and is_avoided_by(integer_x):
            raise InputError(
                "model uses x where JAX needs integers, as an index does, but every column of x "
                "reaches it as floats. Convert that column in the model, as in "
                "level[x['group'].astype(int)]; for a mask, use astype(bool)."
            ) from cause


def _is_about_dtype(error: BaseException) -> bool:
    return any(word in str(error) for word in ("integer", "float", "dtype"))


def check_real(role: str, traced: Traced) -> None:
    if jnp.issubdtype(traced.dtype, jnp.complexfloating):
        raise InputError(
            f"{role} returns complex values. Stack the real and imaginary parts, as in "
            "jnp.stack([z.real, z.imag], axis=-1), and do the same to y."
        )


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)
