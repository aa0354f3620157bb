"""Choosing a model: by held-out error, or by likelihood. `docs/selection.md` is the manual."""

from jaxfit.backend.precision import like_inputs, scope
from jaxfit.selection.comparison import Comparison, compare
from jaxfit.selection.measures import kl_divergence, kl_from_samples, pareto_front, region_errors
from jaxfit.selection.nesting import NestedTest, nested_test
from jaxfit.selection.splits import Folds, Split, forward, kfold, leave_one_out, split
from jaxfit.selection.validation import CrossValidation, cross_validate

__all__ = [
    "Comparison",
    "CrossValidation",
    "Folds",
    "NestedTest",
    "Split",
    "compare",
    "cross_validate",
    "forward",
    "kfold",
    "kl_divergence",
    "kl_from_samples",
    "leave_one_out",
    "nested_test",
    "pareto_front",
    "region_errors",
    "split",
]

scope(globals(), like_inputs)
