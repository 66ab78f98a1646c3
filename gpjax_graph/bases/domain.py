"""The graph as a kernel holds it."""

import abc
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import paramax
from gpjax.parameters import val
from jaxtyping import Float, Int

from gpjax_graph import laplacian as laplacians
from gpjax_graph import rules
from gpjax_graph.bases import poles
from gpjax_graph.bases.base import Basis
from gpjax_graph.bases.eigen import EigenBasis, eigen_basis
from gpjax_graph.bases.resolvent import ResolventBasis
from gpjax_graph.checks import (
    check_count,
    check_option,
    is_traced,
    refuse_if,
    require_x64,
    vertex_numbers,
)
from gpjax_graph.fixed import fingerprint_leaf
from gpjax_graph.laplacian import Laplacian, LaplacianLike, as_laplacian
from gpjax_graph.linalg import dense
from gpjax_graph.matrices import check_square, is_jax_sparse, resolution_of
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array, Given, Parameter, Scalar


class Domain(eqx.Module):
    @property
    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def dense(self) -> Float[Array, "N N"]: ...

    @abc.abstractmethod
    def largest_eigenvalue(self) -> Scalar: ...

    @abc.abstractmethod
    def eigen(self) -> EigenBasis: ...

    def rank(self) -> int:
        """The number of eigenpairs."""
        return self.size

    def uses_resolvents(self, observations: int = 0) -> bool:
        return False

    def basis_for(self, gram_of: Int[Array, " n"] | None) -> Basis:
        """Always the same basis; naming a Gram matrix's vertices only saves time."""
        return self.eigen()


class StaticDomain(Domain):
    laplacian: Laplacian = eqx.field(static=True)
    num_eigenpairs: int | None = eqx.field(static=True)
    basis: str = eqx.field(static=True)
    declared: bytes | None = eqx.field(static=True)
    graph_fingerprint: Parameter

    @property
    def size(self) -> int:
        return self.laplacian.size

    def dense(self) -> Float[Array, "N N"]:
        work = f"The dense Laplacian of {self.size:,} vertices"
        require_memory(16.0 * self.size**2, work, "Graph.laplacian() is sparse.")
        return jnp.asarray(self.laplacian.matrix.toarray())

    def largest_eigenvalue(self) -> float:
        return self.laplacian.largest_eigenvalue[0]

    def eigen(self) -> EigenBasis:
        return eigen_basis(self.laplacian, self.num_eigenpairs)

    def rank(self) -> int:
        return len(self.eigen().values) if self.num_eigenpairs else self.size

    def uses_resolvents(self, observations: int = 0) -> bool:
        if self.basis != "auto":
            return self.basis == "resolvent"
        count = max(observations, len(self.declared or b"") // 4)
        return rules.uses_resolvents(self.laplacian, count)

    def basis_for(self, gram_of: Int[Array, " n"] | None) -> Basis:
        if not self.uses_resolvents():
            return self.eigen()
        require_x64(f"The resolvent basis, used for these {self.size:,} vertices,")
        first, forced = None, self.basis == "resolvent"
        if self.declared is not None:
            first = np.frombuffer(self.declared, "<i4")
        elif gram_of is not None and not is_traced(gram_of):
            first = np.unique(gram_of)
        if first is not None and (
            forced or not rules.outgrows_resolvents(self.laplacian, len(first))
        ):
            poles.require_block_memory(len(first))
        basis = self.laplacian.derived(ResolventBasis, forced, first=first)
        if self.declared is not None and first is not None:
            basis.resolvents.declare(first)
        return basis


class TracedDomain(Domain):
    """A Laplacian that was a tracer, which only ordinary leaves can hold."""

    matrix: Parameter
    values: Parameter
    vectors: Parameter

    def __init__(self, matrix: Given[Array]) -> None:
        matrix = matrix.todense() if is_jax_sparse(matrix) else jnp.asarray(matrix)
        check_square(matrix.shape, "Laplacian")
        size = len(matrix)
        work = f"The eigendecomposition of a traced Laplacian of {size:,} vertices"
        require_memory(32.0 * size**2, work, "Build the kernel outside the trace.")
        parts = _decompose(jax.lax.stop_gradient(matrix))
        self.matrix, self.values, self.vectors = paramax.non_trainable(parts)

    @property
    def size(self) -> int:
        return jax.tree.leaves(self.values)[0].shape[-1]

    def dense(self) -> Float[Array, "N N"]:
        return val(self.matrix)

    def largest_eigenvalue(self) -> Float[Array, ""]:
        return val(self.values)[-1]

    def eigen(self) -> EigenBasis:
        return EigenBasis(*dense.plain((self.values, self.vectors)))


@jax.jit
def _decompose(matrix: Array) -> tuple[Array, Array, Array]:
    whole = jnp.all(matrix == jnp.round(matrix.astype(float)))
    resolution = jnp.where(whole, 0, resolution_of(matrix.dtype))
    matrix = matrix.astype(float)
    norm = jnp.abs(matrix).sum(axis=1).max()
    noise = (resolution + 8 * jnp.finfo(matrix.dtype).eps) * norm
    matrix = refuse_if(matrix, ~jnp.isfinite(norm), laplacians.NOT_FINITE)
    lopsided = jnp.abs(matrix - matrix.T).max() > jnp.maximum(noise, 1e-12 * norm)
    matrix = refuse_if(matrix, lopsided, laplacians.NOT_SYMMETRIC)
    values, vectors = jnp.linalg.eigh(matrix)
    negative = values[0] < -jnp.maximum(16 * noise, 1e-11 * norm)
    values = refuse_if(values, negative, laplacians.NOT_SEMIDEFINITE)
    return matrix, jnp.where(values <= noise, 0, values), vectors


def make_domain(
    source: Given[LaplacianLike],
    num_eigenpairs: Given[int | None],
    basis: Given[Literal["auto", "eigen", "resolvent"]],
    vertices: Given[npt.ArrayLike | None],
) -> Domain:
    check_option("basis", basis, ("auto", "eigen", "resolvent"))
    if num_eigenpairs is not None and basis == "resolvent":
        raise ValueError(
            "num_eigenpairs needs eigenpairs; drop it or basis='resolvent'."
        )
    if (isinstance(source, jax.Array) or is_jax_sparse(source)) and is_traced(source):
        if num_eigenpairs is not None or basis == "resolvent":
            raise ValueError(
                "num_eigenpairs and basis='resolvent' need a concrete graph. Build the "
                "kernel outside jit, or close over the graph instead of passing it in."
            )
        return TracedDomain(source)
    laplacian = as_laplacian(source)
    if num_eigenpairs is not None:
        num_eigenpairs = check_count("num_eigenpairs", num_eigenpairs)
        if num_eigenpairs > laplacian.size:
            raise ValueError(
                f"num_eigenpairs is {num_eigenpairs:,}, but the graph has only "
                f"{laplacian.size:,} vertices; ask for at most that many."
            )
        num_eigenpairs = num_eigenpairs if num_eigenpairs < laplacian.size else None
        basis = "eigen"
    declared = None
    if vertices is not None:
        vertices = np.asarray(vertices)
        if not vertices.size or vertices.size != len(np.atleast_1d(vertices)):
            raise ValueError(
                f"vertices must be one column of vertex numbers; got {vertices.shape}."
            )
        numbers = vertex_numbers(vertices.ravel(), laplacian.size)
        declared = np.unique(numbers).astype("<i4").tobytes()
    fingerprint = paramax.NonTrainable(fingerprint_leaf(laplacian.checksum))
    return StaticDomain(laplacian, num_eigenpairs, basis, declared, fingerprint)
