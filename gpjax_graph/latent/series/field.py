"""The graph × time field: rows are cells of a table of times by vertices.

The table has a column for each observed vertex. If it is complete, and its noise even,
it is turned so that the columns are eigenvectors, which are independent.
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.bases.eigen import EigenBasis
from gpjax_graph.checks import is_traced, refuse_if, same_numbers
from gpjax_graph.kernels.base import graph_kernels_in
from gpjax_graph.latent.base import (
    Factor,
    Field,
    Solution,
    Source,
    chunk_for,
    noise_slopes,
)
from gpjax_graph.latent.dense import covariance
from gpjax_graph.latent.series import processes
from gpjax_graph.latent.series.draws import term_draws
from gpjax_graph.latent.series.kronecker import Kronecker
from gpjax_graph.latent.series.processes import Gram, Process, Times
from gpjax_graph.latent.series.systems import Filtered, Parts, distinct, padded
from gpjax_graph.latent.series.terms import Term, Vertices, separate
from gpjax_graph.linalg import dense
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array, Draws, Given, Key


def _across(space: Array, table: Float[Array, "T N p"]) -> Array:
    return _mixed(space, table) if space.ndim == 2 else space[..., None] * table


def _along(function: Callable[..., Array], *arguments: object, table: Array) -> Array:
    """A process's method, on every column."""
    flat = function(*arguments, table.reshape(len(table), -1))
    return flat.reshape(len(flat), *table.shape[1:])


class Series(Field):
    columns: tuple[int, int] = eqx.field(static=True)  # of the vertex and the time
    basis: EigenBasis | None = eqx.field(static=True)
    vertices: Int[Array, " N"]
    cells: Int[Array, " n"]
    parts: Parts

    @dense.lazy
    def summands(self) -> list[Term]:
        return _terms(self.source, self.columns[0])

    def table(self, values: Float[Array, "n ..."]) -> Float[Array, "T N ..."]:
        """Totals by cell."""
        shape = len(self.parts.times), len(self.vertices)
        totals = dense.totals(values, self.cells, shape[0] * shape[1])
        return totals.reshape(*shape, *values.shape[1:])

    def rows(self, table: Float[Array, "T N ..."]) -> Float[Array, "n ..."]:
        return _at(table, self.cells)

    def turned(self, table: Float[Array, "T N p"]) -> Float[Array, "T N p"]:
        return _mixed(self.basis.rows().T, table) if self.basis else table

    def unturned(self, table: Array, vertices: Vertices | None = None) -> Array:
        return _mixed(self.basis.rows(vertices), table) if self.basis else table

    def unturned_variances(
        self, table: Array, vertices: Vertices | None = None
    ) -> Array:
        return (
            dense.product(table, self.basis.rows(vertices).T ** 2)
            if self.basis
            else table
        )

    def _ones(self) -> Float[Array, "#N 1"]:
        """A shared term's weight on each column."""
        size = len(self.vertices)
        return size**0.5 * np.eye(size, 1) if self.basis else np.ones((1, 1))

    def facing(self, space: Array, table: Array) -> Array:
        """What the term with this space sees of a turned table."""
        return table if space.ndim else (self._ones() * table).sum(1, keepdims=True)

    def _spread(self, space: Array, table: Array) -> Array:
        return _across(space if space.ndim else space * self._ones()[:, 0], table)

    def apply(self, query: Parts, table: Array) -> Float[Array, "k V p"]:
        """The covariance of the query with the cells times a table, all turned."""
        ends = query.times, self.parts.times
        return sum(
            self._spread(space, _along(x.apply, *ends, table=self.facing(space, table)))
            for space, x in zip(query.spaces, query.processes, strict=True)
        )

    def slopes(self, left: Array, right: Array) -> Parts:
        """The gradient of the sum of left · apply(right)."""
        spaces, found, times = [], [], self.parts.times
        for space, process in zip(*self.parts[:2], strict=True):
            ours, theirs = (self.facing(space, x) for x in (left, right))
            moved = _along(process.apply, times, times, table=theirs)
            sides = [x.swapaxes(0, 1).reshape(x.shape[1], -1) for x in (ours, moved)]
            spaces.append(
                dense.product(sides[0], sides[1].T)
                if space.ndim == 2
                else dense.dots(*sides).reshape(space.shape)
            )
            flat = (x.reshape(len(x), -1) for x in (_across(space, ours), theirs))
            found.append(process.slopes(times, *flat))

        def form(times: Times) -> Array:
            field = dataclasses.replace(self, parts=self.parts._replace(times=times))
            return (left * field.apply(field.parts, right)).sum()

        # Only times that are JAX's can have come from parameters.
        in_times = jax.grad(form)(times) if isinstance(times, jax.Array) else 0 * times
        return Parts(tuple(spaces), tuple(found), in_times)

    def factor(self, noise: Array) -> Factor:
        return SeriesFactor(self, noise)

    def multiply(self, vectors: Array) -> Array:
        table = self.apply(self.parts, self.turned(self.table(vectors)))
        return self.rows(self.unturned(table))

    def change(self, step: Given[Self], solution: Solution) -> Array:
        times, total = self.parts.times, np.zeros(solution.state.shape)
        for space, process, wider, later in zip(
            *self.parts[:2], *step.parts[:2], strict=True
        ):
            table = self.facing(space, solution.state)
            if wider.any():
                moved = _along(process.apply, times, times, table=table)
                total = total + self._spread(wider, moved)
            if any(x.any() for x in jax.tree.leaves(later)):
                moved = _along(process.change, later, times, table=table)
                total = total + self._spread(space, moved)
        return self.rows(self.unturned(total))

    def places(self, x: Array) -> tuple[Vertices, Times, Int[Array, " k"]]:
        """The vertices and times of these rows, and each row's cell in their table."""
        listed, when = _read(self.source, x, self.columns)
        (vertices, column), (times, row) = distinct(listed), distinct(when)
        return vertices, times, row * len(vertices) + column

    def towards(self, at: Times, times: Times) -> tuple[Process, ...]:
        """The processes, ready for covariances between these times."""
        pairs = zip(self.summands, self.parts.processes, strict=True)
        width = self.source.x.shape[1]
        return tuple(
            processes.gram(term.time, at, times, width) if type(x) is Gram else x
            for term, x in pairs
        )

    def query(self, vertices: Vertices, times: Times) -> Parts:
        spaces = self.parts.spaces
        if not self.basis:
            spaces = tuple(
                x.space.matrix(vertices, self.vertices) for x in self.summands
            )
        return Parts(spaces, self.towards(times, self.parts.times), times)

    def between(self, x: Array, y: Array) -> Float[Array, "k m"]:
        (rows, at), (columns, times) = (
            map(distinct, _read(self.source, z, self.columns)) for z in (x, y)
        )
        total = np.zeros(())
        for term, process in zip(
            self.summands, self.towards(at[0], times[0]), strict=True
        ):
            space = term.space.matrix(rows[0], columns[0])
            space = _picked(space, rows[1], columns[1]) if space.ndim else space
            time = _picked(process.between(at[0], times[0]), at[1], times[1])
            total = total + space * time
        return total

    def variances(self, vertices: Vertices, times: Times) -> Float[Array, "k V"]:
        total = np.zeros(())
        for (space, kernel), process in zip(
            self.summands, self.parts.processes, strict=True
        ):
            if isinstance(process, processes.Markov):
                own = (process.link() * process.reader()).sum() + np.zeros(len(times))
            else:
                rows = processes.as_rows(times, self.source.x.shape[1])
                own = covariance(kernel, rows, "diagonal", True)
            total = total + own[:, None] * space.variances(vertices)
        return total

    def draws(self, key: Key, count: int) -> Draws:
        size = graph_kernels_in(self.source.kernel)[0].num_vertex
        keys, width = jax.random.split(key, len(self.summands)), self.source.x.shape[1]
        terms = zip(self.summands, self.parts.processes, keys, strict=True)
        parts = [term_draws(*term, count, size, width) for term in terms]

        def draws(x: Array) -> Array:
            vertices, times, cells = self.places(x)
            return _at(sum(part(vertices, times) for part in parts), cells)

        return draws


def _mixed(matrix: Float[Array, "V N"], table: Float[Array, "T N p"]) -> Array:
    flat = dense.product(table.swapaxes(1, 2).reshape(-1, table.shape[1]), matrix.T)
    return flat.reshape(len(table), -1, len(matrix)).swapaxes(1, 2)


def _picked(matrix: Array, rows: Array, columns: Array) -> Array:
    return dense.take(dense.take(matrix.T, columns).T, rows)


def _at(table: Array, cells: Array) -> Array:
    return dense.take(table.reshape(-1, *table.shape[2:]), cells)


def _terms(source: Source, vertex: int) -> list[Term]:
    terms = separate(source.kernel, vertex, source.x.shape[1])
    assert terms is not None
    return terms


def _read(source: Source, x: Array, columns: tuple[int, int]) -> tuple[Vertices, Times]:
    if x.shape[1] != source.x.shape[1]:
        raise ValueError(
            f"These rows have {x.shape[1]} columns, but the training inputs had "
            f"{source.x.shape[1]}, with the vertex in column {columns[0]} and the time "
            f"in column {columns[1]}."
        )
    times = 1.0 * x[:, columns[1]]
    times = refuse_if(times, ~(abs(times) < np.inf), "A time is NaN or infinite.")
    return graph_kernels_in(source.kernel)[0].vertices_of(x), times


def series_field(
    source: Source,
    columns: tuple[int, int],
    basis: EigenBasis | None,
    near: Series | None = None,
) -> Series:
    terms, x = _terms(source, columns[0]), source.x
    markov = [t.time is None or type(t.time) in processes.MARKOV for t in terms]
    if near:
        vertices, cells, times = near.vertices, near.cells, near.parts.times
    else:
        listed, when = _read(source, x, columns)
        (vertices, column), (times, row) = distinct(listed), distinct(when)
        if is_traced(x):
            vertices = np.arange(graph_kernels_in(source.kernel)[0].num_vertex)
            column = listed
        cells, times = (
            row * len(vertices) + column,
            padded(times) if all(markov) else times,
        )
    likes = near.parts.processes if near else [None] * len(terms)
    found = [
        processes.markov(term.time, like)
        if fast
        else processes.gram(term.time, times, times, x.shape[1])
        for term, like, fast in zip(terms, likes, markov, strict=True)
    ]
    spaces = []
    for k, (space, _) in enumerate(terms):
        if near and same_numbers(space, near.summands[k].space):
            spaces.append(near.parts.spaces[k])
        else:
            spaces.append(space.spectrum(basis) if basis else space.matrix(vertices))
    parts = Parts(tuple(spaces), tuple(found), times)
    return Series(source, columns, basis, vertices, cells, parts)


class SeriesFactor(Factor):
    """Rows in one cell act through their weighted mean. Solutions keep α's table."""

    chunk = 2**62  # each part would cost a pass over the series

    def __init__(self, field: Series, noise: Float[Array, " n"]) -> None:
        self.field, self.weights = field, 1 / noise
        totals = field.table(self.weights)
        self.share = self.weights / field.rows(totals)
        kind = Kronecker if type(field.parts.processes[0]) is Gram else Filtered
        self.system = kind(field.parts, totals)
        self.logdet = self.system.logdet + dense.namespace(noise).log(noise).sum()

    def solve(self, residual: Array) -> Solution:
        field, share = self.field, self.share[:, None]
        means = field.table(share * residual)
        table = self.system.solve(field.turned(means))
        apart = self.weights[:, None] * (residual - field.rows(means))
        return Solution(
            residual, apart + share * field.rows(field.unturned(table)), table
        )

    def _by_row(self, diagonal: Float[Array, "T N"]) -> Float[Array, " n"]:
        cells = self.field.rows(self.field.unturned_variances(diagonal))
        return self.weights * (1 - self.share) + self.share**2 * cells

    @dense.lazy
    def _inverse_diagonal(self) -> Float[Array, " n"]:
        return self._by_row(self.system.inverse_diagonal())

    def inverse_diagonal(self) -> Float[Array, " n"]:
        return self._inverse_diagonal

    def _table_for(self, x: Array, width: int) -> tuple[Vertices, Parts, Array]:
        vertices, times, cells = self.field.places(x)
        columns = max(len(vertices), len(self.field.vertices))
        require_memory(
            48.0 * columns * (len(times) * width + 3 * len(self.field.vertices)),
            f"A table of {len(times):,} times by {columns:,} vertices",
            "Predict fewer times or vertices at once.",
        )
        return vertices, self.field.query(vertices, times), cells

    def _mean(self, vertices: Vertices, query: Parts, solution: Solution) -> Array:
        return self.field.unturned(self.field.apply(query, solution.state), vertices)

    def mean(self, x: Array, solution: Solution) -> Array:
        vertices, query, cells = self._table_for(x, solution.alpha.shape[1])
        return _at(self._mean(vertices, query, solution), cells)

    def moments(self, x: Array, solution: Solution, joint: bool) -> tuple[Array, Array]:
        field = self.field
        vertices, query, cells = self._table_for(x, solution.alpha.shape[1])
        mean = _at(self._mean(vertices, query, solution), cells)
        if not joint:
            explained = field.unturned_variances(self.system.explained(query), vertices)
            return mean, _at(field.variances(vertices, query.times) - explained, cells)

        def explained_with(part: Array) -> Array:
            solved = self.solve(field.between(field.source.x, part))
            return _at(self._mean(vertices, query, solved), cells).T

        size = max(solution.state[..., 0].size, len(vertices) * len(query.times))
        explained = dense.in_chunks(explained_with, x, chunk_for(size), solution)
        return mean, field.between(x, x) - (explained + explained.T) / 2

    def slopes(
        self, left: Solution, right: Solution, copies: int
    ) -> tuple[Field, Array]:
        field, (in_logdet, diagonal) = self.field, self.system.slopes()
        parts = jax.tree.map(
            lambda fit, logdet: ((fit - copies * logdet) / 2)[...],
            field.slopes(left.state, right.state),
            in_logdet,
        )
        in_noise = noise_slopes(left, right, copies * self._by_row(diagonal))
        return dataclasses.replace(field, parts=parts), in_noise
