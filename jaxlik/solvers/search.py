"""The loop that drives the Newton step. It keeps the best point, and judges when to stop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import Value, loop, once, record, select, static
from jaxlik.kinks import PROXIMITY
from jaxlik.linalg import diagonal, epsilon
from jaxlik.problem import Local
from jaxlik.solvers.newton import NewtonState, damped_newton
from jaxlik.solvers.region import Region

# Gains are in log-likelihood, so they have no units. One of 1e-10 per row leaves a parameter
# about 1e-5 of the noise from its best value; the two steps that verify it square that.
SETTLED_GAIN = 1e-10
QUICK_RATE = 1e-3  # of one gain to the last, up to which that holds
LIMIT_GAIN = 1e-7  # on the way to a limit: stop before a hand-written density loses its digits
LARGEST_GAIN = 1e-4  # however many rows there are, since a few may decide a parameter
RUNNING_LOG_STEP = 0.3  # a log that still moves this far, for no gain, is on its way to a limit
PATIENCE, LEAST_PROGRESS = 50, 1e-3  # steps, and the gain that they must bring

RUNNING, SETTLED, STALLED, OUT_OF_STEPS = np.arange(4, dtype=np.int32)


@record
class Plan:
    steps: Any
    damping: Any = 0.0
    relative: Any = None
    enough: Any = 0.0  # a gain from which one more step should do, if not the tolerance
    is_patient: bool = static(default=False)  # slow progress is no stall


class Search(NamedTuple):
    best: Local
    newton: NewtonState
    trial: Value
    steps: Value
    outcome: Value
    limit: Value  # ±1 for the coordinates that are running to a limit of their range
    probes: Value  # undamped steps tried since the last real gain
    milestone: Value  # the value and the gain of PATIENCE steps ago


def tolerance(local: Local, per_row: float = SETTLED_GAIN) -> Array:
    eps = epsilon(local.value)
    least = jnp.minimum(per_row * local.count, LARGEST_GAIN * per_row / SETTLED_GAIN)
    return jnp.maximum(least, 1e-2 * eps * local.count) + local.rounding


def descend(evaluate: Callable[[Array], Local], region: Region, theta: Array, plan: Plan) -> Search:
    """From θ until the gain that is left vanishes. `evaluate` is compiled once."""
    zero, size = np.zeros((), theta.dtype), len(theta)
    newton = damped_newton(plan.damping).init(theta)
    none = np.int32(0)
    start = Search(
        Local.nowhere(theta),
        newton,
        theta,
        none - 1,
        RUNNING,
        np.zeros(size, zero.dtype),
        none,
        np.full(2, zero + np.inf),
    )
    judge = _judge_compiled if region.is_smooth else _judge  # whose step may read a stream
    return loop(
        lambda search: search.outcome == RUNNING,
        lambda search: judge(search, evaluate(search.trial), region, plan),
        start,
    )


def _judge(search: Search, here: Local, region: Region, plan: Plan) -> Search:
    before, last = search.best, search.newton
    is_first = search.steps < 0
    is_finite = jnp.isfinite(here.value + jnp.sum(here.gradient + diagonal(here.curvature)))
    gained = before.value - here.value
    # A density that cancels blurs its value more than its gradient, so near the end trust that.
    steepness = [jnp.sum(at.gradient**2 / jnp.fmax(last.metric, 1e-30)) for at in (here, before)]
    is_flatter = (
        last.is_plain
        & (last.step.gain < 0.1)
        & (gained > -0.1)
        & (steepness[0] < steepness[1] / 16)
    )
    is_better = once(is_finite & ((gained >= -before.blur) | (is_flatter & region.is_smooth)))
    best = select(is_better, here, before)

    small = tolerance(best) + (0 if region.is_smooth else best.blur)
    ratio = jnp.where(last.step.gain > best.blur, jnp.maximum(gained, 0) / last.step.gain, 1)
    ratio = jnp.where(is_first, 0.5, jnp.where(is_better, ratio, -1))
    probe = ~is_first & ~last.is_plain & (last.step.gain <= small)
    probes = jnp.where(is_better & (gained > 10 * small), 0, search.probes + probe)
    optimizer = damped_newton(relative=False if plan.relative is None else plan.relative)
    change, newton = optimizer.update(
        best.gradient, last, best.theta, local=best, region=region, ratio=ratio, probe=probe
    )

    gain = newton.step.gain
    running = (
        np.array(region.capped)
        & (jnp.abs(change) > RUNNING_LOG_STEP)
        & (True if region.frame is None else ~region.is_whitened)
    )
    is_fading = jnp.all(~running | (jnp.abs(here.gradient) <= jnp.abs(before.gradient)))
    is_limit = is_better & is_fading & newton.step.is_convex & (gain <= tolerance(best, LIMIT_GAIN))
    is_limit |= gain <= best.rounding  # as when a scale has shrunk to the rounding of the data
    # Slow convergence goes on longer, so that the step still to take leaves as little to gain.
    rate = jnp.where(last.is_plain & region.is_smooth, gain / last.step.gain, 0)
    enough = (small - best.rounding) * QUICK_RATE / jnp.fmax(jnp.minimum(rate, 1), QUICK_RATE)
    enough = jnp.maximum(enough + best.rounding, plan.enough)
    is_settled = newton.is_plain & jnp.where(jnp.any(running), is_limit, gain <= enough)
    if not region.is_smooth:
        # Between vertices the model's own bend decides, which only the damping has learnt.
        is_bent = (probes > 0) & (newton.damping * PROXIMITY <= 1) & ~jnp.any(running)
        is_settled = (is_settled | (is_bent & (gain <= small))) & newton.step.is_convex
    if best.is_near_exact is not None:
        # `rounding` is then a large gain, but it does not apply to the noise's coordinates.
        noise_gain = jnp.sum(jnp.abs(best.gradient * change), where=running)
        is_settled &= ~best.is_near_exact | (noise_gain <= LIMIT_GAIN * best.count)

    steps = search.steps + 1
    now = jnp.stack([best.value, gain])
    is_due = (steps > 0) & (steps % PATIENCE == 0)
    is_idle = (search.milestone[0] - now[0] < LEAST_PROGRESS) & ~(now[1] < search.milestone[1] / 10)
    is_idle &= not plan.is_patient
    is_stalled = (is_due & is_idle) | (probes > 2) | ~jnp.isfinite(best.value)
    outcome = jnp.where(steps >= plan.steps, OUT_OF_STEPS, RUNNING)
    outcome = jnp.where(is_stalled, STALLED, outcome)
    outcome = jnp.where((is_settled | best.is_exact) & jnp.isfinite(best.value), SETTLED, outcome)
    outcome, limit = once(outcome), search.limit
    if any(region.capped):
        limit = jnp.sign(change) * (running & (outcome == SETTLED) & ~best.is_exact)
    milestone = jnp.where(is_due, now, search.milestone)
    return Search(
        best, newton, region.moved(best.theta, change), steps, outcome, limit, probes, milestone
    )


_judge_compiled = jax.jit(_judge)
