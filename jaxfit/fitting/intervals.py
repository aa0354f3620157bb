"""Under construction."""

from typing import Any


def confidence_intervals(*args: Any) -> Any:
    raise NotImplementedError


def band(*args: Any) -> Any:
    raise NotImplementedError


def derived(*args: Any) -> Any:
    raise NotImplementedError
