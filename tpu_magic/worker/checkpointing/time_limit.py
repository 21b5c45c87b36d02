"""Ends a cell for --time-limit as its loop sets out beyond the last checkpoint, so that the results match that."""

import ast
import linecache
import sys
from types import FrameType
from typing import Any

from tpu_magic.protocol.frames import is_library
from tpu_magic.worker.reporting.exceptions import TimeUp

_Loops = list[ast.For | ast.While]


def _loops_around(frame: FrameType) -> _Loops:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return []
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    around = (loop for loop in loops if loop.lineno < loop.body[0].lineno <= frame.f_lineno <= (loop.end_lineno or 0))
    return [loop for loop in around if loop.lineno >= frame.f_code.co_firstlineno]


def _own_lines(statement: ast.stmt) -> range:
    """Returns the lines of which any may be the first of this statement to run."""
    inner = getattr(statement, "body", None)
    return range(statement.lineno, (inner[0].lineno if inner else statement.end_lineno or statement.lineno) + 1)


def stop_before_the_next_round() -> None:
    """Arranges for TimeUp as the user's loop begins its next round, or raises it at once outside any loop.

    If the checkpoint was the loop's last, the code after the loop runs.
    """
    loops: dict[FrameType, _Loops] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_library(frame.f_code.co_filename) and (around := _loops_around(frame)):
            loops[frame] = around
        frame = frame.f_back
    if not loops:
        raise TimeUp
    if sys.gettrace():  # a debugger stays in charge, and the next step or checkpoint ends the cell
        return

    def watch(frame: FrameType, event: str, _: Any) -> Any:
        line = frame.f_lineno
        if event == "line" and any(line in _own_lines(loop.body[0]) for loop in loops[frame]):
            raise TimeUp
        if event == "return" or not any(loop.lineno <= line <= (loop.end_lineno or 0) for loop in loops[frame]):
            frame.f_trace = None
            del loops[frame]
            if not loops:
                sys.settrace(None)
        return frame.f_trace

    for frame in loops:
        frame.f_trace = watch
    sys.settrace(lambda *_: None)
