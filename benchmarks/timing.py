"""Times one row: jaxlik and its peers in turn, on fresh data, with the answers checked."""

import itertools
import time
import warnings
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.catalog import ROWS
from benchmarks.machine import in_new_process
from benchmarks.rows import Peer, Row
from benchmarks.workloads import Data

PAUSE = 0.15  # seconds: BLAS workers spin after a call, and would slow the other side
MIN_REPEATS, MAX_REPEATS, PATIENCE = 3, 9, 10.0  # no more than the least once these seconds pass
MIN_MEMBERS = 50  # that a loop is timed on
MIN_SIZE = 10  # more points than any model here has parameters
SLACK = 1e-6  # log-likelihood that ours may lack, per fit


class Job(NamedTuple):
    """What to measure, in a form that can be sent to another process."""

    index: int  # in ROWS
    size: int
    repeats: int | None = None

    @property
    def row(self) -> Row:
        return ROWS[self.index]

    def members(self, peer: Peer) -> int:
        return min(self.size, max(MIN_MEMBERS, round(self.size * peer.share)))


@dataclass
class Timing:
    """One side's calls, in seconds for the whole workload, and what was wrong with our answers."""

    first: list[float] = field(default_factory=list)
    warm: list[float] = field(default_factory=list)
    fault: str | None = None

    @property
    def typical(self) -> float:
        return median(self.warm or self.first)


class Result(NamedTuple):
    job: Job
    nbytes: int
    ours: Timing
    peers: dict[int, Timing]  # by position in the row; installed ones only


def measure(job: Job) -> Result:
    row = job.row
    peers = {i: Timing() for i, peer in enumerate(row.peers) if _installed(peer)}
    ours = Timing()
    run = (lambda *args: in_new_process(_time, *args)) if row.cold else _time
    seeds = itertools.count()
    began = time.perf_counter()
    for repeat in itertools.count(1 if row.cold else 0):
        sets = [row.draw(job.size, next(seeds)) for _ in range(row.calls if repeat else 1)]
        column = "warm" if repeat and not row.cold else "first"
        seconds, answers = run(job, None, sets)
        getattr(ours, column).extend(seconds)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(answers)):
            ours.fault = "some of our estimates or errors are not finite"
        for i, timing in peers.items():
            members = job.members(row.peers[i])
            subsets = sets if members == job.size else [data.head(members) for data in sets]
            seconds, theirs = run(job, i, subsets)
            getattr(timing, column).extend(s * job.size / members for s in seconds)
            for data, (our, _), (their, _) in zip(subsets, answers, theirs, strict=True):
                our = our if members == job.size else {n: v[:members] for n, v in our.items()}
                timing.fault = timing.fault or _shortfall(job, data, our, their)
        tired = repeat >= MIN_REPEATS and time.perf_counter() - began > PATIENCE
        if repeat == (job.repeats or MAX_REPEATS) or (tired and not job.repeats):
            return Result(job, sets[0].nbytes, ours, peers)


def _installed(peer: Peer) -> bool:
    return peer.needs is None or find_spec(peer.needs.partition(".")[0]) is not None


def _time(job: Job, peer: int | None, sets: list[Data]) -> tuple[list[float], list]:
    """Seconds and answer of one call per data set, by a peer or (None) by jaxlik."""
    fit = job.row.ours
    if peer is not None:
        fit = job.row.peers[peer].fit
        if module := job.row.peers[peer].needs:
            import_module(module)
    jax.devices()  # some libraries start the backend on import: charge it to none of them
    time.sleep(PAUSE)
    seconds, answers = [], []
    with warnings.catch_warnings(action=None if peer is None else "ignore"):
        for data in sets:
            start = time.perf_counter()
            answers.append(fit(data))
            seconds.append(time.perf_counter() - start)
    return seconds, answers


def _shortfall(job: Job, data: Data, ours: dict, theirs: dict) -> str | None:
    """How our log-likelihood is worse than the peer's, if it is; NumPy computes both."""
    our, their = (
        job.row.loglik(data, {name: np.asarray(value, float) for name, value in params.items()})
        for params in (ours, theirs)
    )
    gap = np.atleast_1d(their - our)
    worse = gap > SLACK
    if not worse.any():
        return None
    return f"log-likelihood lower by {gap[worse].max():.1e} in {worse.sum()} of {gap.size} fits"
