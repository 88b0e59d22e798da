"""Constraints survive every way of writing an annotation, and none is lost silently."""

import functools
import importlib.util
import sys
import textwrap

import jax
import numpy as np
import pytest

import jaxlik as jl
from jaxlik.signatures import Constraint, read_signature

POSITIVE, UNIT, REAL = Constraint.POSITIVE, Constraint.UNIT, Constraint.REAL
HEADER = """
import dataclasses
from typing import TYPE_CHECKING, Annotated, NamedTuple, NewType, Optional, Union
import jax, numpy.typing as npt, optax
import jaxlik as jl
from jaxlik import Positive as Renamed

if TYPE_CHECKING:
    import jaxlik as hidden
    from jax import Array
    from jaxtyping import Float
    from jaxlik import UnitInterval as Fraction
    from typing import Optional as Perhaps
    from no_such_package import Mystery
    HiddenRate = hidden.Positive | None

Plain = jl.Positive
Distinct = NewType("Distinct", jl.Positive)
Shadowed = float
type Rate = jl.Positive
type Nested = Rate | None
type Maybe[T] = T | None
type Ignoring[T] = float
type Tree = jl.Positive | list[Tree]

class Rates(NamedTuple):
    fast: jl.Positive
    slow: Rate

@dataclasses.dataclass
class Mixed:
    rate: jl.Positive
    offset: float
"""
RESOLVED = {
    "Plain": POSITIVE,
    "Renamed": POSITIVE,
    "Distinct": POSITIVE,
    "Nested": POSITIVE,
    "Maybe[jl.UnitInterval]": UNIT,
    "Maybe[Maybe[Rate]]": POSITIVE,
    "Ignoring[Rate]": REAL,
    "Tree": POSITIVE,
    "Rates": POSITIVE,
    "jl.Positive | None": POSITIVE,
    "float | jl.UnitInterval": UNIT,
    "Optional[jl.Positive]": POSITIVE,
    "Optional['jl.Positive']": POSITIVE,
    "Union[Rate, float]": POSITIVE,
    "Annotated[Rate, 'in seconds']": POSITIVE,
    "Annotated[float, jl.Positive]": POSITIVE,
    "Annotated[jl.Positive, jl.UnitInterval]": UNIT,
    "dict[str, Rate]": POSITIVE,
    "tuple[Rate, ...]": POSITIVE,
    "'jl.Positive | None'": POSITIVE,
    "'decay time in seconds'": REAL,
    "float": REAL,
    "jax.typing.ArrayLike": REAL,
    "npt.ArrayLike": REAL,
    "optax.Params": REAL,
    "Local": UNIT,
    "'Local | None'": UNIT,
    "Shadowed": POSITIVE,
    "local_jl.Positive": POSITIVE,
}
TYPE_CHECKING_ONLY = {
    "Array": REAL,
    "Float[Array, 'n']": REAL,
    "hidden.Positive": POSITIVE,
    "Fraction": UNIT,
    "Perhaps[Fraction]": UNIT,
    "jl.Positive | Array": POSITIVE,
    "Array | Rate": POSITIVE,
    "HiddenRate": POSITIVE,
}
REFUSED = {
    "'Mystery'": "not defined at run time",
    "'Undefined | None'": "not defined at run time",
    "'jl.Postive'": "not defined at run time",
    "jl.Positive | jl.UnitInterval": "mixes the ranges",
    "tuple[jl.Positive, float]": "mixes the ranges",
    "Mixed": "mixes the ranges",
}
FUTURE = "from __future__ import annotations"
X = np.linspace(1, 10, 40)


@pytest.fixture
def load_module(tmp_path, monkeypatch):
    def load(preamble, body):
        path = tmp_path / "annotated_models.py"
        path.write_text(preamble + HEADER + textwrap.dedent(body))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module

    return load


def write_factory(annotation):
    return f"""
        def make_model():
            import jaxlik as local_jl
            Local = jl.UnitInterval
            Shadowed = Rate
            def model(x: "Mystery", a: {annotation} = 0.5) -> "Mystery": ...
            return model
        """


def get_constraint(function):
    (parameter,) = read_signature(function, "model", ("x",)).parameters
    return parameter.constraint


@pytest.mark.parametrize("preamble", ["", FUTURE], ids=["deferred", "strings"])
@pytest.mark.parametrize(("annotation", "expected"), (RESOLVED | TYPE_CHECKING_ONLY).items())
def test_constraint_is_resolved(annotation, expected, preamble, load_module):
    assert get_constraint(load_module(preamble, write_factory(annotation)).make_model()) is expected


@pytest.mark.parametrize("preamble", ["", FUTURE], ids=["deferred", "strings"])
@pytest.mark.parametrize("annotation", REFUSED)
def test_constraint_is_never_lost(annotation, preamble, load_module):
    model = load_module(preamble, write_factory(annotation)).make_model()
    with pytest.raises(jl.InputError, match=f"'a' in model.*{REFUSED[annotation]}"):
        get_constraint(model)


def test_annotation_that_was_an_argument_of_a_returned_function_is_refused(load_module):
    body = """
        def make_model(Shadowed):
            def model(x, a: Shadowed = 0.5): ...
            return model
        """
    with pytest.raises(jl.InputError, match="'Shadowed', which is not defined"):
        get_constraint(load_module(FUTURE, body).make_model(jl.Positive))


@pytest.mark.parametrize("preamble", ["", FUTURE], ids=["deferred", "strings"])
def test_constraint_survives_wrappers(preamble, load_module):
    module = load_module(
        preamble,
        """
        type HiddenAlias = Fraction | Array

        def model(x: "Array", a: HiddenAlias = 0.5, b=1.0): ...

        class Model:
            Own = jl.UnitInterval
            def __call__(self, x, a: Own | None = 0.5): ...
            @classmethod
            def predict(cls, x: Array, a: Fraction = 0.5): ...
        """,
    )
    partial = functools.partial(module.model, b=2.0)
    for function in (
        partial,
        jax.jit(partial),
        functools.partial(jax.jit(module.model), b=2.0),
        functools.partial(jax.checkpoint(module.model), b=2.0),
        module.Model(),
        module.Model().__call__,
        module.Model.predict,
        jax.jit(module.Model()),
    ):
        assert get_constraint(function) is UNIT


def test_constraint_without_source_code():
    namespace = {}
    exec("def model(x, a: 'jl.Positive | Array | None' = 1.0): ...", namespace)
    assert get_constraint(namespace["model"]) is POSITIVE


def test_constraint_behind_a_type_alias():
    type Rate = jl.Positive

    def line(x, slope: Rate = 1.0):
        return slope * x

    assert jl.maximize_likelihood(line, X, -2 - X).status == jl.Status.AT_BOUND


def test_noise_and_total_keep_their_constraints():
    type Rate = jl.Positive

    def log_density(y, mu, width: Rate | None = 1.0): ...

    def total(rate: Rate):
        return -rate

    def log_fraction(x, rate: jl.UnitInterval = 0.5): ...

    assert jl.noise.define(log_density).parameters[0].constraint is POSITIVE
    with pytest.raises(jl.InputError, match="must be positive"):
        jl.maximize_likelihood(jl.Likelihood(lambda x, rate=-1.0: rate * x, total), X)
    with pytest.raises(jl.InputError, match="same annotation in both"):
        jl.maximize_likelihood(jl.Likelihood(log_fraction, total), X)
