"""What the models that are linear in `w` share. They are solved and predict in a centred basis."""

import numbers
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import record, static
from jaxlik.inputs import Reader
from jaxlik.linalg import epsilon, gram, matmul, one_at_a_time, solve, solving_root, times
from jaxlik.links import LINKS, check_link
from jaxlik.models.base import Binding, Bound, Free, Model, Predictor
from jaxlik.models.columns import ByColumn, by_column, less_origin
from jaxlik.models.limits import MAX_PARAMETER_COUNT
from jaxlik.models.precision import Epsilons
from jaxlik.parameters import MAX_UNPACKED_SCALARS, PackedScalars, flatten
from jaxlik.status import InputError

# XLA copies an unrolled recurrence into each of its terms, so a longer one compiles as a loop.
MAX_UNROLLED_DEGREE = 12


@record
class LinearPredictor(Predictor):
    """`x` is a pair: the (n, D) features, and an offset per row or None."""

    intercept: bool = static()
    degree: int | None = static()  # of a polynomial in the one feature
    centred: bool = static()
    shapes: tuple[tuple[int, ...], ...] = static()  # of the parameters that make up w
    reported_through: str = static(default="identity")
    chart: Any = None  # the features' centre and half-width
    origin: Any = 0.0  # taken off the features beforehand, so that float32 keeps its digits
    level: Any = 0.0
    epsilons: Epsilons = static(default=None)  # of the types that the features were stored in
    is_linear = True

    def design(self, x: Any) -> Array:
        features = x[0] - self.chart[0][None, :] if self.centred else x[0]
        ones = jnp.ones((len(features), 1), features.dtype)
        if self.degree is None:
            return (jnp.concatenate([ones, features], axis=1) if self.intercept else features).T
        if self.centred:
            u = features[:, 0] / self.chart[1][0]
            return _chebyshev(ones[:, 0], lambda column: column * u, self.degree)
        return jnp.stack([features[:, 0] ** power for power in range(self.degree + 1)])

    def __call__(self, values: list[Any], x: Any) -> Array:
        mu = matmul(flatten(values), self.design(x))
        return mu if x[1] is None else mu + x[1]

    def estimate(self, given: list[Any], x: Any, y: Array, weight: Array) -> tuple[Self, list[Any]]:
        charted = self.charted(x, weight)
        known = np.repeat(
            [v is not None for v in given], [np.prod(s, dtype=int) for s in self.shapes]
        )
        filled = [
            np.zeros(s, y.dtype) if v is None else v
            for v, s in zip(given, self.shapes, strict=True)
        ]
        if known.all() or len(known) > MAX_PARAMETER_COUNT:  # an optimizer starts the rest at 0
            return charted, charted._locate(filled)
        if self.centred:  # a start for only some of the weights says nothing in this basis
            known, filled = known & False, [np.zeros(s, y.dtype) for s in self.shapes]
        design = charted.design(x)
        root, _ = solving_root(gram(design, weight), ~known)
        moments = times(design, weight * (y - charted(filled, x)))
        return charted, self._split(flatten(filled) + solve(root, moments))

    def charted(self, x: Any, weight: Array) -> Self:
        if not self.centred:
            return self
        features = x[0]
        if self.degree is None:
            # From a row, so that a constant column becomes exactly zero.
            first = features[0]
            mean = times((features - first[None, :]).T, weight / jnp.sum(weight))
            # With few digits, so that taking it off whole numbers rounds nothing.
            centre = first + jax.lax.reduce_precision(mean, exponent_bits=11, mantissa_bits=20)
            return replace(self, chart=(centre, None))
        trusted = (weight > 0)[:, None]  # an outlier far out in x would ill-condition the basis
        low = jnp.min(features, axis=0, where=trusted, initial=np.inf)
        high = jnp.max(features, axis=0, where=trusted, initial=-np.inf)
        return replace(self, chart=((low + high) / 2, jnp.where(high > low, (high - low) / 2, 1)))

    def report(self, values: list[Any]) -> list[Any]:
        if not self.centred:
            return values
        w = flatten(values)
        w = self._shift_intercept(w, -1) if self.degree is None else times(self._to_powers(), w)
        w += self.level * (np.arange(len(w)) == 0).astype(w.dtype)
        return self._split(LINKS[self.reported_through].mean(w))

    def to_coordinates(self, w: Array) -> Array:
        """The inverse of `report`, on a vector of weights."""
        if not self.centred:
            return w
        w = LINKS[self.reported_through].predictor(w).at[0].add(-self.level)
        if self.degree is None:
            return self._shift_intercept(w, 1)
        return one_at_a_time(jax.scipy.linalg.solve_triangular)(self._to_powers(), w)

    def _shift_intercept(self, w: Array, sign: int) -> Array:
        """From the intercept at x = 0 to that at the features' centre, or back if `sign` is -1."""
        centre = self.chart[0] + self.origin
        return jnp.concatenate([w[:1] + sign * times(centre[None, :], w[1:]), w[1:]])

    def _to_powers(self) -> Array:
        """The matrix from a polynomial's weights in the Chebyshev basis to the user's."""
        assert self.degree is not None
        centre = self.chart[0] + self.origin

        def times_u(powers: Array) -> Array:
            return (jnp.pad(powers[:-1], (1, 0)) - centre[0] * powers) / self.chart[1][0]

        return _chebyshev(jnp.eye(self.degree + 1, dtype=centre.dtype)[0], times_u, self.degree).T

    def _locate(self, values: list[Any]) -> list[Any]:
        return self._split(self.to_coordinates(flatten(values))) if self.centred else values

    def _split(self, w: Array) -> Any:
        if len(self.shapes) > MAX_UNPACKED_SCALARS:
            return PackedScalars(w)
        return [w.reshape(self.shapes[0])] if len(self.shapes) == 1 else list(w)

    def compute_storage_rounding(self, lengths: Array, is_free: np.ndarray) -> Array:
        """The norm of the rounding error that each free column of the design was stored with.

        `lengths` are those columns' norms. Centring does not restore digits, so the error is
        relative to the column before it was centred.
        """
        epsilons = np.zeros(len(is_free), lengths.dtype)
        epsilons[self.intercept :] = self.epsilons or 0
        rounding = epsilons[is_free] * lengths
        if not self.centred:
            return rounding
        offsets = epsilons[1:] * jnp.abs(self.chart[0] + self.origin)
        offsets += epsilon(lengths) * jnp.abs(self.chart[0])
        return jnp.hypot(rounding, jnp.pad(offsets, (1, 0)) * lengths[0])

    def shifted(self, x: Any, dtype: Any) -> Any:
        features = x[0] - jnp.reshape(self.origin, (1, -1))
        return jax.tree.map(lambda a: a.astype(dtype), (features, x[1]))

    def minimal_rows(self, x: Any) -> int | None:
        return sum(int(np.prod(shape)) for shape in self.shapes)


def _chebyshev(one: Array, times_u: Callable[[Array], Array], degree: int) -> Array:
    """T₀(u) to T_degree(u) on axis 0, by the three-term recurrence."""

    def advance(pair: tuple[Array, Array], _: None = None) -> tuple[tuple[Array, Array], Array]:
        current, following = pair
        return (following, 2 * times_u(following) - current), current

    pair = one, times_u(one)
    if degree > MAX_UNROLLED_DEGREE:
        return jax.lax.scan(advance, pair, length=degree + 1)[1]
    terms = []
    for _ in range(degree + 1):
        pair, term = advance(pair)
        terms.append(term)
    return jnp.stack(terms)


class LinearBinding(Binding):
    """`features(x, reader)` gives the (n, D) matrix and the offset; D is `columns`."""

    epsilons: Epsilons = None  # set by a model whose design is the user's own columns

    def __init__(
        self,
        name: str,
        features: Callable[[Any, Reader], tuple[Any, Any]],
        columns: int,
        link: str,
        intercept: bool,
        degree: int | None = None,
        labels: list[str] | None = None,
    ) -> None:
        """With `labels`, each weight is a scalar parameter of that name."""
        self.name, self.features, self.columns, self.link = name, features, columns, link
        self.intercept, self.degree, self.identity = intercept, degree, features
        size = columns + intercept if degree is None else degree + 1
        if size == 0:
            raise InputError("The model has no columns. Give x a column, or use jl.Constant().")
        self.parameters = [Free(label) for label in labels or ()] or [Free("w", shape=(size,))]

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> Bound:
        shapes = tuple(value.shape for value in values)
        predictor = LinearPredictor(
            self.intercept,
            self.degree,
            self.intercept and not pinned,
            shapes,
            epsilons=self.epsilons,
        )
        if predictor.centred and reader.dtype == np.float32:
            matrix, origin = less_origin(x[0], reader.dtype)
            predictor, x = replace(predictor, origin=origin), (matrix, x[1])
        return predictor, jax.tree.map(lambda a: reader.narrow("x", a), x), x[0].shape[:1]

    def at(self, x: Any, fitted: Predictor) -> Bound:
        assert isinstance(fitted, LinearPredictor)
        matrix, offset = self.features(x, Reader())
        if self.columns > 1 and matrix.shape == (self.columns, 1):  # one row, given flat
            matrix = matrix.reshape((1, self.columns))
        if matrix.shape[1] != self.columns:
            raise InputError(f"x has {matrix.shape[1]} columns, but the fit had {self.columns}.")
        shape = (
            () if isinstance(x, numbers.Number) or getattr(x, "ndim", 1) == 0 else matrix.shape[:1]
        )
        return fitted, (matrix, offset), shape


class OfColumns(Model):
    """A dataclass whose design is made of the columns of `x`, inside compiled code.

    So it has a slope in `x`, for `Orthogonal`; and it holds no code, so a file can hold all of it.
    """

    link: str | None
    takes_one_column: ClassVar[bool] = False
    placed_by: ClassVar[tuple[str, ...]] = ()  # a file's names for what it takes from the data

    def binding(self, read: ByColumn, columns: int, link: str, reader: Reader) -> LinearBinding:
        """Its name begins with that of the class, by which it is saved."""
        raise NotImplementedError

    @classmethod
    def like(cls, saved: dict[str, Any]) -> Self:
        """A model with the settings and the shapes of a saved one."""
        return cls(**{field.name: saved[field.name] for field in fields(cls)})  # type: ignore[arg-type]

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        check_link(self.link)
        read = by_column(x)
        x = read(x, reader)
        if self.takes_one_column and x[0].shape[1] != 1:
            raise InputError(
                f"{type(self).__name__} takes one column of x; its shape is {x[0].shape}. For "
                "several, use jl.Linear() or jl.Basis()."
            )
        return self.binding(read, x[0].shape[1], self.link or link, reader), x, y


def check_count(label: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{label} must be a whole number from {least}; got {value!r}.")
