import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import assert_close, column, random_graph

from gpjax_graph import Graph
from gpjax_graph.aggregation import (
    NeighbourAggregation,
    ScaledSumNeighbours,
    aggregate_features,
)

DIVISORS = {
    "sum": lambda d: 1 + 0 * d,
    "mean": lambda d: d + 1,
    "sqrt": lambda d: np.sqrt(d + 1),
    "constant_fixed": lambda d: d.mean() + 0 * d,
    "constant_learnable": lambda d: d.mean() + 0 * d,
}


@pytest.mark.parametrize("mode", DIVISORS)
@pytest.mark.parametrize("seed", range(2))
def test_values_and_gradients_match_dense_sums(mode, seed):
    graph, rng = random_graph(40, seed), np.random.default_rng(seed)
    linked = graph.laplacian().toarray() < 0
    assert np.array_equal(graph.neighbour_list, np.nonzero(linked))
    divisor = DIVISORS[mode](linked.sum(axis=1))[:, None]
    module = NeighbourAggregation.parse(mode).pre_fit(graph)

    on_edges = (np.arange(40)[:, None] == graph.neighbour_list[0]) / divisor
    x = rng.standard_normal((linked.sum(), 2, 3))
    assert_close(module(x, graph), np.tensordot(on_edges, x, 1))
    assert_close(
        jax.jit(lambda *a: module.forward(*a))(x, graph), np.tensordot(on_edges, x, 1)
    )
    assert_close(jax.jacrev(module)(x[:, 0, 0], graph), on_edges)

    two_hops = np.linalg.matrix_power((linked + np.eye(40)) / divisor, 2)
    features = rng.standard_normal((40, 3))
    assert_close(aggregate_features(features, graph, mode, hops=2), two_hops @ features)
    jacobian = jax.jit(jax.jacrev(lambda x: aggregate_features(x, graph, module, 2)))
    assert_close(jacobian(features[:, 0]), two_hops)


def test_loops_parallel_edges_and_weights_do_not_count():
    graph = Graph.from_edges([0, 0, 1, 1], [1, 1, 1, 2], [5, 2, 9, 0.1])
    assert aggregate_features([1, 10, 100], graph, "sum").tolist() == [11, 111, 110]
    assert_close(aggregate_features(np.full(3, 7), graph), np.full(3, 7.0))


def test_pre_fit_pools_graphs_and_returns_a_new_module():
    module = ScaledSumNeighbours()
    assert module.pre_fit([nx.path_graph(3), nx.complete_graph(5)]).scale == 24 / 8
    assert module.scale == module.pre_fit(nx.empty_graph(3)).scale == 1
    mean = NeighbourAggregation.parse("mean")
    assert mean.pre_fit(nx.path_graph(3)) is mean
    assert mean(np.zeros((0, 2)), nx.empty_graph(3)).tolist() == [[0, 0]] * 3


@pytest.mark.parametrize(("learnable", "expected"), [(False, 2.0), (True, 3.0)])
def test_only_a_learnable_scale_trains(learnable, expected):
    graph = Graph.from_networkx(nx.cycle_graph(5))
    module, _ = gpx.fit(
        model=ScaledSumNeighbours(learnable).pre_fit(graph),
        objective=lambda m, d: jnp.sum((aggregate_features(d.X, graph, m) - d.y) ** 2),
        train_data=gpx.Dataset(column(np.ones(5)), column(np.ones(5))),
        optim=optax.adamw(0.05, weight_decay=1e-3),
        num_iters=400,
        verbose=False,
    )
    assert module.scale == pytest.approx(expected, rel=1e-2 if learnable else 0)


def test_a_fixed_scale_is_not_silently_lost_on_loading(tmp_path):
    eqx.tree_serialise_leaves(
        tmp_path / "s", ScaledSumNeighbours().pre_fit(nx.cycle_graph(4))
    )
    with pytest.raises(RuntimeError, match="changed shape"):
        eqx.tree_deserialise_leaves(tmp_path / "s", ScaledSumNeighbours())


def test_a_custom_module_sees_each_vertex_in_its_own_neighbourhood():
    class Largest(NeighbourAggregation):
        def forward(self, x, graph):
            return jax.ops.segment_max(x, graph.neighbour_list[0], graph.num_vertices)

    result = aggregate_features([5, 1, 2, 3], nx.path_graph(4), Largest())
    assert result.tolist() == [5, 5, 3, 3]


def test_tables_are_aligned_by_label_and_nan_stays_local():
    graph = Graph.from_edges(["a"], ["b"], vertices=["a", "b", "c"])
    table = pd.DataFrame({"x": np.float32([4, 2, np.nan])}, index=["c", "b", "a"])
    result = aggregate_features(table, graph)
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result[:, 0], [np.nan, np.nan, 4])


def test_errors():
    graph = nx.path_graph(3)
    with pytest.raises(ValueError, match="'constant_fixed'"):
        NeighbourAggregation.parse("max")
    with pytest.raises(ValueError, match="one row per pair"):
        NeighbourAggregation.parse("sum")(np.ones(3), graph)
    with pytest.raises(ValueError, match="one row per vertex"):
        aggregate_features(np.ones(4), graph)
    with pytest.raises(ValueError, match="hops"):
        aggregate_features(np.ones(3), graph, hops=-1)
    with pytest.raises(TypeError, match="abstract"):
        NeighbourAggregation()
