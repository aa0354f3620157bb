"""One fit of a batch, or some of them, as a result of its own."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from jaxfit.fitting.columns import Column, as_rows
from jaxfit.fitting.data.record import Record
from jaxfit.fitting.results.export import index_of
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.member import member_of


def select[R: Fitted](result: R, key: Any) -> R:
    """`batch[key]`, indexed as an array of the batch's shape would be.

    Whole numbers for all axes give one fit, with its data, report, intervals and plot. Slices,
    lists and masks give a batch. A part of a global fit keeps the errors of the whole, and so does
    `joint["name"]`, which is one data set of a joint fit.

    Examples:
        >>> batch = jf.fit_batch("a*x", [1, 2, 3], [[1, 2, 3.1], [2, 4, 6.1], [3, 6, 9.1]])
        >>> round(batch[1].params["a"], 2), len(batch[batch.params["a"] > 1.5])
        (2.02, 2)
    """
    if isinstance(key, str):
        if not result.datasets:
            raise TypeError(f"only a joint fit has parts by name: did you mean params[{key!r}]?")
        return member_of(result, key)
    length(result)
    key = _aligned(result, key)
    if (positions := vars(result).get("_positions")) is None:  # or a loop would be quadratic
        positions = np.arange(len(result._estimates)).reshape(result._batch)
        vars(result)["_positions"] = positions
    rows = np.asarray(positions[key])
    flat, findings = rows.ravel(), result._findings
    estimates, first_beaten = result._estimates[flat], result._estimates.beaten.argmax
    beaten = flat[estimates.beaten > 0]
    return dataclasses.replace(
        result,
        _traced=_traced(result, key, rows),
        _parameters=result._parameters.rows(flat),
        _estimates=estimates,
        _record=_record(result._record, rows),
        _findings=dataclasses.replace(
            findings,
            lower=findings.lower if beaten.size and beaten[0] == first_beaten() else None,
            tuning=None if findings.tuning is None else findings.tuning[flat],
            freedom=None if findings.freedom is None else findings.freedom[flat],
        ),
        _witness=None,
        _whole=result._whole and result._whole._replace(joint=select(result._whole.joint, key)),
        _whole_dof=result._whole_dof or (int(result.dof) if result.shared else 0),
    )


def length(result: Fitted) -> int:
    """The number of fits along a batch's first axis."""
    if not result._batch:
        raise TypeError("this result is one fit, not a batch")
    return result._batch[0]


def _aligned(result: Fitted, key: Any) -> Any:
    """A mask from pandas or xarray in the batch's order, even if it was sorted."""
    if getattr(getattr(key, "dtype", None), "kind", "") != "b":
        return key
    labels = result._traced.labels
    if labels.dims and set(getattr(key, "dims", ())) == set(labels.dims):
        own = {d: c.values for d, c in labels.coords.items() if d in key.indexes}
        return np.asarray(key.reindex(own, fill_value=False).transpose(*labels.dims))
    if hasattr(key, "iloc") and key.ndim == 1 and (index := index_of(result)).isin(key.index).all():
        return np.asarray(key.reindex(index)).reshape(result._batch)
    return key


def _traced(result: Fitted, key: Any, rows: np.ndarray) -> Any:
    traced = result._traced
    labels, dimensions = traced.labels.selected(key, rows, result._batch), traced.dimensions
    if dimensions:
        names = *labels.dims, *dimensions.names[len(result._batch) :]
        own = {d: labels.coords[d].values for d in labels.dims if d in labels.coords}
        dimensions = dimensions._replace(names=names, labels=own, batched=bool(rows.ndim))
    return traced._replace(labels=labels, dimensions=dimensions)


def _record(record: Record, rows: np.ndarray) -> Record:
    """The data of `rows`, in their shape. If they cannot be read, the numbers still can."""
    data, flat = record.kept, rows.ravel()
    span = slice(flat.min(), flat.max() + 1) if flat.size else slice(0)

    def chosen(source: Column) -> Column:
        if not source.values.shape:
            return source
        part = as_rows(source, data.batch, span).take(flat - (span.start or 0))
        shape = (() if part.shared else rows.shape) + part.values.shape[1:]
        values, mask = (a if a is None else np.asarray(a).reshape(shape) for a in part[1:3])
        return Column(part.name, values, mask)  # type: ignore[arg-type]

    if data.y and record.is_unchanged:
        with contextlib.suppress(OSError, RuntimeError, TypeError, ValueError):
            return Record(data.map(chosen)._replace(batch=rows.shape))
    return record.without_data(rows.shape)
