"""Walking and evaluating jaxprs. A `ClosedJaxpr` has constants; newer JAX has no other kind."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

JAXPRS = (Jaxpr, ClosedJaxpr)
ELEMENTWISE = frozenset(
    """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max
    min mul ne neg nextafter not one_minus_square or polygamma polynomial pow real
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor zeta
    reduce_precision Frexp Ldexp
    """.split()  # noqa: SIM905
)


def closed(jaxpr: Any) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def bodies(eqn: JaxprEqn) -> Iterator[ClosedJaxpr]:
    """The jaxprs that an equation calls."""
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, JAXPRS):
                yield closed(item)


def equations(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Every equation, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in bodies(eqn):
            yield from equations(body)


def placeholders(atoms: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    avals = [atom.aval for atom in atoms]
    return [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]


def bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """An equation's outputs for these inputs."""
    with eqn.ctx.manager:
        out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


def evaluate(
    jaxpr: ClosedJaxpr, rule: Callable[..., list[Any]], *args: Any, consts: Any = None
) -> list[Any]:
    """Run a jaxpr with `rule` in the place of `bind`."""
    inner, consts = jaxpr.jaxpr, consts or jaxpr.consts
    values = dict(zip([*inner.constvars, *inner.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in inner.eqns:
        values.update(zip(eqn.outvars, rule(eqn, *map(read, eqn.invars)), strict=True))
    return [read(atom) for atom in inner.outvars]
