"""A fit as a table: for a terminal, for a notebook, and as a data frame."""

import html
import math
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from jaxlik.control import is_traced
from jaxlik.extras import optional
from jaxlik.inference import errors, wald
from jaxlik.messages import join_names
from jaxlik.status import Cause, InputError, Status

MOST_ROWS, MOST_PAIRS = 40, 4
STRONG = 0.9  # a correlation
FEW_CLUSTERS = 30
WIDTH = 88


@dataclass(frozen=True)
class Summary:
    """Prints as a table, and shows as one in a notebook."""

    title: str
    rows: list[list[str]]  # the first is the header
    notes: list[str]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in self.rows
        ]
        notes = [textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in self.notes]
        rule = "-" * max(map(len, lines))
        return "\n".join([self.title, "", lines[0], rule, *lines[1:], "", *notes])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def line(row: list[str], tag: str) -> str:
            first = f'<{tag} style="text-align:left">{html.escape(row[0])}</{tag}>'
            rest = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row[1:])
            return f"<tr>{first}{rest}</tr>"

        body = "".join(line(row, "td") for row in self.rows[1:])
        notes = "<br>".join(map(html.escape, self.notes))
        return (
            f"<div><b>{html.escape(self.title)}</b><table><thead>{line(self.rows[0], 'th')}</thead>"
            f"<tbody>{body}</tbody></table><p>{notes}</p></div>"
        )


def rounded(value: float, error: float) -> str:
    """To the place of the error's second digit."""
    if not math.isfinite(value) or not 0 < error < math.inf:
        return "-" if math.isnan(value) else f"{value:.6g}"
    place = int(f"{error:.1e}".partition("e")[2]) - 1
    size = math.floor(math.log10(max(abs(value), error)))
    if place > 4 or size < -4 or size - place > 15:
        return f"{value:.{min(size - place, 15)}e}"
    return f"{round(float(value), -place) + 0.0:.{max(-place, 0)}f}"


def summarize(fit: Any) -> Summary:
    _check_concrete(fit, "summary")
    described = [
        (f"{source.name}: " if source.name else "")
        + source.model_name
        + (f" with {source.noise_name} noise" if source.noise_name else "")
        for source in fit._sources
    ]
    method = "MAP" if fit._problem.priors else "Maximum-likelihood"
    count = f"{math.prod(fit._shape)} {method.replace('Max', 'max')} fits"
    title = f"{count if fit._shape else method + ' fit'} of {'; '.join(described)}"
    rows, notes = _of_batch(fit) if fit._shape else _of_one(fit)
    if len(rows) > MOST_ROWS + 1:
        notes.insert(0, f"{len(rows) - MOST_ROWS - 1} more rows are in fit.to_frame().")
    return Summary(title if fit._shape else f"{title}: {fit.status}", rows[: MOST_ROWS + 1], notes)


def _columns(fit: Any) -> dict[str, Any]:
    low, high = wald.compute_wald_intervals(fit, 0.95)
    found = {"estimate": fit._figures.estimates, "stderr": fit._figures.stderr}
    return found | {"low": low, "high": high, "pvalue": wald.compute_pvalues(fit)}


def _of_one(fit: Any) -> tuple[list[list[str]], list[str]]:
    layout = fit._problem.layout
    # Zero is no hypothesis for a parameter that cannot take it.
    positive = {
        factor.form.names[0][0]
        for factor, source in zip(fit._problem.factors, fit._sources, strict=True)
        if source.model_name == "Constant" and source.noise.link != "identity"
    }
    is_tested = layout.as_reported(
        slot.constraint.limits[0] < 0 and slot.name not in positive for slot in layout.slots
    )
    rows = [["parameter", "estimate", "std. error", "95% low", "95% high", "p-value"]]
    for name, tested, *figures, p in zip(
        fit.names, is_tested, *_columns(fit).values(), strict=True
    ):
        chance = "" if not tested or math.isnan(p) else "<1e-15" if p < 1e-15 else f"{p:.2g}"
        rows.append([name, *(rounded(value, figures[1]) for value in figures), chance])
    for name, value in layout.fixed.items():
        shown = f"{value:.6g}" if getattr(value, "shape", None) == () else "..."
        rows.append([name, shown, "fixed", "", "", ""])

    notes = [
        f"{fit.n_obs} observations, {fit.dof} degrees of freedom.",
        f"Log-likelihood {fit.loglik:.2f}, AIC {fit.aic:.2f}, BIC {fit.bic:.2f}.",
    ]
    if not fit._has_rows:
        notes = [
            f"Log-likelihood {fit.loglik:.2f}, AIC {fit.aic:.2f}.",
            "The Likelihood returns one summed value, so the number of rows is unknown.",
        ]
    for source in fit._sources:
        scale = (fit[source.name] if source.name else fit).scale
        if scale is not None and np.ndim(scale) == 0:
            whose = f" in {source.name}" if source.name else ""
            notes.append(f"The noise's scale{whose} is {scale:.4g}.")
    if not fit.ok:
        return rows, [fit.message, *notes]
    if fit.status == Status.EXACT_FIT:
        return rows, [*notes, fit.message]
    return rows, [*notes, _which_errors(fit), *_correlations(fit), *_doubts(fit)]


def _of_batch(fit: Any) -> tuple[list[list[str]], list[str]]:
    rows = [["parameter", "median", "5% of fits", "95% of fits", "median std. error"]]
    estimates, stderr = fit._figures.estimates[fit.ok], fit._figures.stderr[fit.ok]
    for name, values, own in zip(fit.names, estimates.T, stderr.T, strict=True):
        error = np.median(own[~np.isnan(own)]) if not np.isnan(own).all() else np.nan
        spread = np.quantile(
            values if len(values) else [np.nan], [0.5, 0.05, 0.95], method="nearest"
        )
        rows.append([name, *(rounded(value, float(error)) for value in (*spread, error))])
    outcomes = Counter(fit.status.ravel().tolist()).most_common()
    notes = [", ".join(f"{n} {Status(code)}" for code, n in outcomes) + ".", _which_errors(fit)]
    if not fit.ok.all():
        notes.append("The table leaves out the fits that failed; see fits[~fits.ok].message.")
    return rows, notes


def _which_errors(fit: Any) -> str:
    problem, other = fit._problem, fit._errors
    if other and other.kind == "sandwich":
        kind = "sandwich (HC0)" if other.clusters is None else "sandwich, clustered"
        kind += " (CR2), with Bell and McCaffrey's degrees of freedom" * (other.degrees is not None)
    elif not other and problem.has_t_errors:
        kind = "from the residual variance RSS / (N - p), with Student-t intervals"
    elif not other and problem.has_classic_errors:
        kind = "from the known sigma, not rescaled"
    elif not other and problem.has_rough_noise:
        kind = "sandwich, with the curvature taken over a bandwidth"
    elif not other and problem.has_m_estimator:
        kind = "Huber's, for an M-estimator, with Student-t intervals"
    else:
        kind = "inverse observed information" + ", priors included" * bool(problem.priors)
        kind += ", with Student-t intervals" * errors.has_estimated_noise(fit)
    return f"Errors: {kind}."


def _correlations(fit: Any) -> list[str]:
    if len(fit.names) > 10 * MOST_ROWS:
        return []
    matrix = np.triu(np.nan_to_num(fit.correlation()), 1)
    pairs = sorted(np.argwhere(abs(matrix) > STRONG), key=lambda at: -abs(matrix[tuple(at)]))
    shown = [f"{fit.names[i]} and {fit.names[j]} ({matrix[i, j]:+.3f})" for i, j in pairs]
    more = f", and {len(pairs) - MOST_PAIRS} more pairs" * (len(pairs) > MOST_PAIRS)
    return [f"Strong correlations: {', '.join(shown[:MOST_PAIRS])}{more}."] if pairs else []


def _doubts(fit: Any) -> list[str]:
    problem, doubts = fit._problem, []
    if fit.status != Status.CONVERGED or fit._figures.cause != Cause.NONE:
        doubts.append(fit.message)
    is_gaussian = all(f.form.is_gaussian or f.predictors[0].is_solved for f in problem.factors)
    is_known = is_gaussian and not (problem.priors or problem.layout.of_noise.any())
    if is_known and all(source.has_sigma for source in fit._sources) and fit.dof > 0:
        chi2 = float(fit.chi2)
        below = scipy.special.chdtr(fit.dof, chi2)
        doubts.append(f"Chi-squared is {chi2:.4g}, or {chi2 / fit.dof:.3g} per degree of freedom.")
        if not 1e-3 < below < 1 - 1e-3:
            doubts[-1] += (
                f" That is too {'large' if below > 0.5 else 'small'} for chance: the model or "
                "sigma is wrong, and so are these errors. sigma=jl.relative(...) rescales them."
            )
    if any(prior.kink is not None for prior in problem.priors.values()):
        doubts.append(
            "A Laplace prior (the lasso) shrinks its coefficients and sets some to exactly its "
            "mean, so they have no standard errors or p-values."
        )
    if fit._errors and fit._errors.degrees is not None:
        is_unknown = np.isnan(fit._errors.degrees.of_scalars) & (fit._figures.stderr > 0)
        if is_unknown.any():
            names = join_names(np.array(fit.names)[is_unknown].tolist())
            doubts.append(
                f"One cluster alone determines {names}, so there the clusters give no interval, "
                "and the error ignores the correlation within that cluster."
            )
    elif fit._errors and fit._errors.clusters and fit._errors.groups < FEW_CLUSTERS:
        doubts.append(f"With only {fit._errors.groups} clusters these saved errors are too small.")
    elif fit._errors and fit.n_obs < 10 * problem.layout.size:
        doubts.append("These errors hold for many rows, and there are under 10 per parameter.")
    return doubts


def as_frame(fit: Any) -> Any:
    _check_concrete(fit, "to_frame")
    pandas, figures = optional("pandas", "pandas"), fit._figures
    if not fit._shape:
        return pandas.DataFrame(_columns(fit), pandas.Index(fit.names, name="parameter"))
    values = np.concatenate([figures.estimates, figures.stderr], axis=-1)
    labels = [*fit.names, *(f"{name}_stderr" for name in fit.names)]
    frame = pandas.DataFrame(values.reshape(-1, len(labels)), columns=labels)
    status = pandas.Categorical.from_codes(fit.status.ravel(), [s.name for s in Status])
    outcome = {"loglik": fit.loglik.ravel(), "status": status, "ok": fit.ok.ravel()}
    return pandas.concat([frame, pandas.DataFrame(outcome)], axis=1)


def _check_concrete(fit: Any, purpose: str) -> None:
    if is_traced(fit._solution):
        raise InputError(f"{purpose} is for reading: call it outside jit, vmap and grad.")
