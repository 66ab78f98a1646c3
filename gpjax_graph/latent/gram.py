"""Fields that are conditioned through their Gram matrix, at a cost of n³."""

import abc
import dataclasses

import equinox as eqx
from jaxtyping import Float, Int

from gpjax_graph.bases.base import Basis, Span
from gpjax_graph.bases.eigen import EigenBasis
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

    def chunk(self, rows: int) -> int:
        # Large, because with resolvents each chunk is a sweep over the poles.
        return 2 * chunk_for(rows)

    def factor(self, noise: Float[Array, " n"]) -> Factor:
        return GramFactor(self, noise)


class GramFactor(Factor):
    def __init__(self, field: GramField, noise: Float[Array, " n"]) -> None:
        self.field, self.chunk = field, field.chunk(len(noise))
        self.root = dense.cholesky(field.lower(), noise)
        self.logdet = dense.logdet(self.root)

    def solve(self, residual: Array) -> Solution:
        return Solution(residual, dense.solve(self.root, residual), residual[:0])

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return dense.inverse(self.root).diagonal().copy()

    def mean(self, x: Array, solution: Solution) -> Array:
        return self.field.apply(x, solution.alpha)

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        cross = self.field.cross(x)
        explained = dense.spread(dense.whiten(self.root, cross.T).T, joint)
        mean = dense.product(cross, solution.alpha)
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

    def chunk(self, rows: int) -> int:
        if isinstance(self.basis, EigenBasis):
            return chunk_for(max(rows, len(self.coefficients)))
        return super().chunk(rows)
