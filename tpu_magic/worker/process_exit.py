"""Makes the processes of a job end as a Python program does, and reports their exit codes.

A fork ends with `os._exit`, so it goes through Python's own steps of exiting by hand. The threads and programs that a
cell has left running get time to finish their writing.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import multiprocessing.context
import multiprocessing.util
import os
import re
import shlex
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import psutil

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.machine.files import text_of
from tpu_magic.machine.processes import descendants
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.units import duration
from tpu_magic.worker.core import Core, current, local_cores
from tpu_magic.worker.reporting.output import bytes_printed_by

# Each core's process, with the `Core` of the job process that has started it.
_processes: dict[CoreProcess, Core] = {}
_reporting = threading.Lock()
# They serve other processes, and end only after those.
_HELPERS = ("resource_tracker", "torch_shm_manager", "forkserver", "compile_worker")
_LOG = re.compile(r"^/(dev|proc|memfd:)|\.(log|lock|out|wandb)$|tfevents|/tpu_logs/")


@contextlib.contextmanager
def exiting_like_python() -> Iterator[None]:
    atexit._clear()  # the parent's hooks are not ours to run
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    yield
    # Threads first: that closes open process pools, for whose workers multiprocessing would wait for ever.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


class CoreProcess(multiprocessing.context.ForkProcess):
    """Runs a core in a fork.

    The job process reports its exit code, since `xmp.spawn` calls every death `BrokenProcessPool`.
    """

    def start(self) -> None:
        super().start()
        _processes[self] = current()

    def run(self) -> None:
        with exiting_like_python():
            super().run()

    def terminate(self) -> None:
        """Does nothing. When one core dies a pool ends the rest, and the first could no longer be told from them."""


def begin_spawn(job_process: Core, count: int) -> list[Any]:
    """Resets and returns the slots of the `count` cores that start on this host, and tells the kernel."""
    slots = job_process.context.counter_file.slots[:count]
    for index, slot in enumerate(slots):
        slot[c.STAGE], slot[c.PID] = c.Stage.STARTING, 0
        slot[c.RANK] = job_process.job.layout.slot_of(job_process.job.host, index)
        slot[c.POSTED] = slot[c.HAS_PROGRAM] = 0
    job_process.emit(e.Spawned(count))
    job_process.enter(c.Stage.SPAWNING)
    return slots


def report_exits() -> None:
    """Tells the kernel the exit codes of the cores, which only their parent learns."""
    with _reporting:
        for process in [process for process in list(_processes) if process.exitcode is not None]:
            job_process = _processes.pop(process)
            slots = [slot for slot in job_process.context.counter_file.slots if slot[c.PID] == process.pid]
            # A crash on the way out, after the work is done, costs nothing.
            if not slots or any(slot[c.STAGE] != c.Stage.DONE or slot[c.STAYS] for slot in slots):
                job_process.emit(e.Exited(process.pid or 0, process.exitcode or 0))


def _written(thread: threading.Thread) -> int:
    """Returns how many bytes the thread has written to files. Printing does not count, as it may go on for ever."""
    rows = dict(line.split(": ") for line in text_of(f"/proc/self/task/{thread.native_id}/io").splitlines())
    return int(rows["wchar"]) - bytes_printed_by(thread) if rows else 0


def _unclosed_files(process: psutil.Process) -> list[str]:
    """Returns the files that the process is writing, except logs, which are whole wherever they end."""
    files = (file for file in process.open_files() if file.mode not in ("r", "a", "a+"))
    return [file.path for file in files if not _LOG.search(file.path)]


class WritingThreads:
    """Counts it as progress when a thread that holds up the exit writes or uploads."""

    def __init__(self) -> None:
        self._most: dict[object, int] = {}
        self._done_at: float | None = None
        self._wrote_at = -math.inf

    def update(self) -> None:
        if any(core.slot[c.STAGE] != c.Stage.DONE for core in local_cores()):
            return
        self._done_at = self._done_at or time.monotonic()
        waited_for = (t for t in threading.enumerate() if not t.daemon and t is not threading.main_thread())
        counts: dict[object, int] = {thread: _written(thread) for thread in waited_for}
        has_writer, limits = bool(counts), local_cores()[0].job.limits
        if any(count > self._most.get(key, count) for key, count in counts.items()):
            self._wrote_at = time.monotonic()
        is_writing = time.monotonic() - self._wrote_at < limits.exit / 2
        local_cores()[0].slot[c.UNFINISHED] = is_writing or bool(has_writer and _unclosed_files(psutil.Process()))
        counts["sockets"] = sum(core.slot[c.TRANSFERS] for core in local_cores())
        has_written = any(count > self._most.get(key, count) for key, count in counts.items())
        self._most = {key: max(count, self._most.get(key, count)) for key, count in counts.items()}
        if has_written and time.monotonic() - self._done_at < limits.writing:
            local_cores()[0].slot[c.TICKS] += 1


def _programs() -> dict[int, tuple[str, object]]:
    """Returns, by pid, each descendant's command and a mark that changes while it works."""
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


def wait_for_programs(job_process: Core) -> None:
    """Waits, within limits, for the programs that the cell has left running.

    The job process has adopted those of its cores.
    """
    limits, start = job_process.job.limits, time.monotonic()
    seen, worked_at = None, start
    while programs := _programs():
        now = time.monotonic()
        seen, worked_at = programs, worked_at if programs == seen else now
        if now - worked_at > limits.exit or now - start > limits.writing:
            commands = ", ".join(
                f"`{command[:80]}`" for command in list(dict.fromkeys(command for command, _ in programs.values()))[:4]
            )
            message = f"The cell left {commands} running, which was ended {duration(now - start)} after it."
            fix = "wait for it in the cell, for example with `process.wait()`, or start it from an ordinary cell."
            if files := _files_of(programs):
                return job_process.emit(
                    e.Spoiled(finding("exit-stall", f"{message} {files[0]} is cut short.", fix=fix))
                )
            return job_process.warn(finding("exit-stall", message, fix=fix))
        job_process.slot[c.TICKS] += 1  # this has its own deadline
        time.sleep(0.02 if now - start < 1 else 0.2)
