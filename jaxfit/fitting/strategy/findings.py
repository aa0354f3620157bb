"""What a search learns about the model, beyond the estimates."""

from dataclasses import dataclass, field

import numpy as np

from jaxfit.fitting.search.anatomy import Exchange


@dataclass
class Findings:
    """Kept from one slice of a batch to the next, and then for the report.

    Attributes:
        exchangeable: The parameters that were seen to give the same curve when exchanged.
        typical: The independent parameters of a fit with whose labels the other rows agree.
        lower: Those at a far lower minimum that was not taken, for the first fit that has one.
        tuning: What the noise model found, with a row for each fit, once a result has asked for it.
        freedom: Likewise, the fields of the parameters' `Freedom`: shape (fits, 2, parameters).
    """

    exchangeable: set[Exchange] = field(default_factory=set)
    typical: np.ndarray | None = None
    lower: np.ndarray | None = None
    tuning: np.ndarray | None = None
    freedom: np.ndarray | None = None
