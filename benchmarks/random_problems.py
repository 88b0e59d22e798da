"""Seeded random problems, each checked against SciPy: python -m benchmarks.random_problems

Sizes, units, origins and starts vary. Every likelihood is written again here in NumPy. A fit that
is `ok` is *wrong* if that disagrees with its `loglik` or is higher nearby, and *local* if SciPy,
started at the truth, finds a higher maximum.
"""

import argparse
import collections
import multiprocessing
import re
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import interpolate, optimize, special, stats

import jaxlik as jl
from benchmarks.table import markdown

HIGHER = 1e-4  # in log-likelihood: above the rounding of data a billion noises from their origin
SMALL, LARGE = (15, 129), (40_000, 60_000)  # rows; the large are read in blocks
VERDICTS = ("right", "local", "wrong", "failed")


class Noise(NamedTuple):
    ours: Any
    draw: Callable  # (rng, mu, s)
    density: Callable  # (y, mu, *parameters)
    typical: Callable  # (s): the parameters
    link: str = "identity"
    tau: float | None = None  # the quantile, if a linear program solves it


def own_cauchy(y, mu, beta):
    return jnp.log(beta / jnp.pi) - jnp.log1p((beta * (y - mu)) ** 2)


def gaussian(y, mu, beta, k=1):
    return k * np.log(beta / (2 * np.pi)) / 2 - beta * (y - mu) ** 2 / 2


def pinball(y, mu, beta, tau):
    return np.log(tau * (1 - tau) * beta) - beta * (y - mu) * (tau - (y < mu))


def student(y, mu, beta, df, k=1):
    peak = np.log(special.poch(df / 2, k / 2)) + k * np.log(beta / (np.pi * df)) / 2
    return peak - (df + k) / 2 * np.log1p(beta * (y - mu) ** 2 / df)


def cauchy(y, mu, beta):
    return student(y, mu, beta**2, 1)


def huber(y, mu, beta, k=1.345):
    mass = np.sqrt(2 * np.pi) * special.erf(k / np.sqrt(2)) + 2 * np.exp(-(k**2) / 2) / k
    return np.log(np.sqrt(beta) / mass) - special.huber(k, np.sqrt(beta) * (y - mu))


def mixture(y, mu, beta, share, width, k=1):
    return np.logaddexp(np.log(share / width**k), np.log1p(-share) + gaussian(y, mu, beta, k))


def tobit(y, mu, beta):
    return np.where(y < y.max(), gaussian(y, mu, beta), special.log_ndtr((mu - y) * beta**0.5))


def poisson(y, mu):
    return special.xlogy(y, mu) - mu - special.gammaln(y + 1)


def negative_binomial(y, mu, alpha):
    ways = -special.betaln(y + 1, 1 / alpha) - np.log(y + 1 / alpha)
    return ways + special.xlogy(y, alpha * mu) - (y + 1 / alpha) * np.log1p(alpha * mu)


def gamma(y, mu, shape):
    return shape * (np.log(shape * y / mu) - y / mu) - np.log(y) - special.gammaln(shape)


def weibull(y, mu, shape, is_seen=True):
    return is_seen * (np.log(shape / y) + shape * np.log(y / mu)) - (y / mu) ** shape


def heavy(df):
    return lambda rng, mu, s: mu + s * rng.standard_t(df, len(mu))


def cluttered(rng, mu, s):
    is_outlier = rng.random(len(mu)) < rng.uniform(0, 0.4)
    return rng.normal(mu, s) + is_outlier * s * rng.uniform(-50, 50, len(mu))


def lifetimes(rng, mu, s):
    return mu * rng.weibull(10 ** rng.uniform(-0.3, 1), len(mu))


def _noises() -> dict[str, Noise]:
    n, normal, mixed = jl.noise, heavy(1e9), jl.noise.with_outliers(jl.noise.gaussian)
    inverse, precision, one = (lambda s: [1 / s]), (lambda s: [s**-2]), (lambda s: [1.0])
    with_df, with_share = (lambda s: [s**-2, 4]), (lambda s: [s**-2, 0.2])
    return {
        "gaussian": Noise(n.gaussian, normal, gaussian, precision),
        "laplace": Noise(
            n.laplace, heavy(4), lambda y, mu, b: pinball(y, mu, 2 * b, 0.5), inverse, tau=0.5
        ),
        "quantile": Noise(n.quantile(0.2), normal, partial(pinball, tau=0.2), inverse, tau=0.2),
        "student_t": Noise(n.student_t, heavy(4), student, with_df),
        "cauchy": Noise(n.cauchy, heavy(1), cauchy, inverse),
        "own_cauchy": Noise(own_cauchy, heavy(1), cauchy, inverse),
        "huber": Noise(n.define(n.huber()), heavy(3), huber, precision),  # by maximum likelihood
        "outliers": Noise(mixed, cluttered, mixture, with_share),
        "censored_gaussian": Noise(n.gaussian, normal, tobit, precision),
        "poisson": Noise(
            n.poisson, lambda rng, mu, s: rng.poisson(mu), poisson, lambda s: [], "log"
        ),
        "negative_binomial": Noise(
            n.negative_binomial,
            lambda rng, mu, s: rng.poisson(mu * rng.gamma(5, 0.2, len(mu))),
            negative_binomial,
            lambda s: [0.2],
            "log",
        ),
        "bernoulli": Noise(
            n.bernoulli,
            lambda rng, mu, s: rng.binomial(1, mu),
            lambda y, mu: np.log(np.where(y, mu, 1 - mu)),
            lambda s: [],
            "logit",
        ),
        "gamma": Noise(n.gamma, lifetimes, gamma, one, "log"),
        "weibull": Noise(n.weibull, lifetimes, weibull, one, "log"),
        "censored_weibull": Noise(
            n.weibull, lifetimes, lambda y, mu, k: weibull(y, mu, k, y < y.max()), one, "log"
        ),
        # On the length of an offset in two dimensions.
        "gaussian_2": Noise(n.gaussian, normal, partial(gaussian, k=2), precision),
        "laplace_2": Noise(
            n.laplace, heavy(4), lambda y, mu, b: np.log(b**2 / 2 / np.pi) - b * abs(mu), inverse
        ),
        "student_t_2": Noise(n.student_t, heavy(4), partial(student, k=2), with_df),
        "outliers_2": Noise(mixed, cluttered, partial(mixture, k=2), with_share),
    }


NOISES = _noises()
LINKS = {
    "identity": (np.positive, np.positive),
    "log": (np.exp, np.log),
    "logit": (special.expit, special.logit),
    "probit": (special.ndtr, special.ndtri),
}


class World:
    """The random choices that every kind of problem shares."""

    def __init__(self, rng: np.random.Generator, noise: Noise, rows: tuple[int, int]) -> None:
        self.rng, self.noise, self.rows = rng, noise, int(np.exp(rng.uniform(*np.log(rows))))
        self.x_unit, self.y_unit = 10.0 ** rng.uniform(-9, 9, 2)
        if noise.ours in (jl.noise.poisson, jl.noise.negative_binomial, jl.noise.bernoulli):
            self.y_unit = 1 if noise.link == "logit" else 10 ** rng.uniform(0, 4)
        far = (rng.random(2) < 0.5) * 10 ** rng.uniform(0, 6, 2)
        self.x_origin = far[0] * self.x_unit
        self.y_origin = far[1] * self.y_unit * (noise.link == "identity")
        self.scale = self.y_unit * 10 ** rng.uniform(-3, -0.5)

    def inputs(self, *columns: int) -> tuple[np.ndarray, np.ndarray]:
        """x as jaxlik gets it, and from 0 to 5."""
        x = self.x_origin + self.x_unit * self.rng.uniform(0, 5, (self.rows, *columns))
        return x, (x - self.x_origin) / self.x_unit

    def draw(self, mu: np.ndarray) -> np.ndarray:
        return self.y_origin + self.noise.draw(self.rng, mu, self.scale)


class Case(NamedTuple):
    """The reference works on parameters of order 1, and on y less its origin."""

    arguments: dict[str, Any]
    truth: np.ndarray
    mean: Callable[[np.ndarray], np.ndarray]
    read: Callable[[jl.Fit], np.ndarray]
    high: Any = np.inf
    design: np.ndarray | None = None


def decay(xp, x, a, tau, c):
    return a * xp.exp(-x / tau) + c


def peak(xp, x, a, at, width, c):
    return a * xp.exp(-0.5 * ((x - at) / width) ** 2) + c


def sigmoid(xp, x, a, width, at):
    return a / (1 + xp.exp((at - x) / width))


def saturation(xp, x, a, tau):
    return a * x / (tau + x)


def curve(function, world: World, is_bounded=False, is_orthogonal=False) -> Case:
    rng, names = world.rng, function.__code__.co_varnames[2:]
    world.x_origin *= "at" in names
    world.y_origin *= "c" in names
    typical = {"a": 5, "c": 1, "tau": 1.3, "at": 2.5, "width": 0.7}
    truth = np.array([typical[name] for name in names]) * rng.uniform(0.8, 1.25, len(names))
    unit = np.array([world.y_unit if name in ("a", "c") else world.x_unit for name in names])
    origin = np.array([{"at": world.x_origin, "c": world.y_origin}.get(name, 0) for name in names])
    start = truth * np.exp(rng.uniform(-0.4, 0.4, len(truth)))
    high = truth * rng.uniform(0.97, 1.1, len(truth)) if is_bounded else np.inf
    x, t = world.inputs()
    y = world.draw(world.y_unit * function(np, t, *truth))
    arguments = {"model": partial(function, jnp), "x": x, "y": y}
    arguments["start"] = dict(zip(names, origin + unit * np.minimum(start, high), strict=True))
    if is_bounded:
        ends = zip(names, origin + unit * high, strict=True)
        arguments["bounds"] = {name: (None, end) for name, end in ends}
    ratio = is_orthogonal * 10 ** rng.uniform(-1.5, -0.5)  # of the errors in x to those in y
    if is_orthogonal:
        model = jl.Orthogonal(arguments["model"], x_sigma=ratio * world.x_unit / world.y_unit)
        arguments |= {"model": model, "sigma": jl.relative(1.0)}

    def mean(v):
        if not is_orthogonal:
            return world.y_unit * function(np, t, *v)
        foot, height = t, (y - world.y_origin) / world.y_unit
        for _ in range(12):  # Gauss-Newton, with the slope from a complex step
            value = function(np, foot + 1e-20j, *v)
            slope = value.imag * 1e20
            gap = height - value.real + slope * (foot - t)
            foot = t + gap * slope / (slope**2 + ratio**-2)
        return world.y_unit * (height - gap / np.hypot(1, slope * ratio))

    def read(fit):
        return (np.array([fit.params[name] for name in names]) - origin) / unit

    return Case(arguments, truth, mean, read, high)


def spline(t):
    knots = t.min() + np.ptp(t) * np.arange(-3, 7) / 3
    return interpolate.BSpline.design_matrix(t, knots, 3, extrapolate=True).toarray()


def linear(model, design_of, columns: tuple[int, ...], world: World) -> Case:
    x, t = world.inputs(*columns)
    design, link = design_of(t), getattr(model, "link", None) or world.noise.link
    forward, back = LINKS[link]
    truth = world.rng.normal(0, 0.7, design.shape[1])

    def mean(v):
        return world.y_unit * forward(design @ v)

    def read(fit):
        """From predictions, since raw powers of x far from its origin cancel."""
        is_constant = isinstance(model, jl.Constant)
        eta = back(
            ((fit.w + 0 * x if is_constant else fit.predict(x)) - world.y_origin) / world.y_unit
        )
        kept = abs(eta) < {"logit": 15, "probit": 5}.get(link, np.inf)  # the rest round to 0 or 1
        return np.linalg.lstsq(design[kept], eta[kept])[0]

    arguments = {"model": model, "y": world.draw(mean(truth))}
    arguments |= {} if isinstance(model, jl.Constant) else {"x": x}
    return Case(arguments, truth, mean, read, design=design)


def shape(model, world: World) -> Case:
    """In a frame of its own, the plane is z = 0, the line is the z axis, and the sphere is at 0."""
    rng, unit, rows = world.rng, world.y_unit, world.rows
    frame = stats.ortho_group.rvs(3, random_state=rng)
    frame *= np.sign(frame[2, abs(frame[2]).argmax()])
    origin, world.y_origin = world.y_origin * rng.normal(size=3), 0
    off = world.draw(np.zeros(rows))[:, None] / unit
    own = rng.uniform(-5, 5, (rows, 3)) * [1, rng.uniform(0.3, 1), 1]
    if isinstance(model, jl.Plane):
        own[:, 2:] = off
    elif isinstance(model, jl.Line):
        own[:, :2] *= off / np.hypot(*own.T[:2])[:, None]
    else:
        own[:, 2] += rng.uniform(0, 10)  # from all the sphere to a cap
        own *= (10 + off) / np.linalg.norm(own, axis=1, keepdims=True)
    points = origin + unit * own @ frame
    own = (points - origin) @ frame.T / unit

    def mean(v):
        if isinstance(model, jl.Plane):
            return -unit * (own @ v[:3] + v[3]) / np.linalg.norm(v[:3])
        if isinstance(model, jl.Line):
            across = own[:, :2] - v[:2] - own[:, 2:] * v[2:]
            return unit * np.sqrt(
                np.sum(across**2, 1) - (across @ v[2:]) ** 2 / (1 + v[2:] @ v[2:])
            )
        return unit * (v[3] - np.linalg.norm(own - v[:3], axis=1))

    def read(fit):
        p = fit.params
        if isinstance(model, jl.Sphere):
            return np.r_[frame @ (p["center"] - origin), p["radius"]] / unit
        point, axis = (
            frame @ (fit.point - origin) / unit,
            frame @ p.get("normal", p.get("direction")),
        )
        if isinstance(model, jl.Plane):
            return np.r_[axis, -axis @ point]
        return np.r_[(point - axis * point[2] / axis[2])[:2], axis[:2] / axis[2]]

    truth = {jl.Plane: [0, 0, 1.0, 0], jl.Line: [0.0] * 4, jl.Sphere: [0, 0, 0, 10.0]}[type(model)]
    return Case({"model": model, "x": points}, np.array(truth), mean, read)


def affine(t):
    return np.column_stack([np.ones(len(t)), t - 2.5])


cubic = partial(linear, jl.Polynomial(3), lambda t: np.vander(t / 2.5 - 1, 4), ())
three_columns = partial(linear, jl.Linear(), affine, (3,))

# How to make a problem, the noises that it is crossed with, and its rows.
KINDS: dict[str, tuple[Callable[[World], Case], str, tuple[int, int]]] = {
    "decay": (partial(curve, decay), "gaussian laplace own_cauchy poisson gamma outliers", SMALL),
    "peak": (partial(curve, peak), "gaussian quantile student_t negative_binomial", SMALL),
    "sigmoid": (partial(curve, sigmoid), "gaussian huber censored_gaussian", SMALL),
    "saturation": (partial(curve, saturation), "laplace cauchy weibull", SMALL),
    "decay with bounds": (
        partial(curve, decay, is_bounded=True),
        "gaussian laplace poisson",
        SMALL,
    ),
    "Orthogonal": (partial(curve, decay, is_orthogonal=True), "gaussian laplace student_t", SMALL),
    "Linear": (
        three_columns,
        "gaussian quantile huber outliers censored_gaussian bernoulli negative_binomial gamma "
        "censored_weibull",
        SMALL,
    ),
    "Linear, probit": (partial(linear, jl.Linear(link="probit"), affine, ()), "bernoulli", SMALL),
    "Polynomial": (cubic, "gaussian laplace student_t outliers poisson weibull", SMALL),
    "BSpline": (partial(linear, jl.BSpline(4), spline, ()), "gaussian quantile poisson", SMALL),
    "Constant": (
        partial(linear, jl.Constant(), lambda t: np.ones((len(t), 1)), ()),
        "student_t cauchy negative_binomial censored_weibull",
        SMALL,
    ),
    "Plane": (partial(shape, jl.Plane()), "gaussian laplace quantile student_t outliers", SMALL),
    "Line": (partial(shape, jl.Line()), "gaussian_2 laplace_2 student_t_2 outliers_2", SMALL),
    "Sphere": (partial(shape, jl.Sphere()), "gaussian laplace cauchy outliers", SMALL),
    "peak, large": (partial(curve, peak), "gaussian", LARGE),
    "Linear, large": (three_columns, "poisson", LARGE),
}


def climbed(rows: Callable, point: np.ndarray, reach: float, is_rough: bool) -> float:
    """The height that SciPy reaches, with a first step of `reach` standard errors."""
    steps = 1e-7 * np.eye(len(point))
    scores = np.nan_to_num([(rows(point + step) - rows(point - step)) / 2e-7 for step in steps])
    variances, axes = np.linalg.eigh(scores @ scores.T)
    frame = axes / np.sqrt(1 + abs(variances))

    def loss(z):
        value = -rows(point + frame @ z).sum()
        return value if np.isfinite(value) else 1e300

    simplex = reach * np.vstack([np.zeros(len(point)), np.eye(len(point))])
    if is_rough:
        options = {"initial_simplex": simplex, "xatol": np.inf, "fatol": 1e-6, "maxfev": 600}
        return -optimize.minimize(loss, simplex[0], method="Nelder-Mead", options=options).fun
    options = {"gtol": 1e-3, "eps": 1e-5, "maxiter": 60}
    return -optimize.minimize(loss, simplex.mean(axis=0), method="BFGS", options=options).fun


def by_program(design: np.ndarray, y: np.ndarray, tau: float) -> np.ndarray:
    """A regression quantile, as the multipliers of its dual."""
    zeros = np.zeros(design.shape[1])
    return -optimize.linprog(-y, A_eq=design.T, b_eq=zeros, bounds=(tau - 1, tau)).eqlin.marginals


def judge(kind: str, noise_name: str, seed: int) -> tuple[str, str]:
    """One of the verdicts, and the reason."""
    (make, _, sizes), noise = KINDS[kind], NOISES[noise_name]
    world = World(
        np.random.default_rng([zlib.crc32((kind + noise_name).encode()), seed]), noise, sizes
    )
    case = make(world)
    arguments, size = case.arguments, len(case.truth)
    y = arguments.get("y", np.zeros(world.rows))
    if noise_name.startswith("censored"):
        y = np.minimum(y, np.quantile(y, world.rng.uniform(0.6, 0.95)))
        arguments["y"] = jl.Censored(y, np.where(y < y.max(), y, np.inf))
    fit = jl.maximize_likelihood(**arguments, noise=noise.ours, strict=False)
    if not fit.ok:
        return "failed", str(fit.status)
    density, y = noise.density, y - world.y_origin
    if noise_name.startswith("outliers"):
        width = np.linalg.norm(np.ptp(arguments.get("y", arguments["x"]), axis=0))
        density = partial(density, width=width)

    def rows(v):
        return density(y, case.mean(np.minimum(v[:size], case.high)), *np.exp(v[size:]))

    own = np.array([value for name, value in fit.params.items() if name.startswith("noise.")])
    found = np.r_[
        case.read(fit), np.log(np.where(own == 0, 1e-14, np.nan_to_num(own, posinf=1e14)))
    ]
    true = np.r_[np.minimum(case.truth, case.high), np.log(noise.typical(world.scale))]
    is_rough = bool(noise.tau) or noise_name == "laplace_2" or "bounds" in arguments
    height = rows(found).sum()
    if not abs(height - fit.loglik) < 10 * HIGHER:
        return "wrong", f"loglik is off by {fit.loglik - height:.2g}"
    if noise.tau and case.design is not None:
        solved = by_program(case.design, y / world.y_unit, noise.tau)
        height = max(height, rows(np.r_[solved, found[size:]]).sum())
    if (gain := max(height, climbed(rows, found, 1e-3, is_rough)) - rows(found).sum()) > HIGHER:
        return "wrong", f"{gain:.2g} higher nearby"
    gain = climbed(rows, true, 0.5, is_rough) - height
    return ("local", f"{gain:.2g} higher") if gain > 10 * HIGHER else ("right", "")


def _judged(pair: tuple[str, str], each: int) -> list[tuple[str, str]]:
    seeds = range(each if KINDS[pair[0]][2] == SMALL else each // 10)
    with np.errstate(all="ignore"):
        verdicts = [judge(*pair, seed) for seed in seeds]
    jax.clear_caches()
    return verdicts


def report(each: int = 40, jobs: int = 2, only: str = "") -> str:
    """The table of counts. The seeds of the fits that are not right go to standard error."""
    pairs = [(kind, noise) for kind, row in KINDS.items() for noise in row[1].split()]
    pairs = [pair for pair in pairs if re.search(only, " ".join(pair))]
    counts = collections.defaultdict(collections.Counter)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for pair, verdicts in zip(pairs, pool.map(partial(_judged, each=each), pairs), strict=True):
            counts[pair[0]].update(verdict for verdict, _ in verdicts)
            others = {seed: ": ".join(v) for seed, v in enumerate(verdicts) if v[0] != "right"}
            print(*pair, others or "all right", file=sys.stderr, flush=True)
    counts["all"] = sum(counts.values(), collections.Counter())
    body = [[kind, *(str(count[v]) for v in VERDICTS)] for kind, count in counts.items()]
    return markdown([f"of {counts['all'].total():,}", *VERDICTS], body)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=40, help="problems per model and noise")
    parser.add_argument("--jobs", type=int, default=2, help="processes")
    parser.add_argument("--only", default="", help="a pattern, such as 'Plane laplace'")
    print(report(**vars(parser.parse_args())))
