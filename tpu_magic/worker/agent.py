"""The threads that tell the kernel how a worker process is doing."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tpu_magic.wire import board as b
from tpu_magic.wire.frames import user_line
from tpu_magic.worker.leftovers import WritingThreads
from tpu_magic.worker.orders import follow_orders
from tpu_magic.worker.seat import Seat, seat_of, seats
from tpu_magic.worker.stacks import where_threads_are
from tpu_magic.xla import runtime

_BEAT = 0.1
_FETCH_EVERY = 0.25
_HBM_EVERY = 2.0
# Stacks matter when nothing moves; while training they only say where a core was last seen.
_STACK_WHEN_QUIET = 0.5
_STACK_WHEN_MOVING = 5.0


def start_agent(*chores: Callable[[], None]) -> None:
    # Whatever touches the device can block with it, and must not stop the heartbeat.
    _repeat(_BEAT, _beat, _Compiles().update, _Stacks().update, follow_orders, WritingThreads().update, *chores)
    _repeat(_FETCH_EVERY, _publish_scalars, _Hbm().update)


def _repeat(interval: float, *chores: Callable[[], None]) -> None:
    def loop() -> None:
        while True:
            time.sleep(interval)
            for chore in chores:
                with contextlib.suppress(Exception):  # a fault in watching must not reach the training
                    chore()

    threading.Thread(target=loop, name="tpu_magic-agent", daemon=True).start()


def _beat() -> None:
    for seat in seats():
        seat.slot[b.HEARTBEAT] += 1


def _publish_scalars() -> None:
    for seat in seats():
        seat.scalars.publish()


def publish_compiles(seat: Seat) -> int:
    """Returns how many compiles of the process are over."""
    count, seat.slot[b.COMPILE_NS] = runtime.finished_compiles()
    seat.slot[b.COMPILES], seat.slot[b.CACHE_HITS] = count, runtime.cache_hits()
    return count


class _Compiles:
    """XLA counts a compile as it starts, and times it as it ends."""

    def __init__(self) -> None:
        self._started = self._finished = self._running = self._steps_then = 0

    def update(self) -> None:
        started = runtime.started_compiles()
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


class _Hbm:
    def __init__(self) -> None:
        self._due = 0.0

    def update(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _HBM_EVERY
            for index, seat in enumerate(seats()):
                # A `once` cell may start the runtime at any moment, and a finished compile is the sign that it has.
                is_up = not seat.is_body or seat.slot[b.COMPILES]
                if is_up and seat.slot[b.STAGE] == b.Stage.RUNNING and not seat.job.layout.virtual:
                    seat.slot[b.HBM_USED], seat.slot[b.HBM_LIMIT] = runtime.device_memory(index)


@dataclass
class _Seen:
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
            progress = (seat.slot[b.STEPS], seat.slot[b.TICKS], seat.slot[b.COLLECTIVES])
            interval = _STACK_WHEN_QUIET if progress == seen.progress else _STACK_WHEN_MOVING
            seen.progress = progress
            if now - seen.sampled_at >= interval:
                seen.sampled_at, stacks = now, _sample(seat)
                if stacks != seen.stacks:
                    seen.stacks = stacks
                    seat.emit("stack", **stacks)


def _sample(seat: Seat) -> dict[str, Any]:
    places, own = where_threads_are(), seat.slot[b.THREAD_IDENT]
    helpers = [
        seat.job.sources.live_stack(places.get(thread.ident or 0, []))
        for thread in threading.enumerate()[:64]
        if thread.ident != own and seat_of(thread) is seat
    ]
    stack = seat.job.sources.live_stack(places.get(own, []))
    return {"stack": stack, "helpers": [helper for helper in helpers if user_line(helper)]}
