"""The `ode(x, {state: rate}, {state: initial value}, observed)` of an expression."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxfit.backend.integration import Landmark, System, integrate

Evaluate = Callable[[Mapping[str, Any]], Any]


class Equations:
    """First-order equations in the time x, whose formulas read the states and `parameters`."""

    def __init__(
        self,
        text: str,
        rates: Mapping[str, Evaluate],
        initial: Mapping[str, Evaluate],
        parameters: Sequence[str],
        jumps: Sequence[float],
        forced: bool,
        landmarks: Sequence[tuple[Evaluate, Landmark]],
    ) -> None:
        self.rates, self.initial, self.parameters = rates, initial, parameters
        self.landmarks, times = landmarks, (*sorted({*jumps}),)
        self.system = System(
            text, len(rates), self._rates, self._initial, self._landmarks, times, forced
        )

    def solved(self, x: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values`, and each state at the times `x`."""
        given = [values[name] for name in self.parameters] or [0.0]
        if any(map(jnp.ndim, given)):
            raise ValueError("each parameter of a differential equation must be one number")
        dtype = jnp.result_type(x, *given, float)
        states = integrate(self.system, jnp.asarray(x, dtype), jnp.array(given, dtype))
        values = {**values, **dict(zip(self.rates, states, strict=True))}
        # These sums are never computed. They show the search the unit of each parameter.
        for name, rate in self.rates.items():
            _ = values[name] + x * rate({**values, "x": x}) + self.initial[name](values)
        return values

    def _named(self, t: Array, y: Array, p: Array) -> dict[str, Array]:
        return dict(zip([*self.rates, "x", *self.parameters], [*y, t, *p], strict=False))

    def _rates(self, t: Array, y: Array, p: Array) -> Array:
        values = self._named(t, y, p)
        return jnp.array([rate(values) for rate in self.rates.values()], y.dtype)

    def _landmarks(self, t: Array, y: Array, p: Array) -> list[tuple[Any, Landmark]]:
        values = self._named(t, y, p)
        return [(evaluate(values), kind) for evaluate, kind in self.landmarks]

    def _initial(self, p: Array) -> Array:
        values = dict(zip(self.parameters, p, strict=False))
        return jnp.array([self.initial[name](values) for name in self.rates], p.dtype)
