"""Exact inference that uses the graph's structure."""

from gpjax_graph.inference.prior import GraphModel, GraphPrior

__all__ = ["GraphModel", "GraphPrior"]
