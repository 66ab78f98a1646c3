"""Sparse Cholesky through sparsax, the only module that touches it.

What sparsax assumes, and what follows here:

- It keeps every pattern's analysis for good and eight factors of each. We keep one
  factor, and empty its cache when a large pattern of ours is released.
- Its indices are 32-bit, which caps the size of a factor.
- Its JAX operations are unsafe inside a callback, so we use the NumPy entry points
  that its PyTensor frontend uses. They hold the GIL and so never run concurrently.
- It raises RuntimeError on a matrix that is not positive definite.
"""

import importlib.util
import weakref

import numpy as np
import scipy.sparse as sp
from jaxtyping import Float

from gpjax_graph.typing import Host, Sparse

MOST_ENTRIES = 2**31 - 1
# Below this a pattern is not worth emptying the cache for.
_LARGE_PATTERN = 100_000


def is_installed() -> bool:
    return importlib.util.find_spec("sparsax") is not None


class Pattern:
    """The upper triangle of a symmetric pattern; matrices are value vectors on it."""

    def __init__(self, structure: Sparse) -> None:
        import sparsax
        import sparsax_cpp

        sparsax.set_num_cache_size(1)
        self._sparsax, self._core = sparsax, sparsax_cpp
        self.size = structure.shape[0]
        self.marks = 1j * sp.triu(structure, format="csr").astype(bool)
        self.marks.sort_indices()
        rows, columns = self.marks.tocoo().coords
        self._where = rows.astype(np.int32), columns.astype(np.int32)
        self.diagonal = np.flatnonzero(rows == columns)
        if len(rows) > _LARGE_PATTERN:
            weakref.finalize(self, sparsax.clear_cache)

    def values_of(self, matrix: Sparse) -> Float[Host, " entries"]:
        # The imaginary marks keep the places where the matrix itself is zero.
        aligned = sp.triu(matrix, format="csr") + self.marks
        aligned.sort_indices()
        return aligned.data.real.copy()

    def logdet(self, values: Float[Host, " entries"]) -> float:
        return self._core.logdet_np(*self._where, values, self.size)

    def solve(
        self, values: Float[Host, " entries"], rhs: Float[Host, "N k"]
    ) -> Float[Host, "N k"]:
        return self._apply(values, rhs, self._sparsax.MODE_A)

    def colour(
        self, values: Float[Host, " entries"], noise: Float[Host, "N k"]
    ) -> Float[Host, "N k"]:
        """Turn white noise into draws whose covariance is the inverse matrix."""
        permuted = self._apply(values, noise, self._sparsax.MODE_LT)
        return self._apply(values, permuted, self._sparsax.MODE_PT)

    def _apply(self, values: Host, rhs: Host, mode: int) -> Host:
        return self._core.solve_np(
            *self._where, values, np.ascontiguousarray(rhs), mode
        )
