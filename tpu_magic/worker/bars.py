"""Draws tqdm's bars on the dashboard, in place of a stream of carriage returns from every core."""

from __future__ import annotations

import os
import sys
import time
from types import ModuleType
from typing import Any

from tpu_magic.wire import board as b
from tpu_magic.worker.seat import current, seats

_EVERY = 0.2


def install_bars() -> None:
    try:
        from tqdm import std
    except ImportError:
        return
    bar = std.tqdm
    draw, close = bar.display, bar.close

    def display(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _on_screen(self):
            return draw(self, *args, **kwargs)
        now = time.monotonic()
        if not self.disable and now - getattr(self, "_tpu_reported", 0) >= _EVERY:
            self._tpu_reported = now
            _report(self)
        return False

    def finish(self: Any) -> None:
        if getattr(self, "disable", True) or not _on_screen(self):
            return close(self)
        keep = self.leave or (self.leave is None and self.pos == 0)
        if keep and current().rank == 0:
            print(self, file=sys.stderr)
        self.leave = False
        current().emit("bar", id=_name(self), closed=True)
        return close(self)

    bar.display, bar.close = display, finish
    bar.moveto, bar.clear = _only_off_screen(bar.moveto), _only_off_screen(bar.clear)
    _replace_notebook_bars(std)


def _only_off_screen(method: Any) -> Any:
    return lambda bar, *args, **kwargs: None if _on_screen(bar) else method(bar, *args, **kwargs)


def _on_screen(bar: Any) -> bool:
    return bool(seats()) and getattr(bar, "fp", None) in (sys.stdout, sys.stderr)


def _name(bar: Any) -> str:
    return f"{os.getpid()}.{id(bar)}"


def _report(bar: Any) -> None:
    seat = current()
    seat.slot[b.TICKS] += 1
    total = float(bar.total) if bar.total and bar.total != float("inf") else None
    label, note = str(bar.desc or "").rstrip(": "), str(bar.postfix or "")
    seat.emit("bar", id=_name(bar), label=label[:200], done=float(bar.n), total=total, note=note[:200])


def _replace_notebook_bars(std: Any) -> None:
    """tqdm.notebook draws widgets, which only the kernel can do."""

    class tqdm_notebook(std.tqdm):
        def __init__(self, *args: Any, display: bool = True, ncols: Any = None, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)

    def tnrange(*args: int, **kwargs: Any) -> Any:
        return tqdm_notebook(range(*args), **kwargs)

    module = ModuleType("tqdm.notebook")
    vars(module).update(tqdm=tqdm_notebook, tqdm_notebook=tqdm_notebook, trange=tnrange, tnrange=tnrange)
    sys.modules[module.__name__] = vars(sys.modules["tqdm"])["notebook"] = module
