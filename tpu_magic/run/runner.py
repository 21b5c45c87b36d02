"""One run: its attempts, the resets between them, and its results."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.errors import DiagnosedError, RunError, SetupError
from tpu_magic.host.platform import home
from tpu_magic.record.context import describe_request
from tpu_magic.record.store import RESULTS
from tpu_magic.record.writer import Recorder
from tpu_magic.run.attempt import Attempt, Ending
from tpu_magic.run.checkpoint_folder import holding, named_folder, passed_over, resume_source, set_aside
from tpu_magic.run.compile_cache import compile_cache
from tpu_magic.run.harvest import Harvest
from tpu_magic.run.interrupts import interrupts_deferred
from tpu_magic.run.outcome import CoreSummary, Run
from tpu_magic.run.plan import Packing, Request, doubtful_outputs, make_job, pack
from tpu_magic.run.report import Reporter
from tpu_magic.run.results_report import disk_warning, rescue_facts, success_report
from tpu_magic.run.retries import RetryPolicy
from tpu_magic.setup.choose import layout_for
from tpu_magic.views import text
from tpu_magic.views.scene import Heading
from tpu_magic.views.screen import Button, Screen
from tpu_magic.watch.series import Curves
from tpu_magic.watch.snapshot import Snapshot
from tpu_magic.wire.channels import Channels, memory_file
from tpu_magic.wire.checkpoint_files import all_checkpoints, newest_first
from tpu_magic.wire.job import CheckpointRules, Job

if TYPE_CHECKING:
    from tpu_magic.session import Session


class Runner:
    def __init__(
        self,
        session: Session,
        request: Request,
        open_screen: Callable[[], Screen],
        offer_button: Callable[[str], None] | None = None,
    ) -> None:
        """`offer_button` shows `Keep the weights` for a run."""
        self._session, self._request, self._open_screen = session, request, open_screen
        self._options, self._offer_button = request.options, offer_button
        self._layout = layout_for(session.host, self._options.cores) if self._options.cores else session.layout
        self._resume_from = resume_source(self._options)
        self._started_at = session.clock()
        self._snapshot: Snapshot | None = None
        self._facts: list[str] = []
        self._notices = doubtful_outputs(request)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.run = Run(name, home() / "runs" / name, "running", name=self._options.name)
        self._harvest = Harvest(str(self.run.directory / RESULTS))
        self._again = False
        self.exit_status = 1

    def execute(self) -> None:
        """Raises RunError or KeyboardInterrupt, once all is cleaned up."""
        session, name = self._session, self._options.name
        session.last_run = self.run
        for earlier in session.results.values():
            earlier.forget_memory()
        with contextlib.ExitStack() as stack:
            stack.callback(self._settle_status)
            inputs = stack.enter_context(open(memory_file("inputs"), "rb")).fileno()
            try:
                folder = stack.enter_context(holding(name)) if name else self.run.directory / "checkpoints"
                packing = pack(self._request, inputs, self._layout)
                job = self._job(packing, self._checkpoint_rules(folder))
            except RunError as error:
                self._never_started(error.diagnosis)
            except KeyboardInterrupt:
                self.run.status = "stopped"
                raise
            else:
                with interrupts_deferred() as interrupts:
                    self._watch(job, packing, inputs, lambda: interrupts() + session.wants_stop)
        if self.run.diagnosis:
            raise RunError(self.run.diagnosis)

    def _settle_status(self) -> None:
        if self.run.status == "running":
            self.run.status = "failed"

    def _checkpoint_rules(self, folder: Path) -> CheckpointRules:
        options, known = self._options, self._session.checkpoint_folders
        if options.name:
            if options.start_over and (aside := set_aside(folder, self.run.id)):
                self._notices.append(f"The earlier checkpoints are set aside in {aside}.")
            self._notices += filter(None, [passed_over(options, folder, known.get(options.name))])
            known[options.name] = folder
        return CheckpointRules(str(folder), self._resume_from, frozenset(map(str, all_checkpoints(folder))))

    def _never_started(self, diagnosis: Diagnosis) -> None:
        self.run.status, self.run.diagnosis = "failed", diagnosis
        with contextlib.suppress(Exception):  # the diagnosis matters more than its record
            Recorder(self.run, describe_request(self._request, self._layout, self._options.mode, [])).finish(None, [])

    def _job(self, packing: Packing, checkpoints: CheckpointRules) -> Job:
        limits, time_limit = self._session.limits, self._options.time_limit
        return replace(
            make_job(self._request, packing, self._layout, str(self.run.directory / RESULTS)),
            checkpoints=checkpoints,
            limits=limits,
            compile_cache=compile_cache(limits.compile_cache),
            clock=self._session.clock,
            deadline=time_limit and self._started_at + time_limit,
        )

    def _watch(self, job: Job, packing: Packing, inputs: int, interrupted: Callable[[], int]) -> None:
        heading = Heading(self._layout, job.mode, self._options.mode == "auto")
        self._reporter = reporter = Reporter(self.run, heading, self._open_screen())
        with reporter.tolerating("recording"):
            context = describe_request(self._request, self._layout, job.mode, packing.shipment.definitions)
            reporter.recorder = Recorder(self.run, context)
        for notice in self._notices:
            reporter.notify(notice)
        for warning in self._request.warnings:
            reporter.warn(warning)
        self._harvest.expects_checkpoints = any("checkpoint" in source for _, source in job.sources.cells.values())
        if job.deadline and not self._harvest.expects_checkpoints:
            reporter.warn(
                finding("time-limit", "The cell does not seem to call tpu.checkpoint, so it cannot end cleanly.")
            )
        try:
            self._attempts(job, packing, inputs, interrupted)
        except DiagnosedError as error:
            self.run.status, self.run.diagnosis = "failed", error.diagnosis
            self._gather(job, packing, -1)
        except Exception:
            self.run.status = "failed"  # whatever the cores did, the notebook does not have it
            raise
        finally:
            self._settle_status()
            self._point_to_checkpoint()
            reporter.finish(self._snapshot, self._facts + text.time_facts(self._snapshot, bool(job.compile_cache)))

    def _point_to_checkpoint(self) -> None:
        if self.run.status == "succeeded":
            return
        folder = named_folder(self._options.name) if self._options.name else None
        if not (newest := self._harvest.checkpoint or (folder and next(iter(newest_first(folder)), None))):
            return
        again = "Running the cell again" + " without --start-over" * self._options.start_over
        again += " without --resume-from" * bool(self._resume_from)
        where = f"The last checkpoint is {newest}."
        where += f" {again} resumes from it." if folder else " With --name, a new run would resume."
        if diagnosis := self.run.diagnosis:
            self.run.diagnosis = replace(diagnosis, message=f"{diagnosis.message}\n{where}")
        else:
            self._facts.append("Stopped for --time-limit. " * (self.run.status == "stopped") + where)

    def _attempts(self, job: Job, packing: Packing, inputs: int, interrupted: Callable[[], int]) -> None:
        run, reporter = self.run, self._reporter
        policy = RetryPolicy(self._options, self._session.limits.fruitless_attempts)
        while True:
            run.attempts += 1
            self._harvest.start_attempt()
            with contextlib.closing(Channels.create(job.layout.cores, inputs)) as channels:
                ending = self._attempt(replace(job, attempt=run.attempts), channels, policy, interrupted)
                if ending.diagnosis is None or interrupted() or not self._again:
                    run.status, run.diagnosis, self.exit_status = ending.status, ending.diagnosis, ending.exit_status
                    self._gather(job, packing, channels.results)
                    break
            # No probe here: the next attempt proves the runtime as well, and sooner.
            headline = ending.diagnosis.message.partition("\n")[0]
            reporter.notify(f"Attempt {run.attempts} {ending.status} ({ending.diagnosis.code}): {headline}")
        if ending.button == Button.RESET:
            self._prove_again(interrupted)
        if policy.gave_up:
            reporter.notify(f"Gave up after {run.attempts} attempts, since the last ones got no further.")

    def _attempt(self, job: Job, channels: Channels, policy: RetryPolicy, interrupted: Callable[[], int]) -> Ending:
        session, reporter, harvest = self._session, self._reporter, self._harvest
        reporter.mark(f"Attempt {job.attempt} started")
        if job.attempt > 1:  # takes the alarm and its buttons away
            reporter.draw(None, activity="Starting again." * reporter.is_attended)
        session.wait_for_chips(interrupted)
        launcher, environment = session.warm_launcher()
        withheld = {name: value for name, value in os.environ.items() if name not in environment}
        job = replace(job, environment=environment, withheld=withheld)
        attempt = Attempt(launcher, job, channels, self._options, session.limits, reporter, harvest)

        def wants_rescue(ending: Ending) -> bool:
            if (cause := ending.diagnosis) is None:
                return ending.status == "stopped"
            steps = attempt.steps - harvest.steps_at_checkpoint
            progress = (ending.status, cause.code, steps, harvest.progress, reporter.is_attended)
            self._again = ending.button == Button.RETRY or (ending.button is None and policy.wants_another(*progress))
            # Short of RAM, a copy of the weights could take the kernel down.
            is_at_stake = not self._again or (attempt.steps > 0 and harvest.checkpoint is None)
            return is_at_stake and cause.code != "host-oom"

        with contextlib.closing(attempt.sampler):
            ending = attempt.watch(interrupted, wants_rescue)
            self._snapshot = snapshot = attempt.snapshot
            self.run.cores = [CoreSummary(c.rank or 0, c.pid, c.steps, c.peak_ram) for c in snapshot.cores]
            self.run.metrics = attempt.sampler.curves.points()
        if attempt.sampler.curves.is_overfull:
            reporter.notify(f"Only the first {Curves.MOST:,} names of metrics are kept.")
        has_trained = job.attempt > 1 or any(core.steps for core in self.run.cores)
        if harvest.nothing_left and not has_trained and ending.status == "succeeded":
            reporter.warn(finding("resume-overrides", harvest.nothing_left))
        reporter.mark(f"Attempt {job.attempt} {ending.status}")
        return ending

    def _gather(self, job: Job, packing: Packing, memory: int) -> None:
        """Makes `Run.results`, and after a clean end puts the wanted ones into the notebook."""
        run, reporter, is_clean = self.run, self._reporter, self.run.diagnosis is None
        run.results = results = self._harvest.results(packing.shipment, memory, succeeded=is_clean)
        if results.listed():
            self._session.remember(run.id, results)
        if trouble := disk_warning(run.id, results):
            reporter.warn(trouble)
        is_safe = not results.manifest.lost_matters and not trouble
        if not is_clean or (run.status == "stopped" and not self._harvest.has_all):
            if self._harvest.is_from_an_earlier_attempt:
                self._facts.append("An earlier attempt got further than the last, so its results are kept.")
            self._facts += rescue_facts(run.id, results)
            if results.manifest.has_model and self._offer_button and reporter.is_attended:
                with reporter.tolerating("drawing"):
                    self._offer_button(run.id)
        elif not job.results.only_in_a_rescue:
            namespace = self._request.notebook.namespace
            applied = results.apply_wanted(namespace, self._session.limits.results)
            facts, warning = success_report(run.id, results, applied, namespace, job.results.names is not None)
            self._facts += facts
            is_safe &= not applied.failed
            if warning:
                reporter.warn(warning, beside_others=True)
        if run.status == "succeeded" and not self._options.name:
            if is_safe:  # they served only this run's retries
                shutil.rmtree(job.checkpoints.folder, ignore_errors=True)
            elif self._harvest.checkpoint:
                self._facts.append(f"The last checkpoint is kept: {self._harvest.checkpoint}.")

    def _prove_again(self, interrupted: Callable[[], int]) -> None:
        self._reporter.draw(None, activity="Resetting: waiting for the chips, and proving the runtime.")
        try:
            self._session.prove(interrupted, lambda *_: None)
        except SetupError as error:
            self._reporter.warn(error.diagnosis)
        else:
            if not interrupted():
                self._facts.append("Reset: the chips are free, the runtime is proven, and every variable is kept.")
