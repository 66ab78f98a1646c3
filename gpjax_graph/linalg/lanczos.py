"""The lowest eigenpairs of a large sparse positive semi-definite matrix."""

import numpy as np
from jaxtyping import Float

from gpjax_graph.linalg.sparse.factor import SparseFactor
from gpjax_graph.linalg.sparse.fronts import Fronts
from gpjax_graph.resources import progress
from gpjax_graph.typing import Host, Sparse

_TOLERANCE = 1e-10
_MOST_RESTARTS = 200


class ShiftInvert:
    """Block Lanczos on (A + σI)⁻¹ with thick restarts.

    Blocks keep the orthogonalisation in matrix products, where ARPACK works one
    vector at a time.
    """

    def __init__(self, matrix: Sparse, fronts: Fronts, count: int) -> None:
        self.matrix, self.fronts, self.size = matrix, fronts, matrix.shape[0]
        # About the smallest that the last wanted eigenvalue can be: that of a path.
        share = max((count / self.size) ** 2, 1e-7)
        self.shift = share * float(np.median(matrix.diagonal()))
        self.rng = np.random.default_rng(0)

    def _factorise(self, shift: float) -> SparseFactor:
        return SparseFactor(self.fronts, self.matrix.diagonal()[:, None, None] + shift)

    def count_below(self, value: float) -> int:
        """Exactly, since Lanczos can miss repeats."""
        return self._factorise(-value).count_negative()

    def lowest(
        self, count: int, block: int
    ) -> tuple[Float[Host, " count"], Float[Host, "count N"]]:
        """Eigenvalues and eigenvectors (rows); finds ``block`` copies of a repeat."""
        solve = self._factorise(self.shift).solve
        room = room_needed(count, block)
        basis, projected = np.empty((room, self.size)), np.zeros((room, room))
        start = self.rng.standard_normal((block, self.size))
        basis[:block] = self._orthonormal(start, basis[:0])[0]
        done = coupled = 0
        with progress("Lowest eigenpairs", total=count) as bar:
            for _ in range(_MOST_RESTARTS):
                while done + 2 * block <= room:
                    new, done = slice(done, done + block), done + block
                    image = np.ascontiguousarray(solve(basis[new].T[:, None])[:, 0].T)
                    known = basis[:done]
                    overlap = image @ known[coupled:].T
                    image -= overlap @ known[coupled:]
                    projected[new, coupled:done] = overlap
                    basis[done : done + block], tail = self._orthonormal(image, known)
                    coupled = new.start
                values, rotation = np.linalg.eigh(projected[:done, :done])
                values, rotation = values[::-1], rotation[:, ::-1]
                errors = np.linalg.norm(tail @ rotation[-block:, :count], axis=0)
                settled = errors <= _TOLERANCE * values[:count] + 1e-15 * values[0]
                bar.update(int(settled.sum()) - bar.n)
                keep = count if settled.all() else count + (done - count) // 4
                mixing = np.ascontiguousarray(rotation[:, :keep].T)
                for at in range(0, self.size, 8192):
                    part = basis[:, at : at + 8192]
                    part[:keep] = mixing @ part[:done]
                if settled.all():
                    del part, known
                    basis.resize((count, self.size), refcheck=False)
                    return np.array([v @ (self.matrix @ v) for v in basis]), basis
                basis[keep : keep + block] = basis[done : done + block]
                projected[:] = 0
                projected[range(keep), range(keep)] = values[:keep]
                done, coupled = keep, 0
        raise RuntimeError(
            f"The lowest {count} eigenpairs did not converge, because the eigenvalues "
            "around that number are too close together. Try another num_eigenpairs."
        )

    def _orthonormal(
        self, rows: Float[Host, "block N"], known: Float[Host, "known N"]
    ) -> tuple[Float[Host, "block N"], Float[Host, "block block"]]:
        """Orthonormal rows Q, orthogonal to ``known``, and Q · rowsᵀ."""
        result = rows
        for _ in range(8):
            before = np.linalg.norm(result, axis=1).max()
            result = result - (result @ known.T) @ known
            squares, axes = np.linalg.eigh(result @ result.T)
            lost = squares <= 1e-14 * before**2
            result = (axes / np.sqrt(np.where(lost, np.inf, squares))).T @ result
            result[lost] = self.rng.standard_normal((lost.sum(), self.size))
            result[lost] /= np.sqrt(self.size)
            if squares[0] > 1e-3 * before**2:
                break
        return result, result @ rows.T


def room_needed(count: int, block: int) -> int:
    """Vectors held at once."""
    return 2 * count + 8 * block
