"""What every graph kernel shares; a subclass adds only its filter."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import paramax
from gpjax.kernels import AbstractKernel
from gpjax.kernels.computations import EigenKernelComputation
from gpjax.parameters import NonNegativeReal, val
from jaxtyping import Float, Int

from gpjax_graph.bases.domain import Domain, make_domain
from gpjax_graph.checks import check_option, is_traced, vertex_numbers
from gpjax_graph.kernels.parameters import positive
from gpjax_graph.linalg.eager import Backend, host_or_jit
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array


@dataclasses.dataclass(frozen=True)
class GraphKernelComputation(EigenKernelComputation):
    """Whole matrices at once, always two-dimensional."""

    def _gram(self, kernel: Any, x: Any) -> Float[Array, "n n"]:
        vertices = kernel.vertices_of(x)
        return kernel.covariance(vertices, vertices)

    def _cross_covariance(self, kernel: Any, x: Any, y: Any) -> Float[Array, "n m"]:
        return kernel.covariance(kernel.vertices_of(x), kernel.vertices_of(y))

    def _diagonal(self, kernel: Any, inputs: Any) -> lx.AbstractLinearOperator:
        diagonal = lx.DiagonalLinearOperator(
            kernel.variances(kernel.vertices_of(inputs))
        )
        return lx.TaggedLinearOperator(diagonal, lx.positive_semidefinite_tag)


DEFAULT_ENGINE = GraphKernelComputation()


class AbstractGraphKernel(AbstractKernel):
    """K = variance · f(L) / normaliser, for the subclass's filter f."""

    variance: Any
    domain: Domain
    normalise: str = eqx.field(static=True)

    def __init__(
        self,
        laplacian: Any,
        active_dims: Any = None,
        variance: Any = 1.0,
        n_dims: Any = None,
        compute_engine: Any = DEFAULT_ENGINE,
        *,
        normalise: Any = "mean",
        num_eigenpairs: Any = None,
        basis: Any = "auto",
        vertices: Any = None,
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
    def spectral_filter(self) -> Any:
        """A module that maps a vector of eigenvalues to weights."""

    @property
    def num_vertex(self) -> int:
        return self.domain.size

    @property
    def laplacian(self) -> Any:
        return self._as_parameter(self.domain.dense())

    @property
    def eigenvalues(self) -> Any:
        return self._as_parameter(jnp.asarray(self.domain.eigen().values[:, None]))

    @property
    def eigenvectors(self) -> Any:
        return self._as_parameter(self.domain.eigen().device_vectors())

    def _as_parameter(self, array: Array) -> Any:
        """Wrapped as GPJax's are, and likewise plain once the kernel is unwrapped."""
        wrapped = paramax.contains_unwrappables(self.domain)
        return paramax.NonTrainable(array) if wrapped else array

    def __call__(self, x: Any, y: Any) -> Float[Array, "..."]:
        rows = self.vertices_of(x, vector_is_row=True)
        columns = self.vertices_of(y, vector_is_row=True)
        return self.covariance(rows, columns).squeeze()

    def vertices_of(self, x: Any, vector_is_row: bool = False) -> Int[Array, " n"]:
        """The checked vertex numbers in ``x``; a NumPy array unless ``x`` is traced.

        Sums and products pass single rows, which is what ``vector_is_row`` is for.
        """
        x = jnp.asarray(x) if is_traced(x) else np.asarray(x)
        if x.ndim == 1 and vector_is_row:
            selects = self.active_dims != slice(None)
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
        self, rows: Int[Array, " n"], columns: Int[Array, " m"]
    ) -> Float[Array, "n m"]:
        """The covariance between checked vertex numbers."""
        basis = self.domain.basis_for(rows if rows is columns else None)
        work = f"A covariance of {len(rows):,} by {len(columns):,} vertices"
        remedy = "Ask for fewer vertices, or for covariance='diagonal'."
        require_memory(24.0 * len(rows) * len(columns), work, remedy)
        coefficients = self.coefficients(basis)
        if rows is columns:
            matrix = basis.gram(self.spectral_filter(), coefficients, rows)
        else:
            matrix = basis.entries(coefficients, rows, columns)
        if self.normalise == "mean":
            return matrix
        left = self.scales(basis, coefficients, rows)
        right = left if rows is columns else self.scales(basis, coefficients, columns)
        return _scaled(matrix, left, right)

    def variances(self, vertices: Int[Array, " n"]) -> Float[Array, " n"]:
        """The prior variance at checked vertex numbers."""
        if self.normalise == "vertex":
            # Through the vertices, so that a traced check on them is not dropped.
            return jnp.where(vertices >= 0, val(self.variance), jnp.nan)
        basis = self.domain.basis_for(None)
        return basis.diagonal(self.coefficients(basis), vertices)

    def coefficients(self, basis: Any) -> Any:
        """The filter in ``basis``; under vertex normalisation, before ``scales``."""
        variance = self.variance if self.normalise == "mean" else 1.0
        return basis.coefficients(self.spectral_filter(), variance)

    def scales(
        self, basis: Any, coefficients: Any, vertices: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        """What the process is multiplied by at each vertex."""
        if self.normalise == "mean":
            return np.ones(len(vertices), jnp.result_type(float))
        return _scales(val(self.variance), basis.divisors(coefficients, vertices))


@host_or_jit
def _scales(on: Backend, variance: Any, diagonal: Array) -> Array:
    return on.np.sqrt(variance) / on.np.sqrt(diagonal)


@host_or_jit
def _scaled(_: Backend, matrix: Array, left: Array, right: Array) -> Array:
    return left[:, None] * matrix * right


def calculate_heat_semigroup(kernel: AbstractGraphKernel) -> Float[Array, "m 1"]:
    """The weight of each eigenvector, scaled so that the mean variance is σ²."""
    basis = kernel.domain.eigen()
    return basis.coefficients(kernel.spectral_filter(), kernel.variance)[:, None]


def graph_kernels_in(kernel: Any) -> list[AbstractGraphKernel]:
    """The graph kernels inside a sum, product or other combination."""

    def is_graph_kernel(node: Any) -> bool:
        return isinstance(node, AbstractGraphKernel)

    return list(
        filter(is_graph_kernel, jax.tree.leaves(kernel, is_leaf=is_graph_kernel))
    )
