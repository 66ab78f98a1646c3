"""One disease map, fitted by TMB and by us: a count and a covariate at every vertex."""

import json
import os
import resource
import shutil
import subprocess
from pathlib import Path
from time import perf_counter

import numpy as np

HERE = Path(__file__).parent


def simulated_counts(task):
    """About five expected counts per vertex; also the true log relative risk."""
    rng, size = np.random.default_rng(2), int(task["size"])
    x, exposure = rng.standard_normal(size), rng.lognormal(1.5, 0.5, size)
    risk = 0.5 * task["truth"] + 0.3 * x
    return rng.poisson(exposure * np.exp(risk)), exposure, x, risk


def scores(mean, std, risk):
    return {
        "rmse": float(np.sqrt(np.mean((mean - risk) ** 2))),
        "coverage": float(np.mean(np.abs(mean - risk) < 1.96 * std)),
    }


def tmb(task):
    import pandas as pd

    count, exposure, x, risk = simulated_counts(task)
    folder = HERE / ".work" / "tmb"  # which keeps the compiled model
    shutil.copytree(HERE / "peers", folder, dirs_exist_ok=True)
    tables = {
        "edges": {name: task[name] for name in ("source", "target", "weight")},
        "vertices": {"count": count, "exposure": exposure, "x": x},
    }
    for name, columns in tables.items():
        pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False)
    command = [os.environ["RSCRIPT"], "tmb_poisson.R", ".", "out.csv", "matern2", "x"]
    subprocess.run(command, cwd=folder, check=True)
    found = pd.read_csv(folder / "out.csv")
    return scores(found["mean"], found["sd"], risk) | {
        "seconds": json.loads((folder / "out.json").read_text())["seconds"],
        "gigabytes": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 976_562,
    }


def ours(task, make_graph, estimator, likelihood):
    """From the edge table to the mean and deviation everywhere; small maps twice."""
    import gpjax as gpx
    import jax

    from gpjax_graph import Fixed, GraphKernel, GraphPrior, Offset, fit
    from gpjax_graph.estimators import GraphGPRegressor

    jax.config.update("jax_enable_x64", True)
    count, exposure, x, risk = simulated_counts(task)
    everywhere = np.arange(len(x))

    def through_estimator(graph):
        gp = GraphGPRegressor(graph, likelihood="poisson", covariates=x, smoothness=2)
        rate, std = gp.fit(everywhere, count, exposure).predict(everywhere, True)
        variance = np.log1p((std / rate) ** 2)
        return np.log(rate) - variance / 2, np.sqrt(variance), gp.n_iter_

    def through_fit(graph):
        kernel = GraphKernel(graph, [0], smoothness=Fixed(2))
        kernel += gpx.kernels.Linear([1, 2], Fixed(100.0))
        inputs = np.c_[everywhere, x, np.ones(len(x)), np.log(exposure)]
        if likelihood == "poisson":
            model, y = GraphPrior(kernel, Offset(3)) * gpx.likelihoods.Poisson(), count
        else:
            model = GraphPrior(kernel, Offset(3)) * gpx.likelihoods.Gaussian()
            y = inputs[:, 3] + risk + np.random.default_rng(3).normal(0, 0.4, len(x))
        result = fit(model, gpx.Dataset(inputs, 1.0 * y[:, None]))
        found = result.posterior(inputs, covariance="diagonal")
        std = np.sqrt(np.asarray(found.variance))
        return np.asarray(found.mean) - inputs[:, 3], std, result.evaluations

    run, times = through_estimator if estimator else through_fit, []
    for _ in range(1 + (len(x) < 50_000)):
        start = perf_counter()
        mean, std, steps = run(make_graph(task))
        times.append(perf_counter() - start)
    timing = {"seconds": times[0], "again": [*times, np.nan][1], "iterations": steps}
    return scores(mean, std, risk) | timing
