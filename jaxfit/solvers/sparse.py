"""A sparse Jacobian: a derivative for each colour of columns, and SuperLU on the host."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.sparse.linalg import spilu, splu

from jaxfit.arrays import pytree_class
from jaxfit.backend.callbacks import call_host
from jaxfit.krylov import probe
from jaxfit.linalg import norm
from jaxfit.solvers.operators import Function, Operator, reciprocal

_MOST_DERIVATIVES = 40_000_000  # colours times residuals
_MOST_FILL = 25_000_000  # entries of the Cholesky factor
# The multiplications that a factorisation may take, before iterations would be quicker.
_MOST_WORK, _MOST_WORK_PER_ENTRY = 1e9, 5000
# The matrix is positive definite, so it needs no pivoting.
_SYMMETRIC = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}


class Layout(NamedTuple):
    """Where a Jacobian's entries are, and how to compute and eliminate them."""

    columns: Any  # (n, width): of each row's entries, padded with p
    seeds: Any  # (colours, p): the columns of one colour share no row
    ranks: Any  # (p,): each column's place in the order of elimination


def layout_of(pattern: Any, insist: bool) -> Layout | None:
    """The layout of a pattern, or None if that would be too dense and one does not `insist`."""
    pattern = sparse.csr_array(pattern != 0)
    (count, size), lengths = pattern.shape, np.diff(pattern.indptr)
    width = max(lengths.max(), 1)
    if not insist and width * max(count, 30 * width) > _MOST_DERIVATIVES / 4:
        return None
    normal = sparse.csr_array(pattern.T @ pattern)
    ranks = _elimination_order(normal)
    if not (insist or _fills_little(normal, ranks, pattern.nnz)):
        return None
    colours = _colours(normal)
    if not insist and colours.max() * count > _MOST_DERIVATIVES:
        return None
    columns = np.full((count, width), size, np.int32)
    columns[np.arange(width) < lengths[:, None]] = pattern.indices
    return Layout(columns, colours == np.arange(colours.max() + 1)[:, None], ranks)


def _colours(normal: sparse.csr_array) -> np.ndarray:
    """For each column in turn, the first colour that none of its neighbours has."""
    size, edges = normal.shape[0], normal.indptr.tolist()
    colours, seen_by = np.full(size, size), np.full(size + 1, -1)
    for column in range(size):
        neighbours = normal.indices[edges[column] : edges[column + 1]]
        seen_by[colours[neighbours]] = column
        colours[column] = (seen_by[: len(neighbours) + 1] != column).argmax()
    return colours


def _elimination_order(normal: sparse.csr_array) -> np.ndarray:
    """Minimum degree. Columns that meet very many others would slow it, and go last anyway."""
    degrees = np.diff(normal.indptr)
    order = np.argsort(crowded := degrees > 100 + 10 * np.median(degrees), stable=True)
    rest = order[: np.sum(~crowded)]
    # SciPy gives the ordering only with a factorisation, so ask for one that keeps next to nothing.
    matrix = sparse.csc_array(normal[rest][:, rest] + sparse.diags_array(4.0 * degrees[rest] + 1))
    places = spilu(matrix, 1, 1, permc_spec="MMD_AT_PLUS_A", **_SYMMETRIC).perm_c
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.append(places, np.arange(len(rest), len(order)))
    return ranks


def _fills_little(normal: sparse.csr_array, ranks: np.ndarray, entries: int) -> bool:
    """Count the factor's entries. Those of a column reappear in the first column among them."""
    order = np.argsort(ranks)
    upper = sparse.triu(normal[order][:, order], 1, "csr")
    indices, edges = upper.indices.tolist(), upper.indptr.tolist()
    inherited: dict[int, set[int]] = {}
    fill = work = 0
    for column in range(len(order)):
        below = inherited.pop(column, set())
        below.update(indices[edges[column] : edges[column + 1]])
        below.discard(column)
        fill, work = fill + len(below), work + len(below) ** 2
        if fill > _MOST_FILL or work > _MOST_WORK + _MOST_WORK_PER_ENTRY * entries:
            return False
        if below and (others := inherited.setdefault(min(below), below)) is not below:
            others |= below
    return True


@pytree_class
class Sparse(Operator):
    """J as the entries of each row."""

    values: Array  # (n, width)
    columns: Array
    ranks: Array
    agrees: Array  # with a derivative that assumed no pattern

    @classmethod
    def at(cls, layout: Layout, function: Function, x: Array) -> Self:
        columns, seeds, ranks = layout
        witness = probe(0, x.size, x.dtype)
        along = jax.vmap(lambda v: jax.jvp(function, (x,), (v,)), out_axes=(None, 0))
        residual, slopes = along(jnp.vstack([seeds.astype(x.dtype), witness]))
        colours = _read(jnp.argmax(seeds, 0).astype(np.int32), columns)
        values = jnp.take_along_axis(slopes.T, colours, 1, mode="promise_in_bounds")
        values = jnp.where(columns < x.size, values, 0)

        terms, eps = values * _read(witness, columns), jnp.finfo(x.dtype).eps
        sizes = jnp.sum(jnp.abs(terms), 1)
        allowed = eps**0.4 * sizes + eps**0.8 * sizes.max()
        agrees = ~jnp.any(jnp.abs(terms.sum(1) - slopes[-1]) > allowed)

        norms = jnp.append(_column_norms(values, columns, x.size), norm(residual))
        units = reciprocal(norms)
        values *= _read(units[:-1], columns)
        fields = {"values": values, "columns": columns, "ranks": ranks, "agrees": agrees}
        model = cls(norms=norms, residual=residual, gradient=x, **fields)
        return model.with_residual(residual * units[-1])

    @property
    def faithful(self) -> Array:
        return self.agrees

    def times(self, step: Array) -> Array:
        return jnp.sum(self.values * _read(step, self.columns), 1)

    def transposed(self, residual: Array) -> Array:
        return _add_up(self.values * residual[:, None], self.columns, self.ranks.size)

    def row_norms(self, free: Array) -> Array:
        return norm(self.values * _read(free.astype(self.values.dtype), self.columns), 1)

    def invert(self, free: Array, ridge: Array, b: Array, tolerance: float) -> tuple[Array, Array]:
        like = jax.ShapeDtypeStruct(b.shape, b.dtype)
        found = call_host(_solve, like, self.values, self.columns, self.ranks, free, ridge, b)
        return found, jnp.zeros((), b.dtype)

    def invert_each(self, free: Array, ridge: Array, rows: Array, tolerance: float) -> Any:
        return self.invert(free, ridge, rows, tolerance)  # one factorisation serves them all


def _read(vector: Array, columns: Array) -> Array:
    return jnp.append(vector, vector[:1] * 0).at[columns].get(mode="promise_in_bounds")


def _add_up(values: Array, columns: Array, size: int) -> Array:
    return jnp.zeros(size + 1, values.dtype).at[columns].add(values, mode="promise_in_bounds")[:-1]


def _column_norms(values: Array, columns: Array, size: int) -> Array:
    """Scaled first, since a column whose squares underflowed would pass for having no effect."""
    largest = jnp.zeros(size + 1, values.dtype).at[columns].max(jnp.abs(values))[:-1]
    scaled = values * _read(reciprocal(largest), columns)
    return largest * jnp.sqrt(_add_up(scaled**2, columns, size))


def _solve(values: Any, columns: Any, ranks: Any, free: Any, ridge: Any, b: Any) -> np.ndarray:
    """The damped normal equations, in float64 whatever the dtype."""
    if not (np.isfinite(values).all() and np.isfinite(ridge).all()):
        return b * np.nan
    used, order = np.append(free, False)[columns], np.argsort(ranks)
    # The damping is one more row for each column, which spares a sum of sparse matrices.
    edges = np.r_[0, used.sum(1), np.ones(len(ranks), int)].cumsum().astype(np.int32)
    entries = np.r_[values[used], np.sqrt(np.where(free, ridge, 1), dtype=float)]
    jacobian = sparse.csr_array((entries, np.r_[ranks[columns[used]], ranks], edges))
    try:
        # The product is symmetric, and transposing it is the quick way to sort its indices.
        normal = (jacobian.T @ jacobian).tocsr().T
        factor = splu(normal, "NATURAL", relax=4, panel_size=4, **_SYMMETRIC)
    except RuntimeError:  # a pivot was exactly zero, so the solver will damp more
        return b * np.nan
    return factor.solve(np.where(free, b, 0)[..., order].T.astype(float)).T[..., ranks]
