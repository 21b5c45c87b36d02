"""Keeps a fault in one check or view of ours from reaching the training, or the other checks and views."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

log = logging.getLogger("tpu_magic")
log.addHandler(logging.NullHandler())  # the summary has the news; this has the traceback for those who ask

Result = TypeVar("Result")


class FaultGuard:
    """Each activity has a fuse. Its first fault is logged, and `on_fault` gets a notice and the traceback."""

    def __init__(self, on_fault: Callable[[str, str], None]) -> None:
        self._on_fault = on_fault
        self.turned_off: set[str] = set()

    def call(self, activity: str, action: Callable[..., Result], *args: Any) -> Result | None:
        """Does nothing once the activity has had a fault."""
        if activity not in self.turned_off:
            with self.surviving(activity, "that is turned off, and the run goes on"):
                return action(*args)
        return None

    @contextlib.contextmanager
    def surviving(self, activity: str, effect: str = "the run goes on") -> Iterator[None]:
        """For what must be tried again all the same."""
        try:
            yield
        except Exception as error:
            if activity not in self.turned_off:
                self.turned_off.add(activity)
                notice = f"tpu_magic had a fault while {activity}; {effect}. {type(error).__name__}: {error}"
                log.exception(notice)
                self._on_fault(notice, traceback.format_exc())
