"""Times every public call, first and repeated, in a new process per graph."""

import argparse
import json
import subprocess
import sys
from time import perf_counter

import numpy as np
from harness import print_table
from tasks import edge_table


def import_times():
    times = {}
    for module in (
        "gpjax",
        "gpjax_graph",
        "gpjax_graph.estimators",
        "gpjax_graph.plotting",
    ):
        start = perf_counter()
        __import__(module)
        times[f"import {module}"] = [perf_counter() - start]
    return times


def time_calls(name):
    times = import_times()
    import gpjax as gpx
    import jax
    import matplotlib.pyplot as plt
    import networkx as nx
    import pandas as pd

    import gpjax_graph as gg
    from gpjax_graph import estimators, plotting

    jax.config.update("jax_enable_x64", True)
    plt.switch_backend("Agg")

    def timed(label, call):
        times[label] = []
        for _ in range(2):
            start = perf_counter()
            try:
                result = jax.block_until_ready(call())
            except gg.TooLargeError:
                times[label] = ["refused"]
                return None
            times[label].append(perf_counter() - start)
            print(name, label, times[label], file=sys.stderr, flush=True)
        return result

    source, target, _, size = edge_table(name)
    rng, network = np.random.default_rng(0), nx.empty_graph(size)
    network.add_edges_from(zip(source.tolist(), target.tolist(), strict=True))
    graph = timed(
        "from_edges", lambda: gg.Graph.from_edges(source, target, None, range(size))
    )
    timed("from_networkx", lambda: gg.Graph.from_networkx(network))
    adjacency = graph.laplacian() < 0
    timed("from_adjacency", lambda: gg.Graph.from_adjacency(adjacency))
    timed("index, laplacian", lambda: (graph.index(graph.labels), graph.laplacian()))
    noise = rng.standard_normal((size, 32))
    signal = timed(
        "aggregate_features", lambda: gg.aggregate_features(noise, graph, hops=8)
    )
    y = np.asarray(signal[:, 0] / signal[:, 0].std()) + 0.2 * noise[:, 1]
    count = min(size // 2, 500)
    train, test = rng.permutation(size)[: 2 * count].reshape(2, -1)
    data, x = gpx.Dataset(graph.index(train), y[train, None]), graph.index(test)

    def folds():
        """Another training set at each call, as in cross-validation."""
        return rng.permutation(train)[: count * 9 // 10]

    def model_of(kernel):
        prior = gg.GraphPrior(kernel, gpx.mean_functions.Zero())
        return prior * gpx.likelihoods.Gaussian()

    kernel = timed("GraphKernel", lambda: gg.GraphKernel(graph))
    if not name.startswith("community"):  # where a Gram matrix takes minutes
        timed("gram", lambda: kernel.gram(data.X).as_matrix())
        timed("DiffusionKernel.gram", lambda: gg.DiffusionKernel(graph).gram(data.X))
        timed("RandomWalkKernel.gram", lambda: gg.RandomWalkKernel(graph).gram(data.X))
        objective = {"objective": lambda m, d: -gpx.objectives.conjugate_mll(m, d)}
        options = objective | {"train_data": data, "verbose": False}
        timed("fit_scipy", lambda: gpx.fit_scipy(model=model_of(kernel), **options))
    else:
        kernel = gg.GraphKernel(graph, smoothness=gg.Fixed(1))
    model = timed("fit", lambda: gg.fit(model_of(kernel), data)).model
    posterior = timed("condition", lambda: model.condition(data))
    timed("predict", lambda: posterior(x, covariance="diagonal").variance)
    timed("loo", posterior.loo)
    regressor = estimators.GraphGPRegressor(graph)
    timed("regressor.fit", lambda: regressor.fit(fold := folds(), y[fold]))
    timed("regressor.predict", lambda: regressor.predict(test, return_std=True))
    timed("regressor.sample_y", lambda: regressor.sample_y(test, 10))
    regressor = estimators.GraphGPRegressor(graph, covariates=noise[:, 1:4])
    timed("with covariates", lambda: regressor.fit(fold := folds(), y[fold]))
    timed("summary", regressor.summary)
    regressor = estimators.GraphGPRegressor(graph, likelihood="poisson")
    counts = rng.poisson(5 * np.exp(np.clip(y, -4, 4) / 2))
    timed("with counts", lambda: regressor.fit(fold := folds(), counts[fold]))
    timed("predict_interval", lambda: regressor.predict_interval(test))
    classifier = estimators.GraphGPClassifier(graph)
    timed("classifier.fit", lambda: classifier.fit(fold := folds(), y[fold] > 0))
    timed("predict_proba", lambda: classifier.predict_proba(test))
    if size <= 2500:
        steps = gg.aggregate_features(rng.standard_normal((size, 60)), graph, hops=2)
        table = pd.DataFrame(
            np.cumsum(steps, axis=1).T + rng.normal(0, 0.1, (60, size))
        )
        table = table.mask(rng.random(table.shape) < 0.2 * (size < 500))
        forecaster = estimators.GraphGPForecaster(graph)
        timed("forecaster.fit", lambda: forecaster.fit(table))
        timed("impute", forecaster.impute)
        timed("forecast", lambda: forecaster.forecast(4, return_std=True))
    if not name.startswith("community"):
        timed(
            "plot_correlation",
            lambda: plotting.plot_correlation(graph, kernel, 0).figure.canvas.draw(),
        )
    timed("plot_values", lambda: plotting.plot_values(graph, y).figure.canvas.draw())
    timed("plot_filter", lambda: plotting.plot_filter(kernel).figure.canvas.draw())
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "graphs", nargs="+", help="as tree-40, attachment-2500, knn-25000"
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(time_calls(arguments.graphs[0])))
        sys.exit()
    results = [
        json.loads(subprocess.check_output([sys.executable, __file__, name, "--child"]))
        for name in arguments.graphs
    ]

    def cell(times):
        return " / ".join(t if isinstance(t, str) else f"{t:.2f}" for t in times)

    labels = dict.fromkeys(label for result in results for label in result)
    rows = [[label, *(cell(r.get(label, ["–"])) for r in results)] for label in labels]
    print_table("Seconds, first / repeated", ["call", *arguments.graphs], rows)
