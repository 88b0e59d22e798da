"""The distribution of a new observation, with the estimates plugged in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.inputs import Reader, namespace, squeezed
from jaxlik.links import LINKS
from jaxlik.members import on_host
from jaxlik.noise import derived
from jaxlik.noise.definition import Noise
from jaxlik.status import InputError

# The trapezoid rule over a standard normal: accurate while mu is up to five times as unsure as
# one observation, and within 0.1 standard errors beyond.
NODES = np.linspace(-6, 6, 81)
WEIGHTS = np.exp(-(NODES**2) / 2) / np.exp(-(NODES**2) / 2).sum()

_PARTS: dict[str, Callable[[Noise], Any]] = {
    "mean": derived.mean_of,
    "std": derived.std_of,
    "log_prob": lambda noise: noise.log_density,
    "cdf": lambda noise: noise.cdf or derived.tail_parts(derived.log_tails_of(noise))["cdf"],
    "quantile": derived.quantile_of,
    "sample": derived.sample_of,
}


def _apply(noise: Noise, name: str, leading: tuple, mu: Any, values: dict[str, Any]) -> Any:
    part = _PARTS[name](noise)
    if name == "sample":
        return part(*leading, mu, **jax.tree.map(lambda v: jnp.broadcast_to(v, mu.shape), values))
    shape = jnp.broadcast_shapes(mu.shape, *(a.shape for a in leading))
    leading, mu, values = jax.tree.map(lambda a: jnp.broadcast_to(a, shape), (leading, mu, values))
    if name == "log_prob":  # as the fit calls it: on one observation at a time
        flat = jax.tree.map(jnp.ravel, (leading, mu, values))
        return jax.vmap(lambda y, mu, values: part(*y, mu, **values))(*flat).reshape(shape)
    return part(*leading, mu, **values)


_apply_compiled = partial(jax.jit, static_argnums=(0, 1))(_apply)


@lru_cache(64)
def _averaged(noise: Noise, link: str) -> Noise:
    """The noise mixed over mu, whose standard error is a further argument, `mu_stderr`."""

    def drawn(mu: Any, stderr: Any, z: Any) -> Any:
        centre, step = jax.jvp(LINKS[link].predictor, (mu,), (stderr.astype(mu.dtype),))
        return jnp.where(jnp.isinf(centre), mu, LINKS[link].mean(centre + z * step))

    def mixed(part: Callable[..., Any], in_logs: bool) -> Callable[..., Any]:
        def average(*arguments: Any, mu_stderr: Any, **values: Any) -> Any:
            *leading, mu = arguments
            nodes = jax.vmap(lambda z: drawn(mu, mu_stderr, z))(NODES.astype(mu.dtype))
            found = jax.vmap(lambda node: part(*leading, node, **values), 0, -1)(nodes)
            return jax.tree.map(_log_average if in_logs else _average, found)

        return average

    def mean(mu: Any, **values: Any) -> Any:
        return mixed(derived.mean_of(noise), False)(mu, **values)

    def std(mu: Any, **values: Any) -> Any:
        def square(node: Any, **own: Any) -> Any:
            off = derived.mean_of(noise)(node, **own) - centre
            return derived.std_of(noise)(node, **own) ** 2 + off**2

        centre = mean(mu, **values)
        return jnp.sqrt(mixed(square, False)(mu, **values))

    def sample(key: Any, mu: Any, mu_stderr: Any, **values: Any) -> Any:
        first, second = jax.random.split(key)
        mu = drawn(mu, mu_stderr, jax.random.normal(first, mu.shape, mu.dtype))
        return derived.sample_of(noise)(second, mu, **values)

    parts: dict[str, Any] = {"mean": mean, "std": std, "sample": sample, "quantile": None}
    if derived.has_cdf(noise):
        parts |= derived.tail_parts(mixed(derived.log_tails_of(noise), True))
    return replace(noise, log_density=mixed(noise.log_density, True), **parts)


def _average(at_nodes: Any) -> Any:
    return at_nodes @ WEIGHTS.astype(at_nodes.dtype)


def _log_average(at_nodes: Any) -> Any:
    weights = jnp.broadcast_to(WEIGHTS.astype(at_nodes.dtype), at_nodes.shape)
    return jax.nn.logsumexp(at_nodes, -1, weights)


@dataclass(frozen=True, eq=False, repr=False)
class Predictive:
    """p(y | x): one distribution for each row of `x`.

    That of a fit leaves out the uncertainty of the estimates; that of a posterior includes it.
    """

    _noise: Noise
    _mu: Any
    _values: dict[str, Any]
    _is_exact: Any
    _check: Callable[[], None]  # raises if the noise has changed since the fit
    _make_reader: Callable[[], Reader]  # for values of y, in the fit's units and labels

    def __repr__(self) -> str:
        return f"Predictive({self._noise.name} noise, shape {np.shape(self._mu)})"

    def _averaged(self, link: str, stderr: Any) -> "Predictive":
        """The same, for a mu that has this error and is normal on the scale of this link."""
        noise, values = self._noise, self._values
        if noise.is_gaussian and link == "identity":
            values = {"beta": 1 / (1 / values["beta"] + stderr**2)}
        else:
            noise, values = _averaged(noise, link), values | {"mu_stderr": stderr}
        return replace(self, _noise=noise, _values=values)

    def _part(self, name: str, *leading: Any, mu: Any = None) -> Any:
        self._check()
        apply = _apply_compiled if self._noise.pure else _apply
        return on_host(
            apply(self._noise, name, leading, self._mu if mu is None else mu, self._values)
        )

    def _aligned(self, label: str, values: Any) -> Any:
        values = self._make_reader().array(label, values)
        is_column = values.shape[-1:] == (1,) and squeezed(values.shape) == squeezed(self._mu.shape)
        return values.reshape(self._mu.shape) if is_column else values

    def _unless_exact(self, exact: Any, usual: Any) -> Any:
        return on_host(namespace(usual).where(self._is_exact, exact, usual))

    @property
    def mean(self) -> Any:
        return self._unless_exact(self._mu, self._part("mean"))

    @property
    def std(self) -> Any:
        return self._unless_exact(0, self._part("std"))

    def log_prob(self, y: Any) -> Any:
        return self._part("log_prob", self._aligned("y", y))

    def cdf(self, y: Any) -> Any:
        return self._part("cdf", self._aligned("y", y))

    def quantile(self, q: Any) -> Any:
        """`q` broadcasts against the rows: give several as a column, `[[0.05], [0.95]]`."""
        q = Reader().array("q", q)
        if isinstance(q, np.ndarray) and not np.all((q >= 0) & (q <= 1)):
            raise InputError(f"q must be between 0 and 1; got {q}.")
        return self._unless_exact(self._mu, self._part("quantile", q))

    def sample(self, key: Any, shape: int | tuple[int, ...] = ()) -> Any:
        """Draws of shape `shape + mean.shape`. `key` is a `jax.random.key`."""
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        mu = jnp.broadcast_to(self._mu, shape + self._mu.shape)
        return self._unless_exact(mu, self._part("sample", key, mu=mu))
