"""Bad input that only the solver met, traced back to its rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import jax
import numpy as np

from jaxlik.assembly import Term, assemble
from jaxlik.inference.fitted import not_finite
from jaxlik.inputs import listing
from jaxlik.members import is_at_hand
from jaxlik.messages import explain
from jaxlik.options import Options
from jaxlik.result import Fit
from jaxlik.status import Cause, InputError, Status

DATA = "x", "y", "sigma", "frequency"


def refuse_start(fit: Fit) -> NoReturn:
    by_term = (fit._as_given(fit._ask(not_finite, term=k), k) for k in fit._terms)
    found = (f", at {listing(f)}" for f in by_term if isinstance(f, np.ndarray) and f.any())
    raise InputError(explain(Status.INVALID_INPUT, Cause.BAD_START, 0, [], [], next(found, "")))


def refuse_data(fit: Fit, terms: Mapping[Any, Term], options: Options) -> NoReturn:
    """Data on a device went unchecked. Only now are they fetched, for the host's checks to name."""
    if all(is_at_hand(a) for a in jax.tree.leaves(fit._problem) if isinstance(a, jax.Array)):
        fetched = {
            name: replace(term, **{key: _fetch_arrays(getattr(term, key)) for key in DATA})
            for name, term in terms.items()
        }
        assemble(fetched, options.by_start()[0])
    raise InputError(fit.message)


def _fetch_arrays(tree: Any) -> Any:
    """`jax.device_get` would also strip the labels and the units of the leaves on the host."""
    return jax.tree.map(lambda a: np.asarray(a) if isinstance(a, jax.Array) else a, tree)
