"""The resolvent basis against eigenpairs and the precision solver."""

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import pytest
import scipy.sparse as sp
from helpers import (
    RUNTIME,
    assert_close,
    assert_same_posterior,
    column,
    dataset,
    dense_kernel,
    frozen,
    gram,
    grid,
    matern,
    model_of,
    negative_mll,
    random_graph,
    value_and_gradient,
)
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from gpjax_graph import (
    DiffusionKernel,
    Graph,
    GraphKernel,
    GraphPrior,
    SpectralKernel,
    TooLargeError,
    clear_cache,
    rules,
)
from gpjax_graph.bases import poles, resolvent
from gpjax_graph.bases.eigen import is_decomposed
from gpjax_graph.linalg.sparse.blocks import InverseBlocks
from gpjax_graph.linalg.sparse.factor import SparseFactor

GRAPH, BASES = random_graph(400), ("resolvent", "eigen")
DATA, TEST = dataset([*range(0, 400, 9), 9, 398]), column([399, 398, 5, 5, 9, 200])


@pytest.fixture
def factorisations(monkeypatch):
    calls, factorise = [], InverseBlocks.factorise
    monkeypatch.setattr(
        InverseBlocks,
        "factorise",
        lambda *a, **k: calls.append(1) or factorise(*a, **k),
    )
    clear_cache()
    return calls


def kernels(laplacian, lengthscale, smoothness, **options):
    options["lengthscale"] = float(lengthscale)
    if smoothness is None:
        return [DiffusionKernel(laplacian, basis=b, **options) for b in BASES]
    return [
        GraphKernel(laplacian, smoothness=smoothness, basis=b, **options) for b in BASES
    ]


def assert_within_tolerance(laplacian, normalisations=("mean", "vertex")):
    order = np.argsort(laplacian.diagonal())
    x = column(np.r_[order[:20], order[-10:], order[:: len(order) // 30]])
    hops = dijkstra(abs(laplacian), indices=order[-1], unweighted=True)
    diameter = max(2 * hops[np.isfinite(hops)].max(), 1)
    probe = np.random.default_rng(0).standard_normal((len(x), len(x))) / len(x)
    slope = eqx.filter_jit(
        eqx.filter_grad(lambda k: jnp.sum(probe * k.gram(x).as_matrix()))
    )
    for normalise in normalisations:
        for smoothness in 0.3, 1.0, 3.3, 10.0, None:
            for lengthscale in np.geomspace(0.3, diameter, 3):
                both = kernels(laplacian, lengthscale, smoothness, normalise=normalise)
                ours, exact = (gram(kernel, x) for kernel in both)
                assert np.abs(ours - exact).max() < 1e-5
                assert np.linalg.eigvalsh(ours)[0] > -1e-10
                if normalise == "mean":
                    slopes = (
                        np.hstack([np.ravel(g) for g in jax.tree.leaves(slope(k))])
                        for k in both
                    )
                    assert_close(*slopes, 1e-4)


@pytest.mark.parametrize("name", ["cora", "pems", "us_counties"])
def test_public_graphs(public_graph, name):
    assert_within_tolerance(public_graph(name).laplacian())


@pytest.mark.parametrize(
    "laplacian",
    [
        GRAPH.laplacian(),
        GRAPH.laplacian(normalised=True),
        1e6 * grid(20).laplacian(),
        GRAPH.laplacian()
        + 0.01 * nx.adjacency_matrix(nx.Graph([(k, k) for k in range(400)])),
        nx.adjacency_matrix(nx.Graph([(k, k) for k in range(400)])),
        nx.laplacian_matrix(nx.star_graph(399)),
        nx.laplacian_matrix(nx.path_graph(400)),
    ],
)
def test_generated_matrices(laplacian):
    assert_within_tolerance(laplacian, ["mean"])


def test_a_large_graph_against_the_precision_solver():
    graph, rng = grid(2000, 15), np.random.default_rng(0)
    vertices = np.r_[rng.integers(graph.num_vertices, size=30), np.arange(10)]
    data = dataset(vertices)
    for smoothness in 1, 2:
        kernel = GraphKernel(graph, lengthscale=40.0, smoothness=frozen(smoothness))
        ours, exact = (
            model_of(kernel, GraphPrior, solver=s).condition(data)
            for s in ("spectral", "precision")
        )
        assert (ours.solver, exact.solver) == ("resolvent", "precision")
        assert_same_posterior(ours, exact, data.X[25:35], 1e-5)
    clear_cache()


@pytest.mark.parametrize("prior", [gpx.Prior, GraphPrior])
def test_vertex_normalised_models(prior):
    models = [model_of(k, prior) for k in kernels(GRAPH, 3, 1.5, normalise="vertex")]
    assert_same_posterior(*(m.condition(DATA) for m in models), TEST, 1e-5)
    assert_close(*(value_and_gradient(negative_mll, m, DATA) for m in models), 1e-4)


def test_sums_and_products_solve_once_for_a_whole_fit(factorisations):
    data = gpx.Dataset(jnp.hstack([DATA.X, DATA.y]), DATA.y**2)
    feature = gpx.kernels.RBF(active_dims=[1])
    models = [
        model_of(k * feature + k) for k in kernels(GRAPH, 3, 1.5, active_dims=[0])
    ]
    assert_close(*(value_and_gradient(negative_mll, m, data) for m in models), 1e-4)
    factorisations.clear()
    gpx.fit_scipy(
        model=models[0], objective=negative_mll, train_data=data, verbose=False
    )
    assert not factorisations
    assert_close(
        *(m.condition(data)(data.X, covariance="diagonal").variance for m in models),
        1e-5,
    )


def test_declared_vertices_serve_minibatches(factorisations):
    both = kernels(GRAPH, 3, 1.5, vertices=DATA.X)
    gram(both[0], DATA.X[:1])
    factorisations.clear()
    common = {"train_data": DATA, "num_iters": 10, "batch_size": 6, "verbose": False}
    histories = [
        gpx.fit(
            model=model_of(k), objective=negative_mll, optim=optax.adam(0.1), **common
        )[1]
        for k in both
    ]
    assert_close(*histories, 1e-4)
    assert not factorisations
    assert_close(*(gram(kernel, TEST) for kernel in both), 1e-5)
    assert factorisations


def test_undeclared_minibatches_warn_and_stop_factorising(monkeypatch):
    clear_cache()
    both, made = kernels(GRAPH, 3, 1.5), []
    step = eqx.filter_jit(lambda kernel, x: kernel.gram(x).as_matrix())
    with pytest.warns(RuntimeWarning, match=r"minibatches.*vertices=X"):
        for k in range(4):
            np.asarray(step(both[0], column([k, k + 9])))
    monkeypatch.setattr(SparseFactor, "_factorise", made.append)
    assert_close(step(both[0], column([70, 90])), gram(both[1], column([70, 90])), 1e-5)
    assert not made


@pytest.mark.parametrize(
    ("lengthscale", "normalise", "offset"),
    [(3, "vertex", 0), (3, "mean", 0.5), (3000, "mean", 0)],
)
def test_a_map_of_the_whole_graph(lengthscale, normalise, offset, monkeypatch):
    """By a polynomial in L, or by the poles if the filter is too sharp for one."""
    monkeypatch.setattr(resolvent, "_MOST_ENTRIES", 0)
    laplacian = GRAPH.laplacian() + offset * sp.eye_array(400)
    pair = kernels(laplacian, lengthscale, 1.5, normalise=normalise)
    ours, exact = (
        model_of(k, GraphPrior).condition(dataset(range(0, 400, 20)))(
            column(range(400)), covariance="diagonal"
        )
        for k in pair
    )
    assert_close(ours.mean, exact.mean, 1e-4)
    assert_close(ours.variance, exact.variance, 1e-5, rtol=1e-5)


def test_inducing_vertices():
    def bound(model, data):
        inducing = jnp.arange(0, 400, 45)[:, None]
        family = gpx.variational_families.GraphVariationalGaussian(
            model=model, inducing_inputs=inducing
        )
        return gpx.objectives.elbo(family, data)

    assert_close(
        *(value_and_gradient(bound, model_of(k), DATA) for k in kernels(GRAPH, 3, 1.5)),
        1e-4,
    )


def test_blocks_too_large_to_store_are_streamed(monkeypatch):
    clear_cache()
    monkeypatch.setattr(poles, "_STORED_AT_ONCE", 0)
    monkeypatch.setattr(poles, "memory_budget", lambda: 0)

    def total(kernel, _):
        return jnp.sum(jnp.sin(kernel.cross_covariance(TEST, column(range(400)))))

    assert_close(
        *(value_and_gradient(total, k, None) for k in kernels(GRAPH, 3, 1.5)), 1e-4
    )


def test_bernoulli_model_at_large_variance_factorises():
    data = gpx.Dataset(column(range(400)), column(np.arange(400) % 2))
    kernel = DiffusionKernel(GRAPH, lengthscale=8.0, variance=1e4, basis="resolvent")
    model = (
        gpx.Prior(kernel, gpx.mean_functions.Zero()) * gpx.likelihoods.Bernoulli()
    ).init_latent(400)
    posterior = model.condition(data)
    assert np.isfinite(posterior.cholesky_factor).all()
    assert (posterior(TEST, covariance="diagonal").variance > 0).all()


def test_a_filter_that_it_cannot_represent_is_an_error():
    kernel = SpectralKernel(GRAPH, lambda x: 1.0 * (x < 1), basis="resolvent")
    for run in gram, eqx.filter_jit(lambda k, x: k.gram(x).as_matrix()):
        with pytest.raises(RUNTIME, match="cannot represent"):
            np.asarray(run(kernel, TEST))
    indefinite = np.array([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]])
    with pytest.raises(ValueError, match="it has a negative eigenvalue"):
        GraphKernel(indefinite, basis="resolvent")(0, 0)


def gaussian_neighbours(size):
    points = np.random.default_rng(0).standard_normal((size, 2))
    distance, nearest = (part[:, 1:] for part in KDTree(points).query(points, 9))
    weights = np.exp(-((distance / np.median(distance)) ** 2))
    half = sp.coo_array((weights.ravel(), (np.repeat(range(size), 8), nearest.ravel())))
    half.resize(size, size)
    return Graph.from_adjacency(half.maximum(half.T))


@pytest.mark.parametrize(
    "graph",
    [
        *(
            Graph.from_edges([*range(49), 10, 30], range(1, 52), [1.0] * 49 + [w, w])
            for w in (1e-8, 1e-10, 1e-11, 1e-12, 1e-14)
        ),
        gaussian_neighbours(600),
    ],
)
def test_eigenvalues_that_are_nearly_zero(graph):
    x = column(range(graph.num_vertices))
    for lengthscale, smoothness in (0.5, 1), (5, 1), (5, 3), (50, 2):
        kernel = kernels(graph, lengthscale, smoothness)[0]
        expected = dense_kernel(graph, matern(lengthscale, smoothness))
        assert_close(gram(kernel, x), expected, 1e-5)


def test_auto_chooses_by_size_alone(memory_gb):
    memory_gb(16)
    assert not GraphKernel(grid(50, 100)).domain.uses_resolvents()
    domain = GraphKernel(grid(100)).domain
    assert domain.uses_resolvents(500) and not domain.uses_resolvents(9000)
    with jax.enable_x64(False):
        assert not domain.uses_resolvents(500)


def test_a_large_set_or_a_decomposition_changes_no_number(monkeypatch):
    monkeypatch.setattr(rules, "ALWAYS_EIGEN", 100)
    clear_cache()
    auto, forced = (GraphKernel(GRAPH, basis=b) for b in ("auto", "resolvent"))
    data = dataset(range(300))
    for x in TEST, data.X, TEST:
        assert_close(gram(auto, x), gram(forced, x), 1e-11)
    assert is_decomposed(auto.domain.laplacian)
    slopes = (
        value_and_gradient(negative_mll, model_of(k), data) for k in (auto, forced)
    )
    assert_close(*slopes, 1e-7)


def test_refusals_name_the_way_out():
    graph = grid(300)
    with pytest.raises(TooLargeError, match=r"smoothness of 1, 2 or 3"):
        model_of(GraphKernel(graph, smoothness=1.5), GraphPrior).condition(
            dataset(range(60_000))
        )
    with pytest.raises(TooLargeError, match=r"blocks of 60,000 vertices.* GB"):
        GraphKernel(graph, vertices=range(60_000))(0, 0)
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        GraphKernel(graph)(0, 0)
