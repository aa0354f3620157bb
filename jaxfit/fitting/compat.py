"""Under construction."""

from typing import Any


def curve_fit(*args: Any) -> Any:
    raise NotImplementedError
