"""The entry point for many independent fits."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.assembly import Term
from jaxlik.control import is_transformed
from jaxlik.fitting import fit_with, settings_of
from jaxlik.inputs import Censored, Each, each, unwrapped
from jaxlik.inputs.arrays import convert_byte_order, is_byte_swapped
from jaxlik.models import as_model
from jaxlik.noise import gaussian
from jaxlik.options import Options
from jaxlik.problem import Problem
from jaxlik.progress import bar
from jaxlik.result import Fit
from jaxlik.solvers.choice import Settings
from jaxlik.solvers.chunks import solve_all
from jaxlik.solvers.solution import Solution, without_failures
from jaxlik.status import InputError

CONVERTED_BYTES = 1 << 23  # of a file in another byte order, the part that is in memory at once


def fit_batch(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    progress: bool | None = None,
    noise: Any = gaussian,
    start: Any = None,
    fixed: Mapping[str, Any] | None = None,
    bounds: Mapping[str, Any] | None = None,
    prior: Mapping[str, Any] | None = None,
    sigma: Any = None,
    frequency: Any = None,
    missing: str = "raise",
    optimizer: Any = None,
    max_steps: int | None = None,
    strict: bool = True,
    dtype: Any = jnp.float64,
) -> Fit:
    """Fit each of many data sets on its own, on all cores.

    Axis 0 of `y` is the batch; of `x`, for a model that takes no `y`. Everything else is shared
    unless it is wrapped in `each(...)`. Pad ragged data with NaN, and pass `missing="drop"`.
    A member that fails has its own `status` and NaN figures, and raises nothing.

    Args:
        progress: Whether to show a progress bar. By default, one appears for long work in a
            terminal or a notebook.

    The other arguments are those of `maximize_likelihood`.
    """
    if not as_model(model).takes_y:
        x = None if x is None else each(x)
    elif isinstance(y, Censored):
        ends = (end if np.ndim(unwrapped(end)) == 0 else each(end) for end in (y.low, y.high))
        y = Censored(*ends)
    elif y is not None:
        y = each(y)
    settings = settings_of(optimizer, max_steps)

    def solver(problem: Problem) -> Solution:
        sizes = {len(leaf.values) for leaf in jax.tree.leaves(problem) if isinstance(leaf, Each)}
        if len(sizes) != 1 or 0 in sizes:
            raise InputError(
                "y and everything in jl.each() must have the same number of members on axis 0, "
                f"and at least one; found {sorted(sizes)}."
            )
        (members,) = sizes
        with bar(members, "fits", progress) as advance:
            return _solve_in_groups(problem, settings, members, advance)

    term = Term(model, x, y, noise=noise, sigma=sigma, frequency=frequency)
    fits = fit_with(
        solver, {None: term}, Options(start, fixed, bounds, prior, missing, dtype, is_batch=True)
    )
    return replace(fits, _solution=without_failures(fits._solution)) if strict else fits


def _solve_in_groups(
    problem: Problem, settings: Settings, members: int, advance: Callable[[int], Any]
) -> Solution:
    """All members at once; or, from a file in another byte order, converted group by group."""
    own = [leaf for leaf in jax.tree.leaves(problem) if isinstance(leaf, Each)]
    swapped_bytes = sum(leaf.values.nbytes for leaf in own if is_byte_swapped(leaf))
    if not swapped_bytes or is_transformed():
        return solve_all(convert_byte_order(problem), settings, members, advance)
    group_size = max(1, members * CONVERTED_BYTES // swapped_bytes)

    def solve_group(begin: int) -> Solution:
        end = min(begin + group_size, members)
        group = jax.tree.map(
            lambda leaf: Each(leaf.values[begin:end]) if isinstance(leaf, Each) else leaf, problem
        )
        return solve_all(convert_byte_order(group), settings, end - begin, advance)

    solutions = map(solve_group, range(0, members, group_size))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *solutions)
