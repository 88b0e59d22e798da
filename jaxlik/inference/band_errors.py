"""The covariance and the multiplier that a band takes, so that it keeps its level."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import Value
from jaxlik.inference import errors
from jaxlik.inference.clusters import compute_variance_moments
from jaxlik.inference.interval_terms import get_added_errors
from jaxlik.inference.record import Record
from jaxlik.inputs import namespace

# Clustered errors have degrees of freedom by row. The log of a t quantile is interpolated at these
# reciprocals, between which it is nearly linear.
INVERSE_DEGREES = np.linspace(1e-6, 1, 65)
ROWS_PER_BATCH = 64


class Multiplier(NamedTuple):
    """The errors that a band reaches."""

    quantiles: Value  # one; for clustered errors, one for each of `INVERSE_DEGREES`
    influence: Value = None
    max_degrees: Value = None


def widen_covariance[F: Record](fit: F) -> F:
    """The fit with the allowances for active bounds and few rows in its covariance."""
    root, columns = fit._figures.root, get_added_errors(fit).columns
    xp = namespace(root, columns)
    allowance = errors.compute_scale_allowance(fit)[..., None]
    root = root * xp.where(fit._problem.layout.of_noise, 1, allowance)[..., None]
    return fit._with_root(xp.concatenate([root, columns], axis=-1))


def prepare_band[F: Record](fit: F, level: Any) -> tuple[F, Multiplier]:
    """The fit whose `errors.changes` go to `compute_half_width`, and that function's multiplier."""
    quantile, widened = errors.critical_value(fit, level), widen_covariance(fit)
    if fit._errors is None or (degrees := fit._errors.degrees) is None:
        return widened, Multiplier(quantile)
    xp = namespace(widened._solution.root, degrees.frame, level)
    # No band has more degrees of freedom than the clusters less one.
    cluster_count = xp.maximum(xp.sum(xp.any(degrees.influence != 0, axis=(-1, -2)), axis=-1), 2)
    max_degrees = xp.fmax(cluster_count - 1, xp.nan_to_num(degrees.of_scalars).max(axis=-1))
    table = np.broadcast_to(1 / INVERSE_DEGREES, (*fit._shape, len(INVERSE_DEGREES)))
    quantiles = errors.compute_t_quantile(table, (1 + level) / 2)
    root = xp.concatenate([widened._solution.root, degrees.frame], axis=-1)
    return widened._with_root(root), Multiplier(quantiles, degrees.influence, max_degrees)


def compute_half_width(multiplier: Multiplier, changes: Array) -> Array:
    """From each row's changes by independent errors, which lie on the last axis."""
    if multiplier.influence is None:
        return multiplier.quantiles * jnp.linalg.norm(changes, axis=-1)
    size = multiplier.influence.shape[-1]  # `prepare_band` appended this many columns
    changes, contrasts = changes[..., :-size], changes[..., -size:]
    contrasts = jnp.nan_to_num(contrasts / jnp.linalg.norm(contrasts, axis=-1, keepdims=True))

    def compute_inverse_degrees(contrast: Array) -> Array:
        return compute_variance_moments([multiplier.influence], contrast)[1]

    inverse = jax.lax.map(compute_inverse_degrees, contrasts, batch_size=ROWS_PER_BATCH)
    inverse = jnp.maximum(inverse, 1 / multiplier.max_degrees)
    log_quantile = jnp.interp(inverse, INVERSE_DEGREES, jnp.log(multiplier.quantiles))
    return jnp.exp(log_quantile) * jnp.linalg.norm(changes, axis=-1)
