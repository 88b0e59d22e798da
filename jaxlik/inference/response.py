"""A noise's `Response` as a program, which compiled code takes as an argument."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlik.control import is_traced, record, static
from jaxlik.density import Recipe
from jaxlik.noise.response import Response
from jaxlik.tracing import Traced, get_trace_context, trace, use_trace_settings
from jaxlik.user_code import explained


class ResponseValues(NamedTuple):
    """For each row, the mean of y and the ends of the range that it can take."""

    mean: Array
    low: Array
    high: Array


@record
class TracedResponse:
    function: Traced  # of one row
    parameter_names: tuple[str, ...] = static()

    def __call__(
        self, mu: Array, shared: dict[str, Any], per_row: dict[str, Array]
    ) -> ResponseValues:
        """`shared` and `per_row` are the noise's arguments, as `Factor.keywords` gives them."""
        names = self.parameter_names
        shared = {name: shared[name] for name in names if name not in per_row}
        per_row = {n: jnp.broadcast_to(per_row[n], mu.shape) for n in names if n in per_row}
        rows = jax.vmap(lambda mu, own: self.function(mu, shared | own))(mu, per_row)
        return ResponseValues(*rows.T)


def trace_response(response: Response, recipe: Recipe) -> TracedResponse:
    if response.family.pure and not is_traced(response.layers):
        return _trace_pure(response, recipe, get_trace_context())
    return _trace(response, recipe)


def _trace(response: Response, recipe: Recipe) -> TracedResponse:
    tree, shapes, settings = recipe.keywords
    keywords = tree.unflatten(jax.ShapeDtypeStruct(shape, recipe.dtype) for shape in shapes)
    values = {name: keywords[name] for name in response.parameter_names}
    with explained("noise"), use_trace_settings(settings):
        function = trace(response, jax.ShapeDtypeStruct((), recipe.dtype), values)
    return TracedResponse(function, response.parameter_names)


@lru_cache(256)
def _trace_pure(response: Response, recipe: Recipe, context: Hashable) -> TracedResponse:
    return _trace(response, recipe)
