"""Fitting one order, and choosing among several."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit.arrays import Values, as_array, dates_of, is_traced, namespace, pytree_class, whole
from jaxfit.backend.devices import put
from jaxfit.linear.data import Outcome
from jaxfit.timeseries.estimate import Form, estimate
from jaxfit.timeseries.result import Arima

MOST_COEFFICIENTS, MOST_DIFFERENCES = 30, 3


def arima(y: Values, order: tuple[int, int, int], *, constant: bool | None = None) -> Arima:
    """Fit ARIMA(p, d, q) by the exact Gaussian likelihood of the differenced series.

    The model is stationary and invertible, and is the best of several local maxima.

    Args:
        y: Shape (..., n), evenly spaced in time. Leading axes are a batch, and NaN is missing.
        order: (p, d, q), with p + q ≤ 30 and d ≤ 3.
        constant: Estimate the mean of the differenced series. By default only if d = 0;
            otherwise it is a drift.

    Examples:
        >>> y = jf.timeseries.simulate(jax.random.key(0), 200, ar=[0.6, -0.3], ma=[0.4], mean=10)
        >>> fit = jf.timeseries.arima(y, (2, 0, 1))
        >>> round(float(fit.mean)), fit.ar.shape, fit.forecast(5).shape
        (10, (2,), (5,))
    """
    y, form = _checked(y, [order], constant)[:2]
    return put(estimate(y, np.array([form.p, form.q]), form))


@pytree_class
class OrderChoice(Outcome):
    """The candidates for each series, and the best of those that could be fitted.

    Attributes:
        order: The chosen (p, d, q), shape (..., 3), or −1s if every candidate failed.
        best: Its fit. Coefficients are padded with zeros to the largest p and q.
        orders: The candidates, shape (m, 3).
        fits: Their fits, padded likewise, on an axis after the batch's.
        scores: Their criteria, shape (..., m), and NaN for a fit that failed.
    """

    order: Array
    best: Arima
    orders: Array
    fits: Arima = dataclasses.field(repr=False)
    scores: Array

    def __str__(self) -> str:
        if self.order.ndim > 1 or is_traced(self.order):
            return repr(self)
        ranked = np.argsort(np.asarray(self.scores))
        orders, scores = np.asarray(self.orders)[ranked], np.asarray(self.scores)[ranked]
        rows = (f"  {tuple(o.tolist())}  {s:.3f}" for o, s in zip(orders, scores, strict=True))
        return "\n".join(["Orders and their scores, best first:", *rows, str(self.best)])


def select_order(
    y: Values, orders: Any, *, criterion: str = "bic", constant: bool | None = None
) -> OrderChoice:
    """Fit each (p, d, q) in `orders`, and choose the one of least "aic", "aicc" or "bic".

    All must have the same d, since likelihoods of different differences are not comparable.

    Examples:
        >>> y = jf.timeseries.simulate(jax.random.key(0), 200, ar=[0.6, -0.5])
        >>> orders = [(p, 0, q) for p in range(3) for q in range(2)]
        >>> jf.timeseries.select_order(y, orders).order.tolist()
        [2, 0, 0]
    """
    if criterion not in ("aic", "aicc", "bic"):
        raise ValueError(f"criterion must be 'aic', 'aicc' or 'bic', not {criterion!r}")
    y, form, orders = _checked(y, orders, constant)
    fits = estimate(y, orders[:, ::2], form)
    xp, scores = namespace(fits.status), getattr(fits, criterion)
    index = xp.argsort(scores, axis=-1, stable=True)[..., 0]  # NaN comes last
    best = jax.tree.map(lambda a: a[(*np.indices(index.shape), index)], fits)
    order = xp.where(best.success[..., None], xp.asarray(orders)[index], -1)
    fields = {"order": order, "best": best, "orders": orders, "fits": fits, "scores": scores}
    return put(OrderChoice(status=best.status, **fields))


def _checked(y: Values, orders: Any, constant: bool | None) -> tuple[Any, Form, np.ndarray]:
    if hasattr(y, "columns"):
        raise TypeError(
            "y is a table, but time must be the last axis: pass a column, or y.values.T"
        )
    if (dates := dates_of(y)) is not None:
        _check_dates(dates)
    y, rows = as_array(y, "y"), []
    for order in orders:
        if np.shape(order) != (3,):
            raise ValueError(f"an order must be (p, d, q), such as (2, 0, 1), not {order!r}")
        order = order.tolist() if hasattr(order, "tolist") else order
        rows.append([whole(k, name) for k, name in zip(order, "pdq", strict=True)])
    if len(differences := {d for _, d, _ in rows}) != 1:
        raise ValueError(
            f"orders must share one d, but they have {sorted(differences)}: "
            "likelihoods of different differences are not comparable"
        )
    p, d, q = map(max, zip(*rows, strict=True))
    if p + q > MOST_COEFFICIENTS or d > MOST_DIFFERENCES:
        raise ValueError(
            f"the limits are p + q ≤ {MOST_COEFFICIENTS} and d ≤ {MOST_DIFFERENCES}, "
            f"but the order reaches {p, d, q}"
        )
    if constant not in (None, True, False):
        raise TypeError(f"constant must be True, False or None, not {constant!r}")
    form = Form(p, d, q, d == 0 if constant is None else bool(constant))
    largest = max(rows, key=sum)
    if y.size == 0 or y.ndim == 0 or y.shape[-1] < sum(largest) + form.constant + 2:
        raise ValueError(
            f"y has shape {y.shape}, which is too short for order {tuple(largest)}: that needs "
            f"{sum(largest) + form.constant + 2} values along the last axis, which is time"
        )
    return y, form, np.array(rows)


def _check_dates(dates: Any) -> None:
    if not (dates.is_monotonic_increasing and dates.is_unique):
        raise ValueError("the dates of y fall or repeat: pass y.sort_index(), with a row for each")
    steps = dates[1:] - dates[:-1]
    if dates.freq is None and steps.max() > 1.3 * steps.min():  # as half months differ
        raise ValueError(
            "the dates of y are unevenly spaced: mark the gaps, as with y.asfreq('D') or, for "
            "business days, 'B'; or pass y.to_numpy() to take each row as one step"
        )
