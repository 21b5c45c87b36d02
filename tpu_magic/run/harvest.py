"""What the cores of a run have sent that is worth keeping: results, and word of checkpoints."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpu_magic.record.results import Results
from tpu_magic.transfer.inputs import Shipment
from tpu_magic.transfer.store import Manifest


class Harvest:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self.expects_checkpoints = False
        self._hollow: Manifest | None = None
        self._of_checkpoint: Manifest | None = None
        # The newest that the run has written or resumed from, and what tells it from the one before.
        self.checkpoint: Path | None = None
        self.progress: str | None = None
        self.manifest: Manifest | None = None
        # Of the attempts that were retried, the one that got furthest.
        self._earlier = Manifest()
        self.is_from_an_earlier_attempt = False
        self.start_attempt()

    def start_attempt(self) -> None:
        if last := self.manifest:
            # What lies in memory has gone with its attempt.
            if last.has_model and last.step > self._earlier.step and all(e.place == "disk" for e in last.entries):
                last, self._earlier = self._earlier, last
            with contextlib.suppress(OSError):
                (self._folder / last.file).unlink()
        self.manifest = None
        self.steps_at_checkpoint = 0
        # About a resume that no step followed.
        self.nothing_left = ""

    @property
    def has_all(self) -> bool:
        return self.manifest is not None and self.manifest.is_complete

    def absorb(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "results" if not self.has_all:
                self.manifest = Manifest.from_json(event["manifest"])
            case "hollow":
                self._hollow = Manifest.from_json(event["manifest"])
            # A cell with neither only loads a model.
            case "nothing-left" if event["has_optimizer"] or self.expects_checkpoints:
                self.nothing_left = event["message"]
            case "checkpoint":
                self.checkpoint, self.progress = Path(event["path"]), event["progress"]
                self.steps_at_checkpoint = event["own_steps"]
                if self._hollow:
                    self._of_checkpoint = replace(self._hollow, checkpoint=event["path"], step=event["steps"])
                    with contextlib.suppress(OSError):  # now, in case the kernel dies
                        Results(self._folder, self._of_checkpoint).save()

    def results(self, shipment: Shipment, memory: int, *, succeeded: bool) -> Results:
        """Those of the last attempt. If that failed, those of the last checkpoint or of an attempt that got further."""
        manifest = self.manifest or Manifest()
        if not succeeded and not manifest.has_model and self._of_checkpoint and self._of_checkpoint.has_model:
            manifest = self._of_checkpoint
        has_got_less_far = self.checkpoint is None and manifest.step < self._earlier.step
        if not succeeded and self._earlier.has_model and (has_got_less_far or not manifest.has_model):
            manifest, self.is_from_an_earlier_attempt = self._earlier, True
        is_in_memory = any(entry.place == "memory" for entry in manifest.entries)
        results = Results(self._folder, manifest, open(os.dup(memory), "rb") if is_in_memory else None)
        if numbers := sorted({number for entry in manifest.entries for number in (*entry.nodes, *entry.changed)}):
            nodes = shipment.nodes()
            results.originals.update({number: nodes[number] for number in numbers})
        results.remove_other_files()
        if manifest.entries:
            try:
                results.save()
            except OSError as error:
                manifest.disk_trouble = manifest.disk_trouble or str(error.strerror)
        return results
