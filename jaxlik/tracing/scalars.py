"""The scalars of a formula over rows, computed once and apart from the rows.

XLA would copy their arithmetic, such as a density's normaliser, into every kernel that reads
them. For one fit it then lifts that out of the loop over rows, but for a batch it does not.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxlik.control import once
from jaxlik.tracing.jaxprs import bind

SHORT_CHAIN = 6  # of operations, which costs less to copy than to store


def scalars_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with the same results."""

    def reordered(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        jaxpr: Any = closed.jaxpr
        values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        chain = dict.fromkeys(values, 0)

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        def run(eqn: Any) -> None:
            values.update(zip(eqn.outvars, bind(eqn, *map(read, eqn.invars)), strict=True))

        later = []
        for eqn in jaxpr.eqns:
            inputs = _variables(eqn)
            is_small = all(atom.aval.size == 1 for atom in eqn.outvars)
            if is_small and all(atom in chain for atom in inputs):
                run(eqn)
                chain |= dict.fromkeys(eqn.outvars, 1 + max((chain[a] for a in inputs), default=0))
            else:
                later.append(eqn)
        shared = dict.fromkeys(
            atom
            for eqn in later
            for atom in _variables(eqn)
            if chain.get(atom, 0) > SHORT_CHAIN and _is_scalar(atom.aval)
        )
        if shared:
            stored = once(jnp.stack([values[atom] for atom in shared]))
            values |= {a: v.astype(a.aval.dtype) for a, v in zip(shared, stored, strict=True)}
        for eqn in later:
            run(eqn)
        return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))

    return reordered


def _variables(eqn: Any) -> list[Any]:
    return [atom for atom in eqn.invars if not isinstance(atom, Literal)]


def _is_scalar(aval: Any) -> bool:
    return aval.shape == () and jnp.issubdtype(aval.dtype, jnp.floating)
