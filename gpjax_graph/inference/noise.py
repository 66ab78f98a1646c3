"""A parameterisation of the noise without softplus's plateau.

L-BFGS's early steps can take the noise to almost zero while the
lengthscale is still short. Softplus is flat there, so the fit never comes back, and it
reports success far from the optimum.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from gpjax.likelihoods import Gaussian
from gpjax.parameters import NonNegativeReal, PositiveReal
from jaxtyping import Float

from gpjax_graph.fixed import is_frozen
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array

_KNEE = 1 / 50  # of the starting value


class ReflectedSoftplus(NonNegativeReal):
    """Softplus down to ``knee``; below it, the tangent there, reflected at zero."""

    knee: Array

    def __init__(self, start: NonNegativeReal | PositiveReal) -> None:
        self._unconstrained = start._unconstrained
        self.knee = _knee(self._unconstrained)

    def unwrap(self) -> Float[Array, "..."]:
        return _reflected(self._unconstrained, self.knee)


def _knee(raw: Array) -> Array:
    xp = dense.namespace(raw := dense.plain(raw))
    value = xp.maximum(_KNEE * xp.logaddexp(dense.constant(raw), 0), 1e-30)
    return dense.exported(value + xp.log(-xp.expm1(-value)))


@jax.jit
def _reflected(raw: Array, knee: Array) -> Array:
    knee = jax.lax.stop_gradient(knee)
    tangent = jax.nn.softplus(knee) + jax.nn.sigmoid(knee) * (raw - knee)
    return jnp.where(raw >= knee, jax.nn.softplus(raw), jnp.abs(tangent))


def without_plateau(likelihood: Gaussian) -> Gaussian:
    """The same likelihood, with the same value and gradient where it starts."""
    stddev = likelihood.obs_stddev
    if type(stddev) not in (NonNegativeReal, PositiveReal) or is_frozen(stddev):
        return likelihood
    return eqx.tree_at(lambda x: x.obs_stddev, likelihood, ReflectedSoftplus(stddev))
