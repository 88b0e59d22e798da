"""Maximum-likelihood fitting on JAX. Start at `maximize_likelihood`."""

import os

import jax

# A scoped switch would come too late: an outer `jit` has by then cut its inputs to 32 bits.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from jaxlik import noise, plot, prior
from jaxlik.assembly import Term
from jaxlik.batch import fit_batch
from jaxlik.comparison import compare, likelihood_ratio_test
from jaxlik.fitting import fit_joint, maximize_likelihood
from jaxlik.inputs import Censored, each, relative
from jaxlik.models.bases import BSpline, RadialBasis
from jaxlik.models.formula import Formula
from jaxlik.models.function import Likelihood
from jaxlik.models.line import Line
from jaxlik.models.linear import Basis, Constant, Linear, Polynomial
from jaxlik.models.orthogonal import Orthogonal
from jaxlik.models.plane import Plane
from jaxlik.models.sphere import Sphere
from jaxlik.noise.check import check_noise
from jaxlik.result import Fit
from jaxlik.signatures import Positive, UnitInterval
from jaxlik.status import FitError, FitWarning, InputError, Status
from jaxlik.storage import load, save

__all__ = [
    "BSpline",
    "Basis",
    "Censored",
    "Constant",
    "Fit",
    "FitError",
    "FitWarning",
    "Formula",
    "InputError",
    "Likelihood",
    "Line",
    "Linear",
    "Orthogonal",
    "Plane",
    "Polynomial",
    "Positive",
    "RadialBasis",
    "Sphere",
    "Status",
    "Term",
    "UnitInterval",
    "check_noise",
    "compare",
    "each",
    "fit_batch",
    "fit_joint",
    "likelihood_ratio_test",
    "load",
    "maximize_likelihood",
    "noise",
    "plot",
    "prior",
    "relative",
    "save",
]
