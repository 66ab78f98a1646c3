"""Powers of M = I + reach · L: their products, diagonals and square roots."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from jaxtyping import Float, Int

from gpjax_graph.linalg import dense
from gpjax_graph.linalg.iterative import columns
from gpjax_graph.linalg.iterative.krylov import Accuracy, System
from gpjax_graph.linalg.iterative.matrix import Padded
from gpjax_graph.linalg.iterative.sampling import Noise, Signs, Stream
from gpjax_graph.typing import Array, Host, Scalar, Sparse

ROUGH = Accuracy(1e-4, 1e-2)
_MOST_PATHS = 2**23  # held at once, in counting triangles


@columns.compiled
def _product(matrix: Padded, x: Float[Array, "N k"]) -> Float[Array, "N k"]:
    return matrix @ x


class Powers:
    """L has no positive entry off its diagonal."""

    def __init__(self, matrix: Sparse) -> None:
        self.matrix, self.size = matrix, matrix.shape[0]
        self.degrees = matrix.diagonal()
        self._laplacian = columns.everywhere(Padded.of(matrix))

    def multiply(self, x: Float[Array, "N k"]) -> Float[Array, "N k"]:
        """L x."""
        return columns.in_blocks(functools.partial(_product, self._laplacian), x, ())

    def raised(self, x: Float[Array, "N k"], reach: Scalar, power: int) -> list[Array]:
        """x, M x, and so on to M^power x."""
        found = [x]
        for _ in range(power):
            found.append(found[-1] + reach * self.multiply(found[-1]))
        return found

    def system(
        self, reach: Scalar, power: int = 1, added: Float[Array, " N"] | None = None
    ) -> System:
        added = np.zeros(self.size) if added is None else added
        own = (1 + reach * self.degrees) ** power
        condition = 2**power * own.mean()
        return System(self._laplacian, reach, power, added, own + added, condition)

    def smoothed(
        self, x: Float[Array, "N k"], reach: Scalar, power: int, accuracy: Accuracy
    ) -> Float[Array, "N k"]:
        """M^(-power) x, one power at a time, since M is the better conditioned."""
        for _ in range(power):
            x = self.system(reach).solve(x, accuracy)
        return x

    def coloured(
        self, white: Float[Array, "N k"], reach: Scalar, power: int, accuracy: Accuracy
    ) -> Float[Array, "N k"]:
        """From the draws of ``root`` to those of N(0, M^(-power))."""
        return self.smoothed(white, reach, (power + 1) // 2, accuracy)

    def diagonal(self, reach: Scalar, power: int) -> Float[Array, " N"]:
        """Of M^power."""
        names = "degrees", "_squares", "_cubes"
        return 1 + sum(
            math.comb(power, k) * reach**k * getattr(self, names[k - 1])
            for k in range(1, power + 1)
        )

    @functools.cached_property
    def _squares(self) -> Float[Host, " N"]:
        return self.matrix.power(2).sum(axis=1)

    @functools.cached_property
    def _cubes(self) -> Float[Host, " N"]:
        """Edges point to the end with more neighbours, so hubs make few paths."""
        rank = np.argsort(np.argsort(np.diff(self.matrix.indptr), kind="stable"))
        entries, degrees = self.matrix.tocoo(), self.degrees
        up = rank[entries.row] < rank[entries.col]
        ends = entries.row[up], entries.col[up]
        edges = sp.csr_array((entries.data[up], ends), self.matrix.shape)
        back, triangles = edges.T.tocsr(), np.zeros(self.size)
        fan = np.diff(edges.indptr)
        paths = np.cumsum((edges + back).astype(bool) @ fan) // _MOST_PATHS
        for rows in np.split(np.arange(self.size), np.flatnonzero(np.diff(paths)) + 1):
            outer = (edges[rows] @ edges).multiply(edges[rows])
            middle = (back[rows] @ edges).multiply(edges[rows])
            triangles += outer.sum(axis=0)
            triangles[rows] += outer.sum(axis=1) + middle.sum(axis=1)
        pairs = self.matrix.power(2) @ degrees + 2 * degrees * self._squares
        return pairs - 2 * degrees**3 + 2 * triangles

    @functools.cached_property
    def _edges(self) -> tuple[Padded, Int[Array, "2 E"], Float[Array, " E"]]:
        """The incidence matrix, and each edge's ends and weight."""
        upper = sp.triu(self.matrix, 1, format="coo")
        ends, count = np.array(upper.coords), upper.nnz
        parts = np.tile([1.0, -1.0], count), ends.T.ravel(), 2 * np.arange(count + 1)
        incidence = sp.csc_array(parts, (self.size, count)).tocsr()
        return columns.everywhere((Padded.of(incidence), ends, -upper.data))

    @functools.cached_property
    def _is_dominant(self) -> bool:
        return bool((self.matrix.sum(axis=1) >= -1e-12 * self.degrees).all())

    def root(self, reach: Scalar, power: int) -> Callable[[Noise, int], Array]:
        """From noise and a count to draws of covariance M, or I if power is even."""
        mixer: _White | _Root = _White(self.degrees)
        if power % 2:
            v = np.ones((self.size, 1))
            if not self._is_dominant:
                v = self.smoothed(v, reach, 1, Accuracy(1e-2, 0.5 / self.size**0.5))
            own = dense.root_of(self.raised(v, reach, 1)[1] / v)
            mixer = _Root(*self._edges, reach, v, own)

        def draws(noise: Noise, count: int) -> Float[Array, "N count"]:
            mix = functools.partial(_mixed, (mixer, noise))
            return columns.in_blocks(mix, np.arange(count)[None], (mixer, noise))

        return draws

    def signs(self, block: int | Scalar, power: int) -> Signs:
        """Enough for ``root``."""
        edges = len(self._edges[2]) if power % 2 else 0
        return Signs.of(Stream.FIELD, block, self.size + edges)


class _White(NamedTuple):
    like: Float[Array, " N"]

    def __call__(self, noise: Noise, numbers: Int[Array, "1 k"]) -> Array:
        return noise(numbers, slice(0, len(self.like)))


class _Root(NamedTuple):
    """With any v > 0 for which M v ≥ 0, M is a sum of squares on edges and vertices."""

    incidence: Padded
    ends: Int[Array, "2 E"]
    weights: Float[Array, " E"]
    reach: Scalar
    v: Float[Array, "N 1"]
    own: Float[Array, "N 1"]

    def __call__(self, noise: Noise, numbers: Int[Array, "1 k"]) -> Array:
        size, count, v = len(self.v), len(self.weights), self.v
        strengths = self.reach * self.weights[:, None] * v[self.ends].prod(axis=0)
        flows = strengths**0.5 * noise(numbers, slice(size, size + count))
        return self.own * noise(numbers, slice(0, size)) + self.incidence @ flows / v


@columns.compiled
def _mixed(shared: tuple[_White | _Root, Noise], numbers: Int[Array, "1 k"]) -> Array:
    return shared[0](shared[1], numbers)
