"""Has a process of ours write its stacks, by signal."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from tpu_magic.machine.files import text_of

# Only a process that is stuck in a driver takes this long, even on a full machine.
_SECONDS_TO_ANSWER = 3


def request_dump(pid: int, signal: int, has_begun: Callable[[], bool]) -> None:
    """Returns once the dump is whole: it is written line by line, and its thread blocks the signal until the end."""
    with contextlib.suppress(OSError):
        always_blocking, deadline = _threads_blocking(pid, signal), time.monotonic() + _SECONDS_TO_ANSWER
        os.kill(pid, signal)
        while time.monotonic() < deadline:
            if has_begun() and _threads_blocking(pid, signal) <= always_blocking:
                return
            time.sleep(0.01)


def can_dump(pid: int, signal: int) -> bool:
    """A fork of a core can; a program that the cell has started cannot."""
    return _is_in_mask(Path(f"/proc/{pid}"), "SigCgt", signal)


def _threads_blocking(pid: int, signal: int) -> set[str]:
    return {task.name for task in Path(f"/proc/{pid}/task").iterdir() if _is_in_mask(task, "SigBlk", signal)}


def _is_in_mask(task: Path, name: str, signal: int) -> bool:
    mask = re.search(rf"{name}:\s*(\w+)", text_of(task / "status"))
    return bool(mask and int(mask[1], 16) >> (signal - 1) & 1)
