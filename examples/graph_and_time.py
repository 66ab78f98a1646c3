"""A wave that travels round a ring road: a graph kernel times a kernel in time."""

import gpjax as gpx
import jax
import networkx as nx
import numpy as np
from gpjax.parameters import val

from gpjax_graph import GraphKernel, GraphPrior, fit

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
sensor, hour = np.mgrid[:24, :30].reshape(2, -1)
x = np.column_stack([sensor, hour]).astype(float)
flow = np.sin(2 * np.pi * (sensor / 24 - hour / 20))
train, test = np.split(rng.permutation(len(x)), [150])
data = gpx.Dataset(x[train], (flow[train] + 0.2 * rng.standard_normal(150))[:, None])

space = GraphKernel(nx.cycle_graph(24), active_dims=[0])
time = gpx.kernels.RBF(active_dims=[1])
prior = GraphPrior(space * time, gpx.mean_functions.Zero())
result = fit(prior * gpx.likelihoods.Gaussian(), data)
space, time = result.model.prior.kernel.kernels
errors = result.posterior(x[test], covariance="diagonal").mean - flow[test]
print(
    f"lengthscales: {val(space.lengthscale):.1f} edges, "
    f"{val(time.lengthscale):.1f} hours"
)
print(f"held-out RMSE {np.sqrt(np.mean(errors**2)):.3f}, with noise of 0.2")
