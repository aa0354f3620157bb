"""What every regression shares: input checks, weights, centring, outputs and the result.

A method is a kernel `(Data, *numbers, **settings) -> Regression` for one output.
`regress` compiles it once for each shape and maps it over the outputs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.arrays import (
    Values,
    as_array,
    by_name,
    column_names,
    floating,
    is_traced,
    leniently,
    pytree_class,
    static,
)
from jaxfit.backend.compile import blocking_jit, cached
from jaxfit.backend.devices import put
from jaxfit.backend.tracing.reuse import shared_length
from jaxfit.criteria import Criteria
from jaxfit.drivers.failures import maskable, moving_part, nan_if_failed, tangent_signal
from jaxfit.linalg import matmul
from jaxfit.linear.condense import Condensed, Totals, condense
from jaxfit.linear.factor import compress
from jaxfit.linear.lapack import solve
from jaxfit.losses import lp_norm
from jaxfit.status import Status


class Options(TypedDict, total=False):
    """The keywords of every penalised fit, which `ridge` describes."""

    weights: Values | None
    intercept: bool
    standardise: bool


@pytree_class
class Outcome:
    """A pytree of arrays with a `Status`, as an integer."""

    status: Array

    @property
    def success(self) -> Array:
        """Whether every part of the answer was found. The parts that were not are NaN."""
        return self.status == Status.CONVERGED


@pytree_class
class Regression(Outcome):
    """A fitted linear model. With several outputs, every estimate gains a last axis.

    Attributes:
        coef: Shape (p,), or one row for each model of a path. In the units of the columns.
        intercept: Zero unless `intercept=True`.
        several_outputs: Whether y had a last axis of outputs.
        columns: The names of the columns, if A was a frame.
    """

    coef: Array
    intercept: Array
    several_outputs: bool = static(False)
    columns: tuple[Any, ...] | None = static(None)

    def predict(self, A: Values) -> Array:
        """A·coef + intercept for A of shape (n, p), with one row for each model of a path.

        After a fit on a frame, a frame's columns are taken by name, and any others are ignored.
        """
        A = self._design(A)
        arrays: Any = A, self.coef, self.intercept
        if type(A) is not np.ndarray or is_traced(arrays):
            return predicted(*arrays, self.several_outputs, None)
        with np.errstate(all="ignore"):  # NumPy compiles nothing for a new number of rows
            coef, intercept = map(np.asarray, arrays[1:])
            found = _predicted(np.matmul, A, coef, intercept, self.several_outputs)
        return put(found.astype(floating(*arrays), copy=False))

    def _design(self, A: Values) -> Any:
        A = as_array(by_name(A, self.columns, "A"), "A")
        size = self.coef.shape[-1 - self.several_outputs]
        if A.ndim != 2 or A.shape[1] != size:
            raise ValueError(f"A must have shape (n, {size}), not {A.shape}")
        return A


def _predicted(product: Any, A: Any, coef: Any, intercept: Any, several_outputs: bool) -> Any:
    if several_outputs:
        return product(A, coef) + intercept[..., None, :]
    return product(coef, A.T) + intercept[..., None]


@blocking_jit(3, 4)
def predicted(A: Array, coef: Array, intercept: Array, several_outputs: bool, link: Any) -> Array:
    """`link(A·coef + intercept)`, whose NaNs can be masked out of a derivative."""

    def values(A: Array, coef: Array, intercept: Array) -> Array:
        linear = _predicted(matmul, A, coef, intercept, several_outputs)
        return linear if link is None else link(linear)

    def rule(arrays: Any, tangents: Any) -> tuple[Array, Array]:
        result = wrapped(*arrays)
        rebuild, moving, dots = moving_part(arrays, tangents)

        def finite(moving: Any) -> Array:
            return values(*(jnp.where(jnp.isnan(a), 0, a) for a in rebuild(moving)))

        dot = jax.jvp(finite, (moving,), (dots,))[1]
        return result, nan_if_failed(jnp.isnan(result), dot, tangent_signal(moving, dots))

    wrapped = jax.custom_jvp(values)
    wrapped.defjvp(leniently(rule), symbolic_zeros=True)
    return wrapped(A, coef, intercept)


R = TypeVar("R", bound=Regression)
_DIRECT: set[Callable] = set()
_CONDENSABLE: dict[Callable, bool] = {}
_PER_ROW = "loo_residuals", "weights"
_COUNTS = "estimated", "points", "fingerprint"
_MOST_PADDING = 1 << 28  # multiplications


class Data(NamedTuple):
    """One output's problem, with the columns centred and standardised as asked."""

    columns: Array  # (n, p)
    y: Array  # (n,), as given
    weights: Array  # (n,)
    centre: Array  # (p,): taken from the columns, before they were divided by `scale`
    scale: Array  # (p,)
    level: Array  # the mean of y, or zero without an intercept
    valid: Array
    intercept: bool
    condensed: Totals | None = None  # of the given rows, if `condense` has replaced them

    @property
    def sqrt_weights(self) -> Array:
        """√weights, which multiplies each residual."""
        used = self.weights > 0
        return jnp.where(used, jnp.sqrt(jnp.where(used, self.weights, 1)), 0)

    @property
    def totals(self) -> Totals:
        return self.condensed or Totals.of(self.y, self.weights)

    def squares(self) -> tuple[Array, Array]:
        """The design and target of a sum of squares, from which centring removed the intercept."""
        if self.condensed:
            return self.columns, self.y
        return self.columns * self.sqrt_weights[:, None], (self.y - self.level) * self.sqrt_weights

    def compressed(self) -> tuple[Array, Array]:
        """The same sum of squares in at most p + 1 rows."""
        return self.squares() if self.condensed else compress(*self.squares())

    def with_constant(self) -> Array:
        """The columns, and one of ones if there is an intercept: for every other loss."""
        return jnp.pad(self.columns, ((0, 0), (0, self.intercept)), constant_values=1)

    def finish(
        self,
        kind: type[R],
        coef: Array,
        status: Array | Status = Status.CONVERGED,
        valid: Array | bool = True,
        **fields: Array,
    ) -> R:
        """Return to the user's units, and blank the models that failed.

        `coef` has a last axis that matches `columns` or `with_constant()`.
        """
        size = len(self.scale)
        level = coef[..., size] if coef.shape[-1] > size else self.level
        coef = coef[..., :size] / self.scale
        intercept = level - matmul(coef, self.centre)
        broken = (status == Status.CONVERGED) & ~jnp.isfinite(coef).all(-1)
        status = jnp.where(broken, Status.NOT_FINITE, status)
        status = jnp.where(self.valid & valid, status, Status.BAD_DATA).astype(jnp.int32)
        fields = {"coef": coef, "intercept": intercept, **fields}
        blanked: dict[str, Any] = {name: blank(a, status) for name, a in fields.items()}
        return kind(status=status.max(), **blanked)


def blank(values: Array, status: Array) -> Array:
    """NaN where `status`, which spans the leading axes, is a failure."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    found = jnp.expand_dims(status == Status.CONVERGED, range(status.ndim, values.ndim))
    return jnp.where(found, values, jnp.nan)


def all_blank(result: Any) -> Array:
    """Whether no part of a result was found."""
    return jnp.isnan(result.coef).all()


def succeeded(condition: Array, otherwise: Status | Array) -> Array:
    return jnp.where(condition, Status.CONVERGED, otherwise)


def is_penalty(lam: Array) -> Array:
    return (lam >= 0) & (lam < jnp.inf)


def checked(A: Values, y: Values, weights: Values | None) -> tuple[Any, Any, Any]:
    A, y = as_array(A, "A", 2), as_array(y, "y")
    if y.ndim not in (1, 2) or len(y) != len(A) or y.size == 0:
        raise ValueError(
            f"y must have shape ({len(A)},) or ({len(A)}, outputs) to match A of shape "
            f"{A.shape}, not {y.shape}"
        )
    if weights is not None:
        weights = as_array(weights, "weights")
        if weights.shape != (len(A),):
            raise ValueError(f"weights must have shape ({len(A)},), not {weights.shape}")
    return A, y, weights


def direct[R: Regression](kernel: Callable[..., R]) -> Callable[..., R]:
    """Mark a kernel that does not iterate, so that several outputs share its factorisation."""
    _DIRECT.add(kernel)
    return kernel


def condensable[R: Regression](kernel: Callable[..., R], ridge: bool = False) -> Callable[..., R]:
    """Mark a kernel that reads the rows only through `squares`, `compressed` and `totals`.

    With `ridge`, its first number is the λ of a penalty λ‖w‖², which condensed rows include.
    """
    _CONDENSABLE[kernel] = ridge
    return kernel


def regress[R: Regression](
    kernel: Callable[..., R],
    A: Values,
    y: Values,
    *numbers: Any,
    weights: Values | None = None,
    intercept: bool = False,
    standardise: bool = False,
    every_row: bool = False,
    **settings: Any,
) -> R:
    """Run `kernel`. New `numbers` compile nothing, and new `settings` do.

    Weightless rows may be added to share a program, unless `every_row` counts.
    """
    if unknown := settings.keys() - kernel.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is none of weights, intercept and standardise")
    options = bool(intercept), bool(standardise), tuple(settings.items())
    data = given = checked(A, y, weights)
    triangle = None
    if kernel in _CONDENSABLE:
        ridge = numbers[0] if _CONDENSABLE[kernel] else 0
        hashed = issubclass(kernel.__annotations__["return"], Criteria)
        triangle = condense(*given, bool(intercept), bool(standardise), ridge, hashed)
    if triangle:
        result = _compiled(_regress_condensed, kernel, options, len(triangle.y))(triangle, numbers)
    else:
        data = given if every_row else with_shared_length((kernel, options), *given)
        result = _compiled(_regress, kernel, options, data[0].shape)(*data, numbers)
    if (names := column_names(A)) is not None:
        result = dataclasses.replace(result, columns=names)
    if len(data[0]) == (count := len(given[0])):
        return result
    rows: Any = (..., slice(count), *[slice(None)] * result.several_outputs)
    per_row = {name: value for name, value in vars(result).items() if name in _PER_ROW}
    trim = (lambda a: a[rows]) if is_traced(per_row) else (lambda a: np.asarray(a)[rows])
    return dataclasses.replace(result, **put(jax.tree.map(trim, per_row)))


def with_shared_length(key: Any, A: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """A tall problem in NumPy's arrays, with any weightless rows that spare a compilation."""
    count, size = A.shape
    if count <= size + 1 or not all(a is None or type(a) is np.ndarray for a in (A, y, weights)):
        return A, y, weights
    spare = shared_length((key, size), count, _MOST_PADDING / (size * max(size, 32))) - count
    if not spare:
        return A, y, weights
    arrays = A, y, np.ones(count) if weights is None else weights
    A, y, weights = (np.concatenate([a, np.zeros((spare, *a.shape[1:]), a.dtype)]) for a in arrays)
    return A, y, weights


# The shape is in the key so that the cache also bounds the shapes for which code is kept.
@cached
def _compiled(run: Callable[..., Any], kernel: Any, options: Any, shape: Any) -> Callable[..., Any]:
    return blocking_jit()(functools.partial(run, kernel, options))


def _regress_condensed[R: Regression](
    kernel: Callable[..., R], options: Any, triangle: Condensed, numbers: Any
) -> R:
    (columns, y, centre, scale, level, totals), (intercept, _, settings) = triangle, options
    weights, valid = jnp.ones_like(y), jnp.array(True)
    data = Data(columns, y, weights, centre, scale, level, valid, intercept, totals)
    return kernel(data, *jax.tree.map(lambda a: a.astype(y.dtype), numbers), **dict(settings))


def _regress[R: Regression](
    kernel: Callable[..., R], options: Any, A: Array, y: Array, weights: Any, numbers: Any
) -> R:
    intercept, standardise, settings = options
    dtype = floating(A, y)
    A, y, weights, numbers = jax.tree.map(lambda a: a.astype(dtype), (A, y, weights, numbers))

    def one(A: Array, y: Array, weights: Any, numbers: Any) -> R:
        return kernel(prepare(A, y, weights, intercept, standardise), *numbers, **dict(settings))

    def together(A: Array, y: Array, weights: Any, numbers: Any) -> R:
        def output(y: Array) -> R:
            data = prepare(A, y, weights, intercept, standardise)
            # An output that is not finite would spoil the derivative of the shared factorisation.
            stand_in = jnp.where(data.valid, y, jnp.sin(jnp.arange(len(y), dtype=dtype)))
            data = prepare(A, stand_in, weights, intercept, standardise)._replace(valid=data.valid)
            return kernel(data, *numbers, **dict(settings))

        return jax.vmap(output)(y.T)

    if y.ndim == 1:
        result = maskable(one, all_blank)(A, y, weights, numbers)
    elif kernel in _DIRECT:
        result = _outputs_last(maskable(together, all_blank)(A, y, weights, numbers))
    else:
        result = _outputs_last(
            lax.map(lambda y: maskable(one, all_blank)(A, y, weights, numbers), y.T)
        )
    # A count has no derivative, even where it is blank.
    counts = {name: value for name, value in vars(result).items() if name in _COUNTS}
    return dataclasses.replace(result, **lax.stop_gradient(counts))


def _outputs_last[R: Regression](result: R) -> R:
    """One result from those of several outputs, stacked on the first axis."""
    result = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), result)
    names = {"status", "rank"} & vars(result).keys()
    shared: dict[str, Any] = {name: getattr(result, name).max(-1) for name in names}
    return dataclasses.replace(result, several_outputs=True, **shared)


def prepare(A: Array, y: Array, weights: Array | None, intercept: bool, standardise: bool) -> Data:
    if weights is None:
        weights = jnp.ones(len(A), A.dtype)
    else:  # a row without weight is absent, whatever it holds
        A, y = jnp.where(weights[:, None] == 0, 0, A), jnp.where(weights == 0, 0, y)
    share = weights / weights.sum()
    # A mean cannot overflow and misses no NaN, and costs less than testing each entry.
    valid = jnp.isfinite(matmul(share, A)).all() & jnp.isfinite(y).all()
    valid &= is_penalty(weights).all() & jnp.any(weights > 0)

    def centred(a: Array) -> tuple[Array, Array]:
        # The first shift leaves a constant column exactly zero, the second only rounding.
        first = a[jnp.argmax(weights)]
        rough = lax.stop_gradient(first + matmul(share, a - first))
        rest = matmul(share, a - rough)
        return a - rough - rest, rough + rest

    zeros, ones = jnp.zeros_like(A[0]), jnp.ones_like(A[0])
    data = Data(A, y, weights, zeros, ones, zeros[0], valid, intercept)
    if intercept:
        columns, centre = centred(A)
        data = data._replace(columns=columns, centre=centre, level=centred(y)[1])
    if standardise:
        deviation = lp_norm(data.squares()[0], 2, 0) / jnp.sqrt(weights.sum())
        deviation = jnp.where(deviation > 0, deviation, 1)
        data = data._replace(columns=data.columns / deviation, scale=deviation)
    return data


def implicit(condition: Callable[[Array], Array], root: Array) -> Array:
    """`root`, with the derivatives that `condition(root) = 0` implies. Free unless used."""

    def tangent(linear: Callable[[Array], Array], b: Array) -> Array:
        return solve(jax.jacfwd(linear)(b), b)

    return lax.custom_root(condition, lax.stop_gradient(root), lambda _, x: x, tangent)
