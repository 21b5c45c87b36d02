"""Has a cell traced in a process that has no TPU, and whose results go nowhere."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.errors import RunError
from tpu_magic.options import RunOptions
from tpu_magic.protocol import events as e
from tpu_magic.protocol.estimate import Estimate, Footprint
from tpu_magic.protocol.job import CheckpointRules, Layout, ResultRules, Tracing
from tpu_magic.protocol.outcome import Button, Ending, Run
from tpu_magic.run import platform_secrets
from tpu_magic.run.core_group import CoreGroup
from tpu_magic.run.core_source import CoreSource
from tpu_magic.run.estimate.sizing import estimate
from tpu_magic.run.request import PackedCell, Request, make_cell, make_job
from tpu_magic.run.session import Session
from tpu_magic.tpus import Tpu
from tpu_magic.watch.monitor import Decision, Monitor

ONE_PROCESS = Layout("cpu", 1)
_UNTRACEABLE = {
    r"(lightning|pytorch_lightning|lightning_fabric)(\.\w+)*\.(Trainer|Fabric)": (
        "An estimate cannot follow Lightning's Trainer or Fabric.",
        "write one step of the model as a plain loop, and estimate that.",
    ),
    r"torch_tpu\b.*": (
        "An estimate cannot follow code that imports `torch_tpu`.",
        "leave out the import, and use `tpu.device`.",
    ),
}
# Under these, the message would speak of a TPU that has had no part in the failure.
_OF_THE_DEVICE = ("xla-limitation", "unknown")
# These are errors about the meta device, our own refusal, and Landlock's refusal in a native library's words.
# Python's own "Permission denied" is the user's, since we refuse Python's writes before the system can.
_OF_TRACING = re.compile(
    r"(?i)\bmeta (tensor|device|kernel)|\bdevices?\b[^.]{0,40}\bmeta\b|'Meta' backend|An estimate changes no file"
    r"|(?<!\[Errno 13\] )Permission denied|RuntimeError: File .* cannot be opened"
)
_FROM_THE_CACHES = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
_MADE_UP = "An estimate makes up the values that come from the device, so the real run may get past this line."


@dataclass
class Trace:
    """Holds how tracing has ended, and what it has found if it got that far."""

    ending: Ending
    footprint: Footprint | None
    estimate: Estimate | None


class TracingJob:
    """Traces one request. Leaving `stack` frees its inputs."""

    def __init__(
        self, session: Session, request: Request, tpu: Tpu, stack: contextlib.ExitStack, *, is_offline: bool = False
    ) -> None:
        own = request.options
        # Flags that would save, resume, report or keep anything have no part in it.
        options = RunOptions(own.mode, send=own.send, seed=own.seed, buckets=own.buckets, shard=own.shard)
        self._session, self._request = session, replace(request, options=replace(options, on_hang="stop"))
        self._inputs, self.packed_cell = CoreSource(session, self._request).pack(stack)
        _refuse_the_untraceable(self.packed_cell)
        whole = Layout("cpu", tpu.devices)
        real = make_job(self._request, self.packed_cell, whole, session.profile, session.limits, session.clock)
        self.mode, self.tpu = real.mode, tpu._replace(devices=real.layout.cores)
        self._job = replace(
            real,
            mode="single",
            layout=ONE_PROCESS,
            environment=session.tracing_environment() | (_FROM_THE_CACHES if is_offline else {}),
            compile_cache="",
            tracing=Tracing(real.mode, real.layout.cores, is_offline),
        )

    def trace(
        self,
        run: Run,
        interrupted: Callable[[], int],
        show: Callable[[Decision], None] = lambda _: None,
        pressed: Callable[[], Button | None] = lambda: None,
    ) -> Trace:
        job, request, secrets, found = self._job, self._request, platform_secrets.Answers(), []
        cell = make_cell(request, self.packed_cell, run, CheckpointRules(), None, deadline=None, can_ask=False)
        cell, group = replace(cell, results=ResultRules()), CoreGroup(self._session.tracing_host, job)

        def absorb(decision: Decision) -> None:
            for _, event in decision.events:
                if isinstance(event, e.Traced):
                    found.append(event.footprint)
                elif isinstance(event, e.SecretWanted) and group.state != "stopped":
                    group.host.reply(event.request, secrets.to(event))
            show(decision)

        with group.opened(absorb):
            monitor = Monitor(job, cell, request.options, job.clock())
            ending = group.run(cell, self._inputs, monitor, interrupted, pressed)
        ending = monitor.settle(ending)
        ending = replace(ending, diagnosis=ending.diagnosis and _for_an_estimate(ending.diagnosis))
        if not found:
            return Trace(ending, None, None)
        assert job.tracing
        can_shard = self._session.profile.splits_batches
        sized = estimate(found[0], self.tpu, is_per_core=job.tracing.is_per_core, shard=job.shard, can_shard=can_shard)
        return Trace(ending, found[0], sized)


def _refuse_the_untraceable(packed_cell: PackedCell) -> None:
    for pattern, (message, fix) in _UNTRACEABLE.items():
        if any(re.fullmatch(pattern, name) for name in packed_cell.usage.names):
            raise RunError(finding("not-traceable", message, fix=fix))


def _for_an_estimate(found: Diagnosis) -> Diagnosis:
    is_about_tracing = _OF_TRACING.search(found.headline)
    if found.code != "not-traceable" and (found.code in _OF_THE_DEVICE or is_about_tracing):
        return finding("not-traceable", found.message, details=found.details)
    return replace(found, message=f"{found.message}\n{_MADE_UP}") if found.code == "user-error" else found
