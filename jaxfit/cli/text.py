"""Names as users type them, and as messages show them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]")


def folded(name: str) -> str:
    """Without the differences of case, spacing and Unicode form that nobody means."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def pattern(name: str) -> re.Pattern[str]:
    """Matches `folded` names, with * for any text and ? for any character."""
    return re.compile(re.escape(folded(name)).replace(r"\*", ".*").replace(r"\?", "."))


def abridged(items: Sequence[Any] | np.ndarray, most: int = 8) -> str:
    more = f" and {len(items) - most:,} more" * (len(items) > most)
    return ", ".join(map(str, items[:most])) + more


def printable(text: str) -> str:
    """With escapes for control characters, which drive a terminal and corrupt a workbook."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)
