"""The conditions of a measurement: clean processes, the hardware and its memory bandwidth."""

import os
import platform
import re
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np

PACKAGES = ("jaxlik", "jax", "numpy", "scipy")
PEERS = ("iminuit", "lmfit", "nlsq", "optimistix", "pinball-qr")
PROBE_BYTES = 2**29  # far beyond any cache


class Machine(NamedTuple):
    description: str
    bandwidth: float  # bytes read per second


def configure() -> None:
    """Set the environment that `in_new_process` hands on."""
    # The OpenBLAS settings can slow NumPy; a cache on disk would hide compilation.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR"):
        os.environ.pop(name, None)
    os.environ["NLSQ_DISABLE_PERSISTENT_CACHE"] = "1"
    os.environ["JAX_PLATFORMS"] = "cpu"


def in_new_process(function: Callable, *args):
    """Call `function` where nothing has been compiled or allocated yet."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def inspect() -> Machine:
    bandwidth = _bandwidth()
    hardware = f"{_processor()}, {os.cpu_count()} cores"
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES + PEERS:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    text = f"{hardware}; memory read at {bandwidth / 1e9:.0f} GB/s.\n{', '.join(versions)}."
    return Machine(text, bandwidth)


def _bandwidth() -> float:
    """The best rate of a dot product, which BLAS spreads over all cores."""
    array = np.ones(PROBE_BYTES // 4, np.float32)
    return array.nbytes / min(timeit.repeat(lambda: float(array @ array), number=1, repeat=7))


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()
