"""Defines what a host says about its cores at one moment. It is plain data, to cross a network. Sizes are bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tpu_magic.protocol.events import Event
from tpu_magic.protocol.snapshot import Memory


@dataclass(frozen=True)
class Reading:
    """Holds the CPU seconds and the I/O that a core has used so far, less its background and repeated output."""

    at: float
    thread_cpu: float
    process_cpu: float
    children_cpu: float
    process_bytes: int
    thread_bytes: int
    # Any change in these is work: socket calls, who the children are, and their I/O.
    marks: tuple[object, ...]
    stopped: bool
    # None for a thread that was caught awake.
    waits_for_lock: bool | None
    # Of the other programs that it has started, which are not among the marks.
    program_bytes: int = 0
    waits_for_program: bool = False
    polls: int = 0


@dataclass(frozen=True)
class SlotReport:
    """Describes one core, or the job process. Output, the collective log and a reading are each reported once."""

    # Laid out as in `counters.py`, up to the collective log.
    counters: Sequence[int]
    stdout: bytes = b""
    stderr: bytes = b""
    # These two only while it makes no progress.
    collective_log: Sequence[int] = ()
    reading: Reading | None = None
    # Of the process with its children, and of the children alone.
    ram: int = 0
    children_ram: int = 0
    # Looked at only once the kernel has given a command.
    is_running: bool = True


@dataclass(frozen=True)
class Report:
    """Holds all that is new since the last report. `Layout` says which slot is whose."""

    slots: tuple[SlotReport, ...]
    # In the order in which they happened, each with its slot.
    events: tuple[tuple[int, Event], ...] = ()
    # On a pod, each of these three is that of the host where it is worst.
    memory: Memory | None = None
    ram: int = 0
    is_ram_exact: bool = False
    # Whether the system has killed anything for lack of RAM. Looked at only once something has failed.
    has_oom_kill: bool = False
    # False once the host cannot take readings.
    sees_activity: bool = True
    # Whether the launcher has imported the backend, and whether it has forked the job.
    is_warm: bool = True
    has_job: bool = True
    # On the clock of the counter STARTED_NS.
    launched_ns: int = 0
    now_ns: int = 0
