"""Single fits against independent answers, and how they compose with JAX."""

from __future__ import annotations

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxlik as jl
from tests.common import (
    START,
    absolute,
    assert_same,
    cauchy,
    curve,
    decay,
    fit,
    flat,
    line,
    np_decay,
)

LINE = jl.Polynomial(1)
TIGHT = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14, "method": "trf", "jac": "3-point"}


def assert_as_scipy(result, model, x, y, start, rtol=1e-6, **options):
    values, covariance = optimize.curve_fit(model, x, y, start, **TIGHT, **options)
    assert_allclose(flat(result.params)[: len(values)], values, rtol)
    assert_allclose(flat(result.stderr)[: len(values)], np.sqrt(np.diag(covariance)), 1e-4)


def test_the_textbook_experiment():
    np.random.seed(1111)
    x = np.linspace(-1, 1, 10)
    y = np.sin(np.pi * x) + np.random.normal(0, 0.3, 10)
    cubic = fit(jl.Polynomial(3), x, y)
    assert_allclose(cubic.w, [0.067433, 2.202777, -0.420122, -2.118627], atol=1e-6)
    assert_allclose([cubic.scale, *cubic.predictive([0.0, 1.5]).std], 0.249648, atol=1e-6)
    assert_allclose(cubic.loglik, stats.norm.logpdf(y, cubic.predict(x), cubic.scale).sum())
    assert_allclose([cubic.aic, cubic.bic], np.array([10, 5 * np.log(10)]) - 2 * cubic.loglik)
    ninth = fit(jl.Polynomial(9), x, y)
    assert (ninth.status, ninth.scale) == (jl.Status.EXACT_FIT, 0)
    assert np.isnan(ninth.stderr["w"]).all()
    assert_allclose(ninth.predictive(x).mean, y)
    assert not ninth.predictive(x).std.any()


def test_a_curve_matches_scipy():
    x, y = curve()
    result = fit(decay, x, y, start=START)
    assert_as_scipy(result, np_decay, x, y, [2, 1, 0])
    assert_allclose(result.residuals, y - result.predict(x), atol=1e-14)
    assert result.predict(1.0).shape == ()
    assert result.predict(np.ones((2, 3))).shape == (2, 3)
    assert list(result.params) == ["a", "tau", "c", "noise.beta"]


def test_the_predictive_distribution_is_the_noise_at_the_estimates():
    x, y = curve(df=3)
    result = fit(decay, x, y, start=START, noise=jl.noise.student_t)
    ours = result.predictive(x[:3])
    exact = stats.t(result.params["noise.df"], result.predict(x[:3]), result.scale)
    assert_allclose(ours.log_prob(y[:3]), exact.logpdf(y[:3]))
    assert_allclose(ours.cdf(y[:3]), exact.cdf(y[:3]))
    assert_allclose(ours.quantile(0.9), exact.ppf(0.9))
    draws = ours.sample(jax.random.key(0), (2000,))
    assert stats.kstest(exact.cdf(draws).ravel(), "uniform").pvalue > 1e-3
    with pytest.raises(jl.InputError, match="cdf"):
        fit(decay, x, y, start=START, noise=cauchy).predictive(x).cdf(y)


@pytest.mark.parametrize("tau", [0.5, 0.9])
def test_quantile_lines_solve_the_linear_program(tau):
    x, y = line(df=2)
    design, identity = np.c_[np.ones(60), x], np.eye(60)
    costs = np.r_[0, 0, np.full(60, tau), np.full(60, 1 - tau)]
    limits = [(None, None)] * 2 + [(0, None)] * 120
    exact = optimize.linprog(costs, A_eq=np.c_[design, identity, -identity], b_eq=y, bounds=limits)
    result = fit(LINE, x, y, noise=jl.noise.laplace if tau == 0.5 else jl.noise.quantile(tau))
    assert_allclose(result.w, exact.x[:2], 1e-9)
    assert_allclose(result.scale, exact.fun / 60 * (2 if tau == 0.5 else 1), 1e-9)


def test_a_laplace_curve_ends_on_the_kink_that_no_simplex_search_improves():
    x, y = curve(df=2)
    result = fit(decay, x, y, start=START, noise=jl.noise.laplace)
    assert np.sum(np.abs(result.residuals) < 1e-10) == 3
    polished = optimize.minimize(
        lambda p: np.abs(y - np_decay(x, *p)).sum(), flat(result.params)[:3], method="Nelder-Mead"
    )
    assert polished.fun >= np.abs(result.residuals).sum() - 1e-10
    assert_same(fit(decay, x, y, start=START, noise=absolute), result)


def test_a_laplace_curve_whose_maximum_lies_between_vertices():
    x = np.linspace(0, 4, 200)
    y = np_decay(x, 3, 1.5, 1) + np.random.default_rng(0).normal(0, 0.3, (763, 200))[762]
    result = fit(decay, x, y, start={"a": 2.5, "tau": 1.0, "c": 0.5}, noise=jl.noise.laplace)
    assert np.sum(np.abs(result.residuals) < 1e-6) == 2
    polished = optimize.minimize(
        lambda p: np.abs(y - np_decay(x, *p)).sum(), flat(result.params)[:3], method="Nelder-Mead"
    )
    assert polished.fun >= np.abs(result.residuals).sum() - 1e-7


def test_a_kink_away_from_mu_is_met_too():
    def insensitive(y, mu):
        return -10 * jnp.maximum(jnp.abs(y - mu) - 0.05, 0)

    x, y = line()
    design, identity = np.c_[np.ones(60), x], np.eye(60)
    exact = optimize.linprog(
        np.r_[0, 0, np.full(60, 10)],
        np.r_[np.c_[design, -identity], np.c_[-design, -identity]],
        np.r_[y, -y] + 0.05,
        bounds=[(None, None)] * 2 + [(0, None)] * 60,
    )
    result = fit(LINE, x, y, noise=insensitive)
    assert_allclose(result.w, exact.x[:2], 1e-6)
    assert np.all(result.stderr["w"] > 0)


def test_a_broken_stick_whose_knee_lies_on_a_point():
    x = np.arange(21.0)
    y = np.maximum(x - 9.95, 0) + 0.05 * np.cos(7 * x) - 0.5 * (x == 10)
    result = fit(lambda x, a=0.0, b=0.5, knee=8.3: a + b * jnp.maximum(x - knee, 0), x, y)
    line_there = np.polyfit(np.maximum(x - 10, 0), y, 1)
    assert_allclose(flat(result.params)[:3], [*line_there[::-1], 10], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "noise", "optimizer"),
    [
        (LINE, jl.noise.gaussian, optax.lbfgs()),
        (LINE, jl.noise.laplace, optax.adam(1e-2)),
        (jl.Plane(), jl.noise.gaussian, optax.lbfgs()),
        (decay, cauchy, optax.lbfgs()),
    ],
)
def test_an_optax_optimizer_agrees_with_the_default(model, noise, optimizer):
    x, y = curve(df=3) if model is decay else line(df=3)
    data = (np.c_[x, y],) if isinstance(model, jl.Plane) else (x, 1e6 * y if model is LINE else y)
    options = {"noise": noise, "start": START if model is decay else None}
    result = fit(model, *data, optimizer=optimizer, **options)
    assert_same(result, fit(model, *data, **options), errors=1e-4)


def test_an_optimizer_is_really_used_and_keeps_to_bounds(compilations):
    x, y = curve()
    options = {"start": START, "bounds": {"c": (None, 0.8)}}
    assert_same(fit(decay, x, y, optimizer=optax.adam(0.1), **options), fit(decay, x, y, **options))
    with compilations() as made:
        short = fit(decay, x, y, optimizer=optax.adam(0.1), max_steps=3, strict=False, **options)
    assert (short.status, short.steps, made) == (jl.Status.NOT_CONVERGED, 3, [])


def test_a_small_network():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (100, 1))
    y = np.sin(2 * x[:, 0]) + rng.normal(0, 0.05, 100)

    def network(x, layers):
        hidden = jnp.tanh(x @ layers[0]["w"] + layers[0]["b"])
        return hidden @ layers[1]["w"] + layers[1]["b"]

    layers = [{"w": rng.normal(size=(n, m)), "b": np.zeros(m)} for n, m in ((1, 8), (8, 1))]
    options = {"optimizer": optax.adam(1e-2), "max_steps": 2000, "strict": False}
    result = fit(network, x, y, start={"layers": layers}, **options)
    assert result.scale < 0.07
    assert_allclose(result.predict(x), network(x, result.params["layers"])[:, 0], atol=1e-12)


def test_bounds_and_fixed_values():
    x, y = curve()
    free = fit(decay, x, y, start=START)
    bounded = partial(fit, decay, x, y)
    assert_same(bounded(start=START | {"c": 0.0}, bounds={"c": (0, None)}), free)
    on_bound = bounded(start=START, bounds={"c": (None, 0.8)})
    held = bounded(start=START, fixed={"c": 0.8})
    assert (on_bound.status, on_bound.params["c"], held.stderr["c"]) == (jl.Status.AT_BOUND, 0.8, 0)
    assert np.isnan(on_bound.stderr["c"])
    assert " of c." in on_bound.message
    assert_allclose(flat(on_bound.params), flat(held.params), 1e-7)
    assert_as_scipy(held, partial(np_decay, c=0.8), x, y, [2, 1])
    assert_same(bounded(start=free.params), free)


@pytest.mark.parametrize("noise", [jl.noise.gaussian, jl.noise.laplace])
def test_bounds_on_linear_weights(noise):
    x, y = line()
    result = fit(LINE, x, y, noise=noise, bounds={"w": (None, [np.inf, 1.9])})
    rest = y - 1.9 * x
    loss = np.square if noise is jl.noise.gaussian else np.abs
    centre = np.mean(rest) if noise is jl.noise.gaussian else np.median(rest)
    assert (result.status, result.w[1]) == (jl.Status.AT_BOUND, 1.9)
    assert_allclose(loss(result.residuals).sum(), loss(rest - centre).sum(), 1e-10)


def test_constrained_parameters_reach_their_limits():
    def mix(x, share: jl.UnitInterval = 0.5, level: jl.Positive = 1.0):
        return share * x + level

    x = np.linspace(0, 1, 30)
    wiggle = 0.01 * np.cos(40 * x)
    inside = fit(mix, x, 0.3 * x + 2 + wiggle)
    assert_allclose(flat(inside.params)[:2], np.polyfit(x, 0.3 * x + 2 + wiggle, 1), 1e-8)
    outside = fit(mix, x, 1.3 * x + 2 + wiggle)
    assert outside.status == jl.Status.AT_BOUND
    assert_allclose(flat(outside.params)[:2], [1, np.mean(0.3 * x + 2 + wiggle)], 1e-7)
    below = fit(mix, x, 0.5 * x - 0.1 + wiggle)
    assert below.status == jl.Status.AT_BOUND
    assert_allclose(flat(below.params)[:2], [x @ (0.5 * x - 0.1 + wiggle) / (x @ x), 0], atol=1e-7)
    assert_same(fit(mix, x, 0.3 * x + 2 + wiggle, start=below.params), inside)


def test_many_starts_keep_the_best():
    x = np.linspace(0, 10, 60)
    y = np.sin(3 * x) + 0.05 * np.cos(17 * x)
    result = fit(lambda x, k: jnp.sin(k * x), x, y, start=[{"k": k} for k in (1.0, 2.9, 5.0)])
    assert_allclose(result.params["k"], 3, 1e-2)


def test_images_pytrees_and_partials():
    rows, columns = np.indices((7, 9))
    noise = np.random.default_rng(0).normal(0, 0.01, (7, 9))

    def spot(x, height, centre, width, xp=jnp):
        return height * xp.exp(
            -((x["row"] - centre[0]) ** 2 + (x["column"] - centre[1]) ** 2) / width
        )

    grid = {"row": rows, "column": columns}
    image = spot(grid, 2, [3.2, 4.1], 5, np) + noise
    result = fit(partial(spot, width=5.0), grid, image, start={"height": 1, "centre": [3, 4]})
    assert (result.n_obs, result.residuals.shape) == (63, (7, 9))
    assert_as_scipy(
        result, lambda _, h, *c: spot(grid, h, c, 5, np).ravel(), 0, image.ravel(), [1, 3, 4]
    )


MIXING = {
    "convolution": lambda xp, x, a, tau: a * xp.convolve(xp.exp(-x / tau), xp.ones(5) / 5, "same"),
    "cumulative": lambda xp, x, a, tau: a * xp.cumsum(xp.exp(-x / tau)) / len(x),
    "normalised": lambda xp, x, a, tau: a * xp.exp(-x / tau) / xp.exp(-x / tau).mean(),
}


@pytest.mark.parametrize(
    ("name", "rows"), [("convolution", 50), ("cumulative", 40_001), ("normalised", 33)]
)
def test_models_that_mix_rows_match_scipy(name, rows):
    x, model = np.linspace(0, 5, rows), MIXING[name]
    y = model(np, x, 3, 1.5) + np.random.default_rng(0).normal(0, 0.05, rows)
    result = fit(partial(model, jnp), x, y, start=START)
    assert_as_scipy(result, partial(model, np), x, y, [2, 1])
    assert_allclose(result.predict(x[:20]), model(np, x[:20], *flat(result.params)[:2]))


def test_a_differential_equation():
    x, y = curve(20)
    x[0] = 0

    def relaxation(x, a, tau, c=0.5):
        return odeint(lambda y, _: (c - y) / tau, a + c, x, rtol=1e-11, atol=1e-11)

    assert_as_scipy(fit(relaxation, x, y, start=START), np_decay, x, y, [2, 1, 0], rtol=1e-5)


def test_new_data_lengths_and_equal_lambdas_compile_nothing(compilations):
    def run(rows, rate):
        x, y = curve(rows, seed=rows)
        fit(LINE, x, y)
        return fit(lambda x, a=1.0, c=0.0: a * jnp.exp(-rate * x) + c, x, y)

    run(20, 0.5)
    with compilations() as made:
        for rows in range(21, 128, 9):
            run(rows, 0.6 + rows / 1000)
    assert not made


def test_a_fit_never_mixes_old_and_new_values():
    x, y = line()
    gain = np.array([1.0, 1.0])

    def by_row(x, a=1.0, b=1.0):
        return gain[0] * a + gain[1] * b * x

    def whole(x, a=1.0, b=1.0):
        return by_row(x - x.mean(), a, b)

    first, mixing = fit(by_row, x, y), fit(whole, x, y)
    basis = fit(jl.Basis(lambda x: np.c_[x**0, gain[1] * x]), x, y)
    before, residuals = first.predict(x), first.residuals
    gain[1] = 2
    assert_allclose(fit(by_row, x, y).params["b"], first.params["b"] / 2)
    y += 1
    assert_allclose(first.predict(x), before)
    assert_allclose(first.residuals, residuals)
    for stale in (mixing, basis):
        with pytest.raises(jl.InputError, match="changed since the fit"):
            stale.predict(x)


def test_plain_jit_and_vmap_agree():
    x, y = curve()
    ys = np.stack([y, curve(seed=0, df=3)[1], np.where(x > 4, np.nan, y), np.ones(60)])
    mapped = jax.vmap(jax.jit(lambda y: fit(decay, x, y, start=START)))(ys)
    for member in (0, 1):
        assert_same(mapped[member], fit(decay, x, ys[member], start=START))
    assert mapped.ok.tolist() == [True, True, False, False]
    assert mapped.status[2] == jl.Status.INVALID_INPUT
    assert np.isnan(mapped.params["a"][2:]).all()
    assert_allclose(mapped.predict(x)[0], mapped[0].predict(x))


@pytest.mark.parametrize("noise", [jl.noise.gaussian, jl.noise.laplace])
def test_rows_are_dropped_under_jit(noise):
    x, y = line()
    holes = np.where(np.arange(60) % 7 == 0, np.nan, x)

    @jax.jit
    def run(x, y):
        result = fit(LINE, x, y, noise=noise, missing="drop")
        return result, result.predict(1.0), result.status == jl.Status.CONVERGED

    result, predicted, converged = run(holes, y)
    expected = fit(LINE, x[~np.isnan(holes)], y[~np.isnan(holes)], noise=noise)
    assert_same(result, expected)
    assert_allclose(predicted, expected.predict(1.0))
    assert converged


@pytest.mark.parametrize("noise", [jl.noise.gaussian, jl.noise.laplace])
def test_float32_centres_before_it_casts(noise):
    x, y = line()
    narrow = fit(LINE, x + 1.7e9, y + 1e6, noise=noise, dtype=jnp.float32)
    wide = fit(LINE, x + 1.7e9, y + 1e6, noise=noise)
    assert narrow.w.dtype == np.float32
    assert_allclose(flat(narrow.params), flat(wide.params), 1e-4)
    assert_allclose(narrow.predict(x + 1.7e9), wide.predict(x + 1.7e9), 1e-7)
    assert_allclose(narrow.residuals, wide.residuals, atol=1e-5)


def test_float32_curves():
    x, y = curve()
    narrow = fit(decay, x, y, start=START, dtype=jnp.float32)
    assert_same(narrow, fit(decay, x, y, start=START), rtol=1e-4, errors=1e-3)
    with pytest.raises(jl.InputError, match="float32 cannot resolve"):
        fit(decay, x + 1e9, y, start=START, dtype=jnp.float32)


def test_with_64_bit_mode_off(monkeypatch):
    monkeypatch.setenv("JAX_ENABLE_X64", "0")
    program = """
import jax.numpy as jnp, jaxlik as jl
arguments = jl.Polynomial(1), [0, 1, 2, 3], [1, 3.1, 4.9, 7]
print(jl.maximize_likelihood(*arguments, dtype=jnp.float32).predict(1.5))
jl.maximize_likelihood(*arguments)
"""
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", program], capture_output=True, text=True
    )
    assert_allclose(float(done.stdout), 4, 1e-6)
    assert "JAX_ENABLE_X64" in done.stderr
    assert "dtype=jnp.float32" in done.stderr
