"""A seat is one core's place in the attempt. The job's own process has one too."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.wire import board as b
from tpu_magic.wire.channels import Channels
from tpu_magic.wire.exchange import Exchange
from tpu_magic.wire.frames import Frame, user_frame
from tpu_magic.wire.job import Job
from tpu_magic.worker.scalars import Scalars


@dataclass
class Attempt:
    job: Job
    channels: Channels
    board: b.Board
    # By slot, for the shards of a sharded model.
    mailboxes: list[int]

    def seat(self, index: int) -> Seat:
        return Seat(self, index)


class Seat:
    def __init__(self, attempt: Attempt, index: int) -> None:
        self.attempt, self.index = attempt, index
        self.job, self.slot = attempt.job, attempt.board.slots[index]
        self.streams = attempt.channels.streams[index]
        self.is_body = index == self.job.layout.cores
        self.rank, self.world_size = 0, 1
        # When the user's code began, on the job's clock.
        self.started_at = 0.0
        self.exchange: Exchange | None = None
        # Those that an exception has ended, from the inside out.
        self.last_frames: list[FrameType] = []
        self.module = ModuleType("__main__")
        self.scalars = Scalars(self)
        # The state that optional features keep for each core, by its class.
        self._states: dict[type, Any] = {}
        self._calls: set[int] = set()

    def state(self, kind: Any) -> Any:
        try:
            return self._states[kind]
        except KeyError:
            return self._states.setdefault(kind, kind(self))

    def share_state(self, kind: Any, other: Seat) -> None:
        other._states[kind] = self.state(kind)

    def emit(self, kind: str, **fields: Any) -> None:
        self.attempt.channels.emit(kind, self.index, **fields)

    def warn(self, warning: Diagnosis) -> None:
        self.emit("warning", diagnosis=vars(warning))

    def notify(self, text: str) -> None:
        """The kernel shows each distinct notice once."""
        self.emit("notice", text=text)

    def enter(self, stage: b.Stage) -> None:
        if stage == b.Stage.RUNNING:
            self.slot[b.STARTED_NS] = self.slot[b.STARTED_NS] or time.monotonic_ns()
            self.started_at = self.started_at or self.job.clock()
        self.slot[b.STAGE] = stage
        self.slot[b.TICKS] += 1

    def adopt_thread(self) -> None:
        setattr(threading.current_thread(), _SEAT, self)

    def occupy(self) -> None:
        """Makes this the calling thread's seat."""
        self.adopt_thread()
        self.slot[b.PID] = os.getpid()
        self.slot[b.THREAD_ID] = threading.get_native_id()
        self.slot[b.THREAD_IDENT] = threading.get_ident()

    def caller(self) -> Frame | None:
        frame = user_frame(sys._getframe(1))
        return self.job.sources.at(frame) if frame else None

    def record_collective(self, kind: str, detail: Any) -> None:
        """`detail` is hashable, and equal on all cores whose calls fit together."""
        frame = user_frame(sys._getframe(2))
        call = hash((kind, detail, frame and (frame.f_code.co_filename, frame.f_lineno)))
        if call not in self._calls:
            self._calls.add(call)
            self.emit("call", id=call, what=f"{kind} {_worded(detail)}".strip(), site=self.caller())
        count = self.slot[b.COLLECTIVES]
        self.slot[b.LEDGER + count % b.LEDGER_LENGTH] = call
        self.slot[b.COLLECTIVES] = count + 1

    def swap(self, kind: str, value: Any) -> list[Any]:
        """A collective on the host: every core's value, in rank order."""
        if self.exchange is None:
            return [value]
        self.record_collective(kind, ())
        self.slot[b.WAIT] = b.IN_COLLECTIVE
        try:
            offers = self.exchange.swap(self.index, range(self.exchange.cores), (kind, self.rank, value))
            if any(offer[0] != kind for offer in offers):
                wait_for_ever()
            return [offer[2] for offer in sorted(offers, key=lambda offer: offer[1])]
        finally:
            self.slot[b.WAIT] = b.NOT_WAITING


def _worded(detail: Any) -> str:
    if type(detail) is tuple:
        return " ".join(filter(None, map(_worded, detail)))
    return str(list(detail)) if isinstance(detail, tuple) else str(detail).removeprefix("torch.")


def wait_for_ever() -> None:
    """The kernel knows, or its watchdog will find out, and ends this process."""
    while True:
        time.sleep(3600)


_SEAT = "_tpu_magic_seat"
_in_process: list[Seat] = []
_device_index: Callable[[], int] = int
_start_thread = threading.Thread.start


def seats() -> list[Seat]:
    return _in_process


def seat_of(thread: threading.Thread) -> Seat:
    return getattr(thread, _SEAT, _in_process[0]) if len(_in_process) > 1 else _in_process[0]


def current() -> Seat:
    """Raises IndexError outside a run."""
    if len(_in_process) < 2:
        return _in_process[0]
    # Autograd runs hooks on a native thread for each device.
    return getattr(threading.current_thread(), _SEAT, None) or _in_process[_device_index()]


def take_seats(taken: list[Seat], device_index: Callable[[], int] = int) -> None:
    global _device_index
    _in_process[:], _device_index = taken, device_index
    if len(taken) > 1:
        setattr(threading.current_thread(), _SEAT, taken[0])
        threading.Thread.start = _start_with_seat  # type: ignore[assignment]


def _start_with_seat(thread: threading.Thread) -> None:
    setattr(thread, _SEAT, current())
    _start_thread(thread)
