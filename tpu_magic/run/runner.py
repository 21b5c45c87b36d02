"""The life of a run: pack, launch until an attempt is the last, and put the results into the notebook."""

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from tpu_magic.checkpoints.files import all_checkpoints
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import DiagnosedError, RunError, SetupError, interrupt_told_briefly
from tpu_magic.ipc.channels import memory_file
from tpu_magic.machine.interrupts import interrupts_deferred
from tpu_magic.machine.platform import home
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import Cell, CheckpointRules, Job
from tpu_magic.protocol.outcome import CoreSummary, Ending, Run
from tpu_magic.protocol.snapshot import Snapshot
from tpu_magic.record.pruning import secure_offers
from tpu_magic.record.results import Results
from tpu_magic.record.store import CHECKPOINTS, RESULTS
from tpu_magic.run import platform_secrets
from tpu_magic.run.checkpoint_folder import compile_cache, holding, passed_over, resume_hint, resume_source, set_aside
from tpu_magic.run.core_group import CoreGroup
from tpu_magic.run.core_source import MapSlot
from tpu_magic.run.debug_console import Console
from tpu_magic.run.kept_cores import KeptCores
from tpu_magic.run.kept_sync import KeptSync
from tpu_magic.run.reporting.description import describe_request
from tpu_magic.run.reporting.presenter import Presenter
from tpu_magic.run.reporting.trackers import TrackerForwarder, check_trackers
from tpu_magic.run.request import PackedCell, Request, doubtful_outputs, make_cell, make_job, pack
from tpu_magic.run.results.apply import ResultApplier
from tpu_magic.run.results.collect import ResultCollector
from tpu_magic.run.results.summary import restore_command
from tpu_magic.run.retries import RetryPolicy
from tpu_magic.run.session import Session
from tpu_magic.run.stopping.rescue import await_checkpoint, is_worth_a_rescue, rescue
from tpu_magic.run.stopping.resync import may_survive
from tpu_magic.source.names import analyse
from tpu_magic.transfer.kept.known_variables import KnownVariables
from tpu_magic.transfer.to_cores.pack import Inputs
from tpu_magic.views.scene import Heading
from tpu_magic.views.screen import Screen
from tpu_magic.watch.metrics import Traces
from tpu_magic.watch.monitor import Decision, Monitor

_CHECKPOINTING = re.compile(r"checkpoint|\.epochs\(|Trainer")
_ONE_CHIP = (
    "TorchTPU cannot split a batch over chips, so this run uses one core of {}. To use all, train with `tpu.loader` "
    "and `tpu.step`, or switch with `%tpu_setup --backend xla`."
)


class Runner:
    """Leads one run. `offer_button` shows `Keep the weights` for it. An item of a map has a `map_slot`."""

    def __init__(
        self,
        session: Session,
        request: Request,
        open_screen: Callable[[], Screen],
        offer_button: Callable[[str], None] | None = None,
        *,
        map_slot: MapSlot | None = None,
    ) -> None:
        self._session, self._request, self._open_screen = session, request, open_screen
        self._options, self._offer_button = request.options, offer_button
        self._layout = session.layout_for(self._options.cores)
        self._resume_from = resume_source(self._options)
        self._deadline = self._options.time_limit and session.clock() + self._options.time_limit
        self._map_slot, self._host = map_slot, map_slot.host if map_slot else session.host
        if map_slot:
            self._layout, self._deadline = map_slot.layout, map_slot.deadline
        check_trackers(self._options.log_to)
        self._raised: e.Raised | None = None
        self._failed_slot: int | None = None
        self._snapshot: Snapshot | None = None
        self._memory: BinaryIO | None = None
        self._facts: list[str] = []
        self._secrets = platform_secrets.Answers()
        self._notices = doubtful_outputs(request)
        self.run = new_run(map_slot.folder if map_slot else home() / "runs", self._options.name)
        self._collector = ResultCollector(self.run.directory / RESULTS, lambda text: self._presenter.masked(text))
        self.exit_status = 1
        self._applier = ResultApplier(self.run, request, session, self._facts, is_an_item=map_slot is not None)
        self.private = self._applier.private
        # The cores that an earlier cell has left, if this one runs on them.
        self._kept: KeptCores | None = None

    def execute(self) -> None:
        """Raises RunError or KeyboardInterrupt, once all is cleaned up."""
        session, run = self._session, self.run
        session.last_run = run
        session.run_index.note_run()
        for earlier in () if self._map_slot else session.results.values():
            earlier.forget_memory()
        with contextlib.ExitStack() as stack:
            stack.enter_context(interrupt_told_briefly(lambda: run.diagnosis))
            stack.enter_context(self._settling_the_status())
            known_variables = None if self._map_slot else self._join_kept_cores()
            folder = stack.enter_context(holding(run.name)) if run.name else run.directory / CHECKPOINTS
            inputs = self._map_slot.inputs if self._map_slot else stack.enter_context(open(memory_file("inputs"), "rb"))
            if self._map_slot:
                packed_cell = self._map_slot.packed_cell
            else:
                session.absent.import_now(analyse(self._request.tree).needed, self._request.notebook.namespace)
                packed_cell = pack(self._request, inputs, self._layout, known_variables)
            job, cell = self._job_and_cell(packed_cell, folder)
            interrupts = stack.enter_context(interrupts_deferred())
            interrupted = self._map_slot.interrupted if self._map_slot else lambda: interrupts() + session.wants_stop
            with self._presenting(job, cell, packed_cell, interrupted):
                self._attempts(job, cell, inputs, interrupted)
        if run.diagnosis:
            raise RunError(run.diagnosis)

    def _join_kept_cores(self) -> KnownVariables | None:
        self._kept, notices = self._session.kept_cores.admit(self._request)
        self._notices += notices
        if not self._kept:
            return None
        self._kept.check(self._request, self._layout)
        self._layout = self._kept.group.job.layout
        self._kept.sync.prepare(self._request)
        return self._kept.sync.known_variables

    def raised(self) -> Any:
        """The exception that has ended a call, if it could be sent."""
        with contextlib.suppress(Exception):  # whatever the objects' own methods raise
            return self._raised and self._raised.error.open(self._request.notebook.namespace)
        return None

    def _attempts(self, job: Job, cell: Cell, inputs: BinaryIO, interrupted: Callable[[], int]) -> None:
        session, run, presenter, collector = self._session, self.run, self._presenter, self._collector
        policy, traces = RetryPolicy(self._options, job.limits.fruitless_attempts), Traces()
        cell = replace(cell, can_ask=presenter.screen.can_ask and threading.current_thread() is threading.main_thread())
        while True:
            self._begin_attempt()
            if not (self._map_slot or self._kept):  # those have the chips
                if session.pod and not session.pod.is_whole():
                    presenter.draw_activity("Waiting for the cluster to have a whole slice. Interrupt ends the run.")
                session.wait_for_chips(interrupted, were_ours=run.attempts > 1)
            asks, has_checkpoint = presenter.is_attended, collector.checkpoint is not None
            with self._group_for(replace(job, attempt=run.attempts), cell) as group:
                monitor = Monitor(
                    job, cell, self._options, job.clock(), asks=asks, has_checkpoint=has_checkpoint, traces=traces
                )
                ending = group.run(cell, inputs, monitor, interrupted, presenter.pressed, presenter.screen.is_in_demand)
                steps = max(slot.counters[c.STEPS] for slot in group.report.slots) - collector.steps_at_checkpoint
                is_retried = policy.follows(ending, steps, collector.progress, asks)
                is_redone = is_retried and (steps == 0 or collector.checkpoint is not None)
                if not group.is_at_rest and is_worth_a_rescue(ending, is_redone=is_redone):
                    keeps = not cell.is_last and not is_retried and may_survive(ending)
                    presenter.fault_guard.call(
                        "rescuing the weights", rescue, group, ending, presenter, collector, interrupted, keeps
                    )
                presenter.fault_guard.call(
                    "awaiting a checkpoint", await_checkpoint, group, ending, presenter, interrupted
                )
                if self._options.pdb and ending.status == "failed" and not is_retried:
                    presenter.fault_guard.call("debugging", self._examine, group, ending, cell, interrupted)
            ending = monitor.settle(ending)
            self._end_attempt(ending, monitor, cell)
            if not is_retried or not ending.diagnosis or interrupted():
                break
            # No probe here: the next attempt proves the runtime as well, and sooner.
            cause = ending.diagnosis
            presenter.notify(f"Attempt {run.attempts} {ending.status} ({cause.code}): {cause.headline}")
        run.status, run.diagnosis, self.exit_status = ending.status, ending.diagnosis, ending.exit_status
        self._explain_a_missing_name()
        self._memory = self._host.fetch_results()
        if ending.resets:
            self._prove_again(lambda: interrupted() > (ending.button is None))  # one Interrupt has asked for this
        if policy.gave_up:
            presenter.notify(f"Gave up after {run.attempts} attempts, since the last ones got no further.")

    def _explain_a_missing_name(self) -> None:
        missing = self._raised and re.match(r"NameError: name '(\w+)'", self._raised.headline)
        if missing and self.run.diagnosis and (why := self._session.absent.explanation(missing[1])):
            self.run.diagnosis = replace(self.run.diagnosis, message=f"{self.run.diagnosis.message}\n{why}")

    def _group_for(self, job: Job, cell: Cell) -> CoreGroup:
        session = self._session
        if self._kept:
            group = self._kept.group
            group.job, group.show = replace(group.job, limits=job.limits), self._take_in
        else:
            group = CoreGroup(self._host, session.equip(job), self._take_in, keeps=not cell.is_last)
            if not cell.is_last:
                session.kept_cores.cores = KeptCores(group, KeptSync(self._request, group.job.environment))
        self._group, self._console = group, Console(group, self._presenter.screen)
        return group

    def _examine(self, group: CoreGroup, ending: Ending, cell: Cell, interrupted: Callable[[], int]) -> None:
        def goes_on() -> bool:
            group.listen(0.02)
            return not interrupted()

        if not cell.can_ask:
            self._presenter.notify("The debugger was not opened, since nobody can answer a prompt here.")
        elif self._failed_slot is not None and ending.diagnosis and not interrupted():
            self._presenter.draw_activity("In the debugger. `quit` ends it.", ending.diagnosis)
            self._presenter.screen.print("stderr", f"{ending.diagnosis.details or ending.diagnosis.message}\n")
            self._console.post_mortem(self._failed_slot, goes_on)

    def _leave_the_cores(self, packed_cell: PackedCell) -> None:
        run, kept_cores, request = self.run, self._session.kept_cores, self._request
        if not run.attempts or not (kept := kept_cores.cores) or kept.group is not self._group:
            return
        group, results = kept.group, run.results
        if group.is_at_rest and isinstance(results, Results):
            kept.sync.note_cell(run, request, packed_cell, group.endings.values(), self._applier.applied)
            kept.run_id, kept.failed_slot = run.id, self._failed_slot
            group.show = lambda _: None  # or the cores would keep this run's inputs alive
            self._facts.append(kept.holdings(group.look()))
        elif self._kept or any(slot.counters[c.STARTED_NS] for slot in group.report.slots):
            cause = f" ({run.diagnosis.code}: {run.diagnosis.headline.rstrip('.')})" if run.diagnosis else ""
            offer = f" What was rescued is still there: {restore_command(run.id)}." * self._applier.can_keep_weights
            kept_cores.lose(
                f"they ended with run {run.id}{cause}", request.notebook.namespace, packed_cell.may_assign, offer
            )
            self._facts.append("The cores could not be kept, and their variables are gone.")
        else:
            kept_cores.end()

    @contextlib.contextmanager
    def _settling_the_status(self) -> Iterator[None]:
        """For a run that ends before its first attempt."""
        run = self.run
        try:
            yield
        except RunError as error:
            run.status, run.diagnosis = "failed", error.diagnosis
            description = functools.partial(self._describe, self._options.mode, Inputs())
            Presenter(run, Heading(self._layout, "cores"), Screen(), description).finish(None, [])
        except BaseException as error:
            if run.status == "running":
                run.status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            raise

    def _describe(self, mode: str, sent: Inputs) -> dict[str, Any]:
        return describe_request(self._request, self._layout, mode, self._session.run_index.notebook, sent)

    def _job_and_cell(self, packed_cell: PackedCell, folder: Path) -> tuple[Job, Cell]:
        options, known = self._options, self._session.checkpoint_folders
        job, limits = make_job(self._request, packed_cell, self._layout, self._session.profile), self._session.limits
        if options.name:
            if not self._map_slot:
                secure_offers(home() / "runs", folder)
            if options.start_over and (aside := set_aside(folder, self.run.id)):
                self._notices.append(f"The earlier checkpoints are set aside in {aside}.")
            self._notices += filter(None, [passed_over(options, folder, known.get(options.name))])
            known[options.name] = folder
        is_retried = options.retries or options.on_hang == "retry"
        are_asked_for = bool(options.name or self._resume_from or is_retried or self._deadline)
        of_others = frozenset(map(str, all_checkpoints(folder)))
        checkpoints = CheckpointRules(str(folder), self._resume_from, of_others, are_asked_for, options.resume_anyway)
        cell = make_cell(self._request, packed_cell, str(self.run.directory / RESULTS))
        job = replace(job, limits=limits, clock=self._session.clock, compile_cache=compile_cache(limits.compile_cache))
        job = replace(job, map_slot=(self._map_slot.index, self._map_slot.count) if self._map_slot else None)
        if kept := self._kept:
            kept.check(self._request, self._layout, job.mode)
            job = replace(job, mode=kept.group.job.mode, layout=self._layout)
            self._notices += kept.sync.notices(packed_cell.update) if packed_cell.update else []
            cell = kept.sync.kept_update(cell, self._request, packed_cell, self._session.environment())
        elif options.keep and job.mode == "once":
            self._notices.append("In mode once, --keep keeps the cell's own variables. Each spawn starts new cores.")
        if job.layout != self._layout:
            self._notices.append(_ONE_CHIP.format(self._layout.cores))
        self._layout, self.run.mode = job.layout, job.mode
        cell = replace(cell, is_last=not (options.keep or kept), run_id=self.run.id)
        return job, replace(cell, checkpoints=checkpoints, deadline=self._deadline)

    @contextlib.contextmanager
    def _presenting(
        self, job: Job, cell: Cell, packed_cell: PackedCell, interrupted: Callable[[], int]
    ) -> Iterator[None]:
        """Opens the screen and the record, and after the attempts, ends both with the results and the summary."""
        run, request = self.run, self._request
        heading = Heading(self._layout, job.mode, self._options.mode == "auto", self._kept is not None)
        description = functools.partial(self._describe, job.mode, packed_cell.inputs)
        self._presenter = presenter = Presenter(run, heading, self._open_screen(), description)
        for notice in self._notices:
            presenter.notify(notice)
        self._forwarder = TrackerForwarder(run, packed_cell.inputs.remote, request.notebook.namespace, presenter.masked)
        self._forwarder.open(self._options.log_to, is_an_item=self._map_slot is not None)
        if cell.deadline and not cell.kept_update and not _mentions_checkpoints(cell):
            message = "The cell does not seem to call tpu.epochs or tpu.checkpoint, so it cannot end cleanly."
            presenter.warn(finding("time-limit", message))
        try:
            try:
                yield
            except DiagnosedError as error:
                run.status, run.diagnosis = (
                    "stopped" if error.diagnosis.code == "stopped" else "failed",
                    error.diagnosis,
                )
            self._applier.give(presenter, self._collector, self._memory, cell, packed_cell)
            if self._applier.can_keep_weights and self._offer_button and presenter.is_attended:
                presenter.fault_guard.call("offering the weights", self._offer_button, run.id)
        except Exception:
            run.status = "failed"  # whatever the cores did, the notebook does not have it
            raise
        finally:
            self._leave_the_cores(packed_cell)
            self._point_to_checkpoint()
            end, interrupts = time.monotonic() + job.limits.tracker, interrupted()
            self._forwarder.close(lambda: time.monotonic() > end or interrupted() > interrupts)
            self._tell_tracker_notices()
            presenter.finish(self._snapshot, self._facts, has_compile_cache=bool(job.compile_cache))

    def _take_in(self, decision: Decision) -> None:
        for slot, event in decision.events:
            with self._presenter.fault_guard.surviving("taking the results"):
                self._collector.absorb(event)
            if isinstance(event, e.SecretWanted) and self._group.state != "stopped":
                with self._presenter.fault_guard.surviving("passing on a secret"):
                    self._pass_on(event)
            if isinstance(event, e.Raised) and not self._raised:
                self._raised, self._failed_slot = event, slot
        self._presenter.fault_guard.call("passing values on", self._forwarder.absorb, decision)
        self._tell_tracker_notices()
        self._presenter.show(decision)
        self._presenter.fault_guard.call("debugging", self._console.follow, decision)
        if "debugging" in self._presenter.fault_guard.turned_off:
            self._console.release_all()

    def _pass_on(self, wanted: e.SecretWanted) -> None:
        answer = self._secrets.to(wanted)
        self._presenter.hide(platform_secrets.fetched)  # before a core can print it
        self._host.reply(wanted.request, answer)

    def _tell_tracker_notices(self) -> None:
        while self._forwarder.notices:
            self._presenter.notify(self._forwarder.notices.popleft())

    def _begin_attempt(self) -> None:
        self.run.attempts, self._raised, self._failed_slot = self.run.attempts + 1, None, None
        self._collector.start_attempt()
        self._presenter.begin_attempt()

    def _end_attempt(self, ending: Ending, monitor: Monitor, cell: Cell) -> None:
        run, presenter, curves = self.run, self._presenter, monitor.builder.curves
        self._snapshot, run.metrics = monitor.snapshot, curves.points()
        run.cores = [CoreSummary(c.rank or 0, c.pid, c.steps, c.peak_ram) for c in monitor.snapshot.cores]
        presenter.fault_guard.call("passing values on", self._forwarder.end_attempt)
        if curves.is_overfull:
            presenter.notify(f"Only the first {curves.MOST:,} names of metrics are kept. Log fewer, or their mean.")
        has_trained = run.attempts > 1 or any(core.steps for core in run.cores)
        if (resume := self._collector.nothing_left) and not has_trained and ending.status == "succeeded":
            if resume.has_optimizer or _mentions_checkpoints(cell):  # a cell with neither only loads a model
                presenter.warn(finding("resume-overrides", resume.message))
        presenter.mark(f"Attempt {run.attempts} {ending.status}")

    def _point_to_checkpoint(self) -> None:
        run = self.run
        is_refused = run.diagnosis and run.diagnosis.code in ("resume-changed", "checkpoint-unusable")
        if (
            run.status != "succeeded"
            and not is_refused
            and (hint := resume_hint(self._options, self._collector.checkpoint))
        ):
            if run.diagnosis:
                run.diagnosis = replace(run.diagnosis, message=f"{run.diagnosis.message}\n{hint}")
            else:
                self._facts.append(f"Stopped for --time-limit. {hint}" if run.status == "stopped" else hint)

    def _prove_again(self, interrupted: Callable[[], int]) -> None:
        self._presenter.draw_activity("Resetting: waiting for the chips, and proving the runtime.")
        try:
            self._session.wait_for_chips(interrupted, were_ours=True)
            self._session.prove(interrupted, lambda *_: None)
        except SetupError as error:
            self._presenter.warn(error.diagnosis)
        else:
            if not interrupted():
                self._facts.append("Reset: the chips are free, the runtime is proven, and every variable is kept.")


def new_run(folder: Path, name: str | None) -> Run:
    run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return Run(run_id, folder / run_id, "running", name=name)


def _mentions_checkpoints(cell: Cell) -> bool:
    return any(_CHECKPOINTING.search(source) for _, source in cell.sources.cells.values())
