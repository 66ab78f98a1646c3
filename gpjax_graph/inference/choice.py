"""Picks the cheapest method that applies. Costs are rough seconds for a whole fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gpjax.parameters import val

from gpjax_graph.bases import poles, spectrum
from gpjax_graph.bases.domain import StaticDomain
from gpjax_graph.bases.structure import elimination
from gpjax_graph.checks import is_traced, require_x64
from gpjax_graph.inference.dense import DensePosterior
from gpjax_graph.inference.posterior import Draws, GraphPosterior
from gpjax_graph.inference.precision import PrecisionPosterior, require_factor_memory
from gpjax_graph.inference.spectral import (
    ComplementPosterior,
    GramPosterior,
    WeightPosterior,
)
from gpjax_graph.inference.trust import MOST_CONDITION
from gpjax_graph.kernels import AbstractGraphKernel, GraphKernel
from gpjax_graph.kernels.parameters import frozen_whole_value
from gpjax_graph.linalg import cholmod
from gpjax_graph.resources import TooLargeError, memory_budget, require_memory

_STEPS = 25
_FLOPS = 1e11
# Below this, compiling takes longer than any method computes.
_SMALLEST_SPARSE = 1000
# Up to this size a fit that leaves the trusted region carries on with eigenpairs.
_LARGEST_RESCUE = 10_000
FREEZE = "GraphKernel(graph, smoothness=paramax.non_trainable(PositiveReal(2.0)))"


class ResolventPosterior(DensePosterior):
    @property
    def solver(self) -> str:
        return "resolvent"

    def _draws(self, state: Any, count: int, key: Any, num_features: Any) -> Draws:
        require_eigenpairs(self.prior.kernel)
        exact = GramPosterior(self.prior, self.likelihood, self.train_data)
        return exact._draws(exact._factorise(), count, key, num_features)


def require_eigenpairs(kernel: Any) -> None:
    """Sample functions need every vertex at once, which resolvents do not give."""
    domain = kernel.domain
    if not domain.uses_eigen():
        require_memory(
            spectrum.decomposition_bytes(domain.laplacian),
            f"Sampling functions on {domain.size:,} vertices through eigenpairs",
            "Sample at chosen vertices with posterior(x).sample(key, (count,)), or let "
            f"the precision solver sample the whole graph: {FREEZE}.",
        )
    domain.eigen()


def precision_obstacle(kernel: Any) -> str | None:
    """Why the precision solver does not apply to this kernel, if it does not."""
    if type(kernel) is not GraphKernel or not isinstance(kernel.domain, StaticDomain):
        return f"a GraphKernel on a concrete graph, alone: kernel = {FREEZE}"
    if frozen_whole_value(kernel.smoothness) not in MOST_CONDITION:
        return (
            "a smoothness of 1, 2 or 3, frozen before the prior is built: "
            f"kernel = {FREEZE}"
        )
    if kernel.normalise != "mean" or kernel.domain.num_eigenpairs:
        return f"normalise='mean' and no num_eigenpairs: kernel = {FREEZE}"
    if not cholmod.is_installed():
        return "the extra 'sparse': in the project's folder, pip install '.[sparse]'"
    return None


def precision_smoothness(prior: Any, other_seconds: Any) -> int | None:
    """The smoothness if the precision solver is to be used, and otherwise None."""
    kernel, obstacle = prior.kernel, precision_obstacle(prior.kernel)
    if prior.solver == "precision":
        if obstacle:
            raise ValueError(f"solver='precision' needs {obstacle}")
    elif prior.solver == "spectral" or obstacle or kernel.domain.basis != "auto":
        return None
    smoothness = frozen_whole_value(kernel.smoothness)
    assert smoothness is not None
    if prior.solver == "auto":
        if kernel.num_vertex < _SMALLEST_SPARSE:
            return None
        # With no alternative, the precision solver's own errors are the helpful ones.
        if np.isfinite(alternative := other_seconds()) and (
            not jax.config.jax_enable_x64
            or precision_seconds(kernel.domain.laplacian, smoothness) > alternative
        ):
            return None
    require_x64("The precision solver")
    return smoothness


def precision_seconds(laplacian: Any, smoothness: int) -> float:
    try:
        require_factor_memory(laplacian, smoothness)
    except TooLargeError:
        return np.inf
    order = elimination(laplacian, smoothness)
    return 0.3 + _STEPS * (order.entries / 1e7 + order.flops / 2e10)


def _eigen_method(
    prior: Any, likelihood: Any, data: Any
) -> tuple[GraphPosterior, float]:
    kernel, n = prior.kernel, data.n
    size, truncated = kernel.num_vertex, getattr(kernel.domain, "num_eigenpairs", None)
    m = len(kernel.domain.eigen().values) if truncated else size
    vertices = kernel.vertices_of(data.X)
    uniform = (
        kernel.normalise == "mean"
        and jnp.size(val(likelihood.obs_stddev)) == 1
        and not is_traced(vertices)
    )
    parts = prior, likelihood, data
    options: list[tuple[GraphPosterior, float]] = [
        (GramPosterior(*parts), n**3 + 1.5 * n**2 * m)
    ]
    if m < n:
        options.append(
            (WeightPosterior(*parts), 4 * m**3 + (0 if uniform else 6 * n * m**2))
        )
    if uniform and m == size and n <= size:
        unobserved = np.flatnonzero(np.bincount(vertices, minlength=size) == 0)
        if (k := len(unobserved)) == size - n:
            options.append(
                (ComplementPosterior(*parts, unobserved), 3 * k**3 + 6 * k**2 * m)
            )
    posterior, flops = min(options, key=lambda option: option[1])
    return posterior, _STEPS * flops / _FLOPS


def _distinct(kernel: Any, data: Any) -> int:
    vertices = kernel.vertices_of(data.X)
    return data.n if is_traced(vertices) else len(np.unique(vertices))


def spectral_seconds(prior: Any, likelihood: Any, data: Any) -> float:
    domain, count = prior.kernel.domain, _distinct(prior.kernel, data)
    if domain.uses_eigen(count):
        steps = _eigen_method(prior, likelihood, data)[1]
        return spectrum.decomposition_seconds(domain.laplacian) + steps
    if (
        2 * poles.block_bytes(count) > memory_budget()
        or poles.factor_bytes(domain.laplacian) > memory_budget()
    ):
        return np.inf
    return (
        2 * poles.sweep_seconds(domain.laplacian, count)
        + 3 * _STEPS * data.n**3 / _FLOPS
    )


def plan(prior: Any, likelihood: Any, data: Any) -> GraphPosterior:
    """The posterior to use, not yet factorised."""
    kernel = prior.kernel
    smoothness = precision_smoothness(
        prior, lambda: spectral_seconds(prior, likelihood, data)
    )
    if smoothness is not None:
        rescue = (
            prior.solver == "auto"
            and kernel.num_vertex <= _LARGEST_RESCUE
            and kernel.domain.can_decompose()
        )
        sparse = PrecisionPosterior(prior, likelihood, data, smoothness, rescue)
        if not rescue or sparse.is_trusted():
            return sparse
        kernel.domain.eigen()
    posterior: GraphPosterior
    if not isinstance(kernel, AbstractGraphKernel):
        posterior = DensePosterior(prior, likelihood, data)
    elif kernel.domain.uses_eigen(count := _distinct(kernel, data)):
        posterior = _eigen_method(prior, likelihood, data)[0]
    else:
        obstacle = precision_obstacle(kernel)
        remedy = (
            f"The precision solver would do, but needs {obstacle}. " if obstacle else ""
        )
        require_memory(
            1.25 * poles.block_bytes(count),
            f"Conditioning on {count:,} of {kernel.num_vertex:,} vertices",
            remedy + "Or use fewer observations, inducing vertices or num_eigenpairs=.",
        )
        posterior = ResolventPosterior(prior, likelihood, data)
    if isinstance(posterior, DensePosterior):
        work = f"The Gram matrix of {data.n:,} observations"
        require_memory(40.0 * data.n**2, work, "Use fewer, or inducing vertices.")
    return posterior
