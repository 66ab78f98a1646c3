"""The precision solver against the spectral ones."""

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
import scipy.linalg
import scipy.sparse as sp
from gpjax.parameters import NonNegativeReal, PositiveReal, val
from helpers import (
    RUNTIME,
    assert_close,
    assert_moments,
    assert_same_posterior,
    column,
    dataset,
    frozen,
    grid,
    model_of,
    negative_loocv,
    negative_mll,
    random_graph,
    value_and_gradient,
)

from gpjax_graph import (
    DiffusionKernel,
    Fixed,
    Graph,
    GraphKernel,
    GraphPrior,
    TooLargeError,
    clear_cache,
)

GRAPH, TEST = random_graph(150), column([149, 148, 3, 3, 70, 101])
DATA = dataset(np.random.default_rng(0).integers(140, size=60))


def pair(graph=GRAPH, smoothness=2, lengthscale=3.0, solver="precision", **options):
    kernel = GraphKernel(
        graph, lengthscale=lengthscale, variance=1.3, smoothness=frozen(smoothness)
    )
    return [
        model_of(kernel, GraphPrior, solver=s, **options) for s in (solver, "spectral")
    ]


def assert_agree(models, data, x=TEST):
    ours, dense = (model.condition(data) for model in models)
    assert ours.solver == "precision"
    assert_same_posterior(ours, dense, x, 1e-6)
    ours, dense = (value_and_gradient(negative_mll, model, data) for model in models)
    scale = max(np.abs(dense[1:]).max(), 1)
    assert_close(ours[1:] / scale, dense[1:] / scale, 1e-6)


@pytest.mark.parametrize("smoothness", [1, 2, 3])
@pytest.mark.parametrize("normalised", [False, True])
def test_agrees_with_the_spectral_solver(smoothness, normalised):
    noise = paramax.non_trainable(NonNegativeReal(jnp.linspace(0.05, 1, 60)))
    models = pair(GRAPH.laplacian(normalised), smoothness, noise=noise)
    assert_agree(models, dataset(DATA.X, columns=2))


@pytest.mark.parametrize("smoothness", [1, 2, 3])
def test_counties_with_unobserved_islands(public_graph, smoothness):
    graph = public_graph("us_counties")
    degree = graph.laplacian().diagonal()
    data = dataset(np.flatnonzero(degree > 2)[::8])
    assert_agree(pair(graph, smoothness, 6.0), data, column(np.argsort(degree)[:90:3]))


@pytest.mark.parametrize("smoothness", [1, 2, 3])
@pytest.mark.parametrize(
    "matrix",
    [
        GRAPH.laplacian(),
        GRAPH.laplacian(normalised=True),
        GRAPH.laplacian() + 1e-3 * sp.eye_array(150),
    ],
    ids=["plain", "normalised", "definite"],
)
def test_right_at_any_lengthscale(matrix, smoothness):
    data = dataset(np.arange(0, 140, 3))
    for lengthscale in 1e-6, 0.1, 10.0, 100.0, 1e4, 1e7, 1e20:
        models = pair(matrix, smoothness, lengthscale, noise=0.01)
        assert_same_posterior(*(m.condition(data) for m in models), TEST, 1e-6)


@pytest.mark.parametrize("lengthscale", [100.0, 1e8])
def test_compiled_gradients_and_samples_at_long_lengthscales(lengthscale):
    models = pair(smoothness=3, lengthscale=lengthscale)
    assert_agree(models, DATA)
    assert_close(*(value_and_gradient(negative_loocv, m, DATA) for m in models), 1e-6)
    samples = models[0].prior.sample_approx(5000, jax.random.key(0))(TEST)
    assert_moments(samples, 0.3, models[1].prior(TEST).covariance())


@pytest.mark.parametrize("smoothness", [1, 2, 3])
@pytest.mark.parametrize("ratio", [1e6, 1e9, 1e16])
def test_right_at_any_ratio_of_signal_to_noise(smoothness, ratio):
    models = pair(smoothness=smoothness, noise=(1.3 / ratio) ** 0.5, jitter=0.0)
    data = dataset(np.arange(0, 140, 3))
    assert_same_posterior(*(m.condition(data) for m in models), TEST, 1e-6)


def weakly_joined():
    """Two paths, with an edge between them that round-off all but removes."""
    weights = np.where(np.arange(59) == 29, 1e-13, 1.0)
    return Graph.from_edges(range(59), range(1, 60), weights)


def test_nearly_disconnected_graphs_have_a_longest_lengthscale():
    data, x = dataset(range(0, 60, 4)), column([0, 29, 30])
    models = pair(weakly_joined(), lengthscale=3e4)  # a condition number of 9e8
    assert_same_posterior(*(m.condition(data) for m in models), x, 1e-6)
    outside = pair(weakly_joined(), lengthscale=4e4)[0]
    for use in (
        lambda m: value_and_gradient(negative_mll, m, data),
        lambda m: m.condition(data),
        lambda m: m.prior.sample_approx(1, jax.random.key(0)),
    ):
        with pytest.raises(RUNTIME, match=r"trusted region.* ends at 3\.16\de\+04"):
            use(outside)


def test_gpjax_fitters_recover_from_an_overshoot():
    # Softplus is linear at this scale of y, so the first steps are enormous.
    graph, rng = grid(15), np.random.default_rng(0)
    y = 1e4 * (np.sin(np.arange(225) / 40) + 0.3 * rng.standard_normal(225))
    data = gpx.Dataset(column(range(225)), column(y))
    model, dense = pair(graph, 3, 1e6)
    model, history = gpx.fit_scipy(model=model, objective=negative_mll, train_data=data)
    dense = eqx.tree_at(jax.tree.leaves, dense, jax.tree.leaves(model))
    assert_close(history[-1], negative_mll(dense, data), 0, rtol=1e-6)
    assert history[-1] < 1e-3 * history[0]


def test_nothing_is_ever_decomposed(monkeypatch):
    clear_cache()
    monkeypatch.setattr(scipy.linalg, "eigh", None)
    rng, (row, across) = np.random.default_rng(0), np.divmod(np.arange(5050), 101)
    y = np.sin(row / 40) * np.cos(across / 45) + 0.003 * rng.standard_normal(5050)
    seen, graph = rng.permutation(5050)[:4545], grid(50, 101)
    data = gpx.Dataset(column(seen), column(y[seen]))

    def model(lengthscale):
        kernel = GraphKernel(graph, lengthscale=lengthscale, smoothness=Fixed(2))
        return model_of(kernel, GraphPrior, noise=0.003)

    def both(lengthscale):
        sample = model(lengthscale).prior.sample_approx(1, jax.random.key(0))
        return negative_mll(model(lengthscale), data), sample(TEST)

    lengthscales = np.array([100.0, 2000.0])
    batched = jax.jit(jax.vmap(both))(lengthscales)
    for k, lengthscale in enumerate(lengthscales):
        assert_close(batched[0][k], both(lengthscale)[0], 0, rtol=1e-9)
        assert_close(batched[1][k], both(lengthscale)[1], 1e-8)


def test_higher_derivatives_are_refused():
    def loss(lengthscale):
        kernel = GraphKernel(GRAPH, lengthscale=lengthscale, smoothness=Fixed(2))
        return negative_mll(model_of(kernel, GraphPrior, solver="precision"), DATA)

    with pytest.raises(NotImplementedError, match="no derivative of this order"):
        jax.eval_shape(jax.jacfwd(jax.hessian(loss)), 3.0)


@pytest.mark.parametrize("fitter", [gpx.fit_scipy, gpx.fit_lbfgs])
def test_fits_agree(fitter):
    losses = [
        negative_mll(fitter(model=m, objective=negative_mll, train_data=DATA)[0], DATA)
        for m in pair()
    ]
    assert_close(*losses, 1e-5)


def test_fixed_says_what_a_frozen_parameter_does():
    def loss(smoothness):
        kernel = GraphKernel(GRAPH, smoothness=smoothness())
        return negative_mll(model_of(kernel, GraphPrior, solver="precision"), DATA)

    assert_close(jax.jit(lambda: loss(lambda: Fixed(2)))(), loss(lambda: frozen(2)))
    assert eqx.tree_equal(
        *(GraphKernel(GRAPH, smoothness=s) for s in (Fixed(2), frozen(2)))
    )
    with pytest.raises(TypeError, match="one concrete number"):
        Fixed("2")


def test_frozen_smoothness_is_right_or_refused():
    model, dense = pair()
    fitted, _ = gpx.fit(
        model=model,
        objective=negative_mll,
        train_data=DATA,
        optim=optax.adamw(0.1, weight_decay=0.5),
        num_iters=10,
        verbose=False,
    )
    assert val(fitted.prior.kernel.smoothness) == 2
    assert_close(
        negative_mll(paramax.unwrap(model), DATA), negative_mll(dense, DATA), 1e-6
    )

    def replaced(value):
        return eqx.tree_at(lambda m: m.prior.kernel.smoothness, model, value)

    expected = negative_mll(pair(smoothness=3)[1], DATA)
    assert_close(negative_mll(replaced(frozen(3)), DATA), expected, 1e-6)
    for value in frozen(2.5), PositiveReal(2.0):
        with pytest.raises(ValueError, match="smoothness of 1, 2 or 3"):
            replaced(value).condition(DATA)
    for unknown in replaced(frozen(3)), paramax.unwrap(model):
        with pytest.raises(ValueError, match="frozen before the prior is built"):
            value_and_gradient(negative_mll, unknown, DATA)

    kernel = GraphKernel(GRAPH, lengthscale=3.0, variance=1.3, smoothness=3.0)
    later = eqx.tree_at(
        lambda k: k.smoothness, kernel, replace_fn=paramax.non_trainable
    )
    later = model_of(later, GraphPrior, solver="precision")
    assert_close(value_and_gradient(negative_mll, later, DATA)[0], expected, 1e-6)


@pytest.mark.parametrize(
    "kernel",
    [
        GraphKernel(GRAPH, smoothness=2.0),
        GraphKernel(GRAPH, smoothness=frozen(2.000001)),
        GraphKernel(GRAPH, smoothness=frozen(2)) + gpx.kernels.RBF(),
        GraphKernel(GRAPH, smoothness=frozen(2), num_eigenpairs=9),
        DiffusionKernel(GRAPH),
    ],
)
def test_forcing_it_where_it_does_not_apply_shows_the_line(kernel):
    with pytest.raises(ValueError, match=r"needs .*smoothness=Fixed\(2\)"):
        model_of(kernel, GraphPrior, solver="precision")


def test_needs_64_bit_mode():
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        pair()[0].condition(DATA)


def test_an_indefinite_matrix_is_refused():
    matrix = np.array([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]])
    with pytest.raises(ValueError, match="it has a negative eigenvalue"):
        pair(matrix, lengthscale=0.1)[0].condition(dataset([0]))


def test_a_large_graph_runs_and_refuses_dense_results():
    graph = grid(1000, 100)
    vertices = np.arange(0, 100_000, 3)
    data = gpx.Dataset(column(vertices), column(np.ones(len(vertices))))
    posterior = pair(graph, 1, solver="auto")[0].condition(data)
    # Far from the edges the pattern of observations repeats, and so must the answer.
    marginal = posterior(column([30_050, 60_050]), covariance="diagonal")
    assert posterior.solver == "precision" and 0.3 < marginal.mean[0] < 1
    assert_close(marginal.variance[0], marginal.variance[1])
    with pytest.raises(TooLargeError, match=r"320 GB.*covariance='diagonal'"):
        posterior(column(range(100_000)))


def test_a_factor_that_would_not_fit_is_refused(memory_gb):
    memory_gb(2)
    rng, size = np.random.default_rng(0), 100_000
    ends = np.sort(
        [
            np.tile(np.arange(size), 5),
            np.hstack([rng.permutation(size) for _ in range(5)]),
        ],
        axis=0,
    )
    with pytest.raises(TooLargeError, match=r"sparse factor.* GB.*iterative solver"):
        pair(Graph.from_edges(*ends), 1, solver="precision")[0].condition(DATA)
