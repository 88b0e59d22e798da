"""Rows for intervals. Each side fits the peak, and then finds 95% intervals for its parameters."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize

from benchmarks import peers
from benchmarks.rows import SMALL, Peer
from benchmarks.workloads import Data

REPLICATES, KEY = 1000, 0


class Intervals(NamedTuple):
    """What a row reads of a fit, with the intervals in place of the errors."""

    params: dict
    stderr: dict


def ours(method: str):
    def fit(data: Data, **options) -> Intervals:
        result = SMALL.fit(data, **options)
        key = jax.random.key(KEY) if method == "bootstrap" else None
        return Intervals(result.params, result.confint(0.95, method, list(data.start), key=key))

    return fit


def lmfit_intervals(data: Data):
    result = peers._lmfit_model().fit(data.y, x=data.x, **data.start)
    return result.params.valuesdict(), result.conf_interval(sigmas=[0.95])


def minos(data: Data):
    from iminuit import Minuit

    x, y, start = data

    def cost(values):  # −2 log-likelihood, with the scale profiled out
        residuals = y - peers.PEAK(x, *values)
        return len(y) * np.log(residuals @ residuals)

    minuit = Minuit(cost, np.array([*start.values()]), name=list(start)).migrad().minos(cl=0.95)
    return minuit.values.to_dict(), [(end.lower, end.upper) for end in minuit.merrors.values()]


def curve_fit_bootstrap(data: Data):
    x, y, start = data
    best = scipy.optimize.curve_fit(peers.PEAK, x, y, [*start.values()])[0]
    draws = np.random.default_rng(KEY).integers(len(y), size=(REPLICATES, len(y)))
    refits = [scipy.optimize.curve_fit(peers.PEAK, x[rows], y[rows], best)[0] for rows in draws]
    return dict(zip(start, best, strict=True)), np.quantile(refits, [0.025, 0.975], axis=0)


ROWS = (
    replace(
        SMALL,
        name="profile",
        workload="profile intervals of a peak, {} points",
        fit=ours("profile"),
        peers=(
            Peer("lmfit conf_interval", lmfit_intervals, 20, needs="lmfit"),
            Peer("iminuit minos", minos, 2, needs="iminuit"),
        ),
        calls=10,
        sweeps=False,
    ),
    replace(
        SMALL,
        name="bootstrap",
        workload="1,000 bootstrap refits of a peak, {} points",
        fit=ours("bootstrap"),
        peers=(Peer("curve_fit loop", curve_fit_bootstrap, 30),),
        calls=2,
        sweeps=False,
    ),
)
