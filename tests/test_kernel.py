"""GraphKernel's values, inputs and errors."""

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import paramax
import pytest
import scipy.sparse as sp
from gpjax.kernels.non_euclidean.utils import (
    calculate_heat_semigroup as gpjax_semigroup,
)
from gpjax.parameters import val
from helpers import (
    BARBELL,
    RUNTIME,
    assert_close,
    column,
    dense_kernel,
    gram,
    grid,
    matern,
    random_graph,
)
from jax.experimental.sparse import BCOO

from gpjax_graph import Graph, GraphKernel, TooLargeError, calculate_heat_semigroup

ALL = column(range(40))
EXPECTED = dense_kernel(BARBELL, matern(1, 1))
TWO_COLUMNS = jnp.column_stack([ALL, jnp.linspace(0, 3, 40)])


def with_gradient(kind, laplacian, parameters):
    probe = np.random.default_rng(0).standard_normal((40, 40))

    def total(p):
        kernel = kind(laplacian, lengthscale=p[0], variance=p[1], smoothness=p[2])
        matrix = kernel.gram(ALL).as_matrix()
        return jnp.sum(probe * matrix), matrix

    return jax.grad(total, has_aux=True)(jnp.asarray(parameters))


def test_two_vertices_by_hand():
    # Eigenvalues 0 and 2 get weights 1/2 and 1/4, so the correlation is 1/3.
    kernel = GraphKernel(nx.path_graph(2), variance=6.0)
    assert_close(gram(kernel, column([0, 1])), [[6, 2], [2, 6]])


@pytest.mark.parametrize("seed", range(4))
def test_values_and_gradients_equal_gpjax(seed):
    laplacian = random_graph(40, seed).laplacian(normalised=bool(seed % 2)).toarray()
    parameters = np.random.default_rng(seed).uniform(0.3, 4, 3)
    ours = with_gradient(GraphKernel, laplacian, parameters)
    theirs = with_gradient(gpx.kernels.GraphKernel, laplacian, parameters)
    jax.tree.map(assert_close, ours, theirs)


def test_gpjax_surface(capsys):
    ours = GraphKernel(BARBELL, smoothness=2.5)
    theirs = gpx.kernels.GraphKernel(BARBELL, smoothness=2.5)
    assert isinstance(ours, gpx.kernels.stationary.base.StationaryKernel)
    assert isinstance(ours.compute_engine, gpx.kernels.EigenKernelComputation)
    assert (ours.name, ours.num_vertex) == (theirs.name, 40)
    assert_close(ours.laplacian.unwrap(), BARBELL)
    assert_close(val(ours.eigenvalues), val(theirs.eigenvalues))
    vectors = ours.eigenvectors.unwrap()
    assert_close(vectors @ (paramax.unwrap(ours).eigenvalues * vectors.T), BARBELL)
    assert_close(calculate_heat_semigroup(ours), gpjax_semigroup(theirs))
    assert_close(gpjax_semigroup(ours), gpjax_semigroup(theirs))
    assert str(gpx.cite(ours)) == str(gpx.cite(theirs))
    gpx.summarise(ours)
    assert "3 trainable" in capsys.readouterr().out
    for x in 3, jnp.array([1, 5, 30]), jnp.array([[1], [2]]), jnp.array([4]):
        for y in 7, jnp.array([0, 39]):
            assert_close(ours(x, y), theirs(x, y))


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda x, t=t: x.astype(t) for t in ("i1", "i8", "f2", "f4", "c16", object)),
        lambda x: jnp.asarray(x, jnp.bfloat16),
        np.ndarray.tolist,
        sp.csr_matrix,
        sp.coo_array,
        sp.lil_array,
        lambda x: BCOO.fromdense(jnp.asarray(x), nse=900),
        lambda _: nx.barbell_graph(20, 0),
        lambda _: Graph.from_networkx(nx.barbell_graph(20, 0)),
    ],
)
def test_forms_of_the_laplacian(convert):
    assert_close(gram(GraphKernel(convert(BARBELL)), ALL), EXPECTED)


@pytest.mark.parametrize("normalised", [False, True])
def test_float32_round_off_does_not_decide_long_lengthscales(normalised):
    laplacian = random_graph(40).laplacian(normalised)
    kernel = GraphKernel(laplacian.astype("f4"), lengthscale=1e5)
    assert_close(gram(kernel, ALL), dense_kernel(laplacian, matern(1e5, 1)), 1e-5)


@pytest.mark.parametrize(
    "matrix", [np.eye(40), BARBELL + 1e-3 * np.eye(40), EXPECTED, 0 * BARBELL]
)
def test_any_semidefinite_matrix(matrix):
    kernel = GraphKernel(matrix, lengthscale=30.0)
    assert_close(gram(kernel, ALL), dense_kernel(matrix, matern(30, 1)))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.diag(BARBELL.diagonal()) - BARBELL, "looks like an adjacency matrix"),
        (np.triu(BARBELL), "Laplacian is not symmetric"),
        (np.where(BARBELL == 20, np.nan, BARBELL), "NaN or infinite entries"),
        (-BARBELL, "it has a negative eigenvalue"),
        (np.array([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]]), "negative eigenv"),
        (np.ones((3, 2)), "must be a square matrix"),
        (np.ones((0, 0)), "graph is empty"),
    ],
)
def test_bad_laplacians(matrix, message, traced):
    if traced and "adjacency" in message:
        message = "it has a negative eigenvalue"

    def variance(matrix):
        return GraphKernel(matrix)(0, 0)

    with pytest.raises(RUNTIME, match=message):
        float((jax.jit(variance) if traced else variance)(matrix))


@pytest.mark.parametrize("name", ["lengthscale", "variance", "smoothness"])
@pytest.mark.parametrize(
    "value",
    [0.0, -1, np.nan, np.inf, [1.0, 2.0], paramax.non_trainable(jnp.array(-2.0))],
)
def test_bad_parameters(name, value):
    cause = "a single number" if isinstance(value, list) else "positive and finite"
    with pytest.raises(ValueError, match=f"{name} must be {cause}"):
        GraphKernel(BARBELL, **{name: value})


def test_whole_number_and_length_one_parameters():
    kernel = GraphKernel(BARBELL, lengthscale=[2], variance=np.int64(3), smoothness=2)
    assert_close(gram(kernel, ALL), dense_kernel(BARBELL, matern(2, 2), 3))


def test_one_vertex_keeps_two_dimensions():
    kernel = GraphKernel(BARBELL, compute_engine=gpx.kernels.EigenKernelComputation())
    assert_close(gram(kernel, column([3])), EXPECTED[3:4, 3:4])
    assert_close(kernel.cross_covariance(column([3]), ALL), EXPECTED[3:4])
    assert_close(kernel.cross_covariance(ALL, column([3])), EXPECTED[:, 3:4])
    assert_close(kernel.diagonal(column([3])).as_matrix(), EXPECTED[3:4, 3:4])


def test_active_dims_in_sums_and_products():
    kernel = GraphKernel(BARBELL, active_dims=[0])
    rbf = gpx.kernels.RBF(active_dims=[1])
    smooth = gram(rbf, TWO_COLUMNS)
    assert_close(gram(kernel, TWO_COLUMNS), EXPECTED)
    assert_close(gram(kernel * rbf, TWO_COLUMNS), EXPECTED * smooth)
    assert_close(gram(kernel + kernel, TWO_COLUMNS), 2 * EXPECTED)
    assert_close(
        (kernel + rbf).diagonal(TWO_COLUMNS).as_matrix(),
        np.diag(EXPECTED.diagonal() + 1),
    )
    assert_close(
        gram(GraphKernel(BARBELL, slice(1, 2)), TWO_COLUMNS[:, ::-1]), EXPECTED
    )
    assert_close(gram(GraphKernel(BARBELL) + GraphKernel(BARBELL), ALL), 2 * EXPECTED)


def test_two_columns_need_active_dims():
    kernel = GraphKernel(BARBELL)
    for bad in kernel, kernel + kernel, GraphKernel(BARBELL, active_dims=[2]):
        for dtype in float, int:
            with pytest.raises(ValueError, match="rows of 2 with active_dims"):
                bad.gram(jnp.hstack([ALL, ALL]).astype(dtype))
    with pytest.raises(ValueError, match="active_dims or n_dims selects 2"):
        GraphKernel(BARBELL, active_dims=[0, 1])


@pytest.mark.parametrize("vertex", [99, 40, -1, 1.7, np.nan, 2.0**32])
def test_bad_vertices(vertex):
    kernel, x = GraphKernel(BARBELL), column([0, vertex])
    with pytest.raises(ValueError, match="whole number from 0 to 39"):
        kernel.gram(x)
    by_vertex = GraphKernel(BARBELL, normalise="vertex")
    for method in kernel.gram, (kernel + kernel).gram, by_vertex.diagonal:
        with pytest.raises(RUNTIME, match="whole number from 0 to 39"):
            jax.jit(lambda x, method=method: method(x).as_matrix())(
                x
            ).block_until_ready()


@pytest.mark.parametrize(
    ("lengthscale", "smoothness"), [(1, 300), (1e4, 60), (1e9, 1), (1e-6, 2)]
)
def test_extreme_parameters(lengthscale, smoothness):
    parameters = np.array([lengthscale, 1.5, smoothness], dtype=float)
    gradient, matrix = with_gradient(GraphKernel, BARBELL, parameters)
    probe = np.random.default_rng(0).standard_normal((40, 40))

    def reference(p):
        return dense_kernel(BARBELL, matern(p[0], p[2]), p[1])

    assert_close(matrix, reference(parameters))
    steps = 1e-5 * np.diag(parameters)
    changes = [
        np.sum(probe * (reference(parameters + h) - reference(parameters - h)))
        for h in steps
    ]
    assert_close(gradient * parameters, np.array(changes) / 2e-5, 1e-6)


def test_a_large_graph_is_refused_only_when_its_spectrum_is_needed(capsys):
    kernel = GraphKernel(grid(500))
    gpx.summarise(kernel)
    assert "250,000 vertices" in repr(kernel)
    for name in "eigenvalues", "eigenvectors", "laplacian":
        with pytest.raises(TooLargeError, match=r"250,000 vertices.*\d,000 GB"):
            getattr(kernel, name)


def test_without_64_bit_mode():
    with jax.enable_x64(False):
        kernel = GraphKernel(BARBELL, lengthscale=1e4)
        x = jnp.arange(40.0)[:, None]
        matrix = eqx.filter_jit(lambda k, x: k.gram(x).as_matrix())(kernel, x)
    assert matrix.dtype == np.float32
    assert_close(matrix, dense_kernel(BARBELL, matern(1e4, 1)), 1e-5)
    assert (
        jax.jit(lambda x: GraphKernel(BARBELL).gram(x).as_matrix())(ALL).dtype == float
    )
