"""The largest models that are accepted. They are checked before anything is allocated."""

from jaxlik.status import InputError

# The default solver holds several dense p × p matrices, of 800 MB each at this size.
MAX_PARAMETER_COUNT = 10_000
# The coefficients of the powers of x exceed those of the Chebyshev basis by about 2**degree.
MAX_POLYNOMIAL_DEGREE = 100
# The condition number of a B-spline basis grows as 2**degree, and its recursion is unrolled.
MAX_SPLINE_DEGREE = 20


def check_column_count(source: str, column_count: int, remedy: str) -> None:
    """For a design matrix that jaxlik generates, which is dense whatever the solver is."""
    if column_count > MAX_PARAMETER_COUNT:
        count = f"{column_count:,}" if column_count < 10**12 else "more than 10¹²"
        raise InputError(
            f"{source} gives {count} parameters, but the limit is {MAX_PARAMETER_COUNT:,}. {remedy}"
        )


def check_degree(source: str, degree: int, limit: int) -> None:
    if degree > limit:
        raise InputError(
            f"{source} has degree {degree}, but the limit is {limit}. For a more flexible "
            "curve, use a cubic spline with more knots: jl.BSpline(knots=...)."
        )
