"""The resolvent basis: a least-squares fit of the filter, with a checked bound."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Bool, Float, Int

from gpjax_graph.bases.eigen import filter_values
from gpjax_graph.bases.poles import Resolvents
from gpjax_graph.checks import refuse_if
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.linalg import host
from gpjax_graph.typing import Array, Host

TOLERANCE = 1e-5
_POINTS_PER_POLE = 16
_BETWEEN_POINTS = 1.15  # the error can peak between grid points
_NOT_REPRESENTABLE = (
    f"The resolvent basis cannot represent this filter to {TOLERANCE:g} of the "
    "variance: it changes too sharply. Use a smoother filter or a shorter "
    "lengthscale, or pass basis='eigen' or num_eigenpairs=."
)


class _Fit(NamedTuple):
    """What fitting a filter needs; none of it grows with the graph."""

    points: Float[Array, " g"]
    in_spectrum: Bool[Array, " g"]
    functions: Float[Array, "g k"]
    # The weighted pseudo-inverse as two factors; their product would lose digits.
    project: Float[Array, "r g"]
    expand: Float[Array, "k r"]
    # Each grid point's error is covered by one non-negative basis function.
    cover: Int[Array, " g"]
    cover_height: Float[Array, " g"]
    mean_diagonal: Float[Array, " k"]
    peak_diagonal: Float[Array, " k"]


class Coefficients(NamedTuple):
    values: Float[Array, " k"]
    error: Float[Array, " k"]  # of a function that bounds the filter's error


class ResolventBasis:
    def __init__(self, laplacian: Laplacian, first: Int[Host, " n"] | None) -> None:
        self.resolvents = resolvents = Resolvents(laplacian, first)
        poles, diagonals = resolvents.poles, resolvents.diagonals
        grid = np.geomspace(
            resolvents.gap, resolvents.top, _POINTS_PER_POLE * len(poles)
        )
        # Imaginary parts are bumps around |z|; the last real part covers λ = 0.
        cover = 2 + 2 * np.abs(np.log(grid[:, None] / np.abs(poles))).argmin(axis=1)
        if resolvents.nullity:
            grid, cover = np.r_[0.0, grid], np.r_[2 * len(poles) - 1, cover]
        functions = resolvents.functions(grid)
        peak = np.abs(diagonals).max(axis=1)
        # Fit most closely where some vertex has much of its variance.
        weights = np.maximum(peak[cover] / peak[cover].max(), 1e-3)
        weights[grid == 0] = 10
        left, sizes, right = np.linalg.svd(
            weights[:, None] * functions, full_matrices=False
        )
        rank = np.sum(sizes > 1e-15 * sizes[0])
        points = grid + resolvents.offset
        self.fit = _Fit(
            points=points,
            in_spectrum=points <= laplacian.largest_eigenvalue[0],
            functions=functions,
            project=left[:, :rank].T * weights,
            expand=right[:rank].T / sizes[:rank],
            cover=cover,
            cover_height=functions[np.arange(len(grid)), cover],
            mean_diagonal=diagonals.mean(axis=1),
            peak_diagonal=peak,
        )

    def coefficients(self, filter: Any, variance: Any) -> Coefficients:
        """For which the mean variance over the vertices is ``variance``."""
        coefficients, bound = _coefficients(filter, variance, self.fit)
        return refuse_if(coefficients, bound > TOLERANCE, _NOT_REPRESENTABLE)

    def _at(self, values: Float[Array, " k"], rows: Array, columns: Array) -> Array:
        shape = np.broadcast_shapes(rows.shape, columns.shape)
        if not all(shape):
            return jnp.zeros(shape)
        maps = host.Maps(
            self.resolvents.combine, self.resolvents.correlate, broadcasts=True
        )
        return host.linear(maps, shape, values, rows, columns)

    def entries(
        self,
        coefficients: Coefficients,
        rows: Int[Array, " n"],
        columns: Int[Array, " m"],
    ) -> Float[Array, "n m"]:
        return self._at(coefficients.values, rows[:, None], columns[None])

    def gram(
        self, filter: Any, coefficients: Coefficients, vertices: Int[Array, " n"]
    ) -> Float[Array, "n n"]:
        return self.entries(coefficients, vertices, vertices)

    def diagonal(
        self, coefficients: Coefficients, vertices: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        return self._at(coefficients.values, vertices, vertices)

    def divisors(
        self, coefficients: Coefficients, vertices: Int[Array, " n"]
    ) -> Float[Array, " n"]:
        """The diagonal, checked as fit for normalising each vertex by."""
        diagonal = self.diagonal(coefficients, vertices)
        error = self._at(coefficients.error, vertices, vertices)
        return refuse_if(diagonal, 2 * error > TOLERANCE * diagonal, _NOT_REPRESENTABLE)


@eqx.filter_jit
def _coefficients(filter: Any, variance: Any, fit: _Fit) -> tuple[Coefficients, Array]:
    """Also returns a bound on any entry's error, relative to the variance."""
    target = filter_values(filter, fit.points, fit.in_spectrum)

    def solve(values: Array) -> Array:
        return fit.expand @ (fit.project @ values)

    fitted = solve(target)
    fitted += solve(target - fit.functions @ fitted)
    misfit = jnp.abs(jax.lax.stop_gradient(target - fit.functions @ fitted))
    heights = _BETWEEN_POINTS * misfit / fit.cover_height
    envelope = jnp.zeros_like(fitted).at[fit.cover].max(heights)
    # With the envelope added, the fit lies between the filter and the filter plus
    # twice the envelope. So it is non-negative, and its error is a PSD matrix E,
    # whose entries are at most its largest diagonal one.
    mean = fitted @ fit.mean_diagonal  # before the envelope biases it
    fitted += envelope
    bound = 2 * envelope @ fit.peak_diagonal / jnp.abs(mean)
    scale = jnp.reshape(paramax.unwrap(variance), ()) / mean
    error = jax.lax.stop_gradient(2 * scale * envelope)
    return Coefficients(scale * fitted, error), jax.lax.stop_gradient(bound)


def resolvent_basis(
    laplacian: Laplacian, first: Int[Host, " n"] | None
) -> ResolventBasis:
    return laplacian.derived(ResolventBasis, first=first)
