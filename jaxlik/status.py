"""How a fit can end, and the errors that jaxlik raises."""

import enum
from typing import Any


class Status(enum.IntEnum):
    """The outcome of a fit. The first three are `ok`."""

    CONVERGED = 0
    AT_BOUND = 1
    EXACT_FIT = 2
    NOT_IDENTIFIABLE = 3
    NO_MAXIMUM = 4
    NOT_CONVERGED = 5
    INVALID_INPUT = 6

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)


class Cause(enum.IntEnum):
    """What lies behind a status, where it has more than one possible cause."""

    NONE = 0
    TIED = 1
    OUT_OF_STEPS = 2
    STALLED = 3
    SADDLE = 4
    BAD_START = 5
    COLLAPSE = 6
    PSEUDOINVERSE = 7
    UNVERIFIED = 8
    UNFINISHED = 9
    DEGENERATE = 10


def is_ok(status: Any) -> Any:
    return status <= int(Status.EXACT_FIT)


class InputError(ValueError):
    """An argument that cannot be fitted. The message names it, and the remedy."""


class FitError(RuntimeError):
    """A fit that is not `ok`. `fit` holds its last iterate."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class FitWarning(UserWarning):
    """A fit whose predictions are sound, though some of its parameters are not."""
