"""tr M^(-ν) and the diagonal of M^(-ν), as functions of u = log t, from products."""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.checks import is_traced
from gpjax_graph.linalg import dense
from gpjax_graph.linalg.iterative.columns import WIDTH
from gpjax_graph.linalg.iterative.inverse import Marginals
from gpjax_graph.linalg.iterative.krylov import Accuracy
from gpjax_graph.linalg.iterative.powers import Powers
from gpjax_graph.linalg.iterative.sampling import Stream, average, signs
from gpjax_graph.typing import Array, Host, Scalar

TOLERANCE = 0.01  # of a standard deviation
_RUNG = 4.0  # the range of u that one Lanczos run serves
_NODES = (1 - np.cos(np.pi * np.arange(9) / 8)) / 2
_SPACING, _STENCIL = 0.5, np.arange(-1.0, 3.0)


def _interpolated(nodes: Host, values: Array, at: Scalar) -> Scalar:
    monomials = [at**k for k in range(len(nodes))]
    weights = np.linalg.inv(np.vander(nodes, increasing=True))
    return dense.namespace(monomials).stack(monomials) @ weights @ values


class Normaliser:
    """It is seeded and on a fixed grid, so what is stored changes no result."""

    def __init__(self, powers: Powers, indefinite: str) -> None:
        self.powers, self._indefinite = powers, indefinite
        self._unit = float(powers.degrees.mean()) or 1.0
        self._stored: dict[tuple[object, ...], Array] = {}

    def _place(self, u: Scalar, spacing: float) -> tuple[Scalar, Scalar]:
        at = (u - np.log(self._unit)) / spacing
        below = dense.namespace(at).floor(dense.constant(at))
        return below, at - below

    def _logs(
        self, make: Callable[[Scalar, int], Array], u: Scalar, power: int
    ) -> Array:
        xp = dense.namespace(u)
        key = None if is_traced(u) else (make.__name__, float(u), power)
        if key in self._stored:
            return self._stored[key]
        found = make(xp.exp(-u) / self._unit, power)
        found = dense.namespace(found).log(found)
        if key and not is_traced(found):
            self._stored[key] = found
        return found

    def trace(self, u: Scalar, power: int) -> Scalar:
        rung, rest = self._place(u, _RUNG)
        logs = _interpolated(
            _NODES, self._logs(self._traces, rung * _RUNG, power), rest
        )
        return dense.namespace(logs).exp(logs)

    def variances(self, u: Scalar, vertices: Int[Array, " n"], power: int) -> Array:
        if not is_traced(u):
            self.trace(u, power)  # for its check that the matrix is semi-definite
        node, rest = self._place(u, _SPACING)
        table = [
            dense.take(
                self._logs(self._diagonal, (node + k) * _SPACING, power), vertices
            )
            for k in _STENCIL
        ]
        xp = dense.namespace(table, rest)
        return xp.exp(_interpolated(_STENCIL, xp.stack(table), rest))

    def _diagonal(self, reach: Scalar, power: int) -> Float[Array, " N"]:
        return Marginals(self.powers, power, reach).variances(TOLERANCE)

    def _traces(self, reach: Scalar, power: int) -> Float[Array, " nodes"]:
        """At each of the nodes, by Hutchinson's method.

        Where a few eigenvectors hold most of the trace, they are found and taken out
        first (Meyer, Musco, Musco and Woodruff, 2021).
        """
        size, accuracy = self.powers.size, Accuracy(0.1 * 0.3**power)
        system = self.powers.system(reach)
        # The lowest eigenvalue needs three digits more than these rough solves do.
        system = system._replace(
            preconditioner=np.ones(size), condition=1e3 * system.condition
        )

        def weights(values: Host) -> Float[Host, "nodes k"]:
            if values.min() < 0.999:
                raise ValueError(self._indefinite)
            return (1 + np.outer(np.exp(-_RUNG * _NODES), values - 1)) ** -power

        def forms(vectors: Array) -> tuple[Array, Array]:
            run = system.run(vectors, accuracy)
            return run.quadrature(weights, _NODES.shape), run.solution

        def moments(values: Array) -> Float[Array, "2 nodes"]:
            pair = values.mean(axis=1), values.var(axis=1, ddof=1)
            return dense.namespace(pair).stack(pair)

        def block(basis: Array, known: Array, number: int | Scalar) -> Array:
            probes = signs(Stream.TRACE, number + 1, size)
            probes -= dense.product(basis, dense.product(basis.T, probes))
            return moments(known + forms(probes)[0])

        def error(mean: Array) -> Scalar:
            return (mean[1] ** 0.5 / mean[0]).max() / (2 * TOLERANCE)

        def deflated(_: object) -> tuple[Array, Array, Array]:
            basis = dense.orthonormal(system.solve(dense.orthonormal(sketch), accuracy))
            known = forms(basis)[0].sum(axis=1, keepdims=True)
            return basis, known, block(basis, known, 0)

        values, sketch = forms(signs(Stream.TRACE, 0, size))
        state = 0 * sketch, 0 * values[:, :1], moments(values)
        *taken, first = dense.repeat(
            deflated, state, lambda state: error(state[2]) ** 2 > 5 * WIDTH, 1
        )
        return average("Normaliser", first, functools.partial(block, *taken), error)[0]
