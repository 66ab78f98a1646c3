"""Eigenpairs of a Laplacian, all or the lowest few, one component at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Float, Int

from gpjax_graph.bases import structure
from gpjax_graph.laplacian import NOT_SEMIDEFINITE, Laplacian
from gpjax_graph.linalg.lanczos import ShiftInvert, room_needed
from gpjax_graph.linalg.sparse.fronts import Fronts
from gpjax_graph.linalg.sparse.ordering import eliminate
from gpjax_graph.resources import TooLargeError, memory_budget, progress, require_memory
from gpjax_graph.typing import Host, Sparse

_ALWAYS_DENSE = 400
_BATCHED = 32
_LARGEST_EIGH = 32_766  # LAPACK's workspace size overflows 32 bits beyond this
_REMEDY = (
    "Use basis='auto' or 'resolvent' for up to a few thousand observed vertices, "
    "GraphPrior with a frozen whole smoothness for any number, or num_eigenpairs=."
)


class _Piece(NamedTuple):
    """Eigenpairs of several components of one size."""

    vertices: Int[Host, "components size"]
    values: Float[Host, "components m"]
    vectors: Float[Host, "components size m"]


def _decomposition_bytes(laplacian: Laplacian) -> float:
    """The eigenvectors, and LAPACK's workspace or JAX's copies of them."""
    return 32.0 * laplacian.size**2


def can_decompose(laplacian: Laplacian) -> bool:
    return (
        _decomposition_bytes(laplacian) <= memory_budget()
        and np.bincount(laplacian.components).max().item() <= _LARGEST_EIGH
    )


def eigenpairs(
    laplacian: Laplacian, count: int | None
) -> tuple[Float[Host, " m"], Float[Host, "N m"]]:
    """At least the lowest ``count``, ascending, never part of a repeated eigenvalue."""
    size = laplacian.size
    if count is None:
        work = f"The eigendecomposition of a graph of {size:,} vertices"
        require_memory(_decomposition_bytes(laplacian), work, _REMEDY)
    pieces = [
        _piece(laplacian, vertices, count)
        for vertices in _by_size(laplacian.components)
    ]
    values = np.concatenate([piece.values.ravel() for piece in pieces])
    order = np.argsort(values, kind="stable")
    kept = size if count is None else _whole_count(laplacian, values[order], count)
    if len(pieces) == 1 and len(pieces[0].values) == 1:
        vectors = np.empty((size, kept))
        vectors[pieces[0].vertices[0]] = pieces[0].vectors[0, :, :kept]
        return values[:kept], vectors
    if count is not None:
        require_memory(
            16.0 * size * kept, *_repeat_message(laplacian, values, count, kept)
        )
    vectors, columns = np.zeros((size, kept)), np.argsort(order)
    ends = np.cumsum([piece.values.size for piece in pieces])
    for piece, column in zip(pieces, np.split(columns, ends[:-1]), strict=True):
        column = column.reshape(piece.values.shape)
        component, k = np.nonzero(column < kept)
        rows = piece.vertices[component]
        vectors[rows, column[component, k, None]] = piece.vectors[component, :, k]
    return values[order[:kept]], vectors


def _separate(laplacian: Laplacian, values: Float[Host, " m"]) -> Int[Host, " cuts"]:
    """Where ascending ``values`` can be cut without splitting a repeat."""
    resolution = 1e-8 * values[1:] + 8 * laplacian.round_off * laplacian.upper_bound
    return np.flatnonzero(np.diff(values) > resolution) + 1


def _whole_count(laplacian: Laplacian, values: Float[Host, " m"], count: int) -> int:
    cuts = _separate(laplacian, values)
    return int(cuts[cuts >= count].min(initial=len(values)))


def _repeat_message(
    laplacian: Laplacian, values: Float[Host, " m"], count: int, kept: int
) -> tuple[str, str]:
    cuts = _separate(laplacian, np.sort(values))
    below = cuts[cuts < count].max(initial=0)
    work = f"num_eigenpairs={count}, which ends with a repeated eigenvalue's {kept:,},"
    return work, f"Use num_eigenpairs={below}." if below else "Leave it out."


def _by_size(components: Int[Host, " N"]) -> Iterator[Int[Host, "components size"]]:
    sizes = np.bincount(components)[components]
    order = np.lexsort((components, sizes))
    for run in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        group = run.reshape(-1, sizes[run[0]])
        yield from [group] if group.shape[1] <= _BATCHED else group[:, None]


def _piece(
    laplacian: Laplacian, vertices: Int[Host, "components size"], count: int | None
) -> _Piece:
    copies, size = vertices.shape
    found = None
    matrix = laplacian.matrix[vertices.ravel()][:, vertices.ravel()]
    if count is not None and size > _ALWAYS_DENSE:
        found = _lowest(laplacian, matrix, count)
    if found is not None:
        values, vectors = found[0][None], found[1][None]
    elif size <= _BATCHED:
        blocks, entries = np.zeros((copies, size, size)), matrix.tocoo()
        blocks[entries.row // size, entries.row % size, entries.col % size] = (
            entries.data
        )
        values, vectors = np.linalg.eigh(blocks)
    else:
        values, vectors = (part[None] for part in _dense_eigh(matrix))
    norm = np.maximum(matrix.diagonal().reshape(copies, size).max(1), values.max(1))
    noise = 2 * laplacian.round_off * norm[:, None]
    if (values < -np.maximum(16 * noise, 1e-11 * norm[:, None])).any():
        raise ValueError(NOT_SEMIDEFINITE)
    # At long lengthscales, round-off in a zero eigenvalue would decide the kernel.
    return _Piece(vertices, np.where(values <= noise, 0.0, values), vectors)


def _dense_eigh(matrix: Sparse) -> tuple[Float[Host, " n"], Float[Host, "n n"]]:
    size = matrix.shape[0]
    if size > _LARGEST_EIGH:
        raise TooLargeError(
            f"LAPACK decomposes at most {_LARGEST_EIGH:,} connected vertices, and this "
            f"graph has {size:,}. {_REMEDY}"
        )
    dense = matrix.toarray(order="F")
    with progress(f"Decomposing {size:,} vertices", 0 if size > 3000 else 60, total=1):
        if jax.default_backend() == "gpu" and size > 1000:
            with jax.enable_x64(True), jax.ensure_compile_time_eval():
                vectors, values = jax.lax.linalg.eigh(dense, symmetrize_input=False)
                return np.asarray(values), np.asarray(vectors)
        return scipy.linalg.eigh(
            dense, driver="evd", overwrite_a=True, check_finite=False
        )


def _lowest(
    laplacian: Laplacian, matrix: Sparse, count: int
) -> tuple[Float[Host, " m"], Float[Host, "n m"]] | None:
    """Sparse eigenpairs of one component; None if it is cheaper to take them all."""
    size, fronts = matrix.shape[0], structure.fronts(laplacian)
    if size < laplacian.size:
        fronts = Fronts(matrix, eliminate(matrix))
    solver = ShiftInvert(matrix, fronts, count)
    wanted, block = count + 4, int(np.clip(count // 16, 4, 24))
    message = f"Finding {count:,} eigenpairs", "Use a smaller num_eigenpairs."
    factor_bytes = structure.factor_bytes(laplacian)
    while 1.5 * room_needed(wanted, block) < size:
        require_memory(8.0 * size * room_needed(wanted, block) + factor_bytes, *message)
        values, vectors = solver.lowest(wanted, block)
        order = np.argsort(values)
        values = values[order]
        kept = _whole_count(laplacian, values, count)
        above = values[kept] if kept < wanted else values[-1] * (1 + 1e-5) + 1e-11
        # An irrational point of the gap avoids exact zero pivots on integer spectra.
        present = solver.count_below(
            values[kept - 1] + 0.382 * (above - values[kept - 1])
        )
        if present <= kept:
            in_order = np.array_equal(order[:kept], np.arange(kept))
            return values[:kept], (
                vectors[:kept] if in_order else vectors[order[:kept]]
            ).T
        message = _repeat_message(laplacian, values, count, present)
        wanted, block = max(wanted, present + 4), 2 * block + present - kept
    require_memory(24.0 * size**2, *message)
    return None
