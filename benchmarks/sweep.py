"""Every kind of fit, through every way of calling it, at several sizes: where is the worst cell?

python -m benchmarks.sweep [CASE ...] [--full]
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.optimize

import jaxlik as jl
from benchmarks import machine, peers, workloads
from benchmarks.report import duration
from benchmarks.table import markdown
from benchmarks.workloads import Data

ROWS, PARAMETERS = (53, 5_011, 1_000_003), (2, 30, 300)
SMALL, MIDDLE, TALL = (53, 2), (5_011, 30), (1_000_003, 2)
BATCH_VALUES = 400_000  # rows × parameters × members
FIXED_COST = 2e-3  # seconds that a call may take, whatever its peer does
PATIENCE = 0.5  # seconds of repeats


class Case(NamedTuple):
    model: Any
    noise: Any
    make: Callable  # (generator, rows, parameters) -> Data
    peer: Callable | None = None
    most: float = 3.1e7  # rows × parameters
    parameters: tuple[int, ...] = PARAMETERS
    is_thorough: bool = False  # without --full, the others are called every way only when small


class Cell(NamedTuple):
    case: str
    way: str
    rows: int
    parameters: int
    first: float
    warm: float
    peer: float | None
    nbytes: int


def regression(rng, rows, parameters, draw=None) -> Data:
    x, y, _ = workloads.regression(rng, rows, parameters, df=4)
    if draw is None:
        return Data(x, y)
    return Data(x, 1.0 * draw(rng, (x[:, -1] - x[:, -1].mean()) / x[:, -1].std() / 2))


def bumps(xp, x, heights, places):
    return xp.exp(-8 * (x[:, None] - places[None, :]) ** 2) @ heights


def curve(rng, rows, parameters) -> Data:
    count = parameters // 2
    x, heights, places = (
        np.linspace(0, count, rows),
        rng.uniform(5, 9, count),
        np.arange(count) + 0.5,
    )
    y = bumps(np, x, heights, places) + 0.2 * rng.standard_t(4, rows)
    return Data(x, y, {"heights": 1.1 * heights, "places": places + 0.03})


def cloud(rng, rows, parameters, flat=1) -> Data:
    """In one dimension more than `parameters`, and thin in `flat` of them."""
    widths = np.where(np.arange(parameters + 1) < flat, 0.05, rng.uniform(3, 9, parameters + 1))
    turn = np.linalg.qr(rng.standard_normal((parameters + 1,) * 2)).Q
    return Data(rng.standard_t(6, (rows, parameters + 1)) * widths @ turn + 40)


def shell(rng, rows, parameters) -> Data:
    ways = rng.standard_normal((rows, parameters + 1))
    radii = 5 + 0.05 * rng.standard_normal((rows, 1))
    return Data(40 + ways / np.linalg.norm(ways, axis=1, keepdims=True) * radii)


def curve_fit(data: Data):
    start = np.concatenate([*data.start.values()])
    return scipy.optimize.curve_fit(
        lambda x, *p: bumps(np, x, *np.split(np.array(p), 2)), *data[:2], start
    )


def quantreg(data: Data):
    from pinball import QuantileRegressor

    method = "pfn" if len(data.y) > 100_000 else "fn"
    return QuantileRegressor(method=method, fit_intercept=False).fit(*data[:2])


def glm(name: str, data: Data, **unpenalised):
    from sklearn import linear_model

    options = {"solver": "newton-cholesky", "fit_intercept": False, "tol": 1e-8} | unpenalised
    return getattr(linear_model, name)(**options).fit(*data[:2])


def flips(rng, level):
    return rng.random(len(level)) < 1 / (1 + np.exp(-level))


def counts(rng, level):
    return rng.poisson(np.exp(1 + level / 2))


LINEAR, BUMPS, N = jl.Linear(intercept=False), partial(bumps, jnp), jl.noise
CASES = {
    "linear-gaussian": Case(LINEAR, N.gaussian, regression, peers.lstsq, 3.1e8, is_thorough=True),
    "linear-laplace": Case(LINEAR, N.laplace, regression, quantreg, is_thorough=True),
    "linear-student": Case(LINEAR, N.student_t, regression),
    "logistic": Case(
        LINEAR,
        N.bernoulli,
        partial(regression, draw=flips),
        partial(glm, "LogisticRegression", C=np.inf),
    ),
    "poisson": Case(
        LINEAR,
        N.poisson,
        partial(regression, draw=counts),
        partial(glm, "PoissonRegressor", alpha=0),
    ),
    "curve-gaussian": Case(BUMPS, N.gaussian, curve, curve_fit, 3e6, is_thorough=True),
    "curve-laplace": Case(BUMPS, N.laplace, curve, None, 3e6, (2, 30)),
    "curve-student": Case(BUMPS, N.student_t, curve, None, 3e6, (2, 30)),
    "plane-gaussian": Case(jl.Plane(), N.gaussian, cloud, peers.cov_eigh),
    "plane-laplace": Case(jl.Plane(), N.laplace, cloud, None, 3e6, (2, 30)),
    "line-gaussian": Case(jl.Line(), N.gaussian, partial(cloud, flat=2), peers.cov_eigh, 3e6, (2,)),
    "sphere-gaussian": Case(jl.Sphere(), N.gaussian, shell, None, 3e6, (2,)),
}
METHODS = {
    "predict": lambda fit, x: fit.predict(x),
    "residuals": lambda fit, x: fit.residuals,
    "confidence_band": lambda fit, x: fit.confidence_band(x),
    "prediction_interval": lambda fit, x: fit.prediction_interval(x),
    "sandwich": lambda fit, x: fit.with_errors("sandwich").stderr,
    "summary": lambda fit, x: str(fit.summary()),
}
REFITTING = {  # each is hundreds of fits, and so is timed at the smallest size alone
    "profile": lambda fit, x: fit.confint(method="profile"),
    "bootstrap": lambda fit, x: fit.confint(method="bootstrap", key=jax.random.key(0)),
}


def timed(call: Callable) -> tuple[float, float]:
    """The first call's seconds, and the median of the later ones'."""
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds[1:]) < PATIENCE and len(seconds) < 30):
        began = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - began)
    return seconds[0], float(np.median(seconds[1:]))


def as_formula(data: Data) -> tuple[str, pd.DataFrame]:
    frame = pd.DataFrame(data.x[:, 1:]).add_prefix("x")
    return "y ~ " + " + ".join(frame.columns), pd.concat(
        [frame, pd.Series(data.y, name="y")], axis=1
    )


def ways(case: Case, data: Data, members: int) -> dict[str, tuple[Callable, int]]:
    """Each way of calling, with the number of fits in a call."""
    options = {"noise": case.noise, "start": data.start}

    def figures(fit):
        return fit.params, fit.stderr

    def single(x, y):
        return figures(jl.maximize_likelihood(case.model, x, y, **options))

    stacked = np.repeat((data.x if data.y is None else data.y)[None], members, axis=0)
    batch, axes = ((stacked, None), 0) if data.y is None else ((data.x, stacked), (None, 0))
    found = {
        "plain": (partial(single, *data[:2]), 1),
        "jit": (partial(jax.jit(single), *data[:2]), 1),
        "vmap": (partial(jax.jit(jax.vmap(single, axes)), *batch), members),
        "fit_batch": (lambda: figures(jl.fit_batch(case.model, *batch, **options)), members),
    }
    if case.model is LINEAR:
        text, frame = as_formula(data)
        found["formula"] = lambda: figures(jl.maximize_likelihood(text, frame, **options)), 1
    return found


def cells(name: str, is_full: bool) -> Iterator[Cell]:
    case = CASES[name]
    for size in product(ROWS, case.parameters):
        rows, parameters = size
        if rows < 10 * parameters or rows * parameters > case.most:
            continue
        data = case.make(np.random.default_rng(0), *size)
        with warnings.catch_warnings(action="ignore"):
            peer = case.peer and timed(partial(case.peer, data))[1]
        is_wide = is_full or (case.is_thorough and size in (SMALL, MIDDLE, TALL))
        calls = ways(case, data, max(2, BATCH_VALUES // (rows * parameters)))
        for way, (call, fits) in calls.items():
            if way == "plain" or is_wide or size == SMALL:
                theirs = peer and peer * fits
                if peer and way == "formula":  # which a peer must turn into a matrix too
                    theirs += timed(partial(formulaic.model_matrix, *as_formula(data)))[1]
                yield Cell(name, way, *size, *timed(call), theirs, data.nbytes * fits)
        if is_wide:
            fit = jl.maximize_likelihood(case.model, *data[:2], noise=case.noise, start=data.start)
            for way, method in (METHODS | REFITTING if size == SMALL else METHODS).items():
                if way != "confidence_band" or data.y is not None:
                    yield Cell(
                        name, way, *size, *timed(partial(method, fit, data.x)), None, data.nbytes
                    )


def measure(name: str, is_full: bool) -> list[Cell]:
    found = []
    for cell in cells(name, is_full):
        print(*cell[:4], *(duration(t) for t in cell[4:7] if t), file=sys.stderr, flush=True)
        found.append(cell)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--full", action="store_true", help="every way at every size: an hour")
    options = parser.parse_args()
    machine.configure()
    host = machine.inspect()
    found = [
        cell
        for name in options.cases or CASES
        for cell in machine.in_new_process(measure, name, options.full)
    ]

    def line(cell: Cell) -> list[str]:
        floor = cell.nbytes / host.bandwidth
        against = f"{cell.peer / cell.warm:.2f}× the peer's speed" if cell.peer else ""
        size = f"{cell.rows:,} × {cell.parameters}"
        times = duration(cell.first), duration(cell.warm)
        return [cell.case, cell.way, size, *times, against or f"{cell.warm / floor:,.0f} floors"]

    header = ["case", "way", "size", "first", "warm", "against"]
    print(markdown(header, map(line, found)), end="\n\n")
    compared = [cell for cell in found if cell.peer]
    behind = [cell for cell in compared if cell.warm > cell.peer + FIXED_COST]
    print(f"{len(behind)} of the {len(compared)} cells with a peer are behind it:\n")
    print(markdown(header, map(line, sorted(behind, key=lambda cell: cell.peer / cell.warm))))
    print(f"\n{host.description}")


if __name__ == "__main__":
    main()
