"""Kernels in time, as the few numbers that fast products and the filter need."""

import abc
import math
from collections.abc import Callable
from typing import Self

import equinox as eqx
import gpjax as gpx
import numpy as np
from gpjax.kernels import AbstractKernel, Matern12, Matern32, Matern52, Periodic
from jaxtyping import Float

from gpjax_graph.checks import is_traced, refuse_if
from gpjax_graph.kernels.parameters import concrete_value, scalar
from gpjax_graph.latent.dense import covariance
from gpjax_graph.linalg import dense, host, matern
from gpjax_graph.record import Record
from gpjax_graph.typing import Array, Given, Key, Scalar

DEPTHS = {Matern12: 1, Matern32: 2, Matern52: 3}
MARKOV = (*DEPTHS, Periodic)
TRACED_HARMONICS = 24
_HARMONICS = 6, 12, 24, 48, 96, 256  # few, since each is compiled for
_SEASON_TOLERANCE = 1e-6

Times = Float[Array, " _"]
Paths = Callable[[Times], Array]  # from k times to k rows of samples


class Process(Record, abc.ABC):
    @abc.abstractmethod
    def between(self, at: Times, times: Times) -> Float[Array, "k T"]: ...

    def apply(self, at: Times, times: Times, values: Float[Array, "T m"]) -> Array:
        return dense.product(self.between(at, times), values)

    @abc.abstractmethod
    def change(self, step: Given[Self], times: Times, values: Array) -> Array:
        """The derivative along ``step`` of ``apply`` at the same times."""

    @abc.abstractmethod
    def slopes(self, times: Times, left: Array, right: Array) -> "Process":
        """The gradient of the sum of left · apply(right)."""


class Markov(Process):
    """Its state is blocks of these ``depths``, in the form of ``kalman.Layout``."""

    @property
    @abc.abstractmethod
    def depths(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def link(self) -> Float[Array, " d"]:
        """The covariance of the state with the value at the same time."""

    @abc.abstractmethod
    def moves(self, lags: Times) -> Float[Array, "k bands d"]: ...

    @abc.abstractmethod
    def paths(self, key: Key, count: int) -> Paths: ...

    def reader(self) -> Float[Array, " d"]:
        return np.concatenate([np.eye(depth)[0] for depth in self.depths])


class Level(Markov):
    """Constant in time."""

    depths = (1,)

    def link(self) -> Array:
        return np.ones(1)

    def moves(self, lags: Times) -> Array:
        return np.ones((len(lags), 1, 1))

    def between(self, at: Times, times: Times) -> Array:
        return np.ones((len(at), len(times)))

    def apply(self, at: Times, times: Times, values: Array) -> Array:
        return np.ones((len(at), 1)) * values.sum(axis=0)

    def change(self, step: Given[Self], times: Times, values: Array) -> Array:
        return 0 * values

    def slopes(self, times: Times, left: Array, right: Array) -> Process:
        return self

    def paths(self, key: Key, count: int) -> Paths:
        white = host.white_noise(key, 0, (1, count))
        return lambda at: white.repeat(len(at), axis=0)


class Matern(Markov):
    depth: int = eqx.field(static=True)
    rate: Float[Array, ""]
    variance: Float[Array, ""]

    @property
    def depths(self) -> tuple[int, ...]:
        return (self.depth,)

    def link(self) -> Array:
        return self.variance * matern.fresh_covariance(np.inf, self.depth)[0]

    def moves(self, lags: Times) -> Array:
        return matern.bands(self.rate * lags, self.depth)

    def between(self, at: Times, times: Times) -> Array:
        lags = abs(at[:, None] - times)
        return (
            (self.moves(lags.ravel())[..., 0] * self.link()).sum(1).reshape(lags.shape)
        )

    def apply(self, at: Times, times: Times, values: Array) -> Array:
        return matern.multiply(self.link(), self.rate * at, self.rate * times, values)

    def change(self, step: Given[Self], times: Times, values: Array) -> Array:
        """In the rate, it is a kernel of the same kind with one more stage."""
        link = np.append(matern.fresh_covariance(np.inf, self.depth)[0], 0)
        in_log_rate = np.arange(len(link)) * (link - np.roll(link, 1))
        link = (
            step.variance * link + step.rate / self.rate * self.variance * in_log_rate
        )
        return matern.multiply(link, self.rate * times, self.rate * times, values)

    def slopes(self, times: Times, left: Array, right: Array) -> Process:
        steps = (Matern(self.depth, x[0, ...], x[1, ...]) for x in np.eye(2))
        found = ((left * self.change(x, times, right)).sum()[...] for x in steps)
        return Matern(self.depth, *found)

    def paths(self, key: Key, count: int) -> Paths:
        seeds = host.white_noise(key, 0, (self.depth, count))

        def paths(at: Times) -> Array:
            unit = host.call(
                lambda at, rate, seeds: [matern.paths(at, float(rate), seeds)],
                [(len(at), count)],
                *(at, self.rate, seeds),
            )
            return self.variance**0.5 * unit[0]

        return paths


class Season(Markov):
    """A periodic kernel as a sum of oscillators (Solin and Särkkä, 2014)."""

    frequency: Float[Array, ""]
    weights: Float[Array, " harmonics"]  # from the constant up

    @property
    def depths(self) -> tuple[int, ...]:
        return (1, *[2] * (len(self.weights) - 1))

    def _waves(self, times: Times) -> tuple[Array, Array]:
        phases = times[:, None] * self.frequency * np.arange(len(self.weights))
        xp = dense.namespace(phases)
        return xp.cos(phases), xp.sin(phases)

    def _features(self, times: Times) -> Float[Array, "k d"]:
        cos, sin = self._waves(times)
        return _paired(cos, sin)

    def link(self) -> Array:
        return _paired(self.weights, 0 * self.weights)

    def moves(self, lags: Times) -> Array:
        cos, sin = self._waves(lags)
        return dense.namespace(cos).stack([_paired(cos, cos), _paired(sin, -sin)], 1)

    def _weighted(self, at: Times) -> Float[Array, "k d"]:
        return self._features(at) * _paired(self.weights, self.weights)

    def between(self, at: Times, times: Times) -> Array:
        return dense.product(self._weighted(at), self._features(times).T)

    def apply(self, at: Times, times: Times, values: Array) -> Array:
        projected = dense.product(self._features(times).T, values)
        return dense.product(self._weighted(at), projected)

    def _turning(self, times: Times) -> Float[Array, "k d"]:
        """The derivative of the features in the frequency, times their weights."""
        cos, sin = self._waves(times)
        speeds = times[:, None] * np.arange(len(self.weights)) * self.weights
        return _paired(-speeds * sin, speeds * cos)

    def change(self, step: Given[Self], times: Times, values: Array) -> Array:
        waves = self._features(times)
        moved = step.frequency * self._turning(times)
        moved += waves * _paired(step.weights, step.weights) / 2
        pairs = (waves, moved), (moved, waves)
        return sum(dense.product(a, dense.product(b.T, values)) for a, b in pairs)

    def slopes(self, times: Times, left: Array, right: Array) -> Process:
        (a, b), (turned_a, turned_b) = (
            [dense.product(features.T, x) for x in (left, right)]
            for features in (self._features(times), self._turning(times))
        )
        pairs = _paired(*[np.eye(len(self.weights))] * 2)
        return Season(
            (turned_a * b + a * turned_b).sum()[...], pairs @ dense.dots(a, b)
        )

    def paths(self, key: Key, count: int) -> Paths:
        roots = dense.root_of(_paired(self.weights, self.weights))
        weights = roots[:, None] * host.white_noise(key, 0, (len(roots), count))
        return lambda at: dense.product(self._features(at), weights)


def _paired(first: Array, second: Array) -> Array:
    """Interleaved along the last axis; the constant needs no second."""
    xp = dense.namespace(first, second)
    both = xp.stack([first, second], axis=-1).reshape(*first.shape[:-1], -1)
    return xp.concatenate([both[..., :1], both[..., 2:]], axis=-1)


class Gram(Process):
    """Any kernel, as its matrix between the times that it was made for."""

    matrix: Float[Array, "k T"]

    def between(self, at: Times, times: Times) -> Array:
        return self.matrix

    def change(self, step: Given[Self], times: Times, values: Array) -> Array:
        return dense.product(step.matrix, values)

    def slopes(self, times: Times, left: Array, right: Array) -> Process:
        return Gram(dense.product(left, right.T))


def as_rows(times: Times, width: int) -> Float[Array, "T width"]:
    """Inputs for a kernel that reads only the time column."""
    return times[:, None] * np.ones(width)


def gram(kernel: AbstractKernel, at: Times, times: Times, width: int) -> Gram:
    return Gram(covariance(kernel, as_rows(at, width), as_rows(times, width), True))


def random_features(kernel: AbstractKernel, width: int, key: Key, count: int) -> Paths:
    """GPJax's approximate paths, for a kernel that is not Markov."""
    sample = gpx.Prior(kernel, gpx.mean_functions.Zero()).sample_approx(count, key)
    return lambda at: dense.plain(sample(kernel.slice_input(as_rows(at, width))))


def _harmonics(lengthscale: Array, count: int) -> Float[Array, " harmonics"]:
    """The kernel's cosine series. Its error is at most what the sum lacks of 1."""
    xp, order = dense.namespace(lengthscale), np.arange(count + 1)
    angles = np.linspace(0, np.pi, 4 * count, endpoint=False)
    values = xp.exp(-((np.sin(angles) / lengthscale) ** 2) / 2)
    return (1 + (order > 0)) * (np.cos(2 * order[:, None] * angles) * values).mean(1)


def harmonics_for(kernel: AbstractKernel) -> int:
    lengthscale = concrete_value(kernel.lengthscale)
    return TRACED_HARMONICS if lengthscale is None else harmonics_at(lengthscale)


def harmonics_at(lengthscale: Scalar) -> int:
    for count in _HARMONICS:
        if 1 - _harmonics(scalar(lengthscale), count).sum() < _SEASON_TOLERANCE / 2:
            break
    return count


def markov(kernel: AbstractKernel | None, like: Process | None = None) -> Markov:
    """``like`` is the same kernel at nearly the same parameters."""
    if kernel is None:
        return Level()
    lengthscale, variance = scalar(kernel.lengthscale), scalar(kernel.variance)
    if depth := DEPTHS.get(type(kernel)):
        return Matern(depth, (math.sqrt(2 * depth - 1) / lengthscale)[...], variance)
    count = len(like.weights) - 1 if isinstance(like, Season) else harmonics_for(kernel)
    weights = _harmonics(lengthscale, count)
    remedy = (
        "Under jit that needs a lengthscale of 0.12 or more: bound it, hold it with "
        "Fixed, or use gpjax_graph.fit, which takes as many as it needs."
        if is_traced(weights)
        else "Use a lengthscale of 0.011 or more."
    )
    weights = refuse_if(
        weights,
        1 - weights.sum() > _SEASON_TOLERANCE,
        f"The Periodic kernel is not within 1e-6 of its first {count} harmonics. "
        + remedy,
    )
    return Season((2 * np.pi / scalar(kernel.period))[...], variance * weights)
