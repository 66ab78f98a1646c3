"""A Markov field, solved exactly by a sparse factorisation."""

import functools
import math

import equinox as eqx
import numpy as np
from jaxtyping import Float

from gpjax_graph.bases import structure
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.latent.base import Factor, Source
from gpjax_graph.latent.markov import Markov, MarkovFactor, numbers_at, shift_of
from gpjax_graph.linalg import dense, host
from gpjax_graph.linalg.precision import PrecisionMatrix
from gpjax_graph.linalg.shifted import ShiftedLaplacian
from gpjax_graph.linalg.sparse.factor import SparseFactor
from gpjax_graph.typing import Array, Key, Scalar


def _shifted(laplacian: Laplacian) -> ShiftedLaplacian:
    layout = structure.fronts(laplacian), laplacian.components, laplacian.round_off
    return ShiftedLaplacian(laplacian.matrix, laplacian.upper_bound, *layout)


def longest_lengthscale(laplacian: Laplacian, power: int) -> float:
    structure.fronts(laplacian, power**2.0)
    return math.sqrt(2 * power / laplacian.derived(_shifted).least_shift)


def precision_field(source: Source, power: int) -> "Precision":
    laplacian = source.kernel.domain.laplacian
    t = shift_of(source, power, longest_lengthscale(laplacian, power), "precision")
    shifted = laplacian.derived(_shifted)
    numbers = numbers_at(
        source, t + shifted.offset, lambda u: shifted.logdet_and_trace(u, power)[1]
    )
    return Precision(source, shifted, power, *numbers)


class Precision(Markov):
    shifted: ShiftedLaplacian = eqx.field(static=True)

    def factor(self, noise: Array) -> Factor:
        return PrecisionFactor(self, noise)

    @dense.lazy
    def _prior(self) -> SparseFactor:
        return self.shifted.factorise(np.exp(-self.u))

    def smoothed(self, x: Array) -> Array:
        return self._prior.solve(x[:, None])[:, 0]

    def variances(self, vertices: Array) -> Array:
        return self.shifted.variances(self.u, vertices, self.power)

    def coloured(self, key: Key, count: int) -> Array:
        shape = self.shifted.size, count
        colour = functools.partial(self.shifted.colour, self.power)
        white = host.white_noise(key, 0, shape)
        return host.linear(host.Maps(colour, colour), shape, white, self.u)


class PrecisionFactor(MarkovFactor):
    field: Precision

    def __init__(self, field: Precision, noise: Float[Array, " n"]) -> None:
        super().__init__(field, noise)
        self.system, self.at = (
            PrecisionMatrix(field.shifted, field.power),
            (field.u, self.d),
        )

    def _solve(self, rhs: Array) -> Array:
        return self.system.solve(*self.at, rhs)

    def _prior_logdet(self, order: int) -> Scalar:
        field = self.field
        return field.power * field.shifted.logdet_and_trace(field.u, 1, order)[0]

    def _logdet_ratio(self) -> Scalar:
        return self.system.logdet(*self.at) - self._prior_logdet(0)

    def _variances(self) -> Array:
        return self.system.inverse(*self.at)[1]

    def _rest(self) -> Array:
        return self.system.inverse(*self.at)[2]

    def _traces(self) -> tuple[Scalar, Scalar, Array]:
        by_u, variances, _ = self.system.inverse(*self.at)
        by_scale = (self.pooled * variances).sum()
        return by_u - self._prior_logdet(1), by_scale, self.inverse_diagonal()
