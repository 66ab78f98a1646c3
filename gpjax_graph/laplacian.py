"""A checked Laplacian, shared by every kernel on the same matrix."""

import collections
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import TypeAlias, cast

import jax
import networkx as nx
import numpy as np
import scipy.sparse as sp
from jaxtyping import Int
from scipy.sparse.linalg import ArpackNoConvergence, eigsh

from gpjax_graph.graph import Graph, as_numbered_graph
from gpjax_graph.matrices import EPSILON, as_sparse, content_digest
from gpjax_graph.typing import Given, Host, Matrix, Sparse, T

NOT_FINITE = "The Laplacian has NaN or infinite entries. Check the edge weights."
NOT_SYMMETRIC = (
    "The Laplacian is not symmetric. Use an undirected graph, and the symmetric "
    "normalisation rather than the random-walk one."
)
NOT_SEMIDEFINITE = (
    "The Laplacian is not positive semi-definite: it has a negative eigenvalue. Check "
    "for negative weights or a flipped sign (L = D - A), and keep it in float64. If "
    "it is an adjacency matrix, pass Graph.from_adjacency(matrix)."
)
_IS_ADJACENCY = (
    "The Laplacian looks like an adjacency matrix: it has no negative entry and is "
    "not positive semi-definite. Pass Graph.from_adjacency(matrix), or L = D - A."
)


class Laplacian:
    """A symmetric positive semi-definite matrix, and the work derived from it.

    It is a static field of a kernel, so optimisers never see it. It holds only NumPy
    data, never a tracer. Equal matrices give the same object.
    """

    def __init__(self, matrix: Sparse, resolution: float, key: Hashable) -> None:
        self.matrix = matrix
        self.resolution = resolution
        self.size: int = matrix.shape[0]
        self.cache: dict[Hashable, object] = {}
        self._key = key
        self._lock = threading.RLock()

    def derived(
        self, make: Callable[..., T], *arguments: Hashable, **hints: object
    ) -> T:
        """``make(self, *arguments)``, computed once; ``hints`` only affect speed."""
        key = (make, *arguments)
        if (found := self.cache.get(key)) is None:
            with self._lock:
                if (found := self.cache.get(key)) is None:
                    found = self.cache[key] = make(self, *arguments, **hints)
        return cast(T, found)

    @functools.cached_property
    def checksum(self) -> int:
        """Identifies the matrix in saved files, whatever the last bits of rounding."""
        return int.from_bytes(content_digest(self.matrix, "<f4")[:4], "little")

    @functools.cached_property
    def components(self) -> Int[Host, " N"]:
        return sp.csgraph.connected_components(self.matrix, connection="strong")[1]

    @functools.cached_property
    def lower_bound(self) -> float:
        """Gershgorin's bound on the smallest eigenvalue; it may be negative."""
        return float(np.min(2 * self.matrix.diagonal() - abs(self.matrix).sum(axis=1)))

    @functools.cached_property
    def upper_bound(self) -> float:
        """The Collatz-Wielandt bound on the largest eigenvalue; 1 without edges."""
        magnitudes, vector = abs(self.matrix), np.ones(self.size)
        bound = 0.0
        for _ in range(8):
            image = magnitudes @ vector
            if not (bound := float(np.max(image / vector))):
                return 1.0
            vector = image / bound + 1e-30
        return bound

    @functools.cached_property
    def largest_eigenvalue(self) -> tuple[float, float]:
        """An interval that holds the largest eigenvalue."""
        if self.size < 50 or not self.matrix.nnz:
            value = np.linalg.eigvalsh(self.matrix[:50, :50].toarray())[-1]
            return float(value), float(value)
        tolerance = 1e-12 if self.size <= 5000 else 1e-4
        start = np.random.default_rng(0).standard_normal(self.size)
        search = functools.partial(eigsh, self.matrix, 1, tol=tolerance, v0=start)
        try:
            value = float(search(which="LA", maxiter=50 + self.size // 100)[0][0])
        except ArpackNoConvergence:
            # The top of the spectrum is crowded, as on a path. Inverting spreads it.
            above = 1.001 * search(which="LA", tol=1e-4)[0][0]
            value = float(search(sigma=above)[0][0])
        return value, min(value * (1 + 2 * tolerance), self.upper_bound)

    @property
    def round_off(self) -> float:
        """Relative to the norm, how far rounding can move an eigenvalue."""
        return self.resolution + 32 * EPSILON

    @functools.cached_property
    def is_attractive(self) -> bool:
        """Whether no entry off the diagonal is positive, as for any graph's."""
        return _is_attractive(self.matrix)

    @functools.cached_property
    def ignores_constants(self) -> bool:
        """Whether L 1 = 0, as for the unnormalised Laplacian."""
        sums = self.matrix @ np.ones(self.size)
        return bool(np.abs(sums).max() <= 32 * EPSILON * self.upper_bound)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Laplacian) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __deepcopy__(self, memo: object) -> "Laplacian":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        matrix = self.matrix
        return _restore, (matrix.data, matrix.indices, matrix.indptr, self.resolution)

    def __repr__(self) -> str:
        return f"Laplacian({self.size:,} vertices)"


_alive: weakref.WeakValueDictionary[Hashable, Laplacian] = weakref.WeakValueDictionary()
# Keeps a decomposition across calls of a model that builds its kernel afresh.
_recent: collections.deque[Laplacian] = collections.deque(maxlen=4)


def _shared(matrix: Sparse, resolution: float) -> Laplacian:
    key = (content_digest(matrix), resolution)
    laplacian = _alive.setdefault(key, Laplacian(matrix, resolution, key))
    if laplacian not in _recent:
        _recent.append(laplacian)
    return laplacian


def _restore(data: Host, indices: Host, indptr: Host, resolution: float) -> Laplacian:
    shape = (len(indptr) - 1,) * 2
    return _shared(sp.csr_array((data, indices, indptr), shape=shape), resolution)


def clear_cache() -> None:
    """Release every stored decomposition, and JAX's compiled code, which holds graphs.

    Whatever is needed again is remade, with the same results.
    """
    _recent.clear()
    for laplacian in list(_alive.values()):
        laplacian.cache.clear()
    jax.clear_caches()
    gc.collect()


LaplacianLike: TypeAlias = Laplacian | Graph | nx.Graph | Matrix


def as_laplacian(source: Given[LaplacianLike]) -> Laplacian:
    """Check a graph or matrix, as far as is possible without factorising it."""
    if isinstance(source, Laplacian):
        return source
    if isinstance(source, Graph | nx.Graph):
        matrix = as_numbered_graph(source).laplacian()
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return _shared(matrix, EPSILON)
    matrix, resolution = as_sparse(source, "Laplacian")
    if not np.isfinite(matrix.data).all():
        raise ValueError(NOT_FINITE)
    matrix = _symmetrised(matrix, resolution)
    _check_minors(matrix, resolution)
    return _shared(*_with_exact_null_space(matrix, resolution))


def normalised(source: Given[LaplacianLike]) -> Laplacian:
    """The normalised Laplacian of a graph, or a matrix scaled to a unit diagonal."""
    if isinstance(source, Graph | nx.Graph):
        return as_laplacian(as_numbered_graph(source).laplacian(normalised=True))
    if abs((known := as_laplacian(source)).matrix.diagonal().max() - 1) < 1e-12:
        return known
    degrees = known.matrix.diagonal()
    scale = sp.diags_array(np.where(degrees > 0, degrees, np.inf) ** -0.5)
    return as_laplacian(scale @ known.matrix @ scale)


def _symmetrised(matrix: Sparse, resolution: float) -> Sparse:
    difference = matrix - matrix.T
    if not difference.nnz:
        return matrix
    if abs(difference).max() > max(8 * resolution, 1e-9) * abs(matrix).max():
        raise ValueError(NOT_SYMMETRIC)
    return as_sparse((matrix + matrix.T) / 2, "Laplacian")[0]


def _check_minors(matrix: Sparse, resolution: float) -> None:
    """Cheap necessary conditions; the factorisations check the rest."""
    entries, diagonal = matrix.tocoo(), matrix.diagonal()
    slack = max(8 * resolution, 1e-12) * np.abs(matrix.data).max(initial=0)
    root = np.sqrt(np.maximum(diagonal, 0) + slack)
    if (
        (diagonal < -slack).any()
        or (np.abs(entries.data) > root[entries.row] * root[entries.col]).any()
        or matrix.sum() < -slack * matrix.nnz
    ):
        raise ValueError(_IS_ADJACENCY if matrix.min() >= 0 else NOT_SEMIDEFINITE)


def _is_attractive(matrix: Sparse) -> bool:
    return bool((matrix.data > 0).sum() == (matrix.diagonal() > 0).sum())


def _with_exact_null_space(matrix: Sparse, resolution: float) -> tuple[Sparse, float]:
    """Restore the zero row sums of a Laplacian that was stored in low precision."""
    if resolution == EPSILON:
        return matrix, resolution
    sums, diagonal = matrix.sum(axis=1), matrix.diagonal()
    slack = resolution * np.sqrt(np.diff(matrix.indptr)) * diagonal
    if _is_attractive(matrix) and (np.abs(sums) <= slack).all():
        return as_sparse(matrix - sp.diags_array(sums), "Laplacian")[0], EPSILON
    return matrix, resolution
