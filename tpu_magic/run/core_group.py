"""Starts a group of cores, runs cells on it, and tracks its state.

A run has one group for each attempt. Kept cores are a group that outlives its run.

               ┌─────── resync ──────┐
               v                     │
starting ──> idle <──> running ──> broken
    └──────────┴──────────┴──────────┴──> stopped
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import BinaryIO, Literal

from tpu_magic.hosts.host import Host
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import Cell, Job, Layout
from tpu_magic.protocol.outcome import Button, Ending
from tpu_magic.protocol.report import Report
from tpu_magic.watch.monitor import Decision, Monitor

State = Literal["starting", "idle", "running", "broken", "stopped"]
Change = Literal["start", "submit", "finish", "break", "resync", "stop"]

TRANSITIONS: dict[State, dict[Change, State]] = {
    "starting": {"start": "idle", "stop": "stopped"},
    "idle": {"submit": "running", "stop": "stopped"},
    "running": {"finish": "idle", "break": "broken", "stop": "stopped"},
    # The cell has not ended on every core. They may still send their weights, or turn out to be in step.
    "broken": {"resync": "idle", "stop": "stopped"},
    "stopped": {},
}
# Seconds between polls. Each poll takes CPU time from the training, so a calm run gets fewer.
_QUICK_TICK, _TICK, _CALM_TICK = 0.03, 0.1, 0.5
_TICK_FOR_EACH_CORE = 0.002


def after(state: State, change: Change) -> State:
    if change not in TRANSITIONS[state]:
        raise RuntimeError(f"a group of cores that is {state} cannot {change}")
    return TRANSITIONS[state][change]


def usual_tick(layout: Layout) -> float:
    return min(_CALM_TICK, max(_TICK, layout.cores * _TICK_FOR_EACH_CORE))


class CoreGroup:
    """Starts a job's cores, runs cells on them under a Monitor, and stops them."""

    def __init__(self, host: Host, job: Job, *, keeps: bool = False) -> None:
        self.host, self.job, self._keeps = host, job, keeps
        self._show: Callable[[Decision], None] = _ignore
        self.state: State = "starting"
        self.monitor: Monitor | None = None
        # By slot, for the cores that are through with the cell and wait for the next.
        self.endings: dict[int, e.CellEnded] = {}
        # The first death of a process. On kept cores it may come between a cell's end and the next.
        self.death: e.Death | None = None

    @contextlib.contextmanager
    def opened(self, show: Callable[[Decision], None]) -> Iterator[None]:
        """Starts the cores if they are new. Inside the block, `show` gets each of the Monitor's decisions.

        Leaving the block stops the cores, unless they are to be kept and are at rest.
        """
        if self.state == "starting":
            self.host.start(self.job)
            self.state = after(self.state, "start")
        self._show, is_kept = show, False
        try:
            yield
            is_kept = self._keeps and self.is_at_rest
        finally:
            self._show = _ignore  # or kept cores would keep this run's inputs alive
            report = self._poll(0) if is_kept else self.stop()
            if self.monitor:
                show(self.monitor.wind_down(report, final=True))

    @property
    def has_all_endings(self) -> bool:
        return len(self.endings) == self.job.runners

    @property
    def is_at_rest(self) -> bool:
        """Says whether every core has ended the cell and waits for the next."""
        return self.state == "idle" and self.has_all_endings

    def _poll(self, timeout: float, *, exact_ram: bool = False) -> Report:
        self.report = self.host.poll(timeout, exact_ram=exact_ram)
        self.endings.update({slot: event for slot, event in self.report.events if isinstance(event, e.CellEnded)})
        self.death = self.death or _death_in(self.report)
        return self.report

    def run(
        self,
        cell: Cell,
        inputs: BinaryIO,
        monitor: Monitor,
        interrupted: Callable[[], int],
        pressed: Callable[[], Button | None] = lambda: None,
        is_in_demand: Callable[[], bool] = lambda: False,
    ) -> Ending:
        """Submits the cell, and gives each report to the Monitor until that declares an ending."""
        self.state, self.monitor, self.endings = after(self.state, "submit"), monitor, {}
        self.host.submit(cell, inputs)
        decision = Decision([])
        while not decision.ending:
            if decision.wants == "stacks":
                self.host.dump_stacks(*monitor.suspects())
            elif decision.wants == "cores ended":
                self.host.end_cores()
            is_urgent = decision.wants in ("stacks", "exact RAM") or interrupted()
            tick = _QUICK_TICK if is_in_demand() else _CALM_TICK if decision.is_calm else usual_tick(self.job.layout)
            report = self._poll(0 if is_urgent else tick, exact_ram=decision.wants == "exact RAM")
            decision = monitor.update(report, self.job.clock(), pressed(), bool(interrupted()))
            self._show(decision)
        self.state = after(self.state, "break" if decision.ending.diagnosis else "finish")
        return decision.ending

    def listen(self, timeout: float) -> None:
        """Reads and passes on one more report after a cell's ending, for a rescue or the debugger."""
        assert self.monitor
        self._show(self.monitor.wind_down(self._poll(timeout), final=False))

    def look(self) -> Report:
        """Reads a report from kept cores between two cells."""
        self.report = self.host.look()
        self.death = self.death or _death_in(self.report)
        return self.report

    def note_resynced(self) -> None:
        if self.state == "broken":
            self.state = after(self.state, "resync")

    def stop(self) -> Report:
        is_clean, self.state = self.state == "idle", after(self.state, "stop")
        self.report = self.host.stop(is_clean=is_clean)
        return self.report


def _ignore(_: Decision) -> None:
    pass


def _death_in(report: Report) -> e.Death | None:
    return next((event for _, event in report.events if isinstance(event, e.Death)), None)
