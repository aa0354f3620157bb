"""Under construction."""

from typing import Any


def to_dict(*args: Any) -> Any:
    raise NotImplementedError


def to_frame(*args: Any) -> Any:
    raise NotImplementedError


def to_html(*args: Any) -> Any:
    raise NotImplementedError
