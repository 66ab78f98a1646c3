"""Matérn processes in time, as d exponential smoothings of white noise in a row.

The state holds all d stages, the output first. Lags are in units of 1 / rate.
"""

import math

import jax
import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack
from scipy.special import factorial, gammainc

from gpjax_graph.linalg import dense, hashing
from gpjax_graph.typing import Array, Host

_FORGOTTEN = 45.0  # a lag at which the correlation is below round-off
_UNRESOLVED = 1e-9  # the variance that a sample path may lack


def bands(lags: Float[Array, " k"], depth: int) -> Float[Array, "k depth depth"]:
    """The transition's diagonals: entry (b, i) takes stage i from stage i + b."""
    xp, stage = dense.namespace(lags), np.arange(depth)
    powers = xp.stack([lags**b / math.factorial(b) for b in range(depth)], axis=1)
    return (xp.exp(-lags)[:, None] * powers)[..., None] * (
        stage[:, None] + stage < depth
    )


@jax.jit
def _scanned(keep: Array, values: Array) -> Array:
    def step(total: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        return (total := given[0] * total + given[1]), total

    return jax.lax.scan(step, 0 * values[0], (keep, values))[1]


def _smoothed(keep: Float[Array, " T"], values: Float[Array, "T m"]) -> Array:
    """Each row plus ``keep`` times the result before it."""
    if dense.namespace(keep, values) is not np:
        return _scanned(keep, values)
    system = np.stack([np.ones(len(keep)), -np.roll(keep, -1)])
    return lapack.dtbtrs(system, values, uplo="L", diag="U")[0]


def _past(link: Array, at: Array, times: Array, values: Array, counts: Array) -> Array:
    """For each of ``at``, the part that is due to its first ``counts`` times."""
    xp, depth = dense.namespace(at, times, counts), len(link)
    moves, last = bands(xp.diff(times, prepend=times[:1]), depth)[..., 0], counts - 1
    lags = xp.where(counts > 0, at - dense.take(times, last), 0)
    weights = bands(lags, depth)[..., 0] * (counts > 0)[:, None]
    total, later = np.zeros(()), list[Array]()
    for stage in reversed(range(depth)):
        fed = (moves[:, b, None] * x for b, x in enumerate(later, 1))
        state = _smoothed(moves[:, 0], sum(fed, link[stage] * values))
        total = total + weights[:, stage, None] * dense.take(state, last)
        if stage:
            later.insert(0, dense.namespace(state).pad(state[:-1], [(1, 0), (0, 0)]))
    return total


def multiply(
    link: Float[Array, " depth"],
    at: Float[Array, " k"],
    times: Float[Array, " T"],
    values: Float[Array, "T m"],
) -> Float[Array, "k m"]:
    """By the kernel Σ link[b] rᵇ exp(-r) / b!, between ``at`` and sorted times."""
    passed = dense.namespace(at, times).searchsorted(times, at, side="right")
    later = _past(link, -at, -times[::-1], values[::-1], len(times) - passed)
    return _past(link, at, times, values, passed) + later


def _transition(lag: float, depth: int) -> Float[Host, "depth depth"]:
    diagonals = bands(np.array([lag]), depth)[0, :, 0]
    return sum((x * np.eye(depth, k=b) for b, x in enumerate(diagonals)), np.zeros(()))


def fresh_covariance(lag: float, depth: int) -> Float[Host, "depth depth"]:
    """Of what the state gains in this lag; stationary if the lag is infinite."""
    order = np.arange(depth)[::-1]
    both = order[:, None] + order
    whole = factorial(both) / np.outer(*[factorial(order)] * 2) / 2.0**both
    return whole * gammainc(both + 1, 2 * lag) / whole[0, 0]


def paths(
    times: Float[Host, " k"], rate: float, seeds: Float[Host, "depth m"]
) -> Float[Host, "k m"]:
    """m sample paths of unit variance, each a fixed function of time.

    As in Lévy's construction of Brownian motion, each interval is halved until the
    times are resolved, and a midpoint's noise is a hash of its time.
    """
    depth = len(seeds)

    def noise(at: Host, covariance: Host) -> Host:
        white = hashing.normals(at[:, None], seeds.ravel()).reshape(-1, *seeds.shape)
        return np.linalg.cholesky(covariance) @ white

    width = 2.0 ** np.ceil(np.log2(_FORGOTTEN / rate))
    lows, which = np.unique(np.floor(times / width) * width, return_inverse=True)
    stationary = fresh_covariance(np.inf, depth)
    left, right = noise(lows, stationary), noise(lows + width, stationary)
    while (lows[which] != times).any() and (
        whole := fresh_covariance(rate * width, depth)
    )[0, 0] > _UNRESOLVED:
        width /= 2
        move, half = (f(rate * width, depth) for f in (_transition, fresh_covariance))
        gain = np.linalg.solve(whole, move @ half).T
        middle = (move - gain @ move @ move) @ left + gain @ right
        middle += noise(lows + width, half - gain @ move @ half)
        later = times >= lows[which] + width
        halves, which = np.unique(2 * which + later, return_inverse=True)
        parent, side = np.divmod(halves, 2)
        ends, lows = np.stack([left, middle, right]), lows[parent] + side * width
        left, right = ends[side, parent], ends[side + 1, parent]
    rest = bands(rate * (times - lows[which]), depth)[:, :, 0]
    return np.einsum("kd,kdm->km", rest, left[which])
