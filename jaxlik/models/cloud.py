"""The centroid and the principal axes of a cloud of points, however thin or far away it is."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import loop
from jaxlik.linalg import FEW_COLUMNS, diagonal, epsilon, gram, matmul, one_at_a_time, times

JACOBI_SWEEPS = 5  # convergence is quadratic: a 3 × 3 matrix reaches rounding in four
MOST_PASSES = 3  # each resolves another factor of 10⁷ between length and thickness


class Cloud(NamedTuple):
    centre: Array  # (D,)
    axes: Array  # (D, D): orthonormal rows, the thinnest direction first
    spread: Array  # (D,): the root mean square along each
    centroid: Any = None  # from the centre, for a shape that reports where it is nearest

    @classmethod
    def of(cls, points: Array, weight: Array) -> "Cloud":
        # Indexing by a scalar would send sharded points whole to every device.
        (first,) = points[jnp.argmax(weight, keepdims=True)]
        unturned = cls(first, jnp.eye(len(first), dtype=first.dtype), first)
        return unturned.refined(lambda cloud: cloud.moments(points, weight))

    def moments(self, points: Array, weight: Array | None) -> Array:
        """The sums of products of 1 and the coordinates along these axes."""
        if len(self.centre) > FEW_COLUMNS:
            is_unturned = jnp.all(self.axes == np.eye(len(self.axes)))
            turned = jax.lax.cond(
                is_unturned,
                lambda a: a,
                lambda a: matmul(a, self.axes.T),
                points - self.centre[None, :],
            )
            return gram(jnp.pad(turned, ((0, 0), (1, 0)), constant_values=1).T, weight)
        offsets = [column - at for column, at in zip(points.T, self.centre, strict=True)]
        along = [sum(map(jnp.multiply, offsets, axis)) for axis in self.axes]
        return gram(jnp.stack([jnp.ones_like(offsets[0]), *along]), weight)

    def refined(self, moments: Callable[["Cloud"], Array]) -> "Cloud":
        """The centroid and the principal axes. A thin cloud is measured again along its own."""

        def again(state: Any) -> Any:
            cloud, _, passes = state
            return *_turned(cloud, moments(cloud)), passes + 1

        return loop(lambda s: ~s[1] & (s[2] < MOST_PASSES), again, (self, np.False_, 0))[0]

    def is_flat_along(self, axis: int) -> Array:
        """Whether the spread along an axis is no more than the rounding of the coordinates."""
        reach = jnp.sum(jnp.abs(self.centre)) + self.spread[-1]
        return ~(self.spread[axis] > 16 * epsilon(reach) * reach)


@jax.jit
def _turned(cloud: Cloud, sums: Array) -> tuple[Cloud, Array]:
    mean, second = sums[0, 1:] / sums[0, 0], sums[1:, 1:] / sums[0, 0]
    variances, turn = _principal(second - mean[:, None] * mean[None, :])
    axes = jax.vmap(partial(times, cloud.axes.T))(turn)
    error = epsilon(sums) * jnp.sum(turn[0] ** 2 * diagonal(second))
    is_precise = error <= epsilon(sums) ** 0.6 * variances[0]
    return Cloud(
        cloud.centre + times(cloud.axes.T, mean), axes, jnp.abs(variances) ** 0.5
    ), is_precise


def _principal(scatter: Array) -> tuple[Array, Array]:
    """Rising eigenvalues, and their eigenvectors as rows.

    Jacobi's rotations keep each eigenvalue's own digits, however small, and batch well.
    """
    size = len(scatter)
    if size > 4:
        variances, vectors = one_at_a_time(jnp.linalg.eigh)(scatter)
        return variances, vectors.T
    pairs = list(itertools.combinations(range(size), 2))

    def sweep(_: Any, state: Any) -> Any:
        a, v = [list(row) for row in state[0]], list(state[1])
        for j, k in pairs:
            gap, twice = a[k][k] - a[j][j], 2 * a[j][k]
            reach = jnp.abs(gap) + jnp.sqrt(gap**2 + twice**2)
            tangent = jnp.where(gap < 0, -twice, twice) / jnp.where(reach > 0, reach, 1)
            cosine = 1 / jnp.sqrt(1 + tangent**2)
            sine = tangent * cosine
            a[j][j], a[k][k] = a[j][j] - tangent * a[j][k], a[k][k] + tangent * a[j][k]
            a[j][k] = a[k][j] = jnp.zeros_like(gap)
            for i in set(range(size)) - {j, k}:
                a[i][j], a[i][k] = (
                    cosine * a[i][j] - sine * a[i][k],
                    sine * a[i][j] + cosine * a[i][k],
                )
                a[j][i], a[k][i] = a[i][j], a[i][k]
            v[j], v[k] = cosine * v[j] - sine * v[k], sine * v[j] + cosine * v[k]
        return a, v

    unit = jnp.trace(scatter)
    unit = jnp.where(unit > 0, unit, 1)
    start = [list(row) for row in scatter / unit], list(jnp.eye(size, dtype=scatter.dtype))
    a, v = jax.lax.fori_loop(0, JACOBI_SWEEPS, sweep, start)
    variances = [a[j][j] * unit for j in range(size)]
    for j, k in pairs:
        swap = variances[k] < variances[j]
        for row in (variances, v):
            row[j], row[k] = jnp.where(swap, row[k], row[j]), jnp.where(swap, row[j], row[k])
    return jnp.stack(variances), jnp.stack(v)
