"""Work on independent columns, in blocks of a few fixed widths, on every device."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Num

from gpjax_graph.checks import is_traced
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, T

# A product costs hardly more for four columns than for one, and least per column at 16.
_NARROW, WIDTH = 4, 16
_BY_COLUMN = PartitionSpec(None, "columns")


def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), "columns")


def everywhere(tree: T) -> T:
    """A copy on each device."""
    with jax.core.eval_context():
        return jax.device_put(tree, NamedSharding(_mesh(), PartitionSpec()))


def compiled(function: Callable[..., T]) -> Callable[[object, object], T]:
    """``function(shared, block)``, where each device takes its own columns.

    Every array in the block and in the result has two axes. Devices exchange nothing.
    """

    @functools.cache
    def on(mesh: Mesh) -> Callable[..., T]:
        specs = PartitionSpec(), _BY_COLUMN
        return jax.jit(
            jax.shard_map(
                function,
                mesh=mesh,
                in_specs=specs,
                out_specs=_BY_COLUMN,
                check_vma=False,
            )
        )

    def run(shared: object, block: object) -> T:
        if is_traced(shared, block):
            return jax.jit(function)(shared, block)
        with jax.core.eval_context():
            mesh = _mesh()
            return on(mesh)(
                shared, jax.device_put(block, NamedSharding(mesh, _BY_COLUMN))
            )

    return run


def in_blocks(function: Callable[[Array], T], x: Num[Array, "N k"], uses: object) -> T:
    """``function(x)``, whose results have a column for each of x; it reads ``uses``."""
    if is_traced(x, uses):
        return function(jnp.asarray(x))
    devices, parts = jax.local_device_count(), []
    with jax.core.eval_context():
        for first in range(0, x.shape[1], WIDTH * devices):
            count = (block := x[:, first : first + WIDTH * devices]).shape[1]
            widths = devices * _NARROW, devices * -(-WIDTH // devices), devices * WIDTH
            width = min(width for width in widths if width >= count)
            if count < width:
                block = dense.namespace(x).pad(block, [(0, 0), (0, width - count)])
            found = lowered(function(block))
            parts.append(jax.tree.map(lambda a, count=count: a[:, :count], found))
        return jax.tree.map(_joined, *parts)


def _joined(*blocks: Array) -> Array:
    return dense.namespace(blocks).hstack(blocks) if blocks[1:] else blocks[0]


def lowered(tree: T) -> T:
    """In NumPy on a CPU, where the arithmetic that follows has nothing to compile."""
    return jax.tree.map(np.asarray, tree) if dense.on_host(tree) else tree
