"""jaxlik as a scikit-learn estimator, for pipelines, cross-validation and grid searches."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxlik.extras import optional
from jaxlik.fitting import maximize_likelihood
from jaxlik.inputs import is_frame
from jaxlik.models.linear import Linear
from jaxlik.noise import gaussian
from jaxlik.status import InputError

optional("sklearn", "sklearn")

from sklearn.base import BaseEstimator, RegressorMixin  # noqa: E402
from sklearn.metrics import r2_score  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402


class LikelihoodRegressor(RegressorMixin, BaseEstimator):
    """A regressor that fits by maximum likelihood, and predicts as `Fit.predict` does.

    Args:
        model: Any model that takes a `y`; `Linear()` by default. A formula has no left side.
        noise: `gaussian` by default.

    The other arguments are those of `maximize_likelihood`.

    Attributes:
        fit_: The `Fit`, with its errors, bands and summary.
    """

    def __init__(
        self,
        model: Any = None,
        noise: Any = None,
        *,
        start: Any = None,
        fixed: Any = None,
        bounds: Any = None,
        prior: Any = None,
        strict: bool = True,
    ) -> None:
        self.model, self.noise, self.strict = model, noise, strict
        self.start, self.fixed, self.bounds, self.prior = start, fixed, bounds, prior

    def fit(self, X: Any, y: Any, *, sigma: Any = None, frequency: Any = None) -> Self:
        """`sigma` and `frequency` have one value per row, as in `maximize_likelihood`."""
        if is_frame(X) and y is not None:
            validate_data(self, X, skip_check_array=True)
            y = column_or_1d(y, warn=True)
        else:
            X, y = validate_data(self, X, y, y_numeric=True)
        options = self.get_params(deep=False)
        model, noise = options.pop("model"), options.pop("noise")
        self.fit_ = maximize_likelihood(
            Linear() if model is None else model,
            X,
            y,
            noise=gaussian if noise is None else noise,
            sigma=sigma,
            frequency=frequency,
            **options,
        )
        return self

    def predict(
        self, X: Any, *, sigma: Any = None, fixed: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """`sigma` and `fixed` are as in `Fit.predict`."""
        X = self._validate_rows(X)
        return np.array(self.fit_.predict(X, sigma=sigma, fixed=fixed)).reshape(len(X))

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        sigma: Any = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> float:
        """R² of `predict`. For `binomial`, `y` counts successes, and is divided by the trials.

        If the trials differ by row, new rows need `fixed={"noise.trials": trials}`.
        """
        prediction = self.predict(X, sigma=sigma, fixed=fixed)
        if (trials_name := self.fit_._factor().form.support.at_most) is None:
            return float(r2_score(y, prediction, sample_weight=sample_weight))
        trials = self._get_trials(f"noise.{trials_name}", self._validate_rows(X), fixed or {})
        weights = (trials > 0) * np.asarray(1.0 if sample_weight is None else sample_weight)
        proportions = column_or_1d(y) / np.maximum(trials, 1)
        return float(r2_score(proportions, prediction, sample_weight=weights))

    def _validate_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        # A frame goes on as it is, since a model may read its columns by name, or as categories.
        return validate_data(self, X, reset=False, skip_check_array=is_frame(X))

    def _get_trials(self, name: str, X: Any, fixed: Mapping[str, Any]) -> np.ndarray:
        """One value for each row of `X`."""
        trials = np.ravel(fixed[name] if name in fixed else self.fit_.params[name])
        if name not in fixed and trials.size > 1 and not self._is_training_data(X):
            raise InputError(
                f"Pass fixed={{{name!r}: ...}} for the new rows too, since the fit had one value "
                "for each row."
            )
        return np.broadcast_to(trials, len(X))

    def _is_training_data(self, X: Any) -> bool:
        """Whether the model has the same output at `X` as at the fitted rows, row by row."""
        new, fitted = (self.fit_.predict(x, kind="mu") for x in (X, None))
        return (len(X),) == self.fit_._source().shape and np.allclose(new, fitted, atol=0)
