"""What a model is, at its three stages: as written, bound to data, and inside the solver."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jax import Array

from jaxlik.inputs import Reader
from jaxlik.signatures import Parameter


class Predictor:
    """A model inside compiled code: a `record` that maps parameter values and `x` to one per row.

    `values` is a list, in the order of the binding's parameters. A predictor may work in
    coordinates of its own, well conditioned on the data; its `chart` holds what defines them.
    """

    chart: Any = None
    is_shape = False  # it returns minus a distance, which is the residual from y = 0
    dimensions = 1  # of a residual; with more than one, the distance is its length
    is_solved = False  # its `estimate` is the maximum already
    has_centroid = False  # it reports from the rows' centroid, which its chart must be given
    is_linear = False  # `design(x)`, of shape (p, n), is the Jacobian
    is_summed = False  # it returns one log-likelihood for all rows, whose count is unknown
    level: Any = 0.0  # taken off y beforehand, so that float32 keeps its digits

    @property
    def is_rowwise(self) -> bool:
        """Whether rows are independent, so that they may be padded, sampled or read in blocks."""
        return True

    @property
    def primitives(self) -> frozenset[str]:
        """Those of the user's function, if there is one."""
        return frozenset()

    def __call__(self, values: list[Any], x: Any) -> Array:
        raise NotImplementedError

    def design(self, x: Any) -> Array:
        raise NotImplementedError

    def estimate(self, given: list[Any], x: Any, y: Array, weight: Array) -> tuple[Self, list[Any]]:
        """A start from the data, and the chart that suits it.

        `given` has the user's values, as reported, and None for those to estimate.
        """
        return self, given

    def report(self, values: list[Any]) -> list[Any]:
        """The parameters as the user knows them."""
        return values

    def hidden_size(self, values: list[Any]) -> Any:
        """The size of what the chart took off the data, whose rounding the residuals still hold."""
        return 0.0

    def total(self, values: list[Any]) -> Array | None:
        """A term of the log-likelihood that belongs to no row."""
        return None

    def shifted(self, x: Any, dtype: Any) -> Any:
        """New rows, less the origin that the fitted ones had taken off."""
        return x

    def as_new(self, x: Any) -> Any:
        """The fitted rows as new ones, less anything that they hold of y."""
        return x

    def is_degenerate(self, values: list[Any]) -> Any:
        """Whether the chart shows that the data cannot determine the model."""
        return False

    def minimal_rows(self, x: Any) -> int | None:
        """How many rows `estimate` needs; None if it does not look at the data."""
        return None


# A predictor, `x` as it takes it, and the shape of the prediction.
Bound = tuple[Predictor, Any, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Free(Parameter):
    """A parameter whose shape the model fixes, and which needs no start."""

    shape: tuple[int, ...] = ()
    has_spare: bool = False  # it is reported with one scalar more than it has coordinates
    is_unit_vector: bool = False


class Binding:
    """A model that has seen its data: it knows its parameters, and how to read more rows.

    It holds no traced value, since a `Fit` carries it as static structure.
    """

    name: str
    parameters: Sequence[Parameter]
    link: str = "identity"
    is_flat = False  # it predicts for a y of any shape
    identity: Any = None  # anything else that decides how it reads new rows

    def suited(self, noise: Any, sigma: Any) -> Any:
        """The noise as it acts on this model's residuals."""
        return noise

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> Bound:
        """The predictor for the rows of the fit.

        `values` show the parameters' shapes. The `pinned` ones are fixed, bounded or shared,
        so they must keep their own coordinates.
        """
        raise NotImplementedError

    def at(self, x: Any, fitted: Predictor) -> Bound:
        """The predictor for new rows, given as the user holds them."""
        raise NotImplementedError


class Model:
    """A model as the user writes it."""

    takes_y = True
    takes_noise = True

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        """The binding, `x` as arrays, and `y`, which only a formula replaces.

        `link` is the noise's usual one.
        """
        raise NotImplementedError
