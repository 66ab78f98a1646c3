"""Any field plus an independent effect that equal rows share.

Within a group of equal rows the inner field is constant too. So the effect acts as more
noise on the group's mean, and leaves the differences within the group alone.
"""

import dataclasses
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int, Num

from gpjax_graph.latent.base import Factor, Field, Solution, Wrapper
from gpjax_graph.linalg import dense, hashing, host
from gpjax_graph.typing import Array, Draws, Given, Host, Key


def first_equal(rows: Num[Array, "k d"], among: Num[Array, "n d"]) -> Int[Array, " k"]:
    """For each row, the first that equals it in ``among``; n if none does."""

    def find(rows: Host, among: Host) -> list[Host]:
        (known, first), keys = (
            np.unique(hashing.keys(among), return_index=True),
            hashing.keys(rows),
        )
        at = np.searchsorted(known[:-1], keys)
        return [np.where(known[at] == keys, first[at], len(among))]

    parts = map(dense.constant, (rows, among))
    return host.call(find, [(len(rows),)], *parts)[0].astype(np.int32)


class White(Field):
    inner: Field
    columns: tuple[int, ...] = eqx.field(static=True)  # on which rows must be equal
    stream: int = eqx.field(static=True)  # of random numbers, apart from other terms'
    groups: Int[Array, " n"]
    variance: Float[Array, ""]

    def pooled(self, values: Float[Array, "n ..."]) -> Float[Array, "n ..."]:
        """For each row, the total over its group."""
        return dense.take(dense.totals(values, self.groups, len(values)), self.groups)

    def factor(self, noise: Array) -> Factor:
        return WhiteFactor(self, noise)

    def multiply(self, vectors: Array) -> Array:
        return self.inner.multiply(vectors) + self.variance * self.pooled(vectors)

    def change(self, step: Given[Self], solution: Solution) -> Array:
        own = step.variance * self.pooled(solution.alpha)
        return self.inner.change(step.inner, solution.state) + own

    def draws(self, key: Key, count: int) -> Draws:
        inner = self.inner.draws(key, count)
        seeds = host.white_noise(key, 3 + self.stream, (count,))

        def effects(rows: Host, seeds: Host) -> list[Host]:
            return [hashing.normals(rows, seeds)]

        def draws(x: Array) -> Array:
            rows = dense.constant(x[:, list(self.columns)])
            white = host.call(effects, [(len(x), count)], rows, seeds)[0]
            return inner(x) + self.variance**0.5 * white

        return draws


class WhiteFactor(Wrapper):
    """Solutions keep the inner one, which is for each group's mean."""

    def __init__(self, field: White, noise: Float[Array, " n"]) -> None:
        self.field, self.weights = field, 1 / noise
        total = field.pooled(self.weights)
        self.share, self.widening = self.weights / total, 1 + field.variance * total
        self.within = self.weights * (1 - self.share)  # diag(Σ⁻¹) from differences
        self.inner = field.inner.factor(noise * self.widening)
        logs = dense.namespace(self.widening).log(self.widening)
        self.own_logdet = -((1 - self.share) * logs).sum()
        self.chunk = self.inner.chunk

    def solve(self, residual: Array) -> Solution:
        level = self.field.pooled(self.share[:, None] * residual)
        inner = self.inner.solve(level)
        apart = self.weights[:, None] * (residual - level)
        return Solution(residual, inner.alpha + apart, inner)

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return self.inner.inverse_diagonal() + self.within * (1 - 1 / self.widening)

    def _shrunk(self, x: Array, mean: Array, solution: Solution) -> tuple[Array, Array]:
        """The mean with the effect, and the share of it that is the inner field's."""
        columns, xp = list(self.field.columns), dense.namespace(self.widening)
        row = first_equal(x[:, columns], self.field.source.x[:, columns])
        kept = 1 / dense.take(xp.append(self.widening, 1.0), row)
        level = dense.take(solution.state.residual, row)
        return kept[:, None] * mean + (1 - kept[:, None]) * level, kept

    def mean(self, x: Array, solution: Solution) -> Array:
        return self._shrunk(x, self.inner.mean(x, solution.state), solution)[0]

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        mean, spread = self.inner.moments(x, solution.state, joint)
        mean, kept = self._shrunk(x, mean, solution)
        if not joint:
            return mean, kept * (kept * spread + self.field.variance)
        group = first_equal(*[x[:, list(self.field.columns)]] * 2)
        own = self.field.variance * (group[:, None] == group)
        return mean, kept[:, None] * (kept * spread + own)

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        inner, in_noise = self.inner.slopes(left.state, right.state, copies)
        # What is left is each group's slope, times the square of the row's share.
        shared = in_noise + copies / 2 * self.within / self.widening
        in_variance = (shared / self.field.pooled(self.share**2)).sum()
        apart = dense.dots(left.alpha, right.alpha)
        apart -= dense.dots(left.state.alpha, right.state.alpha) + copies * self.within
        field = dataclasses.replace(self.field, inner=inner, variance=in_variance[...])
        return field, shared + apart / 2
