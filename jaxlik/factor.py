"""One data set's share of the likelihood: rows, what predicts them, and their density."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlik.control import record, static
from jaxlik.links import LINKS
from jaxlik.m_estimation import ScaleReference, compute_concomitant_losses
from jaxlik.models.base import Predictor
from jaxlik.noise.definition import Support
from jaxlik.parameters import Layout
from jaxlik.rows import Block
from jaxlik.signatures import Constraint
from jaxlik.tracing import Traced

# Keys of `Block.extra` that are not noise parameters.
RELATIVE, LOW, HIGH = "<relative>", "<low>", "<high>"
# A function made without these primitives is smooth.
MAY_KINK = frozenset(
    {"abs", "sign", "max", "min", "clamp", "select_n", "sqrt", "pow", "cond"}
    | {"reduce_max", "reduce_min"}
)
# And one without these is continuous.
MAY_JUMP = frozenset(
    {"floor", "ceil", "round", "rem", "sign", "lt", "le", "gt", "ge", "eq", "ne"}
    | {"lt_to", "le_to", "gather", "dynamic_slice", "convert_element_type"}
)


class Kink(enum.Enum):
    """Where a density's slope jumps."""

    NOWHERE = enum.auto()
    AT_MU = enum.auto()
    ELSEWHERE = enum.auto()


class Scale(NamedTuple):
    """The noise parameter that sets the scale: it equals `unit · scale ** power`."""

    name: str
    power: float
    unit: float
    is_declared: bool  # otherwise it is a `beta`, and only the sign of the power is known


@dataclass(frozen=True)
class Form:
    """What is known of a factor without its numbers."""

    names: tuple[tuple[str, ...], ...]  # of each predictor's parameters
    noise: tuple[tuple[str, str], ...]  # the density's keyword, and the parameter's name
    varied: tuple[tuple[str, Constraint], ...]  # the keywords that predictors 1, 2, ... give
    per_row: tuple[tuple[str, Constraint], ...]  # the keywords that `Block.extra` gives
    given: tuple[str, ...]  # the keywords that the constant takes
    scale: Scale | None
    support: Support
    link: str
    is_gaussian: bool
    costs: tuple[float, float] | None
    kink: Kink
    has_noise: bool  # otherwise the predictor gives each row's log-likelihood itself
    is_stable: bool  # the density keeps its digits at its family's limits
    has_background: bool
    is_screened: bool  # the rows were checked on the host
    drops_nan: bool
    has_holes: bool  # rows of count zero may hold anything
    is_m_estimator: bool = False  # with Huber's scale and errors, not the likelihood's
    is_small: bool = False  # so that the number of kernels counts for more than their speed
    is_member: bool = False  # of a batch

    @property
    def link_in_density(self) -> bool:
        """Least squares and kinks are stated on the scale of y; the rest on the link's."""
        return not self.is_gaussian and self.kink is Kink.NOWHERE

    @property
    def noise_names(self) -> list[str]:
        return [name for _, name in self.noise]

    @property
    def scale_name(self) -> str | None:
        """The parameter that sets the scale, if one value serves all rows."""
        return dict(self.noise).get(self.scale.name) if self.scale else None


@record
class Factor:
    """Each predictor gives a channel: one value per row, on which that row's density depends.

    `rows.x` has one entry per predictor.
    """

    form: Form = static()
    rows: Any  # a Block or a Stream
    predictors: tuple[Predictor, ...]
    density: Traced  # (y, channel 0, keywords), of one row
    constant: Traced | None  # the part of it that no parameter changes, where that is left out
    span: Any = None  # of a flat background
    reference: ScaleReference | None = None  # makes the losses those of a concomitant scale

    @property
    def is_rowwise(self) -> bool:
        return all(predictor.is_rowwise for predictor in self.predictors)

    def is_linear(self, channel: int) -> bool:
        is_linked = channel == 0 and self.form.link != "identity" and not self.form.link_in_density
        return self.predictors[channel].is_linear and not is_linked

    def channel(self, index: int, layout: Layout, coordinates: Any, block: Block) -> Array:
        """One value per row, from the free coordinates of that predictor."""
        predictor = self.predictors[index]
        values = layout.unpack(self.form.names[index], coordinates)
        output = predictor(values, block.x[index]).astype(layout.dtype)
        if index == 0 and not self.form.link_in_density:
            output = LINKS[self.form.link].mean(output)
        if block.count is not None and not predictor.is_rowwise:
            output = jnp.where(block.count > 0, output, output[jnp.argmax(block.count)])
        return output

    def channels(self, layout: Layout, theta: Array, block: Block) -> list[Array]:
        return [
            self.channel(index, layout, layout.part(names, theta), block)
            for index, names in enumerate(self.form.names)
        ]

    def mean(self, channel: Array) -> Array:
        """mu, from channel 0."""
        return LINKS[self.form.link].mean(channel) if self.form.link_in_density else channel

    def keywords(
        self, layout: Layout, coordinates: Any, varied: Sequence[Array], extra: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The noise's arguments: those that all rows share, and those with one value per row."""
        values = layout.unpack(self.form.noise_names, coordinates)
        shared = {key: value for (key, _), value in zip(self.form.noise, values, strict=True)}
        if self.span is not None:
            shared["span"] = self.span
        own = dict(extra)
        for (key, constraint), channel in zip(self.form.varied, varied, strict=True):
            own[key] = constraint.apply(channel)
        if RELATIVE in own:
            assert self.form.scale is not None
            key = self.form.scale.name
            own[key] = own.pop(RELATIVE) * (own[key] if key in own else shared.pop(key))
        return shared, own

    def losses(
        self, layout: Layout, channels: Sequence[Array], coordinates: Any, block: Block
    ) -> Array:
        """Minus each row's log-density, given the channels and the noise's free coordinates."""
        shared, own = self.keywords(layout, coordinates, channels[1:], block.extra)

        def loss(y: Array, channel: Array, own: dict[str, Array]) -> Array:
            return -self.density(y, channel, shared | own).astype(layout.dtype)

        if self.reference is None:
            return jax.vmap(loss)(block.y, channels[0], own)
        (beta,) = layout.unpack(self.form.noise_names, coordinates)
        y = jnp.clip(block.y, -self.reference.y_limit, self.reference.y_limit)
        losses, peaks = (jax.vmap(loss)(y, channel, own) for channel in (channels[0], y))
        return compute_concomitant_losses(self.density, losses, peaks, beta, self.reference)

    def has_concomitant_scale(self, layout: Layout) -> bool:
        return self.form.is_m_estimator and self.form.scale_name in layout.places

    def compute_row_precision(
        self, layout: Layout, arguments: Sequence[Array], block: Block
    ) -> Array:
        """1 / scale² of each row, from the channels and then the noise's free coordinates."""
        scale, count = self.form.scale, len(self.predictors)
        if scale is None or not scale.is_declared:
            return jnp.ones_like(block.y)
        shared, own = self.keywords(layout, arguments[count:], arguments[1:count], block.extra)
        return ((shared | own)[scale.name] / scale.unit) ** (-2 / scale.power) * jnp.ones_like(
            block.y
        )

    def losses_at(self, layout: Layout, theta: Array, block: Block) -> Array:
        coordinates = layout.part(self.form.noise_names, theta)
        return self.losses(layout, self.channels(layout, theta, block), coordinates, block)

    def precision(self, block: Block) -> Array | None:
        """What each row multiplies the scale's parameter by, if that differs between rows."""
        key = self.form.scale.name if self.form.scale else None
        return block.extra.get(RELATIVE, block.extra.get(key))

    def weights(self, block: Block) -> Array | None:
        """For least squares: each row's count over its relative variance."""
        precision = self.precision(block)
        if precision is None or self.form.scale is None:
            return block.count
        power = -2 / self.form.scale.power
        return block.weigh(precision if power == 1 else precision**power)

    @property
    def row_weights(self) -> Array:
        """The `weights` of its own rows, even if all are 1."""
        weights = self.weights(self.rows)
        return jnp.ones_like(self.rows.y) if weights is None else weights

    def filled(self, block: Block) -> Block:
        """Rows that count nowhere become copies of one that counts, so that they stay finite."""
        if not self.form.has_holes:
            return block
        # Indexing by a scalar would send sharded rows whole to every device.
        kept, donor = block.count > 0, jnp.argmax(block.count, keepdims=True)

        def fill(leaf: Array) -> Array:
            return jnp.where(kept.reshape((-1,) + (1,) * (leaf.ndim - 1)), leaf, leaf[donor])

        x = tuple(
            jax.tree.map(fill, x) if predictor.is_rowwise else x
            for predictor, x in zip(self.predictors, block.x, strict=True)
        )
        return Block(x, fill(block.y), block.count, jax.tree.map(fill, block.extra))
