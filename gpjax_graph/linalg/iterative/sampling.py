"""Seeded random signs, and averages that go on until they are accurate."""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.linalg import dense, host
from gpjax_graph.linalg.iterative.columns import WIDTH
from gpjax_graph.resources import progress
from gpjax_graph.typing import Array, Host, Key, Scalar

_MOST_BLOCKS = 10_000


class Stream(enum.IntEnum):
    FIELD, NOISE, TRACE = range(3)


class Signs(NamedTuple):
    """One word per row, with a bit per column; far less to move than the signs."""

    words: Int[Array, " n"]

    @classmethod
    def of(cls, stream: Stream, block: int | Scalar, rows: int) -> "Signs":
        def draw(block: Host) -> list[Host]:
            rng = np.random.default_rng([0x6A09E667, stream, int(block)])
            return [rng.integers(2**WIDTH, size=rows, dtype=np.int32)]

        return cls(host.call(draw, [(rows,)], 1.0 * block)[0].astype(np.int32))

    def __call__(self, numbers: Int[Array, "1 k"], rows: slice) -> Float[Array, "m k"]:
        return 1.0 - 2.0 * (self.words[rows, None] >> numbers & 1)


def signs(stream: Stream, block: int | Scalar, rows: int) -> Float[Array, "rows width"]:
    numbers = np.arange(WIDTH, dtype=np.int32)[None]
    return Signs.of(stream, block, rows)(numbers, slice(None))


class Normals(NamedTuple):
    key: Key

    def __call__(self, numbers: Int[Array, "1 k"], rows: slice) -> Float[Array, "m k"]:
        def column(number: Int[Array, ""]) -> Float[Array, " m"]:
            key = jax.random.fold_in(jax.random.fold_in(self.key, rows.start), number)
            return jax.random.normal(key, (rows.stop - rows.start,))

        return jax.vmap(column, out_axes=1)(numbers[0])


Noise: TypeAlias = Signs | Normals  # from column numbers and rows to white noise


def average(
    work: str,
    first: Array,
    block: Callable[[int | Scalar], Array],
    error: Callable[[Array], Scalar],
) -> Array:
    """The mean of ``first`` and of blocks 1, 2, ..., until it is within its tolerance.

    ``error(mean)`` is that of one draw, as a multiple of the tolerance. The last block
    may count only in part, which keeps the result continuous in the parameters.
    """

    def needed(mean: Array, blocks: Scalar) -> Array:
        shortfall = error(mean) ** 2 / WIDTH / 0.9 - blocks
        return dense.namespace(shortfall).clip(10 * shortfall, 0, 1)

    def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mean, blocks, share = state
        bar.update(WIDTH)
        mean = mean + share / (blocks + share) * (block(blocks) - mean)
        return mean, blocks + 1, (share == 1) * needed(mean, blocks + 1)

    with progress(work, 2, unit=" draws", initial=WIDTH) as bar:
        state = first, np.ones(()), needed(first, 1.0)
        return dense.repeat(add, state, lambda state: state[2] > 0, _MOST_BLOCKS)[0]
