"""The table of operations that the interpreter knows, and what each one costs.

A cost is a count of operations and elements, weighted to read as typical nanoseconds.
It is never measured, so it is the same on every run and every machine.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

CALL = 700  # the cost of calling NumPy, whatever the size of the arrays
KEY = np.dtype(np.uint64)  # holds both words of a random key, so that keys move like numbers


class Unsupported(Exception):
    """The interpreter lacks an operation or a dtype, so the program must be compiled."""


class Step(NamedTuple):
    """How to do one operation.

    Attributes:
        code: An expression in the operands `{0}`, `{1}`, ... and `np`, or a function of them.
            It must not write to an operand.
        cost: If None, one call and one unit for each element of the largest array.
    """

    code: str | Callable[..., Any]
    cost: float | None = None


# A rule takes an equation, and its parameters as keywords.
Rule = Callable[..., Step]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Enter a rule in the table for the primitives with these names."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return enter


# A new release of JAX may give an operation a parameter that changes its meaning. These are the
# ones that the rules read, or that only repeat the types of the results, or that are hints.
PARAMETERS = set(
    """accuracy algorithm axes axis bit_width compute_uv conjugate_a dimension dimension_numbers
    dimensions dtype fft_lengths fft_type fill_value full_matrices impl index_dtype
    indices_are_sorted input_dtype is_stable k left_side limit_indices lower mode new_dtype
    new_sizes num_keys num_streams out_dtype out_sharding padding_config permutation
    perturb_singular pivoting precision preferred_element_type reps reverse rounding_method shape
    sharding sizes slice_sizes sort_eigenvalues start_indices strides subset_by_index transpose_a
    unique_indices unit_diagonal unroll update_consts update_jaxpr use_magma weak_type y""".split()
)


def require(condition: Any, what: Any) -> None:
    if not condition:
        raise Unsupported(str(what))


_DTYPES = {np.dtype(code) for code in "?bhilqBHILQfdFD"}


def dtype_of(atom: Any) -> np.dtype:
    """The dtype in which NumPy holds a variable or a literal."""
    dtype = getattr(atom.aval, "dtype", None)
    if dtype in _DTYPES:
        return dtype  # type: ignore[return-value]
    if dtype == jax.dtypes.float0:  # the tangent of an integer, which holds nothing
        return np.dtype(bool)
    require(str(dtype) == "key<fry>" and jax.config.jax_threefry_partitionable, atom.aval)  # type: ignore[attr-defined]
    return KEY


def shape_in(equation: Any, operand: int = 0) -> tuple[int, ...]:
    return equation.invars[operand].aval.shape


def shape_out(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape
