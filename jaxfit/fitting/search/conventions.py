"""Among answers that fit equally, the one nearest the start, or else the one that people write.

Each change is a guess at a symmetry of the model, and is kept only where the curve stays the same.
"""

import itertools
from typing import Any

import numpy as np

from jaxfit.fitting.chunks import take
from jaxfit.fitting.noise import LEAST_SQUARES
from jaxfit.fitting.options import SolveOptions
from jaxfit.fitting.search.anatomy import Exchange, Part
from jaxfit.fitting.search.candidates import Axis
from jaxfit.fitting.search.rows import Rows
from jaxfit.fitting.search.table import SearchTable

_MOST_FLIPPED, _MOST_TRIED = 3, 8
_POLISH = SolveOptions(LEAST_SQUARES, max_steps=40, tolerance=1e-3)


class Conventions:
    """Relabels the `values` of some `rows` of a table.

    Signs, order and angles follow any starts that were given. Otherwise frequencies are low, signs
    positive, angles small, and like parts in rising order.

    Attributes:
        values: The independent parameters of each row, as they now stand.
        exchangeable: The exchanges that were seen to leave a curve as it was.
    """

    def __init__(self, table: SearchTable, rows: np.ndarray, values: np.ndarray) -> None:
        self.table, self.rows, self.values = table, rows, values.copy()
        self.anatomy, parameters = table.anatomy, table.problem.parameters
        self.given = ~np.isin(np.arange(len(parameters.names)), parameters.missing)
        self.start = np.where(self.given, take(parameters.start, rows), 0)
        self.signs = np.where(self.start < 0, -1, 1)
        self.low, self.high = parameters.limits(rows)
        self.exchangeable: set[Exchange] = set()

    def apply(self, axes: list[Axis] | None = None) -> np.ndarray:
        """The new values. Given the `axes` of the variables, aliased frequencies are folded."""
        if not len(self.rows):
            return self.values
        anatomy = self.anatomy
        for i in anatomy.angles:  # so many turns leave too few digits to compare two curves
            lost = abs(self.values[:, i] - self.start[:, i]) > 1e6 * anatomy.turns[i]
            self.values[lost, i] %= anatomy.turns[i]
        for part in anatomy.parts:
            turn = np.zeros(len(anatomy.turns))
            angles = [i for i in part if anatomy.turns[i]][:1]
            turn[angles] = anatomy.turns[angles]
            for i in part:
                if axes and anatomy.roles[i].is_frequency and i not in anatomy.linear:
                    self._fold(i, axes[anatomy.roles[i].variable or 0], turn)
            self._flip(part, turn)
            self._put_top_above_bottom(part)
        for exchange in anatomy.exchanges:
            self._order(exchange, everywhere=False)
        # Every exchange sorts one pair, so this many rounds sort them all.
        for exchange in sorted(self.exchangeable) * max(1, len(anatomy.parts) - 1):
            self._order(exchange, everywhere=True)
        for i in anatomy.angles:
            self._wrap(i)
        return self.values

    def _fold(self, i: int, axis: Axis, turn: np.ndarray) -> None:
        """Take a frequency below half of the sampling rate."""
        factor, power = self.anatomy.roles[i].factor, -self.anatomy.roles[i].power
        rate, sampling = (self.values[:, i] / factor) ** power, 2 * np.pi / axis.gap[:, 0]
        folded = np.round(rate / sampling) * sampling
        turns = folded * axis.quantiles[:, 0] / (2 * np.pi)
        for sign in 1, -1:
            changed = self.values + sign * np.outer(turns, turn)
            changed[:, i] = factor * (rate - folded) ** power
            self._offer(changed, abs((self.values[:, i] / factor) ** power) > sampling / 2)

    def _flip(self, part: Part, turn: np.ndarray) -> None:
        """Change signs, with half a turn of any angle, and let the linear parameters follow."""
        anatomy = self.anatomy
        shape = [i for i in part if i not in anatomy.linear]
        amplitudes = np.isin(np.arange(len(turn)), part) & ~np.isin(np.arange(len(turn)), shape)

        def faults(values: np.ndarray, which: np.ndarray) -> np.ndarray:
            return (values * self.signs < 0) @ which.astype(int)

        for count in range(1, _MOST_FLIPPED + 1):
            for flipped in itertools.combinations(shape, count):
                changed = self.values.copy()
                changed[:, flipped] *= -1
                fewer = faults(changed, anatomy.signed) < faults(self.values, anatomy.signed)
                for shift in (0, 0.5)[: 1 + turn.any()]:
                    fewer &= ~self._offer(changed + shift * turn, fewer, match=True)
        if turn.any():
            changed = np.where(amplitudes, -self.values, self.values + turn / 2)
            self._offer(changed, faults(changed, amplitudes) < faults(self.values, amplitudes))

    def _put_top_above_bottom(self, part: Part) -> None:
        """Levels with these names outrank the sign of a slope, unless that was given a start.

        They outrank a lower misfit too, which the wrong names would get by evading a bound.
        """
        names = self.table.problem.parameters.names
        for low, high in itertools.permutations(part, 2):
            if names[low].lower().replace("bottom", "top") != names[high].lower():
                continue
            inverted = (self.start[:, low] > self.start[:, high]) & self.given[[low, high]].all()
            for i in part:
                if self.anatomy.signed[i] and not self.given[i]:
                    changed = self.values.copy()
                    changed[:, [low, high, i]] = self.values[:, [high, low, i]] * [1, 1, -1]
                    wanted = (changed[:, high] > changed[:, low]) != inverted
                    wanted &= (self.low[:, i] <= changed[:, i]) & (changed[:, i] <= self.high[:, i])
                    self._offer(changed, wanted, clip=True)

    def _order(self, exchange: Exchange, everywhere: bool) -> None:
        """Put a pair in order. Unless that is `everywhere`, only see whether it can be done."""
        (first, second, (i, j)), values = exchange, self.values
        changed = values.copy()
        changed[:, first + second] = values[:, second + first]
        here, there = (
            np.where(self.given[k], self.start[:, k], values[:, [i, j]].mean(1)) for k in (i, j)
        )
        wanted = (values[:, i] > values[:, j]) != (here > there)
        if not everywhere:
            wanted = np.arange(len(values)) % -(-len(values) // _MOST_TRIED) == 0
            wanted &= abs(values[:, i] - values[:, j]) > 1e-3 * abs(values[:, i])
        # Two widths of an ellipse trade places with a quarter turn.
        turns = [0, self.anatomy.turns / 4] if len(first) == 1 and self.anatomy.turns.any() else [0]
        for turn in turns:
            options: Any = {"match": True, "polish": exchange.key} if len(first) == 1 else {}
            same = self._offer(changed + turn, wanted, keep=everywhere, **options)
            if same.any():
                self.exchangeable.add(exchange)
            wanted &= ~same

    def _wrap(self, i: int) -> None:
        """Bring an angle to within half of its period of its start. That may be half a turn."""
        for repeats in 1, 2:
            period, changed = self.anatomy.turns[i] / repeats, self.values.copy()
            periods = np.round((self.values[:, i] - self.start[:, i]) / period)
            changed[:, i] -= periods * period
            self._offer(changed, periods != 0)

    def _offer(
        self,
        changed: np.ndarray,
        wanted: np.ndarray,
        *,
        match: Any = False,
        polish: Any = None,
        keep: bool = True,
        clip: bool = False,
    ) -> np.ndarray:
        """Which of the `wanted` rows have the same curve when `changed`. Those are changed.

        To bring that about, `match` solves for the linear parameters. `polish` fits all of them,
        and names two that must then stay in their new order. With `clip`, a change may cross a
        bound, and ends on it.
        """
        same = np.zeros(len(wanted), bool)
        if not (chosen := np.flatnonzero(wanted)).size:
            return same
        table, rows, new = self.table, self.rows[chosen], changed[chosen]

        def compared(new: np.ndarray, tolerance: float, linear: Part = ()) -> Any:
            new, gap, size = table.reduce(_compared, rows, self.values[chosen], new, linear=linear)
            inside = ((self.low[chosen] <= new) & (new <= self.high[chosen])).all(1)
            return new, (inside | clip) & (gap <= tolerance * size)

        new, same[chosen] = compared(new, 1e-5, self.anatomy.linear if match else ())
        if polish and not same.any():
            i, j = polish
            ends = table.problem.parameters.with_free(new, table.run(_POLISH, rows, new).x)
            stayed = (ends[:, i] - ends[:, j]) * (new[:, i] - new[:, j]) > 0
            new, same[chosen] = ends, compared(ends, 1e-3)[1] & stayed
        if keep:
            self.values[same] = new.clip(self.low[chosen], self.high[chosen])[same[chosen]]
        return same


def _compared(table: Rows, rows: Any, old: Any, new: Any, linear: Part) -> Any:
    """`new` with the best `linear` parameters, its curve's gap from the `old` one, and a scale."""
    norm, residuals = table.xp.linalg.norm, table.residuals(rows, old)
    if linear:
        new = _matched(table, rows, residuals, new, np.array(linear))
    gap = norm(table.residuals(rows, new) - residuals, axis=1)
    return new, gap, norm(residuals, axis=1) + 1e-4 * table.magnitude(rows)


def _matched(table: Rows, rows: Any, residuals: Any, values: Any, linear: np.ndarray) -> Any:
    """`values`, with the linear parameters that come closest to leaving those `residuals`."""
    xp, size = table.xp, values.shape[1]
    steps = np.eye(size)[linear, None] * abs(values[:, linear]).max(1)[:, None]
    points = xp.concatenate([values[None], values + steps]).reshape(-1, size)
    curves = table.residuals(xp.tile(rows, len(linear) + 1), points).reshape(-1, *residuals.shape)
    # The change in the curve that each step makes, and last the change that is wanted.
    changes = xp.concatenate([curves[1:], residuals[None]]) - curves[0]
    changes = xp.where(xp.isfinite(changes), changes, 0)
    least = 1e-30 * xp.vecdot(changes[:-1], changes[:-1]).max(0)
    # Gram–Schmidt, since a GPU would take the singular values of one row after another.
    moves = xp.concatenate([steps, -values[None]])
    for _ in linear:
        square = xp.vecdot(changes[0], changes[0])
        shares = xp.where(square > least, xp.vecdot(changes[1:], changes[0]) / square, 0)[..., None]
        changes, moves = changes[1:] - shares * changes[0], moves[1:] - shares * moves[0]
    return -moves[0]
