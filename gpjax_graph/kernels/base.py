"""What every graph kernel shares; a subclass adds only its filter."""

import abc
import dataclasses
from typing import Literal, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import numpy.typing as npt
import paramax
from gpjax.kernels import AbstractKernel
from gpjax.kernels.computations import (
    AbstractKernelComputation,
    EigenKernelComputation,
)
from gpjax.parameters import NonNegativeReal
from jaxtyping import Float, Int

from gpjax_graph.bases.base import Basis, span_of
from gpjax_graph.bases.domain import Domain, make_domain
from gpjax_graph.checks import check_option, is_traced, vertex_numbers
from gpjax_graph.kernels.parameters import positive, scalar
from gpjax_graph.laplacian import LaplacianLike
from gpjax_graph.linalg import dense
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array, Columns, Filter, Given, Parameter

Inputs = Given[npt.ArrayLike]


@dataclasses.dataclass(frozen=True)
class GraphKernelComputation(EigenKernelComputation):
    """Whole matrices at once, always two-dimensional."""

    def _gram(self, kernel: "AbstractGraphKernel", x: Inputs) -> Float[Array, "n n"]:
        return dense.exported(kernel.covariance(kernel.vertices_of(x)))

    def _cross_covariance(
        self, kernel: "AbstractGraphKernel", x: Inputs, y: Inputs
    ) -> Float[Array, "n m"]:
        return dense.exported(kernel.covariance(*map(kernel.vertices_of, (x, y))))

    def _diagonal(
        self, kernel: "AbstractGraphKernel", inputs: Inputs
    ) -> lx.AbstractLinearOperator:
        variances = dense.exported(kernel.variances(kernel.vertices_of(inputs)))
        diagonal = lx.DiagonalLinearOperator(variances)
        return lx.TaggedLinearOperator(diagonal, lx.positive_semidefinite_tag)


DEFAULT_ENGINE = GraphKernelComputation()


class Options(TypedDict, total=False):
    """The keywords of every graph kernel; ``GraphKernel`` describes them."""

    normalise: Literal["mean", "vertex"]
    num_eigenpairs: int | None
    basis: Literal["auto", "eigen", "resolvent"]
    vertices: npt.ArrayLike | None


class AbstractGraphKernel(AbstractKernel):
    """K = variance · f(L) / normaliser, for the subclass's filter f."""

    variance: Parameter
    domain: Domain
    normalise: str = eqx.field(static=True)

    def __init__(
        self,
        laplacian: Given[LaplacianLike],
        active_dims: Given[Columns] = None,
        variance: Given[Parameter] = 1.0,
        n_dims: Given[int | None] = None,
        compute_engine: AbstractKernelComputation = DEFAULT_ENGINE,
        *,
        normalise: Given[Literal["mean", "vertex"]] = "mean",
        num_eigenpairs: Given[int | None] = None,
        basis: Given[Literal["auto", "eigen", "resolvent"]] = "auto",
        vertices: Given[npt.ArrayLike | None] = None,
    ) -> None:
        check_option("normalise", normalise, ("mean", "vertex"))
        if type(compute_engine) is EigenKernelComputation:
            compute_engine = DEFAULT_ENGINE  # GPJax's own drops axes of length 1
        AbstractKernel.__init__(self, active_dims, n_dims, compute_engine)
        if self.n_dims not in (None, 1):
            raise ValueError(
                "A graph kernel reads one column, the vertex number, but active_dims "
                f"or n_dims selects {self.n_dims}. Use, for example, active_dims=[0]."
            )
        self.variance = positive("variance", variance, NonNegativeReal, zero=True)
        self.normalise = normalise
        self.domain = make_domain(laplacian, num_eigenpairs, basis, vertices)

    @abc.abstractmethod
    def spectral_filter(self) -> Filter: ...

    @property
    def num_vertex(self) -> int:
        return self.domain.size

    @property
    def laplacian(self) -> Parameter:
        return self._as_parameter(self.domain.dense())

    @property
    def eigenvalues(self) -> Parameter:
        return self._as_parameter(jnp.asarray(self.domain.eigen().values[:, None]))

    @property
    def eigenvectors(self) -> Parameter:
        return self._as_parameter(self.domain.eigen().device_vectors())

    def _as_parameter(self, array: Array) -> Parameter:
        """Wrapped as GPJax's are, and likewise plain once the kernel is unwrapped."""
        wrapped = paramax.contains_unwrappables(self.domain)
        return paramax.NonTrainable(array) if wrapped else array

    def __call__(self, x: Inputs, y: Inputs) -> Float[Array, "..."]:
        rows = self.vertices_of(x, vector_is_row=True)
        columns = self.vertices_of(y, vector_is_row=True)
        return dense.exported(self.covariance(rows, columns).squeeze())

    def vertices_of(self, x: Inputs, vector_is_row: bool = False) -> Int[Array, " n"]:
        """The checked vertex numbers in ``x``; a NumPy array unless ``x`` is traced.

        Sums and products pass single rows under ``vmap``, which is what
        ``vector_is_row`` is for. Elsewhere an integer vector lists vertices.
        """
        x = jnp.asarray(x) if is_traced(x) else np.asarray(x)
        if x.ndim == 1 and vector_is_row:
            selects = self.active_dims != slice(None) or hasattr(x, "batch_dim")
            is_row = selects or jnp.issubdtype(x.dtype, jnp.floating)
            x = x[None] if is_row else x
        if x.ndim >= 2:
            columns = x.shape[-1]
            try:
                chosen = np.arange(columns)[self.active_dims]
            except IndexError:
                chosen = np.arange(0)
            if x.ndim > 2 or len(chosen) != 1:
                raise ValueError(
                    "A graph kernel reads one column of vertices, but got rows of "
                    f"{columns} with active_dims={self.active_dims}. Name the vertex "
                    "column, as in active_dims=[0], or pass vertices with shape (n, 1)."
                )
            x = x[:, int(chosen[0])]
        return vertex_numbers(x.reshape(-1), self.num_vertex)

    def covariance(
        self, rows: Int[Array, " n"], columns: Int[Array, " m"] | None = None
    ) -> Float[Array, "n m"]:
        """Between checked vertex numbers, or among ``rows``."""
        count = len(rows if columns is None else columns)
        work = f"A covariance of {len(rows):,} by {count:,} vertices"
        remedy = "Ask for fewer vertices, or for covariance='diagonal'."
        require_memory(24.0 * len(rows) * count, work, remedy)
        basis = self.domain.basis_for(rows if columns is None else None)
        c = self.coefficients(basis)
        if columns is None:
            lower = basis.lower(c, rows, span_of(self.spectral_filter()))
            matrix = dense.mirrored(lower)
        else:
            matrix = basis.entries(c, rows, columns)
        if self.normalise == "mean":
            return matrix
        left = self.scales(basis, c, rows)
        right = left if columns is None else self.scales(basis, c, columns)
        return left[:, None] * matrix * right

    def variances(self, vertices: Int[Array, " n"]) -> Float[Array, " n"]:
        """The prior variance at checked vertex numbers."""
        if self.normalise == "vertex":
            # Through the vertices, so that a traced check on them is not dropped.
            return (vertices >= 0) * scalar(self.variance)
        basis = self.domain.basis_for(None)
        return basis.diagonal(self.coefficients(basis), vertices)

    def coefficients(self, basis: Basis) -> Float[Array, " c"]:
        """The filter in ``basis``; under vertex normalisation, before ``scales``."""
        variance = scalar(self.variance) if self.normalise == "mean" else 1.0
        return basis.coefficients(self.spectral_filter(), variance)

    def scales(
        self, basis: Basis, c: Float[Array, " c"], vertices: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        """What vertex normalisation multiplies the process by."""
        divisors = basis.divisors(self.spectral_filter(), c, vertices)
        return scalar(self.variance) ** 0.5 / divisors**0.5


def calculate_heat_semigroup(kernel: AbstractGraphKernel) -> Float[Array, "m 1"]:
    """The weight of each eigenvector, scaled so that the mean variance is σ²."""
    basis, variance = kernel.domain.eigen(), scalar(kernel.variance)
    return dense.exported(
        basis.coefficients(kernel.spectral_filter(), variance)[:, None]
    )


def graph_kernels_in(kernel: object) -> list[AbstractGraphKernel]:
    """The graph kernels inside a sum, product or other combination."""

    def is_graph_kernel(node: object) -> bool:
        return isinstance(node, AbstractGraphKernel)

    return list(
        filter(is_graph_kernel, jax.tree.leaves(kernel, is_leaf=is_graph_kernel))
    )
