"""ARIMA models and system identification in pure JAX. `docs/timeseries.md` is the manual."""

from jaxfit.backend.precision import like_inputs, scope
from jaxfit.timeseries.identification import Identified, identify
from jaxfit.timeseries.orders import OrderChoice, arima, select_order
from jaxfit.timeseries.result import Arima
from jaxfit.timeseries.simulation import simulate

__all__ = ["Arima", "Identified", "OrderChoice", "arima", "identify", "select_order", "simulate"]

scope(globals(), like_inputs)
