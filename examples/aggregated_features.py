"""Feed aggregated features to a GP beside the graph kernel."""

import gpjax as gpx
import jax
import networkx as nx
import numpy as np

from gpjax_graph import Graph, GraphKernel, GraphPrior, aggregate_features, fit

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
graph = Graph.from_networkx(nx.watts_strogatz_graph(300, 4, 0.1, seed=0))
vertices, zero = graph.index(graph.labels), gpx.mean_functions.Zero()

# Each value depends on the features around its vertex, and on a smooth field.
features = rng.standard_normal((300, 2))
nearby = aggregate_features(features, graph, mode="mean", hops=1)
field = GraphPrior(GraphKernel(graph, lengthscale=4.0, smoothness=2.0), zero)
y = field.sample_approx(1, jax.random.key(0))(vertices)[:, 0] + nearby @ np.r_[2, -3]
y += 0.1 * rng.standard_normal(300)
train, test = np.split(rng.permutation(300), [100])

for name, table in ("own features", features), ("aggregated features", nearby):
    x = np.column_stack([vertices, table])
    data = gpx.Dataset(x[train], y[train, None])
    kernel = GraphKernel(graph, active_dims=[0]) + gpx.kernels.Linear([1, 2])
    result = fit(GraphPrior(kernel, zero) * gpx.likelihoods.Gaussian(), data)
    errors = result.posterior(x[test]).mean - y[test]
    print(f"{name}: held-out RMSE {np.sqrt(np.mean(errors**2)):.2f}")
