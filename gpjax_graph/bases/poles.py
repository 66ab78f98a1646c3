"""The resolvents of a Laplacian at a ladder of complex poles, on the host.

The basis functions are 1 and the real and imaginary parts of z / (λ + z). Real poles
would need huge, cancelling coefficients to fit a steep filter; complex ones do not.
"""

import collections
import itertools
import threading
from collections.abc import Iterator

import numpy as np
from jaxtyping import Complex, Float, Int

from gpjax_graph.bases import structure
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.linalg import dense
from gpjax_graph.linalg.sparse.blocks import InverseBlocks
from gpjax_graph.resources import memory_budget, progress, require_memory
from gpjax_graph.typing import Host

_DIRECTION = np.exp(1j * np.deg2rad(78))
_ABOVE, _BELOW = 2.0, 8.0  # how far the ladder reaches past the non-zero spectrum
_FLOOR = 1e-11  # of the norm; round-off would swamp a lower pole
_TYPICAL_FUNCTIONS = 80
_STORED_AT_ONCE = 1e9
_MOST_STORED_BLOCKS = 8
_SET_REMEDY = (
    "Use fewer vertices or inducing vertices, basis='eigen' or num_eigenpairs=. "
    "GraphPrior takes any number of observations with a smoothness of 1, 2 or 3, "
    "frozen as in smoothness=Fixed(2)."
)


def block_bytes(count: int) -> float:
    """For the stored blocks of a set of ``count`` vertices."""
    return 4.0 * _TYPICAL_FUNCTIONS * count**2


def require_block_memory(count: int) -> None:
    work = f"The resolvent blocks of {count:,} vertices"
    require_memory(1.25 * block_bytes(count), work, _SET_REMEDY)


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
    """The diagonals of all the resolvents, and blocks of them on demand.

    Eigenvalues, less ``offset``, lie between ``gap`` and ``top`` or are among the
    ``nullity`` zeros. If the ladder reaches its floor without showing a gap, that is 0.
    """

    def __init__(self, laplacian: Laplacian, first: Int[Host, " n"] | None) -> None:
        """``first`` is a set whose blocks are wanted, which saves a second sweep."""
        size, norm = laplacian.size, laplacian.upper_bound
        work = f"The resolvents of {size:,} vertices"
        require_memory(24.0 * _TYPICAL_FUNCTIONS * size, work, _SET_REMEDY)
        # Taking ε off L + εI moves its lowest eigenvalue to 0, where the fit is best.
        self.offset = laplacian.lower_bound * (laplacian.lower_bound > 1e-13 * norm)
        fronts = structure.fronts(laplacian, 2.0)
        self.top = max(laplacian.largest_eigenvalue[1] - self.offset, 1e-3 * norm)
        self._inverse = InverseBlocks(fronts, laplacian.matrix.diagonal() - self.offset)
        self.nullity = self._nullity(laplacian.components, _FLOOR * norm / 10)
        self._blocks: collections.deque[_Block] = collections.deque()
        self._seen: collections.deque[bytes] = collections.deque(maxlen=8)
        self._lock, self.sweeps = threading.RLock(), 0

        block = None
        if first is not None and 0 < block_bytes(len(first)) < _STORED_AT_ONCE / 2:
            block = _Block(*[np.unique(first)] * 2)
            solve = self._inverse.solver(block.rows, block.rows)
        # A filter can put all the variance on one eigenvector, which magnifies its
        # error by N, so larger graphs get closer poles.
        per_decade = 4.0 + 0.33 * np.log10(max(size, 1000))
        ladder = _ABOVE * self.top * _DIRECTION * 0.1 ** (np.arange(200) / per_decade)
        packed, traces = collections.deque[Host](), []
        rows, self.gap = [np.ones(size)], 0.0
        for pole in _sweep(ladder[abs(ladder) > _FLOOR * norm], total=np.inf):
            factor = self._inverse.factorise(pole)
            if block is not None:
                packed.append(pole * block.pack(solve(pole, factor)))
            diagonal = pole * factor.selected_inverse().diagonal
            rows += [diagonal.real.copy(), diagonal.imag.copy()]
            traces.append(diagonal.sum())
            self.poles = ladder[: len(traces)]
            if self._spans_spectrum(np.array(traces[-2:])):
                self.gap = _BELOW * abs(pole)
                break
        self.diagonals = np.empty((len(rows), size))
        for k in reversed(range(len(rows))):
            self.diagonals[k] = rows.pop()
        if block is not None:
            block.fill((packed.popleft() for _ in self.poles), len(self.poles))
            self._blocks.append(block)

    def _nullity(self, components: Int[Host, " N"], shift: float) -> int:
        """At most one per component: further tiny eigenvalues must not pass as zero."""
        diagonal = self._inverse.factorise(shift).selected_inverse().diagonal
        return int(np.sum(np.bincount(components, shift * diagonal) > 0.99))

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

    def functions(self, points: Float[Host, " g"]) -> Float[Host, "g k"]:
        """The basis functions, at eigenvalues from which ``offset`` is taken."""
        ratios = self.poles / (points[:, None] + self.poles)
        return np.column_stack([np.ones(len(points)), ratios.view(float)])

    def _solved(self, rows: Host, columns: Host) -> Iterator[Host]:
        solve, self.sweeps = self._inverse.solver(rows, columns), self.sweeps + 1
        return (pole * solve(pole, None) for pole in _sweep(self.poles))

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

    def keep_factors(self) -> None:
        """Makes later sweeps several times cheaper, for a quarter of the memory."""
        self._inverse.room = memory_budget() / 4

    def apply(self, coefficients: Host, vectors: Float[Host, "N p"]) -> Host:
        """Σₖ cₖ Bₖ vectors, at every vertex."""
        total = coefficients[0] * vectors
        weights = coefficients[1::2] - 1j * coefficients[2::2]
        for weight, pole in zip(weights, _sweep(self.poles), strict=True):
            solved = self._inverse.factorise(pole).solve(vectors[:, None])[:, 0]
            total += (weight * pole * solved).real
        return total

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
    ) -> Host:
        """Σₖ cₖ Bₖ[rows, columns], for index arrays that broadcast together."""
        if np.array_equal(rows, columns):
            return np.tensordot(coefficients, self.diagonals[:, rows], 1)
        if (stored := self._stored(rows, columns)) is None:
            parts = self._streamed(rows, columns)
            return np.asarray(sum(v @ coefficients[which] for which, v in parts))
        data, places = stored
        if 4 * places.size < len(data):
            return np.einsum("...k,k", data[places], coefficients)
        return dense.product(data, coefficients[:, None])[places, 0]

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
        packed = np.bincount(places.ravel(), weights, len(data))
        return dense.product(data.T, packed[:, None])[:, 0]


def _sweep(poles: Host, total: float | None = None) -> Iterator[complex]:
    with progress("Resolvents", iterable=poles, total=total, unit="pole") as bar:
        yield from bar
