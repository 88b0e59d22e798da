"""JAX's programs do not pickle, so a fit leaves them behind and traces its functions again.

It keeps the floats and the arrays that they had read. All else must give the same program again.
"""

import copyreg
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import jax
import numpy as np

from jaxlik.assembly import Source
from jaxlik.density import traced_density
from jaxlik.factor import Factor
from jaxlik.models.function import FunctionPredictor
from jaxlik.models.orthogonal import OrthogonalPredictor
from jaxlik.options import traced_prior
from jaxlik.problem import Problem
from jaxlik.result import Fit
from jaxlik.status import InputError
from jaxlik.tracing import Program, Traced, use_trace_settings


def register(*classes: type) -> None:
    for cls in classes:
        copyreg.pickle(cls, _reduce)


def _is_traced(value: Any) -> bool:
    return isinstance(value, Traced)


@dataclass(frozen=True)
class _ProgramReference:
    """Stands in for a program. A copy keeps the program itself, and a pickle only its digest."""

    program: Program | None
    digest: Hashable = None

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[None, Hashable]]:
        assert self.program is not None
        return _ProgramReference, (None, self.program.digest)


def _reduce(fit: Fit) -> tuple[Callable[..., Fit], tuple[type[Fit], dict[str, Any]]]:
    def detach_program(leaf: Any) -> Any:
        return replace(leaf, program=_ProgramReference(leaf.program)) if _is_traced(leaf) else leaf

    state = {field.name: getattr(fit, field.name) for field in fields(fit)}
    state["_problem"] = jax.tree.map(detach_program, fit._problem, is_leaf=_is_traced)
    return _restore, (type(fit), state)


def _restore(cls: type[Fit], state: dict[str, Any]) -> Fit:
    leaves, tree = jax.tree.flatten(state["_problem"], is_leaf=_is_traced)
    indices = [index for index, leaf in enumerate(leaves) if _is_traced(leaf)]
    references = [leaves[index].program for index in indices]
    programs = [reference.program for reference in references]
    if None in programs:
        programs = _trace_programs(state["_problem"], state["_sources"])
        if [program.digest for program in programs] != [r.digest for r in references]:
            raise InputError(
                "A function of this fit has changed since it was fitted, or a variable that it "
                "reads has, or JAX has. Fit again, or restore the variable; to keep a fit for "
                "long, use jl.save."
            )
    for index, program in zip(indices, programs, strict=True):
        leaves[index] = replace(leaves[index], program=program)
    return cls(**state | {"_problem": jax.tree.unflatten(tree, leaves)})


def _trace_programs(problem: Problem, sources: tuple[Source, ...]) -> list[Program]:
    with use_trace_settings(sources[0].recipe.keywords.settings):
        leaves = jax.tree.leaves(_retraced(problem, sources), is_leaf=_is_traced)
    return [leaf.program for leaf in leaves if _is_traced(leaf)]


def _retraced(problem: Problem, sources: tuple[Source, ...]) -> Problem:
    functions = {name: prior for source in sources for name, prior in source.priors.items()}
    priors = {}
    for name, prior in problem.priors.items():
        slot, _ = problem.layout.places[name]
        example = slot.unflatten(np.zeros(slot.reported_size, problem.layout.dtype))
        priors[name] = replace(prior, log_density=traced_prior(functions[name], example))
    return replace(problem, factors=tuple(map(_factor, problem.factors, sources)), priors=priors)


def _factor(factor: Factor, source: Source) -> Factor:
    density, constant = traced_density(source.noise, source.recipe)
    predictors = tuple(map(_predictor, factor.predictors, source.bindings))
    return replace(factor, predictors=predictors, density=density, constant=constant)


def _predictor(predictor: Any, binding: Any) -> Any:
    if isinstance(predictor, OrthogonalPredictor):
        return replace(predictor, curve=_predictor(predictor.curve, binding.inner))
    return binding.traced()[0] if isinstance(predictor, FunctionPredictor) else predictor
