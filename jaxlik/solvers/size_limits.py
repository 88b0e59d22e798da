"""Problems that are too large for the default solver, refused before it is compiled."""

import numpy as np

from jaxlik.inputs import is_concrete
from jaxlik.models.limits import MAX_PARAMETER_COUNT
from jaxlik.parameters import Slot
from jaxlik.problem import Problem
from jaxlik.rows import Block
from jaxlik.status import InputError

# With more parameters than rows the Hessian is singular everywhere, and a search needs hundreds of
# O(p³) steps to report NOT_IDENTIFIABLE. Up to this many parameters that takes seconds.
MAX_UNDERDETERMINED_COUNT = 256
# A prior determines them, but the search still takes O(p³) per step, and on a nonsmooth objective
# O(p) steps. Up to these counts it ends within a few minutes.
MAX_PENALIZED_COUNT = 4096
MAX_PENALIZED_NONSMOOTH_COUNT = 1024


def is_beyond_dense_limit(problem: Problem) -> bool:
    """Whether no p × p matrix may be built, which leaves only a user's optimizer."""
    return sum(slot.size for slot in _get_counted_slots(problem)) > MAX_PARAMETER_COUNT


def _get_counted_slots(problem: Problem) -> list[Slot]:
    """The noise's scalars are not counted, but the weights of a `vary` model are."""
    noise_names = {name for factor in problem.factors for name in factor.form.noise_names}
    return [s for s in problem.layout.slots if s.name not in noise_names or s.size > 1]


def check_problem_size(problem: Problem, has_optimizer: bool) -> None:
    """Raise `InputError` if the dense solver would run out of memory, or not finish."""
    if has_optimizer or problem.layout.size <= MAX_UNDERDETERMINED_COUNT:
        return
    slots = _get_counted_slots(problem)
    parameter_count = sum(slot.size for slot in slots)
    if is_beyond_dense_limit(problem):
        raise InputError(
            f"The model has {parameter_count:,} parameters, but the limit of the default solver, "
            f"which builds a dense matrix of that order, is {MAX_PARAMETER_COUNT:,}. Use fewer "
            "parameters, or pass optimizer=optax.lbfgs() with strict=False."
        )
    if problem.is_ordinary or not problem.has_noise:  # a `Likelihood` may sum its own rows
        return
    unpenalized_count = sum(slot.size for slot in slots if slot.name not in problem.priors)
    row_count = sum(_count_rows(f.rows) * f.predictors[0].dimensions for f in problem.factors)
    if unpenalized_count > max(row_count, MAX_UNDERDETERMINED_COUNT):
        raise InputError(
            f"The model has {unpenalized_count:,} parameters without a prior, but there are only "
            f"{row_count:,} rows, which cannot determine them. Use fewer parameters, or add a "
            "prior, such as prior={'w': jl.prior.normal(0, 1)}."
        )
    limit = MAX_PENALIZED_COUNT if problem.is_smooth else MAX_PENALIZED_NONSMOOTH_COUNT
    if parameter_count > max(row_count, limit):
        raise InputError(
            f"The model has {parameter_count:,} parameters for {row_count:,} rows. With more "
            f"parameters than rows, the default solver's limit for this noise and prior is "
            f"{limit:,}. Use fewer parameters, or pass optimizer=optax.lbfgs() with strict=False."
        )


def _count_rows(rows: Block) -> int:
    """Those with a nonzero count, or all if the counts are traced or differ within a batch."""
    is_known = rows.count is not None and is_concrete(rows.count)
    return int(np.count_nonzero(rows.count)) if is_known else rows.y.shape[0]
