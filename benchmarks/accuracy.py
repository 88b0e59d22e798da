"""Correct digits on NIST's certified regressions, and the outcomes of random problems."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize

import jaxlik as jl
from benchmarks import nist, random_problems
from benchmarks.table import markdown

# How these libraries say that they gave up. Any other exception is a bug, and is not hidden.
GAVE_UP = (jl.FitError, RuntimeError, ValueError)
THRESHOLDS = (4, 6, 8)


def jaxlik_nonlinear(problem, start):
    fit = jl.maximize_likelihood(problem.function(jnp), problem.x, problem.y, start=start)
    return [fit.params[name] for name in start], [fit.stderr[name] for name in start]


def curve_fit(problem, start):
    params, covariance = scipy.optimize.curve_fit(
        problem.function(np), problem.x, problem.y, list(start.values())
    )
    return params, np.sqrt(np.diag(covariance))


def lmfit_model(problem, start):
    import lmfit

    fit = lmfit.Model(problem.function(np)).fit(problem.y, x=problem.x, **start)
    if not fit.success:
        raise RuntimeError(fit.message)
    return [fit.params[name].value for name in start], [fit.params[name].stderr for name in start]


def jaxlik_linear(problem):
    polynomial = problem.degree > 1
    model = jl.Polynomial(problem.degree) if polynomial else jl.Linear(intercept=problem.intercept)
    fit = jl.maximize_likelihood(model, problem.x, problem.y)
    return fit.params["w"], fit.stderr["w"]


def least_squares(lstsq, problem):
    return lstsq(problem.design(), problem.y)[0], None


def score(solve: Callable, problem: nist.Problem, *start) -> tuple[float | None, float | None]:
    """Digits of the parameters and of their errors; None for what a solver did not return."""
    try:
        with warnings.catch_warnings(action="ignore"):
            params, stderr = solve(problem, *start)
    except GAVE_UP:
        return None, None
    digits = partial(nist.digits, most=problem.certified_digits)
    error_digits = None if stderr is None else digits(stderr, problem.stderr)
    return digits(params, problem.params), error_digits


def cell(params: float | None, stderr: float | None) -> str:
    return " / ".join(f"{d:.1f}" for d in (params, stderr) if d is not None) or "gave up"


def count(scores: list[tuple], threshold: int) -> str:
    """How many cases reach `threshold` digits: in the parameters, and in the errors if given."""
    given = [[d for d in column if d is not None] for column in zip(*scores, strict=True)]
    return " / ".join(str(sum(d >= threshold for d in column)) for column in given if column) or "0"


def report(title: str, cases: dict[str, tuple], solvers: dict[str, Callable]) -> str:
    columns = [[score(solve, *case) for case in cases.values()] for solve in solvers.values()]
    summary = [[f"{t} digits or more", *(count(c, t) for c in columns)] for t in THRESHOLDS]
    summary.append(["gave up", *(str(c.count((None, None))) for c in columns)])
    detail = [[name, *(cell(*c[i]) for c in columns)] for i, name in enumerate(cases)]
    tables = markdown([f"of {len(cases)}", *solvers], summary), markdown(["case", *solvers], detail)
    return "\n\n".join([f"## {title}", *tables])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, default=nist.DATA, metavar="DIR")
    parser.add_argument("--jobs", type=int, default=2, help="processes for the random problems")
    arguments = parser.parse_args()
    directory = arguments.data
    try:
        nonlinear, linear = nist.load("nonlinear", directory), nist.load("linear", directory)
    except FileNotFoundError as error:
        raise SystemExit(
            f"{error.filename} is missing. NIST's data sets are not part of this project: "
            "give --data the folder that holds linear.json and nonlinear.json."
        ) from None

    print("Correct digits of the worst parameter / of the worst standard error.", end="\n\n")
    solvers = {"jaxlik": jaxlik_nonlinear, "scipy curve_fit": curve_fit}
    if find_spec("lmfit"):
        solvers["lmfit"] = lmfit_model
    else:
        print("lmfit is not installed.", end="\n\n")
    starts = {f"{p.name} start {i}": (p, s) for p in nonlinear for i, s in enumerate(p.starts, 1)}
    print(report("Nonlinear", starts, solvers), end="\n\n")

    solvers = {
        "jaxlik": jaxlik_linear,
        "numpy lstsq": partial(least_squares, np.linalg.lstsq),
        "scipy lstsq": partial(least_squares, scipy.linalg.lstsq),
    }
    print(report("Linear", {p.name: (p,) for p in linear}, solvers), end="\n\n", flush=True)
    print("## Random problems", random_problems.report(jobs=arguments.jobs), sep="\n\n")


if __name__ == "__main__":
    main()
