"""Which outputs of a function can depend on which inputs, read from its jaxpr.

Each element of a value that depends on x has a row in a table, which lists those entries of x.
An operation that only moves elements is run on the numbers of their rows. One that combines
elements gives them a new table.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import core
from scipy import sparse

from jaxfit.backend.compile import jit
from jaxfit.backend.interpreter.translate import CALLS
from jaxfit.backend.tracing.jaxprs import is_literal
from jaxfit.backend.tracing.primitives import ELEMENTWISE, FACTORISATIONS

_MOST_ENTRIES = 30_000_000
_ALL = slice(None)
# The operations that move elements, and which of their operands those come from.
_MOVES = {
    **dict.fromkeys("broadcast_in_dim concatenate pad reshape rev slice split".split(), _ALL),
    **dict.fromkeys("squeeze stack tile transpose unstack".split(), _ALL),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "gather": slice(1),
    "scatter": slice(0, 3, 2),
}
# What `vmap` leaves of these is one independent problem for each index of some axis.
_BATCHED = FACTORISATIONS | {"cond", "custom_linear_solve", "scan", "while", "cumsum", "sort"}


class Sparsity(NamedTuple):
    pattern: sparse.csr_array  # (outputs, inputs)
    proved: bool  # or else it is a guess, which the derivatives must confirm


class _Unknown(Exception):
    """The pattern is dense, or depends on values that are not at hand."""


class _Moving(NamedTuple):
    """A value that depends on x. Row 0 of every table is empty."""

    rows: np.ndarray  # in the shape of the value
    table: sparse.csr_array


def sparsity_of(function: Callable[[Any], Any], x: jax.ShapeDtypeStruct) -> Sparsity | None:
    """The pattern of the Jacobian of a function from a vector to a vector, or None."""
    closed, reader = jax.make_jaxpr(function)(x), _Reader()
    identity = sparse.eye_array(x.size + 1, x.size, k=-1, dtype=bool, format="csr")
    try:
        with core.eval_context():
            (output,) = reader.walk(closed, [_Moving(np.arange(1, x.size + 1), identity)])
        if not isinstance(output, _Moving):
            return None
        return Sparsity(_listed(output), reader.proved)
    except _Unknown:
        return None


class _Reader:
    """A value is `_Moving`, or else a function that gives it, since few constants are needed."""

    proved = True

    def walk(self, jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
            values[var] = functools.partial(_concrete, value)

        def read(atom: Any) -> Any:
            if is_literal(atom):
                return lambda: np.asarray(atom.val, atom.aval.dtype)
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._results(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _results(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive.name, equation.params
        shapes = [var.aval.shape for var in equation.outvars]
        moving = [value for value in operands if isinstance(value, _Moving)]
        if name in CALLS:
            return self.walk(params[CALLS[name]], operands)
        if name in ("optimization_barrier", "device_put"):
            return operands
        if not moving:
            run = functools.cache(lambda: _run(equation, [value() for value in operands]))
            return [lambda i=i: run()[i] for i in range(len(shapes))]
        if name in ELEMENTWISE or name in ("add_any", "clamp"):
            return [_union(moving, shapes[0])]
        if name in _MOVES:
            return _moved(equation, operands, _MOVES[name])
        if name.startswith(("reduce_", "arg")) and "axes" in params:
            return [_reduced(moving[0], params["axes"])]
        if name == "dot_general":
            return [_product(equation, operands)]
        if name in ("scatter-add", "scatter-sub"):
            return [_scattered(equation, *operands)]
        if name not in _BATCHED:
            raise _Unknown
        self.proved = False
        return _by_batch(moving, shapes)


def _concrete(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise _Unknown
    return value


def _constant(value: Any) -> Any:
    if isinstance(value, _Moving):  # an index that depends on x
        raise _Unknown
    return value()


def _run(equation: Any, operands: list[Any], **changes: Any) -> list[np.ndarray]:
    results = jit()(lambda *a: _bind(equation, *a, **changes))(*operands)
    return [*map(np.asarray, results if equation.primitive.multiple_results else [results])]


def _bind(equation: Any, *operands: Any, **changes: Any) -> Any:
    primitive = equation.primitive
    return primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))


def _listed(value: _Moving) -> sparse.csr_array:
    """A row for each element."""
    if np.diff(value.table.indptr)[value.rows].sum() > _MOST_ENTRIES:
        raise _Unknown
    return value.table[value.rows.ravel()]


def _tabled(listed: sparse.csr_array, shape: Sequence[int]) -> _Moving:
    """The inverse of `_listed`."""
    parts = listed.data, listed.indices, np.append(listed.indptr[:1], listed.indptr)
    table = sparse.csr_array(parts, (listed.shape[0] + 1, listed.shape[1]))
    return _Moving(np.arange(1, listed.shape[0] + 1).reshape(shape), table)


def _union(values: list[_Moving], shape: Sequence[int]) -> _Moving:
    first, *others = (value._replace(rows=np.broadcast_to(value.rows, shape)) for value in values)
    others = [v for v in others if v.table is not first.table or np.any(v.rows != first.rows)]
    return _tabled(sum(map(_listed, others), _listed(first)), shape) if others else first


def _moved(equation: Any, operands: list[Any], sources: slice) -> list[_Moving]:
    tables: list[Any] = []
    arguments, places = [], range(len(operands))[sources]
    for place, (value, atom) in enumerate(zip(operands, equation.invars, strict=True)):
        if place not in places:
            arguments.append(_constant(value))
        elif isinstance(value, _Moving):
            arguments.append((value.rows + sum(t.shape[0] for t in tables)).astype(np.int32))
            tables.append(value.table)
        else:
            arguments.append(np.zeros(atom.aval.shape, np.int32))
    table = sparse.vstack(tables, "csr") if tables[1:] else tables[0]
    changes = {"fill_value": 0} if "fill_value" in equation.params else {}
    return [_Moving(rows, table) for rows in _run(equation, arguments, **changes)]


def _gathered(value: _Moving, targets: np.ndarray, shape: Sequence[int]) -> _Moving:
    """Each element joins the result's at its flat index in `targets`, or none if that is −1."""
    kept = targets >= 0
    joins = np.ones(kept.sum(), bool), (targets[kept], value.rows[kept])
    if np.diff(value.table.indptr)[value.rows].sum() > 4 * _MOST_ENTRIES:
        raise _Unknown
    matrix = sparse.csr_array(joins, (math.prod(shape), value.table.shape[0]))
    return _tabled(matrix @ value.table, shape)


def _reduced(value: _Moving, axes: Sequence[int]) -> _Moving:
    shape = [size for axis, size in enumerate(value.rows.shape) if axis not in axes]
    targets = np.expand_dims(np.arange(math.prod(shape)).reshape(shape), tuple(axes))
    return _gathered(value, np.broadcast_to(targets, value.rows.shape), shape)


def _product(equation: Any, operands: list[Any]) -> _Moving:
    """The result's axes are those of the batch, and then each operand's that are left."""
    (summed, batch), shape = equation.params["dimension_numbers"], equation.outvars[0].aval.shape
    parts = []
    for side, value in enumerate(operands):
        if not isinstance(value, _Moving):
            continue
        own = [a for a in range(value.rows.ndim) if a not in (*batch[side], *summed[side])]
        rows = value.rows.transpose([*batch[side], *own, *summed[side]])
        count = rows.ndim - len(summed[side])
        part = _reduced(value._replace(rows=rows), range(count, rows.ndim))
        first = len(batch[side]) if side else count
        others = tuple(range(first, first + len(shape) - count))
        parts.append(part._replace(rows=np.expand_dims(part.rows, others)))
    return _union(parts, shape)


def _scattered(equation: Any, base: Any, indices: Any, updates: Any) -> _Moving:
    """The transpose of adding the updates reads, for each, the place to which it is added."""
    indices, shape = _constant(indices), equation.outvars[0].aval.shape
    if not isinstance(updates, _Moving):
        return base
    dtype = equation.outvars[0].aval.dtype
    if not np.issubdtype(dtype, np.floating) or math.prod(shape) * np.finfo(dtype).eps > 1:
        raise _Unknown

    def read(numbers: Any, indices: Any) -> Any:
        add = functools.partial(_bind, equation, numbers, indices)
        return jax.vjp(add, np.zeros(updates.rows.shape, dtype))[1](numbers)[0]

    numbers = np.arange(1, math.prod(shape) + 1, dtype=dtype).reshape(shape)
    added = _gathered(updates, np.abs(jit()(read)(numbers, indices)).astype(int) - 1, shape)
    return _union([added, base] if isinstance(base, _Moving) else [added], shape)


def _by_batch(values: list[_Moving], shapes: list[tuple[int, ...]]) -> list[_Moving]:
    """Guess that the longest axis of the results is a batch, whose members do not meet."""
    length = max((size for shape in shapes for size in shape), default=1)

    def besides(shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape.count(length) > 1:
            raise _Unknown
        return tuple(axis for axis, size in enumerate(shape) if size != length)

    members = _union([_reduced(value, besides(value.rows.shape)) for value in values], (length,))
    rows = [members.rows if length in shape else np.array(0) for shape in shapes]
    return [
        members._replace(rows=np.broadcast_to(np.expand_dims(each, besides(shape)), shape))
        for each, shape in zip(rows, shapes, strict=True)
    ]
