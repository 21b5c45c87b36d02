"""Proves the runtime, in the same processes and under the same watch as a real run."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import SetupError
from tpu_magic.limits import Limits
from tpu_magic.options import RunOptions
from tpu_magic.run.attempt import Attempt
from tpu_magic.run.harvest import Harvest
from tpu_magic.run.launcher import Launcher
from tpu_magic.run.outcome import Run
from tpu_magic.run.report import Reporter
from tpu_magic.views.scene import Heading
from tpu_magic.views.screen import Screen
from tpu_magic.wire.channels import Channels, memory_file
from tpu_magic.wire.frames import Sources
from tpu_magic.wire.job import Job, Layout, Program

STAGES = (
    "Import torch and torch_xla",
    "Start the runtime",
    "Compute on every core",
    "All-reduce across the cores",
)

# Small integers, because a TPU multiplies in bfloat16.
_SOURCE = """\
import torch
import torch_xla.core.xla_model as xm
from tpu_magic.worker.seat import current

def passed():
    current().swap("the probe", None)
    if tpu.is_master:
        current().emit("stage")

passed()
mine = torch.full((4, 4), float(tpu.rank % 8 + 1)).to(tpu.device)
if (product := (mine @ mine).cpu()[0, 0].item()) != 4 * (tpu.rank % 8 + 1) ** 2:
    raise ArithmeticError(f"a small matrix product came out wrong: {product}")
passed()
total = xm.all_reduce("sum", torch.tensor([tpu.rank + 1], dtype=torch.int32).to(tpu.device)).item()
if total != sum(range(1, tpu.world_size + 1)):
    raise ArithmeticError(f"an all-reduce over {tpu.world_size} cores came out wrong: {total}")
passed()
"""
_PROGRAM = Program("<tpu_magic probe>", _SOURCE)


@dataclass
class _Stages:
    on_passed: Callable[[str, float], None]
    count: int = 0
    since: float = 0.0

    def advance(self) -> None:
        now = time.monotonic()
        self.on_passed(STAGES[self.count], now - self.since)
        self.count, self.since = self.count + 1, now


class _ProbeReporter(Reporter):
    def __init__(self, layout: Layout, launcher: Launcher, stages: _Stages) -> None:
        super().__init__(Run("probe", Path()), Heading(layout, "cores"), Screen())
        self._launcher, self._stages = launcher, stages

    def note_import(self) -> None:
        if self._launcher.ready and not self._stages.count:
            self._stages.advance()

    def event(self, event: dict[str, Any]) -> None:
        if event["kind"] == "stage":
            self.note_import()
            self._stages.advance()

    def pressed(self) -> None:
        self.note_import()


def prove(
    launcher: Launcher,
    environment: dict[str, str],
    layout: Layout,
    limits: Limits,
    clock: Callable[[], float],
    interrupted: Callable[[], int],
    on_passed: Callable[[str, float], None],
) -> None:
    """Each stage has `limits.startup`. Raises SetupError; after an interrupt it just returns."""
    sources = Sources({_PROGRAM.filename: ("The probe", _SOURCE)})
    job = Job(_PROGRAM, "cores", layout, environment, os.getcwd(), list(sys.path), sources, clock=clock)
    stages = _Stages(on_passed, since=time.monotonic())
    options = RunOptions(hang_timeout=limits.startup, on_hang="stop")
    with (
        open(memory_file("inputs"), "rb") as inputs,
        contextlib.closing(Channels.create(layout.cores, inputs.fileno())) as channels,
    ):
        reporter = _ProbeReporter(layout, launcher, stages)
        attempt = Attempt(launcher, job, channels, options, replace(limits, busy=limits.startup), reporter, Harvest(""))
        with contextlib.closing(attempt.sampler):
            ending = attempt.watch(interrupted)
    if (cause := ending.diagnosis) and not interrupted():
        code = "startup-timeout" if ending.status == "hung" else "unknown" if cause.code == "user-error" else cause.code
        message = f"{STAGES[min(stages.count, len(STAGES) - 1)]}: {cause.message}"
        fix = cause.fix if code == cause.code else ""
        raise SetupError(finding(code, message, fix=fix, cores=cause.cores, details=cause.details))
