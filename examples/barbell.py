"""Fit a graph GP to a signal on a barbell graph, and save barbell.png."""

import gpjax as gpx
import jax
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
from gpjax.parameters import val

from gpjax_graph import GraphKernel
from gpjax_graph.plotting import plot_prediction, plot_values

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)

network = nx.barbell_graph(20, 20)
laplacian = nx.laplacian_matrix(network, nodelist=sorted(network))
x = np.arange(60.0)[:, None]
zero = gpx.mean_functions.Zero()

true_kernel = GraphKernel(laplacian, lengthscale=3.0, variance=1.0, smoothness=2.0)
signal = gpx.Prior(true_kernel, zero)(x).sample(jax.random.key(0))
y = np.asarray(signal) + 0.1 * rng.standard_normal(60)
train, test = np.split(rng.permutation(60), [36])
data = gpx.Dataset(x[train], y[train, None])


def report(stage, model):
    kernel = model.prior.kernel
    noisy = model.likelihood(model.condition(data)(x[test]))
    errors = np.abs(noisy.mean - y[test])
    print(
        f"{stage}: lengthscale {val(kernel.lengthscale):.2f}, "
        f"variance {val(kernel.variance):.2f}, "
        f"smoothness {val(kernel.smoothness):.2f}, "
        f"noise {val(model.likelihood.obs_stddev):.2f}; "
        f"held-out RMSE {np.sqrt(np.mean(errors**2)):.3f}, "
        f"95% intervals cover {np.mean(errors < 1.96 * noisy.stddev()):.0%}"
    )


model = gpx.Prior(GraphKernel(laplacian), zero) * gpx.likelihoods.Gaussian()
print("truth : lengthscale 3.00, variance 1.00, smoothness 2.00, noise 0.10")
report("before", model)
model, _ = gpx.fit_scipy(
    model=model,
    objective=lambda model, data: -gpx.objectives.conjugate_mll(model, data),
    train_data=data,
    verbose=False,
)
report("after ", model)

# Two rings, joined by the path.
turn = np.linspace(0, 2 * np.pi, 20, endpoint=False)
ring = np.c_[np.sin(turn), np.cos(turn)]
path = np.c_[np.sin(np.linspace(0, 2 * np.pi, 22))[1:-1], np.linspace(-2, 2, 22)[1:-1]]
points = np.r_[np.roll(ring, -1, axis=0) - [0, 3], path, [0, 3] - ring]

prediction = model.condition(data)(x, covariance="diagonal")
figure, axes = plt.subplots(1, 3, figsize=(10, 5), layout="constrained")
plot_values(network, signal, coordinates=points, ax=axes[0], title="Truth")
mean, std = prediction.mean, prediction.stddev()
plot_prediction(network, mean, std, observed=train, coordinates=points, axes=axes[1:])
axes[1].collections[0].set_clim(axes[0].collections[0].get_clim())
figure.savefig("barbell.png", dpi=110)
print("saved barbell.png")
