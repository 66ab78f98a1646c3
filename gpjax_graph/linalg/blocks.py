"""Blocks of a sparse matrix's inverse, from its multifrontal factorisation."""

import collections
from collections.abc import Callable

import numpy as np
from jaxtyping import Inexact, Int

from gpjax_graph.linalg.frontal import Frontal
from gpjax_graph.typing import Host

# Whole columns cost about this many times less per vertex of the graph than paths do
# per vertex asked for.
_PATH_COST = 600


def inverse_block(
    frontal: Frontal, rows: Int[Host, " n"], columns: Int[Host, " m"]
) -> Callable[[Host], Host]:
    """A function from a factorisation to the inverse at ``rows`` × ``columns``."""
    if len(rows) < len(columns):
        transposed = inverse_block(frontal, columns, rows)
        return lambda buffer: transposed(buffer).T
    size = len(frontal.front)
    if len(columns) * size > _PATH_COST * len(rows) and 4 * len(rows) < size:
        return _ByPaths(frontal, rows, columns)
    chunks = np.array_split(columns, -(-len(columns) * size // 2**22))
    return lambda buffer: np.hstack(
        [frontal.inverse_columns(buffer, chunk)[rows] for chunk in chunks]
    )


class _ByPaths:
    """The block as Wᵀ D⁻¹ W with W = L⁻¹ E.

    A unit vector's forward solve only touches its path to the root, so the cost
    follows the vertices asked for and not the size of the graph.
    """

    def __init__(
        self, frontal: Frontal, rows: Int[Host, " n"], columns: Int[Host, " m"]
    ) -> None:
        self.frontal, self.shape = frontal, (len(rows), len(columns))
        self.symmetric = np.array_equal(rows, columns)
        self.sides = [_Paths(frontal, rows)]
        if not self.symmetric:
            self.sides.append(_Paths(frontal, columns))

    def __call__(self, buffer: Inexact[Host, " buffer"]) -> Inexact[Host, "n m"]:
        left = self.sides[0].solve(buffer)
        right = left if self.symmetric else self.sides[1].solve(buffer)
        result = np.zeros(self.shape, buffer.dtype)
        for front in sorted(left.keys() & right.keys()):
            (rows, a, inverse), (columns, b, _) = left[front], right[front]
            result[rows, columns] += (inverse @ a).T @ b
        return result[np.ix_(self.sides[0].place, self.sides[-1].place)]


class _Paths:
    """The fronts between some vertices and the root, and which vertices reach each."""

    def __init__(self, frontal: Frontal, vertices: Int[Host, " n"]) -> None:
        order = np.argsort(frontal.rank[frontal.front[vertices]], kind="stable")
        self.place = np.argsort(order)
        vertices = vertices[order]
        low = np.full(len(frontal.parent), len(vertices))
        high = np.zeros(len(frontal.parent), np.int64)
        fronts, columns = frontal.front[vertices], np.arange(len(vertices))
        starts: dict[int, list[tuple[int, int]]] = {}
        slots = frontal.slot[vertices].tolist()
        for column, (front, slot) in enumerate(
            zip(fronts.tolist(), slots, strict=True)
        ):
            starts.setdefault(front, []).append((slot, column))
        while len(fronts):
            np.minimum.at(low, fronts, columns)
            np.maximum.at(high, fronts, columns + 1)
            fronts = frontal.parent[fronts]
            fronts, columns = fronts[fronts >= 0], columns[fronts >= 0]
        self.steps = [
            (
                front,
                slice(int(low[front]), int(high[front])),
                starts.get(front, ()),
                int(frontal.offset[front]),
                int(frontal.pivots[front]),
                int(frontal.widths[front]),
                int(frontal.parent[front]),
                frontal.in_parent[frontal.indptr[front] : frontal.indptr[front + 1]],
            )
            for front in np.flatnonzero(high).tolist()
        ]

    def solve(
        self, buffer: Inexact[Host, " buffer"]
    ) -> dict[int, tuple[slice, Host, Host]]:
        """Per front: the columns that reach it, their rows of W, and its D⁻¹."""
        solved, waiting = {}, collections.defaultdict(list)
        for front, span, starts, offset, p, width, parent, rows in self.steps:
            low = span.start
            work = np.zeros((width, span.stop - low), buffer.dtype)
            for slot, column in starts:
                work[slot, column - low] = 1
            for at, child, update in waiting.pop(front, ()):
                work[at, child.start - low : child.stop - low] = update
            factor = buffer[offset : offset + width * width].reshape(width, width)
            solved[front] = span, work[:p].copy(), factor[:p, :p]
            if parent >= 0:
                stop = p + len(rows)
                update = work[p:stop] - factor[p:stop, :p] @ work[:p]
                waiting[parent].append((rows, span, update))
        return solved
