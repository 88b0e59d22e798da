"""GPUs, files larger than memory, several devices and several processes."""

import ast
import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from benchmarks import gpu, machine
from examples.two_processes import own_rows
from jaxlik import rows, snapshot
from jaxlik.rows import Block
from tests.common import START, absolute, assert_same, cauchy, curve, decay, fit

ROOT = Path(__file__).parents[1]
X, Y = curve(df=3)
CALLS = {
    "closed form": lambda y, **options: fit(jl.Polynomial(2), X, y, **options),
    "exact laplace": lambda y, **options: fit(jl.Linear(), X, y, noise=jl.noise.laplace, **options),
    "newton": lambda y, **options: fit(decay, X, y, start=START, noise=cauchy, **options),
    "kinked newton": lambda y, **options: fit(decay, X, y, start=START, noise=absolute, **options),
    "optax": lambda y, **options: fit(decay, X, y, start=START, optimizer=optax.lbfgs(), **options),
    "plane": lambda y, **options: fit(jl.Plane(), jnp.c_[X, y], **options),
    "batch": lambda y, **options: jl.fit_batch(
        decay, X, jnp.stack([y, 2 * y]), start=START, **options
    )[1],
}


@pytest.mark.parametrize("name", CALLS)
def test_solvers_lower_for_cuda_without_calling_back(name):
    function = jax.jit(lambda y: CALLS[name](y).stderr)
    text = jax.export.export(function, platforms=["cuda"])(Y).mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"custom_call @\w*(callback|lapack)", text)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX finds no GPU")
@pytest.mark.parametrize(("dtype", "rtol"), [(jnp.float64, 1e-7), (jnp.float32, 1e-3)])
@pytest.mark.parametrize("name", CALLS)
def test_a_gpu_agrees_with_the_cpu(name, dtype, rtol):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = CALLS[name](Y)
    assert_same(CALLS[name](jnp.asarray(Y), dtype=dtype), expected, rtol, errors=100 * rtol)


def test_the_gpu_benchmark_runs_on_the_device_that_it_is_given(monkeypatch):
    monkeypatch.setattr(machine, "in_new_process", lambda function, *args: function(*args))
    monkeypatch.setattr(machine, "PROBE_BYTES", 1024)
    text, is_sound = gpu.run(jax.devices("cpu")[0], ["ols-tall"], scale=1e-4, repeats=1)
    assert is_sound
    assert len(re.findall(r"10,000 × 10 +\| cpu, float\d\d, (resident|with transfer)", text)) == 4
    assert text.count("missed") == 2
    assert "jaxlik on the CPU" in text
    assert "numpy lstsq" in text


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="JAX finds a GPU")
def test_the_gpu_benchmark_never_falls_back_on_the_cpu():
    with pytest.raises(SystemExit, match="no GPU"):
        gpu.first_gpu()


def on_disk(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def test_a_file_is_fitted_without_being_copied(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "CALLS_IN_FLIGHT", 2)  # each call holds a block, on any core count
    rng = np.random.default_rng(0)
    x = rng.integers(0, 1000, (3_000_001, 6)).astype(np.float32)
    y = x @ np.arange(6.0) + rng.normal(size=len(x))
    y[::1000] = np.nan
    files = on_disk(tmp_path / "x.npy", x), on_disk(tmp_path / "y.npy", y)
    kept = ~np.isnan(y)
    fit(jl.Linear(), *files, missing="drop")
    tracemalloc.start()
    result = fit(jl.Linear(), *files, missing="drop")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes
    assert_allclose(
        result.w, np.linalg.lstsq(np.c_[np.ones(kept.sum()), x[kept]], y[kept])[0], atol=1e-8
    )
    with pytest.raises(jl.InputError, match=r"y is NaN at rows 0, 1000, .* 2996 more"):
        fit(jl.Linear(), *files)


def test_a_gaussian_fit_reads_a_file_twice(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1 << 21, 3)) + 100
    file, read = on_disk(tmp_path / "x.npy", x), []

    def counting(function):
        def call(*args):
            found = function(*args)
            # A window of rows is a view of the file; a checksum reads all that it is given.
            arrays = jax.tree.leaves(found if isinstance(found, Block) else args)
            read.extend(a.nbytes for a in arrays if np.may_share_memory(a, file))
            return found

        return call

    monkeypatch.setattr(Block, "take", counting(Block.take))
    monkeypatch.setattr(snapshot, "compute_fingerprint", counting(snapshot.compute_fingerprint))
    result = fit(jl.Linear(), file, x.sum(axis=1) + rng.normal(size=len(x)))
    assert np.isfinite(result.stderr["w"]).all()
    assert file.nbytes <= sum(read) <= 2 * file.nbytes


def test_a_batch_of_integer_frames_on_disk(tmp_path):
    frames = np.random.default_rng(0).integers(0, 60_000, (140_000, 60)).astype(np.uint16)
    fits = jl.fit_batch(jl.Linear(), X, on_disk(tmp_path / "frames.npy", frames))
    assert_allclose(fits.w[::997], np.polyfit(X, frames[::997].T, 1)[::-1].T)
    assert_allclose(fits[5].residuals, frames[5] - fits[5].predict(X))


def test_long_members_are_read_in_blocks():
    x, y = curve(40_000)
    members = np.stack([y, np.where(x > 4, np.nan, y)])
    fits = jl.fit_batch(jl.Polynomial(3), x, members, missing="drop")
    assert_allclose(fits.w[1], np.polyfit(x[x <= 4], y[x <= 4], 3)[::-1])


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment,
        capture_output=True, text=True, timeout=300,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_several_devices():
    run("-m", "tests.sharded", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")


def test_two_processes():
    printed = run("examples/two_processes.py", JAX_PLATFORMS="cpu")
    x, y = map(np.concatenate, zip(own_rows(0), own_rows(1), strict=True))
    answers = re.findall(r"10000 rows, w = (\[.*?\])", printed)
    assert len(answers) == printed.count("refused") == 2
    for answer in answers:
        assert_allclose(ast.literal_eval(answer), np.linalg.lstsq(np.c_[np.ones(len(x)), x], y)[0])
