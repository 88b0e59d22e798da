"""The scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxlik as jl
from jaxlik.sklearn import LikelihoodRegressor

rng = np.random.default_rng(0)
X = rng.uniform(-1, 1, (60, 1))
Y = 1 - 2 * X[:, 0] ** 2 + 0.1 * rng.normal(size=60)


@pytest.mark.filterwarnings("ignore::jaxlik.FitWarning")  # some checks have dependent columns
def test_it_passes_scikit_learns_checks():
    check_estimator(LikelihoodRegressor(), on_skip=None)


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), LikelihoodRegressor(noise=jl.noise.gaussian))
    grid = {"likelihoodregressor__model": [jl.Linear(), jl.Polynomial(2)]}
    search = GridSearchCV(pipeline, grid, cv=KFold(3), error_score="raise").fit(X, Y)
    assert search.best_estimator_[-1].model == jl.Polynomial(2)
    assert search.best_score_ > 0.9


def test_a_formula_reads_a_frame_with_categories():
    frame = pd.DataFrame({"a": X[:, 0], "g": ["u", "v"] * 30})
    ours = cross_val_score(LikelihoodRegressor("~ a + g"), frame, Y, cv=3)
    np.testing.assert_allclose(
        ours, cross_val_score(LinearRegression(), pd.get_dummies(frame), Y, cv=3)
    )
