"""Square matrices in the forms users hold them, as one canonical sparse form."""

import hashlib

import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp

from gpjax_graph.labels import unmasked
from gpjax_graph.typing import Array, Given, Sparse

EPSILON = float(np.finfo(float).eps)


def resolution_of(dtype: object) -> float:
    """The relative rounding error that values of this dtype may carry."""
    dtype = getattr(dtype, "numpy_dtype", dtype)
    if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.inexact):
        return max(float(jnp.finfo(dtype).eps), EPSILON)
    return EPSILON


def is_jax_sparse(matrix: object) -> bool:
    return type(matrix).__module__.startswith("jax.experimental.sparse")


def check_square(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"The {name} must be a square matrix; got shape {shape}.")
    if not shape[0]:
        raise ValueError("The graph is empty; it needs at least one vertex.")


def as_sparse(matrix: Given[Array | Sparse], name: str) -> tuple[Sparse, float]:
    """A float64 copy with sorted, distinct, non-zero entries, and its resolution."""
    if not (is_jax_sparse(matrix) or sp.issparse(matrix)):
        matrix = unmasked(matrix)
    check_square(matrix.shape, name)
    shape = matrix.shape
    if sp.issparse(matrix):
        entries = matrix.tocoo()
        values, where = entries.data, entries.coords
    else:
        if is_jax_sparse(matrix):
            matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
            if matrix.n_batch or matrix.n_dense:
                matrix = np.asarray(matrix.todense())
        if is_jax_sparse(matrix):
            indices = np.asarray(matrix.indices)
            stored = (indices < shape[0]).all(axis=1)  # BCOO pads out of range
            values, where = np.asarray(matrix.data)[stored], tuple(indices[stored].T)
        else:
            where = np.nonzero(matrix != 0)
            values = matrix[where]
    resolution = resolution_of(values.dtype)
    if np.iscomplexobj(values) and values.imag.any():
        raise ValueError(f"The {name} has complex entries; it must be real.")
    try:
        values = values.real.astype(float)
    except (TypeError, ValueError):
        raise TypeError(f"The {name} must hold numbers; got {values.dtype}.") from None
    where = tuple(axis.astype(np.int32) for axis in where)
    result = sp.csr_array((values, where), shape=shape)
    result.eliminate_zeros()
    exact = np.array_equal(values, np.round(values))
    return result, EPSILON if exact else resolution


def content_digest(matrix: Sparse, dtype: str = "<f8") -> bytes:
    """A hash of a canonical matrix that is the same on every platform."""
    digest = hashlib.sha256()
    for part, kind in (matrix.indptr, "<i8"), (matrix.indices, "<i4"):
        digest.update(part.astype(kind, copy=False).tobytes())
    with np.errstate(over="ignore"):
        digest.update(matrix.data.astype(dtype, copy=False).tobytes())
    return digest.digest()
