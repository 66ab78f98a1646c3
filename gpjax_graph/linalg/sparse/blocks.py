"""Blocks of a sparse matrix's inverse, from its multifrontal factorisation."""

import collections
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from gpjax_graph.linalg import threads
from gpjax_graph.linalg.sparse.factor import SparseFactor
from gpjax_graph.linalg.sparse.fronts import Fronts
from gpjax_graph.resources import memory_budget
from gpjax_graph.typing import Host

# Whole columns cost about this many times less per vertex of the graph than paths do
# per vertex asked for.
_PATH_COST = 600
_MOST_KEPT = 6e8

# From a shift, and its factor if there is one already.
Solver = Callable[[complex, SparseFactor | None], Host]
# Per front: the columns that reach it, and their rows there.
_Solved = dict[int, tuple[slice, Host]]


class InverseBlocks:
    """Blocks of (A + zI)⁻¹ as Wᵀ D⁻¹ W, with W = L⁻¹ E for unit vectors E.

    A unit vector's forward solve only touches its path to the root, so the cost follows
    the vertices asked for. D⁻¹ W is kept for the last square block, usually the
    observed vertices, so that predictions need not invert the dense root again.
    """

    def __init__(self, fronts: Fronts, diagonal: Host) -> None:
        self.fronts, self._diagonal = fronts, diagonal[:, None, None]
        self._kept: tuple[Host, dict[complex, _Solved]] = np.empty(0), {}
        self._factors: dict[complex, SparseFactor] = {}
        self.room = 0.0  # bytes in which whole factors may be kept

    def factorise(self, shift: complex | float, roots: bool = True) -> SparseFactor:
        if factor := self._factors.get(shift):
            return factor
        whole = roots or self.room > 0
        factor = SparseFactor(self.fronts, self._diagonal + shift, roots=whole)
        if whole and self.room > 0:
            self.room -= sum(panel.nbytes for panel in factor.panels)
            self._factors[shift] = factor
        return factor

    def solver(self, rows: Int[Host, " n"], columns: Int[Host, " m"]) -> Solver:
        size = len(self._diagonal)
        few, many = sorted([len(rows), len(columns)])
        by_paths = few * size > _PATH_COST * many and 4 * many < size
        method = self._by_paths if by_paths else self._by_columns
        kept = [by_paths and np.array_equal(v, self._kept[0]) for v in (rows, columns)]
        if kept[0] or (len(rows) <= len(columns) and not kept[1]):
            return method(rows, columns)
        solve = method(columns, rows)
        return lambda shift, factor: solve(shift, factor).T

    def _by_columns(self, rows: Int[Host, " n"], columns: Int[Host, " m"]) -> Solver:
        vertices = np.arange(len(self._diagonal))[:, None, None]
        chunks = np.array_split(rows, -(-len(rows) * len(vertices) // 2**22))

        def solve(shift: complex, factor: SparseFactor | None) -> Host:
            factor = factor or self.factorise(shift)
            return np.vstack(
                [factor.solve(vertices == c)[columns, 0].T for c in chunks]
            )

        return solve

    def _by_paths(self, rows: Int[Host, " n"], columns: Int[Host, " m"]) -> Solver:
        if square := np.array_equal(rows, columns):
            self._kept = rows, {}
        known, kept = self._kept
        kept = kept if np.array_equal(rows, known) else {}
        left = _Paths(self.fronts, rows)
        right = left if square else _Paths(self.fronts, columns)
        room = min(_MOST_KEPT, memory_budget() / 8)

        @threads.one_thread()
        def solve(shift: complex, factor: SparseFactor | None) -> Host:
            factor = factor or self.factorise(shift, roots=shift not in kept)
            solved = right.solve(factor)
            if (divided := kept.get(shift)) is None:
                divided = left.divide(factor, solved if square else left.solve(factor))
                size = sum(part.nbytes for _, part in divided.values())
                if square and (len(kept) + 1) * size < room:
                    kept[shift] = divided
            result = np.zeros((len(rows), len(columns)), factor.dtype)
            for front in sorted(divided.keys() & solved.keys()):
                (down, a), (across, b) = divided[front], solved[front]
                result[down, across] += threads.product(a.T, b)
            return result[np.ix_(left.place, right.place)]

        return solve


class _Paths:
    """The fronts between some vertices and the root, and which vertices reach each."""

    def __init__(self, layout: Fronts, vertices: Int[Host, " n"]) -> None:
        # In this order, the vertices below any front are a contiguous range.
        order = np.argsort(layout.postorder[layout.front[vertices]], kind="stable")
        self.place, vertices = np.argsort(order), vertices[order]
        fronts, columns = layout.front[vertices], np.arange(len(vertices))
        starts = collections.defaultdict(list)
        for column, vertex in enumerate(vertices):
            starts[layout.front[vertex]].append((int(layout.slot[vertex]), column))
        low = np.full(len(layout.parent), len(vertices))
        high = np.zeros(len(layout.parent), np.int64)
        while len(fronts):
            np.minimum.at(low, fronts, columns)
            np.maximum.at(high, fronts, columns + 1)
            fronts = layout.parent[fronts]
            fronts, columns = fronts[fronts >= 0], columns[fronts >= 0]
        self.steps = []
        for b, batch in enumerate(layout.batches):
            for k in np.flatnonzero(high[batch.members]).tolist():
                front = int(batch.members[k])
                span = slice(int(low[front]), int(high[front]))
                above = np.array(
                    batch.in_parent.column[k, : layout.lengths[front]], int
                )
                parent = int(layout.parent[front])
                self.steps.append((front, span, b, k, starts[front], parent, above))

    def divide(self, factor: SparseFactor, solved: _Solved) -> _Solved:
        """D⁻¹ W."""
        divided = {}
        for front, span, b, k, *_ in self.steps:
            part = solved[front][1]
            divided[front] = (
                span,
                threads.product(factor.panels[b][k, : len(part)], part),
            )
        return divided

    def solve(self, factor: SparseFactor) -> _Solved:
        """W."""
        solved: _Solved = {}
        waiting = collections.defaultdict[int, list[tuple[Host, slice, Host]]](list)
        for front, span, b, k, starts, parent, above in self.steps:
            panel, low = factor.panels[b][k], span.start
            work = np.zeros((len(panel), span.stop - low), panel.dtype)
            p = panel.shape[1]
            for slot, column in starts:
                work[slot, column - low] = 1
            for at, child, update in waiting.pop(front, ()):
                work[at, child.start - low : child.stop - low] = update
            solved[front] = span, work[:p].copy()
            if parent >= 0:
                rest = slice(p, p + len(above))
                waiting[parent].append(
                    (above, span, work[rest] - threads.product(panel[rest], work[:p]))
                )
        return solved
