"""Values that no optimiser can move."""

import struct
import zlib

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Float

from gpjax_graph.checks import is_traced
from gpjax_graph.typing import Array, Given


def fingerprint_leaf(checksum: int) -> Float[Array, "0 checksum"]:
    """An empty leaf whose shape records ``checksum``.

    Static fields are not serialised, but ``eqx.tree_deserialise_leaves`` compares
    shapes. Being empty, the leaf gives an optimiser nothing to change.
    """
    return jax.device_put(np.zeros((0, 1 + checksum % 2**28)))


class Fixed(paramax.NonTrainable):
    """A frozen number that stays known inside ``jit``, as in ``smoothness=Fixed(2)``.

    ``paramax.non_trainable`` only stops gradients: its value is a tracer inside an
    objective, and weight decay still shrinks it.
    """

    value: float = eqx.field(static=True)

    def __init__(self, value: Given[float]) -> None:
        if (
            is_traced(value)
            or np.ndim(value)
            or np.asarray(value).dtype.kind not in "iuf"
        ):
            raise TypeError(
                f"Fixed takes one concrete number; got {value!r}. For arrays and "
                "traced values use paramax.non_trainable."
            )
        self.value = float(value)
        self.tree = fingerprint_leaf(zlib.crc32(struct.pack("<d", self.value)))

    def unwrap(self) -> Float[Array, ""]:
        return jax.device_put(np.asarray(self.value))


def is_frozen(parameter: object) -> bool:
    """Whether ``paramax.non_trainable`` covers every array in ``parameter``."""

    def wrapped(node: object) -> bool:
        return isinstance(node, paramax.NonTrainable)

    leaves = jax.tree.leaves(parameter, is_leaf=wrapped)
    return not any(map(eqx.is_inexact_array, leaves))
