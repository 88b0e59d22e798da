"""From a formula and a frame to a design matrix, through formulaic."""

import builtins
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from functools import lru_cache
from itertools import combinations
from keyword import iskeyword
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS

from jaxlik.inputs import Reader, listing
from jaxlik.inputs.containers import format_column_label
from jaxlik.inputs.units import needs_conversion
from jaxlik.models import formula_columns as columns
from jaxlik.models.formula_code import NAMES, Materializer, find_names
from jaxlik.models.formula_columns import BARE
from jaxlik.models.formula_rowwise import is_rowwise
from jaxlik.models.formula_size import check_formula_size
from jaxlik.status import InputError


class _Table(NamedTuple):
    columns: dict[str, np.ndarray]
    spec: formulaic.ModelSpec


def learn(text: str, x: Any, y: Any, reader: Reader) -> tuple[str, tuple[Any, Any], Any]:
    """The codings as JSON, the design with its offset, and the response."""
    frame = columns.as_frame(x)
    reader.same_index("x", frame)
    left, right = _sides(text, tuple(frame.columns))
    if (left is None) == (y is None):
        raise InputError(
            f"The response comes from the formula's left side or from y=, but {text!r} has "
            f"{'neither' if y is None else 'both'}."
        )
    given, response = _read(right, frame, reader), _read(left or [], frame, reader)
    _refuse_mixed_units([*right, *(left or [])], reader)
    _refuse_namesakes(text, frame, "Intercept" in given and "1" in right)
    absent = np.zeros(len(frame), bool)
    for _, mask in reader.masks:
        absent |= mask if isinstance(mask, np.ndarray) and mask.shape == absent.shape else False
    for name, values in (*response.items(), *given.items()):
        is_missing = pd.isna(values.array) & ~absent
        if is_missing.any() and not reader.drops_nan:
            raise InputError(
                f"The column {name!r} is missing (NaN or null) at {listing(is_missing)}. Fill it "
                "in, or pass missing='drop' to leave such rows out."
            )
        absent |= is_missing
    if reader.drops_nan and isinstance(y, np.ndarray) and y.shape == absent.shape:
        absent |= np.isnan(y)
    if absent.all():
        raise InputError("There are no rows to fit: x is empty, or each row has a missing value.")
    for name, values in given.items():  # a level that no fitted row has would get no estimate
        if values.dtype == "category":
            is_used = np.bincount(values.cat.codes[~absent], minlength=len(values.cat.categories))
            given[name] = values.cat.remove_categories(values.cat.categories[is_used == 0])

    check_formula_size(text, right, given)
    table = _table(right, given, absent, {})
    offsets = [term for term in right if any(f.expr.startswith("offset(") for f in term.factors)]
    if any(len(term.factors) > 1 or len(table.spec.term_indices[term]) != 1 for term in offsets):
        raise InputError("offset(...) takes numbers, and is a term of its own: + offset(log(t)).")
    codings = {
        "intercept": "1" in right,
        "labels": [name for name in table.columns if not name.startswith("offset(")],
        "columns": {
            name: values.cat.categories.tolist() if values.dtype == "category" else None
            for name, values in given.items()
        },
        "ordered": [name for name, v in given.items() if getattr(v.dtype, "ordered", False)],
        "levels": {
            expression: state["categories"]
            for expression, (_, state) in table.spec.encoder_state.items()
            if "categories" in state
        },
        "transforms": table.spec.transform_state,
    }
    if left is not None:
        y, reader.axes.titles["y"] = _response(left, response, absent), str(left)
        if unit := reader.units.get(format_column_label(_column_of(left[0]))):
            reader.units.by_label["y"] = unit
    is_curve = list(codings["columns"].values()) == [None] and not _find_non_rowwise(right, given)
    if is_curve and reader.axes.x is None:
        ((reader.axes.titles["x"], values),) = given.items()
        reader.axes.x = values.to_numpy(float, copy=True, na_value=np.nan)
    return json.dumps(codings, default=_to_json), _design(table, codings, absent), y


def apply(text: str, learnt: str, x: Any) -> tuple[Any, Any]:
    """The design and the offset at new rows; NaN where one has a missing value."""
    codings = _from_json(learnt)
    _, right = _sides(text, tuple(codings["columns"]))
    if expressions := _find_non_rowwise(right, codings["columns"]):
        raise InputError(
            f"The term {expressions[0]} depends on other rows, as x.mean() does, or calls a "
            "function that may, so it would mean something else at new ones. Use center() or "
            "scale(), or make it a column first."
        )
    frame, reader = columns.as_frame(x), Reader()
    given, absent = {}, np.zeros(len(frame), bool)
    for name, levels in codings["columns"].items():
        values, is_ordered = columns.column(frame, name, reader), name in codings.get("ordered", ())
        given[name] = (
            columns.numbers(name, values)
            if levels is None
            else columns.recoded(name, values, levels, is_ordered)
        )
        absent |= given[name].isna().to_numpy()
    if absent.all():
        return np.full((len(frame), len(codings["labels"]) - codings["intercept"]), np.nan), None
    learnt_transforms = set(codings["transforms"])
    table = _table(right, given, absent, codings)
    if any(
        state and key not in learnt_transforms for key, state in table.spec.transform_state.items()
    ):
        raise InputError(
            f"The saved fit of {text!r} lacks what a transform learnt from the fitted rows, so it "
            "cannot predict. Fit again."
        )
    return _design(table, codings, absent)


@lru_cache(64)
def _sides(text: str, names: tuple[Any, ...]) -> tuple[Any, Any]:
    """The terms on the left, or None, and on the right. `names` are what "." stands for."""
    plain = re.sub(r"`([A-Za-z]\w*)`", lambda m: m[0] if iskeyword(m[1]) else m[1], text)
    try:  # formulaic garbles a call that has needless backticks
        parsed: Any = formulaic.Formula(
            plain, _context={"__formulaic_variables_available__": list(map(str, names))}
        )
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"The formula {text!r} cannot be read: {reason}") from None
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", parsed)
    if "~" not in text or not all(
        isinstance(side, formulaic.SimpleFormula | None) for side in (left, right)
    ):
        raise InputError(f"A formula has the form 'y ~ a + b' or '~ a + b'; got {text!r}.")
    return left, right


def _refuse_namesakes(text: str, frame: Any, has_two_intercepts: bool) -> None:
    """formulaic would take such a column for the intercept, and so lose it."""
    has_one = "1" in map(str, frame.columns) and re.search(r"`1`|(?<![\w)])\.(?!\w)", text)
    if has_two_intercepts or has_one:
        name = "1" if has_one else "Intercept"
        raise InputError(f"The column {name!r} has the name of the intercept. Rename it.")


def _read(terms: Any, frame: Any, reader: Reader) -> dict[str, pd.Series]:
    """The columns that the terms use."""
    uses = defaultdict(set)
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            uses[factor.expr].add(BARE)
        elif factor.eval_method is Factor.EvalMethod.PYTHON:
            for name, use in find_names(factor.expr):
                is_known = name in NAMES or name in TRANSFORMS or hasattr(builtins, name)
                if name in frame.columns or not is_known:
                    uses[name].add(use)
    return {
        name: columns.typed(name, columns.column(frame, name, reader), uses[name]) for name in uses
    }


def _get_expressions(terms: Any) -> list[str]:
    """The factors that are Python code."""
    factors = (factor for term in terms for factor in term.factors)
    return [factor.expr for factor in factors if factor.eval_method is Factor.EvalMethod.PYTHON]


def _find_non_rowwise(terms: Any, column_names: Collection[str]) -> list[str]:
    return [code for code in _get_expressions(terms) if not is_rowwise(code, tuple(column_names))]


def _refuse_mixed_units(terms: Any, reader: Reader) -> None:
    """Code sees magnitudes alone, so it would add metres to millimetres as equals."""
    for code in _get_expressions(terms) if reader.units.by_label else ():
        units = {name: reader.units.get(format_column_label(name)) for name, _ in find_names(code)}
        for (name, unit), (other_name, other) in combinations(units.items(), 2):
            if unit and other and needs_conversion(unit, other):
                raise InputError(
                    f"The term {code} combines {name!r} in {unit} with {other_name!r} in {other}. "
                    "Convert them to one unit first."
                )


def _table(terms: Any, given: dict[str, pd.Series], absent: Any, codings: dict[str, Any]) -> _Table:
    """The terms' columns at the complete rows. Codings that are not given are learnt."""
    spec = formulaic.ModelSpec(
        formula=terms,
        na_action="ignore",  # type: ignore[arg-type]
        transform_state=codings.get("transforms", {}),
        encoder_state={
            expression: (Factor.Kind.CATEGORICAL, {"categories": levels})
            for expression, levels in codings.get("levels", {}).items()
        },
    )
    names = [_column_of(term) for term in terms if term != "1"]
    if all(name in given and given[name].dtype.kind == "f" for name in names):
        # A sum of numeric columns is its own design, and formulaic takes longer than the fit.
        kept = ~absent if absent.any() else slice(None)
        ones = {"Intercept": np.ones(len(absent))[kept]} if "1" in terms else {}
        return _Table(ones | {name: given[name].to_numpy()[kept] for name in names}, spec)
    rows = pd.DataFrame(given, pd.RangeIndex(len(absent)), copy=False)
    rows = rows[~absent].reset_index(drop=True) if absent.any() else rows
    if flags := [name for name in given if given[name].dtype == "boolean"]:
        rows = rows.astype(dict.fromkeys(flags, bool))
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            found: Any = Materializer(rows).get_model_matrix(spec)
    except DataMismatchWarning as error:
        unseen = str(error).partition(": ")[2].partition(". They")[0]
        raise InputError(f"C(...) met categories that are not its levels: {unseen}.") from None
    except (FormulaicError, TypeError, ValueError) as error:
        raise InputError(
            f"{error} A formula sees the columns of x, `np` and the built-in transforms; make "
            "anything else a column first."
        ) from error
    return _Table({name: values.to_numpy() for name, values in found.items()}, found.model_spec)


def _column_of(term: Any) -> Any:
    """Its name, if the term is one column as it stands."""
    factor, *others = term.factors
    return factor.expr if factor.eval_method is Factor.EvalMethod.LOOKUP and not others else None


def _design(table: _Table, codings: dict[str, Any], absent: Any) -> tuple[Any, Any]:
    offsets = [name for name in table.columns if name.startswith("offset(")]
    features = _at_all_rows(table.columns, codings["labels"][codings["intercept"] :], absent)
    return features, _at_all_rows(table.columns, offsets, absent).sum(axis=1) if offsets else None


def _response(terms: Any, given: dict[str, pd.Series], absent: Any) -> Any:
    if len(terms) == 1 and (name := _column_of(terms[0])) in given:
        table = {name: columns.numbers(name, given[name]).to_numpy(float, na_value=np.nan)[~absent]}
        return _at_all_rows(table, [name], absent)[:, 0]
    table = _table(terms, given, absent, {}).columns
    if len(table) != 1:
        raise InputError(
            f"The left side must be one column of numbers; it gives {list(table)}. Put "
            "arithmetic in I(...), as in I(a / b) ~ x."
        )
    return _at_all_rows(table, list(table), absent)[:, 0]


def _at_all_rows(table: dict[str, Any], names: list[str], absent: Any) -> np.ndarray:
    matrix = np.empty((len(names), len(absent))).T
    kept = ~absent if absent.any() else slice(None)
    matrix[absent] = np.nan
    for place, name in enumerate(names):
        values = table[name]
        values = values if values.dtype.kind in "biuf" else Reader().array(name, values)
        matrix[kept, place] = values
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            wrong = ~np.isfinite(matrix[:, place]) & ~absent
            raise InputError(
                f"{name} is infinite or undefined at {listing(wrong)}. Correct or remove such rows."
            )
    return matrix


def _to_json(value: Any) -> Any:
    return {"array": value.tolist()} if isinstance(value, np.ndarray) else value.item()


def _from_json(codings: str) -> dict[str, Any]:
    def restore(found: dict[str, Any]) -> Any:
        if list(found) == ["array"]:
            return np.array(found["array"])
        return {int(key) if key.isdigit() else key: value for key, value in found.items()}

    plain = json.loads(codings)
    return plain | {"transforms": json.loads(json.dumps(plain["transforms"]), object_hook=restore)}
