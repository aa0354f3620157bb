"""One sample at a time: recursive least squares, and least mean squares.

The recursion rotates each sample into the triangle of a QR factorisation. Forgetting
shrinks that triangle, where the textbook's inverse covariance would grow and overflow.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import Values, as_array, pytree_class, select, static
from jaxfit.backend.compile import blocking_jit
from jaxfit.drivers.failures import maskable, rarely
from jaxfit.linalg import matmul, norm, rank_tolerance
from jaxfit.linear.data import Data, Regression, blank, is_penalty, regress, succeeded
from jaxfit.linear.factor import Factors, factorise, least_squares, lengths
from jaxfit.linear.lapack import solve_upper
from jaxfit.solvers.optax import optax_init, optax_update
from jaxfit.status import Status

_ESTIMATES_AT_ONCE = 64
Entries = tuple[Array, Array]  # values, and the largest term that went into each


@pytree_class
class Stream:
    """The state of recursive least squares. One bad sample spoils it for good.

    Attributes:
        rows: The triangle [R Qᵀy], each row shifted left to put its pivot first.
        terms: The largest term that went into each entry, which sets its rounding error.
        lull: The product of the forgetting factors since the last row that was not zero.
    """

    rows: Array
    terms: Array
    lull: Array
    valid: Array
    several_outputs: bool = static(False)

    @property
    def coef(self) -> Array:
        """What `lstsq` gives on the samples so far, with their faded weights."""
        return _read(self)[0]

    @property
    def status(self) -> Array:
        return _read(self)[1]

    @property
    def success(self) -> Array:
        return self.status == Status.CONVERGED


def recursive_init(
    size: int, *, outputs: int | None = None, lam: Values = 0.0, dtype: Any = float
) -> Stream:
    """The state before any sample, for `size` weights and a ridge penalty `lam` that fades too.

    Examples:
        >>> state = jf.linear.recursive_init(1)
        >>> for y in 1.0, 3.0:
        ...     state = jf.linear.recursive_update(state, [1.0], y)
        >>> np.round(state.coef, 9).tolist()
        [2.0]
    """
    if size < 1 or (outputs is not None and outputs < 1):
        raise ValueError(f"size and outputs must be positive, not {size} and {outputs}")
    lam = jnp.asarray(as_array(lam, "lam", 0), dtype)
    rows = jnp.zeros((size, size + (outputs or 1)), dtype).at[:, 0].set(jnp.sqrt(lam))
    lull, several = jnp.ones((), dtype), outputs is not None
    return Stream(rows=rows, terms=rows, lull=lull, valid=is_penalty(lam), several_outputs=several)


def recursive_update(
    state: Stream, a: Values, y: Values, forgetting: Values = 1.0, *, weight: Values = 1.0
) -> Stream:
    """Fade the past by `forgetting` and add the sample y ≈ a·coef, in O(p²). See `recursive_init`.

    Args:
        a: Shape (p,).
        y: A scalar, or shape (outputs,).
    """
    a, y, (size, width) = as_array(a, "a"), as_array(y, "y"), state.rows.shape
    shapes = (size,), (width - size,) if state.several_outputs else ()
    if (a.shape, y.shape) != shapes:
        raise ValueError(f"a and y must have shapes {shapes}, not {(a.shape, y.shape)}")
    numbers = as_array(forgetting, "forgetting", 0), as_array(weight, "weight", 0)
    return _update(state, a, y, *numbers)


@blocking_jit()
@functools.partial(maskable, failed=lambda state: ~state.valid)
def _update(state: Stream, a: Array, y: Array, forgetting: Array, weight: Array) -> Stream:
    dtype = state.rows.dtype
    a, y, forgetting, weight = (value.astype(dtype) for value in (a, y, forgetting, weight))
    sample = jnp.where(weight == 0, 0, jnp.append(a, y)) * jnp.sqrt(weight)
    lull = jnp.where(jnp.any(sample[: len(a)] != 0), 1, state.lull * forgetting)
    fade = _fade(forgetting, lull)
    valid = state.valid & jnp.isfinite(sample).all() & (forgetting > 0) & (forgetting <= 1)
    first, triangle = (sample, jnp.abs(sample)), (state.rows, state.terms)
    rows, terms = lax.scan(lambda new, old: _rotate(old, new, fade)[::-1], first, triangle)[1]
    return dataclasses.replace(state, rows=rows, terms=terms, lull=lull, valid=valid)


def _fade(forgetting: Array, lull: Array) -> Array:
    """The factor for the triangle. In a long run of zero rows, all of it stops fading at once.

    Were each row to stop on its own, the old samples would not keep their relative weights.
    """
    return jnp.where(lull > jnp.finfo(lull.dtype).tiny ** 0.5, jnp.sqrt(forgetting), 1)


def _rotate(old: Entries, new: Entries, fade: Array) -> tuple[Entries, Entries]:
    """Givens's rotation of a sample's first entry into a row: the new row, and what is left."""
    (row, row_terms), (sample, terms), tiny = old, new, jnp.finfo(fade.dtype).tiny
    # A row stops fading short of underflow, by when any new sample outweighs it entirely.
    fade = jnp.where(row_terms[..., :1] > tiny**0.75, fade, 1)
    pivot, entry = fade * row[..., :1], sample[..., :1]
    # An entry that is only rounding, or underflow, would overwrite a faded or empty row.
    noise = rank_tolerance(row.dtype) * terms[..., :1] + jnp.where(pivot == 0, tiny**0.85, 0)
    entry -= lax.stop_gradient(jnp.where(jnp.abs(entry) < noise, entry, 0))
    unit = lax.stop_gradient(jnp.maximum(pivot, jnp.abs(entry)))
    empty = unit == 0
    pivot, entry = select(empty, (1, entry), (pivot / (unit + empty), entry / (unit + empty)))
    scale = lax.rsqrt(pivot**2 + entry**2)
    cosine, sine = pivot * scale, entry * scale
    row, left = cosine * fade * row + sine * sample, cosine * sample - sine * fade * row
    kept = jnp.maximum(jnp.maximum(cosine * fade * row_terms, jnp.abs(sine) * terms), jnp.abs(row))
    passed = jnp.maximum(cosine * terms, jnp.abs(sine) * fade * row_terms)

    def shifted(a: Array) -> Array:
        return jnp.concatenate([a[..., 1:], jnp.zeros_like(unit)], -1)

    return (row, lax.stop_gradient(kept)), (shifted(left), shifted(lax.stop_gradient(passed)))


@blocking_jit()
@functools.partial(maskable, failed=lambda found: jnp.isnan(found[0]).all())
def _read(state: Stream) -> tuple[Array, Array]:
    *batch, size, width = state.rows.shape
    coef = _estimates(state.rows.reshape(-1, size, width), state.terms[..., 0].reshape(-1, size))
    coef = coef.reshape(*batch, size, -1)
    status = succeeded(jnp.isfinite(coef).all((-1, -2)), Status.NOT_FINITE)
    status = jnp.where(state.valid, status, Status.BAD_DATA)
    coef = blank(coef, status)
    return coef if state.several_outputs else coef[..., 0], status


def _estimates(rows: Array, terms: Array) -> Array:
    """Coefficients, shape (states, p, outputs): by back substitution at full rank."""
    size = rows.shape[1]
    # Reading rows one entry shorter than they were written undoes their shift.
    flat = jnp.pad(rows, ((0, 0), (0, 0), (0, 1))).reshape(len(rows), -1)
    triangles, targets = jnp.split(flat[:, :-size].reshape(rows.shape), [size], -1)
    pivots = rows[..., 0]
    # Forgetting can make a sound pivot tiny, so compare it with the terms that made it.
    clear = pivots > jnp.finfo(rows.dtype).eps ** 0.33 * terms
    clear |= pivots > 100 * rank_tolerance(rows.dtype) * jnp.abs(triangles).max(1)

    def reveal(problem: tuple[Array, Array, Array]) -> Array:
        """The rank is that of the clear pivots, unless one is doubtful."""
        triangle, targets, kept = problem
        norms, identity = lengths(triangle), jnp.eye(size, dtype=rows.dtype)
        r = jnp.where(kept & kept[:, None], triangle / norms, identity)
        own = Factors(norms, jnp.arange(size), kept, identity * kept, r)
        sure = jnp.all(kept | (jnp.diag(triangle) == 0))
        factors = select(sure, own, factorise(triangle))
        return jax.vmap(lambda y: least_squares(triangle, y, factors=factors).coef, 1, 1)(targets)

    def each(triangles: Array, targets: Array) -> Array:
        return lax.map(reveal, (triangles, targets, clear))

    return rarely(~clear.all(), each, jax.vmap(solve_upper), triangles, targets)


@pytree_class
class Sequential(Regression):
    """The estimate after the last sample.

    Attributes:
        history: The estimate after each sample, one row each, if asked for.
    """

    history: Array | None = None


def recursive(
    A: Values,
    y: Values,
    forgetting: Values = 1.0,
    *,
    weights: Values | None = None,
    intercept: bool = False,
    lam: Values = 0.0,
    history: bool = False,
) -> Sequential:
    """Recursive least squares over the rows of A: minimise Σᵢ forgetting^(n − i)·wᵢ(yᵢ − Aᵢ·coef)².

    It equals the batch answer at every step, with no start-up bias unless `lam` adds the
    penalty forgettingⁿ·λ‖coef‖². Shapes are those of `lstsq`. An `intercept` is a last column
    of ones that escapes the penalty, and is left out of `history`. Unlike that of `lstsq`, it
    counts in the norm that decides among equally good solutions.

    Examples:
        >>> fit = jf.linear.recursive(np.ones((3, 1)), [1.0, 3.0, 8.0], history=True)
        >>> np.round(fit.history[:, 0], 9).tolist()
        [1.0, 2.0, 4.0]
    """
    numbers = as_array(forgetting, "forgetting", 0), as_array(lam, "lam", 0)
    # A stream cannot be centred, because its means are not known until it ends.
    settings: Any = {"constant": bool(intercept), "history": bool(history)}
    return regress(_recursive, A, y, *numbers, weights=weights, every_row=True, **settings)


def _recursive(
    data: Data, forgetting: Array, lam: Array, constant: bool, history: bool
) -> Sequential:
    """A pipeline: while row 0 takes sample t, row k takes sample t − k, all in one operation."""
    design = data._replace(intercept=constant).with_constant()
    samples, (count, size) = (
        jnp.column_stack([design, data.y]) * data.sqrt_weights[:, None],
        design.shape,
    )
    start, depth = recursive_init(size, lam=lam, dtype=lam.dtype), jnp.arange(size)
    prior, index = start.rows.at[size - constant :].set(0), jnp.arange(count)
    zero_rows = index - lax.cummax(jnp.where(jnp.any(samples[:, :-1] != 0, 1), index, -1))
    fades = _fade(forgetting, forgetting ** zero_rows.astype(lam.dtype))
    fades = jnp.pad(fades, size - 1, constant_values=1)

    def tick(carry: Any, sample: Array) -> Any:
        rows, (passing, terms), time = carry
        fade = lax.dynamic_slice_in_dim(fades, time, size)[::-1]
        new = jnp.vstack([sample, passing[:-1]]), jnp.vstack([jnp.abs(sample), terms[:-1]])
        rows, left = _rotate(rows, new, fade[:, None])
        return (rows, left, time + 1), (rows[0], rows[1][:, 0]) if history else None

    first = (prior, prior), (jnp.zeros_like(prior),) * 2, jnp.array(0)
    ((rows, terms), *_), seen = lax.scan(tick, first, jnp.pad(samples, ((0, size - 1), (0, 0))))
    valid = start.valid & (forgetting > 0) & (forgetting <= 1)
    if seen is None:
        coef = _estimates(rows[None], terms[None, :, 0])[0, :, 0]
        return data.finish(Sequential, coef, valid=valid)
    times = jnp.arange(count + -count % _ESTIMATES_AT_ONCE).reshape(-1, _ESTIMATES_AT_ONCE, 1)
    times = jnp.minimum(times, count - 1)
    coef = lax.map(lambda t: _estimates(*(part[t + depth, depth] for part in seen)), times)
    coef = coef.reshape(-1, size)[:count]
    return data.finish(Sequential, coef[-1], valid=valid, history=coef[:, : size - constant])


def lms(
    A: Values,
    y: Values,
    rate: Values | None = None,
    *,
    epochs: int = 1,
    optimiser: Any = None,
    weights: Values | None = None,
    history: bool = False,
) -> Sequential:
    """Least mean squares: from zero, coef += rate·wᵢ(yᵢ − Aᵢ·coef)Aᵢ for each row in turn.

    Success means that it ran and did not diverge, not that it reached the batch answer.

    Args:
        rate: By default 0.2/max wᵢ‖Aᵢ‖², which is always stable.
        epochs: Passes over the rows.
        optimiser: An optax optimiser to use in place of `optax.sgd(rate)`. One with a line
            search is refused.

    Examples:
        >>> round(float(jf.linear.lms([[1.0], [2.0]], [3.0, 6.0], epochs=100).coef[0]), 6)
        3.0
    """
    if rate is not None and optimiser is not None:
        raise ValueError("give rate or optimiser, not both")
    if epochs < 1:
        raise ValueError(f"epochs must be at least 1, not {epochs}")
    rate = None if rate is None else as_array(rate, "rate", 0)
    settings = {"epochs": epochs, "optimiser": optimiser, "history": history}
    return regress(_lms, A, y, rate, weights=weights, every_row=True, **settings)


def _lms(data: Data, rate: Array | None, epochs: int, optimiser: Any, history: bool) -> Sequential:
    import optax

    design, target = data.squares()
    if rate is None:
        longest = norm(design, 1).max()
        rate = 0.2 / jnp.where(longest > 0, longest, 1) ** 2
    optimiser = optax.sgd(rate) if optimiser is None else optimiser

    def no_search(coef: Array) -> Array:
        raise ValueError(
            "lms sees one sample at a time, which misleads an optimiser with a line search, "
            "such as optax.lbfgs: use lstsq, or give the optimiser to minimize"
        )

    def learn(carry: tuple[Array, Any], i: Array) -> tuple[tuple[Array, Any], Array | None]:
        coef, state = carry
        error = matmul(design[i], coef) - target[i]
        change, state = optax_update(
            optimiser, state, no_search, coef, error**2 / 2, error * design[i]
        )
        return (coef + change, state), coef + change if history else None

    zero = jnp.zeros_like(design[0])
    order = jnp.tile(jnp.arange(len(design)), epochs)
    (coef, _), seen = lax.scan(learn, (zero, optax_init(optimiser, zero)), order)
    stable = norm(matmul(design, coef) - target) <= 3 * norm(target)
    fields = {} if seen is None else {"history": seen}
    return data.finish(Sequential, coef, succeeded(stable, Status.DIVERGED), rate > 0, **fields)
