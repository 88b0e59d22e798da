"""The minimum of a convex function with kinks along a ray: a weighted median, without a sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import once

TRUSTED_TRIALS = 8  # of interpolation alone; then every other trial halves the bracket's logarithm


class Bracket(NamedTuple):
    """The kinks from `near` to `far` hold the one sought."""

    passed: Array  # weight of the kinks before `near`
    start: Array  # a distance before `near` that has passed them all
    near: Array
    far: Array
    far_weight: Array  # of the kinks up to and including `far`
    trial: Array
    trials: Array


def crossing(distance: Array, weight: Array, bend: Array | float, need: Array) -> Bracket:
    """Find where the slope has risen by `need`, by `weight` at each kink and `bend` per unit.

    That is at the kink `near`, or between it and the one before. A kink that is not on the ray
    has an infinite distance and no weight; `near` is infinite if the kinks do not suffice.
    """
    zero, infinity = np.array([0, np.inf], distance.dtype)
    # A choice inside a sum becomes a branch, which the rows' random signs would mislead.
    distance, weight = once((distance, weight))
    moments = weight * jnp.minimum(distance, np.finfo(distance.dtype).max)

    def survey(counted: Array, before: Array, after: Array) -> tuple[Array, ...]:
        return jax.lax.reduce(
            (counted, before, after),
            (zero, zero, infinity),
            lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1]), jnp.minimum(a[2], b[2])),
            (0,),
        )

    def undecided(b: Bracket) -> Array:
        return (b.near < b.far) & (b.passed + bend * b.near < need)

    def narrow(b: Bracket) -> Bracket:
        within = distance <= b.trial
        reached, before, after = survey(
            jnp.where(within, weight, 0),
            jnp.where(within, distance, 0),
            jnp.where(within, jnp.inf, distance),
        )
        short = reached + bend * before < need
        passed, start, near, far, far_weight = (
            jnp.where(short, reached, b.passed),
            jnp.where(short, b.trial, b.start),
            jnp.where(short, after, b.near),
            jnp.where(short, b.far, before),
            jnp.where(short, b.far_weight, reached),
        )
        missing = need - passed - bend * start
        between = start + missing / (bend + (far_weight - passed) / (far - start))
        # Until a trial has gone too far, they extrapolate ever more boldly.
        beyond = start + (1 + b.trials) * 1.5 * missing / (bend + passed / start)
        halved = jnp.sqrt(near) * jnp.sqrt(far)
        slow = (b.trials >= TRUSTED_TRIALS) & (b.trials % 2 == 0)
        trial = jnp.where(far == jnp.inf, beyond, jnp.where(slow, halved, between))
        # A trial from `near` to just before `far` settles at least one kink.
        trial = jnp.where((trial > near) & (trial < far), trial, near)
        return Bracket(passed, start, near, far, far_weight, trial, b.trials + 1)

    total, moment, first = jax.lax.reduce(
        (weight, moments, distance),
        (zero, zero, infinity),
        lambda a, b: (a[0] + b[0], a[1] + b[1], jnp.minimum(a[2], b[2])),
        (0,),
    )
    trial = need / (bend + total * (total / moment))  # as if the weight thinned out exponentially
    trial = jnp.where((trial > first) & (trial < jnp.inf), trial, first)
    start = Bracket(zero, zero, first, infinity, total, trial, np.int32(0))  # type: ignore[arg-type]
    return jax.lax.while_loop(undecided, narrow, start)
