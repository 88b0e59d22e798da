"""What must hold for every model under every noise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.common import absolute, assert_same, cauchy, curve, decay, fit

ROWS = 41  # odd, so that a median is unique
MODELS = {
    "line": jl.Polynomial(1),
    "constant": jl.Constant(),
    "function": decay,
    "plane": jl.Plane(),
}
NOISES = {
    "gaussian": jl.noise.gaussian,
    "laplace": jl.noise.laplace,
    "quantile": jl.noise.quantile(0.73),
    "student_t": jl.noise.student_t,
    "own, smooth": cauchy,
    "own, kinked": absolute,
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
@pytest.mark.parametrize("name", MODELS)
def test_only_what_should_change_the_answer_does(name, noise):
    x, y = curve(ROWS, seed=3, df=2)
    is_plane = name == "plane"

    def run(x, y, x_unit=1.0, y_unit=1.0, y_shift=0.0, **options):
        if name == "function":
            options["start"] = {"a": 2 * y_unit, "tau": x_unit, "c": y_shift}
        x, y = x * x_unit, y * y_unit + y_shift
        data = {"x": np.c_[x, y]} if is_plane else {"x": x, "y": y}
        return fit(MODELS[name], **data, noise=noise, **options)

    base = run(x, y)
    for unit in (1e9, 1e-9):
        scaled = run(x, y, x_unit=unit if is_plane else 1 / unit, y_unit=unit)
        assert scaled.status == base.status
        assert_allclose(scaled.residuals / unit, base.residuals, atol=1e-7)
        assert_allclose(scaled.loglik + ROWS * np.log(unit), base.loglik, atol=1e-7)
    shifted = run(x + (0 if name == "function" else 1e5), y, y_shift=1e5)
    assert_allclose(shifted.residuals, base.residuals, atol=1e-6)

    order = np.random.default_rng(0).permutation(ROWS)
    assert_same(run(x[order], y[order]), base)

    counts = np.r_[0, 0, 2, 2, 3, 3, np.ones(ROWS - 6, int)]
    absurd = np.where(counts == 0, 1e300, y)
    repeated = run(x.repeat(counts), y.repeat(counts))
    assert_same(run(x, absurd, frequency=counts), repeated)
    assert_same(
        run(
            np.r_[np.nan, x, 1],
            np.r_[np.nan if name == "constant" else 1, y, np.nan],
            missing="drop",
        ),
        base,
    )
