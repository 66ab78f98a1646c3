"""Graph: labelled vertices, undirected weighted edges, and the ways in."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias

import jax
import networkx as nx
import numpy as np
import numpy.typing as npt
import scipy.sparse as sp
from jaxtyping import Float, Int, Shaped

from gpjax_graph.checks import listing
from gpjax_graph.labels import Labels, as_labels, distinct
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
    labels are exactly 0..N-1, vertex i is label i.
    """

    _adjacency: Sparse
    _labels: Labels

    def __init__(self, adjacency: Sparse, labels: Labels) -> None:
        if not len(labels.values):
            raise ValueError("The graph is empty; it needs at least one vertex.")
        vars(self).update(_adjacency=adjacency, _labels=labels)

    @classmethod
    def from_edges(
        cls,
        source: Given[Labelled],
        target: Given[Labelled],
        weight: Given[npt.ArrayLike | None] = None,
        vertices: Given[Labelled] = None,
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
        rows, columns = labels.positions(ends, "the edges").reshape(2, -1)
        return cls(_undirected(rows, columns, weight, labels, one_way=True), labels)

    @classmethod
    def from_adjacency(
        cls, a: Given[Matrix], labels: Given[Labelled] = None
    ) -> "Graph":
        """From a symmetric matrix of weights, dense or sparse; zero means no edge.

        A pandas table brings its own labels, unless ``labels`` replaces them.
        """
        if hasattr(a, "columns"):
            if set(a.columns) == set(a.index):
                a = a.loc[:, a.index]
            labels = a.index if labels is None else labels
        matrix, resolution = as_sparse(a, "adjacency matrix")
        size = matrix.shape[0]
        given = as_labels(range(size) if labels is None else labels, "labels")
        if len(given) != size:
            raise ValueError(
                f"The adjacency matrix has {size:,} rows but there are "
                f"{len(given):,} labels; give one label per row."
            )
        known = Labels(given)
        edges = matrix.tocoo()
        rows, columns = known.positions(given)[np.array(edges.coords)]
        return cls(_undirected(rows, columns, edges.data, known, resolution), known)

    @classmethod
    def from_networkx(cls, g: Given[nx.Graph], weight: Hashable = "weight") -> "Graph":
        """From any networkx graph, with weights from the attribute ``weight``.

        Parallel edges add. A directed graph must have every edge in both directions.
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
        rows, columns = labels.positions(source), labels.positions(target)
        if not g.is_directed():
            rows, columns = np.minimum(rows, columns), np.maximum(rows, columns)
        one_way = not g.is_directed()
        return cls(_undirected(rows, columns, weights, labels, one_way=one_way), labels)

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
            f"{listing(list(graph), 3)}), so vertex numbers would be ambiguous. Use "
            "graph = gpjax_graph.Graph.from_networkx(g), and graph.index(labels) for "
            "the inputs."
        )
    return converted


def in_vertex_order(table: Given[PerVertex], graph: Graph, name: str) -> Array:
    """Per-vertex rows as an array in the order of ``graph.labels``.

    A mapping is read by key, and a pandas object by its index unless that is just
    0..N-1. Other rows are taken to be in order already.
    """
    keys = None
    if isinstance(table, Mapping):
        keys, table = list(table), list(table.values())
    elif hasattr(table, "iloc") and list(table.index) != list(range(len(table))):
        keys = table.index
    table = table.toarray() if sp.issparse(table) else table
    rows = table if isinstance(table, jax.Array) else np.asarray(table)
    if rows.shape[:1] != (graph.num_vertices,):
        raise ValueError(
            f"{name} needs one row per vertex, which makes {graph.num_vertices:,}; got "
            f"shape {rows.shape}."
        )
    if keys is None:
        return rows
    positions = graph._labels.positions(keys, f"the index of {name}")
    if np.bincount(positions).max() > 1:
        raise ValueError(f"The index of {name} repeats a vertex; list each one once.")
    return rows[np.argsort(positions)]


def _labels_from_endpoints(ends: Shaped[Host, " ends"]) -> Labels:
    labels = Labels(distinct(ends))
    found = labels.values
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


def _checked_weights(
    weight: Given[npt.ArrayLike | None], count: int, name_edge: Callable[[np.intp], str]
) -> Float[Host, " edges"]:
    if weight is None:
        return np.ones(count)
    try:
        weights = np.asarray(weight).astype(float, casting="unsafe")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Edge weights must be numbers, with none missing ({error}). Convert or "
            "fill them, or pass weight=None to weigh every edge 1."
        ) from None
    if weights.shape != (count,):
        raise ValueError(
            f"weight has shape {weights.shape}; it needs one number for each of the "
            f"{count:,} edges."
        )
    if not (finite := np.isfinite(weights)).all():
        raise ValueError(
            f"The weight of edge {name_edge(np.argmin(finite))} is missing or not "
            "finite. Give every edge a weight, or pass weight=None to weigh each 1."
        )
    if (weights < 0).any():
        raise ValueError(
            f"The weight of edge {name_edge(np.argmin(weights))} is negative. Weights "
            "are similarities: drop such edges or use a non-negative transform. If "
            "this matrix is a Laplacian, pass it straight to the kernel."
        )
    return weights


def _undirected(
    rows: Int[Host, " edges"],
    columns: Int[Host, " edges"],
    weight: Given[npt.ArrayLike | None],
    labels: Labels,
    resolution: float = 0.0,
    one_way: bool = False,
) -> Sparse:
    """The symmetric adjacency. ``one_way`` allows edges listed in one direction."""

    def name(row: np.integer, column: np.integer) -> str:
        return str(tuple(labels.values[[row, column]].tolist()))

    weights = _checked_weights(weight, len(rows), lambda k: name(rows[k], columns[k]))
    resolution = max(resolution, resolution_of(getattr(weight, "dtype", float)))
    shape = (len(labels.values),) * 2
    ends = np.r_[rows, columns].astype(np.int32), np.r_[columns, rows].astype(np.int32)

    def totals(values: Float[Host, " edges"]) -> Sparse:
        """Each direction's total, as the real and the imaginary part."""
        return sp.csr_array((np.r_[values, 1j * values], ends), shape=shape)

    both = totals(weights)
    forward, backward = both.data.real, both.data.imag
    larger = np.maximum(forward, backward)
    unequal = np.abs(forward - backward) > max(8 * resolution, 1e-12) * larger
    if one_way:
        # A listed weight of zero differs from a direction that is not listed.
        listed = both.data if weights.all() else totals(np.ones(len(rows))).data
        unequal &= (listed.real > 0) & (listed.imag > 0)
    if unequal.any():
        k = np.argmax(unequal)
        row, column = np.searchsorted(both.indptr, k, "right") - 1, both.indices[k]
        raise ValueError(
            f"The edges are not symmetric: {name(row, column)} weighs {forward[k]:g} "
            f"in total but {name(column, row)} weighs {backward[k]:g}. Make the graph "
            "undirected: list each edge once, or use g.to_undirected() or "
            "(A + A.T) / 2."
        )
    return sp.csr_array((larger, both.indices, both.indptr), shape=shape)
