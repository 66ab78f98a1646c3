"""Files written by version 0.1.0, with Python 3.11 and GPJax 1.0, must keep loading."""

import pickle
from pathlib import Path

import equinox as eqx
import networkx as nx
import numpy as np
from helpers import assert_close, column, dense_kernel, frozen, gram, matern

from gpjax_graph import Graph, GraphKernel

STORED = Path(__file__).parent / "stored"
GRAPH = Graph.from_networkx(nx.path_graph("abcde"))
EXPECTED = dense_kernel(GRAPH, matern(3, 2), 1.5)


def test_leaves():
    like = GraphKernel(GRAPH, smoothness=frozen(2))
    kernel = eqx.tree_deserialise_leaves(STORED / "kernel.eqx", like)
    assert_close(gram(kernel, column(range(5))), EXPECTED)


def test_pickled_graph_and_model():
    graph, model = pickle.loads((STORED / "model.pickle").read_bytes())
    assert graph == GRAPH
    assert_close(
        model.prior(column(range(5))).covariance(), EXPECTED + 1e-6 * np.eye(5)
    )


def test_pickled_estimators():
    regressor, classifier = pickle.loads((STORED / "estimators.pickle").read_bytes())
    # Fitted to a = 1, b = 2, d = 4, e = 5, so by symmetry the middle is 3.
    assert_close(regressor.predict(["c"]), [3.0])
    assert classifier.predict(["a", "e"]).tolist() == ["low", "high"]
