"""Reads a model's structure, applies the rules, and builds the chosen field."""

from typing import NamedTuple

import gpjax as gpx
import numpy as np
from gpjax.kernels import AbstractKernel

from gpjax_graph import rules
from gpjax_graph.bases.base import span_of
from gpjax_graph.bases.domain import StaticDomain
from gpjax_graph.checks import is_traced, require_x64
from gpjax_graph.kernels import AbstractGraphKernel, GraphKernel
from gpjax_graph.kernels.parameters import frozen_whole_value
from gpjax_graph.latent import dense, eigen
from gpjax_graph.latent.base import Field, Source
from gpjax_graph.latent.gram import BasisGram
from gpjax_graph.latent.precision import precision_field
from gpjax_graph.latent.scaled import Scaled
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array


class Plan(NamedTuple):
    """It never depends on the values of trainable parameters."""

    solver: str
    smoothness: int = 0  # for the precision solver
    even: bool = False  # whether all rows share their noise and scale

    def field(self, kernel: AbstractKernel, x: Array) -> Field:
        source = Source(kernel, x)
        if self.solver == "dense":
            return dense.KernelGram(source, dense.covariance(kernel, x, "gram"))
        if self.solver == "precision":
            return precision_field(source, self.smoothness)
        vertices, domain = kernel.vertices_of(x), kernel.domain
        basis = (
            domain.basis_for(vertices) if self.solver == "resolvent" else domain.eigen()
        )
        parts = {"source": source, "basis": basis, "vertices": vertices}
        parts["coefficients"] = kernel.coefficients(basis)
        field: Field
        if self.solver == "spectral-complement":
            field = eigen.Complement(**parts)
        elif self.solver == "spectral-weights":
            field = eigen.Weights(**parts, even=self.even)
        else:
            field = BasisGram(**parts, span=span_of(kernel.spectral_filter()))
        if kernel.normalise == "mean":
            return field
        return Scaled(source, field, field.scales_at(x))


def choose(prior: gpx.Prior, x: Array, one_noise: bool) -> Plan:
    """The plan for these rows, or an error if none would fit in memory."""
    kernel, rows = prior.kernel, len(x)
    if smoothness := precision_smoothness(prior):
        return Plan("precision", smoothness)
    if not _is_graph_kernel(kernel):
        plan = Plan("dense")
    elif kernel.domain.uses_resolvents(rows):
        plan = Plan("resolvent")
    else:
        size, vertices = kernel.num_vertex, kernel.vertices_of(x)
        pairs = kernel.domain.rank()
        even = one_noise and kernel.normalise == "mean"
        distinct = not is_traced(vertices) and len(np.unique(vertices)) == rows
        plan = Plan(rules.eigen_method(size, pairs, rows, even, distinct), even=even)
    if plan.solver in ("dense", "resolvent", "spectral-gram"):
        obstacle = precision_obstacle(kernel)
        remedy = f"The precision solver would do, but needs {obstacle}. " * bool(
            obstacle
        )
        require_memory(
            (64.0 if plan.solver == "dense" else 40.0) * rows**2,
            f"The Gram matrix of {rows:,} observations",
            remedy + "Or use fewer observations, inducing vertices or num_eigenpairs=.",
        )
    return plan


def _is_graph_kernel(kernel: AbstractKernel) -> bool:
    return isinstance(kernel, AbstractGraphKernel) and isinstance(
        kernel.domain, StaticDomain
    )


def precision_obstacle(kernel: AbstractKernel) -> str | None:
    """What the precision solver needs that this kernel lacks, if anything."""
    line = "kernel = GraphKernel(graph, smoothness=Fixed(2))"
    if type(kernel) is not GraphKernel or not isinstance(kernel.domain, StaticDomain):
        return f"a GraphKernel on a concrete graph, alone: {line}"
    if frozen_whole_value(kernel.smoothness) not in (1, 2, 3):
        return f"a smoothness of 1, 2 or 3, frozen before the prior is built: {line}"
    if kernel.normalise != "mean" or kernel.domain.num_eigenpairs:
        return f"normalise='mean' and no num_eigenpairs: {line}"
    return None


def precision_smoothness(prior: gpx.Prior) -> int | None:
    """The smoothness if the precision solver is to be used."""
    kernel, obstacle = prior.kernel, precision_obstacle(prior.kernel)
    if obstacle and prior.solver == "precision":
        raise ValueError(f"solver='precision' needs {obstacle}")
    if obstacle or prior.solver == "spectral":
        return None
    smoothness, domain = frozen_whole_value(kernel.smoothness) or 0, kernel.domain
    if prior.solver == "auto" and not (
        domain.basis == "auto" and rules.uses_precision(domain.laplacian, smoothness)
    ):
        return None
    require_x64("The precision solver")
    return smoothness
