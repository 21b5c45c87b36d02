"""The folder of a run's checkpoints. Nothing here needs torch."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

# The newest, and one to fall back on.
_KEPT = 2
_NAME = re.compile(r"checkpoint-(\d+)\.pt(\.damaged)?")


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    try:
        return sorted((int(match[1]), path) for path in folder.iterdir() if (match := _NAME.fullmatch(path.name)))
    except OSError:
        return []


def newest_first(folder: Path) -> list[Path]:
    return [path for _, path in reversed(_numbered(folder)) if path.suffix == ".pt"]


def add_checkpoint(folder: Path, write: Callable[[BinaryIO], None]) -> Path:
    """A file gets its name only once it is whole and on the disk, and older ones go only after that."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    number = max((number for number, _ in _numbered(folder)), default=0) + 1
    draft, path = folder / "checkpoint.part", folder / f"checkpoint-{number:06}.pt"
    try:
        with open(draft, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    directory = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
    for old in newest_first(folder)[_KEPT:]:
        old.unlink()
    return path
