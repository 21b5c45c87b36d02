"""Reads where a process's threads are. Not by signal: such a dump can crash a process that is running Python."""

import inspect
import itertools
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any

# A frame that we hold keeps its tensors alive after its function has returned. A pending one would become an
# output of the step's graph, which would be compiled anew.
_holding_frames = threading.RLock()
os.register_at_fork(after_in_child=_holding_frames._at_fork_reinit)  # type: ignore[attr-defined]
_HANDS_OUT_LOCALS = {"locals", "vars", "eval", "exec"}
# By module, the functions in which a thread waits for others to do its work.
_JOINS = {
    "threading": ("join",),
    "queue": ("join",),
    "concurrent.futures._base": ("result", "exception", "wait", "as_completed"),
    "multiprocessing.pool": ("wait", "next"),
}


def is_joining(thread: int) -> bool:
    """Returns whether the thread is waiting for other threads or a pool to do its work."""
    with _holding_frames:
        return _is_joining(thread)


def _is_joining(thread: int) -> bool:
    top = sys._current_frames().get(thread)
    frames = itertools.islice(traceback.walk_stack(top), 4) if top else ()
    return any(frame.f_code.co_name in _JOINS.get(frame.f_globals.get("__name__", ""), ()) for frame, _ in frames)


def where_threads_are() -> dict[int, list[tuple[str, int, str]]]:
    """Returns, by thread, each frame's file, line and function, from the inside out."""
    with _holding_frames:
        return _read_frames()


def _read_frames() -> dict[int, list[tuple[str, int, str]]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # with its own entry, this frame would be in a cycle, and outlive the call
    return {
        thread: [
            (frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in traceback.walk_stack(top)
        ]
        for thread, top in frames.items()
    }


def wait_for_sampler() -> None:
    """Waits until no other thread holds frames to read them. Call it before a graph is cut."""
    with _holding_frames:
        pass


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Returns a copy of the variables of a frame of the calling thread.

    It is empty for a cell's own frame, which has only globals.
    """
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    own = dict(snapshot)
    # Before Python 3.13 the frame holds on to that, and the tensors in it would become outputs of the next graph.
    if type(snapshot) is dict and not (sys.gettrace() or _HANDS_OUT_LOCALS.intersection(frame.f_code.co_names)):
        snapshot.clear()
    return own
