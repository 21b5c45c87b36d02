"""Finds and ends the processes that we started, and no others.

One orphan would keep the TPU, so killing goes on until nothing is left, and a variable marks every worker in case its
parents have died. This module also asks a process for its stacks by signal, and tries in a fork what could crash.
"""

import contextlib
import ctypes
import faulthandler
import os
import re
import resource
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from tpu_magic.machine.files import text_of

# Every worker inherits this, so that strays can be told from strangers even after their parents died.
MARKER = "TPU_MAGIC_OWNER"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# Only a process that is stuck in a driver takes this long, even on a full machine.
_SECONDS_TO_ANSWER = 3


def adopt_orphans() -> None:
    """Makes any descendant that loses its parent, even after setsid, our child."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


@contextlib.contextmanager
def dying_with(parent: int) -> Iterator[None]:
    """Has this process killed if its parent dies in the block. Use it where we cannot poll and have no children."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    try:
        yield
    finally:
        prctl(_PR_SET_PDEATHSIG, 0, 0, 0, 0)


def wake_when_orphaned() -> None:
    """Has this process continued when its parent dies, which may have suspended it and left the clean-up to us."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT), 0, 0, 0)


def stat_fields(path: str) -> list[str]:
    """Returns the fields of a /proc stat file from the state onwards, or none if the task is gone."""
    return text_of(path).rpartition(")")[2].split()


def identity(pid: int) -> str | None:
    """Names a live process for good: its start tick tells it from a later one with the same pid."""
    fields = stat_fields(f"/proc/{pid}/stat")
    return f"{pid}.{fields[19]}" if fields and fields[0] != "Z" else None


def is_alive(owner: str) -> bool:
    pid = owner.partition(".")[0]
    return pid.isdigit() and identity(int(pid)) == owner


def new_marker() -> str:
    return f"{identity(os.getpid())}:{os.urandom(4).hex()}"


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def marked(wanted: Callable[[str], bool]) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            marker = process.environ().get(MARKER)
            if marker and pid != os.getpid() and wanted(marker):
                found.append(process)
    return found


def strays() -> list[psutil.Process]:
    """Returns the workers whose kernel is dead."""
    return [process for process in marked(lambda _: True) if is_stray(process)]


def owner_of(process: psutil.Process) -> str:
    """Returns the identity of the kernel whose worker this is, or "" for any other process."""
    with contextlib.suppress(psutil.Error, OSError):
        # A pid means nothing outside its namespace, so a container's live kernel would look dead.
        if os.readlink(f"/proc/{process.pid}/ns/pid") == os.readlink("/proc/self/ns/pid"):
            return str(process.environ().get(MARKER, "")).partition(":")[0]
    return ""


def is_stray(process: psutil.Process) -> bool:
    return bool(owner := owner_of(process)) and not is_alive(owner)


def kill_until_gone(find: Callable[[], list[psutil.Process]], timeout: float) -> list[int]:
    """Kills in rounds, since a process can fork between our look and its end. Returns the survivors."""
    deadline = time.monotonic() + timeout
    seen: set[psutil.Process] = set()
    targets: list[psutil.Process] = []
    while True:
        # Only a look that began after the last death shows that nobody is left.
        if not (targets := targets + [process for process in find() if process not in seen]):
            return []
        seen.update(targets)
        targets = list(filter(_still_holds_resources, targets))
        # In the order found, parents first, so that none runs on after the death of its child.
        for process in targets:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if time.monotonic() > deadline:
            return sorted(process.pid for process in targets)
        time.sleep(0.005 if targets else 0)


def kill_family(head: psutil.Process, timeout: float) -> list[int]:
    """Ends a process that adopts orphans, and all its descendants but the caller. Returns the survivors."""
    try:
        head.suspend()  # running, it could replace its children as fast as they die, or go on with the cell
    except psutil.Error:
        return []

    def members() -> list[psutil.Process]:
        return [process for process in descendants(head.pid) if process.pid != os.getpid()] if head.is_running() else []

    # The head goes last: without it, an orphan could not be found any more.
    return kill_until_gone(members, timeout) + kill_until_gone(lambda: [head], timeout)


def _still_holds_resources(process: psutil.Process) -> bool:
    try:
        # A process reads as a zombie once its main thread is dead, while others may still have the chip.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def proportional_size(pid: int) -> int:
    """Returns the PSS, in which a page that eight processes share counts an eighth, or 0 if the process is gone."""
    try:
        return int(psutil.Process(pid).memory_full_info().pss)
    except (psutil.Error, OSError):
        return 0


def request_dump(pid: int, signal: int, has_begun: Callable[[], bool]) -> None:
    """Signals a process to dump its stacks, and waits until the dump is whole.

    It is written line by line, and its thread blocks the signal until the end.
    """
    with contextlib.suppress(OSError):
        always_blocking, deadline = _threads_blocking(pid, signal), time.monotonic() + _SECONDS_TO_ANSWER
        os.kill(pid, signal)
        while time.monotonic() < deadline:
            if has_begun() and _threads_blocking(pid, signal) <= always_blocking:
                return
            time.sleep(0.01)


def can_dump(pid: int, signal: int) -> bool:
    """Returns whether it handles the signal. A fork of a core does; a program that the cell has started does not."""
    return _is_in_mask(Path(f"/proc/{pid}"), "SigCgt", signal)


def _threads_blocking(pid: int, signal: int) -> set[str]:
    return {task.name for task in Path(f"/proc/{pid}/task").iterdir() if _is_in_mask(task, "SigBlk", signal)}


def _is_in_mask(task: Path, name: str, signal: int) -> bool:
    mask = re.search(rf"{name}:\s*(\w+)", text_of(task / "status"))
    return bool(mask and int(mask[1], 16) >> (signal - 1) & 1)


def try_in_a_fork(question: Callable[[], object], seconds: int) -> int | None:
    """Calls `question` in a fork, where a crash does no harm.

    Returns 0 for yes, 1 for no or an exception, minus the signal that ended it, or None if the fork failed.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about forking a process with threads
            pid = os.fork()
    except OSError:
        return None
    if pid == 0:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)  # a fork can inherit a lock that nobody will release
            os._exit(0 if question() else 1)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
