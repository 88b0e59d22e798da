"""`Linear`, `Polynomial`, `Basis` and `Constant`."""

import contextlib
import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxlik.control import is_traced
from jaxlik.inputs import Each, Reader, is_frame, unwrapped
from jaxlik.links import check_link
from jaxlik.models.base import Binding, Bound, Model
from jaxlik.models.columns import ByColumn
from jaxlik.models.limits import MAX_POLYNOMIAL_DEGREE, check_degree
from jaxlik.models.precision import get_column_epsilons, get_design_epsilons
from jaxlik.models.weights import LinearBinding, LinearPredictor, OfColumns, check_count
from jaxlik.rows import spread
from jaxlik.status import InputError
from jaxlik.user_code import explained


@dataclass(frozen=True)
class Linear(OfColumns):
    """`w[0] + x @ w[1:]`, or `x @ w` without an intercept."""

    intercept: bool = True
    link: str | None = None

    def binding(self, read: ByColumn, columns: int, link: str, reader: Reader) -> LinearBinding:
        return LinearBinding("Linear", read, columns, link, self.intercept)

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        binding, rows, y = super().bind(x, y, link, reader)
        assert isinstance(binding, LinearBinding)
        binding.epsilons = get_column_epsilons(x, binding.columns)
        return binding, rows, y


@dataclass(frozen=True)
class Polynomial(OfColumns):
    """`w[0] + w[1] x + ... + w[degree] x**degree`."""

    degree: int
    link: str | None = None
    takes_one_column = True

    def binding(self, read: ByColumn, columns: int, link: str, reader: Reader) -> LinearBinding:
        check_count("degree", self.degree, 0)
        check_degree("Polynomial", self.degree, MAX_POLYNOMIAL_DEGREE)
        return LinearBinding(f"Polynomial({self.degree})", read, 1, link, True, int(self.degree))


class Design:
    """Calls a user's `phi` as it stands, so it may be written with NumPy."""

    PROBED_ROWS = 4096

    def __init__(self, phi: Callable[[Any], Any]) -> None:
        self.phi = phi
        self.probe: tuple[Any, Any] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Design) and other.phi is self.phi

    def __hash__(self) -> int:
        return id(self.phi)

    def __call__(self, x: Any, reader: Reader) -> tuple[Any, None]:
        self.check_unchanged()
        return self.compute_matrix(self._read(x, reader)), None

    def check_unchanged(self) -> None:
        if self.probe is not None and not np.array_equal(
            self.compute_matrix(self.probe[0]), self.probe[1], equal_nan=True
        ):
            raise InputError(
                "phi has changed since the fit: it reads a variable that now has another value. "
                "Fit again, or restore the variable."
            )

    def fit(self, x: Any, reader: Reader) -> tuple[Any, None]:
        x = self._read(x, reader)
        matrix = self.compute_matrix(x)
        if isinstance(matrix, np.ndarray):
            self.probe = self._probe(x, matrix)
            if isinstance(x, np.ndarray) and x.size == len(x):
                reader.axes.x = x.copy()
        elif isinstance(matrix, Each) and not is_traced(matrix.values):
            first = jax.tree.map(lambda a: np.array(a.values[0] if isinstance(a, Each) else a), x)
            self.probe = self._probe(first, self.compute_matrix(first))
        return matrix, None

    def _probe(self, x: Any, matrix: np.ndarray) -> tuple[Any, Any]:
        """Rows of our own and their design, by which to tell later whether `phi` has changed."""

        def some(a: Any) -> Any:
            return a[spread(len(a), self.PROBED_ROWS)] if len(a) > self.PROBED_ROWS else np.array(a)

        if not is_frame(x):
            with contextlib.suppress(Exception):  # it may hold a column as long as x
                rows = jax.tree.map(some, x)
                return rows, np.array(self.compute_matrix(rows))
        return copy.copy(x) if is_frame(x) else jax.tree.map(np.array, x), np.array(matrix)

    @staticmethod
    def _read(x: Any, reader: Reader) -> Any:
        if is_frame(x):
            reader.same_index("x", x)
            return x
        return jax.tree.map(lambda a: a if a.ndim else a.reshape((1,)), reader.tree("x", x))

    def compute_matrix(self, x: Any) -> Any:
        leaves, tree = jax.tree.flatten(x)
        if any(isinstance(leaf, Each) for leaf in leaves):
            axes = jax.tree.unflatten(tree, [0 if isinstance(a, Each) else None for a in leaves])
            return Each(jax.vmap(self.compute_matrix, (axes,))(jax.tree.map(unwrapped, x)))
        with explained("phi"), np.errstate(all="ignore"):
            matrix = Reader().array("phi(x)", self.phi(x))
        if matrix.ndim != 2:
            raise InputError(f"phi(x) must be an N × D matrix; its shape is {matrix.shape}.")
        return matrix


@dataclass(frozen=True)
class Basis(Model):
    """`phi(x) @ w`, where `phi(x)` is the N × D design matrix."""

    phi: Callable[[Any], Any]
    link: str | None = None

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        check_link(self.link)
        design = Design(self.phi)
        rows = design.fit(x, reader)
        binding = LinearBinding("Basis", design, rows[0].shape[1], self.link or link, False)
        binding.epsilons = get_design_epsilons(x, rows[0])
        return binding, rows, y


class _ConstantBinding(LinearBinding):
    is_flat = True

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> Bound:
        self.link = "identity" if pinned else self.link
        return LinearPredictor(True, None, not pinned, ((),), self.link), x, x[0].shape[:1]


def _no_features(x: Any, reader: Reader) -> tuple[Any, None]:
    return np.zeros((1 if x is None or np.ndim(x) == 0 else len(x), 0), reader.dtype), None


@dataclass(frozen=True)
class Constant(Model):
    """One value `w` for every row: fits a distribution to `y=` alone."""

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        if y is None:
            raise InputError("Constant fits y alone: pass the sample as y=.")
        rows = int(np.prod(y.shape))
        binding = _ConstantBinding("Constant", _no_features, 0, link, True, labels=["w"])
        return binding, (np.zeros((rows, 0), reader.dtype), None), y
