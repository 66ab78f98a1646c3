"""Linear, constant and white terms beside a graph kernel, and the learned filter."""

import gpjax as gpx
import jax
import networkx as nx
import numpy as np
import pytest
from gpjax.kernels import Linear, White
from gpjax.kernels.base import Constant
from helpers import (
    assert_close,
    assert_same_as_gpjax,
    assert_same_posterior,
    column,
    dense_kernel,
    gram,
    grid,
    matern,
    model_of,
    negative_mll,
    random_graph,
)

from gpjax_graph import Fixed, Graph, GraphKernel, GraphPrior, LearnedKernel, fit

GRAPH, RNG = random_graph(60), np.random.default_rng(0)
X = np.c_[RNG.integers(60, size=45), RNG.integers(2, size=(45, 2))].astype(float)
DATA = gpx.Dataset(X[:35], RNG.standard_normal((35, 1)) + X[:35, 1:2])
MATERN = GraphKernel(GRAPH, [0], 2.0, smoothness=Fixed(2))


@pytest.mark.parametrize("solver", ["spectral", "precision"])
@pytest.mark.parametrize("constant", [0.0, -0.02])
def test_sums_keep_the_solver_and_gpjax_numbers(solver, constant):
    kernel = White() + MATERN + Linear([1, 2]) + Constant(constant=constant)
    ours, plain = model_of(kernel, GraphPrior, solver=solver), model_of(kernel)
    assert ours.condition(DATA).solver.startswith(solver)
    assert_same_as_gpjax(ours, plain, DATA, X[25:], 1e-7, 1e-6)


def test_gradient_in_the_covariates():
    def loss(prior, covariates):
        x = jax.numpy.c_[DATA.X[:, 0], covariates]
        return negative_mll(
            model_of(MATERN + Linear([1, 2]), prior), gpx.Dataset(x, DATA.y)
        )

    slope = jax.jit(jax.grad(loss, 1), static_argnums=0)
    assert_close(*(slope(prior, DATA.X[:, 1:]) for prior in (GraphPrior, gpx.Prior)))


@pytest.mark.parametrize(("width", "variance"), [(2, 0.7), (2, 1e8), (300, 0.01)])
def test_coefficients(width, variance):
    features = np.random.default_rng(1).standard_normal((35, width))
    kernel = MATERN + Linear(slice(1, 1 + width), variance) + Constant(constant=4.0)
    data = gpx.Dataset(np.c_[DATA.X[:, 0], features], DATA.y)
    found = model_of(kernel, GraphPrior).condition(data).coefficients
    design, seen = np.c_[features, np.ones(35)], DATA.X[:, 0].astype(int)
    noisy = dense_kernel(GRAPH, matern(2, 2))[np.ix_(seen, seen)] + 0.160001 * np.eye(
        35
    )
    gain, prior = np.linalg.solve(noisy, design), np.r_[np.full(width, variance), 4]
    covariance = np.linalg.inv(design.T @ gain + np.diag(1 / prior))
    assert_close(found.covariance(), covariance)
    assert_close(found.mean, covariance @ gain.T @ (DATA.y[:, 0] - 0.3))
    with pytest.raises(ValueError, match="no coefficients"):
        model_of(MATERN, GraphPrior).condition(data).coefficients  # noqa: B018


@pytest.mark.parametrize("smoothness", [1, 2, 3])
def test_vertex_normalisation_with_hubs_and_islands(smoothness):
    network = nx.disjoint_union(
        nx.barabasi_albert_graph(500, 2, seed=0), nx.star_graph(300)
    )
    network.add_node(len(network))
    x = column([0, 1, 499, 500, 501, 801])
    data = gpx.Dataset(column([0, 9, 500]), DATA.y[:3])
    for lengthscale in 0.1, 1.0, 30.0, 1e6:
        kernel = GraphKernel(
            network, None, lengthscale, 2.0, Fixed(smoothness), normalise="vertex"
        )
        pair = (
            model_of(kernel, GraphPrior, solver=s) for s in ("precision", "spectral")
        )
        assert_same_posterior(*(model.condition(data) for model in pair), x, 1e-6)


def test_covariates_on_a_large_graph():
    graph, rng = grid(300, 100), np.random.default_rng(0)
    x = np.c_[np.arange(30_000), rng.standard_normal((30_000, 2))]
    y = (
        np.sin(x[:, :1] // 100 / 20)
        + x[:, 1:] @ [[2], [-1]]
        + rng.normal(0, 0.3, (30_000, 1))
    )
    kernel = GraphKernel(graph, [0], 20.0, smoothness=Fixed(1)) + Linear([1, 2])
    posterior = model_of(kernel, GraphPrior).condition(gpx.Dataset(x, y))
    assert posterior.solver == "precision"
    assert_close(posterior.coefficients.mean, [2, -1], 0.01)


def test_learned_kernel_is_its_piecewise_linear_filter():
    weights = np.random.default_rng(0).random(10)
    expected = dense_kernel(
        GRAPH.laplacian(normalised=True),
        lambda x: np.interp(x, LearnedKernel.knots, weights),
        2,
    )
    for source in GRAPH, GRAPH.laplacian(normalised=True):
        kernel = LearnedKernel(source, weights=weights, variance=2.0)
        assert_close(gram(kernel, column(range(60))), expected)
    with pytest.raises(ValueError, match="weights must be 10 numbers"):
        LearnedKernel(GRAPH, weights=[1.0, 2.0])


def test_learned_kernel_finds_that_neighbours_differ():
    graph, rng = Graph.from_networkx(nx.grid_2d_graph(16, 16)), np.random.default_rng(0)
    row, across = np.divmod(np.arange(256), 16)
    y = (-1.0) ** (row + across) * (1 + np.sin(row / 5))
    seen = rng.permutation(256)[:150]
    data = gpx.Dataset(column(seen), column(y[seen] + 0.2 * rng.standard_normal(150)))
    result = fit(model_of(LearnedKernel(graph), GraphPrior), data)
    assert result.converged
    assert np.std(result.posterior(column(range(256))).mean - y) < 0.2 * np.std(y)
