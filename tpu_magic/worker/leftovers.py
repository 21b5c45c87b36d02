"""Lets the threads and programs that a cell has left running finish their writing."""

import contextlib
import math
import os
import re
import shlex
import threading
import time
from collections.abc import Iterable

import psutil

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.machine.files import text_of
from tpu_magic.machine.processes import descendants
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.units import duration
from tpu_magic.worker.output import bytes_printed_by
from tpu_magic.worker.seat import Seat, seats

# They serve other processes, and end only after those.
_HELPERS = ("resource_tracker", "torch_shm_manager", "forkserver", "compile_worker")
_LOG = re.compile(r"^/(dev|proc|memfd:)|\.(log|lock|out|wandb)$|tfevents|/tpu_logs/")


def _written(thread: threading.Thread) -> int:
    """To files, that is, and not to the screen. A thread may well print for ever."""
    rows = dict(line.split(": ") for line in text_of(f"/proc/self/task/{thread.native_id}/io").splitlines())
    return int(rows["wchar"]) - bytes_printed_by(thread) if rows else 0


def _unclosed_files(process: psutil.Process) -> list[str]:
    """Those that it is writing. A log is whole wherever it ends."""
    files = (file for file in process.open_files() if file.mode not in ("r", "a", "a+"))
    return [file.path for file in files if not _LOG.search(file.path)]


class WritingThreads:
    """Counts it as progress when a thread that holds up the exit writes or uploads."""

    def __init__(self) -> None:
        self._most: dict[object, int] = {}
        self._done_at: float | None = None
        self._wrote_at = -math.inf

    def update(self) -> None:
        if any(seat.slot[b.STAGE] != b.Stage.DONE for seat in seats()):
            return
        self._done_at = self._done_at or time.monotonic()
        waited_for = (t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread())
        counts: dict[object, int] = {thread: _written(thread) for thread in waited_for}
        has_writer, limits = bool(counts), seats()[0].job.limits
        if any(count > self._most.get(key, count) for key, count in counts.items()):
            self._wrote_at = time.monotonic()
        is_writing = time.monotonic() - self._wrote_at < limits.exit / 2
        seats()[0].slot[b.UNFINISHED] = is_writing or bool(has_writer and _unclosed_files(psutil.Process()))
        counts["sockets"] = sum(seat.slot[b.TRANSFERS] for seat in seats())
        has_written = any(count > self._most.get(key, count) for key, count in counts.items())
        self._most = {key: max(count, self._most.get(key, count)) for key, count in counts.items()}
        if has_written and time.monotonic() - self._done_at < limits.writing:
            seats()[0].slot[b.TICKS] += 1


def _programs() -> dict[int, tuple[str, object]]:
    """By pid: the command, and a mark that changes while it works."""
    found: dict[int, tuple[str, object]] = {}
    for process in descendants(os.getpid()):
        with contextlib.suppress(psutil.Error, OSError):
            command = shlex.join(process.cmdline())
            if command and not any(helper in command for helper in _HELPERS):
                found[process.pid] = (command, (process.cpu_times()[:2], process.io_counters()))
    return found


def _files_of(pids: Iterable[int]) -> list[str]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            found += _unclosed_files(psutil.Process(pid))
    return found


def wait_for_programs(body: Seat) -> None:
    """In the job's process, which has adopted those of its cores."""
    limits, start = body.job.limits, time.monotonic()
    seen, worked_at = None, start
    while programs := _programs():
        now = time.monotonic()
        seen, worked_at = programs, worked_at if programs == seen else now
        if now - worked_at > limits.exit or now - start > limits.writing:
            commands = ", ".join(
                f"`{command[:80]}`" for command in list(dict.fromkeys(c for c, _ in programs.values()))[:4]
            )
            message = f"The cell left {commands} running, which was ended {duration(now - start)} after it."
            fix = "wait for it in the cell, for example with `process.wait()`, or start it from an ordinary cell."
            if files := _files_of(programs):
                return body.emit(e.Spoiled(finding("exit-stall", f"{message} {files[0]} is cut short.", fix=fix)))
            return body.warn(finding("exit-stall", message, fix=fix))
        body.slot[b.TICKS] += 1  # this has its own deadline
        time.sleep(0.02 if now - start < 1 else 0.2)
