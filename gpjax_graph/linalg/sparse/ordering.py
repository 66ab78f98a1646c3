"""A fill-reducing elimination order, and the size of the factor that it gives.

This is minimum degree on a quotient graph (George and Liu, 1989), with many
independent pivots per round so that each round is a few array operations. The
pattern is held as cliques, which never take more room than at the start. So the
cost of a factorisation is known in seconds, even when it is far too large to do.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from jaxtyping import Bool, Int

from gpjax_graph.typing import Host, Sparse

_CANDIDATE_SHARE = 0.15
_SMALL_CORE = 48
_FLOPS_PER_MOVE = 60
_FRONT_OVERHEAD = 6  # in numbers moved
# With this many vertices left and this many entries among them already, the factor is
# out of reach, so the rest is counted as dense.
_HOPELESS_ENTRIES = 2e9
_HOPELESS_WIDTH = 50_000


class Elimination(NamedTuple):
    """Vertices are eliminated in groups called fronts, children before parents."""

    front: Int[Host, " N"]
    boundary: Sparse  # per front, the later vertices that its elimination couples
    rounds: Int[Host, " rounds"]  # where each run of independent fronts ends

    @property
    def pivots(self) -> Int[Host, " fronts"]:
        return np.bincount(self.front)

    @property
    def widths(self) -> Int[Host, " fronts"]:
        return self.pivots + np.diff(self.boundary.indptr)

    @property
    def parents(self) -> Int[Host, " fronts"]:
        """The first front that each one's boundary reaches; -1 for a root."""
        starts, parents = self.boundary.indptr, np.full(self.rounds[-1], -1)
        inner = np.diff(starts) > 0
        later = self.front[self.boundary.indices]
        parents[inner] = np.minimum.reduceat(later, starts[:-1][inner])
        return parents

    def runs(self) -> list[Int[Host, " count"]]:
        return np.split(np.arange(self.rounds[-1]), self.rounds[:-1])

    @property
    def flops(self) -> float:
        """Operations of one real Cholesky factorisation."""
        widths = self.widths.astype(float)
        return float(np.sum(widths**3 - (widths - self.pivots) ** 3) / 3)


def _edge_cliques(matrix: Sparse) -> Sparse:
    """One row per edge, and per vertex that has none, marking its vertices."""
    size = matrix.shape[0]
    edges = sp.triu(matrix, 1, format="coo")
    ends = np.column_stack(edges.coords).ravel()
    alone = np.flatnonzero(np.bincount(ends, minlength=size) == 0)
    indptr = np.r_[np.arange(0, len(ends), 2), len(ends) + np.arange(len(alone) + 1)]
    return _pattern(np.r_[ends, alone], indptr, size)


def _pattern(indices: Host, indptr: Host, columns: int) -> Sparse:
    parts = np.ones(len(indices), np.int32), indices.astype(np.int32, copy=False)
    return sp.csr_array((*parts, indptr.astype(np.int32)), (len(indptr) - 1, columns))


def eliminate(matrix: Sparse) -> Elimination:
    """Order the pattern of a symmetric matrix."""
    size, cliques = matrix.shape[0], _edge_cliques(matrix)
    rng = np.random.default_rng(0)
    alive, front = np.arange(size), np.empty(size, np.int64)
    members, lengths, rounds = [alive[:0]], [alive[:0]], [0]
    while len(alive):
        cliques, degree = _prune(cliques)
        sizes = np.diff(cliques.indptr)
        count = np.bincount(cliques.indices, minlength=len(alive))
        pivot_of = _independent_pivots(cliques, degree + rng.random(len(alive)), count)
        merged = np.flatnonzero(pivot_of >= 0)
        is_core = 3 * sizes[merged].max() >= 2 * len(alive) or len(alive) <= _SMALL_CORE
        filled = np.minimum(degree, len(alive)).sum()
        if is_core or (len(alive) > _HOPELESS_WIDTH and filled > _HOPELESS_ENTRIES):
            front[alive] = rounds[-1]
            lengths.append(np.zeros(1, int))
            rounds.append(rounds[-1] + 1)
            break
        ones = np.ones(len(merged), np.int32)
        shape = (pivot_of.max() + 1, len(sizes))
        unions = sp.csr_array((ones, (pivot_of[merged], merged)), shape) @ cliques
        # A vertex whose cliques all merged goes with the pivot, at no extra fill.
        inside = unions.data == count[unions.indices]
        owner = np.repeat(np.arange(shape[0]), np.diff(unions.indptr))
        front[alive[unions.indices[inside]]] = rounds[-1] + owner[inside]
        rounds.append(rounds[-1] + shape[0])
        outside = unions.indices[~inside]
        members.append(alive[outside])
        lengths.append(np.bincount(owner[~inside], minlength=shape[0]))

        survives = np.ones(len(alive), bool)
        survives[unions.indices[inside]] = False
        untouched = cliques.indices[np.repeat(pivot_of < 0, sizes)]
        sizes = np.r_[0, sizes[pivot_of < 0], lengths[-1][lengths[-1] > 0]]
        renumbered = (np.cumsum(survives, dtype=np.int32) - 1)[
            np.r_[untouched, outside]
        ]
        alive = alive[survives]
        cliques = _pattern(renumbered, np.cumsum(sizes), len(alive))
    indptr = np.r_[0, np.cumsum(np.concatenate(lengths))]
    boundary = _pattern(np.concatenate(members), indptr, size)
    return _amalgamated(Elimination(front, boundary, np.array(rounds[1:])))


def _independent_pivots(
    cliques: Sparse, key: Host, count: Int[Host, " vertices"]
) -> Int[Host, " cliques"]:
    """Number the low-degree vertices that lead all their cliques; -1 marks no pivot."""
    keys, sizes = key[cliques.indices], np.diff(cliques.indptr)
    rows = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    best = np.full(len(sizes), np.inf)
    np.minimum.at(best, rows, keys)
    leads = np.flatnonzero(keys == best[rows])
    leaders = cliques.indices[leads]
    chosen: Bool[Host, " vertices"] = np.bincount(leaders, minlength=len(key)) == count
    sample = key[:: len(key) // 1000 + 1]
    chosen &= key < np.floor(np.quantile(sample, _CANDIDATE_SHARE)) + 1
    pivot_of = np.full(len(sizes), -1)
    pivot_of[rows[leads]] = np.where(chosen, np.cumsum(chosen) - 1, -1)[leaders]
    return pivot_of


def _prune(cliques: Sparse) -> tuple[Sparse, Host]:
    """The cliques that no other covers, and an estimate of each vertex's degree.

    Overlaps are found only among vertices that have the same largest clique, which
    keeps the cost linear.
    """
    count, size = cliques.shape
    sizes, members = np.diff(cliques.indptr), cliques.indices
    rows = np.repeat(np.arange(count), sizes)
    largest = np.zeros(size, np.int64)
    np.maximum.at(largest, members, (sizes * np.int64(count) + np.arange(count))[rows])
    largest %= count
    pair = rows * count + largest[members]
    order = np.argsort(pair, kind="stable")
    runs = np.diff(np.flatnonzero(np.diff(pair[order], prepend=-1, append=-1)))
    beyond = np.empty(len(rows), np.int64)
    beyond[order] = sizes[rows] - np.repeat(runs, runs)
    own = largest[members] == rows
    keep = np.zeros(count, bool)
    keep[rows[own | (beyond > 0)]] = True
    degree = sizes[largest] + np.bincount(members, beyond * ~own, size)
    # Twins, which are in the same cliques, go together and cause each other no fill.
    marks = np.random.default_rng(0).random(count) * keep
    _, twin, twins = np.unique(
        np.bincount(members, marks[rows], size), return_inverse=True, return_counts=True
    )
    indptr = np.cumsum(np.r_[0, sizes[keep]])
    return _pattern(members[keep[rows]], indptr, size), degree - twins[twin]


def _amalgamated(order: Elimination) -> Elimination:
    """Merge fronts into their parents where arithmetic on zeros beats moving data."""
    pivots, widths, boundary = order.pivots, order.widths, order.boundary
    lengths, target, parent = widths - pivots, np.arange(len(pivots)), order.parents
    for fronts in reversed(order.runs()):
        fronts = fronts[lengths[fronts] > 0]
        fronts = fronts[np.lexsort((-lengths[fronts], target[parent[fronts]]))]
        into, p, b = target[parent[fronts]], pivots[fronts], lengths[fronts] * 1.0
        before = np.cumsum(p) - p
        width = widths[into] + before - before[np.searchsorted(into, into)] + 0.0
        moved = b**2 + _FRONT_OVERHEAD
        merge = (moved > 2 * p * width) & (
            _FLOPS_PER_MOVE * moved > p * (width**2 - moved)
        )
        target[fronts[merge]] = into[merge]
        np.add.at(widths, into[merge], p[merge])
    kept = target == np.arange(len(target))
    numbers = np.cumsum(kept)
    rounds = np.unique(numbers[order.rounds - 1])
    return Elimination(numbers[target[order.front]] - 1, boundary[kept], rounds)
