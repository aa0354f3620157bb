"""Writing a file whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def whole(path: Path) -> Iterator[Path]:
    """A draft that replaces `path` only once it has been written, with the mode that it had."""
    target = path.resolve()
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise OSError(f"{str(path)!r} must be a file in a folder that exists")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".jaxfit") as folder:
        draft = Path(folder, f"draft{path.suffix.lower()}")
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
