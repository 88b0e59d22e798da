"""The fits behind tests/data/format-1, and the script that wrote those files.

The files are never written again. They came from release 0.1.0, by
`PYTHONPATH=<checkout of 060f795> python tests/format_1_cases.py`.
"""

import contextlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.stats import norm

import jaxlik as jl
from jaxlik import maximize_likelihood, noise

DIRECTORY = Path(__file__).parent / "data" / "format-1"
FIT_STATISTICS = "params stderr pvalues loglik aic bic n_obs dof steps status ok names"
TERM_STATISTICS = "w beta scale residuals r_squared chi2 point outlier_probability"

rng = np.random.RandomState(0)  # NumPy keeps this generator's streams the same in every release
X, NEW_X = np.linspace(0, 4, 40), np.array([0.3, 1.7, 4.5])
ERROR = rng.normal(size=40)
Y = 3 * np.exp(-X / 1.5) + 0.1 * ERROR
LINE_Y = 1 + 2 * X + 0.3 * ERROR
POSITIVE_Y = np.exp(0.3 * X + 0.3 * ERROR)
COUNTS = rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.3 * X)))
INFLATED_COUNTS = rng.poisson(np.exp(1.2 + 0.3 * X)) * (rng.random_sample(40) > 0.3)
PROBABILITY = 1 / (1 + np.exp(1 - 0.6 * X))
TRIALS = rng.randint(5, 30, 40)
SUCCESSES, SUCCESSES_OF_12 = rng.binomial(TRIALS, PROBABILITY), rng.binomial(12, PROBABILITY)
OUTCOMES, SHARES = rng.binomial(1, PROBABILITY), rng.beta(20 * PROBABILITY, 20 - 20 * PROBABILITY)
FREQUENCY = rng.randint(1, 4, 40)
FRAME = pd.DataFrame({"t": X, "g": ["a", "b"] * 20, "y": Y})
FORMULA = "y ~ scale(t) + g + offset(t)"
CLOUD = rng.normal(size=(40, 3)) * [3, 1, 0.05] + [4e5, 5e6, 100]
CIRCLE = (2 + 0.05 * ERROR)[:, None] * np.c_[np.cos(1.5 * X), np.sin(1.5 * X)] + [1, -1]
EPOCH = 1.7e9


def decay(x, a=2.0, tau: jl.Positive = 1.0, c=0.0):
    return a * jnp.exp(-x / tau) + c


def layered(x, layers):
    return layers["out"][0] * jnp.exp(-x * layers["in"]) + layers["out"][1][0]


def powers(x):
    return np.column_stack([x**0, x, x**2])


def own_cauchy(y, mu, beta):
    return jnp.log(beta / jnp.pi) - jnp.log1p((beta * (y - mu)) ** 2)


def normal_density(x, center=0.0, width: jl.Positive = 1.0):
    return norm.logpdf(x, center, width)


def normal_rate(x, events: jl.Positive = 30.0, center=0.0):
    return jnp.log(events) + norm.logpdf(x, center)


LIKELIHOOD = jl.Likelihood(normal_density)
EXTENDED_LIKELIHOOD = jl.Likelihood(normal_rate, total=lambda events: -events)


class Case(NamedTuple):
    fit: Callable[[], Any]
    new_x: Any = NEW_X
    load_arguments: dict[str, Any] | None = None
    row_arguments: dict[str, Any] | None = None  # of `predictive`, at `new_x`
    terms: tuple[str, ...] = ()


def fit_noises(**responses):
    """One joint fit of a straight line to each `(y, noise)`."""
    terms = {name: jl.Term(jl.Linear(), X, y, noise=own) for name, (y, own) in responses.items()}
    return Case(lambda: jl.fit_joint(terms), terms=tuple(terms))


def fit_binomial(y, trials, **options):
    fixed = {"noise.trials": trials}
    return maximize_likelihood(jl.Linear(), X, y, noise=noise.binomial, fixed=fixed, **options)


CASES = {
    "function-bound-prior-own-density": Case(
        lambda: maximize_likelihood(
            decay,
            X,
            Y,
            noise=own_cauchy,
            bounds={"c": (0.2, None)},
            start={"c": 0.3},
            prior={"a": jl.prior.normal(3, 1)},
        ),
        load_arguments={"model": decay, "noise": own_cauchy},
    ),
    "pytree-student-sandwich": Case(
        lambda: maximize_likelihood(
            layered,
            X,
            Y,
            noise=noise.student_t,
            fixed={"noise.df": 4},
            start={"layers": {"in": 1.0, "out": [np.array(2.0), np.zeros(1)]}},
        ).with_errors("sandwich"),
        load_arguments={"model": layered},
    ),
    "polynomial-clustered": Case(
        lambda: maximize_likelihood(jl.Polynomial(3), X + EPOCH, Y).with_errors(
            "sandwich", np.arange(40) // 4
        ),
        NEW_X + EPOCH,
    ),
    "basis-laplace-prior": Case(
        lambda: maximize_likelihood(
            jl.Basis(powers), X, LINE_Y, sigma=0.3, prior={"w": jl.prior.laplace(0, 0.05)}
        ),
        load_arguments={"model": jl.Basis(powers)},
    ),
    "radial-basis-huber": Case(
        lambda: maximize_likelihood(jl.RadialBasis(3), X, Y, noise=noise.huber())
    ),
    "spline-relative-sigma-dropped-row": Case(
        lambda: maximize_likelihood(
            jl.BSpline(3), X, np.where(X == 0, np.nan, Y), sigma=jl.relative(1 + X), missing="drop"
        ),
        row_arguments={"sigma": 2.0},
    ),
    "formula-quantile": Case(
        lambda: maximize_likelihood(FORMULA, FRAME, noise=noise.quantile(0.7)),
        FRAME[:3],
        {"model": FORMULA},
    ),
    "plane-outliers": Case(
        lambda: maximize_likelihood(
            jl.Plane(),
            CLOUD + np.outer(np.arange(40) % 10 == 0, [0, 0, 3]),
            noise=noise.with_outliers(noise.gaussian),
        ),
        CLOUD[:3] + 1,
    ),
    "line": Case(lambda: maximize_likelihood(jl.Line(), CLOUD), CLOUD[:3] + 1),
    "sphere-laplace": Case(
        lambda: maximize_likelihood(jl.Sphere(), CIRCLE, noise=noise.laplace), CIRCLE[:3] + 1
    ),
    "orthogonal": Case(
        lambda: maximize_likelihood(jl.Orthogonal(jl.Linear(), x_sigma=0.1), X, LINE_Y, sigma=0.2)
    ),
    "likelihood-and-extended": Case(
        lambda: jl.fit_joint(
            {"plain": jl.Term(LIKELIHOOD, Y), "extended": jl.Term(EXTENDED_LIKELIHOOD, ERROR)},
            shared=["center"],
        ),
        load_arguments={"model": {"plain": LIKELIHOOD, "extended": EXTENDED_LIKELIHOOD}},
        terms=("plain", "extended"),
    ),
    "constant-censored-weibull": Case(
        lambda: maximize_likelihood(
            jl.Constant(),
            y=jl.Censored(np.minimum(POSITIVE_Y, 3), np.where(POSITIVE_Y < 3, POSITIVE_Y, np.inf)),
            noise=noise.weibull,
        ),
        None,
    ),
    "constant-zero-inflated": Case(
        lambda: maximize_likelihood(
            jl.Constant(), y=INFLATED_COUNTS, noise=noise.zero_inflated(noise.poisson)
        ),
        None,
    ),
    "zero-inflated": Case(
        lambda: maximize_likelihood(
            jl.Linear(), X, INFLATED_COUNTS, noise=noise.zero_inflated(noise.poisson)
        )
    ),
    "truncated": Case(
        lambda: maximize_likelihood(
            jl.Linear(), X, np.abs(LINE_Y - 1), noise=noise.truncated(noise.gaussian, 0), sigma=0.3
        )
    ),
    "vary": Case(
        lambda: maximize_likelihood(
            jl.Linear(), X, LINE_Y, noise=noise.vary(noise.gaussian, beta=jl.Polynomial(1))
        )
    ),
    "binomial-trials-per-row": Case(
        lambda: fit_binomial(SUCCESSES, TRIALS), row_arguments={"fixed": {"noise.trials": 10}}
    ),
    "binomial-frequency": Case(lambda: fit_binomial(SUCCESSES_OF_12, 12, frequency=FREQUENCY)),
    "lognormal-sigma": Case(
        lambda: maximize_likelihood(jl.Linear(), X, POSITIVE_Y, noise=noise.lognormal, sigma=0.3)
    ),
    "joint-counts": fit_noises(
        poisson=(COUNTS, noise.poisson),
        negative_binomial=(COUNTS, noise.negative_binomial),
        bernoulli=(OUTCOMES, noise.bernoulli),
    ),
    "joint-continuous": fit_noises(
        gamma=(POSITIVE_Y, noise.gamma),
        beta_proportion=(SHARES, noise.beta_proportion),
        cauchy=(LINE_Y, noise.cauchy),
        logistic=(LINE_Y, noise.logistic),
    ),
    "batch-failed-member": Case(
        lambda: jl.fit_batch(
            decay,
            X,
            np.stack([Y, 2 * Y, np.nan * Y]),
            fixed={"c": jl.each([0, 0.1, 0])},
            sigma=0.1 + X,
        ),
        load_arguments={"model": decay},
        row_arguments={"sigma": 0.5},
    ),
    "float32": Case(
        lambda: maximize_likelihood(jl.Linear(), X + 1000, LINE_Y + 500, dtype=jnp.float32),
        NEW_X + 1000,
    ),
    "exact": Case(lambda: maximize_likelihood(jl.Linear(), X, 1 + 2 * X)),
    "collinear": Case(
        lambda: maximize_likelihood(jl.Linear(), np.c_[X, 2 * X], LINE_Y), np.c_[NEW_X, 2 * NEW_X]
    ),
}


def convert_to_json(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), tree)


def split_terms(fit, case):
    """Each term's fit by name; a fit that is not joint has the name ""."""
    return {name: fit[name] for name in case.terms} or {"": fit}


def describe_term(fit, case):
    results = {}
    for name in TERM_STATISTICS.split():
        with contextlib.suppress(AttributeError, jl.InputError):  # the fit has no such statistic
            results[name] = getattr(fit, name)
    predictions = {"mu": fit.predict(case.new_x), "band": fit.confidence_band(case.new_x)}
    if "residuals" in results:  # a Likelihood has no noise
        y = 0.5 if "precision" in str(fit.params) else 1.0
        predictive = fit.predictive(case.new_x, **case.row_arguments or {})
        predictions |= {"y": y, "log_prob": predictive.log_prob(y)}
    return {"statistics": results, "predictions": predictions}


def write_files():
    for name, case in CASES.items():
        with warnings.catch_warnings(action="ignore", category=jl.FitWarning):
            fit = case.fit()
        jl.save(fit, DIRECTORY / f"{name}.jaxlik")
        statistics = {key: getattr(fit, key) for key in FIT_STATISTICS.split()}
        terms = {key: describe_term(term, case) for key, term in split_terms(fit, case).items()}
        expected = {"statistics": statistics, "covariance": fit.covariance(), "terms": terms}
        (DIRECTORY / f"{name}.json").write_text(json.dumps(convert_to_json(expected)) + "\n")
        print(name, fit.status, flush=True)


if __name__ == "__main__":
    write_files()
