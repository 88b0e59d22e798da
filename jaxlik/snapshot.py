"""A fit copies small inputs, and refers to large ones: this tells whether those have changed."""

import math
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.inputs import elementwise, unwrapped
from jaxlik.rows import CORES, on_all_cores
from jaxlik.status import InputError

COPIED_BYTES = 1 << 18
PARALLEL_BYTES = 1 << 22  # below this, a thread costs more than it saves
TASK_BYTES = 1 << 24  # bounds the copy that a strided array needs
WORD_BYTES = 8
LINE_WORDS = 4096  # about as many words go into each checksum
TILE_LINES = 24  # read twice in a row, so they must fit a core's cache


class Fingerprint(NamedTuple):
    checksums: bytes
    is_finite: bool  # which the same pass shows


@cache
def _get_word_weights(count: int) -> np.ndarray:
    """Odd, so that a change of any one word changes the weighted sum modulo 2**64."""
    return np.random.default_rng(0).integers(0, 2**64, count, np.uint64) | np.uint64(1)


@cache
def _get_line_weights(dtype: np.dtype) -> np.ndarray:
    """Their sum is below 1, so a weighted sum of finite values is finite."""
    return (np.random.default_rng(0).uniform(0.5, 1, TILE_LINES) / TILE_LINES).astype(dtype)


def _hash_lines(lines: np.ndarray) -> bytes:
    words = lines.view(np.uint64)
    return np.einsum("ij,j->i", words, _get_word_weights(words.shape[1])).tobytes()


def _fingerprint_tile(tile: np.ndarray) -> Fingerprint:
    """Two checksums with random weights, so that both depend on the order of the values.

    The sum of the words as integers is exact, but drops the carries from their highest bits, so
    two changes of sign cancel in it. A floating-point sum across the lines shows those.
    """
    word_checksums = _hash_lines(tile)  # first, since its arithmetic hides the wait for the memory
    weights = _get_line_weights(np.result_type(tile.dtype, np.float32))[: len(tile)]
    sums = np.einsum("i,ij->j", weights, tile)
    is_finite = bool(np.isfinite(sums).all())
    if not is_finite:
        sums = np.einsum("i,ij->j", weights, np.where(np.isfinite(tile), tile, np.signbit(tile)))
    return Fingerprint(word_checksums + _hash_lines(sums[None]), is_finite)


def _fingerprint_values(values: np.ndarray, line_length: int) -> Fingerprint:
    line_count, remainder = divmod(len(values), line_length)
    lines = values[: line_count * line_length].reshape(line_count, line_length)
    tiles = [lines[start : start + TILE_LINES] for start in range(0, line_count, TILE_LINES)]
    if remainder:
        tiles.append(np.zeros((1, line_length), values.dtype))
        tiles[-1][0, :remainder] = values[-remainder:]
    with np.errstate(all="ignore"):
        return _join_fingerprints([_fingerprint_tile(tile) for tile in tiles])


def _join_fingerprints(parts: list[Fingerprint]) -> Fingerprint:
    return Fingerprint(b"".join(p.checksums for p in parts), all(p.is_finite for p in parts))


def compute_fingerprint(array: np.ndarray) -> Fingerprint:
    """From one read of the memory. It is comparable only within one process, for one array."""
    array = array.T if array.flags.f_contiguous else array
    # A line holds whole rows, so that no floating-point sum mixes columns of different scales.
    width = array.shape[-1] if array.shape[-1] <= LINE_WORDS else 1
    period = math.lcm(width, max(2, WORD_BYTES // array.itemsize))
    line_length = period * -(-LINE_WORDS * WORD_BYTES // (period * array.itemsize))
    is_parallel = array.nbytes > PARALLEL_BYTES
    if array.ndim == 2 and array[0].nbytes > COPIED_BYTES:  # long columns, each on its own
        sources = list(array)
    else:
        sources = [array.reshape(-1) if array.flags.c_contiguous else array]
    task_count = max(CORES, array.nbytes // TASK_BYTES) if is_parallel else 1
    piece_count = min(len(sources[0]), -(-task_count // len(sources)))
    pieces = [piece for source in sources for piece in np.array_split(source, piece_count)]

    def fingerprint_piece(piece: np.ndarray) -> Fingerprint:
        return _fingerprint_values(piece.ravel(), line_length)

    return _join_fingerprints([*(on_all_cores if is_parallel else map)(fingerprint_piece, pieces)])


class Snapshot:
    def __init__(self) -> None:
        # The checksums are None for an array that had changed before it was copied or pickled.
        self.large: list[tuple[np.ndarray, bytes | None]] = []
        self.all_finite = True

    def keep(self, tree: Any) -> Any:
        """The arrays, safe to hold on to."""
        return jax.tree.map(self._keep, tree)

    def _keep(self, leaf: Any) -> Any:
        array = unwrapped(leaf)
        if not isinstance(array, np.ndarray):
            return leaf
        if array.size and not any(array.strides):  # one value, repeated
            self.all_finite &= bool(np.isfinite(array.flat[0]))
            return elementwise(lambda a: np.broadcast_to(np.array(a.flat[0]), a.shape), leaf)
        if array.nbytes <= COPIED_BYTES:
            self.all_finite &= array is not leaf or bool(np.isfinite(array).all())
            return elementwise(np.array, leaf)
        checksums, is_finite = compute_fingerprint(array)
        self.large.append((array, checksums))
        self.all_finite &= array is not leaf or is_finite
        return leaf

    def check(self) -> None:
        if not all(_is_unchanged(array, checksums) for array, checksums in self.large):
            raise InputError(
                "The data have changed since the fit, which refers to large arrays and does not "
                "copy them. Fit again, or fit a copy of data that you mean to change."
            )

    def __getstate__(self) -> tuple[list[tuple[np.ndarray, bool]], bool]:
        """A copy may have another memory layout, so it computes its own checksums."""
        return [(array, _is_unchanged(array, old)) for array, old in self.large], self.all_finite

    def __setstate__(self, state: tuple[list[tuple[np.ndarray, bool]], bool]) -> None:
        arrays, self.all_finite = state
        self.large = [
            (array, compute_fingerprint(array).checksums if is_unchanged else None)
            for array, is_unchanged in arrays
        ]


def _is_unchanged(array: np.ndarray, checksums: bytes | None) -> bool:
    return compute_fingerprint(array).checksums == checksums
