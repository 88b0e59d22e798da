"""Steps that land exactly on kinks: the model is linearised, and the kinks are kept as they are."""

from dataclasses import fields
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxlik.control import record
from jaxlik.derivatives import jacobian
from jaxlik.factor import Factor, Kink
from jaxlik.kinks import slopes
from jaxlik.linalg import LOST, epsilon, gram, matmul, restricted
from jaxlik.parameters import Layout, flatten, spread_out
from jaxlik.problem import Local, Problem
from jaxlik.rows import Block, Stream
from jaxlik.solvers import folding, pinball
from jaxlik.solvers.edges import Kinks
from jaxlik.solvers.pinball import Optimum
from jaxlik.solvers.region import Region, Step, box_newton, predicted_gain


def _model_size(layout: Layout) -> int:
    return int((~layout.of_noise).sum())


def _of_rows(block: Block, factor: Factor, layout: Layout, theta: Array, frame: Any) -> Kinks:
    block = factor.filled(block)
    mu, columns = jacobian(factor, 0, layout, theta, block, repair=frame is not None)
    design = spread_out(columns, layout.positions(factor.form.names[0]), _model_size(layout))
    varied = factor.channels(layout, theta, block)[1:]
    noise = layout.part(factor.form.noise_names, theta)
    above, below, *_ = slopes(factor, layout, [mu, *varied, *noise], block)
    return Kinks(_in_frame(design, frame), block.y - mu, block.weigh(above), block.weigh(below))


def _of_prior(problem: Problem, name: str, theta: Array, frame: Any) -> Kinks:
    def distance(theta: Array) -> Array:
        return flatten(
            jax.tree.map(lambda v: v - problem.priors[name].kink[0], problem.named(theta)[name])
        )

    design = jax.jacfwd(distance)(theta).T[: _model_size(problem.layout)]
    slope = jnp.broadcast_to(jnp.ravel(problem.priors[name].kink[1]), design.shape[1:]).astype(
        theta.dtype
    )
    return Kinks(_in_frame(design, frame), -distance(theta), slope, slope)


def add_active_prior_curvature(problem: Problem, local: Local) -> Local:
    """With more parameters than rows, the curvature plus the information of each active lasso term.

    The rows alone leave the Hessian singular. The maximum is still unique if the columns of the
    weights that are off their prior's breakpoint are independent, which this matrix shows.
    """
    size, curvature = _model_size(problem.layout), local.curvature
    for name in (name for name, prior in problem.priors.items() if prior.kink is not None):
        design, distance, slope, _ = _of_prior(problem, name, local.theta, None)
        terms = matmul(jnp.abs(local.theta[:size]), jnp.abs(design))
        is_active = (jnp.abs(distance) <= LOST * epsilon(terms) * terms) & (local.count < size)
        information = gram(design, jnp.where(is_active, slope**2, 0))
        curvature += jnp.pad(information, (0, len(curvature) - size))
    return local._replace(curvature=curvature)


def _in_frame(design: Array, frame: Any) -> Array:
    return design if frame is None else matmul(frame[: len(design), : len(design)].T, design)


def exact_step(problem: Problem, theta: Array, frame: Any, room: Any, **smooth: Any) -> Optimum:
    """The model's best move, given the `gradient` and `curvature` of all but the kinks."""
    layout, first = problem.layout, problem.factors[0]
    if room is not None:
        smooth |= {"low": room[0][: _model_size(layout)], "high": room[1][: _model_size(layout)]}
    if isinstance(first.rows, Stream) and first.form.kink is Kink.AT_MU:
        return folding.minimize(_of_rows, first.rows, (first, layout, theta, frame), **smooth)
    pieces = [
        _of_rows(f.rows, f, layout, theta, frame)
        for f in problem.factors
        if f.form.kink is Kink.AT_MU
    ]
    pieces += [
        _of_prior(problem, name, theta, frame)
        for name, p in problem.priors.items()
        if p.kink is not None
    ]
    return pinball.minimize(jax.tree.map(lambda *a: jnp.concatenate(a, axis=-1), *pieces), **smooth)


@record
class KinkedRegion(Region):
    problem: Any = None

    is_smooth: ClassVar[bool] = False

    def step(self, local: Local, damped: Array) -> Step:
        size, room = _model_size(self.problem.layout), self.room(local.theta)
        free = jnp.ones(len(damped), bool) if self.free is None else self.free
        gradient, damped = (
            jnp.where(free, local.gradient, 0),
            restricted(damped, free & (jnp.diag(damped) != 0)),
        )
        frame = None if self.frame is None else jnp.where(free[None, :], self.frame, 0)
        # With no coordinate of the model limited, the solver compiles without a box.
        limits = room if self.box is not None or any(self.capped[:size]) else None
        optimum = exact_step(
            self.problem,
            local.theta,
            frame,
            limits,
            gradient=gradient[:size],
            curvature=damped[:size, :size],
        )
        noise = jax.tree.map(lambda a: a[size:], (gradient, free, room))
        move, is_convex = _noise_step(noise[0], damped[size:, size:], *noise[1:])
        gain = jnp.abs(optimum.gain) + predicted_gain(noise[0], local.curvature[size:, size:], move)
        return Step(jnp.concatenate([optimum.step, move]), gain, optimum.converged & is_convex)


@jax.jit
def _noise_step(gradient: Array, curvature: Array, free: Array, room: Any) -> tuple[Array, Any]:
    return box_newton(gradient, curvature, free, room) if len(gradient) else (gradient, True)


def region_of(problem: Problem) -> Region:
    region = Region.of(problem)
    if not problem.has_kinks or _model_size(problem.layout) == 0:
        return region
    return KinkedRegion(
        **{f.name: getattr(region, f.name) for f in fields(region)}, problem=problem
    )
