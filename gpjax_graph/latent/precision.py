"""A whole-number Matérn field, through its sparse precision matrix.

With M = I + L/t and t = 2ν/ℓ², the prior covariance is scale · M^(-ν). Observations
add d = scale / noise to the diagonal, and the posterior covariance is scale · P⁻¹ with
P = M^ν + diag(d).
"""

import dataclasses
import functools
import math
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.bases import structure
from gpjax_graph.checks import is_traced, refuse_if
from gpjax_graph.kernels.parameters import scalar
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.latent.base import Factor, Field, Solution, Source, noise_slopes
from gpjax_graph.linalg import dense, host
from gpjax_graph.linalg.precision import QUIET, PrecisionMatrix
from gpjax_graph.linalg.shifted import ShiftedLaplacian
from gpjax_graph.linalg.sparse.factor import SparseFactor
from gpjax_graph.resources import require_draws
from gpjax_graph.typing import Array, Draws, Given, Key, Scalar


def _shifted(laplacian: Laplacian) -> ShiftedLaplacian:
    layout = structure.fronts(laplacian), laplacian.components, laplacian.round_off
    return ShiftedLaplacian(laplacian.matrix, laplacian.upper_bound, *layout)


def longest_lengthscale(laplacian: Laplacian, power: int) -> float:
    structure.fronts(laplacian, power**2.0)
    return math.sqrt(2 * power / laplacian.derived(_shifted).least_shift)


def precision_field(source: Source, power: int) -> "Precision":
    kernel, laplacian = source.kernel, source.kernel.domain.laplacian
    lengthscale = scalar(kernel.lengthscale)
    longest = longest_lengthscale(laplacian, power)
    lengthscale = refuse_if(
        lengthscale,
        lengthscale > longest,
        "The lengthscale is outside the precision solver's trusted region, which for "
        f"this graph at smoothness {power} ends at {longest:.4g}. Drop edges that are "
        "too weak to matter, bound it with SigmoidBounded, use gpjax_graph.fit, which "
        "stays inside, or use solver='spectral'.",
    )
    shifted, xp = laplacian.derived(_shifted), dense.namespace(lengthscale)
    t = 1 / (lengthscale**2 / (2 * power) + 1e-30 / shifted.norm)
    u = xp.log(t + shifted.offset)
    scale: Scalar = 1.0
    if kernel.normalise == "mean":
        trace = shifted.logdet_and_trace(u, power)[1]
        scale = scalar(kernel.variance) * shifted.size / trace
    numbers = xp.asarray(u), dense.namespace(scale).asarray(scale)
    return Precision(source, shifted, power, *numbers, kernel.vertices_of(source.x))


class Precision(Field):
    shifted: ShiftedLaplacian = eqx.field(static=True)
    power: int = eqx.field(static=True)
    u: Float[Array, ""]  # log t
    scale: Float[Array, ""]
    vertices: Int[Array, " n"]

    def factor(self, noise: Array) -> Factor:
        return PrecisionFactor(self, noise)

    @dense.lazy
    def _prior(self) -> SparseFactor:
        return self.shifted.factorise(np.exp(-self.u))

    def scales_at(self, x: Array) -> Float[Array, " k"]:
        kernel = self.source.kernel
        variances = self.shifted.variances(self.u, kernel.vertices_of(x), self.power)
        return (scalar(kernel.variance) / variances) ** 0.5

    def multiply(self, vectors: Array) -> Array:
        x = dense.totals(vectors, self.vertices, self.shifted.size)[:, None]
        for _ in range(self.power):
            x = self._prior.solve(x)
        return self.scale * x[self.vertices, 0]

    def change(self, step: Given[Self], solution: Solution) -> Array:
        x = solution.state[:, :1]  # M^(-ν) α
        change = step.scale * x
        if step.u:
            change += step.u * self.power * self.scale * (x - self._prior.solve(x))
        return change[self.vertices, 0]

    def draws(self, key: Key, count: int) -> Draws:
        shape = self.shifted.size, count
        require_draws(*shape, 5 * (1 + self.power))
        colour = functools.partial(self.shifted.colour, self.power)
        white = host.white_noise(key, 0, shape)
        draws = self.scale**0.5 * host.linear(
            host.Maps(colour, colour), shape, white, self.u
        )
        return lambda x: dense.take(draws, self.source.kernel.vertices_of(x))


class PrecisionFactor(Factor):
    """Solutions keep Mᵏ P⁻¹ r at every vertex, for each k below ν."""

    chunk = 2**62

    def __init__(self, field: Precision, noise: Float[Array, " n"]) -> None:
        self.field, self.weights, self.size = field, 1 / noise, field.shifted.size
        self.system = PrecisionMatrix(field.shifted, field.power)
        self.pooled = dense.totals(self.weights, field.vertices, self.size)
        self.share = self.weights / self._at_rows(self.pooled)
        self.at = field.u, field.scale * self.pooled
        prior = field.shifted.logdet_and_trace(field.u, 1)[0]
        own = dense.namespace(noise).log(noise).sum()
        self.logdet = self.system.logdet(*self.at) - field.power * prior + own

    def _at_rows(self, values: Array) -> Array:
        return dense.take(values, self.field.vertices)

    def solve(self, residual: Array) -> Solution:
        field, share = self.field, self.share[:, None]
        weighted = self.weights[:, None] * residual
        x = self.system.solve(
            *self.at, dense.totals(weighted, field.vertices, self.size)
        )
        alpha = weighted - field.scale * self.weights[:, None] * self._at_rows(x[:, 0])
        if not is_traced(alpha) and self.at[1].max() < QUIET:
            return Solution(residual, alpha, x)
        # At a vertex with little noise that cancels, and M xᵥ₋₁ is its total of α.
        reach, last = math.e**-field.u, x[:, -1]
        size = self._at_rows((1 + reach * field.shifted.degrees[:, None]) * abs(last))
        total = self._at_rows(last + reach * field.shifted.multiply(last))
        level = self._at_rows(dense.totals(share * residual, field.vertices, self.size))
        exact = self.weights[:, None] * (residual - level) + share * total
        alpha = dense.namespace(alpha).where(abs(weighted) > size, exact, alpha)
        return Solution(residual, alpha, x)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        rest = self._at_rows(self.system.inverse(*self.at)[2])
        return self.weights * (1 - self.share + self.share * rest)

    def mean(self, x: Array, solution: Solution) -> Array:
        vertices = self.field.source.kernel.vertices_of(x)
        return self.field.scale * dense.take(solution.state[:, 0], vertices)

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        vertices = self.field.source.kernel.vertices_of(x)
        if joint:
            inverse = self._block(vertices)
        else:
            inverse = dense.take(self.system.inverse(*self.at)[1], vertices)
        return self.mean(x, solution), self.field.scale * inverse

    def _block(self, vertices: Int[Array, " k"]) -> Float[Array, "k k"]:
        def columns(some: Array) -> Array:
            units = 1.0 * (np.arange(self.size)[:, None] == some)
            return dense.take(self.system.solve(*self.at, units)[:, 0], vertices).T

        inverse = dense.in_chunks(columns, vertices, 2**22 // self.size + 1, self.at)
        return (inverse + inverse.T) / 2

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        field, x = self.field, left.state[:, 0]
        by_u, variances, _ = self.system.inverse(*self.at)
        by_u = by_u - field.power * field.shifted.logdet_and_trace(field.u, 1, 1)[0]
        energy = dense.dots(self._at_rows(x), right.alpha).sum()
        in_u = (
            field.power
            * field.scale
            * (energy - dense.dots(x, right.state[:, -1]).sum())
        )
        in_scale = energy - copies * (self.pooled * variances).sum()
        asarray = dense.namespace(in_u, by_u, in_scale).asarray
        slopes = {
            "u": asarray((in_u - copies * by_u) / 2),
            "scale": asarray(in_scale / 2),
        }
        in_noise = noise_slopes(left, right, copies * self.inverse_diagonal())
        return dataclasses.replace(field, **slopes), in_noise
