"""Leads an estimate from start to end, with the screen and the record of a run."""

import contextlib
import functools
import os

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError, interrupt_told_briefly
from tpu_magic.machine.interrupts import interrupts_deferred
from tpu_magic.machine.layout import layout_of
from tpu_magic.machine.platform import detect_platform, home
from tpu_magic.protocol.job import Layout
from tpu_magic.run import platform_secrets
from tpu_magic.run.estimate.tracing import ONE_PROCESS, Trace, TracingJob
from tpu_magic.run.reporting.description import describe_request
from tpu_magic.run.reporting.presenter import Presenter
from tpu_magic.run.request import Request
from tpu_magic.run.runner import Frontend, new_run
from tpu_magic.run.session import Session
from tpu_magic.tpus import FIGURES, USUAL_CHIP, Tpu, parse_tpu
from tpu_magic.views.estimate import estimate_facts
from tpu_magic.views.scene import Heading
from tpu_magic.watch.monitor import Decision

_USUAL = Tpu(USUAL_CHIP, 8)


def _wanted_tpu(session: Session, request: Request) -> Tpu:
    options, here = request.options, session.layout
    if options.estimate not in (None, "auto"):
        tpu = parse_tpu(str(options.estimate))
    else:
        if here.virtual and (chips := session.local.find_chips()):
            here = layout_of(chips)
        tpu = Tpu(here.chip, here.cores) if here.chip in FIGURES else _USUAL
    return tpu._replace(devices=1) if options.cores == (1, 1) else tpu


class Estimator:
    """Makes one estimate. It needs no setup, and leaves the chips and any kept cores alone."""

    def __init__(self, session: Session, request: Request, frontend: Frontend) -> None:
        self._session, self._request, self._frontend = session, request, frontend
        self.run, self.exit_status = new_run(home() / "runs", None), 1

    def execute(self) -> None:
        """Raises RunError if the cell cannot be traced. A cell that is too large is no error."""
        session, request, run = self._session, self._request, self.run
        session.last_run, run.status, run.attempts = run, "failed", 1
        session.run_index.note_run()
        with interrupt_told_briefly(lambda: run.diagnosis), contextlib.ExitStack() as stack:
            try:
                job = TracingJob(session, request, _wanted_tpu(session, request), stack)
            except RunError as error:
                run.diagnosis = error.diagnosis
                raise
            of_the_user = stack.enter_context(interrupts_deferred())
            run.status, run.mode, tpu = "running", job.mode, job.tpu
            layout = Layout("tpu", tpu.devices, chip=tpu.chip)
            description = functools.partial(
                describe_request, request, layout, job.mode, session.run_index.notebook, job.packed_cell.inputs
            )
            heading = Heading(ONE_PROCESS, "single", estimate_for=f"a TPU {tpu}, mode {job.mode}")
            presenter = Presenter(run, heading, self._frontend.open_screen(), description)

            def show(decision: Decision) -> None:
                presenter.hide(platform_secrets.fetched)
                presenter.show(decision)

            facts: list[str] = []
            try:
                facts = self._conclude(
                    job.trace(run, lambda: of_the_user() + session.wants_stop, show, presenter.pressed)
                )
            finally:
                run.status = "failed" if run.status == "running" else run.status
                presenter.finish(None, facts)
        if run.diagnosis:
            raise RunError(run.diagnosis)

    def _conclude(self, trace: Trace) -> list[str]:
        run = self.run
        run.status, run.diagnosis = trace.ending.status, trace.ending.diagnosis
        if run.diagnosis:
            return []
        if not (trace.estimate and trace.footprint and trace.estimate.high):
            message = "The cell ended with nothing on the device, so there is nothing to estimate."
            fix = "estimate the cell that moves the model to the device and trains it."
            run.status, run.diagnosis = "failed", finding("not-traceable", message, fix=fix)
            return []
        run.estimate, self.exit_status = trace.estimate, 0
        return estimate_facts(trace.estimate, trace.footprint, detect_platform(os.environ))
