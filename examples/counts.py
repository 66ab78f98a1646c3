"""Smooth noisy counts over bordering regions, with a Poisson likelihood."""

import gpjax as gpx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import paramax
from scipy.spatial import Voronoi

from gpjax_graph import Graph, GraphKernel
from gpjax_graph.plotting import plot_values

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
centres = rng.random((150, 2))
borders = Voronoi(centres).ridge_points
near = np.linalg.norm(np.subtract(*centres[borders.T]), axis=1) < 0.25
graph = Graph.from_edges(*borders[near].T, vertices=range(150))
rate = np.exp(1 + np.sin(5 * centres[:, 0]) * np.cos(4 * centres[:, 1]))
counts = rng.poisson(rate)
data = gpx.Dataset(graph.index(graph.labels), jnp.asarray(counts[:, None], float))

prior = gpx.Prior(GraphKernel(graph, smoothness=2.0), gpx.mean_functions.Constant(1.0))
family = gpx.variational_families.WhitenedVariationalGaussian(
    model=prior * gpx.likelihoods.Poisson(),
    inducing_inputs=paramax.non_trainable(gpx.parameters.Real(data.X)),
)
family, _ = gpx.fit(
    model=family,
    objective=lambda family, data: -gpx.objectives.elbo(family, data),
    train_data=data,
    optim=optax.adam(0.02),
    num_iters=600,
    verbose=False,
)
log_rate = family.predict(data.X)
smoothed = np.exp(log_rate.mean + log_rate.variance / 2)

figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
panels = {"True rate": rate, "Counts": counts, "Smoothed rate": smoothed}
for ax, (title, values) in zip(axes, panels.items(), strict=True):
    plot_values(graph, values, coordinates=centres, ax=ax, title=title, vmin=0, vmax=9)
    print(f"{title}: RMSE {np.sqrt(np.mean((values - rate) ** 2)):.2f}")
figure.savefig("counts.png", dpi=90)
