"""xarray dimensions are matched by name, and coordinates that disagree are refused."""

import numpy as np
import pint
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.common import assert_same, fit, line

SIZE = 12  # of both dimensions, so that pairing them by position raises no error
RNG = np.random.default_rng(0)
EAST, NORTH = (xr.DataArray(np.arange(SIZE) + 0.0, {dim: np.arange(SIZE)}) for dim in "en")
GRID = dict(zip("en", xr.broadcast(EAST, NORTH), strict=True))
HEIGHT = 1 + 2 * EAST - 0.5 * NORTH + RNG.normal(0, 0.01, (SIZE, SIZE))
SIGMA = 0.01 + 0.01 * EAST + 0 * NORTH
PLAIN_GRID = {name: leaf.values.T for name, leaf in GRID.items()}
X, Y = line()
TIME = xr.DataArray(X, {"time": X})
FEATURES = xr.DataArray(np.c_[X, np.cos(X)], {"time": X, "feature": ["a", "b"]})


def ramp(x, level=0.0, east=1.0, north=1.0):
    return level + east * x["e"] + north * x["n"]


def test_xarray_dimensions_are_matched_by_name():
    result = fit(ramp, GRID, HEIGHT.transpose("n", "e"))
    assert_allclose([result.params["east"], result.params["north"]], [2, -0.5], atol=0.01)


@pytest.mark.parametrize(
    "x", [GRID | {"n": GRID["n"].T}, {"e": EAST, "n": NORTH}], ids=["transposed", "broadcast"]
)
def test_every_argument_follows_the_dimensions_of_y(x):
    frequency = 1 + EAST % 2
    result = fit(ramp, x, HEIGHT.T, sigma=SIGMA, frequency=frequency)
    plain_frequency = np.broadcast_to(frequency.values, (SIZE, SIZE))
    expected = fit(
        ramp, PLAIN_GRID, HEIGHT.values.T, sigma=SIGMA.values.T, frequency=plain_frequency
    )
    assert_same(result, expected)
    assert_allclose(result.predict(x), expected.predict(PLAIN_GRID))
    assert_allclose(result.predictive(x, sigma=SIGMA.isel(n=0)).std, SIGMA.values.T)
    assert_allclose(result._sources[0].metadata.make_reader(x).array("y", HEIGHT), HEIGHT.values.T)
    assert_allclose(
        result.with_errors("sandwich", clusters=EAST).covariance(),
        expected.with_errors("sandwich", clusters=PLAIN_GRID["e"]).covariance(),
    )


def test_x_is_broadcast_along_a_dimension_that_only_y_has():
    result = fit(lambda x, a=0.0, b=1.0: a + b * x, EAST, HEIGHT.T)
    expected = np.polyfit(GRID["e"].values.ravel(), HEIGHT.values.ravel(), 1)
    assert_allclose([result.params["b"], result.params["a"]], expected)


def test_features_follow_the_rows_and_keep_their_coordinates(tmp_path):
    result = fit(jl.Linear(), FEATURES.T, TIME.copy(data=Y))
    assert_same(result, fit(jl.Linear(), FEATURES.values, Y))
    expected = result.predict(FEATURES.values[:2])
    jl.save(result, tmp_path / "fit.jaxlik")
    for own in (result, jl.load(tmp_path / "fit.jaxlik")):
        assert_allclose(own.predict(FEATURES.T[:, :2]), expected)
        assert_allclose(own.predict(FEATURES.rename(time="grid").T[:, :2]), expected)
        with pytest.raises(jl.InputError, match=r"different coordinates .* along 'feature'"):
            own.predict(FEATURES[:, ::-1])


def test_pint_quantities_inside_are_converted():
    y, sigma = TIME.copy(data=pint.Quantity(Y, "m")), TIME.copy(data=pint.Quantity(X + 9, "mm"))
    result = fit(jl.Linear(), TIME.copy(data=pint.Quantity(X, "s")), y.rename("z"), sigma=sigma)
    expected = fit(jl.Linear(), X, Y, sigma=(X + 9) / 1e3)
    assert_same(result, expected)
    new = xr.DataArray(pint.Quantity(1e3 * X, "ms"), dims="grid")
    assert_allclose(result.predict(new), expected.predict(X))
    assert result._sources[0].axes.titles["y"] == "z [m]"


def test_a_dataset_is_a_dict_of_its_variables():
    data = xr.Dataset({"a": TIME, "y": TIME.copy(data=Y), "unused": FEATURES})
    result = fit("y ~ a", data)
    assert_allclose(result.w[::-1], np.polyfit(X, Y, 1))
    assert_allclose(result.predict(data), np.polyval(np.polyfit(X, Y, 1), X))


def test_a_batch_matches_its_members_by_name():
    fits = jl.fit_batch(jl.Linear(), NORTH, HEIGHT, sigma=jl.each(SIGMA.T))
    assert_allclose(fits.stderr["w"][:, 1], SIGMA[:, 0] / np.sqrt(SIZE * NORTH.values.var()))
    for x, sigma, message in [
        (EAST, None, "x has the batch's dimension 'e'"),
        (GRID["n"], None, r"Wrap x in jl.each"),
        (NORTH, jl.each(1 + NORTH), "lack that of the batch"),
        (NORTH, jl.each(SIGMA[::-1]), "different coordinates"),
        (NORTH, 1 + EAST, "jl.each"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            jl.fit_batch(jl.Linear(), x, HEIGHT, sigma=sigma)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (GRID, HEIGHT[::-1], {}, r"y and x\['e'\] have different coordinates .* along 'e'"),
        (GRID, HEIGHT, {"sigma": SIGMA[:, ::-1]}, "y and sigma have different coordinates"),
        (GRID, HEIGHT, {"frequency": EAST[1:]}, "'e' has size 12 in y, but 11 in frequency"),
        (GRID, HEIGHT, {"sigma": SIGMA.rename(n="m")}, "sigma has the dimensions"),
        (GRID, HEIGHT, {"fixed": {"level": EAST[::-1]}}, "different coordinates"),
        (GRID, HEIGHT.rename(e="i", n="j"), {}, "x has the dimensions"),
        ({"e": EAST, "n": NORTH}, HEIGHT.values, {}, "unclear which axes"),
        ({"e": EAST, "n": EAST}, HEIGHT[:, 0].to_series()[::-1], {}, "different coordinates"),
    ],
    ids=range(8),
)
def test_labels_that_disagree_are_refused(x, y, options, message):
    with pytest.raises(jl.InputError, match=message):
        fit(ramp, x, y, **options)


def test_an_output_axis_that_could_be_either_dimension_is_refused():
    def scale_channels(x, gain=np.ones(SIZE)):  # noqa: B008
        return x[:, None] * gain

    with pytest.raises(jl.InputError, match=r"Transpose y .* begin with \['e'\]"):
        fit(scale_channels, EAST, HEIGHT.T)
