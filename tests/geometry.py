"""Clouds, and the plain NumPy answers that the tests of shapes compare with."""

from pathlib import Path

import numpy as np
import pytest
from scipy import optimize

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "data" / "geometry"
MAP = np.array([513_000.0, 5_403_000.0, 290.0])
NORMAL = np.array([2.0, -3.0, 6.0]) / 7
FRAME = np.array([[3.0, 6.0, 2.0], [6.0, -2.0, -3.0], [2.0, -3.0, 6.0]]) / 7  # NORMAL comes last


def shared(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{name} is other people's data, read from ../shared/data/geometry")
    return FOLDER / name


def sheet(rows=100, spread=(3, 2, 0.05), seed=0, df=np.inf):
    rng = np.random.default_rng(seed)
    across = rng.standard_normal(rows) if np.isinf(df) else rng.standard_t(df, rows)
    return np.column_stack([rng.uniform(-1, 1, (rows, 2)), across]) * spread @ FRAME


def axes(points, weights=None):
    """The principal axes, the longest first, each with its largest component positive."""
    weights = np.ones(len(points)) if weights is None else weights
    offsets = points - np.average(points, axis=0, weights=weights)
    found = np.linalg.svd(offsets * np.sqrt(weights)[:, None], full_matrices=False).Vh
    return np.array([axis * np.sign(axis[np.abs(axis).argmax()]) for axis in found])


def degrees(one, other):
    return np.degrees(np.arcsin(min(1, np.linalg.norm(one - np.dot(one, other) * other))))


def gain_nearby(loglik, start, step):
    """What a search without derivatives can still add to a log-likelihood."""
    simplex = np.vstack([start, start + step * np.eye(len(start))])
    options = {"initial_simplex": simplex, "xatol": 1e-9, "fatol": 1e-9}
    found = optimize.minimize(lambda v: -loglik(v), start, method="Nelder-Mead", options=options)
    return -found.fun - loglik(start)
