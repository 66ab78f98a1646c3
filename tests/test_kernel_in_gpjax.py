"""GraphKernel inside GPJax's models, JAX's transformations and storage."""

import copy
import pickle
import subprocess
import sys

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
import scipy.linalg
from gpjax.parameters import CoregionalizationMatrix, val
from helpers import (
    BARBELL,
    assert_close,
    column,
    dataset,
    dense_kernel,
    gram,
    matern,
    model_of,
    negative_mll,
    random_graph,
)

from gpjax_graph import GraphKernel, GraphPrior, clear_cache

ALL, DATA = column(range(40)), dataset(range(0, 40, 2))
KINDS = GraphKernel, gpx.kernels.GraphKernel


def adam(model, objective, data, optim=None, steps=20, **options):
    optim = optim or optax.adam(0.05)
    common = {"objective": objective, "train_data": data, "verbose": False}
    return gpx.fit(model=model, optim=optim, num_iters=steps, **common, **options)


def test_fit_and_prediction_equal_gpjax():
    (ours, ours_history), (theirs, history) = (
        adam(model_of(kind(BARBELL)), negative_mll, DATA) for kind in KINDS
    )
    assert_close(ours_history, history)
    assert_close(
        ours.condition(DATA)(ALL).covariance(), theirs.condition(DATA)(ALL).covariance()
    )


@pytest.mark.parametrize("prior", [gpx.Prior, GraphPrior])
def test_the_three_fitters_reach_one_optimum(prior):
    graph = random_graph(40)
    covariance = dense_kernel(graph, matern(3, 2)) + 0.1 * np.eye(40)
    y = np.random.default_rng(3).multivariate_normal(
        np.zeros(40), covariance, method="cholesky"
    )
    data = gpx.Dataset(ALL[:20], column(y[:20]))
    model = model_of(GraphKernel(graph), prior)
    common = {"model": model, "objective": negative_mll, "train_data": data}
    fits = (
        gpx.fit_scipy(**common, verbose=False),
        gpx.fit_lbfgs(**common),
        adam(model, negative_mll, data, steps=1500),
    )
    losses = [negative_mll(model, data) for model, _ in fits]
    assert max(losses) < negative_mll(model, data) - 0.5
    assert np.ptp(losses[:2]) < 1e-3 and np.ptp(losses) < 0.2  # Adam is slower


def test_train_and_predict_at_one_vertex():
    matrix = dense_kernel(BARBELL, matern(1, 1))
    model = model_of(GraphKernel(BARBELL), noise=0.5, jitter=0.0)
    prediction = model.condition(gpx.Dataset(column([3]), column([2.0])))(column([5]))
    gain = matrix[3, 5] / (matrix[3, 3] + 0.25)
    assert_close(prediction.mean, [0.3 + 1.7 * gain])
    assert_close(prediction.variance, [matrix[5, 5] - gain * matrix[3, 5]])


def test_weight_decay_moves_only_hyperparameters():
    optim = optax.adamw(0.05, weight_decay=0.01)
    kernel = adam(model_of(GraphKernel(BARBELL)), negative_mll, DATA, optim, 500)[
        0
    ].prior.kernel
    lengthscale = float(val(kernel.lengthscale))
    smoothness = float(val(kernel.smoothness))
    assert abs(lengthscale - 1) > 0.05
    assert_close(
        gram(kernel, ALL),
        dense_kernel(BARBELL, matern(lengthscale, smoothness), val(kernel.variance)),
    )


@pytest.mark.parametrize(
    "likelihood", [gpx.likelihoods.Bernoulli, gpx.likelihoods.Poisson]
)
def test_other_likelihoods_equal_gpjax(likelihood):
    data = gpx.Dataset(DATA.X, (DATA.y > 0).astype(float))
    histories = [
        adam(
            prior(kind(BARBELL), gpx.mean_functions.Zero()) * likelihood(),
            lambda model, data: -gpx.objectives.log_posterior_density(model, data),
            data,
        )[1]
        for prior, kind in zip((GraphPrior, gpx.Prior), KINDS, strict=True)
    ]
    assert_close(*histories, 1e-7)


def test_variational_minibatches():
    def fitted(kind):
        family = gpx.variational_families.GraphVariationalGaussian(
            model=model_of(kind(BARBELL)), inducing_inputs=jnp.arange(0, 40, 5)[:, None]
        )
        return adam(
            family, lambda q, d: -gpx.objectives.elbo(q, d), DATA, batch_size=8
        )[1]

    try:
        expected = fitted(gpx.kernels.GraphKernel)
    except (TypeError, ValueError):
        pytest.skip("this GPJax cannot fit integer inducing inputs with its own kernel")
    assert_close(fitted(GraphKernel), expected, 1e-7)


def test_minibatches_of_the_evidence():
    histories = [
        adam(model_of(kind(BARBELL), prior), negative_mll, DATA, batch_size=8)[1]
        for prior, kind in zip((GraphPrior, gpx.Prior), KINDS, strict=True)
    ]
    assert_close(*histories, 1e-7)


def test_icm_kernel():
    mixing = CoregionalizationMatrix(2, 1, jax.random.key(0))
    kernel = gpx.kernels.ICMKernel(GraphKernel(BARBELL), mixing)
    assert_close(
        gram(kernel, ALL), np.kron(mixing.B, dense_kernel(BARBELL, matern(1, 1)))
    )
    likelihood, data = gpx.likelihoods.MultiOutputGaussian(2), dataset(range(10), 2)
    models = [
        prior(kernel, gpx.mean_functions.Zero()) * likelihood
        for prior in (GraphPrior, gpx.Prior)
    ]
    assert negative_mll(models[0], data) == negative_mll(models[1], data)


def test_hessian_and_vmap_equal_gpjax():
    def loss(kind, p):
        return negative_mll(
            model_of(kind(BARBELL, lengthscale=p[0], smoothness=p[1])), DATA
        )

    points = jnp.array([[1.0, 2.0], [3.0, 0.5]])
    assert_close(
        *(
            jax.jit(jax.vmap(jax.hessian(lambda p, k=k: loss(k, p))))(points)
            for k in KINDS
        ),
        1e-8,
    )


def test_stored_blocks_give_gpjax_second_derivatives():
    laplacian, data = random_graph(500).laplacian().toarray(), dataset(range(0, 500, 3))

    def results(kind):
        def loss(p):
            kernel = kind(laplacian, lengthscale=p[0], smoothness=p[1])
            return negative_mll(model_of(kernel), data)

        second = jax.jit(jax.jacrev(jax.grad(loss)))
        return np.array([second(jnp.array([1.0 + k, 2.0])) for k in range(5)])

    assert_close(*map(results, KINDS), 1e-8)


def test_traced_laplacians():
    kernel = jax.jit(GraphKernel)(BARBELL)
    assert_close(gram(kernel, ALL), dense_kernel(BARBELL, matern(1, 1)))
    assert_close(
        negative_mll(model_of(kernel, GraphPrior), DATA),
        negative_mll(model_of(GraphKernel(BARBELL)), DATA),
    )
    stacked = jax.vmap(lambda L: GraphKernel(L).gram(ALL).as_matrix())(
        jnp.stack([BARBELL, 2 * BARBELL])
    )
    assert_close(stacked[1], dense_kernel(2 * BARBELL, matern(1, 1)))
    assert not jax.grad(lambda L: GraphKernel(L)(0, 1))(jnp.asarray(BARBELL)).any()


def test_numpyro_decomposes_once(monkeypatch):
    calls, eigh = [], scipy.linalg.eigh
    monkeypatch.setattr(
        scipy.linalg, "eigh", lambda *a, **k: calls.append(1) or eigh(*a, **k)
    )
    clear_cache()
    laplacian = jnp.asarray(BARBELL)

    def model():
        lengthscale = numpyro.sample("lengthscale", numpyro.distributions.LogNormal())
        kernel = GraphKernel(laplacian, lengthscale=lengthscale)
        numpyro.factor("evidence", -negative_mll(model_of(kernel), DATA))

    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=10, num_samples=10, progress_bar=False
    )
    # First under a trace, where a lazy cache could catch a tracer.
    jax.jit(lambda x: GraphKernel(laplacian).gram(x).as_matrix())(ALL)
    sampler.run(jax.random.key(0))
    assert np.std(sampler.get_samples()["lengthscale"]) > 0
    assert len(calls) == 1


def test_copies_and_saved_leaves(tmp_path):
    kernel = GraphKernel(BARBELL, lengthscale=2.0)
    eqx.tree_serialise_leaves(tmp_path / "kernel", kernel)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "kernel", GraphKernel(BARBELL))
    for twin in loaded, pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel):
        assert eqx.tree_equal(twin, kernel)
        assert_close(gram(twin, ALL), dense_kernel(BARBELL, matern(2, 1)))
    with pytest.raises(RuntimeError, match="graph_fingerprint"):
        eqx.tree_deserialise_leaves(tmp_path / "kernel", GraphKernel(random_graph(40)))


def test_importing_changes_no_setting_and_needs_no_extra():
    program = """
import logging, sys, warnings
import gpjax, jax, networkx, scipy.sparse.linalg
state = lambda: (dict(jax.config.values), list(warnings.filters), logging.root.level)
sys.modules.update(sklearn=None, matplotlib=None, pandas=None)
before = state()
import gpjax_graph
assert state() == before
print(round(float(gpjax_graph.GraphKernel(networkx.path_graph(2))(0, 1)), 4))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    )
    assert result.stdout.strip() == "0.3333", result.stderr
