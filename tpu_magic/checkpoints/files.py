"""Manages the folder of a run's checkpoints. Nothing here needs torch."""

import errno
import os
import re
import shutil
import zlib
from collections.abc import Callable, Container
from pathlib import Path
from typing import BinaryIO

from tpu_magic.machine.files import replacing

SET_ASIDE = "set-aside-"
# The newest, and one to fall back on.
KEPT = 2
_NAME = re.compile(r"checkpoint-(\d+)(\.nan)?\.pt(\.damaged)?")
_SERIES = re.compile(r"series-.+")
# Any other failure of fsync only means that this mount, such as Google Drive, does not offer it.
_DATA_LOST = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


def series_folder(folder: Path, series: int | str) -> Path:
    """Returns the folder of a series, which has a key or a number from 1 on."""
    if isinstance(series, int):
        return folder / f"series-{series}" if series > 1 else folder
    # Some mounts take upper and lower case for the same.
    plain = re.sub(r"[^a-z0-9_.-]", "_", series.lower())[:60]
    return folder / (f"series-key-{plain}" + ("" if plain == series else f"-{zlib.crc32(series.encode()):08x}"))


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
    """Returns the checkpoints of every series, also damaged ones."""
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
    """Writes a checkpoint.

    It gets its name only once it is whole and on the disk. Only then do older ones go, and never `others`.
    """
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
    for finite, kept in ((True, KEPT), (False, 1)):
        for old in [old for old in newest_first(folder, finite=finite) if str(old) not in others][kept:]:
            old.unlink()
            shutil.rmtree(shards_of(old), ignore_errors=True)


def best_path(folder: Path, epoch: int) -> Path:
    return folder / f"best-{epoch:06}.pt"


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or a mount without links
        shutil.copyfile(source, target)


def link_checkpoint(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    if shards_of(source).is_dir():
        shutil.rmtree(shards_of(target), ignore_errors=True)
        for file in filter(Path.is_file, shards_of(source).rglob("*")):  # copytree would copy a read-only mode
            copy = shards_of(target) / file.relative_to(shards_of(source))
            copy.parent.mkdir(parents=True, exist_ok=True)
            _link(file, copy)
    (part := target.with_name("link.part")).unlink(missing_ok=True)
    _link(source, part)
    part.replace(target)


def keep_as_best(source: Path, folder: Path, epoch: int) -> None:
    """Keeps a checkpoint as the best epoch's.

    The one before stays too, since the checkpoint to fall back on may name it.
    """
    link_checkpoint(source, best_path(folder, epoch))
    for old in sorted(path for path in folder.glob("best-*.pt") if path <= best_path(folder, epoch))[:-KEPT]:
        old.unlink()
        shutil.rmtree(shards_of(old), ignore_errors=True)
