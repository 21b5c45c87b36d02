"""Reads from /proc what shows whether a core without progress is working all the same."""

import os

from tpu_magic.machine.files import text_of
from tpu_magic.machine.processes import stat_fields
from tpu_magic.protocol.report import Reading

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def read_activity(now: float, pid: int, thread: int, children: list[int], transfers: int) -> Reading:
    process, task = f"/proc/{pid}", f"/proc/{pid}/task/{thread}"
    asleep_in = text_of(f"{task}/wchan")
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
    rows = (line.split() for line in text_of(f"{directory}/io").splitlines())
    return sum(int(count) for name, count in rows if name in ("rchar:", "wchar:", "read_bytes:"))
