"""The sparse building blocks against dense NumPy."""

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_close, grid, random_graph

from gpjax_graph import Graph
from gpjax_graph.linalg.shifted import ShiftedLaplacian
from gpjax_graph.linalg.sparse import blocks
from gpjax_graph.linalg.sparse.factor import SparseFactor
from gpjax_graph.linalg.sparse.fronts import Fronts, factor_numbers
from gpjax_graph.linalg.sparse.ordering import eliminate

GRAPHS = [
    *(random_graph(300, seed) for seed in range(3)),
    grid(25),
    Graph.from_networkx(nx.barabasi_albert_graph(1200, 12, seed=0)),
    Graph.from_networkx(nx.empty_graph(70)),
    Graph.from_networkx(nx.empty_graph(1)),
]


def fronts_of(matrix):
    return Fronts(matrix, eliminate(matrix))


@pytest.mark.parametrize("graph", GRAPHS)
def test_the_ordering_bounds_the_true_fill_and_the_memory(graph):
    matrix = graph.laplacian() + sp.eye_array(graph.num_vertices)
    order, fronts = eliminate(matrix), fronts_of(matrix)
    sequence = np.argsort(order.front, kind="stable")
    fill = np.count_nonzero(np.linalg.cholesky(matrix[sequence][:, sequence].toarray()))
    entries = np.sum(order.pivots * (order.widths - (order.pivots - 1) / 2))
    assert fill <= entries <= 2 * fill + 1200
    panels = SparseFactor(fronts, matrix.diagonal()[:, None, None]).panels
    assert fronts.size + sum(panel.size for panel in panels) <= factor_numbers(order)


@pytest.mark.parametrize("graph", GRAPHS)
def test_entries_of_a_complex_shifted_inverse(graph):
    matrix, size, shift = graph.laplacian(), graph.num_vertices, 0.01 + 0.02j
    expected = np.linalg.inv(matrix.toarray() + shift * np.eye(size))
    solvers = blocks.InverseBlocks(fronts_of(matrix), matrix.diagonal())
    rows, columns = (
        np.random.default_rng(k).permutation(size)[: 20 * k] for k in (1, 2)
    )
    for method in solvers._by_columns, solvers._by_paths:
        for pair in (rows, rows), (rows, columns), (columns, rows):
            assert_close(method(*pair)(shift, None), expected[np.ix_(*pair)])
    diagonal = solvers.factorise(shift).selected_inverse().diagonal
    assert_close(diagonal, expected.diagonal())


@pytest.mark.parametrize("graph", GRAPHS[2:4])
@pytest.mark.parametrize("b", [1, 2, 3])
def test_several_unknowns_per_vertex(graph, b):
    matrix, size, rng = graph.laplacian(), graph.num_vertices, np.random.default_rng(b)
    small, flip = 0.1 * rng.standard_normal((size, b, b)), np.eye(b)[::-1]
    small = small + small.mT + flip
    whole = 2 * np.kron(matrix.toarray(), flip) + sp.block_diag(small).toarray()
    diagonal = small + 2 * matrix.diagonal()[:, None, None] * flip
    factor = SparseFactor(fronts_of(matrix), diagonal, 2.0)
    inverse = np.linalg.inv(whole)
    rhs, selected = rng.standard_normal((size, b, 2)), factor.selected_inverse(True)
    assert_close(factor.logdet, np.linalg.slogdet(whole)[1])
    assert factor.count_negative() == np.sum(np.linalg.eigvalsh(whole) < 0)
    assert_close(factor.solve(rhs).reshape(-1, 2), inverse @ rhs.reshape(-1, 2))
    across, edges = inverse[b - 1 :: b, ::b], matrix - sp.diags_array(matrix.diagonal())
    wanted = inverse[::b, ::b], across, 2 * edges @ across
    assert_close(np.array(selected), np.array([part.diagonal() for part in wanted]))


@pytest.mark.parametrize("power", [1, 2, 3])
def test_interpolated_traces(power):
    matrix = random_graph(300).laplacian()
    values = np.r_[0, 0, 0, np.linalg.eigvalsh(matrix.toarray())[3:]]
    components = sp.csgraph.connected_components(matrix)[1]
    shifted = ShiftedLaplacian(matrix, values[-1], fronts_of(matrix), components, 1e-14)
    for u in np.linspace(-30, 8, 23):
        q = 1 / (1 + values * np.exp(-u))
        logdet, trace = shifted.logdet_and_trace(u, power)
        assert_close(logdet, -np.log(q).sum(), 1e-7)
        assert_close(trace, np.sum(q**power), 0, rtol=1e-7)
        slopes = [np.sum(q - 1), power * np.sum(q**power * (1 - q))]
        assert_close(shifted.logdet_and_trace(u, power, 1), slopes, 1e-6 * trace)
