"""Where a step may go, and the best step there on the objective's quadratic model."""

from dataclasses import fields
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import Value, loop, record, static
from jaxlik.linalg import solve_once, times
from jaxlik.problem import Local, Problem

LONGEST_LOG_STEP = 2.0  # a quadratic says nothing of an exponential farther off than this


class Step(NamedTuple):
    move: Value  # in the frame's coordinates
    gain: Value  # that the model predicts
    is_convex: Value  # the model has a minimum, and this is it


@record
class Region:
    capped: tuple[bool, ...] = static()  # the logarithmic coordinates that steps move
    of_noise: tuple[bool, ...] = static()
    is_profiled: bool = static()  # the noise's coordinate is always at its best, and takes no step
    is_small: bool = static()
    box: Any
    free: Any = None
    frame: Any = None
    is_whitened: Any = np.False_  # the frame mixes coordinates, so the box is met only by clipping

    is_smooth: ClassVar[bool] = True

    @classmethod
    def of(cls, problem: Problem) -> Self:
        layout = problem.layout
        capped = layout.logarithmic & ~(problem.is_least_squares & layout.of_noise)
        masks = tuple(capped.tolist()), tuple(layout.of_noise.tolist())
        is_small = all(factor.form.is_small for factor in problem.factors)
        return cls(*masks, problem.is_least_squares, is_small, layout.box())

    def plain(self) -> "Region":
        """Without what a subclass adds, so that a compiled function can take it."""
        return Region(**{field.name: getattr(self, field.name) for field in fields(Region)})

    def unframed(self, move: Array) -> Array:
        return move if self.frame is None else times(self.frame, move)

    def moved(self, theta: Array, change: Array) -> Array:
        """θ + change, exactly on a bound if it reaches one."""
        if self.box is None:
            return theta + change
        low, high = self.box
        inside = jnp.where(change >= high - theta, high, theta + change)
        return jnp.clip(jnp.where(change <= low - theta, low, inside), low, high)

    def pressed(self, theta: Array, gradient: Array) -> Array:
        """The coordinates on a bound that the gradient pushes against."""
        if self.box is None:
            return jnp.zeros(len(theta), bool)
        return (theta <= self.box[0]) & (gradient >= 0) | (theta >= self.box[1]) & (gradient <= 0)

    def room(self, theta: Array) -> tuple[Array, Array] | None:
        """The least and the greatest move of each coordinate, if any is limited."""
        if self.box is None and not any(self.capped):
            return None
        reach: Any = np.where(self.capped, LONGEST_LOG_STEP, np.inf).astype(theta.dtype)
        low, high = -reach, reach
        if self.box is not None:
            low, high = jnp.fmax(low, self.box[0] - theta), jnp.fmin(high, self.box[1] - theta)
        return jnp.where(self.is_whitened, -np.inf, low), jnp.where(self.is_whitened, np.inf, high)

    def step(self, local: Local, damped: Array) -> Step:
        """The step on the `damped` curvature, and its gain on the true one."""
        size = self.of_noise.count(False) if self.is_profiled else len(damped)
        gradient, free, room = jax.tree.map(
            lambda a: a[:size], (local.gradient, self.free, self.room(local.theta))
        )
        is_unrolled = not self.is_small and self.frame is None  # the careful route stays short
        move, is_convex = box_newton(gradient, damped[:size, :size], free, room, is_unrolled)
        gain = predicted_gain(gradient, local.curvature[:size, :size], move)
        return Step(jnp.pad(move, (0, len(damped) - size)), gain, is_convex)


def predicted_gain(gradient: Array, curvature: Array, move: Array) -> Array:
    slope = -jnp.sum(gradient * move)
    return jnp.maximum(slope - jnp.sum(move * times(curvature, move)) / 2, jnp.abs(slope) / 2)


def box_newton(
    gradient: Array, curvature: Array, free: Any, room: Any, unrolled: bool = False
) -> tuple[Array, Value]:
    """Newton's step. Each coordinate that meets a limit is held there, and the rest solved anew."""
    if room is None or len(gradient) == 0:
        return solve_once(curvature, -gradient, free, unrolled)
    low, high = room
    pressed = (low >= 0) & (gradient > 0) | (high <= 0) & (gradient < 0)

    def advance(state: Any) -> Any:
        move, free, _, is_convex = state
        further, has_minimum = solve_once(
            curvature, -gradient - times(curvature, move), free, unrolled
        )
        limit = jnp.where(further < 0, low, high)
        share = jnp.where(further == 0, np.inf, (limit - move) / further)
        stops = (share <= share.min()) & (share < 1)
        move = jnp.where(stops, limit, move + jnp.minimum(share.min(), 1) * further)
        return move, free & ~stops, jnp.any(stops), is_convex & has_minimum

    start = (
        jnp.zeros_like(gradient),
        ~pressed if free is None else free & ~pressed,
        np.True_,
        np.True_,
    )
    move, _, _, is_convex = loop(lambda state: state[2], advance, start)
    return move, is_convex
