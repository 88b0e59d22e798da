"""A progress bar for long work."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

QUIET_SECONDS = 2  # shorter work shows no bar, unless one is asked for


@contextmanager
def bar(total: int, unit: str, wanted: bool | None = None) -> Iterator[Callable[[int], Any]]:
    """Yields a function to call with each amount done. By default, only if someone is watching."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched if wanted is None else wanted):
        yield lambda done: None
        return
    from tqdm import tqdm

    delay = 0 if wanted else QUIET_SECONDS
    with tqdm(total=total, unit=f" {unit}", delay=delay, leave=bool(wanted)) as shown:
        yield shown.update
