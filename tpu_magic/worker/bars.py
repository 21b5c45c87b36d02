"""Draws tqdm's bars on the dashboard, in place of a stream of carriage returns from every core."""

import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tpu_magic.patching import Feature, wrap
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.snapshot import Progress
from tpu_magic.worker.seat import current, seats

_EVERY = 0.2


def install_bars() -> None:
    try:
        from tqdm import std
    except ImportError:
        return
    wrap("tqdm.std:tqdm.display", _display, Feature.WATCHING)
    wrap("tqdm.std:tqdm.close", _close, Feature.WATCHING)
    for name in ("moveto", "clear"):
        wrap(
            f"tqdm.std:tqdm.{name}",
            lambda call, bar, *a, **k: None if _on_screen(bar) else call(bar, *a, **k),
            Feature.WATCHING,
        )
    _replace_notebook_bars(std)


def _display(draw: Callable[..., Any], bar: Any, *args: Any, **kwargs: Any) -> Any:
    if not _on_screen(bar):
        return draw(bar, *args, **kwargs)
    now = time.monotonic()
    if not bar.disable and now - getattr(bar, "_tpu_reported", 0) >= _EVERY:
        bar._tpu_reported = now
        _report(bar)
    return False


def _close(close: Callable[[Any], None], bar: Any) -> None:
    if not getattr(bar, "disable", True) and _on_screen(bar):
        keep = bar.leave or (bar.leave is None and bar.pos == 0)
        if keep and current().rank == 0:
            print(bar, file=sys.stderr)
        bar.leave = False
        current().emit(e.BarMoved(_name(bar), None))
    close(bar)


def _on_screen(bar: Any) -> bool:
    return bool(seats()) and getattr(bar, "fp", None) in (sys.stdout, sys.stderr)


def _name(bar: Any) -> str:
    return f"{os.getpid()}.{id(bar)}"


def _report(bar: Any) -> None:
    seat = current()
    if bar.n != getattr(bar, "_tpu_counted", None):
        bar._tpu_counted = bar.n
        seat.slot[b.TICKS] += seat.is_foreground()
    total = float(bar.total) if bar.total and bar.total != float("inf") else None
    label, note = str(bar.desc or "").rstrip(": "), str(bar.postfix or "")
    seat.emit(e.BarMoved(_name(bar), Progress(float(bar.n), total, label[:200], note[:200])))


def _replace_notebook_bars(std: Any) -> None:
    """tqdm.notebook draws widgets, which only the kernel can do."""

    class tqdm_notebook(std.tqdm):
        """A plain bar that takes the notebook one's arguments."""

        def __init__(self, *args: Any, display: bool = True, ncols: Any = None, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)

    def tnrange(*args: int, **kwargs: Any) -> Any:
        return tqdm_notebook(range(*args), **kwargs)

    module = ModuleType("tqdm.notebook")
    vars(module).update(tqdm=tqdm_notebook, tqdm_notebook=tqdm_notebook, trange=tnrange, tnrange=tnrange)
    sys.modules[module.__name__] = vars(sys.modules["tqdm"])["notebook"] = module
