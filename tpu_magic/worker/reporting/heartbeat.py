"""Runs the threads that tell the kernel how a worker process is doing."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import user_line
from tpu_magic.worker.commands import follow_commands
from tpu_magic.worker.core import Core, core_of, local_cores
from tpu_magic.worker.debugging.debugger import examine_failures
from tpu_magic.worker.process_exit import WritingThreads
from tpu_magic.worker.reporting.stacks import where_threads_are

_BEAT = 0.1
_FETCH_EVERY = 0.25
_HBM_EVERY = 2.0
# Stacks matter when nothing moves; while training they only say where a core was last seen.
_STACK_WHEN_QUIET = 0.5
_STACK_WHEN_MOVING = 5.0
_Tasks = dict[str, Callable[[], None]]


def start_heartbeat(core: Core, *duties: Callable[[], None]) -> None:
    """Starts the two threads of a process, whose first core is `core`.

    Whatever touches the device can block with it, and so has a thread apart from the heartbeat.
    """
    always = {
        "counting heartbeats": _beat,
        "opening the debugger": examine_failures,
        **{f"minding the job's processes ({at})": duty for at, duty in enumerate(duties, 1)},
    }
    quick = {
        "counting compiles": _Compiles().update,
        "counting graphs": _GraphCounter().update,
        "reading stacks": _Stacks().update,
        "following the kernel's commands": follow_commands,
        "watching leftover threads": WritingThreads().update,
    }
    _repeat(core, _BEAT, {**always, **quick}, always)
    _repeat(core, _FETCH_EVERY, {"fetching values to plot": _publish_scalars, "measuring HBM": _Hbm().update}, {})


def _repeat(core: Core, interval: float, tasks: _Tasks, when_idle: _Tasks) -> None:
    def loop() -> None:
        while True:
            time.sleep(interval)
            for activity, task in (when_idle if core.context.is_idle() else tasks).items():
                with core.fault_guard.surviving(activity):  # the watchdog would misread one that had stopped
                    task()

    threading.Thread(target=loop, name="tpu_magic-heartbeat", daemon=True).start()


def _beat() -> None:
    for core in local_cores():
        core.slot[c.HEARTBEAT] += 1


def _publish_scalars() -> None:
    for core in local_cores():
        if core.runtime.reads_in_the_background():
            core.scalars.publish()
        else:
            core.scalars.publish_numbers()


def publish_compiles(core: Core) -> int:
    """Returns how many compiles of the process are over."""
    totals = core.runtime.finished_compiles()
    if totals[0] < core.compiled_before[0]:  # the cell has cleared the metrics
        core.compiled_before = (0, 0, 0)
    for counter, total, before in zip(
        (c.COMPILES, c.COMPILE_NS, c.CACHE_HITS), totals, core.compiled_before, strict=True
    ):
        core.slot[counter] = max(0, total - before)
    return totals[0]


def publish_graphs(core: Core) -> None:
    """Writes how many graphs a core has run in this cell, and for how long. The backend counts by process."""
    totals = core.runtime.finished_graphs(), core.runtime.busy_ns(core)
    if totals[0] < core.ran_before[0]:  # the cell has cleared the metrics
        core.ran_before = (0, 0)
    for counter, total, before in zip((c.GRAPHS_RUN, c.BUSY_NS), totals, core.ran_before, strict=True):
        core.slot[counter] = max(0, total - before) // len(local_cores())


def count_compiles_from_here(core: Core) -> None:
    core.ran_before = core.runtime.finished_graphs(), core.runtime.busy_ns(core)
    core.compiled_before = core.runtime.finished_compiles()
    publish_compiles(core)


class _Compiles:
    """Tracks how many compiles are running. XLA counts a compile as it starts, and times it as it ends."""

    def __init__(self) -> None:
        self._started = self._finished = self._running = self._steps_then = 0

    def update(self) -> None:
        started = local_cores()[0].runtime.started_compiles()
        if started == self._started and not self._running:
            return
        finished = max(publish_compiles(core) for core in local_cores())
        # Deltas, because the cell may clear the counters, and some compiles are timed but not counted.
        self._running = max(0, self._running + (started - self._started) - max(0, finished - self._finished))
        # One that failed never ends in the counters. Two further steps on every core show that it is over.
        steps = min(core.slot[c.STEPS] for core in local_cores())
        if started != self._started:
            self._steps_then = max(core.slot[c.STEPS] for core in local_cores())
        elif steps >= self._steps_then + 2:
            self._running = 0
        self._started, self._finished = started, finished
        for core in local_cores():
            core.slot[c.COMPILING] = self._running


class _GraphCounter:
    """Counts the graphs that end as progress, since a device may be many steps behind its host.

    Asking is not free, so it asks only while the host stands still.
    """

    def __init__(self) -> None:
        self._progress: list[tuple[int, int]] = []
        self._finished: int | None = None

    def update(self) -> None:
        before, self._progress = self._progress, [(core.slot[c.STEPS], core.slot[c.TICKS]) for core in local_cores()]
        earlier, self._finished = self._finished, None
        if before == self._progress:
            self._finished = local_cores()[0].runtime.finished_graphs()
        if earlier is None or self._finished is None:
            for core in local_cores():
                core.background_graphs = 0
            return
        ended = max(0, self._finished - earlier)  # the cell may clear the metrics
        for core in local_cores():
            excused = min(ended, core.background_graphs)
            core.background_graphs, ended = core.background_graphs - excused, ended - excused
        for core in local_cores():
            core.slot[c.GRAPHS] += ended


class _Hbm:
    """Writes each core's device memory to the counters, and the graphs that it has run."""

    def __init__(self) -> None:
        self._due = 0.0

    def update(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _HBM_EVERY
            for index, core in enumerate(local_cores()):
                # A `once` cell may start the runtime at any moment, and a finished compile is the sign that it has.
                is_up = not core.is_job_process or core.slot[c.COMPILES] or core.compiled_before[0]
                if is_up and core.slot[c.STAGE] == c.Stage.RUNNING:
                    publish_graphs(core)
                    if not core.job.layout.virtual:
                        core.slot[c.HBM_USED], core.slot[c.HBM_LIMIT] = core.runtime.device_memory(index)


@dataclass
class _Seen:
    """Holds what was last sent about one core."""

    progress: Any = None
    sampled_at: float = 0.0
    stacks: Any = None


class _Stacks:
    """Sends each core's stacks when they change."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}

    def update(self) -> None:
        now = time.monotonic()
        for core in local_cores():
            seen = self._seen.setdefault(core.index, _Seen())
            progress = (core.slot[c.STEPS], core.slot[c.TICKS], core.slot[c.COLLECTIVES], core.slot[c.GRAPHS])
            interval = _STACK_WHEN_QUIET if progress == seen.progress else _STACK_WHEN_MOVING
            seen.progress = progress
            if now - seen.sampled_at >= interval:
                seen.sampled_at, stacks = now, _sample(core)
                if stacks != seen.stacks:
                    seen.stacks = stacks
                    core.emit(stacks)


def _sample(core: Core) -> e.StacksSeen:
    places, own = where_threads_are(), core.slot[c.THREAD_IDENT]
    helpers = [
        core.cell.sources.live_stack(places.get(thread.ident or 0, []))
        for thread in threading.enumerate()[:64]
        if thread.ident != own and core_of(thread) is core
    ]
    stack = core.cell.sources.live_stack(places.get(own, []))
    return e.StacksSeen(stack, tuple(filter(user_line, helpers)))
