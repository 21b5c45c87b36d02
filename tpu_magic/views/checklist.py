"""Shows the checklist that setup ticks off."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from tpu_magic.units import core_list, duration
from tpu_magic.views import html as h

_COLOURS = {"✓": h.GREEN, "✗": h.RED, "!": h.AMBER, "•": h.GREY}


class Checklist:
    """Prints each finished item as a line of text."""

    def __init__(self) -> None:
        self._items: list[tuple[str, str, str]] = []
        self._pending, self._activity, self._since = "", "", 0.0

    def _add(self, mark: str, text: str, seconds: float | None = None) -> None:
        self._items.append((mark, text, "" if seconds is None else duration(seconds)))
        self._pending = self._activity = ""
        self._added()

    def _added(self) -> None:
        print(_line(*self._items[-1]), flush=True)

    def _changed(self) -> None:
        pass

    def say(self, text: str) -> None:
        self._add("•", text)

    def caution(self, text: str) -> None:
        self._add("!", text)

    def passed(self, text: str, seconds: float | None = None) -> None:
        self._add("✓", text, seconds)

    def begin(self, text: str) -> None:
        self._pending, self._since = text, time.monotonic()
        self._changed()

    def note_activity(self, text: str) -> None:
        self._activity = f"{duration(time.monotonic() - self._since)}  {text[:120]}"
        self._changed()

    def fail_pending(self) -> None:
        if self._pending:
            self._add("✗", self._pending, time.monotonic() - self._since)

    @contextlib.contextmanager
    def step(self, text: str) -> Iterator[None]:
        self.begin(text)
        yield
        self.passed(text, time.monotonic() - self._since)


class Silent(Checklist):
    """Shows nothing. It is for work in the middle of a run, when the screen is the dashboard's."""

    def _added(self) -> None:
        pass


def _line(mark: str, text: str, took: str) -> str:
    return f"{mark} {text}" + (f" ({took})" if took else "")


class NotebookChecklist(Checklist):
    """Shows the checklist as one output that is redrawn in place."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        super().__init__()
        self._handle = DisplayHandle()
        self._show = self._handle.display

    def _added(self) -> None:
        self._changed()

    def _changed(self) -> None:
        items = self._items + ([("…", self._pending, self._activity)] if self._pending else [])
        rows = (
            f'<div><b style="display:inline-block;width:1.3em;color:{_COLOURS.get(mark, h.BLUE)}">{mark}</b>'
            f"{h.prose(text)} {h.faint(took)}</div>"
            for mark, text, took in items
        )
        html = h.panel(f"<div>{''.join(rows)}</div>")
        self._show({"text/html": html, "text/plain": "\n".join(_line(*item) for item in items)}, raw=True)
        self._show = self._handle.update


def tell_by_host(lines: Sequence[Sequence[str]], say: Callable[[str], None]) -> None:
    """Says each line once, with the hosts that it is about."""
    hosts: dict[str, list[int]] = {}
    for host, own in enumerate(lines):
        for line in own:
            hosts.setdefault(line, []).append(host)
    for line, found in hosts.items():
        say(f"{core_list(found, 'host').capitalize()}: {line}")
