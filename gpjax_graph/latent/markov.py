"""A whole-number Matérn field, through its sparse precision matrix, however solved.

With M = I + L/t and t = 2ν/ℓ², the prior covariance is scale · M^(-ν). Observations
add d = scale / noise to the diagonal, and the posterior covariance is scale · P⁻¹ with
P = M^ν + diag(d).
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.checks import is_traced, refuse_if
from gpjax_graph.kernels.parameters import scalar
from gpjax_graph.latent.base import Factor, Field, Solution, Source, noise_slopes
from gpjax_graph.linalg import dense
from gpjax_graph.linalg.iterative.powers import Powers
from gpjax_graph.linalg.precision import QUIET
from gpjax_graph.linalg.shifted import ShiftedLaplacian
from gpjax_graph.resources import require_draws
from gpjax_graph.typing import Array, Draws, Given, Key, Scalar


def shift_of(source: Source, power: int, longest: float, solver: str) -> Scalar:
    """t, if the lengthscale is in the trusted region."""
    lengthscale = scalar(source.kernel.lengthscale)
    lengthscale = refuse_if(
        lengthscale,
        lengthscale > longest,
        f"The lengthscale is outside the {solver} solver's trusted region, which for "
        f"this graph at smoothness {power} ends at {longest:.4g}. Drop edges that are "
        "too weak to matter, bound it with SigmoidBounded, use gpjax_graph.fit, which "
        "stays inside, or use solver='spectral'.",
    )
    degree = source.kernel.domain.laplacian.upper_bound
    return 1 / (lengthscale**2 / (2 * power) + 1e-30 / degree)


def numbers_at(
    source: Source, t: Scalar, trace: Callable[[Scalar], Scalar]
) -> tuple[Array, Array, Int[Array, " n"]]:
    """u, the scale and the vertices; ``trace(u)`` is that of M^(-ν)."""
    kernel, xp = source.kernel, dense.namespace(t)
    u, scale = xp.asarray(xp.log(t)), 1.0
    if kernel.normalise == "mean":
        scale = scalar(kernel.variance) * kernel.num_vertex / trace(u)
    return u, dense.namespace(scale).asarray(scale), kernel.vertices_of(source.x)


class Markov(Field):
    shifted: ShiftedLaplacian | Powers = eqx.field(static=True)
    power: int = eqx.field(static=True)
    u: Float[Array, ""]  # log t
    scale: Float[Array, ""]
    vertices: Int[Array, " n"]

    @abc.abstractmethod
    def smoothed(self, x: Float[Array, "N k"]) -> Float[Array, "N k"]:
        """M⁻¹ x."""

    @abc.abstractmethod
    def variances(self, vertices: Int[Array, " k"]) -> Float[Array, " k"]:
        """On the diagonal of M^(-ν)."""

    @abc.abstractmethod
    def coloured(self, key: Key, count: int) -> Float[Array, "N count"]:
        """Draws from N(0, M^(-ν))."""

    def scales_at(self, x: Array) -> Float[Array, " k"]:
        kernel = self.source.kernel
        return (scalar(kernel.variance) / self.variances(kernel.vertices_of(x))) ** 0.5

    def multiply(self, vectors: Array) -> Array:
        x = dense.totals(vectors, self.vertices, self.shifted.size)
        for _ in range(self.power):
            x = self.smoothed(x)
        return self.scale * x[self.vertices]

    def change(self, step: Given[Self], solution: Solution) -> Array:
        x = solution.state[:, 0]  # M^(-ν) α
        change = step.scale * x
        if step.u:
            change += step.u * self.power * self.scale * (x - self.smoothed(x))
        return change[self.vertices]

    def draws(self, key: Key, count: int) -> Draws:
        require_draws(self.shifted.size, count, 5 * (1 + self.power))
        draws = self.scale**0.5 * self.coloured(key, count)
        return lambda x: dense.take(draws, self.source.kernel.vertices_of(x))


class MarkovFactor(Factor):
    """Solutions keep Mᵏ P⁻¹ r at every vertex, for each k below ν."""

    chunk = 2**62

    def __init__(self, field: Markov, noise: Float[Array, " n"]) -> None:
        self.field, self.weights, self.size = field, 1 / noise, field.shifted.size
        self.pooled = dense.totals(self.weights, field.vertices, self.size)
        self.share = self.weights / self._at_rows(self.pooled)
        self.d = field.scale * self.pooled

    @abc.abstractmethod
    def _solve(self, rhs: Float[Array, "N k"]) -> Float[Array, "N power k"]: ...

    @abc.abstractmethod
    def _logdet_ratio(self) -> Scalar:
        """log det P - log det M^ν."""

    @abc.abstractmethod
    def _variances(self) -> Float[Array, " N"]:
        """diag P⁻¹."""

    @abc.abstractmethod
    def _rest(self) -> Float[Array, " N"]:
        """1 - d · diag P⁻¹, without its cancellation."""

    @abc.abstractmethod
    def _traces(self) -> tuple[Scalar, Scalar, Float[Array, " n"]]:
        """The slopes of log det Σ in u, the scale and the noise."""

    def _at_rows(self, values: Array) -> Array:
        return dense.take(values, self.field.vertices)

    @dense.lazy
    def logdet(self) -> Scalar:
        logs = dense.namespace(self.weights).log(self.weights)
        return self._logdet_ratio() - logs.sum()

    def solve(self, residual: Array) -> Solution:
        field, share = self.field, self.share[:, None]
        weighted = self.weights[:, None] * residual
        x = self._solve(dense.totals(weighted, field.vertices, self.size))
        alpha = weighted - field.scale * self.weights[:, None] * self._at_rows(x[:, 0])
        if not is_traced(alpha) and self._is_noisy():
            return Solution(residual, alpha, x)
        # At a vertex with little noise that cancels, and M xᵥ₋₁ is its total of α.
        reach, last = math.e**-field.u, x[:, -1]
        size = self._at_rows((1 + reach * field.shifted.degrees[:, None]) * abs(last))
        total = self._at_rows(last + reach * field.shifted.multiply(last))
        level = self._at_rows(dense.totals(share * residual, field.vertices, self.size))
        exact = self.weights[:, None] * (residual - level) + share * total
        alpha = dense.namespace(alpha).where(abs(weighted) > size, exact, alpha)
        return Solution(residual, alpha, x)

    def _is_noisy(self) -> bool:
        return bool(self.d.max() < QUIET)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        rest = self._at_rows(self._rest())
        return self.weights * (1 - self.share + self.share * rest)

    def mean(self, x: Array, solution: Solution) -> Array:
        vertices = self.field.source.kernel.vertices_of(x)
        return self.field.scale * dense.take(solution.state[:, 0], vertices)

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        vertices = self.field.source.kernel.vertices_of(x)
        if joint:
            inverse = self._block(vertices)
        else:
            inverse = dense.take(self._variances(), vertices)
        return self.mean(x, solution), self.field.scale * inverse

    def _block(self, vertices: Int[Array, " k"]) -> Float[Array, "k k"]:
        def columns(some: Array) -> Array:
            units = 1.0 * (np.arange(self.size)[:, None] == some)
            return dense.take(self._solve(units)[:, 0], vertices).T

        width = max(2**22 // self.size, 16)
        inverse = dense.in_chunks(columns, vertices, width, (self.field.u, self.d))
        return (inverse + inverse.T) / 2

    def _forms(self, left: Solution, right: Solution) -> tuple[Scalar, Scalar]:
        """The slopes of tr(aᵀ K b) in u and the scale."""
        field, x = self.field, left.state[:, 0]
        energy = dense.dots(self._at_rows(x), right.alpha).sum()
        rough = energy - dense.dots(x, right.state[:, -1]).sum()
        return field.power * field.scale * rough, energy

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        (in_u, in_scale), (by_u, by_scale, by_noise) = (
            self._forms(left, right),
            self._traces(),
        )
        asarray = dense.namespace(in_u, by_u, in_scale).asarray
        slopes = {
            "u": asarray((in_u - copies * by_u) / 2),
            "scale": asarray((in_scale - copies * by_scale) / 2),
        }
        in_noise = noise_slopes(left, right, copies * by_noise)
        return dataclasses.replace(self.field, **slopes), in_noise
