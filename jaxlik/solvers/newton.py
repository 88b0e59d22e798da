"""The damped Newton step as an optax transformation; on least squares, Levenberg-Marquardt."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxlik.control import Value
from jaxlik.linalg import diagonal
from jaxlik.problem import Local
from jaxlik.solvers.region import Region, Step

FIRST_DAMPING = 1e-3
STRAIGHT = 1e-6
FAR = 0.05  # a gain per row beyond which the model's and the noise's steps mislead each other


class NewtonState(NamedTuple):
    step: Step
    damping: Value
    growth: Value  # of the damping, if this step is rejected too
    metric: Value  # the diagonal that the damping scales
    is_plain: Value  # the step is Newton's own, so its gain is what is left


def damped_newton(
    damping: Any = 0.0, relative: Any = False
) -> optax.GradientTransformationExtraArgs:
    """Steps from the best point so far, damped by the rule of Nielsen (1999).

    Args:
        damping: Of the first step.
        relative: Damp each parameter's relative change alike. That is slower than damping by
            the curvature, but stops one of little effect from running off to where it has none.

    `update` takes the objective around that point (`local`), the `region`, the `ratio` of the
    last step's real gain to its predicted one (negative if it was rejected), and whether to
    `probe` with an undamped step.
    """

    def init(theta: Any) -> NewtonState:
        zero, no = np.zeros((), theta.dtype), np.False_
        zeros = np.zeros(theta.shape, theta.dtype)
        return NewtonState(Step(zeros, zero, np.True_), damping + zero, zero + 4, zeros, no)

    def update(
        gradient: Any,
        state: NewtonState,
        theta: Any,
        *,
        local: Local,
        region: Region,
        ratio: Array,
        probe: Array,
    ) -> tuple[Array, NewtonState]:
        is_rejected = ratio < 0
        eased = state.damping * jnp.maximum(0.2, 1 - (2 * jnp.minimum(ratio, 1) - 1) ** 3)
        stiffened = jnp.where(state.damping == 0, FIRST_DAMPING, state.damping * state.growth)
        damping = jnp.where(probe, 0, jnp.where(is_rejected, stiffened, eased))
        growth = jnp.where(is_rejected & ~probe, 2 * state.growth, 2)

        curvature = local.curvature
        metric = jnp.maximum(jnp.abs(diagonal(curvature)), gradient**2 / local.count)
        if relative is not False:
            size = jnp.where(np.array(region.capped) | np.array(region.of_noise), 1, theta**2)
            even = jnp.max(metric * size * ~np.array(region.of_noise)) / size
            metric = jnp.where(relative & (size > 0) & ~np.array(region.of_noise), even, metric)
        metric = jnp.where(relative, metric, jnp.maximum(metric, state.metric / 2))

        across = np.not_equal.outer(region.of_noise, region.of_noise)
        damped = curvature
        is_far: Value = np.False_
        if across.any() and not region.is_profiled:
            is_far = ~probe & ((state.step.gain > FAR * local.count) | ~state.step.is_convex)
            damped = jnp.where(across & is_far, 0, curvature)
        ridge = damping * metric
        if any(region.capped):  # a log on which the objective is straight must still move
            ridge += jnp.where(np.array(region.capped), STRAIGHT * jnp.abs(gradient), 0)
        damped += jnp.where(np.eye(len(theta), dtype=bool), ridge[None, :], 0)
        step = region.step(local, damped)
        is_plain = (damping == 0) & ~is_far
        return region.unframed(step.move), NewtonState(step, damping, growth, metric, is_plain)

    return optax.GradientTransformationExtraArgs(init, update)
