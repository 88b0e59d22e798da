"""The rows that are timed on a GPU, beside the same machine's CPU and the installed peers."""

import sys
import time
import timeit
import traceback
from collections.abc import Iterator
from itertools import product
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import machine
from benchmarks.catalog import ROWS, find
from benchmarks.report import duration
from benchmarks.rows import Row
from benchmarks.table import markdown
from benchmarks.timing import MIN_REPEATS, MIN_SIZE, Job, measure
from benchmarks.workloads import Data

SIZES = {
    "batch-spots": 10_000_000,
    "ols-tall": 100_000_000,
    "custom": 100_000_000,
    "lad": 10_000_000,
    "batch-lad": 100_000,
    "plane": 100_000_000,
    "batch-planes": 1_000_000,
}
# The targets, which are for an H100, with the data resident.
FITS_PER_SECOND = {("batch-spots", "float32"): 50e6, ("batch-spots", "float64"): 20e6}
SHARE_OF_BANDWIDTH = {"ols-tall": 0.5, "custom": 0.5}
PROBE_BYTES = 2**32  # far beyond any cache

HEADER = ["row", "workload", "run by", "first", "warm", "items a second"]
HEADER += ["of the bandwidth (passes)", "target", "verdict"]
NOTES = """\
Times are medians, up to parameters and standard errors on the host.
"With transfer" includes copying the data to the device. A row's repeats there share one data set.
The CPU and the peers work in float64, at the size that their line gives: compare items a second.
A peer marked * computes no standard errors. The targets are for an H100."""


def first_gpu() -> jax.Device:
    try:
        return jax.devices("gpu")[0]
    except RuntimeError:
        raise SystemExit("JAX finds no GPU, so nothing was timed. Install jaxlik[cuda].") from None


def run(
    device: jax.Device, names: list[str], scale: float, repeats: int | None
) -> tuple[str, bool]:
    """The report, and whether every row ran and gave sound answers."""
    bandwidth = _bandwidth(device, scale)
    cells, crashed = [], []
    for row in map(find, names or SIZES):
        print(row.name, file=sys.stderr)
        on_device, on_cpu = (max(MIN_SIZE, round(n * scale)) for n in (SIZES[row.name], row.size))
        for lines in (
            _on_device(device, row, on_device, repeats or MIN_REPEATS, bandwidth),
            _on_cpu(Job(ROWS.index(row), on_cpu, repeats)),
        ):
            try:
                cells.extend(lines)
            except Exception:  # such as a card that is too small: --scale shrinks the rows
                traceback.print_exc()
                crashed.append(f"Failed to run all of {row.name}.")
    card = f"{device.device_kind}, memory read at {bandwidth / 1e9:.0f} GB/s."
    host = machine.in_new_process(machine.inspect).description
    is_sound = not crashed and not any(line[-1].startswith("does not count") for line in cells)
    return "\n\n".join([markdown(HEADER, cells), *crashed, f"{card}\n{host}", NOTES]), is_sound


def _bandwidth(device: jax.Device, scale: float) -> float:
    array = jnp.ones(max(1, round(PROBE_BYTES * min(scale, 1)) // 4), jnp.float32, device=device)
    return array.nbytes / min(timeit.repeat(lambda: float(array.sum()), number=1, repeat=7))


def _on_device(
    device: jax.Device, row: Row, size: int, repeats: int, bandwidth: float
) -> Iterator[list[str]]:
    drawn = row.draw(size, 0)
    for dtype, is_resident in product(("float64", "float32"), (True, False)):
        data = jax.tree.map(lambda a: np.asarray(a, dtype), drawn)  # noqa: B023
        data = jax.block_until_ready(jax.device_put(data, device)) if is_resident else data
        (first, *warm), steps, is_finite = _time(device, row, data, dtype, 1 + repeats)
        rate, share, target, is_met = size / median(warm), "", "", None
        if wanted := SHARE_OF_BANDWIDTH.get(row.name):
            passes = max(row.passes, steps + 1)
            reached = passes * data.nbytes / median(warm) / bandwidth
            share, target, is_met = f"{reached:.0%} ({passes})", f"{wanted:.0%}", reached >= wanted
        if wanted := FITS_PER_SECOND.get((row.name, dtype)):
            target, is_met = f"{wanted:,.0f}", rate >= wanted
        verdict = ["missed", "met"][is_met] if is_resident and target else ""
        who = f"{device.platform}, {dtype}, {'resident' if is_resident else 'with transfer'}"
        yield [
            *_figures(row, size, who, first, median(warm)),
            share,
            target * is_resident,
            verdict if is_finite else "does not count: some estimates or errors are not finite",
        ]


def _time(
    device: jax.Device, row: Row, data: Data, dtype: str, calls: int
) -> tuple[list[float], int, bool]:
    """The seconds of each call, the most steps that a fit took, and whether all is finite."""
    seconds = []
    with jax.default_device(device):
        for _ in range(calls):
            start = time.perf_counter()
            fit = row.fit(jax.device_put(data, device), dtype=np.dtype(dtype).type)
            answer = jax.device_get((fit.params, fit.stderr))
            seconds.append(time.perf_counter() - start)
    is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(answer))
    return seconds, int(np.max(fit.steps)), is_finite


def _on_cpu(job: Job) -> Iterator[list[str]]:
    result = machine.in_new_process(measure, job)
    sides = {"jaxlik on the CPU": result.ours}
    sides |= {job.row.peers[i].name: timing for i, timing in result.peers.items()}
    for who, timing in sides.items():
        verdict = f"does not count: {timing.fault}" if timing.fault else ""
        yield [*_figures(job.row, job.size, who, *timing.first, timing.typical), "", "", verdict]


def _figures(row: Row, size: int, who: str, first: float, warm: float) -> list[str]:
    workload = row.workload.format(f"{size:,}")
    return [row.name, workload, who, duration(first), duration(warm), f"{size / warm:,.0f}"]
