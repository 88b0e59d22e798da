"""Data stored with few digits, and fits that run in float32."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from jaxlik.models.precision import get_column_epsilons, get_design_epsilons, get_term_epsilons
from tests.common import fit

EPSILON = float(np.finfo(np.float32).eps)


def test_columns_collinear_to_float32_rounding():
    rng = np.random.default_rng(0)
    celsius = rng.normal(20, 1, 200)
    x, y = np.c_[celsius, 1.8 * celsius + 32].astype(np.float32), celsius + rng.normal(size=200)
    with pytest.warns(jl.FitWarning):
        result = fit(jl.Linear(), x, y)
    assert result.status == jl.Status.NOT_IDENTIFIABLE
    design = np.c_[np.ones(200), celsius, 1.8 * celsius + 32]
    assert_allclose(result.w, np.linalg.pinv(design) @ y, 1e-4)

    x[:, 1] += rng.normal(0, 1e-4, 200)  # 13 units in the last place: correlated, not collinear
    assert_allclose(fit(jl.Linear(), x, y).w, np.linalg.lstsq(np.c_[np.ones(200), x], y)[0], 1e-6)


def test_one_float16_column_among_many_in_a_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(20, 1, (200, 70)))
    frame[9] = (frame[2] + frame[5]).astype(np.float16)
    with pytest.warns(jl.FitWarning, match=r"determine w\[3\], w\[6\], w\[10\]:"):
        fit(jl.Linear(), frame, rng.normal(size=200))


def test_float16_columns_in_a_formula():
    rng = np.random.default_rng(0)
    celsius = rng.normal(20, 1, 200)
    frame = pd.DataFrame({"c": celsius, "f": 1.8 * celsius + 32}, dtype=np.float16)
    with pytest.warns(jl.FitWarning, match="determine Intercept, c, f:"):
        fit("~ c + f", frame, celsius + rng.normal(size=200))


def test_only_stored_columns_have_a_rounding_error():
    x = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    promoted, frame = x.astype(float), pd.DataFrame(x, columns=["a", "b"])
    assert get_column_epsilons(promoted, 2) is None
    assert get_column_epsilons(x.astype(">f4"), 2) == (EPSILON, EPSILON)
    assert get_column_epsilons(jl.each(x[None]), 2) == (EPSILON, EPSILON)
    assert get_design_epsilons(x, np.c_[np.ones(5), promoted]) == (EPSILON,) * 3
    assert get_design_epsilons(x, np.vander(promoted[:, 0], 3)) is None
    assert get_term_epsilons(frame, ["a", "b", "I(a ** 2)"]) == (0, EPSILON, 0)


def make_strip(scale):
    """2,000 long and 2 wide, so a unit in the last place of a coordinate is up to 6e-5."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(3, 3))).Q
    along, across = rng.uniform(-1000, 1000, 1000), rng.uniform(-1, 1, 1000)
    return (np.c_[along, across, rng.laplace(0, scale, 1000)] @ rotation.T).astype(np.float32)


def test_gaussian_noise_of_a_few_ulps_is_no_exact_fit():
    points = make_strip(2e-4)
    result = fit(jl.Plane(), points, dtype=jnp.float32)
    centred = points - points.mean(axis=0, dtype=float)
    assert result.status == jl.Status.CONVERGED
    assert_allclose(result.scale, np.linalg.svdvals(centred)[-1] / np.sqrt(1000), 0.02)
    assert fit(jl.Plane(), make_strip(0), dtype=jnp.float32).status == jl.Status.EXACT_FIT


def test_float32_noise_of_a_few_ulps_is_no_exact_fit():
    single, double = (
        fit(jl.Plane(), make_strip(2e-4), noise=jl.noise.laplace, dtype=dtype)
        for dtype in (jnp.float32, jnp.float64)
    )
    assert_allclose(single.stderr["normal"], double.stderr["normal"], rtol=0.5)
