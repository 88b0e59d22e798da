"""Errors other than the default ones: observed information, and sandwiches by row or by cluster."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik import kernels
from jaxlik.control import Value, is_traced
from jaxlik.derivatives import along, jacobian, losses_of
from jaxlik.factor import Factor, Kink
from jaxlik.inference.cluster_labels import encode_clusters
from jaxlik.inference.clusters import ClusterRows, ClusterSums, adjust_clusters, get_influence_shape
from jaxlik.inference.errors import block_root, information, root_of_inverse
from jaxlik.inference.fitted import prepared
from jaxlik.inference.record import ClusterDegrees, Errors, Own, Record
from jaxlik.kinks import local_unit
from jaxlik.linalg import gram, matmul, solving_root
from jaxlik.parameters import part
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution, standard_errors
from jaxlik.solvers.verdict import sandwich
from jaxlik.status import InputError, Status


def with_errors[F: Record](fit: F, kind: str, clusters: Any) -> F:
    if kind not in ("observed", "sandwich"):
        raise InputError(f"kind must be 'observed' or 'sandwich'; got {kind!r}.")
    if clusters is not None and kind != "sandwich":
        raise InputError("clusters belong to with_errors('sandwich', clusters=...).")
    fit = fit._checked()._default
    if kind == "sandwich":
        fit._check_has_rows("A sandwich")
    other = Errors(kind, fit._solution.root, None)
    if clusters is None:
        root, stderr = fit._ask(compute_other_errors, kind=kind)
    else:
        codes = encode_clusters(fit, clusters)
        root, stderr, degrees = _compute_clustered_errors(fit, codes)
        other = replace(other, clusters=codes, degrees=degrees)
    ranks = fit._ranks + (2,) + (() if clusters is None else (1,) * len(codes) + (1, 3, 2))
    solution = fit._solution._replace(root=root, stderr=stderr)
    return replace(fit, _solution=solution, _errors=other, _ranks=ranks)


def compute_other_errors(problem: Problem, solution: Solution, *, kind: str) -> tuple[Array, Array]:
    """The root of the covariance of θ, and the standard errors."""
    local = information(
        prepared(problem, solution), solution.theta, solution.root, kind == "sandwich"
    )
    root = root_of_inverse(local.hessian)
    root = sandwich(root, local.scores) if kind == "sandwich" else root
    return _report_errors(problem, solution, matmul(solution.root, root))


def _report_errors(problem: Problem, solution: Solution, root: Array) -> tuple[Array, Array]:
    problem, theta = problem.charted(solution.charts), solution.theta
    root = jnp.where(solution.status == Status.EXACT_FIT.value, solution.root, root)
    stderr = standard_errors(problem, theta, root, jnp.zeros(len(theta), bool))
    return root, jnp.where(jnp.isfinite(solution.stderr), stderr, solution.stderr)


def _compute_clustered_errors(
    fit: Record, codes: tuple[Value, ...]
) -> tuple[Value, Value, ClusterDegrees]:
    """The root of the covariance of θ, the standard errors, and their degrees of freedom."""
    count = sum(map(len, codes)) if is_traced(codes) else 1 + max(int(own.max()) for own in codes)
    rows, bread, frame = fit._ask(_gather_cluster_rows, codes, cluster_count=count)
    adjust = partial(_adjust_each_member, len(fit._shape))
    if is_traced(rows):
        size, dtype = rows.scores.shape[-1], rows.scores.dtype
        shapes = (size, size), rows.contrasts.shape[-2:-1], get_influence_shape(count, size)
        expected = ClusterSums(*(jax.ShapeDtypeStruct(fit._shape + s, dtype) for s in shapes))
        sums = jax.pure_callback(adjust, expected, rows, vmap_method="sequential")
    else:
        sums = adjust(rows)
    root, stderr = fit._ask(_report_sandwich, Own((bread, sums.score_factor)))
    return root, stderr, ClusterDegrees(sums.degrees, sums.influence, frame)


def _report_sandwich(
    problem: Problem, solution: Solution, factors: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _report_errors(problem, solution, matmul(*factors))


def _adjust_each_member(batch_axes: int, rows: ClusterRows) -> ClusterSums:
    rows = jax.tree.map(np.asarray, rows)
    if batch_axes == 0:
        return adjust_clusters(rows)
    members = [
        _adjust_each_member(batch_axes - 1, ClusterRows(*own)) for own in zip(*rows, strict=True)
    ]
    return jax.tree.map(lambda *fields: np.stack(fields), *members)


def _gather_cluster_rows(
    problem: Problem, solution: Solution, codes: tuple[Array, ...], *, cluster_count: int
) -> tuple[ClusterRows, Array, Array]:
    """The rows; the map from a score in their coordinates to a change of θ; and their frame."""
    problem, layout, theta = prepared(problem, solution), problem.layout, solution.theta
    with_design = [factor for factor in problem.factors if factor.form.has_noise]
    has_design = layout.mask(name for f in with_design for names in f.form.names for name in names)
    frame = block_root(solution.root, has_design) + block_root(solution.root, ~has_design)
    designs, labels = [jnp.zeros((layout.size, 0), theta.dtype)], [codes[0][:0]]
    for factor, own in zip(problem.factors, codes, strict=True):
        for channel in range(len(factor.predictors) if factor.form.has_noise else 0):
            designs.append(_compute_working_design(factor, channel, problem, theta, frame))
            labels.append(own)
    design = jnp.concatenate(designs, axis=1)
    working = gram(design)
    if problem.priors:
        working += problem.compute_prior_information(theta, frame)
    whitening = solving_root(working, has_design)[0] + np.diag(~has_design).astype(theta.dtype)
    frame = matmul(frame, whitening)

    def sum_by_cluster(values: list[Array]) -> Array:
        return jax.ops.segment_sum(jnp.concatenate(values), jnp.concatenate(codes), cluster_count)

    counts = [f.rows.weigh(jnp.ones_like(f.rows.y)) for f in problem.factors]
    scores = [kernels.row_scores(f.rows, f, layout, theta, frame).T for f in problem.factors]
    contrasts = jax.jacfwd(lambda z: problem.reported(theta + matmul(frame, z)))(0 * theta)
    prior_factor = jnp.zeros((0, layout.size), theta.dtype)
    if problem.priors:
        prior_information = problem.compute_prior_information(theta, frame)
        prior_factor = matmul(prior_information, solving_root(prior_information)[0]).T
    rows = ClusterRows(
        design=matmul(design.T, whitening),
        design_labels=jnp.concatenate(labels),
        scores=sum_by_cluster(
            [own * count[:, None] for own, count in zip(scores, counts, strict=True)]
        ),
        sizes=sum_by_cluster(counts),
        is_by_size=~has_design,
        contrasts=contrasts,
        prior_factor=prior_factor,
        is_centered=np.bool_(problem.unrowed(theta) is not None),
    )
    inverse_factor = root_of_inverse(information(problem, theta, frame).hessian)
    bread = matmul(frame, matmul(inverse_factor, inverse_factor.T))
    return rows, bread, frame


def _compute_working_design(
    factor: Factor, channel: int, problem: Problem, theta: Array, frame: Array
) -> Array:
    """(P, n): a predictor's derivatives in the frame, times the root of each row's information."""
    block, layout, form = factor.rows, problem.layout, factor.form
    arguments = [*factor.channels(layout, theta, block), *layout.part(form.noise_names, theta)]
    _, columns = jacobian(factor, channel, layout, theta, block, repair=True)
    if channel > 0:
        weight = jnp.ones_like(block.y)
    elif form.kink is not Kink.NOWHERE:
        weight = jnp.nan_to_num(local_unit(factor, layout, arguments, block) ** -2)
    elif form.scale is not None and form.scale.is_declared and form.support.is_real_line:
        weight = factor.compute_row_precision(layout, arguments, block)
    else:
        weight = jnp.abs(along(along(partial(losses_of, factor, layout, block), 0), 0)(arguments))
    columns = matmul(part(frame, layout.positions(form.names[channel])).T, columns)
    return columns * jnp.sqrt(block.weigh(weight))[None, :]
