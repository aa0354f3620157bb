"""Rows divided by boolean masks, so that unequal parts have one shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

MOST_MASK_ENTRIES = 200_000_000


class Split(NamedTuple):
    """Masks of shape (n,)."""

    train: Any
    validation: Any
    test: Any


class Folds(NamedTuple):
    """Masks of shape (folds, n), or (n,) for one held-out set."""

    train: Any
    test: Any


def split(
    n: int, fractions: Sequence[float] = (0.7, 0.2, 0.1), *, key: Any = None, shuffle: bool = True
) -> Split:
    """Training, validation and test rows: at random, or in that order without `shuffle`.

    Examples:
        >>> [int(part.sum()) for part in jf.selection.split(50)]
        [35, 10, 5]
    """
    shares = np.asarray(fractions, float)
    if shares.shape != (3,) or not (shares >= 0).all() or abs(shares.sum() - 1) > 1e-9:
        raise ValueError(f"fractions must be three shares that add up to 1, not {fractions}")
    sizes = np.diff(np.round(_rows(n) * shares.cumsum()), prepend=0).astype(int)
    if np.any((sizes < 1) & (shares > 0)):
        raise ValueError(f"{n} rows are too few to divide as {fractions}")
    return Split(*_parts(sizes, key, shuffle))


def kfold(n: int, k: int = 10, *, key: Any = None, shuffle: bool = True) -> Folds:
    """Hold out each of k parts in turn. With no `key` the shuffle is always the same one.

    Examples:
        >>> jf.selection.kfold(5, 2, shuffle=False).test.astype(int).tolist()
        [[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]]
    """
    _check_count(_rows(n), k, 2, n)
    test = _parts(n // k + (np.arange(k) < n % k), key, shuffle)
    return Folds(~test, test)


def leave_one_out(n: int) -> Folds:
    """Hold out each row in turn. For ridge regression, `linear.ridge_path` does it in one fit."""
    return kfold(n, n, shuffle=False)


def forward(n: int, k: int = 5, *, gap: int = 0) -> Folds:
    """Test on each of the last k blocks of n // (k + 1) rows, after training on earlier rows.

    The `gap` rows before a block are left out, against correlation in time.

    Examples:
        >>> jf.selection.forward(6, 2).train.astype(int).tolist()
        [[1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0]]
    """
    _check_count(_rows(n), k, 1, n - 1)
    rows, size = np.arange(n), n // (k + 1)
    starts = n - size * np.arange(k, 0, -1)[:, None]
    if not 0 <= gap < starts.min():
        raise ValueError(f"gap must be from 0 to {starts.min() - 1}, to leave a row to train on")
    return Folds(rows < starts - gap, (rows >= starts) & (rows < starts + size))


def _rows(n: int) -> int:
    if not isinstance(n, int | np.integer):
        raise TypeError(f"n must be the number of rows, such as len(y), not a {type(n).__name__}")
    return n


def _check_count(n: int, k: int, least: int, most: int) -> None:
    if not isinstance(k, int | np.integer) or not least <= k <= most:
        raise ValueError(f"{n} rows make from {least} to {most} folds, not {k!r}")
    if n * k > MOST_MASK_ENTRIES:
        raise ValueError(f"rows × folds is {n * k:,}, over the limit of {MOST_MASK_ENTRIES:,}")


def _parts(sizes: np.ndarray, key: Any, shuffle: bool) -> Any:
    labels: Any = np.repeat(np.arange(len(sizes)), sizes)
    if key is not None and not shuffle:
        raise ValueError("a key shuffles the rows, so it excludes shuffle=False")
    if key is not None:
        labels = jax.random.permutation(key, labels)
    elif shuffle:
        labels = np.random.RandomState(0).permutation(labels)  # a stream that NumPy has frozen
    return labels == np.arange(len(sizes))[:, None]
