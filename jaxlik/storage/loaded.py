"""A fit read from a file, which holds statistics in place of rows."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxlik.inference.response import TracedResponse
from jaxlik.members import on_host
from jaxlik.noise.definition import Noise
from jaxlik.result import Fit
from jaxlik.snapshot import Snapshot
from jaxlik.status import FitWarning, InputError
from jaxlik.storage.migration import FORMAT_1_FIGURES, migrate_statistic
from jaxlik.storage.stand_ins import is_stand_in, not_passed


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class LoadedFit(Fit):
    """In place of rows, each of its terms holds the figures that came from them."""

    def covariance(self) -> Any:
        return on_host(self._problem.factors[0].rows.x["covariance"])

    def correlation(self) -> Any:
        return on_host(self._problem.factors[0].rows.x["correlation"])

    def _of_data(
        self, function: Callable[..., Any], purpose: str, *args: Any, **settings: Any
    ) -> Any:
        saved = self._factor(purpose).rows.x.get(purpose)
        return super()._of_data(function, purpose) if saved is None else on_host(saved)

    def _of_residuals(self, function: Callable[..., Any], purpose: str, **settings: Any) -> Any:
        format_1_figures = self._factor(purpose).rows.x[FORMAT_1_FIGURES]
        if purpose not in format_1_figures:
            return self._of_data(function, purpose)
        if (migrated := migrate_statistic(self, purpose, format_1_figures)) is not None:
            return on_host(migrated)
        warnings.warn(
            f"{purpose} is returned as a format-1 file saved it: from y - mu, which under "
            f"{self._source().noise_name} is not the present definition. The file holds too "
            "little to convert it. Fit again with start=fit.params.",
            FitWarning,
            stacklevel=3,
        )
        return on_host(format_1_figures[purpose])

    def _check_fitted_rows(self, purpose: str) -> None:
        raise InputError(f"A saved fit holds no rows, so {purpose} needs an x.")

    def _trace_response(self, purpose: str) -> TracedResponse | None:
        noise = self._source(purpose).noise
        if noise and is_stand_in(noise) and noise.mu_is_mean:
            raise not_passed("noise", "the fit's noise (which kind='mu' does not need)")
        return super()._trace_response(purpose)

    def _noise(self, purpose: str = "") -> Noise:
        noise = super()._noise(purpose)
        if is_stand_in(noise) and purpose.startswith("predict"):
            raise not_passed("noise", "the fit's noise")
        return noise


class NoData(Snapshot):
    def check(self) -> None:
        raise InputError(
            "This needs the data, which a saved fit does not hold. Fit again with "
            "start=fit.params, or keep the whole fit with pickle."
        )
