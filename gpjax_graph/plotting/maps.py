"""Values on the vertices of a graph."""

from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from scipy.spatial import KDTree

from gpjax_graph.graph import Graph, GraphLike, as_graph, in_vertex_order
from gpjax_graph.plotting.layout import layout
from gpjax_graph.tables import as_floats
from gpjax_graph.typing import Given, Host, Labelled, PerVertex

Style: TypeAlias = Any  # of Matplotlib's keywords, which it checks itself
_MANY_VERTICES = 20_000
_SIDE = 260  # of a typical panel, in points


def plot_values(
    graph: Given[GraphLike],
    values: Given[PerVertex],
    *,
    coordinates: Given[PerVertex | None] = None,
    ax: Axes | None = None,
    title: object = None,
    **scatter: Style,
) -> Axes:
    """Colour each vertex by its value, grey if NaN; keywords go to ``scatter``."""
    graph = as_graph(graph)
    points = points_of(graph, coordinates)
    numbers = as_floats(in_vertex_order(values, graph, "values"), "values", "")
    if numbers.size != len(points):
        raise ValueError(f"values needs one number per vertex; got {numbers.shape}.")
    ax = ax or plt.subplots(layout="constrained")[1]
    large, width = len(points) > _MANY_VERTICES, _marker_width(points)
    colours = plt.get_cmap(scatter.pop("cmap", None)).with_extremes(bad="0.8")
    style: dict[str, Style] = {"s": width**2, "linewidths": 0, "rasterized": large}
    style |= {"marker": "s" if large else "o", "plotnonfinite": True, "zorder": 2}
    dots = ax.scatter(
        points[:, 0], points[:, 1], c=numbers.ravel(), cmap=colours, **(style | scatter)
    )
    if not large:  # beyond this the vertices cover the edges
        _draw_edges(ax, graph, dots, width)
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
    (left, right), points = axes, points_of(graph, coordinates)
    plot_values(graph, mean, coordinates=points, ax=left, title="Mean")
    title = "Standard deviation"
    plot_values(graph, std, coordinates=points, ax=right, title=title, cmap="plasma")
    if marked is not None and len(marked):
        # No larger than the observed vertices' own spacing allows.
        width = min(_marker_width(points[marked]), max(_marker_width(points) + 2, 4))
        for ax in axes:
            ring(ax, marked, width)
        key = Line2D([], [], ls="", marker="o", mfc="none", mec="k", label="observed")
        place: dict[str, Style] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        right.legend(handles=[key], frameon=False, **place)
    return left, right


def points_of(graph: Graph, coordinates: Given[PerVertex | None]) -> Float[Host, "N 2"]:
    if coordinates is None:
        return graph._derived(layout)
    points = as_floats(
        in_vertex_order(coordinates, graph, "coordinates"), "coordinates", ""
    )
    if points.shape[1:] != (2,) or not np.isfinite(points).all():
        raise ValueError(
            f"coordinates needs two finite numbers per vertex; got {points.shape}."
        )
    return points


def _marker_width(points: Float[Host, "n 2"]) -> float:
    """In points: about the gap between vertices, which clusters make small."""
    if len(points) < 5 or not (side := np.ptp(points, axis=0).max()):
        return 9.0
    gaps = KDTree(points).query(points[:: len(points) // 2000 + 1], [5])[0]
    least = 0.6 if len(points) > 5000 else 2.0
    return float(np.clip(0.6 * _SIDE * np.median(gaps) / side, least, 9))


def _draw_edges(ax: Axes, graph: Graph, dots: PathCollection, width: float) -> None:
    """Grey behind large markers. Beside small ones, they carry the colours too."""
    pairs = graph.neighbour_list
    pairs = pairs[:, pairs[0] < pairs[1]].T
    lines = LineCollection(list(np.asarray(dots.get_offsets())[pairs]), zorder=1)
    if width < 3 and len(pairs) < 2 * graph.num_vertices:
        ends = _values(dots)[pairs]
        lines.set(array=ends.mean(axis=1), cmap=dots.get_cmap(), norm=dots.norm)
        lines.set_linewidth(width / 2)
    else:
        lines.set(color="0.7", linewidth=0.5 if len(pairs) < 2000 else 0.2)
    ax.add_collection(lines)


def _values(dots: PathCollection) -> Float[Host, " N"]:
    return np.ma.masked_invalid(np.ma.asarray(dots.get_array())).filled(np.nan)


def ring(ax: Axes, vertices: Int[Host, " n"], width: float) -> None:
    """Draws these vertices again, on top and outlined, in their own colours."""
    dots = next(
        x
        for x in reversed(ax.collections)
        if isinstance(x, PathCollection) and x.colorbar
    )
    x, y = np.asarray(dots.get_offsets())[vertices].T
    ax.scatter(
        x,
        y,
        c=_values(dots)[vertices],
        s=width**2,
        cmap=dots.get_cmap(),
        norm=cast(Normalize, dots.norm),
        edgecolors="k",
        linewidths=min(width / 9, 1.0),
        rasterized=len(vertices) > 1000,
        plotnonfinite=True,
        zorder=3,
    )
