"""Cluster-robust errors: CR2, with Bell and McCaffrey's degrees of freedom.

In coordinates where the information is the identity, a cluster's share of it is a matrix M whose
eigenvalues are its leverages. The fit shrinks the cluster's score by (I − M) ** ½, and CR2 undoes
that. Clusters differ in size, so their decompositions run on the host, in NumPy.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlik.control import Value
from jaxlik.inputs import namespace
from jaxlik.linalg import matmul

FULL_LEVERAGE = 1 - 1e-6  # from here one cluster alone determines a direction, and has no residual
UNESTIMABLE_SHARE = 0.1  # of a variance in such directions, from which no interval is given
KEPT_CLUSTERS, KEPT_DIRECTIONS = (
    128,
    32,
)  # of the largest leverages, for the bands' degrees of freedom
MAX_EXACT_WORK = 2e10  # multiplications; beyond it, parameters use the kept clusters, as bands do


class ClusterRows(NamedTuple):
    """One fit's rows, in coordinates where the working information is the identity."""

    design: Value  # (m, P): a row for each input row and each predictor
    design_labels: Value  # (m,)
    scores: Value  # (G, P): summed by cluster, and zero for a label that no row has
    sizes: Value  # (G,): the rows that count
    is_by_size: Value  # (P,): coordinates with no design, whose leverage is the share of the rows
    contrasts: Value  # (S, P): the derivatives of the reported scalars
    prior_factor: Value  # (k, P): a root of the priors' information, as further scores
    is_centered: Value  # a prior or a total balances the scores' sum, which is then no variation


class ClusterSums(NamedTuple):
    score_factor: Value  # (P, P): a root of the outer products of the adjusted scores
    degrees: Value  # (S,)
    influence: Value  # (clusters, directions, P): see `compute_variance_moments`


class Spectrum(NamedTuple):
    """The leverages of some clusters of similar size."""

    labels: np.ndarray  # (g,)
    leverages: np.ndarray  # (g, r)
    directions: np.ndarray  # (g, r, P)


def get_influence_shape(cluster_count: int, size: int) -> tuple[int, int, int]:
    return min(cluster_count, KEPT_CLUSTERS), min(size, KEPT_DIRECTIONS), size


def compute_variance_moments(influences: list[Value], contrast: Value) -> tuple[Value, Value]:
    """The mean and half the variance of CR2's estimate for a unit contrast, under independence.

    Satterthwaite's degrees of freedom are the square of the first over the second. Each influence
    is (clusters, directions, P): the eigenvectors of M, times the roots of their leverages.
    """
    xp, shares, overlaps = namespace(contrast, *influences), [], []
    for influence in influences:
        parts, leverages = xp.sum(influence * contrast, axis=-1), xp.sum(influence**2, axis=-1)
        shares.append(xp.sum(parts**2, axis=1))
        overlaps.append(xp.sum(influence * (parts / xp.sqrt(1 - leverages))[..., None], axis=1))
    share, overlap = xp.concatenate(shares), xp.concatenate(overlaps)
    left, right = (overlap.T, overlap) if len(overlap) > len(contrast) else (overlap, overlap.T)
    products = left @ right if xp is np else matmul(left, right)
    between = xp.sum(products**2) - xp.sum(xp.sum(overlap**2, axis=1) ** 2)
    return share.sum(), xp.sum(share**2) + xp.maximum(between, 0)


def adjust_clusters(rows: ClusterRows) -> ClusterSums:
    dtype, (cluster_count, size) = rows.scores.dtype, rows.scores.shape
    influence = np.zeros(get_influence_shape(cluster_count, size))
    if not (np.isfinite(rows.design).all() and np.isfinite(rows.scores).all()):  # a failed fit
        failed = ClusterSums(np.empty((size, size)), np.empty(len(rows.contrasts)), influence)
        return ClusterSums(*(np.full_like(field, np.nan, dtype) for field in failed))
    shares = rows.sizes / max(rows.sizes.sum(), 1)
    spectra = [*_decompose(np.asarray(rows.design, float), rows.design_labels, dtype)]
    scores, unestimable = np.array(rows.scores, float), []
    scores -= rows.is_centered * shares[:, None] * scores.sum(axis=0)
    for labels, leverages, directions in spectra:
        parts = np.einsum("grp,gp->gr", directions, scores[labels])
        scores[labels] += np.einsum("grp,gr->gp", directions, parts * (_inflate(leverages) - 1))
        unestimable.append(directions[leverages >= FULL_LEVERAGE])
    scores[:, rows.is_by_size] *= _inflate(shares)[:, None]
    # Where a cluster has no residual, the model's own variance stands in.
    stacked = np.concatenate([scores, *unestimable, rows.prior_factor, np.zeros((size, size))])
    score_factor = np.linalg.qr(stacked, mode="r").T

    with np.errstate(all="ignore"):
        contrasts = rows.contrasts / np.linalg.norm(rows.contrasts, axis=1, keepdims=True)
        influences = [
            directions * np.sqrt(leverages * (leverages < FULL_LEVERAGE))[..., None]
            for _, leverages, directions in spectra
        ]
        _keep_largest(influences, influence)
        used_count = np.count_nonzero(rows.sizes)
        is_exact = len(contrasts) * used_count * size * min(used_count, size) <= MAX_EXACT_WORK
        chosen = influences if is_exact and influences else [influence]
        mean, variance = np.transpose([compute_variance_moments(chosen, own) for own in contrasts])
        degrees = (mean**2 if is_exact else 1) / variance
        by_size = 1 / np.sum((shares * _inflate(shares)) ** 2)
        degrees = np.where(np.sum(contrasts[:, rows.is_by_size] ** 2, 1) > 0.5, by_size, degrees)
        degrees = np.where(rows.contrasts.any(axis=1), degrees, np.inf)  # on a bound
        missing = sum(np.sum((contrasts @ own.T) ** 2, axis=1) for own in unestimable)
        degrees = np.where(missing > UNESTIMABLE_SHARE, np.nan, degrees.clip(1, used_count - 1))
    return ClusterSums(*(field.astype(dtype) for field in (score_factor, degrees, influence)))


def _inflate(leverages: np.ndarray) -> np.ndarray:
    """(1 − leverage) ** −½, as a pseudoinverse."""
    is_estimable = leverages < FULL_LEVERAGE
    return is_estimable * np.where(is_estimable, 1 - leverages, 1) ** -0.5


def _decompose(design: np.ndarray, labels: np.ndarray, dtype: np.dtype) -> Iterator[Spectrum]:
    """Clusters are padded to a power of 2 rows, so that each class of sizes is one library call."""
    order, size = np.argsort(labels, kind="stable"), design.shape[1]
    used, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    classes = np.ceil(np.log2(counts))
    for members in (np.flatnonzero(classes == value) for value in np.unique(classes)):
        offsets = np.arange(counts[members].max())
        indices = order[(starts[members, None] + offsets).clip(max=len(order) - 1)]
        blocks = design[indices] * (offsets < counts[members, None])[..., None]
        if len(offsets) > size:
            leverages, vectors = np.linalg.eigh(blocks.mT @ blocks)
            leverages, directions = leverages[:, ::-1].clip(0), vectors.mT[:, ::-1]
        else:
            _, lengths, directions = np.linalg.svd(blocks, full_matrices=False)
            leverages = lengths**2
        is_full = leverages > 1 - 1e3 * np.finfo(dtype).eps
        yield Spectrum(used[members], np.where(is_full, 1, leverages), directions)


def _keep_largest(influences: list[np.ndarray], kept: np.ndarray) -> None:
    """Fills `kept` with the leading directions of the clusters of the largest leverage."""
    cluster_count, direction_count, _ = kept.shape
    candidates = []
    for influence in influences:
        leverages = np.sum(influence**2, axis=-1)
        for index in np.argsort(-leverages.sum(axis=1))[:cluster_count]:
            leading = np.argsort(-leverages[index])[:direction_count]
            candidates.append((leverages[index].sum(), influence[index, leading]))
    candidates.sort(key=lambda candidate: -candidate[0])
    for target, (_, directions) in zip(kept, candidates, strict=False):
        target[: len(directions)] = directions
