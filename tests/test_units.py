"""astropy and pint quantities give the fit of their magnitudes in one unit, or are refused."""

import pickle

import astropy.units as u
import jax
import numpy as np
import pint
import pytest
from astropy.nddata import CCDData
from astropy.table import Column, MaskedColumn, QTable, Table
from astropy.units import imperial
from astropy.utils.masked import Masked
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxlik as jl
from jaxlik.assembly import assemble
from jaxlik.factor import HIGH
from jaxlik.options import Options
from tests.assembled import assemble_rows, assert_same_rows
from tests.common import START, assert_same, curve, decay, fit, line

REGISTRY = pint.UnitRegistry()
X, Y = line()
SIGMA = np.linspace(0.1, 0.2, len(X))
IS_MASKED = np.arange(len(X)) % 9 == 3
COLUMNS = {"a": X, "b": np.cos(X)}


@pytest.fixture(params=[u.Quantity, REGISTRY.Quantity], ids=["astropy", "pint"])
def quantity(request):
    return request.param


def add_columns(x, p=1.0, q=1.0):
    return p * x["a"] + q * x["b"]


def test_sigma_is_converted_to_the_unit_of_y():
    result = fit(jl.Linear(), X * u.um, Y * u.Jy, sigma=np.full(60, 50.0) * u.mJy)
    assert_allclose(result.stderr["w"][1], 0.05 / np.sqrt(60 * X.var()))


@pytest.mark.parametrize("wrap", [lambda sigma: sigma, jl.relative], ids=["known", "relative"])
def test_sigma_and_new_rows_are_converted(quantity, wrap):
    expected = fit(jl.Linear(), X, Y, sigma=wrap(SIGMA))
    result = fit(
        jl.Linear(), quantity(X, "s"), quantity(Y, "m"), sigma=wrap(quantity(1e3 * SIGMA, "mm"))
    )
    assert_same(result, expected)
    new_x = quantity(1e3 * X, "ms")
    for x in (new_x, X, list(new_x)):
        assert_allclose(result.predict(x), expected.predict(X))
    assert_allclose(result.predict(quantity(1.0, "min")), expected.predict(60.0), strict=True)
    assert_allclose(
        result.prediction_interval(new_x, sigma=quantity(30.0, "cm")),
        expected.prediction_interval(X, sigma=0.3),
    )
    cdf = result.predictive(new_x, sigma=0.3).cdf(quantity(100 * Y, "cm"))
    assert_allclose(cdf, expected.predictive(X, sigma=0.3).cdf(Y))
    assert result._sources[0].axes.titles == {"x": "x [s]", "y": "y [m]"}


@pytest.mark.parametrize(
    ("y", "sigma"),
    [
        (Y * u.deg_C, SIGMA * u.K),
        (Y * u.K, SIGMA * u.deg_C),
        (Y * u.deg_C, 1.8 * SIGMA * imperial.deg_F),
        (Y * u.ABmag, 1e3 * SIGMA * u.mmag),
        (Y * u.one, 100 * SIGMA * u.percent),
        (Column(Y, unit="m"), Column(100 * SIGMA, unit="cm")),
        (list(Y * u.m), [SIGMA[0] * u.m, *(1e3 * SIGMA[1:] * u.mm)]),
        (Y * u.m, SIGMA),
        (REGISTRY.Quantity(Y, "degC"), REGISTRY.Quantity(SIGMA, "K")),
        (REGISTRY.Quantity(Y, "K"), REGISTRY.Quantity(SIGMA, "degC")),
        (REGISTRY.Quantity(Y, "degC"), REGISTRY.Quantity(1.8 * SIGMA, "delta_degF")),
        (REGISTRY.Quantity(Y, "dBm"), REGISTRY.Quantity(SIGMA, "dB")),
    ],
    ids=range(12),
)
def test_sigma_is_a_difference_of_y(y, sigma):
    expected = assemble_rows(jl.Linear(), X, Y, sigma=SIGMA)
    assert_same_rows(assemble_rows(jl.Linear(), X, y, sigma=sigma), expected)


@pytest.mark.parametrize(
    ("x", "new_x"),
    [
        (X * u.deg_C, (X + 273.15) * u.K),
        (X * imperial.mi, 1.609344 * X * u.km),
        (u.Quantity(X, u.Unit(u.m / 3)), X / 3 * u.m),
        (X * u.ABmag, (X * u.ABmag).to(u.Jy)),
        (REGISTRY.Quantity(X, "degC"), REGISTRY.Quantity(1.8 * X + 32, "degF")),
        (REGISTRY.Quantity(X, "m/s"), pint.Quantity(3.6 * X, "km/hour")),  # another registry
    ],
    ids=range(6),
)
def test_units_survive_pickle_and_save(x, new_x, tmp_path):
    result = fit(jl.Linear(), x, Y)
    jl.save(result, tmp_path / "fit.jaxlik")
    for restored in (pickle.loads(pickle.dumps(result)), jl.load(tmp_path / "fit.jaxlik")):
        assert_allclose(restored.predict(new_x), result.predict(X), rtol=1e-11)


def test_jit_tells_fits_in_different_units_apart():
    predict = jax.jit(lambda result: result.predict([1.0] * u.m))
    in_metres, in_centimetres = (fit(jl.Linear(), X * unit, Y) for unit in (u.m, u.cm))
    assert_allclose(predict(in_metres), in_metres.predict([1.0]))
    assert_allclose(predict(in_centimetres), in_metres.predict([100.0]))


def test_the_scale_parameter_is_converted_by_its_power(quantity):
    beta = quantity(1e-4 / SIGMA**2, "cm**-2")
    result = fit(jl.Linear(), X, quantity(Y, "m"), fixed={"noise.beta": beta})
    assert_allclose(result.params["noise.beta"], SIGMA**-2)
    assert_allclose(result.predictive(X, fixed={"noise.beta": beta}).std, SIGMA)


def test_censored_ends_share_a_unit_and_keep_their_masks():
    high = np.where(Y > 9, np.inf, Y)
    is_low_masked, is_high_masked = np.arange(60) == 2, np.arange(60) == 7
    y = jl.Censored(Masked(Y * u.m, is_low_masked), Masked(100 * high * u.cm, is_high_masked))
    rows, _ = assemble_rows(jl.Linear(), X, y)
    is_kept = ~is_low_masked & ~is_high_masked
    assert np.array_equal(rows.count[:60], is_kept)
    assert_allclose(rows.extra[HIGH][:60][is_kept], high[is_kept])


@pytest.mark.parametrize(
    "mask_y",
    [
        lambda y: Masked(y * u.Jy, mask=IS_MASKED),
        lambda y: MaskedColumn(y, mask=IS_MASKED, unit="Jy"),
        lambda y: np.ma.array(y * u.Jy, mask=IS_MASKED),
        lambda y: CCDData(y, mask=IS_MASKED, unit="Jy"),
        lambda y: list(Masked(y * u.Jy, mask=IS_MASKED)),
        lambda y: Table({"y": MaskedColumn(y, mask=IS_MASKED, unit="Jy")}),
    ],
    ids=range(6),
)
def test_astropy_mask_is_honoured(mask_y):
    result = fit(jl.Linear(), X, mask_y(np.where(IS_MASKED, -999, Y)), sigma=50 * u.mJy)
    assert_allclose(result.w, np.polyfit(X[~IS_MASKED], Y[~IS_MASKED], 1)[::-1])
    assert_allclose(result.scale, 0.05)


def test_a_mask_inside_a_pint_quantity_is_honoured():
    x = REGISTRY.Quantity(np.ma.array(np.where(IS_MASKED, -999, X), mask=IS_MASKED), "s")
    result = fit(jl.Linear(), x, Y)
    assert_allclose(result.w, np.polyfit(X[~IS_MASKED], Y[~IS_MASKED], 1)[::-1])
    assert np.array_equal(np.isnan(result.predict(x.to("ms"))), IS_MASKED)


@pytest.mark.parametrize("table_class", [Table, QTable])
@pytest.mark.parametrize(
    "model",
    [
        jl.Linear(intercept=False),
        add_columns,
        "~ 0 + a + b",
        jl.Basis(lambda x: np.column_stack([x["a"], x["b"]])),
    ],
    ids=["Linear", "function", "formula", "Basis"],
)
def test_table_columns_keep_their_units_and_masks(table_class, model):
    a = MaskedColumn(np.where(IS_MASKED, -999, X).astype(">f8"), mask=IS_MASKED, unit="s")
    table = table_class({"a": a, "b": COLUMNS["b"] * u.kg})
    if not isinstance(model, jl.Linear):
        table["unused"] = MaskedColumn(X, mask=X > 1, unit="m")
    result = fit(model, table, Y)
    design = np.column_stack(list(COLUMNS.values()))
    expected = design @ np.linalg.lstsq(design[~IS_MASKED], Y[~IS_MASKED])[0]
    new = {"b": 1e3 * COLUMNS["b"] * u.g, "a": 1e3 * X * u.ms}
    assert_allclose(result.predict(new), expected)
    assert_allclose(result.predict(table_class(new | {"unused": X * u.K})), expected)
    assert_allclose(result.predict(table), np.where(IS_MASKED, np.nan, expected))
    with pytest.raises(jl.InputError, match=r"x\['a'\] is in m, which cannot be converted to s"):
        result.predict(new | {"a": X * u.m})


def test_pytree_leaves_are_converted_one_by_one(quantity):
    term = jl.Term(lambda x, p=1.0: p * x[0] + x[1], (quantity(X, "s"), quantity(Y, "kg")), Y)
    _, (source,) = assemble({None: term}, Options())
    new = quantity(1e3 * X, "ms"), quantity(1e3 * Y, "g")
    assert_allclose(source.metadata.convert_x(new), (X, Y))
    assert_allclose(source.metadata.convert_x((new[0][5], new[1][5])), (X[5], Y[5]))


def test_the_response_column_of_a_formula_has_the_unit_of_y():
    table = QTable({"a": X * u.s, "y": Y * u.m, "error": 1e3 * SIGMA * u.mm})
    result = fit("y ~ a", table, sigma=table["error"])
    assert_allclose(result.covariance(), fit(jl.Linear(), X, Y, sigma=SIGMA).covariance())
    assert result._sources[0].axes.titles["y"] == "y [m]"
    with pytest.raises(jl.InputError, match="sigma is in mm, but y has no unit"):
        fit("log(y) ~ a", table, sigma=table["error"])
    with pytest.raises(jl.InputError, match="combines 'y' in m with 'error' in mm"):
        fit("I(y + error) ~ a", table)


def test_a_table_from_a_fits_file_has_text_as_bytes_and_masked_integers():
    columns = {"g": np.array([b"u", b"v"] * 30), "y": Y}
    table = Table(columns | {"k": MaskedColumn(np.arange(60) % 3, mask=IS_MASKED, dtype=">i2")})
    result = fit("y ~ g + C(k)", table)
    assert result.names[:4] == ["Intercept", "g[T.v]", "C(k)[T.1]", "C(k)[T.2]"]
    assert result.n_obs == np.sum(~IS_MASKED)


def test_the_coordinates_of_points_are_converted_to_one_unit():
    points = QTable({"east": X * u.m, "north": 100 * Y * u.cm})
    expected = assemble_rows(jl.Plane(), np.c_[X, Y], sigma=0.1)
    assert_same_rows(assemble_rows(jl.Plane(), points, sigma=100 * u.mm), expected)
    with pytest.raises(jl.InputError, match=r"x\['north'\] is in s, which cannot be converted"):
        fit(jl.Plane(), QTable({"east": X * u.m, "north": Y * u.s}))


def test_x_sigma_is_converted_to_the_unit_of_each_column():
    x_sigma = np.array([0.05, 0.02])
    expected = assemble_rows(
        jl.Orthogonal(jl.Linear(), x_sigma), np.c_[X, COLUMNS["b"]], Y, sigma=SIGMA
    )
    table = QTable({"a": X * u.s, "b": COLUMNS["b"] * u.kg})
    for x, given in [
        (np.c_[X, COLUMNS["b"]] * u.s, 1e3 * x_sigma * u.ms),
        (table, [50 * u.ms, 20 * u.g]),
        (table, QTable({"b": np.full(60, 20) * u.g, "a": np.full(60, 50) * u.ms})),
    ]:
        model = jl.Orthogonal(jl.Linear(), given)
        assert_same_rows(assemble_rows(model, x, Y * u.m, sigma=100 * SIGMA * u.cm), expected)
    with pytest.raises(jl.InputError, match=r"x_sigma is in ms, but .* different"):
        fit(jl.Orthogonal(jl.Linear(), 50 * u.ms), table, Y, sigma=SIGMA)


def test_batches_convert_each_member(quantity):
    ys, sigmas = np.stack([Y, 2 * Y]), np.stack([SIGMA, 2 * SIGMA])
    expected = jl.fit_batch(jl.Linear(), X, ys, sigma=jl.each(sigmas))
    for y in (quantity(ys, "m"), [quantity(Y, "m"), quantity(200 * Y, "cm")]):
        sigma = jl.each(quantity(1e3 * sigmas, "mm"))
        fits = jl.fit_batch(jl.Linear(), quantity(X, "s"), y, sigma=sigma)
        assert_allclose([fits.w, fits.stderr["w"]], [expected.w, expected.stderr["w"]])
        assert_allclose(fits.predict(quantity(1e3 * X, "ms")), expected.predict(X))


def test_joint_terms_that_share_parameters_need_the_same_units():
    def assemble_beta(other_x, other_y, shared):
        terms = {
            "one": jl.Term(jl.Linear(), X * u.s, Y * u.m, sigma=100 * SIGMA * u.cm),
            "two": jl.Term(jl.Linear(), other_x, other_y, sigma=SIGMA * u.m),
        }
        return assemble(terms, Options(shared=shared))[0].factors[1].rows.extra["beta"][:60]

    assert_allclose(assemble_beta(X * u.s, Y * u.m, ["w"]), SIGMA**-2)
    assert_allclose(assemble_beta(1e3 * X * u.ms, 100 * Y * u.cm, []), (100 * SIGMA) ** -2)
    with pytest.raises(jl.InputError, match="x of 'one' is in s, but x of 'two' is in ms"):
        assemble_beta(1e3 * X * u.ms, Y * u.m, ["w"])
    with pytest.raises(jl.InputError, match="y of 'one' is in m, but y of 'two' is in cm"):
        assemble_beta(X * u.s, 100 * Y * u.cm, ["w"])


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y * u.m, {"sigma": 1 * u.s}, "sigma is in s, which cannot be converted to .* m"),
        (Y * u.ABmag, {"sigma": 1 * u.Jy}, "sigma is in Jy, which cannot be converted"),
        (Y * REGISTRY.m, {"sigma": 1 * REGISTRY.s}, "sigma is in s, which cannot be converted"),
        (REGISTRY.Quantity(Y, "dBm"), {"sigma": 1 * REGISTRY.mW}, "cannot be converted"),
        (Y * u.m, {"sigma": 1 * REGISTRY.m}, "sigma is a pint quantity"),
        (Y, {"sigma": 1 * u.m}, "sigma is in m, but y has no unit"),
        (Y * u.m, {"sigma": 1 * u.m, "noise": jl.noise.lognormal}, "scale is not in the unit"),
        (Y * u.m, {"frequency": np.ones(60) * u.s}, "frequency is in s"),
        (Y * u.m, {"start": START | {"tau": 1 * u.ms}}, r"start\['tau'\] is in ms"),
        (Y * u.m, {"fixed": {"c": 5 * REGISTRY.percent}}, r"fixed\['c'\] is in %"),
        (Y * u.m, {"bounds": {"tau": (0, 5 * u.ms)}}, r"bounds\['tau'\] is in ms"),
        ([1.0, *(Y[1:] * u.m)], {}, "item 0 has no unit"),
    ],
    ids=range(12),
)
def test_a_quantity_that_cannot_be_converted_is_refused(y, options, message):
    with pytest.raises(jl.InputError, match=message):
        fit(decay, curve()[0] * u.s, y, **{"start": START} | options)


def test_a_quantity_is_refused_where_the_fit_had_no_unit():
    with pytest.raises(jl.InputError, match="x is in s, but it had no unit in the fit"):
        fit(jl.Linear(), X, Y).predict(X * u.s)
    with pytest.raises(jl.InputError, match="scale is in m"):
        jl.prior.normal(0, 1 * u.m)


def test_settings_of_models_are_converted_to_the_unit_of_x():
    knots = np.array([0.0, 2.0, 5.0])
    for model, expected in [
        (jl.BSpline(1e3 * knots * u.ms), jl.BSpline(knots)),
        (jl.RadialBasis(1e3 * knots * u.ms, 500 * u.ms), jl.RadialBasis(knots, 0.5)),
    ]:
        problems = [
            assemble({None: jl.Term(m, X * u.s, Y)}, Options())[0] for m in (model, expected)
        ]
        assert_same_rows(*(problem.factors[0].predictors[0].placing for problem in problems))
    term = jl.Term(jl.Plane(toward=[100, 200] * u.cm), np.c_[X, Y] * u.m)
    assert_allclose(assemble({None: term}, Options())[0].factors[0].predictors[0].toward, [1, 2])
    with pytest.raises(jl.InputError, match="low is in cm"):
        jl.noise.truncated(jl.noise.gaussian, 10 * u.cm)


@pytest.mark.parametrize("model", [jl.Linear(), "~ time"], ids=["Linear", "formula"])
def test_a_plot_shows_the_units(model):
    result = fit(model, QTable({"time": X * u.s}), Column(Y, "height", unit="m"))
    ax = jl.plot.fit(result, Figure().subplots())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("time [s]", "height [m]")
