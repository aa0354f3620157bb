"""The curve of a fit, from the model as it was fitted."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfit.fitting.assembly import assembled
from jaxfit.fitting.chunks import take
from jaxfit.fitting.columns import Column, as_rows
from jaxfit.fitting.data.dataset import as_input
from jaxfit.fitting.data.outputs import Outputs
from jaxfit.fitting.data.variables import variables
from jaxfit.fitting.model import Curve, Layout, Model, as_model
from jaxfit.fitting.opaque import opaque_curve
from jaxfit.fitting.problem import Problem
from jaxfit.fitting.results.estimated import Estimated
from jaxfit.fitting.results.reproduction import leaves_misfit


class FitWarning(RuntimeWarning):
    """Some fits of a batch failed, or an interval is less than was asked for."""


@dataclass(frozen=True)
class _Spread:
    """For `Curve.wrapped`: both parts of a complex curve, broadcast to this `shape`."""

    shape: tuple[int, ...]

    def __call__(self, model: Any, values: Any, x: Any) -> Any:
        return jnp.stack([jnp.broadcast_to(part, self.shape) for part in model(values, x)])


class Fitted(Estimated):
    """What a `FitResult` builds its intervals, report and exports on."""

    @property
    def model(self) -> Model:
        """What was fitted, with any function as it was then."""
        traced = self._traced
        return traced.model if traced.curve is None else traced.model.as_traced(traced.curve)

    @model.setter
    def model(self, model: Any) -> None:
        frame = self._traced.frame
        if frame is not None and type(getattr(model, "_form", None)) is not type(frame):
            models = model if isinstance(model, list | tuple) else [model]
            if len(models) != (count := len(self.datasets) or 1):
                raise ValueError(f"this fit has {count} models: give a list of them, in order")
            model = Model(replace(frame, parts=tuple(as_model(each)._form for each in models)))
        self._traced = self._traced._replace(model=as_model(model), curve=None)

    def predict(self, x: Any) -> np.ndarray:
        """The model at `x`, given as for the fit. A batch's leading axes come first."""
        return self._evaluate(x, None)

    def components(self, x: Any) -> dict[str, np.ndarray]:
        """The curve of each model that was added to make this one, by name, as from `predict`."""
        return {name: self._evaluate(x, part) for name, part in self.model.components.items()}

    def _evaluate(self, x: Any, part: Model | None) -> np.ndarray:
        curve, inputs = self._curve_at(x, part)
        return self._as_outputs(curve.evaluate(self._values, inputs), curve)

    def _as_outputs(self, rows: np.ndarray, curve: Curve) -> np.ndarray:
        """A value for each fit and each point of `curve`, as the model would give them."""
        rows = Outputs(curve.shape[curve.complex :], curve.complex).restored(rows)
        return rows.reshape(self._batch + rows.shape[1:])

    def _curve_at(self, x: Any, part: Model | None = None) -> tuple[Curve, list[Any]]:
        """The fitted model or a `part` of it, and the variables as its `evaluate` takes them."""
        if self.datasets:
            raise ValueError(f"each data set has its own curve: use result[{self.datasets[0]!r}]")
        (model, names, *_), dimensions = self._traced, self._traced.dimensions
        layout, columns = variables(
            model, dimensions.new_points(x) if dimensions else x, self.names
        )
        if model.names(layout, names) != names:
            raise ValueError("x must have the same variables as in the fit")
        return self._curve_for(layout, columns, part)

    def _curve_for(
        self, layout: Layout, columns: Any, part: Model | None = None
    ) -> tuple[Curve, list[Any]]:
        if self._batch:
            columns = [as_rows(source, self._batch) for source in columns]
        inputs, traced = [as_input(c, bool(self._batch)) for c in columns], self._traced
        shapes = tuple([source.values.shape[bool(self._batch) :] for source in columns])
        curve, fitted_form = traced.curve, (layout, shapes) == (traced.layout, traced.shapes)
        if curve is None or part or traced.untraced or not fitted_form:
            curve = self._curve_of(self._unchanged_model(), layout, columns)
        shape = curve.shape[curve.complex :] or np.broadcast_shapes(*shapes)
        if part is not None:  # even a constant part has a value at each point
            curve = self._curve_of(part, layout, columns)
        curve = self._parameters.substituted(curve, len(traced.names), shapes)
        if curve.complex and curve.shape[1:] != shape:
            curve = curve.wrapped(_Spread(shape), len(self._parameters.names), shapes)
        return curve._replace(shape=(2,) * curve.complex + shape), inputs

    def _curve_of(self, model: Model, layout: Layout, columns: Any) -> Curve:
        """`model` as it is now: traced, or called as in the fit. A batch's `columns` are rows."""
        traced, row = self._traced, [self._strongest]
        if self._batch:
            columns = [Column(c.name, take(c.filled(), row)[0]) for c in columns]
        if not traced.untraced:
            return model.curve(traced.names, layout, tuple([c.values.shape for c in columns]))
        answer = self._parameters._replace(
            start=np.nan_to_num(self._values[row], nan=1), missing=()
        )
        return opaque_curve(model, traced.names, layout, columns, (), answer)

    def _unchanged_model(self) -> Model:
        """The model, unless it has a function that is no longer the one that was fitted."""
        traced = self._traced
        if traced.untraced:  # a frozen copy may differ from the user's own, or fail
            with contextlib.suppress(Exception):
                if self._is_reproduced_by(self.model):
                    return self.model
        model = traced.model if traced.untraced else self.model
        if model.has_functions and not self._is_reproduced_by(model):
            raise ValueError(
                "the model, or something that it reads, has changed since the fit: fit again, or "
                "set result.model to the function as it was"
            )
        return model

    def _is_reproduced_by(self, model: Model) -> bool:
        """Whether `model` has the trace that was fitted, or else leaves the same misfit."""
        traced, found, row = self._traced, self._estimates, self._strongest
        kept = None if traced.untraced else traced.curve
        if (kept and kept.equals(traced._replace(model=model).trace())) or not found.converged[row]:
            return True
        if not (self._witness or self._record.kept.y):
            return True  # a released pickle without its data has nothing to be compared with
        data = self._witness or self._record.dataset()
        data = data.rows(slice(row, row + 1)) if self._batch and not self._witness else data
        shapes = tuple(source.values.shape[bool(self._batch) :] for source in data.x)
        now = self._curve_of(model, data.layout, data.x)
        parameters = self._parameters.rows([row])
        curve = parameters.substituted(now, len(traced.names), shapes)
        problem = Problem(*assembled(curve, data, parameters), parameters)
        same = leaves_misfit(problem, found[[row]], self._values[[row]])
        if same and traced.curve is None:
            self._traced = traced._replace(layout=data.layout, shapes=shapes, curve=now)
        return same
