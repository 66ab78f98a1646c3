"""Pictures of a kernel."""

import copy
from collections.abc import Hashable
from typing import Protocol, TypeAlias

import equinox as eqx
import gpjax as gpx
import jax
import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from gpjax_graph.bases.base import filter_values
from gpjax_graph.graph import GraphLike, as_graph
from gpjax_graph.inference import GraphPrior
from gpjax_graph.kernels.base import AbstractGraphKernel, graph_kernels_in
from gpjax_graph.kernels.parameters import scalar
from gpjax_graph.plotting.maps import Style, plot_values, ring
from gpjax_graph.typing import Given, Host, PerVertex


class _Estimator(Protocol):
    model_: gpx.gps.JointModel


HasKernel: TypeAlias = eqx.Module | _Estimator


def plot_correlation(
    graph: Given[GraphLike],
    kernel: Given[HasKernel],
    vertex: Given[Hashable],
    *,
    coordinates: Given[PerVertex | None] = None,
    ax: Axes | None = None,
) -> Axes:
    """The prior correlation between the label ``vertex`` and every vertex.

    ``kernel`` may also be a model or fitted estimator that has one graph kernel.
    """
    graph, found = as_graph(graph), _graph_kernel(kernel)
    position = graph.positions([vertex])
    if found.num_vertex != graph.num_vertices:
        raise ValueError(
            f"The kernel has {found.num_vertex:,} vertices and the graph "
            f"{graph.num_vertices:,}; pass the graph that the kernel was built on."
        )
    with jax.enable_x64(True):
        values = _correlations(found, position.item())
    title, low = f"Correlation with {vertex}", min(0.0, float(np.nanmin(values)))
    ax = plot_values(
        graph, values, coordinates=coordinates, ax=ax, title=title, vmin=low, vmax=1
    )
    ring(ax, position, 10.0)
    return ax


def plot_filter(
    kernel: Given[HasKernel], *, ax: Axes | None = None, **line: Style
) -> Axes:
    """The filter against the eigenvalue, relative to its maximum, on log axes."""
    found = _graph_kernel(kernel)
    with jax.enable_x64(True):
        largest = float(found.domain.largest_eigenvalue()) or 1.0
        points = largest * np.union1d(
            np.geomspace(1e-8, 1, 400), np.arange(1, 200) / 200
        )
        weights = np.asarray(filter_values(found.spectral_filter(), points, False))
    # Start a decade before the filter first moves.
    shown = points > points[np.argmax(np.abs(weights - weights[0]) > 0.01)] / 10
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.loglog(points[shown], np.where(weights > 1e-10, weights, np.nan)[shown], **line)
    ax.set(xlabel="Eigenvalue of the Laplacian", ylabel="Relative weight")
    return ax


def _correlations(kernel: AbstractGraphKernel, vertex: int) -> Float[Host, " N"]:
    """From the posterior after one reading, which every solver can give."""
    kernel, x = copy.copy(kernel), np.arange(kernel.num_vertex, dtype=float)[:, None]
    kernel.__dict__["active_dims"] = slice(None)
    noise = gpx.likelihoods.Gaussian(float(scalar(kernel.variance)) ** 0.5)
    model = GraphPrior(kernel, gpx.mean_functions.Zero(), 0.0) * noise
    posterior = model.condition(gpx.Dataset(x[[vertex]], np.ones((1, 1))))
    mean, variances = map(np.asarray, posterior.moments(x, joint=False))
    row = mean[:, 0] / posterior.representer_weights.item()
    variances = variances + row * mean[:, 0]
    return row / np.sqrt(variances * variances[vertex])


def _graph_kernel(source: Given[HasKernel]) -> AbstractGraphKernel:
    if hasattr(source, "fit"):
        source = getattr(source, "model_")  # noqa: B009 (raises if it is not fitted)
    if len(found := graph_kernels_in(source)) != 1:
        raise ValueError(
            f"Expected one graph kernel but found {len(found)}; pass the one to plot."
        )
    return found[0]
