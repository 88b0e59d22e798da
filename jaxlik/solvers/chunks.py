"""Many fits: the solver of one, mapped over cache-sized chunks on all cores.

A chunk waits for its slowest member, so the first pass allows few steps. The members that need
more are gathered and solved again, and those that fail then are gathered for the careful route.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxlik.control import compiled, is_traced, is_transformed, once
from jaxlik.inputs import Each
from jaxlik.problem import Problem
from jaxlik.rows import CORES, STREAMED_ROWS, on_all_cores
from jaxlik.screening import screen_on_host
from jaxlik.solvers.choice import Settings, careful, needs_care, quick
from jaxlik.solvers.implicit import solve
from jaxlik.solvers.running import LARGEST_CHUNK, Members, chunk_size
from jaxlik.solvers.size_limits import check_problem_size
from jaxlik.solvers.solution import Solution
from jaxlik.status import Cause, InputError

SCOUTING_STEPS = 30  # for the first members, from which the budget of the others is set
STEPS_TO_FINISH = 4  # what starting and verifying a fit cost, in steps
CAREFUL_CHUNK = 8
CHUNKS_PER_CALL = 8


def solve_all(
    problem: Problem, settings: Settings, members: int, advance: Callable[[int], Any]
) -> Solution:
    """`problem` has an `Each` for every leaf that differs between members."""
    check_problem_size(problem, settings.optimizer is not None)
    rows = sum(len(factor.rows) for factor in problem.factors)
    structure, own, shared = _split((problem, replace(settings, is_unsharded=True)))
    is_on_cpu = jax.default_backend() == "cpu"
    if is_transformed() or any(isinstance(a, jax.Array) for a in own):
        return _in_one_program(structure, own, shared, _sharding(own))
    if rows >= STREAMED_ROWS and is_on_cpu:
        singles = [(solve(_member(problem, i), settings), advance(1))[0] for i in range(members)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *singles)

    chunk = min(chunk_size(problem), 16) if members <= 64 else chunk_size(problem)
    if not is_on_cpu:
        most = chunk_size(problem) // CHUNKS_PER_CALL
        chunk = max(1, min(most, 1 << (members // CHUNKS_PER_CALL).bit_length()))
    everyone = np.arange(members)
    solution, start = None, None
    budget, scouts = SCOUTING_STEPS, chunk * CORES
    for group in (everyone[:scouts], everyone[scouts:]) if members > 8 * scouts else [everyone]:
        first = replace(settings, quick_steps=budget)
        for chosen, found in _run(quick, (problem, first), group, chunk):
            if solution is None:
                solution, start = jax.tree.map(
                    lambda a: np.empty((members, *a.shape[1:]), a.dtype), found
                )
            _store((solution, start), chosen, found)
            advance(int(np.sum(~needs_care(found[0], settings))))
        budget = _cheapest_budget(found[0].steps)
    assert solution is not None

    is_slow = needs_care(solution, settings) & (solution.cause == Cause.OUT_OF_STEPS.value)
    for chosen, (found, _) in _run(quick, (problem, settings), everyone[is_slow], chunk):
        _store(solution, chosen, found)
        advance(int(np.sum(~needs_care(found, settings))))
    so_far = jax.tree.map(Each, (solution, start))
    for chosen, found in _run(
        careful,
        (problem, *so_far, settings),
        everyone[needs_care(solution, settings)],
        min(chunk, CAREFUL_CHUNK if is_on_cpu else LARGEST_CHUNK),
    ):
        _store(solution, chosen, found)
        advance(len(found.status))
    return solution


def _cheapest_budget(steps: np.ndarray) -> int:
    """Of steps for the first pass, given that the members who need more start again."""
    budgets = np.arange(1, SCOUTING_STEPS + 1)
    again = np.mean(steps[None, :] > budgets[:, None], axis=1) * (steps.max() + STEPS_TO_FINISH)
    return int(budgets[np.argmin(budgets + again)])


def _member(problem: Problem, index: int) -> Problem:
    """One member. Checked here, it can be read in blocks; a bad one is left to fail alone."""
    one = jax.tree.map(lambda a: np.asarray(a.values[index]) if isinstance(a, Each) else a, problem)
    with suppress(InputError), np.errstate(all="ignore"):
        factor = one.factors[0]
        is_finite = all(np.isfinite(leaf.sum()) for leaf in jax.tree.leaves(factor.rows))
        one = replace(one, factors=(screen_on_host(factor, one.layout.fixed, {}, (), is_finite),))
    return one


def _store(whole: Any, chosen: Any, found: Any) -> None:
    for target, values in zip(jax.tree.leaves(whole), jax.tree.leaves(found), strict=True):
        target[chosen] = values


def _split(args: Any) -> tuple[Members, list[Any], list[Any]]:
    leaves, tree = jax.tree.flatten(args)
    structure = Members(tree, tuple(isinstance(leaf, Each) for leaf in leaves))
    own, shared = structure.split(args)
    return structure, [leaf.values for leaf in own], shared


def _run(stage: Any, args: Any, members: np.ndarray, chunk: int) -> Iterator[tuple[Any, Any]]:
    """`stage(*args)` for these members, a few chunks to a call."""
    structure, own, shared = _split(args)
    capacity = chunk * CHUNKS_PER_CALL
    size = min(capacity, chunk * -(-len(members) // (chunk * CORES)))

    def call(begin: int) -> tuple[Any, Any]:
        chosen: Any = members[begin : begin + size]
        count, padded = len(chosen), chosen[np.minimum(np.arange(capacity), len(chosen) - 1)]
        if chosen[-1] - chosen[0] == count - 1:
            chosen = slice(chosen[0], chosen[-1] + 1)
        taken = [leaf[chosen if count == capacity else padded] for leaf in own]
        found = _chunks(stage, structure, chunk, taken, shared, -(-count // chunk))
        return chosen, jax.tree.map(lambda a: np.asarray(a)[:count], found)

    if len(members) > CORES * size:  # it pays only over several calls
        shared = jax.device_put(shared)
    if len(members):
        yield from on_all_cores(call, range(0, len(members), size))


@partial(compiled, static_argnums=(0, 1, 2))
def _chunks(
    stage: Any,
    structure: Members,
    chunk: int,
    own: list[Array],
    shared: list[Any],
    count: int,
) -> Any:
    @jax.jit  # traced once, for its shapes and for the loop
    def one_chunk(index: Array) -> Any:
        taken = [jax.lax.dynamic_slice_in_dim(leaf, index * chunk, chunk) for leaf in own]
        return once(structure.map(stage, taken, shared))

    def store(index: Array, so_far: Any) -> Any:
        update = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(update, so_far, one_chunk(index))

    empty = jax.tree.map(
        lambda a: jnp.zeros((CHUNKS_PER_CALL, *a.shape), a.dtype), one_chunk.eval_shape(count)
    )
    return jax.tree.map(
        lambda a: (
            a.reshape(-1, *a.shape[2:])
            if a.size
            else a.reshape(CHUNKS_PER_CALL * chunk, *a.shape[2:])
        ),
        jax.lax.fori_loop(0, count, store, empty),
    )


def _sharding(own: list[Any]) -> NamedSharding | None:
    """How the members are spread over devices, if they are."""
    for array in (a for a in own if isinstance(a, jax.Array) and not is_traced(a)):
        if isinstance(array.sharding, NamedSharding) and any(array.sharding.spec[:1]):
            return NamedSharding(array.sharding.mesh, PartitionSpec(array.sharding.spec[0]))
    return None


@partial(jax.jit, static_argnums=(0, 3))
def _in_one_program(
    structure: Members, own: list[Array], shared: list[Any], sharding: Any
) -> Solution:
    def of_members(own: list[Array], shared: list[Any]) -> Solution:
        return jax.vmap(lambda own: solve(*structure.joined(own, shared)))(own)

    if sharding is None:
        return of_members(own, shared)
    # Each device loops on its own: none waits for another, and they exchange nothing.
    specs = {"in_specs": (sharding.spec, PartitionSpec()), "out_specs": sharding.spec}
    return jax.shard_map(of_members, mesh=sharding.mesh, check_vma=False, **specs)(own, shared)
