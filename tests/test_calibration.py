"""A small version of the calibration study."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlik as jl
from benchmarks.calibration import AT, MODELS, NOISES, X, coverage
from benchmarks.calibration_cases import list_cases, measure_coverage

SLACK = 0.015  # two standard errors of a coverage from 1,000 replicates


@pytest.mark.parametrize(
    ("model", "noise"),
    [
        ("line", "Laplace"),
        ("line", "0.9-quantile on Gaussian data"),
        ("line", "0.9-quantile, unequal variance"),
        ("line", "sandwich, unequal variance"),
        ("plane", "Gaussian"),
    ],
)
def test_intervals_cover(model, noise):
    found = coverage(MODELS[model], NOISES[noise], 1000)
    assert found.pop("failed") == 0
    for shares in found.values():
        assert 0.93 - SLACK <= shares.min() <= shares.max() <= NOISES[noise].most + SLACK


@pytest.mark.parametrize(("level", "slope", "scale"), [(0.45, 0, 0.5), (0.3, 0, 1), (0, 0.1, 0.5)])
def test_errors_on_rounded_data_match_the_real_ones(level, slope, scale):
    y = np.round(np.random.default_rng(0).normal(level + slope * X, scale, (1000, len(X))))
    fits = jl.fit_batch(MODELS["line"].model, X, y, noise=jl.noise.laplace, progress=False)
    low, high = fits.confidence_band(AT)
    miss, error = np.abs(fits.predict(AT) - level - slope * AT), (high - low) / (2 * 1.96)
    assert np.mean(miss <= 1.96 * error, axis=0).min() >= 0.95
    assert np.median(error[:, -1]) == pytest.approx(np.mean(miss[:, -1] ** 2) ** 0.5, rel=0.2)
    assert error.min() > 0.02


@pytest.mark.parametrize(
    ("scenario", "label"),
    [
        ("a group of 8 rows in 400", "Cauchy"),
        ("16 rows", "Laplace"),
        ("10 clusters of 3 to 39 rows", "Gaussian"),
    ],
)
def test_hard_cases_cover(scenario, label):
    (case,) = (case for case in list_cases() if (case.scenario, case.label) == (scenario, label))
    shares = measure_coverage(case, 1000)
    assert shares.pop("failed") <= 2
    for values in shares.values():
        assert 0.93 - SLACK <= values.min() <= values.max() <= case.max_coverage + SLACK


def test_laplace_error_of_a_parameter_that_rests_on_few_rows():
    dummy = (np.arange(40_000) < 10).astype(float)
    expected = np.sqrt(np.pi / 2 / 10)  # of the median of ten normal values
    for seed in range(8):
        y = 1 + 2 * dummy + np.random.default_rng(seed).normal(size=len(dummy))
        fit = jl.maximize_likelihood(jl.Linear(), dummy, y, noise=jl.noise.laplace)
        assert expected / 1.5 < fit.stderr["w"][1] < 3 * expected


def test_laplace_error_of_a_narrow_peak():
    def peak(x, height=20.0, center=2000.0, width: jl.Positive = 3.0, baseline=0.0):
        return height * jnp.exp(-0.5 * ((x - center) / width) ** 2) + baseline

    x = np.arange(4096.0)
    y = np.asarray(peak(x)) + np.random.default_rng(0).laplace(size=(64, 4096))
    fits = jl.fit_batch(peak, x, y, noise=jl.noise.laplace)
    assert 0.5 < np.median(fits.stderr["height"]) / np.std(fits.params["height"]) < 2


def test_laplace_band_on_coarsely_rounded_responses():
    y = np.round(0.25 + 0.2 * np.random.default_rng(0).normal(size=(1000, len(X))))
    fits = jl.fit_batch(MODELS["line"].model, X, y, noise=jl.noise.laplace, progress=False)
    low, high = fits.confidence_band(AT)
    assert np.mean((low <= 0.25) & (high >= 0.25), axis=0).min() > 0.93


def test_one_wild_value_does_not_change_the_errors_of_a_laplace_line():
    y = np.tile(np.random.default_rng(0).normal(size=len(X)), (1000, 1))
    y[:, 0] = np.logspace(2, 37, 1000)
    fits = jl.fit_batch(MODELS["line"].model, X, y, noise=jl.noise.laplace, progress=False)
    assert np.abs(fits.stderr["w"] / fits.stderr["w"][0] - 1).max() < 0.05
