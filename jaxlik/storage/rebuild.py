"""From saved figures and settings to a fit that reports and predicts as the original did."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.assembly import Term, assemble
from jaxlik.factor import RELATIVE, Factor, Kink, Scale
from jaxlik.inference.fitted import with_predictors
from jaxlik.inference.record import AddedErrors, ClusterDegrees, Errors, IntervalTerms, ProfileShape
from jaxlik.inputs import each
from jaxlik.linalg import matmul
from jaxlik.members import for_each_member, on_host
from jaxlik.metadata import Metadata
from jaxlik.noise import vary
from jaxlik.noise.definition import Noise, as_noise
from jaxlik.noise.recipes import from_recipe
from jaxlik.options import Options
from jaxlik.problem import Problem
from jaxlik.result import Fit
from jaxlik.rows import Block
from jaxlik.signatures import Constraint
from jaxlik.solvers.solution import Solution
from jaxlik.status import Cause, InputError, Status
from jaxlik.storage.describe import base_of, uncentred
from jaxlik.storage.loaded import LoadedFit, NoData
from jaxlik.storage.migration import FORMAT_1_FIGURES
from jaxlik.storage.probes import NOISE_PROBE, check_noise_probe
from jaxlik.storage.saved_models import (
    ROWS,
    SavedModel,
    check_parameters,
    parameters_of,
)
from jaxlik.storage.stand_ins import make_stand_in, return_zero

FAR = 1e30  # a plane's normal points at any point this far along it
PER_ROW = ("residuals", "outlier_probability")


def rebuild(saved: dict[str, Any], model: Any, noise: Any) -> Fit:
    batch = saved["status"].shape
    terms = {
        own["name"]: _term(own, *_of_term(own["name"], model, noise)) for own in saved["terms"]
    }
    problem, sources = assemble(terms, _options(saved, len(batch)))
    layout = problem.layout

    def flat(by_name: dict[str, Any]) -> Any:
        leaves = jax.tree.leaves([by_name[slot.name] for slot in layout.slots])
        return np.concatenate(
            [leaf.reshape(*batch, math.prod(leaf.shape[len(batch) :])) for leaf in leaves], -1
        )

    fixed = {name: saved["params"][name] for name in layout.fixed}
    layout = replace(layout, fixed=fixed, start={}, bounds=saved["bounds"])
    factors = tuple(map(partial(_factor, saved), problem.factors, terms.values(), saved["terms"]))
    clusters = saved["clusters"] and (np.arange(saved["clusters"]),)
    unsaved = [(f.density, f.constant, f.rows.y) for f in factors], problem.priors, clusters
    common = set(map(id, jax.tree.leaves(unsaved)))

    def ranks(tree: Any) -> tuple[int, ...]:
        """Every saved array has the batch's axes."""
        pairs = ((np.ndim(leaf), id(leaf) not in common) for leaf in jax.tree.leaves(tree))
        return tuple(max(0, ndim - len(batch) * is_saved) for ndim, is_saved in pairs)

    priors = {
        name: replace(prior, kink=(0.0, 0.0) if name in saved["laplace_priors"] else None)
        for name, prior in problem.priors.items()
    }
    problem = replace(problem, factors=factors, layout=layout, priors=priors)
    intervals, degrees = saved["intervals"], saved["cluster_degrees"]
    roots = [saved["working_root"], intervals["working_columns"]]
    roots += [degrees["working_frame"]] if degrees else []
    known = problem, saved["working"], np.concatenate(roots, axis=-1)
    theta, root, charts = on_host(for_each_member(_located, known, ranks(known), ()))
    root, columns, frame = np.split(root, np.cumsum([own.shape[-1] for own in roots[:2]]), axis=-1)
    degrees = degrees and ClusterDegrees(degrees["of_scalars"], degrees["influence"], frame)
    interval_terms = IntervalTerms(
        AddedErrors(columns, intervals["bound_errors"]),
        ProfileShape(*(intervals[name] for name in ProfileShape._fields)),
        intervals["allows_for_few_rows"],
    )
    # Version 0.1.0 counted each point of a Line once.
    scalars = saved["n_obs"] * min(f.predictors[0].dimensions for f in factors)
    solution = Solution(
        estimates=flat(saved["params"]),
        stderr=flat(saved["stderr"]),
        value=-saved["loglik"],
        status=_codes(Status, saved["status"]),
        cause=_codes(Cause, saved["cause"]),
        theta=theta,
        root=root,
        charts=charts,
        dof=np.maximum(saved["dof"], scalars - np.sum(~layout.of_noise)),
        **{name: saved[name] for name in ("loglik", "n_obs", "steps")},
    )
    errors = saved["errors"] and Errors(saved["errors"], root, clusters, degrees)
    sources = tuple(
        replace(
            source,
            shape=tuple(own["shape"]),
            model_name=own["model"]["name"],
            noise_name=own["noise"]["name"] if own["noise"] else "",
            has_sigma=own["has_sigma"],
            snapshot=NoData(),
            metadata=Metadata.from_json(own["metadata"]),
        )
        for source, own in zip(sources, saved["terms"], strict=True)
    )
    all_ranks = ranks((problem, solution, errors, interval_terms))
    fit = LoadedFit(problem, solution, sources, all_ranks, saved["term"], errors, interval_terms)
    if fit.names != saved["names"]:
        raise InputError(f"The saved parameters are {saved['names']}, but these are {fit.names}.")
    return fit


def _of_term(name: str | None, *passed: Any) -> list[Any]:
    return [one.get(name) if isinstance(one, Mapping) else one for one in passed]


def _prefix(term: dict[str, Any]) -> str:
    return "" if term["name"] is None else f"{term['name']}."


def _per_row(term: dict[str, Any]) -> dict[str, str]:
    keys = term["noise"]["per_row"] if term["noise"] else ()
    return {key: f"{_prefix(term)}noise.{key}" for key in keys}


def _codes(kind: Any, names: np.ndarray) -> Any:
    found, places = np.unique(names, return_inverse=True)
    return np.array([kind[name] for name in found], np.int32)[places].reshape(names.shape)


def _options(saved: dict[str, Any], batch_axes: int) -> Options:
    """With values of the right shapes that every constraint allows."""
    values = jax.tree.map(lambda a: np.broadcast_to(0.5, a.shape[batch_axes:]), saved["params"])
    values |= {name: np.ones(ROWS) / 2 for own in saved["terms"] for name in _per_row(own).values()}
    return Options(
        start={name: values.pop(name) for name in saved["working"]},
        fixed=values,
        prior=dict.fromkeys(saved["priors"], return_zero),
        dtype=saved["dtype"],
        shared=saved["shared"],
    )


def _term(saved: dict[str, Any], model: Any, noise: Any) -> Term:
    model = SavedModel(saved["model"], model, "model", saved["noise"] is not None)
    y = each(np.zeros((1, ROWS))) if model.takes_y else None  # in `each`, no range is checked
    return Term(
        model, None, y, **{"noise": _noise(saved["noise"], noise)} if saved["noise"] else {}
    )


def _noise(saved: dict[str, Any], given: Any) -> Noise:
    given = given and as_noise(given)
    if saved["recipe"]:
        noise = from_recipe(saved["recipe"])
    elif given:
        check_parameters("noise", given.parameters, saved)
        noise = base_of(given)
        check_noise_probe(noise, saved.get("probe"))
    else:
        noise = make_stand_in(saved, parameters_of(saved))
    models = {
        key: SavedModel(own, given and given.varied.get(key), "noise")
        for key, own in saved["varied"].items()
    }
    return vary(noise, **models) if models else noise


def _factor(saved: dict[str, Any], factor: Factor, term: Term, own: dict[str, Any]) -> Factor:
    batch, noise = saved["status"].shape, own["noise"]
    models = [term.model, *term.noise.varied.values()]
    predictors = [m.placed(p) for m, p in zip(models, factor.predictors, strict=True)]
    if own["model"]["kind"] == "Plane":
        normal = saved["params"][factor.form.names[0][0]]
        predictors[0] = replace(predictors[0], toward=normal * normal.dtype.type(FAR))
    figures, format_1_figures = (
        {
            name: value.reshape(*batch, math.prod(own["shape"])) if name in PER_ROW else value
            for name, value in own[key].items()
        }
        for key in ("figures", FORMAT_1_FIGURES)
    )
    figures |= {name: saved[name] for name in ("covariance", "correlation")}
    noise_probe = noise and noise.get("probe")
    figures[NOISE_PROBE] = noise_probe if noise_probe is None else tuple(noise_probe.tolist())
    figures[FORMAT_1_FIGURES] = format_1_figures
    extra = {
        key: saved["params"][name].reshape(*batch, math.prod(own["shape"]))
        for key, name in _per_row(own).items()
    }
    form = replace(factor.form, is_screened=True)
    if noise:
        form = replace(
            form,
            per_row=form.per_row + ((RELATIVE, Constraint.POSITIVE),) * noise["relative_sigma"],
            scale=noise["scale"] and Scale(**noise["scale"]),
            is_gaussian=noise["least_squares"],
            is_m_estimator=noise["m_estimator"],
            kink=Kink.ELSEWHERE if noise["has_kink"] else Kink.NOWHERE,
        )
    rows, span = Block(figures, np.zeros(0), None, extra), noise and noise["background"]
    return replace(factor, form=form, rows=rows, predictors=tuple(predictors), span=span)


def _located(problem: Problem, working: dict[str, Any], root: Any) -> tuple[Any, Any, Any]:
    """θ, the root of its covariance, and the charts, in whatever coordinates the solver now has."""
    layout, values = problem.layout, dict(working)
    for term, factor in enumerate(problem.factors):
        shape, names = factor.predictors[0], factor.form.names[0]
        if shape.is_shape:
            given = [(layout.fixed | working)[name] for name in names]
            points = jnp.eye(len(given[0]) + 1, len(given[0]), dtype=layout.dtype)
            ones = jnp.ones(len(points), layout.dtype)
            shape, found = shape.estimate(given, points, 0 * ones, ones)
            problem = with_predictors(problem, term, [shape, *factor.predictors[1:]])
            values |= zip(names, found, strict=True)
    theta = layout.pack(values)
    jacobian = jax.jacfwd(uncentred(problem).reported)(theta)
    sizes = jnp.abs(root).max(axis=1, keepdims=True)  # or a far plane's offset swamps its normal
    sizes = jnp.where(sizes > 0, sizes, 1)
    q, r = jnp.linalg.qr(jacobian / sizes)
    r += jnp.diag(jnp.diag(r) == 0)  # a parameter at its limit
    return theta, jax.scipy.linalg.solve_triangular(r, matmul(q.T, root / sizes)), problem.charts
