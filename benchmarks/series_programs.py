"""Gaps in a table, filled by BoTorch and by us, and the cost of the evidence."""

from time import perf_counter

import numpy as np
import series_tasks


def botorch(adjacency, gaps, steps=10):
    """Graph Matérn × Matérn-½ in 32 bits, by Adam and conjugate gradients."""
    import gpytorch
    import torch
    from botorch.models.latent_kronecker_gp import LatentKroneckerGP

    start = perf_counter()
    laplacian = np.diag(adjacency.sum(axis=1)) - adjacency.toarray()
    values, vectors = (x.float() for x in torch.linalg.eigh(torch.tensor(laplacian)))

    class GraphMatern(gpytorch.kernels.Kernel):
        has_lengthscale = True

        def forward(self, a, b, diag=False, **_):
            weights = 1 / (1 + values.clamp(min=0) * self.lengthscale[0] ** 2 / 2)
            left, right = vectors[a[:, 0].long()], vectors[b[:, 0].long()]
            matrix = left * (weights / weights.mean()) @ right.T
            return matrix.diagonal() if diag else matrix

    vertices = torch.arange(len(values)).float()[:, None]
    times = torch.tensor(gaps.times / gaps.period).float()[:, None]
    seen = gaps.shown[gaps.training]
    centre, scale = np.nanmean(seen, axis=0), np.nanstd(seen)
    table = torch.tensor((gaps.shown.T - centre[:, None]) / scale).float()
    parts = {
        "covar_module_X": GraphMatern(),
        "covar_module_T": gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.MaternKernel(0.5)
        ),
        "likelihood": gpytorch.likelihoods.GaussianLikelihood(),
        "outcome_transform": None,
    }
    rows = torch.tensor(gaps.training)
    model = LatentKroneckerGP(vertices, times[rows], table[:, rows], **parts).train()
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.2)
    with model.use_iterative_methods():
        for _ in range(steps):
            optimiser.zero_grad()
            (-evidence(model(*model.train_inputs), model.train_targets)).backward()
            optimiser.step()
    model = LatentKroneckerGP(vertices, times, table, **parts).eval()
    only_means = gpytorch.settings.skip_posterior_variances()
    with torch.no_grad(), model.use_iterative_methods(), only_means:
        mean = model(vertices, times).mean.reshape(table.shape).numpy().T
    filled = centre + scale * mean
    return {"seconds": perf_counter() - start, "error": gaps.error(filled)}


def forecaster(graph, gaps):
    import pandas as pd

    from gpjax_graph.estimators import GraphGPForecaster

    table, start = pd.DataFrame(gaps.shown, gaps.times), perf_counter()
    gp = GraphGPForecaster(graph).fit(table[gaps.training])
    filled = gp.impute(None if gaps.training.all() else table).to_numpy()
    return {"seconds": perf_counter() - start, "error": gaps.error(filled)}


def evidence(side, graph, weeks):
    """On chickenpox with a fifth missing, compiled; the first call and later ones."""
    import equinox as eqx
    import gpjax as gpx
    import jax

    import gpjax_graph

    jax.config.update("jax_enable_x64", True)
    table = np.log1p(series_tasks.weekly_counts("chickenpox")[0][:weeks])
    week, vertex = np.nonzero(np.random.default_rng(0).random(table.shape) > 0.2)
    data = gpx.Dataset(1.0 * np.c_[vertex, week], table[week, vertex, None])
    kernel = gpjax_graph.GraphKernel(graph, [0]) * gpx.kernels.Matern32([1], 5.0)
    prior = gpjax_graph.GraphPrior if side == "ours" else gpx.Prior
    model = prior(kernel, gpx.mean_functions.Constant(3.0)) * gpx.likelihoods.Gaussian()
    step = eqx.filter_jit(
        eqx.filter_value_and_grad(lambda x: gpx.objectives.conjugate_mll(x, data))
    )
    times = []
    for _ in range(11 if side == "ours" else 2):
        start = perf_counter()
        value = jax.block_until_ready(step(model))[0]
        times.append(perf_counter() - start)
    return {"first": times[0], "seconds": np.median(times[1:]), "value": float(value)}


def long_series(graph, steps, missing):
    """Fit, impute and forecast with deviations, on smoothed noise plus noise."""
    from scipy.signal import lfilter

    from gpjax_graph.estimators import GraphGPForecaster

    rng, shape = np.random.default_rng(0), (steps, graph.num_vertices)
    table = lfilter([0.3], [1, -0.95], rng.standard_normal(shape), axis=0)
    for _ in range(4):
        table -= 0.5 * table @ graph.laplacian(normalised=True)
    table += rng.standard_normal(shape[1]) + 0.2 * rng.standard_normal(shape)
    table[rng.random(shape) < missing] = np.nan
    start = perf_counter()
    gp = GraphGPForecaster(graph).fit(table)
    step = (perf_counter() - start) / gp.n_iter_
    gp.impute(return_std=True), gp.forecast(10, return_std=True)
    return {"seconds": perf_counter() - start, "step": step}
