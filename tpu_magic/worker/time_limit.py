"""Ends a cell for --time-limit: not at its last checkpoint, but as it sets out to train beyond it."""

import ast
import linecache
import sys
from types import FrameType
from typing import Any

from tpu_magic.protocol.frames import is_library
from tpu_magic.worker.failure import TimeUp


def _loop_starts(frame: FrameType) -> set[int]:
    """The first lines of the bodies of the loops that the frame is in."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return set()
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    around = (loop for loop in loops if loop.lineno < loop.body[0].lineno <= frame.f_lineno <= (loop.end_lineno or 0))
    firsts = (loop.body[0] for loop in around if loop.lineno >= frame.f_code.co_firstlineno)
    return {line for first in firsts for line in _own_lines(first)}


def _own_lines(statement: ast.stmt) -> range:
    """Any of them may be the first to run."""
    inner = getattr(statement, "body", None)
    return range(statement.lineno, (inner[0].lineno if inner else statement.end_lineno or statement.lineno) + 1)


def stop_before_the_next_round() -> None:
    """If the checkpoint was the loop's last, the code after the loop runs. Outside any loop, raises TimeUp now."""
    starts: dict[FrameType, set[int]] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_library(frame.f_code.co_filename) and (lines := _loop_starts(frame)):
            starts[frame] = lines
        frame = frame.f_back
    if not starts:
        raise TimeUp

    def watch(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and frame.f_lineno in starts[frame]:
            raise TimeUp
        return watch

    for frame in starts:
        frame.f_trace = watch
    sys.settrace(lambda *_: None)
