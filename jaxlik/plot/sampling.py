"""Where to evaluate a curve, so that straight segments show it on linear and logarithmic axes."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

type Values = NDArray[np.floating]
type Curves = Callable[[Values], Values]  # from n values of x to (curve count, n)

CHUNK_SIZE = 512  # curves are evaluated at this many points at a time, so that they compile once
GRID_SIZE = 400
SEED_COUNT = 4096  # rows of the data that join the grid, since a feature may be as narrow as one
MARGIN_RATIO = 100  # the geometric grid goes this far below the least |x|, for a log axis's margin
LINEAR_TOLERANCE = 5e-4  # of a curve's range: under a pixel
LOG_TOLERANCE = 2e-3  # in log y
ROUNDING_ULPS = 64  # smaller deviations are rounding
LOG_FLOOR_ULPS = 1e4  # a value below this many roundings of the largest has no reliable logarithm
# Two splits, since a curve meets its chord at a point of inflection; in step with no period.
SPLIT_FRACTIONS = np.array([0.3249, 0.6573])
SPLIT_DEPTH_LIMIT = 13  # a jump is located to about a millionth of the grid's spacing
POINT_LIMIT = 50_000


def find_least_magnitude(x: Values) -> float:
    """The least |x| that is not 0, at which a logarithmic axis would begin."""
    return float(np.min(np.abs(x), where=x != 0, initial=np.inf))


def make_grid(seeds: Values) -> Values:
    """Rising points over the range of `seeds`: those, an even grid and a geometric one."""
    low, high = float(seeds.min()), float(seeds.max())
    parts = [seeds, np.linspace(low, high, GRID_SIZE)]
    floor = find_least_magnitude(seeds) / MARGIN_RATIO
    for sign, near, far in ((1, low, high), (-1, -high, -low)):
        if far > 0:
            parts.append(sign * np.geomspace(max(near, floor), far, GRID_SIZE)[:-1])
    return np.unique(np.concatenate(parts))


def select_extremes(y: Values, limit: int) -> NDArray[np.intp]:
    """At most `limit` rising indices: both ends, and the least and greatest `y` of each run."""
    if len(y) <= limit:
        return np.arange(len(y))
    edges = np.linspace(0, len(y), limit // 2).astype(int)
    extremes = [
        start + find(y[start:stop])
        for start, stop in pairwise(edges)
        for find in (np.argmin, np.argmax)
    ]
    return np.unique([0, *extremes, len(y) - 1])


def evaluate_in_chunks(curves: Curves, x: Values) -> Values:
    padded = np.pad(x, (0, -len(x) % CHUNK_SIZE), "edge")
    chunks = [curves(chunk) for chunk in padded.reshape(-1, CHUNK_SIZE)]
    return np.concatenate(chunks, axis=1)[:, : len(x)]


def sample_curves(curves: Curves, seeds: Values) -> tuple[Values, Values]:
    """Rising x over the range of `seeds`, and the curves there, by adaptive subdivision.

    Each segment is split in three, and its parts are split again if a curve left the chord.
    """
    x = make_grid(seeds)
    y = evaluate_in_chunks(curves, x)
    finite = np.ma.masked_invalid(y)
    eps, size = np.finfo(y.dtype).eps, np.abs(finite).max(axis=1).filled(0)
    extent = (finite.max(axis=1) - finite.min(axis=1)).filled(0)
    tolerance = np.maximum(LINEAR_TOLERANCE * extent, ROUNDING_ULPS * eps * size)[:, None]
    log_floor = np.where((y < 0).any(axis=1), np.inf, LOG_FLOOR_ULPS * eps * size)[:, None]

    starts = np.arange(len(x) - 1)  # of the segments to split, the worst first
    for _ in range(SPLIT_DEPTH_LIMIT):
        starts = np.sort(starts[: (POINT_LIMIT - len(x)) // 2])
        if not len(starts):
            break
        new_x = (x[starts, None] + SPLIT_FRACTIONS * np.diff(x)[starts, None]).ravel()
        new_y, positions = evaluate_in_chunks(curves, new_x), np.repeat(starts + 1, 2)
        x, y = np.insert(x, positions, new_x), np.insert(y, positions, new_y, axis=1)
        # Each segment's four points, by their new indices.
        points = starts + 2 * np.arange(len(starts)) + np.arange(4)[:, None]
        first_errors, second_errors = (
            _measure_chord_errors(x[triples], y[:, triples], tolerance, log_floor)
            for triples in (points[[0, 1, 3]], points[[0, 2, 3]])
        )
        errors = np.maximum(first_errors, second_errors)
        worst_first = np.argsort(-errors)[: np.count_nonzero(errors > 1)]
        starts = points[:3, worst_first].T.ravel()
    x, distinct = np.unique(x, return_index=True)
    return x, y[:, distinct]


def _measure_chord_errors(x: Values, y: Values, tolerance: Values, log_floor: Values) -> Values:
    """How far each middle point is from its chord, over the tolerance, on the worst of the axes.

    `x` has shape (3, n), and `y` (curve count, 3, n).
    """
    with np.errstate(all="ignore"):
        log_y = np.log(np.where(y > log_floor[..., None], y, np.nan))
        errors = [
            np.abs(v[:, 1] - v[:, 0] - (v[:, 2] - v[:, 0]) * (u[1] - u[0]) / (u[2] - u[0])) / limit
            for u in (x, np.log(np.abs(x)) + np.where(x[0] * x[2] > 0, 0, np.nan))
            for v, limit in ((y, tolerance), (log_y, LOG_TOLERANCE))
        ]
    return np.max(errors, axis=(0, 1), where=np.isfinite(errors), initial=0)
