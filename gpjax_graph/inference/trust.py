"""Where the precision solver is accurate, and what happens outside that region."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpjax_graph.checks import refuse_if
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.typing import Array

# Errors grow like 1e-16 times the condition number (λmax / t)^ν. At ν = 1 the
# normaliser, a derivative of a log-determinant, goes first.
MOST_CONDITION = {1: 1e8, 2: 1e10, 3: 1e10}
MOST_SIGNAL_TO_NOISE = 1e9


class Region(NamedTuple):
    smoothness: int
    least_u: float  # u = log(2ν / ℓ²)

    @property
    def longest_lengthscale(self) -> float:
        return math.sqrt(2 * self.smoothness / math.exp(self.least_u))

    def describe(self) -> str:
        return (
            "the precision solver's trusted region, which for this graph at smoothness "
            f"{self.smoothness} is lengthscale <= {self.longest_lengthscale:.4g} and "
            f"variance / noise variance <= {MOST_SIGNAL_TO_NOISE:g}. Beyond it the "
            "precision matrix is too ill-conditioned. Use a lower smoothness, a trend "
            "in the mean function, a bounded lengthscale (SigmoidBounded), or "
            "GraphPrior(..., solver='spectral')."
        )

    def excess(self, u: Any, variance: Any, noise: Any) -> Array:
        """How far outside these parameters are, in logs; 0 inside."""
        floor = variance / MOST_SIGNAL_TO_NOISE
        quietest = jnp.clip(jnp.min(noise), 1e-100, 1e100)
        too_quiet = jnp.log(jnp.maximum(floor, quietest) / quietest)
        return jnp.maximum(self.least_u - u, 0) + too_quiet

    def nearest(self, u: Any, variance: Any, noise: Any) -> tuple[Array, Array, Array]:
        """Parameters inside the region, which are safe to factorise with."""
        usable = jnp.isfinite(u + variance + jnp.sum(noise))
        u, variance, noise = (jnp.where(usable, x, 1.0) for x in (u, variance, noise))
        noise = jnp.maximum(noise, variance / MOST_SIGNAL_TO_NOISE)
        return jnp.clip(u, self.least_u, self.least_u + 200), variance, noise

    def require(self, value: Any, excess: Array) -> Any:
        message = (
            f"These parameters are outside {self.describe()} If they come from a fit, "
            "its optimum lies outside the region."
        )
        return refuse_if(value, ~(excess <= 0), message)


def trusted_region(laplacian: Laplacian, smoothness: int) -> Region:
    ratio = MOST_CONDITION[smoothness] ** (1 / smoothness)
    return Region(smoothness, math.log(laplacian.upper_bound / ratio))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def guarded(region: Region, stiffness: float, value: Array, excess: Array) -> Array:
    """``value`` inside the region. Outside: an error, or a penalty if differentiated.

    The penalty is smooth, so a line search can step back from it. A fit whose optimum
    is outside ends just outside, where using the model raises.
    """
    return region.require(value, excess)


@guarded.defjvp
def _guarded_jvp(region: Region, stiffness: float, primals: Any, tangents: Any) -> Any:
    def warn(excess: Any) -> None:
        # A line search that overshoots lands far outside; a fit that stays, just so.
        if 0 < excess < 0.05:
            message = f"The fit is pressing against the edge of {region.describe()}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    jax.debug.callback(
        lambda excess: warn(np.asarray(excess)), primals[1].astype("float32")
    )
    return jax.jvp(
        lambda value, excess: value - stiffness * excess**2, primals, tangents
    )
