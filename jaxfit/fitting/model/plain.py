"""Calling a model on plain arrays: to check its trace, or in place of one."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.backend.tracing.opaque import Point
from jaxfit.backend.tracing.program import Program
from jaxfit.fitting.model.curve import Curve
from jaxfit.fitting.model.forms import Form, Layout, arranged

_TOLERANCE = 1e-6  # of each value, or of the range of them all if that is less
_ROUNDING, _ROUNDING_IN_FLOAT32 = 1e-11, 1e-5  # of the largest value


@dataclass(frozen=True)
class PlainCall:
    """The model as a user calls it with `result.params`: on Python's floats and copies of x."""

    form: Form
    names: tuple[str, ...]
    layout: Layout
    dtypes: tuple[np.dtype, ...] = ()  # those of x, if the model cannot take it as floats

    def __call__(self, point: Point) -> np.ndarray:
        array = np.array
        if self.dtypes:
            point = point._replace(arrays=[*map(_exactly, point.arrays, self.dtypes, strict=False)])
        try:
            output = self._on(point.parameters.tolist(), map(array, point.arrays))
            if not np.iscomplexobj(output):  # as is a root of a negative float
                return np.ma.filled(output.astype(float), np.nan)
        except (ArithmeticError, AttributeError, TypeError) as error:
            if getattr(error, "name", "") == "at" or isinstance(error, jax.errors.JAXTypeError):
                array = jnp.array  # type: ignore[assignment]
        # NumPy's scalars have a shape and methods, and give infinity or NaN where floats raise.
        output = self._on([*point.parameters], map(array, point.arrays))
        if np.iscomplexobj(output):
            output = np.ma.stack([output.real, output.imag])
        return np.ma.filled(output.astype(float), np.nan)

    def is_complex(self, point: Point) -> bool:
        """Whether the first axis of the output is its real and imaginary parts."""
        with np.errstate(all="ignore"):
            arrays = (
                map(_exactly, point.arrays, self.dtypes, strict=True)
                if self.dtypes
                else point.arrays
            )
            return np.iscomplexobj(self._on([*point.parameters], map(np.array, arrays)))

    def _on(self, values: list[float], arrays: map) -> np.ndarray:
        x = arranged(self.layout, [*arrays])
        return np.asanyarray(self.form.evaluate(x, dict(zip(self.names, values, strict=True))))

    def agrees_with(self, curve: Curve, point: Point) -> bool:
        """Whether `curve` gives the same values, at a point and beside it.

        The second point keeps a parameter that is zero from hiding a difference.
        """
        exact, x = point
        beside = np.where(exact == 0, 1e-2, exact) * (1 + 1e-3 * np.cos(np.arange(exact.size)))
        rounding = _ROUNDING_IN_FLOAT32 if _uses_float32(curve.program) else _ROUNDING
        for values in exact, beside:
            try:
                with np.errstate(all="ignore"):
                    plain = self(Point(values, x))
            except IndexError:  # where JAX takes the nearest entry
                return False
            except Exception:  # the model may serve only tracers, or have no value here
                continue
            traced = curve.evaluate(values[None], x).reshape(curve.shape)
            if plain.shape != traced.shape:
                return False
            finite = traced[np.isfinite(traced)]
            low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
            allowed = _TOLERANCE * np.fmin(abs(traced), high - low) + rounding * max(-low, high)
            if not np.isclose(plain, traced, 0, allowed, equal_nan=True).all():
                return False
        return True


def _exactly(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not np.array_equal(cast := array.astype(dtype), array, equal_nan=True):
        raise ValueError(f"the model needs x as {dtype}")
    return cast


def _uses_float32(program: Program) -> bool:
    return any(slot.dtype == np.float32 for step in program.instructions for slot in step.operands)
