"""A basis writes a kernel as K = Σₖ cₖ Bₖ, where only c depends on the filter."""

import abc
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from gpjax_graph.checks import refuse_if
from gpjax_graph.linalg import dense
from gpjax_graph.record import Record
from gpjax_graph.typing import Array, Filter, Host, Key, Scalar

# From ascending eigenvalues to rows that span every filter of one kind on
# the last of those eigenvalues.
Span: TypeAlias = Callable[[Host], Host] | None


class BuiltIn(Record, abc.ABC):
    """A filter that is valid for all parameter values, and runs on NumPy arrays too."""

    span: ClassVar[Span] = None

    @abc.abstractmethod
    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]: ...


def span_of(filter: Filter) -> Span:
    return type(filter).span if isinstance(filter, BuiltIn) else None


def filter_values(
    filter: Filter, points: Float[Array, " m"], binding: Bool[Array, " m"] | bool = True
) -> Float[Array, " m"]:
    """The filter at ``points``, scaled to a maximum of 1.

    It must not be negative where ``binding`` holds.
    """
    if isinstance(filter, BuiltIn):
        values = dense.plain(filter)(points)
        return values / dense.constant(values.max())
    values = dense.plain(jnp.asarray(dense.unwrapped(filter)(dense.exported(points))))
    if values.shape != points.shape:
        raise ValueError(
            f"The filter must return one weight per eigenvalue, shape {points.shape}; "
            f"got {values.shape}."
        )
    top = dense.constant(values.max())
    values = refuse_if(
        values,
        ~((top > 0) & (top < jnp.inf)) | (binding & (values < -1e-6 * top)).any(),
        "The filter must be finite, non-negative and not all zero on the Laplacian's "
        "spectrum, which includes 0. Constrain its parameters, for example with "
        "PositiveReal.",
    )
    return values / top


class Basis(abc.ABC):
    """Apart from ``coefficients`` and ``draws``, each method is linear in c."""

    @abc.abstractmethod
    def coefficients(self, filter: Filter, variance: Scalar) -> Float[Array, " c"]:
        """For which the mean variance over the vertices is ``variance``."""

    @abc.abstractmethod
    def entries(
        self, c: Float[Array, " c"], rows: Int[Array, " n"], columns: Int[Array, " k"]
    ) -> Float[Array, "n k"]: ...

    @abc.abstractmethod
    def diagonal(self, c: Float[Array, " c"], vertices: Int[Array, " n"]) -> Array: ...

    @abc.abstractmethod
    def divisors(self, filter: Filter, c: Array, vertices: Int[Array, " n"]) -> Array:
        """The diagonal, checked as fit for normalising each vertex by."""

    @abc.abstractmethod
    def lower(self, c: Array, vertices: Int[Array, " n"], span: Span) -> Array:
        """The Gram matrix, lower. Repeated calls on one set may become cheaper."""

    @abc.abstractmethod
    def pull_back(self, slope: Array, vertices: Int[Array, " n"], span: Span) -> Array:
        """The transpose of ``lower``; it may overwrite ``slope``."""

    @abc.abstractmethod
    def draws(self, c: Array, key: Key, count: int) -> Callable[[Array], Array]:
        """A function from vertices to ``count`` joint samples."""

    def apply(
        self, c: Array, rows: Array, columns: Array, vectors: Float[Array, "k p"]
    ) -> Float[Array, "n p"]:
        """K[rows, columns] vectors."""
        return dense.product(self.entries(c, rows, columns), vectors)
