"""The cases of the calibration study in which large-sample errors alone lose their level."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxlik as jl

SMOOTH_LIMIT, NONSMOOTH_LIMIT, NO_LIMIT = 0.97, 0.98, 1.0  # the highest coverage allowed
INVERSE_LINKS = {"identity": lambda eta: eta, "log": np.exp, "logit": special.expit}


class Family(NamedTuple):
    noise: Any
    draw: Callable  # (rng, mu) -> y
    truth: dict  # of the noise's parameters that are checked
    intercept: float = 1.0  # on the link's scale
    max_coverage: float = SMOOTH_LIMIT
    options: dict = {}  # noqa: RUF012


class Case(NamedTuple):
    scenario: str
    label: str
    model: Any
    x: np.ndarray
    draw: Callable  # (rng, replicates) -> y
    truth: dict
    options: dict
    max_coverage: float
    band: tuple | None = None  # rows, and the true curve there
    clusters: np.ndarray | None = None
    null_model: Any = None  # which the data follow, for the level of the likelihood-ratio test


def add_errors(law):
    return lambda rng, mu: mu + law.rvs(mu.shape, rng)


def draw_outliers(rng, mu):
    is_outlier = rng.random(mu.shape) < 0.1
    return np.where(is_outlier, rng.uniform(-30, 30, mu.shape), rng.normal(mu))


def draw_censored(rng, mu):
    y = rng.normal(mu)
    return jl.Censored(np.where(y < 0, -np.inf, y), np.maximum(y, 0))


def compute_abs_density(y, mu, beta):
    return jnp.log(beta / 2) - beta * jnp.abs(y - mu)


noise = jl.noise
UNIT_BETA, NONSMOOTH, COUNT = (
    {"noise.beta": 1.0},
    {"max_coverage": NONSMOOTH_LIMIT},
    {"max_coverage": NO_LIMIT},
)
FAMILIES = {
    "Gaussian": Family(noise.gaussian, add_errors(stats.norm()), UNIT_BETA),
    "Laplace": Family(noise.laplace, add_errors(stats.laplace()), UNIT_BETA, **NONSMOOTH),
    "Laplace on Gaussian data": Family(noise.laplace, add_errors(stats.norm()), {}, **NONSMOOTH),
    "0.8-quantile": Family(
        noise.quantile(0.8), add_errors(stats.norm(-stats.norm.ppf(0.8))), {}, **NONSMOOTH
    ),
    "hand-written abs": Family(
        compute_abs_density, add_errors(stats.laplace()), UNIT_BETA, **NONSMOOTH
    ),
    "Student-t": Family(noise.student_t, add_errors(stats.t(4)), UNIT_BETA),
    "Cauchy": Family(noise.cauchy, add_errors(stats.cauchy()), UNIT_BETA),
    "logistic": Family(noise.logistic, add_errors(stats.logistic()), UNIT_BETA),
    "Huber on Gaussian data": Family(noise.huber(), add_errors(stats.norm()), UNIT_BETA),
    "Huber on Student-t data": Family(noise.huber(), add_errors(stats.t(3)), {}),
    "with outliers": Family(noise.with_outliers(noise.gaussian), draw_outliers, UNIT_BETA),
    "censored Gaussian": Family(noise.gaussian, draw_censored, UNIT_BETA),
    "gamma": Family(noise.gamma, lambda rng, mu: rng.gamma(3, mu / 3), {"noise.shape": 3}),
    "Weibull": Family(
        noise.weibull, lambda rng, mu: mu * rng.weibull(2, mu.shape), {"noise.shape": 2}
    ),
    "lognormal": Family(noise.lognormal, lambda rng, mu: rng.lognormal(np.log(mu)), UNIT_BETA),
    "beta": Family(
        noise.beta_proportion,
        lambda rng, mu: rng.beta(12 * mu, 12 * (1 - mu)),
        {"noise.precision": 12},
        intercept=0.0,
    ),
    "Poisson": Family(noise.poisson, lambda rng, mu: rng.poisson(mu), {}, **COUNT),
    "negative binomial": Family(
        noise.negative_binomial,
        lambda rng, mu: rng.negative_binomial(3, 3 / (3 + mu)),
        {"noise.alpha": 1 / 3},
        intercept=2.0,
        **COUNT,
    ),
    "binomial": Family(
        noise.binomial,
        lambda rng, mu: rng.binomial(4, mu),
        {},
        intercept=-0.5,
        options={"fixed": {"noise.trials": 4}},
        **COUNT,
    ),
    "zero-inflated Poisson": Family(
        noise.zero_inflated(noise.poisson),
        lambda rng, mu: rng.poisson(mu) * (rng.random(mu.shape) > 0.15),
        {"noise.zero_fraction": 0.15},
        intercept=2.0,
        **COUNT,
    ),
}


def make_case(scenario, family_name, model, x, curve, truth, at=None, label=None, **fields):
    """Data about `curve(x)`, drawn from a family's noise and fitted with it."""
    family = FAMILIES[family_name]

    def draw(rng, replicates):
        return family.draw(rng, np.broadcast_to(curve(x), (replicates, len(x))))

    options = {"noise": family.noise} | family.options | fields.pop("options", {})
    band = None if at is None else (np.array(at), curve(np.array(at)))
    fields.setdefault("max_coverage", family.max_coverage)
    label = label or family_name
    return Case(scenario, label, model, x, draw, truth | family.truth, options, band=band, **fields)


def make_linear_case(scenario, family_name, x, slope, at, **fields):
    family = FAMILIES[family_name]
    to_mu = INVERSE_LINKS[getattr(family.noise, "link", "identity")]
    truth = {"w": np.array([family.intercept, slope])}
    return make_case(
        scenario,
        family_name,
        jl.Linear(),
        x,
        lambda x: to_mu(family.intercept + slope * x),
        truth,
        at,
        **fields,
    )


def peak(x, height=20.0, center=250.0, width: jl.Positive = 2.5, baseline=2.0):
    return height * jnp.exp(-0.5 * ((x - center) / width) ** 2) + baseline


def known_peak(x, area: jl.Positive = 1.0, baseline=2.0):
    return area * jnp.exp(-(x**2) / 2) + baseline


def unconstrained_peak(x, area=1.0, baseline=2.0):
    return known_peak(x, area, baseline)


def decay(x, a=3.0, tau: jl.Positive = 1.0):
    return a * jnp.exp(-x / tau)


def blend(x, share: jl.UnitInterval = 0.5, baseline=0.0):
    return share * x + baseline


def make_function_case(scenario, family_name, model, x, truth, at, **fields):
    return make_case(
        scenario,
        family_name,
        model,
        x,
        lambda x: np.asarray(model(x, **truth)),
        truth,
        at,
        **fields,
    )


def list_small_samples() -> Iterator[Case]:
    for name in FAMILIES:
        x = np.linspace(-1, 1, 16)
        yield make_linear_case("16 rows", name, x, 0.5, [-0.8, 0.0])
    yield make_linear_case(
        "16 rows", "with outliers", x, 10.0, [-0.8, 0.0], label="with outliers, a steep line"
    )


def list_small_groups() -> Iterator[Case]:
    for name in FAMILIES:
        x = 1.0 * (np.arange(400) % 50 == 0)
        yield make_linear_case("a group of 8 rows in 400", name, x, 0.5, [0.0, 1.0])


def list_narrow_peaks() -> Iterator[Case]:
    x, truth = np.arange(512.0), {"height": 20.0, "center": 250.3, "width": 2.5, "baseline": 2.0}
    for name in ("Gaussian", "Laplace", "Student-t", "Huber on Student-t data", "Poisson"):
        yield make_function_case("a narrow peak", name, peak, x, truth, [100.0, 250.0, 253.0])


def list_range_ends() -> Iterator[Case]:
    scenario, x, at = "near a limit", np.linspace(-2, 2, 41), [0.0, 2.0]
    unlimited = {"max_coverage": NO_LIMIT}
    for name in ("Gaussian", "Laplace", "Student-t", "Poisson"):
        for area in (0.25, 1.0):
            truth, label = {"area": area, "baseline": 2.0}, f"{name}, a `Positive` area of {area}"
            yield make_function_case(
                scenario, name, known_peak, x, truth, at, label=label, **unlimited
            )
    truth, bounded = {"area": 0.25, "baseline": 2.0}, {"bounds": {"area": (0, None)}}
    label = "Gaussian, an area of 0.25 with `bounds`"
    yield make_function_case(
        scenario,
        "Gaussian",
        unconstrained_peak,
        x,
        truth,
        at,
        label=label,
        options=bounded,
        **unlimited,
    )
    truth, label = {"share": 0.95, "baseline": 0.0}, "Gaussian, a `UnitInterval` share of 0.95"
    yield make_function_case(scenario, "Gaussian", blend, x, truth, at, label=label, **unlimited)
    truth, label = {"a": 4.0, "tau": 1.0}, "Gaussian, a `Positive` lifetime known to 25%"
    times = np.linspace(0, 2, 16)
    yield make_function_case(scenario, "Gaussian", decay, times, truth, [0.5], label=label)
    for name, mean in (("Poisson", 0.6), ("binomial", 0.12)):
        label, rows = f"{name}, a `Constant` of {mean} in 12 rows", np.zeros(12)
        yield make_case(
            scenario,
            name,
            jl.Constant(),
            rows,
            lambda x, m=mean: m + 0 * x,
            {"w": mean},
            label=label,
        )
    rows = np.linspace(-1, 1, 100)
    case = make_linear_case(
        scenario, "Student-t", rows, 0.5, [0.0], label="Student-t, `df` of 15", **unlimited
    )
    yield case._replace(
        draw=lambda rng, replicates: 1 + 0.5 * rows + rng.standard_t(15, (replicates, len(rows))),
        truth=case.truth | {"noise.df": 15},
    )
    label = "negative binomial, `alpha` of 0.01"
    case = make_linear_case(scenario, "negative binomial", rows, 0.5, [0.0], label=label)
    chances = 100 / (100 + np.exp(2 + 0.5 * rows))
    yield case._replace(
        draw=lambda rng, replicates: rng.negative_binomial(100, chances, (replicates, len(rows))),
        truth=case.truth | {"noise.alpha": 0.01},
    )


def list_rounded() -> Iterator[Case]:
    x, at = np.linspace(0, 5, 200), np.array([0.25, 2.5, 4.75])
    for level, slope, scale in (
        (0.3, 0, 10),
        (0.3, 0, 1),
        (0, 0.1, 0.5),
        (0.3, 0, 0.3),
        (0.25, 0, 0.2),
        (0, 0.2, 0.1),
        (0.2, 0.7, 0.1),
    ):

        def draw(rng, replicates, mean=level + slope * x, scale=scale):
            return np.round(rng.normal(mean, scale, (replicates, len(x))))

        label, truth = (
            f"Laplace, {level} + {slope} x, scale {scale}",
            {"w": np.array([level, slope])},
        )
        band = at, level + slope * at
        yield Case(
            "rounded to 1",
            label,
            jl.Linear(),
            x,
            draw,
            truth,
            {"noise": noise.laplace},
            NO_LIMIT,
            band,
        )


def list_clustered() -> Iterator[Case]:
    designs = {
        "6 equal clusters": np.repeat(np.arange(6), 20),
        "10 clusters of 3 to 39 rows": np.repeat(np.arange(10), [3, 3, 4, 5, 6, 8, 12, 16, 24, 39]),
    }
    for design, clusters in designs.items():
        rng = np.random.default_rng(0)
        x = 0.7 * (rng.normal(size=clusters.max() + 1)[clusters] + rng.normal(size=len(clusters)))
        for name in ("Gaussian", "Laplace on Gaussian data", "Poisson"):
            yield _add_cluster_effects(
                make_linear_case(design, name, x, 0.5, [-1.0, 0.0]), clusters
            )
    clusters = np.repeat(np.arange(20), 6)
    case = make_linear_case(
        "4 of 20 clusters treated", "Gaussian", 1.0 * (clusters < 4), 0.5, [0.0, 1.0]
    )
    yield _add_cluster_effects(case, clusters)


def _add_cluster_effects(case: Case, clusters: np.ndarray) -> Case:
    """Effects that leave the mean, and a symmetric noise's median, as they are."""
    mean = case.truth["w"][0] + case.truth["w"][1] * case.x

    def draw(rng, replicates):
        effects = rng.normal(0, 0.3, (replicates, clusters.max() + 1))[:, clusters]
        if case.options["noise"] is noise.poisson:
            return rng.poisson(np.exp(mean + effects / 2 - 0.15**2 / 2))
        return rng.normal(mean + effects)

    return case._replace(draw=draw, clusters=clusters, truth={"w": case.truth["w"]})


def list_tests() -> Iterator[Case]:
    x = np.random.default_rng(0).normal(size=(24, 3)) / 2
    for name in (
        "Gaussian",
        "Laplace",
        "Student-t",
        "Cauchy",
        "Huber on Student-t data",
        "gamma",
        "Poisson",
    ):
        family = FAMILIES[name]
        mean = INVERSE_LINKS[family.noise.link](family.intercept)
        scenario, null_model = "ratio test of 3 slopes in 24 rows", jl.Constant()
        case = make_case(scenario, name, jl.Linear(), x, lambda x, m=mean: np.full(len(x), m), {})
        yield case._replace(truth={}, null_model=null_model)


def list_cases() -> list[Case]:
    groups = (list_small_samples, list_small_groups, list_narrow_peaks, list_range_ends)
    return [
        case for group in (*groups, list_rounded, list_clustered, list_tests) for case in group()
    ]


def measure_coverage(case: Case, replicates: int, seed: int = 0) -> dict[str, Any]:
    """For each scalar or row checked. A fit that fails, or has no interval, is a miss."""
    y = case.draw(np.random.default_rng(seed), replicates)
    fits = jl.fit_batch(case.model, case.x, y, progress=False, **case.options)
    coverage: dict[str, Any] = {"failed": np.sum(~fits.ok)}
    if case.null_model is not None:
        null_fits = jl.fit_batch(case.null_model, case.x, y, progress=False, **case.options)
        pvalues = jl.likelihood_ratio_test(null_fits, fits).pvalue
        return coverage | {"parameters": np.array([np.mean(pvalues > 0.05)])}
    if case.clusters is not None:
        fits = fits.with_errors("sandwich", clusters=case.clusters)
    intervals = fits.confint()
    for column, is_noise in (("parameters", False), ("noise's parameters", True)):
        names = [name for name in case.truth if name.startswith("noise.") == is_noise]
        if shares := [compute_share_inside(case.truth[name], intervals[name]) for name in names]:
            coverage[column] = np.concatenate(shares)
    if case.band is not None:
        rows, curve = case.band
        coverage["band"] = compute_share_inside(curve, fits.confidence_band(rows, kind="mu"))
    return coverage


def compute_share_inside(truth: Any, ends: Any) -> np.ndarray:
    return np.ravel(np.mean((ends[0] <= truth) & (truth <= ends[1]), axis=0))
