"""Observations, held whole (`Block`) or read piece by piece on all cores (`Stream`)."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlik.control import compiled, fetched, inherit_settings, record, static
from jaxlik.progress import bar

SMALLEST_PADDING = 128
SMALL_ROWS = 512
STREAMED_ROWS = 32_768
BLOCK_BYTES = 4 << 20  # read per call: enough to hide the cost of the call
LONGER = 4  # times that, where there are many calls; each length takes a compilation
ACCELERATOR_BYTES = 256 << 20
TILE_BYTES = 256 << 10  # worked on at once: fits a core's cache with its temporaries
TILE_ROWS = 2048
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CALLS_IN_FLIGHT = 4 * CORES  # bounds the memory that results take


@record
class Block:
    """Rows on axis 0 of every leaf. A row is never removed: it is given a count of zero."""

    x: Any
    y: Any
    count: Any = None  # how often each row occurred; None for once
    extra: Any = None  # further values per row, by name
    tile: int | None = static(default=None)  # sums are taken over so many rows at a time

    def __len__(self) -> int:
        return jax.tree.leaves(self)[0].shape[0] if self.y is None else self.y.shape[0]

    @property
    def is_long(self) -> bool:
        """Whether working on the rows in blocks pays."""
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.x))
        is_wide = size >= 2 * BLOCK_BYTES
        return len(self) >= STREAMED_ROWS // (2 if is_wide else 1)

    def weigh(self, values: Any) -> Any:
        """Values per row, each times its row's count."""
        return values if self.count is None else values * self.count

    def counted(self) -> Any:
        return (
            len(self)
            if self.count is None
            else self.count.sum(dtype=None if self.count.dtype.kind == "f" else float)
        )

    def take(self, indices: Any) -> "Block":
        def rows_of(leaf: Any) -> Any:
            is_plain = type(leaf) is type(indices) is np.ndarray and leaf.flags.c_contiguous
            return leaf.take(indices, axis=0) if is_plain else leaf[indices]  # the first is faster

        return jax.tree.map(rows_of, self)

    def at_shares(self, shares: Any) -> Array:
        """The rows at these shares of the total count, so that a frequency equals repeated rows."""
        if self.count is None:
            return jnp.asarray((shares * len(self)).astype(int))
        cumulative = jnp.cumsum(self.count)
        return jnp.searchsorted(cumulative, jnp.floor(shares * cumulative[-1]), side="right")

    def thinned(self, size: int) -> "Block":
        """No more than `size` rows from all over the block."""
        if len(self) <= size:
            return self
        shares = (np.arange(size) + _jitter(size)) / size
        return replace(self.take(self.at_shares(shares)), count=None)

    def piece(self, begin: Array, size: int, first: Array, last: Array) -> "Block":
        """`size` rows, of which only those from `begin` on and within `first:last` count."""
        start = jnp.minimum(begin, len(self) - size)
        rows = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size), self)
        position = start + jnp.arange(size)
        own = (position >= jnp.maximum(begin, first)) & (position < last)
        return replace(rows, count=rows.weigh(own.astype(jax.tree.leaves(rows)[0].dtype)))

    def promoted(self, dtype: Any) -> "Block":
        return jax.tree.map(lambda leaf: leaf if leaf.dtype == dtype else leaf.astype(dtype), self)

    def padded(self, size: int | None = None) -> "Block":
        """NumPy rows extended to one of a few lengths, so that they share a compilation."""
        length = len(self)
        positions = np.arange(size or padded_length(length))
        rows = self.take(np.minimum(positions, length - 1))
        real = (positions < length).astype(self.y.dtype)
        return replace(rows, count=rows.weigh(real))


def padded_length(length: int) -> int:
    power = max(SMALLEST_PADDING, 1 << (length - 1).bit_length())
    return power * 3 // 4 if power > 1024 and length <= power * 3 // 4 else power


def spread(length: int, size: int) -> np.ndarray:
    """`size` rising row numbers, one from each equal stretch, in step with no period."""
    edges = np.arange(size + 1) * length // size
    return edges[:-1] + (_jitter(size) * np.diff(edges)).astype(int)


@cache
def _jitter(size: int) -> np.ndarray:
    return np.random.default_rng(0).random(size)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CORES, thread_name_prefix="jaxlik")


def on_all_cores(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, in order. XLA does not spread a loop over cores, and a running call frees the GIL."""
    waiting: deque[Future] = deque()
    work = inherit_settings(work)
    try:
        for item in items:
            waiting.append(_pool().submit(work, item))
            if len(waiting) > CALLS_IN_FLIGHT:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()


class Stream:
    """A large block of NumPy arrays, passed to compiled kernels in windows of one length.

    Its rows never enter a compiled function whole: there a `Stream` arrives as None.
    """

    def __init__(self, rows: Block, columns: int = 1, dtype: Any = None) -> None:
        """`columns` is how many values a kernel makes of each row."""
        self.rows, self.dtype = rows, dtype or jax.tree.leaves(rows)[0].dtype
        row_bytes = sum(leaf[:1].nbytes for leaf in jax.tree.leaves(rows))
        self.tile = tile_of(columns)
        self.window = min(_power_below(len(rows)), _power_below(BLOCK_BYTES // row_bytes))
        self.window = max(self.window, self.tile)
        if len(rows) >= 2 * LONGER * CORES * self.window:
            self.window *= LONGER
        if jax.default_backend() != "cpu":  # which has no cache to fit, and starves on little
            self.tile = self.window = min(
                _power_below(len(rows)), _power_below(ACCELERATOR_BYTES // row_bytes)
            )
        pieces = -(-len(rows) // (self.window * CORES)) * CORES
        self.edges = np.arange(pieces + 1) * len(rows) // pieces

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, size: int) -> Block:
        """Rows from all over the stream, none of which counts nowhere."""
        if self.rows.count is None:
            return self.take(spread(len(self), size))
        near = spread(len(self), min(len(self), 256 * size))  # not all, which could fill the memory
        kept = near[self.rows.count[near] != 0]
        kept = kept if len(kept) >= size else np.flatnonzero(self.rows.count)
        return self.take(kept[spread(len(kept), size)])

    def take(self, indices: Any) -> Block:
        return self.rows.take(indices).promoted(self.dtype)

    def map(self, work: Callable[[Block, int, int, int], Any]) -> Iterator[Any]:
        """`work(window, offset, first, last)` for each piece, in order.

        The window starts at row `offset`, and its rows `first:last` are the piece's own.
        """

        def one(piece: int) -> Any:
            begin, end = map(int, self.edges[piece : piece + 2])
            offset = min(begin, len(self) - self.window)
            window = self.take(slice(offset, offset + self.window))
            return work(window, offset, begin - offset, end - offset)

        with bar(len(self), "rows", None if len(self.edges) > 100 else False) as advance:
            for piece, found in enumerate(on_all_cores(one, range(len(self.edges) - 1))):
                advance(int(self.edges[piece + 1] - self.edges[piece]))
                yield found


jax.tree_util.register_pytree_node(Stream, lambda _: ((), None), lambda *_: None)  # type: ignore[arg-type,return-value]


def tile_of(columns: int) -> int:
    return min(TILE_ROWS, max(512, _power_below(TILE_BYTES // (8 * columns))))


def _power_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1


def total(kernel: Callable[..., Any], rows: Block | Stream, *args: Any) -> Any:
    """Sum over all rows: `kernel(block, *args)` returns a pytree of sums over one block.

    The kernel is compiled by identity, so it is a module's function, not a closure.
    """
    if isinstance(rows, Block) and rows.tile:
        return _tiled_total(kernel, rows.tile, rows, np.array([0, len(rows)]), args)
    if isinstance(rows, Block):
        return kernel(rows, *args)

    def piece(window: Block, _: int, first: int, last: int) -> Any:
        return fetched(_tiled_total(kernel, rows.tile, window, np.array([first, last]), args))

    return reduce(partial(jax.tree.map, np.add), rows.map(piece))


@partial(compiled, static_argnums=(0, 1))
def _tiled_total(
    kernel: Callable[..., Any], tile: int, window: Block, limits: Array, args: Any
) -> Any:
    first, last = limits

    @jax.jit  # traced once, for its shapes and for the loop
    def sums(index: Array) -> Any:
        return kernel(window.piece(index * tile, tile, first, last), *args)

    zeros = jax.tree.map(jnp.zeros_like, sums.eval_shape(first))
    return jax.lax.fori_loop(
        first // tile,
        (last + tile - 1) // tile,
        lambda index, so_far: jax.tree.map(jnp.add, so_far, sums(index)),
        zeros,
    )
