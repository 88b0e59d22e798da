"""Tables for people."""

import numpy as np
import pytest

import jaxlik as jl
from jaxlik.summary import rounded
from tests.common import fit, line

LINE, (X, Y) = jl.Polynomial(1), line()


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (3.14159, 0.0234, "3.142"),
        (3.14159, 0.0996, "3.14"),
        (12345.6, 340, "12350"),
        (-1e-5, 0.5, "0.00"),
        (1.23456e-9, 2e-12, "1.2346e-09"),
        (2.5, np.nan, "2.5"),
    ],
)
def test_estimates_are_rounded_to_their_errors(value, error, text):
    assert rounded(value, error) == text


def test_a_summary_says_which_errors_and_what_to_doubt():
    result = fit(LINE, X + 100, Y)
    for text in ("CONVERGED", "Student-t", "scale is 0.10", "w[0] and w[1] (-1.000)"):
        assert text in str(result.summary())
    assert "HC0" in str(result.with_errors("sandwich").summary())
    assert "too large for chance" in " ".join(str(fit(LINE, X, Y, sigma=0.01).summary()).split())
    np.testing.assert_array_equal(
        result.to_frame().loc[["w[0]", "w[1]"], "stderr"], result.stderr["w"]
    )


def test_sigma_per_row_is_no_parameter():
    result = fit(LINE, X, Y, sigma=1 + X)
    assert list(result.params) == list(result.stderr) == list(result.confint()) == ["w"]
    np.testing.assert_allclose(result.scale, 1 + X)
    assert repr(result.predictive([1, 2], sigma=1)) == "Predictive(gaussian noise, shape (2,))"


def test_a_constant_that_cannot_be_zero_has_no_p_value():
    summary = fit(jl.Constant(), y=np.arange(60) % 5, noise=jl.noise.poisson).summary()
    assert summary.rows[1][-1] == ""


def test_a_joint_fit_shows_in_a_notebook_with_its_names_escaped():
    terms = {"<b>": jl.Term(LINE, X, Y), "two": jl.Term(LINE, X, 2 * Y)}
    page = jl.fit_joint(terms)._repr_html_()
    assert "&lt;b&gt;.w[0]" in page
    assert "scale in two" in page


def test_a_batch_counts_its_outcomes():
    fits = jl.fit_batch(LINE, X, np.stack([Y, Y * np.nan]))
    assert "1 CONVERGED, 1 INVALID_INPUT" in str(fits.summary())
    assert list(fits.to_frame().ok) == [True, False]
