"""Factors of r · L ⊗ J + B that stay exact when r is so large that B is rounded away.

B then matters only along each component's null vector v. Tying one vertex per component
to the ground removes that direction. Woodbury's identity cuts the tie again, and its
capacitance matrix follows from (L ⊗ J) v = 0 without any subtraction.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Inexact, Int

from gpjax_graph.linalg import dense
from gpjax_graph.linalg.sparse.factor import Selected, SparseFactor
from gpjax_graph.linalg.sparse.fronts import Fronts
from gpjax_graph.typing import Host, Sparse

_MOST_CONDITION = 1e11


class Ground(NamedTuple):
    matrix: Sparse
    component: Int[Host, " N"]
    tied: Int[Host, " C"]
    tie: float
    null: Float[Host, " N"]
    leak: Float[Host, " C"]  # L null, which is zero away from the tied vertices


def find_ground(
    matrix: Sparse, fronts: Fronts, component: Int[Host, " N"], round_off: float
) -> Ground | None:
    """None if the tied matrix is still nearly singular, as very weak edges leave it."""
    degrees, size = matrix.diagonal(), len(component)
    order = np.lexsort((-degrees, component))
    tied = order[np.diff(component[order], prepend=-1) > 0]
    tie = float(degrees.max()) or 1.0
    loads = np.c_[
        np.bincount(tied, minlength=size), np.random.default_rng(0).random(size)
    ]
    try:
        with np.errstate(all="ignore"):
            factor = SparseFactor(fronts, (degrees + tie * loads[:, 0])[:, None, None])
            null, probe = tie * factor.solve(loads[:, None])[:, 0].T
    except np.linalg.LinAlgError:
        return None
    if not np.abs(probe).max() < _MOST_CONDITION:
        return None
    leak = 1 - null[tied]
    leak *= tie * (leak > 2 * round_off * np.bincount(component, null**2))
    return Ground(matrix, component, tied, tie, null, leak)


class GroundedFactor(SparseFactor):
    def __init__(
        self,
        fronts: Fronts,
        diagonal: Inexact[Host, "N b b"],
        scale: complex | float,
        ground: Ground,
        small: Inexact[Host, "N b b"],
    ) -> None:
        """``diagonal`` is the whole matrix's, and ``small`` is B."""
        self.ground, tied, flip = ground, ground.tied, np.eye(small.shape[1])[::-1]
        loads = np.zeros_like(diagonal)
        loads[tied] = scale * ground.tie * flip
        super().__init__(fronts, diagonal + loads, scale)
        self.modes = super().solve(loads)
        image = ground.null[:, None, None] * small
        image[tied] += scale * ground.leak[:, None, None] * flip
        capacitance = self._gathered(image) / ground.null[tied, None, None]
        self.core = np.linalg.inv(capacitance)[ground.component]
        self.logdet += np.linalg.slogdet(capacitance)[1].sum()
        self.logdet -= tied.size * self.b * np.log(abs(scale) * ground.tie)

    def _gathered(self, rhs: Inexact[Host, "N given k"]) -> Inexact[Host, "C b k"]:
        terms = self.modes[:, : rhs.shape[1]].mT @ rhs
        flat = terms.reshape(len(terms), -1)
        totals = dense.totals(flat, self.ground.component, len(self.ground.tied))
        return totals.reshape(-1, *terms.shape[1:])

    def solve(self, rhs: Inexact[Host, "N given k"]) -> Inexact[Host, "N b k"]:
        gathered = self._gathered(rhs)[self.ground.component]
        return super().solve(rhs) + self.modes @ self.core @ gathered

    def selected_inverse(self, product: bool = False) -> Selected:
        tied, matrix = super().selected_inverse(product), self.ground.matrix
        first, last = (self.modes[:, :1] @ self.core)[:, 0], self.modes[:, -1]
        around = self.scale * (matrix @ last - matrix.diagonal()[:, None] * last)
        diagonal, across, near = (
            np.sum(first * part, axis=1) for part in (self.modes[:, 0], last, around)
        )
        total = None if tied.product is None else tied.product + near
        return Selected(tied.diagonal + diagonal, tied.across + across, total)

    def colour(self, white: Float[Host, "N 1 k"]) -> Float[Host, "N 1 k"]:
        draws = super().colour(white)
        # Each draw is its component's mode, times a normal that cutting the tie widens.
        ground = self.ground
        anchor = draws[ground.tied] / self.modes[ground.tied]
        gain = np.sqrt(
            1
            + self.core[ground.tied] * self.modes[ground.tied] * self.scale * ground.tie
        )
        return draws + self.modes * ((gain - 1) * anchor)[ground.component]
