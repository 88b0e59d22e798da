"""Percentile intervals from a batch of refits, in which rows are resampled through their counts."""

import math
import numbers
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.assembly import Source
from jaxlik.control import is_traced
from jaxlik.factor import Factor
from jaxlik.inference.record import Record
from jaxlik.inference.scalars import aligned, limits
from jaxlik.inputs import Each, namespace
from jaxlik.problem import Problem
from jaxlik.rows import Block
from jaxlik.screening import counted
from jaxlik.solvers.choice import ALL_STEPS, Settings
from jaxlik.solvers.chunks import solve_all
from jaxlik.solvers.solution import Solution, is_usable
from jaxlik.status import FitWarning, InputError, is_ok

COUNTS_AT_ONCE = 1 << 24
# From this gain, the two steps that verify a refit leave it far inside the intervals' own error.
ENOUGH = 1e-2


def bootstrap(fit: Record, level: Any, key: Any, replicates: int) -> Any:
    """The low and the high ends of all scalars."""
    fit._check_has_rows("The bootstrap")
    if key is None or isinstance(key, numbers.Number):
        raise InputError("The bootstrap is random: pass key=jax.random.key(0).")
    if not isinstance(replicates, numbers.Integral) or replicates < 2:
        raise InputError(f"replicates must be a whole number from 2; got {replicates!r}.")
    ends, failed = _of_members(fit, level, jax.random.key_data(key), replicates)
    if not is_traced(failed) and failed.any():
        warnings.warn(
            f"{failed.sum()} of {failed.size * replicates} bootstrap refits failed. The intervals "
            "leave them out, and so may be too narrow; they are NaN if most failed, as when a "
            "parameter rests on one row or cluster. Try method='profile'.",
            FitWarning,
            stacklevel=4,
        )
    return ends[..., 0, :], ends[..., 1, :]


def _of_members(fit: Record, level: Any, seed: Any, replicates: int) -> tuple[Any, Any]:
    if fit._shape:
        found = [
            _of_members(
                fit._member(i), level, namespace(seed).append(seed, np.uint32(i)), replicates
            )
            for i in range(fit._shape[0])
        ]
        return jax.tree.map(lambda *leaves: namespace(*leaves).stack(leaves), *found)
    own = fit._figures
    if not is_traced(own) and not is_usable(own):
        return np.full((2, len(own.estimates)), np.nan), np.zeros((), int)
    estimates, is_sound = _refits(fit, seed, replicates)
    xp = namespace(estimates, level)
    estimates = aligned(fit._problem, estimates, own.estimates[None, :], xp)
    ordered = xp.sort(xp.where(is_sound[:, None], estimates, np.nan), axis=0)
    kept, tail = is_sound.sum(), (1 - level) / 2
    rank = xp.maximum(xp.floor((kept + 1) * tail) - 1, 0).astype(int)
    ends, failed = ordered[xp.stack([rank, kept - 1 - rank])], replicates - kept
    ends = xp.where(2 * kept >= replicates, ends, np.nan)  # so few refits are no sample of all
    if is_traced(failed):  # nothing can warn, so no more may be lost than one tail holds
        ends = jnp.where(is_usable(own) & (failed <= tail * replicates), ends, np.nan)
    return ends, failed


def _refits(fit: Record, seed: Any, replicates: int) -> tuple[Any, Any]:
    start, counts = fit._ask(_start_and_counts)
    problem = replace(fit._problem, layout=replace(fit._problem.layout, start=start))
    clusters = fit._errors and fit._errors.clusters
    # In an extended likelihood the number of rows is random too.
    is_extended = [getattr(f.predictors[0], "once", None) is not None for f in problem.factors]
    blocks = list(map(_unpadded, problem.factors, fit._sources))
    counts = [count[: len(block)] for count, block in zip(counts, blocks, strict=True)]
    clusters = clusters and [own[: len(c)] for own, c in zip(clusters, counts, strict=True)]
    group = max(1, COUNTS_AT_ONCE // sum(map(len, counts)))
    found = []
    for done in range(0, replicates, group):
        size = min(group, replicates - done)
        draw = partial(_resampled, done, size, is_extended)
        if is_traced((seed, counts, clusters)):
            shapes = [jax.ShapeDtypeStruct((size, len(c)), c.dtype) for c in counts]
            drawn = jax.pure_callback(
                draw, shapes, seed, counts, clusters, vmap_method="sequential"
            )
        else:
            drawn = draw(seed, counts, clusters)
        rows = [replace(block, count=Each(c)) for block, c in zip(blocks, drawn, strict=True)]
        refits = solve_all(
            problem.with_rows(rows), Settings(ALL_STEPS, enough=ENOUGH), size, lambda _: None
        )
        found.append((refits.estimates, is_ok(refits.status)))
    return jax.tree.map(lambda *parts: namespace(*parts).concatenate(parts), *found)


def _unpadded(factor: Factor, source: Source) -> Block:
    """Most of the padding goes: it saves compilations, but here costs time in every refit."""
    if not (factor.form.is_screened and factor.is_rowwise):
        return factor.rows
    length = math.prod(source.shape)
    return factor.rows.take(slice(length + -length % max(len(factor.rows) // 16, 1)))


def _start_and_counts(problem: Problem, solution: Solution) -> tuple[dict[str, Any], list[Any]]:
    """The model starts at its estimates, except those at a limit, which a search cannot leave."""
    layout = problem.layout
    estimates = layout.by_name(solution.estimates.clip(*limits(layout)))
    is_held = layout.by_name(jnp.isnan(solution.stderr))
    start = dict(layout.start)
    for name in (slot.name for slot in layout.slots if not slot.of_noise):
        given = start.get(name, estimates[name])
        start[name] = jax.tree.map(jnp.where, is_held[name], given, estimates[name])
    blocks = [counted(factor).rows for factor in problem.factors]
    return start, [block.weigh(jnp.ones_like(block.y)) for block in blocks]


def _resampled(
    done: int, size: int, is_extended: list[bool], seed: Any, counts: Any, clusters: Any
) -> list[np.ndarray]:
    """For each term, `size` sets of counts. On the host, which draws them faster than XLA."""
    generator, counts = np.random.default_rng([*np.asarray(seed), done]), jax.device_get(counts)

    def multinomial(count: np.ndarray) -> np.ndarray:
        total = int(count.sum(dtype=float))
        if total > 2 * len(count):
            return generator.multinomial(total, count.astype(float) / total, size)
        rows = np.repeat(np.arange(len(count)), count.astype(int))
        drawn = np.take(rows, np.asarray(generator.integers(total or 1, size=(size, total))))
        drawn += len(count) * np.arange(size)[:, None]
        return np.bincount(drawn.ravel(), minlength=size * len(count)).reshape(size, -1)

    if clusters is None:
        pairs = zip(counts, is_extended, strict=True)
        drawn = [generator.poisson(c, (size, len(c))) if e else multinomial(c) for c, e in pairs]
    else:
        times = multinomial(np.bincount(np.concatenate(clusters), np.concatenate(counts)) > 0)
        drawn = [times[:, np.asarray(own)] * c for own, c in zip(clusters, counts, strict=True)]
    return [one.astype(counts[0].dtype) for one in drawn]
