"""The exact minimum of a sum of kinks over more rows than one solve should hold.

After Portnoy and Koenker (1997). Near the minimum most rows are sure of their sign, and so cost
a linear term: they are folded into the gradient, and the rest are solved exactly. If no folded
row changes its sign, that is the minimum over all rows. Newton's steps, or else a solved
subsample, come near enough first; they bear on the time taken, never on the result.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import compiled, fetched
from jaxlik.linalg import epsilon, matmul
from jaxlik.rows import Block, Stream, padded_length, spread
from jaxlik.solvers import pinball
from jaxlik.solvers.edges import Kinks, row_sums, scatter
from jaxlik.solvers.pinball import Optimum

SAMPLE = 4096  # rows that estimate the curvature, and the fewest that are solved
ROWS_PER_PARAMETER = 64  # the same, for many parameters
PIECE = 1 << 20  # rows, which bounds the temporaries
GROWTH = 4  # between the sizes that are solved: each takes a compilation
WINDOW = 0.6  # the curvature's window, as a share of the rows in the thinner tail
NUDGE = 0.75  # power of epsilon: ranks tied rows, being well above their rounding errors
RIDGE = 1e-10  # below this share of the sample's scatter, a direction counts as unseen


class _Survey(NamedTuple):
    """All rows, seen from one step."""

    step: np.ndarray
    tangent: np.ndarray  # (p + 1,) as `_tangent` gives it
    margin: np.ndarray  # (n,) signed and `_coded`: no shorter move changes the row's sign
    ahead: np.ndarray  # the best guess at the minimum

    @property
    def slope(self) -> np.ndarray:
        return self.tangent[:-1]


class _Sides(NamedTuple):
    """What a survey tells a solve about its rows."""

    positions: Any
    positive: Any
    tangent: Any  # of all rows, these included
    typical: Any  # the size of a residual
    folded: Any


def minimize(
    kernel: Callable[..., Kinks],
    stream: Stream,
    args: tuple[Any, ...],
    gradient: Any = None,
    curvature: Any = None,
    low: Any = None,
    high: Any = None,
) -> Optimum:
    """`pinball.minimize` for the rows of a stream, which `kernel(block, *args)` turns into kinks.

    The kernel is compiled by identity, and weighs its rows by the block's count.
    """
    problem = _Problem(kernel, stream, args, gradient, curvature, low, high)
    here, doubtful = problem.approach(np.zeros(len(problem.gradient), problem.dtype))
    if not np.isfinite(here.tangent.sum() + problem.gradient.sum()):
        failure = here.step, problem.dtype.type(np.nan), False, False, np.int32(0)
        return Optimum(*map(jnp.asarray, failure))
    if doubtful > problem.fewest:
        step, expected = problem.subsampled(here)
        del here  # a survey is as long as the data, so no more than two are ever held
        here, doubtful = problem.approach(step)
        doubtful = min(doubtful, expected)

    size, repaired = problem.capacity(doubtful), False
    while True:
        kept, reach = _nearest(here.margin, size)
        found, nudged = problem.solve(here, kept, size, folded=True)
        if size >= len(stream) or (found.converged and problem.length(nudged - here.step) < reach):
            return found
        if found.converged:
            there = problem.survey(nudged)
            crossed = _count(_differ, here.margin, there.margin)
            crossed -= _count(_differ, here.margin[kept], there.margin[kept])
            if not crossed:
                return found
            if not repaired and crossed < size / GROWTH:
                here, repaired = there, True
                continue
            del there
        size, repaired = problem.capacity(size + 1), False


def _count(holds: Callable[..., np.ndarray], *margins: np.ndarray) -> int:
    starts = range(0, len(margins[0]), PIECE)
    return sum(
        int(np.count_nonzero(holds(*(m[at : at + PIECE] for m in margins)))) for at in starts
    )


def _differ(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return (one > 0) != (other > 0)


def _nearest(margin: np.ndarray, size: int) -> tuple[np.ndarray, float]:
    """At most `size` rows with the least margins, and the least margin of the others."""
    if size >= len(margin):
        return np.arange(len(margin)), np.inf
    starts = range(0, len(margin), PIECE)
    counts = sum(np.bincount(np.abs(margin[at : at + PIECE]), minlength=1 << 15) for at in starts)
    code = int(np.searchsorted(np.cumsum(counts), size, side="right"))
    kept = [at + np.flatnonzero(np.abs(margin[at : at + PIECE]) < code) for at in starts]
    return np.concatenate(kept), float(np.int32(max(code - 1, 0) << 16).view(np.float32))


def _coded(margin: Any) -> Any:
    """In 16 bits, since every row has one: the top half of a float32, with order and sign kept."""
    size = (abs(margin).astype(np.float32).view(np.int32) >> 16).clip(0, (1 << 15) - 2)
    return ((margin > 0) * (2 * size + 1) - size).astype(np.int16)


class _Problem:
    """The arguments of `minimize`, and what a sample of the rows says about them."""

    def __init__(
        self,
        kernel: Callable[..., Kinks],
        stream: Stream,
        args: tuple[Any, ...],
        gradient: Any,
        curvature: Any,
        low: Any,
        high: Any,
    ) -> None:
        self.kernel, self.stream, self.args = kernel, stream, jax.device_put(args)
        sample = self._sampled(SAMPLE)
        size, self.dtype = len(sample.design), sample.residual.dtype
        self.fewest = SAMPLE
        while self.fewest < ROWS_PER_PARAMETER * size:
            self.fewest *= 2
        sample = sample if self.fewest == SAMPLE else self._sampled(self.fewest)
        self.gradient, self.curvature, self.low, self.high = jax.tree.map(
            lambda given: np.asarray(given, self.dtype),
            (np.zeros(size) if gradient is None else gradient, curvature, low, high),
        )
        # A row that is not finite is left for the first survey to report.
        usable = np.isfinite(np.asarray(sample.design.sum(axis=0) + sum(sample[1:])))
        usable &= sample.above + sample.below > 0
        share = len(stream) / len(usable)
        self.design, self.residual, above, below = (
            np.asarray(part if usable.all() else part[..., usable], float) for part in sample
        )
        self.weight = share * (above + below)
        self.tail = min(above.sum(), below.sum()) / (above + below).sum() if usable.any() else 0
        self.typical = self.dtype.type(_quantile(np.abs(self.residual), 0.5))

        # Moves are measured by the sample's scatter. Rows in a direction that it has not seen
        # then have next to no margin, and are kept.
        self.scatter = (self.design * self.weight) @ self.design.T
        units = np.sqrt(self.scatter.diagonal()) + np.finfo(self.dtype).tiny ** 0.25
        ridge = max(RIDGE, epsilon(sample.residual)) * np.eye(size)
        lower = np.linalg.cholesky(self.scatter / np.outer(units, units) + ridge)
        self.root = lower.T * units
        self.whitener = (np.linalg.inv(lower) / units).astype(self.dtype)

    def _sampled(self, size: int) -> Kinks:
        rows = self.stream.take(spread(len(self.stream), min(size, len(self.stream))))
        return fetched(_kinks(self.kernel, rows, self.args))

    def length(self, move: np.ndarray) -> float:
        return float(np.linalg.norm(self.root @ move))

    def capacity(self, rows: float) -> int:
        size = self.fewest
        while size < rows:
            size *= GROWTH
        return min(size, padded_length(len(self.stream)))

    def survey(self, step: np.ndarray) -> _Survey:
        margin = np.empty(len(self.stream), np.int16)
        shared = self.args, step, self.whitener, self.typical

        def piece(window: Block, offset: int, first: int, last: int) -> np.ndarray:
            limits = np.array([offset, first, last])
            sums, margins = _survey(self.kernel, self.stream.tile, window, limits, *shared)
            margin[offset + first : offset + last] = np.asarray(margins)[first:last]
            return np.asarray(sums, float)

        return _Survey(step, np.sum(list(self.stream.map(piece)), axis=0), margin, step)

    def approach(self, start: np.ndarray) -> tuple[_Survey, int]:
        """Newton's steps while they pay, and how many rows the next would put in doubt."""
        here = self.survey(start)
        if not np.isfinite(here.tangent.sum() + self.gradient.sum()):
            return here, len(self.stream)
        hessian = self._smoothed_hessian(here.step)
        here, doubtful = self._newton(here, hessian)
        while doubtful > self.fewest:
            there = self.survey(here.ahead)
            move, change = there.step - here.step, there.slope - here.slope
            expected = hessian @ move
            if move @ change > 0 and move @ expected > 0:
                hessian = hessian * (move @ change) / (move @ expected)
            there, left = self._newton(there, hessian)
            if left > max(doubtful / 2, self.fewest):
                break
            here, doubtful = there, left
        return here, doubtful

    def _smoothed_hessian(self, step: np.ndarray) -> np.ndarray:
        """The scatter of the rows near their kinks, with a tenth from all rows to steady it."""
        distance = np.abs(self.residual - step @ self.design)
        share = max(WINDOW * self.tail, 0.01)
        width = _quantile(distance, share)
        if width <= np.finfo(self.dtype).tiny ** 0.25:
            return 0 * self.scatter
        near = np.flatnonzero(distance <= width)
        design = self.design[:, near]
        local = (design * self.weight[near]) @ design.T
        return (0.9 * local + 0.1 * share * self.scatter) / (2 * width)

    def _newton(self, here: _Survey, hessian: np.ndarray) -> tuple[_Survey, int]:
        if not hessian.any():
            return here, len(self.stream)
        slope = here.slope + self.gradient
        if self.curvature is not None:
            slope, hessian = slope + self.curvature @ here.step, hessian + self.curvature
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        free = np.where(slope > 0, here.step > low, here.step < high) & (hessian.diagonal() > 0)
        scale = free / np.sqrt(np.where(free, hessian.diagonal(), 1))
        move = scale * np.linalg.lstsq(hessian * np.outer(scale, scale), -scale * slope, RIDGE)[0]
        # In many dimensions no row points along the move: four deviations cover them all.
        reach = _coded(np.float64(min(self.length(move) * min(1, 4 / np.sqrt(len(move))), 1e38)))
        doubtful = _count(lambda margin: np.abs(margin) < reach, here.margin)
        return here._replace(
            ahead=np.clip(here.step + move, low, high).astype(self.dtype)
        ), doubtful

    def subsampled(self, here: _Survey) -> tuple[np.ndarray, int]:
        """A subsample's minimum, and how many rows its error puts in doubt."""
        length, spreading = len(self.stream), np.sqrt(len(here.step))
        # Portnoy and Koenker's size, which balances this solve against the next.
        size = self.capacity((length * spreading) ** (2 / 3) / 2)
        found, nudged = self.solve(here, spread(length, min(size, length)), size, folded=False)
        doubtful = 5 * length * spreading * np.sqrt(self.tail * (1 - self.tail) / size)
        return nudged if found.converged else here.step, int(doubtful)

    def solve(
        self, here: _Survey, kept: np.ndarray, size: int, folded: bool
    ) -> tuple[Optimum, np.ndarray]:
        """Solve the kept rows. The others are `folded` on their sides `here`, or else sampled."""
        positions = np.pad(kept, (0, size - len(kept)))
        count = (np.arange(size) < len(kept)) * (1 if folded else len(self.stream) / len(kept))
        rows = self.stream.take(positions)
        rows = replace(rows, count=rows.weigh(count.astype(self.dtype)))
        tangent = here.tangent.astype(self.dtype)
        sides = _Sides(positions, here.margin[positions] > 0, tangent, self.typical, folded)
        terms = self.gradient, self.curvature, self.low, self.high, here.ahead
        found, nudged = _solve(self.kernel, rows, self.args, sides, terms)
        return found, np.asarray(nudged)


def _quantile(values: np.ndarray, share: float) -> float:
    rank = int(share * len(values))
    return np.partition(values, rank)[rank] if len(values) else 0.0


def _tangent(kinks: Kinks, positive: Array) -> Array:
    """Rows taken to lie on given sides cost a linear term: its slope, then its saving at zero."""
    design, residual, above, below = kinks
    slope = jnp.where(positive, -above, below)
    crossed = jnp.where(positive == (residual > 0), 0, above + below)
    return jnp.append(row_sums(design, slope), matmul(crossed, jnp.abs(residual)))


def _nudge(residual: Array, positions: Array, typical: Array) -> Array:
    """Spreads tied rows apart, so that most of them too have a side to be folded on."""
    size = epsilon(residual) ** NUDGE * (jnp.abs(residual) + typical)
    size += np.finfo(residual.dtype).tiny ** 0.5
    return size * scatter(positions, residual.dtype)


@partial(compiled, static_argnums=0)
def _kinks(kernel: Callable[..., Kinks], rows: Block, args: Any) -> Kinks:
    return kernel(rows, *args)


@partial(compiled, static_argnums=(0, 1), kind="short sums")
def _survey(
    kernel: Callable[..., Kinks],
    tile: int,
    window: Block,
    limits: Array,
    args: Any,
    step: Array,
    whitener: Array,
    typical: Array,
) -> tuple[Array, Array]:
    """The tangent and the margins of a window's own rows."""
    (offset, first, last), tiny = limits, np.finfo(step.dtype).tiny

    def add(index: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        kinks = kernel(window.piece(index * tile, tile, first, last), *args)
        position = index * tile + jnp.arange(tile)
        products = matmul(jnp.concatenate([step[None, :], whitener]), kinks.design)
        moved = kinks.residual + _nudge(kinks.residual, offset + position, typical) - products[0]
        # By Cauchy and Schwarz, a move shifts a row by at most its length times the leverage.
        leverage = jnp.sqrt(matmul(jnp.ones_like(step), products[1:] ** 2))
        margin = jnp.where(kinks.above + kinks.below > 0, moved, jnp.inf) / (leverage + tiny)
        tangent = _tangent(kinks, margin > 0)
        margins = jax.lax.dynamic_update_slice(so_far[1], _coded(margin), (index * tile,))
        return so_far[0] + tangent, margins

    zeros = jnp.zeros(len(step) + 1, step.dtype), jnp.zeros(len(window), np.int16)
    return jax.lax.fori_loop(first // tile, (last + tile - 1) // tile, add, zeros)


@partial(compiled, static_argnums=0, kind="short sums")
def _solve(
    kernel: Callable[..., Kinks],
    rows: Block,
    args: Any,
    sides: _Sides,
    terms: tuple[Array, Array | None, Array | None, Array | None, Array],
) -> tuple[Optimum, Array]:
    """`terms` are the arguments of `pinball.solve`, from the gradient to the start."""
    kinks = kernel(rows, *args)
    others = jnp.where(sides.folded, sides.tangent - _tangent(kinks, sides.positive), 0)
    nudge = _nudge(kinks.residual, sides.positions, sides.typical)
    found, nudged = pinball.solve(kinks, terms[0] + others[:-1], *terms[1:], nudge)
    return found._replace(gain=found.gain + others[-1]), nudged
