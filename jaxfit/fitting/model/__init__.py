"""What is fitted: a model as users write it, and as a traced curve."""

from jaxfit.backend.tracing.dispatch import Untraceable
from jaxfit.fitting.model.curve import Curve, Shape, broadcasts
from jaxfit.fitting.model.forms import Layout
from jaxfit.fitting.model.model import Model, as_model, as_written

__all__ = [
    "Curve",
    "Layout",
    "Model",
    "Shape",
    "Untraceable",
    "as_model",
    "as_written",
    "broadcasts",
]
