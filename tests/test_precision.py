"""The precision solver against the spectral ones."""

import sys

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import optax
import paramax
import pytest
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
    hessian,
    model_of,
    negative_loocv,
    negative_mll,
    random_graph,
    value_and_gradient,
)

from gpjax_graph import DiffusionKernel, Graph, GraphKernel, GraphPrior, TooLargeError
from gpjax_graph.inference.trust import trusted_region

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
def test_right_inside_the_trusted_region_and_an_error_outside(smoothness):
    longest = trusted_region(
        GraphKernel(GRAPH).domain.laplacian, smoothness
    ).longest_lengthscale
    for lengthscale in 0.1, 1.0, 10.0, 100.0, 1e3, 1e4, 0.99 * longest:
        for noise in 0.4, 1e-4:
            models = pair(GRAPH, smoothness, lengthscale, noise=noise)
            data = dataset(np.arange(0, 140, 3))
            if lengthscale < longest:
                assert_same_posterior(*(m.condition(data) for m in models), TEST, 1e-6)
            else:
                with pytest.raises(ValueError, match="trusted region"):
                    models[0].condition(data)
    assert_agree(pair(GRAPH, smoothness, 0.99 * longest), DATA)


def test_outside_the_region_only_an_optimiser_gets_a_number():
    model, inside = pair(lengthscale=1e4)[0], pair(lengthscale=50.0)[0]
    for use in (
        lambda m: negative_mll(m, DATA),
        lambda m: negative_loocv(m, DATA),
        lambda m: m.condition(DATA)(TEST).mean,
        lambda m: m.prior.sample_approx(1, jax.random.key(0))(TEST),
    ):
        with pytest.raises(RUNTIME, match="trusted region"):
            eqx.filter_jit(use)(model).block_until_ready()
    penalised = value_and_gradient(negative_mll, model, DATA)
    assert np.isfinite(penalised).all() and penalised[0] > 100 * negative_mll(
        inside, DATA
    )
    with pytest.raises(ValueError, match="trusted region"):
        pair(noise=1e-7, jitter=0.0)[0].condition(DATA)


def very_smooth_data(size):
    vertices = np.arange(0, size, 10)
    noise = 0.01 * np.random.default_rng(0).standard_normal(len(vertices))
    return gpx.Dataset(
        column(vertices), column(np.cos(np.pi * vertices / size) + noise)
    )


def test_a_fit_whose_optimum_is_outside_says_so():
    model, data = pair(nx.path_graph(1200), 3)[0], very_smooth_data(1200)
    with pytest.warns(RuntimeWarning, match="edge of the precision solver's trusted"):
        model, _ = gpx.fit_scipy(model=model, objective=negative_mll, train_data=data)
    with pytest.raises(ValueError, match="optimum lies outside"):
        model.condition(data)


def test_auto_carries_on_with_eigenpairs_outside_the_region():
    graph, data = nx.path_graph(2500), very_smooth_data(2500)
    assert pair(graph, 3, solver="auto")[0].condition(data).solver == "precision"
    models = pair(graph, 3, 500.0, solver="auto")
    assert models[0].condition(data).solver == "spectral-gram"
    assert_close(*(value_and_gradient(negative_mll, m, data) for m in models), 1e-8)


def test_noise_on_a_large_graph_has_no_plateau():
    model = pair(grid(80), 1, solver="auto")[0]
    plain = gpx.ConjugateModel(model.prior, gpx.likelihoods.Gaussian(0.4))

    def noise(model, shift):
        stddev = model.likelihood.obs_stddev
        return val(
            eqx.tree_at(
                lambda s: s._unconstrained, stddev, replace_fn=lambda x: x + shift
            )
        )

    slope = jax.value_and_grad(noise, 1)
    for shift in 2.0, 0.0, -3.0:
        assert_close(slope(model, shift), slope(plain, shift), 1e-14)
    assert abs(slope(plain, -20.0)[1]) < 1e-8 and abs(slope(model, -20.0)[1]) > 1e-3


def test_other_derivatives_and_traced_data():
    models = pair()

    def prediction(model, data):
        posterior = model.condition(data)
        return (
            posterior(TEST).covariance().sum()
            + posterior(TEST, covariance="diagonal").stddev() @ posterior(TEST).mean
        )

    for objective in negative_loocv, prediction:
        assert_close(*(value_and_gradient(objective, m, DATA) for m in models), 1e-6)
    assert_close(*(hessian(negative_mll, m, DATA) for m in models), 1e-6)
    assert_close(*(eqx.filter_jit(negative_mll)(m, DATA) for m in models), 1e-8)


@pytest.mark.parametrize("fitter", [gpx.fit_scipy, gpx.fit_lbfgs])
def test_fits_agree(fitter):
    losses = [
        negative_mll(fitter(model=m, objective=negative_mll, train_data=DATA)[0], DATA)
        for m in pair()
    ]
    assert_close(*losses, 1e-5)


@pytest.mark.parametrize("smoothness", [1, 2, 3])
def test_samples_have_the_exact_moments(smoothness):
    (ours, dense), data, key = (
        pair(smoothness=smoothness),
        dataset(DATA.X, 2),
        jax.random.key(0),
    )
    assert_moments(ours.prior.sample_approx(20_000, key)(TEST), dense.prior(TEST))
    assert_moments(
        ours.sample_approx(20_000, data, key)(TEST), dense.condition(data)(TEST)
    )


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
        with pytest.raises(ValueError, match="non_trainable"):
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
        GraphKernel(GRAPH, smoothness=frozen(2), normalise="vertex"),
        GraphKernel(GRAPH, smoothness=frozen(2), num_eigenpairs=9),
        DiffusionKernel(GRAPH),
    ],
)
def test_forcing_it_where_it_does_not_apply_shows_the_line(kernel):
    with pytest.raises(ValueError, match=r"non_trainable\(PositiveReal\(2.0\)\)"):
        model_of(kernel, GraphPrior, solver="precision")


def test_needs_the_extra_and_64_bit_mode(monkeypatch):
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        pair()[0].condition(DATA)
    monkeypatch.setitem(sys.modules, "sparsax", None)
    with pytest.raises(ValueError, match="extra 'sparse'"):
        pair()
    assert pair(grid(40), solver="auto")[0].condition(DATA).solver == "spectral-gram"


def test_an_indefinite_matrix_is_refused():
    matrix = np.array([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]])
    with pytest.raises(ValueError, match="semi-definite"):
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
    with pytest.raises(TooLargeError, match=r"sparse factor.* GB.*lower smoothness"):
        pair(Graph.from_edges(*ends), 1, solver="auto")[0].condition(DATA)
