"""Search a graph for its best vertex by Thompson sampling."""

import gpjax as gpx
import jax
import networkx as nx
import numpy as np

from gpjax_graph import Graph, GraphKernel, GraphPrior

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
graph = Graph.from_networkx(nx.grid_2d_graph(30, 30))
everywhere = graph.index(graph.labels)

kernel = GraphKernel(graph, lengthscale=8.0, smoothness=3.0)
prior = GraphPrior(kernel, gpx.mean_functions.Zero())
model = prior * gpx.likelihoods.Gaussian(obs_stddev=0.05)
reward = np.asarray(prior.sample_approx(1, jax.random.key(0))(everywhere))[:, 0]

tried = rng.choice(graph.num_vertices, 8)
seen = reward[tried] + 0.05 * rng.standard_normal(8)
for key in jax.random.split(jax.random.key(1), 6):
    posterior = model.condition(gpx.Dataset(everywhere[tried], seen[:, None]))
    # Each sample nominates the vertex that would be best if it were the truth.
    batch = np.argmax(posterior.sample_approx(8, key)(everywhere), axis=0)
    tried = np.r_[tried, batch]
    seen = np.r_[seen, reward[batch] + 0.05 * rng.standard_normal(8)]
    best = tried[np.argmax(seen)]
    shortfall = reward.max() - reward[best]
    print(f"{len(tried)} tried: best {graph.labels[best]}, {shortfall:.2f} off the top")
