"""Linear models written as a formula. formulaic and pandas are imported on first use."""

import json
from dataclasses import dataclass
from typing import Any

from jaxlik.extras import optional
from jaxlik.inputs import Reader
from jaxlik.links import check_link
from jaxlik.models.base import Binding, Model
from jaxlik.models.precision import get_term_epsilons
from jaxlik.models.weights import LinearBinding


def _design() -> Any:
    return optional("jaxlik.models.formula_design", "formula")


@dataclass(frozen=True)
class Coded:
    """Reads new rows as the fitted ones were read."""

    text: str
    codings: str  # JSON: the labels, each column's levels, and what each transform learnt

    def __call__(self, x: Any, reader: Reader) -> tuple[Any, Any]:
        return _design().apply(self.text, self.codings, x)


@dataclass(frozen=True)
class Formula(Model):
    """A formula with a link of its own: `Formula("y ~ dose", link="probit")`.

    A plain string is the same model with the noise's usual link. A formula is Python code, so
    it must not come from someone you do not trust.
    """

    text: str
    link: str | None = None

    def bind(self, x: Any, y: Any, link: str, reader: Reader) -> tuple[Binding, Any, Any]:
        check_link(self.link)
        learnt, rows, y = _design().learn(self.text, x, y, reader)
        codings = json.loads(learnt)
        binding = LinearBinding(
            self.text,
            Coded(self.text, learnt),
            rows[0].shape[1],
            self.link or link,
            codings["intercept"],
            labels=codings["labels"],
        )
        weights = codings["labels"][codings["intercept"] :]
        binding.epsilons = get_term_epsilons(_design().columns.as_frame(x), weights)
        return binding, rows, y
