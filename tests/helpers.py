"""Graphs, data and dense reference computations for the tests."""

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import paramax
from gpjax.parameters import PositiveReal

from gpjax_graph import Graph

BARBELL = nx.laplacian_matrix(nx.barbell_graph(20, 0)).toarray().astype(float)
# Errors under jit surface as JAX's or Equinox's runtime errors, or as ValueError.
RUNTIME = (ValueError, RuntimeError)


def column(values):
    return jnp.asarray(np.asarray(values, dtype=float).reshape(-1, 1))


def frozen(value):
    return paramax.non_trainable(PositiveReal(float(value)))


def random_graph(size, seed=0):
    """Weighted, with a large component, a pair and an isolated vertex."""
    rng = np.random.default_rng(seed)
    main = size - 3
    source = np.r_[np.arange(1, main), rng.integers(main, size=size // 2), main]
    target = np.r_[rng.integers(np.arange(1, main)), rng.integers(main, size=size // 2)]
    ends = np.sort([source, np.r_[target, main + 1]], axis=0)
    return Graph.from_edges(*ends, rng.uniform(0.3, 2, len(source)), range(size))


def grid(rows, columns=None):
    ids = np.arange(rows * (columns or rows)).reshape(rows, -1)
    source = np.r_[ids[:, :-1].ravel(), ids[:-1].ravel()]
    return Graph.from_edges(source, np.r_[ids[:, 1:].ravel(), ids[1:].ravel()])


def dense_kernel(laplacian, filter, variance=1.0, normalise="mean", count=None):
    """The definition, with NumPy."""
    laplacian = laplacian.laplacian() if isinstance(laplacian, Graph) else laplacian
    dense = laplacian.toarray() if hasattr(laplacian, "toarray") else laplacian
    values, vectors = np.linalg.eigh(np.asarray(dense, dtype=float))
    values, vectors = np.where(values < 1e-11, 0, values)[:count], vectors[:, :count]
    matrix = (vectors * filter(values)) @ vectors.T
    diagonal = np.diag(matrix)
    if normalise == "vertex":
        return variance * matrix / np.sqrt(np.outer(diagonal, diagonal))
    return variance * matrix / diagonal.mean()


def dense_posterior(prior, seen, residual, noise):
    """Means, covariance and evidence, by the textbook formulas."""
    noisy = prior[np.ix_(seen, seen)] + np.diag(np.broadcast_to(noise, len(seen)))
    gain = np.linalg.solve(noisy, prior[seen]).T
    misfit = np.sum(residual * np.linalg.solve(noisy, residual))
    logdet = np.linalg.slogdet(2 * np.pi * noisy)[1]
    evidence = -0.5 * (misfit + residual.shape[1] * logdet)
    return gain @ residual, prior - gain @ prior[seen], evidence


def matern(lengthscale, smoothness):
    return lambda x: np.exp(-smoothness * np.log1p(x * lengthscale**2 / 2 / smoothness))


def dataset(vertices, columns=1, seed=0):
    y = np.random.default_rng(seed).standard_normal((len(vertices), columns))
    return gpx.Dataset(column(vertices), jnp.asarray(y + np.sin(column(vertices) / 7)))


def model_of(kernel, prior=gpx.Prior, noise=0.4, mean=None, **options):
    mean = gpx.mean_functions.Constant(0.3) if mean is None else mean
    likelihood = gpx.likelihoods.Gaussian(obs_stddev=noise)
    return prior(kernel=kernel, mean_function=mean, **options) * likelihood


def negative_mll(model, data):
    return -gpx.objectives.conjugate_mll(model, data)


def negative_loocv(model, data):
    return -gpx.objectives.conjugate_loocv(model, data)


def without_knee(tree):
    """The one leaf that a model on GraphPrior has beyond GPJax's."""
    pairs = jax.tree.leaves_with_path(tree)
    return [x for path, x in pairs if "knee" not in jax.tree_util.keystr(path)]


def value_and_gradient(objective, model, data):
    """As one vector, compiled with the data concrete, as the fitters do."""
    step = eqx.filter_value_and_grad(lambda model: objective(model, data))
    return np.hstack([np.ravel(x) for x in without_knee(eqx.filter_jit(step)(model))])


def gram(kernel, x):
    return np.asarray(kernel.gram(x).as_matrix())


def assert_close(actual, expected, atol=1e-9, *, rtol=0.0):
    """Absolute unless ``rtol`` is given: the two are separate claims."""
    assert np.shape(actual) == np.shape(expected)
    assert np.isfinite(np.asarray(expected)).all()
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def answers(posterior, x):
    joint = posterior(x)
    evidence, loo = posterior.log_marginal_likelihood, posterior.loo()
    return evidence, loo, joint.mean, joint.covariance()


def assert_answers(ours, wanted, x, tolerance):
    (evidence, loo, mean, covariance), found = map(np.asarray, wanted), answers(ours, x)
    marginal, spread = ours(x, covariance="diagonal"), max(covariance.max(), 1)
    # Log densities grow without bound as the noise falls, so they compare by ratio.
    assert_close(found[0], evidence, 0, rtol=tolerance)
    assert_close(found[1], loo, tolerance * np.abs(loo).max())
    assert_close([found[2], marginal.mean], [mean, mean], tolerance)
    assert_close(found[3], covariance, tolerance * spread)
    assert_close(marginal.variance, covariance.diagonal(), tolerance * spread)


def assert_same_posterior(ours, theirs, x, tolerance):
    assert_answers(ours, answers(theirs, x), x, tolerance)


def assert_same_as_gpjax(ours, plain, data, x, tolerance, gradients):
    """For two models. GPJax is compiled whole, not one operation at a time."""
    wanted = eqx.filter_jit(lambda model: answers(model.condition(data), x))(plain)
    assert_answers(ours.condition(data), wanted, x, tolerance)
    slopes = (value_and_gradient(negative_mll, m, data) for m in (ours, plain))
    assert_close(*slopes, gradients)


def assert_moments(samples, mean, covariance):
    """Within five standard errors."""
    samples, covariance = np.asarray(samples), np.asarray(covariance)
    std, error = np.sqrt(np.diag(covariance)), 5 / np.sqrt(samples.shape[1])
    assert np.abs((samples.mean(axis=1) - mean) / std).max() < error
    scaled = (np.cov(samples) - covariance) / np.outer(std, std)
    assert np.abs(scaled).max() < 1.5 * error
