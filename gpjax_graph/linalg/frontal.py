"""Entries of (A + zI)⁻¹ for a sparse symmetric A and real or complex z.

Cholesky libraries take no complex shift, SuperLU offers neither the diagonal of the
inverse nor sparse right-hand sides, and sparsax's selected inverse uses no BLAS.
This is a multifrontal block LDLᵀ (Duff and Reid, 1983) in which fronts of equal height
and size share one batched NumPy call. It does not pivot, which is safe for positive
semi-definite A when Re z >= 0.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from jaxtyping import Inexact, Int

from gpjax_graph.linalg.elimination import Elimination
from gpjax_graph.typing import Host, Sparse


class _Batch(NamedTuple):
    start: int  # in the flat buffer of all fronts
    fronts: int
    pivots: int
    width: int
    parent_rows: Int[Host, "count boundary"]  # buffer offset of each row in the parent
    parent_columns: Int[Host, "count boundary"]
    vertices: Int[Host, "count width"]  # N for padding

    def of(
        self, buffer: Inexact[Host, " buffer"]
    ) -> Inexact[Host, "count width width"]:
        stop = self.start + self.fronts * self.width**2
        return buffer[self.start : stop].reshape(self.fronts, self.width, self.width)

    def in_parents(self) -> Int[Host, "count boundary boundary"]:
        return self.parent_rows[:, :, None] + self.parent_columns[:, None, :]


def _padded(sizes: Int[Host, " fronts"]) -> Int[Host, " fronts"]:
    """Round up to three significant bits, so that few batch shapes remain."""
    step = 2 ** np.maximum(np.frexp(sizes)[1] - 3, 0)
    return np.where(sizes > 128, sizes, -(-sizes // step) * step)


def buffer_size(elimination: Elimination) -> float:
    """Numbers held by one factorisation."""
    boundary = elimination.widths - elimination.pivots
    return float(np.sum((_padded(elimination.pivots) + _padded(boundary)) ** 2.0))


class Frontal:
    """The index work for one pattern, done once; ``values`` is its upper triangle."""

    def __init__(self, matrix: Sparse, elimination: Elimination) -> None:
        size, counts = matrix.shape[0], elimination.pivots
        self.front = front = elimination.front
        position = np.empty(size, np.int64)
        position[np.argsort(front, kind="stable")] = np.arange(size)
        front_at = np.repeat(np.arange(len(counts)), counts)
        first = np.cumsum(counts) - counts
        self.slot = position - first[front]

        indptr = elimination.boundary.indptr
        lengths = np.diff(indptr)
        owner = np.repeat(np.arange(len(counts)), lengths)
        keys = np.sort(owner * size + position[elimination.boundary.indices])
        later = keys % size
        self.parent = parent = np.full(len(counts), -1)
        parent[lengths > 0] = front_at[later[indptr[:-1][lengths > 0]]]
        self.pivots = pivots = _padded(counts)
        self.widths = widths = pivots + _padded(lengths)

        def local(fronts: Host, positions: Host) -> Host:
            """Row of each position within the given front."""
            rank = np.searchsorted(keys, fronts * size + positions) - indptr[fronts]
            is_pivot = front_at[positions] == fronts
            return np.where(is_pivot, positions - first[fronts], pivots[fronts] + rank)

        self.indptr, self.in_parent = indptr, local(parent[owner], later)
        height = np.zeros(len(counts) + 1, np.int64)  # the extra one takes the roots
        for fronts in np.split(np.arange(len(counts)), elimination.rounds[:-1]):
            np.maximum.at(height, parent[fronts], height[fronts] + 1)
        shapes = np.column_stack([height[:-1], pivots, widths])
        order = np.lexsort(shapes.T[::-1])
        self.offset = offset = np.empty(len(counts), np.int64)
        offset[order] = np.cumsum(widths[order] ** 2) - widths[order] ** 2
        self.size = int(np.sum(widths**2))
        breaks = np.flatnonzero(np.diff(shapes[order], axis=0).any(axis=1)) + 1
        row_start = np.cumsum(widths) - widths
        vertex_of_row = np.full(np.sum(widths), size, np.int32)
        vertex_of_row[row_start[front] + self.slot] = np.arange(size)
        rows = row_start[owner] + pivots[owner] + np.arange(len(owner)) - indptr[owner]
        vertex_of_row[rows] = np.argsort(position)[later]
        self.batches = [
            self._batch(fronts, row_start, vertex_of_row)
            for fronts in np.split(order, breaks)
        ]
        self.rank = self._postorder(elimination.rounds)

        entries = sp.triu(matrix, format="coo")
        ends = position[entries.row], position[entries.col]
        rows, columns = np.maximum(*ends), np.minimum(*ends)
        home = front_at[columns]
        rows, columns, width = local(home, rows), columns - first[home], widths[home]
        self.entry_at = offset[home] + rows * width + columns
        # Pivot blocks are inverted whole, so they need both triangles.
        self._mirrored = np.flatnonzero((rows < pivots[home]) & (rows != columns))
        self._mirror_at = (offset[home] + columns * width + rows)[self._mirrored]
        self.values = entries.data
        self.diagonal_at = offset[front] + self.slot * (widths[front] + 1)
        spare = pivots - counts
        home = np.repeat(np.arange(len(counts)), spare)
        slot = pivots[home] - (np.cumsum(spare)[home] - np.arange(len(home)))
        self.padding_at = offset[home] + slot * (widths[home] + 1)

    def _batch(
        self, fronts: Int[Host, " count"], row_start: Host, vertex_of_row: Host
    ) -> _Batch:
        pivots, width = int(self.pivots[fronts[0]]), int(self.widths[fronts[0]])
        # Padded rows hold zeros, so they may point at any valid row of the parent.
        at = self.indptr[fronts, None] + np.arange(width - pivots)
        columns = self.in_parent[np.minimum(at, self.indptr[fronts + 1, None] - 1)]
        parent = self.parent[fronts, None]
        rows = self.offset[parent] + columns * self.widths[parent]
        start = int(self.offset[fronts[0]])
        vertices = vertex_of_row[row_start[fronts, None] + np.arange(width)]
        return _Batch(start, len(fronts), pivots, width, rows, columns, vertices)

    def _postorder(self, rounds: Int[Host, " rounds"]) -> Int[Host, " fronts"]:
        """A numbering in which every subtree is a contiguous range."""
        parent, count = self.parent, len(self.parent)
        runs = np.split(np.arange(count), rounds[:-1])
        below = np.ones(count + 1, np.int64)
        for fronts in runs:
            np.add.at(below, parent[fronts], below[fronts])
        siblings = np.argsort(parent, kind="stable")
        before = np.cumsum(below[siblings]) - below[siblings]
        eldest = np.searchsorted(parent[siblings], parent[siblings])
        start = np.zeros(count + 1, np.int64)
        start[siblings] = before - before[eldest]
        for fronts in reversed(runs):
            start[fronts] += start[parent[fronts]]
        return start[:-1] + below[:-1] - 1

    def factorise(
        self,
        shift: complex | float,
        buffer: Inexact[Host, " buffer"],
        roots: bool = True,
        check: bool = False,
    ) -> None:
        """Leave in each front its inverse pivot block and, below it, its multipliers.

        With ``check``, raises LinAlgError unless the matrix is positive definite.
        Without ``roots``, the last pivot block of each component is left undone.
        """
        buffer[:] = 0
        buffer[self.entry_at] = self.values
        buffer[self._mirror_at] = self.values[self._mirrored]
        buffer[self.diagonal_at] += shift
        buffer[self.padding_at] = 1
        for batch in self.batches:
            fronts, p = batch.of(buffer), batch.pivots
            if batch.width == p and not roots:
                continue
            if check:
                np.linalg.cholesky(fronts[:, :p, :p])
            _invert(fronts[:, :p, :p])
            if batch.width > p:
                update = _eliminate(fronts, p)
                np.add.at(buffer, batch.in_parents().ravel(), update.ravel())

    def inverse_diagonal(self, buffer: Inexact[Host, " buffer"]) -> Inexact[Host, " N"]:
        """Takahashi's recurrence, which overwrites the factorisation.

        Afterwards ``buffer[entry_at]`` is the inverse on the matrix's own pattern.
        """
        for batch in reversed(self.batches):
            if batch.width > batch.pivots:
                fronts, p = batch.of(buffer), batch.pivots
                fronts[:, p:, p:] = buffer.take(batch.in_parents())
                _substitute(fronts, p)
        return buffer[self.diagonal_at]

    def inverse_columns(
        self, buffer: Inexact[Host, " buffer"], columns: Int[Host, " k"]
    ) -> Inexact[Host, "N k"]:
        """Whole columns of the inverse, by forward and back substitution."""
        x = np.zeros((len(self.front) + 1, len(columns)), buffer.dtype)
        x[columns, np.arange(len(columns))] = 1
        reached = np.zeros(len(x), bool)
        reached[columns] = True
        for batch in self.batches:
            p, reached[-1] = batch.pivots, False
            if len(
                active := np.flatnonzero(reached[batch.vertices[:, :p]].any(axis=1))
            ):
                rows = batch.vertices[active]
                solved = batch.of(buffer)[active, :, :p] @ x[rows[:, :p]]
                x[rows[:, :p]] = solved[:, :p]
                np.subtract.at(x, rows[:, p:], solved[:, p:])
                reached[rows] = True
        for batch in reversed(self.batches):
            p, rows = batch.pivots, batch.vertices
            x[rows[:, :p]] -= batch.of(buffer)[:, p:, :p].mT @ x[rows[:, p:]]
        return x[:-1]


def _eliminate(
    fronts: Inexact[Host, "count m m"], p: int
) -> Inexact[Host, "count b b"]:
    """Store the multipliers and return the Schur complement; pivots are inverted."""
    coupling = fronts[:, p:, :p]
    multipliers = _product(coupling, fronts[:, :p, :p])
    update = _product(multipliers, coupling.mT, symmetric=True)
    coupling[:] = multipliers
    return np.subtract(fronts[:, p:, p:], update, out=update)


def _substitute(fronts: Inexact[Host, "count m m"], p: int) -> None:
    """Complete the inverse of each front, given its trailing block."""
    multipliers = fronts[:, p:, :p]
    across = _product(fronts[:, p:, p:], multipliers)
    fronts[:, :p, :p] += _product(multipliers.mT, across, symmetric=True)
    np.negative(across, out=multipliers)
    fronts[:, :p, p:] = multipliers.mT


def _invert(blocks: Inexact[Host, "count p p"]) -> None:
    """In place. Halving turns nearly all the work into matrix products."""
    size = blocks.shape[-1]
    if size == 1:
        np.reciprocal(blocks, out=blocks)
    elif size <= 48 and len(blocks) < 100:  # LAPACK pays a fixed cost per block
        inverse = np.linalg.inv(blocks)
        blocks[:] = (inverse + inverse.mT) / 2
    else:
        half = size // 2
        _invert(blocks[:, :half, :half])
        blocks[:, half:, half:] = _eliminate(blocks, half)
        _invert(blocks[:, half:, half:])
        _substitute(blocks, half)


def _product(left: Host, right: Host, symmetric: bool = False) -> Host:
    if left.shape[-1] == 1:
        return left * right
    size = left.shape[-2]
    if not symmetric or size < 400:
        return left @ right
    result = np.empty((len(left), size, size), left.dtype)
    edges = np.linspace(0, size, min(size // 200, 6) + 1).astype(int)
    for low, high in itertools.pairwise(edges):
        result[:, low:high, :high] = left[:, low:high] @ right[:, :, :high]
        result[:, :low, low:high] = result[:, low:high, :low].mT
    return result
