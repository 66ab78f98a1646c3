"""Filters map eigenvalues to weights; only the weights' ratios matter."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from gpjax_graph.typing import Array


def _from_logs(logs: Float[Array, " m"]) -> Float[Array, " m"]:
    return jnp.exp(logs - jax.lax.stop_gradient(logs.max()))


class Matern(eqx.Module):
    """(2ν/ℓ² + λ)^(-ν) (Borovitskiy et al., 2021), in logs against overflow."""

    lengthscale: Any
    smoothness: Any
    always_valid: ClassVar[bool] = True

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        reach = self.lengthscale**2 / (2 * self.smoothness)
        return _from_logs(-self.smoothness * jnp.log1p(reach * eigenvalues))


class Diffusion(eqx.Module):
    """exp(-ℓ²λ/2) (Kondor and Lafferty, 2002)."""

    lengthscale: Any
    always_valid: ClassVar[bool] = True

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        return _from_logs(-(self.lengthscale**2) / 2 * eigenvalues)


class RandomWalk(eqx.Module):
    """(a - λ)^p (Smola and Kondor, 2003), with a = largest + margin."""

    largest: Any
    margin: Any
    p: int = eqx.field(static=True)
    always_valid: ClassVar[bool] = True

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Float[Array, " m"]:
        distance = self.largest - eigenvalues + self.margin
        return (distance / jax.lax.stop_gradient(jnp.abs(distance).max())) ** self.p
