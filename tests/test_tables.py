"""Graphs and tables as people hold them: the same result, or an error."""

import io

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from helpers import assert_close, column, gram
from sklearn.metrics.pairwise import rbf_kernel

from gpjax_graph import Graph, GraphKernel, aggregate_features

WEIGHTS = np.array([[0, 1, 0, 4], [1, 0, 2, 0], [0, 2, 0, 3], [4, 0, 3, 0]])


def edges_of(graph):
    matrix, names = -graph.laplacian().toarray(), list(map(str, graph.labels))
    return {(names[i], names[j]): matrix[i, j] for i, j in graph.neighbour_list.T}


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.mark.parametrize(
    "ids", [[30, 10, 40, 20], [2, 0, 3, 1], [3, 1, 4, 2], ["d", "a", "c", "b"]]
)
def test_adjacency_tables_give_the_named_graph(ids):
    table = pd.DataFrame(WEIGHTS, ids, ids)
    named, bare = table.to_csv(), table.to_csv(index=False)
    for read in (
        csv(named, index_col=0),
        csv(named, index_col=0).sort_index(),
        csv(named),
        csv(bare),
        csv(table.to_csv(header=False), header=None, index_col=0),
        pl.read_csv(named.encode()),
        pl.read_csv(bare.encode()),
    ):
        expected = edges_of(Graph.from_adjacency(WEIGHTS, ids))
        assert edges_of(Graph.from_adjacency(read)) == expected


def test_adjacency_tables_that_could_mean_two_graphs():
    with pytest.raises(ValueError, match="only one side has 'a', 'c'"):
        Graph.from_adjacency(pd.crosstab(np.array(["a", "b"]), np.array(["b", "c"])))
    with pytest.raises(ValueError, match="by name or by position"):
        Graph.from_adjacency(csv("1,0\n0,1\n1,0\n"))


@pytest.mark.parametrize(
    ("text", "pair"),
    [
        ("29001,29002\n29002,2A004", "29002 and '29002'|'29002' and 29002"),
        ("01001,01003\n01003,2A004", "'01003' and 1003|1003 and '01003'"),
        ("a, b\nb, c", "' b' and 'b'"),
        ('a, "b"\nb, "c"', "' \"b\"' and 'b'"),
        ("Lyon,Paris\nparis,Nice", "'Paris' and 'paris'"),
        ("Lyon,Nice\nNice.,Metz", "'Nice' and 'Nice.'"),
        ("x,Sa\u0303o\nS\u00e3o,y", "look like one vertex"),
        ("x,New\u00a0York\nNew York,y", "look like one vertex"),
        ("a,b\nb, ", "label is blank"),
        ("9007199254740993,5\n,6", "too large to have kept their last digits"),
    ],
)
def test_one_vertex_never_becomes_two(text, pair):
    table = csv(text, header=None)
    with pytest.raises(ValueError, match=pair):
        Graph.from_edges(table[0], table[1])


def test_declared_labels_may_look_alike():
    assert Graph.from_edges([1], ["1"], vertices=[1, "1"]).num_vertices == 2
    assert Graph.from_edges(["a"], ["A"]).num_vertices == 2


def test_huge_ids_stay_exact():
    ids = [5, 2**63, 2**63 + 1, 2**64 - 1]
    for graph in (
        Graph.from_edges(ids[:-1], ids[1:]),
        Graph.from_edges(*(np.array(part, np.uint64) for part in (ids[:-1], ids[1:]))),
        Graph.from_networkx(nx.path_graph(ids)),
    ):
        assert graph.labels.tolist() == ids
        for asked in ids, np.array(ids, np.uint64), pd.Series(ids):
            assert graph.positions(asked).tolist() == [0, 1, 2, 3]
        assert graph.positions([2**63 + 1, 5.0]).tolist() == [2, 0]


def test_round_off_is_not_asymmetry():
    weights = rbf_kernel(45 + np.random.default_rng(0).random((100, 2)), gamma=20)
    assert (weights != weights.T).any()
    laplacian = sp.csgraph.laplacian((weights + weights.T) / 2)
    graph = Graph.from_adjacency(weights)
    assert_close(graph.laplacian().toarray(), laplacian)
    kernels = GraphKernel(graph), GraphKernel(sp.csgraph.laplacian(weights))
    assert_close(*(gram(kernel, column(range(9))) for kernel in kernels), 1e-8)
    with pytest.raises(ValueError, match=r"weighs 1 in total but .* weighs 1\.000001"):
        Graph.from_adjacency([[0, 1], [1.000001, 0]])


def test_zero_and_masked_weights_are_no_edge():
    path = Graph.from_edges([0], [1], vertices=range(3))
    hidden = np.ma.masked_equal([[0, 1, 9], [1, 0, 9], [9, 9, 0]], 9)
    for graph in (
        Graph.from_edges([0, 1], [1, 2], [1, 0]),
        Graph.from_networkx(nx.Graph([(0, 1, {"weight": 1}), (1, 2, {"weight": 0})])),
        Graph.from_adjacency(hidden),
    ):
        assert graph == path and graph.neighbour_list.tolist() == [[0, 1], [1, 0]]
    with pytest.raises(ValueError, match=r"edge \(1, 2\) is missing"):
        Graph.from_edges([0, 1], [1, 2], hidden[0, 1:])
    with pytest.raises(ValueError, match="label is missing"):
        Graph.from_edges([0, 1], hidden[0, 1:])
    with pytest.raises(ValueError, match="NaN"):
        GraphKernel(np.ma.masked_equal([[1, -1], [-1, 1]], -1))
    assert np.isnan(aggregate_features(hidden[0], path)).tolist() == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("how", "both", "one"), [("mean", 2, 2.5), ("max", 3, 5), ("sum", 4, 5)]
)
def test_symmetrise(how, both, one):
    rows = [("a", "b", 1), ("b", "a", 3), ("b", "c", 5), ("c", "c", 7)]
    network = nx.MultiDiGraph()
    network.add_weighted_edges_from(rows)
    expected = Graph.from_edges(["a", "b", "c"], ["b", "c", "c"], [both, one, 7])
    assert Graph.from_networkx(network, symmetrise=how) == expected
    assert Graph.from_edges(*zip(*rows, strict=True), symmetrise=how) == expected
    table = nx.to_pandas_adjacency(network)
    assert Graph.from_adjacency(table, symmetrise=how) == expected
    with pytest.raises(ValueError, match="symmetrise must be one of"):
        Graph.from_adjacency(table, symmetrise=True)


def test_rows_per_vertex_from_any_library():
    graph, table = Graph.from_adjacency(WEIGHTS), pd.DataFrame({"x": [3.0, 0, 9, 6]})
    expected = aggregate_features(table.to_numpy(), graph)
    shuffled = table.sort_values("x")
    for same in (
        table,
        pl.DataFrame({"x": table.x.tolist()}),
        shuffled.rename_axis("id"),
    ):
        assert_close(aggregate_features(same, graph), expected)
    with pytest.raises(ValueError, match="labels or row numbers left over"):
        aggregate_features(shuffled, graph)


def test_an_unknown_label_is_shown_beside_its_other_spelling():
    graph = Graph.from_edges(["01001"], ["01003"])
    with pytest.raises(ValueError, match="writes 1003 as '01003'"):
        graph.index([1003])
