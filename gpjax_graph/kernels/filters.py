"""Filters map eigenvalues to weights; only the weights' ratios matter."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Float

from gpjax_graph.bases.eigen import BuiltIn
from gpjax_graph.checks import is_traced
from gpjax_graph.typing import Array


def _peak(values: Float[Array, " m"]) -> Any:
    """A scale to divide by. It cancels later, so it needs no derivative."""
    return jax.lax.stop_gradient(values.max()) if is_traced(values) else values.max()


def _from_logs(logs: Float[Array, " m"]) -> Float[Array, " m"]:
    return logs.__array_namespace__().exp(logs - _peak(logs))


class Matern(BuiltIn):
    """(2ν/ℓ² + λ)^(-ν) (Borovitskiy et al., 2021), in logs against overflow."""

    lengthscale: Any
    smoothness: Any

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        reach = self.lengthscale**2 / (2 * self.smoothness)
        stretched = reach * eigenvalues
        return _from_logs(
            -self.smoothness * stretched.__array_namespace__().log1p(stretched)
        )


class Diffusion(BuiltIn):
    """exp(-ℓ²λ/2) (Kondor and Lafferty, 2002)."""

    lengthscale: Any

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        return _from_logs(-(self.lengthscale**2) / 2 * eigenvalues)


class RandomWalk(BuiltIn):
    """(a - λ)^p (Smola and Kondor, 2003), with a = largest + margin."""

    largest: Any
    margin: Any
    p: int = eqx.field(static=True)

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        distance = self.largest - eigenvalues + self.margin
        return (distance / _peak(abs(distance))) ** self.p
