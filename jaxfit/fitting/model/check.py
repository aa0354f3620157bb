"""Checking that a trace is the function that the user wrote."""

import contextlib
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxfit.fitting.model.curve import Curve
from jaxfit.fitting.model.forms import Form, Layout, arranged

_TOLERANCE = 1e-5  # of the largest value, which allows for a model that works in float32


def agrees_with_plain_call(
    form: Form, curve: Curve, layout: Layout, x: Sequence[np.ndarray], values: dict[str, float]
) -> bool:
    """Whether `curve` gives what `form` gives for plain arrays, at `values` and beside them.

    The second point keeps a parameter that is zero from hiding a difference.
    """
    exact = np.array([*values.values()])
    beside = np.where(exact == 0, 1e-2, exact) * (1 + 1e-3 * np.cos(np.arange(exact.size)))
    for point in exact, beside:
        plain = _plain_call(form, layout, x, dict(zip(values, point.tolist(), strict=True)))
        if plain is not None:
            traced = curve.evaluate(point[None], x).reshape(curve.shape)
            scale = np.abs(traced[np.isfinite(traced)]).max(initial=0)
            if not np.allclose(plain, traced, 0, _TOLERANCE * scale, equal_nan=True):
                return False
    return True


def _plain_call(
    form: Form, layout: Layout, x: Sequence[np.ndarray], values: dict[str, float]
) -> np.ndarray | None:
    """None where the model has no value, as when Python's own floats divide by zero."""
    for copy in np.array, jnp.array:  # a model written for JAX may need its arrays
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            output = np.asarray(form.evaluate(arranged(layout, [*map(copy, x)]), values))
            return None if np.iscomplexobj(output) else output.astype(float)
    return None
