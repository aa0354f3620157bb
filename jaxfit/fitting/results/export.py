"""A result as plain data or a data frame."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfit.status import Status

_STATISTICS = "success status steps points dof rss log_likelihood aic bic".split()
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

    shape = result._batch
    if not shape:
        return pd.DataFrame(columns(fields(result)), pd.Index(result.names, name="parameter"))
    index = pd.MultiIndex.from_product(map(range, shape)) if shape[1:] else None
    return pd.DataFrame(columns(fields(result)), index)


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
    """`fields` as a table, with the ends of any `intervals` beside the errors."""
    shape, names = np.shape(found["success"]), list(found["params"])
    each = {"value": found["params"], "stderr": found["stderr"]}
    for end, label in enumerate(("low", "high") if "intervals" in found else ()):
        each[label] = {name: ends[end] for name, ends in found["intervals"].items()}
    if not shape:
        table = {label: [by_name.get(n, np.nan) for n in names] for label, by_name in each.items()}
        table["fixed"] = [name in found["fixed"] for name in names]
        for flag in "at_bound", "undetermined":
            table[flag] = [found[flag].get(name, False) for name in names]
        return {label: np.array(cells) for label, cells in table.items()}
    wide: dict[str, np.ndarray] = {}

    def add(label: str, values: Any) -> None:
        while label in wide or label in names:  # a parameter may be called rss
            label += "_"
        wide[label] = np.broadcast_to(values, shape).ravel()

    for name in names:
        wide[name] = np.broadcast_to(found["params"][name], shape).ravel()
        for label in list(each)[1:]:
            add(f"{name}_{label}", each[label].get(name, np.nan))
    for label in _STATISTICS:
        add(label, found[label])
    return wide
