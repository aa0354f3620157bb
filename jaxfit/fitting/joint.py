"""`fit_joint`: several data sets, each with its own model and noise, that share parameters."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from jaxfit.fitting.assembly import joined
from jaxfit.fitting.data.labels import Labels
from jaxfit.fitting.data.variables import variables
from jaxfit.fitting.estimates import Origin
from jaxfit.fitting.model import Model, as_model, as_written
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.model.stack import Member, Stack
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.parameters import ParameterMap, declared_names, parameter_map
from jaxfit.fitting.problem import Posed, ShapeError, pose, trace_model
from jaxfit.fitting.results.result import FitResult
from jaxfit.fitting.run import solved, vouched
from jaxfit.fitting.strategy.steps import SearchMode, unknown_starts


@dataclass(frozen=True, eq=False)
class Dataset:
    """One experiment of `fit_joint`. The fields are the arguments of `fit`, and a `name`.

    If `y` has more axes than the model gives, the leading ones make a batch of joint fits.

    Examples:
        >>> jf.Dataset("a*exp(-k*x)", [0, 1, 2], [4.0, 2.1, 0.9], name="cold", sigma=0.1).name
        'cold'
    """

    model: Any
    x: Any
    y: Any
    _: KW_ONLY
    name: str | None = None
    sigma: Any = None
    weights: Any = None
    noise: Noise | None = None
    loss: str = "l2"
    sigma_x: Any = None
    nan_policy: str = "raise"


def fit_joint(
    datasets: Iterable[Dataset],
    p0: Mapping[str, Any] | Sequence[Any] | None = None,
    *,
    separate: str | Sequence[str] = (),
    bounds: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    tied: Mapping[str, str] | None = None,
    priors: Mapping[str, Any] | None = None,
    search: SearchMode = "auto",
) -> FitResult:
    """Fit several data sets at once: minimise Σⱼ lossⱼ/sⱼ², where sⱼ is the noise level of set j.

    Parameters of the same name are one. sⱼ is 1 if the set has `sigma` or is of counts. Otherwise
    it is estimated from the set's own residuals. `result["name"]` is one set as a `FitResult`.

    Args:
        datasets: One that has no name is called by its position, as in `"0"`.
        separate: Parameters of which each set has its own. `a` becomes `a_<name of the set>`. In
            `p0`, `bounds`, `fixed` and `priors`, the plain `a` stands for all of them.

    The other arguments are those of `fit`.

    Examples:
        >>> x = np.linspace(0, 4, 20)
        >>> sets = [
        ...     jf.Dataset("a*exp(-k*x)", x, 3 * np.exp(-0.5 * x), name="decay", sigma=1),
        ...     jf.Dataset("a*(1 - exp(-k*x))", x, 2 - 2 * np.exp(-0.5 * x), name="rise", sigma=1),
        ... ]
        >>> {n: round(v, 6) for n, v in jf.fit_joint(sets, separate="a").params.items()}
        {'a_decay': 3.0, 'k': 0.5, 'a_rise': 2.0}
    """
    sets, separate = _named(datasets), [separate] if isinstance(separate, str) else [*separate]
    given = {"p0": p0, "bounds": bounds, "fixed": fixed, "priors": priors}
    declared = declared_names(*given.values(), tied) | {*separate}
    names = [_parameter_names(dataset, declared) for dataset in sets]
    renamed = [
        {name: f"{name}_{dataset.name}" if name in separate else name for name in own}
        for dataset, own in zip(sets, names, strict=True)
    ]
    _require_separable(separate, renamed, tied)
    if p0 is not None and not hasattr(p0, "keys"):
        every = [*dict.fromkeys(name for each in renamed for name in each.values())]
        if len(p0) != len(every):
            raise ValueError(f"p0 has {len(p0)} entries, but the parameters are {', '.join(every)}")
        given["p0"] = dict(zip(every, p0, strict=True))
    given = {key: _for_each_set(value, separate, renamed) for key, value in given.items()}
    posed = [_posed(dataset, each, given) for dataset, each in zip(sets, renamed, strict=True)]
    members = tuple(map(_member, posed, renamed, strict=True))
    stack = Stack("|", tuple(each.traced.model._form for each in posed), members=members)
    return _fit(Model(stack), members, posed, search, given | {"tied": tied})


@as_written
def _fit(
    model: Model, members: Sequence[Member], sets: list[Posed], search: SearchMode, given: Any
) -> FitResult:
    x = [source for each in sets for source in each.data.x]
    names, batch = model.names(len(x), None), _common_batch(sets)

    def mapped(batch: tuple[int, ...]) -> ParameterMap:
        return parameter_map(model, names, len(x), batch=batch, **given)

    traced, parameters, _ = trace_model(model, names, len(x), x, mapped, (*batch, 0), bool(batch))
    if traced.untraced and any(each.data.auxiliary and each.data.noise.pointwise for each in sets):
        raise ValueError(f"sigma_x needs every model of a joint fit traced, but {traced.untraced}")
    data = joined([each.data for each in sets], _shares(members, parameters), batch)
    frame = Stack("|", (), members=tuple(members))
    labels = Labels.joined([each.traced.labels for each in sets])
    posed = Posed(traced._replace(frame=frame, labels=labels), parameters, data)
    searched = search is not False and bool(parameters.missing and unknown_starts(posed.problem()))
    if searched:
        parameters, steps = _with_starts(parameters, members, sets)
        posed = posed._replace(parameters=parameters)
    result = solved(posed, search)
    if searched:
        result._estimates.origin = Origin.SEARCH
        result._estimates.steps += steps
    return vouched(result, posed)


def _named(datasets: Iterable[Dataset]) -> list[Dataset]:
    sets = [] if isinstance(datasets, Dataset | Mapping) else list(datasets)
    if not sets or not all(isinstance(dataset, Dataset) for dataset in sets):
        raise TypeError("datasets must be a list of jf.Dataset(model, x, y), and not an empty one")
    names = [str(i if dataset.name is None else dataset.name) for i, dataset in enumerate(sets)]
    if (commonest := Counter(names).most_common(1)[0])[1] > 1 or "" in names:
        raise ValueError(f"each data set needs a name of its own, but one is {commonest[0]!r}")
    return [dataclasses.replace(d, name=name) for d, name in zip(sets, names, strict=True)]


def _parameter_names(dataset: Dataset, declared: set[str]) -> tuple[str, ...]:
    model = as_model(dataset.model)
    return model.names(variables(model, dataset.x, declared)[0], None)


def _require_separable(separate: list[str], renamed: list[dict[str, str]], tied: Any) -> None:
    own = dict.fromkeys(itertools.chain(*renamed))
    if unknown := [name for name in separate if name not in own]:
        raise ValueError(f"separate names {unknown[0]!r}, but the parameters are {', '.join(own)}")
    new = Counter(b for each in renamed for a, b in each.items() if a != b)
    if taken := [name for name, count in new.items() if count > 1 or name in own]:
        raise ValueError(f"{taken[0]} would be the name of two parameters: rename a data set")
    for name, text in tied.items() if hasattr(tied, "items") else ():
        words = Expression(text).names if isinstance(text, str) else ()
        if plain := [word for word in (name, *words) if word in separate]:
            example = next(each[plain[0]] for each in renamed if plain[0] in each)
            raise ValueError(f"{plain[0]} is separate, so a tie must say whose, as in {example}")


def _for_each_set(values: Any, separate: list[str], renamed: list[dict[str, str]]) -> Any:
    """An argument by name, in which each separate parameter stands for that of every set."""
    if not hasattr(values, "keys"):
        return values
    values = dict(values)
    common = {new: values[old] for each in renamed for old, new in each.items() if old in values}
    return common | {name: value for name, value in values.items() if name not in separate}


def _posed(dataset: Dataset, renamed: dict[str, str], given: dict[str, Any]) -> Posed:
    """One set by itself, under its own names."""

    def own(values: Any) -> dict[str, Any]:
        values = values if isinstance(values, dict) else {}
        return {old: values[new] for old, new in renamed.items() if new in values}

    arguments = {field.name: getattr(dataset, field.name) for field in dataclasses.fields(dataset)}
    name, fixed = arguments.pop("name"), own(given["fixed"])
    starts = dict.fromkeys(renamed) | own(given["p0"]) | fixed
    fixed = {} if len(fixed) == len(renamed) else fixed  # it may still have a say in other sets
    arguments |= {"p0": starts, "bounds": own(given["bounds"]), "fixed": fixed, "tied": None}
    try:
        try:
            posed = pose(**arguments)
        except ShapeError:
            if np.ndim(dataset.y) < 2:
                raise
            posed = pose(**arguments, batched=True)
        if not (posed.data.noise.is_likelihood and posed.data.noise.smooth):
            raise ValueError(f"a joint fit needs a likelihood, which loss={dataset.loss!r} is not")
        if not posed.data.batch:
            posed.data.points()
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError, ShapeError):
            error.args = (f"in data set {name!r}, {error}",)
        raise
    return posed._replace(data=posed.data._replace(name=name))


def _member(posed: Posed, renamed: dict[str, str]) -> Member:
    (traced, _, data), outputs = posed, posed.data.outputs
    shape = outputs.shape if outputs else data.y.values.shape[len(data.batch) :]
    names = tuple(renamed[name] for name in traced.names)
    is_complex = bool(outputs and outputs.complex)
    return Member(data.name, traced.names, names, data.layout, len(data.x), shape, is_complex)


def _common_batch(sets: list[Posed]) -> tuple[int, ...]:
    first = sets[0].data
    for _, _, data in sets:
        if data.batch != first.batch:
            raise ValueError(
                f"data set {first.name!r} is a batch of shape {first.batch}, but {data.name!r} is "
                f"one of {data.batch}: give every y the same leading axes, or none"
            )
    return first.batch


def _shares(members: Sequence[Member], parameters: ParameterMap) -> list[tuple[int, float]]:
    """For each set: the free parameters that it reads, and its share of all of them."""
    free = {parameters.names[i] for i in parameters.free}
    sources = {name: {name} & free for name in parameters.names}
    own_names = {name for member in members for name in member.joint_names}
    if ties := parameters.ties:
        for name, _ in ties.formulas:
            every = set().union(*(sources[n] for n in ties.expressions[name].names))
            # In b = ratio*a, the new name takes the place of b, and a is read no more than before.
            sources[name] = every - own_names or every
    read = [set[str]().union(*(sources[n] for n in member.joint_names)) for member in members]
    readers = Counter(itertools.chain(*read))
    return [(len(own), sum(1 / readers[name] for name in own) / len(free)) for own in read]


def _with_starts(
    parameters: ParameterMap, members: Sequence[Member], sets: list[Posed]
) -> tuple[ParameterMap, np.ndarray]:
    """Each missing start, from the set that determines it best alone, and the steps of those fits.

    A set starts from what the earlier ones found, so that they all label their parts alike.
    """
    rows = np.arange(np.prod(sets[0].data.batch, dtype=int))
    start, (low, high) = parameters.starts(rows).copy(), parameters.limits(rows)
    errors = np.where(np.isin(np.arange(start.shape[1]), parameters.missing), np.inf, 0) + 0 * start
    steps = np.zeros(len(rows))
    for member, posed in zip(members, sets, strict=True):
        pairs = [(i, n) for i, n in enumerate(member.joint_names) if n in parameters.names]
        own, places = [i for i, _ in pairs], [parameters.names.index(n) for _, n in pairs]
        if not errors[:, places].any() or posed.data.used().sum() <= len(rows) * len(member.names):
            continue
        known = np.isfinite(errors[:, places]).any(0)
        starts = posed.parameters.starts(rows).copy()
        starts[:, own] = np.where(known, start[:, places], starts[:, own])
        missing = {*posed.parameters.missing} - {*np.compress(known, own)}
        starts = starts.clip(*posed.parameters.limits(rows))
        mapped = posed.parameters._replace(start=starts, missing=tuple(sorted(missing)))
        alone = _alone(posed._replace(parameters=mapped))
        steps += np.nan_to_num(alone._estimates.steps)
        # An estimate on a bound has no error, but is a better start than none.
        error = np.nan_to_num(alone._stderr[:, own], nan=1e300, posinf=np.inf)
        better = alone._estimates.converged[:, None] & (error > 0) & (error < errors[:, places])
        errors[:, places] = np.where(better, error, errors[:, places])
        start[:, places] = np.where(better, alone._values[:, own], start[:, places])
        for i in np.flatnonzero((found := np.isfinite(errors)).any(0)):
            start[~found[:, i], i] = np.median(start[found[:, i], i])
    still = np.flatnonzero(np.isinf(errors).all(0)).tolist()
    return parameters._replace(start=start.clip(low, high), missing=tuple(still)), steps


def _alone(posed: Posed) -> FitResult:
    """A start need not be checked against a plain call of the model: the joint fit is."""
    curve = posed.traced.curve
    assert curve is not None
    traced = posed.traced._replace(curve=curve._replace(needs_check=False))
    return solved(posed._replace(traced=traced), "auto")
