"""Results on the same data, side by side by an information criterion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxfit.criteria import Criteria
from jaxfit.linear import Polynomial

_LABELS = {"aic": "AIC", "aicc": "AICc", "bic": "BIC"}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Arrays with one row for each model, in the order given, and then any axes of a batch.

    Attributes:
        values: The criterion, or NaN for a failure.
        differences: Δ, its excess over the least.
        weights: Akaike weights, exp(−Δ/2)/Σexp(−Δ/2) over the models that succeeded.
    """

    names: tuple[Any, ...]
    criterion: str
    estimated: np.ndarray
    log_likelihood: np.ndarray
    values: np.ndarray
    differences: np.ndarray
    weights: np.ndarray

    @property
    def best(self) -> Any:
        """The name with the least criterion, or None. For a batch, an array of them."""
        least, names = self.differences == 0, np.fromiter((*self.names, None), object)
        return names[np.where(least.any(0), least.argmax(0), -1)]

    @property
    def chosen(self) -> np.ndarray:
        """How many data sets of a batch each model is best for."""
        least = (self.differences == 0).reshape(len(self.names), -1)
        return np.bincount(least.argmax(0)[least.any(0)], minlength=len(self.names))

    @property
    def failed(self) -> np.ndarray:
        """How many fits of each model failed."""
        return np.isnan(self.values).reshape(len(self.names), -1).sum(1)

    def __repr__(self) -> str:
        label = _LABELS[self.criterion]
        if self.values.ndim > 1:
            rows = [["model", f"least {label}", "share", "failed"]]
            for name, count, failed in zip(self.names, self.chosen, self.failed, strict=True):
                share = count / self.values[0].size
                rows.append([str(name), f"{count:,}", f"{share:.1%}", f"{failed:,}"])
        else:
            rows = [["model", "k", "log-likelihood", label, "difference", "weight"]]
            for i in np.argsort(self.values, kind="stable"):
                numbers = self.log_likelihood[i], self.values[i], self.differences[i]
                cells = [f"{self.estimated[i]:g}", *(f"{number:.2f}" for number in numbers)]
                cells = [*cells, f"{self.weights[i]:.3f}"]
                rows.append([str(self.names[i]), *(["", "FAILED"] if self.failed[i] else cells)])
        rows = [row + [""] * (len(rows[0]) - len(row)) for row in rows]
        first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
        lines = (
            [name.ljust(first), *map(str.rjust, cells, widths, strict=False)]
            for name, *cells in rows
        )
        return "\n".join("  ".join(line).rstrip() for line in lines)


def compare(results: Any, criterion: str = "aic") -> Comparison:
    """Rank fits of the same data by `"aic"`, `"aicc"` or `"bic"`.

    Args:
        results: Nonlinear, linear or time-series results, single or in batches of one shape: a
            mapping by name, a sequence, or the result of `linear.nested`, numbered from 1.

    Raises:
        ValueError: If the data differ, or a result has no likelihood.

    Examples:
        >>> x, y = [0, 1, 2, 3], [1.1, 2.9, 5.1, 6.9]
        >>> jf.selection.compare({"line": jf.fit("a*x + b", x, y)}).best
        'line'
    """
    if criterion not in _LABELS:
        raise ValueError(f"criterion must be one of {', '.join(_LABELS)}, not {criterion!r}")
    if isinstance(results, Criteria):
        path = _fields("the result", results, criterion)
        named = dict(enumerate(np.moveaxis(path, -1, 0) if path.ndim > 1 else [path], 1))
    else:
        given = results.items() if isinstance(results, Mapping) else enumerate(results)
        named = {name: _fields(name, result, criterion) for name, result in given}
    if len(shapes := {fields.shape[1:] for fields in named.values()}) != 1:
        raise ValueError(f"results must be one or more of one batch shape, not {sorted(shapes)}")
    names, fields = tuple(named), np.stack(list(named.values()), 1)
    values, log_likelihood, estimated, points, marks = fields
    for what, field in ("numbers of points", points), ("values of y", marks):
        least, most = np.fmin.reduce(field), np.fmax.reduce(field)
        if np.any(unlike := (least < most) & ~np.isnan(field)):
            pair = [np.argwhere(unlike & (field == end))[0, 0] for end in (least, most)]
            raise ValueError(
                f"{names[min(pair)]!r} and {names[max(pair)]!r} were fitted to different {what}, "
                "so their likelihoods cannot be compared: fit the same points, on the same scale"
            )
    with np.errstate(invalid="ignore"):  # an exact fit has a criterion of minus infinity
        least = np.fmin.reduce(values)
        differences = np.where(values == least, np.where(least < np.inf, 0, np.inf), values - least)
        evidence = np.exp(-differences / 2)
        weights = evidence / np.nansum(evidence, 0)
    return Comparison(names, criterion, estimated, log_likelihood, values, differences, weights)


def _fields(name: Any, result: Any, criterion: str) -> np.ndarray:
    """The criterion, log-likelihood, k, n and fingerprint, all NaN for a fit that failed."""
    advice = "has no likelihood to compare, as with a penalty or a robust loss: cross-validate it"
    result = result.series if isinstance(result, Polynomial) else result
    if not isinstance(result, Criteria):
        raise ValueError(f"{name!r} {advice}")
    if getattr(result, "several_outputs", False):
        raise ValueError(f"{name!r} has several outputs: compare the fits of one at a time")
    keys = criterion, "log_likelihood", "estimated", "points", "fingerprint", "success"
    values = [getattr(result, key) for key in keys]
    if getattr(result, "shared", ()):  # a global fit is one fit, of the rows that succeeded
        values[-1] = values[-1].any()
    # Transposed, since a path has one status for its last axis.
    arrays = np.broadcast_arrays(*(np.asarray(value, float).T for value in values))
    *fields, success = (array.T for array in arrays)
    if np.any((success == 1) & np.isnan(fields[1])):
        raise ValueError(f"{name!r} {advice}")
    return np.where(success == 1, fields, np.nan)
