"""The normal approximation to the posterior about its mode, which is exact for ridge regression."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.inference import errors, prediction
from jaxlik.inference.fitted import prepared
from jaxlik.inference.predictive import Predictive
from jaxlik.inference.record import Own, Record
from jaxlik.linalg import matmul
from jaxlik.problem import Problem
from jaxlik.solvers.solution import Solution
from jaxlik.status import InputError, Status


class Posterior:
    """p(the model's parameters | the data, the noise's parameters).

    It is exact for a linear model with Gaussian noise and a normal prior, and otherwise Laplace's
    approximation. That needs a mode inside the bounds: for any other fit its figures are NaN.

    Attributes:
        names: The labels of the model's free scalars.
        mean: One value for each of them.
        covariance: In the same order.
    """

    def __init__(self, fit: Record) -> None:
        fit, layout = fit._checked()._default, fit._problem.layout
        self._slots = [slot for slot in layout.slots if not slot.of_noise]
        if not self._slots:
            raise InputError("The posterior is over the model's parameters, and all are fixed.")
        root, self._log_evidence = fit._ask(_conditional)
        self._fit = fit = replace(fit, _solution=fit._solution._replace(root=root))
        self.names = [label for slot in self._slots for label in slot.labels()]
        self.mean = fit._figures.estimates[..., : len(self.names)]
        root = fit._ask(errors.reported_root)[..., : len(self.names), :]
        self.covariance = root @ root.swapaxes(-1, -2)

    @property
    def log_evidence(self) -> Any:
        """log p(the data | the noise's parameters). The priors must be normalised."""
        priors = self._fit._problem.priors
        if flat := [slot.name for slot in self._slots if slot.name not in priors]:
            raise InputError(f"The evidence needs a prior on every parameter; {flat} have none.")
        return self._log_evidence

    def sample(self, key: Any, shape: int | tuple[int, ...] = ()) -> Any:
        """Draws of shape `shape + mean.shape`, which keep each parameter's constraint."""
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        theta = self._fit._figures.theta
        size = (*theta.shape[:-1], int(np.prod(shape)), theta.shape[-1])
        draws = self._fit._ask(_draws, Own(jax.random.normal(key, size, theta.dtype)))
        draws = draws[..., : len(self.names)]
        return draws.transpose(-2, *range(draws.ndim - 2), -1).reshape(shape + self.mean.shape)

    def predictive(
        self, x: Any = None, *, sigma: Any = None, fixed: Mapping[str, Any] | None = None
    ) -> Predictive:
        """The distribution of a new observation at each row, averaged over the posterior."""
        return prediction.uncertain(self._fit, x, sigma, fixed)

    def __repr__(self) -> str:
        return f"Posterior({', '.join(slot.name for slot in self._slots)})"


def _conditional(problem: Problem, solution: Solution) -> tuple[Array, Array]:
    """A root of the covariance of θ with the noise's coordinates held, and the log-evidence."""
    problem, theta = prepared(problem, solution), solution.theta
    of_model, names = ~problem.layout.of_noise, problem.layout.places
    size = int(of_model.sum())
    frame = errors.block_root(solution.root, of_model)
    inner = errors.root_of_inverse(errors.information(problem, theta, frame).hessian)
    # The priors are densities of the reported values, so volumes are measured there.
    stretch = jnp.linalg.qr(jax.jacfwd(problem.reported)(theta)[:, :size], mode="r")
    volume = sum(jnp.log(jnp.abs(jnp.diag(m)[:size])).sum() for m in (stretch, frame, inner))
    priors = {name: p for name, p in problem.priors.items() if not names[name][0].of_noise}
    height = solution.loglik + replace(problem, priors=priors).log_prior(theta)
    is_inside = (solution.status <= Status.AT_BOUND.value) & jnp.isfinite(volume)
    root, evidence = matmul(frame, inner), height + size / 2 * np.log(2 * np.pi) + volume
    return jnp.where(is_inside, root, np.nan), jnp.where(is_inside, evidence, np.nan)


def _draws(problem: Problem, solution: Solution, normal: Array) -> Array:
    thetas = solution.theta[None, :] + matmul(normal, solution.root.T)
    return jax.vmap(problem.charted(solution.charts).reported)(thetas)
