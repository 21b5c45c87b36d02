"""One run: its attempts, the resets between them, and its results."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tpu_magic.errors import DiagnosedError, RunError, SetupError
from tpu_magic.host.platform import home
from tpu_magic.record.writer import Recorder
from tpu_magic.run.attempt import Attempt, Ending
from tpu_magic.run.interrupts import interrupts_deferred
from tpu_magic.run.outcome import CoreSummary, Run
from tpu_magic.run.plan import Packing, Request, import_path, pack
from tpu_magic.run.preload import worth_preloading
from tpu_magic.run.report import Reporter
from tpu_magic.setup.choose import layout_for
from tpu_magic.transfer.ambient import capture_ambient
from tpu_magic.transfer.results import apply_results
from tpu_magic.views import text
from tpu_magic.views.scene import Heading
from tpu_magic.views.screen import Button, Screen
from tpu_magic.watch.snapshot import Snapshot
from tpu_magic.wire.channels import Channels, memory_file
from tpu_magic.wire.job import Job, Mode, ResultRules

if TYPE_CHECKING:
    from tpu_magic.session import Session


def new_run() -> Run:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return Run(name, home() / "runs" / name)


class Runner:
    def __init__(self, session: Session, request: Request, open_screen: Callable[[], Screen]) -> None:
        self._session, self._request, self._open_screen = session, request, open_screen
        self._layout = layout_for(session.host, request.options.cores) if request.options.cores else session.layout
        self._snapshot: Snapshot | None = None
        self._facts: list[str] = []
        self.run = new_run()
        self.exit_status = 1

    def execute(self) -> None:
        """Raises RunError or KeyboardInterrupt, once all is cleaned up."""
        self._session.last_run = self.run
        with open(memory_file("inputs"), "rb") as inputs:
            try:
                packing = pack(self._request, inputs.fileno(), self._layout)
            except RunError as error:
                self.run.diagnosis = error.diagnosis
                raise RunError(error.diagnosis) from None
            except KeyboardInterrupt:
                self.run.status = "stopped"
                raise
            job = self._job(packing)
            with interrupts_deferred() as interrupted:
                heading = Heading(self._layout, job.mode, self._request.options.mode == "auto")
                self._reporter = Reporter(self.run, heading, self._open_screen(), Recorder())
                try:
                    self._attempts(job, packing, inputs.fileno(), interrupted)
                except DiagnosedError as error:
                    self.run.status, self.run.diagnosis = "failed", error.diagnosis
                finally:
                    self._reporter.finish(self._snapshot, self._facts)
        if self.run.diagnosis:
            raise RunError(self.run.diagnosis)

    def _job(self, packing: Packing) -> Job:
        request, options = self._request, self._request.options
        mode: Mode = packing.usage.mode(os.environ) if options.mode == "auto" else options.mode  # type: ignore[assignment]
        # A cell that sets variables may mean them for the imports that follow.
        sets_variables = any(name.startswith(("os.environ", "os.putenv")) for name in packing.usage.names)
        ahead = packing.shipment.references if sets_variables else packing.usage.names
        is_cell = request.program.argv is None
        return Job(
            program=request.program,
            mode=mode,
            layout=self._layout,
            environment={},
            directory=os.getcwd(),
            path=import_path(request.program),
            sources=packing.sources,
            results=ResultRules(options.out if is_cell else [], packing.inputs, self._session.limits.results),
            preload=worth_preloading(ahead),
            ambient=capture_ambient() if is_cell else b"",
            seed=options.seed,
        )

    def _attempts(self, job: Job, packing: Packing, inputs: int, interrupted: Callable[[], bool]) -> None:
        retries_left = self._request.options.retries or int(self._request.options.on_hang == "retry")
        while True:
            self.run.attempts += 1
            with contextlib.closing(Channels.create(job.layout.cores, inputs)) as channels:
                ending = self._attempt(replace(job, attempt=self.run.attempts), channels, interrupted)
                self.run.status, self.run.diagnosis = ending.status, ending.diagnosis
                self.exit_status = ending.exit_status
                if ending.has_results and job.program.argv is None:
                    report = apply_results(channels.results, self._request.notebook.namespace, packing.shipment)
                    self._facts[:0] = text.result_facts(report)
            if ending.button == Button.RESET:
                self._reporter.draw(None, activity="Resetting: waiting for the chips, and proving the runtime.")
                self._prove_again(interrupted)
            automatic = ending.button is None and retries_left > 0 and self._is_worth_retrying(ending)
            if interrupted() or not (automatic or ending.button == Button.RETRY):
                return
            retries_left -= automatic
            assert ending.diagnosis
            # The next attempt proves the runtime as well as a probe would, and sooner.
            headline = ending.diagnosis.message.partition("\n")[0]
            self._reporter.notify(f"Attempt {self.run.attempts} {ending.status} ({ending.diagnosis.code}): {headline}")

    def _attempt(self, job: Job, channels: Channels, interrupted: Callable[[], bool]) -> Ending:
        session, reporter = self._session, self._reporter
        reporter.mark(f"Attempt {job.attempt} started")
        reporter.draw(None, activity="Starting." if reporter.is_attended else "")
        session.wait_for_chips(interrupted)
        launcher, environment = session.warm_launcher()
        job = replace(job, environment=environment)
        attempt = Attempt(launcher, job, channels, self._request.options, session.limits, reporter)
        with contextlib.closing(attempt.sampler):
            ending = attempt.watch(interrupted)
            self._snapshot = snapshot = attempt.snapshot
            self.run.cores = [CoreSummary(c.rank or 0, c.pid, c.steps, c.peak_ram) for c in snapshot.cores]
            self.run.metrics = attempt.sampler.curves.points()
        reporter.mark(f"Attempt {job.attempt} {ending.status}")
        return ending

    def _prove_again(self, interrupted: Callable[[], bool]) -> None:
        try:
            self._session.prove(interrupted, lambda *_: None)
        except SetupError as error:
            self._reporter.warn(error.diagnosis)
        else:
            self._facts.append("Reset: the chips are free, the runtime is proven, and every variable is kept.")

    def _is_worth_retrying(self, ending: Ending) -> bool:
        options = self._request.options
        if ending.status == "hung":
            # Asking falls back to what it would be without the flag.
            return options.on_hang == "retry" or (options.on_hang == "ask" and not self._reporter.is_attended)
        transient = ("core-crashed", "device-busy", "unknown")
        return bool(
            options.retries and ending.status == "failed" and ending.diagnosis and ending.diagnosis.code in transient
        )
