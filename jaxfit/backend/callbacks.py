"""Calls of plain Python from inside a program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from jaxfit.arrays import is_float64_on


def call_host(
    function: Callable[..., Any], outputs: Any, *arrays: Array, vmap_method: str = "sequential"
) -> Any:
    """Like `jax.pure_callback`, on NumPy's arrays, which `function` may write to."""
    shapes, structure = jax.tree.flatten(outputs)
    if jax.default_backend() == "cpu":
        # Without JAX's arrays in between, a call costs a small part of a `pure_callback`.
        in_place = InPlace(function, is_float64_on())
        results = buffer_callback(in_place, shapes, vmap_method=vmap_method)(*arrays)
        return jax.tree.unflatten(structure, results)
    # XLA may call from a thread that is outside the float64 scope, where JAX would round whatever
    # passes. So each 64-bit number travels as two 32-bit words.
    dtypes = tuple(a.dtype for a in arrays), tuple(a.dtype for a in shapes)
    packed = [
        jax.ShapeDtypeStruct((*a.shape, 2), np.uint32) if a.dtype.itemsize == 8 else a
        for a in shapes
    ]
    words = [lax.bitcast_convert_type(a, np.uint32) if a.dtype.itemsize == 8 else a for a in arrays]
    host = _InWords(InPlace(function, is_float64_on()), *dtypes)
    results = jax.pure_callback(host, packed, *words, vmap_method=vmap_method)
    return jax.tree.unflatten(
        structure, map(lax.bitcast_convert_type, results, dtypes[1], strict=True)
    )


@dataclass(frozen=True)
class InPlace:
    """`function` as a callback on buffers in the host's memory, in the mode of its caller."""

    function: Callable[..., Any]
    float64: bool

    def __call__(self, _: Any, outputs: list[Any], *buffers: Any) -> None:
        results = self.results([np.asarray(a).copy() for a in buffers])
        for output, result in zip(outputs, results, strict=True):
            np.asarray(output)[...] = result

    def results(self, arrays: list[np.ndarray]) -> list[Any]:
        with jax.enable_x64(self.float64):
            return jax.tree.leaves(self.function(*arrays))


@dataclass(frozen=True)
class _InWords:
    host: InPlace
    inputs: tuple[np.dtype, ...]
    outputs: tuple[np.dtype, ...]

    def __call__(self, *words: Any) -> list[np.ndarray]:
        arrays = [
            np.array(a, order="C").view(dtype)[..., 0] if dtype.itemsize == 8 else np.array(a)
            for a, dtype in zip(words, self.inputs, strict=True)
        ]
        results = self.host.results(arrays)
        arrays = [np.asarray(a, dtype) for a, dtype in zip(results, self.outputs, strict=True)]
        return [a[..., None].view(np.uint32) if a.dtype.itemsize == 8 else a for a in arrays]
