"""One term on a complete table, with any kernel in time: T³ once, for all columns."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, PyTree

from gpjax_graph.latent.series.processes import Gram
from gpjax_graph.latent.series.systems import Parts, System
from gpjax_graph.linalg import dense, host
from gpjax_graph.typing import Array, Scalar, T


class _Spectral(NamedTuple):
    """Column n's covariance is space[n] · matrix + noise · I."""

    space: Float[Array, " N"]
    matrix: Float[Array, "T T"]
    noise: Scalar
    values: Float[Array, " T"]
    vectors: Float[Array, "T T"]

    def _gains(self) -> Float[Array, "T N"]:
        return 1 / (self.values[:, None] * self.space + self.noise)

    def logdet(self) -> Scalar:
        return -dense.namespace(self).log(self._gains() * self.noise).sum()

    def solve(self, table: Float[Array, "T N p"]) -> Array:
        turned = dense.product(self.vectors.T, table.reshape(len(table), -1))
        turned = turned.reshape(table.shape) * self._gains()[..., None]
        return dense.product(self.vectors, turned.reshape(len(table), -1))

    def quadratic(self, rows: Float[Array, "k T"]) -> Float[Array, "k N"]:
        return dense.product(dense.product(rows, self.vectors) ** 2, self._gains())

    def slopes(self) -> tuple[Float[Array, " N"], Float[Array, "T T"]]:
        gains = self._gains()
        in_matrix = dense.product(self.vectors * (gains @ self.space), self.vectors.T)
        return self.values @ gains, in_matrix


class _Inverted(_Spectral):
    """The same, for derivatives: eigenvectors have none where eigenvalues repeat."""

    def _inverses(self) -> Float[Array, "N T T"]:
        noise = self.noise * jnp.eye(len(self.matrix))
        return jnp.linalg.inv(self.space[:, None, None] * self.matrix + noise)

    def logdet(self) -> Scalar:
        return -jnp.linalg.slogdet(self._inverses() * self.noise)[1].sum()

    def solve(self, table: Array) -> Array:
        return jnp.einsum("nst,tnp->snp", self._inverses(), table).reshape(
            len(table), -1
        )

    def quadratic(self, rows: Array) -> Array:
        return jnp.einsum("ks,nst,kt->kn", rows, self._inverses(), rows)

    def slopes(self) -> tuple[Array, Array]:
        inverses = self._inverses()
        return jnp.tensordot(inverses, self.matrix), jnp.tensordot(
            self.space, inverses, 1
        )


class Kronecker(System):
    def __init__(self, parts: Parts, weights: Float[Array, "T N"]) -> None:
        (space,), (process,), self.times = parts
        matrix = process.between(self.times, self.times)
        values, vectors = dense.namespace(matrix).linalg.eigh(dense.held(matrix))
        pairs = values * (values > 0), vectors
        self.spectral = _Spectral(space, matrix, 1 / weights[0, 0], *pairs)
        self.logdet = self._ask(lambda form: form.logdet())

    def _ask(self, question: Callable[..., T], *arguments: Array) -> T:
        def inverted(form: _Spectral, *arguments: Array) -> T:
            return question(_Inverted(*form), *arguments)

        def rule(at: PyTree, step: PyTree) -> tuple[T, T]:
            return jax.jvp(inverted, at, step)

        return host.with_rule(question, rule, self.spectral, *arguments)

    def solve(self, table: Array) -> Array:
        return self._ask(lambda form, x: form.solve(x), table).reshape(table.shape)

    def _quadratic(self, rows: Array) -> Array:
        return self._ask(lambda form, x: form.quadratic(x), rows)

    def inverse_diagonal(self) -> Array:
        return self._quadratic(dense.namespace(self.spectral).eye(len(self.times)))

    def slopes(self) -> tuple[Parts, Array]:
        in_space, in_matrix = self._ask(lambda form: form.slopes())
        slopes = Parts((in_space,), (Gram(in_matrix),), 0 * self.times)
        return slopes, self.inverse_diagonal()

    def explained(self, query: Parts) -> Array:
        cross = query.processes[0].between(query.times, self.times)
        return self.spectral.space**2 * self._quadratic(cross)
