"""Choosing how to hold the Jacobian of a least-squares problem."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.backend.compile import is_eager
from jaxfit.backend.devices import on_cpu
from jaxfit.krylov import MOST_DENSE
from jaxfit.solvers.operators import Function, MatrixFree, Operator, Wide

_FORMS = "auto", "dense", "sparse", "wide", "matrix-free"
_ALWAYS_DENSE = 256  # parameters
_MOST_ENTRIES = 20_000_000  # of a Jacobian that is stored whole
_MOST_WIDE_ROWS = 1000


class Choice(NamedTuple):
    form: str
    layout: Any = None  # of a sparse one
    found: bool = False  # whether its pattern was found, and not given


def choose(jacobian: Any, function: Function, x: jax.ShapeDtypeStruct) -> Choice:
    """The form that `jacobian` names, or else the one that suits the size and the pattern."""
    if isinstance(jacobian, str):
        if jacobian not in _FORMS:
            raise ValueError(f"jacobian must be one of {_FORMS} or a pattern, not {jacobian!r}")
        if jacobian not in ("auto", "sparse"):
            return Choice(jacobian)
        if jacobian == "auto" and x.size <= _ALWAYS_DENSE:
            return Choice("dense")
    # SciPy's sparse matrices are slow to import.
    from jaxfit.backend.tracing.sparsity import sparsity_of
    from jaxfit.solvers.sparse import layout_of

    count = jax.eval_shape(function, x).size
    if not isinstance(jacobian, str):
        pattern = jacobian if hasattr(jacobian, "tocsr") else np.asarray(jacobian)
        if pattern.shape != (count, x.size):
            raise ValueError(
                f"the pattern of the jacobian must have shape {(count, x.size)}, with a row for "
                f"each residual, not {pattern.shape}"
            )
        return Choice("sparse", layout_of(pattern, insist=True))
    if jacobian == "sparse":
        if (found := sparsity_of(function, x)) is None:
            raise ValueError("no sparse pattern was found: pass one as jacobian, or leave it out")
        return Choice("sparse", layout_of(found.pattern, insist=True))
    unstructured = _without_pattern(count, x.size)
    # A traced solve could not start again if a guess were wrong.
    if unstructured.form != "wide" and on_cpu() and (found := sparsity_of(function, x)):
        trusted = found.proved or is_eager()
        if trusted and (layout := layout_of(found.pattern, insist=False)):
            return Choice("sparse", layout, found=True)
    return unstructured


def _without_pattern(count: int, size: int) -> Choice:
    """The form for `count` residuals and `size` parameters, if nothing else is known."""
    if count * size > _MOST_ENTRIES:
        return Choice("matrix-free")
    if count < size and count <= _MOST_WIDE_ROWS:
        return Choice("wide")
    return Choice("dense" if size <= MOST_DENSE else "matrix-free")


def operator_at(form: str, layout: Any, function: Function) -> Callable[[Any], Operator]:
    """The map from x to the linearisation there."""
    if form == "sparse":
        from jaxfit.solvers.sparse import Sparse

        return functools.partial(Sparse.at, layout, function)
    return functools.partial(Wide.at if form == "wide" else MatrixFree.at, function)
