"""The eigenpair basis: Bₖ = uₖuₖᵀ and cₖ = f(λₖ)."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int

from gpjax_graph.bases.spectrum import eigenpairs, whole_count
from gpjax_graph.checks import is_traced, refuse_if
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.linalg import host
from gpjax_graph.linalg.eager import Backend, host_or_jit
from gpjax_graph.linalg.gram import WeightedGram
from gpjax_graph.typing import Array

_SMALLEST_ON_HOST = 1e8  # multiplications
_MOST_DIRECTIONS = 6


class BuiltIn(eqx.Module):
    """A filter that is valid for all parameter values, and runs on NumPy arrays too."""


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
    if not isinstance(filter, BuiltIn):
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
        """Gathers concrete vertices now, so that a compiled fit holds only those."""
        if not is_traced(vertices):
            vertices = np.asarray(vertices)
            if len(vertices) > 1 and (np.diff(vertices) == 1).all():
                return self.vectors[vertices[0] : vertices[-1] + 1]  # without a copy
            return self.vectors[vertices]
        return _gather(self.device_vectors(), vertices)

    def coefficients(self, filter: Any, variance: Any) -> Float[Array, " m"]:
        """Weights for which the mean variance over the vertices is ``variance``."""
        values = self.values
        if isinstance(values, np.ndarray):
            # A copy: JAX remembers an array's dtype from its first use, in any mode.
            values = values.astype(jnp.result_type(float))
        filter, variance = paramax.unwrap((filter, variance))
        weigh = _built_in_weights if isinstance(filter, BuiltIn) else _checked_weights
        return weigh(filter, variance, values, len(self.vectors))

    def entries(
        self,
        weights: Float[Array, " m"],
        rows: Int[Array, " n"],
        columns: Int[Array, " k"],
    ) -> Float[Array, "n k"]:
        left = self.rows(rows)
        right = left if columns is rows else self.rows(columns)
        return _product(left, weights, right)

    def gram(
        self, filter: Any, weights: Float[Array, " m"], vertices: Int[Array, " n"]
    ) -> Float[Array, "n n"]:
        """In a fit on fixed vertices, through stored blocks on the host."""
        if (
            jax.default_backend() != "cpu"
            or len(vertices) ** 2 * len(self.values) < _SMALLEST_ON_HOST
            or is_traced(vertices, self.vectors)
            or not is_traced(filter)
        ):
            return self.entries(weights, vertices, vertices)
        parameters, unflatten = _parameters(filter)
        if not 0 < parameters.size <= _MOST_DIRECTIONS:
            return self.entries(weights, vertices, vertices)
        rows = np.asarray(self.rows(vertices))
        stored, shape = WeightedGram(rows), (len(rows), len(rows))
        exact = (
            lambda weights: _product(rows, weights, rows),
            lambda slope: jnp.sum((slope @ rows) * rows, axis=0),
        )
        maps = host.Maps(stored.matrix, stored.correlate, exact=exact)

        def unit_weights(parameters: Array) -> Array:
            return self.coefficients(unflatten(parameters), 1.0)

        @jax.custom_jvp
        def unit_gram(parameters: Array) -> Array:
            return exact[0](unit_weights(parameters))

        @unit_gram.defjvp
        def unit_gram_jvp(primals: Any, tangents: Any) -> Any:
            weights, slopes = unit_weights(*primals), jax.jacfwd(unit_weights)(*primals)
            span = jnp.vstack([weights, slopes.T])
            steps = weights, slopes @ tangents[0]
            return tuple(host.linear(maps, shape, step, span) for step in steps)

        return jnp.sum(weights) / len(self.vectors) * unit_gram(parameters)

    def directions(
        self, filter: Any, weights: Float[Array, " m"]
    ) -> Float[Array, "k m"]:
        """How the filter's parameters can move the weights; empty if they are many."""
        parameters, unflatten = _parameters(filter)
        parameters, weights = jax.lax.stop_gradient((parameters, weights))
        if parameters.size > _MOST_DIRECTIONS:
            return jnp.zeros((0, len(weights)))
        if not parameters.size:
            return weights[None]
        variance = jnp.sum(weights) / len(self.vectors)
        return jax.jacfwd(lambda p: self.coefficients(unflatten(p), variance))(
            parameters
        ).T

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


def _parameters(filter: Any) -> tuple[Array, Callable[[Array], Any]]:
    """A filter's arrays as one vector, and the way back."""
    arrays, rest = eqx.partition(filter, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(arrays)
    return flat, lambda flat: eqx.combine(unravel(flat), rest)


def _normalised(on: Any, weights: Array, variance: Any, size: int) -> Array:
    weights = on.where(weights < 0, 0, weights)
    return weights * (on.reshape(variance, ()) * size / weights.sum())


@host_or_jit
def _built_in_weights(
    on: Backend, filter: Any, variance: Any, values: Array, size: int
) -> Array:
    return _normalised(on.np, filter(values), variance, size)


@eqx.filter_jit
def _checked_weights(filter: Any, variance: Any, values: Array, size: int) -> Array:
    return _normalised(jnp, filter_values(filter, jnp.asarray(values)), variance, size)


@jax.jit
def _gather(vectors: Array, vertices: Array) -> Array:
    return jnp.take(vectors, vertices, axis=0, mode="clip")


@host_or_jit
def _product(on: Backend, left: Array, weights: Array, right: Array) -> Array:
    # Scaling the shorter side makes the derivative in the weights cheaper too.
    left, right = (
        (left * weights, right) if len(left) <= len(right) else (left, right * weights)
    )
    if on.np is np:
        return left @ right.T
    return jnp.einsum("nm,km->nk", left, right, precision="highest")


@host_or_jit
def weighted_squares(
    on: Backend, rows: Float[Array, "n m"], weights: Float[Array, " m"]
) -> Float[Array, " n"]:
    if on.np is np:
        return np.einsum("nm,m,nm->n", rows, weights, rows)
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
