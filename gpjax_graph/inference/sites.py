"""What each likelihood tells the Gaussian core: one pseudo-observation per row.

A row's *cavity* is the posterior of its latent value given all the other rows.
"""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from gpjax import likelihoods as gpjax
from jaxtyping import Float

from gpjax_graph.checks import is_traced, listing
from gpjax_graph.likelihoods import Binomial, NegativeBinomial
from gpjax_graph.linalg import dense
from gpjax_graph.record import Record
from gpjax_graph.typing import Array, Scalar

# The trapezoid rule, with nodes close together in the middle and far into the tails.
_STEPS = 0.16 * np.arange(-13, 14)
_NODES, _WIDTHS = 3 * np.sinh(_STEPS)[:, None], 0.48 * np.cosh(_STEPS)[:, None]
_WEAKEST = 1e-6  # a site's precision, relative to its cavity's
_ROWS = 2048  # keeps the nodes in the cache


class Normal(NamedTuple):
    mean: Float[Array, " n"]
    variance: Float[Array, " n"]

    def log_density(self, at: Array) -> Array:
        logs = dense.namespace(self).log(2 * np.pi * self.variance)
        return -(logs + (at - self.mean) ** 2 / self.variance) / 2

    def times(self, other: "Normal") -> "Normal":
        gain = self.variance / (self.variance + other.variance)
        return Normal(
            self.mean + gain * (other.mean - self.mean), gain * other.variance
        )


class Rule(Record, abc.ABC):
    y: Float[Array, " n"]

    @abc.abstractmethod
    def refine(self, cavity: Normal, sites: Normal) -> tuple[Normal, Array]:
        """Better sites, and what each of these adds to the Gaussian evidence."""

    @abc.abstractmethod
    def predictive(self, cavity: Normal, sites: Normal) -> Float[Array, " n"]:
        """The log density of each y under its cavity."""


class Matched(Rule):
    """Expectation propagation (Minka, 2001): sites that match the exact moments."""

    @abc.abstractmethod
    def log_likelihood(self, f: Float[Array, "nodes n"]) -> Float[Array, "nodes n"]:
        """Less ``normaliser``."""

    def normaliser(self) -> Scalar:
        return 0.0

    def _tilted(self, cavity: Normal, around: Normal) -> tuple[Normal, Array]:
        """The moments and log mass of cavity × likelihood; nodes start ``around``."""
        if len(self.y) <= _ROWS or is_traced(self, cavity) or type(self) is Linked:
            return _integrate(self, cavity, around)

        def part(rows: slice) -> tuple[Normal, Array]:
            return _integrate(*jax.tree.map(lambda a: a[rows], (self, cavity, around)))

        parts = [part(slice(k, k + _ROWS)) for k in range(0, len(self.y), _ROWS)]
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)

    def predictive(self, cavity: Normal, sites: Normal) -> Array:
        return self._tilted(cavity, cavity.times(sites))[1]

    def refine(self, cavity: Normal, sites: Normal) -> tuple[Normal, Array]:
        tilted, mass = self._tilted(cavity, cavity.times(sites))
        xp = dense.namespace(tilted)
        strength = xp.maximum(cavity.variance / tilted.variance - 1, _WEAKEST)
        target = cavity.mean + (tilted.mean - cavity.mean) * (1 + 1 / strength)
        better = Normal(target, cavity.variance / strength)
        return better, mass - _as_normal(cavity, sites)


def _as_normal(cavity: Normal, sites: Normal) -> Float[Array, " n"]:
    """The log mass of cavity × site, which the Gaussian evidence has counted."""
    return Normal(cavity.mean, cavity.variance + sites.variance).log_density(sites.mean)


def _integrate(rule: Matched, cavity: Normal, around: Normal) -> tuple[Normal, Array]:
    """The nodes follow the integrand until they fit it, however narrow it is."""
    xp = jnp if is_traced(rule, cavity, around) else np

    def moments(
        rule: Matched, cavity: Normal, centre: Array, scale: Array
    ) -> list[Array]:
        f = centre + scale * _NODES
        logs = rule.log_likelihood(f) - (f - cavity.mean) ** 2 * (0.5 / cavity.variance)
        peak = dense.constant(logs.max(axis=0))
        weights = xp.exp(logs - peak) * _WIDTHS
        mass, first, second = (_NODES.T ** np.arange(3)[:, None]) @ weights
        shift, log_mass = first / mass, peak + xp.log(mass * scale)
        return [centre, scale, shift, abs(second / mass - shift**2) ** 0.5, log_mass]

    def misfit(state: list[Array]) -> Array:
        return (abs(state[2]) > 0.7) | (state[3] < 0.7) | (state[3] > 1.4)

    def move(state: list[Array]) -> list[Array]:
        centre, scale, shift, spread, _ = state
        # A peak between two nodes is no narrower than their gap, as far as we know.
        spread = xp.maximum(spread, 0.2 + 0.1 * abs(shift))
        return moments(held[0], held[1], centre + scale * shift, scale * spread)

    held = jax.tree.map(dense.held, (rule, cavity))
    centre, variance = map(dense.constant, around)
    state = moments(held[0], held[1], centre, variance**0.5)
    state = dense.repeat(move, state, lambda state: misfit(state).any(), 60)
    if is_traced(rule):  # once more, for the derivative in its parameters
        state = moments(rule, cavity, *state[:2])
    centre, scale, shift, spread, log_mass = state
    log_mass += rule.normaliser() - xp.log(2 * np.pi * cavity.variance) / 2
    return Normal(centre + scale * shift, (scale * spread) ** 2), log_mass


def _special(*arrays: object) -> ModuleType:
    return scipy.special if dense.namespace(arrays) is np else jax.scipy.special


def _softplus(x: Array) -> Array:
    xp = dense.namespace(x)
    return (
        xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x))) if xp is np else jax.nn.softplus(x)
    )


class PoissonRule(Matched):
    def log_likelihood(self, f: Array) -> Array:
        xp = dense.namespace(f)
        return self.y * f - xp.exp(xp.minimum(f, 600))

    def normaliser(self) -> Scalar:
        return -_special(self).gammaln(self.y + 1)


class BinomialRule(Matched):
    trials: Float[Array, " n"]

    def log_likelihood(self, f: Array) -> Array:
        return self.y * f - self.trials * _softplus(f)

    def normaliser(self) -> Scalar:
        ways = _special(self).betaln(self.y + 1, self.trials - self.y + 1)
        return -ways - dense.namespace(self).log1p(self.trials)


class NegativeBinomialRule(Matched):
    size: Float[Array, " n"]  # 1 / dispersion

    def log_likelihood(self, f: Array) -> Array:
        odds = f - dense.namespace(self).log(self.size)
        return self.y * odds - (self.y + self.size) * _softplus(odds)

    def normaliser(self) -> Scalar:
        total = dense.namespace(self).log(self.y + self.size)
        return -_special(self).betaln(self.y + 1, self.size) - total


class ProbitRule(Matched):
    def log_likelihood(self, f: Array) -> Array:
        chance = _special(f).ndtr((2 * self.y - 1) * f)
        return dense.namespace(f).log(1e-3 + 0.998 * chance)  # GPJax's floor


class Linked(Matched):
    """Any likelihood, through its ``link_function``."""

    likelihood: gpjax.AbstractLikelihood

    def log_likelihood(self, f: Array) -> Array:
        return dense.plain(_through_link(self.likelihood, self.y, f))


@eqx.filter_jit
def _through_link(likelihood: gpjax.AbstractLikelihood, y: Array, f: Array) -> Array:
    def rows(f: Array) -> Array:
        return (
            likelihood.link_function(f[:, None]).log_prob(y[:, None]).reshape(f.shape)
        )

    return jnp.nan_to_num(jax.vmap(rows)(f), nan=-1e300, neginf=-1e300)


class StudentRule(Rule):
    """Not log-concave, so matched sites could be negative. It is a mixture of normals,
    and each row takes its likeliest variance, which keeps its site positive.

    That gives the exact mass under a narrow cavity, and ``lack`` too little under a
    wide one. Adding it back in proportion keeps fits from smoothing too much. Sites
    follow from the mass's slopes in the cavity, so the evidence is stationary in them.
    """

    freedom: Scalar
    scale: Scalar

    def refine(self, cavity: Normal, sites: Normal) -> tuple[Normal, Array]:
        xp, gammaln = dense.namespace(self, sites), _special(self).gammaln
        (mean, variance), half = cavity, self.freedom / 2
        base = gammaln(half + 0.5) - gammaln(half) - xp.log(half + 0.5) / 2
        base += 0.5 - half * xp.log1p(0.5 / half)
        lack, error, noise = xp.minimum(-base, 0.45), self.y - mean, sites.variance
        for _ in range(30):
            share = noise / (noise + variance)
            rows = self.freedom + share + 2 * lack * share * (1 - share)
            noise = (self.freedom * self.scale**2 + (share * error) ** 2) / rows
        share, weight = noise / (noise + variance), self.scale**2 / noise
        mass = Normal(mean, variance + noise).log_density(self.y) + base
        mass += half * (xp.log(weight) + 1 - weight) + lack * (1 - share)
        kept = 1 - 2 * lack * share
        better = Normal(mean + error / kept, (noise + (1 - kept) * variance) / kept)
        return better, mass - _as_normal(cavity, sites)

    def predictive(self, cavity: Normal, sites: Normal) -> Array:
        """By the trapezoid rule in the log of the row's precision."""
        xp = dense.namespace(self, cavity)
        half = self.freedom / 2
        special = _special(self, cavity)
        width = 0.5 / xp.sqrt(1 + half)
        own = xp.minimum(xp.log(self.scale**2 / sites.variance), 0)
        steps = np.linspace(0, 1, 96)[:, None]
        low, high = own - 60 * width**2 - 14 * width, 14 * width
        logs = low + (high - low) * steps
        mixed = Normal(
            cavity.mean + 0 * logs, cavity.variance + self.scale**2 * xp.exp(-logs)
        )
        terms = half * (xp.log(half) + logs - xp.exp(logs)) + mixed.log_density(self.y)
        return (
            special.logsumexp(terms, axis=0)
            + xp.log((high - low) / 95)
            - special.gammaln(half)
        )


def rule_for(likelihood: gpjax.AbstractLikelihood, y: Array) -> Rule:
    kind, y = type(likelihood), 1.0 * y[:, 0]
    if kind is gpjax.Poisson:
        return PoissonRule(y)
    if kind is gpjax.Bernoulli:
        return ProbitRule(y)
    known = (
        dense.plain(likelihood)
        if kind in (Binomial, NegativeBinomial, gpjax.StudentT)
        else None
    )
    if known is None:
        return Linked(y, likelihood)
    if kind is Binomial:
        return BinomialRule(y, known.trials[:, 0] + 0 * y)
    if kind is NegativeBinomial:
        return NegativeBinomialRule(y, 1 / known.dispersion + 0 * y)
    return StudentRule(y, known.degrees_of_freedom, known.scale)


def check_outcomes(
    likelihood: gpjax.AbstractLikelihood,
    y: Array,
    name: Callable[[Array], str] | None = None,
) -> None:
    """``name`` describes the rows at some positions."""
    if y.shape[1] != 1 or getattr(likelihood, "num_latent_functions", 1) != 1:
        raise ValueError(
            f"{type(likelihood).__name__} needs one column of y and one latent value "
            "per row here. Fit the columns one at a time, or use a variational family."
        )
    most = {gpjax.Bernoulli: 1, gpjax.Poisson: np.inf, NegativeBinomial: np.inf}
    limit: Array = most.get(type(likelihood))
    if isinstance(likelihood, Binomial):
        limit = dense.plain(likelihood.trials)
        if len(limit) not in (1, len(y)):
            raise ValueError(
                f"There are {len(limit):,} trials for {len(y):,} rows of y."
            )
    if limit is None or is_traced(y, limit):
        return
    above = (
        "above its trials" if isinstance(likelihood, Binomial) else "neither 0 nor 1"
    )
    for bad, cause in (
        (y < 0, "negative"),
        (y % 1 != 0, "fractional"),
        (y > limit, above),
    ):
        if len(rows := np.flatnonzero(bad)):
            where = name(rows) if name else f"rows {listing(rows.tolist())}"
            raise ValueError(
                f"y is {cause} at {where}. This likelihood takes counts, not rates; "
                "give the counts, with their exposure or trials."
            )
