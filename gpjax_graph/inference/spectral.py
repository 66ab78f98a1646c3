"""Posteriors that work with the eigenpairs.

The process is f = scales · U β with β ~ N(0, diag(weights)). Three methods give the
same answer at different costs: with n observations, m eigenpairs and k unobserved
vertices, a step costs n³ (Gram), k²m (complement) or nm² (weights).
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gpjax.mean_functions import Constant, Zero
from gpjax.parameters import val
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float, Int

from gpjax_graph.bases.domain import StaticDomain
from gpjax_graph.bases.eigen import eigen_basis, weighted_squares
from gpjax_graph.checks import is_traced
from gpjax_graph.inference.dense import DensePosterior, Factor
from gpjax_graph.inference.posterior import Draws, GraphPosterior, in_chunks
from gpjax_graph.linalg import gaussian, host
from gpjax_graph.linalg.eager import Backend, host_or_jit
from gpjax_graph.linalg.gaussian import log_density, logdet_and_solve
from gpjax_graph.linalg.gram import WeightedGram
from gpjax_graph.typing import Array, Host

_CHUNK = 2**23  # numbers


def _features(kernel: Any, x: Any) -> tuple[Float[Array, "n m"], Float[Array, " n"]]:
    """Rows of the eigenvectors, and the scale of each."""
    basis, vertices = kernel.domain.eigen(), kernel.vertices_of(x)
    weights = None if kernel.normalise == "mean" else kernel.coefficients(basis)
    return basis.rows(vertices), kernel.scales(basis, weights, vertices)


def _weights(kernel: Any) -> Float[Array, " m"]:
    return kernel.coefficients(kernel.domain.eigen())


def _root(weights: Array) -> Array:
    """A square root whose derivative stays finite where a weight underflows."""
    positive = weights > jnp.finfo(weights.dtype).tiny ** 0.5
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, weights, 1)), 0)


def _as_function(kernel: Any, coefficients: Float[Array, "m p samples"]) -> Draws:
    def draws(x: Array) -> Array:
        rows, scales = _features(kernel, x)
        return scales[:, None, None] * jnp.tensordot(rows, coefficients, 1)

    return lambda x: in_chunks(draws, x, _CHUNK // len(coefficients) + 1)


def prior_draws(kernel: Any, count: int, key: Any) -> Draws:
    root = _root(_weights(kernel))[:, None, None]
    return _as_function(kernel, root * jax.random.normal(key, (len(root), 1, count)))


class GramPosterior(DensePosterior):
    """The general method, and the cheapest when few vertices are observed."""

    @property
    def solver(self) -> str:
        return "spectral-gram"

    def _chunk_rows(self) -> int:
        return _CHUNK // max(
            self.train_data.n, len(self.prior.kernel.domain.eigen().values)
        )

    def _evidence(self) -> Float[Array, ""]:
        kernel = self.prior.kernel
        if jax.default_backend() != "cpu" or not isinstance(
            kernel.domain, StaticDomain
        ):
            return super()._evidence()
        basis, vertices = kernel.domain.eigen(), kernel.vertices_of(self.train_data.X)
        weights, noise, residual = (
            kernel.coefficients(basis),
            self._noise,
            self.residual,
        )
        volume = 0.0
        if kernel.normalise == "vertex":
            scales = kernel.scales(basis, weights, vertices)
            noise, residual = noise / scales**2, residual / scales[:, None]
            volume = residual.shape[1] * jnp.sum(jnp.log(scales))
        span = basis.directions(kernel.spectral_filter(), weights)
        return (
            gram_evidence(kernel.domain, vertices, weights, noise, residual, span)
            - volume
        )

    def _draws(self, state: Factor, count: int, key: Any, num_features: Any) -> Draws:
        kernel = self.prior.kernel
        features = _features(kernel, self.train_data.X)
        draws = _matheron(state, *features, _weights(kernel), self._noise, key, count)
        return _as_function(kernel, draws)


def gram_evidence(
    domain: StaticDomain,
    vertices: Int[Array, " n"],
    weights: Float[Array, " m"],
    noise: Float[Array, " n"],
    residual: Float[Array, "n p"],
    span: Float[Array, "k m"],
) -> Float[Array, ""]:
    """The evidence through the host's BLAS; it decomposes only when it is run."""
    # Only what the callbacks need, since a compiled function keeps them alive.
    laplacian, count = domain.laplacian, domain.num_eigenpairs
    latest: list[tuple[Host, WeightedGram]] = []

    @host.remember_last
    def evaluate(*arguments: Host) -> list[Any]:
        *operands, observed = arguments
        if not (latest and np.array_equal(latest[0][0], observed)):
            rows = eigen_basis(laplacian, count).vectors[observed]
            latest[:] = [(observed.copy(), WeightedGram(rows))]
        return gaussian.weighted_log_density(latest[0][1], *operands)

    def reference(
        weights: Array, noise: Array, residual: Array, _: Array, at: Array
    ) -> Array:
        gram = eigen_basis(laplacian, count).entries(weights, at, at)
        return gaussian.dense_log_density(gram, noise, residual)

    arguments = weights, noise, residual
    return gaussian.host_log_density(evaluate, reference, arguments, (span, vertices))


@functools.partial(jax.jit, static_argnums=6)
def _matheron(
    state: Factor,
    rows: Array,
    scales: Array,
    weights: Array,
    noise: Array,
    key: Any,
    count: int,
) -> Array:
    """Prior draws of β, corrected by the data (Matheron's rule)."""
    rows, (n, p) = scales[:, None] * rows, state.alpha.shape
    prior_key, noise_key = jax.random.split(key)
    prior = _root(weights)[:, None] * jax.random.normal(
        prior_key, (len(weights), p * count)
    )
    observed = rows @ prior + jnp.sqrt(noise)[:, None] * jax.random.normal(
        noise_key, (n, p * count)
    )
    alpha = jnp.repeat(state.alpha, count, axis=1) - cho_solve(
        (state.cholesky, True), observed
    )
    return (prior + weights[:, None] * (rows.T @ alpha)).reshape(-1, p, count)


class Coefficients(NamedTuple):
    """β given the data is N(mean, diag(variances) + rootᵀ root)."""

    evidence: Float[Array, ""]
    alpha: Float[Array, "n p"]
    mean: Float[Array, "m p"]
    variances: Float[Array, " m"]
    root: Float[Array, "k m"]


class _CoefficientPosterior(GraphPosterior):
    def _moments(
        self, state: Coefficients, x: Array, dense: bool
    ) -> tuple[Array, Array]:
        def moments(x: Array) -> tuple[Array, Array]:
            return _moments(state, *_features(self.prior.kernel, x), dense)

        return (
            moments(x)
            if dense
            else in_chunks(moments, x, _CHUNK // len(state.mean) + 1)
        )

    def _draws(
        self, state: Coefficients, count: int, key: Any, num_features: Any
    ) -> Draws:
        return _as_function(self.prior.kernel, _sample(state, key, count))


@host_or_jit
def _moments(
    on: Backend, state: Coefficients, rows: Array, scales: Array, dense: bool
) -> tuple[Array, Array]:
    mean, mixed = scales[:, None] * (rows @ state.mean), rows @ state.root.T
    if dense:
        spread = (rows * state.variances) @ rows.T + mixed @ mixed.T
        return mean, scales[:, None] * spread * scales
    own = on.np.einsum("nm,nm->n", rows * state.variances, rows)
    return mean, scales**2 * (own + (mixed**2).sum(axis=1))


@functools.partial(jax.jit, static_argnums=2)
def _sample(state: Coefficients, key: Any, count: int) -> Array:
    (m, p), k = state.mean.shape, len(state.root)
    white = jax.random.normal(key, (m + k, p, count))
    own = _root(state.variances)[:, None, None] * white[:m]
    return state.mean[:, :, None] + own + jnp.tensordot(state.root.T, white[m:], 1)


class ComplementPosterior(_CoefficientPosterior):
    """For distinct vertices, one noise level, all eigenpairs and mean normalisation.

    With every vertex observed, U diagonalises Σ. The unobserved ones are then taken
    out by a Schur complement.
    """

    unobserved: Int[Array, " k"]

    @property
    def solver(self) -> str:
        return "spectral-complement"

    def _projected_residual(self) -> Float[Array, "m p"]:
        kernel, mean, y = self.prior.kernel, self.prior.mean_function, self.train_data.y
        basis, vertices = kernel.domain.eigen(), kernel.vertices_of(self.train_data.X)
        if type(mean) not in (Constant, Zero) or is_traced(y, vertices, basis.vectors):
            return _project(basis.device_vectors(), vertices, self.residual)
        # Projecting fixed data once leaves O(m) work for each step.
        level = np.mean(np.asarray(y), axis=0)
        padded = np.zeros((kernel.num_vertex, 1 + len(level)))
        padded[vertices] = np.column_stack([np.ones(len(y)), np.asarray(y) - level])
        projected = np.asarray(basis.vectors).T @ padded
        return _shift(projected, level, mean.constant)

    def _parts(self) -> tuple[Array, ...]:
        kernel = self.prior.kernel
        unseen = kernel.domain.eigen().rows(self.unobserved)
        return unseen, _weights(kernel), self._noise, self._projected_residual()

    def _evidence(self) -> Float[Array, ""]:
        return _complete(*self._parts())[0]

    def _factorise(self) -> Coefficients:
        rows = _features(self.prior.kernel, self.train_data.X)[0]
        return _condition_complement(rows, *self._parts())

    def _inverse_diagonal(self, state: Coefficients) -> Float[Array, " n"]:
        kernel = self.prior.kernel
        rows = _features(kernel, self.train_data.X)[0]
        unseen = kernel.domain.eigen().rows(self.unobserved)
        return _complement_inverse_diagonal(rows, unseen, _weights(kernel), self._noise)


@jax.jit
def _project(vectors: Array, vertices: Array, residual: Array) -> Array:
    padded = jnp.zeros((residual.shape[1], len(vectors)), residual.dtype)
    return (padded.at[:, vertices].set(residual.T) @ vectors).T


@eqx.filter_jit
def _shift(projected: Array, level: Array, constant: Any) -> Array:
    return projected[:, 1:] + projected[:, :1] * (level - val(constant))


@jax.jit
def _complete(
    unseen: Array, weights: Array, noise: Array, projected: Array
) -> tuple[Array, Array]:
    """The evidence, and the projected residual with its gaps filled by their means."""
    total = weights + noise[0]
    logdet = jnp.sum(jnp.log(total))
    if len(unseen):
        precision = jnp.einsum("km,jm->kj", unseen / total, unseen)
        correction, fill = logdet_and_solve(
            precision, unseen @ (projected / total[:, None])
        )
        logdet, projected = logdet + correction, projected - (fill.T @ unseen).T
    misfit = jnp.sum(projected**2 / total[:, None])
    return log_density(logdet, misfit, (len(noise), projected.shape[1])), projected


def _whitened(unseen: Array, total: Array) -> Array:
    scaled = unseen / total
    return solve_triangular(jnp.linalg.cholesky(scaled @ unseen.T), scaled, lower=True)


@jax.jit
def _condition_complement(
    rows: Array, unseen: Array, weights: Array, noise: Array, projected: Array
) -> Coefficients:
    evidence, projected = _complete(unseen, weights, noise, projected)
    total = weights + noise[0]
    solved, root = projected / total[:, None], _whitened(unseen, total) * weights
    mean, variances = weights[:, None] * solved, weights * noise[0] / total
    return Coefficients(evidence, rows @ solved, mean, variances, root)


@jax.jit
def _complement_inverse_diagonal(
    rows: Array, unseen: Array, weights: Array, noise: Array
) -> Array:
    total = weights + noise[0]
    coupled = rows @ _whitened(unseen, total).T
    return weighted_squares(rows, 1 / total) - jnp.sum(coupled**2, axis=1)


class WeightPosterior(_CoefficientPosterior):
    """For fewer eigenpairs than observations: Bayesian linear regression on β."""

    @property
    def solver(self) -> str:
        return "spectral-weights"

    def _parts(self) -> tuple[Array, ...]:
        kernel, noise = self.prior.kernel, self._noise
        rows, scales = _features(kernel, self.train_data.X)
        one_level = (
            kernel.normalise == "mean"
            and jnp.size(val(self.likelihood.obs_stddev)) == 1
        )
        if one_level and isinstance(rows, np.ndarray):
            information = (rows.T @ rows) / noise[0]  # the product is made once per fit
        else:
            information = _information(rows, scales, noise)
        return information, rows, scales, _weights(kernel), noise, self.residual

    def _evidence(self) -> Float[Array, ""]:
        return _regress(*self._parts())[0]

    def _factorise(self) -> Coefficients:
        return _condition_weights(*self._parts())

    def _inverse_diagonal(self, state: Coefficients) -> Float[Array, " n"]:
        noise = self._noise
        return (1 - self._moments(state, self.train_data.X, False)[1] / noise) / noise


@jax.jit
def _information(rows: Array, scales: Array, noise: Array) -> Array:
    return jnp.einsum("nm,nk->mk", rows * (scales**2 / noise)[:, None], rows)


def _whitened_precision(information: Array, root: Array) -> Array:
    return jnp.eye(len(root), dtype=root.dtype) + root[:, None] * information * root


@jax.jit
def _regress(
    information: Array,
    rows: Array,
    scales: Array,
    weights: Array,
    noise: Array,
    residual: Array,
) -> tuple[Array, Array, Array]:
    """The evidence, Σ⁻¹r and the mean of β."""
    root = _root(weights)
    pull = ((residual.T * (scales / noise)) @ rows * root).T
    logdet, white = logdet_and_solve(_whitened_precision(information, root), pull)
    mean = root[:, None] * white
    errors = residual - scales[:, None] * (rows @ mean)
    alpha = errors / noise[:, None]
    misfit = jnp.sum(errors * alpha) + jnp.sum(white**2)
    return (
        log_density(logdet + jnp.sum(jnp.log(noise)), misfit, alpha.shape),
        alpha,
        mean,
    )


@jax.jit
def _condition_weights(
    information: Array, rows: Array, scales: Array, weights: Array, *data: Array
) -> Coefficients:
    root = _root(weights)
    cholesky = jnp.linalg.cholesky(_whitened_precision(information, root))
    spread = solve_triangular(cholesky, jnp.diag(root), lower=True)
    evidence, alpha, mean = _regress(information, rows, scales, weights, *data)
    return Coefficients(evidence, alpha, mean, jnp.zeros_like(root), spread)
