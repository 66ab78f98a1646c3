"""Gaps in a table, filled by BoTorch and by us, and the cost of the evidence."""

from time import perf_counter

import numpy as np


def botorch(adjacency, gaps, steps=30):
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
