"""Adapts IPython's debugger to a core, which has no shell and no keyboard."""

from __future__ import annotations

import bdb
import inspect
import threading
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

import IPython
from IPython.core.debugger import Pdb

from tpu_magic.protocol.frames import is_library, is_ours

if TYPE_CHECKING:
    from tpu_magic.worker.debugging.debugger import Debugger

_making = threading.Lock()


class CorePdb(Pdb):
    """Debugs with a stand-in for IPython's shell, since a real one would make libraries on this core draw widgets."""

    _line: Debugger
    # Whether the code is paused, and has not ended with an exception.
    _is_live = False

    @classmethod
    def attached_to(cls, line: Debugger) -> CorePdb:
        hooks = SimpleNamespace(synchronize_with_editor=lambda *_: None)
        colors = "nocolor" if IPython.version_info[0] >= 9 else "NoColor"
        shell = SimpleNamespace(colors=colors, hooks=hooks, get_exception_only=lambda: "KeyboardInterrupt\n")
        with _making, mock.patch("IPython.core.debugger.get_ipython", lambda: shell):
            pdb = cls(stdin=line, stdout=line, nosigint=True, readrc=False)
        pdb._line, pdb.prompt, shell.find_line_magic = line, "", pdb._inspector
        return pdb

    def _inspector(self, magic: str) -> Callable[..., None]:
        """Returns the function that answers `name?`, `name??` and their long forms."""

        def show(expression: str, **_: Any) -> None:
            value = eval(expression, self.curframe.f_globals, self.curframe.f_locals)
            if magic in ("pinfo2", "psource", "pfile"):
                return self.message(inspect.getsource(value if inspect.isroutine(value) else _class_of(value)))
            signature = inspect.signature(value) if inspect.isfunction(value) or inspect.ismethod(value) else ""
            return self.message(f"{expression}{signature}: {type(value).__name__}\n{inspect.getdoc(value) or ''}")

        return show

    def examine(self, error: BaseException | None) -> None:
        self.reset()
        self.interaction(None, error and error.__traceback__)

    def get_stack(self, frame: FrameType | None, traceback: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """Returns the stack from the user's first frame on, without ours, and the frame to open.

        After an exception that is the user's last.
        """
        whole, at = bdb.Bdb.get_stack(self, frame, traceback)
        own = [index for index, (each, _) in enumerate(whole) if not is_library(each.f_code.co_filename)]
        at = own[-1] if own and frame is None else at
        first = min([at, *own[:1]])
        kept = [
            i for i, (each, _) in enumerate(whole) if i == at or (i >= first and not is_ours(each.f_code.co_filename))
        ]
        return [whole[index] for index in kept], kept.index(at)

    def stop_here(self, frame: FrameType) -> bool:
        return not is_ours(frame.f_code.co_filename) and super().stop_here(frame)

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with self._line.at_prompt():
            super().interaction(frame, traceback)

    def onecmd(self, line: str) -> bool:
        """Runs one command and prints its error, since an exception that left the debugger would end the training."""
        try:
            return super().onecmd(line)
        except (Exception, KeyboardInterrupt) as error:
            self.error(f"{type(error).__name__}: {error}")
            return False

    def error(self, msg: str, *more: Any, **options: Any) -> None:
        """Prints an error. Our refusal to read is shown as a warning, and not as an exception of the user's."""
        super().error(msg.rpartition("NeedsOtherCores: ")[2], *more, **options)

    def do_debug(self, arg: str) -> None:
        """This command is not available on a core."""
        self.error("this command is not available on a core")

    do_interact = do_run = do_restart = do_debug

    def set_continue(self) -> None:
        super().set_continue()
        if self._is_live:
            self._line.leave(has_quit=False)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._is_live = True
        try:
            return super().trace_dispatch(frame, event, arg)
        except bdb.BdbQuit:
            pass
        return self._line.quit()


def _class_of(value: Any) -> Any:
    return value if inspect.isclass(value) or inspect.ismodule(value) else type(value)
