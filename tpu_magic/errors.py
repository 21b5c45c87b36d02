"""Defines the exceptions that users see."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis


def _rendered(error: BaseException, diagnosis: Diagnosis | None) -> list[str]:
    words = "" if diagnosis is None else diagnosis.message if diagnosis.code == "stopped" else diagnosis.as_failure()
    return f"\x1b[31m{type(error).__name__}\x1b[0m: {words}".removesuffix(": ").splitlines()


@contextlib.contextmanager
def interrupt_told_briefly(why: Callable[[], Diagnosis | None] = lambda: None) -> Iterator[None]:
    """Makes IPython show a KeyboardInterrupt from this block briefly, with the diagnosis of `why` and no traceback."""
    try:
        yield
    except KeyboardInterrupt as error:
        lines = _rendered(error, why())
        vars(error).setdefault("_render_traceback_", lambda: lines)
        raise


class DiagnosedError(Exception):
    """Carries a failure with its cause and remedy. Raised inside a run, it sets the run's diagnosis."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis

    def __str__(self) -> str:
        return self.diagnosis.as_failure()

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of our frames, which would say nothing about the user's fault.
        details = self.diagnosis.details if self.diagnosis.code != "stopped" else ""
        return [*([*details.splitlines(), ""] if details else []), *_rendered(self, self.diagnosis)]


class RunError(DiagnosedError):
    """A run failed, hung, or was ended by a button. See `.diagnosis`."""

    # After `tpu_magic.map`: for each item, its value or its exception.
    results: list[Any] | None = None


class SetupError(DiagnosedError):
    """The runtime could not be installed or proven. See `.diagnosis`."""


class BadUsage(ValueError):
    """Reports a wrong flag, cell or file that was found before anything started."""


class HelpWanted(Exception):
    """Signals that `--help` was given. Its message is the help text."""
