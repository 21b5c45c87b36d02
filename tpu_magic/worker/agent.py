"""The threads that tell the kernel how a worker process is doing."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import user_line
from tpu_magic.worker.debugger import examine_failures
from tpu_magic.worker.leftovers import WritingThreads
from tpu_magic.worker.orders import follow_orders
from tpu_magic.worker.seat import Seat, seat_of, seats
from tpu_magic.worker.stacks import where_threads_are

_BEAT = 0.1
_FETCH_EVERY = 0.25
_HBM_EVERY = 2.0
# Stacks matter when nothing moves; while training they only say where a core was last seen.
_STACK_WHEN_QUIET = 0.5
_STACK_WHEN_MOVING = 5.0
_Chores = dict[str, Callable[[], None]]


def start_agent(seat: Seat, *duties: Callable[[], None]) -> None:
    """`seat` is the process's first. Whatever touches the device can block with it, and must not stop the heartbeat."""
    always = {
        "counting heartbeats": _beat,
        "opening the debugger": examine_failures,
        **{f"minding the job's processes ({at})": duty for at, duty in enumerate(duties, 1)},
    }
    quick = {
        "counting compiles": _Compiles().update,
        "counting graphs": _Graphs().update,
        "reading stacks": _Stacks().update,
        "following the kernel's orders": follow_orders,
        "watching leftover threads": WritingThreads().update,
    }
    _repeat(seat, _BEAT, {**always, **quick}, always)
    _repeat(seat, _FETCH_EVERY, {"fetching values to plot": _publish_scalars, "measuring HBM": _Hbm().update}, {})


def _repeat(seat: Seat, interval: float, chores: _Chores, when_idle: _Chores) -> None:
    def loop() -> None:
        while True:
            time.sleep(interval)
            for activity, chore in (when_idle if seat.shared.is_idle() else chores).items():
                with seat.fuses.surviving(activity):  # the watchdog would misread one that had stopped
                    chore()

    threading.Thread(target=loop, name="tpu_magic-agent", daemon=True).start()


def _beat() -> None:
    for seat in seats():
        seat.slot[b.HEARTBEAT] += 1


def _publish_scalars() -> None:
    for seat in seats():
        if seat.runtime.reads_in_the_background():
            seat.scalars.publish()
        else:
            seat.scalars.publish_numbers()


def publish_compiles(seat: Seat) -> int:
    """Returns how many compiles of the process are over."""
    totals = seat.runtime.finished_compiles()
    if totals[0] < seat.compiled_before[0]:  # the cell has cleared the metrics
        seat.compiled_before = (0, 0, 0)
    for counter, total, before in zip(
        (b.COMPILES, b.COMPILE_NS, b.CACHE_HITS), totals, seat.compiled_before, strict=True
    ):
        seat.slot[counter] = max(0, total - before)
    return totals[0]


def count_compiles_from_here(seat: Seat) -> None:
    seat.compiled_before = seat.runtime.finished_compiles()
    publish_compiles(seat)


class _Compiles:
    """XLA counts a compile as it starts, and times it as it ends."""

    def __init__(self) -> None:
        self._started = self._finished = self._running = self._steps_then = 0

    def update(self) -> None:
        started = seats()[0].runtime.started_compiles()
        if started == self._started and not self._running:
            return
        finished = max(publish_compiles(seat) for seat in seats())
        # Deltas, because the cell may clear the counters, and some compiles are timed but not counted.
        self._running = max(0, self._running + (started - self._started) - max(0, finished - self._finished))
        # One that failed never ends in the counters. Two further steps on every core show that it is over.
        steps = min(seat.slot[b.STEPS] for seat in seats())
        if started != self._started:
            self._steps_then = max(seat.slot[b.STEPS] for seat in seats())
        elif steps >= self._steps_then + 2:
            self._running = 0
        self._started, self._finished = started, finished
        for seat in seats():
            seat.slot[b.COMPILING] = self._running


class _Graphs:
    """A device may be many steps behind its host. Asking is not free, so it is asked only while the host stands."""

    def __init__(self) -> None:
        self._progress: list[tuple[int, int]] = []
        self._finished: int | None = None

    def update(self) -> None:
        before, self._progress = self._progress, [(seat.slot[b.STEPS], seat.slot[b.TICKS]) for seat in seats()]
        earlier, self._finished = self._finished, None
        if before == self._progress:
            self._finished = seats()[0].runtime.finished_graphs()
        if earlier is None or self._finished is None:
            for seat in seats():
                seat.background_graphs = 0
            return
        ended = max(0, self._finished - earlier)  # the cell may clear the metrics
        for seat in seats():
            excused = min(ended, seat.background_graphs)
            seat.background_graphs, ended = seat.background_graphs - excused, ended - excused
        for seat in seats():
            seat.slot[b.GRAPHS] += ended


class _Hbm:
    """Puts each core's device memory on the board."""

    def __init__(self) -> None:
        self._due = 0.0

    def update(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _HBM_EVERY
            for index, seat in enumerate(seats()):
                # A `once` cell may start the runtime at any moment, and a finished compile is the sign that it has.
                is_up = not seat.is_body or seat.slot[b.COMPILES] or seat.compiled_before[0]
                if is_up and seat.slot[b.STAGE] == b.Stage.RUNNING and not seat.job.layout.virtual:
                    seat.slot[b.HBM_USED], seat.slot[b.HBM_LIMIT] = seat.runtime.device_memory(index)


@dataclass
class _Seen:
    """What was last sent about one core."""

    progress: Any = None
    sampled_at: float = 0.0
    stacks: Any = None


class _Stacks:
    """Sends each core's stacks when they change."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}

    def update(self) -> None:
        now = time.monotonic()
        for seat in seats():
            seen = self._seen.setdefault(seat.index, _Seen())
            progress = (seat.slot[b.STEPS], seat.slot[b.TICKS], seat.slot[b.COLLECTIVES], seat.slot[b.GRAPHS])
            interval = _STACK_WHEN_QUIET if progress == seen.progress else _STACK_WHEN_MOVING
            seen.progress = progress
            if now - seen.sampled_at >= interval:
                seen.sampled_at, stacks = now, _sample(seat)
                if stacks != seen.stacks:
                    seen.stacks = stacks
                    seat.emit(stacks)


def _sample(seat: Seat) -> e.StacksSeen:
    places, own = where_threads_are(), seat.slot[b.THREAD_IDENT]
    helpers = [
        seat.cell.sources.live_stack(places.get(thread.ident or 0, []))
        for thread in threading.enumerate()[:64]
        if thread.ident != own and seat_of(thread) is seat
    ]
    stack = seat.cell.sources.live_stack(places.get(own, []))
    return e.StacksSeen(stack, tuple(filter(user_line, helpers)))
