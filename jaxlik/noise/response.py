"""The mean of y as observed, where zero inflation or truncation moves it away from `mu`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlik.noise.definition import Noise, Support
from jaxlik.noise.derived import mean_of
from jaxlik.noise.special import log, log_add
from jaxlik.noise.truncation import Limits, compute_log_mass, truncated

ZERO_FRACTION = "zero_fraction"
# A declared mean within this relative distance of `mu` is `mu`, up to float32 rounding.
MEAN_TOLERANCE = 1e-6


class _Restriction(NamedTuple):
    """A distribution within limits: the log of its mass there, and its conditional mean."""

    log_mass: ArrayLike
    mean: ArrayLike


@dataclass(frozen=True)
class Response:
    """The mean of the rows that are not outliers; for a binomial, as a share of the trials.

    Attributes:
        family: The innermost noise, whose `mu` is its mean.
        layers: Outermost first: the `Limits` of each `truncated`, and None for `zero_inflated`.
        support: Of the outermost noise.
    """

    family: Noise
    layers: tuple[Limits | None, ...]
    support: Support

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The noise's parameters on which the mean depends."""
        uses_family = any(self.layers) or not self.family.pure
        return self.family.names * uses_family + (ZERO_FRACTION,) * (None in self.layers)

    def __call__(self, mu: Array, values: dict[str, Array]) -> Array:
        """One row's mean, and the lower and upper ends of its range, stacked."""
        trials = values.get(self.support.at_most or "", 1)
        low, high = self.support.low / trials, self.support.high / trials
        high = jnp.minimum(high, 1) if self.support.at_most else high
        mean = jnp.clip(self._restrict(self.layers, Limits(), mu, values).mean, low, high)
        if not self.family.pure:  # a user's `mean` part says whether `mu` is the mean
            declared = mean_of(self.family)(mu, **self._select_family_values(values))
            is_mean = jnp.isclose(declared / trials, mu, rtol=MEAN_TOLERANCE, atol=0)
            mean = jnp.where(is_mean, mean, mu)
            low, high = jnp.where(is_mean, low, -math.inf), jnp.where(is_mean, high, math.inf)
        return jnp.stack([jnp.asarray(value, mu.dtype) for value in (mean, low, high)])

    def _select_family_values(self, values: dict[str, Array]) -> dict[str, Array]:
        return {name: values[name] for name in self.family.names}

    def _restrict(
        self, layers: tuple[Limits | None, ...], limits: Limits, mu: Array, values: dict[str, Array]
    ) -> _Restriction:
        """The family under `layers`, restricted to `limits`."""
        if not layers:
            if limits.is_unbounded:
                return _Restriction(0.0, mu)
            return _restrict_family(self.family, limits, mu, self._select_family_values(values))
        layer, inner_layers = layers[0], layers[1:]
        if layer is None:
            inner = self._restrict(inner_layers, limits, mu, values)
            log_inner = log(1 - values[ZERO_FRACTION]) + inner.log_mass
            log_zero = jnp.where(limits.contains(0), log(values[ZERO_FRACTION]), -jnp.inf)
            log_mass = log_add(log_inner, log_zero)
            return _Restriction(log_mass, jnp.exp(log_inner - log_mass) * inner.mean)
        whole = self._restrict(inner_layers, layer, mu, values)
        if limits.is_unbounded:
            return _Restriction(0.0, whole.mean)
        part = self._restrict(inner_layers, limits.intersect(layer), mu, values)
        return _Restriction(jnp.subtract(part.log_mass, whole.log_mass), part.mean)


def _restrict_family(
    family: Noise, limits: Limits, mu: Array, values: dict[str, Any]
) -> _Restriction:
    """By Stein's identity, E[Y − mu; Y > t] = kernel(t) · density(t); otherwise by quadrature."""
    log_mass, kernel = compute_log_mass(family, limits, mu, values), family.stein_kernel
    if kernel is None:
        mean = mean_of(truncated(family, *limits))(mu, **values)
        return _Restriction(log_mass, mean / values.get(family.support.at_most or "", 1))

    def compute_excess(end: ArrayLike) -> Array:
        end = jnp.asarray(end, mu.dtype)
        return kernel(end, mu, **values) * jnp.exp(family.log_density(end, mu, **values) - log_mass)

    mean, is_integer = mu, family.support.integer
    if limits.low is not None:
        mean += compute_excess(jnp.ceil(limits.low) - 1 if is_integer else limits.low)
    if limits.high is not None:
        mean -= compute_excess(jnp.floor(limits.high) if is_integer else limits.high)
    return _Restriction(log_mass, mean)


def find_response(noise: Noise) -> Response | None:
    """None if the response is `mu`: no layer moves the mean, or `mu` is not the family's mean."""
    family, layers = noise, list[Limits | None]()
    while (origin := family.origin) and origin.arguments:
        if origin.name == "truncated":
            layers.append(Limits(*origin.arguments[1:]))
        elif origin.name == "zero_inflated":
            layers.append(None)
        elif origin.name not in ("with_outliers", "vary"):
            break
        family = origin.arguments[0]
    if not (layers and family.mu_is_mean):
        return None
    return Response(family, tuple(layers), noise.support)
