"""The entry points for one fit: build a `Problem`, solve it, and wrap the result in a `Fit`."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.assembly import Term, assemble
from jaxlik.control import is_traced
from jaxlik.faults import refuse_data, refuse_start
from jaxlik.inputs import Each, namespace, unwrapped
from jaxlik.members import ranks_of
from jaxlik.noise import gaussian
from jaxlik.options import Options
from jaxlik.parameters import MAX_UNPACKED_SCALARS
from jaxlik.problem import Problem
from jaxlik.result import Fit
from jaxlik.solvers.choice import ALL_STEPS, OPTIMIZER_STEPS, Settings
from jaxlik.solvers.follow import Optimizer
from jaxlik.solvers.implicit import solve
from jaxlik.solvers.size_limits import check_problem_size
from jaxlik.solvers.solution import Solution, without_failures
from jaxlik.status import Cause, FitError, FitWarning, InputError, Status, is_ok


def maximize_likelihood(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    noise: Any = gaussian,
    start: Any = None,
    fixed: Mapping[str, Any] | None = None,
    bounds: Mapping[str, Any] | None = None,
    prior: Mapping[str, Any] | None = None,
    sigma: Any = None,
    frequency: Any = None,
    missing: str = "raise",
    optimizer: Any = None,
    max_steps: int | None = None,
    strict: bool = True,
    dtype: Any = jnp.float64,
) -> Fit:
    """Fit a model to data by maximum likelihood.

    Args:
        model: A function `f(x, a, b, ...)` written with `jax.numpy`, a built-in model such as
            `Polynomial(3)` or `Plane()`, or a formula.
        x: Rows on axis 0. For a function, any pytree of arrays.
        y: The responses, in the shape of the model's output. Each element is one observation.
        noise: The log-density `(y, mu, ...)` of one observation; see `jaxlik.noise`.
        start: Values by name, or a list of such dicts, of which the best fit is kept.
        fixed: Values by name that are not fitted. A noise's may have one value per row.
        bounds: `(low, high)` by name, with None for an open end.
        prior: A log-density by name, which makes the fit a MAP estimate.
        sigma: The known scale of the noise, one value or one per row; or `relative(s)`.
        frequency: How often each row occurred, as whole numbers.
        missing: For NaN: `"raise"`, or `"drop"` those rows. Masked entries are always dropped.
        optimizer: An optax transformation, to use in place of the best method.
        max_steps: The most steps that a search may take.
        strict: Raise `FitError` for a fit that is not `ok`, or under `jit` and `vmap` make its
            figures NaN. Otherwise return the last iterate.
        dtype: `jnp.float64`, or `jnp.float32` for speed.

    Raises:
        InputError: For an argument that cannot be fitted.
        FitError: If the fit is not `ok`, and `strict`.
    """
    term = Term(model, x, y, noise=noise, sigma=sigma, frequency=frequency)
    options = Options(start, fixed, bounds, prior, missing, dtype)
    return _one_fit({None: term}, options, settings_of(optimizer, max_steps), strict)


def fit_joint(
    terms: Mapping[str, Term],
    *,
    shared: Sequence[str] = (),
    start: Any = None,
    fixed: Mapping[str, Any] | None = None,
    bounds: Mapping[str, Any] | None = None,
    prior: Mapping[str, Any] | None = None,
    missing: str = "raise",
    optimizer: Any = None,
    max_steps: int | None = None,
    strict: bool = True,
    dtype: Any = jnp.float64,
) -> Fit:
    """Fit one likelihood to several data sets, each with its own model and noise.

    The parameters named in `shared` have one value for all terms. The others are named
    `"run1.a"`; a bare `"a"` in `start`, `fixed`, `bounds` or `prior` applies to every term.
    `fit["run1"]` predicts for that term. The rest is as in `maximize_likelihood`.
    """
    is_valid = isinstance(terms, Mapping) and all(
        isinstance(n, str) and isinstance(t, Term) for n, t in terms.items()
    )
    if not is_valid or not terms:
        raise InputError("terms must be a dict by name, such as {'run1': jl.Term(model, x, y)}.")
    shared = (shared,) if isinstance(shared, str) else tuple(shared)
    options = Options(start, fixed, bounds, prior, missing, dtype, shared)
    return _one_fit(terms, options, settings_of(optimizer, max_steps), strict)


def settings_of(optimizer: Any, max_steps: Any) -> Settings:
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            f"optimizer must be an optax transformation, such as optax.lbfgs(); got {optimizer!r}."
        )
    if max_steps is None:
        max_steps = ALL_STEPS if optimizer is None else OPTIMIZER_STEPS
    if not is_traced(max_steps) and not (
        isinstance(max_steps, int | np.integer) and max_steps >= 0
    ):
        raise InputError(f"max_steps must be a whole number from 0; got {max_steps!r}.")
    return Settings(max_steps, optimizer=optimizer and Optimizer(optimizer))


def fit_with(
    solver: Callable[[Problem], Solution], terms: Mapping[Any, Term], options: Options
) -> Fit:
    """The best fit from each of the starts."""
    assembled = [assemble(terms, one) for one in options.by_start()]
    problems = [_pack_weights(problem) for problem, _ in assembled]
    problem, sources = problems[0], assembled[0][1]
    solution = reduce(_better, map(solver, problems))
    batch_axes = np.ndim(solution.status)
    ranks = ranks_of(problem) + tuple(rank - batch_axes for rank in ranks_of(solution))
    return Fit(
        jax.tree.map(unwrapped, problem) if batch_axes else problem, solution, sources, ranks
    )


def _pack_weights(problem: Problem) -> Problem:
    """Mark the linear predictors that have many named weights, none of them shared."""
    layout = problem.layout
    if len(layout.slots) <= MAX_UNPACKED_SCALARS:
        return problem
    uses = Counter(name for f in problem.factors for names in f.form.names for name in names)
    packed = tuple(
        names
        for factor in problem.factors
        for predictor, names in zip(factor.predictors, factor.form.names, strict=True)
        if predictor.is_linear
        and len(layout.positions(names)) > MAX_UNPACKED_SCALARS
        and len(names) > 1
        and all(uses[name] == 1 for name in names)
    )
    return replace(problem, layout=replace(layout, packed=packed))


def _better(first: Solution, second: Solution) -> Solution:
    xp = namespace(first.status, second.status)
    is_higher = (second.value < first.value) | xp.isnan(first.value)
    takes = xp.where(is_ok(first.status) == is_ok(second.status), is_higher, is_ok(second.status))
    return jax.tree.map(
        lambda a, b: xp.where(takes.reshape(takes.shape + (1,) * (a.ndim - takes.ndim)), b, a),
        first,
        second,
    )


def _one_fit(terms: Mapping[Any, Term], options: Options, settings: Settings, strict: bool) -> Fit:
    def solver(problem: Problem) -> Solution:
        if any(isinstance(leaf, Each) for leaf in jax.tree.leaves(problem)):
            raise InputError(
                "jl.each marks one value per member of a batch: use it with jl.fit_batch."
            )
        check_problem_size(problem, settings.optimizer is not None)
        return solve(problem, settings)

    fit = fit_with(solver, terms, options)
    if is_traced(fit._solution):
        return replace(fit, _solution=without_failures(fit._solution)) if strict else fit
    if fit.ok:
        return fit
    cause = fit._figures.cause
    if cause == Cause.BAD_START:
        refuse_start(fit)
    if fit.status == Status.INVALID_INPUT:
        refuse_data(fit, terms, options)
    if cause == Cause.PSEUDOINVERSE:
        warnings.warn(fit.message, FitWarning, stacklevel=3)
    elif strict:
        raise FitError(f"{fit.status}: {fit.message}", fit)
    return fit
