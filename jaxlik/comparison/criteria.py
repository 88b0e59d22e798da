"""A table of fits by their information criteria."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from jaxlik.comparison.same_rows import check_same_rows
from jaxlik.control import is_traced
from jaxlik.extras import optional
from jaxlik.result import Fit
from jaxlik.status import InputError
from jaxlik.summary import Summary


@dataclass(frozen=True, repr=False)
class Comparison(Summary):
    """A table of fits, the best by AIC first. Each figure is a dict by name."""

    loglik: dict[str, float]
    aic: dict[str, float]
    bic: dict[str, float]
    weight: dict[str, float]  # Akaike's: they sum to 1

    @property
    def best(self) -> str:
        return next(iter(self.aic))

    def to_frame(self) -> Any:
        figures = {name: getattr(self, name) for name in ("loglik", "aic", "bic", "weight")}
        return optional("pandas", "pandas").DataFrame(figures)


def compare(fits: Mapping[str, Fit]) -> Comparison:
    """Rank fits to the same rows by AIC. They need not be nested, nor share a noise."""
    if not (isinstance(fits, Mapping) and fits and all(isinstance(f, Fit) for f in fits.values())):
        raise InputError("compare takes a dict of fits by name, such as {'line': a, 'cubic': b}.")
    for name, fit in fits.items():
        if is_traced(fit) or fit._shape:
            raise InputError("compare makes a table of single fits. Here, compare their .aic.")
        if not (fit.ok and np.isfinite(fit.loglik)):
            raise InputError(f"{name!r} has no maximum to compare: it is {fit.status}.")
    check_same_rows(list(fits.values()))
    if len({s.noise.support.integer for f in fits.values() for s in f._sources[:1] if s.noise}) > 1:
        raise InputError("A noise for counts gives probabilities, which no density compares with.")
    ranked = dict(sorted(fits.items(), key=lambda pair: pair[1].aic))
    loglik, aic, bic = (
        {name: float(getattr(fit, figure)) for name, fit in ranked.items()}
        for figure in ("loglik", "aic", "bic")
    )
    excess = np.array([*aic.values()]) - min(aic.values())
    weight = dict(zip(ranked, scipy.special.softmax(-excess / 2).tolist(), strict=True))
    rows = [["model", "parameters", "log-likelihood", "AIC", "ΔAIC", "BIC", "weight"]]
    for (name, fit), more in zip(ranked.items(), excess, strict=True):
        figures = (f"{value:.2f}" for value in (loglik[name], aic[name], more, bic[name]))
        rows.append([str(name), str(fit._problem.layout.size), *figures, f"{weight[name]:.3f}"])
    notes = ["Lower AIC and BIC are better; a difference under 2 says little."]
    if any(fit._problem.priors for fit in fits.values()):
        notes.append("Both ignore priors: compare MAP fits by posterior().log_evidence.")
    title = f"{len(fits)} fits" + f" to {fit.n_obs} observations" * bool(np.isfinite(fit.n_obs))
    return Comparison(title, rows, notes, loglik, aic, bic, weight)
