"""The rows that a prediction is for: new ones, or with no `x` the fitted ones."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxlik.control import Value
from jaxlik.factor import RELATIVE
from jaxlik.inference.fitted import Rows
from jaxlik.inference.record import Record
from jaxlik.inputs import Reader, Relative, listing, unwrapped
from jaxlik.sigma import read_sigma
from jaxlik.status import InputError


class Query(NamedTuple):
    """A fit that can predict at `rows`, and the shape of one member's result."""

    fit: Record
    rows: Rows
    shape: tuple[int, ...]

    def evaluate(self, function: Callable[..., Any], *args: Any, **settings: Any) -> Any:
        """`function(problem, solution, *args, rows, term=..., **settings)` for each member."""
        return self.fit._ask(function, *args, self.rows, term=self.fit._index(), **settings)

    def reshape(self, flat: Value) -> Value:
        """One value per row in the shape of the result, without the fitted rows' padding."""
        if self.rows.xs is None:
            return self.fit._as_given(flat)
        return self.fit._reshaped(flat, self.shape)


def read_query(
    fit: Record,
    purpose: str,
    x: Any,
    sigma: Any,
    fixed: Mapping[str, Any] | None,
    noise_parameters: Collection[str],
) -> Query:
    """`noise_parameters` are those on which the result depends."""
    source, form = fit._source(purpose), fit._factor().form
    given = {}
    if sigma is not None or fixed:
        given = _read_noise_values(fit, source.metadata.make_reader(x), sigma, fixed or {})
    required = [
        key
        for key, _ in form.per_row
        if (form.scale.name if key == RELATIVE and form.scale else key) in noise_parameters
    ]
    absent = [key for key in required if key not in given]
    bindings = source.bindings if noise_parameters else source.bindings[:1]
    # Where every row has the same result, `Constant` gives it once, so that it broadcasts.
    is_uniform = all(binding.name == "Constant" for binding in bindings) and not (
        absent or any(math.prod(value.shape) > 1 for value in given.values())
    )
    if x is None and not is_uniform:
        fit._check_fitted_rows(purpose)
        xs, shape = None, source.shape
    elif absent:
        is_sigma = fit._is_sigma(absent[0], fit._index())
        argument = "sigma=" if is_sigma else f"fixed={{'noise.{absent[0]}': ...}}"
        raise InputError(
            f"Pass {argument} for the new rows too, since the fit had one value for each row."
        )
    else:
        fit, xs, shape = fit._at(x, purpose, len(bindings))
    return Query(fit, Rows(xs, _flatten_values(given, math.prod(shape))), shape)


def _read_noise_values(
    fit: Record, reader: Reader, sigma: Any, fixed: Mapping[str, Any]
) -> dict[str, Value]:
    """The noise's arguments that `sigma` and `fixed` set, by the density's keyword."""
    form, noise = fit._factor().form, fit._noise("sigma or fixed values")
    given = {
        name.rpartition("noise.")[2]: (f"fixed[{name!r}]", value) for name, value in fixed.items()
    }
    if unknown := [label for key, (label, _) in given.items() if key not in noise.names]:
        raise InputError(
            f"{unknown[0]} is not one of the noise's: {[f'noise.{n}' for n in noise.names]}."
        )
    extra = {key: reader.array(label, value) for key, (label, value) in given.items()}
    if sigma is not None:
        if RELATIVE in dict(form.per_row) and not isinstance(unwrapped(sigma), Relative):
            sigma = Relative(sigma)
        key, values = read_sigma(sigma, form.scale, noise.name, reader)
        if isinstance(values, np.ndarray) and (wrong := ~(values > 0)).any():
            raise InputError(f"sigma must be positive; it is not at {listing(wrong)}.")
        extra[key] = values
    return extra


def _flatten_values(values: dict[str, Value], row_count: int) -> dict[str, Value]:
    """Each as a scalar, or as a vector of `row_count` values."""
    for key, value in values.items():
        if math.prod(value.shape) not in (1, row_count):
            raise InputError(
                f"x has {row_count} rows, but {key.strip('<>')} has shape {value.shape}."
            )
    return {
        key: value.reshape((row_count,) if math.prod(value.shape) > 1 else ())
        for key, value in values.items()
    }
