"""Graph × time against GPJax's dense posterior."""

import gpjax as gpx
import jax
import numpy as np
import pytest
import scipy.stats
from gpjax.kernels import RBF, Linear, Matern12, Matern32, Matern52, Periodic, White
from gpjax.kernels.base import Constant
from helpers import (
    RUNTIME,
    assert_close,
    assert_moments,
    assert_same_as_gpjax,
    assert_same_posterior,
    grid,
    model_of,
    negative_mll,
    random_graph,
    value_and_gradient,
)

import gpjax_graph as gg
from gpjax_graph import Fixed, GraphKernel, GraphPrior, TooLargeError, rules
from gpjax_graph.latent.series import processes
from gpjax_graph.linalg import dense

GRAPH = random_graph(9)


def space(lengthscale=2.0, graph=GRAPH, **options):
    return GraphKernel(graph, [0], lengthscale, 1.3, 1.5, **options)


def season(lengthscale=0.7):
    return Periodic([1], lengthscale, period=3.1)


def everything():
    return (
        (space() + White([0], 0.2) + Constant(constant=0.4)) * Matern12([1], 3.0)
        + Matern52([1], 0.8, 0.4) * space(0.5)
        + White([0], 0.3) * season()
        + Constant(constant=0.5) * Matern32([1], 2.0)
        + White([0], 0.6)
        + White([0, 1], 0.1)
        + Linear([1, 2], 0.1)
        + Constant(constant=2.0)
    )


def rough():
    return space() * Matern12([1], 2.0)


def rows(vertices, times):
    return np.column_stack([vertices, times, np.cos(3.0 * np.arange(len(times)))])


def data_at(x, columns=1):
    noise = np.random.default_rng(1).standard_normal((len(x), columns))
    return gpx.Dataset(x, np.sin(x[:, :1] / 3 + x[:, 1:2]) + 0.4 * noise)


def scattered(count=108, steps=70, seed=0):
    """Uneven times in any order, with repeats, and two vertices never observed."""
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.exponential(0.5, steps))
    return rows(rng.choice([0, 1, 2, 4, 5, 6, 8], count), rng.choice(times, count))


def complete(steps=12, size=9):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.exponential(0.7, steps))
    cells = rng.permutation(steps * size)
    return rows(cells % size, times[cells // size])


def anywhere(x):
    """Seen and unseen vertices; before, at, between and after the times."""
    times = np.r_[
        -3.0, x[:3, 1], x[0, 1], x[:, 1].mean(), x[:, 1].max() + np.r_[0.1, 9]
    ]
    return rows([3, *x[:2, 0], 7, 3, 0, 8, 7], times)


@pytest.fixture(autouse=True)
def white_reads_its_columns(monkeypatch):
    """GPJax's compares whole rows. Ours never calls it."""
    whole = White.__call__
    monkeypatch.setattr(
        White, "__call__", lambda k, x, y: whole(k, k.slice_input(x), k.slice_input(y))
    )


@pytest.fixture
def filtering(monkeypatch):
    """These problems are small enough for the Gram matrix."""
    monkeypatch.setattr(rules, "uses_kalman", lambda *_: True)
    monkeypatch.setattr(rules, "MOST_FOR_DENSE_SEASONS", 0)


def both(kernel, **options):
    return [model_of(kernel, prior, **options) for prior in (GraphPrior, gpx.Prior)]


@pytest.mark.parametrize("solver", ["kalman", "kronecker"])
def test_posterior_and_gradient(solver, filtering):
    data = data_at(scattered() if solver == "kalman" else complete())
    ours, theirs = both(everything())
    assert ours.condition(data).solver == solver
    assert_same_as_gpjax(ours, theirs, data, anywhere(data.X), 3e-6, 1e-4)


def test_one_term_on_a_complete_table_takes_any_time_kernel():
    data, (ours, theirs) = data_at(complete()), both(space() * RBF([1], 2.0) * season())
    assert ours.condition(data).solver == "kronecker"
    assert_same_as_gpjax(ours, theirs, data, anywhere(data.X), 1e-8, 1e-7)
    prior, x = both(space() * RBF([1], 2.0))[0].prior, anywhere(data.X)
    spread = prior.sample_approx(500, jax.random.key(0))(x).std(axis=1)
    assert_close(spread, np.sqrt(prior(x).variance), 0, rtol=0.3)


def test_each_factor_alone_on_the_normalised_laplacian(filtering):
    data, kernel = data_at(complete()), space(graph=GRAPH.laplacian(True))
    ours, theirs = both(kernel + season(0.3))
    posterior = ours.condition(data)
    assert posterior.solver == "kalman"
    assert_same_posterior(posterior, theirs.condition(data), anywhere(data.X), 3e-6)


def test_samples_are_functions_with_the_exact_moments(filtering):
    data, (ours, theirs) = (
        data_at(scattered()),
        both(everything()),
    )
    x, key = anywhere(data.X), jax.random.key(0)
    wanted, draws = theirs.condition(data)(x), ours.sample_approx(1000, data, key)
    assert_moments(samples := draws(x), wanted.mean, wanted.covariance())
    assert_close(draws(x[::-2]), samples[::-2], 1e-9)


@pytest.mark.parametrize(
    "likelihood",
    [gpx.likelihoods.Poisson(), gg.Binomial(9), gpx.likelihoods.StudentT()],
    ids=["poisson", "binomial", "student"],
)
def test_other_likelihoods_match_the_dense_solver(likelihood, monkeypatch):
    x, zero = scattered(), gpx.mean_functions.Zero()
    data = gpx.Dataset(x, np.clip(np.round(np.exp(data_at(x).y)), 0, 9))
    found = {}
    for filtered in True, False:
        monkeypatch.setattr(rules, "uses_kalman", lambda *_, answer=filtered: answer)
        model = GraphPrior(rough(), zero) * likelihood
        posterior = gg.condition(model, data)
        found[posterior.solver] = posterior
    assert_same_posterior(found["kalman"], found["dense"], anywhere(x), 1e-6)


def test_fit_ends_where_the_dense_gradient_vanishes(filtering):
    kernel = sum(
        (GraphKernel(GRAPH, [0], smoothness=Fixed(2)) * Matern12([1]) for _ in "ab"),
        start=White([0]),
    )
    data = data_at(scattered())
    result = gg.fit(model_of(kernel, GraphPrior), data)
    prior, likelihood = result.model.prior, result.model.likelihood
    plain = gpx.Prior(prior.kernel, prior.mean_function) * likelihood
    value, *gradient = value_and_gradient(negative_mll, plain, data)
    assert result.converged and result.posterior.solver == "kalman"
    assert_close(result.evidence, -value, 1e-6)
    assert np.abs(gradient).max() < 0.2
    assert result.intervals["kernels[1].kernels[1].variance"] == pytest.approx((1, 1))


def test_the_gradient_in_the_times(filtering):
    x = scattered(steps=10_000)

    def slopes(model):
        return jax.grad(lambda x: negative_mll(model, data_at_times(x)))

    def data_at_times(x):
        return gpx.Dataset(x, np.sin(np.arange(len(x)))[:, None])

    ours, theirs = map(slopes, both(space() * Matern32([1])))
    assert_close(ours(x)[:, 1], jax.jit(theirs)(x)[:, 1], 1e-7)


def test_a_long_series_matches_the_closed_form_for_one_vertex():
    # Matérn-½ at even steps is an autoregression, whose precision is tridiagonal.
    steps, kept = 20_000, np.exp(-1 / 3)
    y = np.random.default_rng(0).standard_normal((steps, 1))
    kernel = GraphKernel(GRAPH, [0], normalise="vertex") * Matern12([1], 3.0)
    model = model_of(kernel, GraphPrior, 1e-5, gpx.mean_functions.Zero(), jitter=0.0)
    data = gpx.Dataset(np.c_[np.full(steps, 4.0), np.arange(steps)], y)
    fresh = scipy.stats.norm(kept * y[:-1], np.sqrt(1 - kept**2)).logpdf(y[1:]).sum()
    wanted = fresh + scipy.stats.norm.logpdf(y[0, 0])
    assert_close(model.condition(data).log_marginal_likelihood, wanted, 1e-3)


@pytest.mark.parametrize("lengthscale", [0.02, 0.1, 0.5, 3.0])
def test_a_season_is_within_its_tolerance(lengthscale):
    lags, kernel = np.linspace(0, 7, 500), season(lengthscale)
    exact = np.exp(-((np.sin(np.pi * lags / 3.1) / lengthscale) ** 2) / 2)
    found = processes.markov(dense.plain(kernel)).between(lags, np.zeros(1))
    assert_close(found[:, 0], exact, 1e-6)


def test_a_season_that_is_too_sharp_is_refused():
    processes.markov(dense.plain(season(0.011)))
    with pytest.raises(ValueError, match=r"within 1e-6 .* 0\.011 or more"):
        processes.markov(dense.plain(season(0.005)))
    weights = jax.jit(lambda x: processes.markov(dense.plain(season(x))).weights)
    assert_close(weights(0.12).sum(), 1.0, 1e-6)
    with pytest.raises(RUNTIME, match=r"0\.12 or more"):
        weights(0.08).block_until_ready()


def test_a_small_model_with_a_traced_season_takes_any_lengthscale():
    data, models = data_at(complete()), both(rough() + season(0.05))
    found, wanted = (value_and_gradient(negative_mll, x, data) for x in models)
    assert_close(found, wanted, 1e-8)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: space() * RBF([1]),
        lambda: space() * Matern12([1]) + Matern12([2]),
        lambda: space() * Matern12([1, 2]),
        lambda: space() * space() * Matern12([1]),
    ],
)
def test_anything_else_stays_dense(kernel, filtering):
    data = data_at(scattered())
    assert model_of(kernel(), GraphPrior).condition(data).solver == "dense"


def test_too_large_names_the_size_and_the_nearest_model(memory_gb):
    memory_gb(0.2)
    x, graph = complete(100, 400), grid(20)

    def refused(kernel, x, message):
        with pytest.raises(TooLargeError, match=message):
            model_of(kernel, GraphPrior).condition(data_at(x))

    markov = space(graph=graph) * Matern32([1])
    refused(markov, x[1:], "800 states.* GB.*every vertex at every time.*at most 2..")
    refused(space(graph=graph) * RBF([1]), x[1:], "39,999 .*Matern12.* in place of RBF")
    assert model_of(markov, GraphPrior).condition(data_at(x)).solver == "kronecker"


def test_bad_rows_are_refused(filtering):
    posterior = both(rough())[0].condition(data_at(scattered()))
    for x, message in [
        (rows([0], [np.nan]), "time is NaN"),
        (rows([9], [1.0]), "whole number from 0 to 8"),
        (np.zeros((1, 2)), "2 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            posterior(x)
