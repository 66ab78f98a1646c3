"""Pictures of values on a graph. Needs the extra ``plot``.

Per-vertex arguments are arrays in the order of ``graph.labels``, or mappings or pandas
objects keyed by label. Without ``coordinates``, a layout is computed once per graph.
"""

import copy
from collections.abc import Hashable, Sequence
from typing import Protocol, TypeAlias

import equinox as eqx
import gpjax as gpx
import jax
import numpy as np
from gpjax.parameters import val
from jaxtyping import Float

from gpjax_graph.bases.base import filter_values
from gpjax_graph.graph import Graph, GraphLike, as_graph, in_vertex_order
from gpjax_graph.inference import GraphPrior
from gpjax_graph.kernels.base import AbstractGraphKernel, graph_kernels_in
from gpjax_graph.layout import layout
from gpjax_graph.typing import Given, Host, Labelled, PerVertex

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError(
        "gpjax_graph.plotting needs the extra 'plot': in the project's folder, "
        "pip install '.[plot]'"
    ) from error

__all__ = ["plot_correlation", "plot_filter", "plot_prediction", "plot_values"]


class _Estimator(Protocol):
    model_: gpx.gps.JointModel


HasKernel: TypeAlias = eqx.Module | _Estimator
_MANY_VERTICES = 20_000
_EDGES_PER_LINE = 5_000  # Agg overflows on one very long path


def plot_values(
    graph: Given[GraphLike],
    values: Given[PerVertex],
    *,
    coordinates: Given[PerVertex | None] = None,
    ax: Axes | None = None,
    title: object = None,
    **scatter: object,
) -> Axes:
    """Colour each vertex by its value, grey if NaN; keywords go to ``scatter``."""
    graph = as_graph(graph)
    points = _points(graph, coordinates)
    values = np.asarray(in_vertex_order(values, graph, "values"), dtype=float)
    if values.size != len(points):
        raise ValueError(
            f"values needs one number per vertex; got shape {values.shape}."
        )
    ax = ax or plt.subplots(layout="constrained")[1]
    large = len(points) > _MANY_VERTICES
    if not large:  # beyond this the vertices cover the edges
        _draw_edges(ax, graph, points)
    colours = plt.get_cmap(scatter.pop("cmap", None)).with_extremes(bad="0.8")
    style: dict[str, object] = {
        "s": _marker_area(graph),
        "linewidths": 0,
        "rasterized": large,
        "zorder": 2,
    }
    style |= {"marker": "s" if large else "o", "plotnonfinite": True}
    dots = ax.scatter(
        points[:, 0], points[:, 1], c=values.ravel(), cmap=colours, **(style | scatter)
    )
    ax.figure.colorbar(dots, ax=ax, shrink=0.8)
    ax.set_aspect("equal", adjustable="datalim")
    ax.set_axis_off()
    if title is not None:
        ax.set_title(str(title), parse_math=False, usetex=False)
    return ax


def plot_prediction(
    graph: Given[GraphLike],
    mean: Given[PerVertex],
    std: Given[PerVertex],
    *,
    observed: Given[Labelled] = None,
    coordinates: Given[PerVertex | None] = None,
    axes: Given[Sequence[Axes] | None] = None,
) -> tuple[Axes, Axes]:
    """The mean beside the standard deviation, with the ``observed`` labels ringed."""
    graph = as_graph(graph)
    marked = None if observed is None else graph.positions(observed)
    if axes is None:
        axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")[1]
    if len(axes) != 2:
        raise ValueError(f"axes must be two Matplotlib axes; got {len(axes)}.")
    left, right = axes
    points = _points(graph, coordinates)
    plot_values(graph, mean, coordinates=points, ax=left, title="Mean")
    plot_values(
        graph,
        std,
        coordinates=points,
        ax=right,
        title="Standard deviation",
        cmap="plasma",
    )
    if marked is not None:
        for ax in axes:
            _ring(ax, points[marked], 1.5 * _marker_area(graph), "observed")
        right.legend(loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False)
    return left, right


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
    graph, kernel = as_graph(graph), _graph_kernel(kernel)
    (position,) = graph.positions([vertex])
    if kernel.num_vertex != graph.num_vertices:
        raise ValueError(
            f"The kernel has {kernel.num_vertex:,} vertices and the graph "
            f"{graph.num_vertices:,}; pass the graph that the kernel was built on."
        )
    with jax.enable_x64(True):
        values = _correlations(kernel, int(position))
    points, title = _points(graph, coordinates), f"Correlation with {vertex}"
    low = min(0.0, float(np.nanmin(values)))
    ax = plot_values(
        graph, values, coordinates=points, ax=ax, title=title, vmin=low, vmax=1
    )
    _ring(ax, points[[position]], max(3 * _marker_area(graph), 60.0), None)
    return ax


def plot_filter(
    kernel: Given[HasKernel], *, ax: Axes | None = None, **line: object
) -> Axes:
    """The filter against the eigenvalue, relative to its maximum, on log axes."""
    kernel = _graph_kernel(kernel)
    with jax.enable_x64(True):
        points = np.geomspace(1e-8, 1, 400) * (
            float(kernel.domain.largest_eigenvalue()) or 1.0
        )
        weights = np.asarray(filter_values(kernel.spectral_filter(), points, False))
    # Start a decade before the filter first moves.
    start = max(int(np.argmax(np.abs(weights - weights[0]) > 0.01)) - 50, 0)
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.loglog(
        points[start:], np.where(weights > 1e-10, weights, np.nan)[start:], **line
    )
    ax.set(xlabel="Eigenvalue of the Laplacian", ylabel="Relative weight")
    return ax


def _correlations(kernel: AbstractGraphKernel, vertex: int) -> Float[Host, " N"]:
    """From the posterior after one reading, which every solver can give."""
    kernel = copy.copy(kernel)
    kernel.__dict__["active_dims"] = slice(None)
    x = np.arange(kernel.num_vertex, dtype=float)[:, None]
    noise = float(val(kernel.variance).item())
    model = GraphPrior(kernel, gpx.mean_functions.Zero(), 0.0)
    posterior = (model * gpx.likelihoods.Gaussian(noise**0.5)).condition(
        gpx.Dataset(x[[vertex]], np.ones((1, 1)))
    )
    mean, variances = map(np.asarray, posterior.moments(x, joint=False))
    row = mean[:, 0] / posterior.representer_weights.item()
    variances = variances + row * mean[:, 0]
    return row / np.sqrt(variances * variances[vertex])


def _graph_kernel(source: Given[HasKernel]) -> AbstractGraphKernel:
    found = graph_kernels_in(source.model_ if hasattr(source, "fit") else source)
    if len(found) != 1:
        raise ValueError(
            f"Expected one graph kernel but found {len(found)}; pass the one to plot."
        )
    return found[0]


def _points(graph: Graph, coordinates: Given[PerVertex | None]) -> Float[Host, "N 2"]:
    if coordinates is None:
        return graph._derived(layout)
    points = np.asarray(in_vertex_order(coordinates, graph, "coordinates"), dtype=float)
    if points.shape[1:] != (2,) or not np.isfinite(points).all():
        raise ValueError(
            f"coordinates needs two finite numbers per vertex; got {points.shape}."
        )
    return points


def _marker_area(graph: Graph) -> float:
    return float(np.clip(25_000 / graph.num_vertices, 0.5, 90))


def _draw_edges(ax: Axes, graph: Graph, points: Float[Host, "N 2"]) -> None:
    pairs = graph.neighbour_list
    pairs = pairs[:, pairs[0] < pairs[1]].T
    for start in range(0, len(pairs), _EDGES_PER_LINE):
        ends = points[pairs[start : start + _EDGES_PER_LINE]]
        path = np.pad(ends, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(
            -1, 2
        )
        ax.plot(
            *path.T, color="0.7", linewidth=0.5 if len(pairs) < 2000 else 0.2, zorder=1
        )


def _ring(ax: Axes, points: Float[Host, "n 2"], area: float, label: str | None) -> None:
    many = len(points) > 1000
    style: dict[str, object] = {
        "markerfacecolor": "none",
        "markeredgewidth": 0.1 if many else min(area / 30, 1.0),
    }
    ax.plot(
        *points.T,
        "ko",
        markersize=np.sqrt(area),
        label=label,
        rasterized=many,
        zorder=3,
        **style,
    )
