"""A least-squares problem over a flat vector, as the solvers see it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import only_when, pytree_class
from jaxfit.backend.tracing.sharing import without_repeats
from jaxfit.backend.tracing.smooth import is_smooth
from jaxfit.linalg import Gram, Linearisation, Triangle, matmul, norm
from jaxfit.solvers.pins import row_sizes

# Beyond this, tracing one derivative for each parameter costs more than it saves.
_MOST_SEPARATE_PARAMETERS = 32


class Reweighted(NamedTuple):
    """A loss near one point, as least squares on the rows `sqrt_weight`·J and `residual`."""

    sqrt_weight: Array
    residual: Array
    cost: Array  # twice the loss, which takes the place of ‖r‖²


@dataclass(frozen=True, kw_only=True)
class ProblemDefaults:
    """The optional parts of a `LeastSquaresProblem`. A subclass adds `count` and `linearise`."""

    bounds: tuple[Array, Array] | None = None
    magnitude: Array | float = 0.0
    linear: Array | None = None
    poles: Array | None = None
    noise: Array | None = None
    precision: Array | None = None

    def blank_operator(self, x: Array) -> Any:
        return None

    def weighable_rows(self, x: Array) -> int:
        return 0

    def evaluated_at(self, x: Array, factors: Array | None) -> tuple[Self, Array | None]:
        return self, None

    def is_smooth(self, x: Array) -> bool:
        return False

    def curvature(self, x: Array, velocity: Array, norms: Array) -> Array:
        return jnp.zeros_like(x)


@pytree_class
class Linearised(ProblemDefaults):
    """A problem whose one evaluation in this step has been made already.

    A solver's `init` evaluates nothing, so it needs no `linearisation`.
    """

    count: Array | int
    linearisation: Linearisation | None = None

    def linearise(self, x: Array, careful: bool) -> Linearisation:
        assert self.linearisation is not None
        return self.linearisation


@dataclass(frozen=True)
class Residuals(ProblemDefaults):
    """The `LeastSquaresProblem` of a function, which JAX differentiates.

    Attributes:
        function: Maps x of shape (p,) to residuals of shape (n,).
        count: How many residuals are real, not padding or masked.
        separate: `function` also takes a list of scalars. Differentiating by one at
            a time then skips every term that does not depend on it.
        finite_difference_fallback: Replace derivatives that are not finite by differences.
        loss: Turns the values of `function` into another loss than their sum of squares.
        known: A point and its `columns`.
    """

    function: Callable[[Any], Array]
    count: Array | int
    _: KW_ONLY
    separate: bool = False
    finite_difference_fallback: bool = True
    loss: Callable[[Array], Reweighted] | None = None
    known: tuple[Array, Array] | None = None

    def weighable_rows(self, x: Array) -> int:
        # Of the losses, only the robust ones take residuals. Those have a typical size.
        takes_residuals = self.loss is None or self.noise is not None
        return jax.eval_shape(self.function, x).size if takes_residuals else 0

    def evaluated_at(self, x: Array, factors: Array | None) -> tuple[Self, Array | None]:
        columns, problem = jnp.asarray(self.columns(x)), self
        if factors is not None:
            columns *= factors
            most = jnp.where(jnp.any(factors < 1), norm(row_sizes(columns, x)), jnp.inf)
            problem = replace(
                self,
                function=lambda x: factors * self.function(x),
                magnitude=jnp.minimum(self.magnitude, most),
            )
        return replace(problem, known=(x, columns)), columns

    def is_smooth(self, x: Array) -> bool:
        return is_smooth(self.function, x)

    def linearise(self, x: Array, careful: bool) -> Linearisation:
        form = Triangle if careful else Gram
        columns, cost = self.weighted(x)
        return form.scale(form.compress(columns), cost)

    def weighted(self, x: Array) -> tuple[Sequence[Array] | Array, Array | None]:
        """`columns` as the loss reweights them, and its cost."""
        columns = self.columns(x)
        if self.loss is None:
            return columns, None
        sqrt_weight, residual, cost = lax.optimization_barrier(
            self.loss(lax.optimization_barrier(columns[-1]))
        )
        return [*(sqrt_weight * column for column in columns[:-1]), residual], cost

    def columns(self, x: Array) -> Sequence[Array] | Array:
        """The p + 1 columns of [J r] at x."""
        if self.known is not None and x is self.known[0]:
            return self.known[1]
        columns: Sequence[Array] | Array
        if self.separate and x.size <= _MOST_SEPARATE_PARAMETERS:
            values = list(jnp.unstack(x))
            pairs = without_repeats(lambda: [self._partial(values, i) for i in range(x.size)])
            columns = [slope for _, slope in pairs] + [pairs[0][0]]
        else:
            columns = self._stacked(x)
        if self.finite_difference_fallback:
            return self._with_differences(x, jnp.asarray(columns))
        return columns

    def curvature(self, x: Array, velocity: Array, norms: Array) -> Array:
        def slope(x: Array) -> Array:
            return jax.jvp(self.function, (x,), (velocity,))[1]

        second = jax.jvp(slope, (x,), (velocity,))[1] / norms[-1]
        assert self.known is not None
        last, columns = self.known  # which is elsewhere only after a rejected trial
        stacked = only_when(jnp.any(x != last), self._stacked, columns, x)
        if self.loss is not None:
            second *= self.loss(stacked[-1]).sqrt_weight ** 2
        # This only corrects a trial that is then evaluated, so a 0·∞ entry can be left out.
        pair = stacked / norms[:, None], second
        return matmul(*(jnp.where(jnp.isfinite(a), a, 0) for a in pair))[:-1]

    def _stacked(self, x: Array) -> Array:
        """[J r]ᵀ, stored so that no kernel that reads it computes it again."""
        along = jax.vmap(lambda v: jax.jvp(self.function, (x,), (v,)), out_axes=(None, 0))
        residual, slopes = along(jnp.eye(x.size, dtype=x.dtype))
        return lax.optimization_barrier(jnp.vstack([slopes, residual]))

    def _partial(self, values: list[Array], i: int) -> tuple[Array, Array]:
        def along(value: Array) -> Array:
            return self.function([*values[:i], value, *values[i + 1 :]])

        return jax.jvp(along, (values[i],), (jnp.ones_like(values[i]),))

    def _with_differences(self, x: Array, columns: Array) -> Array:
        """Difference the entries where the chain rule met 0·∞. A steep slope stays steep."""
        residual = columns[-1]

        def differenced(x: Array) -> Array:
            size = jnp.where(x == 0, 1, jnp.abs(x)) * jnp.finfo(x.dtype).eps ** (1 / 3)
            points = x + jnp.stack([jnp.diag(size), -jnp.diag(size)])
            if self.bounds is not None:
                points = jnp.clip(points, *self.bounds)
            values = jax.vmap(jax.vmap(self.function))(points)
            moves = jnp.sum(points - x, -1, keepdims=True)
            # One-sided where the other side is outside the function's domain.
            valid = jnp.isfinite(values)
            values, moves = jnp.where(valid, values, residual), jnp.where(valid, moves, 0)
            slopes = jnp.vstack([(values[0] - values[1]) / (moves[0] - moves[1]), residual])
            return jnp.where(jnp.isfinite(columns), columns, slopes)

        needed = jnp.isfinite(residual).all() & ~jnp.isfinite(columns).all()
        return only_when(needed, differenced, columns, x)


@dataclass(frozen=True, kw_only=True)
class Tile(ProblemDefaults):
    """The problems `at(row)` side by side on a last axis, for the fast setting only."""

    count: Array
    at: Callable[[Array], Residuals]
    rows: Array

    @classmethod
    def of(cls, at: Callable[[Array], Residuals], rows: Array) -> Self:
        def fields(row: Array) -> dict[str, Any]:
            problem, names = at(row), ("count", *ProblemDefaults.__dataclass_fields__)
            return {name: getattr(problem, name) for name in names}

        return cls(at=at, rows=rows, **jax.vmap(fields, out_axes=-1)(rows))

    def linearise(self, x: Array, careful: bool) -> Linearisation:
        weighted = jax.vmap(lambda row, x: self.at(row).weighted(x), -1, (-2, -1))
        columns, cost = weighted(self.rows, x)
        return Gram.scale(Gram.compress(columns), cost)
