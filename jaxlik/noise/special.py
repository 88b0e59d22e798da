"""Pieces of log-densities whose values and first two derivatives keep their digits."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

LOG_2PI = math.log(2 * math.pi)
# B₂ₖ / (2k (2k − 1)), Stirling's series. These reach float64's precision from x = 8 on.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_MILLS = tuple(float(math.prod(range(1, 2 * n, 2))) for n in range(12))  # (2n − 1)!!


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def series(x: Any, coefficients: tuple[float, ...]) -> Any:
    """c₀ + c₁ x + c₂ x² + ... Its derivative is another series, which compiles faster."""
    total = jnp.zeros_like(x) + coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@series.defjvp
def _series_jvp(coefficients: tuple[float, ...], primals: tuple, tangents: tuple) -> tuple:
    slopes = tuple(n * c for n, c in enumerate(coefficients))[1:] or (0.0,)
    return series(*primals, coefficients), tangents[0] * series(*primals, slopes)


@jax.custom_jvp
def with_value(formula: Any, value: Any) -> Any:
    """`value`, with the derivatives of `formula`."""
    return value


@jax.custom_jvp
def reciprocal(x: Any) -> Any:
    """1 / x, but 0 at 0. Its derivatives never form x⁻², which overflows long before they do."""
    return jnp.where(x == 0, 0, 1 / x)


@jax.custom_jvp
def log(x: Any) -> Any:
    """log x, whose derivative at 0 is 0: a term of probability 0 then poisons nothing."""
    return jnp.log(x)


with_value.defjvp(lambda primals, tangents: (with_value(*primals), tangents[0]))
reciprocal.defjvps(lambda dx, inverse, x: -inverse * (inverse * dx))
log.defjvps(lambda dx, _, x: dx * reciprocal(x))


def log1mexp(x: Any) -> Any:
    """log(1 − eˣ), for x ≤ 0. JAX's own has a NaN curvature far from 0."""
    near = x > -math.log(2)
    return jnp.where(near, log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(jnp.where(near, -1, x))))


def log_add(a: Any, b: Any) -> Any:
    """log(eᵃ + eᵇ). Either or both may be −∞, which gives `logaddexp` a NaN slope."""
    large, small = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return large + jnp.log1p(jnp.exp(jnp.where(small == -jnp.inf, -jnp.inf, small - large)))


def log_sigmoid(x: Any) -> Any:
    """−log(1 + e⁻ˣ). JAX's own loses its curvature in one tail, and `abs` would lose it at 0."""
    return jnp.where(x < 0, x, 0) - jnp.log1p(jnp.exp(jnp.where(x < 0, x, -x)))


def both_tails(is_lower: Any, log_tail: Any) -> tuple[Any, Any]:
    """log cdf and log(1 − cdf), from the one of them that is known accurately."""
    rest = log1mexp(log_tail)
    return jnp.where(is_lower, log_tail, rest), jnp.where(is_lower, rest, log_tail)


def normal_tails(z: Any) -> tuple[Any, Any]:
    """log Φ(z) and log Φ(−z). JAX's `log_ndtr` loses its curvature in the tail."""
    t = jnp.where(z < 0, -z, z)
    is_far = t > 12  # erfc is still above float32's underflow, and the series has converged
    near, far = jnp.where(is_far, 0, t), jnp.where(is_far, t, 12)
    mills = series(-((1 / far) ** 2), _MILLS)
    tail = log(jnp.where(is_far, mills / far, jax.lax.erfc(near / math.sqrt(2)) / 2))
    return both_tails(z < 0, tail - jnp.where(is_far, (far**2 + LOG_2PI) / 2, 0))


def scaled_log1p(x: Any, alpha: Any, logarithm: Any = None) -> Any:
    """log(1 + α x) / α, which is x at α = 0. Pass the `logarithm` if it is known better."""
    near = jnp.abs(alpha * x) < 1 / 128
    small = x * series(jnp.where(near, -alpha * x, 0), tuple(1 / n for n in range(1, 9)))
    logarithm = jnp.log1p(alpha * x) if logarithm is None else logarithm
    return jnp.where(near, small, logarithm * reciprocal(alpha))


def deviance(y: Any, mu: Any, log_mu: Any = None) -> Any:
    """y log(y / μ) + μ − y: half the Poisson deviance. Near y = μ a series avoids cancellation."""
    positive = jnp.where(y > 0, y, 1)
    log_ratio = log(mu / positive) if log_mu is None else log_mu - log(positive)
    return _deviance(y, mu, jnp.where(y > 0, log_ratio, 0))


@jax.custom_jvp
def _deviance(y: Any, mu: Any, log_ratio: Any) -> Any:
    v = (mu - y) / (mu + y)
    near = (mu - y) * v - 2 * y * v**3 * series(v**2, tuple(1 / n for n in range(3, 15, 2)))
    return jnp.where(jnp.abs(v) < 1 / 16, near, mu - y - y * log_ratio)


@partial(_deviance.defjvp, symbolic_zeros=True)
def _deviance_jvp(primals: tuple, tangents: tuple) -> tuple:
    # It is y times a function of the ratio. So written, no two large terms cancel.
    (y, mu, _), value = primals, _deviance(*primals)
    rates = (value * reciprocal(y), y == 0, mu - y)
    terms = (r * t for r, t in zip(rates, tangents, strict=True) if type(t) is not SymbolicZero)
    return value, sum(terms, jnp.zeros_like(value))


@jax.jit  # it is used several times over, and then traced once
def stirling_error(inverse: Any) -> Any:
    """log x! − log(√(2πx) (x / e)ˣ), of 1 / x. Its derivatives are far cheaper than lgamma's."""
    large = inverse < 1 / 8
    small = jnp.where(large, 1, inverse)
    t = jnp.where(large, inverse, small * reciprocal(1 + 8 * small))  # of x + 8, if x is small
    steps = math.prod(1 - j * t for j in range(1, 8))
    shift = (reciprocal(small) + 0.5) * log(1 + 8 * small) - log(steps) - 8
    return t * series(t * t, _STIRLING) + jnp.where(large, 0, shift)


def saturated(y: Any) -> Any:
    """y log y − y − log y!, the Poisson log-probability of y when it is also the mean."""
    return jnp.where(y == 0, 0, -(LOG_2PI + log(y)) / 2 - stirling_error(reciprocal(y)))


def stirling_step(y: Any, alpha: Any) -> Any:
    """What Stirling's x log x − x leaves out of log Γ(1/α + y) − log Γ(1/α); 0 at α = 0."""
    growth = 1 + alpha * y
    return stirling_error(alpha / growth) - stirling_error(alpha) - log(growth) / 2


def overdispersed(y: Any, mu: Any, alpha: Any, log_mu: Any) -> Any:
    """The negative binomial log-probability less `saturated(y)`; −deviance(y, μ) at α = 0.

    It is a binomial in y and 1/α, so it has two deviances, and neither cancels the other.
    """
    shrink = reciprocal(1 + alpha * mu)
    gap, ratio = (y - mu) * shrink, (1 + alpha * y) * shrink
    first = deviance(y, mu * ratio, log_mu + log(ratio))
    second = gap - scaled_log1p(gap, alpha, log(ratio))
    return stirling_step(y, alpha) - first - second
