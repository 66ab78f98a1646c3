"""Values that no optimiser can move."""

import struct
import zlib
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Float

from gpjax_graph.typing import Array


def fingerprint_leaf(checksum: int) -> Float[Array, "0 checksum"]:
    """An empty leaf whose shape records ``checksum``.

    Static fields are not serialised, but ``eqx.tree_deserialise_leaves`` compares
    shapes. Being empty, the leaf gives an optimiser nothing to change.
    """
    return jax.device_put(np.zeros((0, 1 + checksum % 2**28)))


class Fixed(paramax.NonTrainable):
    """A frozen scalar, held statically.

    ``paramax.non_trainable`` only stops gradients: its value is a tracer inside an
    objective, and weight decay still shrinks it.
    """

    value: float = eqx.field(static=True)

    def __init__(self, value: float) -> None:
        self.value = value
        self.tree = fingerprint_leaf(zlib.crc32(struct.pack("<d", value)))

    def unwrap(self) -> Float[Array, ""]:
        return jnp.asarray(np.float64(self.value))


def is_frozen(parameter: Any) -> bool:
    """Whether ``paramax.non_trainable`` covers every array in ``parameter``."""

    def wrapped(node: Any) -> bool:
        return isinstance(node, paramax.NonTrainable)

    leaves = jax.tree.leaves(parameter, is_leaf=wrapped)
    return not any(map(eqx.is_inexact_array, leaves))
