"""Posteriors that factorise the Gram matrix of the observations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
from gpjax import Dataset
from gpjax.conditioning import ExactPosterior
from jaxtyping import Float

from gpjax_graph.inference.posterior import Draws, GraphPosterior, in_chunks
from gpjax_graph.linalg.eager import Backend, host_or_jit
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
            return _moments(state, cross, prior)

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


@host_or_jit
def _factorise(on: Backend, gram: Array, noise: Array, residual: Array) -> Factor:
    cholesky = on.linalg.cholesky(gram + on.np.diag(noise), lower=True)
    alpha = on.linalg.cho_solve((cholesky, True), residual)
    logdet = factor_logdet(cholesky)
    evidence = log_density(logdet, (residual * alpha).sum(), alpha.shape)
    return Factor(on.np.asarray(evidence), alpha, cholesky)


@host_or_jit
def _inverse_diagonal(on: Backend, cholesky: Array) -> Array:
    identity = on.np.eye(len(cholesky), dtype=cholesky.dtype)
    return (on.linalg.solve_triangular(cholesky, identity, lower=True) ** 2).sum(axis=0)


@host_or_jit
def _moments(
    on: Backend, state: Factor, cross: Array, prior: Array
) -> tuple[Array, Array]:
    explained = on.linalg.solve_triangular(state.cholesky, cross.T, lower=True)
    mean = on.np.einsum("kn,np->kp", cross, state.alpha)
    if prior.ndim == 2:
        return mean, prior - explained.T @ explained
    return mean, prior - on.np.einsum("nk,nk->k", explained, explained)
