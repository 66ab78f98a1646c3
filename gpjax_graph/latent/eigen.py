"""Two ways with eigenpairs that beat the Gram matrix when observations are many.

The process is U β with β ~ N(0, diag(w)). With n observations, m eigenpairs and k
unobserved vertices, a step costs k²m by the complement and nm² by the weights.
"""

import abc
import dataclasses
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gpjax_graph.bases.eigen import EigenBasis
from gpjax_graph.latent.base import Factor, Field, Solution, chunk_for, noise_slopes
from gpjax_graph.latent.gram import BasisField
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Given, Host, Scalar


class EigenField(BasisField):
    basis: EigenBasis = eqx.field(static=True)

    def change(self, step: Given[Self], solution: Solution) -> Array:
        return self.basis.expand(
            self.vertices, step.coefficients[:, None] * solution.state
        )


class Complement(EigenField):
    """For distinct vertices, one noise level and all eigenpairs."""

    def factor(self, noise: Array) -> "ComplementFactor":
        return ComplementFactor(self, noise)

    def unseen(self) -> Float[Array, "k m"]:
        size, seen = len(self.coefficients), len(self.vertices)
        counts = dense.totals(np.ones(seen), self.vertices, size)
        return self.basis.rows(counts.argsort(stable=True)[: size - seen])

    def logdet_and_misfit(
        self, noise: Array, y: Host, level: Scalar
    ) -> tuple[Array, Array]:
        """log det Σ and rᵀΣ⁻¹r in JAX, for a constant mean.

        Projecting fixed data once leaves a step no pass over all the eigenvectors.
        """
        centre, unseen = y.mean(axis=0), self.unseen()
        both = self.basis.project(self.vertices, np.c_[np.ones(len(y)), y - centre])
        projected = both[:, 1:] + both[:, :1] * (centre - level)
        total = self.coefficients + noise.mean()
        logdet = jnp.log(total).sum()
        if len(unseen):
            matrix = jnp.einsum(
                "km,jm->kj", unseen / total, unseen, precision="highest"
            )
            pull = dense.product(unseen, projected / total[:, None])
            correction, fill = dense.logdet_and_solve(matrix, dense.exported(pull))
            logdet, projected = logdet + correction, projected - (fill.T @ unseen).T
        return logdet, (projected.T**2 / total).sum()


class Weights(EigenField):
    """For fewer eigenpairs than observations: Bayesian linear regression on β."""

    even: bool = eqx.field(static=True)  # whether all rows have the same noise

    def factor(self, noise: Array) -> Factor:
        return WeightsFactor(self, noise)


class _EigenFactor(Factor):
    """Solutions keep Uᵀα, from which the mean of β is one product away."""

    def __init__(self, field: EigenField, noise: Float[Array, " n"]) -> None:
        self.field, self.basis, self.noise = field, field.basis, noise
        self.weights = field.coefficients
        self.chunk = chunk_for(len(field.coefficients))

    @abc.abstractmethod
    def _spread(self, rows: Float[Array, "k m"], joint: bool) -> Array:
        """The posterior covariance of rows β."""

    def mean(self, x: Array, solution: Solution) -> Array:
        beta = self.weights[:, None] * solution.state
        return self.basis.expand(self.field.vertices_of(x), beta)

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        rows = self.basis.rows(self.field.vertices_of(x))
        mean = dense.product(rows, self.weights[:, None] * solution.state)
        return mean, self._spread(rows, joint)

    def _slopes(
        self, left: Solution, right: Solution, seen: Array, inverse_diagonal: Scalar
    ) -> tuple[Field, Array]:
        """From diag(UᵀΣ⁻¹U) and diag(Σ⁻¹), or its mean if the noise is even."""
        slopes = (dense.dots(left.state, right.state) - seen) / 2
        field = dataclasses.replace(self.field, coefficients=slopes)
        return field, noise_slopes(left, right, inverse_diagonal)


class ComplementFactor(_EigenFactor):
    """With every vertex observed, U diagonalises Σ. A Schur complement then takes the
    unobserved ones out.
    """

    def __init__(self, field: Complement, noise: Float[Array, " n"]) -> None:
        super().__init__(field, noise)
        self.total, self.unseen = self.weights + noise.mean(), field.unseen()
        self.root = dense.cholesky(dense.outer(self.unseen / self.total**0.5))
        logs = dense.namespace(self.total).log(self.total)
        self.logdet = logs.sum() + dense.logdet(self.root)

    def solve(self, residual: Array) -> Solution:
        vertices, total = self.field.vertices, self.total[:, None]
        projected = self.basis.project(vertices, residual)
        fill = dense.solve(self.root, dense.product(self.unseen, projected / total))
        state = (projected - dense.product(self.unseen.T, fill)) / total
        return Solution(residual, self.basis.expand(vertices, state), state)

    @dense.lazy
    def _lost(self) -> Float[Array, "k m"]:
        """UᵀΣ⁻¹U = diag(1 / total) - lostᵀ lost."""
        return dense.whiten(self.root, self.unseen) / self.total

    def inverse_diagonal(self) -> Float[Array, " n"]:
        rows = self.basis.rows(self.field.vertices)
        lost = dense.squares(dense.product(rows, self._lost.T))
        return dense.squares(rows / self.total**0.5) - lost

    def _spread(self, rows: Array, joint: bool) -> Array:
        own = dense.root_of(self.weights * self.noise.mean() / self.total)
        mixed = dense.product(rows, (self._lost * self.weights).T)
        return dense.spread(rows * own, joint) + dense.spread(mixed, joint)

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        seen = copies * (1 / self.total - dense.squares(self._lost.T))
        return self._slopes(left, right, seen, seen.sum() / len(self.noise))


class WeightsFactor(_EigenFactor):
    def __init__(self, field: Weights, noise: Float[Array, " n"]) -> None:
        super().__init__(field, noise)
        self.even, xp = field.even, dense.namespace(self.weights, noise)
        if field.even:
            self.information = self.basis.moments(field.vertices) / noise.mean()
        else:
            rows = self.basis.rows(field.vertices) / noise[:, None] ** 0.5
            self.information = dense.spread(rows.T, True)
        scale = dense.root_of(self.weights)
        root = dense.cholesky((scale[:, None] * self.information * scale).T, 1.0)
        self.logdet = dense.logdet(root) + xp.log(noise).sum()
        self.half = dense.whiten(root, xp.diag(scale))  # β has covariance halfᵀ half

    def solve(self, residual: Array) -> Solution:
        vertices, noise = self.field.vertices, self.noise[:, None]
        pull = self.basis.project(vertices, residual / noise)
        beta = dense.product(self.half.T, dense.product(self.half, pull))
        alpha = (residual - self.basis.expand(vertices, beta)) / noise
        return Solution(residual, alpha, self._unweighted(beta, pull))

    def _unweighted(self, beta: Array, pull: Array) -> Array:
        """Uᵀα, by whichever formula does not cancel."""
        xp, weights = dense.namespace(beta), self.weights[:, None]
        strong = weights * self.information.diagonal()[:, None] > 1
        rest = pull - dense.product(self.information, beta)
        return xp.where(strong, beta / xp.where(strong, weights, 1), rest)

    def _spread(self, rows: Array, joint: bool) -> Array:
        return dense.spread(dense.product(rows, self.half.T), joint)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        variances = self._spread(self.basis.rows(self.field.vertices), False)
        return (1 - variances / self.noise) / self.noise

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        mixed = dense.product(self.half, self.information)
        seen = copies * (self.information.diagonal() - dense.squares(mixed.T))
        if not self.even:
            return self._slopes(left, right, seen, copies * self.inverse_diagonal())
        used = (seen * self.weights).sum() / len(self.noise)
        return self._slopes(left, right, seen, (copies - used) / self.noise)
