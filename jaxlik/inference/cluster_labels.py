"""`clusters=`, read as one integer code per row."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import is_traced
from jaxlik.inference.record import Record
from jaxlik.inputs import listing
from jaxlik.problem import Problem
from jaxlik.screening import counted
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError

MISSING_LABELS = frozenset({"None", "nan", "<NA>", "NaT"})  # as text, which astype(str) leaves too


def encode_clusters(fit: Record, clusters: Any) -> tuple[Any, ...]:
    """For each term, the cluster of each of its rows, as a number that the terms share.

    A row that the fit left out needs no label, and makes no cluster of its own.
    """
    names = [source.name for source in fit._sources]
    by_term = clusters if isinstance(clusters, Mapping) else {names[0]: clusters}
    if set(by_term) != set(names):
        raise InputError(f"clusters of a joint fit are a dict with the keys {names}.")
    if columns := [own for own in by_term.values() if isinstance(own, str)]:
        raise InputError(
            "clusters takes the labels, since a fit does not keep its data frame: pass "
            f"clusters=data[{columns[0]!r}]."
        )
    per_row = [_read_labels(fit, term, by_term[name]) for term, name in enumerate(names)]
    ends = np.cumsum([len(labels) for labels, _ in per_row])[:-1]
    if is_traced(per_row):
        labels = jnp.concatenate([labels for labels, _ in per_row])
        return tuple(jnp.split(jnp.unique(labels, return_inverse=True, size=len(labels))[1], ends))
    is_kept = np.concatenate([is_kept for _, is_kept in per_row])
    codes = np.zeros(len(is_kept), np.intp)
    codes[is_kept] = _factorize(np.concatenate([labels[kept] for labels, kept in per_row]))
    if codes.max() == 0:
        raise InputError("clusters needs at least two different labels.")
    return tuple(np.split(codes, ends))


def _read_labels(fit: Record, term: int, given: Any) -> tuple[Any, np.ndarray]:
    """The label of each padded row of a term, and whether the row counts."""
    source, factor = fit._sources[term], fit._problem.factors[term]
    labels, mask = source.metadata.read_labels("clusters", given)
    if labels.shape not in (source.shape, source.shape[:1], (source.shape[0], 1)):
        raise InputError(
            f"clusters needs one label for each of the {source.shape[0]} input rows; its "
            f"shape is {labels.shape}."
        )
    length = math.prod(source.shape)
    rows = np.minimum(np.arange(factor.rows.y.shape[-1]), length - 1)
    positions, labels = rows // (length // labels.size), labels.ravel()
    is_missing = np.zeros(labels.size, bool) if mask is None else mask.ravel()
    if not is_traced(labels):
        labels = np.asarray(labels)
        is_missing = is_missing | _find_missing(labels)
    is_kept = _find_kept_rows(fit, term, must_compute=bool(is_missing.any()))
    is_needed = np.bincount(positions[is_kept], minlength=labels.size) > 0
    if (is_missing & is_needed).any():
        raise InputError(
            f"clusters has missing labels at {listing(is_missing & is_needed)}. Give every fitted "
            "row one."
        )
    return labels[positions], is_kept


def _find_missing(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind not in "OSUT":
        return labels != labels  # NaN and NaT
    return np.array([str(label) in MISSING_LABELS for label in labels.tolist()])


def _find_kept_rows(fit: Record, term: int, must_compute: bool) -> np.ndarray:
    """Whether each padded row may count, in any member of a batch."""
    factor = fit._problem.factors[term]
    counts, row_count = factor.rows.count, factor.rows.y.shape[-1]
    if factor.form.drops_nan and must_compute:  # its rows were not screened on the host
        counts = fit._ask(_compute_counts, term=term)
    if counts is None or is_traced(counts):
        return np.ones(row_count, bool)
    return np.reshape(np.asarray(counts) != 0, (-1, row_count)).any(axis=0)


def _compute_counts(problem: Problem, solution: Solution, *, term: int) -> Array:
    return counted(problem.factors[term]).rows.count


def _factorize(labels: np.ndarray) -> np.ndarray:
    """Codes from 0. Objects may have no order, so equal ones are grouped and sorted as text."""
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)[1]
    codes = {label: code for code, label in enumerate(sorted(dict.fromkeys(labels), key=str))}
    return np.array([codes[label] for label in labels])
