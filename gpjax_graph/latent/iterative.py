"""A Markov field, solved from sparse products alone, with seeded estimates."""

import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import Float, Int

from gpjax_graph import rules
from gpjax_graph.bases.eigen import eigen_basis
from gpjax_graph.laplacian import NOT_SEMIDEFINITE, Laplacian
from gpjax_graph.latent.base import Factor, Source
from gpjax_graph.latent.markov import Markov, MarkovFactor, numbers_at, shift_of
from gpjax_graph.linalg import dense
from gpjax_graph.linalg.iterative import inverse
from gpjax_graph.linalg.iterative.columns import WIDTH
from gpjax_graph.linalg.iterative.inverse import Marginals, without_derivative
from gpjax_graph.linalg.iterative.krylov import Accuracy
from gpjax_graph.linalg.iterative.normaliser import Normaliser
from gpjax_graph.linalg.iterative.powers import ROUGH, Powers
from gpjax_graph.linalg.iterative.sampling import Normals, Stream, signs
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array, Key, Scalar

_MOST_CONDITION = 1e9


def _powers(laplacian: Laplacian) -> Powers:
    size, entries = laplacian.size, laplacian.matrix.nnz
    work = f"The iterative solver on {size:,} vertices and {entries // 2:,} edges"
    require_memory(2500.0 * size + 130 * entries, work, "Use a sparser graph.")
    return Powers(laplacian.matrix)


class _Spectrum:
    """On a small graph, eigenpairs give the normaliser exactly."""

    def __init__(self, laplacian: Laplacian) -> None:
        self.basis = eigen_basis(laplacian, None)

    def _weights(self, u: Scalar, power: int) -> Float[Array, " N"]:
        return (1 + math.e**-u * self.basis.values) ** -power

    def trace(self, u: Scalar, power: int) -> Scalar:
        return self._weights(u, power).sum()

    def variances(self, u: Scalar, vertices: Int[Array, " n"], power: int) -> Array:
        return self.basis.diagonal(self._weights(u, power), vertices)


def _normaliser(laplacian: Laplacian) -> Normaliser | _Spectrum:
    if laplacian.size <= rules.ALWAYS_EIGEN:
        return _Spectrum(laplacian)
    return Normaliser(laplacian.derived(_powers), NOT_SEMIDEFINITE)


def longest_lengthscale(laplacian: Laplacian, power: int) -> float:
    return math.sqrt(2 * power * _MOST_CONDITION / laplacian.upper_bound)


def iterative_field(
    source: Source, power: int, blocks: int, rough: bool
) -> "Iterative":
    laplacian = source.kernel.domain.laplacian
    t = shift_of(source, power, longest_lengthscale(laplacian, power), "iterative")
    normaliser = laplacian.derived(_normaliser)
    numbers = numbers_at(source, t, functools.partial(normaliser.trace, power=power))
    accuracy = inverse.FOR_FITTING if rough else inverse.EXACT
    parts = laplacian.derived(_powers), power, *numbers
    return Iterative(source, *parts, normaliser, blocks, accuracy)


class Iterative(Markov):
    shifted: Powers = eqx.field(static=True)
    normaliser: Normaliser | _Spectrum = eqx.field(static=True)
    blocks: int = eqx.field(static=True)  # of simulated data sets, for the gradient
    accuracy: Accuracy = eqx.field(static=True)

    @property
    def reach(self) -> Scalar:
        return math.e**-self.u

    def factor(self, noise: Array) -> Factor:
        return IterativeFactor(self, noise)

    def smoothed(self, x: Array) -> Array:
        return self.shifted.smoothed(x, self.reach, 1, ROUGH)

    def variances(self, vertices: Array) -> Array:
        return self.normaliser.variances(self.u, vertices, self.power)

    def coloured(self, key: Key, count: int) -> Array:
        def draws(reach: Scalar, key: Key) -> Array:
            white = self.shifted.root(reach, self.power)(Normals(key), count)
            return self.shifted.coloured(white, reach, self.power, inverse.EXACT)

        return without_derivative(draws, self.reach, key)


class IterativeFactor(MarkovFactor):
    field: Iterative

    def _solve(self, rhs: Array) -> Array:
        field, work = self.field, f"{rhs.shape[1]:,} solves on {self.size:,} vertices"
        remedy = "Use fewer covariates, features, samples or columns of y."
        require_memory(8.0 * (4 + 2 * field.power) * rhs.size, work, remedy)
        system = field.shifted.system(field.reach, field.power, self.d)
        return inverse.solve(field.shifted, system, rhs, field.accuracy)

    def _is_noisy(self) -> bool:
        prior = (1 + self.field.reach * self.field.shifted.degrees) ** self.field.power
        return bool((self.d < 1e4 * prior).all())

    @dense.lazy
    def _ratio(self) -> tuple[Scalar, Scalar]:
        field = self.field
        estimate = functools.partial(inverse.logdet_ratio, field.shifted, field.power)
        return without_derivative(estimate, field.reach, self.d)

    def _logdet_ratio(self) -> Scalar:
        return self._ratio[0]

    def logdet_error(self) -> Scalar:
        return self._ratio[1]

    def _marginals(self, method: Callable[[Marginals], Array]) -> Array:
        field = self.field

        def estimate(reach: Scalar, d: Array) -> Array:
            return method(Marginals(field.shifted, field.power, reach, d))

        return without_derivative(estimate, field.reach, self.d)

    @dense.lazy
    def _kept_variances(self) -> Array:
        return self._marginals(Marginals.variances)

    @dense.lazy
    def _kept_rest(self) -> Array:
        return self._marginals(Marginals.rest)

    def _variances(self) -> Array:
        return self._kept_variances

    def _rest(self) -> Array:
        return self._kept_rest

    def _traces(self) -> tuple[Scalar, Scalar, Array]:
        """tr(Σ⁻¹ ∂Σ) is the mean of αᵀ ∂Σ α over data simulated from the model.

        With B such sets per column of y, a fit gains 1/B of its own sampling variance.
        """
        field, seen = self.field, (self.pooled > 0).sum()
        powers, power = field.shifted, field.power
        root = powers.root(field.reach, power)

        def simulate(block: int) -> tuple[Scalar, Scalar, Array]:
            white = root(powers.signs(block, power), WIDTH)
            draws = powers.coloured(white, field.reach, power, ROUGH)
            noise = self._at_rows(signs(Stream.NOISE, block, self.size))
            noise *= (self.share / self.weights)[:, None] ** 0.5
            found = self.solve(field.scale**0.5 * self._at_rows(draws) + noise)
            # Each then has the rᵀ α that it has on average, as wrappers assume.
            shares = seen / dense.dots(found.residual.T, found.alpha.T)
            shares /= WIDTH * field.blocks
            scaled = jax.tree.map(lambda part: shares * part, found)
            return *self._forms(found, scaled), dense.dots(found.alpha, scaled.alpha)

        parts = map(simulate, range(field.blocks))
        by_u, by_scale, by_noise = map(sum, zip(*parts, strict=True))
        # Rows at one vertex were drawn equal; the part of their differences is known.
        return by_u, by_scale, by_noise + self.weights * (1 - self.share)
