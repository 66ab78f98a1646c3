"""The forecaster, and the tables and times that it takes."""

import datetime
import functools
import os
import pickle
from pathlib import Path

import jax
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_close
from scipy.stats import norm
from sklearn.exceptions import NotFittedError

from gpjax_graph import Graph, TooLargeError, rules
from gpjax_graph.estimators import GraphGPForecaster, dynamics
from gpjax_graph.estimators.clocks import Clock
from gpjax_graph.estimators.history import scales_of
from gpjax_graph.latent.dense import covariance
from gpjax_graph.plotting import plot_series

NAMES = ["a", "b", "$c^$", "d", "e", "f"]
RING, RNG = Graph.from_networkx(nx.cycle_graph(NAMES)), np.random.default_rng(0)
STEPS, PLACES = np.arange(48)[:, None], np.arange(6) * np.pi / 3
WAVE = np.sin(STEPS / 5 - PLACES) + 0.3 * np.cos(PLACES)
RAIN, GAPS = RNG.standard_normal((48, 6)), RNG.random((40, 6)) < 0.2
READINGS = 50 + 10 * (WAVE + 0.1 * RNG.standard_normal((48, 6)))
# The clocks go forward on the second night.
HOURS = pd.date_range("2026-03-28", periods=48, freq="h", tz="Europe/Paris", name="t")
TABLE = pd.DataFrame(READINGS, HOURS, NAMES)[:40].mask(GAPS)


@functools.cache
def fitted():
    return GraphGPForecaster(RING).fit(TABLE)


def test_every_result_follows_from_the_dense_formula():
    gp, table = fitted(), TABLE.to_numpy()
    scale, steps, vertices = gp.y_scale_, *np.mgrid[:43, :6].reshape(2, -1)
    prior = np.array(
        covariance(gp.model_.prior.kernel, np.c_[vertices, steps * 1.0], "gram")
    )
    prior *= np.outer(scale[vertices], scale[vertices])
    noise = (gp.model_.likelihood.obs_stddev.unwrap() * scale[vertices]) ** 2
    seen = np.flatnonzero(~GAPS)
    noisy, residual = (
        (prior + np.diag(noise))[np.ix_(seen, seen)],
        table[~GAPS] - gp.y_mean_,
    )
    gain = np.linalg.solve(noisy, prior[seen]).T
    mean = (gp.y_mean_ + gain @ residual).reshape(43, 6)
    variance = np.diag(prior - gain @ prior[seen])
    std, wide = (np.sqrt(x).reshape(43, 6) for x in (variance, variance + noise))
    evidence = residual @ np.linalg.solve(noisy, residual)
    evidence += np.linalg.slogdet(2 * np.pi * noisy)[1]
    assert_close(gp.log_marginal_likelihood_, -evidence / 2, 1e-3)
    filled = np.where(GAPS, mean[:40], table), wide[:40] * GAPS
    assert_close(np.stack(gp.impute(return_std=True)), np.stack(filled), 1e-5)
    assert_close(np.stack(gp.forecast(3, True)), np.stack([mean[40:], wide[40:]]), 1e-5)
    assert_close(np.stack(gp.predict(NAMES, HOURS[:43], True)), [mean, std], 1e-5)
    ends = mean + norm.ppf([0.05, 0.95])[:, None, None] * wide
    assert_close(np.stack(gp.predict_interval(NAMES, HOURS[:43], 0.9)), ends, 1e-5)


def test_it_beats_lines_and_keeps_the_labels():
    filled, ahead = fitted().impute(), fitted().forecast(8)
    lines = TABLE.interpolate(limit_direction="both")
    ours, theirs = (np.abs(x - READINGS[:40]).to_numpy().sum() for x in (filled, lines))
    assert ours < 1.1 * theirs
    assert filled.index.equals(TABLE.index) and list(ahead) == NAMES
    assert ahead.index.equals(HOURS[40:]) and ahead.index.name == "t"
    one = fitted().predict("d", "2026-03-28 05:00")
    assert_close(one, fitted().predict(NAMES, HOURS).iloc[[5], [3]], 1e-8)


def test_order_kind_and_units_of_the_table_change_nothing():
    wanted = fitted().impute()
    shuffled = TABLE.sample(frac=1, random_state=0)[NAMES[::-1]]
    found = GraphGPForecaster(RING).fit(1000 * shuffled.astype("Float64")).impute()
    assert found.index.equals(shuffled.index) and list(found) == NAMES[::-1]
    assert_close(found.loc[wanted.index, NAMES] / 1000, wanted, 1e-4)
    plain = GraphGPForecaster(RING).fit(np.ma.masked_invalid(TABLE.to_numpy()))
    assert type(plain.impute()) is np.ndarray
    assert_close(plain.forecast(2), fitted().forecast(2), 1e-8)
    found = plain.impute(pl.DataFrame(TABLE.to_numpy(), NAMES).fill_nan(None))
    assert type(found) is pl.DataFrame and found.columns == NAMES
    assert_close(found.to_numpy(), wanted, 1e-8)


def test_another_table_a_missing_column_and_a_pickle():
    gp, blank = fitted(), TABLE.assign(d=np.nan)
    without = gp.condition(TABLE.drop(columns="d"))
    assert_close(without.predict("d", TABLE.index), gp.impute(blank)[["d"]], 1e-8)
    assert "d" not in without.forecast(1)
    with jax.enable_x64(False):
        assert_close(pickle.loads(pickle.dumps(gp)).impute(), gp.impute(), 1e-8)
        assert GraphGPForecaster(RING).fit(TABLE).posterior_.solver == "kalman"


def test_a_season_on_a_complete_table():
    daily = np.sin(np.pi * STEPS / 4 + PLACES) + 0.05 * RAIN
    gp = GraphGPForecaster(RING, "8h").fit(pd.DataFrame(daily, HOURS, NAMES)[:40])
    assert gp.posterior_.solver == "kronecker" and "period 8 steps" in gp.summary()
    assert_close(gp.forecast(8), daily[40:], 0.2)


def test_a_dear_series_reaches_the_same_peak(monkeypatch):
    wanted = fitted().log_marginal_likelihood_  # which is cached, so before the patch
    monkeypatch.setattr(rules, "is_dear_series", lambda *_: True)
    found = GraphGPForecaster(RING).fit(TABLE).log_marginal_likelihood_
    assert abs(found - wanted) < 2


@pytest.mark.parametrize("likelihood", ["gaussian", "student"])
def test_a_coefficient_in_users_units(likelihood):
    rain = pd.DataFrame(100 + 20 * RAIN, HOURS, NAMES)
    table = TABLE * np.geomspace(1, 5, 6) + 0.5 * rain[:40]
    gp = GraphGPForecaster(RING, likelihood=likelihood)
    gp.fit(table, covariates={"rain": rain[::-1]})
    assert abs(gp.coef_[0] - 0.5) < 3 * gp.coef_std_[0] < 0.06
    wetter = gp.forecast(2, covariates={"rain": rain + 10}) - gp.forecast(2)
    assert_close(wetter, np.full((2, 6), 10 * gp.coef_[0]), 1e-6)
    assert "rain" in gp.summary()
    with pytest.raises(
        ValueError, match=r"'rain' has no value for 'a' at 2026-03-30 01"
    ):
        gp.forecast(9)


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial", "binomial"])
def test_counts_with_exposure(likelihood):
    people = pd.Series([400, 900, 2000, 300, 700, 1500], NAMES)
    rate = 0.05 * np.exp(0.5 * WAVE[:40])
    counts = np.random.default_rng(1).binomial(people, rate)
    table = pd.DataFrame(counts, columns=NAMES).mask(GAPS)
    gp = GraphGPForecaster(RING, likelihood=likelihood).fit(table, people[::-1])
    found = gp.predict(NAMES, table.index)
    assert np.abs(found / rate - 1).to_numpy().mean() < 0.08
    assert_close(gp.impute(), table.fillna(found * people), 1e-6)
    low, high = gp.predict_interval(NAMES, table.index)
    assert np.mean(((low <= counts) & (counts <= high)).to_numpy()[GAPS]) > 0.85
    mean, std = gp.predict(NAMES, [40], return_std=True)
    median = mean / np.sqrt(1 + (std / mean) ** 2)  # of a log-normal
    assert_close(gp.forecast(1), median * people, 0, rtol=2e-3)
    assert_close(gp.forecast(1, exposure=2 * people), 2 * gp.forecast(1), 1e-8)


def test_glasgow_has_the_published_coefficients(public_graph):
    graph = public_graph("glasgow_respiratory")
    path = Path(os.environ["GPJAX_GRAPH_DATA"]) / "glasgow_respiratory" / "panel.csv"
    wide = pd.read_csv(path).pivot(index="year", columns="vertex")
    gp = GraphGPForecaster(graph, likelihood="poisson")
    gp.fit(
        wide["count"], wide["exposure"], {k: wide[k] for k in ("jsa", "price", "pm10")}
    )
    # From the vignette of CARBayesST.
    assert (gp.coef_ > [0.0570, -0.2357, 0.0217]).all()
    assert (gp.coef_ < [0.0773, -0.1538, 0.0445]).all()


def dates(frequency, start="2026-03-20", **options):
    return pd.date_range(start, periods=40, freq=frequency, **options)


INDEXES = {
    "integers": pd.Index(10**18 + 5 * np.arange(40)),
    "floats": pd.Index(0.1 * np.arange(40)),
    "hours through autumn": dates("h", "2026-10-24 12:00", tz="Europe/London"),
    "days through spring": dates("D", tz="Europe/London"),
    "days forecast into spring": dates("D", "2026-02-22", tz="Europe/London"),
    "six-hourly by the wall": dates("6h", "2026-03-25").tz_localize("Europe/Paris"),
    "days of UTC": dates("D", tz="UTC").tz_convert("Europe/Paris"),
    "five minutes": dates("5min"),
    "weeks": dates("W"),
    "weekdays": dates("B"),
    "months": dates("MS"),
    "quarter ends": dates("QE"),
    "years": dates("YS", "1900"),
    "periods": dates("MS").to_period("M"),
    "date objects": pd.Index(dates("D").date),
    "durations": pd.to_timedelta(np.arange(40), "s"),
}


@pytest.mark.parametrize("name", INDEXES)
def test_an_index_with_gaps_in_any_order_is_read_and_continued(name):
    whole, kept = INDEXES[name], np.r_[0, 29, 3:12, 20:29][::-1]
    clock = Clock.of(whole[kept])
    assert_close(clock.steps(whole), np.arange(40.0))
    after = clock.after(whole[kept], 10)
    assert after.dtype == whole.dtype
    assert list(after) == (pytest.approx if name == "floats" else list)(
        list(whole[30:])
    )


def test_periods():
    for name, period, steps in [
        ("five minutes", "1D", 288),
        ("weeks", datetime.timedelta(days=364), 52),
        ("weekdays", "7D", 5),
        ("months", "365D", 12),
        ("integers", 7.5, 7.5),
    ]:
        assert Clock.of(INDEXES[name]).period(period) == steps
    for period in 1, -3, "often", "1h", np.nan, [7]:
        with pytest.raises(ValueError, match="at least two steps"):
            Clock.of(HOURS).period(period)


def test_scales_differ_only_where_the_data_say_so():
    noise = np.random.default_rng(0).standard_normal((400, 50))
    true = np.geomspace(1, 1000, 50)
    assert_close(scales_of(noise * true)[0] / true, np.ones(50), 0.12)
    assert np.ptp(np.log(scales_of(noise[:8])[0])) < 0.5 * np.ptp(
        np.log(noise[:8].std(0))
    )
    scales, typical = scales_of(np.c_[noise, np.ones(400), np.full(400, np.nan)])
    assert list(scales[-2:]) == [typical] * 2


COUNTS, POISSON = TABLE.round(), {"likelihood": "poisson"}


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, [TABLE.iloc[[0, 1, 1]]], "repeats the times '2026-03-28 01:00"),
        ({}, [TABLE.assign(z=1)], "Unknown vertices in the columns of table: 'z'"),
        ({}, [TABLE[["a", "b", "a"]]], "lists 'a' more than once"),
        ({}, [TABLE.set_axis(HOURS[:40].astype(str))], "pd.to_datetime"),
        ({}, [TABLE.set_axis([np.nan, *range(39)])], "time is missing"),
        ({}, [TABLE[:1]], "at least two times"),
        ({}, [TABLE * np.nan], "no readings"),
        ({}, [TABLE.fillna(np.inf)], "infinite for"),
        ({}, [TABLE + 1e7 * np.arange(6)], "add the means back"),
        ({}, [READINGS.T], "column per vertex, of which there are 6"),
        ({}, [TABLE, 1.0], "exposure is for counts"),
        ({}, [TABLE, None, RAIN], "map names to tables"),
        ({}, [TABLE, None, {"rain": RAIN}], r"shape \(40, 6\)"),
        ({}, [TABLE[NAMES[::-1]], None, {"rain": RAIN[:40]}], "could follow either"),
        ({}, [TABLE, None, {"one": 1.0}], "'one' are constant"),
        ({"period": "1D"}, [READINGS], "Give it in steps"),
        ({"likelihood": "normal"}, [TABLE], "likelihood must be one of"),
        (POISSON, [TABLE], "fractional at .* at 2026-03-28"),
        (POISSON, [COUNTS, {"a": 1}], "exposure has no value for"),
        (POISSON, [COUNTS, -np.ones(6)], "negative"),
        (POISSON, [COUNTS, np.arange(6)], "count but no exposure for 'a'"),
        ({"likelihood": "binomial"}, [COUNTS, 20], "above its trials"),
    ],
)
def test_bad_input(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        GraphGPForecaster(RING, **options).fit(*arguments)


def test_bad_questions():
    gp = fitted()
    for ask, message in [
        (lambda: gp.forecast(0), "steps must be"),
        (lambda: gp.predict("a", [3]), "times are dates"),
        (lambda: gp.predict("a", HOURS[:2].tz_localize(None)), "time zone"),
        (lambda: gp.forecast(1, covariates={"rain": 1}), "no covariates 'rain'"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()
    with pytest.raises(TooLargeError):
        gp.forecast(10**12)
    for name in "impute", "summary":
        with pytest.raises(NotFittedError):
            getattr(GraphGPForecaster(RING), name)()


def test_too_long_a_table_is_refused_before_any_fit(memory_gb, monkeypatch):
    memory_gb(2)
    monkeypatch.setattr(dynamics, "optimised", None)
    table = np.where(np.eye(2000, 200), np.nan, RNG.standard_normal((2000, 200)))
    with pytest.raises(TooLargeError, match=r"200 vertices at 2,000 times.*at most 1"):
        GraphGPForecaster(nx.path_graph(200)).fit(table)


def test_plot_series():
    ax = plot_series(fitted(), "$c^$", 5)
    ax.figure.canvas.draw()
    fit, readings, _ = (line.get_ydata() for line in ax.lines)
    assert_close(fit[40:], fitted().forecast(5)["$c^$"], 1e-8)
    np.testing.assert_array_equal(readings[:40], TABLE["$c^$"])
    assert ax.get_title("left") == "$c^$"
