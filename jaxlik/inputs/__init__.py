"""From data as users hold it to real arrays."""

from jaxlik.inputs.arguments import (
    Censored,
    Each,
    Relative,
    each,
    elementwise,
    is_concrete,
    listing,
    namespace,
    relative,
    squeezed,
    unwrapped,
)
from jaxlik.inputs.containers import is_frame
from jaxlik.inputs.reader import Axes, Reader, by_name, named_columns

__all__ = [
    "Axes",
    "Censored",
    "Each",
    "Reader",
    "Relative",
    "by_name",
    "each",
    "elementwise",
    "is_concrete",
    "is_frame",
    "listing",
    "named_columns",
    "namespace",
    "relative",
    "squeezed",
    "unwrapped",
]
