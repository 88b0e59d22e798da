"""How a method is run: pass by pass, route by route, or as one program under `jit` and `vmap`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxlik.control import fetched, is_traced, is_transformed, when
from jaxlik.inputs import namespace
from jaxlik.inputs.arrays import convert_byte_order
from jaxlik.problem import Problem
from jaxlik.solvers.choice import Settings, careful, needs_care, quick
from jaxlik.solvers.size_limits import is_beyond_dense_limit
from jaxlik.solvers.solution import Solution
from jaxlik.solvers.streaming import in_passes, is_streamable
from jaxlik.tracing import in_lanes

CHUNK_VALUES = 1 << 17  # rows × parameters × members, so that a chunk's temporaries stay in cache
ACCELERATOR_VALUES = 1 << 27
LARGEST_CHUNK = 256  # on a CPU
FEWEST_LANES = 32  # members, for loops over them to beat loops over their rows


def run(problem: Problem, settings: Settings) -> Solution:
    if settings.optimizer is None and is_streamable(problem):
        return in_passes(problem, settings)
    if settings.optimizer is not None:  # `assemble` left a file as it was, to be streamed
        problem = convert_byte_order(problem)
    if settings.optimizer is not None and is_beyond_dense_limit(problem):
        solution, _ = quick(problem, settings)
        solution = solution if is_traced(solution) else fetched(solution)
        square = (problem.layout.size,) * 2
        return solution._replace(root=namespace(solution.root).broadcast_to(solution.root, square))
    if is_transformed():
        return _whole(problem, settings)
    solution, start = quick(problem, settings)
    return _mended(problem, settings, fetched(solution), start)


def _mended(problem: Problem, settings: Settings, solution: Solution, start: Array) -> Solution:
    return when(
        needs_care(solution, settings), lambda s: careful(problem, s, start, settings), solution
    )


@custom_vmap
def _both_routes(problem: Problem, settings: Settings) -> Solution:
    return _mended(problem, settings, *quick(problem, settings))


_whole = jax.jit(_both_routes)


@dataclass(frozen=True)
class Members:
    """The structure of arguments, some of whose leaves have a value for each member of a batch."""

    tree: Any
    is_own: tuple[bool, ...]

    def split(self, args: Any) -> tuple[list[Any], list[Any]]:
        """The members' own leaves, and the shared ones."""
        pairs = list(zip(jax.tree.leaves(args), self.is_own, strict=True))
        return [a for a, is_own in pairs if is_own], [a for a, is_own in pairs if not is_own]

    def joined(self, own: list[Any], shared: list[Any]) -> Any:
        sources = {True: iter(own), False: iter(shared)}
        return self.tree.unflatten([next(sources[flag]) for flag in self.is_own])

    def map(self, stage: Callable[..., Any], own: list[Array], shared: list[Any]) -> Any:
        def one(own: list[Array]) -> Any:
            return stage(*self.joined(own, shared))

        problem = self.joined(own, shared)[0]
        is_many = FEWEST_LANES <= len(own[0]) <= LARGEST_CHUNK
        # The search for a kink takes minima over rows, which are slow across lanes.
        has_lanes = is_many and problem.is_smooth and jax.default_backend() == "cpu"
        return in_lanes(one, own, not problem.may_jump) if has_lanes else jax.vmap(one)(own)


def chunk_size(problem: Problem) -> int:
    """How many members to solve at once."""
    values = sum(len(factor.rows) for factor in problem.factors) * (problem.layout.size + 1)
    if jax.default_backend() != "cpu":
        return max(1, ACCELERATOR_VALUES // values)
    values *= 1 if problem.is_smooth else 2  # a walk among kinks keeps more for each row
    return int(np.clip(1 << (CHUNK_VALUES // values).bit_length() >> 1, 1, LARGEST_CHUNK))


@_both_routes.def_vmap
def _in_chunks(size: int, is_batched: Any, *args: Any) -> tuple[Solution, Solution]:
    """A chunk stays in cache, and waits for its own slowest member alone."""
    members = Members(jax.tree.structure(args), tuple(jax.tree.leaves(is_batched)))
    own, shared = members.split(args)

    def mended(member: Any) -> Solution:
        return _mended(*members.joined(member[0], shared), *member[1:])

    is_local = args[1].is_unsharded or jax.device_count() == 1
    # The careful route is rare, and compiles sooner for one member than for many.
    is_serial = is_local and jax.default_backend() == "cpu"
    each = partial(jax.lax.map, mended) if is_serial else jax.vmap(mended)

    def of_chunk(own: list[Array]) -> Solution:
        found, start = members.map(quick, own, shared)
        settings = members.joined(own, shared)[1]
        return when(needs_care(found, settings).any(), lambda s: each((own, s, start)), found)

    one = members.joined([jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for a in own], shared)[0]
    count = -(-size // chunk_size(one)) if is_local else 1
    if count <= 1:
        found = of_chunk(own)
    else:
        chunk = chunk_size(one)
        padded = [jnp.pad(a, [(0, -size % chunk)] + [(0, 0)] * (a.ndim - 1), "edge") for a in own]
        found = jax.lax.map(of_chunk, [a.reshape(count, chunk, *a.shape[1:]) for a in padded])
        found = jax.tree.map(lambda a: a.reshape(count * chunk, *a.shape[2:])[:size], found)
    return found, jax.tree.map(lambda _: True, found)
