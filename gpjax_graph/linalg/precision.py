"""P = M^ν + diag(d), with M = I + L/t, as differentiable operations of log t and d.

M^ν is never formed: it would fill in around hubs, and raise the condition number to
the power ν. Instead each vertex has ν unknowns xₖ = Mᵏx, tied together by

    d x₀ + M xᵥ₋₁ = b,    M xₖ₋₁ - xₖ = 0.

That system is symmetric, has the pattern of L and the determinant ±det P, and loses
no more digits than M does.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Inexact

from gpjax_graph.checks import is_traced
from gpjax_graph.linalg import host
from gpjax_graph.linalg.shifted import ShiftedLaplacian
from gpjax_graph.linalg.sparse.factor import SparseFactor
from gpjax_graph.typing import Array, Host, Scalar

QUIET = 1e6  # d beyond which differences with the data lose too many digits
_COMPLEX_STEP = 1e-30


class PrecisionMatrix:
    """Every operation at one (u, d) shares one factorisation, also when compiled."""

    def __init__(self, shifted: ShiftedLaplacian, power: int) -> None:
        self.shifted, self.power = shifted, power
        factor = host.remember_last(functools.partial(_factorise, shifted, power))
        self._factor = factor
        self._inverse = host.remember_last(
            lambda u, d: _invert(factor(u, d), shifted, u, d)
        )

    def logdet(self, u: Scalar, d: Float[Array, " N"]) -> Array:
        def evaluate(u: Scalar, d: Array) -> Array:
            return host.call(lambda *at: [self._factor(*at).logdet], [()], u, d)[0]

        def rule(at: tuple[Array, ...], step: tuple[Array, ...]) -> tuple[Array, Array]:
            by_u, by_d, _ = self.inverse(*at)
            return self.logdet(*at), by_u * step[0] + by_d @ step[1]

        return host.with_rule(evaluate, rule, u, d)

    def inverse(self, u: Scalar, d: Float[Array, " N"]) -> list[Array]:
        """∂(log det P)/∂u, diag P⁻¹, and 1 - d · diag P⁻¹ without its cancellation."""

        def evaluate(u: Scalar, d: Array) -> list[Array]:
            return host.call(self._inverse, [(), d.shape, d.shape], u, d)

        def rule(
            at: tuple[Array, ...], step: tuple[Array, ...]
        ) -> tuple[list[Array], list[Array]]:
            results, flat = self.inverse(*at), jnp.append(step[0], step[1])
            maps = host.Maps(self._curvature, self._curvature)
            change = host.linear(maps, flat.shape, flat, *at)
            rest = -step[1] * results[1] - at[1] * change[1:]
            return results, [change[0], change[1:], rest]

        return host.with_rule(evaluate, rule, u, d)

    def _curvature(self, step: Host, u: Host, d: Host) -> Host:
        """The Hessian of log det P along ``step``, by a complex step."""
        size = _COMPLEX_STEP / (np.abs(step).max() or 1.0)
        u, d = u + 1j * size * step[0], d + 1j * size * step[1:]
        factor = _factorise(self.shifted, self.power, u, d)
        return np.hstack(_invert(factor, self.shifted, u, d)[:2]).imag / size

    def solve(
        self, u: Scalar, d: Float[Array, " N"], rhs: Float[Array, "N k"]
    ) -> Float[Array, "N power k"]:
        """P⁻¹ rhs, and that times each lower power of M."""
        size, columns = rhs.shape
        shape = size, self.power, columns

        def on_host(b: Array) -> Array:
            return host.call(self._solve, [shape], b, u, d)[0]

        if not is_traced(u, d, rhs):
            return on_host(rhs[:, None])

        # Times t, so that no derivative multiplies the round-off in L x by 1/t.
        def multiply(x: Array) -> Array:
            mapped = self.shifted.multiply(x[:, ::-1].reshape(size, -1)).reshape(shape)
            own = jnp.concatenate([d[:, None, None] * x[:, :1], -x[:, :0:-1]], axis=1)
            return mapped + t * (own + x[:, ::-1])

        padded = jnp.zeros(shape).at[:, 0].set((t := jnp.exp(u)) * rhs)
        return jax.lax.custom_linear_solve(
            multiply, padded, lambda _, b: on_host(b / t), symmetric=True
        )

    def _solve(self, rhs: Host, u: Host, d: Host) -> list[Host]:
        return [self._factor(u, d).solve(rhs)]


def _factorise(
    shifted: ShiftedLaplacian, power: int, u: Host | complex, d: Inexact[Host, " N"]
) -> SparseFactor:
    k = np.arange(power)
    blocks = np.zeros((shifted.size, power, power), d.dtype)
    blocks[:, k, k[::-1]] = 1
    blocks[:, k[1:], power - k[1:]] = -1
    blocks[:, 0, 0] += d
    return shifted.factorise(np.exp(-u), blocks)


def _invert(
    factor: SparseFactor,
    shifted: ShiftedLaplacian,
    u: Host | complex,
    d: Inexact[Host, " N"],
) -> list[Scalar | complex]:
    diagonal, across, product = factor.selected_inverse(bool(d.real.max() >= QUIET))
    rest = 1 - d * diagonal
    if product is not None:
        own = (1 + np.exp(-u) * shifted.degrees) * across
        rest = np.where(np.abs(own) < 1, own + product, rest)
    return [factor.b * np.sum(across - rest), diagonal, rest]
