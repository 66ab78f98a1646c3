"""The spectral solvers against plain gpx.Prior."""

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from gpjax.parameters import NonNegativeReal
from helpers import (
    assert_close,
    assert_moments,
    assert_same_posterior,
    column,
    dataset,
    hessian,
    model_of,
    negative_loocv,
    negative_mll,
    random_graph,
    value_and_gradient,
)
from scipy.linalg import block_diag

from gpjax_graph import GraphKernel, GraphPrior
from gpjax_graph.inference import spectral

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
EACH_METHOD = ["few", "most", "truncated"]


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
    posterior = ours.condition(data)
    assert posterior.solver == f"spectral-{CASES[name][3]}"
    assert_same_posterior(posterior, plain.condition(data), TEST, 1e-8)
    assert_close(
        *(value_and_gradient(negative_mll, m, data) for m in (ours, plain)), 1e-8
    )


@pytest.mark.parametrize("name", EACH_METHOD)
def test_loo_gradients_and_hessians(name):
    *pair, data = models(name)
    assert_close(*(value_and_gradient(negative_loocv, m, data) for m in pair), 1e-8)
    assert_close(*(hessian(negative_mll, m, data) for m in pair), 1e-8)


@pytest.mark.parametrize("name", EACH_METHOD)
def test_traced_data_and_vmap(name):
    *pair, data = models(name)

    @eqx.filter_jit
    def run(model, data):
        def loss(shift):
            moved = jax.tree.map(lambda leaf: leaf + shift, model)
            return negative_mll(moved, data) + moved.condition(data)(TEST).mean.sum()

        return jax.vmap(jax.value_and_grad(loss))(jnp.array([0.0, 0.5]))

    assert_close(*(run(model, data) for model in pair), 1e-8)


def test_stored_gram_blocks_stay_exact_over_many_parameters():
    graph, data = random_graph(300), dataset(range(0, 300, 4))
    pair = [model_of(GraphKernel(graph), prior) for prior in (GraphPrior, gpx.Prior)]
    step = eqx.filter_jit(eqx.filter_value_and_grad(lambda m: negative_mll(m, data)))
    for shifts in np.random.default_rng(0).normal(0, 2, (60, 8)):
        results = []
        for model in pair:
            leaves, structure = jax.tree.flatten(model)
            moved = jax.tree.unflatten(structure, list(map(jnp.add, leaves, shifts)))
            results.append(
                np.hstack([np.ravel(x) for x in jax.tree.leaves(step(moved))])
            )
        assert_close(*results, 1e-8)


@pytest.mark.parametrize("name", [*EACH_METHOD, "by vertex", "rbf"])
def test_columns_are_independent_signals(name):
    ours, plain, data = models("few" if name == "rbf" else name, columns=3)
    if name == "rbf":
        ours, plain = (model_of(gpx.kernels.RBF(), p) for p in (GraphPrior, gpx.Prior))
    parts = [gpx.Dataset(data.X, data.y[:, [k]]) for k in range(3)]
    separate, posterior = (
        [plain.condition(part) for part in parts],
        ours.condition(data),
    )
    expected = value_and_gradient(
        lambda m, _: sum(negative_mll(m, p) for p in parts), plain, None
    )
    assert_close(value_and_gradient(negative_mll, ours, data), expected, 1e-8)
    assert_close(posterior.loo(), np.hstack([p.loo() for p in separate]), 1e-8)
    covariance = block_diag(*(p(TEST).covariance() for p in separate))
    assert_close(
        posterior(TEST).mean, np.hstack([p(TEST).mean for p in separate]), 1e-8
    )
    assert_close(posterior(TEST).covariance(), covariance, 1e-8)
    assert_close(
        posterior(TEST, covariance="diagonal").variance, covariance.diagonal(), 1e-8
    )


def test_other_kernels_behave_exactly_as_in_gpjax():
    data, key = dataset(range(9)), jax.random.key(0)
    for kernel in GraphKernel(GRAPH) + gpx.kernels.RBF(), gpx.kernels.RBF(n_dims=1):
        ours, plain = (model_of(kernel, p) for p in (GraphPrior, gpx.Prior))
        assert ours.condition(data).solver == "dense"
        assert_same_posterior(ours.condition(data), plain.condition(data), TEST, 1e-14)
    assert_close(*(m.prior.sample_approx(2, key)(TEST) for m in (ours, plain)), 0)
    assert ours.sample_approx(4, dataset(range(9), 2), key)(TEST).shape == (12, 4)


@pytest.mark.parametrize("name", EACH_METHOD)
def test_predictions_in_chunks(name, monkeypatch):
    monkeypatch.setattr(spectral, "_CHUNK", 170)
    ours, plain, data = models(name)
    posterior, everywhere = ours.condition(data), column(range(59))
    expected = plain.condition(data)(everywhere).variance

    def variance(x):
        return posterior(x, covariance="diagonal").variance

    assert_close(variance(everywhere), expected)
    assert_close(jax.jit(variance)(everywhere), expected)


@pytest.mark.parametrize("name", [*EACH_METHOD, "by vertex", "known noise"])
def test_samples_have_the_exact_moments(name):
    ours, _, data = models(name, columns=2)
    for process in ours.prior, ours.condition(data):
        sample = process.sample_approx(20_000, jax.random.key(1))
        assert_moments(sample(TEST), process(TEST))
        assert_close(jax.jit(sample)(TEST[:1])[0], sample(TEST)[0])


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
    with pytest.raises(ValueError, match="NaN"):
        ours.condition(gpx.Dataset(data.X, data.y * np.nan))
    with pytest.raises(ValueError, match="one per observation"):
        model_of(GraphKernel(GRAPH), GraphPrior, noise=known_noise(4)).condition(data)
