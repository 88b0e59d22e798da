"""Clustered errors, against CR2 and Bell and McCaffrey's degrees of freedom as N × N matrices."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxlik as jl
from tests.common import fit, line

LINE, (X, Y) = jl.Polynomial(1), line(df=4)
EQUAL, UNEQUAL = np.arange(60) % 7, np.repeat(np.arange(7), [1, 2, 3, 5, 9, 15, 25])


def compute_cr2(design, residuals, clusters, contrasts):
    """The errors of the contrasts, and their degrees of freedom."""
    pseudoinverse = np.linalg.pinv(design)
    annihilator, weights = np.eye(len(design)) - design @ pseudoinverse, []
    for rows in (clusters == label for label in np.unique(clusters)):
        values, vectors = np.linalg.eigh(annihilator[np.ix_(rows, rows)])
        adjustment = vectors * np.where(values > 1e-9, np.abs(values) ** -0.5, 0) @ vectors.T
        weights.append(contrasts @ pseudoinverse[:, rows] @ adjustment @ np.eye(len(design))[rows])
    weights = np.stack(weights, axis=1)
    eigenvalues = np.linalg.eigvalsh(weights @ annihilator @ weights.mT)
    degrees = eigenvalues.sum(axis=1) ** 2 / np.sum(eigenvalues**2, axis=1)
    return np.linalg.norm(weights @ residuals, axis=1), degrees


@pytest.mark.parametrize("clusters", [EQUAL, UNEQUAL], ids=["equal", "unequal"])
def test_errors_intervals_and_bands_are_cr2(clusters):
    result = fit(LINE, X, Y).with_errors("sandwich", [f"g{label}" for label in clusters])
    rows, design = np.array([0.5, 2.5, 4.5]), np.vander(X, 2, True)
    stderr, degrees = compute_cr2(design, result.residuals, clusters, np.eye(2))
    assert_allclose(result.stderr["w"], stderr)
    assert_allclose(result.confint()["w"][1] - result.w, stats.t.ppf(0.975, degrees) * stderr)
    assert_allclose(result.pvalues["w"], 2 * stats.t.sf(np.abs(result.w / stderr), degrees))
    stderr, degrees = compute_cr2(design, result.residuals, clusters, np.vander(rows, 2, True))
    half_width = result.confidence_band(rows)[1] - result.predict(rows)
    assert_allclose(half_width, stats.t.ppf(0.975, degrees) * stderr, rtol=1e-3)
    assert "CR2" in str(result.summary())


def test_a_poisson_regression_is_adjusted_by_its_working_weights():
    y = np.random.default_rng(0).poisson(1 + X)
    result = fit(LINE, X, y, noise=jl.noise.poisson).with_errors("sandwich", UNEQUAL)
    roots = np.sqrt(result.predict(X))
    design = np.vander(X, 2, True) * roots[:, None]
    stderr, _ = compute_cr2(design, result.residuals / roots, UNEQUAL, np.eye(2))
    assert_allclose(result.stderr["w"], stderr, rtol=1e-6)


def test_a_parameter_of_one_cluster_has_no_interval():
    x = np.c_[X, EQUAL == 3]
    result = fit(jl.Linear(), x, Y).with_errors("sandwich", EQUAL)
    stderr, degrees = compute_cr2(np.c_[np.ones(60), x], result.residuals, EQUAL, np.eye(3)[1:2])
    high = result.confint()["w"][1]
    assert_allclose(high[1] - result.w[1], stats.t.ppf(0.975, degrees) * stderr)
    assert np.isnan([high[2], result.pvalues["w"][2]]).all()
    assert "One cluster alone determines w[2]" in str(result.summary())


def test_batches_and_jit_give_the_errors_of_single_fits():
    def compute_ends(result, clusters=UNEQUAL):
        result = result.with_errors("sandwich", clusters)
        return *result.confint()["w"], *result.confidence_band(X[:2])

    expected = compute_ends(fit(LINE, X, Y))
    batch = np.array(compute_ends(jl.fit_batch(LINE, X, np.stack([Y, Y * np.nan]))))
    assert_allclose(batch[:, 0], expected)
    assert np.isnan(batch[:, 1]).all()
    traced = jax.jit(lambda y, clusters: compute_ends(fit(LINE, X, y), clusters))(Y, UNEQUAL)
    assert_allclose(traced, expected, rtol=1e-6)
