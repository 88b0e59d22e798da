"""Batches give what single fits give."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.common import START, assert_same, curve, decay, fit, np_decay

LINE = jl.Polynomial(1)


def stack(members, rows=30):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 5, rows)
    truth = rng.uniform([2, 1, 0], [4, 2, 1], (members, 3))
    return x, np_decay(x, *truth.T[..., None]) + rng.normal(0, 0.05, (members, rows))


def test_members_are_independent_whatever_their_chunk():
    x, y = stack(5003)
    y[7, 3], y[4100] = np.nan, 1.0
    tau = np.where(np.arange(5003) == 9, np.nan, 1.0)
    tau[11] = 30  # far, so that it needs more steps than its neighbours
    fits = jl.fit_batch(
        decay, x, y, start={"a": jl.each(np.nan_to_num(y[:, 0])), "tau": jl.each(tau)}
    )
    assert np.flatnonzero(~fits.ok).tolist() == [7, 9, 4100]
    assert fits.status[7] == fits.status[9] == jl.Status.INVALID_INPUT
    assert np.isnan(fits.params["a"][~fits.ok]).all()
    for member in (0, 11, 2048, 5002):
        assert_same(fits[member], fit(decay, x, y[member], start=START))
    good = fits[fits.ok]
    assert (len(fits), len(good), len(good[10:20])) == (5003, 5000, 10)
    assert_allclose(good.residuals, y[fits.ok] - good.predict(x), atol=1e-13)
    assert good.predictive(x[:4]).std.shape == (5000, 4)
    assert "bad value" in fits[5:9].message[2]


def test_a_member_with_a_negative_sigma_is_told_so():
    x, y = stack(3)
    fits = jl.fit_batch(LINE, x, y, sigma=jl.each(np.array([0.1, -1, 0])))
    assert fits.ok.tolist() == [True, False, False]
    assert all("sigma" in message for message in fits.message[1:])


def test_everything_may_differ_between_members():
    lengths = [20, 35, 50]
    x, y, sigma = np.full((3, 3, 50), np.nan)
    for member, rows in enumerate(lengths):
        x[member, :rows], y[member, :rows] = curve(rows, seed=member)
        sigma[member, :rows] = np.linspace(0.05, 0.2, rows)
    c, top = np.array([0.9, 1.0, 1.1]), np.array([9, 2.5, 9])
    fits = jl.fit_batch(
        decay, jl.each(x), y, start=START, sigma=jl.each(sigma), fixed={"c": jl.each(c)},
        bounds={"a": (0, jl.each(top))}, missing="drop",
    )  # fmt: skip
    assert fits.n_obs.tolist() == lengths
    assert fits.status[1] == jl.Status.AT_BOUND
    for k in range(3):
        options = {"sigma": sigma[k], "fixed": {"c": c[k]}, "bounds": {"a": (0, top[k])}}
        single = fit(decay, x[k], y[k], start=START, missing="drop", **options)
        for name in ("a", "tau", "c"):
            assert_allclose(fits.params[name][k], single.params[name], 1e-7)
            assert_allclose(fits.stderr[name][k], single.stderr[name], 1e-6)
        assert_allclose(fits.chi2[k], single.chi2)
    assert_allclose(fits.predict(jl.each(x)), y - fits.residuals)


@pytest.mark.parametrize("noise", [jl.noise.gaussian, jl.noise.laplace, jl.noise.student_t])
def test_masked_linear_batches(noise):
    x, y = stack(5)
    masked = np.ma.masked_array(y, np.arange(30)[None, :] < np.arange(5)[:, None])
    fits = jl.fit_batch(LINE, x, masked, noise=noise)
    for member, one in enumerate(fits):
        assert_same(one, fit(LINE, x[member:], y[member, member:], noise=noise), errors=1e-4)


def test_a_batch_inside_jit_and_plain_vmap_agree_with_it():
    x, y = stack(6)
    fits = jl.fit_batch(LINE, x, y)
    assert_allclose(fits.w, np.polyfit(x, y.T, 1)[::-1].T)
    for other in (
        jax.jit(lambda y: jl.fit_batch(LINE, x, y))(y),
        jax.vmap(lambda y: fit(LINE, x, y))(y),
    ):
        assert_allclose(other.stderr["w"], fits.stderr["w"])
        assert_allclose(other[2].residuals, fits[2].residuals)


def test_sizes_must_agree_and_progress_is_shown(capsys):
    x, y = stack(6)
    with pytest.raises(jl.InputError, match=r"same number of members.*\[2, 6\]"):
        jl.fit_batch(decay, x, y, start={"a": jl.each([1, 2]), "tau": 1})
    jl.fit_batch(LINE, x, y)
    assert not capsys.readouterr().err
    jl.fit_batch(LINE, x, y, progress=True)
    assert "6/6" in capsys.readouterr().err


def test_each_and_relative_nest_in_either_order():
    x, y = curve()
    sigma = np.stack([1 + x, 6 - x])
    for given in (jl.each(jl.relative(sigma)), jl.relative(jl.each(sigma))):
        fits = jl.fit_batch(jl.Polynomial(1), x, [y, y], sigma=given)
        assert_same(fits[1], fit(jl.Polynomial(1), x, y, sigma=jl.relative(sigma[1])))
