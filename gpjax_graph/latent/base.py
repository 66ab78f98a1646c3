"""The contract between a structure of covariance and everything built on it.

A field is a zero-mean process whose covariance at the training rows is K. Observed with
independent noise, those rows have covariance Σ = K + diag(noise). Neither class knows
of means, likelihoods or parameters. Their methods take NumPy or JAX arrays.
"""

import abc
import operator
from typing import NamedTuple, Self

import equinox as eqx
import jax
from gpjax.kernels import AbstractKernel
from jaxtyping import Float, PyTree

from gpjax_graph.linalg import dense
from gpjax_graph.record import Record
from gpjax_graph.typing import Array, Draws, Given, Host, Key, Scalar

_CHUNK = 2**23  # numbers


class Source(eqx.Module):
    """What a field was made from. Only predictions and draws may read it."""

    kernel: AbstractKernel
    x: Array


class Solution(NamedTuple):
    """Each part is linear in the residual, with one last index per column of it."""

    residual: Float[Array, "n p"]
    alpha: Float[Array, "n p"]  # Σ⁻¹ residual
    state: PyTree  # whatever else the factor wants back

    def mixed(self, mixing: Float[Array, "p k"]) -> "Solution":
        """The solution for residual · mixing."""

        def mix(part: Array) -> Array:
            flat = dense.product(part.reshape(-1, len(mixing)), mixing)
            return flat.reshape(*part.shape[:-1], mixing.shape[1])

        return jax.tree.map(mix, self)

    def plus(self, other: "Solution") -> "Solution":
        return jax.tree.map(operator.add, self, other)

    def beside(self, other: "Solution") -> "Solution":
        xp = dense.namespace(self, other)
        return jax.tree.map(lambda *pair: xp.concatenate(pair, axis=-1), self, other)


class Field(Record, abc.ABC):
    """Its float leaves, outside ``source``, are all that K depends on.

    A field of the same shape can therefore hold a step in them, or a gradient.
    """

    source: Source

    @abc.abstractmethod
    def factor(self, noise: Float[Array, " n"]) -> "Factor": ...

    @abc.abstractmethod
    def multiply(self, vectors: Float[Array, "n p"]) -> Float[Array, "n p"]:
        """K vectors."""

    @abc.abstractmethod
    def draws(self, key: Key, count: int) -> Draws:
        """``count`` functions from the prior."""

    def scales_at(self, x: Array) -> Float[Array, " k"]:
        """What would give each of these rows the kernel's variance."""
        raise NotImplementedError

    def change(self, step: Given[Self], solution: Solution) -> Float[Array, "n p"]:
        """The derivative of K α along ``step``, with α held still."""
        return step.multiply(solution.alpha)  # where K is linear in the leaves


class Factor(abc.ABC):
    """Σ, factorised."""

    logdet: Scalar  # it can be dear, so wrappers read it only when asked
    chunk: int  # test rows whose marginals take a bounded amount of memory

    def logdet_error(self) -> Scalar:
        """Its standard error, if it is an estimate."""
        return 0.0

    @abc.abstractmethod
    def solve(self, residual: Float[Array, "n p"]) -> Solution: ...

    @abc.abstractmethod
    def inverse_diagonal(self) -> Float[Array, " n"]:
        """Of Σ⁻¹."""

    @abc.abstractmethod
    def mean(self, x: Array, solution: Solution) -> Float[Array, "k p"]: ...

    @abc.abstractmethod
    def moments(
        self, x: Array, solution: Solution, joint: bool
    ) -> tuple[Float[Array, "k p"], Array]:
        """The posterior mean, and the covariance if ``joint`` or else the variances."""

    @abc.abstractmethod
    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        """The gradient of (tr(aᵀ Σ b) - copies · log det Σ) / 2 in field and noise.

        a and b are the two α, held still, and a bᵀ must be symmetric. With a = b this
        is the gradient of the evidence.
        """


class Wrapper(Factor):
    """A factor that is an exact update of another."""

    inner: Factor
    own_logdet: Scalar

    @dense.lazy
    def logdet(self) -> Scalar:
        return self.inner.logdet + self.own_logdet

    def logdet_error(self) -> Scalar:
        return self.inner.logdet_error()


def is_still(step: Field | Array) -> bool:
    """Whether a step is known to be zero without reading it: it is all broadcast."""
    leaves = jax.tree.leaves(step, lambda node: isinstance(node, Source))
    numbers = [x for x in leaves if eqx.is_inexact_array(x)]
    return all(isinstance(x, Host) and x.ndim and not any(x.strides) for x in numbers)


def noise_slopes(left: Solution, right: Solution, inverse_diagonal: Scalar) -> Array:
    """The diagonal of Σ⁻¹ comes multiplied by the number of copies."""
    return (dense.dots(left.alpha, right.alpha) - inverse_diagonal) / 2


def chunk_for(width: int) -> int:
    return _CHUNK // max(width, 1) + 1
