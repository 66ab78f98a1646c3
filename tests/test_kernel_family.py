"""The other filters, vertex normalisation and truncated spectra."""

import equinox as eqx
import gpjax as gpx
import networkx as nx
import numpy as np
import optax
import pytest
from gpjax.parameters import PositiveReal, val
from helpers import (
    assert_close,
    column,
    dataset,
    dense_kernel,
    gram,
    grid,
    matern,
    model_of,
    negative_mll,
    random_graph,
    value_and_gradient,
)

from gpjax_graph import (
    DiffusionKernel,
    Graph,
    GraphKernel,
    GraphPrior,
    RandomWalkKernel,
    SpectralKernel,
    TooLargeError,
    clear_cache,
)

GRAPH, ALL = random_graph(60), column(range(60))


class Rational(eqx.Module):
    coefficients: PositiveReal

    def __call__(self, eigenvalues):
        powers = eigenvalues[:, None] ** np.arange(len(self.coefficients))
        return 1 / (powers @ self.coefficients)


CASES = {
    "matern": (lambda **k: GraphKernel(GRAPH, smoothness=2.5, **k), matern(1, 2.5)),
    "diffusion": (
        lambda **k: DiffusionKernel(GRAPH, lengthscale=1.5, **k),
        lambda x: np.exp(-1.125 * x),
    ),
    "walk": (
        lambda **k: RandomWalkKernel(GRAPH, p=3, a=20.0, **k),
        lambda x: (20 - x) ** 3,
    ),
    "module": (
        lambda **k: SpectralKernel(GRAPH, Rational(PositiveReal(np.ones(3))), **k),
        lambda x: 1 / (1 + x + x**2),
    ),
    "function": (
        lambda **k: SpectralKernel(GRAPH, lambda x: 1 / (2 + x), **k),
        lambda x: 1 / (2 + x),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("normalise", ["mean", "vertex"])
@pytest.mark.parametrize(("basis", "tolerance"), [("eigen", 1e-9), ("resolvent", 1e-5)])
def test_every_filter_with_every_basis(name, normalise, basis, tolerance):
    build, filter = CASES[name]
    kernel = build(variance=2.0, normalise=normalise, basis=basis)
    expected = dense_kernel(GRAPH, filter, 2.0, normalise)
    assert_close(gram(kernel, ALL), expected, tolerance)
    assert_close(kernel.cross_covariance(ALL[:3], ALL[5:]), expected[:3, 5:], tolerance)
    assert_close(
        kernel.diagonal(ALL).as_matrix().diagonal(), expected.diagonal(), tolerance
    )


@pytest.mark.parametrize(
    "kernel",
    [
        *(build() for build, _ in CASES.values()),
        SpectralKernel(GRAPH, Rational(PositiveReal(0.1 ** np.arange(8)))),
    ],
)
def test_gradients_through_graph_prior(kernel):
    data = dataset(range(0, 60, 3))
    ours, plain = (
        value_and_gradient(negative_mll, model_of(kernel, p), data)
        for p in (GraphPrior, gpx.Prior)
    )
    assert_close(ours, plain, 1e-8)


def test_diffusion_is_the_smooth_limit():
    smooth = GraphKernel(GRAPH, lengthscale=2.0, smoothness=1e9)
    assert_close(
        gram(DiffusionKernel(GRAPH, lengthscale=2.0), ALL), gram(smooth, ALL), 1e-7
    )


def test_random_walk_keeps_a_above_the_spectrum():
    largest = np.linalg.eigvalsh(GRAPH.laplacian().toarray())[-1]
    assert_close(RandomWalkKernel(GRAPH).a, 2 * largest)
    model, _ = gpx.fit(
        model=RandomWalkKernel(GRAPH, p=3),
        objective=lambda kernel, _: kernel.a,
        train_data=dataset([0]),
        optim=optax.adam(1.0),
        verbose=False,
    )
    assert largest <= model.a < largest + 0.01
    with pytest.raises(ValueError, match="largest eigenvalue"):
        RandomWalkKernel(GRAPH, a=0.99 * largest)
    with pytest.raises(ValueError, match="whole number"):
        RandomWalkKernel(GRAPH, p=1.5)
    cycle = Graph.from_networkx(nx.cycle_graph(60)).laplacian(normalised=True)
    assert_close(gram(RandomWalkKernel(cycle, p=1, a=2), ALL), 2 * np.eye(60) - cycle)


@pytest.mark.parametrize(
    ("filter", "message"),
    [
        (lambda x: 1 - x, "be finite, non-negative"),
        (lambda x: 1 / x, "be finite, non-negative"),
        (lambda x: 0 * x, "be finite, non-negative and not all zero"),
        (lambda x: x.sum(), "return one weight per eigenvalue"),
    ],
)
def test_bad_filters(filter, message):
    with pytest.raises(ValueError, match=f"filter must {message}"):
        gram(SpectralKernel(GRAPH, filter), ALL)


@pytest.mark.parametrize(
    "options",
    [
        {"normalise": "max"},
        {"basis": "qr"},
        {"num_eigenpairs": 0},
        {"num_eigenpairs": 61},
        {"num_eigenpairs": 5, "basis": "resolvent"},
        {"vertices": np.ones((3, 2))},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GraphKernel(GRAPH, **options)


def spider(legs, length):
    g = nx.Graph()
    for leg in range(legs):
        nx.add_path(g, [0, *range(1 + leg * length, 1 + (leg + 1) * length)])
    return Graph.from_networkx(g)


@pytest.mark.parametrize(
    ("graph", "asked", "kept"),
    [
        (random_graph(900), 40, 40),
        (random_graph(900), 1, 3),  # three components
        (grid(30), 2, 3),  # a square's two lowest modes
        (spider(30, 40), 2, 30),  # more repeats than a Lanczos block holds
        (Graph.from_networkx(nx.path_graph(1200)), 7, 7),
        (Graph.from_networkx(nx.star_graph(500)), 5, 500),
    ],
)
def test_truncation_is_whole_and_ignores_labelling(graph, asked, kept):
    clear_cache()
    laplacian, size = graph.laplacian(), graph.num_vertices
    order = np.random.default_rng(0).permutation(size)
    kernel = GraphKernel(
        laplacian[order][:, order], lengthscale=3.0, num_eigenpairs=asked
    )
    assert val(kernel.eigenvectors).shape == (size, kept)
    expected = dense_kernel(laplacian, matern(3, 1), count=kept)
    assert_close(gram(kernel, column(np.argsort(order))), expected, 1e-7)


def test_truncation_needs_no_dense_matrix_and_names_a_valid_count(memory_gb):
    memory_gb(0.1)
    angles = np.pi * np.arange(5)
    exact = np.add.outer(2 - 2 * np.cos(angles / 150), 2 - 2 * np.cos(angles / 101))
    values = val(GraphKernel(grid(150, 101), num_eigenpairs=10).eigenvalues)
    assert_close(values[:, 0], np.sort(exact.ravel())[:10], 1e-12)
    with pytest.raises(TooLargeError, match=r"Use num_eigenpairs=1\."):
        GraphKernel(nx.star_graph(6000), num_eigenpairs=5)(0, 0)


def test_kernels_on_one_graph_share_a_decomposition():
    clear_cache()
    full = GraphKernel(GRAPH).domain.eigen()
    assert DiffusionKernel(GRAPH.laplacian().toarray()).domain.eigen() is full


def test_random_walk_on_a_crowded_spectrum():
    largest = 2 + 2 * np.cos(np.pi / 5000)
    assert_close(RandomWalkKernel(nx.path_graph(5000)).a, 2 * largest, 1e-10)
