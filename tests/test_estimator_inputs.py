"""Graphs and tables as people hold them must give the right answer, or an error."""

import warnings

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_close, grid
from sklearn.datasets import make_moons
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPClassifier, GraphGPRegressor

GRID = grid(10)
NAMES = np.array([f"v{k}" for k in range(100)])
NAMED = Graph.from_edges(*NAMES[GRID.neighbour_list], vertices=NAMES)
RNG = np.random.default_rng(0)
SPEED = 50 + 8 * np.sin(GRID.labels / 17) + 3 * RNG.standard_normal(100)
SEEN = RNG.permutation(100)[:60]


def fitted(vertices=NAMES[SEEN], y=SPEED[SEEN], **options):
    return GraphGPRegressor(NAMED, **options).fit(vertices, y)


def test_gaussian_weights_on_a_line():
    line, seen = np.arange(8), [0, 2, 3, 5, 6]
    graph = Graph.from_adjacency(np.exp(-(np.subtract.outer(line, line) ** 2.0)))
    predicted = GraphGPRegressor(graph).fit(seen, seen).predict([1, 4])
    assert_close(predicted, [0.89, 3.95], 0.05)


def test_two_moons():
    points, moon = make_moons(300, noise=0.08, random_state=0)
    graph = Graph.from_adjacency(rbf_kernel(points, gamma=20))
    gp = GraphGPClassifier(graph).fit(range(30), moon[:30])
    assert gp.score(range(30, 300), moon[30:]) > 0.95


def test_a_negligible_edge_changes_nothing():
    path, seen = nx.path_graph(40), np.arange(0, 40, 3)
    nx.set_edge_attributes(path, 1.0, "weight")
    y = np.sin(seen / 5) + 0.1 * np.random.default_rng(7).standard_normal(14)
    before = GraphGPRegressor(path).fit(seen, y).predict(range(40), return_std=True)
    path.add_edge(3, 30, weight=1e-100)
    after = GraphGPRegressor(path).fit(seen, y).predict(range(40), return_std=True)
    assert_close(after, before, 1e-5)


def test_a_large_graph_with_gaussian_weights_beats_the_neighbours_mean():
    rng = np.random.default_rng(1)
    points = rng.standard_normal((10_000, 2))
    weights = kneighbors_graph(points, 6, mode="distance")
    weights.data = np.exp(-((weights.data / np.median(weights.data)) ** 2))
    graph = Graph.from_adjacency(weights, symmetrise="max")
    truth = np.sin(3 * points[:, 0]) * np.cos(2 * points[:, 1])
    y, seen = truth + 0.3 * rng.standard_normal(10_000), rng.random(10_000) < 0.5
    ours = (
        GraphGPRegressor(graph).fit(graph.labels[seen], y[seen]).predict(graph.labels)
    )
    around = (weights + weights.T > 0).astype(float)
    theirs = around @ (y * seen) / np.maximum(around @ seen, 1)
    errors = (np.array([ours, theirs]) - truth)[:, ~seen]
    assert np.linalg.norm(errors[0]) < 0.7 * np.linalg.norm(errors[1])


def test_a_copied_row_is_no_evidence_against_noise_but_replicates_count():
    plain, rows = fitted(), np.r_[SEEN, SEEN[:5]]
    copied = fitted(NAMES[rows], SPEED[rows])
    assert_close(copied.noise_std_, plain.noise_std_, 1e-9)
    assert_close(copied.leave_one_out().mean[-5:], plain.leave_one_out().mean[:5])
    # Whole numbers coincide by chance, and then every replicate is real.
    rows = np.repeat(SEEN, 6)
    y = np.round(SPEED[rows] / 4 + 0.6 * np.random.default_rng(7).standard_normal(360))
    within = np.sqrt(y.reshape(60, 6).var(axis=1, ddof=1).mean())
    assert_close(fitted(NAMES[rows], y).noise_std_, within, 0, rtol=0.1)


def test_masked_means_missing():
    hidden = np.arange(100) == SEEN[3]
    masked, where = np.ma.masked_array(SPEED, hidden), f"NaN.*'{NAMES[SEEN[3]]}'"
    with pytest.raises(ValueError, match=where):
        fitted(y=masked[SEEN])
    for name in "features", "covariates":
        with pytest.raises(ValueError, match=where):
            fitted(**{name: masked[:, None]})
    with pytest.raises(ValueError, match=where):
        GraphGPRegressor(NAMED).fit(NAMES, SPEED, sample_weight=masked)
    with pytest.raises(ValueError, match=where):
        GraphGPClassifier(NAMED).fit(NAMES, masked > 50)


def test_minus_one_may_be_a_class_or_none():
    side = (GRID.labels >= 50).astype(int)
    y = np.where(np.isin(GRID.labels, SEEN), side, -1)
    with pytest.raises(ValueError, match=r"unlabelled=-1.*unlabelled=None"):
        GraphGPClassifier(GRID).fit(GRID.labels, y)
    gp = GraphGPClassifier(GRID, unlabelled=-1).fit(GRID.labels, y)
    alone = GraphGPClassifier(GRID).fit(np.sort(SEEN), side[np.sort(SEEN)])
    assert_close(gp.predict_proba(GRID.labels), alone.predict_proba(GRID.labels))
    assert gp.score(GRID.labels, y) == alone.score(SEEN, side[SEEN])
    kept = GraphGPClassifier(GRID, unlabelled=None).fit(GRID.labels, y)
    assert kept.classes_.tolist() == [-1, 0, 1]
    signs = GraphGPClassifier(GRID).fit(GRID.labels, 2 * side - 1)
    assert signs.classes_.tolist() == [-1, 1]


def test_a_component_without_labels_gets_the_frequencies():
    graph = nx.disjoint_union(nx.path_graph(100), nx.path_graph(10))
    gp = GraphGPClassifier(graph).fit(range(100), np.arange(100) < 30)
    assert_close(gp.predict_proba([105]), [[0.7, 0.3]], 0.01)


def test_a_series_is_matched_by_its_labels_or_its_table():
    expected, by_name = fitted().predict(NAMES), pd.Series(SPEED, NAMES)
    shuffled = by_name[NAMES[SEEN]].sort_index()
    assert_close(fitted(y=shuffled).predict(NAMES), expected)
    assert_close(fitted(y=shuffled.to_dict()).predict(NAMES), expected)
    with pytest.raises(ValueError, match=r"y\.loc\[vertices\]"):
        fitted(y=by_name[:60])
    table = pd.DataFrame({"road": NAMES, "speed": SPEED}, NAMES[::-1]).iloc[SEEN]
    assert_close(fitted(table.road, table.speed).predict(NAMES), expected)
    table = pl.DataFrame({"road": NAMES[SEEN], "speed": SPEED[SEEN]})
    assert_close(fitted(table["road"], table["speed"]).predict(NAMES), expected)
    with pytest.raises(ValueError, match=r"y\.to_numpy"):
        GraphGPRegressor(GRID).fit(GRID.labels, pd.Series(SPEED).sort_values())


def test_feature_tables_after_sorting_or_from_polars():
    table = pd.DataFrame(
        {
            "a": SPEED + np.random.default_rng(7).standard_normal(100),
            "b": GRID.labels % 7,
        }
    )

    def predicted(features):
        gp = GraphGPRegressor(GRID, features=features, kernel="matern")
        return gp.fit(SEEN, SPEED[SEEN]).predict(GRID.labels)

    expected = predicted(table)
    with pytest.raises(ValueError, match="left over from sorting"):
        predicted(table.sort_values("a"))
    assert_close(predicted(table.sort_values("a").rename_axis("vertex")), expected)
    assert_close(predicted(pl.DataFrame(table.to_dict("list"))), expected)


def test_a_refit_that_raises_leaves_the_old_model():
    gp = fitted()
    before = gp.predict(NAMES)
    with pytest.raises(ValueError, match="constant"):
        gp.set_params(covariates=np.ones(100)).fit(NAMES, 1000 * SPEED)
    assert_close(gp.predict(NAMES), before, 0)


def test_a_wild_reading_is_named_but_a_real_peak_is_not():
    with pytest.warns(UserWarning, match=f"999.*'{NAMES[SEEN[7]]}'.*student"):
        fitted(y=np.where(np.arange(60) == 7, 999, SPEED[SEEN]))
    line = np.arange(200)
    peak = 100 * np.exp(-(((line - 90) / 4) ** 2)) + np.random.default_rng(
        7
    ).standard_normal(200)
    with warnings.catch_warnings(action="error"):
        GraphGPRegressor(nx.path_graph(200)).fit(line, peak)
