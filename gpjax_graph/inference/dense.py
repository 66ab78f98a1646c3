"""Posteriors that factorise the Gram matrix of the observations."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from gpjax import Dataset
from gpjax.conditioning import ExactPosterior
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from gpjax_graph.inference.posterior import Draws, GraphPosterior, in_chunks
from gpjax_graph.linalg.gaussian import dense_log_density, factor_logdet, log_density
from gpjax_graph.typing import Array


class GPJaxPosterior(ExactPosterior):
    """GPJax's own posterior, for kernels whose structure we do not know."""

    @property
    def solver(self) -> str:
        return "dense"


class Factor(NamedTuple):
    evidence: Float[Array, ""]
    alpha: Float[Array, "n p"]
    cholesky: Float[Array, "n n"]


class DensePosterior(GraphPosterior):
    """For any single-output kernel, at O(n³)."""

    @property
    def solver(self) -> str:
        return "dense"

    def _gram(self) -> Float[Array, "n n"]:
        return self.prior.kernel.gram(self.train_data.X).as_matrix()

    def _chunk_rows(self) -> int:
        # Large, because with resolvents each chunk is a sweep over the poles.
        return 2**24 // self.train_data.n + 1

    def _factorise(self) -> Factor:
        return _factorise(self._gram(), self._noise, self.residual)

    def _evidence(self) -> Float[Array, ""]:
        return dense_log_density(self._gram(), self._noise, self.residual)

    def _inverse_diagonal(self, state: Factor) -> Float[Array, " n"]:
        return _inverse_diagonal(state.cholesky)

    def _moments(self, state: Factor, x: Array, dense: bool) -> tuple[Array, Array]:
        kernel = self.prior.kernel

        def moments(x: Array) -> tuple[Array, Array]:
            prior = (
                kernel.gram(x).as_matrix() if dense else lx.diagonal(kernel.diagonal(x))
            )
            cross = kernel.cross_covariance(x, self.train_data.X)
            return _moments(state, cross, prior, dense)

        return moments(x) if dense else in_chunks(moments, x, self._chunk_rows())

    def _draws(self, state: Factor, count: int, key: Any, num_features: Any) -> Draws:
        x, y = self.train_data.X, self.train_data.y
        samplers = [
            ExactPosterior(
                self.prior, self.likelihood, Dataset(x, y[:, [k]])
            ).sample_approx(count, column_key, num_features)
            for k, column_key in enumerate(jax.random.split(key, y.shape[1]))
        ]
        mean = self.prior.mean_function
        return lambda x: jnp.stack([sample(x) - mean(x) for sample in samplers], axis=1)


@jax.jit
def _factorise(gram: Array, noise: Array, residual: Array) -> Factor:
    cholesky = jnp.linalg.cholesky(gram + jnp.diag(noise))
    alpha = cho_solve((cholesky, True), residual)
    misfit = jnp.sum(residual * alpha)
    return Factor(
        log_density(factor_logdet(cholesky), misfit, alpha.shape), alpha, cholesky
    )


@jax.jit
def _inverse_diagonal(cholesky: Array) -> Array:
    identity = jnp.eye(len(cholesky), dtype=cholesky.dtype)
    return jnp.sum(solve_triangular(cholesky, identity, lower=True) ** 2, axis=0)


@functools.partial(jax.jit, static_argnums=3)
def _moments(
    state: Factor, cross: Array, prior: Array, dense: bool
) -> tuple[Array, Array]:
    explained = solve_triangular(state.cholesky, cross.T, lower=True)
    reduction = explained.T @ explained if dense else jnp.sum(explained**2, axis=0)
    return cross @ state.alpha, prior - reduction
