"""The parameters of a user's function, and their constraints, read from its signature."""

from jaxlik.signatures.constraints import Constraint, Positive, UnitInterval
from jaxlik.signatures.parameters import Parameter, Signature, read_signature

__all__ = ["Constraint", "Parameter", "Positive", "Signature", "UnitInterval", "read_signature"]
