"""A frozen function gives what the original gave, whatever changes afterwards."""

import dataclasses
import functools
import inspect
import threading
import types

import jax
import numpy as np
import pandas as pd
import pytest

import jaxfit as jf
from jaxfit.backend.tracing.frozen import frozen

GAIN = 2.0


def helper(x, depth=3):
    return helper(x, depth - 1) if depth else GAIN * x


class Base:
    level = 2.0

    def scaled(self, x):
        return self.level * x


class Instrument(Base):
    current = property(lambda self: GAIN)

    def __init__(self):
        self.gain, self.lock, self.itself = 2.0, threading.Lock(), self

    def __call__(self, x):
        return self.itself.gain * x

    def scaled(self, x):
        return super().scaled(x)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 2.0


def test_later_changes_do_not_reach_the_copy(monkeypatch):
    cell, array, nested = 2.0, np.full(3, 2.0), {"gains": [2.0]}
    instrument, slotted, frame = Instrument(), Slotted(), pd.DataFrame({"gain": [2.0]})
    holder, module = types.SimpleNamespace(gain=2.0), types.ModuleType("calibration")
    module.gain, jitted, vectorised = 2.0, jax.jit(helper), np.vectorize(helper)
    model = jf.Model(lambda x, a: a * GAIN * x)
    functions = [
        helper,
        lambda x: sum(GAIN * x for _ in range(1)),
        lambda x: eval("GAIN") * x,
        lambda x: cell * x,
        lambda x: array[0] * x,
        lambda x, gains=array, *, more=nested: (gains[0] + more["gains"][0]) * x / 2,
        functools.partial(lambda table, x: table["gains"][0] * x, nested),
        instrument,
        instrument.scaled,
        lambda x: instrument.current * x,
        lambda x: Base.level * x,
        lambda x: slotted.gain * x,
        lambda x: frame.gain[0] * x,
        lambda x: holder.gain * x,
        lambda x: module.gain * x,
        lambda x: jitted(x),
        lambda x: vectorised(x),
        lambda x: model(x, 1.0),
    ]
    copies = [frozen(function) for function in functions]
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    monkeypatch.setattr(Base, "level", 5.0)
    cell = array[0] = nested["gains"][0] = instrument.gain = slotted.gain = 5.0
    holder.gain = module.gain = frame.loc[0, "gain"] = 5.0
    assert [float(copy(1.0)) for copy in copies] == [2.0] * len(functions)
    assert [float(function(1.0)) for function in functions] == [5.0] * len(functions)


def test_the_copy_keeps_its_name_and_signature_and_writes_to_its_own_objects():
    buffer = np.zeros(2)

    def model(x, a, k=2.0, *, c):
        buffer[:] = a

    copy = frozen(model)
    copy(0, 1, c=0)
    assert copy.__name__ == "model" and inspect.signature(copy) == inspect.signature(model)
    assert not buffer.any()


def test_what_cannot_be_copied_is_shared():
    huge, deep, numbers = np.broadcast_to(1.0, 10**12), [], iter(range(9))
    for _ in range(5000):
        deep = [deep]

    def model():
        return unset if next(numbers) else (huge, len(deep))

    found, length = frozen(model)()
    assert found is huge and length == 1 and next(numbers) == 1
    assert frozen(np.exp) is np.exp and frozen(np.polyval) is np.polyval
    unset = None


@pytest.mark.parametrize("kind", [Instrument, Slotted])
def test_a_copied_instance_is_still_one_of_its_class(kind):
    instance = kind()
    assert frozen(lambda: isinstance(instance, kind))()
