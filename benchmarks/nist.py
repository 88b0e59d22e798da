"""NIST's certified regression problems, and how many digits of an answer are right."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "nist"
CERTIFIED_DIGITS = {"linear": 15, "nonlinear": 11}


@dataclass(frozen=True, eq=False)
class Problem:
    """One data set with its certified estimates, standard errors and residual sum of squares."""

    name: str
    model: str
    predictors: tuple[str, ...]
    names: tuple[str, ...]
    x: np.ndarray  # (N,), or (N, predictors)
    y: np.ndarray  # the response that the model predicts: log(y) for Nelson
    params: np.ndarray
    stderr: np.ndarray
    rss: float
    certified_digits: int
    starts: tuple[dict[str, float], ...]  # the far one, then the near one; none if linear
    degree: int | None  # linear problems only
    intercept: bool | None

    def function(self, xp: ModuleType) -> Callable:
        """The model as `f(x, b1, b2, ...)`, computed with `xp` (numpy or jax.numpy)."""
        body = self.model
        if len(self.predictors) > 1:
            for column, name in enumerate(self.predictors):
                body = body.replace(name, f"x[:, {column}]")
        known = {name: getattr(xp, name) for name in ("exp", "sin", "cos", "arctan", "pi")}
        # Fitters read the parameters' names from the signature, so it has to be a real one.
        return eval(f"lambda x, {', '.join(self.names)}: {body}", {"__builtins__": {}, **known})

    def design(self) -> np.ndarray:
        """The N x p design matrix of a linear problem."""
        x = self.x.reshape(len(self.x), -1)
        ones = [np.ones((len(x), 1))] if self.intercept else []
        return np.hstack(ones + [x**power for power in range(1, self.degree + 1)])


def load(kind: str, directory: Path = DATA) -> list[Problem]:
    """The "linear" or the "nonlinear" problems; FileNotFoundError if they are not there."""
    records = json.loads((Path(directory) / f"{kind}.json").read_text())
    return [_problem(record, CERTIFIED_DIGITS[kind]) for record in records]


def _problem(record: dict, certified_digits: int) -> Problem:
    names = tuple(record["param_names"])
    y = np.array(record["y"], float)
    starts = [record[key] for key in ("start1", "start2") if record[key]]
    return Problem(
        name=record["name"],
        model=record["model"],
        predictors=tuple(record["predictors"]),
        names=names,
        x=np.array(record["x"], float),
        y=np.log(y) if record["response"] == "log(y)" else y,
        params=np.array(record["certified_params"], float),
        stderr=np.array(record["certified_sd"], float),
        rss=record["rss"],
        certified_digits=certified_digits,
        starts=tuple(dict(zip(names, map(float, start), strict=True)) for start in starts),
        degree=record.get("degree"),
        intercept=record.get("intercept"),
    )


def digits(estimate, certified, most: float = 15) -> float:
    """Correct digits of the worst element: the log relative error, from 0 to `most`.

    The error is absolute where the certified value is zero. NaN has no correct digits.
    """
    estimate, certified = np.asarray(estimate, float), np.asarray(certified, float)
    error = np.max(np.abs(estimate - certified) / np.where(certified == 0, 1, np.abs(certified)))
    return float(-np.log10(max(error, 10.0**-most))) if error < 1 else 0.0
