"""What a row of the benchmark is, and the rows for curves, lines and planes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxlik as jl
from benchmarks import ours, peers, workloads
from benchmarks.workloads import Data


@dataclass(frozen=True)
class Peer:
    name: str
    fit: Callable  # Data -> (params, errors or None)
    required: float | None = None  # the least ratio of its time to ours; None is for information
    needs: str | None = None  # an optional module, imported before any timing
    share: float = 1.0  # of a batch's members that it fits; its time is scaled to the whole


@dataclass(frozen=True)
class Row:
    """One workload and one way of calling jaxlik on it. Rows may share a name."""

    name: str
    workload: str  # with {} for the size
    size: int
    make: Callable  # (generator, size) -> Data
    loglik: Callable  # (Data, params) -> one value per member
    fit: Callable  # (Data, **options) -> Fit
    peers: tuple[Peer, ...]
    passes: int = 1  # over the data, for the floor: the fewest that the method can make
    calls: int = 1  # back to back in each repeat, where one is too short to time after a pause
    cold: bool = False  # every call is made in a new process
    sweeps: bool = True

    def draw(self, size: int | None = None, seed: int | None = None) -> Data:
        return self.make(np.random.default_rng(seed), size or self.size)

    def ours(self, data: Data, **options) -> ours.Estimates:
        """The timed call: from arrays to parameters and errors on the host."""
        fit = self.fit(data, **options)
        return jax.tree.map(np.asarray, ours.Estimates(fit.params, fit.stderr))


def with_vmap(row: Row, model, **options) -> tuple[Row, Row]:
    """A batch row, and the same work under plain jit(vmap(...)) beside its first peer."""
    return row, replace(
        row,
        workload=f"{row.workload}, jit(vmap)",
        fit=ours.vmapped(model, **options),
        peers=(replace(row.peers[0], required=None),),
        sweeps=False,
    )


# The design matrix holds its column of ones, so that both sides read the very same array.
LINEAR = jl.Linear(intercept=False)
PEAK, SPOT = workloads.peak(jnp), workloads.spot(jnp)

lstsq = partial(Peer, "numpy lstsq*", peers.lstsq)
pfn = partial(Peer, "pinball pfn*", peers.pinball_pfn, needs="pinball")
curve_fit = partial(Peer, "scipy curve_fit", peers.curve_fit_peak)
nlsq = partial(Peer, "NLSQ", needs="nlsq.core.minpack")

OLS = Row(
    "ols-tall",
    "Gaussian, {} × 10",
    1_000_000,
    workloads.regression,
    workloads.gaussian_loglik,
    ours.single(LINEAR),
    (lstsq(3),),
    passes=2,
)
UNDERDETERMINED = Row(
    "ols-underdetermined",
    "Gaussian, 100 × {}, known sigma",
    2000,
    workloads.wide_regression,
    workloads.unit_gaussian_loglik,
    ours.minimum_norm(LINEAR),
    (lstsq(None),),
    sweeps=False,
)
LAD = Row(
    "lad",
    "Laplace, {} × 10",
    1_000_000,
    workloads.heavy_tailed,
    workloads.laplace_loglik,
    ours.single(LINEAR, noise=jl.noise.laplace),
    (pfn(3),),
    passes=2,
)
CUSTOM = Row(
    "custom",
    "hand-written Student-t, {} × 10",
    100_000,
    workloads.heavy_tailed_with_start,
    workloads.student_loglik,
    ours.single(LINEAR, noise=ours.student_t),
    (Peer("iminuit", peers.minuit_student_t, 10, needs="iminuit"),),
    passes=3,
)
CURVE = Row(
    "curve-large",
    "peak, {} points",
    1_000_000,
    workloads.one_peak,
    workloads.peak_loglik,
    ours.single(PEAK),
    (curve_fit(4),),
    passes=3,
)
SMALL = replace(
    CURVE,
    name="curve-small",
    size=100,
    peers=(Peer("lmfit", peers.lmfit_peak, 2, needs="lmfit"),),
    calls=50,
)
PEAKS = Row(
    "batch-curve",
    "{} peaks of 64 points",
    20_000,
    workloads.peaks,
    workloads.peak_loglik,
    ours.batch(PEAK),
    (
        Peer("curve_fit loop", peers.curve_fit_peaks, 50, share=0.025),
        Peer("optimistix, vmap", peers.optimistix_peaks, 15, needs="optimistix"),
    ),
)
SPOTS = Row(
    "batch-spots",
    "{} spots of 5 × 5 pixels",
    100_000,
    workloads.spots,
    workloads.spot_loglik,
    ours.batch(SPOT),
    (Peer("curve_fit loop", peers.curve_fit_spots, 100, share=0.005),),
)
LINES = Row(
    "batch-lad",
    "{} Laplace lines of 100 points",
    10_000,
    workloads.lines,
    workloads.lines_loglik,
    ours.batch(jl.Linear(), noise=jl.noise.laplace),
    (
        Peer("pinball loop*", peers.pinball_loop, 20, needs="pinball", share=0.05),
        Peer("pinball bare solver loop*", peers.pinball_solver_loop, needs="pinball", share=0.05),
    ),
)
PLANE = Row(
    "plane",
    "Gaussian, {} points",
    1_000_000,
    workloads.one_cloud,
    workloads.plane_loglik,
    ours.single(jl.Plane()),
    (Peer("numpy cov, eigh*", peers.cov_eigh, 2),),
)
PLANES = Row(
    "batch-planes",
    "{} planes of 30 points",
    100_000,
    workloads.clouds,
    workloads.plane_loglik,
    ours.batch(jl.Plane()),
    (Peer("numpy batched eigh*", peers.batched_eigh, 2),),
)
FIRST = replace(
    SMALL, name="first-call", peers=(nlsq(peers.nlsq_peak, 2),), calls=1, cold=True, sweeps=False
)

ROWS = (
    OLS,
    replace(
        OLS,
        name="ols-wide",
        workload="Gaussian, {} × 100",
        size=200_000,
        make=partial(workloads.regression, columns=100),
        peers=(lstsq(6),),
    ),
    UNDERDETERMINED,
    LAD,
    replace(LAD, name="lad-mid", size=100_000, peers=(pfn(5),)),
    CUSTOM,
    CURVE,
    SMALL,
    replace(
        SMALL,
        workload="peak, {} points, inside jit",
        fit=ours.jitted(SMALL.fit),
        peers=(curve_fit(2),),
    ),
    *with_vmap(PEAKS, PEAK),
    *with_vmap(SPOTS, SPOT),
    # Growth: ten times the members may take twelve times as long.
    replace(
        SPOTS,
        size=1_000_000,
        peers=(Peer("jaxlik itself", SPOTS.ours, 10 / 12, share=0.1),),
        sweeps=False,
    ),
    *with_vmap(LINES, jl.Linear(), noise=jl.noise.laplace),
    PLANE,
    *with_vmap(PLANES, jl.Plane()),
    FIRST,
    replace(
        FIRST,
        workload="cubic, {} points",
        make=workloads.one_cubic,
        loglik=workloads.cubic_loglik,
        fit=ours.single(jl.Polynomial(3)),
        peers=(nlsq(peers.nlsq_cubic, 5),),
    ),
)
