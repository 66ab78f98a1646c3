"""A multifrontal block LDLᵀ (Duff and Reid, 1983), real or complex, in batched NumPy.

Each vertex may carry b unknowns. The matrix is then A ⊗ J plus a b × b block per
vertex, where A is the pattern's off-diagonal part and J reverses the unknowns' order.
There is no pivoting between vertices, so every leading set of vertices must give a
well-conditioned matrix, as it does for A + zI with A semi-definite and Re z >= 0.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Inexact, Shaped

from gpjax_graph.linalg import threads
from gpjax_graph.linalg.sparse.fronts import Fronts
from gpjax_graph.typing import Host


class Selected(NamedTuple):
    """Part of the inverse: how the first unknown responds to itself and the last."""

    diagonal: Inexact[Host, " N"]
    across: Inexact[Host, " N"]
    product: Inexact[Host, " N"] | None  # diag(A Z), where diag(Z) is ``across``


class SparseFactor:
    """Immutable. ``logdet`` is that of the absolute determinant, for real values.

    Without ``roots``, the last pivot block of each component is left uninverted.
    """

    def __init__(
        self,
        fronts: Fronts,
        diagonal: Inexact[Host, "N b b"],
        scale: complex | float = 1.0,
        roots: bool = True,
    ) -> None:
        self.fronts, self.scale, self.dtype = fronts, scale, diagonal.dtype
        self.b = diagonal.shape[1]
        # Per batch, the inverse pivot blocks above the multipliers.
        self.panels: list[Inexact[Host, "count width pivots"]] = []
        with fronts.workspace(self.b, self.dtype) as work:
            self.logdet = self._factorise(work, diagonal, roots)

    @threads.one_thread()
    def _factorise(self, work: Host, diagonal: Host, roots: bool) -> float:
        fronts, b, values = self.fronts, self.b, self.scale * self.fronts.values
        work[:] = 0
        for i in range(b):
            work[fronts.entries.at(b, i, b - 1 - i)] = values
            work[fronts.padding.at(b, i, i)] = 1
            for j in range(b):
                work[fronts.diagonal.at(b, i, j)] = diagonal[:, i, j]
        cells, per_vertex = self._cells(work)
        logdets = []
        for batch in fronts.batches:
            front, p = batch.of(work, b), batch.pivots * b
            panel = front[:, :, :p].copy()
            self.panels.append(panel)
            if roots or batch.boundary.size:
                logdets.append(_invert(panel[:, :p], b))
            if batch.boundary.size:
                update = _eliminate(panel, front[:, p:, p:]).view(cells.dtype)
                at = batch.in_parents(b, per_vertex)
                np.add.at(cells, at.ravel(), update.ravel())
        return math.fsum(logdets)

    def count_negative(self) -> int:
        """The number of negative eigenvalues, by Sylvester's law of inertia."""
        pivots = (panel[:, : panel.shape[2]] for panel in self.panels)
        return sum(int(np.sum(np.linalg.eigvalsh(block) < 0)) for block in pivots)

    def _cells(self, work: Host) -> tuple[Host, int]:
        """Moving two reals as one complex number halves the index work."""
        if self.b == 2 and self.dtype == float:
            return work.view(complex), 1
        return work, self.b

    def selected_inverse(self, product: bool = False) -> Selected:
        """By Takahashi's recurrence, at less than the cost of factorising."""
        with self.fronts.workspace(self.b, self.dtype) as work:
            return self._selected_inverse(work, product)

    @threads.one_thread()
    def _selected_inverse(self, work: Host, product: bool) -> Selected:
        fronts, b = self.fronts, self.b
        cells, per_vertex = self._cells(work)
        for batch, panel in zip(fronts.batches[::-1], self.panels[::-1], strict=True):
            front, p = batch.of(work, b), batch.pivots * b
            front[:, :p, :p] = panel[:, :p]
            if batch.boundary.size:
                above = cells.take(batch.in_parents(b, per_vertex))
                front[:, p:, p:] = above.view(self.dtype)
                _substitute(front, panel[:, p:])
        diagonal, across = (work[fronts.diagonal.at(b, 0, j)] for j in (0, b - 1))
        if not product:
            return Selected(diagonal, across, None)
        row, column = fronts.ends
        down, up = (
            self.scale * fronts.values * work[fronts.entries.at(b, i, b - 1 - i)]
            for i in (b - 1, 0)
        )
        total = np.zeros(len(diagonal), self.dtype)
        np.add.at(total, column, down)
        np.add.at(total, row, up * (fronts.front[row] != fronts.front[column]))
        return Selected(diagonal, across, total)

    @threads.one_thread()
    def solve(self, rhs: Shaped[Host, "N given k"]) -> Inexact[Host, "N b k"]:
        """Unknowns beyond the ``given`` ones have a zero right-hand side."""
        x = self._spread(rhs)
        within = np.arange(x[0].size)
        for batch, panel in zip(self.fronts.batches, self.panels, strict=True):
            p = panel.shape[2]
            own = x[batch.positions].reshape(len(panel), p, -1)
            if batch.boundary.size:
                at = batch.boundary[..., None] * len(within) + within
                change = threads.product(panel[:, p:], own)
                np.subtract.at(x.reshape(-1), at.ravel(), change.ravel())
            own[:] = threads.product(panel[:, :p], own)
        return self._back(x)

    @threads.one_thread()
    def colour(self, white: Float[Host, "N 1 k"]) -> Float[Host, "N 1 k"]:
        """Turn white noise into draws whose covariance is the inverse."""
        x = self._spread(white)
        for batch, panel in zip(self.fronts.batches, self.panels, strict=True):
            own = x[batch.positions].reshape(len(panel), batch.pivots, -1)
            own[:] = np.linalg.cholesky(panel[:, : batch.pivots]) @ own
        return self._back(x)

    def _spread(self, rhs: Host) -> Host:
        x = np.zeros((self.fronts.length, self.b, rhs.shape[2]), self.dtype)
        x[self.fronts.position, : rhs.shape[1]] = rhs
        return x

    def _back(self, x: Host) -> Host:
        for batch, panel in zip(
            self.fronts.batches[::-1], self.panels[::-1], strict=True
        ):
            if batch.boundary.size:
                count, _, p = panel.shape
                known = x.take(batch.boundary, axis=0).reshape(count, -1, x.shape[2])
                own = x[batch.positions].reshape(count, p, -1)
                own -= threads.product(panel[:, p:].mT, known)
        return x.take(self.fronts.position, axis=0)


def _eliminate(
    panel: Inexact[Host, "count m p"], rest: Inexact[Host, "count r r"]
) -> Inexact[Host, "count r r"]:
    """Store the multipliers and return the Schur complement; pivots are inverted."""
    p = panel.shape[2]
    coupling = panel[:, p:]
    multipliers = threads.product(coupling, panel[:, :p])
    update = _symmetric_product(multipliers, coupling.mT)
    coupling[:] = multipliers
    return np.subtract(rest, update, out=update)


def _substitute(
    fronts: Inexact[Host, "count m m"], multipliers: Inexact[Host, "count r p"]
) -> None:
    """Complete the inverse of each front, given its two diagonal blocks."""
    p = multipliers.shape[2]
    across = threads.product(fronts[:, p:, p:], multipliers)
    fronts[:, :p, :p] += _symmetric_product(multipliers.mT, across)
    fronts[:, p:, :p] = np.negative(across, out=across)
    fronts[:, :p, p:] = across.mT


def _invert(blocks: Inexact[Host, "count p p"], b: int) -> float:
    """In place, never splitting a vertex; returns the sum of log |det|.

    Halving turns nearly all the work into matrix products.
    """
    count, size, _ = blocks.shape
    if size == 1:
        np.reciprocal(blocks, out=blocks)
        return -float(np.log(np.abs(blocks)).sum())
    if size == 2:
        first, off, last = (blocks[:, i, j] for i, j in [(0, 0), (1, 0), (1, 1)])
        det = first * last - off * off
        first[:], off[:], last[:] = last / det, -off / det, first / det
        blocks[:, 0, 1] = off
        return float(np.log(np.abs(det)).sum())
    if size == b or (size <= 32 and count < 100):  # LAPACK pays a fixed cost per block
        # Scaling keeps LAPACK from pivoting on a row that has a huge entry elsewhere.
        sizes = np.abs(blocks).max(axis=2, keepdims=True) if b > 1 else np.ones((1, 1))
        blocks /= (scales := np.sqrt(sizes * sizes.mT))
        logdet = np.linalg.slogdet(blocks)[1].sum() if blocks.dtype == float else 0
        inverse = np.linalg.inv(blocks)
        blocks[:] = (inverse + inverse.mT) / (2 * scales)
        return float(logdet + np.log(sizes).sum())
    half = size // (2 * b) * b
    logdet = _invert(blocks[:, :half, :half], b)
    blocks[:, half:, half:] = _eliminate(blocks[:, :, :half], blocks[:, half:, half:])
    logdet += _invert(blocks[:, half:, half:], b)
    _substitute(blocks, blocks[:, half:, :half])
    return logdet


def _symmetric_product(left: Host, right: Host) -> Host:
    size = left.shape[-2]
    if size < 400:
        return threads.product(left, right)
    result = np.empty((len(left), size, size), left.dtype)
    edges = np.linspace(0, size, min(size // 200, 6) + 1).astype(int)
    for low, high in itertools.pairwise(edges):
        result[:, low:high, :high] = threads.product(
            left[:, low:high], right[:, :, :high]
        )
        result[:, :low, low:high] = result[:, low:high, :low].mT
    return result
