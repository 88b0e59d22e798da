"""A curve with its bands, which are sampled again when the view zooms in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxlik.plot.drawing import MODEL
from jaxlik.plot.sampling import SEED_COUNT, Values, find_least_magnitude, select_extremes
from jaxlik.status import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VIEW_SEGMENT_COUNT = 200  # a view is sampled again if a segment is wider than 1 / this of it

# From seeds to rising x over their range, and at each the curve and both ends of every band.
type Sampler = Callable[[Values], tuple[Values, Values]]


class BandStyle(NamedTuple):
    label: str
    alpha: float


class CurveArtists:
    """One line and its bands. `y` always holds the line, and then each band's two ends."""

    def __init__(
        self, ax: Axes, x: Values, y: Values, styles: Sequence[BandStyle], least_magnitude: float
    ) -> None:
        """Points nearer to 0 than `least_magnitude` do not widen a logarithmic axis."""
        sets_limits = (x == 0) | (np.abs(x) >= least_magnitude)
        first_x, first_y = x[sets_limits], y[:, sets_limits]
        (self.line,) = ax.plot(first_x, first_y[0], color=MODEL, label="fit", zorder=3)
        self.bands = [
            ax.fill_between(
                first_x, low, high, label=label, alpha=alpha, color=MODEL, linewidth=0, zorder=1.5
            )
            for (label, alpha), low, high in zip(styles, first_y[1::2], first_y[2::2], strict=False)
        ]
        self.set_data(x, y)

    def set_data(self, x: Values, y: Values) -> None:
        self.line.set_data(x, y[0])
        for band, low, high in zip(self.bands, y[1::2], y[2::2], strict=True):
            band.set_data(x, low, high)


def draw_sampled_curve(
    ax: Axes, sample: Sampler, row_x: Values, row_y: Values, styles: Sequence[BandStyle] = ()
) -> None:
    """Over the range of the data's `row_x`, at which the curve has the values `row_y`."""
    order = np.argsort(row_x)
    row_x, row_y = row_x[order], row_y[order]

    def sample_between(low: float, high: float) -> tuple[Values, Values]:
        rows = slice(*np.searchsorted(row_x, [low, high]))
        return sample(np.append(row_x[rows][select_extremes(row_y[rows], SEED_COUNT)], [low, high]))

    x, y = sample_between(row_x[0], row_x[-1])
    artists = CurveArtists(ax, x, y, styles, find_least_magnitude(row_x))

    def resample_view(ax: Axes) -> None:
        view_low, view_high = sorted(ax.get_xlim())
        width = view_high - view_low
        gaps = np.diff(np.clip(artists.line.get_xdata(), view_low, view_high))
        if gaps.max(initial=0) <= width / VIEW_SEGMENT_COUNT:
            return
        # With a margin, so that panning does not sample at every step.
        low, high = max(view_low - width / 4, x[0]), min(view_high + width / 4, x[-1])
        with contextlib.suppress(InputError):  # the model has changed: the first curve stays
            new_x, new_y = sample_between(low, high)
            before, after = x < low, x > high
            artists.set_data(
                np.concatenate([x[before], new_x, x[after]]),
                np.concatenate([y[:, before], new_y, y[:, after]], axis=1),
            )

    # matplotlib leaves such callbacks out of a pickle, so a figure never holds the fit there.
    ax.callbacks.connect("xlim_changed", resample_view)
