"""The other libraries. Each function returns parameters under jaxlik's names, and any errors.

Optional libraries are imported where they are used, so that a missing one costs only its line.
"""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from scipy.special import gammaln

from benchmarks import workloads
from benchmarks.workloads import Data

PEAK, JAX_PEAK, SPOT = workloads.peak(np), workloads.peak(jnp), workloads.spot(np)


def lstsq(data: Data):
    return {"w": np.linalg.lstsq(data.x, data.y)[0]}, None


def pinball_pfn(data: Data):
    from pinball import QuantileRegressor

    return {"w": QuantileRegressor(method="pfn", fit_intercept=False).fit(*data[:2]).coef_}, None


def pinball_loop(data: Data):
    from pinball import QuantileRegressor

    regressor = QuantileRegressor(method="fn", fit_intercept=False)
    design = np.vander(data.x, 2, increasing=True)
    return {"w": np.array([regressor.fit(design, y).coef_ for y in data.y])}, None


def pinball_solver_loop(data: Data):
    """The Fortran simplex alone, without the estimator's input checks."""
    from pinball import get_solver

    solver, design = get_solver("br"), np.vander(data.x, 2, increasing=True)
    return {"w": np.array([solver.solve(design, y, 0.5).coefficients for y in data.y])}, None


def minuit_student_t(data: Data):
    from iminuit import Minuit

    x, y, start = data

    def cost(theta):
        beta, df = np.exp(theta[-2:])
        constant = gammaln((df + 1) / 2) - gammaln(df / 2) + np.log(beta / (df * np.pi)) / 2
        kernel = np.log1p(beta / df * (y - x @ theta[:-2]) ** 2).sum()
        return (df + 1) / 2 * kernel - len(y) * constant

    minuit = Minuit(cost, np.append(start["w"], np.log([start["noise.beta"], start["noise.df"]])))
    minuit.errordef = Minuit.LIKELIHOOD
    minuit.strategy = 0  # the default would take a Hessian of its own before `hesse`
    minuit.migrad().hesse()
    *w, log_beta, log_df = minuit.values
    params = {"w": np.array(w), "noise.beta": np.exp(log_beta), "noise.df": np.exp(log_df)}
    return params, np.array(minuit.errors)


def _curve_fit(curve_fit, model, x, y, start):
    values, covariance = curve_fit(model, x, y, p0=start)
    return np.asarray(values), np.sqrt(np.diag(covariance))


def _named(names, values, stderr):
    return dict(zip(names, np.asarray(values).T, strict=True)), np.asarray(stderr)


def curve_fit_peak(data: Data):
    x, y, start = data
    return _named(start, *_curve_fit(scipy.optimize.curve_fit, PEAK, x, y, [*start.values()]))


def _curve_fit_loop(model, x, y, start):
    members = zip(y, np.column_stack([*start.values()]), strict=True)
    fits = [_curve_fit(scipy.optimize.curve_fit, model, x, *member) for member in members]
    return _named(start, *zip(*fits, strict=True))


def curve_fit_peaks(data: Data):
    return _curve_fit_loop(PEAK, *data)


def curve_fit_spots(data: Data):
    return _curve_fit_loop(SPOT, data.x.reshape(2, -1), data.y.reshape(len(data.y), -1), data.start)


def nlsq_peak(data: Data):
    from nlsq import curve_fit

    x, y, start = data
    return _named(start, *_curve_fit(curve_fit, JAX_PEAK, x, y, [*start.values()]))


def nlsq_cubic(data: Data):
    from nlsq import curve_fit

    w, stderr = _curve_fit(curve_fit, workloads.cubic, data.x, data.y, np.ones(4))
    return {"w": w}, stderr


@cache
def _lmfit_model():
    import lmfit

    return lmfit.Model(PEAK)


def lmfit_peak(data: Data):
    params = _lmfit_model().fit(data.y, x=data.x, **data.start).params
    return params.valuesdict(), [param.stderr for param in params.values()]


@jax.jit
def _optimistix(x, y, start):
    import lineax
    import optimistix

    def residuals(theta, y):
        return JAX_PEAK(x, *theta) - y

    def fit(y, theta):
        # curve_fit's tolerance; Cholesky is faster here than the default QR.
        cholesky = lineax.Normal(lineax.Cholesky())
        solver = optimistix.LevenbergMarquardt(1.5e-8, 1.5e-8, linear_solver=cholesky)
        theta = optimistix.least_squares(residuals, solver, theta, y, throw=False).value
        jacobian = jax.jacfwd(residuals)(theta, y)
        variance = jnp.sum(residuals(theta, y) ** 2) / (len(y) - len(theta))
        return theta, jnp.sqrt(variance * jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)))

    return jax.vmap(fit)(y, start)


def optimistix_peaks(data: Data):
    x, y, start = data
    return _named(start, *_optimistix(x, y, np.column_stack([*start.values()])))


def cov_eigh(data: Data):
    normal = np.linalg.eigh(np.cov(data.x, rowvar=False)).eigenvectors[:, 0]
    return {"normal": normal, "offset": -np.mean(data.x @ normal)}, None


def batched_eigh(data: Data):
    centroid = data.x.mean(axis=1)
    centred = data.x - centroid[:, None]
    normal = np.linalg.eigh(centred.transpose(0, 2, 1) @ centred).eigenvectors[..., 0]
    return {"normal": normal, "offset": -np.sum(normal * centroid, axis=1)}, None
