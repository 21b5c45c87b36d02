"""A launcher and each job have a temporary folder of their own, since a killed process removes nothing."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path


def make_temp_folder() -> str:
    """Empty if there is no room. The name is short because sockets go inside, and their paths are limited."""
    try:
        return tempfile.mkdtemp(prefix="tpu-")
    except OSError:
        return ""


def remove_temp_folder(folder: str, *, keeping_files: bool = False) -> None:
    """With `keeping_files`, what the cell made there and did not remove stays, as after any Python program."""
    if not keeping_files:
        return shutil.rmtree(folder, ignore_errors=True)
    for sockets in Path(folder).glob("pymp-*") if folder else ():
        shutil.rmtree(sockets, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(folder)
