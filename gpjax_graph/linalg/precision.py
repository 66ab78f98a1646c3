"""P = (I + L/t)^ν + diag(d) as differentiable JAX operations of u = log t and d."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jaxtyping import Float
from threadpoolctl import ThreadpoolController

from gpjax_graph.linalg import host
from gpjax_graph.linalg.cholmod import Pattern
from gpjax_graph.linalg.elimination import Elimination
from gpjax_graph.linalg.frontal import Frontal
from gpjax_graph.linalg.shifted import ShiftedLaplacian
from gpjax_graph.resources import progress
from gpjax_graph.typing import Array, Host, Sparse

_SLOW_PATTERN = 200_000
# NumPy and sparsax each bring a BLAS whose idle threads spin while the other works.
# Below this size that costs more than threads gain.
_THREADED_FLOPS = 1e10


class PrecisionMatrix:
    """The host side. The pattern never changes, so it is analysed once."""

    def __init__(
        self, matrix: Sparse, shifted: ShiftedLaplacian, power: int, order: Elimination
    ) -> None:
        self.matrix, self.shifted, self.power = matrix, shifted, power
        self.size = matrix.shape[0]
        self.pattern = shifted.pattern
        if power > 1:
            steps = sp.csr_array(abs(matrix) + sp.eye_array(self.size)).astype(bool)
            self.pattern = Pattern(functools.reduce(operator.matmul, [steps] * power))
        powers = itertools.accumulate([matrix] * power, operator.matmul)
        self._terms = np.stack([self.pattern.values_of(term) for term in powers])
        self._frontal = Frontal(self.pattern.marks.imag, order)
        self._buffer = np.empty(self._frontal.size)
        self._typical_degree = 0.6 * float(matrix.diagonal().mean())
        self._steps = 0
        self._values = host.remember_last(self._assemble)
        self._blas = ThreadpoolController().select(user_api="blas")
        self._threads = 1 if order.flops < _THREADED_FLOPS else None
        self.logdet = self._operation(self._logdet)
        self.gradient = self._operation(self._gradient)
        self.solve = self._operation(self._solve)

    def _operation(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def limited(*arguments: Host) -> Any:
            with self._blas.limit(limits=self._threads):
                return method(*arguments)

        return host.remember_last(limited)

    def _binomial(self, u: Host) -> Float[Host, " power"]:
        ks = range(1, self.power + 1)
        return np.array(
            [math.comb(self.power, k) * math.exp(-k * float(u)) for k in ks]
        )

    def _pivot(self, u: Host) -> float:
        """A typical pivot, which P is divided by.

        sparsax adds the pivots' logs naively. Left large, the sum's round-off on a
        million vertices is enough to stall a line search.
        """
        return (1 + self._typical_degree * math.exp(-float(u))) ** self.power

    def _assemble(self, u: Host, d: Float[Host, " N"]) -> Float[Host, " entries"]:
        values = np.einsum("k,ke->e", self._binomial(u) / self._pivot(u), self._terms)
        values[self.pattern.diagonal] += (1 + d) / self._pivot(u)
        return values

    def _logdet(self, u: Host, d: Float[Host, " N"]) -> list[float]:
        return [
            self.pattern.logdet(self._values(u, d))
            + self.size * math.log(self._pivot(u))
        ]

    def _gradient(self, u: Host, d: Float[Host, " N"]) -> list[Any]:
        """Of log det P; the part in d is the diagonal of P⁻¹."""
        self._steps += 1
        delay = 0 if self._terms.shape[1] > _SLOW_PATTERN else 60
        with progress(
            "Sparse inversions", delay, initial=self._steps, bar_format="{desc}: {n}"
        ):
            frontal = self._frontal
            frontal.values = self._values(u, d)
            frontal.factorise(0.0, self._buffer)
            diagonal = frontal.inverse_diagonal(self._buffer) / self._pivot(u)
        inverse = self._buffer[frontal.entry_at]
        inverse[self.pattern.diagonal] /= 2  # entries off it stand for two each
        traces = 2 * np.einsum("ke,e->k", self._terms, inverse) / self._pivot(u)
        return [-(np.arange(1, self.power + 1) * self._binomial(u)) @ traces, diagonal]

    def _solve(
        self, rhs: Float[Host, "N k"], u: Host, d: Float[Host, " N"]
    ) -> list[Host]:
        return [self.pattern.solve(self._values(u, d), rhs) / self._pivot(u)]

    def curvature(self, step: Host, u: Host, d: Float[Host, " N"]) -> Host:
        """The Hessian of log det P along ``step`` in (u, d), by central differences."""
        inverse = self.gradient(u, d)[1]
        change = np.abs(step[1:])
        observed = d * inverse > 1e-3
        # A bound on the relative change of P, which the difference keeps at 1e-4.
        size = self.power * abs(step[0]) + np.sum((change * inverse)[~observed])
        size += np.max(change[observed] / d[observed], initial=0)
        if not size:
            return np.zeros_like(step)
        h = 1e-4 / size
        ahead, behind = (
            np.hstack(self.gradient(np.asarray(u + s * step[0]), d + s * step[1:]))
            for s in (h, -h)
        )
        return (ahead - behind) / (2 * h)

    def multiply(self, x: Host) -> Host:
        return self.matrix @ x

    def posterior_noise(self, white: Host, u: Host, d: Host) -> list[Host]:
        """Draws from N(0, P⁻¹)."""
        return [self.pattern.colour(self._values(u, d), white) / self._pivot(u) ** 0.5]


def prior_noise(
    shifted: ShiftedLaplacian, power: int, white: Host, u: Host
) -> list[Host]:
    """Draws from N(0, M^(-power)), from the factor of M alone."""
    pattern, values = shifted.pattern, shifted.values(float(u))
    draws = pattern.colour(values, white) if power % 2 else white
    for _ in range(power // 2):
        draws = pattern.solve(values, draws)
    return [draws]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def logdet_and_trace(
    shifted: ShiftedLaplacian, power: int, order: int, u: Array
) -> list[Array]:
    """log det M and tr M^(-power), differentiated ``order`` times."""

    def evaluate(u: Host) -> list[float]:
        return shifted.logdet_and_trace(float(u), power, order)

    return host.call(evaluate, [(), ()], u)


@logdet_and_trace.defjvp
def _logdet_and_trace_jvp(
    shifted: Any, power: int, order: int, primals: Any, tangents: Any
) -> Any:
    values, slopes = (
        logdet_and_trace(shifted, power, k, *primals) for k in (order, order + 1)
    )
    return values, [slope * tangents[0] for slope in slopes]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def logdet(system: PrecisionMatrix, u: Array, d: Array) -> Array:
    return host.call(system.logdet, [()], u, d)[0]


@logdet.defjvp
def _logdet_jvp(system: PrecisionMatrix, primals: Any, tangents: Any) -> Any:
    by_u, by_d = logdet_gradient(system, *primals)
    return logdet(system, *primals), by_u * tangents[0] + by_d @ tangents[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def logdet_gradient(system: PrecisionMatrix, u: Array, d: Array) -> list[Array]:
    return host.call(system.gradient, [(), d.shape], u, d)


@logdet_gradient.defjvp
def _logdet_gradient_jvp(system: PrecisionMatrix, primals: Any, tangents: Any) -> Any:
    step = jnp.concatenate([tangents[0][None], tangents[1]])
    change = host.linear(
        host.Maps(system.curvature, system.curvature), step.shape, step, *primals
    )
    return logdet_gradient(system, *primals), [change[0], change[1:]]


def apply_shifted(system: PrecisionMatrix, u: Array, x: Array, times: int) -> Array:
    """M^times x."""
    for _ in range(times):
        x = x + jnp.exp(-u) * host.linear(
            host.Maps(system.multiply, system.multiply), x.shape, x
        )
    return x


def solve(
    system: PrecisionMatrix, u: Array, d: Float[Array, " N"], rhs: Float[Array, "N k"]
) -> Float[Array, "N k"]:
    def multiply(x: Array) -> Array:
        return apply_shifted(system, u, x, system.power) + d[:, None] * x

    def on_host(_: Any, b: Array) -> Array:
        return host.call(system.solve, [b.shape], b, u, d)[0]

    return jax.lax.custom_linear_solve(multiply, rhs, on_host, symmetric=True)
