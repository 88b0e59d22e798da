"""The two programs of `make demo`."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example, checks that it saved its picture, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")

    def example(name):
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        assert Path(f"build/examples/{name}.png").stat().st_size > 0
        return variables

    yield example
    plt.close("all")


def test_the_textbook_experiment(run):
    found = run("textbook")
    cubic = jl.maximize_likelihood(jl.Polynomial(3), found["x"], found["y"])
    assert_allclose(cubic.w, [0.067433, 2.202777, -0.420122, -2.118627], atol=1e-6)
    assert_allclose(cubic.scale, 0.249648, atol=1e-6)
    assert found["fit"].status == jl.Status.EXACT_FIT
    assert found["fit"].scale == 0


def test_the_laplace_line_resists_the_richest_household(run):
    found = run("outliers")
    assert_allclose(found["fit"].w[1], found["rest"].w[1], atol=0.02)
