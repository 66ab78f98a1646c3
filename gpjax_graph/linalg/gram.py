"""R diag(w) Rᵀ for one R and many w, through the host's symmetric BLAS."""

import threading

import numpy as np
from jaxtyping import Float
from scipy.linalg import blas, lapack

from gpjax_graph.resources import memory_budget
from gpjax_graph.typing import Host

_MOST_BLOCKS = 72
_MOST_BYTES = 1e9


class WeightedGram:
    """The weights that a fit visits, and their slopes, span a few dozen directions.

    Each new direction's matrix is computed once and stored, after which a step no
    longer depends on the number of weights. Triangles are lower, in Fortran order.
    """

    def __init__(self, rows: Float[Host, "n m"]) -> None:
        self.size, weights = rows.shape
        self.columns = np.ascontiguousarray(rows.T)
        packed = self.size * (self.size + 1) // 2
        affordable = min(_MOST_BYTES, memory_budget() / 8) // (8 * packed)
        self.room = int(min(_MOST_BLOCKS, affordable))
        self.directions = np.empty((self.room, weights))
        self.blocks = np.empty((self.room, packed))
        self.used = 0
        self._lock = threading.Lock()

    def cover(
        self, weights: Float[Host, " m"], span: Float[Host, "k m"], tolerance: float
    ) -> bool:
        """Store blocks until they span these vectors; False if that would not pay."""
        vectors = np.vstack([weights, span])
        if not (0 < len(span) < self.room // 2 and np.isfinite(vectors).all()):
            return False
        if self.used + len(vectors) > self.room:
            self.used = 0
        for vector in vectors:
            known, rest = self.directions[: self.used], vector
            # einsum, because NumPy's BLAS threads would fight SciPy's.
            for _ in range(2):
                rest = rest - np.einsum("km,k", known, np.einsum("km,m", known, rest))
            if np.abs(rest).max() > max(tolerance, 4e-15 * np.abs(vector).max()):
                rest = rest / np.abs(rest).max()
                self.directions[self.used] = rest = rest / np.sqrt(np.sum(rest**2))
                self.blocks[self.used] = lapack.dtrttp(
                    self.lower(rest, False), uplo="L"
                )[0]
                self.used += 1
        return True

    def lower(self, weights: Float[Host, " m"], stored: bool) -> Float[Host, "n n"]:
        if stored:
            mix = np.einsum("km,m", self.directions[: self.used], weights)
            packed = blas.dgemv(1.0, self.blocks[: self.used].T, mix)
            return lapack.dtpttr(self.size, packed, uplo="L")[0]
        gram = np.zeros((self.size, self.size), order="F")
        gram[0, 0] = 0 * weights.sum()  # so that NaN weights show
        for sign in (1.0, -1.0):
            # Products of smaller terms would be subnormal, which is very slow.
            chosen = sign * weights > 1e-100 * np.abs(weights).max()
            if chosen.any():
                scaled = self.columns[chosen]
                scaled *= np.sqrt(sign * weights[chosen, None])
                gram = blas.dsyrk(sign, scaled.T, 1.0, gram, lower=1, overwrite_c=1)
        return gram

    def pull_back(self, slope: Float[Host, "n n"], stored: bool) -> Float[Host, " m"]:
        """The transpose of ``lower``; if ``stored``, only along those directions."""
        if stored:
            packed = lapack.dtrttp(slope, uplo="L")[0]
            along = blas.dgemv(1.0, self.blocks[: self.used].T, packed, trans=1)
            return np.einsum("km,k", self.directions[: self.used], along)
        mapped = blas.dtrmm(1.0, slope, self.columns.T, lower=1)
        return np.einsum("nm,mn->m", mapped, self.columns)

    def matrix(
        self, weights: Float[Host, " m"], span: Float[Host, "k m"]
    ) -> Float[Host, "n n"]:
        """The whole matrix; ``span`` starts with the current weights."""
        with self._lock:
            tolerance = 1e-14 * np.abs(weights).max()
            lower = self.lower(
                weights, bool(tolerance) and self.cover(weights, span[:1], tolerance)
            )
        return _folded(lower)

    def correlate(
        self, slope: Float[Host, "n n"], span: Float[Host, "k m"]
    ) -> Float[Host, " m"]:
        """The transpose of ``matrix``, right along the rows of ``span``."""
        folded = _folded(slope)
        with self._lock:
            stored = self.cover(span[0], span, 1e-13 * np.abs(span[0]).max())
            return self.pull_back(folded.T, stored)


def _folded(matrix: Float[Host, "n n"]) -> Float[Host, "n n"]:
    """The matrix plus its transpose, counting the diagonal once."""
    folded = np.add(matrix, matrix.T, order="C")
    folded[np.diag_indices(len(matrix))] /= 2
    return folded
