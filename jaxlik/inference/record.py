"""What a fit holds, and the ways in which every question reaches it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxlik.assembly import Source
from jaxlik.control import Value, is_traced, record, static
from jaxlik.density import traced_density
from jaxlik.factor import RELATIVE, Factor
from jaxlik.inference import fitted
from jaxlik.inference.response import TracedResponse, trace_response
from jaxlik.inputs import namespace, unwrapped
from jaxlik.members import for_each_member, on_host
from jaxlik.noise.definition import Noise
from jaxlik.noise.response import find_response
from jaxlik.problem import Problem
from jaxlik.solvers.implicit import IsolatedQuery
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError
from jaxlik.tracing import check_current, check_precision


class Own(NamedTuple):
    """Marks the first argument of a question as having the fit's batch axes."""

    value: Any


class ClusterDegrees(NamedTuple):
    """The degrees of freedom of clustered errors."""

    of_scalars: Value  # NaN where one cluster alone determines the scalar
    influence: Value  # (clusters, directions, P), from which those of a band follow
    frame: Value  # (P, P): the changes of θ that are the coordinates of `influence`


class AddedErrors(NamedTuple):
    columns: Value  # (P, k): changes of θ whose outer products are added to its covariance
    bound_errors: Value  # of the scalars on a bound, or of an infinite one's reciprocal; else NaN


class ProfileShape(NamedTuple):
    """For each scalar ψ, whose profile falls by δ² (1 + skew · δ) / 2σ² at ψ + δ; else NaN."""

    skew: Value
    long_skew: Value  # the skew that the long side of the interval takes
    information_slope: Value  # of the log of the square root of the model's mean information, in ψ
    error: Value  # σ


@record
class IntervalTerms:
    """What the default intervals took from the data, for a fit that does not hold them."""

    added_errors: AddedErrors
    profile_shape: ProfileShape
    allows_for_few_rows: bool = static(default=True)


@record
class Errors:
    """Errors other than the default ones, which have taken their place in the solution."""

    kind: str = static()
    default_root: Any
    clusters: Any  # for each term, each row's cluster as a number; or None
    degrees: ClusterDegrees | None = None

    @property
    def groups(self) -> int | None:
        return self.clusters and len(np.unique(np.concatenate(self.clusters)))


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """The contents of a `Fit`. Its members are for this package alone."""

    _problem: Problem
    _solution: Solution
    _sources: tuple[Source, ...] = static()
    _ranks: tuple[int, ...] = static()  # of the leaves of one fit
    _term: int | None = static(default=None)
    _errors: Errors | None = None
    _saved_terms: IntervalTerms | None = None

    @property
    def _default(self) -> Self:
        """With the root of the default errors, which has full rank whatever the clusters."""
        if self._errors is None:
            return self
        solution = self._solution._replace(root=self._errors.default_root)
        return self._with(_solution=solution, _errors=None)

    @cached_property
    def _figures(self) -> Solution:
        return on_host(self._solution)

    @cached_property
    def _cache(self) -> dict[str, Any]:
        return {}

    def _get_interval_term[T](self, name: str, compute: Callable[[Self], T]) -> T:
        """A field of `IntervalTerms`: as it was saved, or else computed once."""
        if self._saved_terms is not None:
            return getattr(self._saved_terms, name)
        if name in self._cache:
            return self._cache[name]
        term = compute(self)
        if not is_traced(term):  # a tracer must not outlive its trace
            self._cache[name] = term
        return term

    def _with_root(self, root: Value) -> Self:
        """With other changes of θ, of any number, as its independent errors."""
        return replace(self, _solution=self._solution._replace(root=root))

    @property
    def _has_rows(self) -> bool:
        """False if a `Likelihood` returned the sum over its rows."""
        return not any(factor.predictors[0].is_summed for factor in self._problem.factors)

    def _check_has_rows(self, purpose: str) -> None:
        if not self._has_rows:
            raise InputError(
                f"{purpose} needs the log-likelihood of each row, but the Likelihood's function "
                "returns their sum. Remove the sum, and return one value per row."
            )

    @property
    def _shape(self) -> tuple[int, ...]:
        return np.shape(self._solution.status)

    @property
    def _params(self) -> dict[str, Any]:
        return self._by_name(self._figures.estimates)

    @property
    def _values(self) -> dict[str, Any]:
        """`_params`, and the values per row that a known sigma gives the scale's parameter."""
        return self._by_name(self._figures.estimates, with_sigma=True)

    @property
    def _labels(self) -> list[str]:
        return [label for slot in self._problem.layout.slots for label in slot.labels()]

    @property
    def _terms(self) -> list[int]:
        return list(range(len(self._sources))) if self._term is None else [self._term]

    def _by_name(
        self, reported: Any, of_fixed: Callable[[Any], Any] = lambda v: v, with_sigma: bool = False
    ) -> dict[str, Any]:
        """Values of the free scalars as a dict, with the fixed parameters in their places."""
        layout = self._problem.layout
        found = layout.by_name(reported)
        if layout.fixed:
            ranks = jax.tree.unflatten(jax.tree.structure(self), self._ranks)._problem
            found |= jax.tree.map(
                lambda v, r: of_fixed(self._batched(v, r)), layout.fixed, ranks.layout.fixed
            )
        named: dict[str, Any] = {}
        for term in self._terms:
            factor, title = self._problem.factors[term], self._sources[term].name
            prefix = "" if title is None else f"{title}."
            own = {name: found[name] for name in chain(*factor.form.names, factor.form.noise_names)}
            for key, _ in factor.form.per_row:
                if key != RELATIVE and (with_sigma or not self._is_sigma(key, term)):
                    values = self._as_given(self._batched(factor.rows.extra[key], 1), term)
                    own[f"{prefix}noise.{key}"] = of_fixed(values)
            dropped = "" if self._term is None else prefix
            named |= {name.removeprefix(dropped): on_host(value) for name, value in own.items()}
        return named

    def _is_sigma(self, key: str, term: int) -> bool:
        """Whether this one of a term's values per row was given as `sigma`."""
        form = self._problem.factors[term].form
        if RELATIVE in dict(form.per_row):
            return key == RELATIVE
        return self._sources[term].has_sigma and form.scale is not None and key == form.scale.name

    def _batched(self, value: Any, rank: int) -> Any:
        """A leaf with the fit's batch axes, even if the members share it."""
        own = np.shape(value)[np.ndim(value) - rank :]
        leading = np.shape(value)[: np.ndim(value) - rank]
        padded = value.reshape(leading + (1,) * (len(self._shape) - len(leading)) + own)
        return namespace(value).broadcast_to(padded, self._shape + own)

    def _index(self, purpose: str = "") -> int:
        if self._term is None and len(self._sources) > 1:
            example = f"fit[{self._sources[0].name!r}].{purpose}"
            raise InputError(f"{purpose} belongs to one term of a joint fit, as in {example}.")
        return self._term or 0

    def _factor(self, purpose: str = "") -> Factor:
        return self._problem.factors[self._index(purpose)]

    def _source(self, purpose: str = "") -> Source:
        return self._sources[self._index(purpose)]

    def _noise(self, purpose: str = "") -> Noise:
        noise = self._source(purpose).noise
        if noise is None:
            raise InputError(f"A Likelihood has no y and no noise, and so no {purpose}.")
        return noise

    def _noise_value(self, key: str) -> Any:
        return replace(self, _term=self._index(key))._values.get(f"noise.{key}")

    def _check_noise(self) -> None:
        source, then = self._source("predictive"), self._factor().density
        if not traced_density(source.noise, source.recipe)[0].same_as(then):
            raise InputError(
                "The noise has changed since the fit: it reads a variable that now has another "
                "value. Fit again, or restore the variable."
            )

    def _trace_response(self, purpose: str) -> TracedResponse | None:
        """The mean of y as observed; None if the response is mu."""
        source = self._source(purpose)
        if source.noise is None or (response := find_response(source.noise)) is None:
            return None
        if not response.family.pure:
            self._check_noise()
        return trace_response(response, source.recipe)

    def _check_usable(self) -> None:
        """Refuse to compute under other JAX settings, or with callbacks that have changed."""
        check_precision(self._problem.layout.dtype)
        check_current(self._problem)

    def _ask(self, function: Callable[..., Any], *args: Any, **settings: Any) -> Any:
        """`function(problem, solution, *args, **settings)` for each member."""
        self._check_usable()
        other_leaves = jax.tree.leaves((self._errors, self._saved_terms))
        ranks = self._ranks[: len(self._ranks) - len(other_leaves)]
        own: Any = self._problem, self._solution
        if args and isinstance(args[0], Own):
            own, args = (*own, args[0].value), args[1:]
            ranks += tuple(np.ndim(leaf) - len(self._shape) for leaf in jax.tree.leaves(own[-1]))
        is_variable = tuple(is_traced(unwrapped(leaf)) for leaf in jax.tree.leaves((own, args)))
        if any(is_variable):
            function = IsolatedQuery(function, is_variable)
        return on_host(for_each_member(function, own, ranks, args, **settings))

    def _checked(self) -> Self:
        """The fit, if all its data are as they were."""
        self._check_usable()
        for source in self._sources:
            source.snapshot.check()
        return self

    def _check_fitted_rows(self, purpose: str) -> None:
        """Raise unless the term's fitted rows are at hand, as they were."""
        self._source(purpose).snapshot.check()

    def _of_data(
        self, function: Callable[..., Any], purpose: str, *args: Any, **settings: Any
    ) -> Any:
        self._source(purpose).snapshot.check()
        return self._ask(function, *args, term=self._index(purpose), **settings)

    def _of_residuals(self, function: Callable[..., Any], purpose: str, **settings: Any) -> Any:
        """`_of_data`, for a function that compares y with the response."""
        return self._of_data(function, purpose, self._trace_response(purpose), **settings)

    def _as_given(self, per_row: Any, term: int | None = None) -> Any:
        shape = self._sources[self._index() if term is None else term].shape
        return self._reshaped(per_row[..., : math.prod(shape)], shape)

    def _reshaped(self, flat: Any, shape: tuple[int, ...]) -> Any:
        return on_host(flat.reshape(self._shape + shape))

    def _at(
        self, x: Any, purpose: str, channels: int | None = None
    ) -> tuple[Self, list[Any], tuple[int, ...]]:
        """A fit that can predict at `x`, the rows as its predictors take them, and their shape."""
        term = self._index(purpose)
        predictors = list(self._problem.factors[term].predictors)
        x, xs, shapes = self._sources[term].metadata.convert_x(x), [], []
        for index, binding in enumerate(self._sources[term].bindings[:channels]):
            predictors[index], rows, shape = binding.at(x, predictors[index])
            xs.append(rows)
            shapes.append(shape)
        problem = fitted.with_predictors(self._problem, term, predictors)
        return self._with(_problem=problem), xs, shapes[0]

    def _with(self, **parts: Any) -> Self:
        """Leaves that the fit did not have before are shared by all members."""
        known = {
            id(leaf): rank for leaf, rank in zip(jax.tree.leaves(self), self._ranks, strict=True)
        }
        new = replace(self, **parts)
        return replace(
            new, _ranks=tuple(known.get(id(a), np.ndim(a)) for a in jax.tree.leaves(new))
        )

    def _member(self, index: Any) -> Self:
        leaves, tree = jax.tree.flatten(self)
        pairs = zip(leaves, self._ranks, strict=True)
        return jax.tree.unflatten(tree, [a[index] if np.ndim(a) > rank else a for a, rank in pairs])
