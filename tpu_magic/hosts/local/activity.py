"""Reads from /proc what shows whether a core without progress is working all the same."""

import os
import re
from collections.abc import Sequence

from tpu_magic.machine.files import text_of
from tpu_magic.machine.processes import stat_fields
from tpu_magic.protocol import board as b
from tpu_magic.protocol.report import Reading

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Where the system keeps a thread that waits for a program, or reads its output. "0" says nothing.
_FOR_A_PROGRAM = re.compile(r"^0$|do_wait|pipe|poll|select")


def read_activity(now: float, slot: Sequence[int], children: list[int]) -> Reading:
    """`slot` is the live one. Chatter is counted before it is written and read after, so it never passes for I/O."""
    process = f"/proc/{slot[b.PID]}"
    task = f"{process}/task/{slot[b.THREAD_ID]}"
    asleep_in = text_of(f"{task}/wchan")
    programs = {child for child in children if not _is_a_worker(child, process)}
    return Reading(
        at=now,
        thread_cpu=_cpu(task),
        process_cpu=_cpu(process),
        children_cpu=sum(_cpu(f"/proc/{child}") for child in children),
        process_bytes=_bytes(process) - slot[b.REPEATED_BYTES] - slot[b.BACKGROUND_BYTES],
        thread_bytes=_bytes(task) - slot[b.REPEATED_BYTES],
        marks=(slot[b.TRANSFERS], *((child, _bytes(f"/proc/{child}")) for child in children if child not in programs)),
        stopped=stat_fields(f"{process}/stat")[:1] in (["T"], ["t"]),
        waits_for_lock=None if asleep_in == "0" else "futex" in asleep_in,
        program_bytes=sum(_bytes(f"/proc/{child}") for child in programs),
        waits_for_program=slot[b.WAIT] == b.FOR_DATA or not asleep_in or bool(_FOR_A_PROGRAM.search(asleep_in)),
        polls=slot[b.POLLS],
    )


def _is_a_worker(child: int, core: str) -> bool:
    """A fork of the core, or a process of its pool."""
    command = text_of(f"/proc/{child}/cmdline")
    return command == text_of(f"{core}/cmdline") or "multiprocessing" in command or "loky" in command


def _cpu(directory: str) -> float:
    return sum(map(int, stat_fields(f"{directory}/stat")[11:13])) / _TICKS_PER_SECOND


def _bytes(directory: str) -> int:
    rows = (line.split() for line in text_of(f"{directory}/io").splitlines())
    return sum(int(count) for name, count in rows if name in ("rchar:", "wchar:", "read_bytes:"))
