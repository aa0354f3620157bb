"""Both modes of differentiation, for a function that JAX differentiates in only one.

A `while_loop` has no reverse mode, and a `custom_vjp` has no forward mode. A rule that multiplies
the tangents by an explicit Jacobian has both, whichever mode found that Jacobian.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit.backend.tracing.jaxprs import equations

# Takes arrays, and returns a list of them.
Flat = Callable[..., list[Array]]


class Modes:
    """The derivatives that JAX can take of `function` by the `moving` ones of its arguments."""

    def __init__(self, function: Flat, arguments: Sequence[Any], moving: Sequence[int]) -> None:
        self.function, self.moving = function, tuple(moving)
        self.arguments = [
            jax.ShapeDtypeStruct(a.shape, a.dtype) for a in map(jax.typeof, arguments)
        ]

    @functools.cached_property
    def forward(self) -> Any:
        """The jaxpr of the derivative in forward mode, or None if there is none."""
        return self._jaxpr(lambda function, values: jax.jvp(function, values, values))

    @functools.cached_property
    def reverse(self) -> Any:
        """The same in reverse mode."""

        def pulled_back(function: Flat, values: Any) -> Any:
            outputs, pull_back = jax.vjp(function, *values)
            return pull_back(outputs)

        return self._jaxpr(pulled_back)

    @functools.cached_property
    def transposes(self) -> bool:
        """Whether forward mode can be had from reverse mode, for the cost of one pass."""
        return self._jaxpr(lambda f, values: _transposed(f, values, values)) is not None

    @property
    def forward_is_costly(self) -> bool:
        """Whether forward mode takes a reverse pass for each element of the output."""
        return self.forward is None and not self.transposes

    def completed(self, only_forward: bool) -> Flat | None:
        """The function with the mode that it lacks, or None if it serves as it is.

        `only_forward` asks for a solver's first derivatives. Second ones may then be zero.
        """
        if self.forward is not None and (only_forward or self.reverse is not None):
            return None
        return _with_rule(self.function, self._first_order if only_forward else self._any_order)

    def _any_order(self, values: Any, moving: list[int], tangents: list[Array]) -> list[Array]:
        # Fewer arguments may move than was feared, and those may have both modes.
        modes = self if tuple(moving) == self.moving else Modes(self.function, values, moving)
        if modes.forward is not None and modes.reverse is not None:
            return jax.jvp(*_of_moving(self.function, values, moving), tuple(tangents))[1]
        differentiate = jax.jacrev if modes.forward is None else jax.jacfwd

        def jacobian(*values: Array) -> list[Array]:
            function, point = _of_moving(self.function, values, moving)
            return jax.tree.leaves(differentiate(function, range(len(point)))(*point))

        # The Jacobian lacks a mode in its turn, which matters only to the next derivative.
        blocks = _with_rule(jacobian, Modes(jacobian, values, ())._any_order)(*values)
        rows = [blocks[i : i + len(moving)] for i in range(0, len(blocks), len(moving))]
        return _products(rows, tangents)

    def _first_order(self, values: Any, moving: list[int], tangents: list[Array]) -> list[Array]:
        values = lax.stop_gradient(values)
        function, point = _of_moving(self.function, values, moving)
        if self.transposes:
            return _transposed(function, point, tangents)
        return _products(jax.jacrev(function, range(len(point)))(*point), tangents)

    def _jaxpr(self, derivative: Callable[[Flat, Any], Any]) -> Any:
        def call(*values: Array) -> Any:
            return derivative(*_of_moving(self.function, values, self.moving))

        try:
            traced: Any = jax.jit(call).trace(*self.arguments)
            # A high-level primitive holds Python functions, which lowering writes out.
            jaxpr = (traced.lojax if traced.jaxpr.is_high else traced).jaxpr
        except Exception:  # JAX and the libraries on it each refuse in their own way
            return None
        # A `custom_vjp` in forward mode leaves this primitive, which raises only when it runs.
        refuses = any(e.primitive.name == "custom_lin" for e in equations(jaxpr.eqns))
        return None if refuses else jaxpr


def _of_moving(function: Flat, values: Sequence[Any], moving: Sequence[int]) -> tuple[Flat, Any]:
    """The floating outputs as a function of the moving arguments, and those arguments."""

    def restricted(*moved: Array) -> list[Array]:
        given = dict(zip(moving, moved, strict=True))
        outputs = function(*[given.get(i, value) for i, value in enumerate(values)])
        return [output for output in outputs if is_inexact(output)]

    return restricted, tuple(values[i] for i in moving)


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)


def _with_rule(function: Flat, slopes: Callable[..., list[Array]]) -> Flat:
    """`slopes(values, moving, tangents)` gives the tangents of the floating outputs."""
    wrapped = jax.custom_jvp(function)

    def rule(values: Any, tangents: Any) -> Any:
        zero = [isinstance(tangent, SymbolicZero) for tangent in tangents]
        moving = [i for i, value in enumerate(values) if is_inexact(value) and not zero[i]]
        outputs, found = (
            wrapped(*values),
            iter(slopes(values, moving, [tangents[i] for i in moving])),
        )
        return outputs, [
            next(found) if is_inexact(a) else SymbolicZero(jax.typeof(a).to_tangent_aval())
            for a in outputs
        ]

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _products(jacobian: Any, tangents: list[Array]) -> list[Array]:
    def product(block: Array, tangent: Array) -> Array:
        return jnp.tensordot(block, tangent, tangent.ndim, precision="highest")

    return [
        functools.reduce(jnp.add, map(product, row, tangents, strict=False)) for row in jacobian
    ]


def _transposed(function: Flat, values: Any, tangents: Any) -> list[Array]:
    """J·tangents, as the transpose of the linear map Jᵀ that reverse mode gives."""
    outputs, pull_back = jax.vjp(function, *values)
    return jax.linear_transpose(pull_back, outputs)(tuple(tangents))[0]
