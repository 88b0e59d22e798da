"""A histogram of the sample, under the fitted density."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from jaxlik.factor import HIGH, LOW
from jaxlik.plot.curves import draw_sampled_curve
from jaxlik.plot.drawing import MODEL, legend, set_labels
from jaxlik.plot.rows import Abscissa, read_counts, read_y, remove_padding
from jaxlik.plot.sampling import (
    SEED_COUNT,
    Values,
    evaluate_in_chunks,
    make_grid,
    sample_curves,
    select_extremes,
)
from jaxlik.result import Fit
from jaxlik.status import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BIN_LIMIT = 100


def draw_noise(fit: Fit, title: str, ax: Axes) -> None:
    """The distribution that a `Constant` fits to y."""
    factor, predictive = fit._factor(), fit.predictive()
    y, counts, support = read_y(fit), read_counts(fit), factor.form.support
    kept, label = np.isfinite(y) & (counts > 0), "data"
    shares = counts / counts[kept].sum()
    has_point_mass = support.zero and not support.integer
    if has_point_mass:  # which has no height on an axis of densities
        label = f"data, without the {shares[kept & (y == 0)].sum():.0%} at 0"
        kept &= y != 0
    edges, is_censored = _choose_edges(y[kept], support.integer), np.zeros(len(y), bool)
    if LOW in factor.rows.extra:
        low, high = (remove_padding(fit, factor.rows.extra[end]) for end in (LOW, HIGH))
        is_censored = kept & (low != high)
    exact = kept & ~is_censored
    heights = _draw_histogram(ax, y[exact], shares[exact], edges, label)
    if is_censored.any():
        below = np.ceil(low) - 1 if support.integer else low
        intervals = predictive.cdf(below[is_censored]), predictive.cdf(high[is_censored])
        spread = _spread_over_bins(predictive.cdf(edges), *intervals, shares[is_censored])
        label = "censored rows, spread by the fit"
        top = heights + spread / np.diff(edges)
        ax.stairs(top, edges, baseline=heights, fill=True, color="0.9", label=label)

    def compute_density(grid: Values) -> Values:
        density = np.exp(predictive.log_prob(grid))
        return np.where(grid == 0, np.nan, density) if has_point_mass else density

    _draw_density(ax, compute_density, y[kept], support.integer)
    _label_axes(ax, title, support.integer)


def draw_likelihood(fit: Fit, x: Abscissa | None, ax: Axes) -> None:
    """The density of a `Likelihood` of one column."""
    if x is None or fit._factor().predictors[0].is_summed:
        raise InputError(
            "A Likelihood can be drawn only if x is one column, and it returns one value per row. "
            "Try jl.plot.profile."
        )
    counts = read_counts(fit)
    kept = np.isfinite(x.values) & (counts > 0)
    values, total_count = x.values[kept], counts[kept].sum()
    is_count = bool(np.all(values == values.round()))  # a mass function has no values between
    is_extended = fit._source().bindings[0].total is not None  # type: ignore[attr-defined]

    def compute_density(grid: Values | None) -> Values:
        density = np.exp(np.ravel(fit.predict(None if grid is None else x.as_x(grid))))
        return density / total_count if is_extended else density  # the former is a rate

    _draw_histogram(ax, values, counts[kept] / total_count, _choose_edges(values, is_count), "data")
    if fit._factor().is_rowwise:
        _draw_density(ax, compute_density, values, is_count)
    else:  # a function that mixes its rows means something else on another grid
        order = np.argsort(values)
        density = compute_density(None)[kept][order]
        shown = select_extremes(density, SEED_COUNT)
        ax.plot(values[order][shown], density[shown], color=MODEL, label="fit")
    _label_axes(ax, x.title, is_count)


def _choose_edges(values: Values, is_count: bool) -> Values:
    """Rice's rule; for counts, bins of a whole number of values."""
    bin_count = min(BIN_LIMIT, 2 * math.ceil(len(values) ** (1 / 3)))
    if not is_count:
        return np.histogram_bin_edges(values, bin_count)
    low, high = np.floor(values.min()), np.ceil(values.max())
    step = math.ceil((high - low + 1) / (BIN_LIMIT if high - low < BIN_LIMIT else bin_count))
    return np.arange(low - 0.5, high + step, step)


def _draw_histogram(ax: Axes, values: Values, shares: Values, edges: Values, label: str) -> Values:
    heights = np.histogram(values, edges, weights=shares)[0] / np.diff(edges)
    ax.stairs(heights, edges, fill=True, color="0.75", label=label)
    return heights


def _spread_over_bins(
    edge_cdf: Values, low_cdf: Values, high_cdf: Values, shares: Values
) -> Values:
    """Each bin's expected share of the censored rows, given their intervals."""
    mass = high_cdf - low_cdf
    weights = np.divide(shares, mass, out=np.zeros_like(shares), where=mass > 0)
    return np.diff([weights @ np.clip(cdf, low_cdf, high_cdf) for cdf in edge_cdf])


def _draw_density(
    ax: Axes, compute_density: Callable[[Values], Values], values: Values, is_count: bool
) -> None:
    def compute_curves(grid: Values) -> Values:
        return compute_density(grid)[None]

    if not is_count:  # rows are densest where the density is high, so any of them are good seeds
        draw_sampled_curve(ax, partial(sample_curves, compute_curves), values, values)
        return
    distinct = np.unique(values)
    grid = np.unique(make_grid(distinct[select_extremes(distinct, SEED_COUNT)]).round())
    marker = "o" if len(grid) <= BIN_LIMIT else ""
    ax.plot(grid, *evaluate_in_chunks(compute_curves, grid), marker=marker, c=MODEL, label="fit")


def _label_axes(ax: Axes, title: str, is_count: bool) -> None:
    set_labels(ax, title, "probability" if is_count else "density")
    legend(ax)
