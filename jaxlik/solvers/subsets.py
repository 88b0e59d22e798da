"""A start that resists outliers: models through a few sampled rows, the best of them refined.

The samples are drawn with fixed seeds, so the same call gives the same answer.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import loop, select
from jaxlik.factor import Factor
from jaxlik.linalg import epsilon, sums
from jaxlik.rows import Block

SCORED_ROWS, REFINED_ROWS = 1024, 4096
FEW_SUBSETS, MOST_DRAWS = 128, 8192  # few, for a noise that yields to half the rows anyway
CLEAN_SUBSETS, WORST_INLIER_SHARE = 10, 0.3  # so many are expected to be clean, with so few inliers
FINALISTS = 12
# Maxima crowd once the mean distance from a shape is this share of the cloud's size.
THICK = 0.1
# Half-widths, as shares of the data's size. A thinner structure earns no more than the last, so
# a few rows that agree exactly cannot outweigh many that agree well.
BANDS = 0.5 ** np.arange(13)
WIDEST = 64  # times the least mean distance, where that is less than the size, as on a long strip
MARGIN = 1.5  # rows are trusted this far beyond the best band, which cuts off a noise's tails
# A band holds a structure of its own if one this much thinner gains this much, per row and in all.
# Gaussian noise alone gains up to 0.17.
THINNER, NESTED_GAIN, NESTED_EVIDENCE = 4, 0.2, 12


class _Deviations(NamedTuple):
    """Judges by Laplace's or a quantile's own loss."""

    costs: tuple[float, float]
    rounds: int = 16  # its maxima lie close together, and reweighting nears one slowly
    draws: int = 12  # in a thick cloud

    def score(self, residual: Array, rows: Block) -> tuple[Array, Array]:
        loss = _mean(jnp.maximum(self.costs[0] * residual, -self.costs[1] * residual), rows)
        return -loss, loss

    def weights(self, residual: Array, loss: Array) -> Array:
        cost = jnp.where(residual > 0, *self.costs).astype(residual.dtype)
        return cost / jnp.fmax(300 * jnp.abs(residual) / loss, 1)


class _Clipped(NamedTuple):
    """Judges by the mean distance with far rows clipped, as any heavy-tailed noise would."""

    size: Array
    rounds: int = 4
    draws: int = 1

    def score(self, residual: Array, rows: Block) -> tuple[Array, Array]:
        def clip(_: Any, typical: Array) -> Array:
            return _mean(jnp.minimum(jnp.abs(residual), 2 * typical), rows)

        typical = jax.lax.fori_loop(0, 8, clip, self.size)
        return -typical, 6 * typical

    def weights(self, residual: Array, reach: Array) -> Array:
        return _within(residual, reach)


class _Mixture(NamedTuple):
    """Judges by the log-likelihood per row of the best flat band on a flat background."""

    bands: Array
    chances: Array  # of a background row to lie in each band; 1 for a band that is ruled out
    needed: int
    rounds: int = 4

    def score(self, residual: Array, rows: Block) -> tuple[Array, Array]:
        counts = sums([jnp.where(jnp.abs(residual) <= band, rows.count, 0) for band in self.bands])
        # The rows that a model can be drawn through say nothing for it.
        share = jnp.clip((counts - self.needed) / (rows.counted() - self.needed), 0, 1 - 1e-6)
        merit = share * jnp.log(share / self.chances)
        merit += (1 - share) * jnp.log((1 - share) / (1 - self.chances))
        merit = jnp.where((share > self.chances) & (counts > 2 * self.needed), merit, 0)
        return merit.max(), jnp.where(merit.max() > 0, MARGIN * self.bands[merit.argmax()], np.inf)

    def weights(self, residual: Array, reach: Array) -> Array:
        return _within(residual, reach)


def _within(residual: Array, reach: Array) -> Array:
    return (jnp.abs(residual) <= reach).astype(residual.dtype)


def _mean(values: Array, rows: Block) -> Array:
    return jnp.sum(rows.weigh(values)) / rows.counted()


def _size(data: Array) -> Array:
    """The median distance between two rows that differ."""
    apart = jnp.linalg.norm(data - data[np.random.default_rng(2).permutation(len(data))], axis=1)
    return jnp.nan_to_num(jnp.nanmedian(jnp.where(apart > 0, apart, np.nan)), nan=1)


def _dither(data: Array) -> Array:
    """Noise as wide as the step to which each column was rounded."""
    gaps = jnp.diff(jnp.sort(data[:SCORED_ROWS], axis=0), axis=0)
    step = jnp.nan_to_num(jnp.min(gaps, axis=0, where=gaps > 0, initial=np.inf), posinf=0)
    return step[None, :] * np.random.default_rng(3).uniform(-0.5, 0.5, data.shape).astype(
        data.dtype
    )


class _Search:
    """Models through sampled rows, and the rows that they are judged on."""

    def __init__(self, factor: Factor, rows: Block, given: list[Any], fixed: list[Any]) -> None:
        self.model, self.given, self.fixed = factor.predictors[0], given, fixed
        needed = self.needed = self.model.minimal_rows(rows.x) or 1
        sample = rows.thinned(REFINED_ROWS)
        sample = replace(sample, count=sample.weigh(jnp.ones_like(sample.y)))
        sample = sample.take(np.random.default_rng(4).permutation(len(sample)))
        data = sample.x if self.model.is_shape else sample.y[:, None]
        self.size = _size(data[sample.at_shares(np.linspace(0, 1, 256, endpoint=False))])
        eps = epsilon(data)
        self.rounding = eps**0.6 * self.size + 8 * eps * jnp.abs(data).max(axis=1).min()
        subsets: float = FEW_SUBSETS
        if factor.form.has_background:
            sample = replace(sample, extra=sample.extra | {"dither": _dither(data)})
            subsets = CLEAN_SUBSETS / WORST_INLIER_SHARE ** min(needed, 20)
        self.sample, subsets = sample, max(int(min(subsets, MOST_DRAWS / needed)), FINALISTS)
        self.first = self.drawn(rows, np.random.default_rng(1).random((subsets, needed)))

    def drawn(self, rows: Block, shares: Any) -> tuple[Any, Array]:
        """The models through the rows at these shares, and their residuals."""

        def through(subset: Array) -> Any:
            candidate = self.fitted(rows.take(subset), jnp.ones(self.needed, rows.y.dtype))
            return candidate, self.residuals(candidate, self.sample.take(slice(SCORED_ROWS)))

        return jax.vmap(through)(rows.at_shares(shares))

    def fitted(self, rows: Block, weights: Array) -> Any:
        through, values = self.model.estimate(self.given, rows.x, rows.y, weights)
        pairs = zip(values, self.fixed, strict=True)
        return through.chart, [own if fixed is None else fixed for own, fixed in pairs]

    def residuals(self, candidate: Any, rows: Block) -> Array:
        chart, values = candidate
        model = self.model if chart is None else replace(self.model, chart=chart)  # type: ignore[type-var]
        found = rows.y - model(values, rows.x)
        if (dither := rows.extra.get("dither")) is not None:
            # Rounded data lie in exact layers, each of which would pass for a perfect fit.
            is_layer = jnp.sum(rows.weigh(jnp.abs(found) <= self.rounding)) > self.needed + 1
            blurred = -model(values, rows.x + dither) if model.is_shape else found + dither[:, 0]
            found = jnp.where(is_layer, blurred, found)
        return jnp.where(jnp.isnan(found), np.inf, found / rows.extra["unit"])

    def scores(self, judge: Any, count: Array, drawn: Any) -> tuple[Array, Array]:
        rows = replace(self.sample, count=count).take(slice(SCORED_ROWS))
        return jax.vmap(judge.score, (0, None))(drawn[1], rows)

    def winner(self, judge: Any, count: Array, drawn: Any, scores: Any) -> tuple[Any, ...]:
        """The best of the finalists after reweighting, its residuals, and the judge's scale."""
        rows = replace(self.sample, count=count)

        def refined(index: Array, is_plain: Array) -> Any:
            def again(turn: Array, state: Any) -> Any:
                _, residual, _, scale = state
                trust = jnp.where(is_plain & (turn == 0), 1, judge.weights(residual, scale))
                candidate = self.fitted(rows, rows.weigh(trust) / rows.extra["unit"] ** 2)
                residual = self.residuals(candidate, rows)
                return candidate, residual, *judge.score(residual, rows)

            first, merit, scale = jax.tree.map(lambda a: a[index], (drawn[0], *scores))
            start = first, self.residuals(first, rows), merit, scale
            return jax.lax.fori_loop(0, judge.rounds, again, start)

        # One finalist begins as least squares on all the rows, which many parameters need.
        _, finalists = jax.lax.top_k(scores[0], FINALISTS)
        *ends, merits, scales = jax.vmap(refined)(finalists, jnp.arange(FINALISTS) == FINALISTS - 1)
        return jax.tree.map(lambda a: a[jnp.nanargmax(merits)], (*ends, scales))

    def best(self, judge: Any) -> tuple[Any, ...]:
        """The winner. In a thick cloud, of several draws, each partly near the best so far."""
        sample, count = self.sample, self.sample.count
        rng = np.random.default_rng(1)
        shares = rng.random((judge.draws, FEW_SUBSETS, self.needed))
        shares[2::2] *= np.geomspace(0.03, 0.3, FEW_SUBSETS)[None, :, None]

        def again(state: Any) -> Any:
            turn, best, merit = state
            nearest_first = sample.take(jnp.argsort(jnp.abs(best[1])))
            drawn = self.drawn(nearest_first, jnp.asarray(shares, count.dtype)[turn])
            found = self.winner(judge, count, drawn, self.scores(judge, count, drawn))
            own = judge.score(found[1], sample)[0]
            return turn + 1, *select((turn == 0) | (own > merit), (found, own), (best, merit))

        def goes_on(state: Any) -> Array:
            is_thick = _mean(jnp.abs(state[1][1]), sample) > THICK * self.size
            return (state[0] == 0) | (is_thick & (state[0] < judge.draws))

        return loop(goes_on, again, (0, self.none(), self.size))[1]

    def none(self) -> tuple[Any, ...]:
        """Shaped like a winner."""
        zeros = jax.tree.map(lambda a: jnp.zeros_like(a[0]), self.first[0])
        return zeros, 0 * self.sample.count, self.size

    def thinnest(self, width: Array) -> tuple[Any, ...]:
        """The winner against a background of this width; or a thinner structure inside it.

        The background is as wide as the whole cloud, so a slab of clutter, or two planes taken
        as one, can score better than the plane within.
        """
        scored = self.sample.take(slice(SCORED_ROWS))
        least = jnp.nanmin(jax.vmap(_mean, (0, None))(jnp.abs(self.first[1]), scored))
        widest = jnp.fmin(jnp.fmax(WIDEST * least, self.rounding / BANDS[-1].item()), self.size)
        bands, dimensions = widest * BANDS.astype(width.dtype), self.model.dimensions
        judge = _Mixture(bands, (2 * bands / width) ** dimensions, self.needed)

        def deeper(state: Any) -> Any:
            chances, count, scores, *_ = state
            found = self.winner(judge._replace(chances=chances), count, self.first, scores)
            is_sheet = found[2] < self.size / 2  # a mere lump has no inside to keep to
            count = jnp.where(is_sheet, count * judge.weights(*found[1:]), count)
            ratios = MARGIN * bands / jnp.fmin(found[2], MARGIN * width / 2)
            chances = jnp.where(ratios < 1.01 / THINNER, ratios**dimensions, 1)
            scores = self.scores(judge._replace(chances=chances), count, self.first)
            least = jnp.maximum(
                NESTED_GAIN / (2 - is_sheet), NESTED_EVIDENCE / count[:SCORED_ROWS].sum()
            )
            return chances, count, scores, found, state[4] + 1, scores[0].max() > least

        count = self.sample.count
        scores = self.scores(judge, count, self.first)
        start = judge.chances, count, scores, self.none(), 0, np.True_
        return loop(lambda state: state[5] & (state[4] < 2), deeper, start)[3]


def resistant_weights(factor: Factor, target: Array, given: list[Any], fixed: list[Any]) -> Array:
    """From 0 to 1: how far to trust each row, in a least-squares start that keeps to `given`."""
    form, precision = factor.form, factor.precision(factor.rows)
    unit = jnp.ones_like(target)
    if precision is not None and form.scale is not None:
        unit = precision ** (1 / form.scale.power)
        unit /= jnp.exp(_mean(jnp.log(unit), factor.rows))
    rows = Block(factor.rows.x[0], target, factor.rows.count, {"unit": unit})
    search = _Search(factor, rows, given, fixed)
    judge: Any = _Deviations(form.costs) if form.costs else _Clipped(search.size)
    if form.has_background:
        width = factor.span[1] - factor.span[0] if form.link == "identity" else jnp.ptp(target)
        winner, _, scale = search.thinnest(width.astype(target.dtype))
    else:
        winner, _, scale = search.best(judge)
    trust = judge.weights(search.residuals(winner, rows), scale)
    return jnp.where(jnp.sum(rows.weigh(trust > 0)) > search.needed, trust, 1)
