"""Every difference between the versions of Python and JAX on which a checkout runs."""

import inspect
import sys
from collections.abc import Callable
from typing import ForwardRef, TypeAliasType

import jax

# XLA rejects an unknown compiler option, and a later release may remove one that we pass.
ARE_XLA_OPTIONS_KNOWN = jax.__version_info__ < (0, 13)

# Since Python 3.14 an annotation is evaluated when it is read. These give a `ForwardRef` for a
# name that is not defined then, where reading it plainly would raise `NameError`.
if sys.version_info >= (3, 14):
    from annotationlib import Format, call_evaluate_function, get_annotations

    def get_signature(function: Callable[..., object]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def get_class_annotations(cls: type) -> dict[str, object]:
        return get_annotations(cls, format=Format.FORWARDREF)

    def get_alias_value(alias: TypeAliasType) -> object:
        return call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)

    def evaluate_reference(
        reference: ForwardRef, global_names: dict[str, object], local_names: dict[str, object]
    ) -> object:
        return reference.evaluate(globals=global_names, locals=local_names)

else:
    get_signature = inspect.signature
    get_class_annotations = inspect.get_annotations

    def get_alias_value(alias: TypeAliasType) -> object:
        try:
            return alias.__value__
        except NameError:
            return ForwardRef(f"{alias.__name__}.__value__")  # which stays unresolved

    def evaluate_reference(
        reference: ForwardRef, global_names: dict[str, object], local_names: dict[str, object]
    ) -> object:
        return eval(reference.__forward_arg__, global_names, local_names)
