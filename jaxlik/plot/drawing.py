"""What the plots share: their axes, and points that stay legible however many they are."""

import math
from typing import Any

import numpy as np

from jaxlik.extras import optional
from jaxlik.result import Fit
from jaxlik.status import InputError

MOST_POINTS = 5000  # more are drawn as a density, or thinned
MOST_BARS = 500
DENSITY_SHAPE = 160, 120
SPARSE_CELL_ROWS = 2  # a cell of the density with no more rows than this is drawn as its points
DATA, MODEL = "0.25", "C0"
TEX_CHARACTERS = frozenset("$%&#_^~{}<>|\\")


def check(fit: Any) -> None:
    optional("matplotlib", "plot")
    if not isinstance(fit, Fit):
        raise InputError(f"A plot takes the fit first; got {type(fit).__name__}.")
    if fit._shape:
        raise InputError("A plot shows one fit. Choose a member of the batch, as in fits[0].")
    fit._checked()


def axes(ax: Any, **options: Any) -> Any:
    if ax is not None:
        return ax
    pyplot = optional("matplotlib.pyplot", "plot")
    return pyplot.subplots(layout="constrained", subplot_kw=options)[1]


def points(ax: Any, x: Any, y: Any, y_error: Any = None, x_error: Any = None) -> None:
    if len(x) > MOST_POINTS:
        _draw_point_density(ax, x, y)
    elif len(x) > MOST_BARS:
        ax.plot(x, y, ".", color=DATA, markersize=3, alpha=0.5, label="data")
    else:
        style = {"color": DATA, "markersize": 3.5, "elinewidth": 0.8}
        ax.errorbar(x, y, y_error, x_error, "o", label="data", **style)


def _draw_point_density(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    """Shaded cells; but the rows of the emptiest cells, such as a narrow line's, stay points."""
    edges = [np.histogram_bin_edges(*pair) for pair in zip((x, y), DENSITY_SHAPE, strict=True)]
    indices = [np.digitize(values, own[1:-1]) for values, own in zip((x, y), edges, strict=True)]
    cells = np.ravel_multi_index(indices, DENSITY_SHAPE)
    counts = np.bincount(cells, minlength=math.prod(DENSITY_SHAPE))
    ordered = np.sort(counts)
    least_shaded = min(SPARSE_CELL_ROWS + 1, int(ordered[np.cumsum(ordered) > MOST_POINTS][0]))
    shaded = np.ma.masked_less(counts.reshape(DENSITY_SHAPE).T, least_shaded)
    shades = {"cmap": "Greys", "norm": "log", "vmin": 0.05, "vmax": 300 * counts.max()}
    ax.pcolormesh(*edges, shaded, rasterized=True, **shades)
    is_sparse = counts[cells] < least_shaded
    ax.plot(x[is_sparse], y[is_sparse], ".", color="0.6", markersize=3, zorder=1)
    ax.plot([], [], "s", color="0.5", label=f"{len(x):,} points, as a density")


def set_labels(ax: Any, *labels: object) -> None:
    """Label the x, y and z axes with users' text, which is never read as mathtext or TeX."""
    for axis, text in zip("xyz", map(str, labels), strict=False):
        # Only where needed, since these settings also hold for a label that the user sets later.
        options = {"parse_math": False} if "$" in text else {}
        options |= {"usetex": False} if TEX_CHARACTERS & set(text) else {}
        getattr(ax, f"set_{axis}label")(text, **options)


def legend(ax: Any) -> None:
    ax.legend(loc="best", fontsize="small")
