"""Opens the results that the first release pickled, which name its modules and pack its fields."""

import sys
from collections import namedtuple
from types import ModuleType
from typing import Any

import numpy as np

from jaxfit.fitting import parameters
from jaxfit.fitting.data.record import FitData, Record
from jaxfit.fitting.model import expression, forms
from jaxfit.fitting.noise import choose_noise
from jaxfit.fitting.results import pickling, result

_Parameters = namedtuple("_Parameters", "names free start bounds invalid missing")


class _Record:
    """Takes the released record's attributes as they are."""


def _restored(kind: type, parcel: pickling.Parcel, given: dict[str, Any]) -> Any:
    old, record, summary = given["_parameters"], given["_record"], given["_summary"]
    batch, size = summary.shape[:-1], len(old.free)
    summary = summary.reshape(-1, summary.shape[-1])
    scalars = "status", "steps", "norm", "rounding", "rank", "noise", "origin"
    estimates = dict(zip(scalars, summary.T, strict=False))
    vectors = summary[:, len(scalars) :].reshape(len(summary), size + 3, size)
    estimates |= zip(("x", "unit_stderr", "column_norms"), vectors.swapaxes(0, 1), strict=False)
    estimates |= {"correlation": vectors[:, 3:], "origin": np.nan_to_num(estimates["origin"])}
    estimates |= {"points": np.ravel(given["_points"]), "constant": np.ravel(given["_constant"])}

    keys = "name", "values", "mask", "shape"
    columns = [dict(zip(keys, stored, strict=True), shared=False) for stored in record.columns]
    y, weighting, *_ = [*columns[record.variables :], None, None]
    dataset = {"x": columns[: record.variables], "y": y, "weighting": weighting, "batch": batch}
    dataset |= {"noise": choose_noise(given["loss"], None, given["_sigma_given"])}
    dataset |= {"omit_nan": record.omit, "layout": record.layout}
    # Where the data were left behind, so was the knowledge of whether they had weights.
    name = weighting and weighting["name"] if y else "weights" * dataset["noise"].takes_weights
    new = Record.__new__(Record)
    name = "sigma" if given["_sigma_given"] else name
    new.__setstate__({"dataset": dataset, "samples": record.samples, "weighting": name})
    fields = {
        "traced": {"names": old.names},
        "parameters": {**old._asdict(), "missing": old.missing or ()},
        "estimates": estimates,
        "record": new,
        "findings": {"exchangeable": [], "lower": None},
        "shared": given["shared"],
        "shared_rank": given["_shared_rank"],
        "witness": None,
    }
    return pickling.restored(kind, parcel, fields)


def _module(name: str, **members: Any) -> None:
    module = sys.modules[f"jaxfit.fitting.{name}"] = ModuleType(f"jaxfit.fitting.{name}")
    vars(module).update(members)


_module("export", _restored=_restored, _Parcel=pickling.Parcel, _LostModel=pickling.LostModel)
_module("record", Record=_Record, FitData=FitData)
_module("result", FitResult=result.FitResult, FitError=result.FitError)
sys.modules["jaxfit.fitting.expression"], sys.modules["jaxfit.fitting.forms"] = expression, forms
vars(parameters)["Parameters"] = _Parameters
