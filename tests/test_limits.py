"""The largest models: wide designs, many levels and high degrees, and what is refused."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from jaxlik.linalg import solving_root
from tests.common import fit, line

X, Y = line()
WIDE = np.zeros((60, 20_000))
MANY_LEVELS = {"g": np.arange(50_000), "h": np.arange(50_000) % 300, "y": np.arange(50_000.0)}


def add_intercept(x):
    return np.c_[np.ones(len(x)), x]


def sum_sines(x, amplitudes):
    return jnp.sin(x[:, None] * jnp.arange(len(amplitudes))[None, :]) @ amplitudes


def test_far_more_parameters_than_rows_gives_the_pseudoinverse():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(100, 2000)), rng.normal(size=100)
    with pytest.warns(jl.FitWarning):
        result = fit(jl.Linear(), x, y)
    assert (result.status, result.dof) == (jl.Status.NOT_IDENTIFIABLE, 0)
    assert_allclose(result.w, np.linalg.pinv(add_intercept(x)) @ y, atol=1e-14)
    assert np.isinf(result.stderr["w"]).all()


def test_wide_weighted_design_of_low_rank(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(5, 1, (60, 5)), Y.copy()
    wide = np.c_[x[:, :2], x[:, 2:] @ rng.normal(size=(3, 148))]
    sigma, frequency = rng.uniform(1, 3, 60), rng.integers(0, 3, 60)
    y[3] = np.nan
    with pytest.warns(jl.FitWarning, match=r"determine w\[3\], w\[4\]"):
        result = fit(jl.Linear(), wide, y, sigma=sigma, frequency=frequency, missing="drop")
    row_scale = (np.sqrt(frequency) / sigma * ~np.isnan(y))[:, None]
    expected = np.linalg.pinv(row_scale * add_intercept(wide)) @ (row_scale[:, 0] * Y)
    errors = np.linalg.norm(np.linalg.pinv(row_scale * add_intercept(x)), axis=1)
    assert_allclose(result.w, expected, atol=1e-11)
    assert_allclose(result.stderr["w"], [*errors[:3], *[np.inf] * 148])
    assert result.dof == result.n_obs - 6
    assert "do not determine" in str(result.summary())
    jl.save(result, tmp_path / "wide.jaxlik")
    loaded = jl.load(tmp_path / "wide.jaxlik")
    assert_allclose(loaded.predict(wide), add_intercept(wide) @ expected)


def test_lasso_with_more_columns_than_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 40))
    y = x[:, :3] @ [3, -2, 1] + rng.normal(size=20)
    w = fit(jl.Linear(False), x, y, prior={"w": jl.prior.laplace(0, 0.2)}, sigma=1.0).w
    score, is_selected = x.T @ (y - x @ w), w != 0  # the Karush-Kuhn-Tucker conditions
    assert 3 <= is_selected.sum() < 20
    assert_allclose(score[is_selected], 5 * np.sign(w[is_selected]))
    assert np.all(np.abs(score[~is_selected]) < 5)


def test_an_optimizer_is_exempt_from_the_limit():
    x = np.random.default_rng(0).normal(size=WIDE.shape)
    result = fit(
        jl.Linear(False), x, Y, sigma=1.0, optimizer=optax.sgd(3e-3), max_steps=12, strict=False
    )
    assert_allclose(result.predict(x), Y, atol=1e-3)


def test_polynomial_of_the_highest_degree():
    x = np.cos(np.linspace(0, np.pi, 500))
    y = np.sin(40 * x) + np.random.default_rng(0).normal(0, 0.1, 500)
    result = fit(jl.Polynomial(100), x, y)
    assert_allclose(result.predict(x), np.polynomial.Chebyshev.fit(x, y, 100)(x), atol=1e-10)


def test_factor_of_many_levels_with_a_fixed_weight():
    group = np.arange(400) % 40
    frame = pd.DataFrame({"g": group, "y": np.random.default_rng(0).poisson(20 + group)})
    result = fit("y ~ 0 + C(g)", frame, noise=jl.noise.poisson, fixed={"C(g)[7]": 1.0})
    totals, is_fixed = np.bincount(group, frame["y"]), np.arange(40) == 7
    assert_allclose(result.w, np.where(is_fixed, 1, np.log(totals / 10)))
    assert_allclose(list(result.stderr.values()), np.where(is_fixed, 0, totals**-0.5), 1e-6)


def test_blocked_elimination_skips_dependent_columns():
    design = np.random.default_rng(0).normal(size=(300, 150))
    design[:, [10, 100]] = design[:, [3, 70]] + design[:, [5, 20]]
    root, signs = solving_root(jnp.asarray(design.T @ design))
    assert np.flatnonzero(signs == 0).tolist() == [10, 100]
    assert_allclose((design @ root).T @ (design @ root), np.diag(signs), atol=1e-10)


REFUSALS = {
    "linear": (lambda: fit(jl.Linear(), WIDE, Y), "20,001 parameters.*10,000"),
    "batch": (lambda: jl.fit_batch(jl.Linear(), WIDE, Y[None]), "20,001 parameters"),
    "joint": (
        lambda: jl.fit_joint({name: jl.Term(jl.Linear(), WIDE[:, :6000], Y) for name in "ab"}),
        "12,002 parameters",
    ),
    "function": (
        lambda: fit(sum_sines, X, Y, start={"amplitudes": np.zeros(10_001)}),
        "10,001 parameters.*optimizer=",
    ),
    "basis": (lambda: fit(jl.Basis(lambda x: WIDE), X, Y), "20,000 parameters"),
    "centers": (lambda: fit(jl.RadialBasis(np.arange(10**6)), X, Y), "1,000,001 parameters"),
    "knots": (lambda: fit(jl.BSpline(10**11), X, Y), "knots gives"),
    "degree": (lambda: fit(jl.Polynomial(500), X, Y), "degree 500, but the limit is 100"),
    "wide lasso": (
        lambda: fit(jl.Linear(), WIDE[:, :2000], Y, prior={"w": jl.prior.laplace(0, 1.0)}),
        "2,001 parameters for 60 rows.* 1,024",
    ),
    "spline degree": (lambda: fit(jl.BSpline(8, 500), X, Y), "the limit is 20"),
    "levels": (lambda: fit("y ~ C(g)", MANY_LEVELS), "gives 50,000 parameters"),
    "interaction": (lambda: fit("y ~ C(h):poly(y, degree=50)", MANY_LEVELS), "14,951 parameters"),
    "poly": (lambda: fit("y ~ poly(g, 500)", MANY_LEVELS), "degree 500"),
    "wide search": (
        lambda: fit(jl.Linear(), WIDE[:, :2000], Y, noise=jl.noise.laplace),
        "2,001 parameters without a prior.* 60 rows",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refused_before_compiling(name, compilations):
    call, message = REFUSALS[name]
    with compilations() as compiled, pytest.raises(jl.InputError, match=message):
        call()
    assert not compiled
