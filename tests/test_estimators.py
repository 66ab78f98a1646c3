import pickle

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, dense_kernel, dense_posterior, gram, grid, matern
from scipy.stats import multivariate_normal, norm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPClassifier, GraphGPRegressor

RNG = np.random.default_rng(0)
NETWORK = nx.relabel_nodes(nx.grid_2d_graph(12, 12), lambda v: f"r{v[0]}c{v[1]}")
GRAPH, NAMES = Graph.from_networkx(NETWORK), np.array(NETWORK)
TRUTH = 50 + 8 * np.linalg.cholesky(
    dense_kernel(GRAPH, matern(6, 2))
) @ RNG.standard_normal(144)
Y = TRUTH + 2.5 * RNG.standard_normal(144)
TRAIN, HELD = np.split(RNG.permutation(144), [100])


@pytest.fixture(autouse=True)
def global_32_bit_mode():
    jax.config.update("jax_enable_x64", False)
    yield
    assert not jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)


def regressor(graph=NETWORK, y=Y, **options):
    return GraphGPRegressor(graph, **options).fit(NAMES[TRAIN], y[TRAIN])


@pytest.mark.parametrize("solver", ["auto", "precision"])
def test_regressor_equals_a_dense_gp_at_its_fitted_values(solver):
    fitted = regressor(solver=solver)
    with jax.enable_x64(True):
        variance = (
            float(fitted.model_.prior.kernel.variance.unwrap()) * fitted.y_scale_**2
        )
    filter = matern(fitted.lengthscale_, fitted.smoothness_)
    prior = dense_kernel(GRAPH, filter, variance, fitted.normalise_)
    noisy = prior[np.ix_(TRAIN, TRAIN)] + fitted.noise_std_**2 * np.eye(100)
    inverse, residual = np.linalg.inv(noisy), Y[TRAIN] - Y[TRAIN].mean()
    gain = prior[:, TRAIN] @ inverse
    covariance = prior - gain @ prior[TRAIN]

    mean, std = fitted.predict(NAMES, return_std=True)
    assert mean.dtype == float
    assert_close(mean, Y[TRAIN].mean() + gain @ residual, 1e-4)
    assert_close(std, np.sqrt(covariance.diagonal()), 1e-4)
    assert_close(
        fitted.log_marginal_likelihood_,
        multivariate_normal(cov=noisy).logpdf(residual),
        1e-5,
    )
    left_out = fitted.leave_one_out()
    assert_close(
        left_out.mean, Y[TRAIN] - inverse @ residual / inverse.diagonal(), 1e-4
    )
    assert_close(left_out.std, inverse.diagonal() ** -0.5, 1e-4)
    samples = fitted.sample_y(NAMES[:5], 20_000)
    assert_close(
        np.cov(samples) / covariance.max(), covariance[:5, :5] / covariance.max(), 0.05
    )
    assert fitted.score(NAMES[HELD], TRUTH[HELD]) > 0.6
    assert fitted.n_iter_ < 200
    assert_close(fitted.predict(NAMES, return_cov=True)[1], covariance, 1e-3)
    reach = norm.ppf(0.9) * np.hypot(std, fitted.noise_std_)
    assert_close(fitted.predict_interval(NAMES, 0.8), [mean - reach, mean + reach])
    assert_close(fitted.exceedance(NAMES, 52), norm.sf(52, mean, std))


def test_units_of_y_and_of_weights_change_nothing_else():
    expected = np.array(regressor().predict(NAMES, return_std=True))
    assert_close(
        np.array(regressor(y=1e6 * Y).predict(NAMES, True)) / 1e6, expected, 1e-5
    )
    heavy = Graph.from_adjacency(1e6 * nx.adjacency_matrix(NETWORK), NAMES)
    assert_close(np.array(regressor(heavy).predict(NAMES, True)), expected, 1e-5)


def test_scikit_learn_conventions():
    fitted, folds = regressor(), KFold(3, shuffle=True, random_state=0)
    restored = pickle.loads(pickle.dumps(fitted))
    assert_close(restored.predict(pd.Index(NAMES)), fitted.predict(list(NAMES)), 1e-12)
    with pytest.raises(NotFittedError):
        clone(fitted).predict(NAMES)
    assert cross_val_score(clone(fitted), pd.Series(NAMES), Y, cv=folds).min() > 0.5
    options = {"normalise": ["mean", "vertex"]}
    assert (
        GridSearchCV(clone(fitted), options, cv=folds).fit(NAMES, Y).best_score_ > 0.5
    )


def test_clones_share_the_graph_and_tables():
    table = np.ones((144, 2))
    twin = clone(GraphGPRegressor(NETWORK, features=table))
    assert twin.graph is NETWORK and twin.features is table


def test_weights_divide_the_noise_variance():
    weights = np.random.default_rng(2).choice([0.5, 1.0, 20.0], 100)
    fitted = GraphGPRegressor(GRAPH).fit(NAMES[TRAIN], Y[TRAIN], sample_weight=weights)
    with jax.enable_x64(True):
        prior = gram(fitted.model_.prior.kernel, GRAPH.index(NAMES))
    noise, residual = fitted.noise_std_**2 / weights, Y[TRAIN, None] - fitted.y_mean_
    mean, _, evidence = dense_posterior(
        fitted.y_scale_**2 * prior, TRAIN, residual, noise
    )
    assert_close(fitted.predict(NAMES), fitted.y_mean_ + mean[:, 0], 1e-4)
    assert_close(fitted.log_marginal_likelihood_, evidence, 1e-4)
    ignored = GraphGPRegressor(GRAPH).fit(
        NAMES[[*TRAIN, 0]], [*Y[TRAIN], 1e6], sample_weight=[*(7 * weights), 0]
    )
    assert_close(ignored.predict(NAMES), fitted.predict(NAMES), 1e-4)


def test_the_summary_is_in_the_units_of_y():
    fitted = regressor()
    rows = {x.split()[0]: x.split()[1:] for x in fitted.summary().splitlines()}
    value, low, _, high = rows["noise"]
    assert_close(float(value), fitted.noise_std_, 0, rtol=1e-3)
    assert float(low) < 2.5 < float(high)
    assert {"lengthscale", "variance", "smoothness"} < set(rows)


def test_features_are_aligned_by_label_and_help():
    table = pd.DataFrame(
        np.random.default_rng(1).standard_normal((144, 3)) * [1, 1e6, 1e-6], NAMES
    )
    y = Y + 3e7 * table[2].to_numpy()
    fitted = regressor(y=y, features=table.iloc[::-1], hops=0)
    assert (
        fitted.score(NAMES[HELD], y[HELD])
        > 0.9
        > regressor(y=y).score(NAMES[HELD], y[HELD])
    )
    assert fitted.sample_y(NAMES[:3], 2).shape == (3, 2)


def test_constant_and_single_observations():
    for vertices in NAMES[:9], NAMES[:1]:
        fitted = GraphGPRegressor(GRAPH).fit(vertices, np.full(len(vertices), 0.1))
        mean, std = fitted.predict(NAMES, return_std=True)
        assert_close(mean, np.full(144, 0.1))
        assert 0 < std[0] < std[-1]
        classifier = GraphGPClassifier(GRAPH).fit(vertices, ["a"] * len(vertices))
        assert classifier.predict_proba(NAMES[:2]).tolist() == [[1.0], [1.0]]


@pytest.mark.parametrize(
    "classes", [["x", "y", "z"], [10, -2, 3], [False, True], [1, "a", (2, 3)]]
)
def test_classifier(classes):
    count = len(classes)
    g = nx.planted_partition_graph(count, 30, 0.3, 0.02, seed=0)
    y = [classes[v // 30] for v in range(len(g))]
    fitted = GraphGPClassifier(g).fit(range(0, len(g), 3), y[::3])
    probabilities = fitted.predict_proba(range(len(g)))
    assert set(fitted.classes_.tolist()) == set(classes)
    assert_close(probabilities.sum(axis=1), np.ones(len(g)))
    right = np.mean(
        [a == b for a, b in zip(fitted.predict(range(len(g))).tolist(), y, strict=True)]
    )
    assert right > 0.9 and abs(probabilities.max(axis=1).mean() - right) < 0.15


def test_a_large_graph_with_many_observations_uses_the_precision_solver():
    graph, rng = grid(120), np.random.default_rng(0)
    y = np.sin(graph.labels // 120 / 9) + np.cos(graph.labels % 120 / 7)
    train = rng.permutation(graph.num_vertices)[:7000]
    fitted = GraphGPRegressor(graph, smoothness=1).fit(
        train, y[train] + 0.3 * rng.standard_normal(7000)
    )
    assert fitted.posterior_.solver == "precision"
    assert fitted.score(graph.labels, y) > 0.95


def test_problems_are_reported_by_name():
    for estimator in GraphGPRegressor(NETWORK), GraphGPClassifier(NETWORK):
        with pytest.raises(ValueError, match="'nowhere'"):
            estimator.fit(["r0c0", "nowhere"], [1, 2])
        for gap in np.nan, None, pd.NA:
            with pytest.raises(ValueError, match=r"NaN.*'r0c1'"):
                estimator.fit(["r0c0", "r0c1"], [1, gap])
        with pytest.raises(ValueError, match=r"2 labels but y has shape \(3,\)"):
            estimator.fit(["r0c0", "r0c1"], [1, 2, 3])
    with pytest.raises(ValueError, match="GraphGPRegressor"):
        GraphGPClassifier(NETWORK).fit(NAMES, Y)
    for name, value in (
        ("features", np.ones((3, 2))),
        ("smoothness", -1),
        ("solver", "x"),
    ):
        with pytest.raises(ValueError, match=name):
            regressor(**{name: value})
    with pytest.warns(ConvergenceWarning, match="still moving"):
        regressor(max_iter=1)
