"""All that a view of a run may show."""

from __future__ import annotations

from dataclasses import dataclass

from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.run.alarm import Alarm
from tpu_magic.run.outcome import Run
from tpu_magic.watch.snapshot import Snapshot
from tpu_magic.wire.job import Layout, Mode


@dataclass(frozen=True)
class Heading:
    layout: Layout
    mode: Mode
    chosen_by_auto: bool = False


@dataclass(frozen=True)
class Scene:
    heading: Heading
    run: Run
    snapshot: Snapshot | None
    notices: tuple[str, ...] = ()
    alarm: Alarm | None = None
    # What the kernel itself is doing, between attempts.
    activity: str = ""
    # Only when the run is over: the lines of its summary.
    facts: tuple[str, ...] = ()
    # Why the run is ending, while its weights are rescued.
    ending: Diagnosis | None = None
