"""Tones in the data, for a model that cannot be read to learn which parameter is a frequency."""

import math
from typing import NamedTuple

import numpy as np

from jaxfit.fitting.search.candidates import Axis, tones

_FINEST = 4


def plain_tones(x: np.ndarray, signal: np.ndarray, least_cycles: float) -> np.ndarray:
    """The angular rates in each row of `signal`, from the strongest down, and NaN for weak ones."""
    axis = Axis.of(x)
    # Uneven points can tell apart tones that an even grid of as many would confuse.
    crowding = np.median(axis.span / axis.gap / np.isfinite(x).sum(1, keepdims=True))
    fineness = int(np.clip(np.round(crowding), 1, _FINEST))
    rates, powers = tones(np.broadcast_to(x, signal.shape), signal, fineness)
    weak = ~(powers > (np.log(signal.shape[1]) + 3) * np.sum(signal**2, 1, keepdims=True))
    slow = rates * axis.span < least_cycles * math.tau
    return np.take_along_axis(np.where(weak | slow, np.nan, rates), np.argsort(-powers), 1)


class Naming(NamedTuple):
    """A parameter that stands for the angular rate ω as (ω/unit)^power."""

    unit: float
    power: int

    def value(self, rate: np.ndarray) -> np.ndarray:
        return (rate / self.unit) ** self.power

    def lowest_alias(self, value: np.ndarray, axis: Axis, seen: np.ndarray) -> np.ndarray:
        """The size of each `value`, folded below the Nyquist frequency.

        It is NaN unless that gives one of the rates `seen`.
        """
        rate, nyquist = self.unit * abs(value) ** self.power, np.pi / axis.gap[:, 0]
        folded = abs((rate + nyquist) % (2 * nyquist) - nyquist)
        is_seen = (abs(seen - folded[:, None]) * axis.span < math.tau).any(1)
        return np.where(is_seen, np.where(rate > nyquist, self.value(folded), abs(value)), np.nan)


# An angular rate, a frequency, a period, the length of one radian, and the rate in sin²(ωx).
NAMINGS = Naming(1, 1), Naming(math.tau, 1), Naming(math.tau, -1), Naming(1, -1), Naming(2, 1)
