"""How a small model lies within a large one: whether its null values are on bounds."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import is_traced
from jaxlik.inference.fitted import prepared
from jaxlik.problem import Problem
from jaxlik.result import Fit
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError

SAME_HEIGHT = 1e-5  # log-likelihoods this close are equal
# A family that becomes another at a limit of one parameter.
LIMITS = {"student_t": "gaussian", "negative_binomial": "poisson"}
AT_LIMIT = ("df", "alpha", "outlier_fraction", "zero_fraction")
AS_FIXED = "Fit the small model as the large one with fixed=, so that its null values are known."


def _family(noise_name: str) -> str:
    inner = re.sub(r"^((vary|with_outliers|zero_inflated)\()+", "", noise_name)
    return re.sub(r"^(\w+(\([^()]*\))?).*", r"\1", inner)


def count_nulls_on_bounds(small: Fit, large: Fit, df: int, is_sound: Any) -> int:
    """How many of the null values lie on a bound: 0 or 1, or else the test is refused."""
    for few, many in zip(small._sources, large._sources, strict=False):
        simple, family = _family(few.noise_name), _family(many.noise_name)
        if simple not in (family, LIMITS.get(family.partition(" ")[0])):
            raise InputError(
                f"{many.noise_name} is not known to contain {few.noise_name}. {AS_FIXED}"
            )
    layout, null_layout = large._problem.layout, small._problem.layout
    added = [slot for slot in layout.slots if slot.name not in null_layout.places]
    if large._shape and not is_traced(is_sound):  # one member shows how the models are nested
        for index in np.unravel_index(np.argmax(is_sound), large._shape):
            small, large = small[index], large[index]
    count = 0
    for slot in added:
        ends = [*large._problem.layout.bounds.get(slot.name, ()), *slot.constraint.limits]
        null: Any = small._problem.layout.fixed.get(slot.name)
        key = slot.name.partition("noise.")[2].partition(".")
        is_limited = slot.name in layout.bounds or slot.constraint.limits[0] == 0
        if is_limited and is_traced((null, ends)):
            raise InputError(
                f"Whether {slot.name!r} is on a bound cannot be seen under jit or vmap."
            )
        if slot.of_noise and null is None and (key[0] in AT_LIMIT or is_limited):
            is_in_small = any(f"noise.{key[0]}" in name for name in small.params)
            if key[0] not in AT_LIMIT or (key[1] and not is_in_small):
                raise InputError(f"The null value of {slot.name!r} is not known. {AS_FIXED}")
            count += not is_in_small
            continue
        if (null is None and (is_limited or df > 1)) or df > slot.size:
            tried = [null] if null is not None else [0.0, *ends[:2]] if is_limited else [0.0]
            found = [value for value in tried if _is_null(small, large, slot.name, value)]
            if found and df > slot.size:
                raise InputError(
                    f"With {slot.name!r} at {found[0]}, the large model's other new parameters "
                    "have no effect, so the statistic is not χ². Simulate it with jl.fit_batch."
                )
            if null is None and is_limited and not found:
                raise InputError(f"The null value of {slot.name!r} may be on a bound. {AS_FIXED}")
            null = found[0] if found else null
        if slot.name in layout.bounds and np.any((null < ends[0]) | (null > ends[1])):
            raise InputError(f"The small fit's {slot.name!r} is outside the large one's bounds.")
        count += int(np.sum(sum(np.equal(null, end) for end in ends) > 0)) if is_limited else 0
    if count > 1:
        raise InputError(
            f"{count} null values lie on bounds, and the statistic's law is known only for "
            "one. Test them one at a time, or simulate it with jl.fit_batch."
        )
    return count


def _is_null(small: Fit, large: Fit, name: str, value: Any) -> bool:
    """Whether that value alone turns the large model into the small one."""
    has_chart = bool(jax.tree.leaves(large._solution.charts))
    if has_chart or is_traced((small, large)) or large._shape:
        return False
    values = large.params | {
        key: own
        for key, own in small.params.items()
        if key in small._problem.layout.places
        and np.shape(own) == np.shape(large.params.get(key, ()))
    }
    values[name] = jax.tree.map(lambda own: np.broadcast_to(value, np.shape(own)), values[name])
    return bool(abs(large._ask(_loglik_at, values) - small.loglik) < SAME_HEIGHT)


def _loglik_at(problem: Problem, solution: Solution, values: dict[str, Any]) -> Array:
    problem = prepared(problem, solution).as_likelihood()
    theta = jnp.nan_to_num(problem.layout.pack(values), nan=np.nan, posinf=700, neginf=-700)
    return (0 if problem.is_least_squares else problem.constant()) - problem.value(theta)
