"""A result in a file: a ZIP archive of JSON and NumPy arrays, which `docs/results.md` describes."""

import contextlib
import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxfit.fitting.model import Model
from jaxfit.fitting.noise import Noise
from jaxfit.fitting.results import export, indexing, pickling
from jaxfit.fitting.results.drafts import whole
from jaxfit.fitting.results.encoding import decode, encode
from jaxfit.fitting.results.estimated import Whole
from jaxfit.fitting.results.fitted import Fitted
from jaxfit.fitting.results.sample import Sample

FORMAT, VERSION = "jaxfit result", 1
_INDEX = "result.json"
_SUMMARY = "model", "loss", "params", "stderr", "success"  # for readers other than jaxfit
_PROBED = 256  # points of the curve, against which a function is checked


def save(result: Fitted, path: str | os.PathLike[str]) -> None:
    summary, member = {k: v for k, v in export.fields(result).items() if k in _SUMMARY}, None
    part = result
    if result._whole:  # a data set's errors and intervals need the joint fit
        result, member = result._whole.joint, result._record.kept.name
    model = result._traced.model
    is_code = isinstance(model, pickling.LostModel) or model.has_functions
    content = {
        "format": FORMAT,
        "version": VERSION,
        "summary": summary,
        "member": member,
        "formula": None if is_code else model._form,
        "probe": _probe(result) if is_code else None,
        "fields": pickling.lasting_fields(result),
    }
    if part._whole and is_code:  # without the functions, it could not be worked out again
        content["alone"] = {"fields": pickling.lasting_fields(part), "names": part._whole.names}
    with whole(Path(path)) as draft, zipfile.ZipFile(draft, "w") as archive:

        def store(array: np.ndarray) -> str:
            name = f"arrays/{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
            return name

        archive.writestr(_INDEX, json.dumps(encode(content, store), allow_nan=False, indent=1))


def loaded[R: Fitted](kind: type[R], path: Any, model: Any, noise: Noise | Sequence[Noise]) -> R:
    """The work of `jaxfit.load`."""
    noises = {each.name: each for each in ([noise] if isinstance(noise, Noise) else noise)}
    with open(path, "rb") as file:
        try:
            result, content = _read(kind, file, noises)
        except _Newer as error:
            raise ValueError(f"{path} has version {error} of the format: upgrade jaxfit") from None
        except Exception as error:  # whatever a damaged file leads to
            raise ValueError(f"{path} is damaged, or is no saved result: {error}") from error
    if model is None and (alone := content.get("alone")):
        lost = pickling.Parcel.of(pickling.LostModel(content["summary"]["model"]))
        part = pickling.restored(kind, lost, alone["fields"])
        part._whole = Whole(result, alone["names"])
        return part
    if model is not None:
        probe = content["probe"] if content["formula"] is None else _probe(result)
        result.model = model
        _require_same_curve(result, probe)
    if (model is not None or noises) and not result._is_reproduced_by(result.model):
        raise ValueError("this is not the model that was fitted: it leaves another misfit")
    return indexing.select(result, content["member"]) if content["member"] else result


class _Newer(Exception):
    """The version of a file that this release cannot read."""


def _read(kind: Any, file: Any, noises: dict[str, Noise]) -> tuple[Any, dict[str, Any]]:
    with zipfile.ZipFile(file) as archive:
        size = os.fstat(file.fileno()).st_size
        if sum(member.file_size for member in archive.filelist) > 1e8 + 100 * size:
            raise ValueError("it unpacks to far more than a result of its size")

        def fetch(name: str) -> np.ndarray:
            with archive.open(name) as member:
                return np.lib.format.read_array(member, allow_pickle=False)

        content = json.loads(archive.read(_INDEX))
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] > VERSION:
            raise _Newer(content["version"])
        content = decode(content, fetch, noises)
    form, text = content["formula"], content["summary"]["model"]
    parcel = pickling.Parcel.of(pickling.LostModel(text) if form is None else Model(form))
    result = pickling.restored(kind, parcel, content["fields"])
    export.fields(result)  # which fails now, if the fields do not agree
    return result, content


def _probe(result: Fitted) -> np.ndarray | None:
    """Some values of the strongest fit's curve, unless the data or the function are gone."""
    with contextlib.suppress(ValueError):
        return _curve(result)
    return None


def _curve(result: Fitted) -> np.ndarray:
    if result._batch:
        result = indexing.select(result, np.unravel_index(result._strongest, result._batch))
    curve = Sample(result).fitted[0]
    return curve[:: len(curve) // _PROBED | 1]


def _require_same_curve(result: Fitted, probe: np.ndarray | None) -> None:
    """At a minimum the misfit hardly feels a small change of the model, but the curve does."""
    model, names = result._traced.model, result._traced.names
    if (given := model.names(result._record.kept.layout, names)) != names:
        raise ValueError(f"the model has {', '.join(given)}, but the fit had {', '.join(names)}")
    if probe is not None:
        with contextlib.suppress(ValueError):
            slack = 1e-8 * np.fmax.reduce(abs(probe), initial=0)
            if np.allclose(_curve(result), probe, 1e-7, slack, equal_nan=True):
                return
        raise ValueError("this is not the model that was fitted: it gives another curve")
