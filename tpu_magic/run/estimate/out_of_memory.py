"""Adds an estimate's figures to the diagnosis of a run that has run out of device memory."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.errors import RunError
from tpu_magic.protocol.estimate import Estimate
from tpu_magic.protocol.job import Layout
from tpu_magic.protocol.outcome import Run
from tpu_magic.run.estimate.tracing import TracingJob
from tpu_magic.run.request import Request
from tpu_magic.run.session import Session
from tpu_magic.tpus import FIGURES, USUAL_CHIP, Tpu
from tpu_magic.units import size
from tpu_magic.views.estimate import parts_line, span

_MOST_SECONDS = 90
_TOO_LARGE = "take a smaller model or a larger TPU, or train only adapters, as LoRA does. `--estimate` checks a change."
_GROWS = (
    "the first step should fit, so look for what needs more later: a larger batch in the evaluation, a longer text, or "
    "tensors that a list keeps on the device. Otherwise, {}"
)


def with_figures(
    found: Diagnosis, session: Session, request: Request, run: Run, layout: Layout, interrupted: Callable[[], int]
) -> Diagnosis:
    """Traces the cell as `--estimate` does. If that fails or takes too long, the diagnosis stays as it is.

    The user has not asked for the cell to run again, so it gets no network, and cannot repeat an upload or a message.
    """
    tpu = Tpu(layout.chip if layout.chip in FIGURES else USUAL_CHIP, layout.cores)
    end = time.monotonic() + _MOST_SECONDS
    with contextlib.suppress(RunError), contextlib.ExitStack() as stack:
        stack.callback(session.tracing_host.close)
        job = TracingJob(session, request, tpu, stack, is_offline=True)
        trace = job.trace(run, lambda: interrupted() or time.monotonic() > end)
        if trace.estimate and trace.estimate.parts["weights"]:
            return worded(found, trace.estimate)
    return found


def worded(found: Diagnosis, estimate: Estimate) -> Diagnosis:
    state = sum(estimate.parts.values())
    culprit = (
        "the weights, gradients and optimizer state" if state >= (estimate.low + estimate.high) / 4 else "activations"
    )
    message = (
        f"{found.message}\nBy our estimate, each chip needs {span(estimate.low, estimate.high)} of its "
        f"{size(estimate.limit)}, most of it for {culprit}. {parts_line(estimate)}"
    )
    return replace(found, message=message, fix=_fix(estimate, found.fix))


def _fix(estimate: Estimate, usual_fix: str) -> str:
    if estimate.verdict == "fits":
        return _GROWS.format(usual_fix)
    for verdict, verb in (("fits", "use"), ("unsure", "try")):
        if remedies := [own for own in estimate.remedies if own.verdict == verdict]:
            changes = (f"{own.change}, which needs {span(own.low, own.high)}" for own in remedies)
            return f"{verb} {'; or '.join(changes)}."
    return usual_fix if estimate.verdict == "unsure" else _TOO_LARGE
