"""Keeps a host's copy of the notebook's files. A path here is the notebook's, unless it is named `own_path`."""

import contextlib
import os
import pickle
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

# A file's size and time of change.
Stamp = tuple[int, int]
# A path, an offset, the bytes there, and with a file's last piece its stamp.
Piece = tuple[str, int, bytes, Stamp | None]


def stamp_of(path: str) -> Stamp | None:
    """Returns a file's size and time of change, or None for anything but a file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None


def files_under(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (os.path.join(parent, name) for name in names if not name.endswith(".part"))


def is_inside(path: str, folders: Iterable[str]) -> bool:
    return any(os.path.join(path, "").startswith(os.path.join(folder, "")) for folder in folders)


class HostFiles:
    """Stores each file under `root`, at the path that it has on the notebook's machine."""

    def __init__(self, folder: str) -> None:
        self.root, self._stage = os.path.join(folder, "files"), os.path.join(folder, "stage")
        # As each was when it last travelled.
        self._known: dict[str, Stamp] = {}

    def exists(self, own_path: str) -> bool:
        return os.path.exists(own_path)

    def lacking(self, listing: Mapping[str, Stamp], gone: Iterable[str]) -> list[str]:
        for path in gone:
            if self._known.pop(path, None):
                Path(self.root + path).unlink(missing_ok=True)
        return [path for path, stamp in listing.items() if self._known.get(path) != stamp]

    def put(self, pieces: bytes) -> None:
        for path, offset, data, stamp in pickle.loads(pieces):
            os.makedirs(os.path.dirname(target := self.root + path), exist_ok=True)
            with open(draft := f"{target}.sent.part", "ab" if offset else "wb") as file:
                file.write(data)
            if stamp:
                os.utime(draft, ns=(stamp[1], stamp[1]))
                os.replace(draft, target)
                self._known[path] = stamp

    def changes(self) -> tuple[dict[str, tuple[str, Stamp]], list[str]]:
        """Returns the files that the cores wrote, each with a link that outlasts pruning, and those they deleted."""
        os.makedirs(self._stage, exist_ok=True)
        present = {own.removeprefix(self.root): stamp_of(own) for own in files_under(self.root)}
        changed = {}
        for path, stamp in present.items():
            if stamp and stamp != self._known.get(path):
                with contextlib.suppress(FileNotFoundError):
                    os.link(self.root + path, link := os.path.join(self._stage, os.urandom(8).hex()))
                    changed[path] = (link, stamp_of(link) or stamp)
        return changed, [path for path in self._known if path not in present]

    def read(self, own_path: str, offset: int, length: int) -> bytes:
        with open(own_path, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def settle(self, taken: Mapping[str, Stamp], gone: Iterable[str]) -> None:
        """Notes which changes the driver has taken, and removes their links."""
        shutil.rmtree(self._stage, ignore_errors=True)
        self._known.update(taken)
        for path in gone:
            self._known.pop(path, None)
