"""Links between a linear predictor and the scale of `y`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy import special

from jaxlik.status import InputError


class Link(NamedTuple):
    predictor: Callable[[Any], Any]  # of mu
    mean: Callable[[Any], Any]  # of the predictor


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta: eta),
    "log": Link(jnp.log, jnp.exp),
    "logit": Link(special.logit, jax.nn.sigmoid),
    "probit": Link(special.ndtri, special.ndtr),
}


def check_link(link: str | None) -> None:
    if link is not None and link not in LINKS:
        raise InputError(f"link must be one of {', '.join(map(repr, LINKS))}; got {link!r}.")
