"""Keeps a fault in one check or view of ours from reaching the training, or the other checks and views.

The first fault of each is named in the summary, and its traceback goes to the record and to the logger `tpu_magic`.
"""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

log = logging.getLogger("tpu_magic")
log.addHandler(logging.NullHandler())  # the summary has the news; this has the traceback for those who ask

Result = TypeVar("Result")


class FaultGuard:
    """Turns an activity off at its first fault, which is logged. `on_fault` gets a notice and the traceback.

    Exceptions of the classes `intended` are no faults: a check raises them to end the run.
    """

    def __init__(self, on_fault: Callable[[str, str], None], intended: tuple[type[Exception], ...] = ()) -> None:
        self._on_fault, self._intended = on_fault, intended
        self.turned_off: set[str] = set()

    def call(self, activity: str, action: Callable[..., Result], *args: Any) -> Result | None:
        """Returns `action(*args)`, or None if it has a fault or the activity has had one before."""
        try:
            return None if activity in self.turned_off else action(*args)
        except Exception as error:
            self._note(activity, "that is turned off, and the run goes on", error)
            return None

    @contextlib.contextmanager
    def surviving(self, activity: str) -> Iterator[None]:
        """Guards a block that must be tried again, also after a fault."""
        try:
            yield
        except Exception as error:
            self._note(activity, "the run goes on", error)

    def _note(self, activity: str, effect: str, error: Exception) -> None:
        if isinstance(error, self._intended):
            raise error
        if activity not in self.turned_off:
            self.turned_off.add(activity)
            notice = f"tpu_magic had a fault while {activity}; {effect}. {type(error).__name__}: {error}"
            log.exception(notice)
            self._on_fault(notice, traceback.format_exc())
