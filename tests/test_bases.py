import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate

import jaxlik as jl
from jaxlik import maximize_likelihood as fit

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(2, 9, 100))
Y = np.sin(X) + RNG.normal(0, 0.1, 100)
NEW = np.array([1.5, 3.0, 4.4, 9.5])


def spline(x, y, knots, degree=3):
    return interpolate.make_lsq_spline(x, y, np.pad(knots, degree, "edge"), degree)


@pytest.mark.parametrize(("knots", "degree"), [(6, 3), ([2, 3, 5, 9], 1)])
def test_a_spline_matches_scipy_inside_its_knots_and_beyond(knots, degree):
    found = fit(jl.BSpline(knots, degree), X, Y)
    peer = spline(X, Y, np.linspace(X[0], X[-1], 6) if knots == 6 else knots, degree)
    assert_allclose(found.w, peer.c, rtol=1e-9)
    assert_allclose(found.predict(NEW), peer(NEW), rtol=1e-9)


def test_each_member_of_a_batch_has_its_own_knots():
    fits = jl.fit_batch(jl.BSpline(6), jl.each([X, 2 * X - 3]), [Y, Y])
    peer = spline(2 * X - 3, Y, 2 * np.linspace(X[0], X[-1], 6) - 3)
    assert_allclose(fits.predict(NEW)[1], peer(NEW), rtol=1e-9)


@pytest.mark.parametrize("is_given", [False, True])
def test_radial_functions_keep_their_centres(is_given):
    centers = np.linspace(X[0], X[-1], 5)

    def design(x):
        bumps = np.exp(-0.5 * (np.subtract.outer(x, centers) / np.diff(centers)[0]) ** 2)
        return np.column_stack([np.ones(len(x)), bumps])

    found, w = (
        fit(jl.RadialBasis(centers if is_given else 5), X, Y),
        np.linalg.lstsq(design(X), Y)[0],
    )
    assert_allclose(found.w, w, rtol=1e-8)
    assert_allclose(found.predict(NEW), design(NEW) @ w, rtol=1e-8)


def test_radial_functions_on_a_grid():
    x = np.column_stack([X, 100 * Y])
    found = fit(jl.RadialBasis(2, width=[3, 50]), x, X * Y)
    corners = np.array([[a, b] for a in (X[0], X[-1]) for b in (x[:, 1].min(), x[:, 1].max())])
    bumps = np.exp(-0.5 * np.sum(((x[:, None] - corners) / [3, 50]) ** 2, axis=2))
    assert_allclose(found.w, np.linalg.lstsq(np.column_stack([X**0, bumps]), X * Y)[0], rtol=1e-8)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (jl.BSpline(1), "whole number from 2"),
        (jl.BSpline([3, 2, 5]), "rise"),
        (jl.BSpline(degree=1.5), "degree"),
        (jl.RadialBasis([[1, 2]]), "1 columns"),
        (jl.RadialBasis([4.0]), "width"),
        (jl.RadialBasis(width=0), "width"),
    ],
)
def test_bad_input(model, message):
    with pytest.raises(jl.InputError, match=message):
        fit(model, X, Y)


def test_a_basis_predicts_after_its_frame_is_edited():
    frame = pd.DataFrame({"t": X})
    found = fit(jl.Basis(lambda d: np.c_[d.t**0, d.t]), frame, Y)
    frame.loc[3, "t"] = 0.0
    assert_allclose(found.predict(pd.DataFrame({"t": NEW})), found.w[0] + found.w[1] * NEW)


def test_a_basis_may_hold_a_column_of_any_length():
    x, z = np.random.default_rng(0).normal(size=(2, 5000))
    found = fit(jl.Basis(lambda x: np.c_[x, z]), x, x - z + np.sin(9 * x) / 100)
    assert_allclose(found.predict(x), x - z, atol=0.01)
    z[-1] += 1
    with pytest.raises(jl.InputError, match="phi has changed"):
        found.predict(x)


def test_a_change_to_a_basis_shows_wherever_in_x_it_lies():
    x, knot = np.linspace(0, 1, 10_000), [0.8]
    found = fit(jl.Basis(lambda x: np.c_[x**0, np.maximum(x - knot[0], 0)]), x, x**2)
    knot[0] = 0.9
    with pytest.raises(jl.InputError, match="phi has changed"):
        found.predict([0.95])


def test_a_grid_too_large_to_hold_is_refused():
    with pytest.raises(jl.InputError, match=r"each of 12 columns gives .* the limit is 10,000"):
        fit(jl.RadialBasis(), np.tile(X[:, None], 12), Y)
