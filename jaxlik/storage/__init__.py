"""Fits in files. The format is in docs/saving.md."""

import os
from typing import Any

from jaxlik.result import Fit
from jaxlik.status import InputError
from jaxlik.storage import archive, pickling
from jaxlik.storage.describe import describe
from jaxlik.storage.loaded import LoadedFit
from jaxlik.storage.migration import upgrade_document
from jaxlik.storage.rebuild import rebuild

pickling.register(Fit, LoadedFit)


def save(fit: Fit, path: str | os.PathLike) -> None:
    """Write a fit's figures, and what it needs to predict, to one file; not its x and y.

    A file that is already there is replaced only once the new one is whole.

    Raises:
        InputError: If large inputs have changed since the fit, so that its residuals are lost.
    """
    if not isinstance(fit, Fit):
        raise InputError(f"The order is save(fit, path); got a {type(fit).__name__} first.")
    archive.write(describe(fit), path)


def load(path: str | os.PathLike, model: Any = None, noise: Any = None) -> Fit:
    """Read a fit that `save` wrote. No code is run from the file.

    Args:
        model: The fit's own function, `Basis` or formula, which only prediction needs. For a
            joint fit, one for all terms or a dict by term.
        noise: Likewise, if it holds a function or a formula of yours.

    Raises:
        InputError: If the file is damaged, or is of a newer format.
    """
    contents = archive.read(path)
    try:
        return rebuild(upgrade_document(contents), model, noise)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise archive.damaged(path, error) from error
