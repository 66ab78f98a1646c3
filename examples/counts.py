"""A disease map: cases by district, with populations and a covariate."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial import Voronoi

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPRegressor
from gpjax_graph.plotting import plot_values

rng = np.random.default_rng(0)
centres = rng.random((400, 2))
borders = Voronoi(centres).ridge_points
near = np.linalg.norm(np.subtract(*centres[borders.T]), axis=1) < 0.15
graph = Graph.from_edges(*borders[near].T, vertices=range(400))

people = rng.lognormal(8, 1, 400).round()
deprivation = rng.standard_normal(400)
regional = 0.6 * np.sin(5 * centres[:, 0]) * np.cos(4 * centres[:, 1])
rate = 1e-3 * np.exp(regional + 0.2 * deprivation)
cases = rng.poisson(people * rate)

gp = GraphGPRegressor(graph, likelihood="poisson", covariates=deprivation)
gp.fit(graph.labels, cases, exposure=people)
print(gp.summary())
print(f"Coefficient {gp.coef_[0]:.2f} ± {gp.coef_std_[0]:.2f}; the truth is 0.2")

overall = cases.sum() / people.sum()
raised = gp.exceedance(graph.labels, 1.2 * overall)
flagged = raised > 0.9
right = np.mean(rate[flagged] > 1.2 * overall)
print(f"{flagged.sum()} districts flagged as 20% above average, {right:.0%} rightly")

figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
rates = {"Crude": cases / people, "Smoothed": gp.predict(graph.labels)}
for ax, (name, values) in zip(axes, rates.items(), strict=False):
    title = f"{name} rate per 1,000"
    plot_values(
        graph, 1e3 * values, coordinates=centres, ax=ax, title=title, clim=(0, 2.5)
    )
    print(f"{title}: RMSE {1e3 * np.sqrt(np.mean((values - rate) ** 2)):.2f}")
title = "Chance of a rate 20% above average"
plot_values(graph, raised, coordinates=centres, ax=axes[2], title=title, cmap="Reds")
figure.savefig("counts.png", dpi=90)
