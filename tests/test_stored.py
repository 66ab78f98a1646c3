"""Files written at commit 2fd53d7, with GPJax 1.0, must keep loading."""

import gzip
import pickle
from pathlib import Path

import equinox as eqx
import gpjax as gpx
import networkx as nx
import numpy as np
import pytest
from gpjax.parameters import val
from helpers import (
    assert_close,
    column,
    dense_kernel,
    dense_posterior,
    frozen,
    gram,
    grid,
    matern,
    model_of,
)

from gpjax_graph import Graph, GraphKernel, GraphPrior

STORED = Path(__file__).parent / "stored"
GRAPH = Graph.from_networkx(nx.path_graph("abcde"))
EXPECTED = dense_kernel(GRAPH, matern(3, 2), 1.5)
# The observed vertices of each stored posterior, on a 6 × 6 grid.
POSTERIORS = {
    "spectral-gram": range(0, 36, 4),
    "spectral-complement": range(33),
    "spectral-weights": range(33),
    "resolvent": range(0, 36, 4),
    "precision": range(0, 36, 2),
    "dense": range(0, 36, 4),
    "dense, two columns": range(0, 36, 4),
}


def load(name):
    return pickle.loads((STORED / name).read_bytes())


def test_leaves():
    like = GraphKernel(GRAPH, smoothness=frozen(2))
    kernel = eqx.tree_deserialise_leaves(STORED / "kernel.eqx", like)
    assert_close(gram(kernel, column(range(5))), EXPECTED)


def test_pickled_graph_and_model():
    graph, model = load("model.pickle")
    assert graph == GRAPH
    assert_close(
        model.prior(column(range(5))).covariance(), EXPECTED + 1e-6 * np.eye(5)
    )


def assert_is_stored_posterior(posterior, name):
    seen, everywhere = np.array(POSTERIORS[name]), np.arange(36)
    prior = dense_kernel(grid(6), matern(3, 2), 1.5, count=6 if "wei" in name else None)
    if "dense" in name:
        prior = prior + np.exp(-(np.subtract.outer(everywhere, everywhere) ** 2) / 32)
    y = np.sin(seen[:, None] / np.array([5.0, 3.0])[: 1 + ("two" in name)])
    mean, covariance, evidence = dense_posterior(prior, seen, y - 0.3, 0.04 + 1e-6)
    atol = 1e-4 if name == "resolvent" else 1e-8
    prediction = posterior(column(everywhere), covariance="diagonal")
    assert_close(prediction.mean, 0.3 + mean.T.ravel(), atol=atol)
    assert_close(prediction.variance[:36], covariance.diagonal() + 1e-6, atol=atol)
    assert_close(posterior.log_marginal_likelihood, evidence, atol=atol)


@pytest.mark.parametrize("name", POSTERIORS)
def test_pickled_posteriors(name):
    posterior = load("posteriors.pickle")[name]
    assert posterior.solver == name.split(",")[0]
    assert_is_stored_posterior(posterior, name)


def test_leaves_of_a_posterior():
    prior = GraphPrior(
        GraphKernel(grid(6), smoothness=frozen(2)), gpx.mean_functions.Constant()
    )
    blank = gpx.Dataset(column(range(33)), column(np.zeros(33)))
    like = prior, gpx.likelihoods.Gaussian(), blank
    prior, likelihood, data = eqx.tree_deserialise_leaves(
        STORED / "posterior.eqx", like
    )
    posterior = (prior * likelihood).condition(data)
    assert_is_stored_posterior(posterior, "spectral-complement")


def assert_is_stored_model(model, noise):
    """On a path, far from its ends, a short one has the same correlations."""
    assert_close(val(model.likelihood.obs_stddev), noise, rtol=1e-12, atol=0)
    size = model.prior.kernel.num_vertex
    weights = matern(3, 2)(2 - 2 * np.cos(np.pi * np.arange(size) / size))
    short = dense_kernel(nx.laplacian_matrix(nx.path_graph(50)), matern(3, 2))
    short_weights = matern(3, 2)(2 - 2 * np.cos(np.pi * np.arange(50) / 50))
    prior = 1.5 * short * short_weights.mean() / weights.mean()
    y = np.array([[1.0], [-0.5]])
    mean = dense_posterior(prior, [3, 6], y - 0.3, noise**2 + 1e-6)[0]
    posterior = model.condition(gpx.Dataset(column([3, 6]), y))
    assert_close(posterior(column(range(9))).mean, 0.3 + mean[:9, 0])


# Both models' unconstrained noise is -8. Above 5,000 vertices it was reflected.
SOFTPLUS, REFLECTED = np.log1p(np.exp(-8)), 0.06114571127192983


def blank_model(size):
    kernel = GraphKernel(nx.path_graph(size), smoothness=frozen(2))
    return model_of(kernel, GraphPrior, noise=0.7, mean=gpx.mean_functions.Constant())


def test_leaves_of_a_small_model_need_the_step_in_the_changelog():
    path, blank = STORED / "model_small.eqx", blank_model(50)
    with pytest.raises(RuntimeError, match="knee"):
        eqx.tree_deserialise_leaves(path, blank)
    like = blank.prior, gpx.likelihoods.Gaussian()
    prior, likelihood = eqx.tree_deserialise_leaves(path, like)
    assert_is_stored_model(prior * likelihood, SOFTPLUS)


def test_leaves_and_pickle_of_a_large_model():
    model = eqx.tree_deserialise_leaves(STORED / "model_large.eqx", blank_model(5050))
    assert_is_stored_model(model, REFLECTED)
    pickled = gzip.decompress((STORED / "model_large.pickle.gz").read_bytes())
    assert_is_stored_model(pickle.loads(pickled), REFLECTED)


def test_pickled_estimators():
    regressor, classifier = load("estimators.pickle")
    # Fitted to a = 1, b = 2, d = 4, e = 5, so by symmetry the middle is 3.
    assert_close(regressor.predict(["c"]), [3.0])
    assert classifier.predict(["a", "e"]).tolist() == ["low", "high"]


@pytest.mark.parametrize(
    "name", ["plain", "precision", "features", "vertex", "classifier"]
)
def test_pickled_estimators_predict_what_they_did(name):
    estimator, stored = load("estimators_with_predictions.pickle")[name]
    labels = estimator.graph_.labels
    if name == "classifier":
        assert_close(estimator.predict_proba(labels), stored, atol=1e-8)
    else:
        assert_close(np.array(estimator.predict(labels, True)), stored, atol=1e-7)
