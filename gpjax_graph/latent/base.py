"""The contract between a structure of covariance and everything built on it.

A field is a zero-mean process whose covariance at the training rows is K. Observed with
independent noise, those rows have covariance Σ = K + diag(noise). Neither class knows
of means, likelihoods or parameters. Their methods take NumPy or JAX arrays.
"""

import abc
from typing import NamedTuple, Self

import equinox as eqx
from gpjax.kernels import AbstractKernel
from jaxtyping import Float

from gpjax_graph.linalg import dense
from gpjax_graph.record import Record
from gpjax_graph.typing import Array, Draws, Given, Key, Scalar

_CHUNK = 2**23  # numbers


class Source(eqx.Module):
    """What a field was made from. Only predictions and draws may read it."""

    kernel: AbstractKernel
    x: Array


class Solution(NamedTuple):
    """Each part is linear in the residual, with one last index per column of it."""

    residual: Float[Array, "n p"]
    alpha: Float[Array, "n p"]  # Σ⁻¹ residual
    state: Float[Array, "... p"]  # whatever else the factor wants back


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

    logdet: Scalar
    chunk: int  # test rows whose marginals take a bounded amount of memory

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
    def slopes(self, solution: Solution, copies: int) -> tuple[Field, Array]:
        """Of -(rᵀΣ⁻¹r + copies · log det Σ) / 2, in the field and in the noise."""


def noise_slopes(solution: Solution, copies: int, inverse_diagonal: Scalar) -> Array:
    return (dense.squares(solution.alpha) - copies * inverse_diagonal) / 2


def chunk_for(width: int) -> int:
    return _CHUNK // max(width, 1) + 1
