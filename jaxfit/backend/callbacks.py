"""Calls of plain Python from inside a program."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxfit.arrays import is_float64_on


def call_host(
    function: Callable[..., Any], outputs: Any, *arrays: Array, vmap_method: str = "sequential"
) -> Any:
    """`jax.pure_callback` on NumPy's arrays, which `function` may write to.

    XLA may call from a thread that is outside the float64 scope, where JAX would round whatever
    passes. So each 64-bit number travels as two 32-bit words.
    """
    shapes, structure = jax.tree.flatten(outputs)
    dtypes = tuple(a.dtype for a in arrays), tuple(a.dtype for a in shapes)
    packed = [
        jax.ShapeDtypeStruct((*a.shape, 2), np.uint32) if a.dtype.itemsize == 8 else a
        for a in shapes
    ]
    words = [lax.bitcast_convert_type(a, np.uint32) if a.dtype.itemsize == 8 else a for a in arrays]
    host = _InWords(function, *dtypes, is_float64_on())
    results = jax.pure_callback(host, packed, *words, vmap_method=vmap_method)
    return jax.tree.unflatten(
        structure, map(lax.bitcast_convert_type, results, dtypes[1], strict=True)
    )


@dataclass(frozen=True)
class _InWords:
    function: Callable[..., Any]
    inputs: tuple[np.dtype, ...]
    outputs: tuple[np.dtype, ...]
    float64: bool

    def __call__(self, *words: Any) -> list[np.ndarray]:
        arrays = [
            np.array(a, order="C").view(dtype)[..., 0] if dtype.itemsize == 8 else np.array(a)
            for a, dtype in zip(words, self.inputs, strict=True)
        ]
        with jax.enable_x64(self.float64):
            results = jax.tree.leaves(self.function(*arrays))
        arrays = [np.asarray(a, dtype) for a, dtype in zip(results, self.outputs, strict=True)]
        return [a[..., None].view(np.uint32) if a.dtype.itemsize == 8 else a for a in arrays]
