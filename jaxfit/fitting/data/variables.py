"""The variables in x: one array, a tuple of them, a mapping, or the columns of a data frame."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxfit.fitting.columns import Column, check_digits, column, is_elsewhere
from jaxfit.fitting.model import Layout, Model, Untraceable
from jaxfit.fitting.model.forms import Columns


def variables(
    model: Model, x: Any, parameters: Collection[str] = (), lazy: bool = False
) -> tuple[Layout, list[Column]]:
    """How x is arranged, and the arrays that the model reads. `parameters` are none of them."""
    layout: Layout
    if hasattr(x, "columns") and (labels := _columns_read(model, x, parameters)):
        x = {label: x[label] for label in labels}
    if type(x) is not np.ndarray and isinstance(x, Mapping):
        layout = tuple([key for key in x if model.reads(key, parameters)])
        columns = [column(f"x[{key!r}]", x[key], lazy) for key in layout]
    elif isinstance(x, tuple) and any(map(np.ndim, x)):
        layout, columns = len(x), [column(f"x[{i}]", part, lazy) for i, part in enumerate(x)]
    else:
        layout, columns = None, [column("x", x, lazy)]
    for source in columns:
        if not (lazy and is_elsewhere(source.values)):  # which is checked a slice at a time
            check_digits(source)
    return layout, columns


def _columns_read(model: Model, frame: Any, parameters: Collection[str]) -> tuple[str, ...]:
    """The named columns that the model uses, so that a gap or text in another costs nothing."""
    labels = tuple(k for k in frame.columns if isinstance(k, str) and model.reads(k, parameters))
    if not labels or not model.has_functions:
        return labels
    try:
        names = model.names(labels, None)
    except ValueError:  # f(x, *p) cannot be tried without its p0
        return tuple(label for label in labels if frame[label].dtype.kind != "O")
    try:
        program = model.curve(names, labels, (frame.shape[:1],) * len(labels)).program
    except Untraceable:
        return _columns_fetched(model, names, {label: frame[label] for label in labels})
    slots = [*program.outputs, *(slot for step in program.instructions for slot in step.operands)]
    used = {slot.at - len(names) for slot in slots if slot.kind == "input"}
    return tuple(label for i, label in enumerate(labels) if i in used) or labels


def _columns_fetched(
    model: Model, names: tuple[str, ...], frame: dict[str, Any]
) -> tuple[str, ...]:
    """Those that one plain call reads, or if it fails, all that hold numbers."""
    numeric = {k: np.array(v, float) for k, v in frame.items() if v.dtype.kind in "biuf"}
    x, values = Columns(numeric), {name: model.defaults.get(name, 1.0) for name in names}
    try:
        with np.errstate(all="ignore"):
            model(x, **values)
    except Exception:  # the start is not known yet, and the model may refuse these values
        return tuple(numeric)
    return tuple(label for label in numeric if label in x.fetched) or tuple(numeric)
