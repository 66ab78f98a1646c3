"""The regressor with counts and outliers."""

import pickle

import numpy as np
import pytest
from helpers import assert_close, dense_kernel, grid, matern
from scipy import stats
from scipy.special import expit

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPRegressor

RNG = np.random.default_rng(0)
GRAPH = grid(12)
ALL, X = GRAPH.labels, RNG.normal(10, 2, 144)
FIELD = np.linalg.cholesky(dense_kernel(GRAPH, matern(5, 2))) @ RNG.standard_normal(144)
LATENT, SIZE = -4 + 0.5 * FIELD + 0.2 * X, RNG.integers(20, 400, 144)
COUNTS = "poisson", "negative_binomial", "binomial"


def counts(kind, rate, size, rng, dispersion=0.2):
    if kind == "binomial":
        return rng.binomial(size, rate)
    if kind == "negative_binomial":
        rate = rate * rng.gamma(1 / dispersion, dispersion, np.shape(rate))
    return rng.poisson(size * rate)


@pytest.fixture(scope="module", params=COUNTS)
def case(request):
    kind = request.param
    rate = (expit if kind == "binomial" else np.exp)(LATENT)
    y = counts(kind, rate, SIZE, np.random.default_rng(1))
    gp = GraphGPRegressor(GRAPH, likelihood=kind, covariates=X).fit(ALL, y, SIZE)
    return kind, rate, y, gp


def test_the_rate_and_the_coefficient_are_recovered(case):
    _, rate, _, gp = case
    mean, std = gp.predict(ALL, return_std=True)
    assert np.mean(np.abs(mean - rate) < 2 * std) > 0.8
    assert np.corrcoef(mean, rate)[0, 1] > 0.85
    assert abs(gp.coef_[0] - 0.2) < 3 * gp.coef_std_[0] < 0.08
    assert abs(gp.intercept_ + 4) < 1
    assert_close(pickle.loads(pickle.dumps(gp)).predict(ALL), mean, 1e-6)


def test_every_summary_agrees_with_samples(case):
    kind, _, _, gp = case
    some, size = ALL[::20], 3 * SIZE[::20]
    rates = gp.sample_y(some, 20_000)
    mean, std = gp.predict(some, return_std=True)
    assert_close((rates.mean(axis=1) - mean) / std, 0 * mean, 0.04)
    assert_close(rates.std(axis=1), std, 0, rtol=0.04)
    bar = mean + 0.5 * std
    assert_close(gp.exceedance(some, bar), (bar < rates.T).mean(axis=0), 0.015)
    dispersion = gp.dispersion_ if kind == "negative_binomial" else None
    new = counts(kind, rates, size[:, None], np.random.default_rng(2), dispersion)
    expected = np.quantile(new, [0.1, 0.9], axis=1)
    assert_close(gp.predict_interval(some, 0.8, size), expected, 1, rtol=0.03)
    assert_close(gp.predict_interval(some), gp.predict_interval(some, 0.95, size / 3))


def test_the_score_is_the_share_of_deviance_explained(case):
    kind, _, y, gp = case

    def log_likelihood(rate):
        if kind == "negative_binomial":
            odds = gp.dispersion_ * SIZE * rate
            return stats.nbinom.logpmf(y, 1 / gp.dispersion_, 1 / (1 + odds)).sum()
        law = (
            stats.binom(SIZE, rate)
            if kind == "binomial"
            else stats.poisson(SIZE * rate)
        )
        return law.logpmf(y).sum()

    best, ours, null = map(
        log_likelihood, (y / SIZE, gp.predict(ALL), y.sum() / SIZE.sum())
    )
    assert_close(gp.score(ALL, y, exposure=SIZE), (ours - null) / (best - null))


def test_left_out_counts_are_calibrated(case):
    _, _, y, gp = case
    mean, std, density = gp.leave_one_out()
    assert 0.75 < np.std((y - mean) / std) < 1.3
    assert abs(density.mean() - stats.norm.logpdf(y, mean, std).mean()) < 0.15


def test_an_independent_effect_is_found_where_there_is_one():
    rng = np.random.default_rng(3)
    for spread in 0, 0.4:
        y = rng.poisson(
            200 * np.exp(np.sin(ALL // 12 / 3) + rng.normal(0, spread, 144))
        )
        gp = GraphGPRegressor(GRAPH, likelihood="poisson").fit(ALL, y)
        row = gp.summary().partition("independent variance")[2].split()
        assert_close(float(row[0]) ** 0.5, spread, 0.1)


@pytest.mark.parametrize(
    ("kind", "trials", "effect"),
    [("binomial", 1, False), ("binomial", 2, True), ("negative_binomial", 20, False)],
)
def test_no_effect_per_vertex_where_the_data_cannot_show_one(kind, trials, effect):
    y = np.random.default_rng(6).binomial(trials, expit(FIELD))
    gp = GraphGPRegressor(GRAPH, likelihood=kind).fit(ALL, y, trials)
    assert ("independent" in gp.summary()) == effect


@pytest.mark.parametrize(
    ("kind", "y", "exposure", "message"),
    [
        ("poisson", [1, -2, 3], None, r"negative at 1\b"),
        ("negative_binomial", [1, 2, 0.5], None, r"fractional at 2\b"),
        ("binomial", [1, 5, 3], [4, 4, 4], r"above its trials at 1\b"),
        ("binomial", [1, 1, 1], [4, 4.5, 4], r"trials is fractional at 1\b"),
        ("poisson", [1, 2, 3], [1, 1, 0], r"no exposure at 2\b"),
        ("poisson", [1, 2, 3], [1, -1, 1], r"negative at 1\b"),
        ("gaussian", [1, 2, 3], [1, 1, 1], "exposure is for counts"),
    ],
)
def test_impossible_counts_are_named(kind, y, exposure, message):
    with pytest.raises(ValueError, match=message):
        GraphGPRegressor(GRAPH, likelihood=kind).fit([0, 1, 2], y, exposure)


def test_no_exposure_and_no_count_is_unobserved():
    size = SIZE * (ALL % 5 > 0)
    y, seen = np.random.default_rng(4).poisson(size * np.exp(LATENT)), size > 0
    gp = GraphGPRegressor(GRAPH, likelihood="poisson")
    expected = gp.fit(ALL[seen], y[seen], size[seen]).predict(ALL)
    assert_close(gp.fit(ALL, y, size).predict(ALL), expected)
    assert np.array_equal(np.isfinite(gp.leave_one_out().mean), seen)


@pytest.mark.parametrize("kind", COUNTS)
def test_extreme_counts_give_sensible_answers(kind):
    rng, islands = np.random.default_rng(5), range(147)
    graph = Graph.from_edges(*GRAPH.neighbour_list, vertices=islands)
    gp, rate = GraphGPRegressor(graph, likelihood=kind), 0.1 * np.exp(0.4 * FIELD)

    mean, std = gp.fit(ALL, 0 * ALL, SIZE).predict(islands, return_std=True)
    assert mean.min() > 0 and (mean + std).max() < 10 / SIZE.sum()

    y = rng.binomial(10**8, rate)
    mean, std = gp.fit(ALL, y, 10**8).predict(islands, return_std=True)
    assert_close(mean[:144], rate, 0, rtol=0.25 if kind == COUNTS[1] else 2e-3)
    assert rate.min() < mean[-1] < rate.max() and std[-1] < 3 * rate.std()

    size = np.round(10 ** rng.uniform(0, 6, 144))
    mean, std = gp.fit(ALL, rng.binomial(size.astype(int), rate), size).predict(
        ALL, True
    )
    assert np.mean(np.abs(mean - rate) < 2 * std) > 0.85 and (std < rate / 2).all()


@pytest.mark.parametrize("covariates", [None, ALL])
def test_perfectly_separated_classes(covariates):
    gp = GraphGPRegressor(GRAPH, likelihood="binomial", covariates=covariates)
    chance = gp.fit(ALL, ALL >= 72).predict(ALL)
    assert np.array_equal(chance > 0.5, ALL >= 72)
    assert 0 < chance[:12].max() < 0.05 and 0.95 < chance[-12:].min() < 1


def test_student_noise_ignores_a_wild_reading():
    y, new = 50 + 8 * FIELD + np.random.default_rng(7).normal(0, 2, (2, 144))
    clean = GraphGPRegressor(GRAPH).fit(ALL, y).predict(ALL)
    gp = GraphGPRegressor(GRAPH, likelihood="student")
    gp.fit(ALL, np.where(ALL == 30, 999, y))
    errors = np.array([gp.predict(ALL), clean]) - 50 - 8 * FIELD
    assert np.linalg.norm(errors[0]) < 1.15 * np.linalg.norm(errors[1])
    low, high = gp.predict_interval(ALL, 0.9)
    assert 0.82 < np.mean((low < new) & (new < high)) < 0.99
