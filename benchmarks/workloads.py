"""What is fitted: random data, the models, and their log-likelihoods in plain NumPy."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy import stats

Params = dict[str, np.ndarray]


class Data(NamedTuple):
    """One problem, or a batch whose members lie on axis 0 of `y` (else `x`) and of each start."""

    x: np.ndarray
    y: np.ndarray | None = None
    start: dict | None = None

    @property
    def nbytes(self) -> int:
        return self.x.nbytes + (0 if self.y is None else self.y.nbytes)

    def head(self, members: int) -> "Data":
        """The first members of a batch."""
        if self.y is None:
            return Data(self.x[:members])
        start = self.start and {name: value[:members] for name, value in self.start.items()}
        return Data(self.x, self.y[:members], start)


# Models, for numpy or jax.numpy.


def peak(xp: ModuleType) -> Callable:
    def model(x, height, center, width, baseline):
        return height * xp.exp(-0.5 * ((x - center) / width) ** 2) + baseline

    return model


def spot(xp: ModuleType) -> Callable:
    def model(x, height, row, column, width, baseline):
        squared_distance = (x[0] - row) ** 2 + (x[1] - column) ** 2
        return height * xp.exp(-0.5 * squared_distance / width**2) + baseline

    return model


def cubic(x, a, b, c, d):
    return a + x * (b + x * (c + x * d))


# Data: each maker takes a generator and the size that the benchmark scales.


def regression(rng, rows: int, columns: int = 10, df: float = np.inf) -> Data:
    """A column of ones, then columns correlated at 0.8, off centre, in units 1e-2 to 1e3."""
    lags = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    units = rng.permutation(np.logspace(-2, 3, columns))
    x = rng.standard_normal((rows, columns)) @ (np.linalg.cholesky(0.8**lags).T * units)
    x += rng.uniform(-2, 2, columns) * units
    x[:, 0] = units[0] = 1
    noise = rng.standard_normal(rows) if np.isinf(df) else rng.standard_t(df, rows)
    return Data(x, x @ (rng.standard_normal(columns) / units) + noise)


def wide_regression(rng, columns: int, rows: int = 100) -> Data:
    return Data(rng.standard_normal((rows, columns)), rng.standard_normal(rows))


def heavy_tailed(rng, rows: int) -> Data:
    return regression(rng, rows, df=3)


def heavy_tailed_with_start(rng, rows: int) -> Data:
    x, y, _ = heavy_tailed(rng, rows)
    w, (rss,), *_ = np.linalg.lstsq(x, y)
    return Data(x, y, {"w": w, "noise.beta": rows / rss, "noise.df": 5.0})


def lines(rng, members: int) -> Data:
    x = rng.uniform(20, 70, 100)
    intercept, slope = rng.standard_normal((2, members, 1))
    return Data(x, intercept + slope * x + rng.laplace(size=(members, len(x))))


def peaks(rng, members: int, points: int = 64) -> Data:
    x = np.linspace(0, 10, points)
    ranges = {"height": (80, 120), "center": (4, 5), "width": (1, 1.5), "baseline": (8, 12)}
    return _curves(rng, members, peak(np), x, ranges, start_error=0.2)


def one_peak(rng, points: int) -> Data:
    x, y, start = peaks(rng, 1, points)
    return Data(x, y[0], {name: value.item() for name, value in start.items()})


def one_cubic(rng, points: int) -> Data:
    x = np.linspace(0, 10, points)
    return Data(x, cubic(x, *rng.standard_normal(4)) + rng.standard_normal(points))


def spots(rng, members: int, noise: float = 3) -> Data:
    ranges = {"height": (80, 120), "row": (1.5, 2.5), "column": (1.5, 2.5)}
    ranges |= {"width": (0.9, 1.1), "baseline": (8, 12)}
    return _curves(rng, members, spot(np), np.indices((5, 5), float), ranges, 0.1, noise)


def _curves(rng, members, model, x, ranges, start_error, noise=3) -> Data:
    true = {name: rng.uniform(*limits, members) for name, limits in ranges.items()}
    y = _predict(model, x, true)
    y += rng.normal(0, noise, y.shape)
    start = {n: v * (1 + rng.uniform(-start_error, start_error, members)) for n, v in true.items()}
    return Data(x, y, start)


def _predict(model, x, params: Params) -> np.ndarray:
    """Mean of each member: batched parameters get one new axis per axis of a member's `y`."""
    axes = tuple(range(-model(x, **dict.fromkeys(params, 1.0)).ndim, 0))
    return model(x, **{name: np.expand_dims(value, axes) for name, value in params.items()})


def clouds(rng, members: int, points: int = 30) -> Data:
    """Thin, tilted, oblong clouds away from the origin."""
    rotations = np.linalg.qr(rng.standard_normal((members, 3, 3))).Q
    x = rng.standard_normal((members, points, 3)) @ (np.array([[10], [3], [0.05]]) * rotations)
    x += rng.uniform(-100, 100, (members, 1, 3))
    return Data(x)


def one_cloud(rng, points: int) -> Data:
    return Data(clouds(rng, 1, points).x[0])


# Log-likelihoods, one per member. The scale is profiled out, as most peers do not report one.


def _gaussian(residuals: np.ndarray) -> np.ndarray:
    return -residuals.shape[-1] / 2 * (np.log(2 * np.pi * np.mean(residuals**2, axis=-1)) + 1)


def _laplace(residuals: np.ndarray) -> np.ndarray:
    return -residuals.shape[-1] * (np.log(2 * np.mean(np.abs(residuals), axis=-1)) + 1)


def gaussian_loglik(data: Data, params: Params) -> np.ndarray:
    return _gaussian(data.y - data.x @ params["w"])


def unit_gaussian_loglik(data: Data, params: Params) -> np.ndarray:
    """With sigma = 1, so that it is finite for a fit through every row."""
    return -np.sum((data.y - data.x @ params["w"]) ** 2 + np.log(2 * np.pi), axis=-1) / 2


def laplace_loglik(data: Data, params: Params) -> np.ndarray:
    return _laplace(data.y - data.x @ params["w"])


def student_loglik(data: Data, params: Params) -> np.ndarray:
    df, scale = params["noise.df"], params["noise.beta"] ** -0.5
    return stats.t.logpdf(data.y, df, data.x @ params["w"], scale).sum()


def lines_loglik(data: Data, params: Params) -> np.ndarray:
    return _laplace(data.y - np.polynomial.polynomial.polyval(data.x, params["w"].T))


def cubic_loglik(data: Data, params: Params) -> np.ndarray:
    return _gaussian(data.y - cubic(data.x, *params["w"]))


def peak_loglik(data: Data, params: Params) -> np.ndarray:
    return _gaussian(data.y - _predict(peak(np), data.x, {n: params[n] for n in data.start}))


def spot_loglik(data: Data, params: Params) -> np.ndarray:
    residuals = data.y - _predict(spot(np), data.x, {n: params[n] for n in data.start})
    return _gaussian(residuals.reshape(len(residuals), -1))


def plane_loglik(data: Data, params: Params) -> np.ndarray:
    normal, offset = params["normal"], params["offset"][..., None]
    distances = (data.x @ normal[..., None])[..., 0] + offset
    return _gaussian(distances / np.linalg.norm(normal, axis=-1, keepdims=True))
