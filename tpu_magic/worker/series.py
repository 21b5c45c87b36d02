"""Which series of checkpoints a core is in. Each fold of a cell has its own."""

import weakref
from collections.abc import Callable
from typing import Any

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.transfer.models import unwrapped
from tpu_magic.worker.seat import Seat


def _reference(value: Any) -> Callable[[], Any]:
    """Weak where it can be, so that a finished fold's model leaves the device."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class Series:
    """Its number and its line are on the board, since each spawn of a cell has new processes."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._objects: dict[str, Callable[[], Any]] | None = None
        self._announced: dict[str, Callable[[], Any]] = {}
        self._steps_before = 0
        # What the cell chose when the series began.
        self.settings: dict[str, str] | None = None
        self.has_written = False
        # The position of a resume that nothing has followed yet, in a list since it may be None.
        self._resumed_at: list[Any] = []
        self._steps_then = 0

    @property
    def number(self) -> int:
        return self._seat.slot[b.SERIES] or 1

    @property
    def steps(self) -> int:
        """Of the whole series, over all its runs."""
        return self._seat.slot[b.STEPS] + self._steps_before

    @property
    def is_unread(self) -> bool:
        return not self._seat.slot[b.SERIES]

    def enter(self, stateful: dict[str, Any]) -> bool:
        """For a resume. Whether it starts the next series."""
        slot, objects = self._seat.slot, {name: unwrapped(value) for name, value in stateful.items()}
        site = hash(self._seat.caller())
        if self._objects is None:  # another function's spawn loads what the first has trained
            is_next = bool(slot[b.SERIES]) and slot[b.SERIES_SITE] == site
        else:
            is_next = any(name in self._objects and self._objects[name]() is not objects[name] for name in objects)
        if is_next:
            self.close()
            self.settings, self.has_written, self._announced = None, False, {}
        if is_next or self._objects is None:
            self._objects, self._steps_before = {}, -slot[b.STEPS]
        self._objects.update({name: _reference(value) for name, value in objects.items()})
        slot[b.SERIES], slot[b.SERIES_SITE] = self.number + is_next, site
        return is_next

    def is_news(self, stateful: dict[str, Any]) -> bool:
        """Whether the kernel has yet to hear of these objects."""
        known, self._announced = self._announced, {name: _reference(unwrapped(v)) for name, v in stateful.items()}
        durable = (name for name, value in stateful.items() if hasattr(value, "state_dict"))
        return known.keys() != stateful.keys() or any(known[name]() is not self._announced[name]() for name in durable)

    def note_resume(self, position: Any, steps: int, settings: dict[str, str]) -> None:
        self._steps_then = self._seat.slot[b.STEPS]
        self._steps_before, self.settings, self._resumed_at = steps - self._steps_then, settings, [position]

    def note_checkpoint(self) -> None:
        self.has_written, self._resumed_at = True, []

    def close(self) -> None:
        """At the end of the series or of the core's code."""
        seat = self._seat
        if self._resumed_at and seat.slot[b.STEPS] == self._steps_then and seat.rank == 0:
            message = f"The resume returned position {self._resumed_at[0]!r}, and no step followed: 0 were trained."
            if self.has_written:
                fix = "give each fold a new model and optimizer; with the same ones, it resumes the fold before it."
                seat.warn(finding("resume-overrides", message, fix=fix))
            else:  # a fold that an earlier run has finished is no fault, so the kernel decides at the end
                seat.emit(e.NothingLeft(message, bool(self.settings)))
        self._resumed_at = []
