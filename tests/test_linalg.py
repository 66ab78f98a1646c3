"""The sparse building blocks against dense NumPy."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_close, grid, random_graph

from gpjax_graph import Graph
from gpjax_graph.linalg import blocks
from gpjax_graph.linalg.elimination import amalgamated, edge_cliques, eliminate
from gpjax_graph.linalg.frontal import Frontal
from gpjax_graph.linalg.shifted import ShiftedLaplacian

GRAPHS = [
    *(random_graph(300, seed) for seed in range(3)),
    grid(25),
    Graph.from_networkx(nx.barabasi_albert_graph(1200, 12, seed=0)),
    Graph.from_networkx(nx.empty_graph(70)),
    Graph.from_networkx(nx.empty_graph(1)),
]


@pytest.mark.parametrize("graph", GRAPHS)
def test_elimination_bounds_the_true_fill(graph):
    matrix = graph.laplacian() + sp.eye_array(graph.num_vertices)
    order = eliminate(edge_cliques(matrix))
    sequence = np.argsort(order.front, kind="stable")
    fill = np.count_nonzero(np.linalg.cholesky(matrix[sequence][:, sequence].toarray()))
    assert fill <= order.entries <= 2 * fill + 1200


@pytest.mark.parametrize("graph", GRAPHS)
def test_entries_of_a_complex_shifted_inverse(graph):
    matrix, size, shift = graph.laplacian(), graph.num_vertices, 0.01 + 0.02j
    expected = np.linalg.inv(matrix.toarray() + shift * np.eye(size))
    frontal = Frontal(matrix, amalgamated(eliminate(edge_cliques(matrix))))
    buffer = np.empty(frontal.size, complex)
    frontal.factorise(shift, buffer)
    rows, columns = (
        np.random.default_rng(k).permutation(size)[: 20 * k] for k in (1, 2)
    )
    assert_close(frontal.inverse_columns(buffer, columns), expected[:, columns])
    solvers = blocks.InverseBlocks(frontal)
    for method in solvers._by_columns, solvers._by_paths:
        for pair in (rows, rows), (rows, columns), (columns, rows):
            assert_close(method(*pair)(shift, buffer), expected[np.ix_(*pair)])
    assert_close(frontal.inverse_diagonal(buffer), expected.diagonal())


@pytest.mark.parametrize("power", [1, 2, 3])
def test_interpolated_traces(power):
    matrix = random_graph(300).laplacian()
    values, shifted = (
        np.linalg.eigvalsh(matrix.toarray()).clip(0),
        ShiftedLaplacian(matrix),
    )
    for u in np.linspace(-7, 8, 23):
        q = 1 / (1 + values * np.exp(-u))
        expected = [-np.log(q).sum(), np.sum(q**power)]
        assert_close(
            shifted.logdet_and_trace(float(u), power, 0), expected, 0, rtol=1e-6
        )
        slopes = [np.sum(q - 1), power * np.sum(q**power * (1 - q))]
        assert_close(shifted.logdet_and_trace(float(u), power, 1), slopes, 1e-4)
