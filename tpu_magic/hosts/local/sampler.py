"""Reads a job's counters, channels and processes into reports.

From /proc it reads whether a core without progress is working all the same, and the RAM of the job's processes, within
a small budget of CPU time.
"""

import mmap
import os
import re
import time
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from tpu_magic.faults import FaultGuard
from tpu_magic.ipc.channels import DUMP_SIGNAL, Channels, CounterFile, EventReader, Tail
from tpu_magic.machine.files import text_of
from tpu_magic.machine.memory import MemoryGauge
from tpu_magic.machine.processes import can_dump, proportional_size, request_dump, stat_fields
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import Sources, Stack, user_line
from tpu_magic.protocol.job import Mode
from tpu_magic.protocol.report import Reading, Report, SlotReport

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
# Where the system keeps a thread that waits for a program, or reads its output. "0" says nothing.
_FOR_A_PROGRAM = re.compile(r"^0$|do_wait|pipe|poll|select")
# Reading a process's PSS walks its page tables, at some milliseconds each time.
_PSS_SHARE_OF_CPU = 0.005
_PSS_EVERY = 1.0
_RAM_EVERY, _MEMORY_EVERY, _ACTIVITY_EVERY = 0.5, 0.25, 1.0
# A slot without progress for this long has its collective log and its activity read.
_STILL = 0.3
# Of a flood, one read takes only the end.
_MOST_BYTES = 8 * 2**20
_ACTIVITY = "measuring the cores' activity"


def read_activity(now: float, slot: Sequence[int], children: list[int]) -> Reading:
    """Reads a core's CPU time and I/O from /proc. `slot` is its live counters.

    Repeated output is counted before it is written, and that count is read afterwards, so it never passes for I/O.
    """
    process = f"/proc/{slot[c.PID]}"
    task = f"{process}/task/{slot[c.THREAD_ID]}"
    asleep_in = text_of(f"{task}/wchan")
    programs = {child for child in children if not _is_a_worker(child, process)}
    return Reading(
        at=now,
        thread_cpu=_cpu(task),
        process_cpu=_cpu(process),
        children_cpu=sum(_cpu(f"/proc/{child}") for child in children),
        process_bytes=_bytes(process) - slot[c.REPEATED_BYTES] - slot[c.BACKGROUND_BYTES],
        thread_bytes=_bytes(task) - slot[c.REPEATED_BYTES],
        marks=(slot[c.TRANSFERS], *((child, _bytes(f"/proc/{child}")) for child in children if child not in programs)),
        stopped=stat_fields(f"{process}/stat")[:1] in (["T"], ["t"]),
        waits_for_lock=None if asleep_in == "0" else "futex" in asleep_in,
        program_bytes=sum(_bytes(f"/proc/{child}") for child in programs),
        waits_for_program=slot[c.WAIT] == c.FOR_DATA or not asleep_in or bool(_FOR_A_PROGRAM.search(asleep_in)),
        polls=slot[c.POLLS],
    )


def _is_a_worker(child: int, core: str) -> bool:
    """Returns whether the child is a fork of the core, or a process of its pool."""
    command = text_of(f"/proc/{child}/cmdline")
    return command == text_of(f"{core}/cmdline") or "multiprocessing" in command or "loky" in command


def _cpu(directory: str) -> float:
    return sum(map(int, stat_fields(f"{directory}/stat")[11:13])) / _TICKS_PER_SECOND


def _bytes(directory: str) -> int:
    rows = (line.split() for line in text_of(f"{directory}/io").splitlines())
    return sum(int(count) for name, count in rows if name in ("rchar:", "wchar:", "read_bytes:"))


@dataclass
class _Process:
    """Holds one process of the job, and the last reading of its memory."""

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
        """Returns all descendants, without the subtrees of `excluded`."""
        direct = [child for child, p in self._members.items() if p.parent == pid and child not in excluded]
        return direct + [below for child in direct for below in self.children(child, excluded)]

    def ram(self, pids: list[int] | None = None) -> int:
        return sum(p.estimate for pid, p in self._members.items() if pids is None or pid in pids)


def _private_size(pid: int) -> int:
    pages = text_of(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


class Sampler:
    """Builds one job's reports. Each measurement has its own pace, and a fault in one leaves the others alone."""

    def __init__(self, channels: Channels) -> None:
        self.counter_file, self._launched_ns = CounterFile(channels.counter_file), time.monotonic_ns()
        self.read_events = EventReader(channels.events).read
        self._stdout, self._stderr, self._dumps = ([*map(Tail, fds)] for fds in zip(*channels.streams, strict=True))
        self._emit = channels.emit
        self._fault_guard = FaultGuard(lambda *fault: channels.emit(e.JOB_PROCESS, e.Faulted(*fault)))
        self._gauge = MemoryGauge()
        self._kills, self._memory = self._gauge.kills(), self._gauge.read()
        self._tree: ProcessTree | None = None
        # By slot: its progress, since when it has stood there, and whether its collective log was reported since.
        self._standing: dict[int, tuple[tuple[int, ...], float, bool]] = {}
        self._ram = [(0, 0)] * len(self.counter_file.slots)
        self._due = {pace: time.monotonic() + pace for pace in (_RAM_EVERY, _MEMORY_EVERY, _ACTIVITY_EVERY)}

    def start_over(self, mode: Mode) -> None:
        """Clears the counters for the next cell, while the cores are idle."""
        self._launched_ns, self._kills = time.monotonic_ns(), self._gauge.kills()
        *cores, job_process = self.counter_file.slots
        for slot in cores if mode == "cores" else [job_process]:
            for counter in set(range(c.COLLECTIVE_LOG)).difference(c.LASTING):
                slot[counter] = c.Stage.LOADING if counter == c.STAGE else 0
        if mode == "cores":
            job_process[c.COMMAND] = job_process[c.STOP_AT] = 0
        for slot in () if mode == "cores" else cores:  # those of a spawn, which have exited
            for counter in set(range(c.COLLECTIVE_LOG)) - {c.ANSWERS}:
                slot[counter] = 0

    def _is_due(self, pace: float, now: float) -> bool:
        if is_due := now >= self._due[pace]:
            self._due[pace] = now + pace
        return is_due

    def report(
        self,
        events: list[tuple[int, e.Event]],
        sources: Sources,
        job_pid: int | None = None,
        exact_ram: bool = False,
        *,
        is_idle: bool = False,
    ) -> Report:
        """Returns a report of the job as it stands. Without `job_pid` there are no processes to measure."""
        now = time.monotonic()
        if job_pid and (self._is_due(_RAM_EVERY, now) or exact_ram or (is_idle and not self._tree)):
            self._fault_guard.call("measuring the RAM", self._measure_ram, job_pid, now, exact_ram)
        if self._is_due(_MEMORY_EVERY, now):
            self._memory = self._fault_guard.call("reading the free RAM", self._gauge.read) or self._memory
        reads_activity = bool(job_pid) and self._is_due(_ACTIVITY_EVERY, now)
        dead = {event.pid for _, event in events if isinstance(event, e.Exited)}
        has_failed = dead or any(isinstance(event, e.Raised) for _, event in events)
        return Report(
            slots=tuple(
                self._read_slot(at, now, reads_activity, is_idle) for at in range(len(self.counter_file.slots))
            ),
            events=(*(dump for pid in dead for dump in self._dumped(pid, sources)), *events),
            memory=self._memory,
            ram=self._tree.ram() if self._tree else 0,
            is_ram_exact=exact_ram,
            has_oom_kill=bool(has_failed) and self._gauge.kills() != self._kills,
            sees_activity=_ACTIVITY not in self._fault_guard.turned_off,
            launched_ns=self._launched_ns,
            now_ns=time.monotonic_ns(),
        )

    def _read_slot(self, at: int, now: float, reads_activity: bool, is_idle: bool) -> SlotReport:
        slot = self.counter_file.slots[at]
        # The output is read first, since a core counts its repeated output before it writes it.
        output = (b"", b"") if is_idle else (self._stdout[at].read(_MOST_BYTES), self._stderr[at].read(_MOST_BYTES))
        counters = slot[: c.COLLECTIVE_LOG].tolist()
        progress, pid = tuple(counters[field] for field in c.PROGRESS), counters[c.PID]
        known, since, has_collective_log = self._standing.get(at, ((), now, False))
        is_still = progress == known and now - since > _STILL
        self._standing[at] = (progress, since if progress == known else now, is_still)
        reading = None
        if is_still and reads_activity and pid:
            reading = self._fault_guard.call(_ACTIVITY, read_activity, now, slot, self._children(pid))
        return SlotReport(
            counters,
            *output,
            _latest_calls(slot, counters[c.COLLECTIVES]) if is_still and not has_collective_log else (),
            reading,
            *self._ram[at],
            is_running=not (is_idle or counters[c.COMMAND]) or _is_running(pid),
        )

    def _children(self, pid: int) -> list[int]:
        return self._tree.children(pid, {slot[c.PID] for slot in self.counter_file.slots}) if self._tree else []

    def _measure_ram(self, job_pid: int, now: float, exact: bool) -> None:
        self._tree = tree = self._tree or ProcessTree(job_pid)
        tree.refresh(now, exact=exact)
        for at, slot in enumerate(self.counter_file.slots):
            children = tree.ram(self._children(slot[c.PID])) if slot[c.PID] else 0
            self._ram[at] = (tree.ram([slot[c.PID]]) + children, children)

    def _read_dumps(self, pid: int, sources: Sources) -> dict[int, Stack]:
        """Returns the stacks that faulthandler has written for the process, or its forks, since the last call."""
        tails = (tail for tail, slot in zip(self._dumps, self.counter_file.slots, strict=True) if slot[c.PID] == pid)
        return sources.dumped_stacks("".join(tail.text() for tail in tails))

    def _dumped(self, pid: int, sources: Sources) -> Iterator[tuple[int, e.StacksDumped]]:
        stacks = self._read_dumps(pid, sources)
        for at, slot in enumerate(self.counter_file.slots):
            if slot[c.PID] == pid and (own := stacks.get(slot[c.THREAD_IDENT])) is not None:
                yield at, e.StacksDumped(own, has_crashed=own is stacks.get(0))

    def dump_stacks(self, frozen: Sequence[int], starved: Sequence[int], sources: Sources) -> None:
        """Gets stacks by signal. Use it only for a certain hang: a dump can crash a process that runs Python."""

        def ask(pid: int) -> None:
            request_dump(pid, DUMP_SIGNAL, lambda: any(tail.has_news() for tail in self._dumps))

        for pid in {self.counter_file.slots[at][c.PID] for at in frozen}:
            ask(pid)
            for at, dump in self._dumped(pid, sources):
                self._emit(at, e.StacksDumped(dump.own))
        for at in starved:
            pid, stacks = self.counter_file.slots[at][c.PID], []
            for worker in filter(lambda child: can_dump(child, DUMP_SIGNAL), self._children(pid)[:8]):
                ask(worker)
                stacks.append(self._read_dumps(pid, sources).get(0, ()))
            self._emit(at, e.StacksDumped(workers=tuple(filter(user_line, stacks))))


def _is_running(pid: int) -> bool:
    return stat_fields(f"/proc/{pid}/stat")[:1] not in ([], ["Z"], ["T"], ["t"])


def _latest_calls(slot: memoryview, count: int) -> list[int]:
    ring, end = slot[c.COLLECTIVE_LOG :].tolist(), count % c.COLLECTIVE_LOG_LENGTH
    return ring[:count] if count <= c.COLLECTIVE_LOG_LENGTH else ring[end:] + ring[:end]
