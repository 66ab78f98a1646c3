"""Likelihoods other than Gaussian, against NUTS, quadrature and the Gaussian case."""

import functools

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as distributions
import pytest
from gpjax.likelihoods import AbstractLikelihood, Bernoulli, Poisson, StudentT
from gpjax.mean_functions import Constant
from gpjax.parameters import PositiveReal, val
from helpers import (
    assert_close,
    assert_moments,
    assert_same_posterior,
    column,
    dense_kernel,
    grid,
    matern,
    model_of,
    value_and_gradient,
)
from scipy import stats
from scipy.special import expit

from gpjax_graph import (
    Binomial,
    Fixed,
    GraphKernel,
    GraphPrior,
    NegativeBinomial,
    Offset,
    condition,
    fit,
)
from gpjax_graph.inference import propagation

GRAPH, RNG = grid(4), np.random.default_rng(0)
PRIOR = dense_kernel(GRAPH, matern(2, 2), 1.5)
F = 0.3 + np.linalg.cholesky(PRIOR) @ RNG.standard_normal(16)
TRIALS, X = RNG.integers(1, 9, 16), column(range(16))


class Gamma(AbstractLikelihood):
    shape: PositiveReal

    def __init__(self, shape):
        super().__init__()
        self.shape = PositiveReal(shape)

    def link_function(self, f):
        return distributions.Gamma(val(self.shape), val(self.shape) * jnp.exp(-f))

    predict = link_function


class Normal(Gamma):
    def link_function(self, f):
        return distributions.Normal(f, val(self.shape))


CASES = {
    "poisson": (Poisson(), RNG.poisson(np.exp(F))),
    "bernoulli": (Bernoulli(), F + RNG.standard_normal(16) > 0),
    "binomial": (Binomial(TRIALS), RNG.binomial(TRIALS, expit(F))),
    "negative": (NegativeBinomial(0.5), RNG.poisson(np.exp(F) * RNG.gamma(2, 0.5, 16))),
    "gamma": (Gamma(2.0), np.exp(F) * RNG.gamma(2, 0.5, 16)),
    "student": (StudentT(4.0, 0.4), F + 0.4 * RNG.standard_t(4, 16)),
}
LOG_CONCAVE = list(CASES)[:-1]


def case(name, solver="auto"):
    kernel = GraphKernel(GRAPH, None, 2.0, 1.5, Fixed(2))
    prior = GraphPrior(kernel, Constant(0.3), 0.0, solver)
    return prior * CASES[name][0], gpx.Dataset(X, column(CASES[name][1]))


@functools.cache
def nuts():
    """The independent latent values of every log-concave case, in one run."""

    def model():
        white = numpyro.sample("white", distributions.Normal().expand([5, 16]))
        f = numpyro.deterministic("f", 0.3 + white @ np.linalg.cholesky(PRIOR).T)
        for name, row in zip(LOG_CONCAVE, f, strict=True):
            likelihood, y = CASES[name]
            numpyro.factor(
                name, likelihood.link_function(row[:, None]).log_prob(column(y)).sum()
            )

    options = {"num_warmup": 500, "num_samples": 60_000, "progress_bar": False}
    sampler = numpyro.infer.MCMC(numpyro.infer.NUTS(model, dense_mass=False), **options)
    sampler.run(jax.random.key(0))
    return np.asarray(sampler.get_samples()["f"])


def test_means_and_deviations_agree_with_nuts():
    for name, draws in zip(LOG_CONCAVE, nuts().swapaxes(0, 1), strict=True):
        ours = condition(*case(name))(X, covariance="diagonal")
        assert_close(ours.mean / draws.std(0), draws.mean(0) / draws.std(0), 0.03)
        assert_close(ours.stddev(), draws.std(0), 0, rtol=0.02)


@pytest.mark.parametrize("name", LOG_CONCAVE)
def test_one_row_is_exact(name):
    likelihood = Binomial(8) if name == "binomial" else CASES[name][0]
    y = CASES[name][1][3]
    model, f = case(name)[0].prior * likelihood, np.linspace(-15, 15, 6001)
    density = np.exp(likelihood.link_function(jnp.asarray(f)).log_prob(1.0 * y))
    density = density * stats.norm.pdf(f, 0.3, PRIOR[3, 3] ** 0.5) * (f[1] - f[0])
    posterior = condition(model, gpx.Dataset(X[3:4], column([y])))
    mean = density @ f / density.sum()
    assert_close(posterior.log_marginal_likelihood, np.log(density.sum()), 1e-6)
    assert_close(posterior.loo(), [np.log(density.sum())], 1e-6)
    assert_close(posterior(X[3:4]).mean, [mean], 1e-5)
    assert_close(
        posterior(X[3:4]).variance, [density @ (f - mean) ** 2 / density.sum()], 1e-4
    )


@pytest.mark.parametrize("likelihood", [Normal(0.4), StudentT(1e7, 0.4)])
def test_gaussian_limits_are_exact(likelihood):
    kernel = GraphKernel(GRAPH, [0], smoothness=Fixed(1)) + gpx.kernels.Linear([1])
    kernel += gpx.kernels.White([0], 0.1)
    x = np.c_[np.arange(20) * 7 % 16, np.sin(np.arange(20) ** 2)]
    data = gpx.Dataset(x, column(np.sin(range(20))))
    exact = model_of(kernel, GraphPrior, jitter=0.0)
    posterior = condition(exact.prior * likelihood, data)
    assert_same_posterior(posterior, condition(exact, data), x, 1e-5)
    assert_close(
        posterior.coefficients.mean, exact.condition(data).coefficients.mean, 1e-5
    )
    samples = posterior.sample_approx(5000, jax.random.key(0))(x[:5])
    assert_moments(samples, posterior(x[:5]).mean, posterior(x[:5]).covariance())


@pytest.mark.parametrize("variance", [1e-4, 0.1, 1.0, 1e3])
@pytest.mark.parametrize("y", [0.0, 0.5, 300.0])
def test_student_evidence_of_one_row_is_nearly_exact(variance, y):
    prior = GraphPrior(gpx.kernels.RBF(variance=variance), Constant(0.0), 0.0)
    posterior = condition(prior * StudentT(4.0, 0.4), gpx.Dataset(X[:1], column([y])))
    f = np.linspace(-12, 12, 200_001) * variance**0.5
    both = stats.t.pdf(y, 4, f, 0.4) * stats.norm.pdf(f, 0, variance**0.5)
    assert_close(posterior.log_marginal_likelihood, np.log(np.trapezoid(both, f)), 0.15)


def test_student_leave_one_out_integrates_its_cavity():
    model, data = case("student")
    posterior = condition(model, gpx.Dataset(X, data.y.at[5].set(300.0)))
    (mean, variance), f = posterior.sweep.cavity, np.linspace(-15, 15, 6001)[:, None]
    both = stats.t.pdf(posterior.train_data.y.T, 4, f, 0.4) * stats.norm.pdf(
        f, mean, variance**0.5
    )
    assert_close(posterior.loo(), np.log(both.sum(axis=0) * 0.005), 1e-5)
    assert np.abs(posterior(X).mean - F).max() < 1.5


@pytest.mark.parametrize(
    ("name", "solver"),
    [("negative", "precision"), ("gamma", "auto"), ("student", "auto")],
)
def test_compiled_gradient_equals_differences(name, solver):
    model, data = case(name, solver)

    def evidence(model, data):
        return condition(model, data).log_marginal_likelihood

    value, *slopes = value_and_gradient(evidence, model, data)
    flat, unravel = jax.flatten_util.ravel_pytree(model)
    changes = [
        evidence(unravel(flat + h), data) - evidence(unravel(flat - h), data)
        for h in 1e-3 * np.eye(len(flat))
    ]
    assert_close(value, evidence(case(name, "spectral")[0], data), 1e-7)
    assert_close(slopes, np.array(changes) / 2e-3, 2e-4)


def test_gpjax_and_numpyro_can_use_the_evidence():
    model, data = case("poisson")
    options = {"model": model, "train_data": data, "verbose": False}
    _, losses = gpx.fit_scipy(
        objective=lambda m, d: -condition(m, d).log_marginal_likelihood, **options
    )
    assert_close(-losses[-1], fit(model, data).evidence, 0.02)

    def level():
        constant = numpyro.sample("level", distributions.Normal(0, 10))
        prior = GraphPrior(model.prior.kernel, Constant(constant), 0.0)
        evidence = condition(prior * model.likelihood, data).log_marginal_likelihood
        numpyro.factor("counts", evidence)

    def density(x):
        return numpyro.infer.util.log_density(level, (), {}, {"level": x})[0]

    slope = (density(0.301) - density(0.299)) / 0.002
    assert_close(jax.jit(jax.grad(density))(0.3), slope, 1e-3)


def test_other_derivatives_are_refused():
    model, data = case("poisson")

    def posterior(level):
        return condition(
            eqx.tree_at(lambda m: m.prior.mean_function.constant, model, level), data
        )

    for function in (
        jax.grad(lambda level: posterior(level)(X).mean.sum()),
        jax.hessian(lambda level: posterior(level).log_marginal_likelihood),
    ):
        with pytest.raises(NotImplementedError, match="only a first one"):
            jax.eval_shape(function, 0.3)


@pytest.mark.parametrize("name", ["poisson", "negative", "student", "gamma"])
def test_fit_recovers_the_parameters(name):
    graph, rng = grid(40), np.random.default_rng(1)
    truth = GraphPrior(GraphKernel(graph, None, 8.0, 0.5, Fixed(2)), Constant(-6.0))
    f = np.asarray(truth.sample_approx(1, jax.random.key(0))(column(range(1600))))[:, 0]
    x = np.c_[range(1600), rng.uniform(6, 9, 1600)]
    rate = np.exp(f + x[:, 1])
    likelihood, y, expected = {
        "poisson": (Poisson(), rng.poisson(rate), {}),
        "negative": (
            NegativeBinomial(),
            rng.poisson(rate * rng.gamma(5, 0.2, 1600)),
            {"dispersion": 0.2},
        ),
        "student": (
            StudentT(),
            np.log(rate) + 0.3 * rng.standard_t(3, 1600),
            {"scale": 0.3},
        ),
        "gamma": (Gamma(1.0), rate * rng.gamma(5, 0.2, 1600), {"shape": 5}),
    }[name]
    prior = GraphPrior(
        GraphKernel(graph, [0], smoothness=Fixed(2)), Offset(1) + Constant()
    )
    data = gpx.Dataset(x, column(y))
    result = fit(prior * likelihood, data)
    assert result.converged and result.posterior.solver == "precision"
    for key, value in (
        {"lengthscale": 8, "variance": 0.5, "constant": -6} | expected
    ).items():
        low, high = result.intervals[key]
        # Student's evidence is a bound, which prefers lighter tails and a wider scale.
        slack = 0.25 * value if key == "scale" else (high - low) / 3
        assert low - slack < value < high + slack
    again = condition(result.model, data)
    assert_close(again.log_marginal_likelihood, result.evidence, 1e-5)
    assert_close(again(x[:9]).mean, result.posterior(x[:9]).mean, 1e-4)


def test_sites_that_do_not_converge_are_reported(monkeypatch):
    monkeypatch.setattr(propagation, "MOST_SWEEPS", 1)
    with pytest.warns(RuntimeWarning, match="sites of rows 0, 1, .* did not converge"):
        assert len(condition(*case("poisson")).unconverged) == 16
    assert not fit(*case("poisson"), max_evaluations=3).converged


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (Poisson(), [1, -1], "negative at rows 1"),
        (NegativeBinomial(), [0.5, 1], "fractional at rows 0"),
        (Bernoulli(), [2, 1], "neither 0 nor 1 at rows 0"),
        (Binomial([3, 1]), [2, 2], "above its trials at rows 1"),
        (Binomial([3, 1, 1]), [2, 1], "3 trials for 2 rows"),
    ],
)
def test_impossible_outcomes(likelihood, y, message):
    prior = GraphPrior(GraphKernel(nx.path_graph(2)), Constant())
    with pytest.raises(ValueError, match=message):
        condition(prior * likelihood, gpx.Dataset(X[:2], column(y)))
