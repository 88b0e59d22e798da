"""Pictures of a fit. Each takes the fit and `ax=`, and returns the axes."""

from jaxlik.plot.data import fit, residuals
from jaxlik.plot.likelihood import contour, profile

__all__ = ["contour", "fit", "profile", "residuals"]
