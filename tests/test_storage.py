"""Fits in files, and in pickles."""

import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxlik as jl
from jaxlik.models.base import Model
from jaxlik.noise.recipes import from_recipe
from jaxlik.storage.describe import base_of

FORMAT_1 = Path(__file__).parent / "data" / "format-1.jaxlik"

rng = np.random.default_rng(0)
X, NEW = np.linspace(0, 4, 40), np.array([0.3, 1.7, 4.5])
Y = 3 * np.exp(-X / 1.5) + 0.1 * rng.normal(size=40)
MANY = np.stack([Y, 2 * Y, np.nan * Y])
EPOCH = 1.7e9  # raw coefficients of a cubic in this lose every digit
FRAME = pd.DataFrame({"t": X, "g": ["a", "b"] * 20, "y": Y})
CLOUD = rng.normal(size=(40, 3)) * [3, 1, 0.05] + [4e5, 5e6, 100]
FORMULA = "y ~ scale(t) + g + offset(t)"
FIGURES = "params stderr pvalues loglik aic bic n_obs dof steps status ok message names"
OF_A_TERM = "w beta scale residuals r_squared chi2 point outlier_probability"


def decay(x, a=2.0, tau: jl.Positive = 1.0, c=0.0):
    return a * jnp.exp(-x / tau) + c


def cauchy(y, mu, beta):
    return jnp.log(beta / jnp.pi) - jnp.log1p((beta * (y - mu)) ** 2)


def layered(x, layers):
    return layers["out"][0] * jnp.exp(-x * layers["in"]) + layers["out"][1][0]


def powers(x):
    return np.column_stack([x**0, x, x**2, x**3])


def joint():
    terms = {"one": jl.Term(decay, X, Y, sigma=0.1), "two": jl.Term(FORMULA, FRAME)}
    return jl.fit_joint(terms, fixed={"c": 0.0})


ml = jl.maximize_likelihood
# The fit, new rows, and what is passed to `load`.
CASES = {
    "polynomial": (lambda: ml(jl.Polynomial(3), X + EPOCH, Y), NEW + EPOCH, {}),
    "clustered": (
        lambda: fitted("polynomial").with_errors("sandwich", np.arange(40) // 4),
        NEW + EPOCH,
        {},
    ),
    "formula": (lambda: ml(FORMULA, FRAME), FRAME[:3], {"model": FORMULA}),
    "basis": (lambda: ml(jl.Basis(powers), X, Y), NEW, {"model": jl.Basis(powers)}),
    "spline": (lambda: ml(jl.BSpline(3), X, Y, sigma=jl.relative(1 + X)), NEW, {}),
    "own noise": (
        lambda: ml(decay, X, Y, noise=cauchy, prior={"c": jl.prior.normal(0, 1)}),
        NEW,
        {"model": decay, "noise": cauchy},
    ),
    "plane": (lambda: ml(jl.Plane(toward=[4e5, 5e6, 0]), CLOUD), CLOUD[:3] + 1, {}),
    "batch": (
        lambda: jl.fit_batch(decay, X, MANY, fixed={"c": jl.each([0, 0.1, 0])}, sigma=0.1 + X),
        NEW,
        {"model": decay},
    ),
    "joint": (joint, None, {"model": {"one": decay, "two": FORMULA}}),
}


@cache
def fitted(name):
    return CASES[name][0]()


def reloaded(fit, folder, **passed):
    jl.save(fit, folder / "fit")
    return jl.load(folder / "fit", **passed)


def figures(fit):
    found = {name: getattr(fit, name) for name in FIGURES.split()}
    for name in OF_A_TERM.split():
        try:
            found[name] = getattr(fit, name)
        except (AttributeError, jl.InputError) as error:
            found[name] = type(error)
    return found | {"order": list(fit.params), "covariance": fit.covariance()}


def assert_same_figures(one, other):
    ours, theirs = figures(one), figures(other)
    np.testing.assert_array_equal(ours.pop("message"), theirs.pop("message"))
    np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("name", CASES)
def test_every_figure_comes_back_with_no_function_passed(name, tmp_path):
    fit = fitted(name)
    loaded = reloaded(fit, tmp_path)
    assert isinstance(loaded, jl.Fit)
    assert_same_figures(loaded, fit)
    if name in ("clustered", "own noise", "batch"):
        assert str(loaded.summary()) == str(fit.summary())


@pytest.mark.parametrize("name", [name for name in CASES if name != "joint"])
def test_a_loaded_fit_predicts(name, tmp_path):
    fit, (_, new, passed) = fitted(name), CASES[name]
    loaded = reloaded(fit, tmp_path, **passed)
    tolerance = {"atol": 1e-8} if name == "plane" else {"rtol": 1e-11}
    np.testing.assert_allclose(loaded.confidence_band(new), fit.confidence_band(new), **tolerance)
    if name in ("polynomial", "own noise"):
        np.testing.assert_allclose(*(f.predictive(new).log_prob(1.0) for f in (loaded, fit)))


def test_members_and_terms_of_a_loaded_fit(tmp_path):
    fits = reloaded(fitted("batch"), tmp_path)
    assert len(fits[fits.ok]) == 2
    np.testing.assert_array_equal(fits[1].residuals, fitted("batch").residuals[1])
    loaded = reloaded(fitted("joint"), tmp_path, **CASES["joint"][2])
    for term, new in (("one", NEW), ("two", FRAME[:3])):
        assert_same_figures(loaded[term], fitted("joint")[term])
        np.testing.assert_allclose(loaded[term].predict(new), fitted("joint")[term].predict(new))


def test_a_loaded_fit_can_be_saved_again_and_pickled(tmp_path):
    for name in ("formula", "own noise"):
        again = reloaded(reloaded(fitted(name), tmp_path), tmp_path, **CASES[name][2])
        assert_same_figures(pickle.loads(pickle.dumps(again)), fitted(name))


def test_parameters_keep_their_structure(tmp_path):
    start = {"layers": {"in": 1.0, "out": [np.array(2.0), np.zeros(1)]}}
    fit = ml(layered, X, Y, start=start)
    loaded = reloaded(fit, tmp_path, model=layered)
    assert jax.tree.structure(loaded.params) == jax.tree.structure(fit.params)
    np.testing.assert_allclose(loaded.predict(NEW), fit.predict(NEW))


def test_what_is_missing_or_wrong_is_named(tmp_path):
    for name, passed, ask, message in [
        ("own noise", {}, lambda f: f.predict(NEW), "function again.*model="),
        ("own noise", {"model": decay}, lambda f: f.predictive(NEW), "noise again.*noise="),
        ("own noise", {"model": layered}, None, "this one has \\['layers'\\]"),
        ("formula", {}, lambda f: f.predict(FRAME), "the formula 'y ~ scale"),
        ("formula", {"model": "y ~ t"}, None, "The saved formula is"),
        ("basis", {}, lambda f: f.predict(NEW), "Basis again"),
        ("polynomial", {}, lambda f: f.predict(), "predict needs an x"),
        ("polynomial", {}, lambda f: f.with_errors("observed"), "needs the data"),
        ("polynomial", {}, lambda f: f.confint(method="profile"), "needs the data"),
        ("polynomial", {}, lambda f: f.posterior(), "needs the data"),
    ]:
        with pytest.raises(jl.InputError, match=message):
            ask(reloaded(fitted(name), tmp_path, **passed))


def test_save_never_drops_statistics_silently(tmp_path):
    x = np.random.default_rng(0).normal(size=40_000)
    y = 2 * x + np.random.default_rng(1).normal(size=40_000)
    fit = ml(jl.Linear(), x, y)
    y *= 2
    with pytest.raises(jl.InputError, match="data have changed"):
        jl.save(fit, tmp_path / "fit.jaxlik")
    assert not list(tmp_path.iterdir())


def test_a_varied_noise_inside_a_combinator_needs_nothing_passed():
    varied = jl.noise.vary(jl.noise.gaussian, beta=jl.Linear())
    expected = jl.noise.truncated(jl.noise.gaussian, 0)
    assert from_recipe(base_of(jl.noise.truncated(varied, 0)).recipe) is expected


def test_a_function_with_another_body_is_refused(tmp_path):
    def other_decay(x, a=2.0, tau: jl.Positive = 1.0, c=0.0):
        return a * 2 ** (-x / tau) + c

    def equal_decay(x, a=2.0, tau: jl.Positive = 1.0, c=0.0):
        return c + a / jnp.exp(x / tau)

    for name, passed in [
        ("own noise", {"model": other_decay}),
        ("batch", {"model": other_decay}),
        ("own noise", {"noise": lambda y, mu, beta: cauchy(y, mu, beta**0.5 / 2)}),
        ("basis", {"model": jl.Basis(lambda x: powers(x)[:, ::-1])}),
    ]:
        for fit in (fitted(name), reloaded(fitted(name), tmp_path)):
            with pytest.raises(jl.InputError, match="gives other values"):
                reloaded(fit, tmp_path, **passed)
    loaded = reloaded(fitted("own noise"), tmp_path, model=equal_decay)
    np.testing.assert_allclose(loaded.predict(NEW), fitted("own noise").predict(NEW))


@dataclass(frozen=True)
class Unknown(Model):
    def bind(self, x, y, link, reader):
        binding, x, y = jl.Polynomial(3).bind(x, y, link, reader)
        binding.name = "Unknown"
        return binding, x, y


def test_a_model_that_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(jl.InputError, match="no form for the model Unknown"):
        jl.save(ml(Unknown(), X + EPOCH, Y), tmp_path / "fit")


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["jaxlik.json"])
    change(document)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"jaxlik.json": json.dumps(document)}).items():
            archive.writestr(name, content)


def test_a_stored_formula_is_never_run(tmp_path):
    path, mark = tmp_path / "fit", tmp_path / "mark"
    jl.save(fitted("formula"), path)
    rewritten(path, lambda d: d["terms"][0]["model"].update(text=f"y ~ open({str(mark)!r}, 'w')"))
    with pytest.raises(jl.InputError, match="holds no code"):
        jl.load(path).predict(FRAME)
    assert not mark.exists()


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "fit"
    jl.save(fitted("polynomial"), path)
    whole = path.read_bytes()
    at = whole.index(fitted("polynomial").residuals.tobytes())
    for content in (b"", b"a,b\n1,2\n", whole[:-99], whole[:at] + b"\x01" + whole[at + 1 :]):
        path.write_bytes(content)
        with pytest.raises(jl.InputError, match="is damaged"):
            jl.load(path)
    for change, message in [
        (lambda d: d.pop("params"), "is damaged"),
        (lambda d: d.update(format=3), "newer version"),
    ]:
        path.write_bytes(whole)
        rewritten(path, change)
        with pytest.raises(jl.InputError, match=message):
            jl.load(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError("No space left on device")

    (tmp_path / "fit").write_text("old")
    monkeypatch.setattr(np, "save", full)
    with pytest.raises(OSError, match="No space"):
        jl.save(fitted("polynomial"), tmp_path / "fit")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("fit", "old")]


def test_format_1_stays_readable():
    """The file is never written again. It joins a function, a formula and a cubic."""
    fit = jl.load(FORMAT_1, model={"one": decay, "two": FORMULA})
    expected = json.loads(FORMAT_1.with_suffix(".json").read_text())
    assert fit.loglik == expected.pop("loglik")
    for term, new in (("one", NEW), ("two", FRAME[:3]), ("three", NEW + EPOCH)):
        np.testing.assert_allclose(fit[term].confidence_band(new), expected[term], rtol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_keeps_the_programs_and_the_data(name):
    fit = fitted(name)
    again = pickle.loads(pickle.dumps(fit))
    assert jax.tree.structure(again._problem) == jax.tree.structure(fit._problem)
    np.testing.assert_equal(jax.tree.leaves(again), jax.tree.leaves(fit))


def test_a_pickle_works_in_another_process():
    script = (
        "import pickle, sys; fit = pickle.load(sys.stdin.buffer); "
        "pickle.dump((fit, fit.predict([1.0])), sys.stdout.buffer)"
    )
    fit, root = fitted("own noise"), Path(__file__).parents[1]
    options = {"input": pickle.dumps(fit), "stdout": subprocess.PIPE, "cwd": root}
    back, predicted = pickle.loads(subprocess.run([sys.executable, "-c", script], **options).stdout)
    assert predicted == fit.predict([1.0]) == back.predict([1.0])
