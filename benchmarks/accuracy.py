"""The estimators' defaults on public data. See docs/benchmarks.md."""

import argparse

import numpy as np
import scipy.sparse as sp
from harness import print_table
from scipy.stats import norm
from sklearn.model_selection import KFold
from tasks import edge_table, read_table

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPClassifier, GraphGPRegressor


def load(name, target):
    source, end, weight, size = edge_table(name)
    graph = Graph.from_edges(source, end, weight, range(size))
    return graph, read_table(name, "vertices")[target].to_numpy()


def splits(name, usable, count=10):
    """The published split, then random ones of the same sizes."""
    table = read_table(name, "split")
    train, test = (table.vertex[table.split == s].to_numpy() for s in ("train", "test"))
    yield train, test
    for seed in range(count):
        order = np.random.default_rng(seed).permutation(usable)
        yield order[: len(train)], order[len(train) :][: len(test)]


def summary(label, scores):
    published, *random = scores
    return [label, *(f"{x:.4g}" for x in (*published, *np.mean(random, axis=0)))]


def noisy_prediction(gp, vertices):
    mean, std = gp.predict(vertices, return_std=True)
    return mean, np.hypot(std, gp.noise_std_)


def pems():
    graph, speed = load("pems", "speed")
    scores = []
    for train, test in splits("pems", np.flatnonzero(np.isfinite(speed))):
        mean, std = noisy_prediction(
            GraphGPRegressor(graph).fit(train, speed[train]), test
        )
        errors, unit = speed[test] - mean, speed[train].std(ddof=1)
        nll = -norm.logpdf(errors / unit, scale=std / unit).sum()
        scores.append([np.sqrt(np.mean(errors**2)), nll])
    header = ["", "RMSE", "NLL", "RMSE, 10 random", "NLL, 10 random"]
    print_table("PeMS", header, [summary("PeMS", scores)])


def calibration_error(confidence, right):
    """Expected calibration error, over 10 equal bins of the top probability."""
    bins = np.minimum(confidence * 10, 9).astype(int)
    return np.abs(np.bincount(bins, right - confidence)).sum() / len(right)


def classify(label, name, features=None):
    graph, topic = load(name, "topic")
    scores = []
    for train, test in splits(name, graph.labels):
        gp = GraphGPClassifier(graph, features=features).fit(train, topic[train])
        probabilities = gp.predict_proba(test)
        right = gp.classes_[probabilities.argmax(axis=1)] == topic[test]
        scores.append(
            [right.mean(), calibration_error(probabilities.max(axis=1), right)]
        )
    header = ["", "accuracy", "ECE", "accuracy, 10 random", "ECE, 10 random"]
    print_table(label, header, [summary(label, scores)])


def cora():
    classify("Cora, graph only", "cora")
    words = read_table("cora", "words")
    present = sp.coo_array((np.ones(len(words)), (words.vertex, words.word)))
    classify("Cora with words", "cora", present)


def pubmed():
    classify("PubMed, graph only", "pubmed")


def counties():
    graph, rate = load("us_counties", "unemployment")
    usable, percent = np.flatnonzero(np.isfinite(rate)), 100 * rate
    adjacency = graph.laplacian() < 0
    ours, spread, neighbours = np.full((3, len(rate)), np.nan)
    for train, test in KFold(10, shuffle=True, random_state=0).split(usable):
        train, test = usable[train], usable[test]
        gp = GraphGPRegressor(graph).fit(train, percent[train])
        ours[test], spread[test] = noisy_prediction(gp, test)
        seen = adjacency[test][:, train].astype(float)
        count, fallback = seen.sum(axis=1), percent[train].mean()
        mean = seen @ percent[train] / np.maximum(count, 1)
        neighbours[test] = np.where(count > 0, mean, fallback)
    errors = np.array([ours - percent, neighbours - percent])[:, usable]
    coverage = np.mean(np.abs(errors[0]) < 1.96 * spread[usable])
    header = ["RMSE", "RMSE, mean of observed neighbours", "95% coverage"]
    print_table("US counties", header, [[*np.sqrt(np.mean(errors**2, 1)), coverage]])


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (pems, cora, pubmed, counties)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    for name in parser.parse_args().suites:
        suites[name]()
