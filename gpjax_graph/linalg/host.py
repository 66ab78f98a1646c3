"""NumPy functions as JAX operations."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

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
        return [jnp.asarray(result) for result in run(*arguments)]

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
    lock, last = threading.Lock(), []

    def remembering(*arguments: Host) -> Any:
        with lock:
            if not (last and all(map(np.array_equal, arguments, last[0]))):
                last[:] = [[np.array(a) for a in arguments], function(*arguments)]
            return last[1]

    return remembering


def linear(
    forward: Callable[..., Any],
    transpose: Callable[..., Any],
    shape: Shape,
    x: Any,
    *settings: Any,
    broadcasts: bool = False,
) -> Array:
    """``forward(x, *settings)``, linear in ``x``, with derivatives of any order in it.

    With ``broadcasts`` the result has the settings' broadcast shape, and ``vmap``
    over the settings becomes one call.
    """
    maps = (forward, transpose)
    return _linear_p.bind(x, *settings, maps=maps, shape=shape, broadcasts=broadcasts)


_linear_p = Primitive("host_linear")


def _evaluate(*operands: Any, maps: Any, shape: Shape, broadcasts: bool) -> Array:
    return call(lambda *values: [maps[0](*values)], [shape], *operands)[0]


def _jvp(primals: Any, tangents: Any, **options: Any) -> Any:
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[1:]):
        raise NotImplementedError(
            "The precision solver has no derivative of this order; use "
            "GraphPrior(..., solver='spectral')."
        )
    bind = functools.partial(_linear_p.bind, **options)
    return bind(*primals), bind(ad.instantiate_zeros(tangents[0]), *primals[1:])


def _transpose(cotangent: Any, x: Any, *settings: Any, maps: Any, **_: Any) -> Any:
    cotangent = ad.instantiate_zeros(cotangent)
    result = linear(maps[1], maps[0], x.aval.shape, cotangent, *settings)
    return [result, *[None] * len(settings)]


def _batch(operands: Any, axes: Any, *, shape: Shape, **options: Any) -> Any:
    mapped = {
        k: jnp.moveaxis(operands[k], axis, 0)
        for k, axis in enumerate(axes)
        if axis is not None
    }
    if options["broadcasts"] and 0 not in mapped:
        size = len(next(iter(mapped.values())))
        settings = [mapped.get(k, operands[k][None]) for k in range(1, len(operands))]
        return _linear_p.bind(
            operands[0], *settings, shape=(size, *shape), **options
        ), 0

    def one(rows: dict[int, Any]) -> Array:
        each = [rows.get(k, operand) for k, operand in enumerate(operands)]
        return _linear_p.bind(*each, shape=shape, **options)

    return jax.lax.map(one, mapped), 0


_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(
    lambda x, *settings, shape, **_: jax.core.ShapedArray(shape, x.dtype)
)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
