"""Peak memory and compilations of warm fits, each check in a process of its own (Linux only)."""

import argparse
import ctypes
import gc
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax

import jaxlik as jl
from benchmarks import machine, ours, workloads
from benchmarks.catalog import find
from benchmarks.table import markdown

MB = 1e6
# Sizes at which the input is about 160 MB.
SINGLES = {
    "ols-tall": 2_000_000,
    "ols-wide": 200_000,
    "lad": 2_000_000,
    "custom": 2_000_000,
    "curve-large": 10_000_000,
    "plane": 7_000_000,
}
BATCHES = {
    "batch-curve": 300_000,
    "batch-spots": 700_000,
    "batch-lad": 200_000,
    "batch-planes": 200_000,
}
PEAK_LIMIT = 2.5  # times the input, the input included
NOISE = 20 * MB  # by which allocators alone move the resident size
FITS, LENGTHS = 1000, range(50, 2050, 10)
COMPILATION_LIMIT = 20  # for all those lengths: a few per doubling


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def settle() -> int:
    """Return free memory to the system and forget the peak so far; the resident size."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def footprint(name: str, size: int) -> tuple[int, int, int]:
    """Bytes of a warm fit's input, of its output, and of its peak beyond the input."""
    row = find(name)
    row.ours(row.draw(size))
    data = row.draw(size)
    before = settle()
    fit = row.fit(data)
    leaves = jax.block_until_ready(jax.tree.leaves((fit, fit.params, fit.stderr)))
    peak = resident("VmHWM") - before
    # A fit refers to its data, which is not output.
    inputs = {array.size for array in (data.x, data.y) if array is not None}
    outputs = {id(a): a.nbytes for a in leaves if hasattr(a, "nbytes") and a.size not in inputs}
    return data.nbytes, sum(outputs.values()), peak


def watch_compilations() -> list[str]:
    """A list that grows by one with each compilation from now on."""
    events = []

    def listen(event: str, seconds: float, **_) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return events


def small_row(model: str):
    row = find("curve-small")
    if model == "cubic":
        return replace(row, make=workloads.one_cubic, fit=ours.single(jl.Polynomial(3)))
    return row


def repeated(model: str, fits: int) -> tuple[int, int]:
    """Compilations and bytes of growth after the first of many fits of one shape."""
    row = small_row(model)
    row.ours(row.draw(seed=0))
    events, before = watch_compilations(), settle()
    for seed in range(1, fits):
        row.ours(row.draw(seed=seed))
    return len(events), settle() - before


def many_lengths(model: str, lengths: range) -> int:
    row, events = small_row(model), watch_compilations()
    for length in lengths:
        row.ours(row.draw(length, seed=length))
    return len(events)


def checks(names: list[str]) -> Iterator[tuple[str, str, str, bool]]:
    """What was run, what was measured, the limit, and whether it held."""
    run = machine.in_new_process
    for name in names:
        if name in SINGLES:
            given, _, peak = run(footprint, name, SINGLES[name])
            ratio = 1 + peak / given
            what = f"{name}, {given / MB:.0f} MB"
            yield what, f"peak {ratio:.2f}× the input", f"{PEAK_LIMIT}×", ratio < PEAK_LIMIT
        elif name in BATCHES:
            sizes = BATCHES[name] // 4, BATCHES[name]
            footprints = [run(footprint, name, size) for size in sizes]
            small, large = (max(0, peak - output) for _, output, peak in footprints)
            what = f"{name}, {sizes[0]:,} and {sizes[1]:,} members"
            measured = f"working set {small / MB:.0f} and {large / MB:.0f} MB"
            yield what, measured, "no growth", large < small + NOISE
        else:
            count, growth = run(repeated, name, FITS)
            what = f"{name}, {FITS:,} fits of one shape"
            measured = f"{count} compilations and {growth / MB:+.1f} MB after the first"
            yield what, measured, "none, no growth", count == 0 and growth < NOISE
            count = run(many_lengths, name, LENGTHS)
            what = f"{name}, {len(LENGTHS)} lengths"
            yield what, f"{count} compilations", str(COMPILATION_LIMIT), count <= COMPILATION_LIMIT


def main() -> None:
    known = [*SINGLES, *BATCHES, "cubic", "peak"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"of {', '.join(known)}")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown check {', '.join(unknown)}; the checks are {', '.join(known)}")
    if sys.platform != "linux":
        raise SystemExit("The memory checks read /proc, so they run on Linux only.")
    machine.configure()
    cells = []
    for *text, held in checks(names):
        print(*text[:2], sep=": ", file=sys.stderr)
        cells.append([*text, "met" if held else "missed"])
    print(markdown(["check", "measured", "limit", "verdict"], cells))


if __name__ == "__main__":
    main()
