"""From format 1, whose `residuals`, `r_squared` and `chi2` came from y − mu under every noise."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxlik.control import is_traced
from jaxlik.noise.definition import Noise
from jaxlik.result import Fit
from jaxlik.status import InputError
from jaxlik.storage.stand_ins import has_response, is_stand_in

type Values = NDArray[np.floating]

FORMAT_1_FIGURES = "format_1_figures"  # a term's key for the statistics that keep that definition
REDEFINED = ("residuals", "r_squared", "chi2")
# A probability is recovered from y − p only if rounding that difference moved it by less.
PROBABILITY_TOLERANCE = 1e-4


def upgrade_document(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a file of any format, with the keys of the current one."""
    if saved["format"] > 1:
        return saved
    return saved | {
        "terms": [_upgrade_term(term) for term in saved["terms"]],
        "intervals": _make_interval_terms(saved),
        "cluster_degrees": None,
        "laplace_priors": [],
    }


def _make_interval_terms(saved: dict[str, Any]) -> dict[str, Any]:
    """With no data, a noise's positive parameter takes the log scale, and the others their own."""
    positive = {
        f"{term['name']}.noise.{name}" if term["name"] else f"noise.{name}"
        for term in saved["terms"]
        for name, constraint in (term["noise"] or {}).get("parameters", {}).items()
        if constraint == "POSITIVE"
    }
    root = saved["working_root"]
    unknown = np.full(root.shape[:-1], np.nan, root.dtype)
    skew = unknown.copy()
    for index, name in enumerate(saved["names"]):
        if name in positive and name in saved["params"]:
            with np.errstate(divide="ignore"):
                skew[..., index] = -1 / saved["params"][name]
    return {
        "skew": skew,
        "long_skew": skew,
        "information_slope": unknown,
        "error": unknown,
        "working_columns": root[..., :0],
        "bound_errors": unknown,
        "allows_for_few_rows": False,
    }


def _upgrade_term(term: dict[str, Any]) -> dict[str, Any]:
    figures, noise = term["figures"], term["noise"]
    return term | {
        "metadata": {},
        "figures": {name: value for name, value in figures.items() if name not in REDEFINED},
        FORMAT_1_FIGURES: {name: value for name, value in figures.items() if name in REDEFINED},
        # Only a stand-in reads this, and the name is all that the file knows of its noise.
        "noise": noise
        and noise
        | {
            "m_estimator": False,
            "has_response": _is_named(noise["name"], "zero_inflated|truncated"),
        },
    }


def _is_named(noise_name: str, pattern: str) -> bool:
    return re.search(rf"\b({pattern})\b", noise_name) is not None


def migrate_statistic(fit: Fit, name: str, figures: dict[str, Values]) -> Values | None:
    """One of a term's format-1 `figures` by its present definition; None if they hold too little.

    Residuals have the batch's axes, and then one axis of rows.
    """
    noise = fit._noise(name)
    if not _is_redefined(noise, name):
        return figures[name]
    if name == "chi2" or "residuals" not in figures or is_stand_in(noise) or is_traced(figures):
        return None
    with np.errstate(all="ignore"):
        return _migrate_from_rows(fit, name, figures)


def _is_redefined(noise: Noise, name: str) -> bool:
    if is_stand_in(noise):
        is_binomial, is_log_scale = (_is_named(noise.name, n) for n in ("binomial", "lognormal"))
    else:
        is_binomial, is_log_scale = bool(noise.support.at_most), noise.scale_link == "log"
    return has_response(noise) or (is_log_scale if name == "chi2" else is_binomial)


def _migrate_from_rows(fit: Fit, name: str, figures: dict[str, Values]) -> Values | None:
    old_residuals, trials_name = figures["residuals"], fit._factor().form.support.at_most
    trials = _flatten_rows(fit, fit._noise_value(trials_name)) if trials_name else 1
    # The file holds no frequencies, so sums over rows follow only if all have the same weight.
    row_count = np.sum(~np.isnan(old_residuals), axis=-1)
    is_unweighted = np.all((row_count == 0) | (row_count == fit.n_obs)) and all(
        key == trials_name for key, _ in fit._factor().form.per_row
    )
    if fit._source().model_name == "Constant":
        try:
            mu, response = (_flatten_rows(fit, fit.predict(kind=k)) for k in ("mu", "response"))
        except InputError:  # the response differs by row, and needs x
            return None
        y = old_residuals + mu
    elif trials_name and not has_response(fit._noise()):
        if (successes := _recover_successes(old_residuals, trials)) is None:
            return None
        y = successes
        response, old_r_squared = y - old_residuals, _compute_r_squared(y, old_residuals)
        tolerance = np.sqrt(np.finfo(y.dtype).eps)
        if is_unweighted and np.any(np.abs(old_r_squared / figures["r_squared"] - 1) > tolerance):
            return None  # y was not whole: it held midpoints of censored intervals
    else:
        return None
    residuals = y / trials - response
    if name == "residuals":
        return residuals
    return _compute_r_squared(y / trials, residuals) if is_unweighted else None


def _flatten_rows(fit: Fit, values: Values) -> Values:
    return np.reshape(values, (*fit._shape, -1))


def _recover_successes(old_residuals: Values, trials: Values | int) -> Values | None:
    """y from y − p, where y is a whole number and 0 ≤ p ≤ 1."""
    if np.any(np.spacing(np.abs(old_residuals)) > PROBABILITY_TOLERANCE):
        return None
    # A whole difference has p rounded to 0 or to 1, which fits only y = 0 or y = trials.
    is_whole, is_top = old_residuals == np.round(old_residuals), old_residuals == trials - 1
    if np.any(is_whole & ~is_top & (old_residuals != 0)):
        return None
    return np.ceil(old_residuals) + is_top


def _compute_r_squared(y: Values, residuals: Values) -> Values:
    mean = np.nansum(y, axis=-1, keepdims=True) / np.sum(~np.isnan(y), axis=-1, keepdims=True)
    return 1 - np.nansum(residuals**2, axis=-1) / np.nansum((y - mean) ** 2, axis=-1)
