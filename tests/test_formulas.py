"""Formulas: their designs against statsmodels', and the frames that they refuse."""

import io
import json
import subprocess
import sys
from dataclasses import replace

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import jaxlik as jl
from jaxlik.inputs import Reader

N = 60
TEXT = "y ~ a + g"  # the fits all have four weights, and so share a compilation


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"a": rng.normal(size=N), "t": rng.uniform(1, 3, N), "k": np.arange(N) % 3})
    d["g"], d["flag"] = rng.choice(["u", "v", "w"], N), rng.random(N) < 0.5
    return d.assign(y=1 + 2 * d.a + (d.g == "v") + rng.normal(size=N))


def bound(text, x, y=None, missing="raise"):
    """The design by label, the binding and the response, with no fit."""
    binding, (features, _), y = jl.Formula(text).bind(
        x, y, "identity", Reader(float, missing == "drop")
    )
    labels = [p.name for p in binding.parameters][binding.intercept :]
    return pd.DataFrame(features, columns=labels), binding, y


@pytest.mark.parametrize(
    "text",
    [
        "y ~ a * g",
        "y ~ 0 + g + a",
        "y ~ C(k) + flag + a:t",
        "y ~ C(g, Treatment('v')) + np.log(t) + I(a ** 2)",
        "y ~ C(g, Sum) + center(a)",
        "np.log(t) ~ g:flag",
        "y ~ 1",
    ],
)
def test_designs_and_names_are_statsmodels(frame, text):
    peer = smf.ols(text, frame)
    design, binding, y = bound(text, frame)
    expected = pd.DataFrame(peer.exog, columns=peer.exog_names)
    assert binding.intercept == ("Intercept" in expected)
    expected = expected.drop(columns="Intercept", errors="ignore")
    assert sorted(design) == sorted(expected)
    np.testing.assert_allclose(design, expected[design.columns], atol=1e-14)
    np.testing.assert_allclose(y, peer.endog)


def test_a_fit_is_statsmodels_and_predicts_by_name(frame):
    fit, peer = jl.maximize_likelihood(TEXT, frame), smf.ols(TEXT, frame).fit()
    assert fit.names == ["Intercept", "a", "g[T.v]", "g[T.w]", "noise.beta"]
    for ours, theirs in ((fit.params, peer.params), (fit.stderr, peer.bse)):
        assert {name: ours[name] for name in theirs.index} == pytest.approx(theirs.to_dict())
    new = pd.DataFrame({"g": ["w", "w"], "other": ["x", "1,5"], "a": [0, 1]})
    for rows in (new, pl.DataFrame(new.to_dict("list")), {"a": [0, 1], "g": "w"}):
        np.testing.assert_allclose(fit.predict(rows), peer.predict(new))
    assert np.isnan(fit.predict({"a": [0, None, 1], "g": ["u", "u", None]})).tolist() == [0, 1, 1]
    with pytest.raises(jl.InputError, match=r"'g' has 'z' at row 1.*\['u', 'v', 'w'\]"):
        fit.predict({"a": [0, 1], "g": ["u", "z"]})


@pytest.mark.parametrize(
    "text",
    [
        "y ~ scale(a) + poly(t, 2) + C(k)",
        "y ~ bs(a, df=5) + cr(t, df=3, constraints='center')",
        "y ~ . - t",
        "y ~ C(k + 1) + I(g == 'u') + I(flag * a) + Q('t') + sqrt(`t`)",
    ],
)
def test_new_rows_reuse_what_was_learnt(frame, text):
    design, binding, _ = bound(text, frame)
    new, _ = binding.features(frame.drop(columns="y").iloc[[7, 4]], Reader())
    np.testing.assert_allclose(new, design.iloc[[7, 4]], atol=1e-13)


def test_new_rows_that_cannot_be_coded_are_refused(frame):
    for text, message in [
        ("y ~ I(a - a.mean())", "depends on other rows"),
        ("y ~ C(k)", "never saw"),
        ("y ~ C(k + 1)", "not its levels"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            bound(text, frame)[1].features({"a": [1], "k": [7]}, Reader())


@pytest.mark.parametrize(
    "term",
    [
        "I(center(a) * center(a) + center(a))",
        "scale(`CD4+`) + scale(`CD4-`) + scale(CD4_)",
        "I(center(`CD4+`) * center(`CD4-`) * CD4_)",
        "bs(a, knots=a.quantile([0.3, 0.6])) + scale(t, center=t.median())",
        "np.where(a > 0, np.minimum(a, 1), -t) + a.clip(-1, np.pi) + poly(t, 2, raw=True)",
        "g.isin(['u', 'v']) + g.str.contains('u') + t.apply(np.log)",
        "np.polyval([1, 2, 3], a) + C(np.digitize(t, [1.5, 2.5]))",
    ],
)
def test_a_rowwise_term_has_the_same_values_at_new_rows(frame, term):
    frame = frame.assign(**{"CD4+": frame.t, "CD4-": 100 * frame.a, "CD4_": frame.t**2})
    design, binding, _ = bound(f"y ~ {term}", frame)
    new, _ = binding.features(frame.iloc[[7, 4]], Reader())
    np.testing.assert_allclose(new, design.iloc[[7, 4]], atol=1e-12)


@pytest.mark.parametrize(
    "term",
    [
        "np.minimum(a, a.quantile(0.75))",
        "np.clip(a, None, np.percentile(a, 90))",
        "I(a > a.median())",
        "center(a.rank())",
        "np.maximum.accumulate(a)",
        "a.apply('cummax')",
        "a.where(a < 1, np.max(Q('t')))",
        "I(a * np.arange(60))",
        "I(a + len(a))",
        "I(t * (a @ t))",
        "k.isin(k[a > 2])",
        "I(a.groupby(g).transform('mean'))",
        "I(a.astype('category').cat.codes)",
        "scale(a, center=t)",
        "offset(t / t.sum())",
    ],
)
def test_a_term_that_reads_other_rows_is_fitted_but_not_predicted(frame, term):
    binding = bound(f"y ~ a + {term}", frame)[1]
    with pytest.raises(jl.InputError, match="depends on other rows"):
        binding.features(frame, Reader())


def test_backticked_columns_keep_their_own_transform_state(frame):
    frame = frame.assign(**{"CD4+": 5 + frame.a, "CD4-": 500 * frame.t})
    fit = jl.maximize_likelihood("y ~ scale(`CD4+`) + scale(`CD4-`)", frame)
    np.testing.assert_allclose(fit.params["Intercept"], frame.y.mean())
    assert fit.names[1:3] == ["scale(`CD4+`)", "scale(`CD4-`)"]


def test_saved_codings_that_lack_a_state_are_refused(frame):
    coded = bound("y ~ center(a) + center(t)", frame)[1].features
    codings = json.loads(coded.codings)
    del codings["transforms"]["center(t)"]
    with pytest.raises(jl.InputError, match="Fit again"):
        replace(coded, codings=json.dumps(codings))(frame, Reader())


def test_ordered_categories_keep_their_order_at_new_rows(frame):
    levels = ["w", "u", "v"]
    ordered = frame.assign(g=pd.Categorical(frame.g, levels, ordered=True))
    enum = pl.DataFrame(frame.to_dict("list")).cast({"g": pl.Enum(levels)})
    for fitted in (ordered, enum, {"g": enum["g"], "y": enum["y"]}):
        design, binding, _ = bound("y ~ I(g >= 'u')", fitted)
        np.testing.assert_array_equal(design.iloc[:, 0], frame.g != "w")
        for new in (frame, ordered, enum):
            np.testing.assert_array_equal(binding.features(new, Reader())[0], design)


def test_a_masked_entry_of_a_column_leaves_its_row_out(frame):
    is_masked = np.arange(N) == 3
    columns = {"a": np.ma.array(frame.a, mask=is_masked), "g": np.where(is_masked, "z", frame.g)}
    fit = jl.maximize_likelihood(TEXT, columns | {"y": frame.y})
    assert fit.params == pytest.approx(jl.maximize_likelihood(TEXT, frame.drop(3)).params)


def test_exp10_is_a_power_of_ten(frame):
    np.testing.assert_allclose(bound("y ~ exp10(t)", frame)[0]["exp10(t)"], 10**frame.t)


def test_an_offset_is_used_in_the_fit_and_at_new_rows(frame):
    fit = jl.maximize_likelihood("~ a + g + offset(3 * t)", frame, frame.y + 3 * frame.t)
    plain = jl.maximize_likelihood(TEXT, frame)
    assert fit.params == pytest.approx(plain.params)
    np.testing.assert_allclose(fit.predict(frame), plain.predict(frame) + 3 * frame.t)


def test_a_link_can_be_chosen_and_true_is_one(frame):
    frame["hit"] = frame.y > 1
    fit = jl.maximize_likelihood(jl.Formula("hit ~ a", "probit"), frame, noise=jl.noise.bernoulli)
    peer = smf.probit("hit ~ a", frame.astype({"hit": int})).fit(disp=0)
    np.testing.assert_allclose(fit.w, peer.params, rtol=1e-6)
    np.testing.assert_array_equal(bound("I(y > 1) ~ a", frame)[2], frame.hit)


@pytest.mark.parametrize("name", ["y", "a", "g"])
def test_missing_values_follow_missing(frame, name):
    frame.loc[3, "g"] = "only here"
    frame.loc[[3, 8], name] = None
    frame.loc[0, "t"] = None
    with pytest.raises(jl.InputError, match=f"'{name}' is missing.*rows 3, 8.*missing='drop'"):
        jl.maximize_likelihood(TEXT, frame)
    fit = jl.maximize_likelihood(TEXT, frame, missing="drop")
    assert fit.params == pytest.approx(jl.maximize_likelihood(TEXT, frame.drop([3, 8])).params)
    assert np.flatnonzero(np.isnan(fit.residuals)).tolist() == [3, 8]


def test_every_kind_of_column_gives_the_same_design(frame):
    text = "flag ~ a + g + C(k) + I(k * 100 * k)"
    frame = frame.assign(a=frame.a.mask(frame.index == 2), flag=frame.flag.mask(frame.index == 5))
    design, _, y = bound(text, frame, missing="drop")
    polars = pl.DataFrame(frame.astype(object).where(frame.notna(), None).to_dict("list"))
    for other in (
        frame.convert_dtypes(),
        frame.astype({"k": "int8", "g": pd.CategoricalDtype(["u", "v", "w", "unused"])}),
        frame.set_axis([5] * N),
        polars,
        polars.cast({"g": pl.Categorical}),
        polars.cast({"g": pl.Enum(["u", "v", "w"])}),
    ):
        found = bound(text, other, missing="drop")
        pd.testing.assert_frame_equal(found[0], design)
        np.testing.assert_array_equal(found[2], y)
    assert "C(k)[T.2]" in design


def test_declared_categories_keep_their_order(frame):
    frame = frame.assign(
        g=pd.Categorical(frame.g, ["w", "u", "v"]), band=pd.cut(frame.t, [0, 2, 3])
    )
    assert list(bound("y ~ g + band", frame)[0]) == ["g[T.u]", "g[T.v]", "band[T.(2, 3]]"]


@pytest.mark.parametrize(
    ("csv", "message"),
    [
        ('y,a\n1,"1,5"\n2,"2,5"\n3,3', r"'a' is text that looks like numbers.*'1,5'.*C\(a\)"),
        ("y,a\n1,1\n2,n.a.\n3,3", "'a' is text that looks like numbers.*'n.a.' at row 1"),
        ("y,a\n1,1\n2,2\ny,a\n3,3", "looks like numbers.*at row 2"),
        ("y,a\n1,12%\n2,15%", "looks like numbers"),
        ("y,a\n" + "\n".join(f"1,{i % 25} kg" for i in range(99)), "looks like numbers"),
        ("y,a\n" + "\n".join(f"1,id{i}" for i in range(30)), "nearly every row"),
        ("y,a\n1,u\n2,u \n3,v", "'a' has stray spaces.*'u ' at row 1"),
        ("y,a\n1,u\n2,U\n3,v", "'a' spells 'U' in two ways"),
        ("y,a\n1,u\n2,<b>u</b>\n3,v", "'a' spells '<b>u</b>' in two ways"),
        ("y,a\n1,u\n2,**u**\n3,v", "'a' spells .* in two ways"),
        ("y,a\n1,u\n2,\x1b[31mu\x1b[0m\n3,v", "'a' spells .* in two ways"),
        ("y,a\n1,0.5\n2,1.5-\n3,3", "looks like numbers.*'1.5-' at row 1"),
        ("y,a\n1,1\n,\n3,3", "missing.*row 1"),
        ("y, a\n1,1\n3,3", r"no column 'a'; it has \['y', ' a'\]. Did you mean ' a'"),
        ("Results,\ny,a\n1,1", "title row"),
        ("y;a\n1;1", "another separator"),
        ("y,a\nyes,1\nno,2", "'y' must hold numbers; found 'yes'"),
        ("y,a\n1,inf\n2,2", "a is infinite or undefined at row 0"),
    ],
    ids=lambda value: value[:20],
)
def test_damaged_files_are_refused_by_name(csv, message):
    with pytest.raises(jl.InputError, match=message):
        jl.maximize_likelihood("y ~ a", pd.read_csv(io.StringIO(csv)))


def test_levels_in_angle_brackets_are_not_markup():
    frame = pd.DataFrame({"y": [1, 2, 3], "a": ["<none>", "<other>", "u"]})
    assert list(bound("y ~ a", frame)[0]) == ["a[T.<other>]", "a[T.u]"]


def test_c_says_that_categories_are_meant():
    frame = pd.DataFrame({"y": [1, 2, 3], "a": ["1,5", "2", "2"], "age": ["<25", "25-29", "30-35"]})
    assert list(bound("y ~ C(a) + age", frame)[0]) == ["C(a)[T.2]", "age[T.30-35]", "age[T.<25]"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ log(flags)", "no column 'flags'.*Did you mean 'flag'"),
        ("y ~ scale", "no column 'scale'"),
        ("y ~ mine(a)", "mine.*make anything else a column"),
        ("y ~ log(a)", r"log\(a\) is infinite or undefined at rows 1, "),
        ("y ~ a +", "cannot be read"),
        ("y ~ log(a b)", "cannot be read"),
        ("y ~ a | g", "has the form"),
        ("a + g", "has the form"),
        ("~ a", "neither"),
        ("y / t ~ a", "one column of numbers"),
        ("y ~ a:offset(t)", "term of its own"),
    ],
)
def test_bad_formulas_say_what_to_do(frame, text, message):
    with pytest.raises(jl.InputError, match=message):
        jl.maximize_likelihood(text, frame)


def test_bad_arguments_say_what_to_do(frame):
    for x, y, message in [(frame, frame.y, "both"), (frame.a, None, "needs a data frame")]:
        with pytest.raises(jl.InputError, match=message):
            jl.maximize_likelihood(TEXT, x, y)
    with pytest.raises(jl.InputError, match="different indexes"):
        jl.maximize_likelihood("~ a", frame, frame.y.sort_values())
    with pytest.raises(jl.InputError, match="different indexes"):
        jl.maximize_likelihood("y ~ a", {"a": frame.a, "y": frame.y.sort_values()})


def test_extras_are_imported_on_use_and_name_their_install_command():
    script = """
import sys, jaxlik as jl
heavy = {"matplotlib", "pandas", "formulaic", "narwhals", "sklearn"}
assert not heavy & set(sys.modules)
sys.modules.update(dict.fromkeys(heavy))
for use in ("jl.maximize_likelihood('y ~ a', {})", "jl.plot.fit(None)", "import jaxlik.sklearn"):
    try:
        exec(use)
    except ImportError as error:
        print(str(error).partition(": ")[2])
"""
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    commands = [f"pip install 'jaxlik[{extra}]'" for extra in ("formula", "plot", "sklearn")]
    assert found.stdout.splitlines() == commands, found.stderr


@pytest.mark.parametrize("terms", ["a + t + k", "0 + t + `a b`", "1", "t + a - 1"])
def test_a_sum_of_columns_has_the_design_that_formulaic_gives(frame, terms):
    frame = frame.assign(**{"a b": frame.a**2}).set_axis(np.arange(N)[::-1])
    frame.loc[[3, 7], "t"] = np.nan
    theirs = formulaic.model_matrix(f"y ~ {terms}", frame.reset_index(drop=True)).rhs
    binding, (features, _), _ = jl.Formula(f"y ~ {terms}").bind(
        frame, None, "identity", Reader(np.float64, True)
    )
    assert [parameter.name for parameter in binding.parameters] == list(theirs.columns)
    np.testing.assert_array_equal(
        features[theirs.index], theirs.drop(columns="Intercept", errors="ignore")
    )


@pytest.mark.parametrize(
    ("name", "terms"), [("Intercept", "a + Intercept"), ("1", "a + `1`"), ("1", ".")]
)
def test_a_column_named_like_the_intercept_is_refused(frame, name, terms):
    with pytest.raises(jl.InputError, match=f"'{name}' has the name of the intercept"):
        bound(f"y ~ {terms}", frame[["a", "y"]].assign(**{name: frame.t}))
