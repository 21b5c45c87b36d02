"""The state of one kernel: its chosen device, its launcher and its last run."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import DiagnosedError, SetupError
from tpu_magic.host.chips import Chips
from tpu_magic.host.holders import check_access, explain_holders, find_holders
from tpu_magic.host.processes import MARKER, kill_until_gone, strays
from tpu_magic.limits import Limits
from tpu_magic.options import SetupOptions
from tpu_magic.record.store import MOST_RESULTS
from tpu_magic.run.launcher import Launcher
from tpu_magic.run.outcome import Run
from tpu_magic.setup import probe
from tpu_magic.setup.environment import worker_environment
from tpu_magic.wire.job import Layout

if TYPE_CHECKING:
    from tpu_magic.record.results import Results


class Session:
    def __init__(self) -> None:
        self.limits = Limits()
        # For the watchdog and --time-limit. The cores call it too, so it must be importable.
        self.clock: Callable[[], float] = time.monotonic
        # Where /sys and /dev are read.
        self.root = Path("/")
        self.last_run: Run | None = None
        # By run. These know which of the notebook's objects they are about; those read from disk go by name.
        self.results: dict[str, Results] = {}
        # By --name: where its checkpoints last went.
        self.checkpoint_folders: dict[str, Path] = {}
        # Asks a run on another thread, which Interrupt does not reach, to stop.
        self.wants_stop = False
        self._turn = threading.Lock()
        self._turn_taker = 0
        self.is_set_up = False
        self.setup_options = SetupOptions()
        # All that the machine has, and what runs use of it.
        self.host = self.layout = Layout("cpu", 1)
        # None on virtual cores.
        self.chips: Chips | None = None
        # What workers need on top of the kernel's environment; None removes a variable.
        self.overrides: dict[str, str | None] = {}
        # Which cell opened the chips in this process, as a sentence.
        self.chips_taken_by = ""
        self._launcher: Launcher | None = None
        self._proven: tuple[Launcher, Layout] | None = None

    @contextlib.contextmanager
    def exclusively(self, refusal: type[DiagnosedError], *, stopping_another: bool = False) -> Iterator[None]:
        """The chips and the launcher serve one run or setup at a time."""
        waits = stopping_another and self._turn_taker != threading.get_ident()
        self.wants_stop |= waits
        if not self._turn.acquire(blocking=waits):
            run = self.last_run
            what = f"Run {run.id}" if run and run.status == "running" else "A setup or a run"
            raise refusal(finding("run-in-progress", f"{what} is still going in this kernel, and is left alone."))
        try:
            self._turn_taker, self.wants_stop = threading.get_ident(), False
            yield
        finally:
            self._turn_taker = 0
            self._turn.release()

    def remember(self, run_id: str, results: Results) -> None:
        self.results[run_id] = results
        for old in list(self.results)[:-MOST_RESULTS]:
            del self.results[old]

    def implied_setup(self) -> SetupOptions:
        """For a run without a working setup: what was last asked for, but never an install."""
        return replace(self.setup_options, no_install=True, version=None)

    def _environment(self) -> dict[str, str]:
        merged = {name: value for name, value in {**os.environ, **self.overrides}.items() if value is not None}
        return worker_environment(merged, self.host)

    def warm_launcher(self) -> tuple[Launcher, dict[str, str]]:
        """The launcher, which may still be importing, and the environment for a job."""
        environment = self._environment()
        if self._launcher is None or not self._launcher.suits(environment):
            self.end_launcher()
            self._launcher = Launcher(environment)
        return self._launcher, {**environment, MARKER: self._launcher.marker}

    def end_launcher(self) -> None:
        if self._launcher:
            self._launcher.close()
        self._launcher = self._proven = None

    def reap_strays(self) -> None:
        kill_until_gone(strays, self.limits.release)

    def wait_for_chips(self, interrupted: Callable[[], int]) -> None:
        """Raises SetupError unless they are free, or soon will be."""
        if self.chips is None:
            return
        if denied := check_access(self.chips):
            raise SetupError(denied)
        deadline = time.monotonic() + self.limits.handover
        while (holders := find_holders(self.chips)) and not interrupted():
            if any(holder.is_stray for holder in holders):
                self.reap_strays()
            busy = explain_holders(find_holders(self.chips), self.chips_taken_by)
            if busy and (busy.code != "device-busy" or time.monotonic() > deadline):
                raise SetupError(busy)
            time.sleep(0.1)

    @property
    def is_proven(self) -> bool:
        return (
            self._proven is not None and self._proven[1] == self.layout and self._proven[0].suits(self._environment())
        )

    def prove(self, interrupted: Callable[[], int], on_passed: Callable[[str, float], None]) -> None:
        self._proven = None
        self.wait_for_chips(interrupted)
        launcher, environment = self.warm_launcher()
        probe.prove(launcher, environment, self.layout, self.limits, self.clock, interrupted, on_passed)
        if not interrupted():
            self._proven = (launcher, self.layout)


@functools.cache
def current_session() -> Session:
    return Session()
