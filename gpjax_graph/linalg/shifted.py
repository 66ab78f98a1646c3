"""M = I + L/t as a smooth function of u = log t: its factor, determinant and traces."""

import math

import numpy as np
import scipy.sparse as sp
from jaxtyping import Float, Inexact
from numpy.polynomial import Polynomial
from scipy.interpolate import KroghInterpolator

from gpjax_graph.checks import OutOfRangeError
from gpjax_graph.linalg import host
from gpjax_graph.linalg.grounded import GroundedFactor, find_ground
from gpjax_graph.linalg.sparse.factor import SparseFactor
from gpjax_graph.linalg.sparse.fronts import Fronts
from gpjax_graph.resources import progress
from gpjax_graph.typing import Array, Host, Scalar, Sparse

# log det(L + tI) is analytic within π of the real u axis, so a polynomial through its
# values and slopes at nearby nodes converges fast, and a whole fit needs few of them.
_SPACING = 0.23
# Errors grow like 1e-16 times λmax / t, unless the factor is grounded.
_GROUNDED_CONDITION, _MOST_CONDITION = 1e6, 1e9


class ShiftedLaplacian:
    """L is the given matrix less ``offset`` · I, so callers add that to t.

    The traces would be lost in round-off if no eigenvalue were as small as t.
    """

    def __init__(
        self,
        matrix: Sparse,
        norm: float,
        fronts: Fronts,
        components: Host,
        round_off: float,
    ) -> None:
        self.fronts, self.norm, self.size = fronts, norm, len(components)
        self.offset = 0.0
        self._ground = find_ground(matrix, fronts, components, round_off)
        if self._ground and self._ground.leak.all():
            self.offset = _lowest_eigenvalue(matrix, fronts) / 2
            matrix = sp.csr_array(matrix - self.offset * sp.eye_array(self.size))
            self._ground = find_ground(matrix, fronts, components, round_off)
        self.matrix, self.degrees = matrix, matrix.diagonal()
        self.least_shift = norm / (1e60 if self._ground else _MOST_CONDITION)
        self._unit = float(self.degrees.mean()) or 1.0
        self._nodes: dict[int, tuple[float, float]] = {}
        self._logs: dict[int, Float[Host, " N"]] = {}  # of the diagonal of M⁻¹

    def factorise(
        self, scale: Scalar | complex, small: Inexact[Host, "#N b b"] | None = None
    ) -> SparseFactor:
        """scale · L ⊗ J + small, whose anti-diagonal is its shift; by default I."""
        small = np.ones((1, 1, 1)) if small is None else small
        flip, scale = np.eye(small.shape[1])[::-1], np.asarray(scale).item()
        diagonal = scale * self.degrees[:, None, None] * flip + small
        shift = abs(small[:, 0, -1]).min()
        if self._ground and abs(scale) * self.norm > _GROUNDED_CONDITION * shift:
            small = np.broadcast_to(small, diagonal.shape)
            return GroundedFactor(self.fronts, diagonal, scale, self._ground, small)
        return SparseFactor(self.fronts, diagonal, scale)

    def multiply(self, x: Float[Array, "N k"]) -> Float[Array, "N k"]:
        """L x, differentiably."""
        return host.linear(host.Maps(self.matrix.dot, self.matrix.dot), x.shape, x)

    def colour(self, power: int, white: Float[Host, "N k"], u: Scalar) -> Host:
        """Draws from N(0, M^(-power))."""
        factor, draws = self.factorise(np.exp(-u)), white[:, None]
        draws = factor.colour(draws) if power % 2 else draws
        for _ in range(power // 2):
            draws = factor.solve(draws)
        return draws[:, 0]

    def logdet_and_trace(self, u: Scalar, power: int, order: int = 0) -> list[Array]:
        """log det M and tr M^(-power), differentiated ``order`` times in u."""

        def evaluate(u: Scalar) -> list[Array]:
            return host.call(lambda u: self._at(float(u), power, order), [(), ()], u)

        def rule(
            at: tuple[Array], step: tuple[Array]
        ) -> tuple[list[Array], list[Array]]:
            slopes = self.logdet_and_trace(*at, power, order + 1)
            values = self.logdet_and_trace(*at, power, order)
            return values, [slope * step[0] for slope in slopes]

        return host.with_rule(evaluate, rule, u)

    def variances(
        self, u: Scalar, vertices: Array, power: int, order: int = 0
    ) -> Array:
        """The diagonal of M^(-power) at these vertices, likewise."""

        def on_host(u: Host, vertices: Host) -> list[Host]:
            return [self._variances(float(u), vertices, power, order)]

        def evaluate(u: Scalar, vertices: Array) -> Array:
            return host.call(on_host, [vertices.shape], u, vertices)[0]

        def rule(
            at: tuple[Array, Array], step: tuple[Array, object]
        ) -> tuple[Array, Array]:
            values, slopes = (self.variances(*at, power, order + k) for k in (0, 1))
            return values, slopes * step[0]

        return host.with_rule(evaluate, rule, u, vertices)

    def _stencil(self, u: float, stride: int, reach: int) -> tuple[Host, Host]:
        """The nearest nodes first, for stability, and their distances from u."""
        at = (u - math.log(self._unit)) / _SPACING
        nodes = stride * (math.floor(at / stride) + 1 + np.arange(-reach, reach))
        nodes = nodes[np.argsort(np.abs(nodes - at))]
        table = self._nodes if stride > 1 else self._logs
        with progress(
            "Normaliser", iterable=[k for k in nodes if k not in table]
        ) as bar:
            for node in bar:
                # The determinant of (L + tI) / unit stays small as t falls.
                shift = math.exp(node * _SPACING)
                factor = self.factorise(1 / self._unit, np.full((1, 1, 1), shift))
                diagonal = shift * factor.selected_inverse().diagonal
                self._nodes[node] = factor.logdet, diagonal.sum()
                if stride == 1:
                    self._logs[node] = np.log(diagonal)
        return nodes, (nodes - at) * _SPACING

    def _at(self, u: float, power: int, order: int) -> list[float]:
        if not math.isfinite(u):
            return [math.nan] * 2
        nodes, places = self._stencil(u, 2, 3 if power == 1 else 4)
        table = np.ravel([self._nodes[node] for node in nodes])
        curve = KroghInterpolator(np.repeat(places, 2), table)
        slopes = curve.derivatives(0.0, order + power + 1)[order:]
        scaling = self.size * Polynomial([-math.log(self._unit), 1]).deriv(order)(u)
        return [float(slopes[0] - scaling), float(_raising(power) @ slopes[1:])]

    def _variances(self, u: float, vertices: Host, power: int, order: int) -> Host:
        """In logs, a hub's tiny variance is as accurate as any other."""
        if not math.isfinite(u):
            return np.full(len(vertices), np.nan)
        nodes, places = self._stencil(u, 1, 4 + power)
        curve = KroghInterpolator(places, np.eye(len(nodes)))
        table = np.array([self._logs[node][vertices] for node in nodes])
        logs = curve.derivatives(0.0, order + power) @ (table - table[0])
        slopes = [np.exp(logs[0] + table[0])]
        for m in range(len(logs) - 1):
            slopes.append(
                sum(math.comb(m, k) * logs[k + 1] * slopes[m - k] for k in range(m + 1))
            )
        result = _raising(power) @ slopes[order:]
        if not order and (result < 1e-8 * slopes[0]).any():
            raise OutOfRangeError(
                "normalise='vertex' needs the variance of every vertex, but at this "
                "lengthscale some are lost in round-off. Use the normalised Laplacian, "
                "a lower smoothness, or solver='spectral'."
            )
        return result


def _raising(power: int) -> Host:
    """The weights that give T = Σ q^power from the derivatives of Σ q.

    With q = t / (t + λ), dq/du = q(1 - q). So Tₖ₊₁ = Tₖ - Tₖ' / k, also vertex by
    vertex.
    """
    return math.prod(
        (Polynomial([1, -1 / k]) for k in range(1, power)), start=Polynomial(1)
    ).coef


def _lowest_eigenvalue(matrix: Sparse, fronts: Fronts) -> float:
    """From above, to well within a factor of two, by inverse iteration."""
    factor = SparseFactor(fronts, matrix.diagonal()[:, None, None])
    x = np.random.default_rng(0).standard_normal((matrix.shape[0], 1, 1))
    for _ in range(20):
        x = factor.solve(x / np.linalg.norm(x))
    return float(1 / np.linalg.norm(x))
