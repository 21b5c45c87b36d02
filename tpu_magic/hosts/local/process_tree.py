"""The job's processes and their RAM, read from /proc within a small budget of CPU time."""

import mmap
import os
import time
from collections.abc import Container
from dataclasses import dataclass

from tpu_magic.machine.files import text_of
from tpu_magic.machine.processes import proportional_size, stat_fields

# Reading a process's PSS walks its page tables, at some milliseconds each time.
_PSS_SHARE_OF_CPU = 0.005
_PSS_EVERY = 1.0


@dataclass
class _Process:
    """One member, and the last reading of its memory."""

    parent: int
    pss: int = 0
    # When the PSS was read, and the private memory then.
    read_at: float = float("-inf")
    private_then: int = 0
    estimate: int = 0


class ProcessTree:
    """Follows who belongs to the job, and estimates their RAM between exact readings."""

    def __init__(self, job: int) -> None:
        self._job = job
        self._members = {job: _Process(0)}
        self._strangers: set[int] = set()
        self._next_pss = 0.0

    def refresh(self, now: float, *, exact: bool = False) -> None:
        self._find_members()
        for pid, process in sorted(self._members.items(), key=lambda item: item[1].read_at):
            private, never_read = _private_size(pid), not process.pss
            if exact or never_read or (now >= self._next_pss and now - process.read_at >= _PSS_EVERY):
                started = time.thread_time()
                process.pss, process.private_then, process.read_at = proportional_size(pid), private, now
                cost = 0 if exact or never_read else (time.thread_time() - started) / _PSS_SHARE_OF_CPU
                self._next_pss = max(self._next_pss, now - _PSS_EVERY) + cost
            # Between readings, new memory is private, and that is cheap to follow.
            process.estimate = max(0, process.pss + private - process.private_then) if private else 0

    def _find_members(self) -> None:
        alive = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._strangers &= alive
        self._members = {pid: process for pid, process in self._members.items() if pid in alive}
        unknown = alive - self._strangers - self._members.keys()
        parents = {pid: int(fields[1]) for pid in unknown if (fields := stat_fields(f"/proc/{pid}/stat"))}
        while adopted := [pid for pid, parent in parents.items() if parent in self._members]:
            self._members.update({pid: _Process(parents.pop(pid)) for pid in adopted})
        self._strangers.update(parents)

    def children(self, pid: int, excluded: Container[int] = ()) -> list[int]:
        """All descendants, without the subtrees of `excluded`."""
        direct = [child for child, p in self._members.items() if p.parent == pid and child not in excluded]
        return direct + [below for child in direct for below in self.children(child, excluded)]

    def ram(self, pids: list[int] | None = None) -> int:
        return sum(p.estimate for pid, p in self._members.items() if pids is None or pid in pids)


def _private_size(pid: int) -> int:
    pages = text_of(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0
