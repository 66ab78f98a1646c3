"""gpjax_graph.fit against a dense evidence that SciPy maximises."""

import _thread
import signal

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from gpjax.mean_functions import Constant
from gpjax.parameters import PositiveReal, SigmoidBounded, val
from helpers import (
    assert_close,
    column,
    dense_kernel,
    frozen,
    grid,
    matern,
    model_of,
    negative_mll,
    value_and_gradient,
)
from scipy.optimize import minimize

from gpjax_graph import (
    DiffusionKernel,
    Fixed,
    GraphKernel,
    GraphPrior,
    RandomWalkKernel,
    SpectralKernel,
    fit,
)
from gpjax_graph.inference.evidence import Problem

GRAPH, RNG = grid(12), np.random.default_rng(0)
VALUES, VECTORS = np.linalg.eigh(GRAPH.laplacian().toarray())
VALUES[0] = 0
FIELD = np.linalg.cholesky(dense_kernel(GRAPH, matern(4, 2))) @ RNG.standard_normal(144)
NOISE, SEEN = RNG.standard_normal(144), RNG.permutation(144)[:110]
Y = FIELD + 0.3 * NOISE
DATA = gpx.Dataset(column(SEEN), column(Y[SEEN]))


def default(kernel, **options):
    return model_of(kernel, GraphPrior, 1.0, Constant(), **options)


def dense_optimum(y, smoothness):
    rows, ones = VECTORS[SEEN], np.ones(len(y))

    def loss(logs):
        weights = matern(np.exp(logs[0]), smoothness)(VALUES)
        gram = (rows * weights * np.exp(logs[1]) / weights.mean()) @ rows.T
        gram += (np.exp(logs[2]) + 1e-6) * np.eye(len(y))
        pull = np.linalg.solve(gram, ones)
        residual = y - pull @ y / pull.sum()
        logdet = np.linalg.slogdet(2 * np.pi * gram)[1]
        return (residual @ np.linalg.solve(gram, residual) + logdet) / 2

    level = np.log(y.var())
    bounds = [(-5, 8), (level - 15, level + 8), (level - 15, level + 2)]
    starts = [1, level, level - 3], [2.5, level - 2, level]
    return -min(minimize(loss, start, bounds=bounds).fun for start in starts)


@pytest.mark.parametrize("solver", ["spectral", "precision"])
@pytest.mark.parametrize(
    ("y", "weight"),
    [
        (1e-3 * Y, 1.0),
        (1e4 * Y, 1e-6),
        (Y + 1e3, 1e6),
        (FIELD, 1.0),
        (NOISE, 1.0),
        (np.arange(144) // 12 + NOISE, 1.0),
    ],
    ids=["small", "large", "offset", "no noise", "only noise", "trend"],
)
def test_defaults_reach_the_optimum(y, weight, solver):
    kernel = GraphKernel(weight * GRAPH.laplacian(), smoothness=Fixed(2))
    data = gpx.Dataset(DATA.X, column(y[SEEN]))
    result = fit(default(kernel, solver=solver), data)
    assert result.converged and result.evaluations < 100
    assert result.evidence > dense_optimum(y[SEEN], 2) - 0.05
    for posterior in result.posterior, result.model.condition(data):
        assert_close(posterior.log_marginal_likelihood, result.evidence, 1e-6)


class Cubed(paramax.AbstractUnwrappable):
    root: jax.Array

    def unwrap(self):
        return self.root**3


class Rational(eqx.Module):
    coefficients: PositiveReal

    def __call__(self, x):
        return 1 / (1 + jnp.stack([x, x**2], axis=1) @ self.coefficients)


class Slope(gpx.mean_functions.AbstractMeanFunction):
    slope: jax.Array

    def __call__(self, x):
        return self.slope * x


MODELS = {
    "by vertex": lambda: default(GraphKernel(GRAPH, normalise="vertex")),
    "truncated": lambda: default(DiffusionKernel(GRAPH, num_eigenpairs=30)),
    "resolvents": lambda: default(GraphKernel(GRAPH, basis="resolvent")),
    "walk": lambda: default(RandomWalkKernel(GRAPH, p=4)),
    "own filter": lambda: default(
        SpectralKernel(GRAPH, Rational(PositiveReal(jnp.ones(2))))
    ),
    "own wrapper": lambda: default(DiffusionKernel(GRAPH, None, Cubed(jnp.array(1.2)))),
    "own mean": lambda: model_of(
        DiffusionKernel(GRAPH), GraphPrior, mean=Slope(jnp.array(0.0))
    ),
    "sum": lambda: default(DiffusionKernel(GRAPH) + gpx.kernels.Matern12()),
    "unwrapped": lambda: paramax.unwrap(default(GraphKernel(GRAPH))),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_model_ends_where_jax_finds_no_slope(name):
    result = fit(MODELS[name](), DATA)
    loss, *slopes = value_and_gradient(negative_mll, result.model, DATA)
    assert result.converged and np.abs(slopes).max() < (5 if "mean" in name else 0.5)
    assert_close(-loss, result.evidence, 1e-6)
    assert result.evidence > -negative_mll(MODELS[name](), DATA) + 10


def test_a_multi_output_model():
    mixing = gpx.parameters.CoregionalizationMatrix(2, 1, jax.random.key(0))
    kernel = gpx.kernels.ICMKernel(DiffusionKernel(GRAPH), mixing)
    model = GraphPrior(kernel, Constant()) * gpx.likelihoods.MultiOutputGaussian(2)
    data = gpx.Dataset(DATA.X[:40], np.c_[Y, 0.3 * NOISE[::-1] - FIELD][SEEN[:40]])
    result = fit(model, data)
    assert_close(result.posterior.log_marginal_likelihood, result.evidence, 1e-6)
    assert (
        result.converged
        and result.model.prior.kernel.coregionalization_matrix.B[0, 1] < 0
    )


def test_frozen_and_bounded_parameters_are_honoured():
    lengthscale = SigmoidBounded(0.7, low=0.5, high=1.5)
    kernel = GraphKernel(GRAPH, None, lengthscale, frozen(0.8), frozen(1.7))
    result = fit(default(kernel), DATA)
    fitted = result.model.prior.kernel
    assert eqx.tree_equal(fitted.variance, kernel.variance)
    assert type(fitted.lengthscale) is SigmoidBounded
    assert_close(val(fitted.lengthscale), 1.5)
    assert list(result.intervals) == ["lengthscale", "constant", "obs_stddev"]
    assert_close(result.intervals["lengthscale"][1], 1.5)
    assert "at its upper bound" in str(result)
    still = fit(paramax.non_trainable(result.model), DATA)
    assert still.intervals == {} and abs(still.evidence - result.evidence) < 1e-9


def test_intervals_cover_the_truth():
    root = VECTORS * matern(4, 2)(VALUES) ** 0.5
    rng = np.random.default_rng(1)
    covered = []
    root /= np.sqrt(matern(4, 2)(VALUES).mean())
    truth = {"lengthscale": 4, "variance": 1, "obs_stddev": 0.5}
    model = model_of(
        GraphKernel(GRAPH, smoothness=Fixed(2)),
        GraphPrior,
        1.0,
        gpx.mean_functions.Zero(),
    )
    for _ in range(25):
        y = root @ rng.standard_normal((144, 8)) + 0.5 * rng.standard_normal((144, 8))
        intervals = fit(model, gpx.Dataset(column(range(144)), y)).intervals
        covered += [low < truth[k] < high for k, (low, high) in intervals.items()]
        assert intervals["lengthscale"][1] < 2 * intervals["lengthscale"][0]
    assert 0.88 <= np.mean(covered) < 1


@pytest.mark.parametrize(
    ("y", "smoothness", "name", "limit"),
    [
        (FIELD, Fixed(1), "obs_stddev", "→ 0: no noise"),
        (VECTORS[:, :9].sum(axis=1) + 0.01 * NOISE, 1.0, "smoothness", "→ ∞: the diff"),
        (1 + VECTORS[:, -1], Fixed(2), "lengthscale", "→ ∞"),
    ],
)
def test_an_optimum_at_a_limit_is_named_and_usable(y, smoothness, name, limit):
    kernel, zero = GraphKernel(GRAPH, smoothness=smoothness), gpx.mean_functions.Zero()
    result = fit(
        model_of(kernel, GraphPrior, 1.0, zero), gpx.Dataset(DATA.X, column(y[SEEN]))
    )
    (line,) = (line for line in str(result).splitlines() if line.startswith(name))
    assert result.converged and limit in line
    assert result.intervals[name][0] == 0 or result.intervals[name][1] == np.inf
    prediction = result.posterior(column(range(144)), covariance="diagonal")
    assert np.std(prediction.mean - y) < 0.25 and (prediction.variance > 0).all()


def test_without_64_bit_mode_the_model_stays_single():
    expected = fit(default(GraphKernel(GRAPH)), DATA).evidence
    with jax.enable_x64(False), pytest.warns(UserWarning, match="float64"):
        result = fit(
            default(GraphKernel(GRAPH)), gpx.Dataset(SEEN[:, None], Y[SEEN, None])
        )
        assert {leaf.dtype.name for leaf in jax.tree.leaves(result.model)} == {
            "float32"
        }
    assert_close(result.evidence, expected, 1e-3)


def test_an_interrupt_stays_an_interrupt(monkeypatch, request):
    # A background job inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    solve = Problem.solve
    monkeypatch.setattr(
        Problem, "solve", lambda p: _thread.interrupt_main() or solve(p)
    )
    with pytest.raises(KeyboardInterrupt):
        fit(default(GraphKernel(GRAPH)), DATA)


def test_errors_and_an_exhausted_budget():
    model = default(GraphKernel(GRAPH))
    with pytest.raises(TypeError, match="built on GraphPrior"):
        fit(model_of(GraphKernel(GRAPH)), DATA)
    with pytest.raises(TypeError, match=r"must be a gpx\.Dataset"):
        fit(model, (DATA.X, DATA.y))
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda model: fit(model, DATA))(model)
    result = fit(model, DATA, max_evaluations=2)
    assert result.evaluations == 2 and "NOT converged" in str(result)
