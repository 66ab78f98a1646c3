"""Any field, multiplied by a known number at each row: vertex normalisation."""

import dataclasses
from typing import Self

from jaxtyping import Float

from gpjax_graph.latent.base import Factor, Field, Solution, Wrapper
from gpjax_graph.latent.gram import GramField
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Draws, Given, Key


class Scaled(Field):
    inner: Field
    scales: Float[Array, " n"]

    def factor(self, noise: Array) -> Factor:
        return ScaledFactor(self, noise)

    def multiply(self, vectors: Array) -> Array:
        scales = self.scales[:, None]
        return scales * self._multiply_unscaled(scales * vectors)

    def _multiply_unscaled(self, vectors: Array) -> Array:
        return self.inner.multiply(vectors)

    def change(self, step: Given[Self], solution: Solution) -> Array:
        scales = self.scales[:, None]
        moved = step.scales[:, None]
        inner = solution.state
        own = self.inner.change(step.inner, inner)
        if not moved.any():
            return scales * own
        both = dense.namespace(own).hstack([moved * solution.alpha, inner.alpha])
        both, p = self._multiply_unscaled(both), own.shape[1]
        return scales * (own + both[:, :p]) + moved * both[:, p:]

    def draws(self, key: Key, count: int) -> Draws:
        inner = self.inner.draws(key, count)
        return lambda x: self.inner.scales_at(x)[:, None] * inner(x)


class ScaledGram(Scaled, GramField):
    """As a term of a sum, which needs the matrix itself."""

    inner: GramField

    @dense.lazy
    def _unscaled(self) -> Float[Array, "n n"]:
        return dense.mirrored(self.inner.lower()).T

    def _multiply_unscaled(self, vectors: Array) -> Array:
        return dense.product(self._unscaled, vectors)

    def lower(self) -> Float[Array, "n n"]:
        matrix = self._unscaled * self.scales
        matrix *= self.scales[:, None]
        return matrix

    def pull_back(self, slope: Array) -> GramField:
        slope = dense.mirrored(slope).T
        slope *= self.scales
        slope *= self.scales[:, None]
        in_scales = 2 * dense.dots(slope, self._unscaled) / self.scales
        inner = self.inner.pull_back(slope)
        return dataclasses.replace(self, inner=inner, scales=in_scales)

    def change(self, step: Given[Self], solution: Solution) -> Array:
        inner = solution._replace(alpha=self.scales[:, None] * solution.alpha)
        return super().change(step, solution._replace(state=inner))

    def cross(self, x: Array) -> Float[Array, "k n"]:
        return self.inner.scales_at(x)[:, None] * self.inner.cross(x) * self.scales

    def apply(self, x: Array, vectors: Array) -> Array:
        inner = self.inner.apply(x, self.scales[:, None] * vectors)
        return self.inner.scales_at(x)[:, None] * inner

    def prior(self, x: Array, joint: bool) -> Array:
        return _rescaled(self.inner.prior(x, joint), self.inner.scales_at(x))


def _rescaled(spread: Array, scales: Float[Array, " k"]) -> Array:
    return (scales[:, None] if spread.ndim == 2 else scales) * spread * scales


class ScaledFactor(Wrapper):
    """Dividing each row by its scale leaves the inner field, with other noise."""

    def __init__(self, field: Scaled, noise: Float[Array, " n"]) -> None:
        self.field, self.noise, self.scales = field, noise, field.scales
        self.inner = field.inner.factor(noise / self.scales**2)
        logs = dense.namespace(self.scales).log(self.scales)
        self.own_logdet, self.chunk = 2 * logs.sum(), self.inner.chunk

    def solve(self, residual: Array) -> Solution:
        inner = self.inner.solve(residual / self.scales[:, None])
        return Solution(residual, inner.alpha / self.scales[:, None], inner)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return self.inner.inverse_diagonal() / self.scales**2

    def mean(self, x: Array, solution: Solution) -> Array:
        return self.field.inner.scales_at(x)[:, None] * self.inner.mean(
            x, solution.state
        )

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        mean, spread = self.inner.moments(x, solution.state, joint)
        scales = self.field.inner.scales_at(x)
        return scales[:, None] * mean, _rescaled(spread, scales)

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        inner, in_noise = self.inner.slopes(left.state, right.state, copies)
        in_noise = in_noise / self.scales**2
        misfit = dense.dots(left.residual, right.alpha)
        in_scales = (misfit - copies - 2 * self.noise * in_noise) / self.scales
        return dataclasses.replace(self.field, inner=inner, scales=in_scales), in_noise
