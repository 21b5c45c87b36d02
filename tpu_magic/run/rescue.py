"""Takes what was trained from a live core, before a run that did not succeed is ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence

from tpu_magic.host.processes import stat_fields
from tpu_magic.limits import Limits
from tpu_magic.wire import board as b

# A core that has not moved for this long is blocked, and so as good as held. One that moves gets the second.
_STILL, _TO_HOLD = 0.7, 2.0
# For an interrupt to arrive. A core inside optimizer.step() is left alone for three seconds.
_TO_INTERRUPT = 4.0
_GIVERS_TRIED = 2
_PARKED = (b.Stage.DONE, b.Stage.FAILED)


class Rescue:
    """`tick` waits a moment, reads the news, and says whether to go on. `has_all` says whether the results are in."""

    def __init__(
        self, slots: Sequence[memoryview], limits: Limits, tick: Callable[[], bool], has_all: Callable[[], bool]
    ) -> None:
        self._slots, self._limits, self._tick, self._has_all = slots, limits, tick, has_all
        self._body = slots[-1]
        self._end = time.monotonic() + limits.rescue
        self._is_called_off = False
        # By slot: its heartbeat and its progress, each with the time at which it last changed.
        self._marks: dict[tuple[int, str], tuple[object, float]] = {}

    def run(self, *, unwinding: bool) -> bool:
        """With `unwinding`, the cell gets a KeyboardInterrupt first. Returns whether that reached every core."""
        stop_at = max(slot[b.STEPS] for slot in self._active()) + 1
        for slot in self._slots:
            slot[b.STOP_AT], slot[b.ORDER] = stop_at, b.UNWIND if unwinding else b.HOLD
        arrived = self._unwind() if unwinding else self._hold()
        self._take()
        if unwinding and self._body[b.STAGE] == b.Stage.SPAWNING and self._body[b.HAS_PROGRAM]:
            self._end_cores()
            self._wait(lambda: self._body[b.STAGE] in _PARKED or not self._is_alive(self._body), self._limits.unwind)
        return arrived

    def _active(self) -> list[memoryview]:
        if self._body[b.STAGE] != b.Stage.SPAWNING:
            return [self._body]
        return [slot for slot in self._slots[:-1] if slot[b.PID]] or [self._body]

    def _since(self, slot: memoryview, name: str, mark: object) -> float:
        key, now = (id(slot), name), time.monotonic()
        if key not in self._marks or self._marks[key][0] != mark:
            self._marks[key] = (mark, now)
        return now - self._marks[key][1]

    def _is_alive(self, slot: memoryview) -> bool:
        """Whether its agent can still answer."""
        is_running = stat_fields(f"/proc/{slot[b.PID]}/stat")[:1] not in ([], ["Z"], ["T"], ["t"])
        return is_running and self._since(slot, "beat", slot[b.HEARTBEAT]) < self._limits.silent_rescuer

    def _still_for(self, slot: memoryview) -> float:
        mark = (slot[b.STEPS], slot[b.TICKS], slot[b.COLLECTIVES], slot[b.GIVE], slot[b.COMPILING] and time.monotonic())
        return self._since(slot, "progress", mark)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        end = min(self._end, time.monotonic() + seconds)
        while not condition():
            self._is_called_off = self._is_called_off or not self._tick()
            if self._is_called_off or time.monotonic() > end:
                return False
        return True

    def _running(self) -> list[memoryview]:
        return [slot for slot in self._active() if slot[b.STAGE] == b.Stage.RUNNING and self._is_alive(slot)]

    def _unwind(self) -> bool:
        arrived = self._wait(lambda: all(slot[b.UNWINDING] for slot in self._running()), _TO_INTERRUPT)
        self._wait(lambda: not any(slot[b.UNWINDING] for slot in self._running()), self._limits.unwind)
        return arrived or self._is_called_off

    def _hold(self) -> bool:
        def is_at_rest(slot: memoryview) -> bool:
            return bool(slot[b.STAGE] in _PARKED or slot[b.HELD]) or self._still_for(slot) > _STILL

        self._wait(lambda: all(map(is_at_rest, self._givers()[:1])), _TO_HOLD)
        return True

    def _givers(self) -> list[memoryview]:
        """On a TPU, the weights of a core that is ahead wait for a collective that will never end."""
        able = (slot for slot in self._active() if slot[b.HAS_PROGRAM] and self._is_alive(slot))
        return sorted(able, key=lambda slot: (slot[b.IN_STEP], slot[b.COLLECTIVES], slot[b.RANK]))

    def _take(self) -> None:
        if self._has_all() or self._is_called_off:
            return
        givers = self._givers()
        for slot in self._active():
            slot[b.GIVE] = b.GIVE_SHARDS
        for giver in givers[:_GIVERS_TRIED]:
            giver[b.GIVE] = b.GIVE_ALL

            def is_over(giver: memoryview = giver) -> bool:
                is_stuck = self._still_for(giver) > self._limits.stuck_rescuer
                return self._has_all() or giver[b.GIVE] == b.GIVEN or is_stuck or not self._is_alive(giver)

            self._wait(is_over, self._limits.rescue)
            self._tick()
            if self._has_all() or giver[b.GIVE] == b.GIVEN or self._is_called_off:
                return

    def _end_cores(self) -> None:
        """The cell waits for them in its spawn, and unwinds once they are gone."""
        for pid in {slot[b.PID] for slot in self._active()} - {self._body[b.PID]}:
            with contextlib.suppress(ProcessLookupError):
                if stat_fields(f"/proc/{pid}/stat")[1:2] == [str(self._body[b.PID])]:
                    os.kill(pid, signal.SIGKILL)
