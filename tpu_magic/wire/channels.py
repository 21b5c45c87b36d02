"""The files through which an attempt talks to the kernel.

All are anonymous and in memory: no pipe can fill, a full disk cannot stop training, and nothing is
left to clean up when a process is killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import mmap
import os
import signal
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpu_magic.wire.board import board_size

# Makes a worker dump its stacks. Its default action is nothing, so it harms no other program.
DUMP_SIGNAL = signal.SIGURG


def memory_file(name: str, *, append: bool = False) -> int:
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create(f"tpu_magic-{name}")
    else:  # Python builds for old C libraries lack the function, though the system has the call.
        fd = ctypes.CDLL(None).memfd_create(f"tpu_magic-{name}".encode(), 1)
    if append:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd


class Streams(NamedTuple):
    stdout: int
    stderr: int
    dumps: int


@dataclass(frozen=True)
class Channels:
    inputs: int
    results: int
    board: int
    events: int
    # By slot of the board.
    streams: list[Streams]

    @classmethod
    def create(cls, cores: int, inputs: int) -> Channels:
        board = memory_file("board")
        os.ftruncate(board, board_size(cores))
        streams = [Streams(*(memory_file(name, append=True) for name in Streams._fields)) for _ in range(cores + 1)]
        return cls(os.dup(inputs), memory_file("results"), board, memory_file("events", append=True), streams)

    @classmethod
    def from_descriptors(cls, fds: list[int]) -> Channels:
        streams = [Streams(*fds[start : start + 3]) for start in range(4, len(fds), 3)]
        return cls(fds[0], fds[1], fds[2], fds[3], streams)

    def descriptors(self) -> list[int]:
        return [self.inputs, self.results, self.board, self.events, *(fd for s in self.streams for fd in s)]

    def close(self) -> None:
        for fd in self.descriptors():
            os.close(fd)

    def emit(self, kind: str, slot: int, **fields: Any) -> None:
        # One write to a file in append mode is atomic, so the order in the file is the order in time.
        os.write(self.events, json.dumps({"kind": kind, "slot": slot, **fields}).encode() + b"\n")


class Tail:
    """Reads a growing channel, and gives the memory of what it has read back to the system."""

    _RELEASE_STEP = 256 * mmap.PAGESIZE

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._released = 0
        self._offset = 0

    def read(self, newest: int | None = None) -> bytes:
        """What is new: all of it, or only its `newest` bytes."""
        end = os.fstat(self._fd).st_size
        # `open("/dev/stdout", "w")` empties the file under us.
        if end < self._offset:
            self._offset = self._released = 0
        start = self._offset if newest is None else max(self._offset, end - newest)
        data = os.pread(self._fd, end - start, start) if end > start else b""
        self._offset = start + len(data)
        self._release()
        return data

    def has_news(self) -> bool:
        return os.fstat(self._fd).st_size != self._offset

    def _release(self) -> None:
        length = (self._offset - self._released) // self._RELEASE_STEP * self._RELEASE_STEP
        if length:
            with contextlib.suppress(OSError, ValueError):
                with mmap.mmap(self._fd, length, offset=self._released) as region:
                    region.madvise(mmap.MADV_REMOVE)
            self._released += length


class EventReader:
    def __init__(self, fd: int) -> None:
        self._tail = Tail(fd)
        self._partial = b""

    def read(self) -> list[dict[str, Any]]:
        *lines, self._partial = (self._partial + self._tail.read()).split(b"\n")
        events = []
        for line in lines:
            with contextlib.suppress(ValueError):  # a process was killed in the middle of its write
                events.append(json.loads(line))
        return events
