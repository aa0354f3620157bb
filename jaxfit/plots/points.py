"""What there is to draw of one fit: its points, and where its curve can be evaluated."""

import contextlib
from typing import Any

import numpy as np

from jaxfit.plots.axes import FitResult

_GRID = 256


class Points:
    """Each array has the shape of y. Those of complex data are complex, part for part.

    Attributes:
        x: What y is drawn against. That is `fitted`, unless one variable varies.
        edges: Those of the bins, if the model was given them and y is a histogram.
        y, fitted, residuals: On the scale of the model. The last are over their noise, if known.
        errors, x_errors: The standard deviations of y and of x, where they are known.
    """

    def __init__(self, result: FitResult) -> None:
        self.result, self.data, sample = result, result.data, result._sample()
        noise, labels = result._record.kept.noise, result._traced.labels
        self.sample, self.kind = sample, noise

        def given(rows: np.ndarray) -> np.ndarray:
            return sample.as_given(rows)[0]

        def deviations(mean: np.ndarray) -> np.ndarray:
            return sample.sd * np.sqrt(np.abs(sample.noise.variance(mean)))

        self.y, self.fitted, self.used = (
            given(sample.y),
            given(sample.fitted),
            given(sample.used) != 0,
        )
        self.errors = given(deviations(sample.y)) if noise.known_scale else None
        with np.errstate(all="ignore"):
            spread = deviations(sample.fitted)
            self.residuals = given((sample.y - sample.fitted) / np.where(spread > 0, spread, 1))
        self.residual_name = noise.residual_name
        if self.residual_name == "residual" and result._record.weighting:
            self.residual_name = "residual / σ" if noise.known_scale else "weighted residual"

        x, x_errors = (_listed(a) for a in (self.data.x, self.data.sigma_x))
        names = (
            ["x"]
            if not isinstance(self.data.x, tuple | dict)
            else [f"x[{i}]" for i in range(len(x))]
        )
        names = [*self.data.x] if isinstance(self.data.x, dict) else names
        names = [a or b for a, b in zip(labels.x or names, names, strict=True)]
        varying = [i for i, values in enumerate(x) if values.size > 1]
        x = [np.ma.filled(x[i].astype(float), np.nan) for i in varying]
        self.edges, self.x_errors, self.y_name = _edges(x, self.y.shape), None, labels.y or "y"
        self.x_name, self.x = "fitted value", self.fitted
        if self.edges is not None:
            self.x_name = names[varying[0]] if len(x) == 1 else "x"
            self.x = self.edges[:-1] + np.diff(self.edges) / 2
        elif len(x) == 1 and _broadcasts(x[0].shape, self.y.shape):
            self.x_name, self.x = names[varying[0]], np.broadcast_to(x[0], self.y.shape)
            self.x_errors = None if self.data.sigma_x is None else x_errors[varying[0]]
            if self.x_errors is not None:
                self.residuals = self._distances(self.x_errors)

    @property
    def has_abscissa(self) -> bool:
        return self.x is not self.fitted

    def lines(self, values: Any, along: np.ndarray | None = None) -> np.ndarray:
        """`values` with a row for each output, along the axis on which x varies."""
        along = np.atleast_1d(self.x if along is None else along)
        if not self.has_abscissa:
            return np.broadcast_to(values, along.shape).reshape(1, -1)
        changes = [
            np.count_nonzero(np.diff(np.atleast_1d(self.x), axis=i)) for i in range(along.ndim)
        ]
        rows = np.moveaxis(np.broadcast_to(values, along.shape), int(np.argmax(changes)), -1)
        return rows.reshape(-1, rows.shape[-1])

    def grid(self, scale: Any) -> tuple[Any, np.ndarray]:
        """An x as the model takes it, and its values: many, or if need be the data's."""
        own = self.x[self.used]
        if self.edges is None and own.size:
            # Half of the grid follows the data, which may crowd around a narrow feature.
            steps, ends = (
                np.linspace(0, 1, _GRID),
                scale.transform(np.array([own.min(), own.max()])),
            )
            even = (
                scale.inverted()
                .transform(ends[0] + steps * np.ptp(ends))
                .clip(own.min(), own.max())
            )
            grid = np.unique(
                np.r_[np.quantile(own, steps, method="nearest"), even, np.quantile(own, steps)]
            )
            if self._is_smooth(grid):
                return _replaced(self.data.x, grid), grid
        return self.data.x, self.x

    def _is_smooth(self, grid: np.ndarray) -> bool:
        """Whether more points leave the curve at the data as it was. A convolution's changes."""
        # A user's function may raise anything for a length that it does not expect.
        with contextlib.suppress(Exception):
            curve = self.result.predict(_replaced(self.data.x, grid))
            known = self.used & np.isin(self.x, grid)
            places = np.searchsorted(grid, np.where(known, self.x, grid[0]))
            again = np.take_along_axis(curve, places, -1)[known]
            return np.allclose(again, self.fitted[known], 1e-4, 1e-4 * abs(self.fitted).max())
        return False

    def _distances(self, x_errors: np.ndarray) -> np.ndarray:
        """With errors in x, the residuals that the fit squares are distances from the curve."""
        step = 1e-4 * x_errors
        above, below = (
            self.result.predict(_replaced(self.data.x, self.x + move)) for move in (step, -step)
        )
        with np.errstate(all="ignore"):
            slope = (above - below) / 2e-4 / self.sample.as_given(self.sample.sd)[0]
        return self.residuals / np.hypot(1, np.nan_to_num(slope))

    def new_noise(self) -> dict[str, np.ndarray]:
        """The arguments of a prediction band at the data, if their noise varies."""
        sd = self.sample.as_given(self.sample.sd)[0]
        if not np.ptp(abs(sd[self.used])):
            return {}
        sd = np.where(self.used, sd, sd[self.used][0])
        if self.result._record.weighting == "sigma":
            return {"sigma": sd}
        return {"weights": sd.real**-2.0}


def _listed(x: Any) -> list[Any]:
    return [*x.values()] if isinstance(x, dict) else [*x] if isinstance(x, tuple) else [x]


def _broadcasts(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], wanted[::-1], strict=False)
    return len(shape) <= len(wanted) and all(size in (1, other) for size, other in pairs)


def _edges(x: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray | None:
    """One more rising x than there are y, or the lower and the upper ends of adjoining bins."""
    if len(x) == 2 and x[0].shape == x[1].shape == shape[:1] == shape:
        low, high = sorted(x, key=np.sum)
        x = [np.r_[low, high[-1]]] if np.allclose(low[1:], high[:-1], 1e-9, 0) else []
    if len(x) == len(shape) == 1 and x[0].shape == (shape[0] + 1,) and (np.diff(x[0]) > 0).all():
        return x[0]
    return None


def _replaced(x: Any, grid: np.ndarray) -> Any:
    """`x`, with `grid` for the variable that varies."""
    if isinstance(x, dict):
        return {name: _replaced(values, grid) for name, values in x.items()}
    if isinstance(x, tuple):
        return tuple(_replaced(values, grid) for values in x)
    return grid if x.size > 1 else x.reshape(())
