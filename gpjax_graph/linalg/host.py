"""NumPy functions as JAX operations."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gpjax_graph.checks import is_traced
from gpjax_graph.typing import Array, Host

Shape = tuple[int, ...]


def call(
    function: Callable[..., Any], shapes: Sequence[Shape], *arguments: Any
) -> list[Array]:
    """Run ``function`` on the host, in float64; it returns one array per shape.

    Results take the dtype of the first argument. ``function`` must not use JAX.
    """
    dtype = jnp.result_type(arguments[0], float)
    kinds = [jnp.result_type(argument) for argument in arguments]

    def run(*values: Any) -> list[Host]:
        arrays = [np.asarray(value) for value in values]
        wide = [
            a.astype(float, copy=False) if a.dtype.kind == "f" else a for a in arrays
        ]
        results = zip(function(*wide), shapes, strict=True)
        return [np.asarray(result, dtype).reshape(shape) for result, shape in results]

    if not is_traced(arguments):
        return [jax.device_put(result) for result in run(*arguments)]

    # A callback's thread does not see a scoped enable_x64 and would round to
    # float32, so values cross as 32-bit words.
    def run_on_words(*words: Any) -> list[Host]:
        values = [
            np.ascontiguousarray(word).view(kind)[..., 0]
            if kind.itemsize == 8
            else np.asarray(word).view(kind)
            for word, kind in zip(words, kinds, strict=True)
        ]
        flat = (np.ascontiguousarray(result).reshape(-1) for result in run(*values))
        return [
            result.view(np.uint32).reshape(like.shape)
            for result, like in zip(flat, likes, strict=True)
        ]

    pair = (2,) if dtype.itemsize == 8 else ()
    likes = [jax.ShapeDtypeStruct((*shape, *pair), np.uint32) for shape in shapes]
    words = [jax.lax.bitcast_convert_type(a, np.uint32) for a in arguments]
    results = jax.pure_callback(run_on_words, likes, *words, vmap_method="sequential")
    return [jax.lax.bitcast_convert_type(result, dtype) for result in results]


def remember_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """Skip a repeat of the previous call, which ``fit_scipy`` makes at every step."""
    lock = threading.Lock()
    last: list[Any] = []

    def remembering(*arguments: Host) -> Any:
        with lock:
            if not (last and all(map(np.array_equal, arguments, last[0]))):
                last[:] = [[np.array(a) for a in arguments], function(*arguments)]
            return last[1]

    return remembering


class Maps(NamedTuple):
    """A linear map and its transpose on the host, each of ``(x, *settings)``."""

    forward: Callable[..., Any]
    transpose: Callable[..., Any]
    # The result has the settings' broadcast shape, so vmap over them is one call.
    broadcasts: bool = False
    # Both maps in JAX, of x alone, for when the settings are differentiated too.
    exact: tuple[Callable[..., Any], Callable[..., Any]] | None = None


def linear(maps: Maps, shape: Shape, x: Any, *settings: Any) -> Array:
    """``maps.forward(x, *settings)``, with derivatives of any order in ``x``."""
    return _linear_p.bind(x, *settings, maps=maps, shape=shape)


_linear_p = Primitive("host_linear")


def _evaluate(*operands: Any, maps: Maps, shape: Shape) -> Array:
    return call(lambda *values: [maps.forward(*values)], [shape], *operands)[0]


def _jvp(primals: Any, tangents: Any, *, maps: Maps, shape: Shape) -> Any:
    (x, *settings), step = primals, ad.instantiate_zeros(tangents[0])
    if all(isinstance(tangent, ad.Zero) for tangent in tangents[1:]):
        return linear(maps, shape, x, *settings), linear(maps, shape, step, *settings)
    if maps.exact is None:
        raise NotImplementedError(
            "The precision solver has no derivative of this order; use "
            "GraphPrior(..., solver='spectral')."
        )
    return maps.exact[0](x), maps.exact[0](step)


def _transpose(cotangent: Any, x: Any, *settings: Any, maps: Maps, shape: Shape) -> Any:
    back = Maps(
        maps.transpose,
        maps.forward,
        exact=maps.exact and (maps.exact[1], maps.exact[0]),
    )
    result = linear(back, x.aval.shape, ad.instantiate_zeros(cotangent), *settings)
    return [result, *[None] * len(settings)]


def _batch(operands: Any, axes: Any, *, maps: Maps, shape: Shape) -> Any:
    mapped = {
        k: jnp.moveaxis(operands[k], axis, 0)
        for k, axis in enumerate(axes)
        if axis is not None
    }
    if maps.broadcasts and 0 not in mapped:
        size = len(next(iter(mapped.values())))
        settings = [mapped.get(k, operands[k][None]) for k in range(1, len(operands))]
        return linear(maps, (size, *shape), operands[0], *settings), 0

    def one(rows: dict[int, Any]) -> Array:
        return linear(maps, shape, *(rows.get(k, x) for k, x in enumerate(operands)))

    return jax.lax.map(one, mapped), 0


_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(
    lambda x, *settings, shape, **_: jax.core.ShapedArray(shape, x.dtype)
)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
