"""Linear regression in pure JAX. `docs/linear.md` is the manual."""

from jaxfit.backend.precision import like_inputs, scope
from jaxfit.linear.classify import Classifier, logistic, softmax
from jaxfit.linear.data import Regression
from jaxfit.linear.neighbours import Neighbours, nearest_neighbours
from jaxfit.linear.norms import NormFit, RobustFit, lp, robust
from jaxfit.linear.powers import bridge
from jaxfit.linear.quadratic import RidgePath, Tradeoff, ridge, ridge_path, tradeoff
from jaxfit.linear.sparse import (
    Sparse,
    elastic_net,
    elastic_net_path,
    lasso,
    lasso_path,
    min_norm,
    sqrt_lasso,
)
from jaxfit.linear.squares import LeastSquares, Polynomial, Scored, lstsq, polyfit
from jaxfit.linear.streams import (
    Sequential,
    Stream,
    lms,
    recursive,
    recursive_init,
    recursive_update,
)
from jaxfit.linear.subsets import best_subset, nested, threshold

__all__ = [
    "Classifier",
    "LeastSquares",
    "Neighbours",
    "NormFit",
    "Polynomial",
    "Regression",
    "RidgePath",
    "RobustFit",
    "Scored",
    "Sequential",
    "Sparse",
    "Stream",
    "Tradeoff",
    "best_subset",
    "bridge",
    "elastic_net",
    "elastic_net_path",
    "lasso",
    "lasso_path",
    "lms",
    "logistic",
    "lp",
    "lstsq",
    "min_norm",
    "nearest_neighbours",
    "nested",
    "polyfit",
    "recursive",
    "recursive_init",
    "recursive_update",
    "ridge",
    "ridge_path",
    "robust",
    "softmax",
    "sqrt_lasso",
    "threshold",
    "tradeoff",
]

scope(globals(), like_inputs)
