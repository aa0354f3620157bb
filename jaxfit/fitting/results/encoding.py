"""A result's fields as JSON and arrays, and back. Only the types listed here can be rebuilt."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxfit.fitting.columns import Column
from jaxfit.fitting.data.dataset import Dataset
from jaxfit.fitting.data.dimensions import Dimensions
from jaxfit.fitting.data.labels import Coordinate, Labels
from jaxfit.fitting.data.outputs import Outputs
from jaxfit.fitting.data.record import Record
from jaxfit.fitting.model.expression import Expression
from jaxfit.fitting.model.forms import Combination, Formula
from jaxfit.fitting.model.normalised import Grid, Normalised
from jaxfit.fitting.model.stack import Member, Stack
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.noise.stacked import Part
from jaxfit.fitting.ties import Ties

_TAG = "$"
_TUPLES = Column, Coordinate, Dataset, Dimensions, Grid, Labels, Member, Outputs
_OBJECTS = Combination, Formula, Normalised, Part, Record, Stack, Ties
# What the numbers of a result need to know of a user's own noise model.
_TRAITS = "name known_scale takes_weights support is_likelihood smooth misfit_name".split()


class LostNoise(Noise):
    """Stands for a user's own noise model, whose code was not saved."""

    name = ""

    def variance(self, mean: Any) -> Any:
        raise ValueError(
            f"the noise model {self.name} was not saved: pass it again, as in "
            f"jf.load(path, noise={self.name}())"
        )

    def deviance(self, y: Any, mean: Any) -> Any:
        return self.variance(mean)


def encode(value: Any, store: Callable[[np.ndarray], str]) -> Any:
    """Strict JSON. `store` keeps an array of plain numbers or text, and gives its name."""

    def each(items: Any) -> list[Any]:
        return [encode(item, store) for item in items]

    def tagged(tag: str, content: Any) -> dict[str, Any]:
        return {_TAG: tag, "value": encode(content, store)}

    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else tagged("float", str(value))
        case bytes():
            return tagged("bytes", np.frombuffer(value, np.uint8))
        case np.ma.MaskedArray():
            return tagged("masked", [value.data, np.ma.getmaskarray(value)])
        case np.ndarray() if value.dtype.kind in "OT":
            return tagged("objects", [value.shape, value.ravel().tolist()])
        case np.ndarray() | np.generic():
            return tagged("array", store(np.asarray(value)))
        case Expression():
            return tagged("Expression", value.text)
        case Noise() if _kinds().get(type(value).__name__) is not type(value):
            return tagged("LostNoise", {trait: getattr(value, trait) for trait in _TRAITS})
        case _ if _kinds().get(name := type(value).__name__) is type(value):
            return tagged(name, getattr(value, "_asdict", value.__getstate__)())
        case list():
            return each(value)
        case tuple():
            return tagged("tuple", list(value))
        case Mapping() if all(isinstance(key, str) and key != _TAG for key in value):
            return dict(zip(value, each(value.values()), strict=True))
        case Mapping():
            return tagged("mapping", [[key, item] for key, item in value.items()])
        case _ if hasattr(value, "__array__"):
            return encode(np.asarray(value), store)
        case _ if type(value).__module__.startswith("jaxfit.") or callable(value):
            raise TypeError(f"a result with a {type(value).__name__} cannot be saved")
    return str(value)  # a label or an attribute of a type that the user chose


def decode(value: Any, fetch: Callable[[str], np.ndarray], noises: Mapping[str, Noise]) -> Any:
    """The inverse of `encode`. `noises` take the place of those by their names that were lost."""
    if isinstance(value, list):
        return [decode(item, fetch, noises) for item in value]
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        return {key: decode(item, fetch, noises) for key, item in value.items()}
    tag, content = value[_TAG], decode(value["value"], fetch, noises)
    plain: dict[str, Callable[[Any], Any]] = {
        "array": fetch,
        "bytes": np.ndarray.tobytes,
        "Expression": Expression,
        "float": float,
        "mapping": dict,
        "masked": lambda pair: np.ma.array(pair[0], mask=pair[1]),
        "objects": lambda pair: np.fromiter(pair[1], object).reshape(pair[0]),
        "tuple": tuple,
    }
    if tag in plain:
        return plain[tag](content)
    if tag == "LostNoise" and content["name"] in noises:
        return noises[content["name"]].prepared(content["known_scale"])
    if issubclass(kind := _kinds()[tag], tuple):
        return kind(**content)
    rebuilt = object.__new__(kind)
    getattr(rebuilt, "__setstate__", vars(rebuilt).update)(content or {})
    return rebuilt


@functools.cache
def _kinds() -> dict[str, Any]:
    def family(kind: type[Noise]) -> Iterator[type]:
        for subclass in kind.__subclasses__():
            yield from (subclass, *family(subclass))

    noises = [kind for kind in family(Noise) if kind.__module__.startswith("jaxfit.")]
    return {kind.__name__: kind for kind in (*_TUPLES, *_OBJECTS, *noises)}
