"""The sparsity structure of a Laplacian's powers, shared by the sparse methods."""

import numpy as np
import scipy.sparse as sp

from gpjax_graph.laplacian import Laplacian
from gpjax_graph.linalg.elimination import (
    Elimination,
    amalgamated,
    edge_cliques,
    eliminate,
)
from gpjax_graph.resources import require_memory


def elimination(laplacian: Laplacian, power: int = 1) -> Elimination:
    """An elimination order for the pattern of (L + I)^power, for powers up to 3."""
    return laplacian.derived(_elimination, power)


def known_elimination(laplacian: Laplacian) -> Elimination | None:
    """The order for L itself, if it has been computed already."""
    return laplacian.cache.get((_elimination, 1))


def fronts(laplacian: Laplacian, power: int = 1) -> Elimination:
    """The same order, grouped for the multifrontal factorisation."""
    return laplacian.derived(_fronts, power)


def _fronts(laplacian: Laplacian, power: int) -> Elimination:
    return amalgamated(elimination(laplacian, power))


def _elimination(laplacian: Laplacian, power: int) -> Elimination:
    matrix = laplacian.matrix
    if power == 1:
        return eliminate(edge_cliques(matrix))
    # Vertices within two steps of each other share a closed neighbourhood; within
    # three, the neighbourhood of an edge.
    neighbourhoods = sp.csr_array(abs(matrix) + sp.eye_array(laplacian.size))
    if power == 2:
        return eliminate(neighbourhoods)
    require_memory(
        60 * float(np.sum(np.diff(neighbourhoods.indptr) ** 2.0)),
        "The cube of this Laplacian",
        "Use a lower smoothness.",
    )
    return eliminate(edge_cliques(matrix) @ neighbourhoods)
