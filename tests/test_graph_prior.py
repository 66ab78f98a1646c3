"""GraphPrior as a drop-in for gpx.Prior. test_contract.py has the dense formula."""

import functools
import pickle

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import paramax
import pytest
from gpjax.mean_functions import Constant
from gpjax.parameters import NonNegativeReal, val
from helpers import (
    assert_close,
    assert_same_as_gpjax,
    assert_same_posterior,
    column,
    dataset,
    dense_kernel,
    dense_posterior,
    grid,
    matern,
    model_of,
    negative_mll,
    random_graph,
    value_and_gradient,
)

from gpjax_graph import GraphKernel, GraphPrior, SpectralKernel, clear_cache

GRAPH, RNG = random_graph(60), np.random.default_rng(0)
SHUFFLED, TEST = RNG.permutation(60), column([59, 3, 3, 58, 20, 41])


class Slope(gpx.mean_functions.AbstractMeanFunction):
    slope: jax.Array

    def __call__(self, x):
        return self.slope * x


class ScaledNoise(NonNegativeReal):
    def unwrap(self):
        return super().unwrap() * jnp.linspace(0.1, 1, 60)


def known_noise(count):
    return paramax.non_trainable(NonNegativeReal(jnp.linspace(0.1, 1, count)))


# name: (vertices, kernel options, model options, method)
CASES = {
    "few": (SHUFFLED[:15], {}, {}, "gram"),
    "one": ([7], {}, {}, "gram"),
    "most": (SHUFFLED[:54], {}, {}, "complement"),
    "all": (SHUFFLED, {}, {}, "complement"),
    "any mean": (SHUFFLED[:54], {}, {"mean": Slope(jnp.array(0.01))}, "complement"),
    "N rows with repeats": (RNG.integers(60, size=60), {}, {}, "gram"),
    "many repeats": (RNG.integers(60, size=200), {}, {}, "weights"),
    "known noise": (SHUFFLED, {}, {"noise": known_noise(60)}, "gram"),
    "known noise, learned scale": (
        SHUFFLED,
        {},
        {"noise": ScaledNoise(jnp.array(0.5))},
        "gram",
    ),
    "by vertex": (SHUFFLED[:54], {"normalise": "vertex"}, {}, "gram"),
    "truncated": (SHUFFLED[:50], {"num_eigenpairs": 10}, {}, "weights"),
    "truncated, by vertex, known noise": (
        SHUFFLED[:50],
        {"num_eigenpairs": 10, "normalise": "vertex"},
        {"noise": known_noise(50)},
        "weights",
    ),
}


def models(name, columns=1):
    vertices, kernel_options, options, _ = CASES[name]
    kernel = GraphKernel(
        GRAPH, lengthscale=2.0, variance=1.5, smoothness=1.7, **kernel_options
    )
    pair = (model_of(kernel, prior, **options) for prior in (GraphPrior, gpx.Prior))
    return *pair, dataset(vertices, columns)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_gpjax(name):
    ours, plain, data = models(name)
    assert ours.condition(data).solver == f"spectral-{CASES[name][3]}"
    assert_same_as_gpjax(ours, plain, data, TEST, 1e-8, 1e-8)


def test_stored_gram_blocks_stay_exact_over_many_parameters():
    graph, data = random_graph(700), dataset(range(0, 700, 5))
    pair = [model_of(GraphKernel(graph), prior) for prior in (GraphPrior, gpx.Prior)]
    values, vectors = np.linalg.eigh(graph.laplacian().toarray())
    values[:3], rows = 0, vectors[::5]

    def formula(p):
        weights = (1 + values * p[0] ** 2 / (2 * p[1])) ** -p[1]
        gram = (rows * weights / weights.mean()) @ rows.T + 0.160001 * np.eye(140)
        return jax.scipy.stats.multivariate_normal.logpdf(
            data.y[:, 0], np.full(140, 0.3), gram
        )

    def evidence(model, p):
        def where(model):
            return model.prior.kernel.lengthscale, model.prior.kernel.smoothness

        return -negative_mll(eqx.tree_at(where, model, tuple(p)), data)

    points = np.exp(np.random.default_rng(0).normal(0, 2, (30, 2)))
    ours, plain, expected = (
        np.column_stack(jax.jit(jax.vmap(jax.value_and_grad(function)))(points))
        for function in (*(functools.partial(evidence, m) for m in pair), formula)
    )
    assert pair[0].prior.kernel.domain.eigen()._last[2]._blocks is not None
    assert_close(ours, expected, 1e-8, rtol=1e-10)
    assert_close(plain, expected, 1e-8, rtol=1e-10)


def test_a_filter_may_close_over_a_traced_value():
    data = dataset(range(0, 60, 3))

    def loss(prior, t):
        kernel = SpectralKernel(GRAPH, lambda x: jnp.exp(-t * x))
        return negative_mll(model_of(kernel, prior), data)

    expected = (loss(gpx.Prior, 0.50001) - loss(gpx.Prior, 0.49999)) / 2e-5
    for prior in GraphPrior, gpx.Prior:
        slope = jax.grad(functools.partial(loss, prior))
        assert_close(jax.jit(slope)(0.5), expected, 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_gpjax_fitters_do_not_strand_the_noise_at_zero(seed):
    rng, (row, across) = np.random.default_rng(seed), np.divmod(np.arange(400), 20)
    y = np.sin(row / 8) * np.cos(across / 9) + 0.3 * rng.standard_normal(400)
    seen = rng.permutation(400)[:360]
    model = model_of(GraphKernel(grid(20)), GraphPrior, 1.0, Constant())
    data = gpx.Dataset(column(seen), column(y[seen]))
    model, _ = gpx.fit_scipy(model=model, objective=negative_mll, train_data=data)
    assert_close(val(model.likelihood.obs_stddev), 0.3, 0.04)


def test_noise_is_softplus_until_far_below_its_start():
    model = model_of(GraphKernel(GRAPH), GraphPrior)

    @jax.value_and_grad
    def noise(shift, stddev):
        raw = stddev._unconstrained + shift
        return val(eqx.tree_at(lambda s: s._unconstrained, stddev, raw))

    ours, plain = model.likelihood.obs_stddev, NonNegativeReal(0.4)
    for shift in 2.0, 0.0, -3.0:
        assert_close(noise(shift, ours), noise(shift, plain), 1e-14)
    assert abs(noise(-20.0, plain)[1]) < 1e-8 and abs(noise(-20.0, ours)[1]) > 1e-3


def test_a_truncated_posterior_ignores_what_was_decomposed_before():
    graph, data, means = nx.path_graph(450), dataset(range(0, 450, 5)), []
    GraphKernel(graph)(0, 0)
    model = model_of(
        GraphKernel(graph, lengthscale=50.0, num_eigenpairs=12), GraphPrior
    )
    posterior, seen = model.condition(data), np.arange(0, 450, 5)
    for copy in posterior, posterior, pickle.loads(pickle.dumps(posterior)):
        means.append(copy(column(range(450)), covariance="diagonal").mean)
        clear_cache()
    prior = dense_kernel(nx.laplacian_matrix(graph), matern(50, 1), count=12)
    expected = dense_posterior(prior, seen, np.asarray(data.y) - 0.3, 0.160001)[0]
    assert_close(np.array(means), np.tile(0.3 + expected.T, (3, 1)), 1e-7)


def test_other_kernels_behave_exactly_as_in_gpjax():
    data, key = dataset(range(9)), jax.random.key(0)
    for kernel in GraphKernel(GRAPH) + gpx.kernels.RBF(), gpx.kernels.RBF(n_dims=1):
        ours, plain = (model_of(kernel, p) for p in (GraphPrior, gpx.Prior))
        assert ours.condition(data).solver == "dense"
        assert_same_posterior(ours.condition(data), plain.condition(data), TEST, 1e-14)
    assert_close(*(m.condition(data).cholesky_factor for m in (ours, plain)), 1e-14)
    assert_close(*(m.prior.sample_approx(2, key)(TEST) for m in (ours, plain)), 0)
    assert ours.sample_approx(4, dataset(range(9), 2), key)(TEST).shape == (12, 4)


def test_without_64_bit_mode():
    expected = value_and_gradient(negative_mll, *models("few")[1:])
    with jax.enable_x64(False), pytest.warns(UserWarning, match="float64"):
        ours, _, data = models("few")
        assert_close(value_and_gradient(negative_mll, ours, data), expected, 1e-4)


def test_errors():
    ours, _, data = models("few")
    with pytest.raises(ValueError, match="solver must be"):
        model_of(GraphKernel(GRAPH), GraphPrior, solver="fast")
    with pytest.raises(ValueError, match="covariance must be"):
        ours.condition(data)(TEST, covariance="diag")
    for model in ours, model_of(GraphKernel(GRAPH) + gpx.kernels.RBF(), GraphPrior):
        with pytest.raises(ValueError, match="y has NaN"):
            model.condition(gpx.Dataset(data.X, data.y * np.nan))
    with pytest.raises(ValueError, match="one per observation"):
        model_of(GraphKernel(GRAPH), GraphPrior, noise=known_noise(4)).condition(data)
