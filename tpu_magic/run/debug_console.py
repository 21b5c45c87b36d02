"""Runs the notebook's side of the debugger: one prompt, for whichever cores are paused.

Frames cannot be sent, so the debugger itself runs on the core (`worker/debugging/`), and only lines of text cross.
"""

import re
import time
from collections.abc import Callable, Hashable

from tpu_magic.machine.interrupts import interruptible
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.run.core_group import CoreGroup
from tpu_magic.units import core_list
from tpu_magic.views.screen import Screen
from tpu_magic.watch.monitor import Decision

# Seconds for a core of lower rank to reach the breakpoint too.
_TO_CATCH_UP = 3.0
# A stepping core that has waited this long for its device is waiting for the paused ones.
_BLOCKED = 2.0
_SWITCH = re.compile(r"core(?:\s+(\d{1,6}))?")
_FOR_ALL = re.compile(rf"{e.ON_ALL_CORES}\s*[^\s=]")


class Console:
    """Passes the user's lines to paused cores, and shows their answers."""

    def __init__(self, group: CoreGroup, screen: Screen) -> None:
        self._group, self._screen = group, screen
        self._prompts: dict[int, e.Prompted] = {}
        self._unsaid: dict[int, str] = {}
        self._current: int | None = None
        self._visit: Hashable = None
        # The cores whose answer is awaited; and those to continue if they are paused at this same visit.
        self._awaited: set[int] = set()
        self._going_on: dict[int, Hashable] = {}
        self._since: float | None = None
        self._is_post_mortem = self._has_failed = False
        # A `core N` or `all` line, which the console carries out itself.
        self._held: str | None = None

    def _read(self, slot: int, counter: int) -> int:
        return self._group.report.slots[slot].counters[counter]

    def _paused(self) -> list[int]:
        paused = (slot for slot in range(len(self._group.report.slots)) if self._read(slot, c.PAUSED))
        return sorted(paused, key=self._rank)

    def _rank(self, slot: int) -> int:
        return self._read(slot, c.RANK)

    def _say(self, text: str) -> None:
        if text.strip():
            self._screen.print("stdout", text.removesuffix("\n") + "\n")

    def follow(self, decision: Decision) -> None:
        """Acts on one of the Monitor's decisions. It blocks while the user types."""
        self.absorb(decision)
        if decision.ending:
            self._has_failed = decision.ending.status == "failed"
        elif self._group.state == "running":
            self._attend(is_drawn=decision.snapshot is not None)
        if self._has_failed and not self._is_post_mortem:
            # Kept cores survive another's exception only by leaving the code too.
            for slot in [slot for slot in self._prompts if self._read(slot, c.STAYS)]:
                self._send(slot, "continue")

    def release_all(self) -> None:
        """Lets all paused cores continue. It takes the place of `follow` after a fault in that."""
        for slot in self._paused():
            self._group.host.answer(slot, "continue")

    def absorb(self, decision: Decision) -> None:
        for slot, event in decision.events:
            if isinstance(event, e.Prompted):
                self._prompts[slot], self._unsaid[slot] = event, event.text
            elif isinstance(event, e.DebuggerLeft):
                self._awaited.discard(slot)
                if slot == self._current:
                    self._say(event.text)
                    self._move_on(are_released=not event.has_quit)

    def _move_on(self, *, are_released: bool) -> None:
        others = [slot for slot in self._paused() if slot != self._current and are_released]
        self._going_on.update(dict.fromkeys(others, self._visit))
        self._current, self._awaited, self._since = None, set(), None

    def _attend(self, *, is_drawn: bool) -> None:
        """Opens or continues the dialogue after a report. The first prompt waits until earlier output is shown."""
        for slot in self._going_on.keys() & self._prompts.keys():
            if self._going_on.pop(slot) == self._prompts[slot].visit:
                self._send(slot, "continue")
        if self._current is None:
            if is_drawn and (first := self._choose()) is not None:
                self._open(first)
                self._converse()
        elif self._awaited <= self._prompts.keys():
            self._converse()
        else:
            self._mind_the_stepping(self._current)

    def _choose(self) -> int | None:
        paused = [slot for slot in self._paused() if slot not in self._going_on]
        if not paused or paused[0] not in self._prompts:
            return None
        self._since = self._since or time.monotonic()
        cores = range(len(self._group.report.slots))
        lower = [slot for slot in cores if self._rank(slot) < self._rank(paused[0]) and self._is_in_the_code(slot)]
        may_catch_up = time.monotonic() - self._since < _TO_CATCH_UP or any(self._read(s, c.COMPILING) for s in lower)
        return None if lower and may_catch_up else paused[0]

    def _is_in_the_code(self, slot: int) -> bool:
        return self._read(slot, c.STAGE) == c.Stage.RUNNING

    def _open(self, slot: int) -> None:
        self._current, self._awaited, self._since = slot, {slot}, None
        if len(paused := self._paused()) > 1:
            self._say(
                f"Paused: {core_list(list(map(self._rank, paused)))}. `core N` switches, `all LINE` runs a line on "
                "all of them, and `continue` trains on."
            )

    def _mind_the_stepping(self, slot: int) -> None:
        if self._is_post_mortem:
            return
        if not self._is_in_the_code(slot):  # `next` has run to the end of the cell
            return self._move_on(are_released=True)
        is_waiting = self._read(slot, c.WAIT) and not self._read(slot, c.PAUSED) and not self._read(slot, c.COMPILING)
        self._since = (self._since or time.monotonic()) if is_waiting else None
        others = [other for other in self._prompts if other != slot]
        if others and self._since and time.monotonic() - self._since > _BLOCKED:
            self._say(f"This line waits for {core_list(list(map(self._rank, others)))}, so the pause there is over.")
            for other in others:
                self._awaited.discard(other)
                self._send(other, "continue")

    def _send(self, slot: int, line: str) -> None:
        del self._prompts[slot]
        self._group.host.answer(slot, line)

    def _show_answers(self) -> None:
        slots = sorted(self._awaited, key=self._rank)
        for slot in slots:
            text = self._unsaid.pop(slot, "").rstrip("\n")
            self._say(re.sub(r"(?m)^", f"[core {self._rank(slot)}] ", text) if text and len(slots) > 1 else text)

    def _converse(self) -> None:
        assert self._current is not None
        self._show_answers()
        self._visit, self._since = self._prompts[self._current].visit, None
        layout, rank = self._group.job.layout, self._rank(self._current)
        label = f"[core {rank}] " if self._current < layout.cores else f"[host {rank}] " if layout.hosts > 1 else ""
        line, self._held = self._held, None
        if line is None:
            line = self._ask(f"{label}ipdb> ")
            if line and (_SWITCH.fullmatch(line.strip()) or _FOR_ALL.match(line)):
                self._held = line  # until the next report, since cores may have come while the user was typing
            elif line is not None:
                self._awaited = {self._current}
                self._send(self._current, line)
        elif switch := _SWITCH.fullmatch(line.strip()):
            self._switch(switch[1])
        else:
            self._ask_all(line)

    def _ask(self, prompt: str) -> str | None:
        """Returns the user's next line, or None after an Interrupt at a breakpoint."""
        try:
            with interruptible():
                return self._screen.ask(prompt)
        except KeyboardInterrupt:
            return "quit" if self._is_post_mortem else None
        except (EOFError, NotImplementedError):  # the front end has stopped taking input
            return "continue"

    def _switch(self, wanted: str | None) -> None:
        paused = {self._rank(slot): slot for slot in self._paused()}
        if wanted is not None and int(wanted) in paused:
            self._current = paused[int(wanted)]
            self._awaited = {self._current}
        else:
            refusal = "" if wanted is None else f"*** Core {wanted} is not paused. "
            self._say(f"{refusal}Paused: {core_list([*paused])}.")

    def _ask_all(self, line: str) -> None:
        """Sends the line to all cores, but only if all are paused: a collective in it would wait for a missing one."""
        cores = {slot for slot in range(self._group.job.layout.cores) if self._is_in_the_code(slot)}
        if self._is_post_mortem or not cores or not cores <= set(self._paused()):
            self._say("*** `all` needs every core at a breakpoint.")
        elif not cores <= self._prompts.keys():
            self._held = line
        else:
            self._awaited = cores
            for slot in cores:
                self._send(slot, line)

    def post_mortem(self, slot: int, goes_on: Callable[[], bool]) -> None:
        """Debugs the last exception of that core. `goes_on` must pass the next report's events to `absorb`."""
        self._prompts, self._going_on, self._is_post_mortem = {}, {}, True
        self._current, self._awaited = slot, {slot}
        self._group.host.send_command([slot], c.EXAMINE, self._read(slot, c.EXAMINE) + 1)
        while goes_on() and self._current is not None and not self._group.death:
            if slot in self._prompts:
                self._converse()


def debug_kept_cores(group: CoreGroup, slot: int, screen: Screen) -> None:
    """Debugs the last exception of a kept core, between two cells."""
    console = Console(group, screen)

    def goes_on() -> bool:
        time.sleep(0.02)
        console.absorb(Decision(list(group.look().events)))
        return True

    console.post_mortem(slot, goes_on)
