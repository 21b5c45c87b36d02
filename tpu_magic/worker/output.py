"""Sends what a core prints or displays to that core's own channels."""

from __future__ import annotations

import base64
import contextlib
import faulthandler
import io
import os
import sys
import threading
from typing import Any

from tpu_magic.importing import when_imported
from tpu_magic.wire.channels import DUMP_SIGNAL, Streams
from tpu_magic.worker.seat import current, seats

_RICH_FORMS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_latex_": "text/latex",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
}


_PRINTED = "_tpu_magic_printed"


def bytes_printed_by(thread: threading.Thread) -> int:
    return getattr(thread, _PRINTED, 0)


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
        return os.write(current().streams[self._fd - 1] if len(seats()) > 1 else self._fd, data)


def install_streams() -> None:
    """Before any library is imported: some keep the stream that they find then."""
    for name, fd in (("stdout", 1), ("stderr", 2)):
        router: Any = _Router(fd)
        setattr(sys, name, io.TextIOWrapper(router, "utf-8", "backslashreplace", write_through=True))


def replace_ipythons_display() -> None:
    """Without a shell it would print `<HTML object>`. It moved to the first module in IPython 8."""
    for name in ("IPython.core.display_functions", "IPython.core.display"):
        when_imported(name, lambda module: setattr(module, "display", display))


def redirect(streams: Streams) -> None:
    os.dup2(streams.stdout, 1)
    os.dup2(streams.stderr, 2)
    faulthandler.enable(streams.dumps)
    faulthandler.register(DUMP_SIGNAL, streams.dumps)


def display(*values: Any, **_: Any) -> None:
    """Shows the values in the notebook, as IPython's `display` does."""
    for value in values:
        bundle = {"text/plain": repr(value)}
        forms = {mime: getattr(value, method, None) for method, mime in _RICH_FORMS.items()}
        if hasattr(value, "savefig"):
            forms = {"image/png": lambda figure=value: _png(figure)}
        for mime, render in forms.items():
            with contextlib.suppress(Exception):  # the plain form is still there
                data = render() if render else None
                data = data[0] if isinstance(data, tuple) else data
                if isinstance(data, bytes | str):
                    bundle[mime] = base64.b64encode(data).decode() if isinstance(data, bytes) else data
        if len(bundle) == 1:
            print(bundle["text/plain"])
        else:
            current().emit("display", bundle=bundle)


def _png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return image.getvalue()
