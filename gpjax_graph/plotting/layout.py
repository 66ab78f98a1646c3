"""Coordinates for a graph that has none."""

import networkx as nx
import numpy as np
import scipy.sparse as sp
from jaxtyping import Float

from gpjax_graph.graph import Graph
from gpjax_graph.typing import Host, Sparse

_PIVOTS = 16
_RING = 8  # components up to this size are drawn as rings
_SPRINGS = 400  # graphs up to this size are refined with springs


def layout(graph: Graph) -> Float[Host, "N 2"]:
    """Each component by its hop distances, packed in rows from the largest down."""
    size, pairs = graph.num_vertices, graph.neighbour_list
    edges = sp.csr_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(size, size))
    component = sp.csgraph.connected_components(edges, connection="strong")[1]
    sizes, order = np.bincount(component), np.argsort(component, kind="stable")
    starts, edges = np.cumsum(sizes) - sizes, edges[order][:, order]
    owner = component[order]
    angle = 2 * np.pi * (np.arange(size) - starts[owner]) / sizes[owner]
    points = 0.5 + 0.5 * np.column_stack([np.cos(angle), np.sin(angle)]) * (
        sizes[owner, None] > 1
    )
    extents = np.ones((len(sizes), 2))
    for k in np.flatnonzero(sizes > _RING):
        part = slice(starts[k], starts[k] + sizes[k])
        placed = _connected(edges[part, part], refine=size <= _SPRINGS)
        points[part] = (placed - placed.min(axis=0)) / np.ptp(placed, axis=0).max()
        extents[k] = points[part].max(axis=0)
    sides = np.sqrt(sizes)
    boxes = sides[:, None] * extents + 0.03 * sides.max() + 0.5
    row_width = max(boxes[:, 0].max(), 1.2 * np.sqrt(boxes.prod(axis=1).sum()))
    corners, x, y, height = np.empty((len(sizes), 2)), 0.0, 0.0, 0.0
    for k in np.argsort(-sizes, kind="stable"):
        if x + boxes[k, 0] > row_width:
            x, y, height = 0.0, y + height, 0.0
        corners[k] = x, y
        x, height = x + boxes[k, 0], max(height, boxes[k, 1])
    return ((points * sides[owner, None] + corners[owner]) * [1, -1])[np.argsort(order)]


def _connected(edges: Sparse, refine: bool) -> Float[Host, "n 2"]:
    """Pivot MDS (Brandes and Pich, 2006)."""
    size = edges.shape[0]
    squares, nearest, pivot = [], np.full(size, np.inf), 0
    for _ in range(min(_PIVOTS, size)):
        hops = sp.csgraph.dijkstra(edges, indices=pivot)
        squares.append(hops**2)
        nearest = np.minimum(nearest, hops)
        pivot = int(np.argmax(nearest))
    centred = np.column_stack(squares)
    centred -= centred.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    spreads, axes = np.linalg.eigh(centred.T @ centred)
    points = (
        centred
        @ axes[:, :-3:-1]
        / np.maximum(spreads[:-3:-1], 1e-9 * spreads[-1]) ** 0.25
    )
    # Vertices at equal distances from every pivot would hide each other.
    points /= np.abs(points).max()
    points += np.random.default_rng(0).normal(0, 0.1 / np.sqrt(size), points.shape)
    if not refine:
        return points
    springs = nx.spring_layout(nx.Graph(edges), pos=dict(enumerate(points)), seed=0)
    return np.array([springs[k] for k in range(size)])
