"""The likelihood around its maximum, with the other parameters refitted at each point."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxlik.inference import errors
from jaxlik.inference.fitted import prepared
from jaxlik.inference.profile import STIFFNESS, deviances, ends_at, refit_setting, under_spring
from jaxlik.inference.record import Own
from jaxlik.inference.scalars import aligned, constrained, limits, unconstrained
from jaxlik.linalg import matmul
from jaxlik.plot.drawing import DATA, MODEL, axes, check, legend, set_labels
from jaxlik.problem import Problem
from jaxlik.result import Fit
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError, Status
from jaxlik.summary import rounded

MANY_ROWS = 20_000  # with more, the likelihood is so nearly quadratic that a few refits show it
REACHES = 1.4, 2.5, 4  # of the grid, over the widest contour's as an ellipse, until that closes


def profile(fit: Fit, name: str | None = None, ax: Any = None, *, level: float = 0.95) -> Any:
    """The profile likelihood of one of `fit.names`, by default the first, and its interval."""
    fit, (index,) = _chosen(fit, [name])
    centre, error = float(fit._figures.estimates[index]), float(fit._figures.stderr[index])
    width = errors.compute_t_quantile(errors.get_scalar_degrees(fit)[index], (1 + level) / 2)
    unit = np.sqrt(deviances(fit, level)[index])
    shares = np.array([1, 1.3]) if fit.n_obs > MANY_ROWS else np.arange(1, 14) / 10
    cuts = [Own(np.full(len(fit.names), (share * unit) ** 2 / 2)) for share in shares]
    ends = np.array([fit._default._ask(ends_at, cut, chosen=(index,))[:2] for cut in cuts])
    ((low, high),) = ends[shares == 1, :, index]
    values = np.concatenate([ends[::-1, 0, index], [centre], ends[:, 1, index]])
    roots = unit * np.concatenate([-shares[::-1], [0], shares])
    bounds = [end[index] for end in limits(fit._problem.layout)]
    is_found = (np.isfinite(values) & ~np.isin(values, bounds)) | (roots == 0)
    values, roots = values[is_found], roots[is_found]
    fine = np.linspace(roots[0], roots[-1], 200)
    curve = (
        scipy.interpolate.PchipInterpolator(roots, values)(fine)
        if len(roots) > 1
        else fine + centre
    )

    ax = axes(ax)
    ax.plot(curve, fine**2, color=MODEL, label="profile")
    if 0 < error < np.inf:
        wald = np.linspace(-shares[-1], shares[-1], 200)
        parabola = centre + wald * width * error, (wald * unit) ** 2
        ax.plot(*parabola, "--", color=DATA, linewidth=1, label="from the standard error")
    shown = np.clip([low, high], *ax.get_xlim())
    label = f"{100 * level:g}% interval, {rounded(low, error)} to {rounded(high, error)}"
    ax.axvspan(*shown, color=MODEL, alpha=0.15, linewidth=0, label=label)
    ax.set(ylim=(0, 2.2 * unit**2))
    set_labels(ax, fit.names[index], "2 × drop in log-likelihood")
    legend(ax)
    return ax


def contour(
    fit: Fit,
    x: str | None = None,
    y: str | None = None,
    ax: Any = None,
    *,
    levels: Sequence[float] = (0.68, 0.95),
) -> Any:
    """Joint confidence regions of two of `fit.names`, by default the first two."""
    fit, chosen = _chosen(fit, [x, y])
    levels, correlation = sorted(levels), fit._default.correlation()[chosen]
    if not (levels and levels[0] > 0 and levels[-1] < 1):
        raise InputError(f"levels must be between 0 and 1, as 0.95 is; got {levels}.")
    if not (abs(correlation) < 1 and abs(fit.correlation()[chosen]) < 1):
        raise InputError("A contour needs two different parameters, both with finite errors.")
    # χ² with two degrees of freedom, widened as the profile intervals are; for Student's, F.
    widening = deviances(fit, levels[-1])[list(chosen)].mean() / scipy.special.chdtri(
        1, 1 - levels[-1]
    )
    if errors.uses_t(fit):
        widening = fit._problem.scalars_in(fit.n_obs) / fit.dof
    cuts = -np.log1p(-np.array(levels)) * widening
    for reach in REACHES:
        *found, heights = _on_grid(fit, chosen, reach * np.sqrt(2 * cuts[-1]))
        heights = heights * _compute_sandwich_factors(fit, chosen, found)
        is_inside = heights**2 < cuts[-1]
        if is_inside.sum() == is_inside[1:-1, 1:-1].sum():
            break

    ax = axes(ax)
    for level, cut, alpha in zip(levels, cuts, np.linspace(0.45, 0.2, len(cuts)), strict=True):
        ax.contourf(*found, heights, [-1, np.sqrt(cut)], colors=MODEL, alpha=alpha)
        ax.fill([], [], color=MODEL, alpha=alpha, label=f"{100 * level:g}% region")
    ax.contour(*found, heights, np.sqrt(cuts), colors=MODEL, linewidths=1)
    ax.plot(*fit._figures.estimates[list(chosen)], "+", color=DATA, markersize=10, label="estimate")
    near = heights < 1.25 * np.sqrt(cuts[-1])
    xlim, ylim = ((values[near].min(), values[near].max()) for values in found)
    ax.set(xlim=xlim, ylim=ylim)
    set_labels(ax, *(fit.names[index] for index in chosen))
    legend(ax)
    return ax


def _compute_sandwich_factors(
    fit: Fit, chosen: tuple[int, ...], points: list[np.ndarray]
) -> np.ndarray | float:
    """What the heights at `points` are multiplied by, so that regions have the sandwich's shape.

    This is the vertical adjustment of Chandler and Bate (2007), relative to the mean ratio of
    variances, which the cut-offs already hold.
    """
    if not (fit._errors.kind == "sandwich" if fit._errors else fit._problem.has_sandwich_errors):
        return 1.0
    sandwich, observed = (
        one.covariance()[np.ix_(chosen, chosen)] for one in (fit, fit.with_errors("observed"))
    )
    moves = np.stack(points, axis=-1) - fit._figures.estimates[list(chosen)]
    sandwich_squares, observed_squares = (
        np.einsum("...i,ij,...j", moves, np.linalg.inv(matrix), moves)
        for matrix in (sandwich, observed)
    )
    mean_ratio = np.mean(np.diag(sandwich) / np.diag(observed))
    with np.errstate(invalid="ignore"):  # 0 / 0 at the estimate
        return np.nan_to_num(np.sqrt(mean_ratio * sandwich_squares / observed_squares), nan=1)


def _on_grid(fit: Fit, chosen: tuple[int, ...], reach: float) -> list[np.ndarray]:
    """The two scalars, and the root of the drop in log-likelihood."""
    side = np.linspace(-reach, reach, 4 if fit.n_obs > MANY_ROWS else 31)
    grid = np.stack(np.meshgrid(side, side, indexing="ij"), axis=-1)
    places, drops = fit._default._ask(_surface, grid.reshape(-1, 2), chosen=chosen)
    found = [values.reshape(grid.shape[:2]) for values in (*places.T, drops)]
    if fit.n_obs > MANY_ROWS:
        fine = np.linspace(-reach, reach, 61)
        found = [
            scipy.interpolate.RectBivariateSpline(side, side, values)(fine, fine)
            for values in found
        ]
    return [*found[:2], np.sqrt(found[2].clip(0))]


def _chosen(fit: Fit, wanted: list[str | None]) -> tuple[Fit, tuple[int, ...]]:
    """The whole fit, and the places of these scalars; for None, of the first that is not taken."""
    check(fit)
    if not fit.ok or fit.status == Status.EXACT_FIT:
        raise InputError(f"This fit has no maximum to draw the likelihood around: {fit.message}")
    others = (name for name in fit.names if name not in wanted)
    names = [next(others, None) if name is None else name for name in wanted]
    if unknown := [name for name in names if name not in fit.names]:
        raise InputError(
            f"Choose {len(names)} of the free scalars {fit.names}; got {unknown[0]!r}."
        )
    return replace(fit, _term=None), tuple(fit.names.index(str(name)) for name in names)


def _surface(
    problem: Problem, solution: Solution, grid: Array, *, chosen: tuple[int, ...]
) -> tuple[Array, Array]:
    """Two scalars, and the drop in log-likelihood, at points given in their whitened errors."""
    problem, layout, best = prepared(problem, solution), problem.layout, solution.theta
    region, mode = refit_setting(problem, solution)
    reference, floor, pair = problem.reported(best), problem.value(best), np.array(chosen)

    def scalars(theta: Array) -> Array:
        return unconstrained(layout, aligned(problem, problem.reported(theta), reference))

    centre = scalars(best)
    q, r = jnp.linalg.qr(matmul(jax.jacfwd(scalars)(best)[pair], solution.root).T)

    def at(point: Array) -> tuple[Array, Array]:
        def spring(theta: Array) -> Array:
            moved = jax.scipy.linalg.solve_triangular(
                r.T, (scalars(theta) - centre)[pair], lower=True
            )
            return STIFFNESS / 2 * jnp.sum((moved - point) ** 2)

        start = layout.clip(best + matmul(solution.root, matmul(q, point)))
        value = under_spring(problem, region, mode, spring, start).best.value
        return constrained(layout, centre.at[pair].add(matmul(r.T, point)))[pair], value - floor

    return jax.lax.map(at, grid.astype(layout.dtype))
