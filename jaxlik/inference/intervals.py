"""Confidence intervals for parameters: the choice of method."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxlik.inference import errors
from jaxlik.inference.bootstrap import bootstrap
from jaxlik.inference.profile import profile
from jaxlik.inference.record import Record
from jaxlik.inference.wald import compute_wald_intervals
from jaxlik.status import InputError


def confint(
    fit: Record, level: Any, method: str, names: Sequence[str] | None, key: Any, replicates: int
) -> dict[str, tuple[Any, Any]]:
    if method not in ("wald", "profile", "bootstrap"):
        raise InputError(f"method must be 'wald', 'profile' or 'bootstrap'; got {method!r}.")
    errors.check_level(level)
    places = fit._by_name(np.arange(len(fit._labels)), lambda _: None)
    names = list(places) if names is None else [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in places]:
        raise InputError(f"names has the unknown name {unknown[0]!r}. The names are {[*places]}.")
    chosen = [int(i) for leaf in jax.tree.leaves([places[n] for n in names]) for i in leaf.flat]
    if method == "bootstrap":
        ends = bootstrap(fit._checked(), level, key, replicates)
    elif method == "profile" and chosen:
        ends = profile(fit._checked(), level, tuple(chosen))
    else:
        ends = compute_wald_intervals(fit, level)
    low, high = map(fit._by_name, ends)
    return {name: (low[name], high[name]) for name in names}
