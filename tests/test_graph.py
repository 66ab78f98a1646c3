import copy
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import assert_close

from gpjax_graph import Graph, GraphKernel


def dense(graph, **options):
    return graph.laplacian(**options).toarray()


@pytest.mark.parametrize("seed", range(5))
def test_every_way_in_gives_networkx_laplacians(seed):
    rng = np.random.default_rng(seed)
    g = nx.MultiGraph()
    g.add_nodes_from(rng.permutation(12).tolist())
    ends, weights = np.sort(rng.integers(10, size=(2, 25)), axis=0), rng.random(25)
    g.add_weighted_edges_from(zip(*ends.tolist(), weights, strict=True))
    adjacency = nx.to_scipy_sparse_array(g, nodelist=list(g))
    for graph in (
        Graph.from_networkx(g),
        Graph.from_edges(*ends, weights, vertices=list(g)),
        Graph.from_adjacency(adjacency, labels=list(g)),
        Graph.from_adjacency(nx.to_pandas_adjacency(g).iloc[:, ::-1]),
        Graph.from_adjacency(adjacency.toarray(), labels=list(g)),
    ):
        assert graph.labels.tolist() == list(range(12))
        assert_close(dense(graph), nx.laplacian_matrix(g, range(12)).toarray())
        expected = nx.normalized_laplacian_matrix(g, range(12)).toarray()
        assert_close(dense(graph, normalised=True), expected)


def test_insertion_order_does_not_renumber_vertices():
    assert dense(
        Graph.from_networkx(nx.Graph([(0, 2), (1, 2)]))
    ).diagonal().tolist() == [1, 1, 2]


def test_kernel_refuses_networkx_graph_with_other_labels():
    with pytest.raises(ValueError, match=r"Graph\.from_networkx"):
        GraphKernel(nx.path_graph("abc"))


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "$c$"],
        [(0, 1), (2, 3), (1, 1)],
        [6037, 1001, 48201],
        [1, "one", 2.5],
        list(pd.date_range("2020", periods=3)),
    ],
)
def test_labels_of_any_type(labels):
    graph = Graph.from_networkx(nx.path_graph(labels))
    assert graph.labels.tolist() == labels
    assert graph.positions(labels[::-1]).tolist() == [2, 1, 0]
    assert graph.positions(pd.Series(labels)).tolist() == [0, 1, 2]
    index = graph.index(labels[1])
    assert index.dtype == float and index.tolist() == [[1.0]]
    table = Graph.from_edges(pd.Series(labels[:2]), labels[1:])
    order = table.positions(labels)
    assert_close(dense(table)[np.ix_(order, order)], dense(graph))


@pytest.mark.parametrize(
    "dtype", ["int8", "uint64", "float32", "Int64", "category", object]
)
def test_endpoint_dtypes(dtype):
    source, target = pd.Series([2, 0], dtype=dtype), pd.Series([1, 1], dtype=dtype)
    assert Graph.from_edges(source, target) == Graph.from_networkx(nx.path_graph(3))


@pytest.mark.parametrize("ends", [([1, 2], [2, 3]), ([0, 1], [1, 9]), ([2, 3], [3, 4])])
def test_endpoints_that_look_like_indices_are_ambiguous(ends):
    with pytest.raises(ValueError, match="vertices="):
        Graph.from_edges(*ends)
    assert Graph.from_edges(*ends, vertices=range(10)).num_vertices == 10


def test_counties_need_vertices(public_graph):
    graph = public_graph("us_counties")
    with pytest.raises(ValueError, match="vertices="):
        Graph.from_edges(*graph.neighbour_list)
    assert Graph.from_edges(*graph.neighbour_list, vertices=graph.labels) == graph


def test_repeats_add_and_opposite_directions_merge():
    graph = Graph.from_edges([0, 0, 1, 2], [1, 1, 0, 1], [1, 2, 3, 5])
    assert dense(graph).tolist() == [[3, -3, 0], [-3, 8, -5], [0, -5, 5]]
    for weights in [1, 2], [0, 2]:
        with pytest.raises(ValueError, match="not symmetric"):
            Graph.from_edges([0, 1], [1, 0], weights)


def test_weight_attributes():
    g = nx.Graph([(0, 1, {"flow": 3.0}), (1, 2, {"flow": 4.0})])
    assert dense(Graph.from_networkx(g))[1, 1] == 2
    assert dense(Graph.from_networkx(g, "flow"))[1, 1] == 7
    with pytest.raises(ValueError, match=r"'flwo'.*'flow'"):
        Graph.from_networkx(g, "flwo")
    g.edges[0, 1]["weight"] = 5
    assert dense(Graph.from_networkx(g, None))[1, 1] == 2
    with pytest.raises(ValueError, match=r"\(1, 2\) is missing"):
        Graph.from_networkx(g)


def test_directed_graphs_must_be_symmetric():
    path = nx.path_graph(3)
    assert Graph.from_networkx(path.to_directed()) == Graph.from_networkx(path)
    with pytest.raises(ValueError, match="symmetrise="):
        Graph.from_networkx(nx.DiGraph([(0, 1)]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Graph.from_edges([0], [1], [-1]), "negative"),
        (lambda: Graph.from_edges([0], [1], [np.nan]), "missing"),
        (lambda: Graph.from_edges([0], [1], pd.Series([pd.NA])), "missing"),
        (lambda: Graph.from_edges([0], [1], [1, 2]), "one number for each"),
        (lambda: Graph.from_edges([0, 1], [1]), "one row per edge"),
        (lambda: Graph.from_edges(["a", None], ["b", "a"]), "label is missing"),
        (lambda: Graph.from_edges([0, np.nan], [1, 0]), "label is missing"),
        (lambda: Graph.from_edges(["a"], ["b"], vertices=["a"]), "Unknown.*'b'"),
        (lambda: Graph.from_edges([5], [7], vertices=[5, 7, 5]), "repeat: 5"),
        (lambda: Graph.from_edges([], []), "empty"),
        (lambda: Graph.from_networkx(nx.Graph()), "empty"),
        (lambda: Graph.from_adjacency([[0, 1], [0, 0]]), "not symmetric"),
        (lambda: Graph.from_adjacency(np.ones((2, 3))), "square"),
        (lambda: Graph.from_adjacency(sp.eye(2), ["a"]), "one label per row"),
    ],
)
def test_bad_graphs(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_unknown_labels_are_listed_together():
    with pytest.raises(ValueError, match="'x', 'y'"):
        Graph.from_networkx(nx.path_graph("abc")).index(["y", "a", "x"])
    with pytest.raises(ValueError, match=r"-1, 1\.5, 3"):
        Graph.from_networkx(nx.path_graph(3)).index([3, -1, 1.5])


def test_a_mask_is_not_taken_for_labels():
    with pytest.raises(ValueError, match="mask"):
        Graph.from_networkx(nx.path_graph(3)).index([True, False, True])


def test_immutable_and_copyable():
    adjacency = np.array([[0, 2.0], [2, 0]])
    graph = Graph.from_adjacency(adjacency, ["a", "b"])
    adjacency[:] = 0
    graph.laplacian().data[:] = 0
    assert dense(graph)[0, 0] == 2
    with pytest.raises(AttributeError):
        graph.num_vertices = 3
    with pytest.raises(ValueError, match="read-only"):
        graph.labels[0] = "z"
    assert pickle.loads(pickle.dumps(graph)) == copy.deepcopy(graph) == graph
    assert graph != Graph.from_adjacency([[0, 2], [2, 0]], ["a", "c"])
