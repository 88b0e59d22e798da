"""The ways jaxlik is called. Each returns a function from `Data` and options to a fit."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

import jaxlik as jl
from benchmarks.workloads import Data


class Estimates(NamedTuple):
    params: dict
    stderr: dict


def student_t(y, mu, beta, df: jl.Positive = 5.0):
    """Written out as a user would, so that nothing is known about it beforehand."""
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) + jnp.log(beta / (df * jnp.pi)) / 2
    return constant - (df + 1) / 2 * jnp.log1p(beta * (y - mu) ** 2 / df)


def single(model, **options) -> Callable:
    def fit(data: Data, **more):
        return jl.maximize_likelihood(model, data.x, data.y, start=data.start, **options, **more)

    return fit


def minimum_norm(model) -> Callable:
    """For more columns than rows, where every fit warns that it is not identifiable."""

    def fit(data: Data, **more):
        with warnings.catch_warnings(action="ignore", category=jl.FitWarning):
            return single(model, sigma=1.0)(data, **more)

    return fit


def batch(model, **options) -> Callable:
    def fit(data: Data, **more):
        start = data.start and {name: jl.each(value) for name, value in data.start.items()}
        return jl.fit_batch(model, data.x, data.y, start=start, **options, **more)

    return fit


def jitted(fit: Callable) -> Callable:
    def estimates(data: Data) -> Estimates:
        result = fit(data)
        return Estimates(result.params, result.stderr)

    return jax.jit(estimates)


def vmapped(model, **options) -> Callable:
    def fit(data: Data):
        axes = Data(x=0 if data.y is None else None, y=0, start=0)
        return jax.vmap(single(model, **options), in_axes=(axes,))(data)

    return jitted(fit)
