"""Where a fit starts, and how far each parameter may go, from the data's own scales."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from gpjax.kernels import AbstractKernel, Linear, Periodic, ProductKernel
from gpjax.kernels.base import Constant
from gpjax.likelihoods import Gaussian
from jaxtyping import Float

from gpjax_graph.bases.domain import StaticDomain
from gpjax_graph.inference.evidence import mean_at
from gpjax_graph.inference.newton import Box, Vector
from gpjax_graph.inference.parameters import Block, Model, Parameters
from gpjax_graph.inference.plan import Plan
from gpjax_graph.inference.propagation import first_sites
from gpjax_graph.inference.sites import StudentRule, rule_for
from gpjax_graph.inference.terms import parts_of
from gpjax_graph.kernels import AbstractGraphKernel, LearnedKernel
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Host


class Range(NamedTuple):
    typical: Host | float
    low: float = 0.0
    high: float = np.inf


class Guess(NamedTuple):
    """A kind of data set."""

    reach: float  # the lengthscale, in typical edges
    noise: float  # as a share of the spread of y
    smoothness: float = 1.5
    quantile: float = 0.5  # which vertex's degree sets the typical edge


# In order of use, as far as the size of the problem allows.
GUESSES = (
    Guess(1.0, 0.3),
    Guess(3.0, 0.5, 30.0),
    Guess(0.3, 0.1, 1.5, 0.9),
    Guess(6.0, 0.8, 1.5, 0.02),
)
# For the iterative solver, whose steps cost more as the lengthscale grows.
SHORT = Guess(0.4, 0.3)


def _kernel_ranges(
    kernel: AbstractKernel, path: str, x: Host, power: float, guess: Guess, plan: Plan
) -> Iterator[tuple[str, Range]]:
    """``power`` is the variance that this kernel should start with."""
    parts = getattr(kernel, "kernels", ())
    for k, part in enumerate(parts):
        share = power / len(parts)
        if isinstance(kernel, ProductKernel):
            share = 1.0 if k else power
        # Terms that are alike would stay so from one start; each is shorter instead.
        twins = list(map(jax.tree.structure, parts[:k])).count(jax.tree.structure(part))
        own = guess._replace(reach=guess.reach / 10**twins)
        yield from _kernel_ranges(part, f"{path}.kernels[{k}]", x, share, own, plan)
    if hasattr(kernel, "base_kernel"):
        inner = kernel.base_kernel, f"{path}.base_kernel"
        yield from _kernel_ranges(*inner, x, power, guess, plan)
    if isinstance(kernel, LearnedKernel):
        yield (
            f"{path}.weights",
            Range(np.asarray(dense.plain(kernel.weights)), 1e-8, 1e8),
        )
    columns = x[:: len(x) // 10_000 + 1, kernel.active_dims]
    if isinstance(kernel, Linear):
        power /= float(np.mean(dense.squares(columns))) or 1.0
    for name in "variance", "constant":
        yield f"{path}.{name}", Range(power, 1e-12 * power, 1e40 * power)
    if isinstance(kernel, Periodic):  # its lengthscale is in units of the period
        yield f"{path}.lengthscale", Range(guess.reach**0.5, 0.02, 1e4)
    elif not isinstance(kernel, AbstractGraphKernel):
        spread = columns.std(axis=0) + (np.ptp(columns, axis=0) == 0)
        if np.size(dense.plain(getattr(kernel, "lengthscale", 1.0))) == 1:
            spread = np.linalg.norm(spread, keepdims=True)
        typical = spread * guess.reach**0.5 / 2
        yield (
            f"{path}.lengthscale",
            Range(typical, 1e-6 * spread.min(), 1e6 * spread.max()),
        )
    elif isinstance(kernel.domain, StaticDomain):
        laplacian = kernel.domain.laplacian
        degrees = laplacian.matrix.diagonal()
        degrees = (
            degrees[degrees > 1e-12 * degrees.max()] if degrees.any() else np.ones(1)
        )
        # A few edges, and more where observations are far apart.
        edges = 5 * guess.reach * max(laplacian.size / len(x), 1) ** 0.35
        typical = edges / np.sqrt(np.quantile(degrees, guess.quantile))
        shortest = 1e-4 / laplacian.upper_bound**0.5
        longest = min(1e14 * shortest, 0.999 * plan.longest_lengthscale(laplacian))
        yield (
            f"{path}.lengthscale",
            Range(min(typical, longest / 10), shortest, longest),
        )
        yield f"{path}.smoothness", Range(guess.smoothness, 1e-4, 1e6)


class Scales(NamedTuple):
    """Of the latent values, about the mean function."""

    level: Host | float
    spread: float  # about that level


def scales_of(model: Model, x: Host, y: Host) -> Scales:
    mean = mean_at(model.prior.mean_function, x)
    if isinstance(model.likelihood, Gaussian):
        level, spread = (y - mean).mean(axis=0), np.sqrt((y - mean).var(axis=0).mean())
        return Scales(level, float(spread or np.sqrt(np.mean(y**2)) or 1.0))
    if isinstance(rule := rule_for(model.likelihood, y), StudentRule):
        low, level, high = np.quantile(y - mean, [0.1, 0.5, 0.9])
        return Scales(level, float((high - low) / 2.56 or y.std() or 1.0))
    level = 0.0
    for _ in range(30):
        target, noise = first_sites(rule, mean + level)
        shift = np.average(
            errors := target - mean[:, 0] - level, weights=1 / (2 + noise)
        )
        level += float(np.clip(shift, -30, 30))
        if abs(shift) < 0.5:
            break
    excess = np.average((errors - shift) ** 2 - noise, weights=1 / (2 + noise) ** 2)
    return Scales(level, float(np.sqrt(np.clip(excess, 0.03, 30))))


def level_block(parameters: Parameters) -> Block | None:
    blocks = (b for b in parameters.blocks if b.part == "mean_function")
    return next((block for block in blocks if block.name == "constant"), None)


def _spare_variances(
    parameters: Parameters, kernel: AbstractKernel, path: str
) -> list[str]:
    """In a product, the first free variance can do the work of all."""
    parts = {
        f"{path}.kernels[{k}]": x for k, x in enumerate(getattr(kernel, "kernels", ()))
    }
    sizes = {f"{part}.{name}" for part in parts for name in ("variance", "constant")}
    free = [
        b.path
        for b in parameters.blocks
        if b.path in sizes and np.isinf([b.low, b.high]).all()
    ]
    inner = (_spare_variances(parameters, x, part) for part, x in parts.items())
    return sum(inner, free[1:] if isinstance(kernel, ProductKernel) else [])


def start_and_box(
    parameters: Parameters,
    model: Model,
    x: Float[Host, "n d"],
    scales: Scales,
    guess: Guess,
    plan: Plan,
) -> tuple[Vector, Box]:
    """The model's own start and the box, whose centre is the start for ``guess``."""
    (shift, spread), ranges = scales, dict[str, Range]()
    if level := level_block(parameters):
        taken = shift if level.start.size > 1 else np.mean(shift)
        ranges[level.path], shift = Range(level.start + taken), shift - taken
    elif any(type(term) is Constant for term in parts_of(model.prior.kernel)):
        shift = 0.0
    power = spread**2 * (1 - guess.noise**2) + float(np.mean(np.square(shift)))
    kernel = model.prior.kernel
    ranges.update(_kernel_ranges(kernel, ".prior.kernel", x, power, guess, plan))
    noise = Range(guess.noise * spread, 1e-6 * spread)
    ranges[".likelihood.obs_stddev"] = ranges[".likelihood.scale"] = noise
    ranges[".likelihood.dispersion"] = Range(noise.typical**2, 1e-6, 1e3)
    ranges[".likelihood.degrees_of_freedom"] = Range(4.0, 0.5, 1e4)

    # Only the ratios of a learned filter's weights matter, so the first one stays.
    gauges = [path for path in ranges if path.endswith(".weights")]
    gauges += _spare_variances(parameters, kernel, ".prior.kernel")

    start, low, high, centre, reach = np.ones((5, parameters.size))
    for block in parameters.blocks:
        at, known = block.at, ranges.get(block.path)
        low[at], high[at], centre[at] = block.low, block.high, block.start
        if block.log:
            own = np.exp(block.start)
            typical, least, most = known or Range(
                np.where(own > 0, own, 1.0), 1e-12 * own.min(), 1e12 * (own.max() or 1)
            )
            centre[at] = np.log(typical)
            with np.errstate(divide="ignore"):
                ends = np.clip(np.log([least, most]), block.low, block.high)
            if ends[0] < ends[1]:
                low[at], high[at] = ends
        elif block.part == "mean_function":
            centre[at] = known.typical if known else block.start
            reach[at] = np.maximum(10 * spread, np.abs(centre[at]))
        # GPJax's defaults are 0 and 1, and say nothing about these data.
        chosen = np.isfinite(block.start) & (np.abs(block.start) > 1e-6)
        start[at] = np.where(chosen, block.start, centre[at])
        if block.path in gauges:
            low[at.start] = high[at.start] = centre[at.start] = start[at.start]
    return start, Box(low, high, centre, reach)
