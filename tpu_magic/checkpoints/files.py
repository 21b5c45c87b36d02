"""The folder of a run's checkpoints. Nothing here needs torch."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Container
from pathlib import Path
from typing import BinaryIO

from tpu_magic.machine.files import replacing

# The newest, and one to fall back on.
_KEPT = 2
_NAME = re.compile(r"checkpoint-(\d+)(\.nan)?\.pt(\.damaged)?")
_SERIES = re.compile(r"series-\d+")
# Any other failure of fsync only means that this mount, such as Google Drive, does not offer it.
_DATA_LOST = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


def series_folder(folder: Path, series: int) -> Path:
    """Series count from 1."""
    return folder / f"series-{series}" if series > 1 else folder


def shards_of(path: Path) -> Path:
    return path.with_name(f"{path.name.partition('.')[0]}.shards")


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    return sorted((int(match[1]), path) for path in _entries(folder) if (match := _NAME.fullmatch(path.name)))


def newest_first(folder: Path, *, finite: bool = True) -> list[Path]:
    return [
        path for _, path in reversed(_numbered(folder)) if path.suffixes == ([".pt"] if finite else [".nan", ".pt"])
    ]


def all_checkpoints(folder: Path) -> list[Path]:
    """Of every series, also damaged ones."""
    folders = [folder, *sorted(path for path in _entries(folder) if _SERIES.fullmatch(path.name))]
    return [path for series in folders for _, path in _numbered(series)]


def next_path(folder: Path) -> Path:
    return folder / f"checkpoint-{max((number for number, _ in _numbered(folder)), default=0) + 1:06}.pt"


def _sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno in _DATA_LOST:
            raise


def add_checkpoint(path: Path, write: Callable[[BinaryIO], None], others: Container[str]) -> None:
    """It gets its name only once it is whole and on the disk. Only then do older ones go, and never `others`."""
    folder = path.parent
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with replacing(path, 0o666, "checkpoint.part") as file:
        write(file)
        file.flush()
        _sync(file.fileno())
    directory = os.open(folder, os.O_RDONLY)
    try:
        _sync(directory)
    finally:
        os.close(directory)
    for finite, kept in ((True, _KEPT), (False, 1)):
        for old in [old for old in newest_first(folder, finite=finite) if str(old) not in others][kept:]:
            old.unlink()
            shutil.rmtree(shards_of(old), ignore_errors=True)
