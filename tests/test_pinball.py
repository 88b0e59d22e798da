"""The exact solver, against SciPy's linear programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

from jaxlik.rows import Block, Stream
from jaxlik.solvers import folding, pinball
from jaxlik.solvers.pinball import Kinks

jax.config.update("jax_enable_x64", True)
minimize = jax.jit(pinball.minimize)


def quantile(x, y, tau=0.5, count=1.0):
    count = count * np.ones(len(y))
    return Kinks(x.T, y, tau * count, (1 - tau) * count)


def objective(kinks, step, gradient=None, curvature=None):
    step = np.asarray(step, float)
    residual = kinks.residual - step @ kinks.design
    value = np.sum(np.maximum(kinks.above * residual, -kinks.below * residual))
    value += 0 if gradient is None else gradient @ step
    return value + (0 if curvature is None else step @ curvature @ step / 2)


def least(kinks, gradient=None, low=None, high=None):
    """The minimum without curvature, as the maximum of the dual program."""
    size = len(kinks.design)
    gradient = np.zeros(size) if gradient is None else gradient
    low = np.full(size, -np.inf) if low is None else low
    high = np.full(size, np.inf) if high is None else high
    limits = np.r_[low, -high]
    closed = np.isfinite(limits)
    program = linprog(
        -np.r_[kinks.residual, limits[closed]],
        A_eq=sparse.csc_array(np.c_[kinks.design, np.c_[np.eye(size), -np.eye(size)][:, closed]]),
        b_eq=gradient,
        bounds=np.c_[
            np.r_[-kinks.below, np.zeros(closed.sum())],
            np.r_[kinks.above, np.full(closed.sum(), np.inf)],
        ],
        options={"presolve": False},
    )
    assert program.success
    return -program.fun


def check(found, kinks, gradient=None, curvature=None, low=None, high=None, tolerance=1e-10):
    """A convex problem's minimum also solves it with the quadratic replaced by its tangent."""
    assert found.converged
    step = np.asarray(found.step, float)
    start = objective(kinks, 0 * step)
    gain = start - objective(kinks, step, gradient, curvature)
    scale = start + abs(gain) + 1e-15 + (0 if curvature is None else 1e-3)
    assert abs(found.gain - gain) <= tolerance * scale
    assert low is None or np.all(step >= low)
    assert high is None or np.all(step <= high)
    if curvature is not None:
        gradient = curvature @ step + (0 if gradient is None else gradient)
        reach = 2 * np.abs(step) + 1
        low = -reach if low is None else np.maximum(low, -reach)
        high = reach if high is None else np.minimum(high, reach)
    assert objective(kinks, step, gradient) - least(kinks, gradient, low, high) <= tolerance * scale


def smooth(rng, n, p):
    x = np.c_[np.ones(n), rng.standard_normal((n, p - 1))]
    return x, x @ rng.standard_normal(p) + rng.standard_t(2, n)


def integers(rng, n, p):
    x = np.c_[np.ones(n), rng.integers(-2, 3, (n, p - 1))]
    return x, x @ rng.integers(-1, 2, p) + rng.integers(-1, 2, n)


def duplicates(rng, n, p):
    x, y = smooth(rng, n, p)
    rows = np.arange(n) % (2 * p)
    return x[rows], y[rows]


def one_outlier(rng, n, p):
    x, _ = smooth(rng, n, p)
    return x, x @ rng.standard_normal(p) + 100 * (np.arange(n) == 3)


def zeros(rng, n, p):
    return smooth(rng, n, p)[0], np.zeros(n)


def dummies(rng, n, p):
    x = np.eye(p)[np.r_[np.arange(p), rng.integers(0, p, n - p)]]
    x[:, 1:] -= x[:, 1:].mean(axis=0)
    x[:, 0] = 1
    return x, rng.poisson(2, n).astype(float)


def collinear(rng, n, p):
    x, y = smooth(rng, n, p)
    x[:, 1:] = x[:, -1:] + 1e-3 * x[:, 1:]
    return x, y


DATA = [smooth, integers, duplicates, one_outlier, zeros, dummies, collinear]


def box(rng, size):
    return -rng.choice([0, 0.3, 1, np.inf], size), rng.choice([0, 0.3, 1, np.inf], size)


@pytest.mark.parametrize("make", DATA)
@pytest.mark.parametrize(("n", "p"), [(10, 1), (100, 2), (6, 6), (400, 30)])
def test_meets_the_linear_program(make, n, p):
    rng = np.random.default_rng(0)
    for tau in 0.001, 0.3, 0.5, 0.999:
        kinks = quantile(*make(rng, n, p), tau)
        found = minimize(kinks)
        check(found, kinks)
        assert np.sort(np.abs(kinks.residual - found.step @ kinks.design))[p - 1] < 1e-10


@pytest.mark.parametrize("make", DATA)
def test_keeps_bounds_exactly(make):
    rng = np.random.default_rng(1)
    for _ in range(5):
        kinks, (low, high) = quantile(*make(rng, 80, 6), 0.3), box(rng, 6)
        found = minimize(kinks, None, None, low, high)
        check(found, kinks, None, None, low, high)
        gaps = np.abs(np.r_[found.step - low, high - found.step])
        assert np.all((gaps == 0) | (gaps > 1e-12))


@pytest.mark.parametrize("make", DATA)
@pytest.mark.parametrize("shape", ["full", "tiny", "singular", "mixed", "unseen"])
def test_meets_the_quadratic_program(make, shape):
    rng = np.random.default_rng(2)
    kinks, late = quantile(*make(rng, 80, 6)), np.arange(6) >= 3
    scales = {"tiny": 3e-5, "mixed": np.where(late, 1, 3e-5), "unseen": late}
    root = (rng.standard_normal((3 if shape == "singular" else 8, 6)) * scales.get(shape, 1)).T
    if shape == "unseen":
        kinks = kinks._replace(design=kinks.design * ~late[:, None])
    problem = kinks, root @ rng.standard_normal(root.shape[1]), root @ root.T
    for bounds in box(rng, 6), (np.full(6, -np.inf), np.full(6, np.inf)):
        check(minimize(*problem, *bounds), *problem, *bounds)


def test_lasso_zeros_are_exact():
    rng = np.random.default_rng(3)
    x, now = rng.standard_normal((200, 40)), rng.standard_normal(40)
    y = x[:, :5].sum(axis=1) + rng.standard_normal(200)
    problem = Kinks(np.eye(40), -now, *np.full((2, 40), 30.0)), x.T @ (x @ now - y), x.T @ x
    found = minimize(*problem)
    check(found, *problem)
    assert 5 <= np.count_nonzero(now + found.step) <= 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_units_do_not_matter(dtype, unit):
    x, y = smooth(np.random.default_rng(4), 80, 6)
    units = np.logspace(-9, 9, 6)
    found = minimize(jax.tree.map(dtype, quantile(x * units, y * unit)))
    assert found.converged
    assert found.step.dtype == found.gain.dtype == dtype
    expected = minimize(quantile(x, y)).step
    np.testing.assert_allclose(found.step * units / unit, expected, atol=100 * np.finfo(dtype).eps)


def test_the_size_of_an_outlier_changes_neither_step_nor_gain():
    x, y = smooth(np.random.default_rng(5), 80, 6)
    near, far = (minimize(quantile(x, np.r_[size, y[1:]])) for size in (1e3, 1e12))
    np.testing.assert_allclose(np.r_[far.step, far.gain], np.r_[near.step, near.gain], rtol=1e-12)


def test_a_gain_at_the_minimum_is_rounding():
    x, y = smooth(np.random.default_rng(6), 80, 6)
    again = minimize(quantile(x, y - x @ minimize(quantile(x, y)).step))
    assert abs(again.gain) < 1e-13


def test_rows_without_weight_count_nowhere():
    x, y = smooth(np.random.default_rng(7), 100, 2)
    count = np.arange(100) < 41
    found = minimize(quantile(x, np.where(count, y, 1e30), count=count))
    check(found, quantile(x[count], y[count]))


@pytest.mark.parametrize(
    ("y", "unique"),
    [([1, 2, 3, 4], False), ([1, 2, 2, 4], True), ([0, 0, 0, 0], True), ([0, 0, 1, 1], False)],
)
def test_tells_whether_a_median_is_unique(y, unique):
    assert minimize(quantile(np.ones((4, 1)), np.array(y, float))).unique == unique


def test_a_repeated_column_has_many_minimisers():
    x, y = smooth(np.random.default_rng(8), 80, 6)
    x[:, 5] = 3 * x[:, 2]
    found = minimize(quantile(x, y))
    check(found, quantile(x, y))
    assert not found.unique


@pytest.mark.parametrize("field", Kinks._fields)
def test_nan_fails(field):
    kinks = quantile(*smooth(np.random.default_rng(9), 100, 2))
    getattr(kinks, field)[..., 7] = np.nan
    assert not minimize(kinks).converged


def test_an_unbounded_problem_fails():
    kinks = quantile(*smooth(np.random.default_rng(9), 100, 2))
    assert not minimize(kinks, np.array([1e3, 0])).converged


def test_members_of_a_batch_are_solved_alone():
    rng = np.random.default_rng(10)
    x, _ = smooth(rng, 100, 2)
    ys = np.r_[rng.laplace(size=(3, 100)), np.zeros((1, 100)), np.full((1, 100), np.nan)]
    found = jax.jit(jax.vmap(lambda y: pinball.minimize(quantile(x, y))))(ys)
    assert list(found.converged) == [True] * 4 + [False]
    for step, y in zip(found.step[:4], ys, strict=False):
        np.testing.assert_allclose(step, minimize(quantile(x, y)).step, atol=1e-14)


# Many rows.

ROWS = 40_000


def kernel(block, tau):
    count = block.weigh(jnp.ones_like(block.y))
    return Kinks(block.x.T, block.y, tau * count, (1 - tau) * count)


def ordered(rng, n, p):
    x, y = smooth(rng, n, p)
    return x[np.argsort(y)], np.sort(y)


def fanned(rng, n, p):
    x, y = smooth(rng, n, p)
    return x, y * np.exp(2 * x[:, 1])


def rare_dummy(rng, n, p):
    x, y = smooth(rng, n, p)
    x[:, -1] = np.isin(np.arange(n), [5, 77, 78]) - 3 / n
    return x, y


def leverage(rng, n, p):
    return np.c_[np.ones(n), rng.standard_cauchy((n, p - 1))], rng.standard_normal(n)


def agree(x, y, tau, *terms, count=None):
    stream = Stream(Block(x, y, count), x.shape[1])
    found = folding.minimize(kernel, stream, (tau,), *terms)
    kinks = quantile(x, y, tau, 1.0 if count is None else count)
    whole, start = minimize(kinks, *terms), objective(kinks, np.zeros(x.shape[1]))
    assert found.converged
    assert abs(found.gain - whole.gain) <= 1e-12 * start
    reached, best = (objective(kinks, one.step, *terms[:2]) for one in (found, whole))
    assert reached - best <= 1e-14 * start
    return found


@pytest.mark.parametrize("make", [*DATA, ordered, fanned, rare_dummy, leverage])
@pytest.mark.parametrize("tau", [0.5, 0.999])
def test_folding_meets_the_whole_solve(make, tau):
    x, y = make(np.random.default_rng(11), ROWS, 4)
    found = agree(x, y, tau)
    assert np.sort(np.abs(y - x @ found.step))[3] < 1e-10


def test_folding_with_counts_curvature_and_bounds():
    rng = np.random.default_rng(12)
    x, y = smooth(rng, ROWS, 4)
    low, high = np.array([-np.inf, -0.01, 0, -np.inf]), np.array([np.inf, 0.01, 0, np.inf])
    terms = 100 * rng.standard_normal(4), np.diag([1e3, 0, 1, 1e-6]), low, high
    found = agree(x, y, 0.5, *terms, count=rng.integers(0, 3, ROWS).astype(float))
    assert list(np.abs(found.step[1:3])) == [0.01, 0]


def test_folding_reads_the_rows_once_when_near_the_minimum(monkeypatch):
    x, y = smooth(np.random.default_rng(13), ROWS, 4)
    y -= x @ agree(x, y, 0.5).step
    passes, read = [], Stream.map
    monkeypatch.setattr(Stream, "map", lambda *args: passes.append(1) or read(*args))
    agree(x, y, 0.5)
    assert len(passes) == 1


@pytest.mark.parametrize("rows", [slice(5, 6), slice(None)])
def test_folding_fails_on_nan(rows):
    x, y = smooth(np.random.default_rng(14), ROWS, 4)
    y[rows] = np.nan
    assert not folding.minimize(kernel, Stream(Block(x, y), 4), (0.5,)).converged


@pytest.mark.parametrize("make", DATA)
def test_many_parameters_start_from_an_interior_point(make):
    rng = np.random.default_rng(0)
    x, y = make(rng, 640, 30)
    for tau, count in (0.5, 1.0), (0.03, rng.integers(0, 3, 640) * 10.0 ** rng.integers(0, 4, 640)):
        kinks = quantile(
            x * 10.0 ** rng.integers(-6, 7, 30) if make is smooth else x, y, tau, count
        )
        found = minimize(kinks)
        check(found, kinks)
        assert make is not smooth or found.steps <= 40
