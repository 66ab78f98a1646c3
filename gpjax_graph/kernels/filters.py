"""Filters map eigenvalues to weights; only the weights' ratios matter."""

from typing import ClassVar

import equinox as eqx
import numpy as np
import scipy.linalg
from jaxtyping import Float

from gpjax_graph.bases.base import BuiltIn, Span
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Given, Host, Scalar


def _exponentials(values: Float[Host, " m"]) -> Float[Host, "k last"]:
    """Spans exp(-sλ) for every s, and so their mixtures, the Matérn filters.

    The lowest eigenvalues are left out: they are few, and would need many directions.
    """
    above = values - values[0]
    above = above[np.searchsorted(above, 1e-6 * above[-1], "right") + 32 :]
    if len(above) < 300:
        return np.empty((0, 0))
    rates = np.r_[0, np.geomspace(0.01 / above[-1], 40 / above[0], 150)]
    _, sizes, directions = scipy.linalg.svd(np.exp(-np.outer(rates, above)), False)
    return directions[sizes > 1e-14 * sizes[0]]


def _from_logs(logs: Float[Array, " m"]) -> Float[Array, " m"]:
    return logs.__array_namespace__().exp(logs - dense.constant(logs.max()))


class Matern(BuiltIn):
    """(2ν/ℓ² + λ)^(-ν) (Borovitskiy et al., 2021), in logs against overflow."""

    lengthscale: Given[Array]
    smoothness: Given[Array]
    span: ClassVar[Span] = _exponentials

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        stretched = self.lengthscale**2 / (2 * self.smoothness) * eigenvalues
        logs = stretched.__array_namespace__().log1p(stretched)
        return _from_logs(-self.smoothness * logs)


class Diffusion(BuiltIn):
    """exp(-ℓ²λ/2) (Kondor and Lafferty, 2002)."""

    lengthscale: Given[Array]
    span: ClassVar[Span] = _exponentials

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        return _from_logs(-(self.lengthscale**2) / 2 * eigenvalues)


KNOTS = np.array([0, 0.02, 0.1, 0.3, 0.6, 0.9, 1, 1.1, 1.4, 2])


def _hats(values: Float[Array, " m"]) -> Float[Array, "m knots"]:
    interp = dense.namespace(values).interp
    return dense.namespace(values).stack(
        [interp(values, KNOTS, row) for row in np.eye(len(KNOTS))], 1
    )


def _hat_span(values: Float[Host, " m"]) -> Float[Host, "k m"]:
    hats = _hats(values).T
    return hats[hats.any(axis=1)]


class Hats(BuiltIn):
    """Straight lines between a weight at each of ``KNOTS``."""

    weights: Given[Array]
    span: ClassVar[Span] = _hat_span

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        return (_hats(eigenvalues) * self.weights).sum(axis=1)


class RandomWalk(BuiltIn):
    """(a - λ)^p (Smola and Kondor, 2003), with a = largest + margin."""

    largest: Scalar
    margin: Given[Array]
    p: int = eqx.field(static=True)

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        distance = self.largest - eigenvalues + self.margin
        return (distance / dense.constant(abs(distance).max())) ** self.p
