"""The iterative solver against the direct one, to the tolerances that it states."""

import functools
import os
import pickle
import subprocess
import sys

import gpjax as gpx
import jax
import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import (
    assert_close,
    assert_moments,
    grid,
    negative_mll,
    random_graph,
    value_and_gradient,
)

from gpjax_graph import (
    Fixed,
    Graph,
    GraphKernel,
    GraphPrior,
    clear_cache,
    condition,
    fit,
    rules,
)
from gpjax_graph.estimators import GraphGPClassifier, GraphGPRegressor, search
from gpjax_graph.estimators.fitting import Design, Fitted
from gpjax_graph.laplacian import as_laplacian
from gpjax_graph.linalg import dense
from gpjax_graph.linalg.iterative import krylov, powers
from gpjax_graph.linalg.iterative.normaliser import Normaliser

SIZE, SOLVERS = 1200, ("precision", "iterative")
GRAPH, RNG = random_graph(SIZE), np.random.default_rng(0)
X = np.c_[np.arange(SIZE), RNG.standard_normal(SIZE)]
SEEN = RNG.integers(SIZE - 3, size=700)  # some twice; a pair and an island never


def prior(solver, nu, normalised=False, extras=False, **options):
    kernel = GraphKernel(
        GRAPH.laplacian(normalised), [0], smoothness=Fixed(nu), **options
    )
    if extras:
        kernel = kernel + gpx.kernels.Linear([1]) + gpx.kernels.White([0], 0.05)
    return GraphPrior(kernel, gpx.mean_functions.Constant(), solver=solver)


def simulated(truth, noise, columns=1, seed=0):
    signal = truth.sample_approx(columns, jax.random.key(seed))(X[SEEN])
    errors = np.random.default_rng(seed).standard_normal(signal.shape)
    return gpx.Dataset(X[SEEN], np.asarray(signal) + noise * errors)


CASES = {
    "rough": ((1,), {"lengthscale": 3.0}, 0.3, 1),
    "rough and normalised": ((1, True), {"lengthscale": 10.0}, 0.1, 1),
    "with all terms": (
        (2, False, True),
        {"lengthscale": 2.0, "normalise": "vertex"},
        0.3,
        3,
    ),
    "noiseless": ((2, True), {"lengthscale": 3.0}, 1e-5, 1),
    "smooth": ((3, True), {"lengthscale": 4.0}, 0.3, 1),
}


@functools.cache
def posteriors(name):
    shape, options, noise, columns = CASES[name]
    priors = [prior(solver, *shape, **options) for solver in SOLVERS]
    data = simulated(priors[0], noise, columns)
    return [condition(p * gpx.likelihoods.Gaussian(noise), data) for p in priors]


def rms_ratio(ours, exact):
    """The relative error of standard deviations, from variances."""
    return np.sqrt(np.mean((np.sqrt(np.divide(ours, exact)) - 1) ** 2))


@pytest.mark.parametrize("name", CASES)
def test_means_deviations_and_evidence(name):
    exact, ours = posteriors(name)
    assert (ours.solver, float(exact.evidence_error)) == ("iterative", 0)
    wanted, found = (p(X, covariance="diagonal") for p in (exact, ours))
    assert_close(found.mean, wanted.mean, 1e-6 * np.abs(wanted.mean).max())
    unseen = np.setdiff1d(np.arange(SIZE), SEEN)
    for rows in SEEN, unseen:
        assert rms_ratio(found.variance[rows], wanted.variance[rows]) < 0.02
    assert_close(found.variance[-3:], wanted.variance[-3:], 0, rtol=0.3)  # islands
    assert rms_ratio(ours.solved.left_out()[1], exact.solved.left_out()[1]) < 0.02
    assert_close(ours(X[:5]).covariance(), exact(X[:5]).covariance(), 1e-6)
    gap = abs(ours.log_marginal_likelihood - exact.log_marginal_likelihood)
    assert gap < 4 * ours.evidence_error < 0.05 * ours.train_data.y.size


@pytest.mark.parametrize("name", ["rough", "with all terms", "smooth"])
def test_a_fit_ends_within_one_standard_error(name):
    (shape, options, *_), data = CASES[name], posteriors(name)[0].train_data
    options = {key: x for key, x in options.items() if key == "normalise"}
    exact, ours = (
        fit(prior(solver, *shape, **options) * gpx.likelihoods.Gaussian(), data)
        for solver in SOLVERS
    )
    assert ours.converged and "±" in repr(ours) and "±" not in repr(exact)
    assert_within_one_error(ours, exact)
    assert abs(ours.evidence - exact.evidence) < 4 * ours.evidence_error + 1


def test_a_fit_sees_small_components_at_a_long_lengthscale():
    """Beside lone vertices, pairs leave residuals that look tiny."""
    network = nx.barabasi_albert_graph(800, 6, seed=0)
    network.add_edges_from((k, k + 1) for k in range(800, 840, 2))
    network.add_nodes_from(range(840, 860))
    kernel = GraphKernel(network, lengthscale=Fixed(300.0), smoothness=Fixed(2))
    x = np.arange(0.0, 860, 2)[:, None]
    y = np.random.default_rng(0).normal(0, np.where(x < 800, 0.7, 3))
    data, zero = gpx.Dataset(x, y), gpx.mean_functions.Zero()
    exact, ours = (
        fit(GraphPrior(kernel, zero, solver=s) * gpx.likelihoods.Gaussian(), data)
        for s in SOLVERS
    )
    assert_within_one_error(ours, exact)


def assert_within_one_error(ours, exact):
    for name, (value, _, high, *_) in exact.estimates.items():
        scale = (lambda x: x) if name == "constant" else np.log
        error = (scale(high) - scale(value)) / 1.96
        assert abs(scale(ours.estimates[name].value) - scale(value)) < error, name


def test_students_noise_comes_through_the_core():
    data = posteriors("rough")[0].train_data
    data = gpx.Dataset(data.X, data.y + 20.0 * (np.arange(len(SEEN))[:, None] < 5))
    noise = gpx.likelihoods.StudentT(scale=0.3)
    wanted, found = (
        condition(prior(s, 1, lengthscale=3.0) * noise, data)(X, covariance="diagonal")
        for s in SOLVERS
    )
    assert rms_ratio(found.variance, wanted.variance) < 0.02
    assert np.sqrt(np.mean((found.mean - wanted.mean) ** 2 / wanted.variance)) < 0.02


def test_counts_come_through_the_core():
    rates = np.exp(1 + simulated(prior("precision", 1, lengthscale=3.0), 0).y / 2)
    data = gpx.Dataset(X[SEEN], 1.0 * np.random.default_rng(0).poisson(rates))
    exact, ours = (
        fit(prior(solver, 1) * gpx.likelihoods.Poisson(), data) for solver in SOLVERS
    )
    assert ours.converged
    assert_within_one_error(ours, exact)
    same = GraphPrior(
        *[getattr(exact.model.prior, x) for x in ("kernel", "mean_function")],
        solver="iterative",
    )
    found = condition(same * gpx.likelihoods.Poisson(), data)(X, covariance="diagonal")
    wanted = exact.posterior(X, covariance="diagonal")
    assert rms_ratio(found.variance, wanted.variance) < 0.02
    assert np.sqrt(np.mean((found.mean - wanted.mean) ** 2 / wanted.variance)) < 0.02


@pytest.mark.parametrize("name", ["rough and normalised", "with all terms"])
def test_samples_have_the_exact_moments(name):
    (exact, ours), x = posteriors(name), X[[0, 1, 2, SEEN[0], -3, -2, -1]]
    wanted = exact(x)
    samples = ours.sample_approx(160, jax.random.key(0))(x)
    assert_moments(samples, wanted.mean, wanted.covariance())


def test_results_repeat_in_any_row_order_and_after_a_pickle():
    ours = posteriors("rough")[1]
    data, before = ours.train_data, ours(X, covariance="diagonal").variance
    clear_cache()
    again = pickle.loads(pickle.dumps(ours))
    assert (again(X, covariance="diagonal").variance == before).all()
    assert again.log_marginal_likelihood == ours.log_marginal_likelihood
    turned = gpx.Dataset(data.X[::-1], data.y[::-1])
    turned = condition(ours.prior * ours.likelihood, turned)
    assert_close(turned(X, covariance="diagonal").variance, before, 0, rtol=1e-4)


def test_gpjax_can_compile_the_evidence_and_its_gradient():
    exact, ours = posteriors("rough and normalised")
    wanted, found = (
        value_and_gradient(negative_mll, p.prior * p.likelihood, p.train_data)
        for p in (exact, ours)
    )
    assert_close(found[0], -ours.log_marginal_likelihood, 0.05)
    assert_close(found[1:], wanted[1:], len(SEEN) ** 0.5 / 4)


def test_means_have_derivatives_and_variances_say_that_they_have_none():
    data = posteriors("rough")[0].train_data

    def predict(solver, part, lengthscale):
        model = prior(solver, 2, lengthscale=lengthscale) * gpx.likelihoods.Gaussian()
        posterior = condition(model, data)
        return posterior.means(X[:3]).sum() if part == "mean" else posterior.loo().sum()

    slopes = [
        jax.jit(jax.grad(functools.partial(predict, s, "mean")))(2.0) for s in SOLVERS
    ]
    assert_close(*slopes, 1e-5)
    with pytest.raises(NotImplementedError, match="solver='precision'"):
        jax.eval_shape(jax.grad(functools.partial(predict, "iterative", "loo")), 2.0)


def test_on_an_accelerator_the_columns_stay_in_jax(monkeypatch):
    wanted = posteriors("rough")[1]
    variance = wanted(X, covariance="diagonal").variance
    monkeypatch.setattr(dense, "on_cpu", lambda: False)
    found = condition(wanted.prior * wanted.likelihood, wanted.train_data)
    assert isinstance(found.solved.solution.state, jax.Array)
    assert_close(found(X, covariance="diagonal").variance, variance, 1e-6)
    slopes = [p.solved.slopes().field.u for p in (found, wanted)]
    assert_close(*slopes, 1e-3)


ON_TWO_DEVICES = """
import pickle, sys, jax, numpy as np
from gpjax_graph.linalg.iterative import krylov
jax.config.update("jax_enable_x64", True)
shards, advance = set(), krylov._round
def watched(*arguments):
    state = advance(*arguments)
    parts = state.residual.addressable_shards
    shards.update((x.device.id, x.data.shape) for x in parts)
    return state
krylov._round = watched
posterior, x = pickle.load(sys.stdin.buffer)
found = posterior(x, covariance="diagonal")
sys.stdout.buffer.write(pickle.dumps((shards, np.array([found.mean, found.variance]))))
"""


def test_columns_are_sharded_over_two_devices():
    ours = posteriors("rough")[1]
    done = subprocess.run(
        [sys.executable, "-c", ON_TWO_DEVICES],
        input=pickle.dumps((ours, X)),
        stdout=subprocess.PIPE,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        check=True,
    )
    (shards, found), wanted = pickle.loads(done.stdout), ours(X, covariance="diagonal")
    assert {(0, (SIZE, 8)), (1, (SIZE, 8))} <= shards
    assert_close(found, np.array([wanted.mean, wanted.variance]), 1e-6, rtol=1e-4)


@functools.cache
def spectrum():
    values, vectors = np.linalg.eigh(GRAPH.laplacian().toarray())
    return np.maximum(values, 0), vectors


@pytest.mark.parametrize(("u", "nu"), [(1.0, 1), (-1.0, 3), (-4.0, 2), (-12.0, 2)])
def test_the_estimated_normaliser(u, nu):
    """At the longest lengthscales a few eigenvectors hold all of the trace."""
    found = Normaliser(powers.Powers(GRAPH.laplacian()), "").trace(np.array(u), nu)
    assert_close(found, np.sum((1 + spectrum()[0] / np.exp(u)) ** -nu), 0, rtol=0.05)


@pytest.mark.parametrize("nu", [1, 3])
def test_round_off_does_not_pass_for_a_negative_eigenvalue(nu):
    """At every lengthscale, the constant vector adds exactly 1 to the trace."""
    laplacian = Graph.from_networkx(nx.barabasi_albert_graph(600, 12, 0)).laplacian()
    values = np.r_[0, np.linalg.eigvalsh(laplacian.toarray())[1:]]
    normaliser = Normaliser(powers.Powers(laplacian), "indefinite")
    for u in np.arange(-16.0, -3, 4):
        wanted = np.sum((1 + values / np.exp(u)) ** -nu)
        assert_close(normaliser.trace(np.array(u), nu), wanted, 0, rtol=1e-3)


def test_the_estimated_variance_of_each_vertex():
    normaliser, (values, vectors) = (
        Normaliser(powers.Powers(GRAPH.laplacian()), ""),
        spectrum(),
    )
    found = normaliser.variances(np.array(0.4), np.arange(SIZE), 1)
    assert rms_ratio(found, vectors**2 @ (1 / (1 + values / np.exp(0.4)))) < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_diagonals_of_powers(seed, monkeypatch):
    monkeypatch.setattr(powers, "_MOST_PATHS", 50)
    weights = np.triu(np.random.default_rng(seed).uniform(-2, 1, (30, 30)).clip(0), 1)
    matrix = Graph.from_adjacency(weights + weights.T).laplacian(bool(seed))
    for nu in 1, 2, 3:
        wanted = np.linalg.matrix_power(np.eye(30) + 0.7 * matrix.toarray(), nu)
        assert_close(powers.Powers(matrix).diagonal(0.7, nu), wanted.diagonal(), 1e-8)


def test_a_solve_that_does_not_converge_names_the_remedy(monkeypatch):
    monkeypatch.setattr(krylov, "MOST_STEPS", 40)
    model = prior("iterative", 3, lengthscale=300.0) * gpx.likelihoods.Gaussian()
    for call in condition, fit:
        with pytest.raises(ValueError, match=r"did not converge.*solver='precision'"):
            call(model, posteriors("rough")[0].train_data)


def test_what_it_cannot_solve_is_refused():
    zero, laplacian = gpx.mean_functions.Zero(), GRAPH.laplacian()
    with pytest.raises(ValueError, match="solver='iterative' needs a smoothness"):
        GraphPrior(GraphKernel(GRAPH), zero, solver="iterative")
    signless = GraphKernel(abs(laplacian), smoothness=Fixed(1))
    with pytest.raises(ValueError, match="no positive entry"):
        GraphPrior(signless, zero, solver="iterative")
    indefinite = sp.csr_array(laplacian - 0.05 * sp.eye_array(SIZE))
    with pytest.raises(ValueError, match="indefinite"):
        Normaliser(powers.Powers(indefinite), "indefinite").trace(np.array(1.0), 1)


def test_a_hub_of_degree_100_000_takes_linear_memory(memory_gb):
    memory_gb(1)
    size = 100_001
    star = Graph.from_edges(np.zeros(size - 1, int), np.arange(1, size))
    seen = np.arange(1.0, size, 2)[:, None]
    data = gpx.Dataset(seen, 1 + np.sin(seen))
    kernel, zero = GraphKernel(star, smoothness=Fixed(2)), gpx.mean_functions.Zero()
    exact, ours = (
        condition(GraphPrior(kernel, zero, solver=s) * gpx.likelihoods.Gaussian(), data)
        for s in SOLVERS
    )
    wanted, found = (p(seen - 1, covariance="diagonal") for p in (exact, ours))
    assert_close(found.mean, wanted.mean, 1e-3)
    assert rms_ratio(found.variance, wanted.variance) < 0.02
    shifted = ours.problem.field.shifted
    assert_close(shifted.diagonal(1.0, 3)[1], 8 + 4 + size, 1e-6)  # a leaf's, by hand
    stored = jax.tree.leaves(shifted.system(1.0).laplacian)
    assert sum(part.nbytes for part in stored) < 100 * size


def expander(size):
    source, target = np.random.default_rng(0).integers(size, size=(2, 5 * size))
    ends = np.unique(np.sort(np.c_[source, target][source != target]), axis=0)
    return Graph.from_edges(*ends.T, None, range(size))


def test_auto_iterates_only_where_factors_fill_in(monkeypatch):
    def iterates(graph):
        return rules.uses_iterative(as_laplacian(graph), 1, "mean")

    assert iterates(expander(11_000))
    assert not any(map(iterates, [expander(3000), grid(110), nx.star_graph(11_000)]))
    assert not iterates(Graph.from_edges([0], [1], None, range(101_000)))
    # A smoother model's factor is dearer still; it must not fall back to eigenpairs.
    dear = as_laplacian(expander(11_000))
    monkeypatch.setattr(rules.structure, "factor_flops", lambda x: 5e4 * x.matrix.nnz)
    assert all(rules.uses_iterative(dear, nu, "mean") for nu in (2, 3))
    # Hubs stall the smoothest one, unless the Laplacian is normalised.
    hubs = Graph.from_networkx(nx.barabasi_albert_graph(11_000, 2, seed=0))
    both = (as_laplacian(hubs.laplacian(normalised)) for normalised in (False, True))
    assert [rules.uses_iterative(x, 3, "mean") for x in both] == [False, True]
    # The largest graphs are told apart without an ordering.
    monkeypatch.setattr(rules.structure, "factor_bytes", None)
    assert iterates(expander(101_000))


def test_a_smoother_model_must_win_by_more_than_the_noise(monkeypatch):
    def chosen(gain):
        def optimised(_model, _terms, _design, structure, *_):
            evidence = gain * (structure.smoothness == 2)
            return Fitted(structure, {"lengthscale": 1}, evidence, 1, None, {}, 3), None

        monkeypatch.setattr(search, "optimised", optimised)
        choices = search.Choices("auto", "auto", None, "iterative", 10)
        data = posteriors("rough")[0].train_data
        found = search.Search(GRAPH, as_laplacian(GRAPH), Design({}), data, choices)
        return found.best().structure.smoothness

    assert (chosen(5.0), chosen(7.0)) == (1, 2)


def test_the_estimators_agree_with_the_direct_solver():
    y, options = posteriors("smooth")[0].train_data.y[:, 0], {"normalise": "mean"}
    everywhere = np.arange(SIZE)
    options |= {"covariates": X[:, 1], "smoothness": 2}
    both = [GraphGPRegressor(GRAPH, solver=s, **options).fit(SEEN, y) for s in SOLVERS]
    (mean, std), (our_mean, our_std) = (gp.predict(everywhere, True) for gp in both)
    assert 0.5 < both[1]._fitted.error / both[1].posterior_.evidence_error < 2
    assert np.abs((our_mean - mean) / std).max() < 0.2
    assert rms_ratio(our_std**2, std**2) < 0.04  # the parameters differ too


def test_classes_spread_better_than_by_label_spreading():
    from sklearn.metrics import log_loss
    from sklearn.semi_supervised import LabelSpreading

    blocks = nx.planted_partition_graph(4, 300, 0.03, 0.004, seed=0)
    y, seen = np.arange(1200) // 300, np.arange(0, 1200, 7)
    gp = GraphGPClassifier(blocks, solver="iterative").fit(seen, y[seen])
    chances = pickle.loads(pickle.dumps(gp)).predict_proba(range(1200))
    matrix = sp.csr_matrix(nx.adjacency_matrix(blocks), dtype=float)
    peer = LabelSpreading(lambda *_: matrix, alpha=0.9, max_iter=200)
    peer.fit(y[:, None], np.where(np.arange(1200) % 7, -1, y))
    assert (
        np.mean(chances.argmax(axis=1) == y) >= np.mean(peer.transduction_ == y) - 0.01
    )
    assert log_loss(y, chances) < log_loss(y, peer.label_distributions_)
    assert_close(gp.fit([0, 1], ["a", "a"]).predict_proba([5]), [[1.0]])
