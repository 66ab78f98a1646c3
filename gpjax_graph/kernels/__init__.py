"""Graph kernels: a filter applied to a Laplacian."""

from gpjax_graph.kernels.base import AbstractGraphKernel, calculate_heat_semigroup
from gpjax_graph.kernels.family import (
    DiffusionKernel,
    GraphKernel,
    LearnedKernel,
    RandomWalkKernel,
    SpectralKernel,
)

__all__ = [
    "AbstractGraphKernel",
    "DiffusionKernel",
    "GraphKernel",
    "LearnedKernel",
    "RandomWalkKernel",
    "SpectralKernel",
    "calculate_heat_semigroup",
]
