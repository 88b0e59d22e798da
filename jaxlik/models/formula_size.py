"""A lower bound on a formula's column count, so that it is refused before its design is built."""

import ast
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from formulaic.parser.types import Factor

from jaxlik.models.formula_code import parse_code
from jaxlik.models.limits import MAX_POLYNOMIAL_DEGREE, check_column_count, check_degree

# For each transform that gives several columns, its second parameter, which sets how many.
WIDTH_KEYWORDS = {"poly": "degree", "bs": "df", "cc": "df", "cr": "df", "cs": "df"}


def check_formula_size(text: str, terms: Any, columns: Mapping[str, pd.Series]) -> None:
    widths = ([_count_columns(factor, columns) for factor in term.factors] for term in terms)
    remedy = "Merge the rare levels of its factors, or drop an interaction."
    check_column_count(f"The formula {text!r}", sum(map(math.prod, widths)), remedy)


def _count_columns(factor: Factor, columns: Mapping[str, pd.Series]) -> int:
    """At least how many columns the factor gives. A category's reference level has none."""
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        values = columns[factor.expr]
        return len(values.cat.categories) - 1 if values.dtype == "category" else 1
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return 1
    call, names = parse_code(factor.expr)
    if not isinstance(call, ast.Call) or not call.args:
        return 1
    function = getattr(call.func, "id", "")
    argument = call.args[0]
    if function == "C" and isinstance(argument, ast.Name) and names[argument] in columns:
        return columns[names[argument]].nunique() - 1
    if function not in WIDTH_KEYWORDS:
        return 1
    keywords = [item.value for item in call.keywords if item.arg == WIDTH_KEYWORDS[function]]
    width = getattr(next(iter(call.args[1:] + keywords), None), "value", None)
    if not isinstance(width, int):
        return 1
    if function == "poly":
        check_degree(factor.expr, width, MAX_POLYNOMIAL_DEGREE)
    return width
