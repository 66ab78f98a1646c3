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
from gpjax_graph.linalg.gram import WeightedGram
from gpjax_graph.typing import Array, Host


def log_density(logdet: Any, misfit: Any, shape: tuple[int, ...]) -> Any:
    """Of independent columns, from log det Σ and the total of rᵀ Σ⁻¹ r."""
    rows, columns = shape
    return -0.5 * (misfit + columns * (logdet + rows * np.log(2 * np.pi)))


def factor_logdet(factor: Float[Array, "n n"]) -> Any:
    """From a Cholesky factor, in NumPy or in JAX."""
    return 2 * factor.__array_namespace__().log(factor.diagonal()).sum()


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


def weighted_log_density(
    gram: WeightedGram,
    weights: Float[Host, " m"],
    noise: Float[Host, " n"],
    residual: Float[Host, "n p"],
    span: Float[Host, "k m"],
) -> list[Any]:
    """Under R diag(weights) Rᵀ + diag(noise): the value and three gradients, by BLAS.

    If ``span`` has rows, the gradient in ``weights`` is only right along them.
    """
    failed = [np.full(np.shape(a), np.nan) for a in (0, weights, noise, residual)]
    if not all(np.isfinite(a).all() for a in (weights, noise, span)):
        return failed
    # An error in the weights moves the density by about error / noise.
    stored = gram.cover(weights, span, 1e-11 * min(noise.min(), weights.max()))
    matrix, diagonal = gram.lower(weights, stored), np.diag_indices(len(noise))
    matrix[diagonal] += noise
    factor, info = lapack.dpotrf(matrix, lower=1, clean=0, overwrite_a=1)
    if info:
        return failed
    solution = lapack.dpotrs(factor, residual, lower=1)[0]
    logdet = factor_logdet(factor)
    value = log_density(logdet, np.sum(residual * solution), residual.shape)

    # The derivative in the covariance is (α αᵀ - p Σ⁻¹) / 2.
    inverse = lapack.dpotri(factor, lower=1, overwrite_c=1)[0]
    copies = -float(residual.shape[1])
    slope = blas.dsyrk(1.0, solution, copies, inverse, lower=1, overwrite_c=1)
    slope[diagonal] /= 2
    return [value, gram.pull_back(slope, stored), slope[diagonal], -solution]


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
