"""Reads how much RAM this container really has, under cgroup v1 or v2.

It also reads which of this process's pages have been written to, and what they are mapped from.
"""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tpu_magic.machine.files import text_of
from tpu_magic.protocol.snapshot import Memory


@dataclass(frozen=True)
class _Files:
    """Holds the file names of one version of control groups."""

    limit: str
    usage: str
    events: str
    stat_prefix: str


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_")
_V2 = _Files("memory.max", "memory.current", "memory.events", "")


class MemoryGauge:
    """Reads the tightest of the machine's and its containers' limits."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._groups = _control_groups(root)
        total = self._whole_machine().limit
        self._limited = [
            (directory, files, limit)
            for directory, files in self._groups
            if 0 < (limit := _number(directory / files.limit)) < total
        ]

    def read(self) -> Memory:
        readings = [self._whole_machine()]
        for directory, files, limit in self._limited:
            stat = _table(directory / "memory.stat")
            # The system drops cached files before it kills anything.
            cache = sum(stat.get(files.stat_prefix + name, 0) for name in ("inactive_file", "active_file"))
            readings.append(Memory(limit, max(0, limit - _number(directory / files.usage) + cache)))
        return Memory(min(r.limit for r in readings), min(r.available for r in readings))

    def kills(self) -> int:
        """Returns how many processes the system has killed for lack of memory, in our group if it says."""
        sources = [directory / files.events for directory, files in self._groups]
        for source in (*sources, self._root / "proc/vmstat"):
            if "oom_kill" in (table := _table(source)):
                return table["oom_kill"]
        return 0

    def _whole_machine(self) -> Memory:
        table = _table(self._root / "proc/meminfo")
        return Memory(table["MemTotal"] * 1024, table.get("MemAvailable", table["MemFree"]) * 1024)


def _control_groups(root: Path) -> list[tuple[Path, _Files]]:
    """Returns our group and those of its ancestors that are mounted. Any of them may set the limit."""
    groups = []
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files, own = _V1 if controllers else _V2, PurePosixPath(name)
        for top, folder in _mounts(root, files):
            # A group outside our namespace, as Colab's is, has a name with `..`, and is not below the namespace's top.
            if own.is_relative_to(top) and ".." not in (below := own.relative_to(top)).parts:
                groups += [(folder / part, files) for part in (below, *below.parents)]
    return [(folder, files) for folder, files in groups if (folder / files.limit).exists()]


def _mounts(root: Path, version: _Files) -> Iterator[tuple[str, Path]]:
    """Yields the name and the folder of each mounted group of that version."""
    for line in text_of(root / "proc/self/mountinfo").splitlines():
        place, _, source = (part.split() for part in line.partition(" - "))
        is_v1 = source[0] == "cgroup" and "memory" in source[-1].split(",")
        if is_v1 if version is _V1 else source[0] == "cgroup2":
            yield place[3], root / place[4].lstrip("/")


def _number(path: Path) -> int:
    text = text_of(path).strip()
    return int(text) if text.isdigit() else 0


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in text_of(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def address_of(buffer: Any) -> int:
    import numpy

    return int(numpy.frombuffer(buffer, "u1").ctypes.data)


def copied_pages(address: int, count: int) -> Any:
    """Returns the numbers of the written pages among `count` of a file's private mapping. It may raise OSError."""
    import numpy

    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        entries = os.pread(table.fileno(), 8 * count, 8 * (address // mmap.PAGESIZE))
    if len(entries) != 8 * count:
        raise OSError("the page table is cut short")
    # The top three bits: present, swapped, and still the file's.
    flags = numpy.frombuffer(entries, "u8") >> 61
    return numpy.flatnonzero((flags > 1) & (flags % 2 == 0))


def file_mapped_at(address: int) -> str:
    """Returns the path of the file mapped there. The system adds " (deleted)" once it is removed or replaced."""
    for line in text_of("/proc/self/maps").splitlines():
        span, *fields = line.split(maxsplit=5)
        start, end = (int(number, 16) for number in span.split("-"))
        if start <= address < end:
            return fields[4] if len(fields) > 4 else ""
    return ""
