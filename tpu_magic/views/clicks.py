"""Delivers widget messages while a cell blocks, and leaves every other message to the kernel.

This needs private parts of ipykernel and pyzmq, so it checks for each before it promises anything.
"""

from __future__ import annotations

import json
import threading
from typing import Any

_WIDGET_MESSAGES = ("comm_open", "comm_msg", "comm_close")
_MOST_AT_ONCE = 200


class ClickPump:
    """Call `pump` with interrupts deferred: one that lands inside it could lose a queued cell."""

    def __init__(self, kernel: Any) -> None:
        import zmq

        self._incoming = zmq.POLLIN
        self._kernel = kernel
        if thread := getattr(kernel, "shell_channel_thread", None):  # ipykernel 7
            self._stream = thread.manager.get_shell_channel_to_subshell_pair(None).to_stream
        else:
            self._stream = kernel.shell_stream
        self._usual, self._copy = self._stream._recv_callback, self._stream._recv_copy
        self._cell = kernel.get_parent("shell")
        self._publish_status = kernel._publish_status
        self._handlers = {kind: kernel.shell_handlers[kind] for kind in _WIDGET_MESSAGES}

    @classmethod
    def for_kernel(cls, kernel: Any) -> ClickPump | None:
        if threading.current_thread() is not threading.main_thread():
            return None
        try:
            pump = cls(kernel)
        except (AttributeError, KeyError, TypeError):  # a kernel whose internals we do not know
            return None
        return pump if callable(pump._usual) else None

    def pump(self) -> None:
        self._stream.on_recv(self._sort, copy=self._copy)
        try:
            self._stream.flush(self._incoming, limit=_MOST_AT_ONCE)
        finally:
            self._stream.on_recv(self._usual, copy=self._copy)

    def _sort(self, frames: list[Any]) -> Any:
        session = self._kernel.session
        try:
            identities, parts = session.feed_identities(frames, copy=self._copy)
            handler = self._handlers[json.loads(bytes(parts[1]))["msg_type"]]
        except (KeyError, ValueError, IndexError):
            return self._usual(frames)  # the kernel queues it, to run or be skipped after this cell
        message = session.deserialize(parts, content=True, copy=self._copy)  # checks the signature
        try:
            handler(self._stream, identities, message)
        finally:
            # A widget sends nothing more until it sees `idle`, and the page must not think the cell is over.
            self._publish_status("idle", "shell", parent=message)
            self._publish_status("busy", "shell", parent=self._cell)
        return None
