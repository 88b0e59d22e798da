"""From the arguments of a call to a `Problem`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import Any

import jax
import numpy as np

from jaxlik.density import Recipe, keywords_of, kink_of, scale_of, traced_density
from jaxlik.factor import HIGH, LOW, RELATIVE, Factor, Form, Kink, Scale
from jaxlik.inputs import Axes, Censored, Reader, elementwise, namespace, squeezed, unwrapped
from jaxlik.inputs.arrays import convert_byte_order
from jaxlik.inputs.units import UnitTable, get_argument_name, needs_conversion
from jaxlik.metadata import Metadata, find_data_arrays
from jaxlik.models import as_model
from jaxlik.models.base import Binding, Bound, Free, Predictor
from jaxlik.models.columns import typical_row
from jaxlik.models.function import FunctionBinding
from jaxlik.models.weights import LinearPredictor
from jaxlik.noise import gaussian
from jaxlik.noise.censoring import kinds_among, representative
from jaxlik.noise.definition import Noise, Support, as_noise
from jaxlik.options import Entry, LayoutBuilder, Options
from jaxlik.problem import Problem
from jaxlik.rows import SMALL_ROWS, Block
from jaxlik.screening import screen_on_host
from jaxlik.sigma import read_sigma
from jaxlik.signatures import Constraint
from jaxlik.snapshot import Snapshot
from jaxlik.solvers.streaming import is_streamable
from jaxlik.status import InputError

IN_A_BATCH = (
    " That is one member's y. Wrap anything else that differs between members in jl.each(); if the "
    "members are not on axis 0 of y alone, transpose or reshape it."
)


@dataclass(frozen=True, eq=False)
class Term:
    """One data set of a joint fit. Its arguments are those of `maximize_likelihood`."""

    model: Any
    x: Any = None
    y: Any = None
    noise: Any = field(default=gaussian, kw_only=True)
    sigma: Any = field(default=None, kw_only=True)
    frequency: Any = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Source:
    """What a fit remembers of a term on the host. Two are equal if they read new rows alike."""

    name: str | None
    shape: tuple[int, ...]  # of y, as given
    model_name: str
    noise_name: str
    has_sigma: bool
    identity: Any
    bindings: tuple[Binding, ...] = field(compare=False)
    noise: Noise | None = field(compare=False)
    recipe: Recipe = field(compare=False)
    snapshot: Snapshot = field(compare=False)
    priors: Mapping[str, Any] = field(compare=False)  # the user's functions, for unpickling
    axes: Axes = field(compare=False)
    metadata: Metadata


def assemble(terms: Mapping[Any, Term], options: Options) -> tuple[Problem, tuple[Source, ...]]:
    dtype = np.dtype(options.dtype)
    if dtype not in (np.float32, np.float64):
        raise InputError(f"dtype must be jnp.float64 or jnp.float32; got {dtype}.")
    if dtype != jax.dtypes.canonicalize_dtype(dtype):
        raise InputError(
            "A float64 fit needs JAX's 64-bit mode, which is off. Turn it on (unset "
            "JAX_ENABLE_X64, or set it to 1), or pass dtype=jnp.float32."
        )
    if options.missing not in ("raise", "drop"):
        raise InputError(f"missing must be 'raise' or 'drop'; got {options.missing!r}.")
    readings = [_Reading(name, term, options, dtype) for name, term in terms.items()]
    entries = [entry for reading in readings for entry in reading.entries]
    options.check_names(entries)
    if unknown := set(options.shared) - {entry.bare for entry in entries}:
        known = list(dict.fromkeys(entry.bare for entry in entries))
        raise InputError(
            f"shared has the unknown name {unknown.pop()!r}. The parameters are {known}."
        )
    builder = LayoutBuilder(options, dtype)
    factors, sources = zip(*(reading.built(builder) for reading in readings), strict=True)
    if not builder.slots:
        raise InputError("Every parameter is fixed, so there is nothing to fit. Free one of them.")
    if options.shared:
        _refuse_mixed_units(sources)
    problem = Problem(factors, builder.layout(), builder.priors)
    # A file in another byte order is converted block by block, or else whole.
    has_file = any(reading.reader.keeps_byte_order for reading in readings)
    if has_file and not options.is_batch and not is_streamable(problem):
        problem = convert_byte_order(problem)
    return problem, sources


def _refuse_mixed_units(sources: Sequence[Source]) -> None:
    """A shared parameter has one value, which cannot be in seconds and in milliseconds."""
    for first, second in combinations(sources, 2):
        pairs = product(first.metadata.units.items(), second.metadata.units.items())
        for (label, unit), (other_label, other) in pairs:
            argument = get_argument_name(label)
            is_counterpart = argument in ("x", "y") and argument == get_argument_name(other_label)
            is_own_unit_too = unit == second.metadata.units.get(label)
            if is_counterpart and not is_own_unit_too and needs_conversion(unit, other):
                raise InputError(
                    f"{label} of {first.name!r} is in {unit}, but {other_label} of {second.name!r} "
                    f"is in {other}, and the terms share parameters. Convert them to one unit."
                )


class _Reading:
    """One term on its way to a `Factor`: first its parameters' names, then the rest."""

    def __init__(self, name: str | None, term: Term, options: Options, dtype: Any) -> None:
        self.name, self.term, self.options = name, term, options
        self.reader = Reader(dtype, options.missing == "drop", UnitTable(is_recording=True))
        self.extra: dict[str, Any] = {}
        self.labels: dict[str, str] = {}
        self.per_row: list[tuple[str, Constraint]] = []
        model = self.model = as_model(term.model)
        self.noise: Noise | None = as_noise(term.noise)
        if not model.takes_noise:
            if term.noise is not gaussian or term.sigma is not None:
                raise InputError(
                    "A Likelihood is the whole log-likelihood: it takes no noise or sigma."
                )
            self.noise = None
        if not model.takes_y and term.y is not None:
            raise InputError(f"{type(model).__name__} takes its data as x alone, and no y.")
        y = self._read_y(term.y)
        given_x = self.reader.wrap_table(term.x)
        if data_arrays := find_data_arrays(given_x):
            self.reader.alignment.plan_x(data_arrays, None if y is None else len(y.shape))
        binding, x, self.y = model.bind(
            given_x, y, self.noise.link if self.noise else "identity", self.reader
        )
        if model.takes_y and self.y is None:
            raise InputError("y is missing. The order is maximize_likelihood(model, x, y).")
        if self.noise is not None:
            self.noise = binding.suited(self.noise, term.sigma)

        self.bound = [(binding, x)]
        self.of_predictors = [[self._entry("", p, False) for p in binding.parameters]]
        self.varied = self.noise.varied if self.noise else {}
        for key, varied in self.varied.items():
            inner, x, _ = as_model(varied).bind(given_x, self.y, "identity", self.reader)
            self.bound.append((inner, x))
            self.of_predictors.append(
                [self._entry(f"noise.{key}.", p, True) for p in inner.parameters]
            )
        own = [p for p in self.noise.parameters if p.name not in self.varied] if self.noise else []
        self.of_noise = [self._entry("noise.", p, True)._replace(needs_start=False) for p in own]
        self.entries = [entry for group in (*self.of_predictors, self.of_noise) for entry in group]

    def _read_y(self, y: Any) -> Any:
        if not isinstance(y, Censored):
            return None if y is None else self.reader.array("y", y, lazily=True)
        # The first end to be read names the dimensions of the rows, so it must have them all.
        ends = {"low": y.low, "high": y.high}
        order = sorted(ends, key=lambda end: -getattr(unwrapped(ends[end]), "ndim", 0))
        return Censored(**{end: self.reader.array("y", ends[end]) for end in order})

    def _entry(self, prefix: str, parameter: Any, of_noise: bool) -> Entry:
        bare = prefix + parameter.name
        name = bare if self.name is None or bare in self.options.shared else f"{self.name}.{bare}"
        return Entry(name, bare, parameter, of_noise, not isinstance(parameter, Free))

    def built(self, builder: LayoutBuilder) -> tuple[Factor, Source]:
        reader, noise = self.reader, self.noise
        predictors, xs = self._predictors(builder)
        scale = scale_of(noise) if noise else None
        self._declare_noise_units(scale, predictors[0].is_shape)
        shared = self._noise_values(builder, scale)
        y, censoring = self._responses(predictors)
        count = self._counts()
        recipe, kink = self._density(builder, shared, censoring)
        if kink is Kink.AT_MU and predictors[0].dimensions > 1:
            kink = Kink.ELSEWHERE  # a cone, which no linear program describes
        constraints = {p.name: p.constraint for p in noise.parameters} if noise else {}
        form = Form(
            names=tuple(tuple(entry.name for entry in group) for group in self.of_predictors),
            noise=tuple(shared),
            varied=tuple((key, constraints[key]) for key in self.varied),
            per_row=tuple(self.per_row),
            given=noise.given if noise else (),
            scale=scale,
            support=noise.support if noise else Support(),
            link=self.bound[0][0].link,
            is_gaussian=bool(noise and noise.is_gaussian and not censoring),
            costs=noise.costs if noise and not censoring else None,
            kink=kink,
            has_noise=noise is not None,
            is_stable=noise is None or noise.pure,
            has_background=bool(noise and noise.outlier_probability),
            is_screened=False,
            drops_nan=self.options.missing == "drop",
            has_holes=False,
            is_m_estimator=bool(noise and noise.is_m_estimator and not censoring),
        )
        recipe = recipe._replace(link=form.link if form.link_in_density else "identity")
        snapshot = Snapshot()
        rows = snapshot.keep(Block(tuple(xs), y, count, self.extra))
        factor = Factor(form, rows, tuple(predictors), *traced_density(noise, recipe))
        factor = screen_on_host(factor, builder.fixed, self.labels, self.shape, snapshot.all_finite)
        factor = _sized(factor, reader.dtype, self.options.is_batch)
        bindings = tuple(binding for binding, _ in self.bound)
        is_uniform = all(binding.is_flat for binding in bindings) and not self.per_row
        reader.add_units_to_titles()
        return factor, Source(
            name=self.name,
            shape=self.shape,
            model_name=bindings[0].name,
            noise_name=noise.name if noise else "",
            has_sigma=self.term.sigma is not None,
            identity=tuple(binding.identity for binding in bindings),
            bindings=bindings,
            noise=noise,
            recipe=recipe,
            snapshot=snapshot,
            priors={entry.name: self.options.get("prior", entry) for entry in self.entries},
            axes=reader.axes,
            metadata=Metadata(reader.units.by_label, reader.alignment, is_uniform),
        )

    def _density(
        self, builder: LayoutBuilder, shared: list[tuple[str, str]], censoring: frozenset[str]
    ) -> tuple[Recipe, Kink]:
        """How to trace the density of one row, on the scale of y, and where it has a kink."""
        noise, scalar = self.noise, np.zeros((), self.reader.dtype)
        keywords = {key: builder.examples[name] for key, name in shared}
        keywords |= dict.fromkeys(
            [*self.extra.keys() - {RELATIVE, LOW, HIGH}, *self.varied], scalar
        )
        if noise and noise.outlier_probability:
            keywords["span"] = scalar, scalar
        plain = Recipe("identity", frozenset(), keywords_of(keywords), self.reader.dtype)
        if noise is None:
            return plain, Kink.NOWHERE
        settings = {key: (builder.start | builder.fixed).get(name) for key, name in shared}
        kink = kink_of(noise, lambda: traced_density(noise, plain)[0], settings)
        if not censoring:
            return plain, kink
        keywords |= {LOW: scalar, HIGH: scalar}
        return plain._replace(censoring=censoring, keywords=keywords_of(keywords)), kink

    def _predictors(self, builder: LayoutBuilder) -> tuple[list[Predictor], list[Any]]:
        predictors: list[Predictor] = []
        xs = []
        for (binding, x), entries in zip(self.bound, self.of_predictors, strict=True):
            values = [builder.add(entry, self.reader.alignment) for entry in entries]
            pinned = {entry.parameter.name for entry in entries if builder.is_pinned(entry)}
            predictor, x, shape = self._bind_rows(binding, x, values, pinned)
            if not predictors:
                self.shape = shape if self.y is None else self.y.shape
                self.length = math.prod(self.shape)
            if self.length == 0:
                raise InputError("There are no rows to fit.")
            if squeezed(shape) != squeezed(self.shape) and not (
                binding.is_flat and shape == (self.length,)
            ):
                raise InputError(_mismatch(shape, self.shape, self.options.is_batch))
            predictors.append(predictor)
            xs.append(x)
        return predictors, xs

    def _bind_rows(self, binding: Binding, x: Any, values: list[Any], pinned: set[str]) -> Bound:
        """The predictor. If a function's output lacks named dimensions of y, x is given them."""
        alignment = self.reader.alignment
        predictor, rows, shape = binding.predictor(x, values, pinned, self.reader, self.y)
        if isinstance(binding, FunctionBinding) and alignment.extend_x_dims(shape):
            return binding.predictor(x, values, pinned, self.reader, self.y)
        alignment.check_output_order()
        return predictor, rows, shape

    def _declare_noise_units(self, scale: Scale | None, is_shape: bool) -> None:
        """A residual is a difference of y, or a distance in x; on a link's scale it has no unit."""
        units, noise = self.reader.units.by_label, self.noise
        unit = units.get("x" if is_shape else "y")
        if unit and noise and noise.link == "identity" and scale and scale.is_declared:
            units["sigma"] = unit.to_difference()
            units[f"noise.{scale.name}"] = unit.to_difference(float(scale.power))

    def _flat(self, label: str, values: Any) -> Any:
        """One value for each observation, from one for all, one per row or one per element."""
        shape = values.shape
        if squeezed(shape) == squeezed(self.shape):
            return values.reshape((self.length,))
        if squeezed(shape) not in ((), self.shape[:1]):
            raise InputError(
                f"{label} has shape {shape}, but y has shape {self.shape}: it needs one value "
                f"per row.{IN_A_BATCH * self.options.is_batch}"
            )
        repeats = self.length // math.prod(shape)
        return elementwise(
            lambda a: a.repeat(repeats, axis=-1), values.reshape((math.prod(shape),))
        )

    def _noise_values(self, builder: LayoutBuilder, scale: Scale | None) -> list[tuple[str, str]]:
        """Sorts the noise's arguments into parameters, which it returns, and values per row."""
        known = self._sigma(scale)
        shared = []
        for entry in self.of_noise:
            key, label = entry.parameter.name, f"fixed[{entry.name!r}]"
            fixed = self.options.get("fixed", entry)
            if key in known:
                if fixed is not None:
                    raise InputError(f"sigma and {label} both set the scale. Give one of them.")
                fixed, label = known[key], "sigma"
            elif fixed is not None and np.ndim(entry.parameter.default) == 0:
                fixed = self.reader.array(label, fixed).astype(self.reader.dtype)
            elif self.noise and key in self.noise.given:
                raise InputError(
                    f"{self.noise.name} needs its {key}: pass fixed={{{entry.name!r}: values}}."
                )
            else:
                fixed = None
            if fixed is not None and math.prod(fixed.shape) != 1:
                self._add_per_row(key, label, fixed, entry.parameter.constraint)
            else:
                builder.add(
                    entry, self.reader.alignment, None if fixed is None else fixed.reshape(())
                )
                shared.append((key, entry.name))
        return shared

    def _add_per_row(self, key: str, label: str, values: Any, constraint: Constraint) -> None:
        self.extra[key], self.labels[key] = self._flat(label, values), label
        self.per_row.append((key, constraint))

    def _sigma(self, scale: Scale | None) -> dict[str, Any]:
        """A known sigma as the value of the scale's parameter; a relative one goes in the rows."""
        if self.term.sigma is None or self.noise is None:
            return {}
        key, values = read_sigma(self.term.sigma, scale, self.noise.name, self.reader)
        if key in self.varied:
            raise InputError(f"sigma sets {key}, which is varied too. Use sigma=jl.relative(...).")
        if key != RELATIVE:
            return {key: values.astype(self.reader.dtype)}
        self._add_per_row(key, "sigma", values.astype(self.reader.dtype), Constraint.POSITIVE)
        return {}

    def _responses(self, predictors: list[Predictor]) -> tuple[Any, frozenset[str]]:
        """y as one value per observation, and the kinds of censoring that it may hold."""
        y, reader, model, noise = self.y, self.reader, predictors[0], self.noise
        if y is None:
            return np.broadcast_to(np.zeros((), reader.dtype), (self.length,)), frozenset()
        if isinstance(y, Censored):
            low, high = (reader.narrow("y", self._flat("y", end)) for end in (y.low, y.high))
            self.extra |= {LOW: low, HIGH: high}
            return elementwise(representative, low, high), kinds_among(low, high)
        y = y.reshape((self.length,))
        is_location = noise and noise.pure and noise.scale and noise.support.is_real_line
        is_centred = isinstance(model, LinearPredictor) and model.centred
        is_shiftable = is_centred and self.bound[0][0].link == "identity"
        if reader.dtype == np.float32 and is_location and is_shiftable:
            level = elementwise(lambda a: typical_row(a, -1, reader.dtype), y)
            predictors[0] = replace(model, level=level)  # type: ignore[type-var]
            y = elementwise(lambda a, b: a - b[..., None], y, level)
        return reader.narrow("y", y), frozenset()

    def _counts(self) -> Any:
        count = self.term.frequency
        if count is not None:
            count = self._flat("frequency", self.reader.array("frequency", count))
        for label, mask in self.reader.masks:
            is_x = get_argument_name(label) in ("x", "x_sigma")
            if is_x and mask.shape[:1] == (self.length,):
                mask = elementwise(lambda a: a.any(axis=-1), mask.reshape((self.length, -1)))
            elif is_x and math.prod(mask.shape) != self.length:
                continue  # not a row's, so it stays NaN and is refused
            once = np.ones(1) if count is None else count
            count = elementwise(
                lambda m, c: namespace(c).where(m, 0, c), self._flat(label, mask), once
            )
        return None if count is None else count.astype(self.reader.dtype)


def _sized(factor: Factor, dtype: Any, is_batch: bool) -> Factor:
    """Marked by its size, and padded so that many lengths share a compilation."""
    rows = factor.rows
    if is_batch or any(hasattr(leaf, "batch_dim") for leaf in jax.tree.leaves(rows)):
        return replace(factor, form=replace(factor.form, is_member=True))
    form = replace(factor.form, is_small=len(rows) <= SMALL_ROWS)
    if form.is_screened and factor.is_rowwise and not rows.is_long:
        rows = rows.promoted(dtype).padded()
    return replace(factor, form=form, rows=rows)


def _mismatch(predicted: tuple[int, ...], given: tuple[int, ...], is_batch: bool) -> str:
    if len(squeezed(predicted)) == 1 == len(squeezed(given)):
        return (
            f"x has {math.prod(predicted)} rows, but y has {math.prod(given)}. They must have the "
            f"same length.{IN_A_BATCH * is_batch}"
        )
    return (
        f"The model gives shape {predicted}, but y has shape {given}. They must match exactly: "
        f"nothing is broadcast.{IN_A_BATCH if is_batch else ' To fit many curves, use fit_batch.'}"
    )
