"""The `jaxfit` command."""

import gc
import importlib.util
import os
import sys
from pathlib import Path

import jax

BAD_INPUT, FAILED_FIT = 2, 3


def main() -> None:
    """The `jaxfit` command."""
    if not all(map(importlib.util.find_spec, ("chardet", "openpyxl", "polars", "typer"))):
        sys.exit("jaxfit: the command needs the cli extra: in your clone, run pip install '.[cli]'")
    gc.disable()  # or collections walk all that is being imported, many times over
    from jaxfit.cli.app import run

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    except (OSError, RuntimeError) as error:
        print(f"jaxfit: compiled code will not be kept: {error}", file=sys.stderr)
    gc.freeze()  # or each collection, and the exit, walks all that JAX and Polars imported
    gc.enable()
    run(sys.argv[1:])


def cache_folder() -> Path:
    """It must be private, since whoever can write to it can run code as this user."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    folder = (base if base.is_absolute() else Path.home() / ".cache") / "jaxfit"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    details = folder.stat()
    if os.name == "posix" and (details.st_uid != os.getuid() or details.st_mode & 0o077):
        raise PermissionError(f"{folder} must be yours alone, with mode 700")
    return folder
