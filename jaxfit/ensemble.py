"""One estimator on many noisy data sets. `docs/selection.md` is the manual."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import Values, as_array, floating, pytree_class
from jaxfit.backend.compile import blocking_jit, jit
from jaxfit.backend.devices import using
from jaxfit.backend.precision import like_inputs, scope
from jaxfit.backend.tracing.program import without_jit
from jaxfit.drivers.members import members, predicted, shares, sound, stacked
from jaxfit.linear.data import Outcome, blank

__all__ = ["BiasVariance", "Box", "Ensemble", "Fits", "bias_variance", "box"]


@pytree_class
class BiasVariance:
    """Averages over the data sets that succeeded, with a leading axis for a grid or a path.

    Attributes:
        failed: How many of the `count` data sets failed, and are left out.
        bias2: The mean over the points of (mean − truth)².
        variance: The mean over the points of the predictions' variance.
        noise: The variance of the noise.
        test_error: bias2 + variance + noise.
        mean: The mean prediction at each point.
    """

    failed: Array
    count: Array
    bias2: Array
    variance: Array
    noise: Array
    test_error: Array
    mean: Array = field(repr=False)
    pointwise_bias2: Array = field(repr=False)
    pointwise_variance: Array = field(repr=False)

    def error_on(self, y: Values) -> Array:
        """The fits' mean squared error against measurements `y` at the test points."""
        y = as_array(y, "y")
        _check_points(self.mean.shape, y.shape, "y")
        return _error_on(self, y)


@blocking_jit()
def _error_on(fits: BiasVariance, y: Array) -> Array:
    return fits.variance + jnp.mean((fits.mean - y) ** 2, _last(y.ndim))


class _Moments(NamedTuple):
    size: Array  # with an axis of length one for each axis of the points
    mean: Array
    squares: Array  # about the mean

    @staticmethod
    def of(values: tuple[Array, Array], live: Array) -> _Moments:
        predictions, used = values
        used &= live.reshape(-1, *[1] * (used.ndim - 1))
        count = used.sum(0)
        mean = jnp.where(used, predictions, 0).sum(0) / jnp.maximum(count, 1)
        return _Moments(count, mean, jnp.sum(jnp.where(used, predictions - mean, 0) ** 2, 0))

    def join(self, other: _Moments) -> _Moments:
        """Chan's update, which subtracts no large sums."""
        count, gap = self.size + other.size, other.mean - self.mean
        share = other.size.astype(gap.dtype) / jnp.maximum(count, 1)
        squares = self.squares + other.squares + gap * (gap * (share * self.size))
        return _Moments(count, self.mean + gap * share, squares)


def _last(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def _check_points(shape: tuple[int, ...], points: tuple[int, ...], name: str) -> None:
    if not points or 0 in points or shape[-len(points) :] != points:
        raise ValueError(
            f"a prediction has shape {shape}, which must end with the shape of {name}, {points}"
        )


def _screened(predictions: Array, truth: Array, success: Any = True) -> tuple[Array, Array]:
    _check_points(predictions.shape, truth.shape, "truth")
    used = sound(success, jnp.isfinite(predictions).all(_last(truth.ndim)))
    return predictions.astype(floating(predictions)), jnp.expand_dims(used, _last(truth.ndim))


@blocking_jit()
def _decomposed(parts: list[_Moments], truth: Array, noise: Array, count: Array) -> BiasVariance:
    each, points = jax.tree.map(lambda *a: jnp.stack(a), *parts), _last(truth.ndim)
    nothing = jax.tree.map(jnp.zeros_like, parts[0])
    total = jax.lax.scan(lambda so_far, part: (so_far.join(part), None), nothing, each)[0]
    mean = jnp.where(total.size > 0, total.mean, jnp.nan)
    bias2, variance = (mean - truth) ** 2, total.squares / total.size
    noise = jnp.mean(jnp.where(noise >= 0, noise**2, jnp.nan)).astype(mean.dtype)
    return BiasVariance(
        failed=count - total.size.squeeze(points),
        count=count,
        bias2=bias2.mean(points),
        variance=variance.mean(points),
        noise=noise,
        test_error=(bias2 + variance).mean(points) + noise,
        mean=mean,
        pointwise_bias2=bias2,
        pointwise_variance=variance,
    )


def bias_variance(predictions: Values, truth: Values, noise: Values = 0.0) -> BiasVariance:
    """Split the mean of (predictions − truth)² into bias² and variance.

    Args:
        predictions: Shape (datasets, points), or (datasets, candidates, points). A row that
            is not finite has failed.
        truth: Shape (points,), without noise.
        noise: The standard deviation of a measurement.

    Examples:
        >>> split = jf.ensemble.bias_variance([[1.0], [3.0], [np.nan]], [0.0])
        >>> float(split.bias2), float(split.variance), int(split.failed)
        (4.0, 1.0, 1)
    """
    predictions, truth = as_array(predictions, "predictions"), as_array(truth, "truth")
    _check_points(predictions.shape[1:], truth.shape, "truth")
    moments = _moments(predictions, truth)
    return _decomposed([moments], truth, as_array(noise, "noise"), len(predictions))


@jit()
def _moments(predictions: Array, truth: Array) -> _Moments:
    return _Moments.of(_screened(predictions, truth), jnp.ones(len(predictions), bool))


class Fits(NamedTuple):
    """What the estimator returned, with leading axes (datasets,) or (datasets, grid)."""

    failed: Array  # how many data sets, for each value of a grid
    success: Array
    values: Any  # NaN where it failed


def _judged(part: Any) -> tuple[Array, Any]:
    success = jnp.all(part.success if hasattr(part, "success") else jnp.isfinite(part))
    if hasattr(part, "success") and not isinstance(part, Outcome):  # it kept its last trial
        part = jax.tree.map(lambda leaf: blank(jnp.asarray(leaf), ~success), part)
    return success, part


# JAX would compile each separate operation that is not inside such a program.
_first = blocking_jit()(lambda each: each(np.int32(0)))
_failures = jit()(lambda success: jnp.sum(~success, 0))


@dataclass(frozen=True)
class Ensemble:
    """`count` data sets y = truth(x) + noise·N(0, 1), which the key alone fixes.

    Attributes:
        x: The points, or a function that draws them from a key for each data set.
        noise: The standard deviation, or a function of x that gives it.
        tile: The most data sets in one `vmap`. By default, what fits in the cache.
        devices: Where to work, as in `fit_batch`. The result does not depend on it.

    Examples:
        >>> sets = jf.ensemble.Ensemble(jax.random.key(0), jnp.sin, np.arange(5.0), 0.1, count=8)
        >>> sets.fit(lambda x, y: y.mean()).values.shape
        (8,)
    """

    key: Array
    truth: Callable[[Any], Array]
    x: Any
    noise: Any
    count: int = 100
    tile: int | None = None
    devices: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.count, int | np.integer) or not 0 < self.count <= 1 << 30:
            raise ValueError(f"count must be an integer from 1 to 2³⁰, not {self.count!r}")
        if isinstance(self.noise, int | float) and not 0 <= self.noise < np.inf:
            raise ValueError(f"noise must be a finite standard deviation, not {self.noise}")

    def data(self) -> tuple[Array, Array]:
        """The x and y of every data set, along a leading axis."""
        with using(self.devices):
            return stacked(members(self._draw), self.count, self.tile)

    def observe(self, x: Values) -> Array:
        """Noisy measurements at `x`, independent of every data set: a test set."""
        x = as_array(x, "x")
        return _first(members(lambda _: self._measure(jax.random.fold_in(self.key, self.count), x)))

    def fit(self, estimator: Callable[..., Any], grid: Any = None) -> Fits:
        """`estimator(x, y)`, or `estimator(x, y, value)` over a grid, for every data set.

        It returns any pytree of arrays and results. It has failed if a result's `success` is
        false, or an array is not finite.
        """
        with using(self.devices):
            each = members(functools.partial(self._fitted, estimator), grid)
            success, values = stacked(each, self.count, self.tile)
        return Fits(_failures(success), success, values)

    def bias_variance(
        self,
        estimator: Callable[..., Any],
        x_test: Values,
        predict: Callable[..., Array] | None = None,
        grid: Any = None,
    ) -> BiasVariance:
        """The decomposition at `x_test`, in memory that does not grow with `count`.

        The estimator is that of `fit`. `predict(fit, x_test)` is by default `fit.predict(x_test)`.
        """
        x_test = as_array(x_test, "x_test")
        truth, noise = _first(members(lambda _: self._clean(x_test)))

        def member(index: Array, *value: Any) -> tuple[Array, Array]:
            ok, fit = self._fitted(estimator, index, *value)
            return _screened(predicted(fit, x_test, predict), truth, getattr(fit, "success", ok))

        with using(self.devices):
            parts = shares(members(member, grid), self.count, self.tile, _Moments)
            return _decomposed(parts, truth, noise, self.count)

    def _fitted(self, estimator: Any, index: Array, *value: Any) -> tuple[Array, Any]:
        fit = without_jit(estimator)(*self._draw(index), *value)
        parts, structure = jax.tree.flatten(fit, lambda part: hasattr(part, "success"))
        success, blanked = zip(*map(_judged, parts), strict=True)
        return jnp.array(success).all(), jax.tree.unflatten(structure, blanked)

    def _draw(self, index: Array) -> tuple[Array, Array]:
        places, errors = jax.random.split(jax.random.fold_in(self.key, index))
        x = self.x(places) if callable(self.x) else jnp.asarray(as_array(self.x, "x"))
        return x, self._measure(errors, x)

    def _measure(self, key: Array, x: Array) -> Array:
        truth, noise = self._clean(x)
        errors = jax.random.normal(key, truth.shape, floating(truth))
        return truth + jnp.where(noise >= 0, noise, jnp.nan).astype(errors.dtype) * errors

    def _clean(self, x: Array) -> tuple[Array, Array]:
        truth = as_array(without_jit(self.truth)(x), "truth")
        noise = as_array(self.noise(x) if callable(self.noise) else self.noise, "noise")
        if noise.shape not in ((), truth.shape):
            raise ValueError(
                f"noise has shape {noise.shape} and truth(x) {truth.shape}: "
                "give a scalar, or a function of x"
            )
        return truth, noise


class Box(NamedTuple):
    """Box-plot statistics of each column, over its finite values.

    Attributes:
        failed: How many values are not finite.
        lower_whisker: The furthest value within 1.5 interquartile ranges below the box.
        outliers: Shaped like the values: true beyond the whiskers.
    """

    failed: Array
    mean: Array
    median: Array
    lower_quartile: Array
    upper_quartile: Array
    lower_whisker: Array
    upper_whisker: Array
    outliers: Array


def box(values: Values) -> Box:
    """Quartiles, whiskers and outliers along the first axis, as matplotlib defines them.

    Examples:
        >>> spread = jf.ensemble.box([1.0, 2.0, 3.0, 4.0, 50.0])
        >>> float(spread.median), float(spread.upper_whisker), int(spread.outliers.sum())
        (3.0, 4.0, 1)
    """
    values = as_array(values, "values")
    if not values.ndim or not len(values):
        raise ValueError(f"values must have shape (datasets, ...), not {values.shape}")
    return _box(values)


@blocking_jit()
def _box(values: Array) -> Box:
    finite = jnp.isfinite(values)
    values = jnp.where(finite, values.astype(floating(values)), jnp.nan)
    lower, median, upper = jnp.nanquantile(values, jnp.array([0.25, 0.5, 0.75], values.dtype), 0)
    outliers = (values < lower - 1.5 * (upper - lower)) | (values > upper + 1.5 * (upper - lower))
    inside = jnp.where(outliers, jnp.nan, values)
    whiskers = jnp.minimum(jnp.nanmin(inside, 0), lower), jnp.maximum(jnp.nanmax(inside, 0), upper)
    return Box((~finite).sum(0), jnp.nanmean(values, 0), median, lower, upper, *whiskers, outliers)


scope(globals(), like_inputs)
