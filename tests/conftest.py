import contextlib
import gc
import os
import tempfile
import zlib
from pathlib import Path

import jax
import pytest

import jaxlik  # noqa: F401  (turns on 64-bit mode)

OPTIMIZED_SAMPLE_PERIOD = 16  # one in this many unmarked tests runs with XLA's optimisation on
UNOPTIMIZED_FLAG = "jax_disable_most_optimizations"

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **__: _compilations.append(event) if "backend_compile" in event else None
)


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="add the tests in extended.txt")
    parser.addoption("--optimize-all", action="store_true", help="XLA optimises in every test")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Most of the time goes into compiling, so the workers and their subprocesses share a cache."""
    gc.set_threshold(50_000)  # tracing makes many objects, and few cycles
    if hasattr(config, "workerinput"):
        return
    directory = tempfile.TemporaryDirectory(prefix="jaxlik-compilations-")
    config.add_cleanup(directory.cleanup)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", directory.name)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the optimised sample, and group those tests, since each switch clears JAX's caches."""
    if not config.getoption("--extended"):
        prefixes = tuple(Path(__file__).with_name("extended.txt").read_text().splitlines())
        config.hook.pytest_deselected(items=[i for i in items if i.nodeid.startswith(prefixes)])
        items[:] = [item for item in items if not item.nodeid.startswith(prefixes)]
    for item in items:
        is_sampled = zlib.crc32(item.nodeid.encode()) % OPTIMIZED_SAMPLE_PERIOD == 0
        if is_sampled or config.getoption("--optimize-all") or item.get_closest_marker("gpu"):
            item.add_marker("optimized")
    items.sort(key=lambda item: item.get_closest_marker("optimized") is None)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Set XLA's optimisation for this test, and for the processes that it starts."""
    is_unoptimized = item.get_closest_marker("optimized") is None
    os.environ[UNOPTIMIZED_FLAG.upper()] = str(int(is_unoptimized))
    if jax.config.read(UNOPTIMIZED_FLAG) != is_unoptimized:
        jax.config.update(UNOPTIMIZED_FLAG, is_unoptimized)
        jax.clear_caches()  # the flag is not part of their keys


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs():
    """Each compiled program takes memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture
def compilations():
    """A context that yields a list, which on exit has one item per compilation made inside."""

    @contextlib.contextmanager
    def counting():
        before, made = len(_compilations), []
        yield made
        made.extend(_compilations[before:])

    return counting
