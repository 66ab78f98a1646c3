"""The Gaussian log density, with its gradient in closed form."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Float
from scipy.linalg import blas, lapack

from gpjax_graph.linalg import host
from gpjax_graph.resources import memory_budget
from gpjax_graph.typing import Array, Host

_MOST_BLOCKS = 72
_MOST_BLOCK_BYTES = 1e9


def log_density(logdet: Any, misfit: Any, shape: tuple[int, ...]) -> Any:
    """Of independent columns, from log det Σ and the total of rᵀ Σ⁻¹ r."""
    rows, columns = shape
    return -0.5 * (misfit + columns * (logdet + rows * np.log(2 * np.pi)))


def factor_logdet(factor: Float[Array, "n n"]) -> Float[Array, ""]:
    return 2 * jnp.sum(jnp.log(jnp.diagonal(factor)))


@jax.custom_jvp
def logdet_and_solve(
    matrix: Float[Array, "n n"], rhs: Float[Array, "n p"]
) -> tuple[Float[Array, ""], Float[Array, "n p"]]:
    """Its derivative needs one inverse, a third of differentiating the Cholesky."""
    factor = jnp.linalg.cholesky(matrix)
    return factor_logdet(factor), cho_solve((factor, True), rhs)


@logdet_and_solve.defjvp
def _logdet_and_solve_jvp(primals: Any, tangents: Any) -> Any:
    (matrix, rhs), (d_matrix, d_rhs) = primals, tangents
    factor = jnp.linalg.cholesky(matrix)
    inverse = cho_solve((factor, True), jnp.eye(len(matrix), dtype=matrix.dtype))
    solution = cho_solve((factor, True), rhs)
    d_solution = cho_solve((factor, True), d_rhs - d_matrix @ solution)
    return (factor_logdet(factor), solution), (jnp.sum(inverse * d_matrix), d_solution)


@jax.jit
def dense_log_density(
    gram: Float[Array, "n n"], noise: Float[Array, " n"], residual: Float[Array, "n p"]
) -> Float[Array, ""]:
    logdet, solution = logdet_and_solve(gram + jnp.diag(noise), residual)
    return log_density(logdet, jnp.sum(residual * solution), residual.shape)


class WeightedGram:
    """The log density under R diag(w) Rᵀ + diag(noise), for fixed R, with BLAS.

    The weights that a fit visits, and their derivatives, span a few dozen directions.
    Each new direction's Gram matrix is computed once and stored, after which a step
    no longer depends on the number of weights.
    """

    def __init__(self, rows: Float[Host, "n m"]) -> None:
        self.size, weights = rows.shape
        self.columns = np.ascontiguousarray(rows.T)
        packed = self.size * (self.size + 1) // 2
        affordable = min(_MOST_BLOCK_BYTES, memory_budget() / 8) // (8 * packed)
        self.room = int(min(_MOST_BLOCKS, affordable))
        self.directions = np.empty((self.room, weights))
        self.blocks = np.empty((self.room, packed))
        self.used = 0
        self.evaluate = host.remember_last(self._evaluate)

    def _gram(self, weights: Float[Host, " m"]) -> Float[Host, "n n"]:
        """The lower triangle, in Fortran order."""
        gram = np.zeros((self.size, self.size), order="F")
        for sign in (1.0, -1.0):
            # Products of smaller terms would be subnormal, which is very slow.
            chosen = sign * weights > 1e-100
            if chosen.any():
                scaled = self.columns[chosen]
                scaled *= np.sqrt(sign * weights[chosen, None])
                gram = blas.dsyrk(sign, scaled.T, 1.0, gram, lower=1, overwrite_c=1)
        return gram

    def _extend(self, vectors: Float[Host, "k m"], tolerance: float) -> None:
        """Store blocks until they span ``vectors``."""
        if self.used + len(vectors) > self.room:
            self.used = 0
        for vector in vectors:
            known, rest = self.directions[: self.used], vector
            for _ in range(2):
                rest = rest - np.einsum("km,k", known, np.einsum("km,m", known, rest))
            if np.abs(rest).max() > max(tolerance, 4e-15 * np.abs(vector).max()):
                rest = rest / np.abs(rest).max()
                self.directions[self.used] = rest = rest / np.sqrt(np.sum(rest**2))
                self.blocks[self.used] = lapack.dtrttp(self._gram(rest), uplo="L")[0]
                self.used += 1

    def _evaluate(
        self,
        weights: Float[Host, " m"],
        noise: Float[Host, " n"],
        residual: Float[Host, "n p"],
        span: Float[Host, "k m"],
    ) -> list[Any]:
        """The value, and the gradients in the first three arguments.

        If ``span`` has rows, the gradient in ``weights`` is only right along them.
        """
        failed = [np.full(np.shape(a), np.nan) for a in (0, weights, noise, residual)]
        if not all(np.isfinite(a).all() for a in (weights, noise, span)):
            return failed
        stored = 0 < len(span) < self.room // 2 and weights.max() > 1e-10 * noise.min()
        if stored:
            # An error in the weights moves the density by about error / noise.
            self._extend(np.vstack([weights, span]), 1e-11 * noise.min())
            directions, blocks = (
                self.directions[: self.used],
                self.blocks[: self.used].T,
            )
            packed = blas.dgemv(1.0, blocks, np.einsum("km,m", directions, weights))
            matrix = lapack.dtpttr(self.size, packed, uplo="L")[0]
        else:
            matrix = self._gram(weights)
        diagonal = np.diag_indices(self.size)
        matrix[diagonal] += noise
        factor, info = lapack.dpotrf(matrix, lower=1, clean=0, overwrite_a=1)
        if info:
            return failed
        solution = lapack.dpotrs(factor, residual, lower=1)[0]
        logdet = 2 * np.log(factor[diagonal]).sum()
        value = log_density(logdet, np.sum(residual * solution), residual.shape)

        # The derivative in the covariance is (α αᵀ - p Σ⁻¹) / 2.
        inverse = lapack.dpotri(factor, lower=1, overwrite_c=1)[0]
        copies = -float(residual.shape[1])
        slope = blas.dsyrk(1.0, solution, copies, inverse, lower=1, overwrite_c=1)
        slope[diagonal] /= 2
        if stored:
            along = blas.dgemv(1.0, blocks, lapack.dtrttp(slope, uplo="L")[0], trans=1)
            d_weights = np.einsum("km,k", directions, along)
        else:
            mapped = blas.dtrmm(1.0, slope, self.columns.T, lower=1)
            d_weights = np.einsum("nm,mn->m", mapped, self.columns)
        return [value, d_weights, slope[diagonal], -solution]


def host_log_density(
    evaluate: Callable[..., Any],
    reference: Callable[..., Any],
    arguments: tuple[Array, ...],
    settings: tuple[Array, ...],
) -> Float[Array, ""]:
    """A scalar whose value and gradient in ``arguments`` come from the host.

    ``reference`` is the same function in JAX; it is traced for higher derivatives only.
    """
    count = len(arguments)

    @jax.custom_jvp
    def with_gradient(*operands: Any) -> list[Array]:
        return host.call(evaluate, [(), *(a.shape for a in arguments)], *operands)

    @with_gradient.defjvp
    def with_gradient_jvp(primals: Any, tangents: Any) -> Any:
        def exact(*varied: Any) -> list[Array]:
            function = jax.value_and_grad(reference, range(count))
            value, gradient = function(*varied, *primals[count:])
            return [value, *gradient]

        return jax.jvp(exact, primals[:count], tangents[:count])

    @jax.custom_jvp
    def scalar(*operands: Any) -> Array:
        return with_gradient(*operands)[0]

    @scalar.defjvp
    def scalar_jvp(primals: Any, tangents: Any) -> Any:
        value, *gradient = with_gradient(*primals)
        return value, functools.reduce(jnp.add, map(jnp.vdot, gradient, tangents))

    return scalar(*arguments, *settings)
