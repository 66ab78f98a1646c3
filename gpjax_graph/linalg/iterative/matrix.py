"""A sparse matrix as short rows of equal length, whose product XLA fuses."""

import functools
import operator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.typing import Array, Host, Sparse


def _sums(columns: Array, values: Array, x: Array) -> Float[Array, "n k"]:
    """Unrolled, since XLA makes a far slower loop of a sum along an axis."""
    rows = jax.lax.GatherDimensionNumbers((1,), (0,), (0,))
    terms = (
        jax.lax.slice_in_dim(values, j, j + 1, axis=1)
        * jax.lax.gather(
            x,
            jax.lax.slice_in_dim(columns, j, j + 1, axis=1),
            rows,
            (1, x.shape[1]),
            mode="promise_in_bounds",
        )
        for j in range(columns.shape[1])
    )
    return functools.reduce(operator.add, terms)


class Padded(NamedTuple):
    """Each row's first entries, then further pieces of the rows that have more.

    So a hub takes no more room than its edges.
    """

    columns: Int[Array, "n width"]
    values: Float[Array, "n width"]
    more_columns: Int[Array, "more width"]
    more_values: Float[Array, "more width"]
    owners: Int[Array, " more"]

    @classmethod
    def of(cls, matrix: Sparse) -> "Padded":
        counts, size = np.diff(matrix.indptr), matrix.shape[0]
        width = int(np.clip(np.ceil(1.1 * counts.mean()), 2, 16))
        width = int(counts.max()) if counts.max() <= 2 * width <= 16 else width
        extra = np.maximum(counts - 1, 0) // width
        places: Host = np.arange(matrix.nnz) - np.repeat(matrix.indptr[:-1], counts)
        firsts = np.repeat(np.arange(size), counts)
        laters = np.repeat(size + np.cumsum(extra) - extra - 1, counts)
        places += width * np.where(places < width, firsts, laters)
        columns = np.zeros((size + extra.sum(), width), np.int32)
        values = np.zeros(columns.shape)
        columns.ravel()[places], values.ravel()[places] = matrix.indices, matrix.data
        owners = np.repeat(np.arange(size, dtype=np.int32), extra)
        return cls(columns[:size], values[:size], columns[size:], values[size:], owners)

    def __matmul__(self, x: Float[Array, "m k"]) -> Float[Array, "n k"]:
        """For JAX arrays."""
        first, more = _sums(*self[:2], x), _sums(*self[2:4], x)
        if not len(more):
            return first
        return first.at[self.owners].add(
            more, indices_are_sorted=True, mode="promise_in_bounds"
        )
