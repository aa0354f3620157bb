"""The exact path of min ½‖y − Xw‖² + μΣpenaltyⱼ|wⱼ|, as μ falls from infinity.

Between the values of μ at which a column enters or leaves, everything is linear in μ.
The active columns are held as an orthonormal basis with its recipes, never as a Gram
matrix, so the path survives condition numbers up to the reciprocal of the precision.
Each active column has a slot: one row of `basis`, and one row and column of `recipes`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.arrays import only_when
from jaxfit.linalg import in_turn, matmul, rank_tolerance


class Path(NamedTuple):
    coef: Array  # one row for each level
    reached: Array  # which of them the path got to
    # At the last level, the residual is unfitted + μ·shrinkage. The two are orthogonal.
    unfitted: Array
    shrinkage: Array


class _Active(NamedTuple):
    basis: Array  # (slots, n)
    recipes: Array  # (slots, slots): basis = recipes·columns[members]
    members: Array  # (slots,); p in an empty slot
    subgradient: Array  # the penalty times the sign of the coefficient; zero in an empty slot
    barred: Array  # (p,): active, or found to depend on the active columns
    ill_conditioned: Array  # so much that `_Segment` must be recomputed, not updated


class _Segment(NamedTuple):
    level: Array  # μ at its upper end
    coef: Array  # there, by slot
    velocity: Array  # −d coef/dμ
    unfitted: Array
    shrinkage: Array
    offset: Array  # the correlations of the columns with the residual are offset + μ·slope
    slope: Array


class _Record(NamedTuple):
    coef: Array  # (levels, slots)
    members: Array
    filled: Array


class _State(NamedTuple):
    active: _Active
    segment: _Segment
    record: _Record
    entering: Array  # a column, or −1
    leaving: Array  # a slot, or −1
    steps: Array


def follow(columns: Array, y: Array, penalty: Array, levels: Array, root: bool = False) -> Path:
    """The solutions at the descending `levels` of μ.

    Args:
        columns: Shape (p, n), each of length one or zero.
        y: Of length one or zero.
        root: Stop where μ = level·‖residual‖ instead, which is the square-root lasso.
    """
    size, height = columns.shape
    slots, dtype = min(size, height) + 1, y.dtype
    eps = jnp.finfo(dtype).eps
    noise = 16 * eps
    most_steps = 1000 + 40 * slots + 4 * size

    def plan(state: _State, ready: Array | bool) -> _State:
        """Find the next event, record the levels before it, and move there."""
        active, segment = state.active, state.segment
        level, sign = segment.level, jnp.sign(active.subgradient)

        def snapped(at: Array) -> Array:
            return jnp.where(at >= level * (1 - 64 * eps), level, at)

        unfitted = jnp.linalg.norm(segment.unfitted)
        floor = jnp.where(active.ill_conditioned, 4 * eps * unfitted, noise)
        wanted = ~active.barred & (jnp.abs(segment.offset) > floor) & (unfitted > noise)
        room = jnp.maximum(penalty - jnp.sign(segment.offset) * segment.slope, 0)
        enter_at = snapped(jnp.where(wanted, jnp.abs(segment.offset) / room, 0))
        crosses = sign * (segment.coef + level * segment.velocity) < -noise
        distance = sign * segment.coef / jnp.maximum(-sign * segment.velocity, 0)
        leave_at = snapped(jnp.where(crosses, jnp.where(distance > 0, level - distance, level), 0))
        # Taking the least index among simultaneous events cannot cycle (Murty's rule).
        event = jnp.maximum(enter_at.max(), leave_at.max())
        entering = jnp.where(enter_at == event, jnp.arange(size), size).min()
        leavers = jnp.where(leave_at == event, active.members, size)
        leaves = leavers.min() < entering

        def goal(record: _Record) -> Array:
            at = levels[jnp.minimum(record.filled, len(levels) - 1)]
            if root:
                rest = 1 - jnp.sum((at * segment.shrinkage) ** 2)
                balance = at * unfitted * (unfitted > noise) * lax.rsqrt(rest)
                at = jnp.where(rest > 0, balance, level)
            return jnp.minimum(at, level)

        def due(record: _Record) -> Array:
            # An ill-conditioned path stops at each level, so that the answer there is refined.
            reach = jnp.where(active.ill_conditioned, level, event)
            return ready & (record.filled < len(levels)) & (goal(record) >= reach)

        def write(record: _Record) -> _Record:
            coef = segment.coef + (level - goal(record)) * segment.velocity
            coef = jnp.where(sign * coef > 16 * noise * abs(segment.coef).max(initial=1), coef, 0)
            return _Record(
                lax.dynamic_update_index_in_dim(record.coef, coef, record.filled, 0),
                lax.dynamic_update_index_in_dim(record.members, active.members, record.filled, 0),
                record.filled + 1,
            )

        record = lax.while_loop(due, write, state.record)
        stop = jnp.where(ready & (record.filled < len(levels)), goal(record), level)
        ready &= event > stop
        event = jnp.where(ready, event, stop)
        return _State(
            active,
            segment._replace(level=event, coef=segment.coef + (level - event) * segment.velocity),
            record,
            jnp.where(ready & ~leaves, entering, -1),
            jnp.where(ready & leaves, jnp.argmin(leavers), -1),
            state.steps + 1,
        )

    def enter(state: _State) -> _State:
        """Extend the basis by Gram–Schmidt, twice over, and update the segment by its new row."""
        (basis, recipes, members, subgradient, barred, ill_conditioned), segment = state[:2]
        j, slot = state.entering, jnp.argmax(members)
        sign, here = jnp.sign(segment.offset[j]), jnp.arange(slots) == slot
        first = matmul(basis, columns[j])
        rest = columns[j] - matmul(first, basis)
        second = matmul(basis, rest)
        rest -= matmul(second, basis)
        length = jnp.linalg.norm(rest)
        fit = jnp.sum(rest * segment.unfitted)
        useful = (length > rank_tolerance(dtype)) & (sign * fit > noise / 4 * length)
        scale = jnp.where(useful, 1 / length, 0)
        row, recipe = rest * scale, (here - matmul(first + second, recipes)) * scale
        subgradient = jnp.where(here & useful, sign * penalty[j], subgradient)
        fit, rotated, overlap = fit * scale, jnp.sum(recipe * subgradient), matmul(columns, row)
        active = _Active(
            lax.dynamic_update_index_in_dim(basis, row, slot, 0),
            lax.dynamic_update_index_in_dim(recipes, recipe, slot, 0),
            jnp.where(here & useful, j, members),
            subgradient,
            barred | (jnp.arange(size) == j),
            ill_conditioned | _is_ill_conditioned(recipe),
        )
        segment = _Segment(
            segment.level,
            segment.coef + (fit - segment.level * rotated) * recipe,
            segment.velocity + rotated * recipe,
            segment.unfitted - fit * row,
            segment.shrinkage + rotated * row,
            segment.offset - fit * overlap,
            segment.slope + rotated * overlap,
        )
        return plan(state._replace(active=active, segment=segment), ~active.ill_conditioned)

    def going(state: _State) -> Array:
        return (state.record.filled < len(levels)) & (state.steps < most_steps)

    def stretch(state: _State) -> _State:
        """Drop a column if one is due, recompute the segment, and add columns while possible."""
        active = _without(state.active, state.leaving)
        segment = _recomputed(columns, y, active, state.segment)
        state = plan(state._replace(active=active, segment=segment), True)
        return lax.while_loop(lambda state: going(state) & (state.entering >= 0), enter, state)

    def zeros(*shape: int) -> Array:
        return jnp.zeros(shape, dtype)

    empty, none = jnp.full(slots, size), jnp.array(-1)
    top = 2 * jnp.max(jnp.abs(matmul(columns, y)) / penalty)
    nothing = jnp.zeros(size, bool), jnp.array(False)
    start = _State(
        _Active(zeros(slots, height), zeros(slots, slots), empty, zeros(slots), *nothing),
        _Segment(top, zeros(slots), zeros(slots), y, y, zeros(size), zeros(size)),
        _Record(zeros(len(levels), slots), jnp.tile(empty, (len(levels), 1)), jnp.array(0)),
        none,
        none,
        jnp.where(jnp.isfinite(top + levels.sum()), 0, most_steps),
    )
    _, segment, record, *_ = lax.while_loop(going, stretch, start)
    rows = jnp.arange(len(levels))
    coef = zeros(len(levels), size).at[rows[:, None], record.members].set(record.coef, mode="drop")
    unfitted = segment.unfitted * (jnp.linalg.norm(segment.unfitted) > noise)
    return Path(coef, rows < record.filled, unfitted, segment.shrinkage)


def _is_ill_conditioned(recipes: Array) -> Array:
    return jnp.abs(recipes).max() > jnp.finfo(recipes.dtype).eps ** -0.15


def _without(active: _Active, slot: Array) -> _Active:
    """Reflect the basis so that only one row needs the column in `slot`, and clear that row."""
    gone, size = jnp.arange(len(active.subgradient)) == slot, len(active.barred)
    needs = active.recipes[:, slot] * (slot >= 0)
    mirror = needs + gone * jnp.copysign(jnp.linalg.norm(needs), needs[slot])
    weight = jnp.where(slot >= 0, 2 / jnp.sum(mirror**2), 0)

    def reflected(rows: Array) -> Array:
        return jnp.where(gone[:, None], 0, rows - jnp.outer(weight * mirror, matmul(mirror, rows)))

    recipes = jnp.where(gone, 0, reflected(active.recipes))
    members = jnp.where(gone, size, active.members)
    barred = (active.barred & (slot < 0)).at[members].set(True, mode="drop")
    subgradient = jnp.where(gone, 0, active.subgradient)
    return _Active(
        reflected(active.basis), recipes, members, subgradient, barred, _is_ill_conditioned(recipes)
    )


def _recomputed(columns: Array, y: Array, active: _Active, segment: _Segment) -> _Segment:
    """The segment from the data, with each solve refined."""
    basis, recipes, members, subgradient = active[:4]
    chosen = columns.at[members].get(mode="clip")  # `recipes` ignores the empty slots
    rotated = matmul(recipes, subgradient)  # the subgradient in the coordinates of the basis
    rotated += matmul(recipes, subgradient - matmul(chosen, matmul(rotated, basis)))
    shrinkage = matmul(rotated, basis)

    def misfit(coef: Array) -> Array:
        return matmul(basis, y - matmul(coef, chosen)) - segment.level * rotated

    def solved(rows: Array, coef: Array) -> Array:
        square = matmul(rows, chosen.T) * (subgradient != 0) + jnp.diag(subgradient == 0)
        return coef + in_turn(jnp.linalg.solve, square, misfit(coef))

    coef = jnp.where(subgradient != 0, segment.coef, 0)
    for _ in range(2):
        coef += matmul(misfit(coef), recipes)
    # Huge recipes magnify the rounding of the misfit.
    huge = jnp.abs(recipes).max() > jnp.finfo(y.dtype).eps ** -0.4
    coef = only_when(huge, solved, coef, basis, coef)
    unfitted = y - matmul(matmul(basis, y), basis)
    unfitted -= matmul(matmul(basis, unfitted), basis)
    correlations = matmul(columns, unfitted), matmul(columns, shrinkage)
    return _Segment(
        segment.level, coef, matmul(rotated, recipes), unfitted, shrinkage, *correlations
    )
