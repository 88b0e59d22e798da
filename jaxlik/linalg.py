"""Dense linear algebra on parameter-sized matrices, shaped for `vmap` and quick compilation."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap

from jaxlik.control import once, when

FEW_COLUMNS = 7  # up to here, sums of products beat a matrix product
LOST = 64  # roundings of its diagonal entry, within which a pivot is zero
EXACT_EPSILONS = 8  # a generous bound on the rounding error of a residual
EXACT_EPSILONS_FLOAT32 = 1  # a tight one, since real noise can be a few units in the last place
LAPACK_SIZE = 24  # from here, a library call beats a compiled loop
PANEL_WIDTH = 64  # columns that are eliminated together, so that the update is a matrix product

# A GPU would otherwise multiply float32 matrices with 10 bits of mantissa.
matmul = partial(jnp.matmul, precision="highest")


def one_at_a_time(routine: Callable[..., Any]) -> Callable[..., Any]:
    """A LAPACK routine that loops under `vmap` on a CPU.

    Batched, it waits for XLA's threads while holding one, so two at once can wait for ever.
    """

    @jax.custom_jvp
    def looped(*matrices: Array) -> Any:
        if jax.default_backend() != "cpu":
            return routine(*matrices)
        return sequential_vmap(lambda *own: routine(*own))(*matrices)

    looped.defjvp(partial(jax.jvp, routine))
    return looped


def epsilon(like: Any) -> float:
    return float(np.finfo(like.dtype).eps)


def get_exact_tolerance(like: Any) -> float:
    """The residual, relative to the terms of mu, up to which a fit is exact."""
    return (EXACT_EPSILONS_FLOAT32 if like.dtype == np.float32 else EXACT_EPSILONS) * epsilon(like)


def times(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`; a small product is spelt out, and fuses with its neighbours."""
    if not 0 < len(vector) <= FEW_COLUMNS:
        return matmul(matrix, vector)
    return reduce(jnp.add, map(jnp.multiply, matrix.T, vector))


def sums(terms: list[Array]) -> Array:
    """The sum of each of several vectors, in one loop."""
    if not terms:
        return jnp.zeros(0, np.float32)
    zeros = [np.zeros((), term.dtype) for term in terms]
    return jnp.stack(jax.lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), (0,)))


def inner_products(pairs: list[tuple[Array, Array]], terms: list[Array], fused: bool) -> Array:
    """That of each pair of vectors, and then the sum of each of `terms`.

    Fused, they are one loop, which compiles quickly but is not vectorised. Otherwise what they
    share, such as an exponential, is made once and vectorised: twice as fast, if there is any.
    """
    if fused or not pairs:
        return sums([a * b for a, b in pairs] + terms)
    found = [matmul(a, b)[None] for a, b in pairs]
    return jnp.concatenate([*found, sums(terms)] if terms else found)


def products(
    columns: Array, weight: Array | None, vectors: list[Array], terms: list[Array], fused: bool
) -> tuple[Array, Array, Array]:
    """Three kinds of sum over rows, in one pass, for `columns` of shape (p, n).

    They are weight·column·column (p, p), vector·column (len(vectors), p), and each of `terms`.
    """
    size = len(columns)
    if size > FEW_COLUMNS:
        weighted = columns if weight is None else columns * weight[None, :]
        both = matmul(jnp.concatenate([weighted, *(v[None, :] for v in vectors)]), columns.T)
        return both[:size], both[size:], sums(terms)
    upper = np.triu_indices(size)
    place = np.zeros((size, size), int)
    place[upper] = place.T[upper] = np.arange(len(upper[0]))
    plain = list(columns)
    scaled = plain if weight is None else [column * weight for column in plain]
    pairs = [(scaled[j], plain[k]) for j, k in zip(*upper, strict=True)]
    crossed = [(vector, column) for vector in vectors for column in plain]
    found = inner_products(pairs + crossed, terms, fused)
    rest = found[len(pairs) :]
    return found[place], rest[: len(crossed)].reshape(len(vectors), size), rest[len(crossed) :]


def compensated(columns: Array, vector: Array) -> Array:
    """`columns @ vector` with more digits, for when nearly all of them cancel.

    The leading parts lie on grids so coarse that their products sum without rounding.
    """
    bits = (np.finfo(vector.dtype).nmant - len(vector).bit_length()) // 2
    both = jnp.concatenate([columns, vector[None, :]])
    unit = jnp.ldexp(
        jnp.ones((), both.dtype), jnp.frexp(jnp.abs(both).max(1, keepdims=True))[1] - bits
    )
    leading = jnp.round(both / unit) * unit
    exact = matmul(leading[:-1], leading[-1])
    return exact + (
        matmul(leading[:-1], vector - leading[-1]) + matmul(columns - leading[:-1], vector)
    )


def gram(columns: Array, weight: Array | None = None) -> Array:
    """Σ weight · column_j · column_k over rows, for `columns` of shape (p, n)."""
    return products(columns, weight, [], [], fused=True)[0]


def inverse_root(matrix: Array, floor: Any = 0.0) -> tuple[Array, Array]:
    """An upper triangle F with Fᵀ·matrix·F = diag(±1), and the signed pivots.

    F·Fᵀ is the inverse of a positive definite matrix, and positive definite for any other.
    Column j is coordinate j less what the earlier ones explain. Where its pivot is no larger
    than `floor`, it is left unscaled and takes no part in explaining later ones.
    """
    size = len(matrix)
    floor = jnp.broadcast_to(floor, (size,))

    def by_elimination(_: Any) -> tuple[Array, Array]:
        eliminate = _eliminate_panels if size > 2 * PANEL_WIDTH else _eliminate_columns
        triangle, pivots = eliminate(matrix, floor)
        length = jnp.sqrt(jnp.where(jnp.abs(pivots) > floor, jnp.abs(pivots), 1))
        return triangle / length[None, :], pivots

    if size == 0:
        return matrix, floor
    if size < LAPACK_SIZE:
        return by_elimination(None)
    root, pivots = _by_cholesky(matrix)
    return when(~jnp.all(pivots > floor), by_elimination, (root, pivots))


def _eliminate_columns(matrix: Array, floor: Array) -> tuple[Array, Array]:
    """A unit upper triangle T for which Tᵀ·matrix·T is diagonal, and that diagonal."""
    size = len(matrix)
    later = np.triu(np.ones((size, size), bool), 1)

    def eliminate(k: Array, both: Array) -> Array:
        row, pivot = both[k], both[k, k]
        usable = jnp.asarray(later)[k] & (jnp.abs(pivot) > floor[k])
        return both - both[:, k][:, None] * jnp.where(usable, row / pivot, 0)[None, :]

    both = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)])
    both = jax.lax.fori_loop(0, size - 1, eliminate, both)
    return both[size:], diagonal(both[:size])


def _eliminate_panels(matrix: Array, floor: Array) -> tuple[Array, Array]:
    """`_eliminate_columns` as a right-looking blocked LDLᵀ factorisation."""
    size, padding = len(matrix), -len(matrix) % PANEL_WIDTH
    floor, padded_size = jnp.pad(floor, (0, padding)), size + padding

    def eliminate(index: Array, both: Array) -> Array:
        begin = index * PANEL_WIDTH
        take = partial(jax.lax.dynamic_slice_in_dim, start_index=begin, slice_size=PANEL_WIDTH)
        panel = take(both, axis=1)
        triangle, pivots = _eliminate_columns(take(panel), take(floor))
        panel = matmul(panel, triangle)
        is_later = jnp.arange(padded_size) >= begin + PANEL_WIDTH
        is_usable = is_later[:, None] & (jnp.abs(pivots) > take(floor))[None, :]
        multipliers = jnp.where(is_usable, panel[:padded_size] / pivots[None, :], 0)
        panel = jax.lax.dynamic_update_slice_in_dim(panel, jnp.diag(pivots), begin, axis=0)
        both -= matmul(panel, multipliers.T)
        return jax.lax.dynamic_update_slice_in_dim(both, panel, begin, axis=1)

    identity = jnp.eye(padded_size, dtype=matrix.dtype)
    both = jnp.concatenate([jnp.pad(matrix, (0, padding)), identity])
    both = jax.lax.fori_loop(0, padded_size // PANEL_WIDTH, eliminate, both)
    return both[padded_size : padded_size + size, :size], diagonal(both[:size, :size])


@one_at_a_time
def _by_cholesky(matrix: Array) -> tuple[Array, Array]:
    lower, identity = jnp.linalg.cholesky(matrix), jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True).T, diagonal(lower) ** 2


def diagonal(matrix: Array) -> Array:
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def restricted(matrix: Array, free: Array) -> Array:
    """The matrix with the rows and columns that are not free replaced by the identity's."""
    return jnp.where(free[:, None] & free[None, :], matrix, np.eye(len(free), dtype=matrix.dtype))


def solving_root(matrix: Array, free: Any = None) -> tuple[Array, Array]:
    """`inverse_root` on the free coordinates, with a zero column for each that is lost to rounding.

    Its second result is the sign of each pivot: 0 where lost, 1 where not free.
    """
    matrix = matrix if free is None else restricted(matrix, jnp.asarray(free))
    floor = LOST * epsilon(matrix) * jnp.abs(diagonal(matrix))
    root, pivots = inverse_root(matrix, floor)
    signs = jnp.where(jnp.abs(pivots) > floor, jnp.sign(pivots), 0)
    kept = signs != 0 if free is None else (signs != 0) & free
    return jnp.where(kept[None, :], root, 0), signs


def solve(root: Array, vector: Array) -> Array:
    return times(root, times(root.T, vector))


def solve_once(matrix: Array, vector: Array, free: Any, unrolled: bool) -> tuple[Array, Array]:
    """`solve` with `solving_root`, and whether no pivot was negative.

    Unrolled, it eliminates the vector along with a matrix that shrinks, and makes no root.
    """
    if not unrolled or not 0 < len(vector) <= FEW_COLUMNS:
        root, signs = solving_root(matrix, free)
        return solve(root, vector), jnp.all(signs >= 0)
    if free is not None:
        matrix, vector = restricted(matrix, free), jnp.where(free, vector, 0)
    rest, eliminated = jnp.concatenate([matrix, vector[:, None]], axis=1), []
    for floor in LOST * epsilon(matrix) * jnp.abs(diagonal(matrix)):
        pivot = jnp.where(jnp.abs(rest[0, 0]) > floor, rest[0, 0], np.inf)
        row = rest[0, 1:] / (pivot := once(pivot))
        eliminated.append((row, pivot))
        rest = once(rest[1:, 1:] - rest[0, 1:-1][:, None] * row[None, :])
    found: list[Array] = []
    for row, pivot in reversed(eliminated):
        found.insert(0, once(row[-1] * jnp.sign(pivot) - sum(map(jnp.multiply, row, found))))
    return jnp.stack(found), reduce(jnp.minimum, [pivot for _, pivot in eliminated]) > 0


def inflation(matrix: Array, root: Array) -> Array:
    """The largest variance inflation factor: about the digits lost in solving, as a ratio."""
    return jnp.max(
        times(root**2, jnp.ones(len(root), root.dtype)) * jnp.abs(diagonal(matrix)), initial=1
    )
