"""Factorises a block semiseparable matrix plus a diagonal, by a Kalman filter.

There are T steps of N rows. Between steps t ≥ s the block is H A(t, s) linkᵀ, where A
moves a state of D numbers and H reads it. The diagonal is 1 / weights, and a weight of
zero drops its row. The filter carries the covariance C that past rows explain, as
celerite does (Foreman-Mackey et al., 2017), so it needs no process noise. Its adjoint
is the smoother of Bierman (1973), which never inverts a state's covariance.

Everything has a leading axis of B independent matrices, which share A and the weights.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree

from gpjax_graph.linalg import dense
from gpjax_graph.record import Record
from gpjax_graph.typing import Array, Host, T

_STRETCH = 32  # steps between stored copies of C


class Layout(NamedTuple):
    """The state is a list of blocks, each ``depth`` runs of ``width`` numbers.

    H adds up the first run of every block; a run of one number goes to all N rows.
    Band b of A takes each run from the b-th after it, cyclically within its block.
    """

    rows: int
    blocks: tuple[tuple[int, int], ...]

    def _runs(self) -> list[Int[Host, "depth width"]]:
        ends = np.cumsum([depth * width for depth, width in self.blocks])
        parts = np.split(np.arange(ends[-1]), ends[:-1])
        return list(map(np.reshape, parts, self.blocks))

    def shifted(self, x: Array, band: int, axis: int = 0) -> Array:
        if not band:
            return x
        order = [np.roll(block, -band, axis=0).ravel() for block in self._runs()]
        return jnp.take(x, np.concatenate(order), axis, mode="clip")

    def move(self, bands: Float[Array, "bands D"], x: Array, axis: int = 0) -> Array:
        """A x, or along the last axis x Aᵀ."""
        sides = jnp.expand_dims(bands, 2 - axis)
        return sum(side * self.shifted(x, b, axis) for b, side in enumerate(sides))

    def move_back(self, bands: Array, x: Array, axis: int = 0) -> Array:
        sides = jnp.expand_dims(bands, 2 - axis)
        return sum(self.shifted(side * x, -b, axis) for b, side in enumerate(sides))

    def _alike(self) -> list[tuple[int, int, int]]:
        """Count, depth and width: equal neighbours are traced and compiled as one."""
        return [(len(list(same)), *x) for x, same in itertools.groupby(self.blocks)]

    def read(self, x: Float[Array, "D k"]) -> Float[Array, "N k"]:
        total, start = jnp.zeros((self.rows, x.shape[1])), 0
        for shape in self._alike():
            part = x[start : (start := start + math.prod(shape))]
            total += part.reshape(*shape, -1)[:, 0].sum(axis=0)
        return total

    def spread(self, x: Array, axis: int = 0) -> Array:
        """Hᵀ x, or along the last axis x H."""
        parts, total = [], x.sum(axis, keepdims=True)
        for count, depth, width in self._alike():
            ends = [(0, (depth - 1) * width * (k == axis)) for k in range(2)]
            block = jnp.pad(x if width > 1 else total, ends)
            parts.append(jnp.tile(block, (1, count) if axis else (count, 1)))
        return jnp.concatenate(parts, axis)


def padded(steps: int) -> int:
    """A length that splits into stretches, and that similar series compile once for."""
    unit = 2 ** max(steps.bit_length() - 4, 0)
    return -(-steps // unit) * unit


def stored_bytes(steps: int, rows: int, states: int) -> float:
    stretch = math.gcd(steps := padded(steps), _STRETCH)
    copies = 2 * steps / stretch + stretch + 8
    return 8.0 * (1.2 * steps * rows * (rows + states) + copies * states**2)


def _dot(a: Array, b: Array) -> Array:
    if 1 in a.shape:  # XLA is slow at a batch of tiny products
        return (a[:, :, None] * b).sum(axis=1)
    return jnp.matmul(a, b, precision="highest")


def _inverse_root(matrix: Float[Array, "N N"]) -> Float[Array, "N N"]:
    if len(matrix) == 1:
        return jax.lax.rsqrt(matrix)
    return dense.whiten(jnp.linalg.cholesky(matrix), jnp.eye(len(matrix)))


def _in_stretches(tree: T) -> T:
    return jax.tree.map(
        lambda x: x.reshape(-1, math.gcd(len(x), _STRETCH), *x.shape[1:]), tree
    )


def _flat(tree: T) -> T:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


class _Visit(NamedTuple):
    """One step, just after its rows. Λ is minus the log-determinant's slope in C."""

    explained: Float[Array, "D D"]  # C
    adjoint: Float[Array, "D D"]  # Λ
    halfway: Float[Array, "D D"]  # the next step's Λ, times A
    in_link: Float[Array, "N D"]
    inverse_diagonal: Float[Array, " N"]


def _batched(method: Callable[..., T]) -> Callable[..., T]:
    """Compiled, from a method that is written for one matrix and one array of each."""

    @functools.wraps(method)
    def mapped(self: "Filter", *own: Array, **shared: PyTree) -> T:
        def one(steps: Steps, *own: Array) -> T:
            return method(Filter(self.layout, self.moves, steps), *own, **shared)

        return _over_batch(one, self.steps, *own)

    return jax.jit(mapped)


def _over_batch(function: Callable[..., T], *trees: PyTree) -> T:
    if len(jax.tree.leaves(trees)[0]) > 1:
        return jax.vmap(function)(*trees)
    found = function(*jax.tree.map(lambda x: x[0], trees))
    return jax.tree.map(lambda x: x[None], found)


class Steps(NamedTuple):
    roots: Float[Array, "*B T N N"]  # each whitens its step's innovation
    gains: Float[Array, "*B T N D"]  # from the whitened innovation to the state
    checkpoints: Float[Array, "*B stretches D D"]  # C before each stretch
    logdet: Float[Array, "*B"]  # of I + weights · matrix


@functools.partial(jax.jit, static_argnums=0)
def factorise(
    layout: Layout,
    moves: Float[Array, "T bands D"],
    link: Float[Array, "B N D"],
    weights: Float[Array, "T N"],
    explained: Float[Array, "B D D"],
) -> "Filter":
    """``moves`` lead from each step to the next, and C starts as ``explained``."""

    def one(link: Array, explained: Array) -> Steps:
        def step(c: Array, given: tuple[Array, Array]) -> tuple[Array, PyTree]:
            bands, scale = given
            cross = link - layout.read(c)
            own = scale[:, None] * layout.read(cross.T) * scale
            root = _inverse_root(jnp.eye(layout.rows) + own)
            gain = _dot(root * scale, cross)
            c = layout.move(bands, layout.move(bands, c + _dot(gain.T, gain)), 1)
            return c, (root * scale, gain, jnp.log(root.diagonal()).sum())

        def stretch(c: Array, given: tuple[Array, Array]) -> tuple[Array, PyTree]:
            after, found = jax.lax.scan(step, c, given)
            return after, (c, found)

        given = _in_stretches((moves, dense.root_of(weights)))
        checkpoints, found = jax.lax.scan(stretch, explained, given)[1]
        roots, gains, logs = _flat(found)
        return Steps(roots, gains, checkpoints, -2 * logs.sum())

    return Filter(layout, moves, _over_batch(one, link, explained))


class Filter(Record):
    layout: Layout = eqx.field(static=True)
    moves: Float[Array, "T bands D"]
    steps: Steps

    @_batched
    def solve(self, rhs: Float[Array, "T N p"]) -> Float[Array, "T N p"]:
        layout, (roots, gains, _, _) = self.layout, self.steps

        def forward(state: Array, given: tuple[Array, ...]) -> tuple[Array, Array]:
            bands, root, gain, value = given
            white = _dot(root, value - layout.read(state))
            return layout.move(bands, state + _dot(gain.T, white)), white

        def backward(state: Array, given: tuple[Array, ...]) -> tuple[Array, Array]:
            bands, root, gain, white = given
            state = layout.move_back(bands, state)
            alpha = _dot(root.T, white - _dot(gain, state))
            return state + layout.spread(alpha), alpha

        zero = jnp.zeros((gains.shape[-1], rhs.shape[-1]))
        white = jax.lax.scan(forward, zero, (self.moves, roots, gains, rhs))[1]
        given = self.moves, roots, gains, white
        return jax.lax.scan(backward, zero, given, reverse=True)[1]

    def _sweep(
        self,
        visit: Callable[[PyTree, _Visit, PyTree], tuple[PyTree, PyTree]],
        total: PyTree,
        extras: PyTree = None,
    ) -> tuple[PyTree, PyTree]:
        """A scan of ``visit`` from the last step. XLA drops what it does not read."""
        layout, (roots, gains, checkpoints, _) = self.layout, self.steps

        def replay(c: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            bands, gain = given
            c += _dot(gain.T, gain)
            return layout.move(bands, layout.move(bands, c), 1), c

        def step(carry: PyTree, given: PyTree) -> tuple[PyTree, PyTree]:
            (adjoint, total), (c, bands, gain, root, extra) = carry, given
            halfway = layout.move_back(bands, adjoint, 1)
            adjoint = layout.move_back(bands, halfway)
            pulled = _dot(gain, adjoint)
            inverse = _dot(root.T, root + _dot(_dot(pulled, gain.T), root))
            in_link = layout.spread(inverse, 1) - 2 * _dot(root.T, pulled)
            found = _Visit(c, adjoint, halfway, in_link, inverse.diagonal())
            total, result = visit(total, found, extra)
            change = layout.spread(in_link) + layout.spread(in_link.T, 1)
            return (adjoint + change / 2, total), result

        def stretch(carry: PyTree, given: PyTree) -> tuple[PyTree, PyTree]:
            checkpoint, steps = given
            explained = jax.lax.scan(replay, checkpoint, steps[:2])[1]
            return jax.lax.scan(step, carry, (explained, *steps), reverse=True)

        start = jnp.zeros(checkpoints.shape[1:]), total
        given = checkpoints, _in_stretches((self.moves, gains, roots, extras))
        (_, total), results = jax.lax.scan(stretch, start, given, reverse=True)
        return total, _flat(results)

    @_batched
    def inverse_diagonal(self) -> Float[Array, "T N"]:
        return self._sweep(lambda _, found, __: (None, found.inverse_diagonal), None)[1]

    @_batched
    def slopes(self) -> tuple[Array, Array, Float[Array, "T N"]]:
        """Of the log-determinant: in the link, the moves and the diagonal."""

        def visit(total: Array, found: _Visit, _: None) -> tuple[Array, PyTree]:
            bands = range(self.moves.shape[1])
            rows = (self.layout.shifted(found.explained, b) for b in bands)
            in_moves = [-2 * (found.halfway * x).sum(axis=1) for x in rows]
            return total + found.in_link, (jnp.stack(in_moves), found.inverse_diagonal)

        in_link, results = self._sweep(visit, jnp.zeros(self.steps.gains.shape[1:]))
        return in_link, *results

    @_batched
    def explained(
        self,
        reader: Float[Array, "V D"],
        link: Float[Array, "V D"],
        *,
        steps: Int[Array, " k"],
    ) -> Float[Array, "k V"]:
        """The variance that all rows explain in V others, at these distinct steps."""

        def visit(table: Array, found: _Visit, place: Array) -> tuple[Array, None]:
            def variance() -> Array:
                past = _dot(reader, found.explained)
                future = _dot(link - past, found.adjoint) * (link - past)
                return (past * reader + future).sum(axis=1)

            row = jax.lax.cond(place < len(steps), variance, lambda: table[0])
            return table.at[place].set(row, mode="drop"), None

        places = jnp.full(len(self.moves), len(steps))
        places = places.at[steps].set(jnp.arange(len(steps)))
        return self._sweep(visit, jnp.zeros((len(steps), len(link))), places)[0]
