"""Traffic on a ring road: fill the gaps in a week of readings, and forecast a day."""

import networkx as nx
import numpy as np
import pandas as pd

from gpjax_graph.estimators import GraphGPForecaster
from gpjax_graph.plotting import plot_series

rng = np.random.default_rng(0)
road = nx.cycle_graph([f"junction {k}" for k in range(1, 9)])
hours = pd.date_range("2026-03-23", periods=8 * 24, freq="h", tz="Europe/London")
hour, place = np.arange(len(hours))[:, None], np.linspace(0, 2 * np.pi, 8, False)
rush = np.exp(2 * np.cos(2 * np.pi * (hour - 17) / 24) - 2)
wave = np.sin(place - hour / 9)
flow = 300 + 500 * rush * (1 + 0.4 * np.cos(place)) + 50 * wave
flow = pd.DataFrame(flow + rng.normal(0, 20, flow.shape), hours, list(road))

week = flow[:-24].mask(rng.random((7 * 24, 8)) < 0.2)
week.loc["2026-03-25":"2026-03-26", "junction 4"] = np.nan  # a sensor fails

gp = GraphGPForecaster(road, period="1D").fit(week)
filled, tomorrow = gp.impute(), gp.forecast(24)


def error(table, cells):
    return np.nanmean((table - flow).abs().where(cells))


gaps, lines = week.isna(), week.interpolate(limit_direction="both")
print(gp.summary())
print(f"gaps: off by {error(filled, gaps):.0f}; lines by {error(lines, gaps):.0f}")
print(f"tomorrow: off by {error(tomorrow, flow.notna()):.0f}, with noise of 20")
plot_series(gp, "junction 4", steps=24).figure.savefig("graph_and_time.png", dpi=120)
