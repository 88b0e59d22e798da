"""The rows that start from a data frame and a formula."""

from typing import Any, NamedTuple

import numpy as np

import jaxlik as jl
from benchmarks.rows import Peer, Row

FORMULA = "y ~ a + b + g"
LEVELS = np.array([f"site {letter}" for letter in "abcdefghijklmnopqrst"])


class Table(NamedTuple):
    """`Data` whose `x` is a frame that holds the response too."""

    x: Any
    y: None = None
    start: None = None

    @property
    def nbytes(self) -> int:
        return int(self.x.memory_usage(deep=True).sum())


def survey(rng, rows: int) -> Table:
    """Two numbers and a factor, which is text, as it comes from a CSV file."""
    import pandas as pd

    a, b, level = rng.normal(size=rows), rng.uniform(0, 100, rows), rng.integers(20, size=rows)
    y = 1 + 2 * a - 0.03 * b + rng.normal(size=20)[level] + rng.normal(size=rows)
    return Table(pd.DataFrame({"y": y, "a": a, "b": b, "g": LEVELS[level]}))


def loglik(data: Table, params: dict):
    frame = data.x
    effects = {level: float(params.get(f"g[T.{level}]", 0)) for level in LEVELS}
    mu = params["Intercept"] + params["a"] * frame.a + params["b"] * frame.b + frame.g.map(effects)
    return -len(frame) / 2 * (np.log(2 * np.pi * np.mean((frame.y - mu) ** 2)) + 1)


def ours(data: Table, **options):
    return jl.maximize_likelihood(FORMULA, data.x, **options)


def statsmodels_ols(data: Table):
    from statsmodels.formula.api import ols

    fit = ols(FORMULA, data.x).fit()
    return fit.params.to_dict(), fit.bse.to_dict()


ROWS = (
    Row(
        "formula",
        "formula, {} rows, a factor of 20 levels",
        1_000_000,
        survey,
        loglik,
        ours,
        (Peer("statsmodels", statsmodels_ols, 3, needs="statsmodels.formula.api"),),
        passes=2,
    ),
)
