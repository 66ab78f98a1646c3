"""The terms of a sum of kernels, sorted by how they can be solved."""

from typing import NamedTuple

import numpy as np
from gpjax.kernels import AbstractKernel, Linear, SumKernel, White
from gpjax.kernels.base import Constant
from gpjax.kernels.computations import DenseKernelComputation
from jaxtyping import Float

from gpjax_graph.bases.domain import StaticDomain
from gpjax_graph.kernels.base import AbstractGraphKernel, graph_kernels_in
from gpjax_graph.kernels.parameters import scalar
from gpjax_graph.latent.linear import ONES, columns_of
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array

Reading = tuple[int, tuple[int, ...]]  # a term's number, and the columns that it reads
_FEW_COLUMNS = 200


def parts_of(kernel: AbstractKernel) -> tuple[AbstractKernel, ...]:
    plain = type(kernel.compute_engine) is DenseKernelComputation
    if type(kernel) is SumKernel and plain and graph_kernels_in(kernel):
        return tuple(kernel.kernels)
    return (kernel,)


def is_graph_kernel(kernel: AbstractKernel) -> bool:
    """One on a concrete graph."""
    return isinstance(kernel, AbstractGraphKernel) and isinstance(
        kernel.domain, StaticDomain
    )


def core_of(kernel: AbstractKernel) -> list[AbstractKernel]:
    """The terms that no inputs could make cheap."""
    parts = parts_of(kernel)
    return [k for k in parts if type(k) not in (Linear, Constant, White)] or list(parts)


class Terms(NamedTuple):
    core: tuple[int, ...]
    white: tuple[Reading, ...] = ()
    linear: tuple[Reading, ...] = ()

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(column for _, columns in self.linear for column in columns)

    def variances(self, kernel: AbstractKernel) -> Float[Array, " q"]:
        """Of the coefficient of each of ``columns``."""
        parts, values = parts_of(kernel), []
        for k, columns in self.linear:
            value = parts[k].constant if columns == (ONES,) else parts[k].variance
            values.append(scalar(value) * np.ones(len(columns)))
        return dense.namespace(values).concatenate(values)


def linear_terms(kernel: AbstractKernel, width: int) -> tuple[Reading, ...]:
    parts = enumerate(parts_of(kernel))
    return tuple(
        (k, columns_of(x, width)) for k, x in parts if type(x) in (Linear, Constant)
    )


def split(kernel: AbstractKernel, shape: tuple[int, ...]) -> Terms:
    """For inputs of this shape."""
    (rows, width), parts, core = shape, parts_of(kernel), core_of(kernel)
    if len(parts) == 1:
        return Terms((0,))
    linear = linear_terms(kernel, width)
    if len(Terms((), (), linear).columns) > max(rows, _FEW_COLUMNS):
        linear = ()  # cheaper in the Gram matrix
    white = []
    if len(core) == 1 and is_graph_kernel(core[0]):
        # Each must find the field inside it constant on its groups: coarsest first.
        needed = set(columns_of(core[0], width))
        found = [
            (k, columns_of(x, width)) for k, x in enumerate(parts) if type(x) is White
        ]
        for k, columns in sorted(found, key=lambda reading: len(reading[1])):
            if needed <= set(columns):
                white.append((k, columns))
                needed = set(columns)
    taken = [k for k, _ in (*white, *linear)]
    rest = tuple(k for k in range(len(parts)) if k not in taken)
    if len(rest) > 1:  # the other terms may differ within a group
        rest, white = tuple(sorted([*rest, *(k for k, _ in white)])), []
    return Terms(rest, tuple(white), linear)
