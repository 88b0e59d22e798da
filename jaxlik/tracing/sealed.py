"""Functions that can read nothing mutable, and so need not be traced again."""

import dis
import sys
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from jaxlik.tracing.settings import get_trace_context
from jaxlik.tracing.traced import is_current

# Their functions depend on their arguments alone.
LIBRARIES = ("diffrax", "equinox", "jax", "lineax", "math", "optimistix")
BUILTINS = ("abs", "enumerate", "float", "int", "len", "max", "min", "range", "sum", "zip")
SIDE_DOORS = ("IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR", "LOAD_NAME", "LOAD_BUILD_CLASS")
DEEPEST = 8
REMEMBERED = 256


class _Open(Exception):
    """The function can reach something whose value is not in the key."""


def unless_unchanged[T](function: Any, context: Hashable, compute: Callable[[], T]) -> T:
    """`compute()`; or its last result, if the function provably still means the same."""
    try:
        found = _result(_key(function, 0), context, get_trace_context())
    except (_Open, ValueError):  # the second, for a closure's variable that is not yet set
        return compute()
    if not found or not is_current(found):
        found[:] = [compute()]
    return found[0]


@lru_cache(REMEMBERED)
def _result(*key: Hashable) -> list[Any]:
    return []


def _key(value: Any, depth: int) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return type(value), repr(value)
    if type(value) is tuple:
        return tuple(_key(item, depth) for item in value)
    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in LIBRARIES:
        return value
    if _is_library_function(value):
        return value
    if type(value) is partial:
        return _key((value.func, value.args, tuple(value.keywords.items())), depth + 1)
    if type(value) is not FunctionType or vars(value) or depth > DEEPEST:
        raise _Open
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    known = value.__globals__
    names = _globals_read(value.__code__)
    if names is None or any(name not in known and name not in BUILTINS for name in names):
        raise _Open
    reads = tuple(known[name] for name in names if name in known)
    defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
    return value.__code__, _key((tuple(cells), reads, defaults), depth + 1)


def _is_library_function(value: object) -> bool:
    """Whether a library exports it, as it does `odeint`; a wrapper that one has made is not."""
    module_name = str(getattr(value, "__module__", None))
    if module_name.partition(".")[0] not in LIBRARIES or not callable(value):
        return False
    return getattr(sys.modules.get(module_name), getattr(value, "__name__", ""), None) is value


@lru_cache(1024)
def _globals_read(code: CodeType) -> tuple[str, ...] | None:
    """None if the code has another way to reach outside itself."""
    names = []
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, str(instruction.argval)
        if operation in SIDE_DOORS or (operation.startswith("LOAD_") and name.startswith("__")):
            return None
        if operation == "LOAD_GLOBAL":
            names.append(name)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if (more := _globals_read(inner)) is None:
                return None
            names += more
    return tuple(dict.fromkeys(names))
