"""Time and memory of fits to a large file (Linux only): python -m benchmarks.files DIRECTORY"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import jaxlik as jl
from benchmarks import machine, workloads
from benchmarks.memory import MB, resident
from benchmarks.table import markdown

COLUMNS, PIECE = 9, 1_000_000


def write(directory: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    piece = workloads.regression(rng, PIECE, COLUMNS + 1)
    mean = piece.x @ np.linalg.lstsq(piece.x, piece.y)[0]
    with open(directory / "x", "wb") as x, open(directory / "y", "wb") as y:
        for _ in range(rows // PIECE):
            np.ascontiguousarray(piece.x[:, 1:]).tofile(x)
            (mean + rng.standard_t(3, PIECE)).tofile(y)


def watch(directory: Path, noise: str) -> tuple[float, int]:
    """Seconds, and the peak of the memory that is the process's own: not the file's pages."""
    x, y = (np.memmap(directory / name, float, "r") for name in "xy")
    peak, done = [0], threading.Event()

    def poll() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], resident("RssAnon"))

    threading.Thread(target=poll, daemon=True).start()
    start = time.perf_counter()
    jl.maximize_likelihood(jl.Linear(), x.reshape(-1, COLUMNS), y, noise=getattr(jl.noise, noise))
    done.set()
    return time.perf_counter() - start, peak[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="with room for the file")
    parser.add_argument("--rows", type=int, default=100_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        write(Path(directory), arguments.rows)
        size = f"{sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e9:.1f} GB"
        cells = []
        for noise in ("gaussian", "student_t", "laplace"):
            seconds, peak = machine.in_new_process(watch, Path(directory), noise)
            cells.append([noise, size, f"{seconds:.1f} s", f"{peak / MB:.0f} MB"])
    print(markdown(["noise", "file", "first call", "own memory, at most"], cells))


if __name__ == "__main__":
    main()
