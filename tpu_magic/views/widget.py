"""Provides the screens for a Jupyter kernel: the live dashboard, and plain lines where nobody watches.

The dashboard uses only the widgets that come with ipywidgets, so that it also works with Colab's ipywidgets 7. It is a
column of several widgets, because a redraw resets the selection only in its own part.
"""

import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from IPython.display import display

from tpu_magic.machine.platform import is_kaggle_batch
from tpu_magic.protocol.outcome import Button
from tpu_magic.views import dashboard, map_table, text
from tpu_magic.views import html as h
from tpu_magic.views.dashboard import Parts
from tpu_magic.views.message_pump import ClickPump
from tpu_magic.views.scene import Scene
from tpu_magic.views.screen import PlainScreen, Screen, status_line

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_STYLES = {Button.RETRY: "primary", Button.RESET: "danger"}
_CHARTS_EVERY = 1.0
# Of the kernel's time, what the charts may take.
_SHARE_FOR_CHARTS = 0.005
# A dead kernel cannot say so. The page shows this by itself, once it has had no redraw for so many seconds.
_SILENCE = 15
_STYLE = (
    "<style>@keyframes tpu-magic-hide{to{visibility:hidden;height:0}}"
    "@keyframes tpu-magic-show{to{visibility:visible;height:auto}}"
    ".tpu-magic-alive{overflow:hidden;animation:tpu-magic-hide 0s forwards}"
    ".tpu-magic-gone{overflow:hidden;visibility:hidden;height:0;animation:tpu-magic-show 0s forwards}"
    ".jupyter-widgets-disconnected :is(.tpu-magic-alive,.tpu-magic-gone){animation-delay:0s!important}"
    ".jupyter-widgets-disconnected .tpu-magic table{opacity:.4}"
    ".tpu-magic-answers.jupyter-widgets-disconnected{display:none}</style>"
)
_DURATION = re.compile(r"(?: [\d.]+ (?:s|min|h)\b)+")
_OUTCOMES_KEPT = 20
_outcomes: deque["LivePanel"] = deque()
# For a front end to say that it has drawn the widget, and then between two lines of status if it has not.
_STATUS_EVERY = 2.0
# With so many lines below it, the dashboard may be out of sight.
_A_SCREENFUL = 10
# A new page asks several things in turn, and JupyterLab may give a widget up if that takes two seconds.
_GREETING = 3.0
_NOTHING = {"text/plain": ""}


def widget_bundle(widget: Any, plain: str) -> dict[str, Any]:
    """Returns the bundle that displays a widget raw, since ipywidgets 7 cannot update the display of a widget."""
    return {"text/plain": plain, _WIDGET_VIEW: {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}}


def close_widget(widget: Any) -> None:
    """Closes a widget with its layout and style, which would otherwise stay registered for the life of the kernel."""
    for part in (widget, widget.layout, getattr(widget, "style", None)):
        if part is not None:
            part.close()


class LivePanel:
    """Holds the dashboard's widgets. Each is made when it first has content, since a short run would feel the cost."""

    def __init__(self) -> None:
        import ipywidgets

        self._widgets = ipywidgets
        # A callback may run on another thread, where output goes astray, so it only leaves a note.
        self.clicks: deque[Button] = deque()
        self._buttons: dict[Button, Any] = {}
        self._parts: dict[str, Any] = {}
        self._charts_due, self._alarm = 0.0, ""
        self.root = ipywidgets.VBox(layout={"border": h.BORDER, "padding": "4px 14px", "max_width": "900px"})
        self.root._view_count = 0

    @property
    def views(self) -> int:
        """Returns how often a page has drawn the panel."""
        return self.root._view_count or 0

    def _show(self, name: str, html: str, **layout: str) -> None:
        if name in self._parts:
            self._parts[name].value = h.section(html)
        elif html:
            self._parts[name] = self._widgets.HTML(h.section(html), layout={"margin": "0", "flex": "none", **layout})

    def _box(self, name: str, kind: Any, children: Iterator[Any], **layout: str) -> Any:
        present = tuple(filter(None, children))
        if name not in self._parts and present:
            self._parts[name] = kind(layout={"flex": "none", **layout}, _dom_classes=["tpu-magic-answers"])
        if name in self._parts:
            self._parts[name].children = present
        return self._parts.get(name)

    @property
    def answers(self) -> Any:
        """Returns the widget that holds the alarm and the buttons."""
        return self._parts["answers"]

    def draw(self, parts: Parts, buttons: list[Button], run_id: str, *, goes_on_drawing: bool) -> None:
        self._show("status", _with_last_words(parts.status, run_id, goes_on_drawing))
        self._show("subtitle", parts.subtitle + _STYLE)
        if (alarm := _DURATION.sub("", parts.alarm)) != self._alarm:  # or its stacks would fold again every second
            self._alarm = alarm
            self._show("alarm", h.stack(parts.alarm))
        self._show("countdown", h.stack(parts.countdown))
        for name in ("cores", "remarks"):
            self._show(name, getattr(parts, name))
        withdrawn = [self._buttons.pop(button) for button in list(self._buttons) if button not in buttons]
        self._buttons = {button: self._buttons.get(button) or self._button(button) for button in buttons}
        self._box("buttons", self._widgets.HBox, iter(self._buttons.values()), flex_flow="row wrap")
        self._box("answers", self._widgets.VBox, map(self._parts.get, ("alarm", "countdown", "buttons")))
        self._arrange()
        for widget in withdrawn:
            close_widget(widget)

    def draw_charts(self, render: Callable[[], tuple[str, str]]) -> None:
        if time.monotonic() >= self._charts_due:
            began = time.thread_time()
            in_sight, more = render()
            self._show("charts", in_sight)
            # The widget itself scrolls, since what is inside it is replaced.
            self._show("more charts", more, max_height="260px", overflow="auto", border=h.BORDER, display="block")
            self._arrange()
            self._charts_due = time.monotonic() + max(_CHARTS_EVERY, (time.thread_time() - began) / _SHARE_FOR_CHARTS)

    def _arrange(self) -> None:
        order = ("status", "subtitle", "answers", "cores", "charts", "more charts", "remarks")
        self.root.children = tuple(filter(None, map(self._parts.get, order)))

    def _button(self, button: Button) -> Any:
        widget = self._widgets.Button(description=button.value, button_style=_STYLES.get(button, ""))
        widget.on_click(lambda _: self.clicks.append(button))
        return widget

    def leave_outcome(self, html: str) -> None:
        """Leaves the summary in the widget, since a page loaded during the run gets no more output of its cell."""
        outcome = self._widgets.HTML(html, layout={"margin": "0"})
        self.root.children, self.root.layout.border, self.root.layout.padding = (outcome,), "none", "0"
        self._close_parts()
        self._parts = {"outcome": outcome}
        _outcomes.append(self)
        if len(_outcomes) > _OUTCOMES_KEPT:
            _outcomes.popleft().close()

    def _close_parts(self) -> None:
        for widget in (*self._parts.values(), *self._buttons.values()):
            close_widget(widget)
        self._parts, self._buttons = {}, {}

    def close(self) -> None:
        close_widget(self.root)
        self._close_parts()


def _with_last_words(status: str, run_id: str, goes_on_drawing: bool) -> str:
    """Adds a hidden "Ended" to the status, since a dead kernel cannot redraw.

    A CSS timer uncovers it, and each redraw starts that timer anew.
    """
    words = f"The kernel was restarted, or no longer answers. `{f'%tpu_runs {run_id}'.strip()}` tells how far it got."
    # The beat makes each third of the silence a redraw, even if nothing else has changed.
    timer = f'style="animation-delay:{_SILENCE if goes_on_drawing else 10**7}s"'
    beat = int(time.monotonic() * 3 / _SILENCE)
    return (
        f'<div class="tpu-magic-alive" data-beat="{beat}" {timer}>{h.stack(status)}</div>'
        f'<div class="tpu-magic-gone" {timer}>{h.stack(h.row(h.pill("Ended", h.RED), h.prose(words)))}</div>'
    )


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
            screen = WidgetScreen(shell.kernel)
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

    def __init__(self, kernel: Any) -> None:
        super().__init__()
        self._panel = LivePanel()
        self._pump = ClickPump.for_kernel(kernel)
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

    def print(self, stream: str, lines: str) -> None:
        self._lines_below += lines.count("\n")
        super().print(stream, lines)

    def display(self, bundle: dict[str, str]) -> None:
        self._lines_below += _A_SCREENFUL
        super().display(bundle)

    def draw(self, scene: Scene) -> None:
        snapshot, can_click = scene.snapshot, self._pump is not None
        parts = map_table.parts(scene) if scene.items else dashboard.running(scene, can_click)
        is_paused = snapshot and any(core.is_paused for core in (*snapshot.cores, snapshot.job_process))
        goes_on_drawing = bool(snapshot or scene.items) and not is_paused
        self._panel.draw(parts, _buttons(scene) if can_click else [], scene.run.id, goes_on_drawing=goes_on_drawing)
        if snapshot or scene.items:
            self._panel.draw_charts(
                lambda: dashboard.live_charts(snapshot) if snapshot else map_table.live_charts(scene)
            )
        self._tell_the_status(scene)
        self._ring(scene)

    def _tell_the_status(self, scene: Scene) -> None:
        if time.monotonic() < self._status_due:
            return
        self._status_due = time.monotonic() + _STATUS_EVERY
        if self._panel.views:  # for a notebook that is saved now, and opened without this kernel
            line = f"If no dashboard shows here, see `{f'%tpu_runs {scene.run.id}'.strip()}`."
            bundle = {"text/plain": line, "text/html": h.section(f"<small>{h.faint(line.replace('`', ''))}</small>")}
        else:
            bundle = {"text/plain": (line := "\n".join([status_line(scene), *text.remarks(scene)]))}
        if self._status is None:
            self._status = display(bundle, raw=True, display_id=True)
        elif line != self._status_text:
            self._status.update(bundle, raw=True)
        self._status_text = line

    def _ring(self, scene: Scene) -> None:
        alarm = scene.alarm
        if alarm and not alarm.is_snoozed and not self._is_ringing:
            self._withdraw_alarm()
            self._has_printed_alarm = not self._panel.views
            if self._has_printed_alarm:
                self.print("stderr", text.alarm(alarm) + "\n")
            elif self._lines_below >= _A_SCREENFUL:
                self._alarm = display(widget_bundle(self._panel.answers, text.alarm(alarm)), raw=True, display_id=True)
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
        if self._pump:
            views = self._panel.views
            for caller in self._pump.pump():
                if caller.page not in self._pages:
                    self._greets_until = time.monotonic() + _GREETING
                # A page that was loaded from a file saved before the run has no output to draw the dashboard in.
                if self._pages.setdefault(caller.page, views) == views and caller.waiting_cell:
                    self._pages[caller.page] = None
                    self._pump.display_under(caller.waiting_cell, self._bundle)
        return self._panel.clicks.popleft() if self._panel.clicks else None

    def is_in_demand(self) -> bool:
        return time.monotonic() < self._greets_until

    def finish(self, scene: Scene) -> None:
        try:
            self._withdraw_alarm()
            if self._status:
                self._status.update(_NOTHING, raw=True)
            self._handle.update(summary := _summary(scene), raw=True)
            if self._panel.views or self._pages:
                return self._panel.leave_outcome(summary["text/html"])
        except Exception:
            self._panel.close()
            raise
        self._panel.close()


def _buttons(scene: Scene) -> list[Button]:
    if not scene.alarm:
        return [Button.STOP] if scene.snapshot or scene.items else []
    retry = [] if scene.heading.is_on_kept_cores else [Button.RETRY]
    return [Button.RESET, *retry, Button.STOP if scene.alarm.is_snoozed else Button.KEEP_WAITING]
