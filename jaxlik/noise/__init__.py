"""Noise: the log-density `(y, mu, **parameters)` of one observation, and ways to combine them."""

from jaxlik.noise.counts import negative_binomial, poisson
from jaxlik.noise.definition import Noise, define
from jaxlik.noise.gauss import gaussian
from jaxlik.noise.mixtures import with_outliers, zero_inflated
from jaxlik.noise.pinball import laplace, quantile
from jaxlik.noise.positive import gamma, lognormal, weibull
from jaxlik.noise.proportions import bernoulli, beta_proportion, binomial
from jaxlik.noise.robust import cauchy, huber, logistic
from jaxlik.noise.student import student_t
from jaxlik.noise.truncation import truncated
from jaxlik.noise.varying import vary

__all__ = [
    "Noise",
    "bernoulli",
    "beta_proportion",
    "binomial",
    "cauchy",
    "define",
    "gamma",
    "gaussian",
    "huber",
    "laplace",
    "logistic",
    "lognormal",
    "negative_binomial",
    "poisson",
    "quantile",
    "student_t",
    "truncated",
    "vary",
    "weibull",
    "with_outliers",
    "zero_inflated",
]
