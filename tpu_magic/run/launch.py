"""A set of live cores, and the cells that run on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

from tpu_magic.hosts.host import Host
from tpu_magic.protocol import states
from tpu_magic.protocol.job import Cell, Job
from tpu_magic.protocol.outcome import Button, Ending
from tpu_magic.watch.monitor import Decision, Monitor

_TICK = 0.1


class Launch:
    """Carries reports from the Host to the Monitor, and decisions back. Leaving its block stops the cores."""

    def __init__(self, host: Host, job: Job, show: Callable[[Decision], None]) -> None:
        self.host, self.job, self._show = host, job, show
        self.state: states.State = "starting"
        self.monitor: Monitor | None = None

    def __enter__(self) -> Launch:
        self.host.start(self.job)
        self.state = states.after(self.state, "start")
        return self

    def run(
        self,
        cell: Cell,
        inputs: BinaryIO,
        monitor: Monitor,
        interrupted: Callable[[], int],
        pressed: Callable[[], Button | None] = lambda: None,
    ) -> Ending:
        self.state, self.monitor = states.after(self.state, "submit"), monitor
        self.host.submit(cell, inputs)
        decision = Decision([])
        while not decision.ending:
            if decision.wants == "stacks":
                self.host.dump_stacks(*monitor.suspects())
            elif decision.wants == "cores ended":
                self.host.end_cores()
            is_urgent = decision.wants in ("stacks", "exact RAM") or interrupted()
            self.report = self.host.poll(0 if is_urgent else _TICK, exact_ram=decision.wants == "exact RAM")
            decision = monitor.update(self.report, self.job.clock(), pressed(), bool(interrupted()))
            self._show(decision)
        self.state = states.after(self.state, "break" if decision.ending.diagnosis else "finish")
        return decision.ending

    def listen(self, timeout: float) -> None:
        """After a cell's ending, for a rescue."""
        assert self.monitor
        self.report = self.host.poll(timeout)
        self._show(self.monitor.wind_down(self.report, final=False))

    def __exit__(self, *_: object) -> None:
        is_clean, self.state = self.state == "idle", states.after(self.state, "stop")
        self.report = self.host.stop(is_clean=is_clean)
        if self.monitor:
            self._show(self.monitor.wind_down(self.report, final=True))
