"""The estimators' defaults on public data. See docs/benchmarks.md."""

import argparse

import numpy as np
import scipy.sparse as sp
from harness import print_table
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import binom, norm, poisson
from sklearn.model_selection import KFold
from tasks import demography_table, edge_table, matern_draw, read_table

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPClassifier, GraphGPRegressor


def graph_of(name):
    source, end, weight, size = edge_table(name)
    return Graph.from_edges(source, end, weight, range(size))


def load(name, target):
    return graph_of(name), read_table(name, "vertices")[target].to_numpy()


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


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


def demography():
    """Jia and Benson's protocol; their validation fifth goes unused."""
    graph, table = graph_of("county_demography"), demography_table()
    rows = []
    for target in "income", "education", "unemployment", "election":
        gp, scores = GraphGPRegressor(graph, features=table.drop(columns=target)), []
        for seed in range(10):
            order = np.random.default_rng(seed).permutation(len(table))
            train, _, test = np.split(order, [len(order) * k // 5 for k in (3, 4)])
            y = table[target].to_numpy()
            scores.append(gp.fit(train, y[train]).score(test, y[test]))
        rows.append([target, np.mean(scores), np.std(scores, ddof=1) / 10**0.5])
    print_table("County demography", ["", "R²", "standard error"], rows)


def wikipedia():
    graph, table = graph_of("wiki_crocodile"), read_table("wiki_crocodile", "vertices")
    gp, rows = GraphGPRegressor(graph, kernel="learned"), []
    for share in 0.05, 0.2, 0.4, 0.6, 0.8, 0.95:
        train, test = (table[table[f"dgmrf_test_{share}"] == k] for k in (0, 1))
        errors = gp.fit(train.vertex, train.y).predict(test.vertex) - test.y
        rows.append([f"{share:.0%}", f"{rmse(errors):.3f}"])
    print_table("Wikipedia", ["held out", "RMSE"], rows)


def outlier():
    graph, speed = load("pems", "speed")
    train, test = next(splits("pems", ()))
    rows = []
    for likelihood, wrong in (
        ("gaussian", 0),
        ("gaussian", 1),
        ("student", 0),
        ("student", 1),
    ):
        y = np.where(np.arange(len(train)) < wrong, 999, speed[train])
        gp = GraphGPRegressor(graph, likelihood=likelihood).fit(train, y)
        rows.append([likelihood, wrong, f"{rmse(gp.predict(test) - speed[test]):.2f}"])
    print_table("PeMS with a 999", ["likelihood", "wrong readings", "RMSE"], rows)


def glm_left_out(likelihood, y, exposure, covariates):
    """The log density of each count under a GLM refitted without it."""
    design = np.c_[np.ones(len(y)), covariates]

    def densities(beta):
        if likelihood == "binomial":
            return binom.logpmf(y, exposure, expit(design @ beta))
        return poisson.logpmf(y, exposure * np.exp(design @ beta))

    def best(start, weights):
        return minimize(lambda b: -weights @ densities(b) / len(y), start).x

    level = np.log(y.sum() / exposure.sum()) * np.eye(design.shape[1])[0]
    whole = best(level, np.ones(len(y)))
    others = 1 - np.eye(len(y))
    return np.array([densities(best(whole, row))[k] for k, row in enumerate(others)])


STAN_TRACTS = [0, 1, 2, 499, 999, 1499, 1899]
STAN_MEANS = [1.43, 1.62, 0.903, 21.5, 1.71, 2.22, 1.00]
STAN_SDS = [0.966, 1.02, 0.641, 4.45, 1.03, 1.20, 0.757]


def counts():
    fitted, rows = {}, []
    for name, likelihood, size, columns in [
        ("nyc_injuries_2001", "poisson", "exposure", []),
        ("scotland_lip", "poisson", "exposure", ["aff"]),
        ("nc_sids", "binomial", "births", ["nonwhite"]),
    ]:
        table = read_table(name, "vertices")
        y, exposure = table["count"].to_numpy(), table[size].to_numpy()
        covariates = table[columns] if columns else None
        gp = GraphGPRegressor(
            graph_of(name), likelihood=likelihood, covariates=covariates
        )
        fitted[name] = gp.fit(table.vertex, y, exposure), exposure
        plain = glm_left_out(likelihood, y, exposure, table[columns])
        rows.append([name, gp.leave_one_out().log_density.mean(), plain.mean()])
    print_table("Leave-one-out log density", ["", "ours", "GLM"], rows)
    (city, people), (lips, _) = fitted["nyc_injuries_2001"], fitted["scotland_lip"]
    expected = (people * city.predict(city.graph_.labels))[STAN_TRACTS]
    rows = [
        [
            "mean log rate",
            np.log(city.sample_y(city.graph_.labels, 2000)).mean(),
            -6.61,
        ],
        ["worst count, in sds", np.abs((expected - STAN_MEANS) / STAN_SDS).max(), None],
        ["coefficient", lips.coef_[0], 0.365],
        ["its sd", lips.coef_std_[0], 0.134],
    ]
    print_table("Against Stan", ["", "ours", "Stan"], rows)


def coverage():
    """Of 95% intervals, on data simulated with Matérn fields."""
    rng, inside = np.random.default_rng(0), []
    graph, edges = graph_of("nc_sids"), edge_table("nc_sids")
    for _ in range(200):
        field, smooth = (matern_draw(*edges, 3, rng) for _ in range(2))
        x, noise = smooth + rng.standard_normal(100), 0.5 * rng.standard_normal(100)
        gp = GraphGPRegressor(graph, covariates=x).fit(range(100), x + field + noise)
        inside.append(abs(gp.coef_[0] - 1) < 1.96 * gp.coef_std_[0])
    rows = [["a coefficient, 200 data sets", np.mean(inside)]]
    graph, edges, inside = graph_of("us_counties"), edge_table("us_counties"), []
    for _ in range(10):
        field = matern_draw(*edges, 3, rng)
        rate = 1e-3 * np.exp(0.5 * field / field[np.abs(field) < 4].std())
        people = np.round(np.exp(rng.normal(9, 1.3, len(rate))))
        gp = GraphGPRegressor(graph, likelihood="poisson")
        gp.fit(graph.labels, rng.poisson(people * rate), people)
        inside.append(np.abs(gp.exceedance(graph.labels, rate) - 0.5) < 0.475)
    rows.append(["the rate by county, 10 data sets", np.mean(inside)])
    print_table("Coverage", ["", "covered"], rows)


if __name__ == "__main__":
    suites = (
        pems,
        cora,
        pubmed,
        counties,
        demography,
        wikipedia,
        outlier,
        counts,
        coverage,
    )
    named = {suite.__name__: suite for suite in suites}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=named)
    for name in parser.parse_args().suites:
        named[name]()
