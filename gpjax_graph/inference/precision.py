"""Exact regression through the sparse precision matrix of a whole-number Matérn kernel.

With M = I + L/t and t = 2ν/ℓ², the prior covariance is scale · M^(-ν), where scale
makes the mean variance σ². Observations add d = scale / noise to the diagonal, and the
posterior covariance is scale · P⁻¹ with P = M^ν + diag(d).
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from gpjax.parameters import val
from jaxtyping import Float, Int

from gpjax_graph.bases.eigen import eigen_basis
from gpjax_graph.bases.structure import elimination, fronts, known_elimination
from gpjax_graph.checks import is_traced
from gpjax_graph.inference.posterior import Draws, GraphPosterior, loo_densities
from gpjax_graph.inference.spectral import gram_evidence
from gpjax_graph.inference.trust import Region, guarded, trusted_region
from gpjax_graph.laplacian import NOT_SEMIDEFINITE, Laplacian
from gpjax_graph.linalg import cholmod, host, precision
from gpjax_graph.linalg.frontal import buffer_size
from gpjax_graph.linalg.gaussian import log_density
from gpjax_graph.linalg.precision import PrecisionMatrix
from gpjax_graph.linalg.shifted import ShiftedLaplacian
from gpjax_graph.resources import TooLargeError, require_memory
from gpjax_graph.typing import Array

_ALTERNATIVES = (
    "The graph has no small separators, or has hubs. Use a lower smoothness or a "
    "sparser graph, or, on up to some 20,000 vertices, solver='spectral'."
)


def require_factor_memory(laplacian: Laplacian, smoothness: int) -> None:
    """The factor, the values on its pattern, and the fronts of the selected inverse."""
    work = f"The sparse factor of this graph at smoothness {smoothness}"
    if (known := known_elimination(laplacian)) is not None and smoothness > 1:
        # Powers only add fill, so a hopeless graph need not be ordered twice.
        require_memory(24 * known.entries, f"{work}, and even at 1,", _ALTERNATIVES)
    entries = elimination(laplacian, smoothness).entries
    require_memory(
        24 * entries + 12 * buffer_size(fronts(laplacian, smoothness)),
        work,
        _ALTERNATIVES,
    )
    if entries > cholmod.MOST_ENTRIES / 2:
        raise TooLargeError(
            f"{work} would have {entries:.2g} entries, beyond 32-bit indices. "
            + _ALTERNATIVES
        )


def _shifted(laplacian: Laplacian) -> ShiftedLaplacian:
    shifted, norm = ShiftedLaplacian(laplacian.matrix), laplacian.upper_bound
    slack = max(32 * laplacian.round_off, 1e-11) * norm
    if laplacian.lower_bound < -slack:
        try:
            shifted.pattern.logdet(shifted.values(float(np.log(slack))))
        except RuntimeError:
            raise ValueError(NOT_SEMIDEFINITE) from None
    return shifted


def _system(laplacian: Laplacian, smoothness: int) -> PrecisionMatrix:
    require_factor_memory(laplacian, smoothness)
    shifted, order = laplacian.derived(_shifted), fronts(laplacian, smoothness)
    return PrecisionMatrix(laplacian.matrix, shifted, smoothness, order)


@eqx.filter_jit
def _parameters(
    lengthscale: Any, variance: Any, smoothness: int
) -> tuple[Array, Array]:
    u = np.log(2 * smoothness) - 2 * jnp.log(val(lengthscale))
    return u.reshape(()).astype(float), jnp.reshape(val(variance), ()).astype(float)


_excess = jax.jit(Region.excess, static_argnums=0)


def judge(
    kernel: Any, smoothness: int, noise: Any
) -> tuple[Region, Array, Array, Array]:
    """The trusted region, u, the variance, and how far outside the region they are."""
    region = trusted_region(kernel.domain.laplacian, smoothness)
    u, variance = _parameters(kernel.lengthscale, kernel.variance, smoothness)
    return region, u, variance, _excess(region, u, variance, noise)


class Solution(NamedTuple):
    evidence: Float[Array, ""]
    alpha: Float[Array, "n p"]
    mean: Float[Array, "N p"]
    u: Float[Array, ""]
    d: Float[Array, " N"]
    scale: Float[Array, ""]
    noise: Float[Array, " n"]


class PrecisionPosterior(GraphPosterior):
    """``rescue`` lets a fit leave the trusted region by switching to eigenpairs."""

    smoothness: int = eqx.field(static=True)
    rescue: bool = eqx.field(static=True)

    @property
    def solver(self) -> str:
        return "precision"

    @property
    def _system(self) -> PrecisionMatrix:
        return self.prior.kernel.domain.laplacian.derived(_system, self.smoothness)

    @property
    def _vertices(self) -> Int[Array, " n"]:
        return self.prior.kernel.vertices_of(self.train_data.X)

    def _problem(self) -> tuple[Region, Array, tuple[Array, ...]]:
        noise = self._noise
        region, u, variance, excess = judge(self.prior.kernel, self.smoothness, noise)
        return region, excess, (self._vertices, u, variance, noise, self.residual)

    def is_trusted(self) -> bool:
        """False only if the parameters are known to be outside the region."""
        excess = judge(self.prior.kernel, self.smoothness, self._noise)[3]
        return is_traced(excess) or bool(excess <= 0)

    def _stiffness(self) -> float:
        return 100.0 * (self.train_data.y.size + 100)

    def _factorise(self) -> Solution:
        region, excess, problem = self._problem()
        problem = region.require(problem, excess)
        return _solve(self._system, region, *problem)

    def _evidence(self) -> Float[Array, ""]:
        region, excess, problem = self._problem()

        def sparse(*problem: Array) -> Array:
            return _solve(self._system, region, *problem).evidence

        if not self.rescue:
            return guarded(region, self._stiffness(), sparse(*problem), excess)
        # cond hashes its branches, and a bound method would hash our tracers.
        spectral = functools.partial(self._spectral_evidence)
        return jax.lax.cond(excess <= 0, sparse, spectral, *problem)

    def _spectral_evidence(
        self, vertices: Array, u: Array, variance: Array, noise: Array, residual: Array
    ) -> Array:
        domain = self.prior.kernel.domain
        laplacian, size = domain.laplacian, domain.size
        # Through a callback, so that nothing is decomposed unless this branch runs.
        (values,) = host.call(
            lambda _: [eigen_basis(laplacian, None).values],
            [(size,)],
            jax.lax.stop_gradient(u),
        )
        weights = jax.nn.softmax(-self.smoothness * jnp.log1p(values * jnp.exp(-u)))
        weights *= size * variance
        return gram_evidence(
            domain, vertices, weights, noise, residual, jnp.zeros((0, size))
        )

    def loo(self) -> Float[Array, " np"]:
        if self.state is not None:
            return super().loo()
        region, excess, problem = self._problem()
        state = _solve(self._system, region, *problem)
        inverse = self._inverse_diagonal(state)
        densities = loo_densities(state.alpha / inverse[:, None], 1 / inverse)
        return guarded(region, self._stiffness() / densities.size, densities, excess)

    def _inverse_diagonal(self, state: Solution) -> Float[Array, " n"]:
        variances = _marginals(self._system, state, self._vertices)[1]
        return (1 - variances / state.noise) / state.noise

    def _moments(self, state: Solution, x: Array, dense: bool) -> tuple[Array, Array]:
        vertices = self.prior.kernel.vertices_of(x)
        return (_joint if dense else _marginals)(self._system, state, vertices)

    def _draws(self, state: Solution, count: int, key: Any, num_features: Any) -> Draws:
        size, columns = state.mean.shape
        white = _white_noise(key, size, columns * count)
        settings = state.u, state.d
        noise = host.call(
            self._system.posterior_noise, [white.shape], white, *settings
        )[0]
        draws = jnp.sqrt(state.scale) * noise.reshape(size, columns, count)
        return _lookup(self.prior.kernel, state.mean[:, :, None] + draws)


def prior_draws(kernel: Any, smoothness: int, count: int, key: Any) -> Draws:
    region, u, variance, excess = judge(kernel, smoothness, jnp.inf)
    u = region.require(u, excess)
    require_factor_memory(kernel.domain.laplacian, 1)
    shifted = kernel.domain.laplacian.derived(_shifted)
    white = _white_noise(key, shifted.size, count)
    colour = functools.partial(precision.prior_noise, shifted, smoothness)
    noise = host.call(colour, [white.shape], white, u)[0]
    trace = precision.logdet_and_trace(shifted, smoothness, 0, u)[1]
    return _lookup(kernel, jnp.sqrt(variance * shifted.size / trace) * noise[:, None])


def prior_correlation(
    kernel: Any, smoothness: int, vertex: int
) -> Float[Array, " N"] | None:
    """Between one vertex and all; None outside the trusted region."""
    _, u, _, excess = judge(kernel, smoothness, jnp.inf)
    if excess > 0:
        return None
    system = kernel.domain.laplacian.derived(_system, smoothness)
    nothing = np.zeros(system.size)
    column = system.solve(np.eye(system.size, 1, -vertex), np.asarray(u), nothing)[0][
        :, 0
    ]
    variances = system.gradient(np.asarray(u), nothing)[1]
    return column / np.sqrt(variances * variances[vertex])


def _white_noise(key: Any, size: int, count: int) -> Float[Array, "N count"]:
    work = f"{count:,} samples on {size:,} vertices"
    require_memory(48.0 * size * count, work, "Draw fewer at a time.")
    return jax.random.normal(key, (size, count))


def _lookup(kernel: Any, draws: Float[Array, "N p samples"]) -> Draws:
    return lambda x: draws[kernel.vertices_of(x)]


def _scaled_mean(
    system: PrecisionMatrix, vertices: Array, *parts: Array
) -> tuple[Array, Array]:
    """The posterior mean over ``scale``, and d."""
    u, scale, noise, residual = parts
    d = jnp.zeros(system.size).at[vertices].add(scale / noise)
    pull = (
        jnp.zeros((system.size, residual.shape[1]))
        .at[vertices]
        .add(residual / noise[:, None])
    )
    return precision.solve(system, u, d, pull), d


def _energy(
    system: PrecisionMatrix, vertices: Array, mean: Array, *parts: Array
) -> Array:
    u, scale, noise, residual = parts
    half = precision.apply_shifted(system, u, mean, system.power // 2)
    roughness = jnp.sum(
        half * precision.apply_shifted(system, u, half, system.power % 2)
    )
    return (
        jnp.sum((residual - scale * mean[vertices]) ** 2 / noise[:, None])
        + scale * roughness
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _misfit(
    system: PrecisionMatrix, vertices: Array, mean: Array, *parts: Array
) -> Array:
    """rᵀΣ⁻¹r as the energy that the mean minimises.

    Errors in the mean enter only to second order, and its derivative not at all.
    """
    return _energy(system, vertices, mean, *parts)


@_misfit.defjvp
def _misfit_jvp(system: PrecisionMatrix, primals: Any, tangents: Any) -> Any:
    return jax.jvp(
        functools.partial(_energy, system, *primals[:2]), primals[2:], tangents[2:]
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(
    system: PrecisionMatrix,
    region: Region,
    vertices: Array,
    u: Array,
    variance: Array,
    noise: Array,
    residual: Array,
) -> Solution:
    u, variance, noise = region.nearest(u, variance, noise)
    prior_logdet, trace = precision.logdet_and_trace(system.shifted, system.power, 0, u)
    scale = variance * system.size / trace
    mean, d = _scaled_mean(system, vertices, u, scale, noise, residual)
    logdet = precision.logdet(system, u, d) - system.power * prior_logdet
    misfit = _misfit(system, vertices, mean, u, scale, noise, residual)
    evidence = log_density(logdet + jnp.sum(jnp.log(noise)), misfit, residual.shape)
    alpha = (residual - scale * mean[vertices]) / noise[:, None]
    return Solution(evidence, alpha, scale * mean, u, d, scale, noise)


@functools.partial(jax.jit, static_argnums=0)
def _marginals(
    system: PrecisionMatrix, state: Solution, vertices: Array
) -> tuple[Array, Array]:
    inverse = precision.logdet_gradient(system, state.u, state.d)[1]
    return state.mean[vertices], state.scale * inverse[vertices]


@functools.partial(jax.jit, static_argnums=0)
def _joint(
    system: PrecisionMatrix, state: Solution, vertices: Array
) -> tuple[Array, Array]:
    count = len(vertices)
    width = max(min(count, 2**22 // system.size), 1)

    def columns(some: Array) -> Array:
        units = (jnp.arange(system.size)[:, None] == some).astype(float)
        return precision.solve(system, state.u, state.d, units)[vertices].T

    blocks = jax.lax.map(columns, jnp.resize(vertices, (-(-count // width), width)))
    inverse = blocks.reshape(-1, count)[:count]
    return state.mean[vertices], state.scale * (inverse + inverse.T) / 2
