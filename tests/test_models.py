"""One table of the models that hold no code, crossed with what each of them must do."""

import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from jaxlik.storage.describe import built_in
from tests.common import assert_same, curve, fit

X, Y = curve()
NOISE = np.random.default_rng(0).normal(0, 0.01, (len(X), 3))
CLOUD = np.c_[np.cos(X), np.sin(X), np.sin(2 * X) / 3] * [3, 2, 1] + NOISE
CURVE, POINTS = {"x": X, "y": Y}, {"x": CLOUD}

# The model and its data. No setting is the default, so that a file which loses one fails.
MODELS = [
    (jl.Linear(intercept=False), CURVE),
    (jl.Polynomial(2, link="log"), CURVE),
    (jl.RadialBasis(4, width=1.5), CURVE),
    (jl.BSpline(4, degree=2), CURVE),
    (jl.Plane(toward=[0, 0, -9]), POINTS),
    (jl.Line(), POINTS),
    (jl.Sphere(), POINTS),
]
NAMES = [type(model).__name__ for model, _ in MODELS]
each_model = pytest.mark.parametrize("index", range(len(MODELS)), ids=NAMES)


@cache
def fitted(index):
    model, data = MODELS[index]
    return fit(model, **data)


def test_the_table_has_every_model():
    assert set(NAMES) == set(filter(built_in, jl.__all__))


@each_model
def test_the_residuals_are_those_of_its_predictions(index):
    found, data = fitted(index), MODELS[index][1]
    predicted = found.predict(data["x"])
    assert found.status == jl.Status.CONVERGED
    assert_allclose(found.residuals, data["y"] - predicted if "y" in data else predicted, atol=1e-9)


@each_model
def test_a_frequency_is_repeated_rows_in_any_order(index):
    model, data = MODELS[index]
    counts = 1 + np.arange(len(X)) % 2
    repeated = {name: values.repeat(counts, axis=0)[::-1] for name, values in data.items()}
    assert_same(fit(model, **data, frequency=counts), fit(model, **repeated))


@each_model
def test_files_and_pickles_predict_alike(index, tmp_path):
    found, new = fitted(index), MODELS[index][1]["x"][:3] + 0.5
    jl.save(found, tmp_path / "fit")
    for again in (jl.load(tmp_path / "fit"), pickle.loads(pickle.dumps(found))):
        np.testing.assert_equal(again.params, found.params)
        assert_allclose(again.confidence_band(new), found.confidence_band(new), rtol=1e-9)
