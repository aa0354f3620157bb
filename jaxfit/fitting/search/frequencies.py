"""Tones in the data, for a model that cannot be read to learn which parameter is a frequency."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxfit.fitting.search.candidates import Axis, tones

_FINEST = 4
_LONGEST_STEP = 0.2


def strongest_tone(x: np.ndarray, axis: Axis, signal: np.ndarray) -> np.ndarray:
    """The angular rate of the strongest tone in each row of noisy `signal`, or NaN for none."""
    rate, power = (a[:, 0] for a in _ranked_tones(x, axis, signal))
    clear = power > (np.log(signal.shape[1]) + 3) * np.sum(signal**2, 1)
    # Fewer than two cycles are as likely a peak or a trend.
    return np.where(clear & (rate * axis.span[:, 0] >= 2 * math.tau), rate, np.nan)


def model_tones(x: np.ndarray, axis: Axis, curves: np.ndarray) -> np.ndarray:
    """The angular rates in each curve that are no aliases: the strongest first, and NaN last."""
    rates, powers = _ranked_tones(x, axis, curves)
    # Where values of x repeat, as on a grid, the highest peaks may all be aliases.
    sampling = math.tau / axis.gap
    folded = abs(rates - sampling * np.round(rates / sampling))
    return np.where(powers > 0.01 * powers[:, :1], folded, np.nan)


def _ranked_tones(x: np.ndarray, axis: Axis, signal: np.ndarray) -> list[np.ndarray]:
    # Uneven points can tell apart tones that an even grid of as many would confuse.
    crowding = np.median(axis.span / axis.gap / np.isfinite(x).sum(1, keepdims=True))
    fineness = int(np.clip(np.round(crowding), 1, _FINEST))
    rates, powers = tones(np.broadcast_to(x, signal.shape), signal, fineness)
    return [np.take_along_axis(a, np.argsort(-powers), 1) for a in (rates, powers)]


class Naming(NamedTuple):
    """A parameter that stands for the angular rate ω as (ω/unit)^power."""

    unit: float
    power: int

    def value(self, rate: Any) -> Any:
        return (rate / self.unit) ** self.power

    def rate(self, value: np.ndarray) -> np.ndarray:
        return self.unit * abs(value) ** (1 / self.power)


# An angular rate, a frequency, a period, the length of one radian, and the rate in sin²(ωx).
NAMINGS = Naming(1, 1), Naming(math.tau, 1), Naming(math.tau, -1), Naming(1, -1), Naming(2, 1)


class Tuning(NamedTuple):
    """One parameter of one fit, which is turned like a dial to learn how it sets a tone.

    Let D(h) be the change in the curve as the tone's rate goes from ω − h to ω + h. Whatever the
    envelope and the rest of the model, D(2h) = 2·cos(h·(x − x₀))·D(h). That gives h, and so the
    parameter's unit, even where ω is far beyond the Nyquist frequency.

    Attributes:
        residuals: The weighted residuals at each of some sizes of the parameter.
        size: Its size in the fit.
        swing: The norm of the fitted curve, once that is centred and weighted.
    """

    residuals: Callable[[np.ndarray], np.ndarray]
    x: np.ndarray
    axis: Axis
    size: float
    swing: float

    def naming(self) -> Naming | None:
        """How the parameter stands for a rate, if it does."""
        step = self._step()
        # The powers of two are for a stiffness and a mass.
        pure = (self._of_pure_tone(power, step / abs(power)) for power in (1, -1, 2, -2))
        rich = (self._with_overtones(power, step) for power in (1, -1))
        return next(filter(None, itertools.chain(pure, rich)), None)

    def _of_pure_tone(self, power: int, step: float) -> Naming | None:
        """With a wrong power, or with overtones, the unit seems to depend on the rate."""
        first, nyquist = self._naming(power, self.size, step), np.pi / self.axis.gap.item()
        if not 0 < (rate := first.rate(self.size)) < np.inf:
            return None
        other = 5.3 * rate if 1 / 5 < rate / nyquist < 2 else 0.63 * nyquist
        second = self._naming(power, first.value(other), step * rate / other)
        return second if abs(second.unit / first.unit - 1) < 0.005 else None

    def _with_overtones(self, power: int, step: float) -> Naming | None:
        """Raise the rate from one that is too low to be an alias, until spectra bear it out."""
        change, bend = map(np.linalg.norm, self._differences(power, self.size, step))
        span, nyquist = self.axis.span.item(), np.pi / self.axis.gap.item()
        cycle, most = math.tau / span, 8 * np.sqrt(bend / change) / (step * span)
        if not cycle < most < np.inf:
            return None
        naming, borne_out = Naming(most / self.size**power, power), 0
        # Uneven points show no tone that is much faster than their mean spacing allows.
        nyquist = min(nyquist, cycle * np.isfinite(self.x).sum() / 2)
        for rate in np.tile([0.7 * nyquist, 0.4 * nyquist], 5):
            # A difference of curves is free of the tones that other parameters set.
            slow, fast = self.residuals(naming.value(rate * np.array([1e-3, 1])))
            seen = model_tones(self.x, self.axis, (fast - slow - np.mean(fast - slow))[None])[0, 0]
            seen = seen if seen > 1.5 * cycle else cycle
            borne_out = borne_out + 1 if abs(seen - rate) < 0.6 * cycle else 0
            if borne_out == 2:
                return naming
            naming = naming._replace(unit=naming.unit * seen / rate)
        return None

    def _step(self) -> float:
        """A relative step in the parameter that moves the phase by a small part of a radian."""
        step = 1e-11
        for _ in range(6):
            change, bend = map(np.linalg.norm, self._differences(1, self.size, step))
            factor = 0.03 * self.swing / change if change else 1e4
            if change > 1e-6 * self.swing:  # or the bend may be all noise
                factor = min(factor, 0.2 * np.sqrt(change / bend))
            if not np.isfinite(factor) or 0.5 < min(factor, _LONGEST_STEP / step) < 2:
                break
            step = min(step * factor, _LONGEST_STEP)
        return step

    def _differences(self, power: int, size: float, step: float) -> tuple[np.ndarray, np.ndarray]:
        """D(h) and 2·D(h) − D(2h), where h is this `step` times ω if the `power` is right."""
        a, b, c, d = self.residuals(size * (1 + step * np.array([-2, -1, 1, 2])) ** power)
        return c - b, 2 * (c - b) - (d - a)

    def _naming(self, power: int, size: float, step: float) -> Naming:
        """Its unit is NaN unless the curve bends as a tone does."""
        step = min(step, _LONGEST_STEP)
        (change, bend), span = self._differences(power, size, step), self.axis.span.item()
        place = np.nan_to_num((self.x[0] - self.axis.quantiles[0, 0]) / span)
        if not np.isfinite([change, bend]).all():
            return Naming(np.nan, power)
        parabola = np.linalg.lstsq(change[:, None] * np.vander(place, 3), bend)[0]
        # It follows 2 − 2·cos(h·(x − x₀)), which curves less where x is far from x₀.
        square = parabola[0] / (1 - np.polyval(parabola, 0.5) / 2)
        # The bend that a phase gives is the same at every x.
        turn = np.sqrt(square) if square * abs(change).max() > 1e-6 * abs(bend).max() else np.nan
        return Naming(turn / (span * step * size ** (1 / power)), power)
