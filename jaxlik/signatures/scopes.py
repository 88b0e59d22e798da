"""Evaluating an annotation whose names may not exist at run time.

A name may be imported under `TYPE_CHECKING`, or be local to a function that has returned. Its
definition is then read from the source code.
"""

import ast
import importlib
import linecache
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType
from typing import ForwardRef, Self, Union

from jaxlik.compat import evaluate_reference

# Their types never carry a constraint, so they need not be imported, or even installed.
ARRAY_PACKAGES = frozenset({"chex", "equinox", "jax", "jaxtyping", "numpy", "optax", "pandas"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)

type Definitions = dict[str, list[ast.AST]]


@dataclass(frozen=True)
class Unresolved:
    """Stands in for a name without a value, in the expressions that annotations are made of."""

    dotted_name: str
    arguments: tuple[object, ...] = ()

    def __getattr__(self, name: str) -> "Unresolved":
        if name.startswith("_"):
            raise AttributeError(name)
        return Unresolved(f"{self.dotted_name}.{name}")

    def __getitem__(self, arguments: object) -> Self:
        return replace(self, arguments=arguments if isinstance(arguments, tuple) else (arguments,))

    def __or__(self, other: object) -> object:
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__


@dataclass(frozen=True)
class Scope:
    """Where an annotation was written: a module's globals, and the code of any function."""

    namespace: dict[str, object]
    code: CodeType | None = None
    pending_names: frozenset[str] = frozenset()  # whose definitions are being evaluated

    def evaluate(self, expression: str | ForwardRef) -> object:
        """The value, with `Unresolved` for each name that cannot be found."""
        local_definitions, global_definitions = _find_definitions(*self._get_location())
        names: dict[str, object] = {}
        text = expression if isinstance(expression, str) else expression.__forward_arg__
        try:
            if isinstance(expression, str):  # it has no closure, and a local may hide a global
                local_names = local_definitions.keys() & compile(text, "", "eval").co_names
                names = {name: self._resolve(name, local_definitions[name]) for name in local_names}
            while True:
                try:
                    if isinstance(expression, str):
                        return eval(text, self.namespace, names)
                    return evaluate_reference(expression, self.namespace, names)
                except NameError as error:
                    name = str(error.name)
                    if name in names:
                        raise
                    definitions = (global_definitions | local_definitions).get(name, [])
                    names[name] = self._resolve(name, definitions)
        except (AttributeError, ImportError, NameError, SyntaxError, TypeError):
            return Unresolved(text)

    def _get_location(self) -> tuple[str, int]:
        """The module's source, and the function's first line."""
        path = self.code.co_filename if self.code else str(self.namespace.get("__file__"))
        return "".join(linecache.getlines(path)), self.code.co_firstlineno if self.code else 0

    def _resolve(self, name: str, definitions: list[ast.AST]) -> object:
        if name in self.pending_names or len({ast.dump(node) for node in definitions}) != 1:
            return Unresolved(name)
        match definitions[0]:
            case ast.Import(names=[alias]):
                return _import_name(alias.name if alias.asname else name, None, None)
            case ast.ImportFrom(module=module, names=[alias], level=level):
                package = str(self.namespace.get("__package__"))
                return _import_name("." * level + (module or ""), alias.name, package)
            case ast.ClassDef(body=body):
                fields = [node.annotation for node in body if isinstance(node, ast.AnnAssign)]
                return tuple[*map(ast.unparse, fields)]  # type: ignore[misc]
            # A call could have side effects, so it is not run again.
            case ast.expr() as value if not any(isinstance(n, ast.Call) for n in ast.walk(value)):
                scope = replace(self, pending_names=self.pending_names | {name})
                return scope.evaluate(ast.unparse(value))
        return Unresolved(name)


def _import_name(module_name: str, attribute: str | None, package: str | None) -> object:
    unresolved = Unresolved(f"{module_name}.{attribute}" if attribute else module_name)
    if module_name.partition(".")[0] in ARRAY_PACKAGES:
        return unresolved
    try:
        module = importlib.import_module(module_name, package)
        if attribute is None or hasattr(module, attribute):
            return getattr(module, attribute) if attribute else module
        return importlib.import_module(f"{module.__name__}.{attribute}")
    except ImportError:
        return unresolved


@lru_cache(256)
def _find_definitions(source: str, line: int) -> tuple[Definitions, Definitions]:
    """Those of the functions and the class around `line`, and those of the module."""
    module = _parse_source(source)
    scopes = [
        node
        for node in ast.walk(module)  # outer ones first
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef))
        and node.lineno < line <= (node.end_lineno or 0)
    ]
    local_definitions: Definitions = {}
    for scope in scopes:
        if scope is scopes[-1] or not isinstance(scope, ast.ClassDef):
            local_definitions |= _collect_definitions(scope)
    return local_definitions, _collect_definitions(module)


@lru_cache(16)
def _parse_source(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # as in a notebook's cell with a magic command
        return ast.Module([], [])


def _collect_definitions(scope: ast.AST) -> Definitions:
    definitions: Definitions = defaultdict(list)
    for name, node in _iterate_definitions(scope):
        definitions[name].append(node)
    return dict(definitions)


def _iterate_definitions(parent: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    alias = alias if alias.asname else ast.alias(alias.name.partition(".")[0])
                    yield alias.asname or alias.name, ast.Import([alias])
            case ast.ImportFrom(module=module, names=aliases, level=level):
                for alias in aliases:
                    yield alias.asname or alias.name, ast.ImportFrom(module, [alias], level)
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                | ast.TypeAlias(name=ast.Name(id=name), value=value)
            ):
                yield name, value
            case ast.ClassDef(name=name):
                yield name, node
            # An argument or a loop's variable is defined, but its value is not in the source.
            case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name, ast.Pass()
            case _ if not isinstance(node, (*_FUNCTIONS, ast.Lambda, ast.comprehension)):
                yield from _iterate_definitions(node)
