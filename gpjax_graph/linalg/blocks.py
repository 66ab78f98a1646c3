"""Blocks of a sparse matrix's inverse, from its multifrontal factorisation."""

import collections
from collections.abc import Callable

import numpy as np
from jaxtyping import Inexact, Int

from gpjax_graph.linalg.frontal import Frontal
from gpjax_graph.resources import memory_budget
from gpjax_graph.typing import Host

# Whole columns cost about this many times less per vertex of the graph than paths do
# per vertex asked for.
_PATH_COST = 600
_MOST_KEPT = 6e8

Solver = Callable[[complex, Host], Host]
# Per front: the columns that reach it, and their rows there.
_Solved = dict[int, tuple[slice, Host]]


class InverseBlocks:
    """Blocks of (A + zI)⁻¹ as Wᵀ D⁻¹ W, with W = L⁻¹ E for unit vectors E.

    A unit vector's forward solve only touches its path to the root, so the cost follows
    the vertices asked for. D⁻¹ W is kept for the last square block, usually the
    observed vertices, so that predictions need not invert the dense root again.
    """

    def __init__(self, frontal: Frontal) -> None:
        self.frontal = frontal
        self._kept: tuple[Host, dict[complex, _Solved]] = np.empty(0), {}

    def solver(self, rows: Int[Host, " n"], columns: Int[Host, " m"]) -> Solver:
        """The block as a function of a shift and of a buffer to factorise into."""
        size = len(self.frontal.front)
        few, many = sorted([len(rows), len(columns)])
        by_paths = few * size > _PATH_COST * many and 4 * many < size
        method = self._by_paths if by_paths else self._by_columns
        kept = [by_paths and np.array_equal(v, self._kept[0]) for v in (rows, columns)]
        if kept[0] or (len(rows) <= len(columns) and not kept[1]):
            return method(rows, columns)
        solve = method(columns, rows)
        return lambda shift, buffer: solve(shift, buffer).T

    def _by_columns(self, rows: Int[Host, " n"], columns: Int[Host, " m"]) -> Solver:
        frontal = self.frontal
        chunks = np.array_split(rows, -(-len(rows) * len(frontal.front) // 2**22))

        def solve(shift: complex, buffer: Host) -> Host:
            frontal.factorise(shift, buffer)
            return np.vstack(
                [frontal.inverse_columns(buffer, c)[columns].T for c in chunks]
            )

        return solve

    def _by_paths(self, rows: Int[Host, " n"], columns: Int[Host, " m"]) -> Solver:
        square = np.array_equal(rows, columns)
        if square:
            self._kept = rows, {}
        kept = self._kept[1] if np.array_equal(rows, self._kept[0]) else {}
        left = _Paths(self.frontal, rows)
        right = left if square else _Paths(self.frontal, columns)

        def solve(shift: complex, buffer: Host) -> Host:
            self.frontal.factorise(shift, buffer, roots=shift not in kept)
            solved = right.solve(buffer)
            if (divided := kept.get(shift)) is None:
                divided = left.divide(buffer, solved if square else left.solve(buffer))
                size = sum(part.nbytes for _, part in divided.values())
                if square and (len(kept) + 1) * size < min(
                    _MOST_KEPT, memory_budget() / 8
                ):
                    kept[shift] = divided
            result = np.zeros((len(rows), len(columns)), buffer.dtype)
            for front in sorted(divided.keys() & solved.keys()):
                (down, a), (across, b) = divided[front], solved[front]
                result[down, across] += a.T @ b
            return result[np.ix_(left.place, right.place)]

        return solve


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

    def divide(self, buffer: Inexact[Host, " buffer"], solved: _Solved) -> _Solved:
        """D⁻¹ W."""
        divided = {}
        for front, span, _, offset, p, width, *_ in self.steps:
            inverse = buffer[offset : offset + p * width].reshape(p, width)[:, :p]
            divided[front] = span, inverse @ solved[front][1]
        return divided

    def solve(self, buffer: Inexact[Host, " buffer"]) -> _Solved:
        """W."""
        solved: _Solved = {}
        waiting: dict[int, list[tuple[Host, slice, Host]]] = collections.defaultdict(
            list
        )
        for front, span, starts, offset, p, width, parent, rows in self.steps:
            low = span.start
            work = np.zeros((width, span.stop - low), buffer.dtype)
            for slot, column in starts:
                work[slot, column - low] = 1
            for at, child, update in waiting.pop(front, ()):
                work[at, child.start - low : child.stop - low] = update
            factor = buffer[offset : offset + width * width].reshape(width, width)
            solved[front] = span, work[:p].copy()
            if parent >= 0:
                stop = p + len(rows)
                update = work[p:stop] - factor[p:stop, :p] @ work[:p]
                waiting[parent].append((rows, span, update))
        return solved
