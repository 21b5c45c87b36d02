"""Sends commands to the cores of a cell that is being ended, and waits for what they do."""

import time
from collections.abc import Callable, Sequence

from tpu_magic.protocol import counters as c
from tpu_magic.run.core_group import CoreGroup

PARKED = (c.Stage.DONE, c.Stage.FAILED)


class CommandSender:
    """Writes and reads the cores' counters. `goes_on` fetches the next report, and says whether to keep waiting."""

    def __init__(self, group: CoreGroup, goes_on: Callable[[], bool]) -> None:
        self._group, self._limits, self._goes_on = group, group.job.limits, goes_on
        self._cores, self._job_processes = range(group.job.layout.cores), list(group.job.layout.job_processes)
        self._end = time.monotonic() + self._limits.rescue
        self.is_called_off = False
        # By slot: its heartbeat and its progress, each with the time at which it last changed.
        self._marks: dict[tuple[int, str], tuple[object, float]] = {}

    def read(self, slot: int, counter: int) -> int:
        return self._group.report.slots[slot].counters[counter]

    def send_command(self, slots: Sequence[int], counter: int, value: int) -> None:
        self._group.host.send_command(slots, counter, value)
        self._group.listen(0)

    def active(self) -> list[int]:
        """Returns the slots that run the user's code: the cores during a spawn, and otherwise the job processes."""
        cores = self._cores if self.is_spawning() else ()
        return [slot for slot in cores if self.read(slot, c.PID)] or self._job_processes

    def _since(self, slot: int, name: str, mark: object) -> float:
        key, now = (slot, name), time.monotonic()
        if key not in self._marks or self._marks[key][0] != mark:
            self._marks[key] = (mark, now)
        return now - self._marks[key][1]

    def is_alive(self, slot: int) -> bool:
        """Says whether the slot's heartbeat thread can still answer."""
        is_running = self._group.report.slots[slot].is_running
        return is_running and self._since(slot, "beat", self.read(slot, c.HEARTBEAT)) < self._limits.silent_rescuer

    def still_for(self, slot: int) -> float:
        """Returns for how many seconds the slot has made no progress."""
        mark = [self.read(slot, counter) for counter in (c.STEPS, c.TICKS, c.COLLECTIVES, c.GRAPHS, c.SEND_RESULTS)]
        is_compiling = self.read(slot, c.COMPILING) and self.is_alive(slot)  # only the heartbeat clears COMPILING
        return self._since(slot, "progress", (mark, is_compiling and time.monotonic()))

    def wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        end = min(self._end, time.monotonic() + seconds)
        while not condition():
            self.is_called_off = self.is_called_off or not self._goes_on()
            if self.is_called_off or time.monotonic() > end:
                return False
        return True

    def of_active(self, counter: int) -> list[int]:
        return [self.read(slot, counter) for slot in self.active()]

    def is_spawning(self) -> bool:
        return any(self.read(job_process, c.STAGE) == c.Stage.SPAWNING for job_process in self._job_processes)
