"""Series on graphs, as tables with a row per time and a column per vertex."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tasks import read_table


class Gaps(NamedTuple):
    times: np.ndarray
    shown: np.ndarray  # NaN where hidden
    training: np.ndarray  # which rows a model may be fitted to
    truth: np.ndarray
    weights: np.ndarray  # of each cell in the score
    period: int

    def error(self, filled, weighted=True):
        weights = self.weights if weighted else 1.0 * (self.weights > 0)
        return float(np.nansum(np.abs(filled - self.truth) * weights) / weights.sum())

    def coverage(self, low, high):
        inside = (low <= self.truth) & (self.truth <= high)
        return float(inside[self.weights > 0].mean())


def signal(name):
    return np.load(Path(os.environ["GPJAX_GRAPH_DATA"]) / name / "signal.npz")


def gaps(name, mask="point_mask"):
    data = signal(name)
    if name == "aqi36":
        truth, hidden, test = data["pm25"], data["eval_mask"], data["test_month"]
        weights = hidden * (test * data["window_weight"])[:, None]
        training, period = ~test, 24
    else:
        truth, hidden = np.where(data["filled"], np.nan, data["speed"]), data[mask]
        weights, training, period = hidden, np.ones(len(truth), bool), 288
    truth = truth.astype(float)
    shown, weights = np.where(hidden, np.nan, truth), 1.0 * weights * np.isfinite(truth)
    return Gaps(np.arange(len(truth)), shown, training, truth, weights, period)


def weekly_counts(name):
    """The table, and each vertex's exposure if it has one."""
    if name == "flu_germany":
        shares = read_table(name, "vertices").population_fraction.to_numpy()
        return signal(name)["count"].astype(float), shares
    long = read_table(name, "observations")
    table = long.pivot(index="week", columns="vertex", values="cases")
    return table.to_numpy(float), None
