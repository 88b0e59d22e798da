"""How often 95% intervals hold the truth, over simulated data sets fitted as batches.

python -m benchmarks.calibration [replicates]
"""

import sys
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxlik as jl
from benchmarks.calibration_cases import (
    compute_abs_density,
    compute_share_inside,
    list_cases,
    measure_coverage,
)
from benchmarks.table import markdown

ROWS, REPLICATES, SCALE = 200, 2000, 0.2
LEAST_COVERAGE, CASES_PER_TASK = 0.93, 5
COLUMNS = ["parameters", "noise's parameters", "band", "new rows"]
X, AT = np.linspace(0, 5, ROWS), np.array([0.25, 2.5, 4.75])
AXES = np.array([[6, 2, -3], [-3, 6, -2], [2, 3, 6]]) / 7  # two in the plane, and its normal
CENTRE = np.array([1.0, -2.0, 3.0])


def decay(x, a=2.5, tau: jl.Positive = 1.0, c=0.5):
    return a * jnp.exp(-x / tau) + c


class Noise(NamedTuple):
    fitted: Any
    law: Any  # of the simulated errors
    truth: dict  # the noise's parameters; none if it is the wrong noise
    most: float = 0.97  # the coverage allowed
    is_uneven: bool = False
    is_lopsided: bool = False  # so that it does not suit a plane, whose sides are alike


class Model(NamedTuple):
    model: Any
    truth: dict
    curve: Callable | None


NORMAL, LAPLACE = stats.norm(0, SCALE), stats.laplace(0, SCALE)
BELOW = stats.norm(-NORMAL.ppf(0.9), SCALE)  # its 0.9-quantile is 0
NOISES = {
    "Gaussian": Noise(jl.noise.gaussian, NORMAL, {"noise.beta": SCALE**-2}),
    "Laplace": Noise(jl.noise.laplace, LAPLACE, {"noise.beta": 1 / SCALE}, 0.98),
    "Student-t": Noise(
        jl.noise.student_t, stats.t(3, 0, SCALE), {"noise.beta": SCALE**-2, "noise.df": 3.0}
    ),
    "hand-written abs": Noise(compute_abs_density, LAPLACE, {"noise.beta": 1 / SCALE}, 0.98),
    "Laplace on Gaussian data": Noise(jl.noise.laplace, NORMAL, {}, 0.98),
    "0.9-quantile on Gaussian data": Noise(
        jl.noise.quantile(0.9), BELOW, {}, 0.98, is_lopsided=True
    ),
    "sandwich, unequal variance": Noise(jl.noise.gaussian, NORMAL, {}, is_uneven=True),
    "0.9-quantile, unequal variance": Noise(
        jl.noise.quantile(0.9), BELOW, {}, 0.98, is_uneven=True, is_lopsided=True
    ),
}
MODELS = {
    "line": Model(jl.Polynomial(1), {"w": np.array([1, 2])}, lambda x: 1 + 2 * x),
    "curve": Model(decay, {"a": 3, "tau": 1.5, "c": 1}, lambda x: 3 * np.exp(-x / 1.5) + 1),
    "plane": Model(jl.Plane(), {"normal": AXES[2], "offset": -AXES[2] @ CENTRE}, None),
}


def coverage(model: Model, noise: Noise, replicates: int, seed: int = 0) -> dict[str, Any]:
    """For each scalar or place checked. A fit that fails, or has no interval, is a miss."""
    rng = np.random.default_rng(seed)
    errors = noise.law.rvs((replicates, ROWS), rng) * ((0.2 + 0.4 * X) if noise.is_uneven else 1)
    if model.curve is None:
        flat = CENTRE + np.column_stack([2 * X - 5, rng.uniform(-5, 5, ROWS)]) @ AXES[:2]
        data, at = (flat + errors[..., None] * AXES[2],), flat[:: ROWS // 3]
    else:
        data, at = (X, model.curve(X) + errors), AT
    fits = jl.fit_batch(model.model, *data, noise=noise.fitted, progress=False)
    fits = fits.with_errors("sandwich") if noise.is_uneven and not noise.is_lopsided else fits

    ends = fits.confint()
    found = {
        "parameters": np.concatenate(
            [compute_share_inside(v, ends[n]) for n, v in model.truth.items()]
        )
    }
    if noise.truth:
        found["noise's parameters"] = np.concatenate(
            [compute_share_inside(v, ends[n]) for n, v in noise.truth.items()]
        )
    if model.curve is not None:
        found["band"] = compute_share_inside(model.curve(at), fits.confidence_band(at))
    if noise.truth and noise.fitted is not compute_abs_density:
        # The chance that a new observation falls inside is known, so none need be drawn.
        centre = fits.predict(at) if model.curve is None else model.curve(at)
        low, high = (noise.law.cdf(end - centre) for end in fits.prediction_interval(at))
        found["new rows"] = np.nan_to_num(high - low).mean(axis=0)
    return found | {"failed": np.sum(~fits.ok)}


def format_row(
    labels: list[str], shares: dict[str, Any], columns: list[str], most: float
) -> list[str]:
    """A table's row, in which "!" marks a coverage outside the target."""
    cells = []
    for values in map(shares.get, columns):
        ends = () if values is None else (values.min(), values.max())
        is_missed = any(not LEAST_COVERAGE <= end <= most for end in ends)
        cells.append("–".join(dict.fromkeys(f"{100 * end:.1f}" for end in ends)) + " !" * is_missed)
    row = [*labels, *cells, str(shares["failed"])]
    print(*row, sep=" | ", file=sys.stderr)
    return row


def list_usual_cases() -> list[tuple[str, str]]:
    return [
        (noise_name, model_name)
        for noise_name, noise in NOISES.items()
        for model_name, model in MODELS.items()
        if not (noise.is_lopsided and model.curve is None)
    ]


def run_usual_case(replicates: int, index: int) -> list[str]:
    noise_name, model_name = list_usual_cases()[index]
    shares = coverage(MODELS[model_name], NOISES[noise_name], replicates, seed=index)
    return format_row([noise_name, model_name], shares, COLUMNS, NOISES[noise_name].most)


def run_hard_case(replicates: int, index: int) -> list[str]:
    case = list_cases()[index]
    shares = measure_coverage(case, replicates, seed=index)
    return format_row([case.scenario, case.label], shares, COLUMNS[:3], case.max_coverage)


def main(replicates: int = REPLICATES) -> int:
    # Compilation takes most of the time, and one core. A process is replaced before its programs
    # can exhaust its memory maps.
    with get_context("spawn").Pool(maxtasksperchild=2) as pool:
        jobs = [
            pool.map_async(partial(run, replicates), range(len(cases)), CASES_PER_TASK)
            for run, cases in ((run_usual_case, list_usual_cases()), (run_hard_case, list_cases()))
        ]
        usual_rows, hard_rows = (job.get() for job in jobs)
    print(markdown(["noise", "model", *COLUMNS, "failed fits"], usual_rows), end="\n\n")
    print(markdown(["case", "noise", *COLUMNS[:3], "failed fits"], hard_rows))
    return int(any("!" in cell for row in (*usual_rows, *hard_rows) for cell in row))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
