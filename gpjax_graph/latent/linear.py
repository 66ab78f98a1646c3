"""Any field plus linear terms F β, with β ~ N(0, V), by Woodbury's identity."""

import dataclasses
from typing import Self

import equinox as eqx
import numpy as np
from gpjax.kernels.base import AbstractKernel, Constant
from jaxtyping import Float, Num

from gpjax_graph.latent.base import Factor, Field, Solution, Wrapper
from gpjax_graph.linalg import dense, host
from gpjax_graph.typing import Array, Draws, Given, Key

ONES = -1  # in place of a column of the inputs


def columns_of(kernel: AbstractKernel, width: int) -> tuple[int, ...]:
    if type(kernel) is Constant:
        return (ONES,)
    try:
        return tuple(np.arange(width)[kernel.active_dims].tolist())
    except IndexError:
        raise ValueError(
            f"A {type(kernel).__name__} has active_dims={kernel.active_dims}, but the "
            f"inputs have only {width} columns."
        ) from None


def features_of(x: Num[Array, "k d"], columns: tuple[int, ...]) -> Float[Array, "k q"]:
    chosen = np.array(columns)
    return dense.namespace(x).where(chosen == ONES, 1.0, x[:, chosen])


class Linear(Field):
    inner: Field
    columns: tuple[int, ...] = eqx.field(static=True)
    x: Num[Array, "n d"]
    variances: Float[Array, " q"]

    @dense.lazy
    def features(self) -> Float[Array, "n q"]:
        return features_of(self.x, self.columns)

    def factor(self, noise: Array) -> Factor:
        return LinearFactor(self, noise)

    def multiply(self, vectors: Array) -> Array:
        beta = self.variances[:, None] * dense.product(self.features.T, vectors)
        return self.inner.multiply(vectors) + dense.product(self.features, beta)

    def change(self, step: Given[Self], solution: Solution) -> Array:
        inner, projected = solution.state
        own = dense.product(self.features, step.variances[:, None] * projected)
        return self.inner.change(step.inner, inner) + own

    def draws(self, key: Key, count: int) -> Draws:
        inner = self.inner.draws(key, count)
        white = host.white_noise(key, 2, (len(self.columns), count))
        beta = dense.root_of(self.variances)[:, None] * white
        return lambda x: inner(x) + dense.product(features_of(x, self.columns), beta)


class LinearFactor(Wrapper):
    """Solutions keep the inner one for r - F β, and Fᵀα.

    No square root of V is taken: GPJax's ``Constant`` may be zero or negative.
    """

    def __init__(self, field: Linear, noise: Float[Array, " n"]) -> None:
        self.field, self.inner = field, field.inner.factor(noise)
        self.gain, self.chunk = self.inner.solve(field.features), self.inner.chunk
        information = dense.product(field.features.T, self.gain.alpha)
        xp = dense.namespace(information, field.variances)
        system = xp.eye(len(information)) + information * field.variances
        self.own_logdet = dense.signed_logdet(system)
        self.shrink = dense.general_inverse(system)
        self.seen = (self.shrink * information.T).sum(axis=1)  # diag(FᵀΣ⁻¹F)
        covariance = field.variances[:, None] * self.shrink
        self.covariance = (covariance + covariance.T) / 2  # of β, given the data

    def solve(self, residual: Array) -> Solution:
        pull = dense.product(self.gain.alpha.T, residual)
        projected = dense.product(self.shrink, pull)
        explained = self.gain.mixed(-self.field.variances[:, None] * projected)
        inner = self.inner.solve(residual).plus(explained)
        return Solution(residual, inner.alpha, (inner, projected))

    def coefficients(self, solution: Solution) -> Float[Array, "q p"]:
        return self.field.variances[:, None] * solution.state[1]

    def inverse_diagonal(self) -> Float[Array, " n"]:
        gain = self.gain.alpha
        lost = (dense.product(gain, self.covariance) * gain).sum(axis=1)
        return self.inner.inverse_diagonal() - lost

    def mean(self, x: Array, solution: Solution) -> Array:
        own = dense.product(
            features_of(x, self.field.columns), self.coefficients(solution)
        )
        return self.inner.mean(x, solution.state[0]) + own

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        features, p = features_of(x, self.field.columns), solution.alpha.shape[1]
        means, spread = self.inner.moments(
            x, solution.state[0].beside(self.gain), joint
        )
        rest = features - means[:, p:]
        mixed = dense.product(rest, self.covariance)
        spread += dense.product(mixed, rest.T) if joint else (mixed * rest).sum(axis=1)
        return means[:, :p] + dense.product(
            features, self.coefficients(solution)
        ), spread

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        # Σ⁻¹ is the inner one less gain · covariance · gainᵀ.
        field, lost = self.field, self.gain.mixed(copies * self.covariance)
        sides = left.state[0].beside(self.gain), right.state[0].beside(lost)
        inner, in_noise = self.inner.slopes(*sides, copies)
        in_variances = (
            dense.dots(left.state[1], right.state[1]) - copies * self.seen
        ) / 2
        in_features = dense.product(left.alpha, self.coefficients(right).T) - lost.alpha
        spread = 1.0 * np.equal.outer(field.columns, np.arange(field.x.shape[1]))
        in_x = dense.product(in_features, spread)
        return dataclasses.replace(
            field, inner=inner, x=in_x, variances=in_variances
        ), in_noise
