"""Makes folders and files that only the user can read, and that a crash cannot leave half written.

A launcher and each job have a temporary folder of their own, since a killed process removes nothing.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


def make_private_folder(folder: Path) -> None:
    """Makes a folder and its missing parents private. Path.mkdir gives its mode only to the last level."""
    for level in (*reversed(folder.parents), folder):
        if not level.is_dir():
            level.mkdir(mode=0o700, exist_ok=True)


def open_private(path: Path, how: str, permissions: int = 0o600) -> Any:
    return open(path, how, opener=lambda name, flags: os.open(name, flags, permissions))


@contextlib.contextmanager
def replacing(path: Path, permissions: int = 0o600, draft_name: str = "") -> Iterator[BinaryIO]:
    """Yields a draft file, which takes the place of `path` only if the block ends well."""
    draft = path.with_name(draft_name or f".{path.name}.part")
    try:
        with open_private(draft, "w+b", permissions) as file:
            yield file
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def remove_least_used(cache: Path, limit: float) -> None:
    """Cuts the files in a cache's folders down to `limit` bytes."""
    entries = [(path.stat(), path) for path in cache.glob("*/*")]
    for stat, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
        if (limit := limit - stat.st_size) < 0:
            path.unlink()


def text_of(path: Path | str) -> str:
    """Returns a file's text, or "" if it cannot be read, since files in /proc and /sys come and go."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def folder_size(folder: Path | str, counted: set[tuple[int, int]] | None = None) -> int:
    """Returns a folder's bytes. A file with several names counts once, also across calls that share `counted`."""
    total, counted = 0, set() if counted is None else counted
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            stat = entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                total += folder_size(entry.path, counted)
            elif stat.st_nlink == 1 or (stat.st_dev, stat.st_ino) not in counted:
                counted.add((stat.st_dev, stat.st_ino))
                total += stat.st_size
    return total


def make_temp_folder() -> str:
    """Returns a new folder, or "" if there is no room. Its name is short, since socket paths inside are limited."""
    try:
        return tempfile.mkdtemp(prefix="tpu-")
    except OSError:
        return ""


def remove_temp_folder(folder: str, *, keeping_files: bool = False) -> None:
    """Removes the folder. With `keeping_files`, what the cell left there stays, as after any Python program."""
    if not keeping_files:
        return shutil.rmtree(folder, ignore_errors=True)
    for sockets in Path(folder).glob("pymp-*") if folder else ():
        shutil.rmtree(sockets, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(folder)
