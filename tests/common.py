"""Models, noises and data that tests share, so that they share compilations too."""

import jax.numpy as jnp
import numpy as np

import jaxlik as jl

fit = jl.maximize_likelihood


def decay(x, a, tau: jl.Positive, c=0.0):
    return a * jnp.exp(-x / tau) + c


def np_decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


def cauchy(y, mu, beta):
    return jnp.log(beta / jnp.pi) - jnp.log1p((beta * (y - mu)) ** 2)


def absolute(y, mu, beta):
    return jnp.log(beta / 2) - beta * jnp.abs(y - mu)


START = {"a": 2.0, "tau": 1.0}


def curve(rows=60, seed=0, df=np.inf):
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, 5, rows))
    noise = rng.standard_normal(rows) if np.isinf(df) else rng.standard_t(df, rows)
    return x, np_decay(x, 3, 1.5, 1) + 0.1 * noise


def line(rows=60, seed=0, df=np.inf):
    x, y = curve(rows, seed, df)
    return x, y - np_decay(x, 3, 1.5, 1) + 1 + 2 * x


def flat(values):
    return np.concatenate([np.ravel(value) for value in values.values()])


def assert_same(one, other, rtol=1e-7, errors=1e-5):
    """The same estimates, to a small share of their errors, and the same figures."""
    assert one.status == other.status
    for name, value in other.params.items():
        finite, ours = np.isfinite(value), one.params[name]
        slack = rtol * np.abs(value) + 10 * rtol * np.nan_to_num(other.stderr[name])
        gap = np.abs(np.where(finite, ours, 0) - np.where(finite, value, 0))
        assert np.all(np.where(finite, gap <= slack, ours == value)), (name, ours, value)
    np.testing.assert_allclose(flat(one.stderr), flat(other.stderr), rtol=errors)
    np.testing.assert_allclose(
        [one.loglik, one.bic], [other.loglik, other.bic], rtol=rtol, atol=rtol
    )
    assert (one.n_obs, one.dof) == (other.n_obs, other.dof)
