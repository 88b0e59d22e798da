"""From a fit to the named figures and settings that are saved."""

import contextlib
import enum
import importlib
from dataclasses import asdict, is_dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlik.control import is_traced
from jaxlik.factor import RELATIVE, Kink
from jaxlik.inference import errors
from jaxlik.inference.fitted import prepared, with_predictors
from jaxlik.inference.interval_terms import get_interval_terms
from jaxlik.inputs import is_frame
from jaxlik.models.formula import Coded
from jaxlik.models.function import FunctionBinding
from jaxlik.models.linear import Design
from jaxlik.models.orthogonal import Measured
from jaxlik.models.shape import Shape, ShapeBinding
from jaxlik.models.weights import LinearPredictor, OfColumns
from jaxlik.noise.definition import Noise
from jaxlik.problem import Problem
from jaxlik.result import Fit
from jaxlik.solvers.solution import Solution
from jaxlik.status import Cause, InputError, Status
from jaxlik.storage.loaded import LoadedFit
from jaxlik.storage.migration import FORMAT_1_FIGURES
from jaxlik.storage.probes import NOISE_PROBE, Probe, make_noise_probe, make_probe
from jaxlik.storage.stand_ins import has_response

COMBINATORS = ("vary", "radial", "truncated", "with_outliers", "zero_inflated")


def describe(fit: Fit) -> dict[str, Any]:
    if is_traced(fit):
        raise InputError("A fit is saved outside jit, vmap and grad. Return it from them first.")
    shown, fit = fit._term, replace(fit, _term=None)
    figures, problem, other = fit._figures, fit._problem, fit._errors
    found = fit._ask(_of_member)
    terms = [_term(replace(fit, _term=k), *own) for k, own in enumerate(found.pop("terms"))]
    names = {
        name: source.name
        for factor, source in zip(problem.factors, fit._sources, strict=True)
        for group in (*factor.form.names, factor.form.noise_names)
        for name in group
    }
    return found | {
        "dtype": str(np.dtype(problem.layout.dtype)),
        "params": fit._values,
        "stderr": {name: error for name, error in fit.stderr.items() if name in found["working"]},
        "names": fit.names,
        "covariance": fit.covariance(),
        "correlation": fit.correlation(),
        **{name: getattr(figures, name) for name in ("loglik", "n_obs", "dof", "steps")},
        "status": _named(Status, figures.status),
        "cause": _named(Cause, figures.cause),
        "errors": other and other.kind,
        "clusters": other and other.groups,
        "cluster_degrees": _describe_cluster_degrees(fit),
        "intervals": _describe_interval_terms(fit),
        "priors": list(problem.priors),
        "laplace_priors": [name for name, prior in problem.priors.items() if prior.kink],
        "shared": [
            name for name, term in names.items() if term and not name.startswith(f"{term}.")
        ],
        "terms": terms,
        "term": shown,
    }


def _describe_interval_terms(fit: Fit) -> dict[str, Any]:
    terms = get_interval_terms(fit)
    return terms.profile_shape._asdict() | {
        "working_columns": _convert_to_working(fit, terms.added_errors.columns),
        "bound_errors": terms.added_errors.bound_errors,
        "allows_for_few_rows": terms.allows_for_few_rows,
    }


def _describe_cluster_degrees(fit: Fit) -> dict[str, Any] | None:
    if fit._errors is None or (degrees := fit._errors.degrees) is None:
        return None
    return {
        "of_scalars": degrees.of_scalars,
        "influence": degrees.influence,
        "working_frame": _convert_to_working(fit, degrees.frame),
    }


def _convert_to_working(fit: Fit, columns: np.ndarray) -> np.ndarray:
    """Changes of θ as changes of the saved `working` values."""
    if columns.shape[-1] == 0:
        return np.zeros((*fit._figures.estimates.shape, 0), columns.dtype)
    return fit._with_root(columns)._ask(_compute_working_changes)


def _compute_working_changes(problem: Problem, solution: Solution) -> Any:
    return errors.changes(uncentred(problem.charted(solution.charts)).reported, problem, solution)[
        1
    ]


def _named(kind: type[enum.IntEnum], codes: Any) -> np.ndarray:
    names = {member.value: member.name for member in kind}
    return np.array([names.get(code, "") for code in range(max(names) + 1)])[codes]


def built_in(kind: str) -> Any:
    """The exported model of this name, if it holds no code; otherwise None."""
    found = getattr(importlib.import_module("jaxlik"), kind, None)
    return found if isinstance(found, type) and issubclass(found, OfColumns | Shape) else None


def curve_of(model: Any) -> Any:
    """What an `Orthogonal`, or its predictor, predicts with; any other as it is."""
    return getattr(model, "inner", model)


def uncentred(problem: Problem) -> Problem:
    """It reports a linear model's weights in the centred basis, where they keep their digits."""
    for term, factor in enumerate(problem.factors):
        curves = map(curve_of, factor.predictors)
        plain = [replace(p, centred=False) if isinstance(p, LinearPredictor) else p for p in curves]
        problem = with_predictors(problem, term, plain)
    return problem


def base_of(noise: Noise) -> Noise:
    """The noise without the models of its parameters, at any depth, and in one dimension."""
    origin = noise.origin
    if origin is None or not origin.arguments or origin.name not in COMBINATORS:
        return noise
    inner, *arguments = origin.arguments
    if origin.name in ("vary", "radial"):
        return base_of(inner)
    return origin._replace(arguments=(base_of(inner), *arguments)).rebuild()


def _of_member(problem: Problem, solution: Solution) -> dict[str, Any]:
    """The arrays that prediction needs."""
    problem = prepared(problem, solution)
    working, root = errors.changes(uncentred(problem).reported, problem, solution)
    return {
        "working": problem.layout.by_name(working),
        "working_root": root,
        "bounds": problem.layout.bounds,
        "terms": [([_basis(curve_of(p)) for p in f.predictors], f.span) for f in problem.factors],
    }


def _basis(predictor: Any) -> dict[str, Any]:
    if not isinstance(predictor, LinearPredictor):
        return {}
    found = {"x_origin": predictor.origin, "y_origin": predictor.level}
    if predictor.centred:
        found["centre"], found["half_width"] = predictor.chart
    return found | {"placing": getattr(predictor, "placing", None)}


def _term(fit: Fit, bases: list[dict[str, Any]], span: Any) -> dict[str, Any]:
    source, form = fit._source(), fit._factor().form
    models = list(map(_model, source.bindings, fit._factor().predictors, bases))
    for index, model in enumerate(models):
        model["probe"] = _probe_model(fit, index)
    noise = source.noise and {
        "probe": _probe_noise(fit),
        "name": source.noise_name,
        "recipe": base_of(source.noise).recipe,
        "parameters": {p.name: p.constraint.name for p in source.noise.parameters},
        "varied": {key: model for (key, _), model in zip(form.varied, models[1:], strict=True)},
        "per_row": [key for key, _ in form.per_row if key != RELATIVE],
        "relative_sigma": RELATIVE in dict(form.per_row),
        "scale": form.scale and form.scale._asdict(),
        "least_squares": form.is_gaussian,
        "m_estimator": form.is_m_estimator,
        "has_kink": form.kink is not Kink.NOWHERE,
        "background": span,
        "has_response": has_response(source.noise),
    }
    return {
        "name": source.name,
        "shape": list(source.shape),
        "has_sigma": source.has_sigma,
        "model": models[0] | {"name": source.model_name},
        "noise": noise,
        "metadata": source.metadata.to_json(),
        **_collect_figures(fit),
    }


def _probe_model(fit: Fit, index: int) -> Probe | None:
    """Outputs of the user's function in one of a term's predictors, if it has one."""
    factor, binding = fit._factor(), curve_of(fit._source().bindings[index])
    if isinstance(fit, LoadedFit):
        return getattr(binding, "probe", None)
    if isinstance(binding, FunctionBinding):
        x, predictor = factor.rows.x[index], curve_of(factor.predictors[index])
        x = x.x if isinstance(x, Measured) else x
        binding.check_unchanged(predictor)
        values = [replace(fit, _term=None).params[name] for name in factor.form.names[index]]
        first = np.unravel_index(np.argmax(fit.ok), fit._shape)
        values = jax.tree.map(lambda value: np.asarray(value[first]), values)
        return make_probe(binding.evaluate, x, binding.arguments[0], predictor.is_rowwise, values)
    design = getattr(binding, "features", None)
    if isinstance(design, Design) and design.probe is not None and not is_frame(design.probe[0]):
        design.check_unchanged()
        with contextlib.suppress(ValueError, IndexError):  # phi may take only the values it had
            return make_probe(design.compute_matrix, design.probe[0], design.probe[0], False)
    return None


def _probe_noise(fit: Fit) -> np.ndarray | None:
    noise = fit._source().noise
    if noise is None or base_of(noise).recipe is not None:
        return None
    if isinstance(fit, LoadedFit):
        held = fit._factor().rows.x[NOISE_PROBE]
        return None if held is None else np.array(held, np.float32)
    fit._check_noise()
    return make_noise_probe(base_of(noise))


def _collect_figures(fit: Fit) -> dict[str, dict[str, Any]]:
    """The term's statistics that come from its rows. One that cannot be computed raises."""
    source = fit._source()
    names = ["residuals", "r_squared", "outlier_probability", "point"] if source.noise else []
    names += ["chi2"] * source.has_sigma
    format_1_figures = {}
    if isinstance(fit, LoadedFit):
        held = fit._factor().rows.x
        format_1_figures = dict(held[FORMAT_1_FIGURES])
        names = [name for name in names if name in held]
    if "residuals" in format_1_figures:
        format_1_figures["residuals"] = fit._as_given(format_1_figures["residuals"])
    figures = {}
    for name in names:
        with contextlib.suppress(AttributeError):  # this model or noise has no such statistic
            figures[name] = getattr(fit, name)
    return {"figures": figures, FORMAT_1_FIGURES: format_1_figures}


def _model(binding: Any, predictor: Any, basis: dict[str, Any]) -> dict[str, Any]:
    binding, predictor = curve_of(binding), curve_of(predictor)
    found: dict[str, Any] = {"parameters": {p.name: p.constraint.name for p in binding.parameters}}
    if isinstance(binding, FunctionBinding):
        reading = {"names": binding.columns, "by_name": binding.by_name}
        return {
            "kind": "function",
            **found,
            **reading,
            "by_row": predictor.is_rowwise,
            "summed": predictor.is_summed,
        }
    kind, features = binding.name.partition("(")[0], getattr(binding, "features", None)
    if isinstance(features, Coded):
        kind, found = "formula", found | {"text": features.text, "codings": features.codings}
    elif not (built_in(kind) or kind in ("Basis", "Constant")):
        raise InputError(f"A file has no form for the model {binding.name}. Use pickle.")
    if isinstance(binding, ShapeBinding):
        return {"kind": kind, **found, "columns": binding.dimension, "names": binding.read.names}
    found |= {name: getattr(binding, name) for name in ("columns", "link", "intercept", "degree")}
    if (placing := basis.pop("placing")) is not None:
        basis |= zip(built_in(kind).placed_by, placing, strict=True)
        basis |= asdict(predictor.functions) if is_dataclass(predictor.functions) else {}  # type: ignore[arg-type]
    return {"kind": kind, **found, "names": getattr(features, "names", None), **basis}
