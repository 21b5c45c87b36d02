"""One run: its attempts, the resets between them, and its results."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.errors import DiagnosedError, RunError, SetupError
from tpu_magic.host.platform import home
from tpu_magic.record.context import describe_request
from tpu_magic.record.writer import Recorder
from tpu_magic.run.attempt import Attempt, Ending
from tpu_magic.run.interrupts import interrupts_deferred
from tpu_magic.run.outcome import CoreSummary, Run
from tpu_magic.run.plan import Packing, Request, make_job, pack
from tpu_magic.run.report import Reporter
from tpu_magic.run.retries import RetryPolicy
from tpu_magic.run.storage import checkpoint_folder, compile_cache
from tpu_magic.setup.choose import layout_for
from tpu_magic.transfer.results import apply_results
from tpu_magic.views import text
from tpu_magic.views.scene import Heading
from tpu_magic.views.screen import Button, Screen
from tpu_magic.watch.snapshot import Snapshot
from tpu_magic.wire.channels import Channels, memory_file
from tpu_magic.wire.checkpoint_files import newest_first
from tpu_magic.wire.job import Job

if TYPE_CHECKING:
    from tpu_magic.session import Session


class Runner:
    def __init__(self, session: Session, request: Request, open_screen: Callable[[], Screen]) -> None:
        self._session, self._request, self._open_screen = session, request, open_screen
        self._options = request.options
        self._layout = layout_for(session.host, self._options.cores) if self._options.cores else session.layout
        self._started_at = session.clock()
        self._snapshot: Snapshot | None = None
        self._facts: list[str] = []
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.run = Run(name, home() / "runs" / name)
        self.exit_status = 1

    def execute(self) -> None:
        """Raises RunError or KeyboardInterrupt, once all is cleaned up."""
        self._session.last_run = self.run
        with contextlib.ExitStack() as stack:
            inputs = stack.enter_context(open(memory_file("inputs"), "rb")).fileno()
            try:
                checkpoints = stack.enter_context(checkpoint_folder(self.run, self._options.name))
                packing = pack(self._request, inputs, self._layout)
            except RunError as error:
                self._never_started(error.diagnosis)
            except KeyboardInterrupt:
                self.run.status = "stopped"
                raise
            else:
                with interrupts_deferred() as interrupted:
                    self._watch(self._job(packing, checkpoints), packing, inputs, interrupted)
        if self.run.diagnosis:
            raise RunError(self.run.diagnosis)

    def _never_started(self, diagnosis: Diagnosis) -> None:
        self.run.diagnosis = diagnosis
        with contextlib.suppress(Exception):  # the diagnosis matters more than its record
            Recorder(self.run, describe_request(self._request, self._layout, self._options.mode, [])).finish(None, [])

    def _job(self, packing: Packing, checkpoints: Path) -> Job:
        limits, time_limit = self._session.limits, self._options.time_limit
        return replace(
            make_job(self._request, packing, self._layout, limits.results),
            checkpoints=str(checkpoints),
            compile_cache=compile_cache(limits.compile_cache),
            clock=self._session.clock,
            deadline=time_limit and self._started_at + time_limit,
        )

    def _watch(self, job: Job, packing: Packing, inputs: int, interrupted: Callable[[], bool]) -> None:
        heading = Heading(self._layout, job.mode, self._options.mode == "auto")
        self._reporter = reporter = Reporter(self.run, heading, self._open_screen())
        with reporter.tolerating("recording"):
            context = describe_request(self._request, self._layout, job.mode, packing.shipment.definitions)
            reporter.recorder = Recorder(self.run, context)
        if job.deadline and not any("checkpoint" in source for _, source in job.sources.cells.values()):
            reporter.warn(
                finding("time-limit", "The cell does not seem to call tpu.checkpoint, so it cannot end cleanly.")
            )
        try:
            self._attempts(job, packing, inputs, interrupted)
        except DiagnosedError as error:
            self.run.status, self.run.diagnosis = "failed", error.diagnosis
        finally:
            self._point_to_checkpoint(Path(job.checkpoints))
            reporter.finish(self._snapshot, self._facts + text.time_facts(self._snapshot, bool(job.compile_cache)))

    def _point_to_checkpoint(self, folder: Path) -> None:
        if self.run.status == "succeeded" or not (saved := newest_first(folder)):
            return
        where = f"The last checkpoint is {saved[0]}."
        where += (
            " Running the cell again resumes from it."
            if self._options.name
            else " With --name, a new run would resume."
        )
        if diagnosis := self.run.diagnosis:
            self.run.diagnosis = replace(diagnosis, message=f"{diagnosis.message}\n{where}")
        else:
            self._facts.append(f"Stopped for --time-limit. {where}")

    def _attempts(self, job: Job, packing: Packing, inputs: int, interrupted: Callable[[], bool]) -> None:
        run, reporter = self.run, self._reporter
        policy = RetryPolicy(self._options, self._session.limits.fruitless_attempts)
        while True:
            run.attempts += 1
            with contextlib.closing(Channels.create(job.layout.cores, inputs)) as channels:
                ending = self._attempt(replace(job, attempt=run.attempts), channels, interrupted)
                run.status, run.diagnosis, self.exit_status = ending.status, ending.diagnosis, ending.exit_status
                if ending.diagnosis is None:
                    if job.program.argv is None or self._options.out:
                        report = apply_results(channels.results, self._request.notebook.namespace, packing.shipment)
                        self._facts += text.result_facts(report)
                    return
            if ending.button == Button.RESET:
                self._prove_again(interrupted)
            steps = max(core.steps for core in run.cores)
            progress = (ending.status, ending.diagnosis.code, steps, reporter.checkpoint, reporter.is_attended)
            again = ending.button == Button.RETRY or (ending.button is None and policy.wants_another(*progress))
            if policy.gave_up:
                reporter.notify(f"Gave up after {run.attempts} attempts, since the last ones got no further.")
            if interrupted() or not again:
                return
            # No probe here: the next attempt proves the runtime as well, and sooner.
            headline = ending.diagnosis.message.partition("\n")[0]
            reporter.notify(f"Attempt {run.attempts} {ending.status} ({ending.diagnosis.code}): {headline}")

    def _attempt(self, job: Job, channels: Channels, interrupted: Callable[[], bool]) -> Ending:
        session, reporter = self._session, self._reporter
        reporter.mark(f"Attempt {job.attempt} started")
        if job.attempt > 1:  # takes the alarm and its buttons away
            reporter.draw(None, activity="Starting again." * reporter.is_attended)
        session.wait_for_chips(interrupted)
        launcher, environment = session.warm_launcher()
        withheld = {name: value for name, value in os.environ.items() if name not in environment}
        job = replace(job, environment=environment, withheld=withheld)
        attempt = Attempt(launcher, job, channels, self._options, session.limits, reporter)
        with contextlib.closing(attempt.sampler):
            ending = attempt.watch(interrupted)
            self._snapshot = snapshot = attempt.snapshot
            self.run.cores = [CoreSummary(c.rank or 0, c.pid, c.steps, c.peak_ram) for c in snapshot.cores]
            self.run.metrics = attempt.sampler.curves.points()
        reporter.mark(f"Attempt {job.attempt} {ending.status}")
        return ending

    def _prove_again(self, interrupted: Callable[[], bool]) -> None:
        self._reporter.draw(None, activity="Resetting: waiting for the chips, and proving the runtime.")
        try:
            self._session.prove(interrupted, lambda *_: None)
        except SetupError as error:
            self._reporter.warn(error.diagnosis)
        else:
            if not interrupted():
                self._facts.append("Reset: the chips are free, the runtime is proven, and every variable is kept.")
