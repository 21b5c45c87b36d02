"""Passes what happens in a run on to the screen and the record. A fault in either never stops the run."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.run.alarm import Alarm
from tpu_magic.run.outcome import Run
from tpu_magic.views.scene import Heading, Scene
from tpu_magic.views.screen import Button, Screen
from tpu_magic.watch.lines import Line
from tpu_magic.watch.snapshot import Snapshot

if TYPE_CHECKING:
    from tpu_magic.record.writer import Recorder

_MOST_DISPLAYS = 200
_MOST_NOTICES = 20


class Reporter:
    def __init__(self, run: Run, heading: Heading, screen: Screen) -> None:
        self.run, self._heading = run, heading
        self._screen = screen
        self.recorder: Recorder | None = None
        self.notices: list[str] = []
        self._displayed: Counter[tuple[int | None, str]] = Counter()
        self._displays = 0

    @property
    def is_attended(self) -> bool:
        return self._screen.is_attended

    @contextlib.contextmanager
    def tolerating(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = f"tpu_magic had a fault while {activity}; the run goes on. {type(error).__name__}: {error}"
            if not any(notice.startswith(text.partition(";")[0]) for notice in self.notices):
                self.notices.append(text)

    def mark(self, text: str) -> None:
        """Adds to the record's timeline."""
        if self.recorder:
            self.recorder.mark(text)

    def notify(self, text: str) -> None:
        if text not in self.notices and len(self.notices) < _MOST_NOTICES:
            self.notices.append(text)
            self.mark(text)

    def warn(self, warning: Diagnosis, *, beside_others: bool = False) -> None:
        """One of each code, unless `beside_others`."""
        if beside_others or all(known.code != warning.code for known in self.run.warnings):
            self.run.warnings.append(warning)
            self.mark(f"Warning: {warning.code}")

    def event(self, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "notice":
                self.notify(event["text"])
            case "warning":
                self.warn(Diagnosis(**event["diagnosis"]))
            case "display":
                self._display(event["slot"], event["bundle"])
            case "checkpoint":
                self.mark(f"Checkpoint at position {event['position']}")

    def _display(self, slot: int, bundle: dict[str, str]) -> None:
        """Like lines, what several cores display alike is shown once."""
        rich = {mime: data for mime, data in bundle.items() if mime != "text/plain"}
        digest = hashlib.sha256(json.dumps(rich).encode()).hexdigest()
        if self._displays >= _MOST_DISPLAYS:
            return self.notify(f"Only the first {_MOST_DISPLAYS} displays are shown.")
        self._displayed[slot, digest] += 1
        if self._displayed[slot, digest] > self._displayed[None, digest]:
            self._displayed[None, digest] += 1
            self._displays += 1
            with self.tolerating("drawing"):
                self._screen.display(bundle)

    def log(self, rank: int | None, data: bytes) -> None:
        self._record(lambda recorder: recorder.log(rank, data))

    def print(self, lines: dict[str, list[Line]]) -> None:
        with self.tolerating("printing"):
            for stream, batch in lines.items():
                if batch:
                    self._screen.print(stream, "".join(f"{line}\n" for line in batch))

    def draw(self, snapshot: Snapshot | None, alarm: Alarm | None = None, activity: str = "") -> None:
        with self.tolerating("drawing"):
            self._screen.draw(Scene(self._heading, self.run, snapshot, tuple(self.notices), alarm, activity))
        if snapshot:
            self._record(lambda recorder: recorder.sample(snapshot, alarm.diagnosis if alarm else None))

    def draw_ending(self, diagnosis: Diagnosis | None, activity: str) -> None:
        with self.tolerating("drawing"):
            self._screen.draw(Scene(self._heading, self.run, None, tuple(self.notices), None, activity, (), diagnosis))

    def _record(self, write: Callable[[Recorder], None]) -> None:
        if self.recorder:
            with self.tolerating("recording"):
                write(self.recorder)
            if self.recorder.trouble:
                self.notify(self.recorder.trouble)

    def pressed(self) -> Button | None:
        with self.tolerating("reading clicks"):
            if button := self._screen.pressed():
                self.mark(f"Clicked: {button.value}")
            return button
        return None

    def finish(self, snapshot: Snapshot | None, facts: list[str]) -> None:
        heading, layout = self._heading, self._heading.layout
        if snapshot and len(snapshot.cores) == 1 < layout.cores and snapshot.cores[0] is not snapshot.body:
            heading = replace(heading, layout=replace(layout, processes=1, threads=1))
            facts = [*facts, f"The cell's spawn used 1 core, and left {layout.cores - 1} idle."]
        self._record(lambda recorder: recorder.finish(snapshot, facts))
        scene = Scene(heading, self.run, snapshot, tuple(self.notices), facts=tuple(facts))
        try:
            self._screen.finish(scene)
        except Exception as error:
            print(f"The run {self.run.status}, but its summary could not be drawn: {error!r}")
