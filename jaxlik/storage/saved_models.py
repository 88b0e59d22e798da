"""The models of a loaded fit. They bind to stand-in rows, since the file holds none."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxlik.control import record, static
from jaxlik.inputs import Reader
from jaxlik.models.base import Binding, Bound, Model, Predictor
from jaxlik.models.bases import BasisPredictor
from jaxlik.models.columns import ByColumn
from jaxlik.models.formula import Coded
from jaxlik.models.function import FunctionBinding, FunctionPredictor
from jaxlik.models.linear import Constant, Design
from jaxlik.models.orthogonal import Orthogonal
from jaxlik.models.weights import LinearBinding
from jaxlik.signatures import Constraint, Parameter, read_signature
from jaxlik.status import InputError
from jaxlik.storage.describe import built_in
from jaxlik.storage.probes import check_probe
from jaxlik.storage.stand_ins import not_passed
from jaxlik.tracing import trace
from jaxlik.user_code import abstract, explained

ROWS = 2


def parameters_of(saved: dict[str, Any]) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, Constraint[kind]) for name, kind in saved["parameters"].items())


def check_parameters(role: str, given: Any, saved: dict[str, Any]) -> None:
    if set(names := [p.name for p in given]) != set(saved["parameters"]):
        raise InputError(
            f"The saved {role} has the parameters {[*saved['parameters']]}; this one has {names}."
        )


@dataclass(frozen=True)
class _NotPassed:
    role: str

    def __call__(self, x: Any, reader: Reader) -> Any:
        raise not_passed(self.role, "the fit's Basis")


@dataclass(frozen=True)
class _NotConfirmed(Coded):
    """The file's formula is only ever shown, never run."""

    role: str

    def __call__(self, x: Any, reader: Reader) -> Any:
        raise not_passed(self.role, f"the formula {self.text!r}")


@record
class _Untraced(Predictor):
    rowwise: bool = static()
    is_summed: bool = static(default=False)

    @property
    def is_rowwise(self) -> bool:
        return self.rowwise


class _SavedFunction(FunctionBinding):
    """It traces the function at the rows that it is asked about."""

    def __init__(self, saved: dict[str, Any], function: Any, role: str) -> None:
        self.name, self.role, self.function = "function", role, function
        self.columns, self.by_name, self.by_row = saved["names"], saved["by_name"], saved["by_row"]
        self.is_summed, self.probe = saved.get("summed", False), saved.get("probe")
        self.parameters, self.identity = parameters_of(saved), id(function)
        if function is not None:
            self.signature = read_signature(function, "model", ("x",))
            check_parameters("model", self.signature.parameters, saved)

    def predictor(
        self, x: Any, values: list[Any], pinned: Collection[str], reader: Reader, y: Any
    ) -> Bound:
        self.dtype, self.values = reader.dtype, abstract(values)
        if self.function is not None:
            check_probe(self.role, self.evaluate, self.probe)
        return _Untraced(self.by_row, self.is_summed), None, (ROWS,)

    def at(self, x: Any, fitted: Predictor) -> Bound:
        if self.function is None:
            raise not_passed(self.role, "the fit's function")
        x = self.new_rows(x)
        with explained("model"):
            function = trace(self, abstract(x), self.values)
        is_column = self.by_row and function.shape[1:] == (1,)
        shape = function.shape[:1] if is_column else function.shape
        return FunctionPredictor(function, None, False), x, shape


class SavedModel(Model):
    def __init__(self, saved: dict[str, Any], given: Any, role: str, takes_noise: bool = True):
        """`given` is what the user passed as `role`."""
        given = given.model if isinstance(given, Orthogonal) else given
        for holder in ("function", "phi", "text"):
            given = getattr(given, holder, given) if isinstance(given, Model) else given
        self.saved, self.given, self.role, self.takes_noise = saved, given, role, takes_noise
        self.takes_y = takes_noise and (built_in(saved["kind"]) or Model).takes_y

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        saved, kind = self.saved, self.saved["kind"]
        if kind == "function":
            return _SavedFunction(saved, self.given, self.role), None, y
        columns = saved["columns"]
        x, read = np.zeros((ROWS, columns)), ByColumn(saved["names"])
        if not self.takes_y:
            return built_in(kind)().binding(read, columns, reader), x, y
        link = saved["link"]
        if kind == "Constant":
            return Constant().bind(x, y, link, reader)
        if kind in ("Basis", "formula"):
            labels = list(saved["parameters"]) if kind == "formula" else None
            binding = LinearBinding(
                kind, self._features(), columns, link, saved["intercept"], labels=labels
            )
            binding.probe = saved.get("probe")  # type: ignore[attr-defined]
        else:
            binding = built_in(kind).like(saved).binding(read, columns, link, reader)
        return binding, (x, None), y

    def _features(self) -> Any:
        """The user's code, as it was passed again."""
        saved, given = self.saved, self.given
        if saved["kind"] == "Basis":
            if not callable(given):
                return _NotPassed(self.role)
            check_probe(self.role, Design(given).compute_matrix, saved.get("probe"))
            return Design(given)
        if given is None:
            return _NotConfirmed(saved["text"], saved["codings"], self.role)
        if str(given).replace(" ", "") != saved["text"].replace(" ", ""):
            raise InputError(f"The saved formula is {saved['text']!r}, but got {given!r}.")
        return Coded(given, saved["codings"])

    def placed(self, predictor: Any) -> Any:
        """The predictor in the saved basis."""
        saved = self.saved
        if "x_origin" not in saved:
            return replace(predictor, origin=0.0) if predictor.is_shape else predictor
        chart = (saved["centre"], saved["half_width"]) if "centre" in saved else None
        origins = {"origin": saved["x_origin"], "level": saved["y_origin"]}
        if isinstance(predictor, BasisPredictor):
            placing = tuple(saved[name] for name in built_in(saved["kind"]).placed_by)
            predictor = replace(predictor, placing=placing)
        return replace(predictor, centred=chart is not None, chart=chart, **origins)
