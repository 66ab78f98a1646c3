"""A model's trainable numbers as one vector, with positive ones in logs."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from gpjax.parameters import NonNegativeReal, PositiveReal, Real, SigmoidBounded
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from gpjax_graph.fixed import is_frozen
from gpjax_graph.inference.noise import ReflectedSoftplus
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Given, Host, Parameter

Model: TypeAlias = gpx.gps.JointModel
_SOFTPLUS = NonNegativeReal, PositiveReal, ReflectedSoftplus
_POSITIVE: tuple[str, ...] = (
    "constant",
    "lengthscale",
    "obs_stddev",
    "smoothness",
    "variance",
)
_POSITIVE += "degrees_of_freedom", "dispersion", "likelihood.scale"


class Block(NamedTuple):
    """One parameter, which may be an array."""

    path: str  # as in ".prior.kernel.lengthscale"
    at: slice  # in the vector
    start: Float[Host, " k"]
    log: bool
    low: float  # the user's bounds, as coordinates
    high: float
    value: Callable[[Host], Host]
    wrapped: Callable[[Host], Parameter]

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def part(self) -> str:
        """``"kernel"``, ``"mean_function"`` or ``"likelihood"``."""
        return self.path.removeprefix(".prior").split(".")[1]


class Parameters:
    def __init__(self, model: Model) -> None:
        def is_wrapper(node: object) -> bool:
            return isinstance(node, paramax.AbstractUnwrappable)

        pairs, self._structure = jax.tree.flatten_with_path(model, is_wrapper)
        self._nodes = [node for _, node in pairs]
        self._plain = dense.plain(self._nodes)
        self._blocks: dict[int, Block] = {}
        self.size = 0
        for k, (path, node) in enumerate(pairs):
            name = jax.tree_util.keystr(path)
            # GPJax's latent values are integrated out here.
            if name != ".latent" and not is_frozen(node) and np.size(self._plain[k]):
                block = _block(name, node, self.size)
                self._blocks[k], self.size = block, block.at.stop
        self.blocks = list(self._blocks.values())

    def plain(self, vector: Float[Host, " k"]) -> Model:
        """An unwrapped model with NumPy leaves, which is quick to make and to use."""
        nodes = self._plain.copy()
        for k, block in self._blocks.items():
            nodes[k] = block.value(vector[block.at])
        return jax.tree.unflatten(self._structure, nodes)

    def wrapped(self, vector: Float[Host, " k"]) -> Model:
        """A model with the wrappers and dtypes of the one given."""
        nodes = self._nodes.copy()
        for k, block in self._blocks.items():
            new = block.wrapped(vector[block.at])
            nodes[k] = jax.tree.map(_like, new, nodes[k])
        return jax.tree.unflatten(self._structure, nodes)

    def names(self) -> list[str]:
        """For each block, the shortest end of its path that no other shares."""
        paths = [block.path.split(".")[1:] for block in self.blocks]
        return [
            next(
                ".".join(path[-k:])
                for k in range(1, len(path) + 1)
                if sum(other[-k:] == path[-k:] for other in paths) == 1
            )
            for path in paths
        ]


def _like(new: Given[Array], old: Given[Array]) -> Given[Array]:
    if not eqx.is_inexact_array(old):
        return new
    return jax.device_put(np.asarray(new, old.dtype))


def _block(path: str, node: Parameter, first: int) -> Block:
    kind, value = type(node), np.asarray(dense.plain(node))
    low, high = getattr(node, "low", -np.inf), getattr(node, "high", np.inf)
    if kind not in (*_SOFTPLUS, Real, SigmoidBounded) and not eqx.is_array(node):
        return _unknown_block(path, node, first)
    log = kind in _SOFTPLUS or low > 0
    log |= path.endswith(_POSITIVE) and "mean_function" not in path
    to_value = functools.partial(_natural, log, value.shape)

    def wrapped(coordinates: Host) -> Parameter:
        new = to_value(coordinates)
        if kind is SigmoidBounded:
            inside = np.clip((new - low) / (high - low), 1e-300, 1 - 1e-15)
            raw = np.log(inside) - np.log1p(-inside)
        else:
            raw = new + np.log(-np.expm1(-new)) if kind in _SOFTPLUS else new
        moved = eqx.tree_at(
            lambda tree: jax.tree.leaves(tree)[0], node, np.asarray(raw)
        )
        return ReflectedSoftplus(moved) if kind is ReflectedSoftplus else moved

    ends = np.r_[low, high, value.ravel()]
    with np.errstate(divide="ignore"):
        ends = np.log(np.maximum(ends, 0)) if log else ends
    at = slice(first, first + value.size)
    return Block(path, at, ends[2:], bool(log), ends[0], ends[1], to_value, wrapped)


def _natural(log: bool, shape: tuple[int, ...], coordinates: Host) -> Host:
    return (np.exp(coordinates) if log else coordinates.copy()).reshape(shape)


def _unknown_block(path: str, node: Parameter, first: int) -> Block:
    """A wrapper that we do not know moves in its own unconstrained coordinates."""
    free, fixed = eqx.partition(
        node,
        eqx.is_inexact_array,
        is_leaf=lambda x: isinstance(x, paramax.NonTrainable),
    )
    start, unravel = ravel_pytree(jax.tree.map(lambda x: jnp.asarray(x, float), free))

    def wrapped(coordinates: Host) -> Parameter:
        return eqx.combine(unravel(jnp.asarray(coordinates)), fixed, is_leaf=is_frozen)

    def value(coordinates: Host) -> Host:
        return np.asarray(dense.plain(wrapped(coordinates)))

    at = slice(first, first + start.size)
    return Block(path, at, np.array(start), False, -np.inf, np.inf, value, wrapped)
