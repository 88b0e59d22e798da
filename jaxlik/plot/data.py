"""The data with the fitted model, and the residuals."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlik.factor import HIGH, LOW, RELATIVE
from jaxlik.inference.residuals import compute_noise_residuals
from jaxlik.models.orthogonal import Measured
from jaxlik.plot.curves import BandStyle, CurveArtists, draw_sampled_curve
from jaxlik.plot.distribution import draw_likelihood, draw_noise
from jaxlik.plot.drawing import DATA, MODEL, MOST_POINTS, axes, check, legend, points, set_labels
from jaxlik.plot.rows import Abscissa, find_abscissa, read_y, remove_padding
from jaxlik.plot.sampling import (
    CHUNK_SIZE,
    POINT_LIMIT,
    Values,
    evaluate_in_chunks,
    make_grid,
    sample_curves,
    select_extremes,
)
from jaxlik.plot.shapes import shape
from jaxlik.result import Fit
from jaxlik.status import InputError


def fit(fit: Fit, ax: Any = None, *, level: float = 0.95) -> Any:
    """The data, with the curve and its bands at this `level`; or with the fitted shape.

    A distribution is drawn over a histogram, and a model of several columns as observed against
    fitted values.
    """
    check(fit)
    factor, source = fit._factor("plot"), fit._source("plot")
    if factor.predictors[0].is_shape:
        origin = np.ravel(factor.predictors[0].origin)  # type: ignore[attr-defined]
        return shape(fit, remove_padding(fit, factor.rows.x[0]) + origin, ax)
    ax, x, title = axes(ax), find_abscissa(fit), source.axes.titles.get("y", "y")
    if source.noise is None:
        fit._check_has_rows("A plot of the density")
        draw_likelihood(fit, x, ax)
    elif source.model_name == "Constant" and not (factor.form.per_row or factor.form.varied):
        draw_noise(fit, title, ax)
    else:
        _draw_regression(fit, x, title + " / trials" * bool(factor.form.support.at_most), level, ax)
    return ax


def _draw_regression(fit: Fit, x: Abscissa | None, title: str, level: float, ax: Any) -> None:
    factor, (y, fitted, kept), sigma = fit._factor(), _responses(fit), _sigma(fit)
    along = fitted if x is None else x.values
    closed = _censored(fit, along, y, kept, ax) if LOW in factor.rows.extra else kept
    measured, x_error, y_error = factor.rows.x[0], None, None
    if sigma is not None:
        y_error = _compute_error_bars(fit, y[closed], sigma[closed])
    if x and isinstance(measured, Measured):  # an estimated factor scales both errors
        x_error = (sigma * remove_padding(fit, measured.x_sigma / measured.sigma)[:, 0])[closed]
    points(ax, along[closed], y[closed], y_error, x_error)
    if x is None:  # not two points, whose chord would be wrong with one logarithmic axis
        ends = np.array([fitted[kept].min(), fitted[kept].max()])
        diagonal = make_grid(ends)
        ax.plot(diagonal, diagonal, color=MODEL, label="observed = fitted", zorder=3)
    else:
        _draw_curve(fit, x, fitted, kept, level, ax)
    set_labels(ax, x.title if x else f"fitted {title}", title)
    legend(ax)


def residuals(fit: Fit, ax: Any = None) -> Any:
    """Residuals against x, or else against the fitted values; over `sigma`, if that was given."""
    check(fit)
    values, title = fit.residuals.ravel(), "residual"
    kept = np.isfinite(values)
    if fit._factor("plot").predictors[0].is_shape:
        along, x_title, title = np.arange(len(values)), "row", "distance"
    elif x := find_abscissa(fit):
        along, x_title = x.values, x.title
    else:
        along, x_title = _responses(fit)[1], "fitted value"
    if (sigma := _sigma(fit)) is not None:
        link = fit._noise().scale_link
        values = remove_padding(fit, fit._of_residuals(compute_noise_residuals, "plot", link=link))
        title = "distance" if isinstance(fit._factor().rows.x[0], Measured) else title
        title = f"{title}{' of log y' * (link == 'log')} / sigma"
        kept &= np.isfinite(values)
        values = values / sigma
    ax = axes(ax)
    points(ax, along[kept], values[kept])
    ax.axhline(0, color=MODEL)
    set_labels(ax, x_title, title)
    return ax


def _responses(fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """y and the model's values, on the scale of `predict`, and which rows count."""
    trials = np.ravel(fit._noise_value(key)) if (key := fit._factor().form.support.at_most) else 1
    with np.errstate(all="ignore"):
        y = read_y(fit) / trials
    kept = np.isfinite(fit.residuals.ravel())
    return y, np.broadcast_to(np.ravel(fit.predict()), y.shape), kept


def _sigma(fit: Fit) -> np.ndarray | None:
    factor = fit._factor()
    if not (fit._source().has_sigma and (scale := factor.form.scale)) or fit.scale is None:
        return None
    relative = factor.rows.extra.get(RELATIVE, np.ones(len(factor.rows)))
    return np.ravel(fit.scale) * remove_padding(fit, relative) ** (1 / scale.power)


def _compute_error_bars(fit: Fit, y: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """How far one `sigma` reaches below and above each y."""
    if fit._noise().scale_link == "log":
        return np.abs(y * np.expm1([-sigma, sigma]))
    return np.stack([sigma, sigma])


def _draw_curve(
    fit: Fit, x: Abscissa, fitted: np.ndarray, kept: np.ndarray, level: float, ax: Any
) -> None:
    styles = [
        BandStyle(f"{100 * level:g}% confidence band", 0.4),
        BandStyle(f"{100 * level:g}% prediction interval", 0.15),
    ]
    form = fit._factor().form
    is_proportion = form.support.at_most or (form.support.integer and form.support.high == 1)
    has_interval = not (is_proportion or form.per_row)

    def compute_curves(grid: Values | None) -> Values:
        rows = None if grid is None else x.as_x(grid)
        return np.reshape([fit.predict(rows), *fit.confidence_band(rows, level)], (3, -1))

    def compute_interval(grid: Values | None) -> Values:
        rows = None if grid is None else x.as_x(grid)
        return np.reshape(fit.prediction_interval(rows, level), (2, -1))

    def sample(seeds: Values) -> tuple[Values, Values]:
        grid, curves = sample_curves(compute_curves, seeds)
        # The quantiles of counts take far longer than the curve, and are interpolated.
        is_slow = form.support.integer or form.support.zero
        nodes = grid[select_extremes(curves[0], CHUNK_SIZE)] if is_slow else grid
        ends = _try_interval(has_interval, lambda: evaluate_in_chunks(compute_interval, nodes))
        return grid, np.vstack([curves, *(np.interp(grid, nodes, end) for end in ends)])

    # The curve exists only at the fitted rows if the model mixes its rows, or if the response
    # depends on more than x, as `predict` then says.
    if fit._factor().is_rowwise:
        with contextlib.suppress(InputError):
            return draw_sampled_curve(ax, sample, x.values[kept], fitted[kept], styles)
    ends = _try_interval(has_interval, lambda: compute_interval(None))
    curves = np.vstack([compute_curves(None), *ends])
    order = np.flatnonzero(kept)[np.argsort(x.values[kept])]
    shown = order[select_extremes(fitted[order], POINT_LIMIT)]
    CurveArtists(ax, x.values[shown], curves[:, shown], styles, 0)


def _try_interval(is_needed: bool, compute: Callable[[], Values]) -> list[Values]:
    """The two ends of the prediction interval; none without a cdf, or columns that it needs."""
    with contextlib.suppress(InputError):
        return list(compute()) if is_needed else []
    return []


def _censored(fit: Fit, along: Any, y: Any, kept: Any, ax: Any) -> Any:
    """Draws the rows that are open at one end, and returns the others."""
    for end, marker, label in ((HIGH, "^", "at least"), (LOW, "v", "at most")):
        is_open = kept & np.isinf(remove_padding(fit, fit._factor().rows.extra[end]))
        if is_open.any():
            shown = np.flatnonzero(is_open)[:: 1 + is_open.sum() // MOST_POINTS]
            ax.plot(along[shown], y[shown], marker, color=DATA, fillstyle="none", label=label)
        kept = kept & ~is_open
    return kept
