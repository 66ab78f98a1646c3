"""Recognises graph × time, and says what keeps a model from its fast solvers."""

from typing import NamedTuple

import jax
import numpy as np
from gpjax.kernels import AbstractKernel, Periodic, SumKernel, White

from gpjax_graph import rules
from gpjax_graph.bases import spectrum
from gpjax_graph.bases.domain import StaticDomain
from gpjax_graph.bases.eigen import EigenBasis, levelled_basis
from gpjax_graph.checks import is_traced
from gpjax_graph.inference.terms import Terms, is_graph_kernel, parts_of
from gpjax_graph.kernels.base import graph_kernels_in
from gpjax_graph.kernels.parameters import concrete_value
from gpjax_graph.latent.linear import columns_of
from gpjax_graph.latent.series.processes import DEPTHS, MARKOV, harmonics_for
from gpjax_graph.latent.series.terms import Term, columns_read, separate
from gpjax_graph.linalg import kalman
from gpjax_graph.resources import memory_budget, require_memory
from gpjax_graph.typing import Array

SOLVERS = "kalman", "kronecker"
_USUAL_HARMONICS = 8  # a plan cannot depend on the lengthscale that sets the number


class Separable(NamedTuple):
    terms: Terms  # whose core has these factors
    factors: list[Term]
    columns: tuple[int, int]  # of the vertex and the time

    def unmarkov(self) -> list[str]:
        kinds = (type(term.time) for term in self.factors if term.time is not None)
        return [kind.__name__ for kind in kinds if kind not in MARKOV]

    def has_traced_season(self) -> bool:
        seasons = (x for _, x in self.factors if x and type(x) is Periodic)
        return any(concrete_value(x.lengthscale) is None for x in seasons)

    def states(self, vertices: int) -> int:
        return sum(
            _depth(time) * (1 if space.is_shared else vertices)
            for space, time in self.factors
        )

    def untable(self, complete: bool, one_noise: bool) -> str:
        """What the solver for complete tables needs that this lacks, if anything."""
        kernels = [k for term in self.factors for _, k in term.space.graphs]
        domains = [k.domain for k in kernels if isinstance(k.domain, StaticDomain)]
        laplacian = domains[0].laplacian
        lacks = {
            "one reading of every vertex at every time": not complete,
            "one Gaussian noise for all rows": not one_noise,
            "normalise='mean'": any(k.normalise != "mean" for k in kernels),
            "all eigenpairs of one Laplacian": not spectrum.can_decompose(laplacian)
            or any(x.num_eigenpairs or x.laplacian != laplacian for x in domains),
            "the unnormalised Laplacian, beside a term that all vertices share": any(
                term.space.constant for term in self.factors
            )
            and not laplacian.ignores_constants,
            "a single term": bool(self.unmarkov()) and len(self.factors) > 1,
        }
        return " and ".join(need for need, lacking in lacks.items() if lacking)


def _depth(kernel: AbstractKernel | None) -> int:
    if type(kernel) is not Periodic:
        return DEPTHS.get(type(kernel), 1)
    return 1 + 2 * (harmonics_for(kernel) if is_traced(kernel) else _USUAL_HARMONICS)


def core_kernel(kernel: AbstractKernel, terms: Terms) -> AbstractKernel:
    parts = parts_of(kernel)
    return SumKernel([parts[k] for k in terms.core])


def basis_of(kernel: AbstractKernel) -> EigenBasis:
    domain = graph_kernels_in(kernel)[0].domain
    assert isinstance(domain, StaticDomain)
    return domain.laplacian.derived(levelled_basis)


def recognise(kernel: AbstractKernel, terms: Terms, width: int) -> Separable | None:
    graphs, parts = graph_kernels_in(kernel), parts_of(kernel)
    if width < 2 or not graphs or not all(map(is_graph_kernel, graphs)):
        return None
    vertex = {columns_of(graph, width) for graph in graphs}
    if len(vertex) > 1 or len({graph.num_vertex for graph in graphs}) > 1:
        return None
    whites = [
        (k, columns_of(parts[k], width)) for k in terms.core if type(parts[k]) is White
    ]
    # An effect per cell, or one finer still, is only more noise.
    fine = sorted((x for x in whites if len(x[1]) > 1), key=lambda x: len(x[1]))
    if fine:
        core = tuple(k for k in terms.core if k not in dict(fine))
        terms = terms._replace(core=core, white=tuple(fine))
    (column, *others), rest = vertex.pop(), core_kernel(kernel, terms)
    if others or not (factors := separate(rest, column, width)):
        return None
    times = [columns_read(x.time, width) for x in factors if x.time is not None]
    if len(time := set().union(*times)) != 1:
        return None
    nested = [{column, *time}, *(set(columns) for _, columns in fine)]
    if not all(map(set.issubset, nested, nested[1:])):
        return None
    return Separable(terms, factors, (column, int(time.pop())))


def series_solver(
    model: Separable, x: Array, one_noise: bool
) -> tuple[str | None, str]:
    """The solver, or else None and the nearest model that would have one."""
    rows, graph = len(x), graph_kernels_in(model.factors)[0]
    vertices, times, complete = graph.num_vertex, rows, False
    if not is_traced(x):
        pairs = (np.unique(x[:, k], return_inverse=True) for k in model.columns)
        (listed, column), (when, row) = pairs
        vertices, times = len(listed), len(when)
        complete = (
            rows == graph.num_vertex * times == len(np.unique(row * rows + column))
        )
    if not jax.config.jax_enable_x64:
        return None, "The solvers for graph × time would do, but need 64-bit mode. "
    if rows <= rules.MOST_FOR_DENSE_SEASONS and model.has_traced_season():
        return None, ""
    if not (lacking := model.untable(complete, one_noise)):
        work = f"A kernel that is not Markov, at {times:,} times,"
        remedy = "Use Matern12, Matern32, Matern52 or Periodic in time."
        require_memory(48.0 * times**2 * bool(model.unmarkov()), work, remedy)
        return "kronecker", ""
    table = f"The solver for complete tables would do, but needs {lacking}. "
    if names := model.unmarkov():
        return None, (
            "The Kalman filter would do, but needs Matern12, Matern32, Matern52 or "
            f"Periodic in place of {names[0]}. {table}"
        )
    states = model.states(vertices)
    size = kalman.stored_bytes(times, vertices, states)
    if not rules.uses_kalman(rows, times, vertices, states, size):
        return None, table
    if size > memory_budget():
        most = max(
            count
            for count in range(vertices)
            if kalman.stored_bytes(times, count, model.states(count)) <= memory_budget()
        )
        table += f"Or keep at most {most:,} vertices, or use fewer times or terms."
    work = f"A Kalman filter of {states:,} states, for {vertices:,} vertices at "
    work += f"{times:,} times,"
    require_memory(size, work, table)
    return "kalman", ""
