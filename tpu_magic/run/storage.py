"""The folders that a run writes to beside its record: checkpoints and the compile cache."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.host.platform import home, make_private_folder
from tpu_magic.run.outcome import Run


@contextlib.contextmanager
def checkpoint_folder(run: Run, name: str | None) -> Iterator[Path]:
    if name is None:
        yield run.directory / "checkpoints"
        if run.status == "succeeded":  # they served only this run's retries
            shutil.rmtree(run.directory / "checkpoints", ignore_errors=True)
        return
    folder = home() / "checkpoints" / name
    try:
        make_private_folder(folder)
        lock = open(folder / "lock", "a+")
    except OSError as error:
        raise RunError(finding("checkpoint-failed", f"{folder} cannot be written: {error.strerror}.")) from None
    with lock:
        try:
            # lockf, since a fork of the kernel would inherit flock. It ends with the process, however that ends.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RunError(finding("name-in-use", f"Another kernel is running with --name {name}.")) from None
        yield folder


def compile_cache(limit: int) -> str:
    """The folder, cut down to `limit` bytes, or "" for no cache."""
    # Off unless asked for: torch_xla 2.8 and 2.9 write entries that neither a TPU nor the CPU can read back.
    if os.environ.get("TPU_MAGIC_COMPILE_CACHE", "0") == "0":
        return ""
    folder = home() / "compile-cache"
    try:
        make_private_folder(folder)
        entries = [(path.stat(), path) for path in folder.glob("*/*")]
        for stat, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
            if (limit := limit - stat.st_size) < 0:
                path.unlink()
    except OSError:
        return ""
    return str(folder) if os.access(folder, os.W_OK) else ""
