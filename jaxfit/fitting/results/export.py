"""A result as plain data or a data frame."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfit.status import Status

_STATISTICS = "success status steps points dof rss log_likelihood aic bic origin".split()
_BY_NAME = "params stderr at_bound undetermined".split()


def to_dict(result: Any) -> dict[str, Any]:
    """The fields as Python's own numbers, strings and dicts, and a batch's as nested lists.

    Examples:
        >>> fields = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9]).to_dict()
        >>> round(fields["params"]["a"], 3), fields["status"]
        (1.96, 'CONVERGED')
    """
    return plain(fields(result))


def to_frame(result: Any) -> Any:
    """A pandas frame with a row for each parameter, or in a batch a row for each fit.

    A batch's columns are `a` and `a_stderr` for each parameter, then the statistics.

    Examples:
        >>> frame = jf.fit("a*x + b", [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9]).to_frame()
        >>> frame["value"].round(3).to_dict()
        {'a': 1.96, 'b': 1.06}
    """
    import pandas as pd

    rows = index_of(result) if result._batch else pd.Index(result.names, name="parameter")
    return pd.DataFrame(columns(fields(result)), rows)


def index_of(batch: Any) -> Any:
    """The pandas index that labels the fits of a batch."""
    import pandas as pd

    shape, labels = batch._batch, batch._traced.labels
    if labels.levels:
        levels = [_as_index(c.values, c.dtype) for c in labels.coords.values()]
        index = pd.MultiIndex.from_arrays(levels) if levels[1:] else levels[0]
        return index.set_names(labels.levels)
    dims = labels.dimensions(shape)
    axes = [
        labels.coords[d].values if d in labels.coords else range(n)
        for d, n in zip(dims, shape, strict=True)
    ]
    index = pd.MultiIndex.from_product(axes) if shape[1:] else pd.Index(axes[0])
    return index.set_names(dims) if labels.dims else index


def to_xarray(result: Any) -> Any:
    """An xarray data set of the columns of `to_frame`, and the `covariance`.

    It has the dimensions and coordinates of a y from xarray, or the index of one from pandas.

    Examples:
        >>> maps = jf.fit_batch("a*x", [1, 2, 3], np.ones((4, 5, 1)) * [2, 4, 6.1]).to_xarray()
        >>> dict(maps["a_stderr"].sizes)
        {'dim_0': 4, 'dim_1': 5}
    """
    import xarray

    found, shape, labels = fields(result), result._batch, result._traced.labels
    dims, table = labels.dimensions(shape), _by_fit(found)
    coords = {
        name: (c.dims, _as_index(c.values, c.dtype) if c.dtype and c.dims else c.values, c.attrs)
        for name, c in labels.coords.items()
    }

    def unused(name: str) -> str:  # a parameter may be called as a coordinate is
        return unused(f"{name}_") if name in {*dims, *coords, *variables} else name

    variables: dict[str, Any] = {}
    for name, cells in table.items():
        variables[unused(name)] = (
            dims,
            cells.reshape(shape).astype(str if cells.dtype == object else cells.dtype),
        )
    both = unused("parameter_i"), unused("parameter_j")
    variables[unused("covariance")] = (*dims, *both), found["covariance"].copy()
    coords |= {name: (name, list(result.names), {}) for name in both}
    return xarray.Dataset(variables, coords, {key: found[key] for key in ("model", "loss")})


def _as_index(values: np.ndarray, dtype: str) -> Any:
    import pandas as pd

    with contextlib.suppress(TypeError, ValueError):  # an interval that was saved is now text
        return pd.Index(values, dtype=dtype or None)
    return pd.Index(values)


def fields(result: Any) -> dict[str, Any]:
    """What is exported, in arrays that lead with the batch's axes."""
    found = {"model": str(result._traced.model), "loss": result.loss, "fixed": list(result.fixed)}
    found |= {name: getattr(result, name) for name in (*_BY_NAME, "covariance", *_STATISTICS)}
    found["checks"] = result.checks
    codes, places = np.unique(result.status, return_inverse=True)
    names = np.array([Status(code).name for code in codes], object)
    return found | {"status": names[places.reshape(np.shape(result.status))]}


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return np.asarray(value).tolist()


def columns(found: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`fields` as a table with a row for each fit of a batch, or else for each parameter."""
    if np.ndim(found["success"]):
        return _by_fit(found)
    names = list(found["params"])
    table = {
        label: [each.get(n, np.nan) for n in names] for label, each in _estimates(found).items()
    }
    table["fixed"] = [name in found["fixed"] for name in names]
    for flag in "at_bound", "undetermined":
        table[flag] = [found[flag].get(name, False) for name in names]
    return {label: np.array(cells) for label, cells in table.items()}


def _by_fit(found: Mapping[str, Any]) -> dict[str, np.ndarray]:
    shape, (_, *others) = np.shape(found["success"]), _estimates(found).items()
    table: dict[str, np.ndarray] = {}

    def add(label: str, values: Any) -> None:
        while label in table or label in found["params"]:  # a parameter may be called rss
            label += "_"
        table[label] = np.broadcast_to(values, shape).ravel()

    for name, values in found["params"].items():
        table[name] = np.broadcast_to(values, shape).ravel()
        for label, each in others:
            if name in each:  # a derived quantity has no interval
                add(f"{name}_{label}", each[name])
    for label in _STATISTICS:
        add(label, found[label])
    return table


def _estimates(found: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The values and errors by name, and the ends of any `intervals`."""
    each = {"value": found["params"], "stderr": found["stderr"]}
    for end, label in enumerate(("low", "high") if "intervals" in found else ()):
        each[label] = {name: ends[end] for name, ends in found["intervals"].items()}
    return each
