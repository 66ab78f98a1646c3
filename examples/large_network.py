"""Exact regression on a generated road network of 300,000 junctions."""

import gpjax as gpx
import jax
import numpy as np
import paramax
from gpjax.parameters import PositiveReal, val

from gpjax_graph import Graph, GraphKernel, GraphPrior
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

smoothness = paramax.non_trainable(PositiveReal(2.0))
true_kernel = GraphKernel(graph, lengthscale=60.0, smoothness=smoothness)
truth = GraphPrior(true_kernel, gpx.mean_functions.Zero())
signal = np.asarray(truth.sample_approx(1, jax.random.key(0))(everywhere))[:, 0]

# Sensors are sparse in the west and dense in the east.
sensors = np.flatnonzero(rng.random(300_000) < 0.1 * (points[:, 0] / 600) ** 4)
y = signal[sensors] + 0.1 * rng.standard_normal(len(sensors))
data = gpx.Dataset(graph.index(sensors), y[:, None])

kernel = GraphKernel(graph, lengthscale=30.0, smoothness=smoothness)
prior = GraphPrior(kernel, gpx.mean_functions.Constant())
model, _ = gpx.fit_scipy(
    model=prior * gpx.likelihoods.Gaussian(obs_stddev=0.3),
    objective=lambda model, data: -gpx.objectives.conjugate_mll(model, data),
    train_data=data,
    verbose=False,
)
posterior = model.condition(data)
prediction = posterior(everywhere, covariance="diagonal")
print(
    f"{graph}, {data.n:,} observed, solver {posterior.solver}: "
    f"lengthscale {val(model.prior.kernel.lengthscale):.1f}, "
    f"noise {val(model.likelihood.obs_stddev):.3f}, "
    f"RMSE {np.sqrt(np.mean((prediction.mean - signal) ** 2)):.3f}"
)
left, _ = plot_prediction(
    graph, prediction.mean, prediction.stddev(), coordinates=points
)
left.figure.savefig("large_network.png", dpi=110)
