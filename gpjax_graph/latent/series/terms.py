"""Reads a sum of kernels as terms, each a part in space times a part in time."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gpjax.kernels import AbstractKernel, ProductKernel, SumKernel, White
from gpjax.kernels.base import CombinationKernel, Constant
from gpjax.kernels.computations import DenseKernelComputation
from jaxtyping import Float, Int

from gpjax_graph.bases.eigen import EigenBasis
from gpjax_graph.kernels.base import AbstractGraphKernel, graph_kernels_in
from gpjax_graph.kernels.parameters import scalar
from gpjax_graph.latent.linear import ONES, columns_of
from gpjax_graph.typing import Array

Vertices = Int[Array, " _"]


class Space(NamedTuple):
    """A covariance of the vertices: graph kernels, plus multiples of I and of 1 1ᵀ."""

    graphs: tuple[tuple[Array, AbstractGraphKernel], ...] = ()  # with their factors
    white: tuple[Array, ...] = ()
    constant: tuple[Array, ...] = ()

    @property
    def is_shared(self) -> bool:
        """Whether all vertices have one value."""
        return not (self.graphs or self.white)

    def plus(self, other: "Space") -> "Space":
        return Space(*map(operator.add, self, other))

    def matrix(self, rows: Vertices, columns: Vertices | None = None) -> Array:
        """Between these vertices; if it is shared, only that one number."""
        total = sum(self.constant, np.zeros(()))
        if self.is_shared:
            return total[...]
        equal = rows[:, None] == (rows if columns is None else columns)
        parts = (x * kernel.covariance(rows, columns) for x, kernel in self.graphs)
        return sum(parts, total + equal * sum(self.white, np.zeros(())))

    def variances(self, rows: Vertices) -> Float[Array, " k"]:
        parts = (x * kernel.variances(rows) for x, kernel in self.graphs)
        return sum(parts, sum(self.white + self.constant, np.zeros(len(rows))))

    def spectrum(self, basis: EigenBasis) -> Array:
        """As ``matrix``, but its diagonal in a basis that starts with the constant."""
        total, size = sum(self.constant, np.zeros(())), len(basis.values)
        if self.is_shared:
            return total[...]
        parts = (x * kernel.coefficients(basis) for x, kernel in self.graphs)
        return sum(parts, sum(self.white, total * size * (np.arange(size) == 0)))


class Term(NamedTuple):
    space: Space
    time: AbstractKernel | None


def _members(
    kernel: AbstractKernel, kind: type[CombinationKernel]
) -> Sequence[AbstractKernel]:
    plain = type(kernel.compute_engine) is DenseKernelComputation
    return kernel.kernels if type(kernel) is kind and plain else [kernel]


def columns_read(kernel: AbstractKernel, width: int) -> set[int]:
    if type(kernel) in (SumKernel, ProductKernel):
        return set().union(*(columns_read(x, width) for x in kernel.kernels))
    return set(columns_of(kernel, width)) - {ONES}


def _space(kernel: AbstractKernel, factor: Array) -> Space | None:
    space = Space()
    for part in _members(kernel, SumKernel):
        if isinstance(part, AbstractGraphKernel):
            space = space.plus(Space(graphs=((factor, part),)))
        elif type(part) is White:
            space = space.plus(Space(white=((factor * scalar(part.variance))[...],)))
        elif type(part) is Constant:
            space = space.plus(Space(constant=((factor * scalar(part.constant))[...],)))
        else:
            return None
    return space


def _term(kernel: AbstractKernel, vertex: int, width: int) -> Term | None:
    spaces, times, factor = [], [], np.ones(())
    for part in _members(kernel, ProductKernel):
        if type(part) is Constant:
            factor = (factor * scalar(part.constant))[...]
        elif (columns := columns_read(part, width)) <= {vertex}:
            spaces.append(part)
        elif len(columns) == 1 and not graph_kernels_in(part):
            times.append(part)
        else:
            return None
    if len(spaces) > 1:
        return None
    space = _space(spaces[0], factor) if spaces else Space(constant=(factor,))
    time = ProductKernel(times) if len(times) > 1 else next(iter(times), None)
    return space and Term(space, time)


def separate(kernel: AbstractKernel, vertex: int, width: int) -> list[Term] | None:
    """None unless every term separates. Those without time become one, the last."""
    terms, level = [], Space()
    for part in _members(kernel, SumKernel):
        if (term := _term(part, vertex, width)) is None:
            return None
        if term.time is None:
            level = level.plus(term.space)
        else:
            terms.append(term)
    return terms + [Term(level, None)] * any(level)
