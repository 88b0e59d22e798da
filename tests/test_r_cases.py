"""R's answers on classic data sets, from formulas and with default options."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm
from scipy import special

import jaxlik as jl
from jaxlik import noise

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "r"
TIGHT = ("lm_cars", "rq_engel", "t_engel", "nls_puromycin")

pytestmark = pytest.mark.skipif(not DATA.exists(), reason="R's data are not in ../shared/data/r")


class Case(NamedTuple):
    fit: Callable  # frame -> Fit
    in_r: Callable = lambda p: {}  # params -> what R reports under other names or scales


def formula(text, density=noise.gaussian, **from_frame):
    def fit(d):
        options = {name: make(d) for name, make in from_frame.items()}
        return jl.maximize_likelihood(text, d, noise=density, **options)

    return fit


def survival(d):
    return jl.Censored(d.time, np.where(d.event == 1, d.time, np.inf))


def sigma(p, name="sigma", power=-0.5):
    return {name: p["noise.beta"] ** power}


def sigma_ml(p):
    return sigma(p, "sigma_ml")


def quantile(tau):
    return Case(
        formula("foodexp ~ income", noise.quantile(tau)), lambda p: sigma(p, "sigma_ml", -1)
    )


def michaelis_menten(conc, Vm=200.0, K=0.05):
    return Vm * conc / (K + conc)


def two_normals(
    x,
    weight1: jl.UnitInterval = 0.5,
    mean1=2.0,
    mean2=4.0,
    sd1: jl.Positive = 0.5,
    sd2: jl.Positive = 0.5,
):
    return jnp.log(weight1 * norm.pdf(x, mean1, sd1) + (1 - weight1) * norm.pdf(x, mean2, sd2))


def distribution(density):
    return lambda d: jl.maximize_likelihood(jl.Constant(), y=d.precip, noise=density)


CASES = {
    "lm_cars": Case(formula("dist ~ speed"), sigma_ml),
    "wlm_trees": Case(
        formula("Volume ~ Girth + Height", sigma=lambda d: jl.relative(d.Girth)), sigma_ml
    ),
    "lm_whiteside": Case(formula("Gas ~ Insul * Temp"), sigma_ml),
    "rq_engel_10": quantile(0.1),
    "rq_engel_50": quantile(0.5),
    "rq_engel_90": quantile(0.9),
    "logit_birthwt": Case(formula("low ~ age + lwt + smoke + ht + ui", noise.bernoulli)),
    "binomial_menarche": Case(
        formula("Menarche ~ Age", noise.binomial, fixed=lambda d: {"noise.trials": d.Total})
    ),
    "poisson_insurance": Case(
        formula("Claims ~ District + Group + Age + offset(log(Holders))", noise.poisson)
    ),
    "negbin_quine": Case(
        formula("Days ~ Eth + Sex + Age + Lrn", noise.negative_binomial),
        lambda p: {"theta": 1 / p["noise.alpha"]},
    ),
    "gamma_trees": Case(
        formula("Volume ~ log(Girth) + log(Height)", noise.gamma),
        lambda p: {"shape": p["noise.shape"]},
    ),
    "t_engel": Case(
        formula("foodexp ~ income", noise.student_t), lambda p: sigma(p) | {"df": p["noise.df"]}
    ),
    "tobit_tobin": Case(
        formula(
            "~ age + quant",
            y=lambda d: jl.Censored(d.durable.where(d.durable > 0, -np.inf), d.durable),
        ),
        sigma,
    ),
    "weibull_lung": Case(
        formula("~ age + female", noise.weibull, y=survival),
        lambda p: {"sigma": 1 / p["noise.shape"]},
    ),
    "lognormal_veteran": Case(formula("~ karno + age + trt", noise.lognormal, y=survival), sigma),
    "hetero_cars": Case(
        formula("dist ~ speed", noise.vary(noise.gaussian, beta="~ speed")),
        lambda p: {
            "log_sd:(Intercept)": -p["noise.beta.Intercept"] / 2,
            "log_sd:speed": -p["noise.beta.speed"] / 2,
        },
    ),
    "beta_food": Case(
        formula("I(food/income) ~ income + persons", noise.beta_proportion),
        lambda p: {"phi": p["noise.precision"]},
    ),
    "zip_biochemists": Case(
        formula(
            "art ~ fem + mar + kid5 + phd + ment",
            noise.vary(noise.zero_inflated(noise.poisson), zero_fraction="~ ment"),
        ),
        lambda p: {
            as_in_r(f"count_{name}".replace("count_noise.zero_fraction.", "zero_")): value
            for name, value in p.items()
        },
    ),
    "nls_puromycin": Case(
        lambda d: jl.maximize_likelihood(michaelis_menten, d.conc, d.rate), sigma_ml
    ),
    "dist_gamma_precip": Case(
        distribution(noise.gamma),
        lambda p: {"shape": p["noise.shape"], "rate": p["noise.shape"] / p["w"]},
    ),
    "dist_weibull_precip": Case(
        distribution(noise.weibull), lambda p: {"shape": p["noise.shape"], "scale": p["w"]}
    ),
    "mixture_faithful": Case(
        lambda d: jl.maximize_likelihood(jl.Likelihood(two_normals), d.eruptions)
    ),
}


def as_in_r(name):
    return name.replace("Intercept", "(Intercept)").replace("[T.", "").replace("]", "")


@pytest.fixture(scope="module")
def answers():
    return {case["id"]: case for case in json.loads((DATA / "answers.json").read_text())["cases"]}


def test_every_case_is_run(answers):
    assert set(answers) == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_r(name, answers):
    answer, case = answers[name], CASES[name]
    fit = case.fit(pd.read_csv(DATA / answer["data"]))

    def in_r(params):
        return {as_in_r(key): value for key, value in params.items()} | case.in_r(params)

    assert fit.status == jl.Status.CONVERGED
    assert fit.n_obs == answer["n"]
    for figure in ("loglik", "aic", "bic"):
        assert getattr(fit, figure) == pytest.approx(answer[figure], rel=0, abs=1e-6)
    found = in_r(fit.params)
    expected = answer["coefficients"] | {
        k: answer["scale"][k] for k in answer["scale"] or () if k in found
    }
    assert len(expected) == answer["n_params"]
    rel = 1e-6 if name.startswith(TIGHT) else 1e-5
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=rel)

    if "observed" not in answer["se"]:
        return

    def on_r_scales(move):
        values = in_r({key: fit.params[key] + d for key, d in zip(fit.names, move, strict=True)})
        values.setdefault("sigma", values.get("sigma_ml"))
        scales = {"log": np.log, "logit": special.logit}
        parts = {key: key.partition("_") for key in answer["se"]["observed"]}
        return np.array(
            [values[k] if k in values else scales[p[0]](values[p[2]]) for k, p in parts.items()]
        )

    moves = 1e-4 * np.linalg.cholesky(fit.with_errors("observed").covariance()).T
    errors = np.linalg.norm([on_r_scales(m) - on_r_scales(-m) for m in moves], axis=0) / 2e-4
    assert list(errors) == pytest.approx(list(answer["se"]["observed"].values()), rel=1e-4)
