"""Which rows count, and which are bad: the same rules on the host and inside compiled code."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlik.factor import HIGH, LOW, Factor
from jaxlik.inputs import is_concrete, listing
from jaxlik.problem import Problem
from jaxlik.rows import Block, on_all_cores
from jaxlik.signatures import Constraint
from jaxlik.status import InputError

PIECE_ROWS = 1 << 17


class Column(NamedTuple):
    label: str
    values: Any
    constraint: Constraint = Constraint.REAL
    may_be_infinite: bool = False


class Fault(NamedTuple):
    label: str
    where: Any
    rule: str
    values: Any
    remedy: str = ""


def columns(factor: Factor, labels: dict[str, str]) -> list[Column]:
    """Every array of the rows, under the name that the user knows it by."""
    block = factor.rows
    found = [
        Column("x_sigma" if getattr(path[-1], "name", "") == "x_sigma" else "x", leaf)
        for path, leaf in jax.tree.leaves_with_path(block.x)
    ]
    if LOW in block.extra:
        found += [Column("y", block.extra[end], may_be_infinite=True) for end in (LOW, HIGH)]
    elif factor.form.has_noise and not factor.predictors[0].is_shape:
        found.append(Column("y", block.y))
    for key, constraint in factor.form.per_row:
        found.append(Column(labels.get(key, key), block.extra[key], constraint))
    return found if block.count is None else [*found, Column("frequency", block.count)]


def _by_row(flags: Any, length: int) -> Any:
    """Flags per row; or as they are, for an array that a model does not read row by row."""
    if flags.ndim and length in (len(flags), flags.size):
        return flags.reshape(length, flags.size // length).any(axis=1)
    return None


def _kept(found: list[Column], block: Block, drop: bool, xp: Any) -> Any:
    kept = xp.ones(len(block), bool)
    for column in found:
        if column.label == "frequency":
            kept &= column.values != 0
        if drop and (absent := _by_row(xp.isnan(column.values), len(block))) is not None:
            kept &= ~absent
    return kept


def _faults(factor: Factor, found: list[Column], given: dict[str, Any], xp: Any) -> Iterator[Fault]:
    """Those of ranges, for values that are not NaN."""
    support, block = factor.form.support, factor.rows
    for label, values, constraint, _ in found:
        if constraint is not Constraint.REAL:
            low, high = constraint.limits
            outside = (values < low) | (values > high) | ((values == 0) & (high > 1))
            remedy = "Leave such rows out; for counts, use jl.noise.poisson." * (label == "sigma")
            yield Fault(
                label, outside, str(constraint), None if label == "sigma" else values, remedy
            )
        if label == "frequency":
            remedy = "It counts repeated rows; to weigh rows by their errors, use sigma=."
            wrong = (values < 0) | (xp.abs(values - xp.round(values)) > 0)
            yield Fault(label, wrong, "a whole number from 0", values, remedy)
    responses = [column.values for column in found if column.label == "y"]
    if len(responses) == 2:
        low, high = responses
        impossible = (low > high) | (xp.isinf(low) & (low == high))
        impossible |= (low > support.high) | (high < support.low)
        yield Fault("y", impossible, "censored with low ≤ high, and within the noise's range", low)
        exact = xp.where(low == high, low, np.nan)
        yield Fault("y", support.excludes(exact, given), support.description, low, support.remedy)
    elif responses and not support.is_real_line:
        excluded = support.excludes(block.y, given)
        yield Fault("y", excluded, support.description, block.y, support.remedy)


def _given(factor: Factor, fixed: dict[str, Any]) -> dict[str, Any]:
    return {
        key: fixed[name] for key, name in factor.form.noise if name in fixed
    } | factor.rows.extra


def screen_on_host(
    factor: Factor, fixed: dict[str, Any], labels: dict[str, str], shape: Any, all_finite: bool
) -> Factor:
    """Raise for every bad value that can be seen now, and settle the counts if all can."""
    block = factor.rows
    is_complete = all(map(is_concrete, [*jax.tree.leaves(block), *_given(factor, fixed).values()]))
    is_plain = all_finite and block.count is None and not block.extra

    def check(rows: Block, shape: Any) -> Any:
        return _checked(replace(factor, rows=rows), fixed, labels, shape, all_finite, is_complete)

    if is_plain and factor.form.support.is_real_line:
        kept: Any = True
    elif is_complete and factor.is_rowwise and len(block) > PIECE_ROWS:
        pieces = (block.take(slice(at, at + PIECE_ROWS)) for at in range(0, len(block), PIECE_ROWS))
        try:
            kept = np.concatenate(
                [*on_all_cores(lambda p: np.broadcast_to(check(p, ()), len(p)), pieces)]
            )
        except InputError:
            kept = check(block, shape)  # which fails too, and names the rows by their own numbers
    else:
        kept = check(block, shape)
    if not is_complete:
        return factor
    if not np.any(kept):
        raise InputError("No rows are left to fit: all are missing, masked or of frequency 0.")
    has_holes = not np.all(kept)
    if has_holes:
        count = kept.view(np.uint8) if block.count is None else np.where(kept, block.count, 0)
        block = replace(block, count=count)
    form = replace(factor.form, is_screened=True, has_holes=has_holes, drops_nan=False)
    return replace(factor, rows=block, form=form)


def _checked(
    factor: Factor,
    fixed: dict[str, Any],
    labels: dict[str, str],
    shape: Any,
    all_finite: bool,
    is_complete: bool,
) -> Any:
    """Which rows count."""
    block, form = factor.rows, factor.form
    found = [column for column in columns(factor, labels) if is_concrete(column.values)]
    given = _given(factor, fixed)
    found = [column._replace(values=np.asarray(column.values)) for column in found]
    # Otherwise a bad value may lie in a row that turns out not to count.
    is_sure = is_complete or not (form.drops_nan or not is_concrete(block.count))
    kept: Any = True
    if not all_finite or block.count is not None:
        kept = _kept(found, block, form.drops_nan, np)

    def refuse(where: Any, before: str, after: str) -> None:
        rows = _by_row(where, len(block))
        if rows is None and where.any():
            raise InputError(f"{before} at {listing(where, 'element')}. {after}".strip())
        if rows is not None and (rows := rows & kept).any():
            by_input = rows.reshape([size for size in shape if size != 1] or -1)
            noun = "row" if by_input.ndim == 1 else "element"
            raise InputError(f"{before} at {listing(by_input, noun)}. {after}".strip())

    for label, values, _, may_be_infinite in () if all_finite or not is_sure else found:
        remedy = "Fill it in, or pass missing='drop' to leave such rows out."
        refuse(np.isnan(values), f"{label} is NaN", remedy)
        if not may_be_infinite:
            refuse(np.isinf(values), f"{label} is infinite", "Correct or remove such rows.")
    concrete = {key: value for key, value in given.items() if is_concrete(value)}
    with np.errstate(invalid="ignore"):
        for label, where, rule, values, remedy in (
            _faults(factor, found, concrete, np) if is_sure else ()
        ):
            if (where := np.asarray(where) & kept).any():
                example = (
                    "it is not" if values is None else f"found {np.asarray(values)[where][0]:g}"
                )
                refuse(where, f"{label} must be {rule}; {example}", remedy)
    return kept


def counted(factor: Factor) -> Factor:
    """The factor with a count of zero for each row that is left out."""
    block, form = factor.rows, factor.form
    if form.is_screened or (not form.drops_nan and block.count is None):
        return factor
    kept = _kept(columns(factor, {}), block, form.drops_nan, jnp)
    count = jnp.where(kept, 1 if block.count is None else block.count, 0).astype(block.y.dtype)
    return replace(factor, rows=replace(block, count=count), form=replace(form, has_holes=True))


def screened(problem: Problem) -> tuple[Problem, Any]:
    """The problem with its holes filled, and whether all that counts in it is valid."""
    factors, is_valid = [], jnp.asarray(True)
    for factor in problem.factors:
        factor = counted(replace(factor, rows=factor.rows.promoted(problem.layout.dtype)))
        block = factor.rows
        if not factor.form.is_screened:
            kept = True if block.count is None else block.count != 0
            found = columns(factor, {})
            faults = [
                fault.where
                for fault in _faults(factor, found, _given(factor, problem.layout.fixed), jnp)
            ]
            for _, values, _, may_be_infinite in found:
                faults.append(jnp.isnan(values) if may_be_infinite else ~jnp.isfinite(values))
            for where in faults:
                rows = _by_row(where, len(block))
                is_valid &= ~jnp.any(where if rows is None else rows & kept)
            is_valid &= jnp.any(kept)
            is_valid &= jnp.all(problem.layout.fixed.get(factor.form.scale_name or "", 1) > 0)
        form = replace(factor.form, is_screened=True, has_holes=False, drops_nan=False)
        factors.append(spanned(replace(factor, rows=factor.filled(block), form=form), jnp))
    if (box := problem.layout.box()) is not None:
        is_valid &= jnp.all(box[0] <= box[1])
    for name, start in problem.layout.start.items():
        least, most = problem.layout.places[name][0].constraint.limits
        low, high = problem.layout.bounds.get(name, (least, most))
        for leaf in jax.tree.leaves(start):
            is_valid &= jnp.all((low <= leaf) & (leaf <= high))
    return replace(problem, factors=tuple(factors)), is_valid


def spanned(factor: Factor, xp: Any) -> Factor:
    """The factor with the ends of its background: y's range, or a cloud's diagonal about 0."""
    if not factor.form.has_background or factor.span is not None:
        return factor
    block, is_shape = factor.rows, factor.predictors[0].is_shape
    values = list(block.x[0].T) if is_shape else [block.y]
    kept = True if block.count is None else block.count > 0
    low = xp.stack([xp.min(column, where=kept, initial=_ends(column)[1]) for column in values])
    high = xp.stack([xp.max(column, where=kept, initial=_ends(column)[0]) for column in values])
    low, high = (end.astype(np.float64) if end.dtype.kind != "f" else end for end in (low, high))
    # Where all rows agree the fit is exact, and any width will do.
    high = xp.where(xp.all(high == low), low + xp.abs(low) + 1, high)
    half = xp.sqrt(xp.sum((high - low) ** 2)) / 2
    return replace(factor, span=(-half, half) if is_shape else (low[0], high[0]))


def _ends(column: Any) -> tuple[Any, Any]:
    limits = (np.finfo if column.dtype.kind == "f" else np.iinfo)(column.dtype)
    return limits.min, limits.max
