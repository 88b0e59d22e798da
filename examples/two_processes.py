"""One fit over two processes, each of which holds only its own rows.

Run it with no arguments: it starts both on this machine. On a cluster, start one per host.
"""

import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxlik as jl

PROCESSES, ROWS = 2, 5000


def own_rows(process: int) -> tuple[np.ndarray, np.ndarray]:
    """Stands for reading this process's share of a file."""
    rng = np.random.default_rng(process)
    x = rng.normal(size=(ROWS, 2))
    return x, 1 + x @ [2, -3] + rng.normal(size=ROWS)


def work(address: str, process: int) -> None:
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, PROCESSES, process, coordinator_bind_address=address)
    by_rows = NamedSharding(Mesh(jax.devices(), ("rows",)), PartitionSpec("rows"))

    def fit(*arrays: np.ndarray) -> jl.Fit:
        x, y = (jax.make_array_from_process_local_data(by_rows, array) for array in arrays)
        return jl.maximize_likelihood(jl.Linear(), x, y)

    x, y = own_rows(process)
    result = fit(x, y)
    print(f"process {process}: {result.n_obs} rows, w = {result.w.tolist()}", flush=True)

    if process == 1:  # a bad value in one process is an error in all
        y[0] = np.nan
    try:
        fit(x, y)
    except jl.InputError as error:
        print(f"process {process} refused: {error}", flush=True)


def launch() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    started = [
        subprocess.Popen([sys.executable, __file__, address, str(k)]) for k in range(PROCESSES)
    ]
    sys.exit(max(abs(process.wait()) for process in started))


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else launch()
