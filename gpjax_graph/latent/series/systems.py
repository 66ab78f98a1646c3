"""Factorisations of Σⱼ spaceⱼ ⊗ timeⱼ + 1 / weights, on a table of times by columns.

A space is a matrix, the diagonal of one, or one number that all columns share. With
diagonals the columns are eigenvectors, and only the first is reached by a shared term.
"""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gpjax_graph.checks import is_traced
from gpjax_graph.latent.series.processes import Markov, Process, Times
from gpjax_graph.linalg import dense, kalman
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array, Scalar, T


class Parts(NamedTuple):
    spaces: tuple[Array, ...]
    processes: tuple[Process, ...]
    times: Times


class System(abc.ABC):
    logdet: Scalar  # of I + weights · K

    @abc.abstractmethod
    def solve(self, table: Float[Array, "T N p"]) -> Float[Array, "T N p"]: ...

    @abc.abstractmethod
    def inverse_diagonal(self) -> Float[Array, "T N"]: ...

    @abc.abstractmethod
    def slopes(self) -> tuple[Parts, Float[Array, "T N"]]:
        """The gradient of the log-determinant, and the inverse's diagonal."""

    @abc.abstractmethod
    def explained(self, query: Parts) -> Float[Array, "k V"]:
        """The variance that the table explains at the query's times.

        Its spaces run from V vertices to the columns, or are the table's own diagonals.
        """


def distinct(values: Array) -> tuple[Array, Int[Array, " n"]]:
    """Sorted, and the place of each. Traced values cannot be merged, and need not."""
    if not is_traced(values):
        return np.unique(values, return_inverse=True)
    order = jnp.argsort(values)
    return values[order], jnp.argsort(order)


def padded(times: Times) -> Times:
    """With its last time repeated, for steps that will have no weight."""
    return dense.take(times, np.arange(kalman.padded(len(times))))


def lowered(tree: T) -> T:
    """Results go back to NumPy, where the rest of the core compiles nothing."""
    return dense.plain(tree) if dense.on_cpu() else tree


def _stacked(spaces: Sequence[Array], vectors: Sequence[Array]) -> Array:
    """Each (B, V, width) space times each number of its vector, side by side."""
    xp, pairs = dense.namespace(spaces, vectors), zip(spaces, vectors, strict=True)
    parts = [space[:, :, None] * vector[:, None] for space, vector in pairs]
    return xp.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], axis=-1)


class _Group(NamedTuple):
    """A batch of filters, for some of the columns and the terms that reach them."""

    start: int
    stop: int
    shared: bool  # whether shared terms do

    def terms(self, parts: Parts) -> tuple[list[Array], list[Markov]]:
        """Spaces as (B, V, width)."""
        local, spaces, processes = max(parts.spaces, key=np.ndim), [], []
        for space, process in zip(parts.spaces, parts.processes, strict=True):
            assert isinstance(process, Markov)
            if space.ndim == 1:
                spaces.append(space[self.start : self.stop, None, None])
            elif space.ndim == 2:
                spaces.append(space[None])
            elif self.shared:
                ones = np.ones((1, len(local), 1))
                spaces.append(space * (ones if local.ndim == 2 else ones.sum(1)[None]))
            else:
                continue
            processes.append(process)
        return spaces, processes

    def layout(self, parts: Parts) -> kalman.Layout:
        spaces, processes = self.terms(parts)
        pairs = zip(spaces, processes, strict=True)
        blocks = ((d, space.shape[2]) for space, x in pairs for d in x.depths)
        return kalman.Layout(spaces[0].shape[1], tuple(blocks))

    def link(self, parts: Parts) -> Float[Array, "B V D"]:
        spaces, processes = self.terms(parts)
        return _stacked(spaces, [process.link() for process in processes])

    def moves(self, parts: Parts) -> Float[Array, "T bands D"]:
        xp, (spaces, processes) = dense.namespace(parts), self.terms(parts)
        lags = xp.diff(parts.times, append=parts.times[-1:])
        moves = [process.moves(lags) for process in processes]
        most = max(x.shape[1] for x in moves)
        moves = [xp.pad(x, [(0, 0), (0, most - x.shape[1]), (0, 0)]) for x in moves]
        pairs = zip(moves, spaces, strict=True)
        return xp.concatenate([x.repeat(y.shape[2], -1) for x, y in pairs], axis=-1)

    def factorise(
        self, parts: Parts, weights: Array, explained: Array | None = None
    ) -> kalman.Filter:
        layout, link = self.layout(parts), self.link(parts)
        (batch, rows, states), steps = link.shape, len(parts.times)
        require_memory(
            batch * kalman.stored_bytes(steps, rows, states),
            f"A Kalman filter of {batch * states:,} states over {steps:,} times",
            "Use fewer times at once, fewer terms, or a longer lengthscale in a "
            "Periodic kernel.",
        )
        if explained is None:
            explained = np.zeros((batch, states, states))
        moves, weights = self.moves(parts), weights[:, :rows]
        return kalman.factorise(layout, moves, link, weights, explained)


@jax.jit(static_argnums=0)
def _pull_back(group: _Group, parts: Parts, in_link: Array, in_moves: Array) -> Parts:
    back = jax.vjp(lambda parts: (group.link(parts), group.moves(parts)), parts)[1]
    return back((in_link, in_moves.sum(axis=0)))[0]


def _as_table(batches: Sequence[Array]) -> Array:
    """From arrays of (B, T, N, ...) to one with a row per time."""
    parts = [x.swapaxes(0, 1) for x in lowered(list(batches))]
    flat = [x.reshape(len(x), -1, *x.shape[3:]) for x in parts]
    return dense.namespace(flat).concatenate(flat, axis=1)


class Filtered(System):
    """Markov processes: one Kalman filter, or with diagonal spaces one per column."""

    def __init__(self, parts: Parts, weights: Float[Array, "T N"]) -> None:
        self.parts, self.weights, size = parts, weights, weights.shape[1]
        self.groups = [_Group(0, size, True)]
        if {space.ndim for space in parts.spaces} == {0, 1} and size > 1:
            self.groups = [_Group(0, 1, True), _Group(1, size, False)]
        self.filters = [group.factorise(parts, weights) for group in self.groups]
        self.logdet = sum(lowered(x.steps.logdet).sum() for x in self.filters)

    def solve(self, table: Array) -> Array:
        found = []
        for (start, stop, _), chain in zip(self.groups, self.filters, strict=True):
            shape = len(table), -1, chain.layout.rows, table.shape[2]
            found.append(
                chain.solve(table[:, start:stop].reshape(shape).swapaxes(0, 1))
            )
        return _as_table(found)

    def inverse_diagonal(self) -> Array:
        return _as_table([chain.inverse_diagonal() for chain in self.filters])

    def slopes(self) -> tuple[Parts, Array]:
        found, diagonals = [], []
        for group, chain in zip(self.groups, self.filters, strict=True):
            in_link, in_moves, diagonal = chain.slopes()
            found.append(lowered(_pull_back(group, self.parts, in_link, in_moves)))
            diagonals.append(diagonal)
        return jax.tree.map(lambda *x: sum(x[1:], x[0])[...], *found), _as_table(
            diagonals
        )

    def explained(self, query: Parts) -> Array:
        found = []
        for group, chain in zip(self.groups, self.filters, strict=True):
            (own, processes), crosses = group.terms(self.parts), group.terms(query)[0]
            loadings = list(map(_loadings, crosses, own))
            reader = _stacked(loadings, [process.reader() for process in processes])
            chain, steps = self._through(query.times, group, chain)
            found.append(chain.explained(reader, group.link(query), steps=steps))
        return _as_table(found)

    def _through(
        self, at: Times, group: _Group, chain: kalman.Filter
    ) -> tuple[kalman.Filter, Int[Array, " k"]]:
        """A filter with a step at each of these times, and which steps those are.

        It starts at the last checkpoint before them, so a forecast is cheap.
        """
        times, checkpoints = self.parts.times, chain.steps.checkpoints
        stretch, skipped = len(times) // checkpoints.shape[1], 0
        if not is_traced(at, times):
            skipped = int(np.sum(times[stretch::stretch] <= at[0]))
            if not skipped and np.isin(at, times).all():
                return chain, np.searchsorted(times, at)
        kept, xp = slice(skipped * stretch, None), dense.namespace(at, times)
        grid, places = distinct(xp.concatenate([at, times[kept]]))
        steps = -(-len(grid) // stretch) * stretch  # so that forecasts compile alike
        parts = self.parts._replace(times=padded(dense.take(grid, np.arange(steps))))
        weights = dense.totals(self.weights[kept], places[len(at) :], len(parts.times))
        start = lowered(checkpoints)[:, skipped]
        return group.factorise(parts, weights, start), places[: len(at)]


def _loadings(cross: Float[Array, "B V N"], own: Float[Array, "B _ N"]) -> Array:
    """Of other vertices on the filter's; what that leaves, no row can explain."""
    if cross.shape[2] == 1 and own.shape[1] > 1:  # a shared term
        return np.ones(cross.shape)
    xp = dense.namespace(cross, own)
    ridge = 1e-11 * xp.abs(own).max(axis=(1, 2), keepdims=True) + 1e-100
    system = own + dense.constant(ridge) * np.eye(own.shape[1])
    if own.shape[1] == 1:
        return cross / system
    return xp.linalg.solve(system[0], cross[0].T).T[None]
