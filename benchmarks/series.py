"""Graph × time: the forecaster's accuracy, and speed. See docs/benchmarks.md."""

import argparse

import numpy as np
import pandas as pd
import series_tasks
from accuracy import graph_of
from harness import Harness, print_table, ratio
from tasks import read_table

from gpjax_graph.estimators import GraphGPForecaster

MASKS = [
    ("aqi36", None),
    ("metr_la_week", "point_mask"),
    ("metr_la_week", "block_mask"),
]
RIVALS = "seasonal mean", "last value"
FORECASTS = ["", "MAE", *RIVALS, "RMSE", *RIVALS, "coverage"]


def gaps(_):
    rows = []
    for name, mask in MASKS:
        task = series_tasks.gaps(name, mask)
        table = pd.DataFrame(task.shown, task.times)
        gp = GraphGPForecaster(graph_of(name)).fit(table[task.training])
        mean, std = map(np.array, gp.impute(None if mask else table, return_std=True))
        lines = table.interpolate(limit_direction="both").to_numpy()
        errors = task.error(mean), task.error(mean, weighted=False), task.error(lines)
        covered = task.coverage(mean - 1.96 * std, mean + 1.96 * std)
        rows.append([f"{name} {mask or ''}", *(f"{x:.2f}" for x in errors), covered])
        if not mask:
            roots = table**0.5
            mean = gp.fit(roots[task.training]).impute(roots).to_numpy() ** 2
            errors = task.error(mean), task.error(mean, weighted=False)
            rows.append(["square roots", *(f"{x:.2f}" for x in errors), None, None])
    print_table("Gaps", ["", "MAE", "unweighted", "lines", "coverage"], rows)


def _four_weeks_ahead(name, likelihood, origins=None):
    """Fitted once, before the first origin. By default those span the last year."""
    counts, exposure = series_tasks.weekly_counts(name)
    origins = origins or len(counts) - 4 * np.arange(12, 0, -1)
    gp = GraphGPForecaster(graph_of(name), 52, likelihood)
    gp.fit(counts[: origins[0]], None if likelihood == "gaussian" else exposure)
    errors, covered = [], []
    for origin in origins:
        now, truth = gp.condition(counts[:origin]), counts[origin : origin + 4]
        seasonal = [counts[t % 52 : origin : 52].mean(0) for t in origin + np.arange(4)]
        errors.append(
            [x - truth for x in (now.forecast(4), seasonal, counts[origin - 1])]
        )
        low, high = now.predict_interval(gp.graph_.labels, now.next_times(4))
        covered.append((low <= truth) & (truth <= high))
    mae, mse = (np.mean(np.abs(errors) ** k, axis=(0, 2, 3)) for k in (1, 2))
    return [f"{name}, {likelihood}", *mae, *mse**0.5, np.mean(covered)]


def forecasts(_):
    rows = [
        _four_weeks_ahead(name, likelihood)
        for name in ("chickenpox", "flu_germany")
        for likelihood in ("gaussian", "poisson", "negative_binomial")
    ]
    print_table("Forecasts", FORECASTS, rows)


def winters(_):
    origins = [year + week for year in (260, 312) for week in range(2, 20, 3)]
    rows = [
        _four_weeks_ahead("flu_germany", x, origins) for x in ("gaussian", "poisson")
    ]
    print_table("Two earlier winters", FORECASTS, rows)


def glasgow(_):
    name, names = "glasgow_respiratory", ("jsa", "price", "pm10")
    wide = read_table(name, "panel").pivot(index="year", columns="vertex")
    gp = GraphGPForecaster(graph_of(name), likelihood="poisson")
    print(
        gp.fit(wide["count"], wide["exposure"], {k: wide[k] for k in names}).summary()
    )


def against_botorch(run):
    rows = []
    for name, mask in MASKS[:2]:
        ours, peer = (
            run("fill_gaps", side, name, 0.5, name=name, mask=mask)
            for side in ("ours", "botorch")
        )
        figures = ours["seconds"], ratio(peer, ours), ours["error"], peer.get("error")
        rows.append([name, *figures])
    print_table("Fit and impute", ["", "seconds", "× BoTorch", "MAE", "its MAE"], rows)


def evidence(run):
    rows = []
    for weeks in 52, 522:
        ours, peer = (
            run("series_evidence", side, "chickenpox", 0.5, weeks=weeks)
            for side in ("ours", "gpjax")
        )
        ratios = ratio(peer, ours), ratio(peer, ours, "first")
        apart = ours["value"] - peer.get("value", np.nan)
        rows.append([weeks, 1000 * ours["seconds"], *ratios, apart])
    header = ["weeks", "ms", "× GPJax", "with compilation", "evidence − GPJax"]
    print_table("Evidence and gradient", header, rows)


def scaling(run):
    rows = []
    for graph, steps, missing in [
        ("aqi36", 2000, 0.2),
        ("aqi36", 20_000, 0.2),
        ("us_counties", 200, 0.0),
    ]:
        found = run("long_series", "ours", graph, 0.5, steps=steps, missing=missing)
        rows.append(
            [graph, steps, *(found[k] for k in ("seconds", "step", "gigabytes"))]
        )
    print_table("Scaling", ["", "times", "seconds", "per evaluation", "GB"], rows)


if __name__ == "__main__":
    suites = gaps, forecasts, winters, glasgow, against_botorch, evidence, scaling
    named = {suite.__name__: suite for suite in suites}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=named)
    parser.add_argument("--resume", action="store_true", help="keep finished rows")
    arguments = parser.parse_args()
    for name in arguments.suites:
        named[name](Harness(arguments.resume))
