"""Whether a core that shows no progress is working all the same."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tpu_magic.host.processes import stat_fields

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Shares of one CPU. A whole process needs more, since the runtime's own threads may poll.
_BUSY_THREAD = 0.025
_BUSY_PROCESS = 0.15
# Above what our own agent writes.
_PROCESS_BYTES_PER_SECOND = 16 * 1024


@dataclass(frozen=True)
class Reading:
    at: float
    thread_cpu: float
    process_cpu: float
    children_cpu: float
    process_bytes: int
    # Any change in these is work: the I/O of the core's thread and children, and who the children are.
    marks: tuple[object, ...]
    stopped: bool
    # None for a thread that was caught awake.
    waits_for_lock: bool | None

    def following(self, earlier: Reading | None) -> Reading:
        """A thread that waits for the GIL wakes 200 times a second, so being awake alone ends no wait."""
        if self.waits_for_lock is None and earlier and not self.thread_busy_since(earlier):
            return replace(self, waits_for_lock=earlier.waits_for_lock)
        return self

    def thread_busy_since(self, earlier: Reading) -> bool:
        return self.thread_cpu - earlier.thread_cpu > _BUSY_THREAD * (self.at - earlier.at)

    def active_since(self, earlier: Reading) -> bool:
        span = self.at - earlier.at
        return (
            self.thread_busy_since(earlier)
            or self.marks != earlier.marks
            or self.children_cpu - earlier.children_cpu > _BUSY_THREAD * span
            or self.process_cpu - earlier.process_cpu > _BUSY_PROCESS * span
            or self.process_bytes - earlier.process_bytes > _PROCESS_BYTES_PER_SECOND * span
        )


def read_activity(now: float, pid: int, thread: int, children: list[int], transfers: int) -> Reading:
    process, task = f"/proc/{pid}", f"/proc/{pid}/task/{thread}"
    asleep_in = _text(f"{task}/wchan")
    return Reading(
        at=now,
        thread_cpu=_cpu(task),
        process_cpu=_cpu(process),
        children_cpu=sum(_cpu(f"/proc/{child}") for child in children),
        process_bytes=_bytes(process),
        marks=(transfers, _bytes(task), *((child, _bytes(f"/proc/{child}")) for child in children)),
        stopped=stat_fields(f"{process}/stat")[:1] in (["T"], ["t"]),
        waits_for_lock=None if asleep_in == "0" else "futex" in asleep_in,
    )


def _cpu(directory: str) -> float:
    return sum(map(int, stat_fields(f"{directory}/stat")[11:13])) / _TICKS_PER_SECOND


def _bytes(directory: str) -> int:
    rows = (line.split() for line in _text(f"{directory}/io").splitlines())
    return sum(int(count) for name, count in rows if name in ("rchar:", "wchar:", "read_bytes:"))


def _text(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
