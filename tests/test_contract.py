"""Every solver against the dense formula, however it is called or stored."""

import functools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
import threadpoolctl
from gpjax.parameters import NonNegativeReal
from helpers import assert_close, assert_moments, grid, random_graph

from gpjax_graph import Fixed, GraphKernel, GraphPrior, clear_cache
from gpjax_graph.latent import base
from gpjax_graph.linalg import dense

GRAPH, RNG, JITTER = random_graph(60), np.random.default_rng(0), 1e-6
SHUFFLED, REPEATS = RNG.permutation(60), RNG.integers(57, size=40)
VALUES, VECTORS = np.linalg.eigh(GRAPH.laplacian().toarray())
VALUES[:3] = 0
# Lengthscale, variance, smoothness, noise, mean, and any other term's scale.
POINT = np.array([2.0, 1.5, 1.7, 0.4, 0.3, 0.6])
POINTS = np.stack([POINT, POINT * [30, 2, 1.5, 0.5, -1, 0.3]])


class Case(NamedTuple):
    solver: str
    seen: np.ndarray
    kernel: tuple = ()  # options, as pairs
    whole: int = 0  # a frozen smoothness
    uneven: bool = False  # noise that differs by row
    others: tuple = ()  # further terms of a sum
    atol: float = 1e-8
    timed: bool = False  # whether the graph kernel is multiplied by one in time


VERTEX, TRUNCATED = ("normalise", "vertex"), ("num_eigenpairs", 10)
CASES = {
    "gram": Case("spectral-gram", REPEATS[:20], uneven=True),
    "gram by vertex": Case("spectral-gram", SHUFFLED[:54], (VERTEX,)),
    "complement": Case("spectral-complement", SHUFFLED[:54]),
    "weights": Case("spectral-weights", SHUFFLED[:50], (TRUNCATED,)),
    "uneven weights": Case("spectral-weights", REPEATS, (TRUNCATED,), uneven=True),
    "resolvent": Case("resolvent", REPEATS[:20], (("basis", "resolvent"),), atol=2e-4),
    "precision 1": Case("precision", SHUFFLED[:54], whole=1, atol=1e-7),
    "precision 3": Case("precision", REPEATS, whole=3, uneven=True, atol=1e-6),
    "dense": Case("dense", REPEATS[:20], (VERTEX,), others=("rbf", "white", "linear")),
    "precision by vertex, with all terms": Case(
        "precision", REPEATS, (VERTEX,), 2, True, ("white", "linear", "constant"), 1e-6
    ),
    "complement with all terms": Case(
        "spectral-complement", SHUFFLED[:54], others=("constant", "white", "linear")
    ),
    "kalman": Case("kalman", REPEATS % 4, (VERTEX,), uneven=True, timed=True),
    "kronecker": Case("kronecker", np.tile(SHUFFLED, 2), timed=True),
}
each_case = pytest.mark.parametrize("name", CASES)


def inputs(vertices):
    """The vertex, and two covariates; the second differs between repeated rows."""
    return np.column_stack([vertices, np.sin(vertices), np.cos(range(len(vertices)))])


TEST = inputs(np.array([59, 3, 3, 58, 20, 41]))


def data_of(case):
    noise = np.random.default_rng(1).standard_normal((len(case.seen), 2))
    x = inputs(case.seen)
    if case.timed:
        x[:, 2] = np.arange(len(x)) // (60 if case.solver == "kronecker" else 3) / 7
    return gpx.Dataset(x, np.sin(case.seen[:, None] / 7) + 0.5 * noise)


def stddev_of(case, p):
    return p[3] * np.linspace(0.2, 1, len(case.seen)) if case.uneven else p[3]


def other_kernel(name, variance):
    if name == "constant":
        return gpx.kernels.base.Constant(constant=variance)
    kinds = {"rbf": (gpx.kernels.RBF, [1]), "linear": (gpx.kernels.Linear, [1, 2])}
    kind, columns = kinds.get(name, (gpx.kernels.White, [0]))
    return kind(columns, variance=NonNegativeReal(variance))


def other_matrix(name, variance, x):
    matrices = {
        "rbf": np.exp(-((x[:, 1, None] - x[:, 1]) ** 2) / 2),
        "linear": x[:, 1:] @ x[:, 1:].T,
        "white": x[:, 0, None] == x[:, 0],
        "constant": 1.0,
    }
    return variance * matrices[name]


def model_at(case, p):
    nu = Fixed(case.whole) if case.whole else p[2]
    kernel = GraphKernel(GRAPH, [0], p[0], p[1], nu, **dict(case.kernel))
    if case.timed:
        kernel *= gpx.kernels.Matern12([2], p[5])
    for name in case.others:
        kernel += other_kernel(name, p[5])
    solver = "precision" if case.whole else "auto"
    prior = GraphPrior(kernel, gpx.mean_functions.Constant(p[4]), JITTER, solver)
    return prior * gpx.likelihoods.Gaussian(NonNegativeReal(stddev_of(case, p)))


def prior_covariance(case, p, x):
    options, nu = dict(case.kernel), case.whole or p[2]
    kept = slice(options.get("num_eigenpairs"))
    weights = (1 + VALUES[kept] * p[0] ** 2 / (2 * nu)) ** -nu
    matrix = (VECTORS[:, kept] * weights) @ VECTORS[:, kept].T
    scale = matrix.diagonal() if "normalise" in options else matrix.diagonal().mean()
    scale = np.broadcast_to(scale, 60) ** -0.5
    vertices = x[:, 0].astype(int)
    matrix = (p[1] * scale[:, None] * matrix * scale)[np.ix_(vertices, vertices)]
    if case.timed:
        matrix *= np.exp(-np.abs(x[:, 2, None] - x[:, 2]) / p[5])
    return matrix + sum(other_matrix(name, p[5], x) for name in case.others)


def by_formula(case, p):
    data, n = data_of(case), len(case.seen)
    prior = prior_covariance(case, p, np.vstack([data.X, TEST]))
    noisy = prior[:n, :n] + np.eye(n) * (stddev_of(case, p) ** 2 + JITTER)
    inverse, residual = np.linalg.inv(noisy), np.asarray(data.y) - p[4]
    alpha, gain = inverse @ residual, prior[n:, :n] @ inverse
    covariance = prior[n:, n:] - gain @ prior[:n, n:] + JITTER * np.eye(len(TEST))
    (sign, size), own = np.linalg.slogdet(2 * np.pi * noisy), inverse.diagonal()
    return {
        "evidence": -np.sum(residual * alpha) / 2 - size - np.log(sign),
        "loo": (np.log(own / (2 * np.pi)) - alpha.T**2 / own).ravel() / 2,
        "mean": (p[4] + gain @ residual).T.ravel(),
        "variance": np.tile(covariance.diagonal(), 2),
        "covariance": np.kron(np.eye(2), covariance),
    }


def results(posterior, x=TEST):
    marginal = posterior(x, covariance="diagonal")
    return {
        "evidence": posterior.log_marginal_likelihood,
        "loo": posterior.loo(),
        "mean": marginal.mean,
        "variance": marginal.variance,
        "covariance": posterior(x).covariance(),
    }


def by_solver(case, p):
    return results(model_at(case, p).condition(data_of(case)))


def evidence_at(case, p):
    return model_at(case, p).condition(data_of(case)).log_marginal_likelihood


def totals(values, xp):
    """The evidence, and one number that depends on all the rest."""
    others = (xp.sin(v).sum() for k, v in values.items() if k != "evidence")
    return xp.array([values["evidence"], sum(others)])


def slopes_by_formula(case, p):
    """By complex steps, which are exact to round-off."""
    moved = [totals(by_formula(case, p + 1e-20j * e), np) for e in np.eye(len(p))]
    return np.imag(moved).T / 1e-20


def expected(name):
    return by_formula(CASES[name], POINT)


@functools.cache
def posterior_of(name):
    return model_at(CASES[name], POINT).condition(data_of(CASES[name]))


def assert_agrees(actual, wanted, atol):
    """To ``atol`` times the size of each array, or of 1 if that is larger."""
    pairs = zip(*map(jax.tree.leaves, (actual, wanted)), strict=True)
    for ours, theirs in pairs:
        assert_close(ours, theirs, atol * max(np.abs(theirs).max(), 1))


@each_case
def test_eager_values(name):
    assert posterior_of(name).solver == CASES[name].solver
    assert_agrees(results(posterior_of(name)), expected(name), CASES[name].atol)


@each_case
def test_values_and_derivatives_under_jit_and_vmap(name):
    def summed(p):
        values = by_solver(case, p)
        return totals(values, jnp), values

    case = CASES[name]
    found = jax.jit(jax.vmap(jax.jacrev(summed, has_aux=True)))(POINTS)
    wanted = [(slopes_by_formula(case, p), by_formula(case, p)) for p in POINTS]
    assert_agrees(found, jax.tree.map(lambda *x: np.stack(x), *wanted), 10 * case.atol)


@pytest.mark.parametrize(
    "name", ["complement", "resolvent", "precision by vertex, with all terms", "kalman"]
)
def test_the_evidence_has_a_second_derivative(name):
    case, step = CASES[name], np.linspace(-1, 1, 6)
    slope = jax.grad(functools.partial(evidence_at, case))
    ours = jax.jit(lambda p: jax.jvp(slope, (p,), (step,))[1])(POINT)
    ahead, behind = (slopes_by_formula(case, POINT + h * step) for h in (1e-5, -1e-5))
    wanted = (ahead - behind)[0] / 2e-5
    assert_agrees(ours, wanted, 10 * case.atol + 1e-6)


@each_case
def test_a_traced_posterior_and_traced_rows_change_nothing(name):
    posterior = posterior_of(name)
    compiled = jax.jit(lambda p, x: (results(p, x), results(posterior, x)))
    assert_agrees(compiled(posterior, TEST), [results(posterior)] * 2, 1e-9)


@pytest.mark.parametrize("name", ["gram", "dense", "weights"])
def test_tracing_one_parameter_changes_nothing(name):
    def run(moved):
        points = [[*POINT[:k], x, *POINT[k + 1 :]] for k, x in moved.items()]
        models = [fixed_apart_from_tracers(CASES[name], p) for p in points]
        return [model.condition(data_of(CASES[name])).loo() for model in models]

    found = jax.jit(run)({k: POINT[k] for k in (1, 3, 5)})
    assert_agrees(found, [expected(name)["loo"]] * 3, 1e-8)


def fixed_apart_from_tracers(case, p):
    with jax.ensure_compile_time_eval():
        return model_at(case, p)


@pytest.mark.parametrize(
    "name",
    [
        "gram by vertex",
        "complement with all terms",
        "weights",
        "resolvent",
        "precision 3",
        "dense",
        "kalman",
    ],
)
def test_the_path_of_an_accelerator_gives_the_same(name, monkeypatch):
    wanted, case = results(posterior_of(name)), CASES[name]
    step = 1e-5 * np.linspace(-1, 1, 6)
    change = (evidence_at(case, POINT + step) - evidence_at(case, POINT - step)) / 2
    monkeypatch.setattr(dense, "on_cpu", lambda: False)
    slopes = jax.grad(functools.partial(evidence_at, case))
    found, slopes = jax.jit(lambda p: (by_solver(case, p), slopes(p)))(POINT)
    assert_agrees(found, wanted, 1e-8)
    assert_close(slopes @ step, change, 0, rtol=1e-4)


@each_case
def test_predictions_in_chunks(name, monkeypatch):
    monkeypatch.setattr(base, "_CHUNK", 70)
    posterior = model_at(CASES[name], POINT).condition(data_of(CASES[name]))

    def variance(x):
        return posterior(x, covariance="diagonal").variance

    for run in variance, jax.jit(variance):
        assert_agrees(run(TEST), expected(name)["variance"], CASES[name].atol)


@pytest.mark.parametrize("name", [name for name in CASES if name != "dense"])
def test_samples_have_the_exact_moments(name):
    case, posterior, key = CASES[name], posterior_of(name), jax.random.key(1)
    wanted = expected(name)
    count = 400 if case.timed else 10_000
    samples = posterior.sample_approx(count, key)(TEST)
    assert_moments(samples, wanted["mean"], wanted["covariance"])
    samples = posterior.prior.sample_approx(count, key)(TEST)
    assert_moments(samples, POINT[4], prior_covariance(case, POINT, TEST))

    def few(p, key, x):
        return model_at(case, p).sample_approx(2, data_of(case), key)(x)

    assert_close(jax.jit(few)(POINT, key, TEST), few(POINT, key, TEST), 1e-7)


def test_after_clear_cache_and_from_two_threads():
    before = {name: results(posterior_of(name)) for name in CASES}
    settings = threadpoolctl.threadpool_info()
    clear_cache()
    with ThreadPoolExecutor(2) as pool:
        twice = [CASES[name] for name in CASES for _ in range(2)]
        again = list(pool.map(lambda case: by_solver(case, POINT), twice))
    for k, name in enumerate(CASES):
        after = results(posterior_of(name)), *again[2 * k : 2 * k + 2]
        assert_agrees(after, [before[name]] * 3, 1e-9)
    assert threadpoolctl.threadpool_info() == settings


LOADER = """
import pickle, sys, jax, numpy as np
jax.config.update("jax_enable_x64", True)
key = jax.random.key(0)
found = [
    (p(x).mean, p(x).variance, p.loo(), s and p.sample_approx(1, key)(x))
    for p, x, s in pickle.load(sys.stdin.buffer)
]
sys.stdout.buffer.write(pickle.dumps(jax.tree.map(np.asarray, found)))
"""


def test_pickled_into_a_process_with_other_threads():
    # A square grid's eigenvalues repeat, so its eigenvectors follow the round-off.
    seen = np.random.default_rng(0).permutation(400)[:380, None].astype(float)
    prior = GraphPrior(
        GraphKernel(grid(20), lengthscale=4.0), gpx.mean_functions.Zero()
    )
    noise = gpx.likelihoods.Gaussian(paramax.non_trainable(NonNegativeReal(0.1)))
    square = (prior * noise).condition(gpx.Dataset(seen, np.sin(seen / 30)))
    stored = [(posterior_of(name), TEST, name != "dense") for name in CASES]
    stored.append((square, np.arange(0.0, 400, 7)[:, None], True))
    done = subprocess.run(
        [sys.executable, "-c", LOADER],
        input=pickle.dumps(stored),
        stdout=subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "2"},
        check=True,
    )
    key = jax.random.key(0)
    here = [
        (p(x).mean, p(x).variance, p.loo(), s and p.sample_approx(1, key)(x))
        for p, x, s in stored
    ]
    assert_agrees(pickle.loads(done.stdout), here, 1e-7)
