"""Fields that are conditioned through their Gram matrix, at a cost of n³."""

import abc
import dataclasses
import functools

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.bases.base import Basis, Span
from gpjax_graph.bases.eigen import EigenBasis
from gpjax_graph.bases.resolvent import ResolventBasis
from gpjax_graph.latent.base import Factor, Field, Solution, chunk_for
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Draws, Key


class GramField(Field):
    @abc.abstractmethod
    def lower(self) -> Float[Array, "n n"]:
        """K, as a lower matrix that the caller may overwrite."""

    @abc.abstractmethod
    def pull_back(self, slope: Float[Array, "n n"]) -> "GramField":
        """The gradient in the leaves, from a lower one in K."""

    @abc.abstractmethod
    def cross(self, x: Array) -> Float[Array, "k n"]: ...

    @abc.abstractmethod
    def prior(self, x: Array, joint: bool) -> Array: ...

    def apply(self, x: Array, vectors: Float[Array, "n p"]) -> Float[Array, "k p"]:
        return dense.product(self.cross(x), vectors)

    def maps_whole_graph(self, x: Array, vectors: Float[Array, "n p"]) -> bool:
        """Whether ``apply`` costs the same at any number of rows."""
        return False

    def explained(
        self, x: Array, root: Float[Array, "n n"]
    ) -> Float[Array, " k"] | None:
        """diag(C Σ⁻¹ Cᵀ) with C = ``cross(x)``, if there is a way around forming C."""
        return None

    def chunk(self, rows: int) -> int:
        # Large, because with resolvents each chunk is a sweep over the poles.
        return 2 * chunk_for(rows)

    def factor(self, noise: Float[Array, " n"]) -> Factor:
        return GramFactor(self, noise)


class GramFactor(Factor):
    def __init__(self, field: GramField, noise: Float[Array, " n"]) -> None:
        self.field, self.rows = field, field.chunk(len(noise))
        self.chunk = chunk_for(4)  # what is as wide as the data is chunked here
        self.root = dense.cholesky(field.lower(), noise)
        self.logdet = dense.logdet(self.root)

    def solve(self, residual: Array) -> Solution:
        return Solution(residual, dense.solve(self.root, residual), residual[:0])

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return dense.inverse(self.root).diagonal().copy()

    def mean(self, x: Array, solution: Solution) -> Array:
        apply = functools.partial(self.field.apply, vectors=solution.alpha)
        whole = self.field.maps_whole_graph(x, solution.alpha)
        return dense.in_chunks(apply, x, len(x) if whole else self.rows, solution)

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        def part(x: Array) -> tuple[Array, Array]:
            cross = self.field.cross(x)
            explained = dense.spread(dense.whiten(self.root, cross.T).T, joint)
            return dense.product(cross, solution.alpha), explained

        if not joint and (explained := self.field.explained(x, self.root)) is not None:
            mean = self.mean(x, solution)
        else:
            rows = len(x) if joint else self.rows
            mean, explained = dense.in_chunks(part, x, rows, solution)
        return mean, self.field.prior(x, joint) - explained

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        inverse = dense.inverse(self.root)
        slope = dense.outer(left.alpha, 0.5, inverse, -copies / 2, right.alpha)
        in_noise = slope.diagonal().copy()
        return self.field.pull_back(slope), in_noise


class BasisField(Field):
    """A graph kernel, as its coefficients in one basis."""

    basis: Basis = eqx.field(static=True)
    coefficients: Float[Array, " c"]
    vertices: Int[Array, " n"]

    def vertices_of(self, x: Array) -> Int[Array, " k"]:
        return self.source.kernel.vertices_of(x)

    def scales_at(self, x: Array) -> Float[Array, " k"]:
        return self.source.kernel.scales(
            self.basis, self.coefficients, self.vertices_of(x)
        )

    def multiply(self, vectors: Array) -> Array:
        return self.basis.apply(
            self.coefficients, self.vertices, self.vertices, vectors
        )

    def draws(self, key: Key, count: int) -> Draws:
        at = self.basis.draws(self.coefficients, key, count)
        return lambda x: at(self.vertices_of(x))


class BasisGram(BasisField, GramField):
    span: Span = eqx.field(static=True)

    def lower(self) -> Float[Array, "n n"]:
        return self.basis.lower(self.coefficients, self.vertices, self.span)

    def pull_back(self, slope: Array) -> GramField:
        slopes = self.basis.pull_back(slope, self.vertices, self.span)
        return dataclasses.replace(self, coefficients=slopes)

    def cross(self, x: Array) -> Float[Array, "k n"]:
        return self.basis.entries(self.coefficients, self.vertices_of(x), self.vertices)

    def prior(self, x: Array, joint: bool) -> Array:
        vertices = self.vertices_of(x)
        if joint:
            return self.basis.entries(self.coefficients, vertices, vertices)
        return self.basis.diagonal(self.coefficients, vertices)

    def apply(self, x: Array, vectors: Array) -> Array:
        rows = self.vertices_of(x)
        return self.basis.apply(self.coefficients, rows, self.vertices, vectors)

    def maps_whole_graph(self, x: Array, vectors: Array) -> bool:
        return isinstance(self.basis, ResolventBasis) and self.basis.maps_whole_graph(
            len(x), vectors.shape, (x, self, vectors)
        )

    def explained(self, x: Array, root: Array) -> Array | None:
        if not self.maps_whole_graph(x, root[:, :1]):
            return None
        assert isinstance(self.basis, ResolventBasis)
        vectors = np.asarray(dense.whiten(root, np.eye(len(root)), transposed=True))
        filter, pair = (
            self.source.kernel.spectral_filter(),
            (self.vertices_of(x), self.vertices),
        )
        return self.basis.squared_norms(filter, self.coefficients, *pair, vectors)

    def chunk(self, rows: int) -> int:
        if isinstance(self.basis, EigenBasis):
            return chunk_for(max(rows, len(self.coefficients)))
        return super().chunk(rows)
