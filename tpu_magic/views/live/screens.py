"""Provides the screens for a Jupyter kernel: the live dashboard, and plain lines where nobody watches."""

import os
import time
from collections import deque
from typing import Any

from IPython.display import display

from tpu_magic.machine.interrupts import interrupts_deferred
from tpu_magic.machine.platform import is_kaggle_batch
from tpu_magic.protocol.outcome import Button
from tpu_magic.views import dashboard, map_table, text
from tpu_magic.views.live import reloads
from tpu_magic.views.live.message_pump import ClickPump
from tpu_magic.views.live.panel import LivePanel
from tpu_magic.views.live.widget_set import widget_bundle
from tpu_magic.views.scene import Scene
from tpu_magic.views.screen import PlainScreen, Screen, status_line

# For a front end to say that it has drawn the widget, and then between two lines of status if it has not.
_STATUS_EVERY = 2.0
# With so many lines below it, the dashboard may be out of sight.
_A_SCREENFUL = 10
# A new page asks several things in turn, and shows no widget until it has all answers.
_GREETING = 3.0
# At a prompt: the seconds between two looks for a click, and the lines of output that a new page is shown.
_GLANCE, _LINES_AT_A_PROMPT = 0.03, 20
_NOTHING = {"text/plain": ""}


def is_attended(shell: Any) -> bool:
    """Says whether somebody is at the notebook. Front ends allow input; nbclient and papermill do not."""
    kernel = getattr(shell, "kernel", None)
    return bool(getattr(kernel, "_allow_stdin", kernel is not None)) and not is_kaggle_batch(os.environ)


def screen_for(shell: Any) -> Screen:
    if getattr(shell, "kernel", None) is None:
        return PlainScreen()
    screen = BatchScreen()
    if is_attended(shell):
        try:
            screen = WidgetScreen(shell)
        except Exception as error:  # whatever a mismatched ipywidgets raises
            print(f"The dashboard is not available ({type(error).__name__}: {error}); showing plain lines.")
    screen.can_ask = is_attended(shell)
    return screen


def _summary(scene: Scene) -> dict[str, str]:
    if scene.items:
        return {"text/html": map_table.as_html(scene), "text/plain": map_table.summary(scene)}
    return {"text/html": dashboard.summary(scene), "text/plain": text.summary(scene)}


class BatchScreen(PlainScreen):
    """Prints lines and then a static summary, for a notebook that nobody is watching."""

    def display(self, bundle: dict[str, str]) -> None:
        display(bundle, raw=True)

    def finish(self, scene: Scene) -> None:
        self._say_news(scene)
        self.display(_summary(scene))


class WidgetScreen(BatchScreen):
    """Shows the live dashboard with its buttons, and plain lines where the front end does not draw it."""

    is_attended = True

    def __init__(self, shell: Any) -> None:
        super().__init__()
        self._panel, self._cell = LivePanel(), reloads.running_cell(shell)
        self._pump = ClickPump.for_kernel(shell.kernel)
        self._is_in_older_outputs = reloads.replace_earlier_runs(self._cell, self._panel.root)
        self._bundle = widget_bundle(self._panel.root, "The live dashboard needs ipywidgets.")
        self._handle = display(self._bundle, raw=True, display_id=True)
        # Two more outputs, once they are needed: a line of status, and the alarm below what was printed.
        self._status: Any = None
        self._alarm: Any = None
        self._status_text, self._status_due = "", time.monotonic() + _STATUS_EVERY
        self._lines_below, self._is_ringing, self._has_printed_alarm = 0, False, False
        # By page that has come during the run: the views that there were before it, until it has one.
        self._pages: dict[str, int | None] = {}
        self._greets_until = 0.0
        self._last_lines: deque[str] = deque(maxlen=_LINES_AT_A_PROMPT)
        self._beside_the_summary: list[Any] = []

    def print(self, stream: str, lines: str) -> None:
        self._lines_below += lines.count("\n")
        self._last_lines += lines[-20_000:].splitlines()
        super().print(stream, lines)

    def display(self, bundle: dict[str, str]) -> None:
        self._lines_below += _A_SCREENFUL
        super().display(bundle)

    def draw(self, scene: Scene) -> None:
        snapshot, can_click = scene.snapshot, self._pump is not None
        parts = map_table.parts(scene) if scene.items else dashboard.running(scene, can_click)
        goes_on_drawing = not snapshot.is_paused if snapshot else bool(scene.items)
        self._panel.draw(parts, _buttons(scene) if can_click else [], scene.run.id, goes_on_drawing=goes_on_drawing)
        if not self.is_in_demand():  # a page that is still loading cannot take the widgets of a new chart
            self._draw_charts(scene)
        self._tell_the_status(scene)
        self._ring(scene)

    def _draw_charts(self, scene: Scene) -> None:
        if snapshot := scene.snapshot:
            self._panel.charts.draw(lambda: dashboard.live_charts(snapshot), snapshot.marks)
        elif scene.items:
            self._panel.charts.draw(lambda: map_table.live_charts(scene), ())

    def _tell_the_status(self, scene: Scene) -> None:
        if time.monotonic() < self._status_due:
            return
        self._status_due = time.monotonic() + _STATUS_EVERY
        if self._panel.views:
            bundle = reloads.where_to_look(scene.run.id)
        else:
            bundle = {"text/plain": "\n".join([status_line(scene), *text.remarks(scene)])}
        if self._status is None:
            self._status = display(bundle, raw=True, display_id=True)
        elif bundle["text/plain"] != self._status_text:
            self._status.update(bundle, raw=True)
        self._status_text = bundle["text/plain"]

    def _ring(self, scene: Scene) -> None:
        alarm = scene.alarm
        if alarm and not alarm.is_snoozed and not self._is_ringing:
            self._withdraw_alarm()
            self._has_printed_alarm = not self._panel.views
            if self._has_printed_alarm:
                self.print("stderr", text.alarm(alarm) + "\n")
            elif self._lines_below >= _A_SCREENFUL:
                self._alarm = display(
                    widget_bundle(self._panel.answers(), text.alarm(alarm)), raw=True, display_id=True
                )
        elif not alarm:
            self._withdraw_alarm()
            if self._has_printed_alarm and scene.snapshot:
                self.print("stderr", "The alarm is off, and the run goes on.\n")
            self._has_printed_alarm = False
        self._is_ringing = alarm is not None and not alarm.is_snoozed

    def _withdraw_alarm(self) -> None:
        if self._alarm:
            self._alarm = self._alarm.update(_NOTHING, raw=True)

    def pressed(self) -> Button | None:
        self._answer_the_pages()
        return self._panel.clicks.popleft() if self._panel.clicks else None

    def _answer_the_pages(self) -> None:
        if self._pump:
            views = self._panel.views
            for caller in self._pump.pump():
                if caller.page not in self._pages:
                    self._greets_until = time.monotonic() + _GREETING
                # A page that was loaded from a file saved before the run has no output to draw the dashboard in.
                if self._pages.setdefault(caller.page, views) == views and caller.waiting_cell:
                    self._pages[caller.page] = None
                    self._pump.display_under(caller.waiting_cell, self._bundle)

    def is_in_demand(self) -> bool:
        return time.monotonic() < self._greets_until

    def ask(self, prompt: str) -> str:
        """Waits for a line as `input` does, and meanwhile answers clicks and new pages. Stop acts as an Interrupt."""
        if not (self._pump and self._pump.request_line(prompt)):
            return super().ask(prompt)
        panel = self._panel
        panel.set_prompt(prompt, "\n".join(self._last_lines))
        panel.show_buttons([Button.STOP])
        while (line := panel.typed.popleft() if panel.typed else self._pump.typed_line(_GLANCE)) is None:
            with interrupts_deferred():
                self._answer_the_pages()
            if Button.STOP in panel.clicks:  # it stays there for `pressed`
                self.print("stdout", "If the prompt is still open, press Enter in it before you run another cell.\n")
                raise KeyboardInterrupt
            if self._pages:
                panel.show_prompt()
        self._last_lines.append(prompt + line)
        return line

    def show_on_every_page(self, widget: Any) -> None:
        self._beside_the_summary.append(widget)

    def finish(self, scene: Scene) -> None:
        panel, boxes = self._panel, [self._panel.root]
        is_seen = panel.views or self._pages or self._is_in_older_outputs
        try:
            self._withdraw_alarm()
            if self._status:
                self._status.update(_NOTHING, raw=True)
            summary = _summary(scene)
            # Such a cell is often run again at once. This empty box then shows the new run on a reloaded page.
            if is_seen and self._cell.cell_id and scene.run.status != "succeeded":
                boxes.append(panel.lasting.box())
                display(widget_bundle(boxes[-1], ""), raw=True)
                summary["text/html"] += reloads.HIDE_LOST_WIDGETS
            self._handle.update(summary, raw=True)
            if is_seen:
                panel.leave_outcome(summary["text/html"], self._beside_the_summary)
                return reloads.keep_open(self._cell, panel.lasting, boxes)
        except Exception:
            if not self._is_in_older_outputs:  # those must not refer to a closed widget
                panel.close()
            raise
        panel.close()


def _buttons(scene: Scene) -> list[Button]:
    if not scene.alarm:
        return [Button.STOP] if scene.snapshot or scene.items else []
    retry = [] if scene.heading.is_on_kept_cores else [Button.RETRY]
    return [Button.RESET, *retry, Button.STOP if scene.alarm.is_snoozed else Button.KEEP_WAITING]
