"""Graph × time against GPJax's dense posterior."""

import gpjax as gpx
import numpy as np
import pytest
from gpjax.kernels import RBF, Linear, Matern12, Matern32, Matern52, Periodic, White
from gpjax.kernels.base import Constant
from helpers import (
    assert_close,
    assert_same_posterior,
    model_of,
    negative_mll,
    random_graph,
    value_and_gradient,
)

from gpjax_graph import GraphKernel, GraphPrior, rules

GRAPH = random_graph(9)


def space(lengthscale=2.0, graph=GRAPH, **options):
    return GraphKernel(graph, [0], lengthscale, 1.3, 1.5, **options)


def season(lengthscale=0.7):
    return Periodic([1], lengthscale, period=3.1)


KERNELS = {
    "rough": lambda: space() * Matern12([1], 2.0),
    "two smooth": lambda: (
        Matern32([1], 5.0) * space() + space(0.5) * Matern52([1], 0.8, 0.4)
    ),
    "each factor alone": lambda: space() + Matern32([1], 1.5) + season(),
    "seasons": lambda: space() * season(0.3) + White([0], 0.3) * Matern12([1], 4.0),
    "everything": lambda: (
        (space() + White([0], 0.2) + Constant(constant=0.4)) * Matern12([1], 3.0)
        + Constant(constant=0.5) * Matern52([1], 2.0)
        + White([0], 0.6)
        + White([0, 1], 0.1)
        + Linear([1, 2], 0.1)
        + Constant(constant=2.0)
    ),
}


def rows(vertices, times):
    return np.column_stack([vertices, times, np.cos(3.0 * np.arange(len(times)))])


def data_at(x, columns=1):
    noise = np.random.default_rng(1).standard_normal((len(x), columns))
    return gpx.Dataset(x, np.sin(x[:, :1] / 3 + x[:, 1:2]) + 0.4 * noise)


def scattered(count=150, steps=70, seed=0):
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
    times = np.r_[-3.0, x[:3, 1], x[0, 1], x[:, 1].mean(), x[:, 1].max() + [0.1, 9]]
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


def both(kernel, **options):
    return [model_of(kernel, prior, **options) for prior in (GraphPrior, gpx.Prior)]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("solver", ["kalman", "kronecker"])
def test_posterior_and_gradient(name, solver, filtering):
    data = data_at(scattered() if solver == "kalman" else complete())
    ours, theirs = both(KERNELS[name]())
    posterior = ours.condition(data)
    assert posterior.solver == solver
    assert_same_posterior(posterior, theirs.condition(data), anywhere(data.X), 3e-6)
    found, wanted = (value_and_gradient(negative_mll, x, data) for x in (ours, theirs))
    assert_close(found, wanted, 1e-4)


def test_one_term_on_a_complete_table_takes_any_time_kernel():
    data, (ours, theirs) = data_at(complete()), both(space() * RBF([1], 2.0) * season())
    posterior = ours.condition(data)
    assert posterior.solver == "kronecker"
    assert_same_posterior(posterior, theirs.condition(data), anywhere(data.X), 1e-8)
    found, wanted = (value_and_gradient(negative_mll, x, data) for x in (ours, theirs))
    assert_close(found, wanted, 1e-7)
