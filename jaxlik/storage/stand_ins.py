"""What a loaded fit has in place of a user's code that was not passed again."""

from typing import Any

from jaxlik.noise.definition import Noise
from jaxlik.noise.response import find_response
from jaxlik.signatures import Parameter, Signature
from jaxlik.status import InputError


def return_zero(*values: Any, **named: Any) -> float:
    """Stands in for a prior, or for a part of a noise."""
    return 0.0


def make_stand_in(saved: dict[str, Any], parameters: tuple[Parameter, ...]) -> Noise:
    """Its `mu_is_mean` is set only if the response differs from mu, and so needs the real noise."""
    return Noise(
        saved["name"],
        return_zero,
        Signature(parameters, 0),
        smooth=True,
        mu_is_mean=saved["has_response"],
        outlier_probability=saved["background"] and return_zero,
    )


def is_stand_in(noise: Noise) -> bool:
    return noise.log_density is return_zero


def has_response(noise: Noise) -> bool:
    """Whether the response differs from mu under this noise, or the one that it stands in for."""
    return noise.mu_is_mean if is_stand_in(noise) else find_response(noise) is not None


def not_passed(role: str, what: str) -> InputError:
    return InputError(f"A file holds no code, so pass {what} again: jl.load(path, {role}=...).")
