"""The point of a curve that is nearest a row, and the derivatives of the distance to it.

Newton's method finds a foot downhill from the row's own x. Any nearer one lies within that
distance of the row. If the curve bends there, it is probed closely and the descent starts again.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxlik.control import once, select, when
from jaxlik.linalg import epsilon, solve, solving_root
from jaxlik.models.base import Predictor

FOOT_STEPS = 60  # a smooth curve needs about four; at a corner the step is cut until it is nothing
# For a bend, rows share the probes. If there is one, each row has the most, for a nearer foot.
BLOCK_PROBES, FEWEST_PROBES, MOST_PROBES = 4096, 3, 256
UNEVEN = 5.0  # a bend changes the squared distance's rise so many times; a second foot, its sign
FAR = 12.0  # times the mean distance: such a row may have missed a narrow feature
BENEFIT = 0.95  # of the doubt, for a steep flank that lies between two probes
HALVINGS = 24


class Row(NamedTuple):
    """One row and the curve. A move of its x is in the stretched units."""

    curve: Predictor
    values: list[Any]
    x: Any
    y: Array
    stretch: Array  # x_sigma / sigma, for each scalar of x

    def gap(self, move: Array) -> Array:
        """How far y is above the curve at the moved x."""
        flat, rebuilt = ravel_pytree(jax.tree.map(lambda leaf: leaf[None], self.x))
        height = self.curve(self.values, rebuilt(flat + self.stretch * move))[0]
        return self.y - height.astype(self.y.dtype)

    def tangent(self, move: Array) -> tuple[Array, Array]:
        """The gap and its slope."""
        slope, gap = jax.jacfwd(lambda move: (self.gap(move),) * 2, has_aux=True)(move)
        return gap, _finite(slope)

    def pull(self, move: Array) -> Array:
        """The gradient of half the squared distance."""
        gap, slope = self.tangent(move)
        return move + gap * slope

    def newton(self, move: Array, pull: Array | None = None) -> tuple[Array, Array, Array, Array]:
        """The step against a pull, by default its own; whether it is Newton's; and the tangent."""

        def with_tangent(move: Array) -> Any:
            tangent = self.tangent(move)
            return tangent[1], tangent

        bend, (gap, slope) = jax.jacfwd(with_tangent, has_aux=True)(move)
        pull = move + gap * slope if pull is None else pull
        if len(move) == 1:
            plain = 1 + slope**2
            whole = plain + _finite(gap * bend[0])
            return -pull / jnp.where(whole > 0, whole, plain), whole[0] > 0, gap, slope
        plain = jnp.eye(len(move), dtype=move.dtype) + slope[:, None] * slope[None, :]
        whole = plain + _finite(gap * bend)
        is_convex = jnp.all(solving_root(whole)[1] > 0)
        root, _ = solving_root(jnp.where(is_convex, whole, plain))
        return -solve(root, pull), is_convex, gap, slope


def _finite(derivative: Array) -> Array:
    """A slope may be infinite where x is exact, or where the curve ends."""
    return jnp.where(jnp.isfinite(derivative), derivative, 0)


_BY_ROW = Row(None, None, 0, 0, 0)  # type: ignore[arg-type]


class Foot(NamedTuple):
    move: Array
    is_smooth: Array  # 1, unless it is a corner or an end of the curve


class _Trial(NamedTuple):
    move: Array
    gap: Array
    slope: Array
    step: Array
    stride: Array  # the share of the step to try
    is_found: Array

    @property
    def square(self) -> Array:
        return self.gap**2 + jnp.sum(self.move**2, axis=-1)


def _downhill(row: Row, start: Array) -> _Trial:
    close = epsilon(start) ** 0.5

    def advance(state: tuple[_Trial, Array]) -> tuple[_Trial, Array]:
        best, steps = state
        move = best.move + best.stride * best.step
        step, is_convex, gap, slope = row.newton(move)
        square, pull = gap**2 + jnp.sum(move**2), move + gap * slope
        # Where the curve is straight a whole step is exact, whatever rounding makes of the gain.
        is_straight = jnp.sum(jnp.abs(slope - best.slope)) <= close * jnp.sum(jnp.abs(slope))
        is_exact = is_straight & (best.stride == 1)
        is_found = is_exact | (-jnp.sum(step * pull) <= close * square)
        trial = _Trial(move, gap, slope, step, jnp.where(is_convex, 1, 2 * best.stride), is_found)
        is_better = once((square < best.square) | (is_exact & jnp.isfinite(square)))
        return select(is_better, trial, best._replace(stride=best.stride / 4)), steps + 1

    def unfinished(state: tuple[_Trial, Array]) -> Array:
        return ~state[0].is_found & (state[0].stride > close) & (state[1] < FOOT_STEPS)

    zeros, is_idle = jnp.zeros_like(start), jnp.isnan(start[0])
    worst = _Trial(start, zeros[0] + np.inf, zeros, zeros, zeros[0] + 0.5, is_idle)
    return jax.lax.while_loop(unfinished, advance, (worst, jnp.asarray(0)))[0]


def _probe(row: Row, index: Array) -> Array:
    """A sequence that fills the unit ball evenly, however soon it is cut off."""
    size = len(row.stretch)
    primes = (n for n in itertools.count(2) if all(n % k for k in range(2, n)))
    cube = 0.05 + index * np.sqrt(np.fromiter(primes, row.stretch.dtype, size))
    cube = (2 * (cube - jnp.floor(cube)) - 1).astype(row.stretch.dtype)
    if size == 1:
        return cube
    cube = jnp.where(row.stretch > 0, cube, 0)
    return cube * _finite(jnp.abs(cube).max() / jnp.linalg.norm(cube))


def _strays(count: int, row: Row, foot: _Trial) -> Array:
    """Whether the curve leaves its tangent within reach of the row."""
    least, reach = once((foot.square, jnp.sqrt(foot.square)))

    def probe(index: Array, worst: Array) -> Array:
        move = reach * _probe(row, index)
        shift = move - foot.move
        rise = jnp.sum(shift**2) + jnp.sum(foot.slope * shift) ** 2  # if the curve were straight
        found = row.gap(move) ** 2 + jnp.sum(move**2) - least
        stray = jnp.maximum(rise / UNEVEN - found, found / UNEVEN - rise)
        return jnp.maximum(worst, stray - least / 256)

    return ~(jax.lax.fori_loop(0, count, probe, 0 * least) <= 0) & jnp.isfinite(least)


def _candidate(count: int, row: Row, foot: _Trial) -> Array:
    """A move to where the curve seems nearer than at this foot; NaN if there is none."""
    least, side = foot.square, jnp.sign(row.gap(0 * foot.move))
    reach = once(jnp.sqrt(least / BENEFIT))

    def at(index: Array) -> Array:
        unit = _probe(row, index)  # more often near the row, where a narrow feature counts most
        return reach * unit * jnp.sum(unit**2) ** 0.25

    def probe(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        move = at(index)
        gap, square = side * row.gap(move), jnp.sum(move**2)
        # Where the gap has changed sign, the curve passed the row's height on the way.
        passed = jnp.where(jnp.sum(move * foot.move) < 0, BENEFIT, 1) * square
        square = once(jnp.where(gap < 0, passed, square + gap**2))
        return select(square < best[0], (square, index), best)

    def halve(index: Array, move: Array) -> Array:
        """Back to where it passed."""
        nearer = move - farthest * jnp.exp2(-1 - index.astype(move.dtype))
        return jnp.where(side * row.gap(nearer) < 0, nearer, move)

    none = (1 - epsilon(least) ** 0.4) * least, jnp.asarray(-1)
    _, index = jax.lax.fori_loop(0, count, probe, none)
    farthest = jnp.where(index < 0, np.nan, at(index))
    return jax.lax.fori_loop(0, HALVINGS, halve, farthest)


@partial(jax.jit, static_argnums=1)
def _nearest(rows: Row, is_flat: bool) -> Foot:
    def of_rows(function: Callable[[Row, Any], Any], given: Any) -> Any:
        return jax.vmap(function, (_BY_ROW, 0))(rows, given)

    def downhill(start: Array) -> tuple[_Trial, Foot]:
        found = of_rows(_downhill, start)
        move = found.move + jnp.where(found.is_found[:, None], found.step, 0)
        return found, Foot(move, found.is_found.astype(move.dtype))

    def again(state: tuple[Foot, Array, Array]) -> tuple[Foot, Array, Array]:
        best, least, start = state
        found, foot = downhill(start)
        is_better, reach = found.square < least, jnp.sqrt(_finite(found.square))
        # A bend that one row meets may lie between another's probes, so all search or none.
        is_bent = of_rows(partial(_strays, few), found) | (reach > FAR * reach.mean())
        start = when(
            jnp.any(is_better & (is_bent | jnp.isfinite(least))),
            lambda _: of_rows(partial(_candidate, MOST_PROBES * many), found),
            jnp.full_like(start, np.nan),
        )
        return jax.vmap(select)(
            is_better, (foot, found.square, start), (best, least, jnp.full_like(start, np.nan))
        )

    zeros, many = jnp.zeros_like(rows.stretch), min(rows.stretch.shape[1], 4)
    few = many * int(np.clip(BLOCK_PROBES // len(zeros), FEWEST_PROBES, MOST_PROBES))
    if is_flat:
        return downhill(zeros)[1]
    state = Foot(zeros, zeros[:, 0]), zeros[:, 0] + np.inf, zeros
    return jax.lax.while_loop(lambda state: ~jnp.isnan(state[2]).all(), again, state)[0]


def distances(rows: Row, is_flat: bool) -> Array:
    """Of rows on axis 0; positive above the curve. On a flat one each has only one foot."""
    feet = _nearest(jax.lax.stop_gradient(rows), is_flat)
    return jax.vmap(_distance, (_BY_ROW, 0))(rows, feet)


@jax.custom_jvp
def _following(row: Row, foot: Foot) -> Array:
    return foot.move


@partial(_following.defjvp, symbolic_zeros=True)
def _foot_change(given: tuple[Row, Foot], changes: Any) -> tuple[Array, Array]:
    """The foot moves so that the pull on it stays zero."""
    (row, foot), move = given, _following(*given)
    step, *_ = row.newton(move, _change(lambda row: row.pull(move), row, changes[0]))
    return move, foot.is_smooth * step


def _placed(row: Row, foot: Foot) -> tuple[Array, Array, Array]:
    """The move to the foot, and the direction from there to the row, as its y and x parts."""
    move = _following(row, foot)
    gap, slope = row.tangent(move)
    tilt = jnp.where(foot.is_smooth, -slope, move / jnp.where(gap == 0, 1, gap))
    cosine = 1 / jnp.sqrt(1 + jnp.sum(tilt**2))
    return move, cosine, cosine * tilt


@jax.custom_jvp
def _distance(row: Row, foot: Foot) -> Array:
    move, up, along = _placed(row, foot)
    return up * row.gap(move) + jnp.sum(along * move)


@partial(_distance.defjvp, symbolic_zeros=True)
def _distance_change(given: tuple[Row, Foot], changes: Any) -> tuple[Array, Array]:
    """The distance is least at the foot, so to first order the foot may stay where it is."""
    move, up, _ = _placed(*given)
    return _distance(*given), up * _change(lambda row: row.gap(move), given[0], changes[0])


def _change(function: Callable[[Row], Array], row: Row, change: Row) -> Array:
    """A derivative in only those leaves that do change: in the others it may not be finite."""
    leaves, tree = jax.tree.flatten(row)
    moved = {k: c for k, c in enumerate(jax.tree.leaves(change)) if not isinstance(c, SymbolicZero)}

    def of_moved(own: dict[int, Array]) -> Array:
        return function(
            jax.tree.unflatten(tree, [own.get(k, leaf) for k, leaf in enumerate(leaves)])
        )

    return jax.jvp(of_moved, ({k: leaves[k] for k in moved},), (moved,))[1]
