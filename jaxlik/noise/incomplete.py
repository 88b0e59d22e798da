"""The incomplete beta and gamma functions: in logs, and differentiable in every argument."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlik.noise.special import both_tails, log, overdispersed, reciprocal, saturated, scaled_log1p

_NODES = 64
_FIRST = -3.5  # the first node lies 10⁻¹⁶ widths from x
_DECAY = 40.0  # e⁻⁴⁰ is below float64's precision


@jax.jit
def beta_tails(x: Any, a: Any, alpha: Any) -> tuple[Any, Any]:
    """log P(X ≤ x) and log P(X > x) under the density ∝ xᵃ⁻¹ (1 + α x)^−(a + 1/α).

    The first is log Iₚ(a, 1/α) with p / (1 − p) = α x. At α = 0, X is a gamma variable.
    """
    x, a, alpha = jnp.broadcast_arrays(x, a, alpha)
    is_zero, is_end = x == 0, (x == 0) | (x == jnp.inf)
    x = jnp.where(is_end, 1, x)
    # By Iₚ(a, b) = 1 − I₁₋ₚ(b, a), make a the smaller shape: large ones cancel in the integrand.
    swap = a * alpha > 1
    x, a, alpha = (
        jnp.where(swap, a * reciprocal(alpha * x), x),
        jnp.where(swap, reciprocal(alpha), a),
        jnp.where(swap, reciprocal(a), alpha),
    )
    lower = x * (1 + alpha) < a + 1
    log_height = log(a) + saturated(a) + overdispersed(a, x, alpha, log(x))
    tail = log_height + log(_tail_over_height(x, a, alpha, lower))
    return both_tails(jnp.where(is_end, is_zero, lower ^ swap), jnp.where(is_end, -jnp.inf, tail))


def unit_gamma(key: Any, alpha: Any, like: Any) -> Any:
    """Gamma draws of mean 1 and variance α, which may be 0."""
    shape = 1 / jnp.maximum(alpha, jnp.finfo(like.dtype).eps ** 2)
    return jax.random.gamma(key, shape, like.shape, like.dtype) / shape


def _tail_over_height(x: Any, a: Any, alpha: Any, lower: Any) -> Any:
    """∫ f(log x ± s) / f(log x) ds over s > 0, where f is the density of log X.

    f is log-concave, so a double-exponential rule scaled to its width needs the same few nodes
    for any shape. A continued fraction would need √a terms.
    """
    total, shrunk = 1 + alpha * a, x * reciprocal(1 + alpha * x)
    slope, curvature = a - total * shrunk, total * shrunk / (1 + alpha * x)
    width = jax.lax.stop_gradient(1 / (1 + jnp.abs(slope) + jnp.sqrt(curvature)))
    reach = _DECAY * (1 + jnp.where(lower, 1 / a, alpha) / width)
    step = jax.lax.stop_gradient((jnp.log(reach) - _FIRST) / (_NODES - 1))

    def add_node(area: Any, index: Any) -> tuple[Any, None]:
        t = _FIRST + index * step
        distance = width * jnp.exp(t - jnp.exp(-t))
        # Far to the right eˢ would overflow, and log f is a line of slope −1/α.
        s = jnp.where(lower, -distance, jnp.minimum(distance, _DECAY))
        line = (distance - jnp.abs(s)) * reciprocal(alpha)
        log_ratio = a * s - total * scaled_log1p(shrunk * jnp.expm1(s), alpha) - line
        return area + distance * (1 + jnp.exp(-t)) * jnp.exp(log_ratio), None

    return step * jax.lax.scan(add_node, jnp.zeros_like(x), jnp.arange(_NODES, dtype=x.dtype))[0]
