"""Checks a noise against its own log-density, by numerical integration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.links import LINKS
from jaxlik.noise.definition import Noise, Part, as_noise
from jaxlik.signatures import Constraint, Parameter
from jaxlik.status import InputError

_TOLERANCE = 1e-4  # well above the error of the integrals, and below that of any wrong formula
_LEVELS = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
_DRAWS = 4000
_BLOCK = 2**15  # every evaluation has this length, so that one compilation serves


@dataclass(frozen=True)
class Report:
    """What `check_noise` found. It is true when all is well."""

    subject: str
    checked: tuple[str, ...]
    problems: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return f"{self.subject}: ok ({', '.join(self.checked)})"
        return "\n  - ".join((f"{self.subject}: not ok", *self.problems))


class _Masses(NamedTuple):
    """A distribution in cells: `mass[i, j]` lies at `y[i, j]`, and cell i ends at `ends[i]`."""

    y: np.ndarray
    mass: np.ndarray
    ends: np.ndarray
    integer: bool


def check_noise(noise: Noise | Part, mu: float | None = None, **parameters: Any) -> Report:
    """Is a noise normalised, and do its optional parts agree with its log-density?

    It is checked at one `mu` and one value of each parameter. Those that are not given get
    values other than 0 and 1, at which too many mistakes go unseen.
    """
    noise = as_noise(noise)
    known = (*noise.names, "span") if noise.outlier_probability else noise.names
    if unknown := [name for name in parameters if name not in known]:
        raise InputError(
            f"{noise.name} has no parameter {unknown[0]}; it has {', '.join(known) or 'none'}."
        )
    support = noise.support
    if mu is None:
        mu = 2.5 if noise.link == "log" else 0.3
        if noise.link == "identity" and not support.low < mu < support.high:
            mu = support.inside
    values = {p.name: _trial_value(p, noise) for p in noise.parameters} | parameters
    if noise.outlier_probability:
        values.setdefault("span", (max(support.low, -5.0), min(support.high, 10.0)))
    subject = f"{noise.name} at " + ", ".join(f"{k}={v}" for k, v in {"mu": mu, **values}.items())

    with jax.enable_x64(True), np.errstate(all="ignore"):
        masses = _masses(noise, float(mu), values)
        total = masses.mass.sum()
        if not abs(total - 1) < _TOLERANCE:
            problem = (
                f"The density is not normalised: it {'sums' if masses.integer else 'integrates'} "
                f"to {total:.6g}. Include every constant, or declare its support in define."
            )
            return Report(subject, ("normalisation",), (problem,))
        checked, problems = ["normalisation"], []
        for part, found, expected, tolerance in _comparisons(noise, float(mu), values, masses):
            checked.append(part)
            found, expected = (np.ravel(a) for a in np.broadcast_arrays(found, expected))
            error = np.nan_to_num(np.abs(found - expected) / tolerance, nan=np.inf)
            if error[worst := error.argmax()] > 1:
                problems.append(
                    f"{part} disagrees with the density: it gives {found[worst]:.6g} where the "
                    f"density gives {expected[worst]:.6g}."
                )
    return Report(subject, tuple(checked), tuple(problems))


def _trial_value(parameter: Parameter, noise: Noise) -> Any:
    if parameter.name in noise.given:
        return 7.0
    if parameter.default is not None and not np.isin(parameter.default, (0, 1)).all():
        return parameter.default
    value = 0.3 if parameter.constraint is Constraint.UNIT else 1.7
    return np.full(np.shape(parameter.default), value) if np.ndim(parameter.default) else value


def _each(part: Part, *arguments: Any, **values: Any) -> Callable[[Any], np.ndarray]:
    """`part` as a function of its first argument, called one number at a time as in a fit."""
    compiled = jax.jit(jax.vmap(lambda first: part(first, *arguments, **values)))
    return lambda first: np.asarray(compiled(np.asarray(first, float)))


def _masses(noise: Noise, mu: float, values: dict[str, Any]) -> _Masses:
    support = noise.support

    def log_density(y: Any, mu: float) -> Any:
        whole = noise.log_density(y, mu, **values)
        if noise.outlier_probability is None:
            return whole
        # The background is a distribution only within its span.
        inlier = jax.numpy.log1p(-noise.outlier_probability(y, mu, **values))
        return whole + jax.numpy.where(
            (y > values["span"][0]) & (y <= values["span"][1]), 0, inlier
        )

    block = _each(log_density, mu)

    def density(y: np.ndarray) -> np.ndarray:
        blocks = np.resize(y, (-(-y.size // _BLOCK), _BLOCK))
        logs = np.concatenate([block(b) for b in blocks])[: y.size].reshape(y.shape)
        # A plain function is often NaN outside the support that it does not declare.
        return np.where(support.excludes(y, values) | np.isnan(logs), 0, np.exp(logs))

    def counted() -> _Masses:
        centre = np.clip(
            mu * values[support.at_most] if support.at_most else mu, support.low, support.high
        )
        y = np.arange(2.0 * _BLOCK) + max(np.round(centre) - _BLOCK, np.ceil(max(support.low, 0)))
        return _Masses(y[:, None], density(y)[:, None], y, True)

    if support.integer:
        return counted()
    masses = _integrated(density, [mu, 0.0, *values.get("span", ())], support.low, support.high)
    if support.zero:
        cell = np.searchsorted(masses.ends, 0.0, "right")
        y, mass = np.insert(masses.y, cell, 0, 0), np.insert(masses.mass, cell, 0, 0)
        mass[cell, 0] = density(np.zeros(1))[0]
        return _Masses(y, mass, np.insert(masses.ends, cell, 0), False)
    if not abs(masses.mass.sum() - 1) < _TOLERANCE:  # a plain function may be one of counts
        counts = counted()
        return counts if abs(counts.mass.sum() - 1) < _TOLERANCE else masses
    return masses


def _integrated(density: Callable, landmarks: list[float], low: float, high: float) -> _Masses:
    """Gauss's rule on cells that widen away from each landmark, so that units do not matter."""
    steps = 2.0 ** np.arange(-100, 100, 0.5)
    edges = np.add.outer([*landmarks, low, high], np.concatenate([-steps, [0], steps]))
    edges = np.unique(np.clip(edges[np.isfinite(edges)], low, high))

    def rule(edges: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
        nodes, weights = np.polynomial.legendre.leggauss(order)
        half = np.diff(edges)[:, None] / 2
        y = edges[:-1, None] + half * (1 + nodes)
        return y, np.where((y == 0) | (y <= low) | (y >= high), 0, half * weights * density(y))

    for _ in range(8):  # split the cells that hold a kink, a jump or a narrow peak
        error = np.abs(rule(edges, 5)[1].sum(1) - rule(edges, 8)[1].sum(1))
        worst = np.argsort(error)[-16:]
        edges = np.union1d(edges, np.linspace(edges[worst], edges[worst + 1], 8))
    return _Masses(*rule(edges, 8), edges[1:], False)


def _comparisons(
    noise: Noise, mu: float, values: dict[str, Any], masses: _Masses
) -> Iterator[tuple]:
    """For each part: its name, what it gives, what the density gives, and the tolerance."""
    cells = masses.mass.sum(1)
    probes = np.searchsorted(np.cumsum(cells), _LEVELS)
    y, cdf = masses.ends[probes], np.cumsum(cells)[probes]
    width = np.ptp(y) or 1.0

    if noise.cdf:
        yield "cdf", _each(noise.cdf, mu, **values)(y), cdf, _TOLERANCE
    if noise.log_cdf:
        yield "exp(log_cdf)", np.exp(_each(noise.log_cdf, mu, **values)(y)), cdf, _TOLERANCE
    if noise.log_sf:
        yield "exp(log_sf)", np.exp(_each(noise.log_sf, mu, **values)(y)), 1 - cdf, _TOLERANCE
    if noise.quantile:
        jumps = masses.integer | (noise.support.zero & (y == 0))
        q = np.where(jumps, cdf - cells[probes] / 2, np.minimum(cdf, 1))
        yield "quantile", _each(noise.quantile, mu, **values)(q), y, 10 * _TOLERANCE * width

    mean = np.sum(masses.mass * masses.y)
    std = np.sqrt(np.sum(masses.mass * (masses.y - mean) ** 2))
    for name, part, expected in (("mean", noise.mean, mean), ("std", noise.std, std)):
        found = _each(part, **values)([mu]) if part else np.nan
        if part and (np.isfinite(found) or std < width / _TOLERANCE):  # heavy tails have none
            yield name, found, expected, 10 * _TOLERANCE * width
    if sample := noise.sample:
        draws = jax.jit(lambda key: sample(key, np.full(_DRAWS, mu), **values))(jax.random.key(0))
        shares = np.mean(np.ravel(draws)[:, None] <= y, axis=0)
        yield "the cdf of sample", shares, cdf, 2.5 / _DRAWS**0.5  # five standard errors

    log_density = _each(noise.log_density, mu, **values)(y)
    given = {name: values[name] for name in noise.given}
    constant = _each(noise.constant, **given)(y) if noise.constant else 0
    for link, form in noise.on_link.items():
        found = _each(form, LINKS[link].predictor(mu), **values)(y) + constant
        yield f"the {link} form", found, log_density, _TOLERANCE
    if noise.scale and noise.support.is_real_line and not noise.outlier_probability:
        yield _stretched(noise, noise.scale, mu, values, y, log_density)


def _stretched(
    noise: Noise, scale: Part, mu: float, values: dict[str, Any], y: Any, log_density: Any
) -> tuple:
    """A change of the parameter behind `scale` must stretch the density by as much."""
    changes = [values | {name: 2 * values[name]} for name in noise.names]
    factors = [float(scale(**changed) / scale(**values)) for changed in changes]
    moved = [index for index, factor in enumerate(factors) if factor != 1]
    if len(moved) != 1:
        return "the number of parameters in scale", len(moved), 1, 0.5
    factor, changed = factors[moved[0]], changes[moved[0]]
    stretched = _each(noise.log_density, mu, **changed)(mu + factor * (y - mu))
    density = np.exp(log_density)
    return "scale", np.exp(stretched) * factor, density, _TOLERANCE * density
