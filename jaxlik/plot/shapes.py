"""Points with their plane, line or sphere, in two or three dimensions."""

from typing import Any

import numpy as np
import scipy

from jaxlik.plot.drawing import DATA, MODEL, MOST_POINTS, axes, legend, set_labels
from jaxlik.plot.sampling import GRID_SIZE, make_grid
from jaxlik.result import Fit
from jaxlik.rows import spread
from jaxlik.status import InputError


def shape(fit: Fit, cloud: np.ndarray, ax: Any) -> Any:
    dimension, source = cloud.shape[1], fit._source()
    if dimension > 3:
        raise InputError(f"A shape in {dimension} dimensions cannot be drawn; see plot.residuals.")
    ax = axes(ax, projection="3d" if dimension == 3 else None)
    if (ax.name == "3d") != (dimension == 3):
        raise InputError("Only points in three dimensions need, and take, projection='3d' axes.")
    kept = np.flatnonzero(~np.isnan(fit.residuals))
    shown = kept[spread(len(kept), MOST_POINTS)] if len(kept) > MOST_POINTS else kept
    is_outlier = getattr(fit, "outlier_probability", np.zeros(len(cloud)))[shown] > 0.5
    inliers, size = cloud[shown[~is_outlier]], 6 if len(shown) < 500 else 2
    label = "data" if len(shown) == len(kept) else f"{len(shown):,} of {len(kept):,} points"
    ax.plot(*inliers.T, ".", color=DATA, markersize=size, label=label)
    if is_outlier.any():
        ax.plot(*cloud[shown[is_outlier]].T, ".", color="C1", markersize=size, label="outliers")
    outline = _outline(fit, inliers if len(inliers) else cloud[shown])
    if outline.ndim == 2:
        ax.plot(*outline, color=MODEL, label="fit", zorder=3)
    else:
        ax.plot_surface(
            *outline, color=MODEL, alpha=0.25, shade=False, edgecolor=MODEL, lw=0.2, label="fit"
        )
    names = source.bindings[0].read.names or "xyz"  # type: ignore[attr-defined]
    set_labels(ax, *names[:dimension])
    ax.set_aspect("equal", adjustable="datalim")
    legend(ax)
    return ax


def _outline(fit: Fit, cloud: np.ndarray) -> np.ndarray:
    """Points of the shape, with the coordinates on axis 0: a curve, or the grid of a surface."""
    params = fit.params
    if "center" in params:
        ring = _make_circle(cloud - params["center"]) if cloud.shape[1] == 2 else _make_sphere()
        return (params["center"] + params["radius"] * ring.T).T
    within = (
        scipy.linalg.null_space([params["normal"]]).T
        if "normal" in params
        else params["direction"][None]
    )
    spans = (cloud - fit.point) @ within.T
    turned = np.linalg.eigh(spans.T @ spans)[1]  # along the cloud, so that the patch fits it
    spans, within = spans @ turned, turned.T @ within
    if len(within) == 1:  # dense towards both ends, where a logarithmic axis bends a line most
        low, high = spans.min(), spans.max()
        offsets = make_grid(np.append(spans - low, high - spans))
        grid = np.unique([low + offsets, high - offsets])[:, None]
    else:
        grid = np.stack(np.meshgrid(*(np.linspace(s.min(), s.max(), 7) for s in spans.T)), axis=-1)
    return (fit.point + grid @ within).T


def _make_circle(offsets: np.ndarray) -> np.ndarray:
    """The unit circle, with as many points again on the arc that these offsets cover."""
    points = offsets @ [1, 1j]
    middle = np.angle(points.mean())
    covered = np.angle(points * np.exp(-1j * middle))
    arcs = [(-np.pi, np.pi), (covered.min(), covered.max())]
    angles = middle + np.unique([np.linspace(*arc, GRID_SIZE) for arc in arcs])
    return np.stack([np.cos(angles), np.sin(angles)])


def _make_sphere() -> np.ndarray:
    turn, tilt = np.meshgrid(np.linspace(0, 2 * np.pi, 31), np.linspace(0, np.pi, 13))
    return np.stack([np.sin(tilt) * np.cos(turn), np.sin(tilt) * np.sin(turn), np.cos(tilt)])
