"""The elimination order of a Laplacian, which all sparse methods share."""

import math

import numpy as np

from gpjax_graph.laplacian import NOT_SEMIDEFINITE, Laplacian
from gpjax_graph.linalg.sparse.factor import SparseFactor
from gpjax_graph.linalg.sparse.fronts import Fronts, factor_numbers
from gpjax_graph.linalg.sparse.ordering import Elimination, eliminate
from gpjax_graph.resources import require_memory, waiting

_NO_SEPARATORS = (
    "The graph has no small separators. Let GraphPrior take its iterative solver, with "
    "smoothness=Fixed(1) or Fixed(2); or, on up to some 20,000 vertices, basis='eigen'."
)


def factor_bytes(laplacian: Laplacian, width: float = 1.0) -> float:
    """Of a factorisation with ``width`` floats per entry: ν², or 2 if complex."""
    return 8 * width * laplacian.derived(_cost)[0]


def factor_flops(laplacian: Laplacian) -> float:
    return laplacian.derived(_cost)[1]


def mixing(laplacian: Laplacian) -> float:
    """Over how many vertices a short random walk spreads, from a typical one.

    It avoids the hubs, which an ordering leaves to the end at no cost. A graph on which
    it still spreads widely has no small separators.
    """
    return laplacian.derived(_mixing)


def _mixing(laplacian: Laplacian) -> float:
    pattern, size = laplacian.matrix.astype(bool).astype("f4"), laplacian.size
    degrees = np.diff(pattern.indptr)
    kept = (degrees <= np.sort(degrees)[-math.isqrt(size)]).astype("f4")
    shares = 0.8 * kept / np.maximum(pattern @ kept, 1)
    x = kept * np.random.default_rng(0).standard_normal(size, "f4")
    for _ in range(25):
        x = 0.2 * x + shares * (pattern @ x)
    if not (walked := kept * degrees > 0).any():
        return 0.0
    return float(0.45 / np.median(x[walked] ** 2))  # the median of a squared normal


def fronts(laplacian: Laplacian, width: float = 1.0) -> Fronts:
    """Refuses a factor that would not fit, and a matrix that is indefinite."""
    work = f"The sparse factor of this graph of {laplacian.size:,} vertices"
    require_memory(factor_bytes(laplacian, width), work, _NO_SEPARATORS)
    return laplacian.derived(_fronts)


def _order(laplacian: Laplacian) -> Elimination:
    with waiting("Ordering"):
        return eliminate(laplacian.matrix)


def _cost(laplacian: Laplacian) -> tuple[float, float]:
    order = laplacian.derived(_order)
    return factor_numbers(order), order.flops


def _fronts(laplacian: Laplacian) -> Fronts:
    layout = Fronts(laplacian.matrix, laplacian.derived(_order))
    slack = max(32 * laplacian.round_off, 1e-11) * laplacian.upper_bound
    if laplacian.lower_bound < -slack:
        diagonal = laplacian.matrix.diagonal()[:, None, None] + slack
        if SparseFactor(layout, diagonal).count_negative():
            raise ValueError(NOT_SEMIDEFINITE)
    return layout
