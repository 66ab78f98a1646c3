"""Graph: labelled vertices, undirected weighted edges, and the ways in."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import TypeAlias

import jax
import networkx as nx
import numpy as np
import numpy.typing as npt
import scipy.sparse as sp
from jaxtyping import Float, Int, Shaped

from gpjax_graph import tables
from gpjax_graph.checks import listing
from gpjax_graph.edges import Symmetrise, undirected
from gpjax_graph.labels import Labels, as_labels, distinct, refuse_lookalikes
from gpjax_graph.matrices import as_sparse, content_digest, resolution_of
from gpjax_graph.typing import (
    Array,
    Given,
    Host,
    Labelled,
    Matrix,
    PerVertex,
    Sparse,
    T,
)


@jax.tree_util.register_static
class Graph:
    """An immutable undirected graph. Weights are similarities, not distances.

    Build one with ``from_networkx``, ``from_edges`` or ``from_adjacency``. When the
    labels are exactly 0..N-1, vertex i is label i. For directed edges, each takes
    ``symmetrise="mean"``, ``"max"`` or ``"sum"`` of an edge's two directions, where an
    absent direction weighs 0.
    """

    _adjacency: Sparse
    _labels: Labels

    def __init__(self, adjacency: Sparse, labels: Labels) -> None:
        if not len(labels.values):
            raise ValueError("The graph is empty; it needs at least one vertex.")
        if not adjacency.data.all():  # a stored one may be read-only
            adjacency.eliminate_zeros()
        vars(self).update(_adjacency=adjacency, _labels=labels)

    @classmethod
    def from_edges(
        cls,
        source: Given[Labelled],
        target: Given[Labelled],
        weight: Given[npt.ArrayLike | None] = None,
        vertices: Given[Labelled] = None,
        *,
        symmetrise: Given[Symmetrise] = None,
    ) -> "Graph":
        """From the columns of an edge table.

        Repeats in one direction add. An edge listed in both directions counts once,
        and its two totals must agree. ``vertices`` lists every label, isolated
        vertices included, and sets their order; without it labels are sorted.
        """
        source, target = as_labels(source, "source"), as_labels(target, "target")
        if len(source) != len(target):
            raise ValueError(
                f"source has {len(source):,} rows and target has {len(target):,}; "
                "they need one row per edge each."
            )
        ends = np.concatenate([source, target])
        if vertices is None:
            labels = _labels_from_endpoints(ends)
        else:
            labels = Labels(as_labels(vertices, "vertices"))
        pairs = labels.positions(ends, "the edges").reshape(2, -1)
        return cls(undirected(pairs, weight, labels, symmetrise, one_way=True), labels)

    @classmethod
    def from_adjacency(
        cls,
        a: Given[Matrix],
        labels: Given[Labelled] = None,
        *,
        symmetrise: Given[Symmetrise] = None,
    ) -> "Graph":
        """From a symmetric matrix of weights, dense or sparse; 0 or masked is no edge.

        A data frame brings its own labels, unless ``labels`` replaces them.
        """
        resolution = 0.0
        if isinstance(a, np.ma.MaskedArray):
            a = a.filled(0)
        elif hasattr(a, "columns"):
            resolution = resolution_of((table := tables.read(a)).values.dtype)
            a, names = tables.named_square(table, relabelled=labels is not None)
            labels = names if labels is None else labels
        matrix, own = as_sparse(a, "adjacency matrix")
        size = matrix.shape[0]
        given = as_labels(range(size) if labels is None else labels, "labels")
        if len(given) != size:
            raise ValueError(
                f"The adjacency matrix has {size:,} rows but there are "
                f"{len(given):,} labels; give one label per row."
            )
        known, edges = Labels(given), matrix.tocoo()
        pairs = known.positions(given)[np.array(edges.coords)]
        resolution = max(resolution, own)
        return cls(
            undirected(pairs, edges.data, known, symmetrise, False, resolution), known
        )

    @classmethod
    def from_networkx(
        cls,
        g: Given[nx.Graph],
        weight: Hashable = "weight",
        *,
        symmetrise: Given[Symmetrise] = None,
    ) -> "Graph":
        """From any networkx graph, with weights from the attribute ``weight``.

        Parallel edges add. A directed graph needs ``symmetrise``, or equal directions.
        """
        if not isinstance(g, nx.Graph):
            raise TypeError(
                f"Expected a networkx graph; got {type(g).__name__}. For matrices and "
                "tables use Graph.from_adjacency or Graph.from_edges."
            )
        labels = Labels(as_labels(list(g), "the nodes"))
        edges = list(g.edges(data=True))
        source, target = [edge[0] for edge in edges], [edge[1] for edge in edges]
        weights = None
        if weight is not None and any(weight in edge[2] for edge in edges):
            weights = [edge[2].get(weight) for edge in edges]
        elif edges and weight not in (None, "weight"):
            names = sorted({name for edge in edges for name in edge[2]}, key=repr)
            raise ValueError(
                f"No edge has the attribute {weight!r}. Attributes found: "
                f"{listing(names) or 'none'}. Pass weight=None to weigh every edge 1."
            )
        pairs = np.array([labels.positions(source), labels.positions(target)])
        if g.is_directed():
            return cls(undirected(pairs, weights, labels, symmetrise), labels)
        # Each edge is listed once and runs both ways, so there is nothing to merge.
        return cls(undirected(np.sort(pairs, 0), weights, labels, None, True), labels)

    @property
    def num_vertices(self) -> int:
        return len(self._labels.values)

    @property
    def labels(self) -> Shaped[Host, " N"]:
        """The label of each vertex, in vertex order (read-only)."""
        return self._labels.values

    def positions(self, labels: Given[Labelled]) -> Int[Host, " n"]:
        """The vertex number of each label, for indexing arrays."""
        return self._labels.positions(labels)

    def index(self, labels: Given[Labelled]) -> Float[Array, "n 1"]:
        """The vertex number of each label as a float column, for ``gpx.Dataset``."""
        return jax.device_put(self.positions(labels)[:, None].astype(float))

    def laplacian(self, normalised: bool = False) -> Sparse:
        """L = D - A, or D^(-1/2) L D^(-1/2), as networkx defines them."""
        size, edges = self.num_vertices, self._adjacency
        # Self-loops cancel in D - A; leaving them out avoids cancelling in floats.
        between = edges - sp.diags_array(edges.diagonal())
        matrix = sp.csr_array(sp.diags_array(between @ np.ones(size)) - between)
        if normalised:
            degree = edges @ np.ones(size)
            scale = np.where(degree > 0, degree, np.inf) ** -0.5
            rows = np.repeat(np.arange(size), np.diff(matrix.indptr))
            matrix.data *= scale[rows] * scale[matrix.indices]
        return matrix

    @functools.cached_property
    def neighbour_list(self) -> Int[Host, "2 E"]:
        """Each ordered pair of distinct neighbours, sorted, central vertex first."""
        pairs = np.array(self._adjacency.tocoo().coords)
        pairs = np.ascontiguousarray(pairs[:, pairs[0] != pairs[1]])
        pairs.flags.writeable = False
        return pairs

    def _derived(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """``make(self, *arguments)``, computed once."""
        cache, key = vars(self).setdefault("_cache", {}), (make, arguments)
        if key not in cache:
            cache[key] = make(self, *arguments)
        return cache[key]

    @functools.cached_property
    def _digest(self) -> bytes:
        text = (
            b"" if self._labels.are_positions else repr(self.labels.tolist()).encode()
        )
        return hashlib.sha256(content_digest(self._adjacency) + text).digest()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Graph is immutable; build a new one instead.")

    def __deepcopy__(self, memo: object) -> "Graph":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        edges = self._adjacency
        return _restore, (edges.data, edges.indices, edges.indptr, self.labels)

    def __repr__(self) -> str:
        edges = (
            self._adjacency.nnz + np.count_nonzero(self._adjacency.diagonal())
        ) // 2
        return f"Graph({self.num_vertices:,} vertices, {edges:,} edges)"


def _restore(data: Host, indices: Host, indptr: Host, labels: Host) -> Graph:
    shape = (len(labels), len(labels))
    return Graph(sp.csr_array((data, indices, indptr), shape=shape), Labels(labels))


GraphLike: TypeAlias = Graph | nx.Graph


def as_graph(graph: Given[GraphLike]) -> Graph:
    return graph if isinstance(graph, Graph) else Graph.from_networkx(graph)


def as_numbered_graph(graph: Given[GraphLike]) -> Graph:
    """For callers that see only vertex numbers, where other labels would be lost."""
    converted = as_graph(graph)
    if converted is not graph and not converted._labels.are_positions:
        raise ValueError(
            "This networkx graph's nodes are not 0..N-1 (they are "
            f"{listing(converted.labels[:4].tolist(), 3)}), so vertex numbers would be "
            "ambiguous. Use graph = gpjax_graph.Graph.from_networkx(g), and "
            "graph.index(labels) for the inputs."
        )
    return converted


def in_vertex_order(table: Given[PerVertex], graph: Graph, name: str) -> Array:
    """Per-vertex rows as a dense array in the order of ``graph.labels``."""
    values = tables.in_label_order(table, graph._labels, name).values
    return values.toarray() if sp.issparse(values) else values


def _labels_from_endpoints(ends: Shaped[Host, " ends"]) -> Labels:
    labels = Labels(distinct(ends))
    found = labels.values
    refuse_lookalikes(found)
    if found.dtype != object and not labels.are_positions:
        low, high = found[0], found[-1]
        if low in (0, 1) or 0 <= low <= high < 2 * len(found):
            raise ValueError(
                f"The endpoints look like vertex numbers, but the {len(found):,} of "
                f"them run from {low} to {high}, not from 0 to {len(found) - 1}. They "
                "may start at 1, or skip isolated vertices. Pass vertices= with every "
                "vertex's label."
            )
    return labels
