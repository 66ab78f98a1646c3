"""Neighbour aggregation, with the interface of graph-pes's modules of that name."""

import abc
import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpy.typing as npt
from gpjax.parameters import PositiveReal, val
from jaxtyping import Float, Inexact, Int, Shaped

from gpjax_graph.checks import check_count, check_option
from gpjax_graph.fixed import Fixed
from gpjax_graph.graph import (
    Graph,
    GraphLike,
    as_graph,
    as_numbered_graph,
    in_vertex_order,
)
from gpjax_graph.labels import unmasked
from gpjax_graph.typing import Array, Given, Host, Parameter, PerVertex, Scalar

__all__ = [
    "MeanNeighbours",
    "NeighbourAggregation",
    "NeighbourAggregationMode",
    "ScaledSumNeighbours",
    "SumNeighbours",
    "VariancePreservingSumNeighbours",
    "aggregate_features",
]

NeighbourAggregationMode = Literal[
    "sum", "mean", "sqrt", "constant_fixed", "constant_learnable"
]


class NeighbourAggregation(eqx.Module):
    """Reduces one row per directed neighbour pair to one row per vertex."""

    @abc.abstractmethod
    def forward(
        self, x: Given[npt.ArrayLike], graph: Given[GraphLike]
    ) -> Shaped[Array, "N ..."]:
        """Aggregate ``x``, whose rows follow ``graph.neighbour_list``."""

    def __call__(
        self, x: Given[npt.ArrayLike], graph: Given[GraphLike]
    ) -> Shaped[Array, "N ..."]:
        return self.forward(x, graph)

    def pre_fit(
        self, graphs: Given[GraphLike | Iterable[GraphLike]]
    ) -> "NeighbourAggregation":
        """The module fitted to one graph or several; use the returned value."""
        return self

    @staticmethod
    def parse(mode: Given[NeighbourAggregationMode]) -> "NeighbourAggregation":
        """The module that a ``NeighbourAggregationMode`` names."""
        check_option("mode", mode, get_args(NeighbourAggregationMode))
        if mode.startswith("constant"):
            return ScaledSumNeighbours(learnable=mode == "constant_learnable")
        if mode == "sqrt":
            return VariancePreservingSumNeighbours()
        return SumNeighbours() if mode == "sum" else MeanNeighbours()


class _DividedSum(NeighbourAggregation):
    @abc.abstractmethod
    def _divisor(self, count: Float[Array, " N"]) -> Scalar:
        """What to divide by, given the neighbours plus the central vertex."""

    def forward(
        self, x: Given[npt.ArrayLike], graph: Given[GraphLike]
    ) -> Inexact[Array, "N ..."]:
        graph = as_numbered_graph(graph)
        x, pairs = _as_floats(x), graph.neighbour_list.shape[1]
        if x.shape[:1] != (pairs,):
            raise ValueError(
                f"x needs one row per pair in graph.neighbour_list, which makes "
                f"{pairs:,}; got shape {x.shape}. For one row per vertex, use "
                "aggregate_features."
            )
        return _divided_sum(self, x, graph._derived(_layout, False))


class SumNeighbours(_DividedSum):
    """Σx."""

    def _divisor(self, count: Float[Array, " N"]) -> Scalar:
        return 1.0


class MeanNeighbours(_DividedSum):
    """Σx / (d + 1) for d neighbours. It jumps when an edge appears or disappears."""

    def _divisor(self, count: Float[Array, " N"]) -> Scalar:
        return count


class VariancePreservingSumNeighbours(_DividedSum):
    """Σx / √(d + 1) for d neighbours. It jumps when an edge appears or disappears."""

    def _divisor(self, count: Float[Array, " N"]) -> Scalar:
        return jnp.sqrt(count)


class ScaledSumNeighbours(_DividedSum):
    """Σx / scale. The scale starts at 1; ``pre_fit`` makes it the mean degree."""

    _scale: Parameter
    learnable: bool = eqx.field(static=True)

    def __init__(self, learnable: bool = False) -> None:
        self.learnable = learnable
        self._scale = self._wrap(1.0)

    @property
    def scale(self) -> Float[Array, ""]:
        return val(self._scale)

    def _wrap(self, scale: float) -> Parameter:
        return PositiveReal(scale) if self.learnable else Fixed(scale)

    def _divisor(self, count: Float[Array, " N"]) -> Scalar:
        return self.scale

    def pre_fit(
        self, graphs: Given[GraphLike | Iterable[GraphLike]]
    ) -> "ScaledSumNeighbours":
        several = [graphs] if isinstance(graphs, Graph | nx.Graph) else graphs
        graphs = [as_graph(graph) for graph in several]
        pairs = sum(graph.neighbour_list.shape[1] for graph in graphs)
        scale = pairs / sum(graph.num_vertices for graph in graphs) if pairs else 1.0
        return eqx.tree_at(lambda module: module._scale, self, self._wrap(scale))


def aggregate_features(
    features: Given[PerVertex],
    graph: Given[GraphLike],
    mode: Given[NeighbourAggregationMode | NeighbourAggregation] = "mean",
    hops: Given[int] = 1,
) -> Shaped[Array, "N ..."]:
    """Aggregate vertex features over each vertex and its neighbours, ``hops`` times.

    Rows follow ``graph.labels``, or a pandas index. ``mode`` is a module, or a
    string, which is then pre-fitted on this graph.
    """
    graph = as_numbered_graph(graph)
    if not isinstance(mode, NeighbourAggregation):
        mode = NeighbourAggregation.parse(mode).pre_fit(graph)
    features = _as_floats(in_vertex_order(features, graph, "features"))
    for _ in range(check_count("hops", hops, least=0)):
        if type(mode).forward is _DividedSum.forward:
            features = _divided_sum(mode, features, graph._derived(_layout, True))
        else:
            closed = graph._derived(_SelfNeighbouring.of)
            features = mode(features[closed.neighbour_list[1]], closed)
    return features


class _SelfNeighbouring(Graph):
    """A graph whose neighbour list also pairs each vertex with itself."""

    @classmethod
    def of(cls, graph: Graph) -> "_SelfNeighbouring":
        return cls(graph._adjacency, graph._labels)

    @functools.cached_property
    def neighbour_list(self) -> Int[Host, "2 E"]:
        return _pairs_with_self(Graph(self._adjacency, self._labels))


def _pairs_with_self(graph: Graph) -> Int[Host, "2 E"]:
    centre, neighbour = graph.neighbour_list
    vertices = np.arange(graph.num_vertices, dtype=centre.dtype)
    at = np.searchsorted(centre, vertices)
    return np.stack(
        [np.insert(centre, at, vertices), np.insert(neighbour, at, vertices)]
    )


def _as_floats(x: Given[npt.ArrayLike]) -> Inexact[Array, "..."]:
    if not isinstance(x, jax.Array):
        x = unmasked(x)
        x = jnp.asarray(x.astype(float) if x.dtype == object else x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


class _Layout(NamedTuple):
    """Which rows each vertex adds up.

    The first few come from a padded table, which compiles to one threaded loop with
    no scatter; only the remaining rows of high-degree vertices are scattered.
    """

    table: Int[Array, "width N"]
    rest: Int[Array, "2 rest"]
    count: Int[Array, " N"]


def _layout(graph: Graph, from_vertices: bool) -> _Layout:
    size = graph.num_vertices
    centre, rows = _pairs_with_self(graph) if from_vertices else graph.neighbour_list
    if not from_vertices:
        rows = np.arange(len(centre), dtype=np.int32)
    terms = np.bincount(centre, minlength=size)
    # A column pays for itself while at least a tenth of the vertices use it.
    width = min(int(np.searchsorted(np.cumsum(np.bincount(terms)), 0.9 * size)), 16)
    slot = np.arange(len(centre)) - (np.cumsum(terms) - terms)[centre]
    tabled = slot < width
    table = np.full((width, size), -1, np.int32)
    table[slot[tabled], centre[tabled]] = rows[tabled]
    rest = np.stack([centre[~tabled], rows[~tabled]])
    count = (terms + (not from_vertices)).astype(np.int32)
    with jax.ensure_compile_time_eval():
        return jax.device_put(_Layout(table, rest, count))


@jax.jit
def _divided_sum(
    module: _DividedSum, x: Inexact[Array, "rows ..."], layout: _Layout
) -> Inexact[Array, "N ..."]:
    # Without the barrier XLA spends seconds folding these into constants.
    table, (centre, rows), count = jax.lax.optimization_barrier(layout)
    per_vertex = (-1,) + (1,) * (x.ndim - 1)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    divisor = module._divisor(count.astype(jnp.finfo(wide).dtype))
    factor = jnp.broadcast_to(1 / divisor, count.shape).astype(wide).reshape(per_vertex)
    total = jnp.zeros((len(count), *x.shape[1:]), wide)
    for column in table:
        taken = jnp.take(x, column, axis=0, mode="clip")
        total += jnp.where(column.reshape(per_vertex) >= 0, taken, 0)
    total *= factor
    if len(rows):
        total = total.at[centre].add(x[rows] * factor[centre], indices_are_sorted=True)
    return total.astype(x.dtype)
