"""Conjugate gradients on P = (I + reach · L)^power + diag(added), for many columns.

The same run gives Lanczos quadrature (Golub and Meurant, 2010), which no library's
solver returns.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import eigh_tridiagonal

from gpjax_graph.checks import is_traced, refuse_if
from gpjax_graph.linalg import dense, host
from gpjax_graph.linalg.iterative import columns
from gpjax_graph.linalg.iterative.matrix import Padded
from gpjax_graph.resources import progress
from gpjax_graph.typing import Array, Host, Scalar, T

MOST_STEPS = 4000
_SINGLE = 3e-9  # the error of single precision, per unit of a cautious condition number
_ROUND = 40  # steps between reports of progress
NOT_CONVERGED = (
    f"The iterative solver did not converge in {MOST_STEPS:,} steps. It suits well "
    "connected graphs, and slows with long paths, uneven weights, smoothness and "
    "lengthscale. Use solver='precision', a lower smoothness, a bounded lengthscale, "
    "or the normalised Laplacian."
)


class Accuracy(NamedTuple):
    """Both are relative to the norm of each column of the solution."""

    residual: float  # divided by the preconditioner
    error: float = np.inf  # by a bound, which may be far too cautious


class System(NamedTuple):
    laplacian: Padded
    reach: Scalar
    power: int | Int[Array, ""]
    added: Float[Array, " N"]
    preconditioner: Float[Array, " N"]  # a diagonal that is close to P
    condition: Scalar  # about the most by which P magnifies round-off

    def solve(self, rhs: Float[Array, "N k"], accuracy: Accuracy) -> Array:
        return self.run(rhs, accuracy).solution

    def run(self, rhs: Float[Array, "N k"], accuracy: Accuracy) -> "Run":
        return columns.in_blocks(lambda b: _run(self, b, accuracy), rhs, self)


class Run(NamedTuple):
    solution: Float[Array, "N k"]
    steps: Float[Array, "most k"]  # their lengths, then zeros
    energies: Float[Array, "most k"]  # before each, the residual's squared norm

    def quadrature(
        self, function: Callable[..., Host], shape: tuple[int, ...], *settings: Scalar
    ) -> Float[Array, "... k"]:
        """bᵀ f(P) b for each column b, with both scaled by the preconditioner.

        ``function(eigenvalues, *settings)`` has ``shape`` and then one axis more.
        """

        def column(steps: Host, energies: Host, *settings: Host) -> Host:
            steps, energies = steps[steps != 0], energies[steps != 0]
            if not len(steps):
                return np.zeros(shape)
            ratios = energies[1:] / energies[:-1]
            diagonal = 1 / steps + np.r_[0, ratios / steps[:-1]]
            nodes, axes = eigh_tridiagonal(diagonal, ratios**0.5 / steps[:-1])
            return energies[0] * function(nodes, *settings) @ axes[0] ** 2

        def on_host(steps: Host, energies: Host, *settings: Host) -> list[Host]:
            pairs = zip(steps.T, energies.T, strict=True)
            return [np.stack([column(*pair, *settings) for pair in pairs], axis=-1)]

        shapes = [(*shape, self.steps.shape[1])]
        return host.call(on_host, shapes, self.steps, self.energies, *settings)[0]


class _State(NamedTuple):
    run: Run
    residual: Float[Array, "N k"]
    direction: Float[Array, "N k"]
    energy: Float[Array, "1 k"]
    goal: Float[Array, "1 k"]  # a column is finished when its energy is not above this
    count: Int[Array, "1 k"]
    unit: Float[Array, "1 k"]  # in which the rest are measured, against overflow


def _dots(a: Array, b: Array) -> Float[Array, "1 k"]:
    return (a * b).sum(axis=0, keepdims=True)


def _in_precision(tree: T, like: Array) -> T:
    return jax.tree.map(
        lambda a: a.astype(like.dtype) if a.dtype.kind == "f" else a, tree
    )


@columns.compiled
def _start(
    shared: tuple[Float[Array, " N"], Array], rhs: Float[Array, "N k"]
) -> _State:
    """The tolerance's type sets the precision."""
    (preconditioner, tolerance), unit = shared, abs(rhs).max(axis=0, keepdims=True)
    rhs /= jnp.where(unit > 0, unit, 1)
    rhs, direction = _in_precision((rhs, rhs / preconditioner[:, None]), tolerance)
    energy, count = _dots(rhs, direction), jnp.zeros(unit.shape, "int32")
    empty = jnp.zeros((MOST_STEPS + _ROUND, rhs.shape[1]), rhs.dtype)
    run = Run(jnp.zeros_like(rhs), empty, empty)
    return _State(run, rhs, direction, energy, energy * tolerance, count, unit)


@columns.compiled
def _round(shared: tuple[System, Accuracy], state: _State) -> _State:
    system, accuracy = _in_precision(shared, state.residual)
    added, scales = system.added[:, None], 1 / system.preconditioner[:, None]
    end, own = state.count.max() + _ROUND, jnp.arange(state.count.size)

    def once(_: object, x: Array) -> Array:
        return x + system.reach * (system.laplacian @ x)

    def step(state: _State) -> _State:
        (x, steps, energies), r, p, energy, goal, count, unit = state
        image = jax.lax.fori_loop(0, system.power, once, p) + added * p
        # A finished column stands still, so its neighbours cannot change its result.
        live = energy > goal
        length = jnp.where(live, energy / _dots(p, image), 0)
        x, r = x + length * p, r - length * image
        steps = steps.at[count[0], own].set(length[0])
        energies = energies.at[count[0], own].set(energy[0])
        left = _dots(r, scales * r)
        p = live * scales * r + jnp.where(live, left / energy, 1) * p
        return _State(Run(x, steps, energies), r, p, left, goal, count + live, unit)

    def unfinished(state: _State) -> Array:
        return (state.energy > state.goal).any() & (state.count.max() < end)

    state = jax.lax.while_loop(unfinished, step, state)
    # P ≥ I + diag(added), which bounds the error by the residual.
    x, r = state.run.solution, state.residual
    excess = jnp.maximum(
        _dots(scales * r, scales * r) / accuracy.residual**2,
        _dots(r, r / (1 + added)) / accuracy.error**2,
    ) / _dots(x, x)
    further = jnp.where(excess > 1, state.energy / excess / 2, jnp.inf)
    goal = jnp.where(state.energy > state.goal, state.goal, further)
    return state._replace(goal=goal)


def _run(system: System, rhs: Float[Array, "N k"], accuracy: Accuracy) -> Run:
    def unfinished(state: _State) -> Array | np.bool_:
        energy, goal, count = dense.plain(state[3:6])
        return ((energy > goal) & (count < MOST_STEPS)).any()

    def advance(state: _State) -> _State:
        bar.update()
        return _round((system, accuracy), state)

    # Single precision is two to three times faster, and often exact enough.
    single = not is_traced(system, rhs) and (
        max(_SINGLE * system.condition, 1e-5) < accuracy.residual
        and system.added.max() < 1e8
    )
    tolerance = np.asarray(accuracy.residual, "f4" if single else "f8")
    with progress("Solving", 2, unit=" rounds") as bar:
        state = _start((system.preconditioner, tolerance), rhs)
        state = dense.repeat(advance, state, unfinished, MOST_STEPS)
    energy, goal = dense.plain((state.energy, state.goal))
    failed = ~(energy <= goal).all()
    run, unit = refuse_if((state.run, state.unit), failed, NOT_CONVERGED)
    (x, steps, energies), unit = columns.lowered((run, unit))
    return Run(x * unit, steps.astype(float), energies * unit**2)
