"""A density's kink, row by row: its two slopes, and what stands in for its curvature."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.derivatives import along, losses_of
from jaxlik.factor import Factor, Kink
from jaxlik.linalg import epsilon
from jaxlik.parameters import Layout
from jaxlik.rows import Block

# A kink has no curvature. This share of its Fisher information keeps a step finite, and is too
# little to stop one short of the vertex.
PROXIMITY = 1e-3
# Roundoff puts a row on the breakpoint only within this share of the noise's scale. In float32 the
# bound on a residual's roundoff can exceed the noise itself.
MAX_ROUNDOFF_SHARE = 0.01


class Slopes(NamedTuple):
    """Each row's kink at y = mu."""

    above: Array  # how fast it adds to the loss as y goes above mu
    below: Array
    is_on: Array
    rest: Array  # the slope there of the loss less the kink


def slopes(
    factor: Factor, layout: Layout, arguments: list[Array], block: Block, size: Any = 0
) -> Slopes:
    """`size` is that of the terms of mu, whose rounding hides which side a row is on."""
    y, count = block.y, len(factor.predictors)
    losses = partial(losses_of, factor, layout, block)
    residual = y - arguments[0]
    margin = (
        64 * epsilon(y) * (jnp.abs(y) + jnp.abs(residual) + size) + np.finfo(y.dtype).tiny ** 0.4
    )
    if factor.form.costs:
        shared, own = factor.keywords(layout, arguments[count:], arguments[1:count], block.extra)
        above, below = (
            jnp.full_like(y, cost) * (shared | own)["beta"] for cost in factor.form.costs
        )
        is_on = jnp.abs(residual) <= jnp.fmin(margin, MAX_ROUNDOFF_SHARE / (above + below))
        return Slopes(above, below, is_on, jnp.zeros_like(y))
    above, below = (along(losses, 0)([y + side * margin, *arguments[1:]]) for side in (-1, 1))
    # Where the kink is not the mode, or is absent as in a censored row, only the jump is kept.
    is_mode, half = (above < 0) & (below > 0), jnp.fmax(below - above, 0) / 2
    half = jnp.where(half > epsilon(y) ** 0.5 * jnp.abs(below), half, 0)
    rising, falling = jnp.where(is_mode, -above, half), jnp.where(is_mode, below, half)
    is_on = jnp.abs(residual) <= jnp.fmin(margin, MAX_ROUNDOFF_SHARE / (rising + falling))
    return Slopes(rising, falling, is_on, below - falling)


def around_kink(
    factor: Factor,
    layout: Layout,
    arguments: list[Array],
    block: Block,
    g: Any,
    h: Any,
    size: Array,
    columns: Array,
    window: Any,
) -> tuple[Any, Any, Any, Array]:
    """For a step, the derivatives of all but the kink; for errors, those over a bandwidth."""
    g, h, scores = list(g), [list(row) for row in h], list(g)
    mu = arguments[0]
    if factor.form.kink is Kink.AT_MU:
        above, below, is_on, remainder = slopes(factor, layout, arguments, block, jnp.sqrt(size))
        information = above * below
        side = jnp.where(block.y > mu, -above, below)
        # A row that the fit put on its kink is as likely to belong on one side as on the other.
        scores[0] = jnp.where(is_on, jnp.sqrt((above**2 + below**2) / 2), g[0])
        g[0] = jnp.where(is_on, remainder, g[0] - side)
        for j in range(1, len(h)):
            h[0][j] = h[j][0] = jnp.zeros_like(mu)
        h[0][0] = jnp.where(is_on, 0, jnp.fmax(h[0][0], 0)) + PROXIMITY * information
    else:
        information = jnp.abs(h[0][0]) + g[0] ** 2
        # At a cone, the curvature along the length is taken as that across it: Weiszfeld's step.
        is_cone = factor.predictors[0].dimensions > 1
        h[0][0] = g[0] / mu if is_cone else information
    if window is not None:
        unit = local_unit(factor, layout, arguments, block)
        scale, leverage = window.get_scale(unit, columns), window.compute_leverage(unit, columns)
        residual, width = block.y - mu, window.distances.mean() * scale
        curvature = compute_secant_curvature(factor, layout, arguments, block, width)
        if factor.form.kink is Kink.AT_MU:
            is_on |= jnp.abs(residual) < window.tolerance * scale
            density = window.estimate_density(residual, scale, is_on, leverage)
            jump = (above + below) * (jnp.abs(residual) < width) / (2 * width)
            curvature = (above + below) * density + (0 if factor.form.costs else curvature - jump)
            # The kink's slope, averaged over the values that y may have been rounded from.
            is_above = jnp.nan_to_num(residual / window.step).clip(-0.5, 0.5) + 0.5
            g[0] += below - (above + below) * is_above
            # Rounding leaves each fitted value unknown within a part of the grid's cell.
            variance = jnp.maximum(is_on * window.tied_variance, window.staircase_variance)
            added = jnp.nan_to_num(curvature**2 * variance / leverage, posinf=0)
            squared_score = jnp.where(is_on, (above**2 + below**2) / 2, scores[0] ** 2)
            scores[0] = jnp.where(scores[0] < 0, -1, 1) * jnp.sqrt(squared_score + added)
        elif factor.predictors[0].dimensions > 1:  # the bend of the cone's tip is spread likewise
            g[0] *= jnp.fmin(jnp.abs(mu) / width, 1)
        else:
            pooled = window.density / (unit * scale)
            curvature = pooled + window.compute_kernel_weight(leverage) * (curvature - pooled)
        h[0][0] = jnp.where(jnp.isnan(width), h[0][0], curvature)
    return g, h, scores, information


def compute_secant_curvature(
    factor: Factor, layout: Layout, arguments: list[Array], block: Block, width: Array
) -> Array:
    """Each row's change of slope from `width` below mu to `width` above, over that distance."""
    slope = along(partial(losses_of, factor, layout, block), 0)
    ahead, behind = (slope([arguments[0] + side * width, *arguments[1:]]) for side in (1, -1))
    return (ahead - behind) / (2 * width)


def local_unit(factor: Factor, layout: Layout, arguments: list[Array], block: Block) -> Array:
    """A length that follows each row's scale."""
    if factor.form.kink is Kink.AT_MU:
        above, below, *_ = slopes(factor, layout, arguments, block)
        return jnp.where(above > 0, 1 / (above + below), np.nan)
    precision, scale = factor.precision(block), factor.form.scale
    return (
        jnp.ones_like(block.y)
        if precision is None or scale is None
        else precision ** (1 / scale.power)
    )
