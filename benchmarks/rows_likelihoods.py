"""Rows for counts, proportions and censored responses."""

from functools import partial

import numpy as np
from scipy import special, stats

import jaxlik as jl
from benchmarks import ours, workloads
from benchmarks.rows import LINEAR, SPOT, Peer, Row
from benchmarks.workloads import Data

TIGHT = 1e-8  # the peers' own tolerances stop short of the maximum


def _predictor(rng, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    x = workloads.regression(rng, rows, columns).x
    eta = x[:, 1:] @ (rng.standard_normal(columns - 1) / x[:, 1:].std(axis=0))
    return x, 0.5 + 0.7 * (eta - eta.mean()) / eta.std()


def labels(rng, rows: int) -> Data:
    x, eta = _predictor(rng, rows, 20)
    return Data(x, (rng.random(rows) < special.expit(2 * eta)).astype(float))


def counts(rng, rows: int, alpha: float = 0) -> Data:
    x, eta = _predictor(rng, rows, 10)
    factor = rng.gamma(1 / alpha, alpha, rows) if alpha else 1
    return Data(x, rng.poisson(np.exp(eta) * factor).astype(float))


def lifetimes(rng, rows: int) -> Data:
    """The columns of y are the ends of each interval; about a third are open."""
    x, eta = _predictor(rng, rows, 10)
    failure, stop = np.exp(eta) * rng.weibull(1.5, rows), rng.exponential(4, rows)
    return Data(x, np.c_[np.minimum(failure, stop), np.where(failure < stop, failure, np.inf)])


def photons(rng, members: int) -> Data:
    x, mean, start = workloads.spots(rng, members, noise=0)
    return Data(x, rng.poisson(mean).astype(float), start)


def logistic_loglik(data: Data, params) -> float:
    eta = data.x @ params["w"]
    return np.sum(data.y * eta - np.logaddexp(0, eta))


def count_loglik(data: Data, params) -> float:
    mu = np.exp(data.x @ params["w"])
    if (alpha := params.get("noise.alpha")) is None:
        return stats.poisson.logpmf(data.y, mu).sum()
    return stats.nbinom.logpmf(data.y, 1 / alpha, 1 / (1 + alpha * mu)).sum()


def weibull_loglik(data: Data, params) -> float:
    law = stats.weibull_min(params["noise.shape"], scale=np.exp(data.x @ params["w"]))
    time, end = data.y.T
    return np.where(np.isinf(end), law.logsf(time), law.logpdf(time)).sum()


def photon_loglik(data: Data, params) -> np.ndarray:
    mu = workloads.spot(np)(data.x, **{name: params[name][:, None, None] for name in data.start})
    return stats.poisson.logpmf(data.y, np.maximum(mu, 1e-300)).sum(axis=(1, 2))


def sklearn_logistic(data: Data):
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=np.inf, solver="newton-cholesky", fit_intercept=False, tol=TIGHT)
    return {"w": model.fit(data.x, data.y).coef_[0]}, None


def sklearn_poisson(data: Data):
    from sklearn.linear_model import PoissonRegressor

    model = PoissonRegressor(alpha=0, solver="newton-cholesky", fit_intercept=False, tol=TIGHT)
    return {"w": model.fit(data.x, data.y).coef_}, None


def glum_poisson(data: Data):
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family="poisson", alpha=0).fit(data.x[:, 1:], data.y)
    return {"w": np.append(model.intercept_, model.coef_)}, None


def statsmodels_negative_binomial(data: Data):
    from statsmodels.discrete.discrete_model import NegativeBinomial

    result = NegativeBinomial(data.y, data.x).fit(method="newton", disp=False)
    return {"w": result.params[:-1], "noise.alpha": result.params[-1]}, result.bse


def lifelines_weibull(data: Data):
    import pandas as pd
    from lifelines import WeibullAFTFitter

    frame = pd.DataFrame(data.x[:, 1:]).add_prefix("x")
    names = ["Intercept", *frame.columns]
    frame = frame.assign(time=data.y[:, 0], failed=np.isfinite(data.y[:, 1]))
    params = WeibullAFTFitter().fit(frame, "time", "failed").params_
    return {
        "w": params["lambda_"][names].values,
        "noise.shape": np.exp(params["rho_"].item()),
    }, None


def censored_fit(data: Data, **options):
    y = jl.Censored(*data.y.T)
    return jl.maximize_likelihood(LINEAR, data.x, y, noise=jl.noise.weibull, **options)


def gaussian_spots(data: Data):
    fits = ours.batch(SPOT)(data, strict=False)
    return fits.params, fits.stderr


ROWS = (
    Row(
        "logistic", "{} × 20", 1_000_000, labels, logistic_loglik,
        ours.single(LINEAR, noise=jl.noise.bernoulli),
        (Peer("scikit-learn*", sklearn_logistic, 2.5, needs="sklearn"),), passes=3,
    ),
    Row(
        "poisson", "{} × 10", 100_000, counts, count_loglik,
        ours.single(LINEAR, noise=jl.noise.poisson),
        (
            Peer("scikit-learn*", sklearn_poisson, 3, needs="sklearn"),
            Peer("glum*", glum_poisson, 3, needs="glum"),
        ),
        passes=3,
    ),
    Row(
        "negative-binomial", "{} × 10", 100_000, partial(counts, alpha=0.5), count_loglik,
        ours.single(LINEAR, noise=jl.noise.negative_binomial),
        (Peer("statsmodels", statsmodels_negative_binomial, 3, needs="statsmodels"),), passes=3,
    ),
    Row(
        "weibull", "censored, {} × 10", 100_000, lifetimes, weibull_loglik, censored_fit,
        (Peer("lifelines", lifelines_weibull, 3, needs="lifelines"),), passes=3,
    ),
    Row(
        "batch-photons", "{} Poisson spots of 5 × 5 pixels", 100_000, photons, photon_loglik,
        ours.batch(SPOT, noise=jl.noise.poisson),
        (Peer("jaxlik, Gaussian noise", gaussian_spots, 0.5),), sweeps=False,
    ),
)  # fmt: skip
