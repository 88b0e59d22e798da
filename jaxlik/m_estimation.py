"""Huber's M-estimator, row by row: its concomitant scale, and what its errors take as curvature.

The maximum-likelihood scale of Huber's density grows in proportion to any outlier. Minimising
Σ σ · (ρ(r / σ) + a) instead is convex in the model and σ together, and gives Huber's Proposal 2:
Σ ψ(r / σ)² = (N − p) · E ψ², with the expectation under the normal law.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erf

from jaxlik.control import Value
from jaxlik.tracing import Traced

FAR_RESIDUAL = 64.0  # in scales; a threshold k beyond it is the same as none
# An outlier has no curvature. This share of its reweighted one determines a group of outliers.
OUTLIER_CURVATURE_SHARE = 1e-3


class ScaleReference(NamedTuple):
    """Constants of the objective. Dividing it by a scale near σ gives it a likelihood's units."""

    beta: Value
    dof_share: Value  # (N − p) / N
    y_limit: Value  # far beyond every mu: a larger |y| changes only the objective's roundoff


class PooledMoments(NamedTuple):
    """Of the standardised residuals z, over all rows."""

    curvature: Value  # the mean of ψ′(z)
    score_variance: Value  # that of ψ(z)², with Huber's corrections for N and p


def compute_concomitant_losses(
    density: Traced, losses: Array, peak_losses: Array, beta: Array, reference: ScaleReference
) -> Array:
    """The objective's rows, from minus the log-density at y and at its peak."""
    far, zero = np.asarray(FAR_RESIDUAL, beta.dtype), np.zeros((), beta.dtype)
    unit = {"beta": zero + 1}
    k = (density(far, zero, unit) - density(2 * far, zero, unit)) / far
    inside = erf(k / np.sqrt(2).item())
    normal_moment = (
        inside + k**2 * (1 - inside) - k * np.sqrt(2 / np.pi).item() * jnp.exp(-(k**2) / 2)
    )
    offset = reference.dof_share * normal_moment / 2
    return jnp.sqrt(reference.beta / beta) * (losses - peak_losses + offset)


def adjust_derivatives(
    residual: Array, precision: Array, g: Any, h: Any, moments: PooledMoments | None
) -> tuple[list[list[Array]], list[Array]]:
    """The rows' curvatures and scores: for a step, or with `moments` for the errors."""
    h, scores = [list(row) for row in h], list(g)
    if moments is None:
        reweighted = jnp.abs(g[0]) / jnp.where(residual == 0, 1, jnp.abs(residual))
        h[0][0] = jnp.maximum(h[0][0], OUTLIER_CURVATURE_SHARE * reweighted)
        return h, scores
    for j in range(1, len(h)):
        h[0][j] = h[j][0] = jnp.zeros_like(residual)
    h[0][0] = moments.curvature * precision
    scores[0] = jnp.where(residual > 0, -1, 1) * jnp.sqrt(moments.score_variance * precision)
    return h, scores
