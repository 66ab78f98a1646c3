"""Matérn processes in time, as d exponential smoothings of white noise in a row.

The state holds all d stages, the output first. Lags are in units of 1 / rate.
"""

import math

import numpy as np
from jaxtyping import Float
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
