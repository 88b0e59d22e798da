"""The negative log-likelihood of all the data, with its priors, as a function of θ."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik import kernels
from jaxlik.control import Value, record
from jaxlik.factor import MAY_JUMP, MAY_KINK, Factor, Kink
from jaxlik.kernels import Mode, Sums
from jaxlik.linalg import epsilon, get_exact_tolerance, matmul
from jaxlik.parameters import Layout, flatten
from jaxlik.rows import Block, tile_of, total
from jaxlik.tracing import Traced

# Residuals within this many roundings of the terms of mu make `Local.rounding` exceed the gain of
# a step in the noise's parameters.
NEAR_EXACT_EPSILONS = 64


@record
class Prior:
    log_density: Traced
    kink: Any = None  # (where, slope), if the density is all kink


class Local(NamedTuple):
    """The objective around one θ."""

    theta: Value
    value: Value
    gradient: Value
    curvature: Value
    bend: Any  # what the Hessian has beyond the curvature, if asked for
    scores: Any
    count: Value  # type: ignore[assignment]
    rounding: Value  # the gain that rounding alone can feign
    is_exact: Value  # the scale is free, and the residuals are zero to rounding
    is_near_exact: Any = None  # float32 only: they are within NEAR_EXACT_EPSILONS

    @classmethod
    def nowhere(cls, theta: Array) -> "Local":
        """Worse than any point."""
        zero, zeros = np.zeros((), theta.dtype), np.zeros((len(theta),) * 2, theta.dtype)
        flags = np.False_, np.False_ if theta.dtype == np.float32 else None
        return cls(theta, zero + np.inf, zeros[0], zeros, None, None, zero + 1, zero, *flags)

    @property
    def hessian(self) -> Array:
        return self.curvature if self.bend is None else self.curvature + self.bend

    @property
    def blur(self) -> Array:
        """The rounding of `value`."""
        summing = 32 * epsilon(self.value) * (jnp.abs(self.value) + self.count)
        return summing + 4 * jnp.sqrt(self.rounding)


@record
class Problem:
    factors: tuple[Factor, ...]
    layout: Layout
    priors: dict[str, Prior]

    @property
    def is_least_squares(self) -> bool:
        """Whether β can be profiled out, leaving a sum of squares."""
        return len(self.factors) == 1 and self.factors[0].form.is_gaussian and not self.priors

    @property
    def is_linear(self) -> bool:
        """Whether the curvature is the whole Hessian."""
        return all(f.is_linear(k) for f in self.factors for k in range(len(f.predictors)))

    @property
    def is_ordinary(self) -> bool:
        """Whether it is linear least squares with no bounds, which w = Φ†y solves."""
        return self.is_least_squares and self.is_linear and not self.layout.bounds

    @property
    def has_noise(self) -> bool:
        return all(factor.form.has_noise for factor in self.factors)

    @property
    def has_model_priors(self) -> bool:
        return any(not self.layout.places[name][0].of_noise for name in self.priors)

    @property
    def has_kinks(self) -> bool:
        """Whether there are kinks whose place is known, which steps land on exactly."""
        in_priors = any(prior.kink is not None for prior in self.priors.values())
        return in_priors or any(factor.form.kink is Kink.AT_MU for factor in self.factors)

    @property
    def has_cones(self) -> bool:
        """Whether a length has a kink at 0. Steps then converge surely, but it may be slowly."""
        rough = (f for f in self.factors if f.form.kink is not Kink.NOWHERE)
        return any(factor.predictors[0].dimensions > 1 for factor in rough)

    @property
    def has_rough_noise(self) -> bool:
        return any(factor.form.kink is not Kink.NOWHERE for factor in self.factors)

    @property
    def has_m_estimator(self) -> bool:
        return any(factor.form.is_m_estimator for factor in self.factors)

    @property
    def has_sandwich_errors(self) -> bool:
        """Whether the default errors hold without trusting the noise's density."""
        return self.has_rough_noise or self.has_m_estimator

    @property
    def is_smooth(self) -> bool:
        return not (self.has_kinks or self.has_rough_noise)

    @property
    def _user_primitives(self) -> set[str]:
        traced: list[Any] = [prior.log_density for prior in self.priors.values() if not prior.kink]
        for factor in self.factors:
            traced += [*factor.predictors] + [factor.density] * (not factor.form.is_stable)
        return {name for one in traced for name in one.primitives}

    @property
    def may_hide_kinks(self) -> bool:
        """Whether a user's function may have a kink at a place that is not known."""
        is_rough = any(factor.form.kink is Kink.ELSEWHERE for factor in self.factors)
        return is_rough or bool(self._user_primitives & (MAY_KINK - {"pow"}))

    @property
    def may_jump(self) -> bool:
        """Whether one rounding more could change the value of a user's function by much."""
        return bool(self._user_primitives & MAY_JUMP)

    @property
    def has_classic_errors(self) -> bool:
        """Whether errors come from JᵀJ, as references give them for Gaussian noise."""
        is_gaussian = all(factor.form.is_gaussian for factor in self.factors)
        return is_gaussian and not self.priors and self.layout.of_noise.sum() <= 1

    @property
    def has_t_errors(self) -> bool:
        """Whether they also allow for one estimated scale."""
        names = {factor.form.scale_name for factor in self.factors}
        is_line = len(self.factors) == 1 and self.factors[0].predictors[0].is_solved
        is_gaussian = self.has_classic_errors or (is_line and not self.priors)
        return is_gaussian and len(names) == 1 and bool(self.layout.of_noise.any())

    def scalars_in(self, n_obs: Any) -> Any:
        """How many the residuals hold: a point's offset from a line has several."""
        sizes = [(f.predictors[0].dimensions, f.rows) for f in self.factors]
        if len(sizes) == 1:
            return n_obs * sizes[0][0]
        return n_obs + sum((size - 1) * rows.counted() for size, rows in sizes if size > 1)

    @property
    def scales(self) -> np.ndarray:
        """For each coordinate: the way that shrinks a noise's scale, or 0 if it is no scale."""
        ways = np.zeros(self.layout.size)
        for form in (factor.form for factor in self.factors):
            if form.scale and form.scale_name:
                ways[self.layout.positions([form.scale_name])] = -np.sign(form.scale.power)
        return ways

    @property
    def charts(self) -> list[list[Any]]:
        """What defines the solver's coordinates: for each factor, its predictors' and its own."""
        return [
            [*(p.chart for p in factor.predictors), factor.reference] for factor in self.factors
        ]

    def charted(self, charts: list[list[Any]]) -> "Problem":
        def on(factor: Factor, own: list[Any]) -> Factor:
            pairs = zip(factor.predictors, own, strict=False)
            new = tuple(p if chart is None else replace(p, chart=chart) for p, chart in pairs)  # type: ignore[type-var]
            return replace(factor, predictors=new, reference=own[-1])

        return replace(self, factors=tuple(map(on, self.factors, charts)))

    def as_likelihood(self) -> "Problem":
        """With each factor's own density as its objective, also where its scale is concomitant."""
        return replace(self, factors=tuple(replace(f, reference=None) for f in self.factors))

    def with_rows(self, rows: list[Any]) -> "Problem":
        pairs = zip(self.factors, rows, strict=True)
        return replace(self, factors=tuple(replace(factor, rows=own) for factor, own in pairs))

    def tiled(self) -> "Problem":
        """Long rows on one CPU are summed a tile at a time, whose temporaries stay in cache."""
        if jax.default_backend() != "cpu" or jax.device_count() > 1:
            return self
        tile = tile_of(self.layout.size)
        return self.with_rows(
            [
                replace(f.rows, tile=tile) if f.is_rowwise and f.rows.is_long else f.rows
                for f in self.factors
            ]
        )

    def named(self, theta: Array, keep_packed: bool = False) -> dict[str, Any]:
        """Every parameter as the user knows it; with `keep_packed`, as `Layout.name_values`."""
        name_values = self.layout.name_values if keep_packed else partial(zip, strict=True)
        found: dict[str, Any] = {}
        for factor in self.factors:
            for predictor, names in zip(factor.predictors, factor.form.names, strict=True):
                found |= name_values(names, predictor.report(self.layout.values(names, theta)))
            names = tuple(factor.form.noise_names)
            found |= zip(names, self.layout.values(names, theta), strict=True)
        return found

    def reported(self, theta: Array) -> Array:
        """The scalars of the free parameters as the user knows them."""
        named = self.named(theta, keep_packed=True)
        return flatten([named[slot.name] for slot in self.layout.slots]).astype(theta.dtype)

    def log_prior(self, theta: Array, holding_kinks: bool = False) -> Any:
        named = self.named(theta) if self.priors else {}
        return sum(
            prior.log_density(
                jax.lax.stop_gradient(named[name]) if holding_kinks and prior.kink else named[name]
            )
            for name, prior in self.priors.items()
        )

    def unrowed(self, theta: Array, holding_kinks: bool = False) -> Any:
        """The part of the objective that belongs to no row; None if there is none."""
        once = [
            factor.predictors[0].total(self.layout.values(factor.form.names[0], theta))
            for factor in self.factors
        ]
        found = [term for term in once if term is not None]
        if not found and not self.priors:
            return None
        return -(self.log_prior(theta, holding_kinks) + sum(found)).astype(theta.dtype)

    def compute_prior_information(self, theta: Array, frame: Array | None) -> Array:
        """Minus the Hessian of the smooth priors, in the frame."""

        def in_frame(z: Array) -> Array:
            move = z if frame is None else matmul(frame, z)
            return -jnp.asarray(self.log_prior(theta + move, holding_kinks=True), theta.dtype)

        return jax.hessian(in_frame)(0 * theta)

    def value(self, theta: Array) -> Array:
        """The objective alone, with no coordinate profiled out."""
        rows = sum(total(kernels.value, f.rows, f, self.layout, theta) for f in self.factors)
        rest = self.unrowed(theta)
        return jnp.asarray(rows if rest is None else rows + rest)

    def value_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        found = [total(kernels.sloped, f.rows, f, self.layout, theta) for f in self.factors]
        if self.unrowed(theta) is not None:
            found.append(jax.value_and_grad(self.unrowed)(theta))
        return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), found)

    def evaluate(self, theta: Array, mode: Mode) -> Local:
        """The objective and its derivatives. Least squares moves β to its best value first."""
        kernel = kernels.squares if self.is_least_squares and not mode.joint else kernels.general
        widths = mode.bandwidth or [None] * len(self.factors)
        found = [
            total(kernel, factor.rows, factor, self.layout, theta, replace(mode, bandwidth=width))
            for factor, width in zip(self.factors, widths, strict=True)
        ]
        return self.local(found, theta, mode)

    @jax.jit
    def local(self, by_factor: list[Sums], theta: Array, mode: Mode) -> Local:
        eps = epsilon(theta)
        is_exact = is_near_exact = jnp.asarray(False)
        for factor, sums in zip(self.factors, by_factor, strict=True):
            if self._has_open_scale(factor):
                is_zero = sums.squares <= get_exact_tolerance(theta) ** 2 * sums.size
                if factor.form.has_background:  # a model can be drawn through a few rows
                    few = 2 * len(self.layout.positions(factor.form.names[0]))
                    is_zero &= sums.exact_rows >= jnp.minimum(few + 1, sums.count)
                is_exact |= is_zero
                is_near_exact |= sums.squares <= (NEAR_EXACT_EPSILONS * eps) ** 2 * sums.size
        by_factor = [
            s
            if f.form.has_noise
            else s._replace(curvature=s.bend, bend=0 * s.bend if mode.bend else None)
            for f, s in zip(self.factors, by_factor, strict=True)
        ]
        sums = reduce(lambda a, b: jax.tree.map(jnp.add, a, b), by_factor)
        if self.is_least_squares and not mode.joint:
            theta, sums = self._with_best_beta(sums, theta, mode)
        value, gradient, curvature = sums[:3]
        if (rest := self.unrowed(theta)) is not None:

            def in_frame(z: Array) -> Array:
                move = z if mode.frame is None else matmul(mode.frame, z)
                return self.unrowed(theta + move, holding_kinks=True)

            value += rest
            gradient += jax.grad(in_frame)(0 * theta)
            curvature += jax.hessian(in_frame)(0 * theta)
        if mode.scores and self.priors:
            # A prior stands for other measurements, whose scores vary as its curvature implies.
            sums = sums._replace(
                scores=sums.scores + self.compute_prior_information(theta, mode.frame)
            )
        steps = [window.step for window in mode.bandwidth or () if hasattr(window, "step")]
        if mode.scores and steps and not any(p.kink for p in self.priors.values()):
            # On rounded data an estimate sticks to a step. Its error includes the way from there.
            pull = gradient * (reduce(jnp.maximum, steps) > 0)
            sums = sums._replace(scores=sums.scores + pull[:, None] * pull[None, :])
        rounding = eps**2 * sums.grain
        return Local(
            theta,
            value,
            gradient,
            curvature,
            sums.bend,
            sums.scores,
            sums.count,
            rounding,
            is_exact,
            is_near_exact if theta.dtype == np.float32 else None,
        )

    def _has_open_scale(self, factor: Factor) -> bool:
        name = factor.form.scale_name
        return name in self.layout.places and name not in self.layout.bounds | self.priors

    def _with_best_beta(self, sums: Sums, theta: Array, mode: Mode) -> tuple[Array, Sums]:
        """1/β = RSS / N, where RSS is kept above its own rounding."""
        layout, name = self.layout, self.factors[0].form.scale_name
        is_beta = self.scales.astype(theta.dtype)
        rss = sums.squares
        if name in layout.places:
            rss = jnp.maximum(rss, epsilon(theta) ** 2 * sums.size)
            rss = jnp.where(rss == 0, np.finfo(theta.dtype).tiny ** 0.5, rss)
            theta = layout.clip(jnp.where(is_beta, jnp.log(sums.count / rss), theta))
        beta = 1.0 if name is None else layout.values([name], theta)[0]
        way = is_beta if mode.frame is None else matmul(is_beta, mode.frame)
        slope = (beta * rss - sums.count) / 2 if name in layout.bounds else 0
        return theta, sums._replace(
            value=(beta * rss - sums.count * jnp.log(beta / (2 * np.pi))) / 2,
            gradient=beta * sums.gradient + slope * way,
            curvature=beta * sums.curvature + beta * rss / 2 * way[:, None] * way[None, :],
            bend=None if sums.bend is None else beta * sums.bend,
            grain=beta * sums.grain,
        )

    def constant(self) -> Any:
        """What the log-likelihood has beyond the objective: no parameter changes it."""
        found = [
            total(_constant, f.rows, f, self.layout) for f in self.factors if f.constant is not None
        ]
        first = self.factors[0]
        if self.is_least_squares and first.form.per_row:
            found.append(total(_half_log_precision, first.rows, first))
        return sum(found)


def _constant(block: Block, factor: Factor, layout: Layout) -> Array:
    names = dict(factor.form.noise)
    given = {
        key: block.extra[key]
        if key in block.extra
        else jnp.full_like(block.y, layout.fixed[names[key]])
        for key in factor.form.given
    }
    assert factor.constant is not None
    return _sum_kept(block, jax.vmap(factor.constant)(block.y, given))


def _half_log_precision(block: Block, factor: Factor) -> Array:
    return _sum_kept(block, jnp.log(factor.precision(block)) / 2)  # type: ignore[arg-type]


def _sum_kept(block: Block, values: Array) -> Array:
    return jnp.sum(
        values if block.count is None else jnp.where(block.count > 0, values * block.count, 0)
    )
