import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, dense_kernel, frozen, grid, matern, random_graph

from gpjax_graph import Graph, GraphKernel
from gpjax_graph.estimators import GraphGPRegressor
from gpjax_graph.plotting import (
    plot_correlation,
    plot_filter,
    plot_prediction,
    plot_values,
)

NAMES = ["$a_$", "b", "c", "d"]
GRAPH = Graph.from_networkx(nx.path_graph(NAMES))
POINTS = {name: (k, k**2) for k, name in reversed(list(enumerate(NAMES)))}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def colours(ax):
    return np.asarray(ax.collections[0].get_array())


def test_values_and_coordinates_follow_labels():
    given = plt.subplots()[1]
    ax = plot_values(
        GRAPH, pd.Series([4, 3, 2, 1], NAMES[::-1]), coordinates=POINTS, ax=given
    )
    assert ax is given and colours(ax).tolist() == [1, 2, 3, 4]
    assert ax.collections[0].get_offsets().tolist() == [[0, 0], [1, 1], [2, 4], [3, 9]]
    with pytest.raises(ValueError, match="one row per vertex"):
        plot_values(GRAPH, [1, 2])


def test_prediction_marks_the_observed_vertices():
    axes = plot_prediction(
        GRAPH, [1, 2, 3, 4], [5, 6, 7, 8], observed=["c"], coordinates=POINTS
    )
    assert [colours(ax)[0] for ax in axes] == [1, 5]
    assert all(ax.collections[-1].get_offsets().tolist() == [[2, 4]] for ax in axes)
    assert [ax.collections[-1].get_array().tolist() for ax in axes] == [[3], [7]]


def test_correlation_and_plain_text_labels():
    ax = plot_correlation(GRAPH, GraphKernel(GRAPH), "$a_$")
    ax.figure.canvas.draw()  # as mathtext, this label would not parse
    assert "$a_$" in ax.get_title()
    assert_close(colours(ax), dense_kernel(GRAPH, matern(1, 1), normalise="vertex")[0])


def test_correlation_on_a_large_graph_is_the_same_by_both_methods():
    graph = grid(110)
    sparse, resolvent = (
        colours(
            plot_correlation(
                graph, GraphKernel(graph, lengthscale=9.0, smoothness=nu), 500
            )
        )
        for nu in (frozen(2), 2.0)
    )
    assert_close(sparse, resolvent, 1e-5)


def test_filter_of_a_fitted_estimator():
    fitted = GraphGPRegressor(GRAPH).fit(NAMES, [1, 2, 3, 5])
    x, y = plot_filter(fitted).lines[0].get_data()
    shown = np.isfinite(y)
    assert_close(
        y[shown], matern(fitted.lengthscale_, fitted.smoothness_)(x[shown]), 1e-3
    )


@pytest.mark.parametrize(
    "graph", [grid(8), grid(60), random_graph(30), Graph.from_adjacency([[0]])]
)
def test_layout_keeps_neighbours_close(graph):
    points = np.asarray(plot_values(graph, graph.labels).collections[0].get_offsets())
    assert np.isfinite(points).all() and len(np.unique(points, axis=0)) == len(points)
    lengths = np.linalg.norm(np.subtract(*points[graph.neighbour_list]), axis=1)
    assert lengths.sum() <= 0.25 * len(lengths) * np.ptp(points, axis=0).max()
