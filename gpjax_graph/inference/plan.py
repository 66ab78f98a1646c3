"""Reads a model's structure, applies the rules, and builds the chosen field."""

from typing import Literal, NamedTuple, get_args

import gpjax as gpx
import numpy as np
from gpjax.kernels import AbstractKernel

from gpjax_graph import rules
from gpjax_graph.bases.base import span_of
from gpjax_graph.checks import is_traced, require_x64, same_numbers
from gpjax_graph.inference import separable
from gpjax_graph.inference.terms import Terms, is_graph_kernel, parts_of, split
from gpjax_graph.kernels import GraphKernel, LearnedKernel
from gpjax_graph.kernels.parameters import frozen_whole_value, scalar
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.latent import dense, eigen, iterative, precision
from gpjax_graph.latent.base import Field, Source
from gpjax_graph.latent.gram import BasisGram, GramField
from gpjax_graph.latent.linear import Linear
from gpjax_graph.latent.scaled import Scaled, ScaledGram
from gpjax_graph.latent.series.field import Series, series_field
from gpjax_graph.latent.white import White, first_equal
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array

Solver = Literal["auto", "spectral", "precision", "iterative"]
SOLVERS, SPARSE = get_args(Solver), ("precision", "iterative")


class Plan(NamedTuple):
    """It never depends on the values of trainable parameters."""

    solver: str
    terms: Terms
    smoothness: int = 0  # for the precision and iterative solvers
    even: bool = False  # whether all rows share their noise and scale
    brief: bool = False  # whether too few fields follow to repay stored Gram blocks
    columns: tuple[int, int] = (0, 1)  # of the vertex and the time, in a series
    blocks: int = 1  # of simulated data sets, in the iterative solver's gradient
    rough: bool = False  # whether its solves need only be good enough for a fit

    @property
    def is_estimated(self) -> bool:
        return self.solver == "iterative"

    @property
    def site_tolerance(self) -> float:
        """Of a change in any row's marginal, in its standard deviations."""
        return 3e-3 if self.is_estimated else 1e-5

    @property
    def hosted(self) -> bool:
        """Whether its factor runs on NumPy alone, as a host callback must."""
        return self.solver not in (*separable.SOLVERS, "iterative")

    def longest_lengthscale(self, laplacian: Laplacian) -> float:
        solver = iterative if self.is_estimated else precision
        return (
            solver.longest_lengthscale(laplacian, self.smoothness)
            if self.smoothness
            else np.inf
        )

    def field(
        self, kernel: AbstractKernel, x: Array, near: Field | None = None
    ) -> Field:
        """``near`` is a field on the same rows, whose unchanged parts are reused."""
        parts, source, known = parts_of(kernel), Source(kernel, x), _parts_within(near)
        core = [Source(parts[k], x) for k in self.terms.core]
        if self.solver in separable.SOLVERS:
            field = self._series(source, known)
        elif self.solver != "dense":
            field = self._graph_field(core[0])
        else:
            terms = tuple(self._gram_term(term, len(parts) > 1, known) for term in core)
            field = terms[0] if len(terms) == 1 else dense.GramSum(source, terms)
        for k, columns in self.terms.white:
            same = [
                f.groups for f in known if type(f) is White and f.columns == columns
            ]
            groups = same[0] if same else first_equal(*[x[:, list(columns)]] * 2)
            field = White(source, field, columns, k, groups, scalar(parts[k].variance))
        if self.terms.linear:
            field = Linear(
                source, field, self.terms.columns, x, self.terms.variances(kernel)
            )
        return field

    def _series(self, source: Source, known: list[Field]) -> Field:
        core = Source(separable.core_kernel(source.kernel, self.terms), source.x)
        basis = separable.basis_of(core.kernel) if self.solver == "kronecker" else None
        near = next((field for field in known if type(field) is Series), None)
        return series_field(core, self.columns, basis, near)

    def _graph_field(self, source: Source) -> Field:
        field: Field
        if self.solver == "precision":
            field = precision.precision_field(source, self.smoothness)
        elif self.solver == "iterative":
            options = self.smoothness, self.blocks, self.rough
            field = iterative.iterative_field(source, *options)
        else:
            field = self._basis_gram(source, self.solver == "resolvent")
            c, vertices = field.coefficients, field.vertices
            if self.solver == "spectral-complement":
                field = eigen.Complement(
                    source, source.kernel.domain.eigen(), c, vertices
                )
            elif self.solver == "spectral-weights":
                basis = source.kernel.domain.eigen()
                field = eigen.Weights(source, basis, c, vertices, self.even)
        if source.kernel.normalise == "mean":
            return field
        return Scaled(source, field, field.scales_at(source.x))

    def _basis_gram(self, source: Source, resolvents: bool) -> BasisGram:
        kernel, vertices = source.kernel, source.kernel.vertices_of(source.x)
        basis = (
            kernel.domain.basis_for(vertices) if resolvents else kernel.domain.eigen()
        )
        dear = self.brief and not isinstance(kernel, LearnedKernel)
        span = None if dear else span_of(kernel.spectral_filter())
        return BasisGram(source, basis, kernel.coefficients(basis), vertices, span)

    def _gram_term(self, source: Source, part: bool, known: list[Field]) -> GramField:
        for field in known:
            if isinstance(field, GramField) and same_numbers(
                field.source.kernel, source.kernel
            ):
                return field
        if not is_graph_kernel(kernel := source.kernel):
            matrix = dense.covariance(kernel, source.x, "gram", part)
            return dense.KernelGram(source, matrix, part)
        gram = self._basis_gram(source, kernel.domain.uses_resolvents(len(source.x)))
        if kernel.normalise == "mean":
            return gram
        return ScaledGram(source, gram, gram.scales_at(source.x))


def _parts_within(field: Field | None) -> list[Field]:
    inner = getattr(field, "terms", [getattr(field, "inner", None)])
    return (
        [] if field is None else [field, *(x for f in inner for x in _parts_within(f))]
    )


def choose(prior: gpx.Prior, x: Array, one_noise: bool, signals: int = 1) -> Plan:
    """The plan for these rows, or an error if none would fit in memory."""
    rows, terms = len(x), split(prior.kernel, x.shape)
    core = [parts_of(prior.kernel)[k] for k in terms.core]
    if sparse := sparse_solver(prior, core):
        return Plan(sparse[0], terms, sparse[1], blocks=-(-signals // 2))
    remedy = ""
    if series := separable.recognise(prior.kernel, terms, x.shape[1]):
        solver, remedy = separable.series_solver(series, x, one_noise)
        if solver:
            return Plan(solver, series.terms, columns=series.columns)
    elif obstacle := sparse_obstacle(core):
        remedy = f"A sparse solver would do, but needs {obstacle}. "
    if len(core) > 1 or not is_graph_kernel(kernel := core[0]):
        plan = Plan("dense", terms)
    elif kernel.domain.uses_resolvents(rows):
        plan = Plan("resolvent", terms)
    else:
        vertices = kernel.vertices_of(x)
        distinct = not is_traced(vertices) and len(np.unique(vertices)) == rows
        even = (
            one_noise and kernel.normalise == "mean" and (distinct or not terms.white)
        )
        sizes = kernel.num_vertex, kernel.domain.rank(), rows
        plan = Plan(rules.eigen_method(*sizes, even, distinct), terms, even=even)
    if plan.solver in ("dense", "resolvent", "spectral-gram"):
        require_memory(
            (40.0 + 24 * len(core) * (plan.solver == "dense")) * rows**2,
            f"The Gram matrix of {rows:,} observations",
            remedy + "Or use fewer observations, inducing vertices or num_eigenpairs=.",
        )
    return plan


def sparse_obstacle(core: list[AbstractKernel]) -> str | None:
    """What the precision and iterative solvers need that these terms lack."""
    line, kernel = "kernel = GraphKernel(graph, smoothness=Fixed(2))", core[0]
    if len(core) > 1 or type(kernel) is not GraphKernel or not is_graph_kernel(kernel):
        return (
            "a GraphKernel on a concrete graph, plus only Linear and Constant kernels "
            f"and White ones that read the vertex: {line}"
        )
    if frozen_whole_value(kernel.smoothness) not in (1, 2, 3):
        return f"a smoothness of 1, 2 or 3, frozen before the prior is built: {line}"
    if getattr(kernel.domain, "num_eigenpairs", None):
        return f"no num_eigenpairs: {line}"
    return None


def check_forced(solver: str, core: list[AbstractKernel]) -> None:
    if solver in SPARSE and (obstacle := sparse_obstacle(core)):
        raise ValueError(f"solver={solver!r} needs {obstacle}")
    if solver == "iterative" and not core[0].domain.laplacian.is_attractive:
        raise ValueError(
            "solver='iterative' needs a Laplacian with no positive entry off its "
            "diagonal. Use solver='precision'."
        )


def sparse_solver(
    prior: gpx.Prior, core: list[AbstractKernel]
) -> tuple[str, int] | None:
    """Its name and the smoothness, if one of ``SPARSE`` is to be used."""
    check_forced(solver := prior.solver, core)
    if solver == "spectral" or sparse_obstacle(core):
        return None
    smoothness, domain = frozen_whole_value(core[0].smoothness) or 0, core[0].domain
    if solver == "auto":
        if domain.basis != "auto":
            return None
        if rules.uses_iterative(domain.laplacian, smoothness, core[0].normalise):
            solver = "iterative"
        elif rules.uses_precision(domain.laplacian, smoothness):
            solver = "precision"
        else:
            return None
    require_x64(f"The {solver} solver")
    return solver, smoothness
