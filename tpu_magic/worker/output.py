"""Sends what a core prints or displays to that core's own channels."""

import base64
import faulthandler
import functools
import io
import json
import os
import re
import sys
import threading
from collections import deque
from typing import Any

from tpu_magic.ipc.channels import DUMP_SIGNAL, Streams
from tpu_magic.masking import SHORTEST
from tpu_magic.patching import OPTIONAL, substitute
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.worker.seat import Seat, current, seats
from tpu_magic.worker.secrets import KnownSecrets

# A widget made on a core has no model in the notebook.
_WIDGET = "application/vnd.jupyter.widget-view+json"
_PRINTED = "_tpu_magic_printed"
# Distinct ones. `print` makes one for each of its arguments.
_RECENT_WRITES = 32
# In a line with one of these words, another number is no news, as in "Retrying (2)" after "Retrying (1)".
_WAITING = re.compile(
    rb"(?i)\b((re-?)?tr(y|ying|ies)|wait|attempt|(re)?connect|sleep|poll|time(d )?out|refused|unavailable|not yet)"
)
_NUMBERS = b"0123456789"


def bytes_printed_by(thread: threading.Thread) -> int:
    return getattr(thread, _PRINTED, 0)


class _Chatter:
    """Tells the kernel, before they are written, which of a core's bytes are no sign of progress."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._recent: deque[int] = deque(maxlen=_RECENT_WRITES)
        self._is_waiting = False

    def note(self, data: bytes) -> None:
        seat, is_waiting = self._seat, self._is_waiting or bool(_WAITING.search(data, 0, 200))
        self._is_waiting = is_waiting and not data.endswith(b"\n")  # `print` writes a line in pieces
        form = hash(data.translate(None, _NUMBERS) if is_waiting else data)
        is_foreground, is_repeated = seat.is_foreground(), form in self._recent
        if not is_repeated and len(data) >= SHORTEST:
            seat.fuses.call("looking for secrets", seat.state(KnownSecrets).before_printing)
        if is_foreground and not is_repeated:
            self._recent.append(form)
        kind = b.BACKGROUND_BYTES if not is_foreground else b.REPEATED_BYTES if is_repeated else b.FRESH_BYTES
        seat.slot[kind] += len(data)


class _Router(io.RawIOBase):
    """Two cores that share a process share descriptors 1 and 2, so Python's writes are routed by thread."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.name = "<stdout>" if fd == 1 else "<stderr>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def write(self, data: Any) -> int:
        thread = threading.current_thread()
        setattr(thread, _PRINTED, bytes_printed_by(thread) + len(data))
        if seats():
            current().state(_Chatter).note(bytes(data))
        return os.write(current().streams[self._fd - 1] if len(seats()) > 1 else self._fd, data)


def install_streams() -> None:
    """Before any library is imported: some keep the stream that they find then."""
    for name, fd in (("stdout", 1), ("stderr", 2)):
        router: Any = _Router(fd)
        setattr(sys, name, io.TextIOWrapper(router, "utf-8", "backslashreplace", write_through=True))


def replace_ipythons_display() -> None:
    """Without a shell it would print `<HTML object>`. It moved to the first module in IPython 8."""
    for name in ("IPython.core.display_functions", "IPython.core.display"):
        substitute(f"{name}:display", lambda _: display, OPTIONAL)


def redirect(streams: Streams) -> None:
    os.dup2(streams.stdout, 1)
    os.dup2(streams.stderr, 2)
    faulthandler.enable(streams.dumps)
    faulthandler.register(DUMP_SIGNAL, streams.dumps)


def display(*values: Any, **_: Any) -> None:
    """Shows the values in the notebook, as IPython's `display` does."""
    for value in values:
        # Importing IPython takes longer than a whole short run, so plain values do without.
        is_rich = any(name.startswith("_repr_") or name == "savefig" for name in dir(type(value)))
        bundle = _formatter().format(value, exclude=[_WIDGET])[0] if is_rich else {}
        if bundle.keys() - {"text/plain"}:
            current().emit(e.Displayed(json.loads(json.dumps(bundle, default=_as_text))))
        else:
            print(repr(value))


def _as_text(data: Any) -> str:
    return base64.b64encode(data).decode() if isinstance(data, bytes) else str(data)


@functools.cache
def _formatter() -> Any:
    from IPython.core.formatters import DisplayFormatter
    from IPython.core.pylabtools import print_figure

    formatter = DisplayFormatter()
    formatter.ipython_display_formatter.enabled = False
    formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", print_figure)
    return formatter
