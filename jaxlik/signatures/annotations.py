"""Finding the constraint in an annotation, through aliases, unions, containers and strings."""

import dataclasses
import re
import sys
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import (
    Annotated,
    ForwardRef,
    Literal,
    NewType,
    Self,
    TypeAliasType,
    TypeVar,
    get_args,
    get_origin,
    is_typeddict,
)

from jaxlik.compat import get_alias_value, get_class_annotations
from jaxlik.signatures.constraints import Constraint
from jaxlik.signatures.scopes import ARRAY_PACKAGES, Scope, Unresolved
from jaxlik.status import InputError

# What a name means if its definition cannot be found.
_KNOWN_NAMES = {
    "Positive": Constraint.POSITIVE,
    "UnitInterval": Constraint.UNIT,
    **dict.fromkeys(["Array", "ArrayLike", "ArrayTree", "NDArray", "ndarray"], Constraint.REAL),
    **dict.fromkeys(["Any", "Float", "PyTree", "Scalar"], Constraint.REAL),
}
_UNCONSTRAINED = frozenset({Constraint.REAL})

type Constraints = frozenset[Constraint]  # of the elements of a value


def read_constraint(annotation: object, scope: Scope, label: str) -> Constraint:
    """The constraint on every element of the parameter that `label` names."""
    constraints = _Search(scope, label).visit(annotation)
    if len(constraints) > 1:
        ranges = " and ".join(sorted(repr(str(constraint)) for constraint in constraints))
        raise InputError(
            f"The annotation of {label} mixes the ranges {ranges}, but a parameter has one "
            "constraint for all its elements. Split it into several parameters, or use bounds=."
        )
    return next(iter(constraints), Constraint.REAL)


@dataclass(frozen=True)
class _Search:
    scope: Scope
    label: str
    type_arguments: Mapping[Hashable, Constraints] = field(default_factory=dict)
    ancestors: tuple[object, ...] = ()  # which a recursive alias meets again

    def visit(self, annotation: object) -> Constraints:
        if isinstance(annotation, Constraint):
            return frozenset({annotation})
        if annotation is ... or (isinstance(annotation, Hashable) and annotation in self.ancestors):
            return frozenset()
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return self._visit_annotated(*arguments)
        if isinstance(alias := origin or annotation, TypeAliasType):
            return self._visit_alias(alias, arguments)
        if origin is tuple:
            return frozenset().union(*map(self.visit, arguments))
        if origin is not None and origin is not Literal:  # a union, or a container of one type
            return self._visit_alternatives(arguments)
        match annotation:
            case str() | ForwardRef():
                inner = replace(self, ancestors=(*self.ancestors, annotation))
                return inner.visit(self.scope.evaluate(annotation))
            case Unresolved():
                return self._visit_unresolved(annotation)
            case TypeVar() if annotation in self.type_arguments:
                return self.type_arguments[annotation]
            case TypeVar():
                return self.visit(annotation.__bound__)
            case NewType():
                return self.visit(annotation.__supertype__)
            case type() if _has_fields(annotation):
                fields = get_class_annotations(annotation).values()
                return frozenset().union(*map(self._enter(annotation).visit, fields))
        return _UNCONSTRAINED

    def _enter(self, definition: type | TypeAliasType) -> Self:
        """The search within a class or an alias, whose names are those of its own module."""
        module_name, scope = definition.__module__, self.scope
        if module_name != scope.namespace.get("__name__") and module_name in sys.modules:
            scope = Scope(vars(sys.modules[module_name]))
        return replace(self, scope=scope, ancestors=(*self.ancestors, definition))

    def _visit_alternatives(self, annotations: Iterable[object]) -> Constraints:
        """In `float | Positive | None`, the other types are for a type checker."""
        constrained = {*map(self.visit, annotations)} - {_UNCONSTRAINED}
        return frozenset().union(*constrained) or _UNCONSTRAINED

    def _visit_annotated(self, base: object, *metadata: object) -> Constraints:
        # A string among the metadata is a comment, and a class is another library's marker.
        markers = [item for item in metadata if not isinstance(item, str | type)]
        constraints = self._visit_alternatives([base, *markers])
        is_intersection = constraints == {Constraint.POSITIVE, Constraint.UNIT} and markers
        return frozenset({Constraint.UNIT}) if is_intersection else constraints

    def _visit_alias(self, alias: TypeAliasType, arguments: tuple[object, ...]) -> Constraints:
        if alias in self.ancestors:
            return self._visit_alternatives(arguments) - _UNCONSTRAINED
        if _is_from_array_package(alias.__module__):
            return self._visit_alternatives(arguments)
        bound: dict[Hashable, Constraints] = dict(
            zip(alias.__type_params__, map(self.visit, arguments), strict=False)
        )
        return replace(self._enter(alias), type_arguments=bound).visit(get_alias_value(alias))

    def _visit_unresolved(self, unresolved: Unresolved) -> Constraints:
        name = unresolved.dotted_name
        constraint = _KNOWN_NAMES.get(name.rpartition(".")[2])
        is_free_text = " " in name and not re.search(r"[\[|]|Positive|UnitInterval", name)
        if constraint is None and not (_is_from_array_package(name) or is_free_text):
            raise InputError(
                f"The annotation of {self.label} uses {name!r}, which is not defined at run time "
                "and may hold a constraint. Define it at the top level of the module, outside "
                "`if TYPE_CHECKING:`, or annotate with jl.Positive, jl.UnitInterval or float."
            )
        types = [argument for argument in unresolved.arguments if not isinstance(argument, str)]
        return self._visit_alternatives([constraint, *types])


def _is_from_array_package(dotted_name: str | None) -> bool:
    return str(dotted_name).partition(".")[0] in ARRAY_PACKAGES


def _has_fields(cls: type) -> bool:
    is_record = dataclasses.is_dataclass(cls) or is_typeddict(cls) or hasattr(cls, "_fields")
    return is_record and not _is_from_array_package(cls.__module__)
