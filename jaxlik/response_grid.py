"""The resolution of the responses: their floating-point roundoff, and any grid that they lie on."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.factor import Factor
from jaxlik.linalg import epsilon, times
from jaxlik.parameters import Layout
from jaxlik.rows import Block

GRID_TOLERANCE = 0.01  # in steps


def get_breakpoint_tolerance(like: Array) -> float:
    """The share of a typical residual within which a row lies on the breakpoint."""
    return epsilon(like) ** 0.35


def _compute_mean(block: Block, values: Array) -> Array:
    return jnp.sum(block.weigh(values.astype(block.y.dtype))) / block.counted()


def compute_roundoff(
    block: Block, factor: Factor, layout: Layout, theta: Array, columns: Array
) -> Array:
    """Of each residual. Where y is 0, mu still holds that of the usual row."""
    size = jnp.abs(block.y)
    usual = jnp.exp(
        _compute_mean(block, jnp.log(size + (size == 0))) / _compute_mean(block, size > 0)
    )
    names = factor.form.names[0]
    terms = times(jnp.abs(columns.T), jnp.abs(layout.part(names, theta)))
    hidden = factor.predictors[0].hidden_size(layout.values(names, theta))
    share = min(64 * epsilon(size), epsilon(size) ** 0.87)  # float32 has few digits to spare
    return share * (size + jnp.nan_to_num(usual) + jnp.nan_to_num(terms) + hidden)


def find_grid_step(
    block: Block,
    values: Array,
    is_shape: bool,
    parameter_count: int,
    distance: Array,
    roundoff: Array,
    widths: Array,
) -> Array:
    """From the value that lies nearest the fit to the next one; 0 unless the values look rounded.

    `distance` is each row's from the fit, and `widths` the half-width of its window.
    """
    is_nearest = distance <= distance.min() + get_breakpoint_tolerance(distance) * widths
    apart = jnp.abs(values - jnp.max(values, where=is_nearest, initial=-np.inf))
    is_same = apart <= roundoff
    step = jnp.min(apart, where=~is_same, initial=np.inf)
    same, nearest = (_compute_mean(block, rows) * block.counted() for rows in (is_same, is_nearest))
    is_repeated = (nearest > parameter_count + 0.5) | ((same > 1.5) & (not is_shape))
    # Rows that were merely written twice are far apart, and on no grid.
    is_grid = jnp.all(jnp.abs(apart / step - jnp.round(apart / step)) < GRID_TOLERANCE)
    is_close = jnp.any(is_same & (step <= (1 + GRID_TOLERANCE) * widths))
    return jnp.where(is_repeated & (is_grid | is_close) & jnp.isfinite(step), step, 0)
