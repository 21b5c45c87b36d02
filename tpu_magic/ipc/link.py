"""Messages, with file descriptors attached, from the kernel to its launcher or its cores, and back."""

import os
import pickle
import selectors
import socket
from collections.abc import Sequence
from typing import Any

from tpu_magic.ipc.channels import memory_file

# Linux passes at most this many descriptors in one message.
_MOST_DESCRIPTORS = 253


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Link:
    """One end of a socket pair."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def send(self, message: Any, fds: Sequence[int] = ()) -> None:
        # The body travels as a file, so a long message never blocks on a peer that is not reading.
        with open(memory_file("message"), "wb") as body:
            pickle.dump(message, body)
            body.flush()
            socket.send_fds(self._socket, [b"!"], [body.fileno(), *fds])

    def wait(self, timeout: float, *others: int) -> bool:
        """Sleeps until a message or the peer's end is there, or one of `others` is readable."""
        with selectors.PollSelector() as selector:
            for fd in (self._socket.fileno(), *others):
                selector.register(fd, selectors.EVENT_READ)
            return any(key.fd == self._socket.fileno() for key, _ in selector.select(timeout))

    def receive(self) -> tuple[Any, list[int]]:
        """Raises EOFError once the peer is gone."""
        try:
            _, fds, _, _ = socket.recv_fds(self._socket, 1, _MOST_DESCRIPTORS)
        except ConnectionError as error:
            raise EOFError from error
        if not fds:
            raise EOFError
        for fd in fds:
            os.set_inheritable(fd, False)
        with open(fds[0], "rb") as body:
            body.seek(0)
            return pickle.load(body), fds[1:]

    def close(self) -> None:
        self._socket.close()
