"""The functions of expressions that JAX lacks, and the height and width of any peak."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backend.tracing.faddeeva import erfcx

Shape = Callable[[Mapping[str, Any]], Array]

_REACH = 1e8  # widths from zero, within which a peak is measured
_HALVINGS = 32  # one more step, which squares the error, then gives every digit


def emg(x: Any, sigma: Any, tau: Any) -> Array:
    """A Gaussian convolved with a decay, of unit area. A negative `tau` puts the tail in front."""
    u, k = x * jnp.sign(tau) / jnp.abs(sigma), jnp.abs(sigma) / jnp.abs(tau)
    # The textbook's exp(k²/2 − ku)·erfc(z) is ∞·0 for a short decay.
    z = (k - u) / math.sqrt(2)
    scaled = jnp.exp(-0.5 * u**2) * erfcx(jnp.abs(z))
    tail = 2 * jnp.exp(jnp.minimum(k * (k / 2 - u), 0))
    return jnp.where(z < 0, tail - scaled, scaled) / (2 * jnp.abs(tau))


def spline(x: Any, *pairs: Any) -> Array:
    """The natural cubic spline through `knot, value, knot, value, ...`. It goes on as a line."""
    knots, values = pairs[::2], jnp.stack(jnp.broadcast_arrays(*pairs[1::2]))
    numbers = all(isinstance(knot, float) for knot in knots)
    if len(pairs) % 2 or len(knots) < 2 or not numbers or not (np.diff(knots) > 0).all():
        raise ValueError("spline takes x, and then rising numbers, each followed by its value")
    if values.ndim > 1:
        raise ValueError("the values of a spline must be single numbers")
    t, (gaps, each) = np.array(knots), (np.diff(knots)[:, None], np.eye(len(knots)))
    # The rows of `bends` give the second derivative at each knot, from the values.
    bands = np.diag(2 * (gaps[:-1] + gaps[1:])[:, 0]) + sum(
        np.diag(gaps[1:-1, 0], k) for k in (1, -1)
    )
    bends = np.zeros_like(each)
    bends[1:-1] = np.linalg.solve(bands, 6 * np.diff(np.diff(each, axis=0) / gaps, axis=0))
    table = jnp.asarray(
        np.stack([each[:-1], each[1:], bends[:-1] * gaps**2, bends[1:] * gaps**2]), x.dtype
    )
    place = jnp.sum(x[..., None] >= t[1:-1], -1)
    first, gap = (jnp.asarray(a, x.dtype)[place] for a in (t[:-1], gaps[:, 0]))
    along = ((x - first) / gap)[..., None]

    def cubic(s: Array) -> Array:
        inside = jnp.clip(s, 0, 1)
        return (inside**2 * (3 * s - 2 * inside) - s) / 6

    weights = 1 - along, along, cubic(1 - along), cubic(along)
    basis = sum(weight * part for weight, part in zip(weights, table[:, place], strict=True))
    return jnp.matmul(basis, values, precision="highest")


def height_of(shape: Shape, values: Mapping[str, Any], width: Any) -> Array:
    """The greatest value of a peak in x that lies near zero, and has about this `width`."""
    return shape({**values, "x": _Peak(shape, values, width).summit()})


def fwhm_of(shape: Shape, values: Mapping[str, Any], width: Any) -> Array:
    """The full width at half maximum of such a peak."""
    peak = _Peak(shape, values, width)
    summit = peak.summit()
    half = peak.at(summit) / 2
    sides = peak.bisect(lambda x: peak.at(x) > half, summit, jnp.array([-1, 1]) * peak.reach)
    # One step of Newton's method carries the derivatives.
    excess = shape({**values, "x": sides}) - shape({**values, "x": summit}) / 2
    left, right = sides - excess / peak.slope(sides)
    return right - left


class _Peak:
    """A shape whose parameters are held, so that no search on it is differentiated."""

    def __init__(self, shape: Shape, values: Mapping[str, Any], width: Any) -> None:
        self.shape, (self.values, self.width) = shape, lax.stop_gradient((values, jnp.abs(width)))
        self.reach = _REACH * self.width

    def at(self, x: Any) -> Array:
        return self.shape({**self.values, "x": x})

    def slope(self, x: Array) -> Array:
        return jax.jvp(self.at, (x,), (jnp.ones_like(x),))[1]

    def summit(self) -> Array:
        level = self.at(0 * self.width)  # far below that, the slope may be lost to rounding
        return self.bisect(
            lambda x: jnp.where(self.at(x) < level, x < 0, self.slope(x) > 0),
            -self.reach,
            self.reach,
        )

    def bisect(self, holds: Callable[[Array], Array], true: Array, false: Array) -> Array:
        """Where a condition stops holding, between an x at which it is `true` and one where not."""

        def halve(_: Any, ends: Any) -> Any:
            middle = (ends[0] + ends[1]) / 2
            good = holds(self.width * jnp.sinh(middle))
            return jnp.where(good, middle, ends[0]), jnp.where(good, ends[1], middle)

        ends = tuple(jnp.arcsinh(x / self.width) for x in jnp.broadcast_arrays(true, false))
        return self.width * jnp.sinh(lax.fori_loop(0, _HALVINGS, halve, ends)[0])
