"""R diag(w) Rᵀ for one R and many w, through the host's symmetric BLAS."""

import functools
import threading

import numpy as np
import scipy.linalg
from jaxtyping import Float
from scipy.linalg import blas, lapack

from gpjax_graph.linalg import dense
from gpjax_graph.resources import memory_budget
from gpjax_graph.typing import Host

_MOST_BYTES = 2e9


class WeightedGram:
    """A linear map from weights to a lower matrix, and its transpose.

    The caller promises that the last weights lie in the span of ``directions``.
    Once the map has been used for long enough to repay it, each
    direction's matrix is stored, and a call no longer depends on the number of weights.
    """

    def __init__(
        self, rows: Float[Host, "n m"], directions: Float[Host, "k last"] | None
    ) -> None:
        directions = np.empty((0, 0)) if directions is None else directions
        self.columns, self._directions = np.ascontiguousarray(rows.T), directions
        self.size, self._head = len(rows), rows.shape[1] - directions.shape[1]
        self._cost = np.count_nonzero(directions) // rows.shape[1]  # in direct calls
        self._blocks: Host | None = None
        self._uses, self._lock = 0, threading.Lock()

    @functools.cached_property
    def squares(self) -> Float[Host, "n m"]:
        return self.columns.T**2

    @functools.cached_property
    def moments(self) -> Float[Host, "m m"]:
        return dense.spread(self.columns, True)

    @functools.cached_property
    def _duals(self) -> Float[Host, "k last"]:
        return scipy.linalg.pinv(self._directions).T

    def _room(self) -> float:
        """In bytes; more for directions that hardly overlap, which repay at once."""
        budget = memory_budget()
        return budget / 3 if self._cost <= 2 else min(_MOST_BYTES, budget / 8)

    def _stored(self) -> Host | None:
        count, packed = len(self._directions), self.size * (self.size + 1) // 2
        with self._lock:
            self._uses += 1
            if (
                count
                and self._uses == self._cost // 2 + 1
                and 8 * count * packed < self._room()
            ):
                blocks, tail = np.empty((count, packed)), self.columns[self._head :]
                for block, weights in zip(blocks, self._directions, strict=True):
                    block[:] = lapack.dtrttp(_direct(tail, weights, None), uplo="L")[0]
                self._blocks = blocks
            return self._blocks

    def lower(self, weights: Float[Host, " m"]) -> Float[Host, "n n"]:
        if (blocks := self._stored()) is None:
            return _direct(self.columns, weights, None)
        mix = dense.product(self._duals, weights[self._head :, None])
        packed = dense.product(blocks.T, mix)[:, 0]
        tail = lapack.dtpttr(self.size, packed, uplo="L")[0]
        return _direct(self.columns[: self._head], weights[: self._head], tail)

    def pull_back(self, slope: Float[Host, "n n"]) -> Float[Host, " m"]:
        """The gradient in the weights, from a lower one that it overwrites."""
        blocks = self._stored()
        columns = self.columns if blocks is None else self.columns[: self._head]
        np.einsum("ii->i", slope)[:] /= 2
        mapped = blas.dtrmm(2.0, slope, columns.T, lower=1)
        head = np.einsum("nm,mn->m", mapped, columns)
        if blocks is None:
            return head
        mix = dense.product(blocks, lapack.dtrttp(slope, uplo="L")[0][:, None])
        return np.r_[head, 2 * dense.product(self._duals.T, mix)[:, 0]]


def _direct(
    columns: Float[Host, "m n"], weights: Float[Host, " m"], total: Host | None
) -> Float[Host, "n n"]:
    if total is None:
        total = np.zeros((columns.shape[1],) * 2, order="F")
    total[0, 0] += 0 * weights.sum()  # so that NaN weights show
    for sign in (1.0, -1.0):
        # Products of smaller terms would be subnormal, which is very slow.
        chosen = sign * weights > 1e-100 * np.abs(weights).max(initial=0)
        if chosen.any():
            scaled = columns[chosen]
            scaled *= np.sqrt(sign * weights[chosen, None])
            total = dense.outer(scaled.T, sign, total)
    return total
