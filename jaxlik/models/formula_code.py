"""The Python code in a formula's terms: the names that it reads, and how formulaic evaluates it."""

import ast
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import PandasMaterializer
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

from jaxlik.models.formula_columns import IN_CODE, MARKED

# The caller's variables are left out: a misspelt column could silently become one of them.
NAMES = {
    "offset": lambda values: values,
    "exp10": lambda values: np.power(10.0, values),  # formulaic's computes values ** 10
    **{name: getattr(np, name) for name in ("sqrt", "log1p", "sin", "cos", "tan", "pi")},
}


def parse_code(code: str) -> tuple[ast.expr, dict[ast.Name, str]]:
    """The syntax tree, and the name that each variable was written with, less its backticks."""
    quoted: dict[str, str] = {}
    identifiers = dict.fromkeys(re.findall(r"\w+", code))  # which no alias may equal
    tree = ast.parse(sanitize_variable_names(code, identifiers, quoted).strip(), mode="eval").body
    return tree, {n: quoted.get(n.id, n.id) for n in ast.walk(tree) if isinstance(n, ast.Name)}


def find_names(code: str) -> list[tuple[str, str]]:
    """The names that the code reads as values, each with the way that it is used."""
    tree, variables = parse_code(code)
    names: dict[Any, str] = dict(variables)
    calls = {n: getattr(n.func, "id", "") for n in ast.walk(tree) if isinstance(n, ast.Call)}
    marked = [call.args[0] for call in calls if calls[call] == "C" and call.args]
    for call, function in calls.items():
        names.pop(call.func, None)
        if function == "Q" and call.args:
            names[call] = str(getattr(call.args[0], "value", ""))
    return [(name, MARKED if node in marked else IN_CODE) for node, name in names.items()]


class Materializer(PandasMaterializer):
    """Gives each call of a stateful transform its own state, under a reproducible key.

    formulaic's key is the call's text with each column as an identifier. So `CD4+` and `CD4-`
    would share one state, and of two equal calls in one factor, one would get none.
    """

    def __init__(self, rows: pd.DataFrame) -> None:
        self.identifiers = _choose_identifiers(rows.columns)
        aliases = {alias: rows[name] for name, alias in self.identifiers.items()}
        super().__init__(rows, context=NAMES | aliases)

    @PandasMaterializer.override
    def _evaluate(self, expr: str, metadata: Any, spec: Any) -> Any:
        code = _rewrite_code(expr, tuple(self.identifiers.items()))
        return super()._evaluate(code, metadata, spec)


def _choose_identifiers(names: Iterable[str]) -> dict[str, str]:
    """For each name that is no identifier, formulaic's own alias, extended until it is unique."""
    identifiers: dict[str, str] = {}
    for name in (name for name in names if not name.isidentifier()):
        alias = re.sub(r"^(?=\d)|\W", "_", name)
        while alias in names or alias in identifiers.values():
            alias += "_"
        identifiers[name] = alias
    return identifiers


@lru_cache(256)
def _rewrite_code(code: str, identifiers: tuple[tuple[str, str], ...]) -> str:
    (tree, variables), aliases = parse_code(code), dict(identifiers)
    for node, name in variables.items():
        node.id = aliases.get(name, node.id)
    call_counts: Counter[str] = Counter()
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        if hasattr(TRANSFORMS.get(getattr(call.func, "id", "")), "__is_stateful_transform__"):
            text = ast.unparse(call)
            # Each `**{}` changes the call's text, and nothing else.
            call.keywords += [ast.keyword(None, ast.Dict([], []))] * call_counts[text]
            call_counts[text] += 1
    return ast.unparse(tree)
