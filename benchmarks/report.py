"""Timings as a table and as a chart."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.table import markdown
from benchmarks.timing import Result, Timing

NOTES = """\
Times are medians, from NumPy arrays to parameters and standard errors on the host.
The ratio is the peer's warm time over ours; for `first-call`, its time in a new process over ours.
A peer marked * computes no standard errors.
"Scaled" means timed on that many members and multiplied up to the whole batch.
The floor is the time to read the input from memory as often as the method must.
Away from a row's own size, the requirement is only to be ahead.
A ratio counts only if our log-likelihood is no worse than the peer's in every fit compared."""

COLOURS = {"met": "tab:green", "missed": "tab:red", "": "tab:gray"}


class Line(NamedTuple):
    """jaxlik against one peer."""

    result: Result
    workload: str
    peer: str
    timing: Timing | None
    ratio: float | None  # None where it does not count
    required: float | None
    verdict: str


def lines(result: Result) -> Iterator[Line]:
    job, row = result.job, result.job.row
    workload = row.workload.format(f"{job.size:,}")
    for i, peer in enumerate(row.peers):
        members, timing = job.members(peer), result.peers.get(i)
        name = peer.name if members == job.size else f"{peer.name} ({members:,}, scaled)"
        required = peer.required
        if required and job.size != row.size:
            required = min(required, 1)
        if timing is None:
            ratio, verdict = None, "peer not installed"
        elif fault := result.ours.fault or timing.fault:
            ratio, verdict = None, f"does not count: {fault}"
        else:
            ratio = timing.typical / result.ours.typical
            verdict = "" if required is None else "met" if ratio >= required else "missed"
        yield Line(result, workload, name, timing, ratio, required, verdict)


def duration(seconds: float) -> str:
    units = ("s", 1), ("ms", 1e-3), ("µs", 1e-6)
    unit, factor = next((u for u in units if seconds >= u[1]), ("ns", 1e-9))
    return f"{_rounded(seconds / factor)} {unit}"


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{_rounded(ratio)}×"


def _medians(timing: Timing | None) -> list[str]:
    timing = timing or Timing()
    return [duration(median(calls)) if calls else "" for calls in (timing.first, timing.warm)]


def table(all_lines: list[Line], bandwidth: float) -> str:
    header = ["row", "workload", "first", "warm", "per item", "floor (passes)"]
    header += ["peer", "its first", "its warm", "ratio", "required", "verdict"]
    cells = []
    for line in all_lines:
        job, nbytes, ours, _ = line.result
        floor = f"{duration(job.row.passes * nbytes / bandwidth)} ({job.row.passes})"
        left = [job.row.name, line.workload, *_medians(ours), duration(ours.typical / job.size)]
        right = [line.peer, *_medians(line.timing), _times(line.ratio), _times(line.required)]
        cells.append([*left, floor, *right, line.verdict])
    return markdown(header, cells)


def chart(all_lines: list[Line], caption: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((11, 1.6 + 0.42 * len(all_lines)), layout="constrained")
    ax = figure.subplots()
    for y, line in enumerate(all_lines):
        if line.ratio is not None:
            # Bars start at 1, so that being slower points the other way.
            ax.barh(y, line.ratio - 1, left=1, height=0.6, color=COLOURS[line.verdict])
        text = line.verdict.partition(":")[0] if line.ratio is None else _times(line.ratio)
        end = max(line.ratio or 1, line.required or 1, 1)
        ax.annotate(text, (end, y), (6, 0), textcoords="offset points", va="center")
    marks = [(line.required, y) for y, line in enumerate(all_lines) if line.required]
    if marks:
        ax.scatter(*zip(*marks, strict=True), 300, "black", marker="|", label="required")
        ax.legend(loc="upper right", markerscale=0.6)
    labels = [f"{ln.result.job.row.name}: {ln.workload}\nagainst {ln.peer}" for ln in all_lines]
    ax.set_yticks(range(len(labels)), labels, fontsize=8)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlabel="times faster than the peer", ylim=(len(labels) - 0.5, -0.5))
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    ax.margins(x=0.15)
    figure.suptitle(caption, fontsize=8)
    figure.savefig(path, dpi=130)
