"""A parameterisation of the noise without softplus's plateau.

With many observations, L-BFGS's early steps can take the noise to almost zero while the
lengthscale is still short. Softplus is flat there, so the fit never comes back, and it
reports success far from the optimum.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from gpjax.parameters import NonNegativeReal, PositiveReal
from jaxtyping import Float

from gpjax_graph.fixed import is_frozen
from gpjax_graph.typing import Array

_KNEE = 1 / 50  # of the starting value


class ReflectedSoftplus(paramax.AbstractUnwrappable):
    """Softplus down to ``knee``; below it, the tangent there, reflected at zero."""

    _unconstrained: Any
    knee: Any

    def unwrap(self) -> Float[Array, "..."]:
        return _reflected(self._unconstrained, self.knee)


@jax.jit
def _reflected(raw: Array, knee: Array) -> Array:
    knee = jax.lax.stop_gradient(knee)
    tangent = jax.nn.softplus(knee) + jax.nn.sigmoid(knee) * (raw - knee)
    return jnp.where(raw >= knee, jax.nn.softplus(raw), jnp.abs(tangent))


def without_plateau(likelihood: Any) -> Any:
    """The same likelihood, with the same value and gradient where it starts."""
    stddev = likelihood.obs_stddev
    if type(stddev) not in (NonNegativeReal, PositiveReal) or is_frozen(stddev):
        return likelihood
    (raw,), (knee,) = map(
        jax.tree.leaves, (stddev, PositiveReal(_KNEE * stddev.unwrap()))
    )
    reflected = ReflectedSoftplus(raw, knee)
    return eqx.tree_at(lambda tree: tree.obs_stddev, likelihood, reflected)
