"""NumPy functions as JAX operations."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Float

from gpjax_graph.checks import is_traced
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Host, Key, Scalar, T

Shape = tuple[int, ...]
Function = Callable[..., Sequence[Scalar]]


def call(
    function: Function, shapes: Sequence[Shape], *arguments: Scalar
) -> list[Array]:
    """Run ``function`` on the host, in float64; it returns one array per shape.

    With concrete arguments that is a plain call. ``function`` must not use JAX.
    """

    def run(*values: object) -> list[Host]:
        arrays = map(np.asarray, values)
        wide = [np.asarray(a, float) if a.dtype.kind == "f" else a for a in arrays]
        return list(map(np.reshape, map(np.asarray, function(*wide)), shapes))

    if not is_traced(arguments):
        return run(*arguments)
    likes = [jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in shapes]
    arrays = list(map(jnp.asarray, arguments))
    if not dense.on_cpu():
        return _from_device(run, likes, arrays)

    # pure_callback hands its arguments back to XLA, which can deadlock on one core.
    def fill(_: object, results: list[object], *buffers: object) -> None:
        for buffer, result in zip(results, run(*buffers), strict=True):
            np.asarray(buffer)[...] = result

    return buffer_callback(fill, likes, vmap_method="sequential")(*arrays)


def _from_device(
    run: Function, likes: list[jax.ShapeDtypeStruct], arrays: list[Array]
) -> list[Array]:
    """Values cross as bytes: a callback does not see a scoped ``enable_x64``."""
    kinds, dtype = [array.dtype for array in arrays], likes[0].dtype

    def on_bytes(*parts: Array) -> list[Host]:
        pairs = zip(parts, kinds, strict=True)
        values = [np.array(part).view(kind)[..., 0] for part, kind in pairs]
        return [
            np.array(x, dtype, order="C")[..., None].view("u1") for x in run(*values)
        ]

    raw = [jax.ShapeDtypeStruct((*x.shape, dtype.itemsize), "u1") for x in likes]
    parts = [jax.lax.bitcast_convert_type(array, "u1") for array in arrays]
    results = jax.pure_callback(on_bytes, raw, *parts, vmap_method="sequential")
    return [jax.lax.bitcast_convert_type(result, dtype) for result in results]


def with_rule(
    function: Callable[..., T], rule: Callable[..., tuple[T, T]], *arguments: object
) -> T:
    """``function(*arguments)``, whose JVP is ``rule(primals, tangents)``."""
    if not is_traced(arguments):
        return function(*arguments)
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments))
    wrapped.defjvp(lambda primals, tangents: rule(primals, tangents))
    return wrapped(*arguments)


def remember_last(function: Callable[..., T]) -> Callable[..., T]:
    """Skip a repeat of the previous call, which ``fit_scipy`` makes at every step."""
    lock = threading.Lock()
    last: list[tuple[list[Host], T]] = []

    def remembering(*arguments: Scalar) -> T:
        with lock:
            if not (last and all(map(np.array_equal, arguments, last[0][0]))):
                last.clear()
                last.append(([np.array(a) for a in arguments], function(*arguments)))
            return last[0][1]

    return remembering


def white_noise(key: Key, stream: int, shape: Shape) -> Float[Array, "..."]:
    """Standard normals from NumPy's generator, which has nothing to compile."""

    def draw(seed: Host) -> list[Host]:
        return [np.random.default_rng([stream, *seed]).standard_normal(shape)]

    return call(draw, [shape], jax.random.key_data(key))[0]


class Maps(NamedTuple):
    """A linear map and its transpose on the host, each of ``(x, *settings)``."""

    forward: Callable[..., Host]
    transpose: Callable[..., Host]
    # The result has the settings' broadcast shape, so vmap over them is one call.
    broadcasts: bool = False


def linear(maps: Maps, shape: Shape, x: Array, *settings: Scalar) -> Array:
    """``maps.forward(x, *settings)``, with derivatives of any order in ``x``."""
    if not is_traced(x, settings):
        return _evaluate(x, *settings, maps=maps, shape=shape)
    operands = map(jnp.asarray, (x, *settings))
    return _linear_p.bind(*operands, maps=maps, shape=shape)


def _evaluate(*operands: Scalar, maps: Maps, shape: Shape) -> Array:
    return call(lambda *values: [maps.forward(*values)], [shape], *operands)[0]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[object], *, maps: Maps, shape: Shape
) -> tuple[Array, ...]:
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[1:]):
        raise NotImplementedError(
            "The precision solver has no derivative of this order, and none of "
            "samples; use GraphPrior(..., solver='spectral')."
        )
    pair = primals[0], ad.instantiate_zeros(tangents[0])
    return tuple(dense.exported(linear(maps, shape, x, *primals[1:])) for x in pair)


def _transpose(
    cotangent: object, x: ad.UndefinedPrimal, *settings: Array, maps: Maps, shape: Shape
) -> list[Array | None]:
    back, step = Maps(maps.transpose, maps.forward), ad.instantiate_zeros(cotangent)
    result = linear(back, x.aval.shape, step, *settings)
    return [dense.exported(result), *[None] * len(settings)]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, maps: Maps, shape: Shape
) -> tuple[Array, int]:
    mapped = {
        k: jnp.moveaxis(operands[k], axis, 0)
        for k, axis in enumerate(axes)
        if axis is not None
    }
    if maps.broadcasts and 0 not in mapped:
        size = len(next(iter(mapped.values())))
        settings = [mapped.get(k, operands[k][None]) for k in range(1, len(operands))]
        return dense.exported(linear(maps, (size, *shape), operands[0], *settings)), 0

    def one(rows: dict[int, Array]) -> Array:
        return linear(maps, shape, *(rows.get(k, x) for k, x in enumerate(operands)))

    return jax.lax.map(one, mapped), 0


_linear_p = Primitive("host_linear")
_linear_p.def_impl(lambda *a, **options: dense.exported(_evaluate(*a, **options)))
_linear_p.def_abstract_eval(
    lambda x, *settings, shape, **_: jax.core.ShapedArray(shape, x.dtype)
)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
