"""Leads `%pdb on` and `%debug` to the core that raised. IPython's own would open in our code."""

import sys
from dataclasses import replace
from typing import Any

from tpu_magic.errors import RunError
from tpu_magic.options import RunOptions
from tpu_magic.run.debug_console import debug_kept_cores
from tpu_magic.run.session import Session
from tpu_magic.views.screen import PlainScreen


def heeding_pdb(shell: Any, options: RunOptions) -> RunOptions:
    """Returns the options with `--pdb` added if the shell has `%pdb on`."""
    return replace(options, pdb=True) if shell and shell.call_pdb else options


class PostMortem:
    """Stands in for one shell's `debugger`."""

    def __init__(self, shell: Any, session: Session) -> None:
        self._shell, self._session, self._usual = shell, session, shell.debugger
        shell.debugger = self._debug

    def close(self) -> None:
        if self._shell.debugger == self._debug:
            del self._shell.debugger

    def _debug(self, force: bool = False) -> None:
        error: Any = getattr(sys, "last_value", None)
        error = error if isinstance(error, RunError) else getattr(error, "__cause__", None)  # that of a call
        if not isinstance(error, RunError):
            return self._usual(force)
        if not force or sys._getframe(1).f_code.co_name == "showtraceback":  # the run has opened it already
            return None
        session = self._session
        with session.exclusively(RunError):
            kept, run = session.kept_cores.living(self._shell.user_ns), session.last_run
            if (
                kept
                and run
                and kept.run_id == run.id
                and run.diagnosis is error.diagnosis
                and kept.failed_slot is not None
            ):
                return debug_kept_cores(kept.group, kept.failed_slot, PlainScreen())
        print("The frames of that run have ended with its cell. To debug it, run it again with `--pdb`, or `%pdb on`.")
        return None
