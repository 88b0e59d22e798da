"""Run by test_scale.py in a process that has four CPU devices."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jaxlik as jl
from tests.common import START, assert_same, cauchy, curve, decay, fit

ROWS = 4000
SPREAD = NamedSharding(jax.make_mesh((4,), ("rows",)), PartitionSpec("rows"))


def exchanged(function, *arrays):
    """The result on shards, and the size of each array that the new programs exchange."""
    client, arrays = jax.devices()[0].client, jax.device_put(arrays, SPREAD)
    before = client.live_executables()
    result = function(*arrays)
    programs = [new for new in client.live_executables() if not any(new is e for e in before)]
    text = "\n".join(module.to_string() for new in programs for module in new.hlo_modules())
    assert " while(" in text  # the solver is among them
    kinds = r"all-[\w-]+|collective-[\w-]+|reduce-scatter"
    collectives = re.findall(rf"= (.*?) (?:{kinds})\(", text)
    shapes = [shape for found in collectives for shape in re.findall(r"\[([\d,]*)\]", found)]
    return result, [int(np.prod([int(n) for n in s.split(",") if n])) for s in shapes]


x, y = curve(ROWS, df=3)
for call, data in [
    (partial(fit, decay, start=START | {"noise.beta": 1.0}, noise=cauchy), (x, y)),
    (partial(fit, jl.Plane(), missing="drop"), (np.c_[x, np.where(x < 1, np.nan, y)],)),
]:
    result, sizes = exchanged(call, *data)
    assert_same(result, call(*data))
    assert 0 < max(sizes) <= 16, sizes

exact = partial(fit, jl.Linear(), noise=jl.noise.laplace)
assert_same(exact(*jax.device_put((x, y), SPREAD)), exact(x, y))

with pytest.raises(jl.InputError, match="y is NaN at row 3001"):
    fit(jl.Linear(), *jax.device_put((x, np.where(np.arange(ROWS) == 3001, np.nan, y)), SPREAD))

members = y.reshape(200, 20)
fits, sizes = exchanged(partial(jl.fit_batch, jl.Linear(), x[:20]), members)
assert sizes == []
assert_allclose(fits.w, np.polyfit(x[:20], members.T, 1)[::-1].T)
assert len(fits._solution.theta.sharding.device_set) == 4
