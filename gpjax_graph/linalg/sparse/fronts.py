"""The index work of a multifrontal factorisation, done once per pattern.

A front is a small dense matrix: the vertices that it eliminates (its pivots), then the
later ones that they couple (its boundary). Fronts of equal height and padded size form
a batch, which one NumPy call handles. All of them lie in one flat workspace.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from gpjax_graph.linalg.sparse.ordering import Elimination
from gpjax_graph.typing import Host, Sparse

_BATCH_NUMBERS = 2**16  # keeps a batch's temporaries in the cache


class Places(NamedTuple):
    """Entries in the workspace, for any number ``b`` of unknowns per vertex."""

    row: Int[Host, "..."]  # where the row starts, with one unknown per vertex
    column: Int[Host, "..."]
    width: Int[Host, "..."]

    def at(self, b: int, i: int = 0, j: int = 0) -> Int[Host, "..."]:
        """Where unknown ``i`` of the row's vertex meets ``j`` of the column's."""
        if b == 1:
            return self.row + self.column
        return self.row * b**2 + (self.column + i * self.width) * b + j


class Batch(NamedTuple):
    members: Int[Host, " count"]
    start: int  # in the workspace
    pivots: int
    first: int  # the pivots of a batch have consecutive positions from here
    boundary: Int[Host, "count boundary"]  # positions
    in_parent: Places  # of each boundary vertex's diagonal entry

    @property
    def width(self) -> int:
        return self.pivots + self.boundary.shape[1]

    @property
    def positions(self) -> slice:
        return slice(self.first, self.first + len(self.members) * self.pivots)

    def of(self, workspace: Host, b: int) -> Host:
        size, start = self.width * b, self.start * b**2
        stop = start + len(self.members) * size**2
        return workspace[start:stop].reshape(-1, size, size)

    def in_parents(self, b: int, cells: int) -> Int[Host, "count rows columns"]:
        """Where the boundary block lies, if b numbers make ``cells`` items."""
        row, column, width = self.in_parent
        if b > 1:
            row = row[..., None] * b + width[..., None] * np.arange(b)
            row = cells * row.reshape(len(row), -1)
        if cells > 1:
            column = cells * column[..., None] + np.arange(cells)
        return row[:, :, None] + column.reshape(len(row), 1, -1)


def padded(sizes: Int[Host, " fronts"]) -> Int[Host, " fronts"]:
    """Round up, by less than half, so that few batch shapes remain."""
    step = 2 ** np.clip(np.frexp(sizes)[1] - 2, 0, 3)
    return np.where(sizes > 128, sizes, -(-sizes // step) * step)


def factor_numbers(order: Elimination) -> float:
    """Numbers held at once by one factorisation and its selected inverse."""
    pivots = padded(order.pivots)
    widths = pivots + padded(order.widths - order.pivots) + 0.0
    return float(np.sum(widths * (widths + pivots)) + 2 * widths.max() ** 2)


class Fronts:
    """The layout for a symmetric ``matrix``, whose off-diagonal entries it keeps.

    A vertex's ``position`` is its place among all pivots, padding included.
    """

    def __init__(self, matrix: Sparse, order: Elimination) -> None:
        self.front = front = order.front
        counts, indptr = order.pivots, order.boundary.indptr
        self.lengths = lengths = np.diff(indptr)
        self.parent = parent = order.parents
        pivots = padded(counts)
        widths = pivots + padded(lengths)

        # Sort the fronts into batches, which fixes every position and offset.
        height = np.zeros(len(counts) + 1, np.int64)  # the extra one takes the roots
        for fronts in order.runs():
            np.maximum.at(height, parent[fronts], height[fronts] + 1)
        base = int(widths.max()) + 1
        shape = (height[:-1] * base + pivots) * base + widths
        sequence = np.argsort(shape, kind="stable")
        first, offset = (_starts(part, sequence) for part in (pivots, widths**2))
        self.size, self.length = int(np.sum(widths**2)), int(pivots.sum())
        by_front = np.argsort(front, kind="stable")
        self.slot = np.empty(len(front), np.int64)
        self.slot[by_front] = _ranges(counts)
        self.position = position = first[front] + self.slot

        # Each boundary in order of position, as sorted keys that can be searched.
        owner = np.repeat(np.arange(len(counts)), lengths)
        keys = np.sort(owner * self.length + position[order.boundary.indices])
        later = keys - owner * self.length

        def local(fronts: Host, positions: Host) -> Host:
            """The row of each position within the given front."""
            rows = positions - first[fronts]
            outside = np.flatnonzero(rows >= pivots[fronts])
            fronts = fronts[outside]
            rank = np.searchsorted(keys, fronts * self.length + positions[outside])
            rows[outside] = pivots[fronts] + rank - indptr[fronts]
            return rows

        def places(fronts: Host, rows: Host, columns: Host) -> Places:
            width = widths[fronts]
            narrow = (part.astype(np.int32) for part in (columns, width))
            return Places(offset[fronts] + rows * width, *narrow)

        in_parent = local(parent[owner], later)
        self.batches: list[Batch] = []
        self._spare: list[Host] = []
        for members in _batches(sequence, shape, widths):
            lead = members[0]
            # Padded rows hold zeros, so they may point at any valid row.
            at = indptr[members, None] + np.arange(widths[lead] - pivots[lead])
            at = np.minimum(at, indptr[members + 1, None] - 1)
            above = places(parent[members, None], in_parent[at], in_parent[at])
            head = int(offset[lead]), int(pivots[lead]), int(first[lead])
            self.batches.append(Batch(members, *head, later[at], above))

        # An entry belongs to the front of whichever end is eliminated first. Pivot
        # blocks are inverted whole, so those get both triangles.
        entries = matrix.tocoo()
        row, column = entries.coords
        kept = (position[row] > position[column]) | (front[row] == front[column])
        kept &= row != column
        self.ends, self.values = (row[kept], column[kept]), entries.data[kept]
        home = front[column[kept]]
        rows = local(home, position[row[kept]])
        self.entries = places(home, rows, self.slot[column[kept]])
        self.diagonal = places(front, self.slot, self.slot)
        home = np.repeat(np.arange(len(counts)), pivots - counts)
        spare = counts[home] + _ranges(pivots - counts)
        self.padding = places(home, spare, spare)

    @contextlib.contextmanager
    def workspace(self, b: int, dtype: np.dtype) -> Iterator[Host]:
        """Reused, because fresh memory is slow to touch. Its contents are arbitrary."""
        size, memory = self.size * b**2 * dtype.itemsize, np.empty(0, "u1")
        with contextlib.suppress(IndexError):
            memory = self._spare.pop()
        if len(memory) < size:
            memory = np.empty(size, "u1")
        yield memory[:size].view(dtype)
        self._spare.append(memory)

    @functools.cached_property
    def postorder(self) -> Int[Host, " fronts"]:
        """A numbering of the fronts in which every subtree is a contiguous range."""
        parent, count = self.parent, len(self.parent)
        below = np.ones(count + 1, np.int64)
        for batch in self.batches:
            np.add.at(below, parent[batch.members], below[batch.members])
        siblings = np.argsort(parent, kind="stable")
        start = np.append(_starts(below[:-1], siblings), 0)
        start[:-1] -= start[siblings[np.searchsorted(parent[siblings], parent)]]
        for batch in reversed(self.batches):
            start[batch.members] += start[parent[batch.members]]
        return start[:-1] + below[:-1] - 1


def _starts(sizes: Int[Host, " n"], sequence: Int[Host, " n"]) -> Int[Host, " n"]:
    """Where each item starts when they are laid end to end in ``sequence``."""
    starts = np.empty(len(sizes), np.int64)
    starts[sequence] = np.cumsum(sizes[sequence]) - sizes[sequence]
    return starts


def _ranges(counts: Int[Host, " n"]) -> Int[Host, " total"]:
    """0..count-1 for each count, joined."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _batches(
    sequence: Int[Host, " n"], shape: Int[Host, " n"], widths: Int[Host, " n"]
) -> Iterator[Int[Host, " count"]]:
    for run in np.split(sequence, np.flatnonzero(np.diff(shape[sequence])) + 1):
        step = _BATCH_NUMBERS // int(widths[run[0]]) ** 2 + 1
        yield from (run[at : at + step] for at in range(0, len(run), step))
