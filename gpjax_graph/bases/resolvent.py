"""The resolvent basis: a least-squares fit of the filter, with a checked bound."""

import itertools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from gpjax_graph import rules
from gpjax_graph.bases import poles, spectrum
from gpjax_graph.bases.base import Basis, Span, filter_values
from gpjax_graph.bases.eigen import EigenBasis, eigen_basis, is_decomposed
from gpjax_graph.checks import is_traced, refuse_if, warn
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.linalg import dense, host
from gpjax_graph.linalg.iterative import chebyshev
from gpjax_graph.linalg.iterative.columns import WIDTH
from gpjax_graph.linalg.iterative.matrix import Padded
from gpjax_graph.matrices import EPSILON
from gpjax_graph.resources import TooLargeError, progress
from gpjax_graph.typing import Array, Filter, Host, Key, Scalar

TOLERANCE = 1e-5
_POINTS_PER_POLE = 16
_BETWEEN_POINTS = 1.15  # the error can peak between grid points
_NOT_REPRESENTABLE = (
    f"The resolvent basis cannot represent this filter to {TOLERANCE:g} of the "
    "variance: it changes too sharply. Use a smoother filter or a shorter "
    "lengthscale, or pass basis='eigen' or num_eigenpairs=."
)
_MOST_ENTRIES = 4e6
_UNDECLARED = (
    "Each new set of vertices costs a sweep of sparse solves. If these are "
    "minibatches, declare all the vertices that they draw from, as in "
    "GraphKernel(graph, vertices=X), and steps will take milliseconds."
)


class ResolventBasis(Basis):
    """Unless ``forced``, a large set of vertices gets the *fitted* filter's values
    through eigenvectors, which gives the same numbers in less time and memory.
    """

    def __init__(
        self, laplacian: Laplacian, forced: bool, first: Int[Host, " n"] | None
    ) -> None:
        self.laplacian, self._forced = laplacian, forced
        self._surprises = itertools.count(1)
        self.resolvents = found = laplacian.derived(poles.Resolvents, first=first)
        sizes, self._mean = np.abs(found.poles), found.diagonals.mean(axis=1)
        lowest = found.gap or sizes[-1] / 1000
        grid = np.geomspace(lowest, found.top, _POINTS_PER_POLE * len(sizes))
        if found.nullity or not found.gap:
            grid = np.r_[0.0, grid]
        # Each grid point's error is covered by one non-negative basis function.
        # Imaginary parts are bumps around |z|; the last real part covers what is below.
        cover = 2 + 2 * np.abs(np.log(grid[:, None] / sizes + 1e-9)).argmin(axis=1)
        cover[grid < sizes[-1] / 2] = 2 * len(sizes) - 1
        self._points, self._functions = grid + found.offset, found.functions(grid)
        self._in_spectrum = self._points <= laplacian.largest_eigenvalue[0]
        covers = cover[:, None] == np.arange(1 + 2 * len(sizes))
        self._cover = covers / self._functions[np.arange(len(grid)), cover, None]
        self._peak = np.array([np.abs(row).max() for row in found.diagonals])
        # Fit most closely where some vertex has much of its variance.
        weights = np.maximum(self._peak[cover] / self._peak[cover].max(), 1e-3)
        weights[grid == 0] = 10
        # A low pole magnifies round-off, so its coefficient is penalised by as much.
        self._noise = np.r_[0, np.repeat(EPSILON * laplacian.upper_bound / sizes, 2)]
        system = np.vstack([weights[:, None] * self._functions, np.diag(self._noise)])
        left, scales, right = np.linalg.svd(system, full_matrices=False)
        rank = np.sum(scales > 1e-15 * scales[0])
        # The pseudo-inverse as two factors; their product would lose digits.
        self._project = left[: len(grid), :rank].T * weights
        self._expand = right[:rank].T / scales[:rank]

    def _fit(self, filter: Filter) -> tuple[Array, Array, Scalar]:
        """Coefficients, those of a function that bounds their error, and the mean."""
        target = filter_values(filter, self._points, self._in_spectrum)
        fitted = self._expand @ (self._project @ target)
        misfit = abs(dense.constant(target - self._functions @ fitted))
        envelope = _BETWEEN_POINTS * (misfit[:, None] * self._cover).max(axis=0)
        # With the envelope added, the fit lies between the filter and the filter plus
        # twice the envelope. So it is non-negative, and its error is a PSD matrix,
        # whose entries are at most its largest diagonal one.
        return fitted + envelope, 2 * envelope, fitted @ self._mean

    def coefficients(self, filter: Filter, variance: Scalar) -> Float[Array, " c"]:
        fitted, error, mean = self._fit(filter)
        bound = (error + self._noise * abs(dense.constant(fitted))) @ self._peak
        bad = bound > TOLERANCE * abs(dense.constant(mean))
        return refuse_if(fitted * (variance / mean), bad, _NOT_REPRESENTABLE)

    def divisors(self, filter: Filter, c: Array, vertices: Array) -> Array:
        _, error, mean = map(dense.constant, self._fit(filter))
        diagonal, scale = self.diagonal(c, vertices), dense.constant(c @ self._mean)
        bad = 2 * self.diagonal(error * scale / mean, vertices) > TOLERANCE * diagonal
        return refuse_if(diagonal, bad, _NOT_REPRESENTABLE)

    def _eigen(self) -> tuple[EigenBasis, Float[Host, "N c"]]:
        """Eigenpairs, and the map from coefficients to their weights."""
        eigen = eigen_basis(self.laplacian)
        return eigen, self.resolvents.functions(eigen.values - self.resolvents.offset)

    def _by_eigenvectors(self, count: int) -> bool:
        return not self._forced and (
            is_decomposed(self.laplacian)
            or rules.outgrows_resolvents(self.laplacian, count)
        )

    def _combine(self, c: Host, rows: Host, columns: Host) -> Host:
        (left, down), (right, across) = (
            np.unique(side, return_inverse=True) for side in (rows, columns)
        )
        count = min(len(left), len(right))
        if np.array_equal(rows, columns) or not self._by_eigenvectors(count):
            return self.resolvents.combine(c, rows, columns)
        eigen, functions = self._eigen()
        vectors = eigen.vectors
        return ((vectors[left] * (functions @ c)) @ vectors[right].T)[down, across]

    def _correlate(self, slope: Host, rows: Host, columns: Host) -> Host:
        (left, down), (right, across) = (
            np.unique(side, return_inverse=True) for side in (rows, columns)
        )
        count = min(len(left), len(right))
        if np.array_equal(rows, columns) or not self._by_eigenvectors(count):
            return self.resolvents.correlate(slope, rows, columns)
        (eigen, functions), summed = self._eigen(), np.zeros((len(left), len(right)))
        np.add.at(summed, (down, across), slope)
        mapped = summed @ eigen.vectors[right]
        return np.einsum("nm,nm->m", eigen.vectors[left], mapped) @ functions

    def _at(self, c: Array, rows: Array, columns: Array) -> Array:
        shape = np.broadcast_shapes(rows.shape, columns.shape)
        if not all(shape):
            return np.zeros(shape)
        combine = self._watched if is_traced(rows, columns) else self._combine
        maps = host.Maps(combine, self._correlate, broadcasts=True)
        return host.linear(maps, shape, c, rows, columns)

    def _watched(self, c: Host, rows: Host, columns: Host) -> Host:
        """Compiled code that keeps meeting new vertices is reading minibatches."""
        before, found = self.resolvents.sweeps, self._combine(c, rows, columns)
        if self.resolvents.sweeps > before and next(self._surprises) == 3:
            self.resolvents.keep_factors()
            warn(_UNDECLARED, RuntimeWarning)
        return found

    def maps_whole_graph(self, rows: int, shape: tuple[int, ...], uses: object) -> bool:
        """Whether to filter vectors of this shape at every vertex, not by entries."""
        return (
            8 * rows > max(self.laplacian.size, 16 * shape[0])
            and rows * shape[0] > _MOST_ENTRIES
            and shape[1] <= WIDTH
            and not (is_traced(uses) or self._by_eigenvectors(shape[0]))
        )

    def apply(self, c: Array, rows: Array, columns: Array, vectors: Array) -> Array:
        uses = c, rows, columns, vectors
        if not self.maps_whole_graph(len(rows), vectors.shape, uses):
            return super().apply(c, rows, columns, vectors)
        loads = dense.totals(vectors, columns, self.laplacian.size)
        return self.resolvents.apply(np.asarray(c), np.asarray(loads))[rows]

    def squared_norms(
        self, filter: Filter, c: Host, rows: Host, columns: Host, vectors: Host
    ) -> Float[Host, " n"] | None:
        """Of the rows of K[rows, columns] vectors; None if the filter is too sharp.

        For one filter, a polynomial in L is far cheaper than a solve at every pole.
        """
        fitted, top = self._functions @ c, 1.02 * self._points[-1]

        def scaled(points: Host) -> Host:
            """The filter itself, which is smoother than its fit, at the fit's scale."""
            both = filter_values(filter, np.r_[points, self._points], False)
            values, known = np.split(both, [len(points)])
            return values * (fitted @ known) / (known @ known)

        least = self.diagonal(c, np.r_[rows, columns]).min()
        if (terms := chebyshev.series(scaled, top, TOLERANCE / 10 * least)) is None:
            return None
        matrix, total = Padded.of(self.laplacian.matrix), np.zeros(self.laplacian.size)
        starts = range(0, vectors.shape[1], WIDTH)
        with progress("Predicting", iterable=starts, unit="part") as bar:
            for k in bar:
                loads = dense.totals(vectors[:, k : k + WIDTH], columns, len(total))
                total += dense.squares(chebyshev.apply(matrix, top, terms, loads))
        return total[rows]

    def entries(self, c: Array, rows: Array, columns: Array) -> Float[Array, "n k"]:
        return self._at(c, rows[:, None], columns[None])

    def diagonal(self, c: Array, vertices: Array) -> Float[Array, " n"]:
        return self._at(c, vertices, vertices)

    def lower(self, c: Array, vertices: Array, span: Span) -> Float[Array, "n n"]:
        return self.entries(c, vertices, vertices).T

    def pull_back(self, slope: Array, vertices: Array, span: Span) -> Array:
        maps = host.Maps(self._correlate, self._combine)
        pairs = vertices[:, None], vertices[None]
        return host.linear(maps, self._mean.shape, dense.mirrored(slope), *pairs)

    def draws(self, c: Array, key: Key, count: int) -> Callable[[Array], Array]:
        require_eigenpairs(self.laplacian)
        eigen, functions = self._eigen()
        return eigen.draws(functions @ c, key, count)


def require_eigenpairs(laplacian: Laplacian) -> None:
    """Sample functions need every vertex at once, which resolvents do not give."""
    if not spectrum.can_decompose(laplacian):
        raise TooLargeError(
            f"Sampling functions needs eigenpairs, and those of {laplacian.size:,} "
            "vertices do not fit in memory. Sample at chosen vertices with "
            "posterior(x).sample(key, (count,)), or let the precision solver sample "
            "the whole graph: GraphKernel(graph, smoothness=Fixed(2))."
        )
