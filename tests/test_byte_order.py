"""Arrays in non-native byte order, as FITS and netCDF files hold them."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.common import assert_same, fit, line

LARGE_ROW_COUNT = 2_200_000  # of float64: more bytes than are promoted at once


def map_file(path, values, dtype=">f8"):
    np.save(path, values.astype(dtype))
    return np.load(path, mmap_mode="r")


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def large_line():
    rng = np.random.default_rng(0)
    x = rng.normal(size=LARGE_ROW_COUNT)
    return x, x + rng.normal(size=len(x))


def test_large_big_endian_arrays(large_line):
    x, y = (values.astype(">f8") for values in large_line)
    assert_allclose(fit(jl.Linear(), x, y).r_squared, 0.5, atol=0.01)


def test_a_large_file_is_converted_block_by_block(large_line, tmp_path):
    expected = fit(jl.Linear(), *large_line)
    x, y = (map_file(tmp_path / f"{i}.npy", values) for i, values in enumerate(large_line))
    result = fit(jl.Linear(), x, y)
    assert not any(leaf.dtype.isnative for leaf, _ in result._sources[0].snapshot.large)
    assert_same(result, expected)
    assert_allclose(result.residuals, expected.residuals, atol=1e-12)
    prediction, peak_bytes = measure_peak_bytes(lambda: result.predict(1.0))
    assert_allclose(prediction, expected.w.sum())
    assert peak_bytes < x.nbytes


def test_a_large_file_that_is_not_streamed(large_line, tmp_path):
    x, y = large_line
    term = jl.Term(jl.Linear(), x, map_file(tmp_path / "y.npy", y))
    result = jl.fit_joint({"large": term, "small": jl.Term(jl.Linear(), *line())})
    assert_allclose(result["large"].w[::-1], np.polyfit(x, y, 1), atol=1e-10)


def test_a_batch_from_a_large_file(tmp_path):
    x = line(2000)[0]
    y = np.random.default_rng(0).integers(0, 1000, (4400, len(x)))
    file = map_file(tmp_path / "y.npy", y, ">i2")
    fits = jl.fit_batch(jl.Linear(), x.astype(">f8"), file)
    assert_allclose(fits.w[:, ::-1], np.polyfit(x, y.T, 1).T, atol=1e-8)
    assert_allclose(fits[-1].residuals, y[-1] - np.polyval(fits.w[-1, ::-1], x), atol=1e-8)


def test_small_arrays_and_columns():
    x, y = line()
    counts = 1 + np.arange(len(x)) % 3
    expected = fit(jl.Linear(), x, y, sigma=1 + x, frequency=counts)
    options = {"sigma": (1 + x).astype(">f8"), "frequency": counts.astype(">i4")}
    records = np.rec.fromarrays([x, y, counts], [("x", ">f8"), ("y", ">f8"), ("k", ">i2")])
    frame = pd.DataFrame({name: records[name] for name in "xyk"})
    for given in (records["x"], records[["x"]], frame[["x"]]):
        assert_same(fit(jl.Linear(), given, records["y"], **options), expected)
    for table in (records, frame):
        result = fit("y ~ x + C(k)", table)
        design = np.c_[np.ones(len(x)), x, counts == 2, counts == 3]
        assert_allclose(result.predict(table), design @ np.linalg.lstsq(design, y)[0])
