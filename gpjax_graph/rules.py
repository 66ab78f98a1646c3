"""Every rule that chooses a method. docs/solvers.md states them for users.

They read only sizes, the graph's pattern and degrees, the memory budget and 64-bit
mode: never a parameter's value, a cache or a clock.
"""

import jax

from gpjax_graph.bases import poles, spectrum, structure
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.resources import memory_budget

ALWAYS_EIGEN = 5000
_SMALLEST_SPARSE = 1000
# A sparse method factorises many times, and well below the speed of dense algebra.
_SPARSE_HANDICAP = 200
# Resolvents map every vertex at a cost per vertex and observation.
_MOST_MAPPED = 4e7
_MOST_SPARSE_FLOPS = 2e11  # for a smoother model to be worth trying
# Operations of a factorisation per entry of L, beyond which products are far cheaper.
_DENSE_FILL = 4e4
_HUB = 20  # times the mean of L's diagonal
_LARGEST_ORDERED, _FAST_MIXING = 100_000, 20_000  # vertices
# With more rows the evidence seldom has two peaks, and starts are dear.
MOST_FOR_RESTARTS = 500
# A traced Periodic kernel has a fixed number of harmonics, which a line search can
# outrun. With this few rows the Gram matrix is the safer way.
MOST_FOR_DENSE_SEASONS = 2000
# Observations between which the estimators try a learned filter, or a nonlinear kernel.
FEWEST_FOR_LEARNED, MOST_FOR_NONLINEAR = 100, 4000


def _beats_eigenpairs(laplacian: Laplacian, width: float, work: float) -> bool:
    """Whether a sparse factor with this memory and work per entry is the better way."""
    if not spectrum.can_decompose(laplacian):
        return True
    return (
        jax.config.jax_enable_x64
        and structure.factor_bytes(laplacian, width) <= memory_budget()
        and _SPARSE_HANDICAP * work * structure.factor_flops(laplacian)
        <= laplacian.size**3
    )


def uses_resolvents(laplacian: Laplacian, observations: int = 0) -> bool:
    return (
        laplacian.size > ALWAYS_EIGEN
        and not outgrows_resolvents(laplacian, observations)
        and _beats_eigenpairs(laplacian, 2.0, 1.0)
    )


def outgrows_resolvents(laplacian: Laplacian, count: int) -> bool:
    """Whether covariances among ``count`` vertices should come from eigenvectors."""
    crowded = (
        3 * count > laplacian.size or 2 * poles.block_bytes(count) > memory_budget()
    )
    return crowded and spectrum.can_decompose(laplacian)


def uses_precision(laplacian: Laplacian, smoothness: int) -> bool:
    return laplacian.size >= _SMALLEST_SPARSE and _beats_eigenpairs(
        laplacian, smoothness**2.0, smoothness**3.0
    )


def _has_hubs(laplacian: Laplacian) -> bool:
    degrees = laplacian.matrix.diagonal()
    return bool(degrees.max() > _HUB * degrees.mean())


def uses_iterative(laplacian: Laplacian, smoothness: int, normalise: str) -> bool:
    """Whether an exact method would not fit, or would cost far more."""
    if not (jax.config.jax_enable_x64 and laplacian.is_attractive):
        return False
    if laplacian.size <= 2 * ALWAYS_EIGEN and spectrum.can_decompose(laplacian):
        return False
    # Ordering such a graph would take longer than solving it.
    if laplacian.size > _LARGEST_ORDERED and structure.mixing(laplacian) > _FAST_MIXING:
        return True
    if structure.factor_bytes(laplacian, smoothness**2.0) > memory_budget():
        return True
    # Each vertex's prior variance takes hundreds of draws, at several lengthscales.
    flops = structure.factor_flops(laplacian) / (100 if normalise == "vertex" else 1)
    fill = flops / max(laplacian.matrix.nnz, 1)
    # Products slow down with the smoothness too, but still beat every method except a
    # cheap factor, unless hubs stall them.
    stalls = smoothness == 3 and laplacian.derived(_has_hubs)
    wary = stalls or uses_precision(laplacian, smoothness)
    bar = _DENSE_FILL * (smoothness**2 if wary else 1)
    return smoothness**3 * flops > 1e10 and fill > bar


def affords_restarts(rows: int, factorised: int) -> bool:
    """``factorised`` is the graph's size if each step factorises it, and else 0."""
    return rows <= MOST_FOR_RESTARTS and factorised <= 20_000


def eigen_method(size: int, pairs: int, rows: int, even: bool, distinct: bool) -> str:
    """The fewest operations per step; ``even`` rows share their noise and scale."""
    cost = {"spectral-gram": rows**3 + 1.5 * rows**2 * pairs}
    if pairs < rows:
        cost["spectral-weights"] = 4 * pairs**3 + (not even) * 6 * rows * pairs**2
    if even and distinct and pairs == size:
        unseen = size - rows
        cost["spectral-complement"] = 3 * unseen**3 + 6 * unseen**2 * pairs
    return min(cost, key=cost.__getitem__)


def uses_kalman(rows: int, times: int, vertices: int, states: int, size: float) -> bool:
    """Whether a filter of ``size`` bytes is better than the Gram matrix."""
    gram = 64.0 * rows**2
    if max(size, gram) > memory_budget():
        return size < gram
    # The second terms stand for passes over a matrix, which are slow per number.
    filtering = times * states**2 * (6 * vertices + 100 + 14 * vertices**2 / states)
    return filtering < rows**3 + 1000 * rows**2


def affords_own_seasons(times: int, vertices: int, depth: int, complete: bool) -> bool:
    """Whether the forecaster can give each vertex this many states."""
    return times * vertices * (depth if complete else depth * vertices) ** 2 <= 1.5e9


def is_dear_series(times: int, vertices: int) -> bool:
    """Whether the forecaster starts on part of a table with gaps."""
    return times >= 256 and times * vertices**3 > 4e9


def whole_smoothnesses(laplacian: Laplacian, observations: int) -> list[int]:
    """What the estimators try with the precision solver; none, to fit it freely."""
    if laplacian.size <= ALWAYS_EIGEN or laplacian.size * observations <= _MOST_MAPPED:
        return []
    return [
        nu
        for nu in (1, 2, 3)
        if uses_precision(laplacian, nu)
        and (nu == 1 or structure.factor_bytes(laplacian, nu**2.0) <= memory_budget())
        and (nu == 1 or nu**3 * structure.factor_flops(laplacian) <= _MOST_SPARSE_FLOPS)
    ]
