"""Exact regression on a generated road network of 300,000 junctions."""

import gpjax as gpx
import jax
import numpy as np

from gpjax_graph import Fixed, Graph, GraphKernel, GraphPrior, fit
from gpjax_graph.plotting import plot_prediction

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)

# Avenues from west to east, joined by a quarter of the possible cross streets.
junction = np.arange(300_000).reshape(500, 600)
points = np.column_stack(np.divmod(junction.ravel(), 600)[::-1])
crossing = rng.random((499, 600)) < 0.25
source = np.r_[junction[:, :-1].ravel(), junction[:-1][crossing]]
target = np.r_[junction[:, 1:].ravel(), junction[1:][crossing]]
graph = Graph.from_edges(source, target)
everywhere = graph.index(graph.labels)

true_kernel = GraphKernel(graph, lengthscale=60.0, smoothness=Fixed(2))
truth = GraphPrior(true_kernel, gpx.mean_functions.Zero())
signal = np.asarray(truth.sample_approx(1, jax.random.key(0))(everywhere))[:, 0]

# Sensors are sparse in the west and dense in the east.
sensors = np.flatnonzero(rng.random(300_000) < 0.1 * (points[:, 0] / 600) ** 4)
y = signal[sensors] + 0.1 * rng.standard_normal(len(sensors))
data = gpx.Dataset(graph.index(sensors), y[:, None])

prior = GraphPrior(
    GraphKernel(graph, smoothness=Fixed(2)), gpx.mean_functions.Constant()
)
result = fit(prior * gpx.likelihoods.Gaussian(), data)
prediction = result.posterior(everywhere, covariance="diagonal")
print(f"{graph}, {data.n:,} observed", result, sep="\n")
print(f"RMSE {np.sqrt(np.mean((prediction.mean - signal) ** 2)):.3f}")
left, _ = plot_prediction(
    graph, prediction.mean, prediction.stddev(), coordinates=points
)
left.figure.savefig("large_network.png", dpi=110)
