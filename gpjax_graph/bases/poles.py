"""The resolvents of a Laplacian at a ladder of complex poles, on the host.

The basis functions are 1 and the real and imaginary parts of z / (λ + z). Real poles
would need huge, cancelling coefficients to fit a steep filter; complex ones do not.
"""

import collections
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
from jaxtyping import Complex, Float, Int
from scipy.linalg import blas

from gpjax_graph.bases.structure import fronts
from gpjax_graph.laplacian import NOT_SEMIDEFINITE, Laplacian
from gpjax_graph.linalg.blocks import InverseBlocks
from gpjax_graph.linalg.frontal import Frontal, buffer_size
from gpjax_graph.resources import memory_budget, progress, require_memory
from gpjax_graph.typing import Host

_DIRECTION = np.exp(1j * np.deg2rad(78))
_ABOVE, _BELOW = 2.0, 8.0  # how far the ladder reaches past the non-zero spectrum
_FLOOR = 1e-13  # eigenvalues below this share of the norm are zero
_TYPICAL_FUNCTIONS = 80
_STORED_AT_ONCE = 1e9
_MOST_STORED_BLOCKS = 8
SET_REMEDY = (
    "Use fewer vertices or inducing vertices, basis='eigen' or num_eigenpairs=. With "
    "Gaussian noise, GraphPrior takes any number of observations if the smoothness is "
    "1, 2 or 3 and frozen: smoothness=paramax.non_trainable(PositiveReal(2.0))."
)


def factor_bytes(laplacian: Laplacian) -> float:
    order = fronts(laplacian)
    largest = float(order.widths.max()) ** 2
    return (
        16 * (buffer_size(order) + 2 * largest)
        + 16.0 * _TYPICAL_FUNCTIONS * laplacian.size
    )


def block_bytes(count: int) -> float:
    """For the stored blocks of a set of ``count`` vertices."""
    return 4.0 * _TYPICAL_FUNCTIONS * count**2


def require_block_memory(count: int) -> None:
    work = f"The resolvent blocks of {count:,} vertices"
    require_memory(1.25 * block_bytes(count), work, SET_REMEDY)


def sweep_seconds(laplacian: Laplacian, count: int) -> float:
    """A rough time on two cores for one pass over the poles."""
    order = fronts(laplacian)
    per_pole = order.flops / 1e10 + buffer_size(order) / 5e7 + 1e-4 * count + 0.01
    return _TYPICAL_FUNCTIONS / 2 * (per_pole + 4e-8 * count**2)


def columns_seconds(laplacian: Laplacian, count: int) -> float:
    """Likewise for the covariance of ``count`` vertices with every vertex."""
    return _TYPICAL_FUNCTIONS / 2 * 8e-8 * count * laplacian.size


class _Block:
    """Every basis function on rows × columns; a lower triangle if those are equal."""

    def __init__(self, rows: Int[Host, " n"], columns: Int[Host, " m"]) -> None:
        self.rows, self.columns = rows, columns
        self.symmetric = np.array_equal(rows, columns)
        self.size = len(rows) * len(columns)
        if self.symmetric:
            self.size = (self.size + len(rows)) // 2
        self.data = np.empty((0, 0))

    def pack(self, matrix: Host) -> Host:
        return (
            matrix[np.tri(len(matrix), dtype=bool)]
            if self.symmetric
            else matrix.ravel()
        )

    def fill(self, resolvents: Iterator[Host], poles: int) -> None:
        self.data = np.empty((self.size, 1 + 2 * poles))
        self.data[:, 0] = self.pack(self.rows[:, None] == self.columns)
        for k, packed in enumerate(resolvents):
            self.data[:, 1 + 2 * k : 3 + 2 * k] = packed.view(float).reshape(-1, 2)

    def locate(self, rows: Host, columns: Host) -> Host | None:
        """Where these broadcast pairs are stored, if they all are."""
        places = []
        for known, asked in (self.rows, rows), (self.columns, columns):
            place = np.minimum(np.searchsorted(known, asked), len(known) - 1)
            if not np.array_equal(known[place], asked):
                return None
            places.append(place)
        if not self.symmetric:
            return places[0] * len(self.columns) + places[1]
        high, low = np.maximum(*places), np.minimum(*places)
        return (high * (high + 1) >> 1) + low


class Resolvents:
    """The diagonals of all the resolvents, and blocks of them on demand."""

    def __init__(self, laplacian: Laplacian, first: Int[Host, " n"] | None) -> None:
        """``first`` is a set whose blocks are wanted, which saves a second sweep."""
        size = laplacian.size
        work = f"The sparse factor of this graph of {size:,} vertices"
        remedy = "The graph has no small separators; use a sparser or smaller one."
        require_memory(factor_bytes(laplacian), work, remedy)
        norm = laplacian.upper_bound
        # Taking ε off L + εI moves its lowest eigenvalue to 0, where the fit is best.
        self.offset = laplacian.lower_bound * (laplacian.lower_bound > _FLOOR * norm)
        matrix = sp.csr_array(laplacian.matrix - self.offset * sp.eye_array(size))
        self.top = max(laplacian.largest_eigenvalue[1] - self.offset, 1e-3 * norm)
        self.frontal = Frontal(matrix, fronts(laplacian))
        self._inverse = InverseBlocks(self.frontal)
        self.nullity = self._nullity(laplacian.components, 10 * _FLOOR * norm)
        self._blocks: collections.deque[_Block] = collections.deque()
        self._seen: collections.deque[bytes] = collections.deque(maxlen=8)
        self._lock = threading.RLock()

        block = None
        if first is not None and 0 < block_bytes(len(first)) < _STORED_AT_ONCE / 2:
            block = _Block(*[np.unique(first)] * 2)
            solve = self._inverse.solver(block.rows, block.rows)
        # A filter can put all the variance on one eigenvector, which magnifies its
        # error by N, so larger graphs get closer poles.
        per_decade = 4.0 + 0.33 * np.log10(max(size, 1000))
        ladder = _ABOVE * self.top * _DIRECTION * 0.1 ** (np.arange(200) / per_decade)
        packed, traces = collections.deque[Host](), []
        rows = [np.ones(size)]
        for pole, buffer in self._sweep(ladder, total=None):
            if block is None:
                self.frontal.factorise(pole, buffer)
            else:
                packed.append(pole * block.pack(solve(pole, buffer)))
            diagonal = pole * self.frontal.inverse_diagonal(buffer)
            rows += [diagonal.real.copy(), diagonal.imag.copy()]
            traces.append(diagonal.sum())
            self.poles = ladder[: len(traces)]
            if self._spans_spectrum(np.array(traces[-2:])):
                break
            if abs(pole) < _FLOOR * norm:
                raise ValueError(
                    "The Laplacian's eigenvalues span more than twelve orders of "
                    "magnitude, beyond the resolvent basis. Drop the weakest edges, "
                    "or use basis='eigen'."
                )
        del buffer
        self.diagonals = np.empty((len(rows), size))
        for k in reversed(range(len(rows))):
            self.diagonals[k] = rows.pop()
        self.gap = _BELOW * abs(self.poles[-1])
        if block is not None:
            block.fill((packed.popleft() for _ in self.poles), len(self.poles))
            self._blocks.append(block)

    def _nullity(self, components: Int[Host, " N"], shift: float) -> int:
        buffer = np.empty(self.frontal.size)
        try:
            self.frontal.factorise(shift, buffer, check=True)
        except np.linalg.LinAlgError:
            raise ValueError(NOT_SEMIDEFINITE) from None
        counts = np.bincount(components, shift * self.frontal.inverse_diagonal(buffer))
        return int(np.round(counts).sum())

    def _spans_spectrum(self, traces: Complex[Host, " last"]) -> bool:
        """Whether no eigenvalue lies between 0 and ``_BELOW`` times the last pole.

        φ(λ) = Π |z / (λ + z)|² over two poles falls from 1, and by partial fractions
        its trace follows from theirs. Each eigenvalue adds φ(λ) to it.
        """
        pair = self.poles[-2:]
        gap = _BELOW * abs(pair[-1])
        if len(pair) < 2 or gap > self.top / 2:
            return False
        other = pair[::-1]
        spread = (pair.conj() - pair) * (other - pair) * (other.conj() - pair)
        residues = np.prod(abs(pair) ** 2) / spread
        excess = 2 * np.sum(residues * traces / pair).real - self.nullity
        return bool(excess < np.prod(abs(pair / (gap + pair)) ** 2))

    def _sweep(self, poles: Host, total: int | None) -> Iterator[tuple[complex, Host]]:
        buffer = np.empty(self.frontal.size, complex)
        with progress("Resolvents", total=total, unit="pole") as bar:
            for pole in poles:
                yield pole, buffer
                bar.update()

    def functions(self, points: Float[Host, " g"]) -> Float[Host, "g k"]:
        """The basis functions, at eigenvalues from which ``offset`` is taken."""
        ratios = self.poles / (points[:, None] + self.poles)
        return np.column_stack([np.ones(len(points)), ratios.view(float)])

    def _solved(self, rows: Host, columns: Host) -> Iterator[Host]:
        solve = self._inverse.solver(rows, columns)
        for pole, buffer in self._sweep(self.poles, len(self.poles)):
            yield pole * solve(pole, buffer)

    def _stored(self, rows: Host, columns: Host) -> tuple[Host, Host] | None:
        """Stored functions and these pairs' places in them, solving if need be."""
        with self._lock:
            for block, pair in itertools.product(
                list(self._blocks), [(rows, columns), (columns, rows)]
            ):
                if (places := block.locate(*pair)) is not None:
                    self._blocks.remove(block)
                    self._blocks.appendleft(block)
                    return block.data, places
            block = _Block(np.unique(rows), np.unique(columns))
            size = 8 * block.size * len(self.diagonals)
            if block.symmetric:
                require_block_memory(len(block.rows))
            elif size > _STORED_AT_ONCE:
                # Predictions ask once; a fit asks again, and is then worth storing for.
                key = block.rows.tobytes() + block.columns.tobytes()
                if key not in self._seen or size > memory_budget() / 2:
                    self._seen.append(key)
                    return None
            while self._blocks and (
                len(self._blocks) >= _MOST_STORED_BLOCKS
                or size + sum(b.data.nbytes for b in self._blocks) > memory_budget() / 2
            ):
                self._blocks.pop()
            solved = map(block.pack, self._solved(block.rows, block.columns))
            block.fill(solved, len(self.poles))
            self._blocks.appendleft(block)
            return self._stored(rows, columns)

    def declare(self, vertices: Int[Host, " n"]) -> None:
        """Make sure that the blocks of this set are stored."""
        with self._lock:
            if not any(
                block.symmetric and np.array_equal(block.rows, vertices)
                for block in self._blocks
            ):
                self._stored(vertices[:, None], vertices[None])

    def _streamed(self, rows: Host, columns: Host) -> Iterator[tuple[slice, Host]]:
        """Pairs of basis functions at these pairs, for blocks too large to store."""
        (left, at_row), (right, at_column) = (
            np.unique(side, return_inverse=True) for side in (rows, columns)
        )
        work = f"A covariance of {len(left):,} by {len(right):,} vertices"
        require_memory(80.0 * len(left) * len(right), work, "Ask for it in parts.")
        yield slice(0, 1), (rows == columns)[..., None].astype(float)
        for k, block in enumerate(self._solved(left, right)):
            yield (
                slice(1 + 2 * k, 3 + 2 * k),
                block[at_row, at_column][..., None].view(float),
            )

    def combine(
        self, coefficients: Float[Host, " k"], rows: Host, columns: Host
    ) -> Any:
        """Σₖ cₖ Bₖ[rows, columns], for index arrays that broadcast together."""
        if np.array_equal(rows, columns):
            return np.tensordot(coefficients, self.diagonals[:, rows], 1)
        if (stored := self._stored(rows, columns)) is None:
            parts = self._streamed(rows, columns)
            return sum(values @ coefficients[which] for which, values in parts)
        data, places = stored
        if 4 * places.size < len(data):
            return np.einsum("...k,k", data[places], coefficients)
        return blas.dgemv(1.0, data.T, coefficients, trans=1)[places]

    def correlate(self, weights: Host, rows: Host, columns: Host) -> Float[Host, " k"]:
        """The transpose of ``combine``."""
        weights = weights.ravel()
        if np.array_equal(rows, columns):
            return np.einsum("kn,n", self.diagonals[:, rows.ravel()], weights)
        if (stored := self._stored(rows, columns)) is None:
            parts = (
                v.reshape(len(weights), -1) for _, v in self._streamed(rows, columns)
            )
            return np.concatenate([weights @ part for part in parts])
        data, places = stored
        if 4 * places.size < len(data):
            return np.einsum("nk,n", data[places.ravel()], weights)
        return blas.dgemv(1.0, data.T, np.bincount(places.ravel(), weights, len(data)))
