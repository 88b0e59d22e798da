"""Where the search begins: the user's values, and the rest from the data."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import select
from jaxlik.factor import Factor
from jaxlik.linalg import epsilon
from jaxlik.links import LINKS
from jaxlik.parameters import Layout
from jaxlik.problem import Problem
from jaxlik.rows import Block
from jaxlik.signatures import Constraint
from jaxlik.solvers.subsets import resistant_weights

SCAN_ROWS = 256
EDGE = 1e-3  # a fraction that starts at 0 or 1 starts this far inside


def starting_point(problem: Problem, solves_itself: bool = False) -> tuple[Problem, Array]:
    """The problem with its charts, and θ. If it `solves_itself`, only the charts matter."""
    layout, factors = problem.layout, []
    values: dict[str, Any] = {}
    for factor in problem.factors:
        known = layout.fixed | (values if solves_itself else layout.start | values)
        factor, found = _of_factor(factor, layout, known, solves_itself, problem.has_model_priors)
        factors.append(factor)
        values = found | values
    problem = replace(problem, factors=tuple(factors))
    if solves_itself:
        return problem, jnp.zeros(layout.size, layout.dtype)
    for slot in layout.slots:
        if slot.constraint is Constraint.UNIT:
            values[slot.name] = jax.tree.map(_inside, values[slot.name])
    return problem, layout.clip(layout.pack(values))


def _inside(fraction: Array) -> Array:
    return jnp.where(fraction == 0, EDGE, jnp.where(fraction == 1, 1 - EDGE, fraction))


def _of_factor(
    factor: Factor, layout: Layout, known: dict[str, Any], charts_only: bool, is_map: bool
) -> tuple[Factor, dict[str, Any]]:
    block, form, model = factor.rows, factor.form, factor.predictors[0]
    weights = factor.row_weights
    given = [known.get(name) for name in form.names[0]]
    if charts_only and model.is_linear:
        return replace(factor, predictors=(model.charted(block.x[0], weights),)), {}  # type: ignore[attr-defined]
    target, trusted = _on_link_scale(factor, layout), jnp.ones_like(block.y)
    is_known = form.is_gaussian or model.is_solved or all(value is not None for value in given)
    is_resistant = form.has_background or (model.is_shape and not is_known)
    if is_resistant and model.minimal_rows(block.x[0]):
        fixed = [layout.fixed.get(name) for name in form.names[0]]
        trusted = resistant_weights(factor, target, given, fixed)
        share = dict(form.noise).get("outlier_fraction")
        if share in layout.places:
            known = known | {share: jnp.sum(block.weigh(1 - trusted)) / block.counted()}
    model, estimates = model.estimate(given, block.x[0], target, weights * trusted)
    if is_map and model.is_linear:
        # A start through every row is the spike at β = ∞. A mode, if any, lies on the way to it.
        flat = jnp.full_like(target, jnp.sum(weights * target) / jnp.sum(weights))
        left, whole = (
            jnp.sum(weights * (target - mu) ** 2) for mu in (model(estimates, block.x[0]), flat)
        )
        is_spike = (left <= epsilon(left) ** 0.5 * whole) | (
            jnp.sum(weights > 0) <= (model.minimal_rows(block.x[0]) or 0)
        )
        estimates = select(is_spike, model.estimate(given, block.x[0], flat, weights)[1], estimates)
    values = layout.name_values(form.names[0], estimates)
    factor = replace(factor, predictors=(model, *factor.predictors[1:]))
    if charts_only or not form.has_noise:
        return factor, values

    own = estimates
    if form.names[0] not in layout.packed:  # whose estimates include the fixed values already
        own = [layout.fixed.get(name, values[name]) for name in form.names[0]]
    channel = model(own, block.x[0]).astype(layout.dtype)
    mu = LINKS[form.link].mean(channel)
    # Above the data's rounding, so that an exact start has a finite density.
    floor = epsilon(mu) * (1e3 * jnp.abs(mu) + 10 * jnp.abs(model.hidden_size(own)))
    deviation = jnp.abs(block.y - mu) + floor
    channel = channel if form.link_in_density else mu
    noise = _of_noise(factor, layout, known, channel, deviation, trusted)
    values |= {name: noise[key] for key, name in form.noise}
    predictors = [model]
    for index, (key, constraint) in enumerate(form.varied, 1):
        level = jnp.full_like(block.y, constraint.invert(noise[key]))
        given = [known.get(name) for name in form.names[index]]
        predictor, estimates = factor.predictors[index].estimate(
            given, block.x[index], level, weights
        )
        predictors.append(predictor)
        values |= layout.name_values(form.names[index], estimates)
    return replace(factor, predictors=tuple(predictors)), values


def _on_link_scale(factor: Factor, layout: Layout) -> Array:
    """y, moved off the ends of the link's range and carried to its scale."""
    y, form = factor.rows.y, factor.form
    if form.link == "log":
        y = jnp.maximum(y, jnp.min(y, where=y > 0, initial=np.inf) / 2)
        y = jnp.where(jnp.isfinite(y), y, 0.5)
    elif form.link != "identity":
        key = form.support.at_most
        trials = factor.rows.extra.get(
            key, layout.fixed.get(dict(form.noise).get(key or "", ""), 1)
        )
        y = (y + 0.25) / (trials + 0.5) if form.support.integer else jnp.clip(y, 0.02, 0.98)
    return LINKS[form.link].predictor(y)


def _of_noise(
    factor: Factor,
    layout: Layout,
    known: dict[str, Any],
    channel: Array,
    deviation: Array,
    trusted: Array,
) -> dict[str, Any]:
    """A value for each of the noise's arguments, as if none varied from row to row."""
    block, form = factor.rows, factor.form
    values = {key: known[name] for key, name in form.noise if name in known}
    constraints = {
        key: layout.places[name][0].constraint for key, name in form.noise if key not in values
    }
    constraints |= dict(form.varied)
    if not constraints:
        return values

    precision, scale = factor.precision(block), form.scale
    unit = 1 if precision is None or scale is None else precision ** (1 / scale.power)
    counts = block.weigh(trusted)
    spread = jnp.sum(jnp.where(counts > 0, counts * deviation / unit, 0)) / jnp.sum(counts)
    spread = jnp.where(spread > 0, spread, 1)
    if scale and scale.is_declared and scale.name in constraints and form.support.is_real_line:
        del constraints[scale.name]
        values[scale.name] = scale.unit * spread**scale.power
    if not constraints:
        return values

    rows = Block(channel, block.y, block.count, block.extra).thinned(SCAN_ROWS)
    plain = replace(form, noise=tuple((key, key) for key in values | constraints), varied=())

    def loss(trial: dict[str, Any]) -> Array:
        fixed = replace(layout, fixed=trial)
        found = jnp.sum(rows.weigh(replace(factor, form=plain).losses(fixed, [rows.x], [], rows)))
        return jnp.where(jnp.isfinite(found), found, np.inf)

    # One at a time, since a parameter's units are unknown: it may be any low power of the spread.
    grids = jnp.stack([_candidates(constraint, spread) for constraint in constraints.values()])

    def improve(turn: Array, current: Array) -> Array:
        trials = jnp.where(
            (jnp.arange(len(grids)) == turn % len(grids))[:, None], grids, current[:, None]
        )
        losses = jax.vmap(
            lambda trial: loss(values | dict(zip(constraints, trial, strict=True))), 1
        )(trials)
        return trials[:, jnp.argmin(losses)]

    best = jax.lax.fori_loop(0, 2 * len(grids) - 1, improve, grids[:, 0])
    return values | dict(zip(constraints, best, strict=True))


def _candidates(constraint: Constraint, spread: Array) -> Array:
    powers = spread ** np.repeat([0, 1, -1, 2, -2], 3).astype(spread.dtype)
    positive = powers * np.tile([1, 0.2, 5], 5).astype(spread.dtype)
    if constraint is Constraint.UNIT:
        return jnp.asarray(np.roll(np.linspace(0.05, 0.95, 18), 9), spread.dtype)
    logs = jnp.log(spread) * np.array([0, 1, -2], spread.dtype)
    return jnp.concatenate(
        [positive, positive[:3] * 30 if constraint is Constraint.POSITIVE else logs]
    )
