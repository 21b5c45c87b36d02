"""Counts Interrupts instead of raising them, so that a second cannot land in the clean-up for the first."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[Callable[[], int]]:
    """Yields a function that counts the Interrupts so far, and delivers one on the way out."""
    seen: list[bool] = []
    if threading.current_thread() is not threading.main_thread():
        yield lambda: 0
        return
    previous = signal.signal(signal.SIGINT, lambda *_: seen.append(True))
    try:
        yield lambda: len(seen)
    finally:
        signal.signal(signal.SIGINT, previous)
        if seen:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Makes an Interrupt raise as well as count, for a prompt inside `interrupts_deferred`."""
    deferring = signal.getsignal(signal.SIGINT)

    def interrupt(number: int, frame: FrameType | None) -> None:
        if callable(deferring):
            deferring(number, frame)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, deferring)
