"""Models: what predicts each row. None of them knows a noise or a solver."""

from typing import Any

from jaxlik.models.base import Model
from jaxlik.models.formula import Formula
from jaxlik.models.function import Function
from jaxlik.status import InputError


def as_model(model: Any) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, type) and issubclass(model, Model):
        raise InputError(f"model is the class itself. Call it: jl.{model.__name__}(...).")
    if isinstance(model, str):
        return Formula(model)
    if callable(model):
        return Function(model)
    raise InputError(
        "model must be a function f(x, a, b, ...), a formula, or one of jaxlik's, such as "
        f"jl.Linear(); got {type(model).__name__}. The model comes first, then x and y."
    )
