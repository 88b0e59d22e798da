"""The precision in which the user's columns are stored, read before they become float64."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jaxlik.inputs import unwrapped
from jaxlik.inputs.containers import Table

type Epsilons = tuple[float, ...] | None  # one per column, 0 for float64; None if all are 0

# By the names of NumPy, pandas, polars, Arrow and PyTorch, in lower case.
_EPSILONS = {
    "float32": 2.0**-23,
    "float": 2.0**-23,
    "float16": 2.0**-10,
    "halffloat": 2.0**-10,
    "bfloat16": 2.0**-7,
}


def get_column_epsilons(x: Any, column_count: int) -> Epsilons:
    """For an array or a frame."""
    x = unwrapped(x)
    if isinstance(x, Table):
        return _collect(_get_dtype(x[name]) for name in x.columns)
    if not hasattr(x, "dtype"):
        return _collect(getattr(x, "dtypes", ()))
    epsilons = _collect([x.dtype])
    return epsilons and epsilons * column_count


def get_design_epsilons(x: Any, design: Any) -> Epsilons:
    """For a design matrix that a user's function made from `x`, if it only rearranged values.

    Columns that it computed, such as powers of x, share one rounding error and count as exact.
    """
    if isinstance(x, Table):  # reading a column that the function leaves out would apply its mask
        return None
    epsilon, values = max(get_column_epsilons(x, 1) or [0.0]), unwrapped(design)
    if epsilon == 0 or not isinstance(values, np.ndarray):
        return None
    mantissas, _ = np.frexp(values)
    is_computed = np.any(mantissas % (epsilon / 2) > 0)
    return None if is_computed else (epsilon,) * design.shape[1]


def get_term_epsilons(frame: Any, labels: Sequence[str]) -> Epsilons:
    """For the columns of a formula's design matrix that are columns of `frame` unchanged.

    A column that another term is computed from, as x is in `x + I(x**2)`, counts as exact: the
    other term has the same rounding error, so that error cannot make the two independent.
    """
    plain = set(frame.columns).intersection(labels)
    derived = " ".join(label for label in labels if label not in plain)
    exact = {name for name in plain if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", derived)}
    stored = plain - exact
    return _collect(_get_dtype(frame[label]) if label in stored else None for label in labels)


def _get_dtype(column: Any) -> Any:
    """Arrow calls it `type`, and a list has none."""
    return getattr(column, "dtype", getattr(column, "type", None))


def _collect(dtypes: Iterable[Any]) -> Epsilons:
    epsilons = tuple(map(_get_epsilon, dtypes))
    return epsilons if any(epsilons) else None


@lru_cache(64)  # formatting a dtype takes several microseconds
def _get_epsilon(dtype: Any) -> float:
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype)  # without the byte order
    return _EPSILONS.get(name.lower().removeprefix("torch.").removesuffix("[pyarrow]"), 0.0)
