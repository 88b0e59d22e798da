"""Each outcome in words: its likely cause, and what to try."""

from jaxlik.status import Cause, Status

NAMES_SHOWN = 8

_BY_CAUSE = {
    Cause.TIED: (
        "The maximum is not unique: a bounded set of values fits equally well, as with the median "
        "of an even number of points. This is one of them."
    ),
    Cause.OUT_OF_STEPS: (
        "The search ran out of steps after {steps}. Raise max_steps, or start nearer the answer."
    ),
    Cause.STALLED: (
        "The search stalled short of a maximum. The start may be too far off, a parameter may be "
        "running away, or the model may have a jump. Try other starts (start=[{{...}}, {{...}}]), "
        "or bounds."
    ),
    Cause.SADDLE: (
        "The search ended on a saddle, not a maximum. Start elsewhere, with no parameter at 0 and "
        "no two components alike."
    ),
    Cause.BAD_START: (
        "The log-likelihood is not finite at the start{rows}. Give a start at which the model is "
        "finite and within the noise's range, or mark parameters jl.Positive."
    ),
    Cause.COLLAPSE: (
        "The likelihood rises for ever as the noise's scale shrinks to zero around some of the "
        "rows. Give the scale with sigma=, bound it, or fit fewer parameters."
    ),
    Cause.PSEUDOINVERSE: (
        "The data do not determine {loose}: those columns are collinear, or outnumber the rows. "
        "The fitted values are sound, and w is the shortest that gives them. Drop a column to "
        "get errors."
    ),
    Cause.DEGENERATE: (
        "The points do not determine {loose}: they are collinear, or coplanar for a sphere, or "
        "spread alike in two directions. Add points off them, or fit a simpler shape."
    ),
    Cause.UNVERIFIED: (
        "With this many parameters, the optimizer's last point is not checked to be a maximum. "
        "Pass strict=False to use it."
    ),
    Cause.UNFINISHED: (
        "The optimizer stopped improving after {steps} steps, short of a maximum. Change its "
        "learning rate, or leave optimizer=None."
    ),
}

_BY_STATUS = {
    Status.CONVERGED: "The fit converged to a maximum.",
    Status.AT_BOUND: (
        "The maximum lies on a bound or at a limit of {held}. No standard error is given "
        "there, and the other errors take the value as fixed, but the intervals let it move. "
        "If you did not expect that, widen "
        "the bound or use the simpler model."
    ),
    Status.EXACT_FIT: (
        "The model passes through every point that is no outlier, "
        "so the noise's scale is 0 and the likelihood has "
        "no upper limit. For errors, give sigma= or fit fewer parameters."
    ),
    Status.NOT_IDENTIFIABLE: (
        "The data do not determine {loose}. Parameters may have the same effect, have none here, "
        "or outnumber the rows; points may be collinear. Fix or remove one, or start nearer the "
        "answer."
    ),
    Status.NO_MAXIMUM: (
        "The likelihood rises for ever along {loose}, as when classes are separated or a group "
        "has only zeros. Add a prior or a bound, or remove the parameter."
    ),
    Status.INVALID_INPUT: (
        "The data, sigma or the start hold a bad value (NaN, infinity, or one outside its range), "
        "or no rows are left. Fit this member alone, outside jit and vmap, to see which."
    ),
}


def explain(
    status: Status, cause: Cause, steps: int, loose: list[str], held: list[str], rows: str = ""
) -> str:
    template = _BY_CAUSE[cause] if cause != Cause.NONE else _BY_STATUS[status]
    return template.format(steps=steps, loose=join_names(loose), held=join_names(held), rows=rows)


def join_names(labels: list[str]) -> str:
    more = f" and {len(labels) - NAMES_SHOWN} more" if len(labels) > NAMES_SHOWN else ""
    return ", ".join(labels[:NAMES_SHOWN]) + more if labels else "some parameters"
