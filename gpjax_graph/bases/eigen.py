"""The eigenpair basis: Bₖ = uₖuₖᵀ and cₖ = f(λₖ)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Float, Int

from gpjax_graph.bases.spectrum import eigenpairs, whole_count
from gpjax_graph.checks import is_traced, refuse_if
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.typing import Array


def filter_values(
    filter: Any, points: Float[Array, " m"], binding: Any = True
) -> Float[Array, " m"]:
    """The filter at ``points``, scaled to a maximum of 1.

    It must not be negative where ``binding`` holds.
    """
    values = jnp.asarray(paramax.unwrap(filter)(points))
    if values.shape != points.shape:
        raise ValueError(
            f"The filter must return one weight per eigenvalue, shape {points.shape}; "
            f"got {values.shape}."
        )
    top = jax.lax.stop_gradient(jnp.max(values))
    if not getattr(filter, "always_valid", False):
        values = refuse_if(
            values,
            ~(jnp.isfinite(top) & (top > 0))
            | jnp.any(binding & (values < -1e-6 * top)),
            "The filter must be finite, non-negative and not all zero on the "
            "Laplacian's spectrum, which includes 0. Constrain its parameters, for "
            "example with PositiveReal.",
        )
    return values / top


class EigenBasis:
    """Eigenpairs as NumPy arrays, or as JAX arrays if the Laplacian was traced."""

    def __init__(
        self, values: Float[Array, " m"], vectors: Float[Array, "N m"]
    ) -> None:
        self.values, self.vectors = values, vectors
        self._on_device: dict[Any, Any] = {}

    def device_vectors(self) -> Float[Array, "N m"]:
        if isinstance(self.vectors, jax.Array):
            return self.vectors
        dtype = jnp.result_type(float)
        if dtype not in self._on_device:
            with jax.ensure_compile_time_eval():
                self._on_device[dtype] = jax.device_put(
                    self.vectors.astype(dtype, copy=False)
                )
        return self._on_device[dtype]

    def rows(self, vertices: Int[Array, " n"]) -> Float[Array, "n m"]:
        """Concrete vertices are gathered here, so a compiled fit holds only their rows."""
        if not is_traced(vertices):
            return self.vectors[np.asarray(vertices)]
        return _gather(self.device_vectors(), vertices)

    def coefficients(self, filter: Any, variance: Any) -> Float[Array, " m"]:
        """Weights for which the mean variance over the vertices is ``variance``."""
        return _weights(filter, variance, jnp.asarray(self.values), len(self.vectors))

    def entries(
        self,
        weights: Float[Array, " m"],
        rows: Int[Array, " n"],
        columns: Int[Array, " k"],
    ) -> Float[Array, "n k"]:
        left = self.rows(rows)
        return _product(left, weights, left if columns is rows else self.rows(columns))

    def diagonal(
        self, weights: Float[Array, " m"], vertices: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        return weighted_squares(self.rows(vertices), weights)

    def divisors(
        self, weights: Float[Array, " m"], vertices: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        """The diagonal, checked as fit for normalising each vertex by."""
        diagonal = self.diagonal(weights, vertices)
        return refuse_if(
            diagonal,
            diagonal == 0,
            "normalise='vertex' needs every vertex to have some variance, but the "
            "filter gives one none. Use more eigenpairs or a shorter lengthscale.",
        )


@eqx.filter_jit
def _weights(filter: Any, variance: Any, values: Array, size: int) -> Array:
    weights = filter_values(filter, values)
    weights = jnp.where(weights < 0, 0, weights)
    return weights * (jnp.reshape(paramax.unwrap(variance), ()) * size / weights.sum())


@jax.jit
def _gather(vectors: Array, vertices: Array) -> Array:
    return jnp.take(vectors, vertices, axis=0, mode="clip")


@jax.jit
def _product(left: Array, weights: Array, right: Array) -> Array:
    # Scaling the shorter side makes the derivative in the weights cheaper too.
    if len(left) <= len(right):
        return jnp.einsum("nm,km->nk", left * weights, right, precision="highest")
    return jnp.einsum("nm,km->nk", left, right * weights, precision="highest")


@jax.jit
def weighted_squares(
    rows: Float[Array, "n m"], weights: Float[Array, " m"]
) -> Float[Array, " n"]:
    # In this order XLA finds no product of constants to fold at compile time.
    return jnp.sum(rows * weights * rows, axis=1)


def eigen_basis(laplacian: Laplacian, count: int | None) -> EigenBasis:
    return laplacian.derived(_eigen_basis, count)


def is_decomposed(laplacian: Laplacian) -> bool:
    return (_eigen_basis, None) in laplacian.cache


def _eigen_basis(laplacian: Laplacian, count: int | None) -> EigenBasis:
    for known in list(laplacian.cache.values()):
        if isinstance(known, EigenBasis) and count and len(known.values) >= count:
            kept = whole_count(laplacian, known.values, count)
            return EigenBasis(known.values[:kept], known.vectors[:, :kept])
    return EigenBasis(*eigenpairs(laplacian, count))
