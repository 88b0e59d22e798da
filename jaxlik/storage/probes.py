"""A few outputs of a user's function, by which `load` notices that it is given another one.

A file holds no code and no rows, so the inputs are synthetic: each array of `x` is a ramp across
its mean ± its standard deviation.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlik.density import get_plain_values
from jaxlik.noise.definition import Noise
from jaxlik.status import InputError

NOISE_PROBE = "noise_probe"  # its key among a loaded term's figures
ROW_COUNT = 7  # of a function that works row by row
OUTPUT_COUNT = 16
SAMPLE_SIZE = 4096  # values of each array, for its mean and deviation
TOLERANCE = 1e-3  # of the outputs' spread: a solver inside may differ between releases
ROUNDOFF_ULPS = 64

type Probe = dict[str, Any]


def make_probe(
    function: Callable[..., Any], x: Any, shapes: Any, is_rowwise: bool, *arguments: Any
) -> Probe | None:
    """For `function(x, *arguments)`; None if `x` is a container that a file cannot hold.

    `shapes` are those of one fit's `x`, which may have batch axes or padding.
    """

    def summarize(values: Any, example: Any) -> np.ndarray:
        sample = np.ma.masked_invalid(np.asarray(values).flat[:: 1 + values.size // SAMPLE_SIZE])
        shape = (ROW_COUNT, *example.shape[1:]) if is_rowwise else example.shape
        return np.array([np.ma.filled(sample.mean(), 0), np.ma.filled(sample.std(), 0), *shape])

    ramps = jax.tree.map(summarize, x, shapes)
    ramps = dict(ramps) if isinstance(ramps, dict) else ramps
    if not _is_plain(ramps):
        return None
    probe = {"ramps": ramps, "arguments": arguments}
    return probe | {"outputs": _evaluate(function, probe)}


def check_probe(role: str, function: Callable[..., Any], probe: Probe | None) -> None:
    if probe is not None:
        _check_outputs(role, _evaluate(function, probe), probe["outputs"])


def make_noise_probe(noise: Noise) -> np.ndarray:
    """The log-density at ordinary values of its parameters."""
    y = noise.support.inside + np.array([0.0, 0.0, 1.0, 3.0], np.float32)
    mu, values = np.array([0.3, 0.6, 0.3, 0.6], np.float32), get_plain_values(noise)
    return np.asarray(jax.jit(jax.vmap(lambda y, mu: noise.log_density(y, mu, **values)))(y, mu))


def check_noise_probe(noise: Noise, expected: np.ndarray | None) -> None:
    if expected is not None:
        _check_outputs("noise", make_noise_probe(noise), expected)


def _is_plain(tree: Any) -> bool:
    if type(tree) is dict:
        return all(type(key) is str and _is_plain(value) for key, value in tree.items())
    if type(tree) in (list, tuple):
        return all(map(_is_plain, tree))
    return tree is None or isinstance(tree, np.ndarray)


def _make_ramp(summary: np.ndarray) -> np.ndarray:
    mean, deviation, *shape = summary
    sizes = tuple(map(int, shape))
    return mean + deviation * np.linspace(-1, 1, int(np.prod(sizes))).reshape(sizes)


def _evaluate(function: Callable[..., Any], probe: Probe) -> np.ndarray:
    with np.errstate(all="ignore"):
        outputs = np.ravel(function(jax.tree.map(_make_ramp, probe["ramps"]), *probe["arguments"]))
    return outputs[np.linspace(0, len(outputs) - 1, min(len(outputs), OUTPUT_COUNT)).astype(int)]


def _check_outputs(role: str, outputs: np.ndarray, expected: np.ndarray) -> None:
    is_known = np.isfinite(expected)
    if not is_known.any():
        return
    known = expected[is_known]
    roundoff = ROUNDOFF_ULPS * np.finfo(np.result_type(known, 1.0)).eps * np.abs(known).max()
    tolerance = TOLERANCE * np.ptp(known) + roundoff
    if outputs.shape != expected.shape or not np.all(
        np.abs(outputs[is_known] - known) <= tolerance
    ):
        raise InputError(
            f"{role}= gives other values than the function that was fitted: its body, or a "
            f"variable that it reads, has changed. Pass the original, or load without {role}= to "
            "read the figures."
        )
