"""Log-determinants and traces of I + L/t as smooth functions of u = log t."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp
from jaxtyping import Float
from numpy.polynomial import Polynomial, chebyshev
from scipy.special import expit

from gpjax_graph.linalg.cholmod import Pattern
from gpjax_graph.resources import progress
from gpjax_graph.typing import Host, Sparse

# log det(L + tI) is analytic within π of the real u axis, so a polynomial through
# nearby grid points converges fast, and a whole fit needs few of them.
_SPACING = 0.23
_STENCIL = 18


class ShiftedLaplacian:
    """M = I + L/t. A selected inverse at every step of a fit would cost far more."""

    def __init__(self, matrix: Sparse) -> None:
        self.size = matrix.shape[0]
        self.pattern = Pattern(abs(matrix) + sp.eye_array(self.size))
        self._values = self.pattern.values_of(matrix)
        self._degree = float(matrix.diagonal().mean()) or 1.0
        self._logdets: dict[int, float] = {}

    def values(self, u: float) -> Float[Host, " entries"]:
        values = self._values * math.exp(-u)
        values[self.pattern.diagonal] += 1
        return values

    def _relative_logdet(self, node: int) -> float:
        """Against a matrix with the mean degree on its diagonal, to keep sums small."""
        if node not in self._logdets:
            t = self._degree * math.exp(node * _SPACING)
            values = self._values / (t + self._degree)
            values[self.pattern.diagonal] += t / (t + self._degree)
            self._logdets[node] = self.pattern.logdet(values)
        return self._logdets[node]

    def logdet_and_trace(self, u: float, power: int, order: int) -> list[float]:
        """The ``order``-th derivatives in u of log det M and of tr M^(-power)."""
        v = u - math.log(self._degree)
        nodes = math.floor(v / _SPACING) + 1 + np.arange(_STENCIL) - _STENCIL // 2
        with progress("Normaliser", iterable=nodes.tolist()) as bar:
            values = np.array([self._relative_logdet(node) for node in bar])
        half = (_STENCIL - 1) / 2
        series = chebyshev.chebfit(
            (nodes - nodes.mean()) / half, values - values.mean(), _STENCIL - 1
        )
        series[0] += values.mean()
        at = (v / _SPACING - nodes.mean()) / half

        def derivative(k: int) -> Any:
            return chebyshev.chebval(
                at, chebyshev.chebder(series, k, 1 / (half * _SPACING))
            )

        # With q = t / (t + λ), dq/du = q(1 - q). So the traces Tₖ = Σ qᵏ obey
        # T₁ = N + (log det M)' and Tₖ₊₁ = Tₖ - Tₖ' / k.
        operator = Polynomial([0, 1])
        for k in range(1, power):
            operator *= Polynomial([1, -1 / k])
        trace = sum(c * derivative(k + order) for k, c in enumerate(operator.coef))
        q = float(expit(v))
        trace += self.size * _logistic_derivative(Polynomial.basis(power), order)(q)
        if order:
            base = _logistic_derivative(Polynomial([-1, 1]), order - 1)(q)
        else:
            base = np.logaddexp(0, -v)
        return [float(derivative(order) + self.size * base), float(trace)]


def _logistic_derivative(polynomial: Any, order: int) -> Any:
    for _ in range(order):
        polynomial = polynomial.deriv() * Polynomial([0, 1, -1])
    return polynomial
