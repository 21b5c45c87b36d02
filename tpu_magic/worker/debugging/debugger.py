"""Runs a core's side of the debugger: where it stops, how it talks to the kernel, and what it refuses to read.

Frames cannot be sent to the kernel, so the debugger runs on the core, and only its lines of text cross.
"""

import contextlib
import io
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.patching import OPTIONAL, substitute
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import quoted
from tpu_magic.worker.commands import Commands
from tpu_magic.worker.core import Core, current, local_cores

_GLANCE = 0.01
_LONGEST_ANSWER = 200_000


class NeedsOtherCores(Exception):
    """Says that a line at the prompt would wait for cores that do not take part in it."""


class Debugger:
    """Serves as the standard input and output of IPython's debugger, on one core."""

    def __init__(self, core: Core) -> None:
        self._core, self._said = core, io.StringIO()
        self._visits: Counter[Hashable] = Counter()
        self._visit: Hashable = None
        self._turn = threading.RLock()
        self._pdb: dict[int, Any] = {}
        self._examined = 0
        self._is_post_mortem = self._has_warned = False
        # The thread that is at the prompt, and whether its line may wait for the other cores.
        self._thread, self._may_wait = 0, False
        self._line = self._refused = ""

    def pause(self, frame: FrameType, header: str | None) -> None:
        core = self._core
        if os.getpid() != core.slot[c.PID] or not core.cell.can_ask:
            return self._skip(frame)
        if core.slot[c.COMMAND] or self._thread == threading.get_ident():
            return None
        site = (frame.f_code.co_filename, frame.f_lineno)
        self._visits[site] += 1
        self._visit, core.slot[c.PAUSED] = (site, self._visits[site]), 1  # before the import, which takes a while
        self.write(f"{header}\n" if header else "")
        return self._own_pdb().set_trace(frame)

    def _skip(self, frame: FrameType) -> None:
        core = self._core
        if not self._has_warned:
            self._has_warned, is_a_fork = True, os.getpid() != core.slot[c.PID]
            why = "it is in a loader's worker or another fork" if is_a_fork else "nobody can answer a prompt here"
            message = f"A breakpoint was skipped, since {why}.{quoted(core.cell.sources.at(frame))}"
            core.warn(finding("breakpoint-skipped", message, fix="use `num_workers=0`." if is_a_fork else ""))

    def _own_pdb(self) -> Any:
        from tpu_magic.worker.debugging.core_pdb import CorePdb

        thread = threading.get_ident()
        return self._pdb.get(thread) or self._pdb.setdefault(thread, CorePdb.attached_to(self))

    def detach(self) -> None:
        """Stops tracing after the user's code, which `next` may have run to its end."""
        if self._pdb.pop(threading.get_ident(), None):
            sys.settrace(None)
            self._core.slot[c.PAUSED] = 0

    def examine_if_asked(self) -> None:
        """Opens the post-mortem debugger on a new thread if the kernel has asked for it.

        The heartbeat thread calls this, since the core's own is waiting for a command or for the next cell.
        """
        if self._core.slot[c.EXAMINE] > self._examined:
            self._examined = self._core.slot[c.EXAMINE]
            threading.Thread(target=self._examine, name="tpu_magic-debugger", daemon=True).start()

    def _examine(self) -> None:
        core, self._is_post_mortem = self._core, True
        core.adopt_thread()
        with core.fault_guard.surviving("debugging"):
            self._own_pdb().examine(core.last_error)
        self._pdb.pop(threading.get_ident(), None)
        self.leave(has_quit=False)

    @contextlib.contextmanager
    def at_prompt(self) -> Iterator[None]:
        core = self._core
        with self._turn:
            self._thread, core.slot[c.PAUSED] = threading.get_ident(), 1
            core.before_call.append(self.before_needing_the_others)
            try:
                yield
            finally:
                core.before_call.remove(self.before_needing_the_others)
                core.slot[c.TICKS] += 1
                self._thread = core.slot[c.PAUSED] = 0

    def write(self, text: str) -> None:
        self._said.write(text)

    def flush(self) -> None:
        pass

    def _take_text(self) -> str:
        text, self._said = self._said.getvalue(), io.StringIO()
        text = text if len(text) < _LONGEST_ANSWER else f"{text[:_LONGEST_ANSWER]}\n[...]\n"
        for filename, (label, _) in self._core.cell.sources.cells.items():
            text = text.replace(filename, f"<{label}>")
        return text

    def readline(self) -> str:
        core, slot = self._core, self._core.slot
        answered, is_live = slot[c.ANSWERS], not self._is_post_mortem
        core.emit(e.Prompted(self._take_text(), self._visit))
        while slot[c.ANSWERS] == answered:
            if is_live and slot[c.COMMAND] == c.UNWIND:
                return "quit\n"
            with contextlib.suppress(KeyboardInterrupt):  # the debugger would take it for a cancelled line
                time.sleep(_GLANCE)
        line = core.context.channels.read_answer(core.index)
        self._line = line.removeprefix(e.ON_ALL_CORES)
        self._may_wait, self._refused = self._line != line or line == self._refused != "", ""
        return f"{self._line}\n"

    def leave(self, *, has_quit: bool) -> None:
        self._core.emit(e.DebuggerLeft(self._take_text(), has_quit))

    def quit(self) -> None:
        """Tells the kernel that the user has quit, and waits for it to stop the cell as the Stop button does."""
        self.leave(has_quit=True)
        while not self._core.slot[c.COMMAND]:
            time.sleep(_GLANCE)
        self._core.state(Commands).interrupt_here()

    def before_read(self, runs_collectives: bool) -> None:
        """Refuses a read at the prompt that would wait for the other cores.

        If this core is ahead, that includes a value whose graph is under way.
        """
        core = self._core
        others = (slot[c.COLLECTIVES] for slot in core.context.counter_file.slots[:-1] if core.exchange)
        if runs_collectives or core.slot[c.COLLECTIVES] > min(others, default=core.slot[c.COLLECTIVES]):
            self.before_needing_the_others()

    def before_needing_the_others(self) -> None:
        if self._thread == threading.get_ident() and not self._may_wait:
            self._refused = self._line
            together = "" if self._is_post_mortem else f" If all cores are paused here, use `all {self._line}`."
            raise NeedsOtherCores(
                "Warning: this needs the other cores, and alone it may wait for ever. Nothing was read."
                f"{together} To try it on this core alone, enter the line again."
            )


def examine_failures() -> None:
    for core in local_cores():
        if core.slot[c.EXAMINE]:
            core.state(Debugger).examine_if_asked()


def _set_trace(frame: FrameType | None = None, *_: Any, header: str | None = None, **__: Any) -> None:
    current().state(Debugger).pause(frame if isinstance(frame, FrameType) else sys._getframe(1), header)


def catch_breakpoints() -> None:
    """Replaces each `set_trace` with ours. `breakpoint()` calls pdb's, unless PYTHONBREAKPOINT names another."""
    for module in ("pdb", "ipdb", "IPython.core.debugger"):
        substitute(f"{module}:set_trace", lambda _: _set_trace, OPTIONAL)
