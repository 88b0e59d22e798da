"""Models that are a user's own function."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlik.control import record, static
from jaxlik.inputs import Reader, by_name, is_frame, named_columns
from jaxlik.models.base import Binding, Bound, Model, Predictor
from jaxlik.models.likelihood_shape import check_output_shape, is_summed_output
from jaxlik.signatures import Constraint, Parameter, read_signature
from jaxlik.status import InputError
from jaxlik.tracing import (
    Traced,
    get_trace_settings,
    trace,
    trace_rows,
    unless_unchanged,
    use_trace_settings,
)
from jaxlik.user_code import abstract, check_real, check_use_of_x, explained


@record
class FunctionPredictor(Predictor):
    function: Traced
    once: Traced | None
    rowwise: bool = static()
    is_summed: bool = static(default=False)

    @property
    def is_rowwise(self) -> bool:
        return self.rowwise

    @property
    def primitives(self) -> frozenset[str]:
        return self.function.primitives

    def __call__(self, values: list[Any], x: Any) -> Array:
        return jnp.ravel(self.function(x, values))

    def total(self, values: list[Any]) -> Array | None:
        return None if self.once is None else self.once(values)


class Columns(dict):
    """A data frame as a function sees it: `x["a"]` or `x.a`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


jax.tree_util.register_pytree_with_keys(
    Columns,
    lambda x: ([(jax.tree_util.DictKey(name), x[name]) for name in x], tuple(x)),
    lambda names, columns: Columns(zip(names, columns, strict=True)),
)


class FunctionBinding(Binding):
    def __init__(self, function: Callable[..., Any], total: Callable[..., Any] | None) -> None:
        self.function, self.total = function, total
        self.name = getattr(function, "__name__", "function")
        self.signature = read_signature(function, "model", ("x",))
        self.parameters = self.signature.parameters
        if total is not None:
            self.total_signature = read_signature(total, "total", ())
            self.parameters = _merge_constraints(self.parameters, self.total_signature.parameters)
        self.columns: list[Any] | None = None
        self.by_name = False

    def __call__(self, x: Any, values: list[Any]) -> Any:
        named = {p.name: value for p, value in zip(self.parameters, values, strict=True)}
        return self.signature.call(self.function, (x,), named)

    def read(self, x: Any, reader: Reader) -> Any:
        if self.columns is None or not self.by_name:
            return reader.tree("x", by_name(x, self.columns))
        if not (is_frame(x) or isinstance(x, Mapping)):
            raise InputError(f"x must be a data frame or a dict, with the columns {self.columns}.")
        return Columns(zip(self.columns, named_columns(x, self.columns, reader), strict=True))

    def _find_columns(self, frame: Any, values: list[Any]) -> None:
        """Columns by name, and then only those that the function reads; or else a matrix."""
        used: dict[Any, None] = {}

        class Watched(Columns):
            def __getitem__(self, name: Any) -> Any:
                used[name] = None
                return super().__getitem__(name)

        column = jax.ShapeDtypeStruct((len(frame),), jax.dtypes.canonicalize_dtype(float))
        self.columns = list(frame.columns)
        try:
            trace(lambda c, v: self(Watched(dict.fromkeys(frame.columns, c)), v), column, values)
        except (KeyError, TypeError, AttributeError, ValueError):
            if absent := [name for name in used if isinstance(name, str) and name not in frame]:
                raise InputError(
                    f"model reads the column {absent[0]!r}, but x has {self.columns}."
                ) from None
            if not used:
                return
        self.by_name = bool(used) and all(isinstance(name, str) for name in used)
        self.columns = list(used) if self.by_name else self.columns

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> Bound:
        values = abstract(values)
        with explained("model"):
            if is_frame(x):
                self._find_columns(x, values)
            x = jax.tree.map(lambda leaf: reader.narrow("x", leaf), self.read(x, reader))
            self.dtype, self.arguments = reader.dtype, (abstract(x), values)
        self.settings = get_trace_settings()
        try:
            predictor, shape = self.traced()
        except (TypeError, ValueError, IndexError) as error:
            check_use_of_x(self, x, values, error)
            raise
        return predictor, x, shape

    def traced(self) -> tuple[FunctionPredictor, tuple[int, ...]]:
        """The function as it is now, for the rows of the fit, and the shape of its output."""
        with explained("model"), use_trace_settings(self.settings):
            leaves, tree = jax.tree.flatten(self.arguments)
            context = tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
            whole, by_row = unless_unchanged(
                self.function, context, lambda: trace_rows(self, *self.arguments)
            )
            once = None if self.total is None else trace(self._total, self.arguments[1])
        check_real("model", whole)
        return FunctionPredictor(by_row or whole, once, by_row is not None), whole.shape

    def new_rows(self, x: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(self.dtype), self.read(x, Reader(self.dtype)))

    def _total(self, values: list[Any]) -> Any:
        assert self.total is not None
        named = {p.name: value for p, value in zip(self.parameters, values, strict=True)}
        return jnp.sum(self.total_signature.call(self.total, (), named))

    def check_unchanged(self, fitted: FunctionPredictor) -> None:
        if not fitted.function.same_as(self.traced()[0].function):
            raise InputError(
                "The model has changed since the fit: it reads a variable that now has another "
                "value. Fit again, or restore the variable."
            )

    def evaluate(self, x: Any, values: list[Any]) -> Array:
        """The function as it is now, at arrays like the fitted ones."""
        x = jax.tree.map(lambda leaf: leaf.astype(self.dtype), Columns(x) if self.by_name else x)
        return jax.jit(lambda x, values: self(x, values))(x, values)

    def at(self, x: Any, fitted: Predictor) -> Bound:
        assert isinstance(fitted, FunctionPredictor)
        x, (then, values) = self.new_rows(x), self.arguments
        if fitted.rowwise and (shape := _shape_of_rows(x, then)) is not None:
            return fitted, jax.tree.map(_as_rows, x, then), shape
        self.check_unchanged(fitted)
        with explained("model"), use_trace_settings(self.settings):
            function = trace(self, abstract(x), values)
        return replace(fitted, function=function, rowwise=False), x, function.shape


class LikelihoodBinding(FunctionBinding):
    def traced(self) -> tuple[FunctionPredictor, tuple[int, ...]]:
        predictor, shape = super().traced()
        x_shapes = [leaf.shape for leaf in jax.tree.leaves(self.arguments[0])]
        check_output_shape(shape, x_shapes)
        return replace(predictor, is_summed=is_summed_output(shape, x_shapes)), shape


def _merge_constraints(
    parameters: tuple[Parameter, ...], total_parameters: tuple[Parameter, ...]
) -> tuple[Parameter, ...]:
    """The function's parameters, with the constraints that only `total` declares."""
    merged = {parameter.name: parameter for parameter in parameters}
    for parameter in total_parameters:
        name, constraint = parameter.name, parameter.constraint
        if name not in merged:
            raise InputError(f"total takes {name!r}, but the parameters are {list(merged)}.")
        if merged[name].constraint is Constraint.REAL:
            merged[name] = replace(merged[name], constraint=constraint)
        elif constraint not in (Constraint.REAL, merged[name].constraint):
            raise InputError(
                f"{name!r} is {merged[name].constraint} in the Likelihood's function, but "
                f"{constraint} in total. Give it the same annotation in both."
            )
    return tuple(merged.values())


def _shape_of_rows(x: Any, then: Any) -> tuple[int, ...] | None:
    """The shape of the grid of rows in `x`, if its rows are like those of the fit."""
    if len({jax.tree.structure(x), jax.tree.structure(then)}) > 1:
        return None
    shapes = set()
    for now, before in zip(jax.tree.leaves(x), jax.tree.leaves(then), strict=True):
        row = before.shape[1:]
        if row == (1,) and now.ndim < 2 or row == () and now.shape[1:] == (1,):  # noqa: RUF021
            shapes.add(now.shape[:1])
        elif now.shape[now.ndim - len(row) :] == row:
            shapes.add(now.shape[: now.ndim - len(row)])
        else:
            return None
    return shapes.pop() if len(shapes) == 1 else None


def _as_rows(now: Any, before: Any) -> Any:
    return now.reshape((-1, *before.shape[1:]))


@dataclass(frozen=True)
class Function(Model):
    """Any `f(x, a, b, ...)` that returns the mean, or the location, of `y`."""

    function: Callable[..., Any]

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        return FunctionBinding(self.function, None), x, y


@dataclass(frozen=True)
class Likelihood(Model):
    """A likelihood that is not a mean plus noise. It takes no `y` and no `noise`.

    Args:
        function: `f(x, a, b, ...)`, the log-likelihood of each row, or their sum.
        total: `total(a, b, ...)`, a term added once, as in an extended likelihood.
    """

    function: Callable[..., Any]
    total: Callable[..., Any] | None = None
    takes_y = False
    takes_noise = False

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        return LikelihoodBinding(self.function, self.total), x, y
