"""Gaussian processes on the vertices of a graph, for GPJax."""

from gpjax_graph import aggregation
from gpjax_graph import migrations as migrations
from gpjax_graph.aggregation import aggregate_features
from gpjax_graph.fixed import Fixed
from gpjax_graph.graph import Graph
from gpjax_graph.inference import GraphPrior
from gpjax_graph.inference.fit import fit
from gpjax_graph.inference.prior import condition
from gpjax_graph.kernels import (
    DiffusionKernel,
    GraphKernel,
    LearnedKernel,
    RandomWalkKernel,
    SpectralKernel,
    calculate_heat_semigroup,
)
from gpjax_graph.laplacian import clear_cache
from gpjax_graph.likelihoods import Binomial, NegativeBinomial, Offset
from gpjax_graph.resources import TooLargeError

__all__ = [
    "Binomial",
    "DiffusionKernel",
    "Fixed",
    "Graph",
    "GraphKernel",
    "GraphPrior",
    "LearnedKernel",
    "NegativeBinomial",
    "Offset",
    "RandomWalkKernel",
    "SpectralKernel",
    "TooLargeError",
    "aggregate_features",
    "aggregation",
    "calculate_heat_semigroup",
    "clear_cache",
    "condition",
    "fit",
]
