"""A proof, from its syntax, that a formula's term computes each row from that row alone.

Only operations that are known to work row by row pass, so a term that cannot be proved is refused.
"""

import ast
from collections.abc import Collection
from functools import lru_cache

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxlik.models.formula_code import NAMES, parse_code

# Every argument of these is a value per row, or a scalar. So is every argument of a ufunc.
ELEMENTWISE_FUNCTIONS = {
    *("I", "abs", "exp10", "offset", "pow", "round"),
    *("np.around", "np.clip", "np.fix", "np.i0", "np.isclose", "np.nan_to_num", "np.real"),
    *("np.float32", "np.float64", "np.int64", "np.round", "np.sinc", "np.where"),
}
ELEMENTWISE_METHODS = {
    *("abs", "between", "clip", "fillna", "mask", "round", "where"),
    *("eq", "ge", "gt", "le", "lt", "ne", "isna", "isnull", "notna", "notnull"),
    *("add", "div", "divide", "floordiv", "mod", "mul", "multiply", "pow", "sub", "subtract"),
    *("radd", "rdiv", "rmul", "rpow", "rsub", "truediv"),
}
# These take lists of values per row.
STACKING_FUNCTIONS = {"np.column_stack", "np.select"}
# The argument at this index is a value per row. The others are settings, which read no column.
DATA_ARGUMENT_INDEXES = {
    **dict.fromkeys(("C", "hashed", "np.array", "np.asarray"), 0),
    **dict.fromkeys(("np.digitize", "np.interp", "np.isin"), 0),
    **dict.fromkeys(("np.polyval", "np.searchsorted"), 1),
}
STATEFUL_TRANSFORMS = {"bs", "cc", "center", "cr", "cs", "poly", "scale", "standardize"}
# A stateful transform stores these settings at the fit, so they may be statistics of all rows.
STORED_SETTINGS = {"center", "knots", "lower_bound", "rescale", "scale", "upper_bound"}
# Methods of a value per row, all of whose arguments are settings.
METHODS_WITH_SETTINGS = {"apply", "astype", "isin", "map", "replace", "to_numpy"}
NON_ROWWISE_STRING_METHODS = {"cat", "get_dummies", "repeat"}


@lru_cache(256)
def is_rowwise(code: str, column_names: tuple[str, ...]) -> bool:
    tree, variables = parse_code(code)
    return _Proof({node for node, name in variables.items() if name in column_names}).holds(tree)


class _Proof:
    def __init__(self, columns: Collection[ast.AST]) -> None:
        self.columns = columns

    def holds(self, node: ast.expr) -> bool:
        """Whether the node is a scalar, or a value per row that depends on that row alone."""
        match node:
            case ast.Constant() | ast.Name():
                return True
            case ast.UnaryOp(operand=operand):
                return self.holds(operand)
            case ast.BinOp(left=left, op=operator, right=right):
                return not isinstance(operator, ast.MatMult) and self._hold_all([left, right])
            case ast.Compare(left=left, ops=operators, comparators=others):
                is_search = any(isinstance(op, ast.In | ast.NotIn) for op in operators)
                return not is_search and self._hold_all([left, *others])
            case ast.Attribute(value=ast.Name(id="np"), attr=name):
                return np.isscalar(getattr(np, name, None))
            case ast.Attribute(value=ast.Attribute(value=column, attr="cat"), attr="codes"):
                return column in self.columns  # whose levels the fit stores
            case ast.Attribute(value=value, attr="values"):
                return self.holds(value)
            case ast.Subscript(value=ast.Attribute(value=value, attr="str"), slice=index):
                return self.holds(value) and self._is_setting(index)
            case ast.Subscript(value=value, slice=ast.Tuple(elts=[rows, index])):
                return ast.unparse(rows) == ":" and self.holds(value) and self._is_setting(index)
            case ast.Call():
                return self._holds_for_call(node)
        return False

    def _hold_all(self, nodes: list[ast.expr]) -> bool:
        return all(map(self.holds, nodes))

    def _is_setting(self, node: ast.expr) -> bool:
        """Whether the node reads no column."""
        return not any(
            part in self.columns or getattr(part, "id", "") == "Q" for part in ast.walk(node)
        )

    def _holds_for_call(self, call: ast.Call) -> bool:
        name, arguments = ast.unparse(call.func), _get_arguments(call)
        if name == "Q":
            return all(isinstance(argument, ast.Constant) for argument in arguments)
        if name in ELEMENTWISE_FUNCTIONS or _is_elementwise_ufunc(name):
            return self._hold_all(arguments)
        if name in STACKING_FUNCTIONS:
            return all(self._hold_all(getattr(part, "elts", [part])) for part in arguments)
        if name in STATEFUL_TRANSFORMS:
            unstored = [
                keyword.value
                for keyword in call.keywords
                if keyword.arg not in STORED_SETTINGS or self.holds(keyword.value)
            ]
            return self._holds_with_settings([*call.args, *unstored], 0)
        if name in DATA_ARGUMENT_INDEXES:
            return self._holds_with_settings(arguments, DATA_ARGUMENT_INDEXES[name])
        match call.func:
            case ast.Attribute(value=ast.Name(id="np")):
                return False
            case ast.Attribute(value=ast.Attribute(value=value, attr="str"), attr=method):
                is_known = method not in NON_ROWWISE_STRING_METHODS
                return is_known and self._holds_with_settings([value, *arguments], 0)
            case ast.Attribute(value=value, attr=method) if method in ELEMENTWISE_METHODS:
                return self._hold_all([value, *arguments])
            case ast.Attribute(value=value, attr=method) if method in METHODS_WITH_SETTINGS:
                # apply("cumsum") sees all rows.
                names = map(ast.unparse, arguments)
                is_by_row = method != "apply" or all(map(_is_elementwise_ufunc, names))
                return is_by_row and self._holds_with_settings([value, *arguments], 0)
        return False

    def _holds_with_settings(self, arguments: list[ast.expr], data_index: int) -> bool:
        return all(
            self.holds(argument) if index == data_index else self._is_setting(argument)
            for index, argument in enumerate(arguments)
        )


def _get_arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _is_elementwise_ufunc(name: str) -> bool:
    is_numpy = name.startswith("np.")
    function = (
        vars(np).get(name.removeprefix("np.")) if is_numpy else (TRANSFORMS | NAMES).get(name)
    )
    return isinstance(function, np.ufunc) and function.signature is None
