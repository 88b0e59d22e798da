"""MAP estimates and posteriors, against the textbook's formulas."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jaxlik as jl
from tests.common import fit, line

X = np.linspace(0, 1, 10)
Y = np.sin(2 * np.pi * X) + 0.3 * np.random.default_rng(0).normal(size=10)
NINTH, PHI = jl.Polynomial(9), np.vander(X, 10, True)


def test_densities_are_normalised():
    assert_allclose(jl.prior.normal(1, 2)(0.3), stats.norm.logpdf(0.3, 1, 2))
    assert_allclose(jl.prior.laplace(1, 2)(0.3), stats.laplace.logpdf(0.3, 1, 2))
    assert_allclose(jl.prior.gamma(3, 2)(0.3), stats.gamma.logpdf(0.3, 3, scale=0.5))
    with pytest.raises(jl.InputError, match="positive"):
        jl.prior.normal(0, -1)


def test_ridge_posterior_is_exact():
    alpha, beta, at = 5e-3, 11.1, np.array([0.25, 1.1])
    prior = {"w": jl.prior.normal(0, alpha**-0.5)}
    posterior = fit(NINTH, X, Y, prior=prior, sigma=beta**-0.5).posterior()
    covariance = np.linalg.inv(alpha * np.eye(10) + beta * PHI.T @ PHI)
    mean, phi = beta * covariance @ PHI.T @ Y, np.vander(at, 10, True)
    assert_allclose(posterior.mean, mean, 1e-6)
    assert_allclose(posterior.covariance, covariance, 1e-6, 1e-7)
    marginal = stats.multivariate_normal(cov=np.eye(10) / beta + PHI @ PHI.T / alpha)
    assert posterior.log_evidence == pytest.approx(marginal.logpdf(Y), abs=1e-7)
    new = posterior.predictive(at)
    assert_allclose(
        [new.mean, new.std**2], [phi @ mean, 1 / beta + np.diag(phi @ covariance @ phi.T)], 1e-6
    )
    draws = posterior.sample(jax.random.key(0), 4000)
    assert_allclose(draws.std(axis=0), np.sqrt(np.diag(covariance)), 0.05)


def test_a_free_beta_gives_the_interior_mode_or_none():
    result = fit(NINTH, X, Y, prior={"w": jl.prior.normal(0, 14.0)})
    ridge = np.linalg.solve(np.eye(10) / 14**2 + result.beta * PHI.T @ PHI, result.beta * PHI.T @ Y)
    assert_allclose(result.w, ridge, 1e-5)
    assert 1 / result.beta == pytest.approx(np.mean((Y - PHI @ ridge) ** 2), 1e-5)
    with pytest.raises(jl.FitError, match=r"NO_MAXIMUM.*sigma="):
        fit(NINTH, X, Y, prior={"w": jl.prior.normal(0, 1e6)})


def test_laplace_approximation_for_counts():
    y = np.random.default_rng(0).poisson(20, 30)
    result = fit(jl.Constant(), y=y, noise=jl.noise.poisson, prior={"w": jl.prior.gamma(3, 0.2)})
    posterior, exact = result.posterior(), stats.gamma(3 + y.sum(), scale=1 / 30.2)

    def joint(rate):
        return np.exp(stats.poisson.logpmf(y, rate).sum()) * stats.gamma.pdf(rate, 3, scale=5)

    evidence = integrate.quad(joint, 10, 30, epsabs=0)[0]
    assert posterior.log_evidence == pytest.approx(np.log(evidence), abs=1e-3)
    assert_allclose(posterior.covariance, [[exact.var()]], 5e-3)
    new, law = posterior.predictive(), stats.nbinom(3 + y.sum(), 30.2 / 31.2)
    assert_allclose([new.std, new.log_prob(25.0)], [[law.std()], [law.logpmf(25)]], 5e-3)


def test_there_is_no_evidence_under_a_flat_prior():
    with pytest.raises(jl.InputError, match="needs a prior"):
        _ = fit(jl.Polynomial(1), *line()).posterior().log_evidence


def test_lasso_reports_no_least_squares_pvalues():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 5))
    y = x[:, 0] + rng.normal(size=60)
    result = fit(
        jl.Linear(intercept=False), x, y, prior={"w": jl.prior.laplace(0, 0.05)}, sigma=1.0
    )
    assert np.isnan([result.pvalues["w"], result.stderr["w"], *result.confint()["w"]]).all()
    assert "lasso" in str(result.summary())
    first_is_free = {"w": jl.prior.laplace(0, [1e9, 0.05, 0.05, 0.05, 0.05])}
    result = fit(jl.Linear(intercept=False), x, y, prior=first_is_free, sigma=1.0)
    assert np.isfinite(result.stderr["w"]).tolist() == [True, False, False, False, False]
