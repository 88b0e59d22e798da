"""`Fit`: the figures of a fit, and the questions that can be asked of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxlik.control import is_traced
from jaxlik.inference import errors, fitted, intervals, prediction, residuals, sandwich, wald
from jaxlik.inference.posterior import Posterior
from jaxlik.inference.predictive import Predictive
from jaxlik.inference.record import Record
from jaxlik.inputs import namespace
from jaxlik.messages import explain
from jaxlik.status import Cause, InputError, Status, is_ok
from jaxlik.summary import Summary, as_frame, summarize


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit(Record):
    """The result of a fit, or of a batch of them, in which every figure has a leading axis.

    It is an immutable pytree. Its figures are NumPy values, or traced ones inside `jit`.
    """

    # Estimates

    @property
    def params(self) -> dict[str, Any]:
        """Every parameter's value, by name; the noise's have the prefix `noise.`."""
        return self._params

    @property
    def stderr(self) -> dict[str, Any]:
        """Standard errors: 0 for a fixed parameter; NaN on a bound, or under a Laplace prior."""
        return self._by_name(self._figures.stderr, namespace(self._figures.stderr).zeros_like)

    @property
    def w(self) -> Any:
        """The weights of a linear model."""
        names, params = self._factor("w").form.names[0], replace(self, _term=None).params
        binding = self._source("w").bindings[0]
        own = {p.name: params[name] for p, name in zip(binding.parameters, names, strict=True)}
        if "w" in own:
            return own["w"]
        if not self._factor("w").predictors[0].is_linear:
            raise AttributeError(f"This model has no w. Its parameters are fit.params: {[*own]}.")
        return namespace(*own.values()).stack(list(own.values()), axis=-1)

    @property
    def beta(self) -> Any:
        """The noise's `beta`, at the maximum of the likelihood."""
        value = self._noise_value("beta")
        if value is None:
            raise AttributeError("This fit's noise has no single beta; see fit.params.")
        return value

    @property
    def scale(self) -> Any:
        """The noise's scale, at the maximum of the likelihood; None if it declares none."""
        scale = self._factor("scale").form.scale
        value = self._noise_value(scale.name) if scale and scale.is_declared else None
        return None if scale is None or value is None else (value / scale.unit) ** (1 / scale.power)

    @property
    def point(self) -> Any:
        """The point of a plane or a line that is nearest the weighted centroid."""
        names = [p.name for p in self._source("point").bindings[0].parameters]
        if not self._factor("point").predictors[0].is_shape or "center" in names:
            raise AttributeError("Only the fit of a Plane or a Line has a point.")
        if "point" in names:
            return self.params["point"]
        return self._of_data(
            fitted.nearest_point, "point", part=self._noise("point").outlier_probability
        )

    # Uncertainty

    @property
    def pvalues(self) -> dict[str, Any]:
        """Two-sided, for each parameter being 0; NaN for a fixed one."""
        return self._by_name(wald.compute_pvalues(self), lambda fixed: fixed * np.nan)

    def covariance(self) -> Any:
        """Of the free scalars, in the order of `names`."""
        return self._ask(errors.covariance, scaled=False)

    def correlation(self) -> Any:
        """The correlation matrix of the free scalars, in the order of `names`."""
        return self._ask(errors.covariance, scaled=True)

    def with_errors(self, kind: str, clusters: Any = None) -> "Fit":
        """The same fit with other errors, which everything that it reports then uses.

        Args:
            kind: `"observed"`, the inverse observed information; or `"sandwich"` (HC0), which
                holds even if the noise is not the one that was fitted.
            clusters: For a sandwich, a label per input row; rows that share one may be
                correlated. For a joint fit, a dict of them by term. The errors are then CR2, with
                Bell and McCaffrey's degrees of freedom.
        """
        return sandwich.with_errors(self, kind, clusters)

    def confint(
        self,
        level: float = 0.95,
        method: str = "wald",
        names: Sequence[str] | None = None,
        *,
        key: Any = None,
        replicates: int = 1000,
    ) -> dict[str, tuple[Any, Any]]:
        """Confidence intervals: `(low, high)` by name, each in its parameter's shape.

        Args:
            method: `"wald"`, from the errors, on the scale where the likelihood is most symmetric;
                 `"profile"`, from the likelihood; or
                `"bootstrap"`, from fits to resampled rows.
            names: Keys of `params`. By default, all.
            key: For the bootstrap, a `jax.random.key`.
            replicates: Of the bootstrap.
        """
        return intervals.confint(self, level, method, names, key, replicates)

    def derived(self, f: Callable[[dict[str, Any]], Any]) -> tuple[Any, Any]:
        """The value and the standard error of `f(params)`, by the delta method."""
        return errors.derived(self, f)

    def posterior(self) -> Posterior:
        """The posterior of the model's parameters, given the noise's."""
        return Posterior(self)

    # How well it fits

    @property
    def loglik(self) -> Any:
        """The log-likelihood, with all its constants and no prior."""
        return self._figures.loglik

    @property
    def aic(self) -> Any:
        """2 × the free parameters, the noise's included, less 2 × `loglik`."""
        return 2 * self._problem.layout.size - 2 * self.loglik

    @property
    def bic(self) -> Any:
        """log(`n_obs`) × the free parameters, less 2 × `loglik`."""
        xp = namespace(self.n_obs)
        return xp.log(xp.maximum(self.n_obs, 1)) * self._problem.layout.size - 2 * self.loglik

    @property
    def n_obs(self) -> Any:
        """The observations that count, each as often as its frequency.

        It is NaN, as `dof` and `bic` are, for a `Likelihood` that returns one summed value.
        """
        return self._figures.n_obs if self._has_rows else self._figures.n_obs * np.nan

    @property
    def dof(self) -> Any:
        """`n_obs` less the model's free parameters. Each point of a `Line` counts D − 1 times."""
        return self._figures.dof if self._has_rows else self._figures.dof * np.nan

    @property
    def residuals(self) -> Any:
        """`y - predict()`, or a shape's distances; NaN where a row was left out.

        For `binomial` it is `y / trials - predict()`. A censored row's `y` is its finite limit, or
        the midpoint of its interval.
        """
        self._noise("residuals")
        return self._as_given(self._of_residuals(residuals.compute_residuals, "residuals"))

    @property
    def r_squared(self) -> Any:
        """1 less the weighted sum of squared `residuals`, over that of `y` about its mean."""
        if self._factor("r_squared").predictors[0].is_shape:
            raise AttributeError("A shape has no y, and so no r_squared.")
        self._noise("r_squared")
        return self._of_residuals(residuals.compute_r_squared, "r_squared")

    @property
    def chi2(self) -> Any:
        """Σ (residual / sigma)², for a fit that was given `sigma`.

        Under `lognormal` the residual is that of log y. A censored row adds its deviance.
        """
        if not all(self._sources[term].has_sigma for term in self._terms):
            raise InputError("chi2 needs the errors of y: pass sigma= to the fit.")
        return sum(
            term._of_residuals(residuals.compute_chi2, "chi2", link=term._noise().scale_link)
            for term in (replace(self, _term=index) for index in self._terms)
        )

    @property
    def outlier_probability(self) -> Any:
        """For each row, the chance that it came from the background of `with_outliers`."""
        part = self._noise("outlier_probability").outlier_probability
        if part is None:
            raise AttributeError("outlier_probability needs noise=jl.noise.with_outliers(...).")
        return self._as_given(
            self._of_data(fitted.outlier_probability, "outlier_probability", part=part)
        )

    # The outcome

    @property
    def status(self) -> Any:
        """A `Status`; for a batch, an array that compares with one."""
        status = self._figures.status
        return Status(int(status)) if isinstance(status, np.integer) else status

    @property
    def ok(self) -> Any:
        """Whether the status is `CONVERGED`, `AT_BOUND` or `EXACT_FIT`."""
        ok = is_ok(self._figures.status)
        return bool(ok) if isinstance(ok, np.bool_) else ok

    @property
    def steps(self) -> Any:
        """How many the search took; 0 for a closed form."""
        return self._figures.steps

    @property
    def message(self) -> Any:
        """The outcome in words, with what to try; for a batch, an array of them."""
        figures, labels = self._figures, np.array(self.names, object)
        if is_traced(figures):
            raise InputError(
                "message is text, so it is read outside jit and vmap. Use status here."
            )
        found = np.empty(self._shape, object)
        for at in np.ndindex(self._shape):
            errors = np.asarray(figures.stderr[at])
            codes = Status(int(figures.status[at])), Cause(int(figures.cause[at]))
            blamed = list(labels[np.isinf(errors)]), list(labels[np.isnan(errors)])
            found[at] = explain(*codes, int(figures.steps[at]), *blamed)
        return found[()]

    @property
    def names(self) -> list[str]:
        """The labels of the free scalars, the model's first."""
        return self._labels

    def summary(self) -> Summary:
        """The fit as a table, for a terminal or a notebook."""
        return summarize(self)

    def to_frame(self) -> Any:
        """A pandas data frame, with a row per free scalar, or per member of a batch."""
        return as_frame(self)

    def _repr_html_(self) -> str | None:
        return None if is_traced(self._solution) else self.summary()._repr_html_()

    def __repr__(self) -> str:
        if is_traced(self._solution) or not hasattr(self._solution.status, "shape"):
            return "Fit(traced)"
        if self._shape:
            return f"Fit(batch of {' × '.join(map(str, self._shape))}, {np.sum(self.ok)} ok)"
        shown = [
            f"{n}={v:.6g}" for n, v in zip(self.names[:8], self._figures.estimates, strict=False)
        ]
        return f"Fit({self.status}, {', '.join(shown)}{', ...' * (len(self.names) > 8)})"

    # Prediction

    def predict(
        self,
        x: Any = None,
        kind: str = "response",
        *,
        sigma: Any = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> Any:
        """The prediction at each row of `x`; for a shape, the distances from it.

        Args:
            x: By default the fitted rows, and the result has the shape of `y`. `Constant` then
                gives one row, if every row has the same result.
            kind: `"mu"` is the model's own output. `"response"` is the same, except under
                `zero_inflated` and `truncated` of a noise whose `mu` is its mean: there it is the
                mean of `y` as observed. For `binomial` both are proportions.
            sigma: As in `predictive`, where the response depends on it.
            fixed: Likewise.
        """
        return prediction.predict(self, x, kind, sigma, fixed)

    def predictive(
        self, x: Any = None, *, sigma: Any = None, fixed: Mapping[str, Any] | None = None
    ) -> Predictive:
        """The distribution of a new observation at each row, with the estimates plugged in.

        A fit that had `sigma` or `fixed` values per row needs them for new rows too. With no `x`
        the rows are the fitted ones, with their own values.
        """
        return prediction.predictive(self, x, sigma, fixed)

    def confidence_band(
        self,
        x: Any = None,
        level: float = 0.95,
        *,
        kind: str = "response",
        sigma: Any = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> tuple[Any, Any]:
        """`(low, high)` for `predict` with the same arguments, at each row on its own."""
        return prediction.confidence_band(self, x, level, kind, sigma, fixed)

    def prediction_interval(
        self,
        x: Any = None,
        level: float = 0.95,
        *,
        sigma: Any = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> tuple[Any, Any]:
        """`(low, high)` for a new observation. The other arguments are those of `predictive`."""
        return prediction.prediction_interval(self, x, level, sigma, fixed)

    # Batches and joint fits

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("This is one fit, not a batch, so it has no length.")
        return self._shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Fit"]:
        return (self[member] for member in range(len(self)))

    def __getitem__(self, index: Any) -> "Fit":
        """Members of a batch, or by name a term of a joint fit."""
        if isinstance(index, str):
            names = [source.name for source in self._sources]
            if index not in names:
                raise KeyError(
                    f"This fit has no term {index!r}. For a parameter, use fit.params[{index!r}]."
                )
            return replace(self, _term=names.index(index))
        if len(self) and isinstance(index, tuple):
            raise IndexError("Index a batch along one axis at a time.")
        return self._member(index)
