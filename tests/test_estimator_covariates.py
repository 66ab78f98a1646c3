"""Covariates, features and the choice of kernel."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import assert_close, dense_kernel, gram, grid, matern

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPClassifier, GraphGPRegressor

RNG = np.random.default_rng(0)
GRAPH = grid(14)
ALL, (TRAIN, HELD) = GRAPH.labels, np.split(RNG.permutation(196), [140])
FIELD = np.linalg.cholesky(dense_kernel(GRAPH, matern(5, 2))) @ RNG.standard_normal(196)
TABLE = pd.DataFrame(RNG.normal([2000, 0], [30, 0.01], (196, 2)), None, ["year", "tax"])
Y = 7 + FIELD + TABLE.to_numpy() @ [0.02, -90] + 0.3 * RNG.standard_normal(196)


@pytest.mark.parametrize("solver", ["auto", "precision"])
def test_coefficients_are_generalised_least_squares_in_the_users_units(solver):
    gp = GraphGPRegressor(GRAPH, covariates=TABLE, solver=solver).fit(TRAIN, Y[TRAIN])
    field = gp.y_scale_**2 * gram(gp.model_.prior.kernel.kernels[0], gp.inputs(TRAIN))
    design = np.c_[TABLE, np.ones(196)][TRAIN]
    weighted = np.linalg.solve(field + gp.noise_std_**2 * np.eye(140), design).T
    covariance = np.linalg.inv(weighted @ design)
    expected = covariance @ weighted @ Y[TRAIN]
    assert_close(gp.coef_, expected[:2], 0, rtol=1e-4)
    rest = gp.predict(TRAIN) - design[:, :2] @ gp.coef_
    assert_close(gp.intercept_, rest.mean(), 1e-4)
    assert_close(gp.coef_std_, np.sqrt(covariance.diagonal()[:2]), 0, rtol=1e-4)
    assert (np.abs(gp.coef_ - [0.02, -90]) < 3 * gp.coef_std_).all()
    rows = {x.split()[0]: x.split()[1] for x in gp.summary().splitlines()}
    assert_close([float(rows[name]) for name in TABLE], gp.coef_, 0, rtol=1e-3)


def test_columns_that_cannot_be_told_apart_are_named():
    for extra, message in [
        ({"one": 1.0}, "'one'.* constant"),
        ({"only held": np.isin(ALL, HELD)}, "'only held'.* constant"),
        ({"age": 2027 - TABLE.year}, "'year', 'age'.* collinear"),
    ]:
        with pytest.raises(ValueError, match=message):
            gp = GraphGPRegressor(GRAPH, covariates=TABLE.assign(**extra))
            gp.fit(TRAIN, Y[TRAIN])


def test_a_classifier_takes_covariates():
    y = TABLE.tax + 0.002 * np.random.default_rng(7).standard_normal(196) > 0
    gp = GraphGPClassifier(GRAPH, covariates=TABLE).fit(TRAIN, y[TRAIN])
    assert gp.score(HELD, y[HELD]) > 0.85
    z = gp.coef_[1] / gp.coef_std_[1]
    assert abs(z[0]) < 3 and z[1] > 8 and "tax (True)" in gp.summary()


@pytest.mark.parametrize("effect", ["own", "neighbours", "nonlinear"])
def test_the_evidence_finds_how_features_act(effect):
    rng = np.random.default_rng(1)
    features, around = rng.standard_normal((196, 2)), np.eye(196)
    around[tuple(GRAPH.neighbour_list)] = 1
    signal = {
        "own": features[:, 0],
        "neighbours": around @ features[:, 0] / around.sum(axis=1),
        "nonlinear": np.cos(2 * features[:, 0]),
    }[effect]
    y = signal / signal.std() + 0.1 * rng.standard_normal(196)
    gp = GraphGPRegressor(GRAPH, features=features).fit(TRAIN, y[TRAIN])
    assert gp.score(HELD, y[HELD]) > 0.9


def test_words_stay_sparse_and_equal_the_dense_table(memory_gb):
    rng = np.random.default_rng(2)
    topic = np.random.default_rng(7).integers(2, size=196)
    words = rng.integers(60, size=(196, 12)) + 50 * topic[:, None]

    def probabilities(width, dense=False):
        at = ALL.repeat(12), words.ravel() * (width // 110)
        table = sp.coo_array((np.ones(words.size), at), (196, width))
        gp = GraphGPClassifier(GRAPH, features=table.toarray() if dense else table)
        return gp.fit(TRAIN, topic[TRAIN]).predict_proba(HELD)

    expected = probabilities(110, dense=True)
    assert np.mean(expected.argmax(axis=1) == topic[HELD]) > 0.95
    assert_close(probabilities(20_000_000), expected, 1e-4)


def test_a_learned_filter_is_chosen_only_where_it_pays():
    unlike = (-1.0) ** (ALL // 14 + ALL % 14) * FIELD + 0.2 * np.random.default_rng(
        7
    ).standard_normal(196)
    gp = GraphGPRegressor(GRAPH).fit(TRAIN, unlike[TRAIN])
    assert gp.kernel_ == "learned" and gp.score(HELD, unlike[HELD]) > 0.6
    gp.set_params(kernel="matern").fit(TRAIN, unlike[TRAIN])
    assert gp.kernel_ == "matern" and gp.score(HELD, unlike[HELD]) < 0.1
    assert GraphGPRegressor(GRAPH).fit(TRAIN, FIELD[TRAIN]).kernel_ == "matern"


def test_a_learned_filter_takes_the_likelier_normalisation():
    network = nx.barabasi_albert_graph(150, 1, seed=0)
    hubs = np.random.default_rng(0).standard_normal(150)
    y = [hubs[max(network[v], key=network.degree)] for v in network]
    either, *each = (
        GraphGPRegressor(network, kernel="learned", normalise=name).fit(range(150), y)
        for name in ("auto", "mean", "vertex")
    )
    evidence = [gp.log_marginal_likelihood_ for gp in each]
    assert abs(evidence[0] - evidence[1]) > 3
    assert_close(either.log_marginal_likelihood_, max(evidence), 0.5)


def test_islands_of_a_large_graph_have_the_spread_of_the_data():
    mainland, rng = grid(90), np.random.default_rng(3)
    graph = Graph.from_edges(*mainland.neighbour_list, vertices=range(8105))
    seen = rng.permutation(8100)[:6000]
    y = np.sin(seen // 90 / 9) * np.cos(seen % 90 / 7) + 0.1 * rng.standard_normal(6000)
    gp = GraphGPRegressor(graph, smoothness=2).fit(seen, y)
    assert gp.posterior_.solver == "precision"
    assert_close(gp.predict([8103], return_std=True)[1], [y.std()], 0.05)
    assert_close(gp.sample_y([8103], 200).std(), y.std(), 0.1)
