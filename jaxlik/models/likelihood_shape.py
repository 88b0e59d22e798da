"""Which output shapes of a `Likelihood` are one value per row, and which one is their sum."""

import math
from collections.abc import Sequence

from jaxlik.inputs import squeezed
from jaxlik.status import InputError

type Shape = tuple[int, ...]


def is_summed_output(output_shape: Shape, x_shapes: Sequence[Shape]) -> bool:
    """Whether the output is a single value that is not the value of a single row."""
    row_count = max((shape[0] for shape in x_shapes if shape), default=None)
    return math.prod(output_shape) == 1 and row_count != 1


def check_output_shape(output_shape: Shape, x_shapes: Sequence[Shape]) -> None:
    """Refuse an output that is neither one value per row of `x` nor a single value."""
    array_shapes = [shape for shape in x_shapes if shape]
    if math.prod(output_shape) == 1 or _is_per_row(squeezed(output_shape), array_shapes):
        return
    raise InputError(
        f"The function of a Likelihood must return one value per row, but it returned shape "
        f"{output_shape} for x of shape {', '.join(map(str, x_shapes)) or None}, whose rows are on "
        "axis 0. Look for a column of shape (n, 1) that broadcasts against one of shape (n,). "
        "Combine the values of one row with sum(axis=1), or with logsumexp for a mixture. If each "
        "element of x is an observation, ravel the output. For a series, pass the lagged values "
        "as a column of x."
    )


def _is_per_row(output_shape: Shape, array_shapes: Sequence[Shape]) -> bool:
    if not array_shapes:  # the function closes over its data
        return len(output_shape) == 1
    # Rows lie on axis 0 of an array, or form a grid on its leading axes.
    grids = {squeezed(shape[: axis + 1]) for shape in array_shapes for axis in range(len(shape))}
    if len(output_shape) == 1:
        concatenated_length = sum({shape[0] for shape in array_shapes})
        return output_shape[0] in {concatenated_length, *map(math.prod, grids)}
    # The columns of a lone matrix may be pixels, or the dependent coordinates of one observation.
    is_ambiguous = [squeezed(shape) for shape in array_shapes] == [output_shape]
    return output_shape in grids and not is_ambiguous
