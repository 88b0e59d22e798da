"""The ranges that an annotation can give a parameter."""

import enum
from typing import Annotated, Any

import jax
import jax.numpy as jnp


class Constraint(enum.Enum):
    """A parameter's range, and the map onto it from the whole real line."""

    REAL = "finite"
    POSITIVE = "positive"
    UNIT = "between 0 and 1"

    def apply(self, coordinate: Any) -> Any:
        if self is Constraint.REAL:
            return coordinate
        if self is Constraint.POSITIVE:
            return jnp.exp(coordinate)
        # From the nearer limit, so the derivative keeps its digits where the value rounds to 1.
        is_high = coordinate > 0
        distance = jax.nn.sigmoid(jnp.where(is_high, -coordinate, coordinate))
        return jnp.where(is_high, 1 - distance, distance)

    def invert(self, value: Any) -> Any:
        if self is Constraint.REAL:
            return value
        return jnp.log(value) if self is Constraint.POSITIVE else jax.scipy.special.logit(value)

    @property
    def limits(self) -> tuple[float, float]:
        if self is Constraint.REAL:
            return -float("inf"), float("inf")
        return 0.0, float("inf") if self is Constraint.POSITIVE else 1.0

    def __str__(self) -> str:
        return self.value


Positive = Annotated[Any, Constraint.POSITIVE]
UnitInterval = Annotated[Any, Constraint.UNIT]
