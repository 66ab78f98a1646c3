"""Gaussian processes on the vertices of a graph, for GPJax."""

from gpjax_graph import aggregation
from gpjax_graph import migrations as migrations
from gpjax_graph.aggregation import aggregate_features
from gpjax_graph.fixed import Fixed
from gpjax_graph.graph import Graph
from gpjax_graph.inference import GraphPrior
from gpjax_graph.inference.fit import fit
from gpjax_graph.kernels import (
    DiffusionKernel,
    GraphKernel,
    RandomWalkKernel,
    SpectralKernel,
    calculate_heat_semigroup,
)
from gpjax_graph.laplacian import clear_cache
from gpjax_graph.resources import TooLargeError

__all__ = [
    "DiffusionKernel",
    "Fixed",
    "Graph",
    "GraphKernel",
    "GraphPrior",
    "RandomWalkKernel",
    "SpectralKernel",
    "TooLargeError",
    "aggregate_features",
    "aggregation",
    "calculate_heat_semigroup",
    "clear_cache",
    "fit",
]
