"""How a result is pickled and saved: by named fields, so that later versions can read them."""

import contextlib
import operator
import pickle
from typing import Any, NoReturn

from jaxfit.fitting.estimates import Estimates
from jaxfit.fitting.parameters import ParameterMap
from jaxfit.fitting.problem import TracedModel
from jaxfit.fitting.results import freedom
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample
from jaxfit.fitting.search.anatomy import Exchange
from jaxfit.fitting.strategy.findings import Findings

_LASTING = "frame", "names", "dimensions", "untraced", "labels"


def reduced(result: Fitted) -> tuple[Any, ...]:
    if result._whole:
        return operator.getitem, (result._whole.joint, result._record.kept.name)
    return restored, (type(result), Parcel(result._traced), lasting_fields(result))


def lasting_fields(result: Fitted) -> dict[str, Any]:
    """What `restored` needs, without what it can work out again, and whatever the model."""
    traced = result._traced
    return {
        "traced": {name: getattr(traced, name) for name in _LASTING},
        "parameters": result._parameters._asdict(),
        "estimates": result._estimates.lasting_fields(),
        "record": result._record,
        "findings": {
            "exchangeable": sorted(map(tuple, result._findings.exchangeable)),
            "lower": result._findings.lower,
            **_of_noise(result),
        },
        "shared": result.shared,
        "shared_rank": result._shared_rank,
        "witness": result._witness,
        "whole_dof": result._whole_dof,
    }


def _of_noise(result: Fitted) -> dict[str, Any]:
    """Worked out now, since the model or the data may be gone when the result is opened."""
    findings = result._findings
    with contextlib.suppress(ValueError):
        if findings.tuning is None and result._noise.is_tuned:
            findings.tuning = Sample(result).tuning
        if freedom.varies(result):
            freedom.of_parameters(result)
    return {"tuning": findings.tuning, "freedom": findings.freedom}


def restored(kind: type, parcel: Parcel, fields: dict[str, Any]) -> Any:
    estimates = Estimates.zeros(*fields["estimates"]["x"].shape)
    for name, values in fields["estimates"].items():
        setattr(estimates, name, values)
    findings = fields["findings"]
    return kind(
        parcel.traced._replace(**fields["traced"]),
        ParameterMap(**fields["parameters"]),
        estimates,
        fields["record"],
        Findings(**findings | {"exchangeable": {Exchange(*e) for e in findings["exchangeable"]}}),
        fields["shared"],
        fields["shared_rank"],
        fields["witness"],
        fields.get("whole_dof", 0),
    )


class Parcel:
    """Carries a model if pickle can find its function at both ends, and otherwise its name."""

    def __init__(self, traced: TracedModel) -> None:
        self.traced = traced

    @classmethod
    def of(cls, model: Any) -> Parcel:
        """A model that has not been traced yet."""
        return cls(TracedModel(model, names=(), layout=None, shapes=(), curve=None))

    def __deepcopy__(self, memo: Any) -> Parcel:
        return self

    def __getstate__(self) -> tuple[str, bytes]:
        text = str(self.traced.model)
        try:
            return text, pickle.dumps(self.traced.model)
        except pickle.PicklingError, AttributeError, TypeError:
            return text, pickle.dumps(LostModel(text))

    def __setstate__(self, state: tuple[str, bytes]) -> None:
        text, pickled = state
        try:
            model = pickle.loads(pickled)
        except AttributeError, ImportError:
            model = LostModel(text)
        self.traced = self.of(model).traced


class LostModel(str):
    """Prints as the model did, and refuses everything else."""

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise ValueError(
            f"the model {self} was not kept when this result was pickled or saved, so it cannot be "
            "evaluated: pass it to jf.load(path, model), or set result.model = jf.Model(function). "
            "Pickle keeps a function that is defined at the top level of a module"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self()
