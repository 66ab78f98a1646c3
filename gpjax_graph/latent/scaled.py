"""Any field, multiplied by a known number at each row: vertex normalisation."""

import dataclasses
from typing import Self

from jaxtyping import Float

from gpjax_graph.latent.base import Factor, Field, Solution
from gpjax_graph.typing import Array, Draws, Given, Key


class Scaled(Field):
    inner: Field
    scales: Float[Array, " n"]

    def factor(self, noise: Array) -> Factor:
        return ScaledFactor(self, noise)

    def multiply(self, vectors: Array) -> Array:
        scales = self.scales[:, None]
        return scales * self.inner.multiply(scales * vectors)

    def change(self, step: Given[Self], solution: Solution) -> Array:
        scales, moved = self.scales[:, None], step.scales[:, None]
        inner = _inner(solution, scales)
        own = self.inner.change(step.inner, inner)
        own += self.inner.multiply(moved * solution.alpha)
        return scales * own + moved * self.inner.multiply(inner.alpha)

    def draws(self, key: Key, count: int) -> Draws:
        inner = self.inner.draws(key, count)
        return lambda x: self.inner.scales_at(x)[:, None] * inner(x)


def _inner(solution: Solution, scales: Float[Array, "n 1"]) -> Solution:
    return Solution(solution.residual / scales, solution.alpha * scales, solution.state)


class ScaledFactor(Factor):
    """Dividing each row by its scale leaves the inner field, with other noise."""

    def __init__(self, field: Scaled, noise: Float[Array, " n"]) -> None:
        self.field, self.noise, self.scales = field, noise, field.scales[:, None]
        self.inner = field.inner.factor(noise / field.scales**2)
        logs = field.scales.__array_namespace__().log(field.scales)
        self.logdet, self.chunk = self.inner.logdet + 2 * logs.sum(), self.inner.chunk

    def solve(self, residual: Array) -> Solution:
        inner = self.inner.solve(residual / self.scales)
        return Solution(residual, inner.alpha / self.scales, inner.state)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return self.inner.inverse_diagonal() / self.field.scales**2

    def mean(self, x: Array, solution: Solution) -> Array:
        mean = self.inner.mean(x, _inner(solution, self.scales))
        return self.field.inner.scales_at(x)[:, None] * mean

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        mean, spread = self.inner.moments(x, _inner(solution, self.scales), joint)
        scales = self.field.inner.scales_at(x)
        left = scales[:, None] if joint else scales
        return scales[:, None] * mean, left * spread * scales

    def slopes(self, solution: Solution, copies: int) -> tuple[Field, Array]:
        inner, in_noise = self.inner.slopes(_inner(solution, self.scales), copies)
        in_noise = in_noise / self.field.scales**2
        misfit = (solution.residual * solution.alpha).sum(axis=1)
        in_scales = (misfit - copies - 2 * self.noise * in_noise) / self.field.scales
        return dataclasses.replace(self.field, inner=inner, scales=in_scales), in_noise
