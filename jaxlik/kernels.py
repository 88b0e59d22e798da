"""Sums over one block of rows: the negative log-likelihood and its derivatives.

The curvature is Jᵀ diag(h) J, from each row's derivatives in its channels and the Jacobians of
those. With a `frame` T, derivatives are in z, for θ + Tz; T is applied before the products are
summed, so that it can undo an ill-conditioned Jacobian.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import record, static
from jaxlik.derivatives import bend, first_order, jacobian, losses_of, repaired, second_order
from jaxlik.factor import Factor, Kink
from jaxlik.kinks import around_kink
from jaxlik.linalg import (
    FEW_COLUMNS,
    compensated,
    diagonal,
    get_exact_tolerance,
    matmul,
    products,
    times,
)
from jaxlik.m_estimation import adjust_derivatives
from jaxlik.parameters import Layout, part, spread_out
from jaxlik.rows import Block
from jaxlik.tracing import scalars_first


@record
class Mode:
    """What a pass computes, beyond the value, the gradient and the curvature."""

    bend: bool = static(default=False)
    scores: bool = static(default=False)  # their outer products
    repair: bool = static(default=False)  # of derivatives that are 0·∞
    joint: bool = static(default=False)  # the noise's coordinates too, even for least squares
    compensate: bool = static(default=False)  # the least-squares gradient, for its rounding
    has_gram: bool = static(default=False)  # the least-squares curvature is not needed
    frame: Any = None
    bandwidth: Any = (
        None  # a `Window` or `PooledMoments`, for errors; a problem takes one per factor
    )


class Sums(NamedTuple):
    value: Any
    gradient: Any
    curvature: Any
    bend: Any
    scores: Any
    count: Any
    squares: Any  # Σ residual², weighted as `size` is
    size: Any  # Σ (the terms that make up mu)², which sets the residuals' rounding
    grain: Any  # Σ information · (those terms)²: times ε², the gain that rounding can feign
    exact_rows: Any = None  # those whose residual is zero to rounding


def squares(block: Block, factor: Factor, layout: Layout, theta: Array, mode: Mode) -> Sums:
    """For Gaussian noise with β = 1: half the weighted sum of squares."""
    block = factor.filled(block)
    positions = layout.positions(factor.form.names[0])
    mu, columns = jacobian(factor, 0, layout, theta, block, mode.repair)
    weight = factor.weights(block)
    excess = mu - block.y
    slope = excess if weight is None else excess * weight
    # Without a frame, the curvature's diagonal gives the terms of mu at no cost.
    size = _size(factor, layout, theta, block.y, columns[:0] if mode.frame is None else columns)
    terms = [slope * excess, size if weight is None else size * weight]
    terms += [] if block.count is None else [block.count]
    if mode.frame is None:
        curvature, (gradient,), totals = products(
            columns, weight, [slope], terms, factor.form.is_small
        )
        if mode.has_gram:  # which leaves the compiler free to drop the products
            curvature = jnp.zeros_like(curvature)
            if len(columns) > FEW_COLUMNS:
                gradient = matmul(columns, slope)
        if mode.compensate:
            gradient = compensated(columns, slope)
        curvature, gradient = (
            _embed(curvature, positions, layout),
            spread_out(gradient, positions, layout.size),
        )
    else:
        columns = matmul(part(mode.frame, positions).T, columns)
        curvature = matmul(columns if weight is None else columns * weight[None, :], columns.T)
        gradient, totals = matmul(columns, slope), jnp.stack(terms).sum(axis=1)
    count = jnp.asarray(len(block), layout.dtype) if block.count is None else totals[2]
    bent = _bend(factor, layout, theta, block, [slope], mode)
    rss, size = totals[:2]
    if mode.frame is None:
        size += jnp.sum(diagonal(curvature) * theta**2)
    return _unless_empty(
        factor, Sums(rss / 2, gradient, curvature, bent, None, count, rss, size, size)
    )


@partial(jax.jit, static_argnums=4)  # traced once for all the passes of a fit
def _derivatives(
    factor: Factor, layout: Layout, block: Block, arguments: list[Array], repair: bool
) -> Any:
    losses = partial(losses_of, factor, layout, block)

    def both(arguments: list[Array]) -> Any:
        return first_order(losses, arguments), second_order(losses, arguments)

    if factor.form.is_member and not repair:
        return scalars_first(lambda a: (losses(a), *both(a)))(arguments)
    return losses(arguments), *repaired(both, repair and not factor.form.is_stable)(arguments)


def general(block: Block, factor: Factor, layout: Layout, theta: Array, mode: Mode) -> Sums:
    """For any density."""
    block = factor.filled(block)
    form, count = factor.form, len(factor.predictors)
    channels, columns = zip(
        *(jacobian(factor, k, layout, theta, block, mode.repair) for k in range(count)), strict=True
    )
    positions = [layout.positions(names) for names in (*form.names, form.noise_names)]
    arguments = [*channels, *part(theta, positions[-1])]

    loss, g, h = _derivatives(replace(factor, rows=None), layout, block, arguments, mode.repair)
    scores, information = g, jnp.abs(h[0][0])
    size = _size(factor, layout, theta, channels[0], columns[0])
    if form.kink is not Kink.NOWHERE:
        g, h, scores, information = around_kink(
            factor, layout, arguments, block, g, h, size, columns[0], mode.bandwidth
        )

    residual = block.y - factor.mean(channels[0]) if form.scale_name else 0 * size
    if form.is_m_estimator:
        precision = factor.compute_row_precision(layout, arguments, block)
        h, scores = adjust_derivatives(
            block.y - factor.mean(channels[0]), precision, g, h, mode.bandwidth
        )
        residual = residual if factor.reference is None else precision**-0.5
    terms = [loss, jnp.ones_like(size), residual**2, size, information * size]
    is_exact = form.has_background and residual**2 <= get_exact_tolerance(size) ** 2 * size
    terms.append(is_exact * jnp.ones_like(size))
    if form.has_background:  # outliers do not pull, and so do not keep a fit from being exact
        terms[2:4] = jnp.abs(scores[0] * residual), information * size
    g, h, terms = jax.tree.map(block.weigh, (g, h, terms))
    if mode.frame is None:
        # Apart, each of a mixture's sums would repeat its long chain of derivatives.
        is_fused = form.is_small or form.has_background
        gradient, curvature, totals = _in_blocks(columns, g, h, terms, is_fused)
        everywhere = np.concatenate(positions)
        gradient = spread_out(gradient, everywhere, layout.size)
        curvature = _embed(curvature, everywhere, layout)
    else:
        framed = _framed(columns, positions, mode.frame)
        gradient = _combined(framed, g).sum(axis=1)
        curvature = reduce(
            jnp.add,
            (
                matmul(_combined(framed, row), jnp.broadcast_to(one, (layout.size, len(block))).T)
                for one, row in zip(framed, h, strict=True)
            ),
        )
        totals = jnp.stack(terms).sum(axis=1)
    outer = None
    if mode.scores and mode.frame is None:
        pairs = [[block.weigh(one * other) for other in scores] for one in scores]
        outer = _embed(_in_blocks(columns, g, pairs, [], is_fused)[1], everywhere, layout)
    elif mode.scores:
        by_row = _combined(_framed(columns, positions, mode.frame), scores)
        outer = matmul(by_row if block.count is None else by_row * block.count[None, :], by_row.T)
    if factor.predictors[0].dimensions > 1:
        # The Jacobian of a length misses every move across it, so this is no small correction.
        curvature += _bend(factor, layout, theta, block, g, replace(mode, bend=True))
        bent = 0 * curvature if mode.bend else None
    else:
        bent = _bend(factor, layout, theta, block, g, mode)
    return _unless_empty(factor, Sums(totals[0], gradient, curvature, bent, outer, *totals[1:]))


def row_scores(block: Block, factor: Factor, layout: Layout, theta: Array, frame: Array) -> Array:
    """(P, n): the gradient of each row's loss, in the frame."""
    block = factor.filled(block)
    count = len(factor.predictors)
    channels, columns = zip(
        *(jacobian(factor, k, layout, theta, block, True) for k in range(count)), strict=True
    )
    positions = [layout.positions(n) for n in (*factor.form.names, factor.form.noise_names)]

    losses = partial(losses_of, factor, layout, block)
    scores = repaired(partial(first_order, losses), not factor.form.is_stable)
    g = scores([*channels, *part(theta, positions[-1])])
    return _combined(_framed(columns, positions, frame), g)


def value(block: Block, factor: Factor, layout: Layout, theta: Array) -> Array:
    block = factor.filled(block)
    losses = block.weigh(factor.losses_at(layout, theta, block))
    return jnp.sum(losses if block.count is None else jnp.where(block.count > 0, losses, 0))


def sloped(block: Block, factor: Factor, layout: Layout, theta: Array) -> tuple[Array, Array]:
    """The value and the gradient alone."""
    scores = row_scores(block, factor, layout, theta, jnp.eye(len(theta), dtype=theta.dtype))
    if block.count is not None:
        scores = jnp.where(block.count[None, :] > 0, scores * block.count[None, :], 0)
    return value(block, factor, layout, theta), scores.sum(axis=1)


def _size(factor: Factor, layout: Layout, theta: Array, channel: Array, columns: Array) -> Array:
    names = factor.form.names[0]
    hidden = factor.predictors[0].hidden_size(layout.values(names, theta))
    own = layout.part(names, theta)[: len(columns)]
    if len(own) > 7:
        return channel**2 + hidden**2 + times(columns.T**2, own**2)
    return channel**2 + hidden**2 + sum((c * t) ** 2 for c, t in zip(columns, own, strict=True))


def _in_blocks(
    columns: Any, g: Any, h: Any, terms: list[Array], fused: bool
) -> tuple[Array, Array, Array]:
    """The gradient and curvature over the channels' coordinates and then the noise's."""
    count, size = len(columns), len(g)
    scalars = range(count, size)
    of_noise = [g[j] for j in scalars] + [h[j][k] for j in scalars for k in scalars]
    gradient, rows, sides = [], [], []
    for j, one in enumerate(columns):
        own, crossed, found = products(
            one, h[j][j], [g[j], *h[j][count:]], [] if j else terms + of_noise, fused
        )
        if j == 0:
            totals, noise_sums = found[: len(terms)], found[len(terms) :]
        row = [
            own if k == j else matmul(one * h[j][k][None, :], other.T)
            for k, other in enumerate(columns)
        ]
        gradient.append(crossed[0])
        sides.append(crossed[1:])
        rows.append([*row, crossed[1:].T])
    corner = noise_sums[len(scalars) :].reshape(len(scalars), len(scalars))
    curvature = jnp.block([*rows, [*sides, corner]])
    return jnp.concatenate([*gradient, noise_sums[: len(scalars)]]), curvature, totals


def _framed(columns: Any, positions: list[np.ndarray], frame: Array) -> list[Array]:
    """The derivatives of each argument of the density in the frame's coordinates."""
    framed = [matmul(part(frame, own).T, one) for one, own in zip(columns, positions, strict=False)]
    return framed + [frame[position][:, None] for position in positions[-1]]


def _combined(framed: list[Array], weights: list[Array]) -> Any:
    return sum(one * weight[None, :] for one, weight in zip(framed, weights, strict=True))


def _bend(factor: Factor, layout: Layout, theta: Array, block: Block, g: Any, mode: Mode) -> Any:
    if factor.form.has_noise and not mode.bend:
        return None
    bent = jnp.zeros((layout.size, layout.size), layout.dtype)
    for k, names in enumerate(factor.form.names):
        if not factor.is_linear(k):
            own = bend(factor, k, layout, theta, block, g[k], mode.repair)
            bent += _embed(own, layout.positions(names), layout)
    return bent if mode.frame is None else matmul(matmul(mode.frame.T, bent), mode.frame)


def _embed(matrix: Array, positions: np.ndarray, layout: Layout) -> Array:
    return spread_out(spread_out(matrix, positions, layout.size).T, positions, layout.size)


def _unless_empty(factor: Factor, found: Sums) -> Sums:
    """A block in which no row counts had no row to fill its holes from."""
    if not factor.form.has_holes:
        return found
    return jax.tree.map(lambda a: jnp.where(found.count > 0, a, 0), found)
