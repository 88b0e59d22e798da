"""Among outliers the likelihood has a maximum for each set of rows that might be the inliers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import loop, select
from jaxlik.factor import Factor
from jaxlik.problem import Problem
from jaxlik.rows import SMALL_ROWS, Block
from jaxlik.solvers.verdict import Verdict
from jaxlik.status import is_ok

# The further starts among outliers: the log of how much the precision grows in each, the logit of
# their share, and the gain in log-likelihood that a few rows agreeing by chance seldom bring.
NARROWER, RESTARTED_SHARE, EVIDENCE = (3.0, 6.0, -2.0), -1.0, 3.0


def at_other_scales(
    problem: Problem, theta: Array, search: Callable[[Array], tuple[Verdict, Array]]
) -> tuple[Verdict, Any]:
    """The search from θ; among outliers, the best of that and others with the noise rescaled.

    A start that misses the data makes the noise wide enough to cover the outliers too. With few
    rows, so may one from subsets, or it may keep to a part of the inliers.
    """
    factors, layout = [f for f in problem.factors if f.form.has_background], problem.layout
    restarts = max(map(_restarts, factors), default=0)
    if not problem.scales.any() or not restarts:
        return search(theta)
    shares = layout.mask({dict(f.form.noise).get("outlier_fraction", "") for f in factors})
    ways, size = problem.scales.astype(theta.dtype), int((~layout.of_noise).sum())

    def attempt(state: Any) -> Any:
        turn, best, steps = state
        shift = jnp.asarray((0, *NARROWER), theta.dtype)[turn]
        begin = layout.clip(jnp.where(shares, RESTARTED_SHARE, best.theta + shift * ways))
        found, taken = search(jnp.where(turn == 0, theta, begin))
        # A curve can be drawn through a row per parameter, and those rows are no evidence.
        narrowing = jnp.sum(ways * (found.theta - best.theta))
        unearned = jnp.where(narrowing > 0, size * narrowing / 2 + EVIDENCE, 1e-3)
        is_better = is_ok(found.status) & (found.value + unearned < best.value)
        return turn + 1, *select((turn == 0) | is_better, (found, steps + taken), (best, steps))

    def goes_on(state: Any) -> Any:
        turn, best, _ = state
        return (turn == 0) | ((turn <= restarts) & is_ok(best.status) & ~best.is_exact)

    return loop(goes_on, attempt, (0, Verdict.failed(theta)._replace(loose=None), np.int32(0)))[1:]


def _restarts(factor: Factor) -> int:
    if not isinstance(factor.rows, Block):
        return 0
    if len(factor.rows) <= SMALL_ROWS:
        return len(NARROWER)
    return int(not factor.predictors[0].minimal_rows(factor.rows.x[0]))
