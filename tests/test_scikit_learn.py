"""scikit-learn's own checks of an estimator."""

import networkx as nx
import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPClassifier, GraphGPRegressor

LINE = Graph.from_networkx(nx.path_graph(60))
# These want X validated as a table of numbers, or predictions from several columns.
FOR_TABLES = [
    "n_features_in",
    "complex_data",
    "empty_data_messages",
    "nan_inf",
    "sparse",
    "fit2d_predict1d",
    "fit1d",
    "_train",
]
ON_PURPOSE = {
    "check_supervised_y_2d": "GPJax's users hold y as a column, so it gets no warning",
    "check_sample_weight_equivalence_on_dense_data": "copies are not replicates",
}


def first_column_as_a_vertex(positions):
    """The checks make up tables of real numbers."""

    def patched(graph, table):
        column = np.asarray(table, float).reshape(len(np.asarray(table)), -1)[:, 0]
        return positions(graph, np.clip(np.round(30 + 5 * column), 0, 59))

    return patched


@parametrize_with_checks(
    [
        kind(LINE, kernel="matern", normalise="mean", smoothness=1)
        for kind in (GraphGPRegressor, GraphGPClassifier)
    ],
    expected_failed_checks=lambda _: ON_PURPOSE,
)
def test_estimator_checks(estimator, check, monkeypatch):
    name = getattr(check, "func", check).__name__
    if any(part in name for part in FOR_TABLES):
        pytest.skip("X is vertex labels")
    own = type(estimator).__sklearn_tags__

    def takes_tables(self):
        tags = own(self)
        tags.input_tags.one_d_array = tags.input_tags.categorical = False
        return tags

    monkeypatch.setattr(type(estimator), "__sklearn_tags__", takes_tables)
    monkeypatch.setattr(Graph, "positions", first_column_as_a_vertex(Graph.positions))
    check(estimator)
