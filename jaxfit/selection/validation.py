"""Cross-validation, in which a fold is a mask on the rows."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.arrays import Values, as_array, floating, pytree_class
from jaxfit.backend.compile import blocking_jit, jit
from jaxfit.backend.tracing.program import without_jit
from jaxfit.drivers.members import is_numeric, members, predicted, sound, stacked
from jaxfit.linear.data import blank, succeeded
from jaxfit.selection.splits import Folds, kfold
from jaxfit.status import Status


@pytree_class
class CrossValidation:
    """Held-out errors, with an axis of candidates for a grid or a path, after any of folds.

    Attributes:
        failed: How many folds failed. If any did, that candidate's averages are NaN.
        error: The mean loss of all held-out rows, so a fold counts by its size.
        stderr: Its standard error, from the scatter of the folds.
        training_error: The mean over the folds of the loss on the rows that were fitted.
        scores: Each fold's mean held-out loss.
        status: Each fold's `Status`, as an integer.
        coef: The mean over the folds; for `fit_batch`, a dict by name.
        intercept: The mean over the folds.
    """

    failed: Array
    error: Array
    stderr: Array
    training_error: Array = field(repr=False)
    scores: Array = field(repr=False)
    status: Array = field(repr=False)
    coef: Any = field(repr=False)
    intercept: Any = field(repr=False)

    def best(self, values: Values) -> Array:
        """Of `values`, one for each candidate, that with the least error; NaN if all failed."""
        return _least(self.error, self._each(values, "values"))

    def one_standard_error(self, values: Values, complexity: Values) -> Array:
        """As `best`, for the least complex candidate within one `stderr` of the least error."""
        near = self.error <= self.best(self.error + jnp.nan_to_num(self.stderr))  # NaN of one fold
        complexity = jnp.where(near, self._each(complexity, "complexity"), jnp.nan)
        return _least(complexity, self._each(values, "values"))

    def _each(self, values: Values, name: str) -> Array:
        values, shape = as_array(values, name), self.error.shape
        if values.shape[: len(shape)] != shape:
            raise ValueError(f"{name} has shape {values.shape}, but the candidates have {shape}")
        return values


@jit()
def _least(rank: Array, values: Array) -> Array:
    place = jnp.unravel_index(jnp.nanargmin(rank), rank.shape)
    return jnp.where(jnp.isnan(rank).all(), jnp.nan, values[place])


def cross_validate(
    estimator: Callable[..., Any],
    x: Any,
    y: Values,
    folds: int | Folds = 10,
    *,
    grid: Any = None,
    weights: Values | None = None,
    predict: Callable[..., Array] | None = None,
    loss: Callable[..., Array] | None = None,
    batched: bool = False,
) -> CrossValidation:
    """Fit each fold's training rows, and score the prediction of its test rows.

    Args:
        estimator: Called as `estimator(x, y, weights=w)`, where w is zero off the training
            rows. A path gives one candidate for each row of its prediction.
        folds: `Folds`, or their number for a shuffled `kfold`.
        grid: Candidate values, each passed as the estimator's third argument.
        weights: Shape (n,), for both fitting and scoring. A row of weight zero is absent.
        predict: `predict(fit, x)`; by default `fit.predict(x)`.
        loss: `loss(y, prediction)` at each point; by default the squared error.
        batched: The estimator is `fit_batch` with a model, and gets all folds as one masked y.

    Examples:
        >>> cv = jf.selection.cross_validate(jf.linear.ridge, np.ones((4, 1)), [1, 1, 1, 1], 2,
        ...                                  grid=[2.0, 0.0])
        >>> np.round(cv.error, 9).tolist(), float(cv.best([2.0, 0.0]))
        ([0.25, 0.0], 0.0)
    """
    if "weights" in getattr(estimator, "keywords", ()):
        raise ValueError("give weights to cross_validate, which replaces the estimator's own")
    given, missing, y = weights is not None, np.ma.getmask(y), as_array(y, "y")
    if y.ndim not in (1, 2 - batched):
        raise ValueError(f"y must have shape (n,){' or (n, outputs)' * (not batched)}: {y.shape}")
    weights = as_array(weights, "weights") if given else np.ones(len(y), floating(y))
    if weights.shape != (len(y),):
        raise ValueError(f"weights must have shape ({len(y)},), not {weights.shape}")
    if np.ndim(missing):
        weights = weights * ~np.reshape(missing, (len(y), -1)).any(1)
    train, test = _masks(folds, len(y))
    x = as_array(x, "x") if isinstance(x, list) else x
    keep = grid is None or is_numeric(grid)  # other candidates may differ in shape

    def losses(prediction: Array) -> Array:
        """One for each candidate and row."""
        each = prediction if loss is None else loss(y, prediction)
        if each.shape[-y.ndim :] != y.shape:
            raise ValueError(f"a prediction or loss of shape {each.shape} must end with {y.shape}")
        each = (each - y) ** 2 if loss is None else each
        return each.mean(-1) if y.ndim == 2 else each

    def fold(index: Array, *value: Any) -> Any:
        fitted, held = (jnp.where(jnp.asarray(m)[index], weights, 0) for m in (train, test))
        # Even an estimator that mishandles its weights never sees the held-out y.
        known = jnp.where(fitted != 0, y.T, jnp.asarray(y)[jnp.argmax(fitted), ..., None]).T
        try:
            fit = without_jit(estimator)(x, known, *value, weights=fitted)
        except (TypeError, ValueError) as error:
            error.add_note("The estimator is traced, with weights=. For fit_batch set batched=True")
            raise
        coef = getattr(fit, "coef", getattr(fit, "x", None)), getattr(fit, "intercept", None)
        success: Any = getattr(fit, "success", True)
        status = getattr(fit, "status", succeeded(success, Status.STALLED))
        scored = _scored(losses(predicted(fit, x, predict)), fitted, held, status)
        return scored, coef if keep else None

    def batch(*value: Any) -> Any:
        fitted, held = np.where(train, weights, 0), np.where(test, weights, 0)
        known = np.ma.array(np.broadcast_to(y, fitted.shape), mask=fitted == 0)
        fit = estimator(x, known, *value, **({"weights": weights} if given else {}))
        omitted = np.any((fitted != 0) & ~fit.data.used, 0)  # by a mask on x, or the nan_policy
        fitted, held = fitted * ~omitted, held * ~omitted
        scored = _scored_folds(losses(predicted(fit, x, predict)), fitted, held, fit.status)
        return scored, (fit.params, None) if keep else None

    if not batched:
        scored, estimates = stacked(members(fold, grid), len(train))
    elif grid is None:
        scored, estimates = batch()
    else:
        scored, estimates = jax.tree.map(lambda *a: np.stack(a, 1), *map(batch, grid))
    return _summarised(*scored, estimates or (None, None))


def _masks(folds: int | Folds, n: int) -> tuple[Any, Any]:
    if isinstance(folds, int | np.integer):
        return kfold(n, folds)
    if not isinstance(folds, Folds):
        raise TypeError(f"folds must be a number or Folds(train, test), not {type(folds).__name__}")
    train, test = (as_array(mask, "folds") for mask in folds)
    if train.shape != test.shape or train.shape[-1:] != (n,) or not train.size:
        raise ValueError(f"folds need masks of shape (k, {n}), not {train.shape} and {test.shape}")
    if train.dtype != bool or test.dtype != bool:
        raise TypeError("folds must be boolean masks, not indices or weights")
    return train.reshape(-1, n), test.reshape(-1, n)


def _scored(losses: Array, fitted: Array, held: Array, status: Array) -> tuple[Array, ...]:
    """One fold's held-out error, training error, held-out weight and status, for each candidate."""

    def mean(weights: Array) -> Array:
        share = weights / jnp.where(weights.any(), weights.sum(), 1)
        return jnp.sum(jnp.where(weights != 0, losses, 0) * share.astype(floating(losses)), -1)

    score, training = mean(held), mean(fitted)
    success = status == Status.CONVERGED
    fault = jnp.where(success, Status.NOT_FINITE, status)
    status = succeeded(sound(success, jnp.isfinite(score + training)), fault)
    valid = (held >= 0).all() & fitted.any() & ~jnp.any((fitted != 0) & (held != 0))
    size = jnp.full_like(score, held.sum())
    return score, training, size, jnp.where(valid, status, Status.BAD_DATA)


_scored_folds = jit()(jax.vmap(_scored))


@blocking_jit()
def _summarised(
    scores: Array, training: Array, sizes: Array, status: Array, estimates: Any
) -> CrossValidation:
    share = sizes / sizes.sum(0)
    scores, training = blank(scores, status), blank(training, status)
    error, worst = jnp.sum(share * scores, 0), status.max(0)
    scatter = jnp.sum(share * (scores - error) ** 2, 0)
    coef, intercept = jax.tree.map(lambda a: blank(a.mean(0), worst), estimates)
    return CrossValidation(
        failed=jnp.sum(status != Status.CONVERGED, 0),
        error=error,
        stderr=jnp.sqrt(scatter / (jnp.count_nonzero(sizes, 0) - 1)),
        training_error=training.mean(0),
        scores=jnp.where(share > 0, scores, jnp.nan),
        status=status,
        coef=coef,
        intercept=intercept,
    )
