"""The eigenpair basis: Bₖ = uₖuₖᵀ and cₖ = f(λₖ)."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.bases.base import Basis, Span, filter_values
from gpjax_graph.bases.spectrum import eigenpairs
from gpjax_graph.checks import is_traced, refuse_if
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.linalg import dense, host
from gpjax_graph.linalg.gram import WeightedGram
from gpjax_graph.resources import require_draws
from gpjax_graph.typing import Array, Filter, Host, Key, Scalar

_SMALLEST_STORED = 1e7  # multiplications in a Gram matrix


class EigenBasis(Basis):
    """Eigenpairs as NumPy arrays, or as JAX arrays if the Laplacian was traced."""

    def __init__(
        self, values: Float[Array, " m"], vectors: Float[Array, "N m"]
    ) -> None:
        self.values, self.vectors = values, vectors
        self._on_device: dict[object, Array] = {}
        self._last: tuple[Host, Span, WeightedGram] | None = None

    def device_vectors(self) -> Float[Array, "N m"]:
        if (dtype := jnp.result_type(float)) not in self._on_device:
            with jax.ensure_compile_time_eval():
                self._on_device[dtype] = dense.exported(self.vectors)
        return self._on_device[dtype]

    def rows(self, vertices: Int[Array, " n"] | None = None) -> Float[Array, "n m"]:
        """Gathers concrete vertices now, so that a compiled fit holds only those."""
        on_host = dense.on_host(vertices, self.vectors)
        vectors = np.asarray(self.vectors) if on_host else self.device_vectors()
        if vertices is None:
            return vectors[
                ...
            ]  # a new view: JAX remembers the dtype of an array it saw
        if on_host and len(vertices) > 1 and (np.diff(vertices) == 1).all():
            return vectors[vertices[0] : vertices[-1] + 1]  # without a copy
        return dense.take(vectors, vertices)

    def project(self, vertices: Int[Array, " n"], values: Float[Array, "n p"]) -> Array:
        """U[vertices]ᵀ values, without a copy of most of U."""
        if 4 * len(vertices) < len(self.vectors):
            return dense.product(self.rows(vertices).T, values)
        padded = dense.totals(values, vertices, len(self.vectors))
        return dense.product(self.rows().T, padded)

    def expand(self, vertices: Int[Array, " n"], weights: Float[Array, "m p"]) -> Array:
        """U[vertices] weights, likewise."""
        if 4 * len(vertices) < len(self.vectors):
            return dense.product(self.rows(vertices), weights)
        return dense.take(dense.product(self.rows(), weights), vertices)

    def moments(self, vertices: Int[Array, " n"]) -> Float[Array, "m m"]:
        """U[vertices]ᵀ U[vertices], which a fit makes only once."""
        if dense.on_host(vertices):
            return self._stored(vertices, None).moments[...]
        return dense.spread(self.rows(vertices).T, True)

    def coefficients(self, filter: Filter, variance: Scalar) -> Float[Array, " m"]:
        weights = filter_values(filter, self.values + 0)
        weights = weights * (weights > 0)
        return weights * (variance * len(self.vectors) / weights.sum())

    def entries(self, c: Array, rows: Array, columns: Array) -> Float[Array, "n k"]:
        left, right = self.rows(rows), self.rows(columns)
        # Scaling the shorter side makes the derivative in the weights cheaper too.
        if len(left) <= len(right):
            return dense.product(left * c, right.T)
        return dense.product(left, (right * c).T)

    def apply(self, c: Array, rows: Array, columns: Array, vectors: Array) -> Array:
        return self.expand(rows, c[:, None] * self.project(columns, vectors))

    def diagonal(self, c: Array, vertices: Array) -> Float[Array, " n"]:
        last = self._last
        if last and not is_traced(c, vertices) and np.array_equal(last[0], vertices):
            return dense.product(last[2].squares, c[:, None])[:, 0]
        rows = self.rows(vertices)
        # In this order XLA finds no product of constants to fold at compile time.
        return dense.namespace(rows, c).einsum("nm,nm->n", rows * c, rows)

    def divisors(self, filter: Filter, c: Array, vertices: Array) -> Array:
        diagonal = self.diagonal(c, vertices)
        return refuse_if(
            diagonal,
            diagonal == 0,
            "normalise='vertex' needs every vertex to have some variance, but the "
            "filter gives one none. Use more eigenpairs or a shorter lengthscale.",
        )

    def _is_large(self, vertices: Int[Array, " n"]) -> bool:
        return len(vertices) ** 2 * len(self.values) >= _SMALLEST_STORED

    def _stored(self, vertices: Int[Host, " n"], span: Span) -> WeightedGram:
        last = self._last
        if not (last and last[1] is span and np.array_equal(last[0], vertices)):
            repays = span is not None and self._is_large(vertices)
            directions = span(np.asarray(self.values)) if span and repays else None
            gram = WeightedGram(np.asarray(self.rows(vertices), float), directions)
            self._last = last = vertices.copy(), span, gram
        return last[2]

    def lower(self, c: Array, vertices: Array, span: Span) -> Float[Array, "n n"]:
        on_host = dense.on_host(vertices, self.vectors) and len(vertices) > 0
        if not on_host or (is_traced(c) and not self._is_large(vertices)):
            return self.entries(c, vertices, vertices)
        stored = self._stored(vertices, span)
        if not is_traced(c):
            return stored.lower(np.asarray(c))
        maps = host.Maps(
            lambda c: dense.mirrored(stored.lower(c)),
            lambda slope: stored.pull_back(np.add(slope, slope.T, order="C").T) / 2,
        )
        return host.linear(maps, (len(vertices),) * 2, c)

    def pull_back(self, slope: Array, vertices: Array, span: Span) -> Array:
        if dense.on_host(slope, vertices, self.vectors):
            return self._stored(vertices, span).pull_back(np.asarray(slope))
        rows = self.rows(vertices)
        return jnp.sum(dense.product(slope, rows) * rows, axis=0)

    def draws(self, c: Array, key: Key, count: int) -> Callable[[Array], Array]:
        require_draws(size := len(self.vectors), count)
        # The symmetric square root, which no choice of eigenvectors can change.
        white = dense.product(self.rows().T, host.white_noise(key, 0, (size, count)))
        return functools.partial(self.expand, weights=dense.root_of(c)[:, None] * white)


def eigen_basis(laplacian: Laplacian, count: int | None = None) -> EigenBasis:
    return laplacian.derived(_eigen_basis, count)


def levelled_basis(laplacian: Laplacian) -> EigenBasis:
    """Reflected within the null space to start with the constant, if it is there."""
    basis = eigen_basis(laplacian)
    if not (laplacian.ignores_constants and laplacian.components.any()):
        return basis
    normal = basis.vectors.sum(axis=0) / laplacian.size**0.5
    normal[0] += np.copysign(1, normal[0])
    mirrored = np.outer(basis.vectors @ normal, normal / abs(normal[0]))
    return EigenBasis(basis.values, basis.vectors - mirrored)


def is_decomposed(laplacian: Laplacian) -> bool:
    return (_eigen_basis, None) in laplacian.cache


def _eigen_basis(laplacian: Laplacian, count: int | None) -> EigenBasis:
    return EigenBasis(*eigenpairs(laplacian, count))
